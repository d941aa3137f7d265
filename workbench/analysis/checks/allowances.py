"""`# workbench: allow[name]` comments, which accept a finding by its rule or its code."""

from __future__ import annotations

import contextlib
import functools
import io
import linecache
import re
import tokenize
from collections.abc import Iterable, Mapping
from dataclasses import replace

from workbench.core.findings import Finding, Findings, Line
from workbench.core.rules import Rule, why_unknown

_COMMENT = re.compile(r"#\s*workbench:\s*allow\s*\[([^\]]*)\]")

UNKNOWN_ALLOWANCE = Rule(
    "unknown-allowance",
    "unknown-allowance",
    "An allow comment names neither a rule nor a code",
    "Copy the name in the finding's brackets, or remove the comment",
    inherent="The comment accepts nothing",
    runs=True,
)


def mark_accepted(findings: Iterable[Finding], sources: Mapping[str, str]) -> Findings:
    """A comment counts on any line of a finding's stack. A file not in `sources` is read."""

    @functools.cache
    def allowed_in(file: str) -> dict[int, set[str]]:
        if file not in sources:
            linecache.checkcache(file)
        return _names_by_line(sources.get(file) or "".join(linecache.getlines(file)))

    return Findings(
        replace(finding, accepted=True)
        if any(finding.is_in(allowed_in(file).get(line, ())) for file, line in finding.stack)
        else finding
        for finding in findings
    )


def misspelt_allowances(sources: Mapping[str, str], reached: Iterable[Line]) -> list[Finding]:
    """Of the comments on the `reached` lines, as the rest of a file may serve other kernels."""
    doubtful = {
        file: _names_by_line(text)
        for file, text in sources.items()
        if any(map(why_unknown, _names_in(text)))
    }
    return [
        UNKNOWN_ALLOWANCE.warning(f"allow[{name}] accepts nothing: {problem}", [(file, line)])
        for file, line in (sorted(set(reached)) if doubtful else ())
        for name in sorted(doubtful.get(file, {}).get(line, ()))
        if (problem := why_unknown(name))
    ]


def _names_in(text: str) -> list[str]:
    return " ".join(_COMMENT.findall(text)).replace(",", " ").split()


def _names_by_line(text: str) -> dict[int, set[str]]:
    """Formatters move comments, so one holds for its whole statement, and a def's decorators."""
    by_line: dict[int, set[str]] = {}
    if not _COMMENT.search(text):
        return by_line
    names: set[str] = set()
    start = 0
    with contextlib.suppress(tokenize.TokenError, SyntaxError):  # edited since it was imported
        for token in tokenize.generate_tokens(io.StringIO(text).readline):
            if token.type == tokenize.COMMENT:
                names.update(_names_in(token.string))
            elif token.type == tokenize.NEWLINE and not token.line.lstrip().startswith("@"):
                by_line.update(dict.fromkeys(range(start, token.end[0] + 1), names))
                names, start = set(), 0
            elif token.string.strip():
                start = start or token.start[0]
    return by_line
