"""Run a kernel over a grid of shapes, parameters and targets."""

import contextlib
import importlib
import io
import itertools
import linecache
import marshal
import math
import operator
import os
import pickle
import signal
import subprocess
import sys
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
from contextlib import closing
from functools import partial
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import cloudpickle

from workbench.core.process.files import ending_with_us, scratch_folder
from workbench.core.process.frames import brief_interrupts
from workbench.core.process.progress import progress_bar
from workbench.core.process.user_code import NKI_PACKAGES, kernel_name, package_of
from workbench.core.values.comparing import Tolerance
from workbench.studies.sweep.result import Journal, Sweep
from workbench.studies.sweep.study import (
    Point,
    Result,
    Study,
    failure,
    points_of,
)

_MOST_IN_FLIGHT = 2048

Task = tuple[Point, Result | None]  # with its stored result


def evaluate_all(
    study: Study, points: Mapping[int, Task], executor: Executor | None, seconds: float | None
) -> Generator[tuple[int, Result], None, None]:
    """Each point's number and result, as they finish."""
    call = operator.call if seconds is None else partial(isolated, seconds=seconds)
    if executor is None:
        sharing: dict[Any, list[int]] = {}
        for number, (point, _) in points.items():
            sharing.setdefault(study.data_key(point), []).append(number)
        last: dict[Any, Any] = {}
        for number in itertools.chain(*sharing.values()):
            yield number, study.evaluate(*points[number], last, call)
        return
    packed = _pack(partial(study.evaluate, last={}, call=call))
    lost: dict[int, BaseException] = {}
    for number, outcome in _run_on(executor, packed, points):
        if isinstance(outcome, BaseException):
            lost[number] = outcome
        else:
            yield number, outcome
    pool: Executor | None = executor
    if any(isinstance(error, BrokenProcessPool) for error in lost.values()):
        message = f"a worker died and broke the pool: running {len(lost)} points one at a time"
        warnings.warn(message, stacklevel=3)
        pool = None
    # A worker that dies takes innocent points with it, so each gets one more try by itself.
    with contextlib.ExitStack() as own_pools:
        for number in sorted(lost):
            pool = pool or own_pools.enter_context(ProcessPoolExecutor(1))
            ((_, outcome),) = _run_on(pool, packed, {number: points[number]})
            yield number, failure(outcome) if isinstance(outcome, BaseException) else outcome
            pool = None if isinstance(outcome, BrokenProcessPool) else pool


def _run_on(
    executor: Executor, packed: bytes, points: Mapping[int, Task]
) -> Iterator[tuple[int, Result | BaseException]]:
    waiting = list(points)[::-1]
    running: dict[Future[Result], int] = {}
    try:
        while waiting or running:
            while waiting and len(running) < _MOST_IN_FLIGHT:
                task = _pickled(points[number := waiting.pop()])
                try:
                    running[executor.submit(_evaluate_packed, packed, task)] = number
                except BrokenExecutor as error:
                    yield number, error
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


def _pack(work: Callable[..., Any]) -> bytes:
    """By value, as a worker cannot import a notebook. The checks need the cells' text too."""
    cells = {
        file: entry
        for file, entry in list(linecache.cache.items())
        if len(entry) == 4 and entry[1] is None  # no time of modification: it is not on disk
    }
    try:
        return _pickled((work, cells))
    except Exception as error:
        raise TypeError(
            f"the kernel, inputs, reference and measure cannot be sent to a worker: {error}"
        ) from error


def _evaluate_packed(packed: bytes, point: bytes) -> Result:
    # The worker imported the workbench to reach this function, so `nki` is there to unpickle.
    work, cells = cloudpickle.loads(packed)
    linecache.cache.update(cells)
    return work(*cloudpickle.loads(point))


def check_timeout(seconds: Any) -> float:
    if not (isinstance(seconds, int | float) and 0 < seconds < math.inf):
        raise ValueError(f"the timeout must be a number of seconds above 0, not {seconds!r}")
    return seconds


