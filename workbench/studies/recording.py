"""The values that a run's instructions read and wrote, in bounded memory.

Only a window of instructions is kept. The values outside it come from another replay.
"""

import contextlib
import math
import traceback
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np

from workbench.analysis.dependence import element, last_write, sources
from workbench.core.findings import ERROR, Finding, KernelError
from workbench.core.trace import Trace
from workbench.core.values.nested import copy_arrays
from workbench.emulator.machine.replay import Finished, Inputs, Operand, Watcher, replay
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

    def __init__(self, focus: int, limit: int) -> None:
        self._seen: dict[int, Values] = {}  # of instructions that have not finished
        self.kept: dict[int, Values] = {}
        self._focus = focus
        self._quarter = limit // 4
        self._bytes_before = self._bytes_after = 0
        self._full = False

    def wants(self, position: int) -> bool:
        return not self._full and position >= self._focus - _STEPS_BACK

    def see(self, operand: Operand, values: np.ndarray) -> None:
        instruction = self.trace[operand.position]
        share = self._quarter // (len(instruction.reads + instruction.writes) + 1) - _BYTES_PER_TILE
        seen = self._seen.setdefault(operand.position, Values([], []))
        getattr(seen, operand.role).append(_matrix(values, share).copy())

    def done(self, position: int) -> None:
        values = self.kept[position] = self._seen.pop(position, Values([], []))
        if position < self._focus:
            self._bytes_before += values.nbytes
            while self._bytes_before > self._quarter:
                self._bytes_before -= self.kept.pop(min(self.kept)).nbytes
        elif position > self._focus:
            self._bytes_after += values.nbytes
            if self._bytes_after > 2 * self._quarter:
                self._bytes_after -= self.kept.pop(position).nbytes
                self._full = True
        # An instruction that waits for another core is recorded after later ones.
        if self._full and self._focus in self.kept:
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
        self, kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any], focus: int, limit: int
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
        self._window = self._replayed(_Window(min(focus, len(self.trace) - 1), limit))

    def _begin(self, trace: Trace, inputs: Inputs) -> None:
        self.trace, self._inputs = trace, copy_arrays(inputs)

    @property
    def nbytes(self) -> int:
        return sum(values.nbytes for values in self._window.kept.values())

    def values(self, position: int) -> Values:
        """Empty for an instruction that did not finish."""
        if position not in self._window.kept:
            self._window = self._replayed(_Window(position, self._limit))
        return self._window.kept.setdefault(position, Values([], []))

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
