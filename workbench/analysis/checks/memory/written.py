"""Follows which elements of each buffer have been written."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np

from workbench.analysis.checks.checked_run import CheckedRun
from workbench.core.elements import ElementMaps
from workbench.core.trace import ON_CHIP, Buffer, Region, whole

_NEVER = np.iinfo(np.int32).max


class Written:
    """Which elements hold data. A buffer that is written whole needs no map.

    Tiles at chosen addresses share memory. There each element holds the position from which its
    data is stale: once its tile has been read for the last time. Data that its tile never reads
    again was meant for an alias, and stays good.
    """

    def __init__(self, run: CheckedRun) -> None:
        self.whole = {buffer for buffer in run.trace.buffers if buffer.role != "local"}
        self.predicated: dict[Buffer, set[Hashable]] = {}
        self._flags, self._expiries = ElementMaps(run.target), ElementMaps(run.target, np.int32)
        self._to_go: dict[Buffer, int] = {}
        self._stores: dict[Buffer, Region] = {}  # the latest in HBM, joined, and not yet mapped
        self._spans: dict[Buffer, tuple[int, int]] = {}
        for tile, first, last in (life for life in run.lives if life.buffer.address):
            consumed = all(region.buffer is not tile for region in run.trace[last].writes)
            self._spans[tile] = first, last + 1 if consumed else _NEVER

    def leaves_gaps(self, region: Region) -> bool:
        """One predicated copy is taken to leave gaps, and a second to fill them."""
        places = self.predicated.setdefault(region.buffer, set())
        is_first = region.layout not in places
        places.add(region.layout)
        return is_first

    def add(self, region: Region) -> None:
        if region.indirect:
            self._map(whole(region.buffer) if region.is_unresolved else region)
        elif region.buffer.space in ON_CHIP or region.buffer.address:
            self._map(region)
        else:
            self._join_stores(region)

    def _join_stores(self, region: Region) -> None:
        buffer = region.buffer
        earlier = self._stores.get(buffer)
        both = earlier and _joined(earlier, region)
        if not both:
            self._map_stores(buffer)
        self._stores[buffer] = both or region
        if self._stores[buffer].covers_buffer:
            self._map_stores(buffer)

    def _map_stores(self, buffer: Buffer) -> None:
        if stores := self._stores.pop(buffer, None):
            self._map(stores)

    def _map(self, region: Region) -> None:
        buffer = region.buffer
        if buffer.address:
            self._expiries[buffer].set(region, self._spans[buffer][1])
        if region.covers_buffer:
            self.whole.add(buffer)
            return
        if not buffer.address:
            self._flags[buffer].set(region, True)
        # A buffer filled in parts becomes whole too. Looking only once per size written is cheap.
        self._to_go[buffer] = self._to_go.get(buffer, buffer.nbytes) - region.nbytes
        if self._to_go[buffer] <= 0:
            del self._to_go[buffer]
            if self.missing(whole(buffer)) is None:
                self.whole.add(buffer)

    def missing(self, region: Region) -> np.ndarray | None:
        buffer = region.buffer
        self._map_stores(buffer)
        if buffer in self._spans:
            cells = self._expiries[buffer].get(region) > self._spans[buffer][0]
        else:
            cells = self._flags[buffer].get(region)
        return None if cells.all() else ~cells

    def has_gaps(self, buffer: Buffer) -> bool:
        return buffer not in self.whole and self.missing(whole(buffer)) is not None

    def are_stale(self, region: Region, missing: np.ndarray) -> bool:
        tile = region.buffer
        return bool(tile.address and self._expiries[tile].get(region)[missing].any())

    def release(self, buffer: Buffer) -> None:
        (self._expiries if buffer.address else self._flags).release(buffer)


def _joined(first: Region, second: Region) -> Region | None:
    """One region for two in HBM, if the second goes on from the first along an axis."""
    alike = (first.itemsize, first.strides) == (second.itemsize, second.strides)
    for axis in range(len(first.shape)) if alike else ():
        count = first.shape[axis]
        shape = (*first.shape[:axis], second.shape[axis], *first.shape[axis + 1 :])
        if shape == second.shape and second.offset == first.offset + count * first.strides[axis]:
            return first._replace(shape=(*shape[:axis], count + shape[axis], *shape[axis + 1 :]))
    return None