def isolated(function: Callable[..., Any], *args: Any, seconds: float, memory: int = -1) -> Any:
    """Call it in a process of its own, whose printing goes to standard error.

    The clock starts once that has the call. `memory` bounds its bytes. Raises TimeoutError, or
    ChildProcessError if the process ends without a result.
    """
    with scratch_folder() as folder:
        (file := folder / "call").write_bytes(_pack(partial(function, *args)))
        start = f"import sys; sys.path[:] = sys.argv[3:]; import {__name__} as m; m._serve()"
        command = [sys.executable, "-c", start, str(file), str(memory), *sys.path]
        pipes: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, **pipes, start_new_session=True) as child:
            try:
                with ending_with_us(-child.pid):
                    child.stdout.read()  # type: ignore[union-attr]
                    status = child.wait(seconds)
            except subprocess.TimeoutExpired:
                raise TimeoutError(f"it was stopped after {seconds:g} s") from None
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)  # with whatever it started
        if not (answer := folder / "result").exists():
            how = f"with status {status}" if status >= 0 else f"by {signal.strsignal(-status)}"
            raise ChildProcessError(f"its process ended {how}, and gave no result")
        return pickle.loads(answer.read_bytes())


def _serve() -> None:
    import resource  # which Windows lacks

    file, memory = Path(sys.argv[1]), int(sys.argv[2])
    work, cells = cloudpickle.loads(file.read_bytes())
    linecache.cache.update(cells)
    os.dup2(2, 1)  # which closes the pipe, and so starts the clock
    if memory > 0:
        resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
    file.write_bytes(pickle.dumps(work()))
    file.rename(file.with_name("result"))
    sys.stdout.flush()
    os._exit(0)  # whatever threads it has left


def sweep(
    kernel: Any,
    grid: Mapping[str, Iterable[Any]],
    inputs: Any = (),
    reference: Any = None,
    *,
    measure: Callable[..., Mapping[str, Any]] | None = None,
    rtol: Tolerance = None,
    atol: Tolerance = None,
    file: str | os.PathLike[str] | None = None,
    executor: Any = None,
    timeout: float | None = None,
    progress: bool = True,
    **fixed: Any,
) -> Sweep:
    """Run a kernel or a built-in operation at every combination of the values in `grid`.

    `inputs` is the kernel's arguments, or a function that makes them. `reference` is
    the expected output, or a function of those arguments. `measure(run)` returns extra columns.
    Each name in `grid` or `fixed` goes to whichever of these, the kernel and `wb.run` take it.

    A point that fails becomes a row with its error. With `file`, finished points are kept as they
    come, and a kernel is not run again for the same inputs and reference. `executor` is any
    `concurrent.futures` one, or a Dask client. With a `timeout` in seconds, each point runs in a
    process of its own. `kernel` may be a list or a dict of several, which are then one more axis.
    """
    with brief_interrupts():
        points = [{}] if grid == {} and not callable(kernel) else points_of(grid)
        seconds = None if timeout is None else check_timeout(timeout)
        kernels = _by_name(kernel)
        if len(kernels) > 1:
            points = [{"kernel": name, **point} for name in kernels for point in points]
        study = Study(kernels, inputs, reference, measure, rtol, atol, fixed, file is not None)
        study.check_names(list(grid))
        if hasattr(executor, "get_executor"):  # a Dask client
            executor = executor.get_executor(pure=False)
        if executor is not None and not callable(getattr(executor, "submit", None)):
            raise TypeError(
                f"executor must be a concurrent.futures.Executor or a Dask client, not {executor!r}"
            )
        problem = study.problem_names(points[0])
        results: dict[int, Result] = {}  # by position in the grid

        def so_far() -> Sweep:
            return Sweep(study.name, [(points[n], results[n]) for n in sorted(results)], problem)

        with contextlib.ExitStack() as stack:
            journal = None if file is None else Journal(file, study, points)
            if journal:
                stack.callback(journal.close)
            stored = journal.stored if journal else {}
            tasks = {number: (point, stored.get(number)) for number, point in enumerate(points)}
            bar = stack.enter_context(progress_bar(progress, total=len(points), unit="point"))
            evaluated = stack.enter_context(closing(evaluate_all(study, tasks, executor, seconds)))
            try:
                for number, result in evaluated:
                    results[number] = result or stored[number]
                    if journal and result:
                        journal.add(number, result)
                    bar.update()
            except KeyboardInterrupt as stop:
                vars(stop)["sweep"] = so_far()
                later = "the same call goes on from there" if file else "file= would let it resume"
                done = f"{len(results):,} of {len(points):,} points"
                stop.add_note(f"{done} are in this exception's .sweep, and {later}")
                raise
        return so_far()


def _by_name(kernels: Any) -> dict[str, Any]:
    listed = kernels if isinstance(kernels, list | tuple | dict) else [kernels]
    named = listed if isinstance(listed, dict) else {kernel_name(each): each for each in listed}
    if not named or len(named) < len(listed):
        raise ValueError("pass one kernel or more, and as a dict by name if their own are the same")
    return {str(name): kernel for name, kernel in named.items()}
