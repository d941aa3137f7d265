"""NKI 0.7's views of a tensor as a grid of tiles, or of blocks of tiles."""

from __future__ import annotations

import math
import operator
from typing import Any, NamedTuple, Self

from workbench.core.platform import capabilities
from workbench.core.trace import ON_CHIP, row_major_strides
from workbench.core.values.dtypes import DType
from workbench.emulator.frontends.nki.language.creation import is_on_chip, ndarray
from workbench.emulator.frontends.nki.lowering import expect_tensor
from workbench.emulator.frontends.nki.signatures import public
from workbench.emulator.frontends.nki.tensor import NkiTensor
from workbench.emulator.machine.cores import require, stop
from workbench.emulator.machine.enums import MemoryRegion
from workbench.emulator.machine.faults import NOT_EMULATED, OPERAND, OUT_OF_BOUNDS
from workbench.emulator.machine.layout import TRANSPOSE_AXES
from workbench.emulator.machine.objects import NKIObject

__all__ = [
    "NkiBlockGrid",
    "NkiGrid",
    "NkiTileGrid",
    "alloc_blocks",
    "alloc_tiles",
    "blocks",
    "empty_like",
    "tiles",
]


class Axis(NamedTuple):
    """The part of one source dimension that a grid selects."""

    start: int
    size: int
    tile: int = 0  # 0 for a leading dimension that is not tiled
    block: int = 1  # tiles in a block
    open: bool = True  # False once an integer has picked one cell

    @property
    def cell(self) -> int:
        return max(self.tile, 1) * self.block

    @property
    def cells(self) -> int:
        return -(-self.size // self.cell)

    def pick(self, key: Any) -> Axis:
        if isinstance(key, slice):
            first, end, step = key.indices(self.cells)
        elif hasattr(type(key), "__index__") and not isinstance(key, NKIObject):
            index, step = operator.index(key), 1
            first = index + self.cells * (index < 0)
            end = first + 1
        else:
            stop(NOT_EMULATED, f"a grid takes integers and slices here, not {key!r}")
        if step != 1:
            stop(NOT_EMULATED, f"a slice of a grid with step {step} is not emulated")
        if not 0 <= first < end <= self.cells:
            stop(OUT_OF_BOUNDS, f"{key} takes nothing from a grid axis of {self.cells} cells")
        size = min(end * self.cell, self.size) - first * self.cell
        start = self.start + first * self.cell
        return self._replace(start=start, size=size, open=isinstance(key, slice))


class NkiGrid(NKIObject):
    """A selection of tiles. `data` is that selection as a tensor."""

    def __init__(self, tensor: NkiTensor, axes: list[Axis], folded: bool = False) -> None:
        # A folded tensor keeps each row of tiles beside the one before, in the same partitions:
        # its dimensions are partitions, any leading ones, rows of tiles, and the rest.
        self._tensor, self._axes, self._folded = tensor, axes, folded
        self._leading = sum(not axis.tile for axis in axes)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={self.shape}, tile_shape={self.tile_shape})"

    def __getitem__(self, key: Any) -> Self:
        keys = list(key) if type(key) is tuple else [key]
        if Ellipsis in keys:
            at = keys.index(Ellipsis)
            keys[at : at + 1] = [slice(None)] * (len(self.shape) - len(keys) + 1)
        if len(keys) > len(self.shape):
            stop(OPERAND, f"{len(keys)} indices for a grid of shape {self.shape}")
        axes = [axis.pick(keys.pop(0)) if axis.open and keys else axis for axis in self._axes]
        return type(self)(self._tensor, axes, self._folded)

    __iter__ = None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.cells for axis in self._axes if axis.open)

    @property
    def tile_shape(self) -> tuple[int, ...]:
        return tuple(axis.tile for axis in self._axes[self._leading :])

    @property
    def element_shape(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self._axes if axis.tile or axis.open)

    @property
    def index_step_elements(self) -> tuple[int, ...]:
        return tuple(axis.cell for axis in self._axes if axis.open)

    @property
    def dtype(self) -> DType:
        return self._tensor.dtype

    @property
    def buffer(self) -> MemoryRegion:
        return self._tensor.buffer

    @property
    def is_remainder(self) -> bool:
        return any(axis.size % axis.tile for axis in self._axes[self._leading :])

    @property
    def is_data_representable(self) -> bool:
        rows = self._axes[self._leading]
        return rows.size <= rows.tile or rows.size % rows.tile == 0

    @property
    def data(self) -> NkiTensor:
        """Several rows of tiles come as (rows of one tile, ..., rows of tiles, ...), as on chip."""
        tensor, rows = self._tensor, self._axes[self._leading]
        if not self.is_data_representable:
            stop(
                OPERAND,
                f"{rows.size} rows in tiles of {rows.tile} make no single access pattern. "
                "Take the last row of tiles on its own",
            )
        strides = list(tensor.strides)
        row_stride = strides.pop(0) if self._folded else strides[self._leading]
        if not self._folded:
            strides[self._leading] *= rows.tile
        offset, dims = tensor.offset, []
        for axis, stride in zip(self._axes, strides, strict=True):
            if axis is rows:
                offset += axis.start // rows.tile * stride + axis.start % rows.tile * row_stride
                dims += [(axis.size // rows.tile, stride)] * (axis.size > rows.tile)
            else:
                offset += axis.start * stride
                dims += [(axis.size, stride)] * bool(axis.tile or axis.open)
        if tensor._space in ON_CHIP and not self._folded and rows.size > rows.tile:
            stop(NOT_EMULATED, "several rows of tiles across partitions as one operand")
        shape, steps = zip((min(rows.size, rows.tile), row_stride), *dims, strict=True)
        return tensor._restride(shape, steps, offset)


class NkiTileGrid(NkiGrid):
    """A grid that is indexed by tile."""


class NkiBlockGrid(NkiGrid):
    """A grid that is indexed by block of tiles."""

    @property
    def block_shape(self) -> tuple[int, ...]:
        return tuple(axis.block for axis in self._axes[self._leading :])


Shape = tuple[int, ...]
Address = tuple[int, int] | None


def _sizes(name: str, shape: Any, fewest: int, most: int) -> Shape:
    if type(shape) is not tuple or any(type(size) is not int for size in shape):
        raise TypeError(f"{name} must be a tuple of Python integers, not {shape!r}")
    if not fewest <= len(shape) <= most or min(shape) < 1:
        count = fewest if fewest == most else f"{fewest} to {most}"
        raise ValueError(f"{name} must have {count} positive sizes, not {shape}")
    return shape


def _tiled(element_shape: Shape, tile_shape: Any) -> list[Axis]:
    tile_shape = _sizes("tile_shape", tile_shape, 2, len(element_shape))
    padded = (0,) * (len(element_shape) - len(tile_shape)) + tile_shape
    return [Axis(0, size, tile) for size, tile in zip(element_shape, padded, strict=True)]


@public
def tiles(source: NkiTensor | NkiGrid, tile_shape: Shape | None = None) -> NkiTileGrid:
    """A view of `source` that is indexed by tile. The last tile along each axis may be partial."""
    require(capabilities.TILE_GRIDS, "a grid of tiles", "slices")
    if isinstance(source, NkiTensor):
        if source.is_indirect():
            raise ValueError("an indirect view cannot be tiled")
        fewest = source.ndim if is_on_chip(source.buffer) else 2
        return NkiTileGrid(
            source, _tiled(source.shape, _sizes("tile_shape", tile_shape, fewest, source.ndim))
        )
    if not isinstance(source, NkiGrid):
        raise TypeError(f"source must be a tensor or a grid, not {type(source).__name__}")
    if tile_shape is None and isinstance(source, NkiTileGrid):
        return source
    rank = len(source.tile_shape)
    tile_shape = source.tile_shape if tile_shape is None else tile_shape
    _sizes("tile_shape", tile_shape, rank, rank)
    if source._folded and tile_shape[0] != source.tile_shape[0]:
        stop(NOT_EMULATED, "retiling the partitions of an allocated grid is not emulated")
    pairs = zip(source._axes[-rank:], tile_shape, strict=True)
    tiled = [Axis(axis.start, axis.size, tile) for axis, tile in pairs]
    return NkiTileGrid(source._tensor, [*source._axes[:-rank], *tiled], source._folded)


@public
def blocks(
    source: NkiTensor | NkiGrid, *, tile_shape: Shape | None = None, block_shape: Shape
) -> NkiBlockGrid:
    """A view of `source` that is indexed by block, each of `block_shape` tiles."""
    grid = tiles(source, tile_shape)
    rank = len(grid.tile_shape)
    pairs = zip(grid._axes[-rank:], _sizes("block_shape", block_shape, rank, rank), strict=True)
    grouped = [axis._replace(block=block, open=True) for axis, block in pairs]
    return NkiBlockGrid(grid._tensor, [*grid._axes[:-rank], *grouped], grid._folded)


def _allocate(
    axes: list[Axis], buffer: MemoryRegion, dtype: Any, address: Address, name: str
) -> tuple[NkiTensor, list[Axis], bool]:
    if not isinstance(buffer, MemoryRegion):
        raise TypeError(f"buffer must be a memory such as nl.sbuf, not {buffer!r}")
    sizes = [axis.size for axis in axes]
    if not is_on_chip(buffer):
        return ndarray(tuple(sizes), dtype, buffer, name, address), axes, False
    at = sum(not axis.tile for axis in axes)
    partitions = min(sizes[at], axes[at].tile)
    sizes[at] = -(-sizes[at] // axes[at].tile)
    flat = ndarray((partitions, math.prod(sizes)), dtype, buffer, name, address)
    shape = (partitions, *sizes)
    return flat._restride(shape, row_major_strides(shape)), axes, True


@public
def alloc_tiles(
    tile_shape: Shape,
    element_shape: Shape,
    buffer: MemoryRegion,
    dtype: Any,
    address: Address = None,
    name: str = "",
) -> NkiTileGrid:
    """New storage as a grid of tiles. On chip, the rows of tiles share their partitions."""
    require(capabilities.TILE_GRIDS, "a grid of tiles", "nl.ndarray and slices")
    axes = _tiled(_sizes("element_shape", element_shape, 2, 5), tile_shape)
    return NkiTileGrid(*_allocate(axes, buffer, dtype, address, name))


@public
def alloc_blocks(
    tile_shape: Shape,
    block_shape: Shape,
    element_shape: Shape,
    buffer: MemoryRegion,
    dtype: Any,
    address: Address = None,
    name: str = "",
) -> NkiBlockGrid:
    """New storage as a grid of blocks of tiles."""
    grid = alloc_tiles(tile_shape, element_shape, buffer, dtype, address, name)
    return blocks(grid, block_shape=block_shape)


@public
def empty_like(
    x: Any,
    dtype: Any = None,
    buffer: MemoryRegion | None = None,
    name: str = "",
    transpose_axes: Shape | None = None,
    address: Address = None,
) -> Any:
    """A tensor or grid like `x` that holds nothing yet, or one that fits its `dma_transpose`."""
    if not isinstance(x, NkiGrid):
        expect_tensor("empty_like", x=x)
    if transpose_axes is not None or address is not None:
        require(capabilities.TILE_GRIDS, "empty_like with transpose_axes or address", "nl.ndarray")
    dtype, buffer = x.dtype if dtype is None else dtype, buffer or x.buffer
    if isinstance(x, NkiGrid):
        axes = [axis._replace(start=0) for axis in x._axes if axis.tile or axis.open]
        rank = len(x.tile_shape)
        axes[-rank:] = _transposed(axes[-rank:], transpose_axes, buffer)
        return type(x)(*_allocate(axes, buffer, dtype, address, name))
    return ndarray(
        tuple(_transposed(x.shape, transpose_axes, buffer)), dtype, buffer, name, address
    )


def _transposed(parts: Any, order: Shape | None, buffer: MemoryRegion) -> list[Any]:
    if order is None:
        return list(parts)
    if order != TRANSPOSE_AXES.get(len(parts)) or buffer is not MemoryRegion.sbuf:
        orders = ", ".join(map(str, TRANSPOSE_AXES.values()))
        raise ValueError(f"transpose_axes needs nl.sbuf and, by rank, {orders}, not {order}")
    return [parts[axis] for axis in order]
