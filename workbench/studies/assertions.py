"""Assertions for a test suite, with the messages that a notebook's cards show."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from workbench.analysis.timing import Timeline
from workbench.core.findings import grouped, short_place
from workbench.core.rules import why_unknown
from workbench.core.text import counted
from workbench.core.values.comparing import check_tolerances
from workbench.runners.run import Run
from workbench.studies.correctness import judge


def assert_close(
    run_or_array: Any, expected: Any, rtol: float | None = None, atol: float | None = None
) -> None:
    """Fail unless every value is within `atol + rtol * |expected|`, in the same shape.

    The default tolerances follow the dtype and the size of the values, as those of `%%kernel` do.
    """
    __tracebackhide__ = True  # pytest then shows the caller's line
    check_tolerances(rtol=rtol, atol=atol)
    run = run_or_array
    if not isinstance(run, Run):
        run = Run("", run_or_array, "", "", 1, "")
    if run.output is None:
        raise TypeError("the kernel returned nothing: pass the argument that it wrote to")
    verdict = judge(run, expected, rtol, atol)
    if verdict.correct:
        return
    lines = [verdict.message]
    if run.trace and verdict.stored_by is not None:
        store = run.trace[verdict.stored_by]
        source = run.trace.source_line(store.file, store.line)
        lines.append(f"{short_place(store.file, store.line)} stored the first: {source}")
    raise AssertionError("\n".join([*lines, *map(repr, grouped(run.findings))]))


def assert_clean(run_or_timeline: Run | Timeline, allow: str | Iterable[str] = ()) -> None:
    """Fail on any finding, unless its rule or code is in `allow` or a comment accepts it."""
    __tracebackhide__ = True
    if not isinstance(run_or_timeline, Run | Timeline):
        kind = type(run_or_timeline).__name__
        raise TypeError(f"assert_clean takes the result of wb.run or wb.estimate, not a {kind}")
    allowed = {allow} if isinstance(allow, str) else set(allow)
    for name in sorted(allowed):
        if problem := why_unknown(name):
            raise ValueError(f"assert_clean cannot allow {name!r}: {problem}")
    findings = grouped(f for f in run_or_timeline.findings if not (f.accepted or f.is_in(allowed)))
    if findings:
        count = counted(len(findings), "finding")
        raise AssertionError("\n".join([f"{count}:", *map(repr, findings)]))
    if run_or_timeline.trace is None:
        raise AssertionError("the run has no trace, so it was not checked: use runner='emulator'")
