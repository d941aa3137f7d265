"""Faults, each at a line of the user's code."""

import re
import sys
from collections import Counter
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any

from workbench.core.showable import Card, Showable
from workbench.core.text import counted

ERROR = "error"
WARNING = "warning"

Line = tuple[str, int]  # a file, and a line's number in it
Stack = tuple[Line, ...]  # each of the user's frames, innermost first

_NOTEBOOK_CELL = re.compile(r"ipykernel_\d+|^<ipython-input-|^<cell")
_NUMBER = re.compile(r"-?\d[\d,.]*(e[-+]?\d+)?")
_MOST_CALLERS = 4

# Only the message tells one fault of these rules from another.
_RULES_OF_MANY_FAULTS = frozenset({"unsuitable-operand", "undocumented-result", "not-checked"})
_CAUSES_OF_WRONG_NUMBERS = frozenset(
    {
        "activation-range",
        "address-overlap",
        "core-race",
        "device-differs",
        "duplicate-index",
        "inexact-integer",
        "loop-dependency",
        "non-finite",
        "out-of-bounds",
        "psum-accumulate",
        "redundant-cores",
        "saturating-cast",
        "uninitialized-read",
        "unverified-semantics",
        "unwritten-output",
    }
)


def short_name(file: str) -> str:
    """A file's name without its folder, or a cell with the number that Jupyter shows beside it."""
    if not _NOTEBOOK_CELL.search(file):
        return PurePath(file).name
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    known = shell and shell.compile.format_code_name(file)  # as ("Cell", "In[3]")
    return f"cell{known[1].removeprefix('In') if known else ''}"


def short_place(file: str, line: int) -> str:
    return f"{short_name(file)}:{line}"


class Placed:
    """Something that the user's code did. Its place is the innermost line of its `stack`."""

    __slots__ = ()
    stack: Stack

    @property
    def file(self) -> str:
        return self.stack[0][0] if self.stack else ""

    @property
    def line(self) -> int:
        return self.stack[0][1] if self.stack else 0


@dataclass(frozen=True, repr=False)
class Finding(Placed, Showable):
    """One fault. An error stops the compiler or device; a warning runs but is probably wrong."""

    code: str
    severity: str
    message: str
    stack: Stack = ()
    count: int = 1
    evidence: str = ""  # the rule's sources, with each address in angle brackets
    accepted: bool = False  # by a `# workbench: allow[...]` comment
    rule: str = ""  # the rule's own name; its code, where it has no other

    def __post_init__(self) -> None:
        object.__setattr__(self, "rule", self.rule or self.code)

    def is_in(self, names: Container[str]) -> bool:
        """Whether `names` holds its rule or its code."""
        return self.rule in names or self.code in names

    @property
    def label(self) -> str:
        """The rule's name in brackets, as an allow comment takes it, after any other code."""
        return f"[{self.rule}]" if self.rule == self.code else f"{self.code} [{self.rule}]"

    @property
    def callers(self) -> str:
        return ", from ".join(short_place(file, line) for file, line in self.stack[1:])

    @property
    def summary(self) -> str:
        """All but its own line, which a warning shows by itself."""
        remarks = [f"called from {self.callers}"] if self.callers else []
        if self.count > 1:
            remarks.append(f"{self.count} times")
        if self.accepted:
            remarks.append("accepted")
        said = f"{self.severity} {self.label} {self.message}"
        return f"{said} ({'; '.join(remarks)})" if remarks else said

    def __repr__(self) -> str:
        place = f"{short_place(self.file, self.line)}: " if self.file else ""
        return place + self.summary

    def _card(self) -> Card:
        return Findings([self])._card()


