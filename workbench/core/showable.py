"""A result describes itself once, as a `Card`. It prints from here, and `display` draws its HTML.

A part of a card is a string, one of the classes below, None for nothing, a tuple of parts side
by side, or a list of parts one below another. A string is always text, and never markup.
"""

import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import singledispatch
from typing import Any


def as_text(part: object) -> str:
    if isinstance(part, tuple):
        return "".join(map(as_text, part))
    if isinstance(part, list):
        return "\n".join(filter(None, map(as_text, part)))
    return "" if isinstance(part, Card | Meter | Listing | None) else str(part)


@dataclass(frozen=True)
class Span:
    """Words in a style. A tone is good, warning, error, info, or empty for grey."""

    style: str
    words: object
    tone: str = ""
    printed: str | None = None  # if that is not the words alone

    def __str__(self) -> str:
        return as_text(self.words) if self.printed is None else self.printed


def code(words: object) -> Span:
    return Span("code", words)


def quiet(*words: object) -> Span:
    return Span("quiet", words)


def badge(words: object, tone: str = "", printed: str | None = None) -> Span:
    return Span("badge", words, tone, printed)


@dataclass(frozen=True)
class Unprinted:
    """What only HTML has room for. A function that gives the part is called only for HTML."""

    part: object | Callable[[], object]
    printed: str = ""  # in its place

    def __str__(self) -> str:
        return self.printed


@dataclass(frozen=True)
class Meter:
    fraction: float


@dataclass(frozen=True)
class Listing:
    """`line` of `source`, marked, among `2 * around` others. It is not printed."""

    source: str
    line: int
    tone: str = ""
    around: int = 0


@dataclass(frozen=True)
class Table:
    """`right` holds the positions of the columns of numbers, and `code` those of code."""

    header: Sequence[object]
    rows: Sequence[Sequence[object]]
    right: Collection[int] = ()
    code: Collection[int] = ()

    def __str__(self) -> str:
        rows = [[*map(as_text, row)] for row in (self.header, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        pads = [str.rjust if column in self.right else str.ljust for column in range(len(widths))]
        lines = ("  ".join(map(operator.call, pads, row, widths)).rstrip() for row in rows)
        return "\n".join(lines).lstrip("\n")


@dataclass(frozen=True)
class Facts:
    """Labelled values, one a line. Those that are None are left out."""

    values: Mapping[Any, object]

    def __str__(self) -> str:
        said = ((as_text(label), as_text(value)) for label, value in self.values.items())
        return "\n".join(f"{label}: {value}" if label else value for label, value in said if value)


class Card:
    """Parts, one below another. A card within a card stays folded, and is not printed.

    Its text starts with `headline`, which is by default the title and the note.
    """

    def __init__(
        self,
        title: object,
        *parts: object,
        note: object = "",
        tone: str = "",
        headline: str | None = None,
    ) -> None:
        self.title, self.parts, self.note, self.tone = title, parts, note, tone
        self.headline = as_text((title, " ", note)).strip() if headline is None else headline

    def __str__(self) -> str:
        lines, previous = [self.headline], None
        for part in self.parts:
            if said := as_text(part):
                is_second_table = isinstance(part, Table) and isinstance(previous, Table)
                lines.append(f"\n{said}" if is_second_table else said)
                previous = part
        return "\n".join(filter(None, lines))


@singledispatch
def to_html(card: object) -> str:
    """`display` registers the function, so that no result imports it."""
    raise NotImplementedError


@singledispatch
def draw(result: object, *options: Any) -> Any:
    """A result's picture, which is also a part of a card. `display` registers this one too."""
    raise NotImplementedError


class Showable:
    __slots__ = ()

    def _card(self) -> Card:
        raise NotImplementedError

    def __repr__(self) -> str:
        return str(self._card())

    def _repr_html_(self) -> str:
        # A plain string: a Markup would escape whatever a caller joins to it.
        return str(to_html(self._card()))
