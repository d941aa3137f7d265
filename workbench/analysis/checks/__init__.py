"""A trace in, findings out. A new check is a file, and a row of `CHECKS`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple

from workbench.analysis.checks.allowances import mark_accepted, misspelt_allowances
from workbench.analysis.checks.checked_run import CheckedRun
from workbench.analysis.checks.compiler.collectives import check_collectives
from workbench.analysis.checks.compiler.device_loops import check_device_loops
from workbench.analysis.checks.compiler.float8 import check_float8
from workbench.analysis.checks.compiler.names import check_names
from workbench.analysis.checks.compiler.outputs import check_outputs
from workbench.analysis.checks.compiler.python_subset import (
    check_python_subset,
    check_source_is_read,
)
from workbench.analysis.checks.cores.races import check_races
from workbench.analysis.checks.cores.work import (
    check_degree,
    check_loops_agree,
    check_work_is_split,
)
from workbench.analysis.checks.legacy_source import check_legacy_source
from workbench.analysis.checks.memory.accumulation import check_accumulation
from workbench.analysis.checks.memory.capacity import check_capacity, check_hbm_capacity
from workbench.analysis.checks.memory.initialization import check_initialization, collect_notes
from workbench.analysis.checks.memory.open_sums import check_open_sums
from workbench.analysis.checks.memory.overlap import check_overlap
from workbench.core.findings import Finding, Findings, Line, fold, urgency
from workbench.core.platform.capabilities import Scope
from workbench.core.process.temporary_settings import old_objects_unscanned
from workbench.core.trace import Trace


class Check(NamedTuple):
    find: Callable[[CheckedRun], Iterable[Finding]]
    versions: Scope = Scope(nki="0.3+")  # each rule's evidence may narrow this further


_EVERY_VERSION = Scope()

CHECKS = (
    Check(collect_notes, _EVERY_VERSION),
    Check(check_degree, _EVERY_VERSION),
    Check(check_source_is_read, _EVERY_VERSION),
    Check(check_python_subset),
    Check(check_legacy_source, Scope(nki="legacy")),
    Check(check_names),
    Check(check_outputs),
    Check(check_float8),
    Check(check_collectives),
    Check(check_device_loops),
    Check(check_loops_agree),
    Check(check_capacity, _EVERY_VERSION),
    Check(check_hbm_capacity, _EVERY_VERSION),
    Check(check_initialization, _EVERY_VERSION),
    Check(check_accumulation, _EVERY_VERSION),
    Check(check_open_sums),
    Check(check_overlap, _EVERY_VERSION),
    Check(check_work_is_split, _EVERY_VERSION),
    Check(check_races, _EVERY_VERSION),
)


@old_objects_unscanned
def check(
    trace: Trace, function: Callable[..., Any], passed: Iterable[Any] = (), finished: bool = True
) -> Findings:
    """Every finding of a run of `function`, or of its trace from shapes alone.

    `passed` holds the functions and objects among its arguments, whose code is part of the kernel.
    `finished` is False if the run stopped part-way. Errors come first, and then the causes of wrong
    numbers. Each kind follows the kernel's lines, so that a cause precedes what follows from it.
    """
    run = CheckedRun(trace, function, list(passed), finished)
    findings = fold(
        finding
        for row in CHECKS
        if row.versions.in_nki(trace.nki_version)
        for finding in row.find(run)
    )
    findings += misspelt_allowances(trace.sources, _lines_reached(trace, findings))
    findings.sort(key=lambda f: (urgency(f), _place_in_kernel(f, trace)))
    return mark_accepted(findings, trace.sources)


def _lines_reached(trace: Trace, findings: Findings) -> Iterator[Line]:
    yield trace.file, trace.line
    for placed in chain[Any](trace, trace.buffers, trace.loops, findings):
        yield from placed.stack


def _place_in_kernel(finding: Finding, trace: Trace) -> list[tuple[bool, str, int]]:
    return [(file != trace.file, file, line) for file, line in reversed(finding.stack)]
