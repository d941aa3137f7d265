"""A view of a legacy tensor: its memory, its geometry, and the tile that an instruction gets."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from workbench.core.findings import Stack
from workbench.core.trace import ON_CHIP, row_major_strides
from workbench.core.values import dtypes
from workbench.core.values.dtypes import DType, as_dtype
from workbench.emulator.frontends.legacy.grid import CoreLaunch, Program
from workbench.emulator.frontends.legacy.tensors.indices import Box, Index, Mask, Shape, spelt_out
from workbench.emulator.frontends.nki.lowering import broadcast, converted, fill, new_tile
from workbench.emulator.machine import layout
from workbench.emulator.machine.cores import report, stop
from workbench.emulator.machine.memory import Indirection
from workbench.emulator.machine.memory import Tensor as Tile

# What an instruction does with a view. An update keeps some of it; a product is a matmul's result.
READ, UPDATE, WRITE, PRODUCT = range(4)

Place = Callable[[Shape], tuple[int, int]]  # a block's index to its (partition, byte)


@dataclass(slots=True, eq=False)
class Block:
    """A tile of the machine, and what has been done to it."""

    tile: Tile
    awaits_initial: bool = False
    written_at: dict[Any, int] = field(default_factory=dict)  # by view, within parallel loops
    preloaded: bool = False  # whether it holds values that are neither products nor zeros
    loop_reduced: set[Any] | None = None  # the views that `nl.loop_reduce` has started


class Memory:
    """`block_shape` tiles of `tile_shape`. A tensor in HBM is one block, whatever its size."""

    block_shape: Shape = ()
    name = ""
    place: Place | None = None
    initial: Any = None
    lazy = False  # whether zeros in PSUM are left to the first matmul, even where it misses them
    writes = 0  # how often it has been handed to an instruction that writes
    # Of a result that has no tile yet, since it went elsewhere: gives it its values after all.
    restore: Callable[[Memory], None] | None = None

    def __init__(
        self, launch: CoreLaunch, tile_shape: Shape, dtype: DType, space: str, stack: Stack
    ) -> None:
        self.launch, self.space, self.stack = launch, space, stack
        self.tile_shape, self.tile_size = tile_shape, math.prod(tile_shape)
        self.dtype = self.stored_dtype = dtype
        self.blocks: dict[int, Block] = {}

    @classmethod
    def holding(cls, launch: CoreLaunch, tensor: Tile) -> Memory:
        buffer = tensor._region.buffer
        memory = cls(launch, tensor.shape, tensor.dtype, buffer.space, buffer.stack)
        memory.blocks[0], memory.name = Block(tensor), buffer.name
        return memory

    def widen(self) -> bool:
        """PSUM that a matmul writes first holds float32, whichever float was declared."""
        if not (self.blocks or self.place or self.dtype.is_integer):
            self.stored_dtype = dtypes.float32
        return self.stored_dtype is dtypes.float32

    def new_block(self, number: int, use: int, is_whole: bool) -> Block:
        if restore := self.restore:
            self.restore = None
            with self.launch.program.aside():
                restore(self)
            if number in self.blocks:
                return self.blocks[number]
        index: tuple[int, ...] = ()
        name = self.name
        if self.block_shape and (name or self.place):
            index = tuple(map(int, np.unravel_index(number, self.block_shape)))
            name = name and f"{name}{list(index)}"
        zeros = None
        if self.lazy and self.initial == 0 and use == PRODUCT and not (is_whole or self.place):
            zeros = np.zeros((), self.stored_dtype.storage)
        core = self.launch.core
        pinned, core.pinned_stack = core.pinned_stack, self.stack
        address = self.place(index) if self.place else None
        tile = new_tile(self.tile_shape, self.stored_dtype, self.space, name, address, zeros)
        core.pinned_stack = pinned
        block = self.blocks[number] = Block(tile)
        block.awaits_initial = self.initial is not None and zeros is None
        return block

    def initialize(self, block: Block, use: int, is_whole: bool) -> None:
        """Fill a block with the initial value, unless this access makes that needless."""
        starts_sum = use == PRODUCT and self.initial == 0
        if block.tile._storage.written:
            block.awaits_initial = False
        elif not (is_whole and (use == WRITE or starts_sum)):
            core = self.launch.core
            pinned, core.pinned_stack = core.pinned_stack, self.stack
            fill(block.tile, self.initial)
            core.pinned_stack = pinned
            block.preloaded |= self.initial != 0


Term = tuple[int, int, int]  # an old dimension moves, along a new axis, by a step


class Overhang(NamedTuple):
    """The positions that a view takes along one dimension, some of which are outside it."""

    positions: Index
    extent: int
    dim: int


class Gather(NamedTuple):
    """A tile whose values, times `stride`, are added to a view's offset at run time."""

    index: Any  # a view of it, with the same axes
    stride: int
    last: int


