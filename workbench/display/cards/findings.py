"""Findings in HTML, each above its source line."""

from __future__ import annotations

import linecache
import re
from collections.abc import Callable, Mapping
from itertools import chain, zip_longest

from markupsafe import Markup

from workbench.core.findings import (
    Finding,
    FindingList,
    SharedFinding,
    Stack,
    grouped,
    short_place,
    tone_of,
)
from workbench.core.showable import Card, Listing, badge, quiet
from workbench.display.cards.markup import stacked

_FINDINGS_IN_VIEW = 6
_MOST_FINDINGS = 200
_ADDRESS = re.compile(r"<https://([a-z0-9.-]+)(/[^\s<>]*)>")
_MOST_CALLERS = 4


def findings_html(listed: FindingList) -> Markup:
    ordered = grouped(listed.findings)
    shown: list[object] = [_finding(found, listed.sources) for found in ordered[:_MOST_FINDINGS]]
    if len(ordered) > _MOST_FINDINGS:
        shown.append(f"{len(ordered) - _MOST_FINDINGS:,} more are in .findings")
    if len(shown) <= _FINDINGS_IN_VIEW:
        return stacked(shown)
    rest = Card(f"{len(ordered) - _FINDINGS_IN_VIEW:,} more", *shown[_FINDINGS_IN_VIEW:])
    return stacked([*shown[:_FINDINGS_IN_VIEW], rest])


def _finding(finding: Finding, sources: Mapping[str, str] | None) -> list[object]:
    def source(file: str) -> str:
        return "".join(linecache.getlines(file)) if sources is None else sources.get(file, "")

    tone = "" if finding.accepted else tone_of([finding])
    label = badge(f"{'accepted' if finding.accepted else finding.severity} {finding.label}", tone)
    place = f" {short_place(finding.file, finding.line)}" if finding.file else ""
    repeats = f", {finding.count:,} times" if finding.count > 1 else ""
    return [
        (label, quiet(place, repeats), " ", finding.message),
        Listing(source(finding.file), finding.line, tone, around=0 if finding.accepted else 1),
        quiet(f"called from {finding.callers}")
        if isinstance(finding, SharedFinding)
        else callers(finding.stack, source),
        quiet("Evidence: ", _linked(finding.evidence)) if finding.evidence else None,
    ]


def callers(stack: Stack, source_of: Callable[[str], str]) -> list[object]:
    """The lines that led to a stack's first, innermost first."""
    parts: list[object] = []
    for file, line in stack[1 : 1 + _MOST_CALLERS]:
        parts += [quiet(f"called from {short_place(file, line)}"), Listing(source_of(file), line)]
    if (hidden := len(stack) - 1 - _MOST_CALLERS) > 0:
        parts.append(quiet(f"and from {hidden} more, which are in .stack"))
    return parts


def _linked(evidence: str) -> Markup:
    """With each address as a link that shows its host. A stored run may hold any text here."""
    link = Markup('<a href="https://{0}{1}" target="_blank" rel="noopener noreferrer">{0}</a>')
    pieces = _ADDRESS.split(evidence)
    links = map(link.format, pieces[1::3], pieces[2::3])
    return Markup().join(chain.from_iterable(zip_longest(pieces[::3], links, fillvalue="")))
