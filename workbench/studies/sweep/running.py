"""Run a kernel over a grid of shapes, parameters and targets."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Executor
from contextlib import closing, contextmanager
from typing import Any

from tqdm.auto import tqdm

from workbench.core.process.frames import brief_interrupts
from workbench.studies.sweep.execution import as_executor, evaluate_all
from workbench.studies.sweep.fingerprint import Fingerprints
from workbench.studies.sweep.journal import Journal
from workbench.studies.sweep.result import Sweep
from workbench.studies.sweep.study import DATA_DIGEST, Point, Result, Study, points_of

Results = dict[int, Result]  # by position in the grid


def sweep(
    kernel: Any,
    grid: Mapping[str, Iterable[Any]],
    inputs: Any = (),
    reference: Any = None,
    *,
    measure: Callable[..., Mapping[str, Any]] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    file: str | os.PathLike[str] | None = None,
    executor: Executor | None = None,
    progress: bool = True,
    **fixed: Any,
) -> Sweep:
    """Run a kernel or a built-in operation at every combination of the values in `grid`.

    `inputs` is the kernel's arguments, or a function that makes them. `reference` is
    the expected output, or a function of those arguments. `measure(run)` returns extra columns.
    Each name in `grid` or `fixed` goes to whichever of these, the kernel and `wb.run` take it.

    A point that fails becomes a row with its error. With `file`, finished points are kept as they
    come, and a kernel is not run again for the same inputs and reference. `executor` is any
    `concurrent.futures` one, or a Dask client.
    """
    with brief_interrupts():
        points = points_of(grid)
        study = Study(kernel, inputs, reference, measure, rtol, atol, fixed, file is not None)
        study.check_names(list(grid))
        pool = as_executor(executor)
        results: Results = {}
        with _journal(study, points, file) as (stored, keep):
            tasks = dict(enumerate(zip(points, stored, strict=True)))
            hidden = None if progress else True  # None hides it only from a redirected log
            bar = tqdm(total=len(points), unit="point", leave=False, disable=hidden)
            try:
                with bar, closing(evaluate_all(study, tasks, pool)) as evaluated:
                    for number, result in evaluated:
                        results[number] = result
                        keep(number, result)
                        bar.update()
            except KeyboardInterrupt as stop:
                vars(stop)["sweep"] = _result(study, points, results)
                later = "the same call goes on from there" if file else "file= would let it resume"
                done = f"{len(results):,} of {len(points):,} points"
                stop.add_note(f"{done} are in this exception's .sweep, and {later}")
                raise
        return _result(study, points, results)


def _result(study: Study, points: list[Point], results: Results) -> Sweep:
    done = sorted(results)
    problem = study.problem_names(points[0])
    return Sweep(study.name, [points[n] for n in done], [results[n] for n in done], problem)


@contextmanager
def _journal(
    study: Study, points: list[Point], file: str | os.PathLike[str] | None
) -> Iterator[tuple[list[Result | None], Callable[[int, Result], None]]]:
    """Each point's stored result, and a function that stores a new one."""
    if file is None:
        yield [None] * len(points), lambda number, result: None
        return
    digests = Fingerprints()
    problem = study.problem_names(points[0])
    journal = Journal(file, study.name, digests.of_study(study.identity()), problem)
    keys = list(map(digests.of_values, points))  # now, as running a point may change its values
    stored = [journal.finished.get(key or "") for key in keys]

    def keep(number: int, result: Result) -> None:
        digest = (stored[number] or {}).get(DATA_DIGEST)
        if digest is None or digest != result.get(DATA_DIGEST):
            journal.add(keys[number] or f"point {number}", points[number], result)

    try:
        yield stored, keep
    finally:
        journal.close(digests.of_study(study.identity()))
