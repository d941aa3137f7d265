"""Views of a tensor as a grid of tiles, or of blocks of tiles."""

from __future__ import annotations

import math
import operator
from dataclasses import replace
from typing import Any, NamedTuple, Self

from workbench.core.platform import capabilities
from workbench.core.platform.targets import PARTITIONS
from workbench.core.trace import ON_CHIP, row_major_strides
from workbench.core.values.dtypes import DType
from workbench.emulator.frontends.nki.language.creation import is_on_chip, ndarray
from workbench.emulator.frontends.nki.lowering import expect_tensor
from workbench.emulator.frontends.nki.namespaces import public
from workbench.emulator.frontends.nki.tensor import NkiTensor
from workbench.emulator.isa.registers import VirtualRegister
from workbench.emulator.machine.cores import OPERAND, current_target, require, stop
from workbench.emulator.machine.layout import TRANSPOSE_AXES
from workbench.emulator.machine.objects import MemoryRegion, NKIObject

__all__ = ["NkiBlockGrid", "NkiGrid", "NkiStreamBuffers", "NkiTileGrid"]


class Axis(NamedTuple):
    """The part of one source dimension that a grid selects."""

    start: int
    size: int
    tile: int = 0  # 0 for a leading dimension that is not tiled
    block: int = 1  # tiles in a block
    open: bool = True  # False once an integer has picked one cell
    step: int = 1  # in cells: a slice may skip some

    @property
    def cell(self) -> int:
        return max(self.tile, 1) * self.block

    @property
    def cells(self) -> int:
        return -(-self.size // self.cell)

    def pick(self, key: Any) -> Axis:
        if isinstance(key, slice):
            chosen = range(self.cells)[key]
        elif hasattr(type(key), "__index__") and not isinstance(key, NKIObject):
            first = operator.index(key) + self.cells * (key < 0)
            chosen = range(max(first, 0), min(first + 1, self.cells))
        else:
            stop(OPERAND, f"a grid takes integers, slices and run-time indices, not {key!r}")
        if chosen.step < 1:
            stop(OPERAND, f"a slice of a grid needs a positive step, not {chosen.step}")
        if not chosen:
            stop(
                "access-out-of-bounds",
                f"{key} takes nothing from a grid axis of {self.cells} cells",
            )
        return self._replace(
            start=self.start + chosen[0] * self.cell * self.step,
            size=(len(chosen) - 1) * self.cell + min(self.cell, self.size - chosen[-1] * self.cell),
            open=isinstance(key, slice),
            step=self.step * chosen.step if len(chosen) > 1 else 1,
        )

    def regrouped(self, tile: int, block: int) -> Axis:
        if self.step > 1 and tile * block != self.cell:
            stop("not-emulated", "a slice with a step is tiled anew. Take the slice afterwards")
        return self._replace(tile=tile, block=block, open=True)

    def dims(self, stride: int, unit: int = 1) -> list[tuple[int, int]]:
        """Its counts and strides, if `stride` leads from `unit` of its elements to the next."""
        if self.step == 1 and unit < self.tile < self.size and not self.size % self.tile:
            return [(self.size // self.tile, self.tile * stride), (self.tile, stride)]
        if self.step == 1:
            return [(self.size // unit, stride)]
        within = self.cell // unit
        return [(self.cells, self.step * within * stride), *[(within, stride)] * (within > 1)]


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
        tensor, axes = self._tensor, list(self._axes)
        for at, part in zip([n for n, axis in enumerate(axes) if axis.open], keys, strict=False):
            if isinstance(part, NkiTensor | VirtualRegister):
                tensor, axes[at] = self._at_run_time(tensor, at, part)
            else:
                axes[at] = axes[at].pick(part)
        return type(self)(tensor, axes, self._folded)

    def _at_run_time(self, tensor: NkiTensor, at: int, index: Any) -> tuple[NkiTensor, Axis]:
        """A scalar or a (1, 1) tile picks a cell, and a (K, 1) tile picks K rows."""
        axis, dim = self._axes[at], at + self._folded
        if isinstance(index, NkiTensor) and index.size > 1:
            if dim or self._leading or axis.step > 1:
                stop("not-emulated", "a tile of indices picks only a grid's first rows, in HBM")
            rows = tensor[axis.start : axis.start + axis.size].vector_select(0, index)
            return rows, Axis(0, index.size, index.size, open=False)
        unit = axis.tile if self._folded and at == self._leading else 1
        moves = replace(
            tensor._run_time_index(dim, index, 1),
            stride=tensor.strides[dim] * axis.cell * axis.step // unit,
            last=max(axis.size // axis.cell, 1) - 1,
        )
        return tensor._restride(*tensor._layout, None, moves), axis.pick(0)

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
        return tuple(axis.cell * axis.step for axis in self._axes if axis.open)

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
        is_even = not any(axis.step > 1 and axis.size % axis.cell for axis in self._axes)
        return is_even and (rows.size <= rows.tile or rows.size % rows.tile == 0)

    @property
    def data(self) -> NkiTensor:
        """Whole tiles come as (P, rows of tiles, columns of tiles, F), less any count of 1."""
        tensor, rows = self._tensor, self._axes[self._leading]
        if not self.is_data_representable:
            problem = f"{self.element_shape} elements of {self} make no single access pattern"
            stop(OPERAND, problem, "Take the last row of tiles, or the partial tile, on its own")
        strides = list(tensor.strides)
        row_stride = strides.pop(0) if self._folded else strides[self._leading]
        if not self._folded:
            strides[self._leading] *= rows.tile
        offset, dims = tensor.offset, []
        for axis, stride in zip(self._axes, strides, strict=True):
            if axis is rows:
                offset += axis.start // rows.tile * stride + axis.start % rows.tile * row_stride
                dims += axis.dims(stride, rows.tile) * (axis.size > rows.tile)
            else:
                offset += axis.start * stride
                dims += axis.dims(stride) * bool(axis.tile or axis.open)
        # A tile with too many partitions has that finding, and AWS's examples make such tiles.
        fits = tensor._space in ON_CHIP and tensor.shape[0] <= PARTITIONS
        if fits and not self._folded and rows.size > rows.tile:
            stop("not-emulated", "several rows of tiles across partitions as one operand")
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
def tiles(source: NkiTensor | NkiGrid, *, tile_shape: Shape | None = None) -> NkiTileGrid:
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
        stop("not-emulated", "retiling the partitions of an allocated grid is not emulated")
    pairs = zip(source._axes[-rank:], tile_shape, strict=True)
    tiled = [axis.regrouped(tile, 1) for axis, tile in pairs]
    return NkiTileGrid(source._tensor, [*source._axes[:-rank], *tiled], source._folded)


@public
def blocks(
    source: NkiTensor | NkiGrid, *, tile_shape: Shape | None = None, block_shape: Shape
) -> NkiBlockGrid:
    """A view of `source` that is indexed by block, each of `block_shape` tiles."""
    grid = tiles(source, tile_shape=tile_shape)
    rank = len(grid.tile_shape)
    pairs = zip(grid._axes[-rank:], _sizes("block_shape", block_shape, rank, rank), strict=True)
    grouped = [axis.regrouped(axis.tile, block) for axis, block in pairs]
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
    *,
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
    place = {"buffer": buffer, "dtype": dtype, "address": address, "name": name}
    grid = alloc_tiles(tile_shape=tile_shape, element_shape=element_shape, **place)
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
        return type(x)(*_allocate(_packed(x, transpose_axes, buffer), buffer, dtype, address, name))
    return ndarray(
        tuple(_transposed(x.shape, transpose_axes, buffer)), dtype, buffer, name, address
    )


class NkiStreamBuffers(NKIObject):
    """`buffers[k]` is slot `k % num_slots`, trimmed to step `k` of the stream."""

    def __init__(self, slots: list[Any], steps: list[list[Axis]]) -> None:
        self.num_slots, self._slots, self._steps = len(slots), slots, steps

    def __getitem__(self, k: int) -> Any:
        if type(k) is not int:
            raise TypeError(f"a stream's step must be a Python integer, not {k!r}")
        if not 0 <= k < len(self._steps):
            raise IndexError(f"the stream has {len(self._steps)} steps, so there is no step {k}")
        slot = self._slots[k % self.num_slots]
        return type(slot)(slot._tensor, self._steps[k], True) if self._steps[k] else slot

    __iter__ = None


@public
def alloc_stream_buffers(
    view: NkiTensor | NkiGrid,
    *,
    buffer: MemoryRegion,
    dim: int,
    num_slots: int = 2,
    dtype: Any = None,
    transpose_axes: Shape | None = None,
    address: Address = None,
    name: str = "",
) -> NkiStreamBuffers:
    """Slots on chip, each of which fits `view` at one index of `dim`. Placed ones are adjacent."""
    require(capabilities.SHARDS_AND_STREAMS, "nl.alloc_stream_buffers", "a list of tiles")
    if not is_on_chip(buffer) or num_slots < 1 or not -len(view.shape) <= dim < len(view.shape):
        raise ValueError(f"it needs nl.sbuf or nl.psum, a slot or more, and a dim of {view.shape}")
    before = (slice(None),) * (dim % len(view.shape))
    steps = [view[(*before, k)] for k in range(view.shape[dim])]
    slots = []
    for own in (name and f"{name}[{k}]" for k in range(num_slots)):
        slots.append(slot := empty_like(steps[0], dtype, buffer, own, transpose_axes, address))
        if address is not None:
            unit = current_target().psum_bank_bytes if buffer is MemoryRegion.psum else 1
            width = getattr(slot, "_tensor", slot)._region.buffer.row_bytes
            address = address[0], address[1] + -(-width // unit) * unit
    sizes = [_packed(s, transpose_axes, buffer) if isinstance(s, NkiGrid) else [] for s in steps]
    return NkiStreamBuffers(slots, sizes)


def _packed(grid: NkiGrid, order: Shape | None, buffer: MemoryRegion) -> list[Axis]:
    """The axes of a copy that holds only what `grid` selects."""
    axes = [axis._replace(start=0, step=1) for axis in grid._axes if axis.tile or axis.open]
    rank = len(grid.tile_shape)
    return [*axes[:-rank], *_transposed(axes[-rank:], order, buffer)]


def _transposed(parts: Any, order: Shape | None, buffer: MemoryRegion) -> list[Any]:
    if order is None:
        return list(parts)
    if order != TRANSPOSE_AXES.get(len(parts)) or buffer is not MemoryRegion.sbuf:
        orders = ", ".join(map(str, TRANSPOSE_AXES.values()))
        raise ValueError(f"transpose_axes needs nl.sbuf and, by rank, {orders}, not {order}")
    return [parts[axis] for axis in order]