@dataclass(frozen=True, repr=False)
class SharedFinding(Finding):
    """One fault in a helper, for all the calls that meet it. It reads as the first of them."""

    stacks: tuple[Stack, ...] = ()

    @property
    def callers(self) -> str:
        paths = [
            " from ".join(short_place(file, line) for file, line in stack[1:])
            for stack in self.stacks
            if stack[1:]
        ]
        if len(paths) > _MOST_CALLERS:
            paths[_MOST_CALLERS - 1 :] = [f"{len(paths) - _MOST_CALLERS + 1:,} more"]
        return " and ".join(filter(None, (", ".join(paths[:-1]), *paths[-1:])))


class Findings(list[Finding], Showable):
    """A list of findings that shows as a card in a notebook."""

    def __str__(self) -> str:
        return str(grouped(self))

    def _card(self) -> Card:
        return Card(count_findings(self), FindingList(self), tone=tone_of(self))


@dataclass(frozen=True)
class FindingList:
    """Findings as a part of a card. Without `sources`, their files are read when it is drawn."""

    findings: Sequence[Finding]
    sources: Mapping[str, str] | None = None

    def __str__(self) -> str:
        return "\n".join(map(repr, grouped(self.findings)))


def tone_of(findings: Sequence[Finding]) -> str:
    severities = {finding.severity for finding in findings if not finding.accepted}
    return "error" if ERROR in severities else "warning" if severities else "good"


def urgency(finding: Finding) -> tuple[bool, bool]:
    """Sorts errors first, and then the warnings that explain wrong numbers."""
    is_warning = finding.severity != ERROR
    return is_warning, is_warning and finding.code not in _CAUSES_OF_WRONG_NUMBERS


def _fault(finding: Finding) -> Hashable:
    """What the repeats of one fault share. Their numbers may differ, as in a loop."""
    if not finding.line:
        words = finding.message
    else:
        words = _NUMBER.sub("", finding.message) if finding.rule in _RULES_OF_MANY_FAULTS else ""
    return finding.rule, finding.code, finding.severity, finding.stack[:1], words


def _alike(findings: Iterable[Finding], key: Callable[[Finding], Hashable]) -> list[list[Finding]]:
    groups: dict[Hashable, list[Finding]] = {}
    for finding in findings:
        groups.setdefault(key(finding), []).append(finding)
    return list(groups.values())


def fold(findings: Iterable[Finding]) -> Findings:
    """Merge the repeats from each line and caller into the first, with a count."""
    return Findings(
        replace(repeats[0], count=sum(finding.count for finding in repeats))
        for repeats in _alike(findings, lambda finding: (_fault(finding), finding.stack))
    )


def grouped(findings: Iterable[Finding]) -> list[Finding]:
    """Findings as they are shown: each fault once, the most urgent first and the accepted last."""
    shown: list[Finding] = []
    for calls in _alike(findings, lambda finding: (_fault(finding), finding.accepted)):
        first = replace(calls[0], count=sum(call.count for call in calls))
        stacks = tuple(dict.fromkeys(call.stack for call in calls))
        fields: dict[str, Any] = {**vars(first), "stacks": stacks}
        shown.append(SharedFinding(**fields) if stacks[1:] else first)
    return sorted(shown, key=lambda finding: (finding.accepted, urgency(finding)))


class KernelError(Exception):
    """The kernel could not be run to its end. `findings` says why, the fatal one first."""

    def __init__(self, findings: Iterable[Finding]) -> None:
        self.findings = Findings(findings)
        super().__init__(self.findings)

    def __str__(self) -> str:
        return "\n".join(map(repr, grouped(self.findings)))


def count_findings(findings: Iterable[Finding]) -> str:
    """Such as "1 error, 2 warnings, 1 accepted", where a fault in a helper counts once."""
    findings = grouped(findings)
    counts = Counter(finding.severity for finding in findings if not finding.accepted)
    parts = [counted(n, severity) for severity, n in sorted(counts.items())]
    if accepted := len(findings) - counts.total():
        parts.append(f"{accepted:,} accepted")
    return ", ".join(parts) or "no findings"
