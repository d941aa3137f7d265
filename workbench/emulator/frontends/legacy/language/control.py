"""Index tensors, loops and their reductions, and a program's place in its launch grid."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np

from workbench.core.findings import Stack
from workbench.emulator.frontends.legacy.grid import (
    ParallelLoop,
    Program,
    ProgramId,
    current_program,
    flushed_program,
    nc,
    sizes_of,
    spmd_dim,
)
from workbench.emulator.frontends.legacy.tensors import results
from workbench.emulator.frontends.legacy.tensors.indices import (
    INTEGERS,
    Box,
    Index,
    IndexGrid,
    boxes_of,
)
from workbench.emulator.frontends.legacy.tensors.operands import operator_of, tile_of
from workbench.emulator.frontends.legacy.tensors.subscripts import ShiftedTile
from workbench.emulator.frontends.legacy.tensors.view import Memory, View, machine_dtype
from workbench.emulator.frontends.nki.language import control as current
from workbench.emulator.frontends.nki.language.creation import tile_size
from workbench.emulator.frontends.nki.lowering import is_number
from workbench.emulator.machine.cores import OPERAND, stop, user_stack

__all__ = [
    "affine_range", "arange", "device_print", "ds", "gemm_grid", "gemm_stationary_grid",
    "loop_reduce", "mgrid", "nc", "num_programs", "program_id", "program_ndim", "sequential_range",
    "spmd_dim", "static_range",
]  # fmt: skip


def _values(*bounds: Any) -> range:
    try:
        values = range(*bounds)
    except (TypeError, ValueError):
        stop(OPERAND, f"an index tensor's bounds must be integers, not {bounds}")
    if not values:
        stop(OPERAND, f"the index tensor from {values.start} to {values.stop} is empty")
    return values


@functools.lru_cache(maxsize=1024, typed=True)
def arange(*args: int) -> Index:
    """The integers of `range(*args)`, as an index tensor. Add axes with `[:, None]`."""
    values = _values(*args)
    return Index.over(values, (len(values),), 0)


class _MeshGrid:
    """`mgrid[0:128, 0:512]` gives an index tensor for each slice, all of one shape."""

    def __getitem__(self, key: Any) -> Any:
        parts = key if type(key) is tuple else (key,)
        if not all(type(part) is slice for part in parts):
            stop(OPERAND, f"nl.mgrid takes slices, not {key!r}")
        ranges = [_values(part.start or 0, part.stop, part.step or 1) for part in parts]
        shape = tuple(map(len, ranges))
        indices = IndexGrid(Index.over(values, shape, axis) for axis, values in enumerate(ranges))
        return indices if type(key) is tuple else indices[0]


mgrid = _MeshGrid()


def gemm_grid() -> Any:
    """The indices of a matmul's largest result, or moving operand."""
    return mgrid[0 : tile_size.pmax, 0 : tile_size.gemm_moving_fmax]


def gemm_stationary_grid() -> Any:
    """The indices of a matmul's largest stationary operand."""
    return mgrid[0 : tile_size.pmax, 0 : tile_size.gemm_stationary_fmax]


def ds(start: Any, size: int) -> Any:
    """The slice `start : start + size`. `start` may be a tile of one integer."""
    if isinstance(start, View):
        return ShiftedTile(start, slice(0, size))
    if not isinstance(start, INTEGERS):
        stop(OPERAND, f"nl.ds starts at an integer, not at {start!r}")
    return slice(start, start + size)


def static_range(*args: int) -> range:
    """Python's `range`. The compiler unrolls the loop."""
    indices: range = current.static_range(*args)
    return indices


class sequential_range(Sequence[int]):
    """A loop that the compiler keeps, with its iterations in order."""

    def __init__(self, *args: int, **hints: Any) -> None:
        self._indices = static_range(*args)

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, position: Any) -> Any:
        return self._indices[position]

    def __iter__(self) -> Iterator[int]:
        program = current_program()
        before = program.placed
        for index in self._indices:
            program.placed = before
            yield index


class affine_range(sequential_range):
    """A loop whose iterations the compiler may reorder, so that none may depend on another."""

    def __iter__(self) -> Iterator[int]:
        program = current_program()
        now = program.tick()
        loop = ParallelLoop("iteration of nl.affine_range", now, now)
        program.loops.append(loop)
        try:
            for index in super().__iter__():
                yield index
                loop.iteration_started = program.tick()
        finally:
            program.loops.remove(loop)


