"""What a legacy tensor is stored in: one tile, or one for each block, each made at first use."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from workbench.core.findings import Stack
from workbench.core.values import dtypes
from workbench.core.values.dtypes import DType
from workbench.emulator.frontends.legacy.kernel_state import CoreLaunch
from workbench.emulator.frontends.legacy.tensors.indices import Shape
from workbench.emulator.frontends.nki.lowering import fill, new_tile
from workbench.emulator.machine.memory import Tensor as Tile

# What an instruction does with a view. An update keeps some of it; a product is a matmul's result.
READ, UPDATE, WRITE, PRODUCT = range(4)

Place = Callable[[Shape], tuple[int, int]]  # a block's index to its (partition, byte)


class Block:
    """A tile of the machine, and what has been done to it."""

    __slots__ = ("awaits_initial", "loop_reduced", "preloaded", "tile", "written_at")

    def __init__(self, tile: Tile) -> None:
        self.tile = tile
        self.awaits_initial = False
        self.written_at: dict[Any, int] = {}  # by view, within parallel loops
        self.preloaded = False  # whether it holds values that are neither products nor zeros
        self.loop_reduced: set[Any] | None = None  # the views that `nl.loop_reduce` has started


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
