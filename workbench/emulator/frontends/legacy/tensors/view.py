"""A view of a legacy tensor, and the tile of the machine that an instruction gets for it."""

from __future__ import annotations

import math
from typing import Any

from workbench.emulator.frontends.legacy import rules
from workbench.emulator.frontends.legacy.kernel_state import Program
from workbench.emulator.frontends.legacy.tensors.boxes import Box, spelt_out
from workbench.emulator.frontends.legacy.tensors.geometry import Gather, Geometry
from workbench.emulator.frontends.legacy.tensors.indices import Shape
from workbench.emulator.frontends.legacy.tensors.memory import READ, UPDATE, WRITE, Block
from workbench.emulator.frontends.nki.lowering import broadcast, converted
from workbench.emulator.machine.cores import report, stop
from workbench.emulator.machine.memory import Indirection
from workbench.emulator.machine.memory import Tensor as Tile


class View(Geometry):
    __slots__ = ()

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
            size = self._block_size()
            number, offset = divmod(offset, size)
            if max(strides) >= size and _spans_blocks(shape, strides, size):
                rules.not_emulated("only a copy can take an operand that spans blocks")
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
                stop(rules.OUT_OF_BOUNDS, f"{taken} outside {where}")

    def _indirection(self, gather: Gather, box: Box) -> Indirection:
        index, parts = gather.index, spelt_out(box, self.shape)
        rows = parts[0] if index._strides[0] else parts[0][:1]
        if any(
            len(part) > 1 and step for part, step in zip(parts[1:], index._strides[1:], strict=True)
        ):
            rules.not_emulated("only a copy can take an index tile with several columns")
        if len(rows) > 1 and (self._on_chip or self._strides[0]):
            rules.not_emulated("an index for each partition can choose only rows of HBM")
        tile = index._access((rows, *[part[:1] for part in parts[1:]]), READ)[0]
        tile = tile._restride((len(rows), 1), (tile.strides[0], 1))
        return Indirection(
            "vector" if len(rows) > 1 else "scalar", tile, gather.stride, gather.last
        )


def _spans_blocks(shape: Shape, strides: Shape, size: int) -> bool:
    return any(count > 1 and step >= size for count, step in zip(shape, strides, strict=True))


def _follow_dependencies(program: Program, block: Block, key: Any, use: int) -> None:
    """Accesses are matched by their exact pattern, which costs one look-up."""
    then = block.written_at.get(key)
    if then is not None and then != program.now and (loop := program.earlier_iteration(then)):
        if use == READ:
            report(rules.CARRIED_DEPENDENCY, f"this reads what an earlier {loop.what} wrote")
        else:
            report(rules.SAME_DESTINATION, f"this writes where an earlier {loop.what} wrote")
    if use != READ:
        block.written_at[key] = program.now
