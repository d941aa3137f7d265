"""The values that a run's instructions read and wrote, in bounded memory.

Only a window of instructions is kept. The values outside it come from another replay.
"""

import contextlib
import math
import traceback
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import accumulate, takewhile
from typing import Any, NamedTuple, TypeVar

import numpy as np

from workbench.analysis.dependence import element, last_write, sources
from workbench.core.findings import ERROR, Finding, KernelError
from workbench.core.trace import Instruction, Trace
from workbench.core.values.nested import copy_arrays
from workbench.emulator.machine.replay import Inputs, replay
from workbench.emulator.machine.watchers import Finished, Operand, Watcher
from workbench.runners.dispatch import run_emulated
from workbench.runners.non_finite import NonFinite
from workbench.runners.run import Run

W = TypeVar("W", bound=Watcher)

_STEPS_BACK = 256
_BYTES_PER_TILE = 512  # Python's own objects, which outweigh the values of a tiny tile


class Values(NamedTuple):
    """Each operand as partitions by columns, cut short if it is too large to keep."""

    read: list[np.ndarray]
    written: list[np.ndarray]

    @property
    def nbytes(self) -> int:
        return _BYTES_PER_TILE + sum(t.nbytes + _BYTES_PER_TILE for t in self.read + self.written)


def _rows(shape: tuple[int, ...]) -> int:
    return shape[0] if len(shape) > 1 and all(shape) else 1


