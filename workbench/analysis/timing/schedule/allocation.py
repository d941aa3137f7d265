"""Hands out SBUF and PSUM in program order, which bounds how far work can run ahead.

A new tile takes the space that was freed longest ago, and waits for that space's last users.
The SBUF tiles that one line makes also take turns in a few buffers. When no space is free, the
tile that is needed latest is spilled. Only what changed is written out, and only what is touched
comes back.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from heapq import heappop, heappush

from workbench.analysis.lifetimes import capacity, footprint
from workbench.analysis.timing.costs import psum_restore_task, psum_spill_task, sbuf_spill_task
from workbench.analysis.timing.tasks import DATA, PSUM_SPACE, SBUF_SPACE, Graph, Wait
from workbench.core.platform.targets import Target
from workbench.core.trace import Buffer, Region

_NOTHING = 1e-9  # of a tile: what rounding leaves when all its parts are back


# A tile's time on chip, or a part's: the nodes that use it, from its arrival until it leaves.
Stay = tuple[Buffer, list[int]]


@dataclass(slots=True, eq=False)
class TrackedTile:
    """An SBUF or PSUM buffer, as the allocator follows it through the program."""

    buffer: Buffer
    uses: list[int] = field(default_factory=list)  # positions in the trace
    nodes: list[int] | None = None  # None while it is not on chip
    changed: dict[int, Region] = field(default_factory=dict)  # what has no copy off chip
    saved: int = -1  # the node after which the rest has one, if any
    spilled: bool = False
    site: _Site | None = None  # until it first leaves the chip
    memory: _Memory = field(init=False)
    size: float = field(init=False)  # of what is on chip, in each partition
    arrival: list[Wait] = field(init=False)  # what must be done before its space may be written
    # Since it was spilled: what each part that is back awaits, its share and its place in `nodes`.
    parts: dict[Hashable, list[Wait]] = field(init=False)
    returns: list[tuple[float, int]] = field(init=False)


@dataclass(slots=True, eq=False)
class _Site:
    """Like tiles from one line. They have twice as many buffers as are ever live at once."""

    memory: _Memory
    size: float
    buffers: float
    live: int = 0
    freed: deque[Sequence[int]] = field(default_factory=deque)  # the last users of each

    def take(self) -> Sequence[int]:
        self.live += 1
        if 2 * self.live > self.buffers:
            self.buffers = 2 * self.live
        return self.freed.popleft() if self.live + len(self.freed) > self.buffers else ()


class _Memory:
    def __init__(self, size: float, why: int) -> None:
        self.size = self.room = size
        self.headroom = 0.0  # while it overflows
        self.why = why
        self.free: deque[tuple[float, Sequence[int]]] = deque([(size, ())])  # and its last users
        self.touched: dict[TrackedTile, None] = {}  # tiles whose next use is not in the heap yet
        self.by_next_use: list[tuple[int, int, TrackedTile]] = []  # past uses sink to the bottom

    def take(self, size: float) -> list[int]:
        self.room -= size
        users: list[int] = []
        while size > 0 and self.free:
            piece, last_users = self.free.popleft()
            if piece > size:
                self.free.appendleft((piece - size, last_users))
            size -= piece
            users += last_users
        return users

    def needed_latest(self, position: int) -> TrackedTile | None:
        """The tile to spill, unless all are operands of the instruction at `position`."""
        for tile in self.touched:
            if tile.size:
                next_use = tile.uses[bisect_left(tile.uses, position)]
                heappush(self.by_next_use, (-next_use, tile.buffer.id, tile))
        self.touched.clear()
        if self.by_next_use and -self.by_next_use[0][0] > position:
            return heappop(self.by_next_use)[2]
        return None


class Allocator:
    def __init__(self, target: Target, graph: Graph) -> None:
        self.stays: list[Stay] = []
        self._target, self._graph = target, graph
        self._sites: dict[Hashable, _Site] = {}
        self._memories: dict[tuple[int, int, str], _Memory] = {}

    def admit(self, tile: TrackedTile, position: int) -> None:
        """Make room for a new tile, for the instruction at `position`."""
        b = tile.buffer
        key = b.core, b.rank, b.space, b.stack, b.partitions, b.row_bytes, b.address
        site = tile.site = self._sites.get(key) or self._sites.setdefault(key, self._new_site(b))
        tile.memory, tile.size, tile.nodes = site.memory, 0.0, []
        tile.arrival = self._grow(tile, site.size, position)
        for user in site.take():
            tile.arrival.append((user, SBUF_SPACE))

    def bring_back(
        self, tile: TrackedTile, region: Region, position: int, reads: bool
    ) -> list[Wait]:
        """Make room for the part of a spilled tile that is touched. Returns what to wait for."""
        buffer, part = tile.buffer, region[1:7]
        if tile.nodes is None:
            tile.nodes, tile.size, tile.parts, tile.returns = [], 0.0, {}, []
        if part not in tile.parts:
            whole = footprint(buffer, self._target)
            share = min(1.0 if region.indirect else _share(region), 1 - tile.size / whole)
            if share > _NOTHING:
                tile.arrival = self._grow(tile, share * whole, position)
                tile.returns.append((share, len(tile.nodes)))
                if reads or buffer.space == "psum":  # a matmul may add to what is there
                    saved = [(tile.saved, DATA)] if tile.saved >= 0 else []
                    node = self._move(buffer, -share, position, tile.arrival + saved, not reads)
                    tile.arrival = [(node, DATA)]
                    tile.nodes.append(node)
            tile.parts[part] = tile.arrival
        return tile.parts[part]

    def used(self, tile: TrackedTile, position: int, node: int) -> None:
        if tile.nodes is None:  # two operands of its last instruction
            return
        tile.nodes.append(node)
        if tile.uses[-1] > position:
            tile.memory.touched[tile] = None
        else:
            tile.memory.touched.pop(tile, None)
            self._release(tile, tile.nodes, position)

    def _new_site(self, buffer: Buffer) -> _Site:
        target, in_sbuf = self._target, buffer.space == "sbuf"
        memory = self._memories.setdefault(
            buffer.memory,
            _Memory(capacity(buffer.space, target), SBUF_SPACE if in_sbuf else PSUM_SPACE),
        )
        if buffer.address:  # it waits for whatever it overlaps instead
            return _Site(memory, 0.0, math.inf)
        fewest = target.rotating_buffers if in_sbuf else math.inf
        return _Site(memory, footprint(buffer, target), fewest)

    def _grow(self, tile: TrackedTile, size: float, position: int) -> list[Wait]:
        memory = tile.memory
        if memory.room < size or memory.headroom:
            size = self._make_room(memory, size, position)
        tile.size += size
        waits = []
        for user in self._graph.few(memory.take(size), position):
            waits.append((user, memory.why))
        return waits

    def _make_room(self, memory: _Memory, size: float, position: int) -> float:
        memory.headroom = memory.size * self._target.spill_headroom_share
        while memory.room < size + memory.headroom and (victim := memory.needed_latest(position)):
            self._spill(victim, position)
        if memory.room - size > 2 * memory.headroom:
            memory.headroom = 0.0
        return min(size, memory.room)  # if one instruction's tiles do not fit, a check reports it

    def _spill(self, tile: TrackedTile, position: int) -> None:
        assert tile.nodes is not None
        tile.spilled = True
        if tile.changed:
            share = min(sum(map(_share, tile.changed.values())), 1.0)
            tile.saved = self._move(tile.buffer, share, position, [(n, DATA) for n in tile.nodes])
            tile.nodes.append(tile.saved)
            tile.changed = {}
        self._release(tile, tile.nodes, position)

    def _move(
        self, buffer: Buffer, share: float, position: int, waits: list[Wait], adds: bool = False
    ) -> int:
        """Move a share of a tile off chip, or if it is negative, back."""
        in_sbuf = buffer.space == "sbuf"
        cost = sbuf_spill_task if in_sbuf else psum_restore_task if adds else psum_spill_task
        node = self._graph.add(cost(buffer, abs(share), self._target), position, waits)
        self._graph.spills[node] = round(share * buffer.nbytes) if in_sbuf else 0
        return node

    def _release(self, tile: TrackedTile, nodes: list[int], position: int) -> None:
        tile.nodes = None
        last_users = self._graph.few(nodes, position)
        if site := tile.site:
            site.live -= 1
            site.freed.append(last_users)
            tile.site = None
            self.stays.append((tile.buffer, nodes))
        else:
            for share, first in tile.returns:
                part = replace(tile.buffer, row_bytes=round(tile.buffer.row_bytes * share))
                self.stays.append((part, [nodes[first], nodes[-1]]))
        if tile.size:
            tile.memory.room += tile.size
            tile.memory.free.append((tile.size, last_users))


def _share(region: Region) -> float:
    return region.nbytes / region.buffer.nbytes
