"""Keeps a value for each element of a memory, and reads or sets those that a region touches."""

import math
from typing import Any

import numpy as np

from workbench.core.platform.targets import PARTITIONS, Target
from workbench.core.trace import ON_CHIP, Buffer, Region


class ElementMap:
    """Values by position in one buffer, or in the SBUF or PSUM that addressed tiles share.

    A cell stands for 4 bytes until a narrower dtype comes, and one row stands for all partitions
    until they differ. So the cost of a usual access does not grow with its partitions.
    """

    __slots__ = ("_cell_bytes", "_cells", "_rows", "_shared")

    def __init__(
        self, rows: int, row_bytes: int, dtype: type, shared: bool = False, cell_bytes: int = 4
    ) -> None:
        self._rows = rows
        self._shared = shared
        self._cell_bytes = math.gcd(cell_bytes, row_bytes)
        self._cells: np.ndarray = np.zeros((1, row_bytes // self._cell_bytes), dtype)

    def get(self, region: Region) -> np.ndarray:
        """The region's cells, in its shape plus a last axis for the cells of one element.

        The first axis has length 1 if all partitions are alike. An indirect region has one
        more axis in front, for its shifts.
        """
        cells, chosen = self._select(region, writing=False)
        return cells if chosen is None else cells[chosen]

    def set(self, region: Region, value: Any) -> None:
        cells, chosen = self._select(region, writing=True)
        if chosen is None:
            cells.fill(value)
        else:
            cells[chosen] = value

    def assign(self, region: Region, values: np.ndarray) -> None:
        """Give a direct region a value for each element. A first axis of 1 stands for all rows."""
        if len(values) > 1:
            self._split_rows()
        cells = self._select(region, writing=True)[0]
        if cells.size:
            cells[...] = values[..., None]

    def marked(self, region: Region) -> np.ndarray:
        """In a map of bool: which elements have a byte that is set, in the region's own shape."""
        cells, chosen = self._select(region, writing=False)
        mask = np.zeros(region.shape, bool)
        if cells.size:
            flags = _by_element(cells)
            if chosen is not None:
                flags = flags[chosen, 0] if region.shifts_each_row else flags[chosen].max(axis=0)
            mask[...] = flags != 0
        return mask

    def mark(self, region: Region, mask: np.ndarray) -> None:
        """In a map of bool: set the elements of `mask`, and leave the others as they are."""
        if region.buffer.space in ON_CHIP and len(self._cells) == 1 and (mask != mask[:1]).any():
            self._split_rows()
        cells, chosen = self._select(region, writing=True)
        if not cells.size:
            return
        flags = _by_element(cells)
        all_set = _by_element(np.ones(cells.shape[-1], bool))
        views = [flags] if chosen is None else [flags[at, ...] for at in chosen.tolist()]
        for row, view in enumerate(views):
            where = mask[row : row + 1] if region.shifts_each_row else mask
            if where.shape != view.shape:
                where = where.max(axis=0, keepdims=True)
            np.copyto(view, all_set, where=where)

    def _select(self, region: Region, writing: bool) -> tuple[np.ndarray, np.ndarray | None]:
        buffer, _, itemsize, shape, strides, _, indirect, shifts = region
        address = buffer.address if self._shared else None
        left, finest = address[1] if address else 0, self._cell_bytes
        if (itemsize | left | buffer.row_bytes) % finest:
            finest = math.gcd(finest, itemsize, left, buffer.row_bytes)
            self._repeat(self._cell_bytes // finest, axis=1)
            self._cell_bytes = finest
        if 0 in shape or (indirect and (shifts is None or not shifts.size)):
            return self._cells[:0], None
        on_chip = buffer.space in ON_CHIP
        if writing and on_chip and len(self._cells) < self._rows:
            every_partition = shape[0] == self._rows and strides[0] and not indirect
            if not every_partition:
                self._split_rows()

        cells, unit = self._cells, self._cells.itemsize
        pitch = cells.shape[1] * finest if len(cells) > 1 else 0
        starts, steps = region.in_bytes(pitch, address, 0 if shifts is None else shifts)
        starts //= finest
        counts = [*shape, itemsize // finest]  # the last axis goes through one element's cells
        steps = *(step // finest * unit for step in steps), unit
        if indirect == "vector" or (on_chip and not pitch):
            counts[0] = 1

        chosen = None
        if shifts is not None:
            chosen, starts = starts - starts.min(), int(starts.min())
            counts, steps = [int(chosen.max()) + 1, *counts], (unit, *steps)
        try:
            return np.ndarray(counts, cells.dtype, cells, starts * unit, steps), chosen
        except (ValueError, TypeError):  # it leaves its buffer, which has a finding of its own
            return cells[:0], None

    def _split_rows(self) -> None:
        if len(self._cells) < self._rows:
            self._repeat(self._rows, axis=0)

    def _repeat(self, times: int, axis: int) -> None:
        if self._cells.any():
            self._cells = np.repeat(self._cells, times, axis)
        else:  # fresh zeros take no memory until they are used
            shape = list(self._cells.shape)
            shape[axis] *= times
            self._cells = np.zeros(shape, self._cells.dtype)


def _by_element(cells: np.ndarray) -> np.ndarray:
    """Each element's flags as one integer, since NumPy is slow along a short last axis."""
    return cells.view(f"u{cells.shape[-1]}")[..., 0]


class ElementMaps:
    """The map of every buffer, made at first use. Tiles at overlapping addresses share cells."""

    def __init__(self, target: Target, dtype: type = bool) -> None:
        self._target, self._dtype = target, dtype
        self._by_buffer: dict[Buffer, ElementMap] = {}
        self._by_memory: dict[tuple[int, int, str], ElementMap] = {}

    def __getitem__(self, buffer: Buffer) -> ElementMap:
        found = self._by_buffer.get(buffer)
        if found is None:
            found = self._by_buffer[buffer] = self._create(buffer)
        return found

    def __contains__(self, buffer: Buffer) -> bool:
        """False means that all its elements are still zero."""
        return buffer in self._by_buffer or bool(buffer.address and self._by_memory)

    def release(self, buffer: Buffer) -> None:
        self._by_buffer.pop(buffer, None)

    def _create(self, buffer: Buffer) -> ElementMap:
        pitch = buffer.shared_pitch(self._target)
        if pitch is None:
            return ElementMap(buffer.partitions, buffer.row_bytes, self._dtype)
        if buffer.memory not in self._by_memory:
            self._by_memory[buffer.memory] = ElementMap(PARTITIONS, pitch, self._dtype, True)
        return self._by_memory[buffer.memory]