class View:
    """Strides and the offset count elements of the whole tensor, through all of its blocks."""

    __slots__ = (
        "_dtype", "_gather", "_mask", "_memory", "_offset", "_overhangs",
        "_partition_axis", "_strides", "shape",
    )  # fmt: skip

    def __init__(
        self, memory: Memory, dtype: DType, shape: Shape, strides: Shape, offset: int, axis: int
    ) -> None:
        self._memory, self._dtype = memory, dtype
        self.shape, self._strides, self._offset = shape, strides, offset
        self._partition_axis = axis  # 0 in HBM
        self._overhangs: tuple[Overhang, ...] = ()
        self._gather: Gather | None = None
        self._mask: Mask | bool | None = None  # of a matmul's operand

    @classmethod
    def _over(cls, memory: Memory) -> Self:
        shape = memory.block_shape + memory.tile_shape
        strides = row_major_strides(shape)
        return cls(memory, memory.dtype, shape, strides, 0, len(memory.block_shape))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def _on_chip(self) -> bool:
        return self._memory.space in ON_CHIP

    def _describe(self) -> str:
        return f"a {self.shape} {self._dtype} tensor in {self._memory.space}"

    def _is_same_view(self, other: Any) -> bool:
        return (
            isinstance(other, View)
            and other._memory is self._memory
            and other._offset == self._offset
            and other.shape == self.shape
            and other._strides == self._strides
            and other._dtype is self._dtype
            and other._gather is self._gather
        )

    def _mapped(
        self, shape: Shape, terms: Sequence[Term], starts: Sequence[int] = (), axis: int = 0
    ) -> Self:
        """The view in which old dimension d is at `starts[d]`, plus its terms."""

        def through(steps: Shape, start: int) -> tuple[Shape, int]:
            new = [0] * len(shape)
            for dim, along, step in terms:
                new[along] += steps[dim] * step
            return tuple(new), start + sum(map(operator.mul, steps, starts))

        strides, offset = through(self._strides, self._offset)
        view = type(self)(self._memory, self._dtype, shape, strides, offset, axis)
        for old in self._overhangs:
            index = Index(shape, *through(old.positions.steps, old.positions.start))
            view._overhangs += (old._replace(positions=index),)
        if self._gather is not None:
            view._gather = self._gather._replace(
                index=self._gather.index._mapped(shape, terms, starts)
            )
        return view

    def _permuted(self, order: Sequence[int]) -> Self:
        terms = [(dim, axis, 1) for axis, dim in enumerate(order)]
        return self._mapped(tuple(self.shape[dim] for dim in order), terms)

    def _reshaped(self, shape: Shape) -> Self | None:
        """The same elements in `shape`, if a view can have it. The partitions must come first."""
        if math.prod(shape) != self.size:
            return None
        old = [dim for dim, count in enumerate(self.shape) if count != 1]
        new = [axis for axis, count in enumerate(shape) if count != 1]
        if [self.shape[dim] for dim in old] == [shape[axis] for axis in new]:
            return self._mapped(shape, [(dim, axis, 1) for dim, axis in zip(old, new, strict=True)])
        if self._overhangs or self._gather:
            return None
        try:
            result = layout.reshape(
                layout.Layout(self.shape, self._strides, self._offset), shape, 0
            )
        except layout.LayoutError:
            return None
        return type(self)(self._memory, self._dtype, *result, 0)

    def _fitted(self, shape: Shape) -> Self | None:
        """Reshaped or broadcast to `shape`. Where ranks differ, first dimensions go together."""
        own = self.shape
        if own == shape:
            return self
        keeps_partitions = not self._on_chip or own[0] == shape[0]
        if keeps_partitions and (reshaped := self._reshaped(shape)) is not None:
            return reshaped
        extra = len(shape) - len(own)
        for axes in (range(len(own)), (0, *range(1 + extra, len(shape)))):
            pairs = [
                (dim, axis) for dim, axis in enumerate(axes) if dim < len(own) and own[dim] != 1
            ]
            in_order = all(0 < axis < len(shape) or dim == 0 for dim, axis in pairs)
            if in_order and all(own[dim] == shape[axis] for dim, axis in pairs):
                return self._mapped(shape, [(dim, axis, 1) for dim, axis in pairs])
        return None

    def _as_tile(self) -> Self:
        """With the partition dimension first, and at least one free dimension."""
        view, axis = self, self._partition_axis
        if axis:
            if math.prod(self.shape[:axis]) > 1:
                stop("legacy-not-a-tile", f"{self._describe()} has {axis} block dimensions")
            view = self._permuted(range(axis, len(self.shape)))
        if len(view.shape) < 2:
            return view._mapped((view.size, 1), [(0, 0, 1)] * len(view.shape))
        return view

    def _axes_of_many_instructions(self) -> list[int]:
        """The axes that cross blocks or the columns of an index tile, which no instruction does."""
        axes = self._axes_across_blocks(self.shape) if self._memory.block_shape else []
        if self._gather is not None:
            axes += [axis for axis, step in enumerate(self._gather.index._strides) if axis and step]
        return axes

    def _axes_across_blocks(self, shape: Shape) -> list[int]:
        size, steps = self._block_size(), enumerate(zip(shape, self._strides, strict=True))
        return [axis for axis, (count, step) in steps if count > 1 and abs(step) >= size]

    def _block_size(self) -> int:
        return self._memory.tile_size * self._memory.dtype.itemsize // self._dtype.itemsize

    def _read(self, box: Box = None) -> Tile:
        """The machine's tile for `box`. One that repeats a partition is copied to each."""
        if self._strides[0] or self.shape[0] == 1 or not self._on_chip:
            return self._access(box, READ)[0]
        parts = spelt_out(box, self.shape)
        distinct = [p if step else p[:1] for p, step in zip(parts, self._strides, strict=True)]
        return broadcast(self._access(tuple(distinct), READ)[0], tuple(map(len, parts)))

    def _write(self, box: Box = None, use: int = WRITE) -> Tile:
        tile, block = self._access(box, use)
        block.preloaded = True
        return tile

    def _update(self, box: Box = None) -> Tile:
        """For an instruction that keeps some of what is there."""
        return self._write(box, UPDATE)

    def _starts_reduction(self, box: Box) -> bool:
        """Whether this is the first term that `nl.loop_reduce` brings to a view with no values."""
        block = self._access(box, UPDATE)[1]
        if block.loop_reduced is None:
            if block.tile._storage.written:
                return False
            block.loop_reduced = set()
        key = self._offset, self.shape, self._strides
        is_new = key not in block.loop_reduced
        block.loop_reduced.add(key)
        return is_new

    def _access(self, box: Box, use: int) -> tuple[Tile, Block]:
        memory, shape, strides, offset = self._memory, self.shape, self._strides, self._offset
        if self._overhangs:
            self._check_bounds(spelt_out(box, shape))
        if box is not None:
            offset += sum([part.start * step for part, step in zip(box, strides, strict=True)])
            shape = tuple(map(len, box))
        number = 0
        if memory.block_shape:
            number, offset = divmod(offset, self._block_size())
            if self._axes_across_blocks(shape):
                stop("not-emulated", "only a copy can take an operand that spans blocks")
        program = memory.launch.program
        block = memory.blocks.get(number)
        if block is None or block.awaits_initial:
            is_whole = memory.initial is not None and math.prod(shape) == self._block_size()
            is_whole &= not self._gather
            block = block or memory.new_block(number, use, is_whole)
            if block.awaits_initial:
                memory.initialize(block, use, is_whole)
        if use != READ:
            memory.writes += 1
        if program.loops and program.reducing is not memory and self._gather is None:
            _follow_dependencies(program, block, (offset, shape, strides), use)
        base, writing = block.tile, program.writing
        if (
            use == READ
            and writing is not None
            and writing._memory is memory
            and not self._is_same_view(writing)
        ):
            if block not in program.before_writing:
                program.before_writing[block] = converted(base, None)
            base = program.before_writing[block]
        dtype = base.dtype if self._dtype is memory.dtype else self._dtype
        if self._gather is not None:
            indirection = self._indirection(self._gather, box)
            return base._restride(shape, self._tidy(shape), offset, dtype, indirection), block
        if 1 in shape:
            strides = self._tidy(shape)
        if (
            not offset
            and shape == base.shape
            and strides == base._region.strides
            and dtype is base.dtype
        ):
            return base, block
        return base._restride(shape, strides, offset, dtype), block

    def _tidy(self, shape: Shape) -> Shape:
        """The strides, with the usual one wherever a size of 1 makes it arbitrary."""
        first = self._block_size() // self._memory.tile_shape[0] if self._on_chip else 1
        steps = enumerate(zip(shape, self._strides, strict=True))
        return tuple([step if n > 1 else 1 if axis else first for axis, (n, step) in steps])

    def _check_bounds(self, box: tuple[range, ...]) -> None:
        for index, extent, dim in self._overhangs:
            low, high = index.within(box).bounds()
            if low < 0 or high >= extent:
                taken = f"index {low} is" if low == high else f"indices {low} to {high} reach"
                name = self._memory.name or f"the tensor of line {self._memory.stack[0][1]}"
                where = f"dimension {dim} of {name}, which has size {extent}"
                stop("legacy-out-of-bounds", f"{taken} outside {where}")

    def _indirection(self, gather: Gather, box: Box) -> Indirection:
        index, parts = gather.index, spelt_out(box, self.shape)
        rows = parts[0] if index._strides[0] else parts[0][:1]
        if any(
            len(part) > 1 and step for part, step in zip(parts[1:], index._strides[1:], strict=True)
        ):
            stop("not-emulated", "only a copy can take an index tile with several columns")
        if len(rows) > 1 and (self._on_chip or self._strides[0]):
            stop("not-emulated", "an index for each partition can choose only rows of HBM")
        tile = index._access((rows, *[part[:1] for part in parts[1:]]), READ)[0]
        tile = tile._restride((len(rows), 1), (tile.strides[0], 1))
        return Indirection(
            "vector" if len(rows) > 1 else "scalar", tile, gather.stride, gather.last
        )


