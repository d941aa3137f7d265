"""Follows which elements of each buffer have been written."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np

from workbench.analysis.checks.checked_run import CheckedRun
from workbench.analysis.checks.elements import ElementMaps, all_of, covers_buffer, joined, layout
from workbench.analysis.dependence import is_unresolved
from workbench.core.trace import ON_CHIP, Buffer, Instruction, Region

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

    def leaves_gaps(self, instruction: Instruction, region: Region) -> bool:
        """One predicated copy is taken to leave gaps, and a second to fill them."""
        if not instruction.traits.predicated:
            return False
        places = self.predicated.setdefault(region.buffer, set())
        is_first = layout(region) not in places
        places.add(layout(region))
        return is_first

    def add(self, region: Region) -> None:
        buffer = region.buffer
        if is_unresolved(region):
            region = all_of(buffer)
        if buffer.space not in ON_CHIP and not region.indirect and not buffer.address:
            earlier = self._stores.get(buffer)
            both = earlier and joined(earlier, region)
            if not both:
                self._map_stores(buffer)
            self._stores[buffer] = both or region
            if covers_buffer(self._stores[buffer]):
                self._map_stores(buffer)
        else:
            self._map(region)

    def _map_stores(self, buffer: Buffer) -> None:
        if stores := self._stores.pop(buffer, None):
            self._map(stores)

    def _map(self, region: Region) -> None:
        buffer = region.buffer
        if buffer.address:
            self._expiries[buffer].set(region, self._spans[buffer][1])
        if covers_buffer(region):
            self.whole.add(buffer)
            return
        if not buffer.address:
            self._flags[buffer].set(region, True)
        # A buffer filled in parts becomes whole too. Looking only once per size written is cheap.
        self._to_go[buffer] = self._to_go.get(buffer, buffer.nbytes) - region.nbytes
        if self._to_go[buffer] <= 0:
            del self._to_go[buffer]
            if self.missing(all_of(buffer)) is None:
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
        return buffer not in self.whole and self.missing(all_of(buffer)) is not None

    def are_stale(self, region: Region, missing: np.ndarray) -> bool:
        tile = region.buffer
        return bool(tile.address and self._expiries[tile].get(region)[missing].any())

    def release(self, buffer: Buffer) -> None:
        self._flags.release(buffer)
        self._expiries.release(buffer)