def _grid_sizes(axes: Any) -> list[int]:
    """Without a grid there is one program, which is number 0 along any axis."""
    sizes = sizes_of(current_program().launch.grid)
    chosen = range(len(sizes)) if axes is None else np.atleast_1d(axes).tolist()
    if sizes and not all(-len(sizes) <= axis < len(sizes) for axis in chosen):
        stop(OPERAND, f"the launch grid {sizes} has no axis {axes}")
    return [sizes[axis] for axis in chosen if sizes]


def program_id(axis: int) -> int:
    """This program's position along an axis of the launch grid."""
    position = ProgramId(current_program().point[axis] if _grid_sizes(axis) else 0)
    position.axis = axis
    return position


def num_programs(axes: Any = None) -> int:
    """The number of programs along some axes of the launch grid, or along all."""
    return math.prod(_grid_sizes(axes))


def program_ndim() -> int:
    """The number of axes of the launch grid."""
    return len(current_program().launch.grid)


def device_print(prefix: str, x: Any, *, mask: Any = None) -> None:
    """Print a tensor's values at once, after the prefix. An estimate prints nothing."""
    view = None if is_number(x) else tile_of(x, "x")
    computes = flushed_program().launch.core.computes
    for box in boxes_of(mask, () if view is None else view.shape):
        if view is not None:
            tile: Any = view._read(box)
            current.device_print(prefix, tile)
        elif computes:
            print(prefix, x, sep="\n")


@dataclass
class _Total:
    """Of `total = nl.loop_reduce(...)`. Its loop has ended once it is read and an index recurs."""

    tile: View
    indices: set[tuple[int, ...]] = field(default_factory=set)
    is_read: bool = False


@dataclass
class _HeldTerm:
    term: View
    operator: Any
    boxes: Sequence[Box]
    index: tuple[int, ...]
    stack: Stack
    result: View
    dst: View | None = None

    def take(self, dst: View, value: View, adds: bool = False, is_ours: bool = False) -> bool:
        """Only the statement that made the call. One after the loop wants the whole total."""
        if value is not self.result or adds or self.dst is not None:
            return False
        (file, line), *callers = user_stack()
        (own_file, own_line), *own_callers = self.stack[-1 - len(callers) :]
        total = dst._memory.launch.program.loop_totals.get(self.stack)
        if (file, callers) == (own_file, own_callers) and line <= own_line and total is None:
            self.dst = dst._as_tile()
        return self.dst is not None

    def issue(self, program: Program) -> None:
        """A destination that nothing else has written starts from its first term."""
        program.launch.core.pinned_stack = self.stack
        self.result._memory.restore = _refuse_partial_total
        dst = self._join_total(program) if self.dst is None else self.dst
        program.reducing = dst._memory
        if self.boxes and dst._starts_reduction(self.boxes[0]):
            results.copy(dst, self.term, self.boxes)
        else:
            results.accumulate(dst, self.operator, self.term, self.boxes)

    def _join_total(self, program: Program) -> View:
        total, own = program.loop_totals.get(self.stack), self.result._memory
        if total is not None and total.is_read != (self.index in total.indices):
            _refuse_partial_total(own)
        if total is None or total.is_read:
            memory = Memory(program.launch, own.tile_shape, own.dtype, "sbuf", self.stack)
            memory.name = "the result of loop_reduce"
            total = program.loop_totals[self.stack] = _Total(View._over(memory))
        total.indices.add(self.index)
        terms = len(total.indices)

        def read(result: Memory) -> None:
            if len(total.indices) != terms:
                _refuse_partial_total(result)
            result.blocks, total.is_read = total.tile._memory.blocks, True

        own.restore = read
        tile: View = total.tile
        return tile


def _refuse_partial_total(result: Memory) -> NoReturn:
    stop(
        "not-emulated",
        f"it is not clear which terms the nl.loop_reduce of line {result.stack[0][1]} combines. "
        "Create its result before the loop, and write total[...] = nl.loop_reduce(...)",
    )


def loop_reduce(x: Any, op: Any, loop_indices: Any, *, dtype: Any = None, mask: Any = None) -> View:
    """Reduce over loops: `total[...] = nl.loop_reduce(x, np.add, [i])`, or `total = ...`."""
    x = tile_of(x, "x")
    program, stack = flushed_program(), user_stack()
    own = x._dtype if dtype is None else machine_dtype(dtype)
    launch, index = program.launch, tuple(np.ravel(loop_indices).tolist())
    result: View = launch.tensor_type._over(Memory(launch, x.shape, own, "sbuf", stack))
    program.held = _HeldTerm(x, operator_of(op), boxes_of(mask, x.shape), index, stack, result)
    return result
