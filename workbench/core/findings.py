"""Faults, each at a line of the user's code."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath

from workbench.core.showable import Card, Showable
from workbench.core.text import counted

ERROR = "error"
WARNING = "warning"

Line = tuple[str, int]  # a file, and a line's number in it
Stack = tuple[Line, ...]  # each of the user's frames, innermost first

_NOTEBOOK_CELL = re.compile(r"ipykernel_\d+|^<ipython-input-|^<cell")


def short_name(file: str) -> str:
    """A file's name without its folder, which differs between machines and between runs."""
    return "cell" if _NOTEBOOK_CELL.search(file) else PurePath(file).name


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
    evidence: str = ""  # the source of the rule
    accepted: bool = False  # by a `# workbench: allow[code]` comment
    rule: str = ""  # the rule's own name; its code, where it has no other

    def __post_init__(self) -> None:
        object.__setattr__(self, "rule", self.rule or self.code)

    @property
    def summary(self) -> str:
        """All but its own line, which a warning shows by itself."""
        callers = ", from ".join(short_place(file, line) for file, line in self.stack[1:])
        remarks = [
            remark
            for remark, applies in (
                (f"called from {callers}", callers),
                (f"{self.count} times", self.count > 1),
                ("accepted", self.accepted),
            )
            if applies
        ]
        said = f"{self.severity} [{self.code}] {self.message}"
        return f"{said} ({'; '.join(remarks)})" if remarks else said

    def __repr__(self) -> str:
        place = f"{short_place(self.file, self.line)}: " if self.file else ""
        return place + self.summary

    def _card(self) -> Card:
        return Findings([self])._card()


class Findings(list[Finding], Showable):
    """A list of findings that shows as a card in a notebook."""

    def _card(self) -> Card:
        return Card(count_findings(self), FindingList(self), tone=tone_of(self))


@dataclass(frozen=True)
class FindingList:
    """Findings as a part of a card. Without `sources`, their files are read when it is drawn."""

    findings: Sequence[Finding]
    sources: Mapping[str, str] | None = None

    def __str__(self) -> str:
        return "\n".join(map(repr, self.findings))


def tone_of(findings: Sequence[Finding]) -> str:
    severities = {finding.severity for finding in findings if not finding.accepted}
    return "error" if ERROR in severities else "warning" if severities else "good"


def fold(findings: Iterable[Finding]) -> Findings:
    """Merge the repeats from each line and caller into the first, with a count."""
    first: dict[tuple[str, str, Stack], Finding] = {}
    counts: dict[tuple[str, str, Stack], int] = {}
    for finding in findings:
        key = (finding.rule, finding.severity, finding.stack)
        first.setdefault(key, finding)
        counts[key] = counts.get(key, 0) + finding.count
    return Findings(replace(finding, count=counts[key]) for key, finding in first.items())


class KernelError(Exception):
    """The kernel could not be run to its end. `findings` says why, the fatal one first."""

    def __init__(self, findings: Iterable[Finding]) -> None:
        self.findings = Findings(findings)
        super().__init__(self.findings)

    def __str__(self) -> str:
        return "\n".join(map(repr, self.findings))


def count_findings(findings: Sequence[Finding]) -> str:
    """Such as "1 error, 2 warnings, 1 accepted"."""
    counts = Counter(finding.severity for finding in findings if not finding.accepted)
    parts = [counted(n, severity) for severity, n in sorted(counts.items())]
    if accepted := len(findings) - counts.total():
        parts.append(f"{accepted:,} accepted")
    return ", ".join(parts) or "no findings"
