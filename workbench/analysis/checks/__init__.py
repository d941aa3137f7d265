"""A trace in, findings out. A new check is a file, and a row of `CHECKS`."""

import contextlib
import functools
import io
import linecache
import re
import tokenize
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

from workbench.analysis.checks import accumulation, bad_reads, capacity, compiler, cores, source
from workbench.analysis.checks.checked_run import CheckedRun
from workbench.core.findings import Finding, Findings, Line, fold, urgency
from workbench.core.platform.capabilities import LEGACY
from workbench.core.process.temporary_settings import old_objects_unscanned
from workbench.core.rules import RULES, why_unknown
from workbench.core.trace import Trace

_COMMENT = re.compile(r"#\s*workbench:\s*allow\s*\[([^\]]*)\]")


def mark_accepted(findings: Iterable[Finding], sources: Mapping[str, str]) -> Findings:
    """A comment counts on any line of a finding's stack. A file not in `sources` is read."""

    @functools.cache
    def allowed_in(file: str) -> dict[int, set[str]]:
        if file not in sources:
            linecache.checkcache(file)
        return _names_by_line(sources.get(file) or "".join(linecache.getlines(file)))

    def is_allowed(finding: Finding) -> bool:
        return any(finding.is_in(allowed_in(file).get(line, ())) for file, line in finding.stack)

    return Findings(replace(f, accepted=True) if is_allowed(f) else f for f in findings)


def misspelt_allowances(sources: Mapping[str, str], reached: Iterable[Line]) -> list[Finding]:
    """Of the comments on the `reached` lines, as the rest of a file may serve other kernels."""
    doubtful = {
        file: _names_by_line(text)
        for file, text in sources.items()
        if any(map(why_unknown, _names_in(text)))
    }
    return [
        RULES["unknown-allowance"].warning(
            f"allow[{name}] accepts nothing: {problem}", [(file, line)]
        )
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


Check = Callable[[CheckedRun], Iterable[Finding]]

# Each rule's evidence says where it holds. These lists only spare a run the other API's checks.
CHECKS: tuple[Check, ...] = (
    bad_reads.collect_notes,
    cores.check_degree,
    source.check_source_is_read,
    capacity.check_capacity,
    capacity.check_hbm_capacity,
    bad_reads.check_initialization,
    accumulation.check_accumulation,
    bad_reads.check_overlap,
    cores.check_work_is_split,
    cores.check_races,
)
NKI_CHECKS: tuple[Check, ...] = (
    source.check_python_subset,
    compiler.check_outputs,
    compiler.check_scalar_memory,
    compiler.check_float8,
    compiler.check_collectives,
    compiler.check_device_loops,
    bad_reads.check_loop_tiles,
    cores.check_loops_agree,
    accumulation.check_open_sums,
)


@old_objects_unscanned
def check(
    trace: Trace,
    function: Callable[..., Any],
    given: Mapping[str, Any] | None = None,
    finished: bool = True,
) -> Findings:
    """Every finding of a run of `function`, or of its trace from shapes alone.

    `given` holds those of its arguments that decide which code is part of the kernel, by name.
    `finished` is False if the run stopped part-way. Errors come first, and then the causes of wrong
    numbers. Each kind follows the kernel's lines, so that a cause precedes what follows from it.
    """
    run = CheckedRun(trace, function, given or {}, finished)
    own = (source.check_legacy_source,) if trace.nki_version == LEGACY else NKI_CHECKS
    findings = fold(finding for find in (*own, *CHECKS) for finding in find(run))
    findings += misspelt_allowances(trace.sources, _lines_reached(trace, findings))
    findings.sort(key=lambda f: (urgency(f), _place_in_kernel(f, trace)))
    return mark_accepted(findings, trace.sources)


def _lines_reached(trace: Trace, findings: Findings) -> Iterator[Line]:
    yield trace.file, trace.line
    for placed in chain[Any](trace, trace.buffers, trace.loops, findings):
        yield from placed.stack


def _place_in_kernel(finding: Finding, trace: Trace) -> list[tuple[bool, str, int]]:
    return [(file != trace.file, file, line) for file, line in reversed(finding.stack)]