def _first(mask: np.ndarray) -> tuple[int, int]:
    """The row and the column of the first marked element."""
    return divmod(int(np.argmax(mask)), mask.size // _rows(mask.shape))


def _index(shape: tuple[int, ...], row: int, column: int) -> tuple[int, ...]:
    flat = row * (math.prod(shape) // _rows(shape)) + column
    return tuple(map(int, np.unravel_index(flat, shape)))


def _matrix(values: np.ndarray, limit: int) -> np.ndarray:
    rows = _rows(values.shape)
    matrix = values.reshape(rows, -1)
    if matrix.nbytes <= limit:
        return matrix
    elements = max(limit // matrix.itemsize, 1)
    return matrix[:elements, : max(elements // rows, 1)]


class _Window(Watcher):
    """Keeps a quarter of `limit` for steps before `focus`, one for it, and half after."""

    def __init__(self, trace: Trace, focus: int, limit: int) -> None:
        self._quarter = limit // 4
        before = self._fitting(trace[max(focus - _STEPS_BACK, 0) : focus][::-1], self._quarter)
        after = self._fitting(trace[focus + 1 :], 2 * self._quarter)
        self.kept = {at: Values([], []) for at in range(focus - before, focus + after + 1)}
        self._unfinished = set(self.kept)

    def _fitting(self, steps: Sequence[Instruction], room: int) -> int:
        sizes = (sum(r.nbytes + _BYTES_PER_TILE for r in step.regions) for step in steps)
        totals = accumulate(min(size + _BYTES_PER_TILE, self._quarter) for size in sizes)
        return len(list(takewhile(lambda total: total <= room, totals)))

    def wants(self, position: int) -> bool:
        return position in self.kept

    def see(self, operand: Operand, values: np.ndarray) -> None:
        share = self._quarter // (len(self.trace[operand.position].regions) + 1) - _BYTES_PER_TILE
        getattr(self.kept[operand.position], operand.role).append(_matrix(values, share).copy())

    def done(self, position: int) -> None:
        self._unfinished.remove(position)
        if not self._unfinished:
            raise Finished


def _as_findings(error: Exception, trace: Trace) -> list[Finding]:
    """Why the kernel stopped, at its own line, and then whatever else was found."""
    if isinstance(error, KernelError):
        return error.findings
    frames = traceback.walk_tb(error.__traceback__)
    places = [(frame.f_code.co_filename, line) for frame, line in frames]
    stack = tuple(p for p in places if p[0] in trace.sources)[-1:]
    return [Finding(type(error).__name__, ERROR, str(error), stack)]


class Recording:
    """One run of a kernel on copies of its arguments. `failure` is what stopped it, if anything."""

    def __init__(
        self, kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any], limit: int
    ) -> None:
        self._limit, self.trace = limit, Trace("", "", 0, "")
        self.run: Run | None = None
        self.failure: Finding | None = None
        try:
            args, kwargs = copy_arrays((tuple(args), dict(kwargs)))
            self.run = run_emulated(kernel, args, kwargs, on_trace=self._begin)
            self.findings: list[Finding] = self.run.findings
        except Exception as error:
            if not self.trace:
                raise
            self.failure, *self.findings = _as_findings(error, self.trace)
        if not self.trace:
            raise ValueError("this call issues no instruction, so there is nothing to step through")
        self._kept: dict[int, Values] = {}

    def _begin(self, trace: Trace, inputs: Inputs) -> None:
        self.trace, self._inputs = trace, copy_arrays(inputs)

    @property
    def nbytes(self) -> int:
        return sum(values.nbytes for values in self._kept.values())

    def values(self, position: int) -> Values:
        """An instruction that did not finish has written nothing."""
        if position not in self._kept:
            self._kept = self._replayed(_Window(self.trace, position, self._limit)).kept
        return self._kept[position]

    def writer(
        self, position: int, operand: int, row: int, column: int
    ) -> tuple[int, int, int] | None:
        """The position, row and column at which an element of `reads[operand]` was written."""
        region = self.trace[position].reads[operand]
        link = last_write(self.trace, region, _index(region.shape, row, column), position)
        if link is None:
            return None
        return link.position, *_first(next(mask for mask in link.written if mask.any()))

    def unfit_sources(self, position: int, row: int, column: int) -> dict[int, tuple[int, int]]:
        """By operand, the row and column of a NaN or an infinity that an element of dst is from."""
        step = self.trace[position]
        wanted = [np.zeros(region.shape, bool) for region in step.writes]
        wanted[0] = element(step.writes[0], _index(step.writes[0].shape, row, column))
        unfit = (
            mask & self._non_finite.masks(Operand(position, "read", number), mask.shape)[0]
            for number, mask in enumerate(sources(step, wanted))
        )
        return {number: _first(mask) for number, mask in enumerate(unfit) if mask.any()}

    def place_of(self, finding: Finding) -> tuple[int, int, int]:
        """The position, row and column of a finding that knows only its line."""
        own = [at for at, step in enumerate(self.trace) if step.stack == finding.stack]
        if finding.code == "non-finite" and self.run:
            seen = self._non_finite
            floats = ((r, seen.result(r)) for r, tensor in seen.results if tensor._storage.written)
            for at, number, index, *_ in seen.origins((r, ~np.isfinite(v)) for r, v in floats):
                if at in own:
                    return at, *_first(element(self.trace[at].writes[number], index))
        for at in own if finding.code == "uninitialized-read" else ():
            for number, region in enumerate(self.trace[at].reads):  # fresh floats hold NaN
                _, nans = self._non_finite.masks(Operand(at, "read", number), region.shape)
                if nans.any():
                    return at, *_first(nans)
        return own[0] if own else len(self.trace) - 1, 0, 0

    def next_non_finite(self, after: int) -> tuple[int, int, int] | None:
        """The position, row and column of the next NaN or infinity that an instruction writes."""
        seen = self._non_finite
        for operand in seen.writers():
            if operand.position > after:
                shape = seen.trace[operand.position].writes[operand.number].shape
                return operand.position, *_first(seen.masks(operand, shape)[0])
        return None

    @cached_property
    def _non_finite(self) -> NonFinite:
        return self._replayed(NonFinite())

    def _replayed(self, watcher: W) -> W:
        # A run that failed ends in the same fault, or with its cores waiting for each other.
        with contextlib.suppress(KernelError) if self.failure else contextlib.nullcontext():
            replay(self.trace, self._inputs, watcher)
        return watcher
