"""Run a kernel over a grid of shapes, parameters and targets."""

from __future__ import annotations

import contextlib
import importlib
import io
import itertools
import linecache
import marshal
import os
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import (
    FIRST_COMPLETED,
    BrokenExecutor,
    Executor,
    Future,
    ProcessPoolExecutor,
    wait,
)
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing, contextmanager
from types import CodeType, ModuleType
from typing import Any

import cloudpickle

from workbench.core.process.frames import brief_interrupts
from workbench.core.process.progress import progress_bar
from workbench.core.process.user_code import NKI_PACKAGES, package_of
from workbench.studies.sweep.result import Journal, Sweep
from workbench.studies.sweep.study import (
    DATA_DIGEST,
    Fingerprints,
    Point,
    Result,
    Study,
    failure,
    points_of,
)

_MOST_IN_FLIGHT = 2048

Task = tuple[Point, Result | None]  # with its stored result


def as_executor(executor: Any) -> Executor | None:
    if hasattr(executor, "get_executor"):  # a Dask client
        return executor.get_executor(pure=False)
    if executor is not None and not callable(getattr(executor, "submit", None)):
        raise TypeError(
            f"executor must be a concurrent.futures.Executor or a Dask client, not {executor!r}"
        )
    return executor


def evaluate_all(
    study: Study, points: Mapping[int, Task], executor: Executor | None
) -> Generator[tuple[int, Result], None, None]:
    """Each point's number and result, as they finish."""
    if executor is None:
        yield from ((number, study.evaluate(*point)) for number, point in points.items())
        return
    packed = _pack(study)
    lost: dict[int, BaseException] = {}
    for number, outcome in _run_on(executor, packed, points):
        if isinstance(outcome, BaseException):
            lost[number] = outcome
        else:
            yield number, outcome
    # A worker that dies takes innocent points with it, so each gets one more try by itself.
    broken = any(isinstance(error, BrokenProcessPool) for error in lost.values())
    if broken:
        message = f"a worker died and broke the pool: running {len(lost)} points one at a time"
        warnings.warn(message, stacklevel=3)
    yield from _retry(None if broken else executor, packed, {n: points[n] for n in sorted(lost)})


def _retry(
    executor: Executor | None, packed: bytes, points: Mapping[int, Task]
) -> Iterator[tuple[int, Result]]:
    """Without an executor, in a process that is replaced whenever it dies."""
    waiting = list(points)[::-1]
    while waiting:
        with (
            ProcessPoolExecutor(1) if executor is None else contextlib.nullcontext(executor) as pool
        ):
            outcome = None
            while waiting and not isinstance(outcome, BrokenExecutor):
                number = waiting.pop()
                ((_, outcome),) = _run_on(pool, packed, {number: points[number]})
                yield number, failure(outcome) if isinstance(outcome, BaseException) else outcome


def _run_on(
    executor: Executor, packed: bytes, points: Mapping[int, Task]
) -> Iterator[tuple[int, Result | BaseException]]:
    waiting = iter(points.items())
    running: dict[Future[Result], int] = {}
    try:
        while True:
            for number, point in itertools.islice(waiting, _MOST_IN_FLIGHT - len(running)):
                running[_submit(executor, packed, point)] = number
            if not running:
                return
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                number = running.pop(future)
                try:
                    outcome: Result | BaseException = future.result()
                except Exception as error:
                    outcome = error
                yield number, outcome
    finally:
        for future in running:
            future.cancel()


def _submit(executor: Executor, packed: bytes, point: Task) -> Future[Result]:
    try:
        return executor.submit(_evaluate_packed, packed, _pickled(point))
    except BrokenExecutor as error:
        refused: Future[Result] = Future()
        refused.set_exception(error)
        return refused


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # cloudpickle sends a module by name only if it is of the plain type, and nki's are not.
        if isinstance(value, ModuleType) and package_of(value.__name__) in NKI_PACKAGES:
            return importlib.import_module, (value.__name__,)
        # It also drops the code's file name, without which no finding has its source line.
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def _pickled(value: Any) -> bytes:
    stream = io.BytesIO()
    _Pickler(stream).dump(value)
    return stream.getvalue()


def _pack(study: Study) -> bytes:
    """By value, as a worker cannot import a notebook. The checks need the cells' text too."""
    cells = {
        file: entry
        for file, entry in list(linecache.cache.items())
        if len(entry) == 4 and entry[1] is None  # no time of modification: it is not on disk
    }
    try:
        return _pickled((study, cells))
    except Exception as error:
        raise TypeError(
            f"the kernel, inputs, reference and measure cannot be sent to a worker: {error}"
        ) from error


def _evaluate_packed(packed: bytes, point: bytes) -> Result:
    # The worker imported the workbench to reach this function, so `nki` is there to unpickle.
    study, cells = cloudpickle.loads(packed)
    linecache.cache.update(cells)
    return study.evaluate(*cloudpickle.loads(point))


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
            bar = progress_bar(progress, total=len(points), unit="point")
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
