"""Evaluates a sweep's points, here or on an executor whose workers may die."""

from __future__ import annotations

import contextlib
import importlib
import io
import itertools
import linecache
import marshal
import warnings
from collections.abc import Generator, Iterator, Mapping
from concurrent.futures import (
    FIRST_COMPLETED,
    BrokenExecutor,
    Executor,
    Future,
    ProcessPoolExecutor,
    wait,
)
from concurrent.futures.process import BrokenProcessPool
from types import CodeType, ModuleType
from typing import Any

import cloudpickle

from workbench.core.process.user_code import NKI_PACKAGES, package_of
from workbench.studies.sweep.study import Point, Result, Study, failure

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