def _follow_dependencies(program: Program, block: Block, key: Any, use: int) -> None:
    """Accesses are matched by their exact pattern, which costs one look-up."""
    then = block.written_at.get(key)
    if then is not None and then != program.now and (loop := program.earlier_iteration(then)):
        if use == READ:
            report("legacy-carried-dependency", f"this reads what an earlier {loop.what} wrote")
        else:
            report("legacy-same-destination", f"this writes where an earlier {loop.what} wrote")
    if use != READ:
        block.written_at[key] = program.now


TFLOAT32 = np.dtype("V4")  # as in AWS's API: NumPy has no such float

_WEAK = {bool: dtypes.uint8, int: dtypes.int32, float: dtypes.float32}


@functools.cache
def machine_dtype(dtype: Any) -> DType:
    return dtypes.tfloat32 if dtype is TFLOAT32 else as_dtype(dtype)


def numpy_dtype(dtype: DType) -> np.dtype[Any]:
    if dtype is dtypes.tfloat32:
        return TFLOAT32
    return np.dtype(np.bool_) if dtype is dtypes.bool_ else dtype.storage


def dtype_of_number(value: Any) -> DType:
    """A Python number counts as the widest type of its kind, and so does a 64-bit one."""
    if not isinstance(value, np.generic) or value.itemsize > 4:
        return _WEAK[type(np.asarray(value).item())]
    return machine_dtype(value.dtype)


@functools.cache
def promote(first: DType, second: DType) -> DType:
    """A float beats an integer. Within a kind, it is the narrowest type that holds both."""
    if first is second:
        return first
    if first.is_integer != second.is_integer:
        return second if first.is_integer else first
    if first.is_integer:
        wide = np.promote_types(first.storage, second.storage)
        return dtypes.float32 if wide.itemsize > 4 else as_dtype(wide)
    if first.itemsize == second.itemsize:
        return dtypes.bfloat16 if first.itemsize == 1 else dtypes.float32
    return first if first.itemsize > second.itemsize else second
