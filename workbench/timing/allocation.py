"""Hands out SBUF and PSUM in program order, which bounds how far work can run ahead.

A new tile takes the space that was freed longest ago, and waits for that space's last users.
When none is free, the tile that is needed latest is spilled and later reloaded.
"""

from __future__ import annotations

import heapq
from collections import defaultdict, deque
from typing import NamedTuple

from workbench.lifetimes import capacity, footprint
from workbench.targets import Target
from workbench.timing.dma_costs import spill_step
from workbench.timing.graph import DATA, PSUM_SPACE, SBUF_SPACE, Graph, Wait
from workbench.timing.steps import VECTOR, Step
from workbench.trace import ON_CHIP, Buffer, Trace


class Stay(NamedTuple):
    """A tile's time on chip: the nodes that use it, from its arrival until it leaves."""

    buffer: Buffer
    nodes: list[int]


class _Memory:
    def __init__(self, size: float) -> None:
        self.room = size
        self.free: deque[tuple[float, int]] = deque([(size, -1)])  # bytes, and their last user
        self.by_next_use: list[tuple[int, int, Buffer]] = []  # a heap; past uses sink to its bottom

    def give(self, size: float, last_user: int) -> None:
        self.room += size
        self.free.append((size, last_user))

    def take(self, size: float) -> list[int]:
        self.room -= size
        users = []
        while size > 0:
            piece, user = self.free.popleft()
            if piece > size:
                self.free.appendleft((piece - size, user))
            size -= piece
            if user >= 0:
                users.append(user)
        return users


class Allocator:
    def __init__(self, trace: Trace, target: Target, graph: Graph) -> None:
        self.stays: list[Stay] = []
        self._target, self._graph = target, graph
        self._memories: dict[tuple[int, int, str], _Memory] = {}
        self._resident: dict[Buffer, tuple[float, list[Wait], list[int]]] = {}
        self._saved: dict[Buffer, int] = {}
        self._tiles = [
            tuple({r.buffer: None for r in i.reads + i.writes if r.buffer.space in ON_CHIP})
            for i in trace
        ]
        self._uses: dict[Buffer, list[int]] = defaultdict(list)  # those still to come, last first
        for position in range(len(trace) - 1, -1, -1):
            for tile in self._tiles[position]:
                self._uses[tile].append(position)

    def before(self, position: int) -> list[Wait]:
        """Bring an instruction's tiles on chip, and say what it must wait for to use them."""
        waits: list[Wait] = []
        for tile in self._tiles[position]:
            if tile not in self._resident:
                self._admit(tile, position)
            waits += self._resident[tile][1]
        return waits

    def after(self, position: int, node: int) -> None:
        for tile in self._tiles[position]:
            self._resident[tile][2].append(node)
            uses = self._uses[tile]
            uses.pop()
            if not uses:
                self._release(tile, self._last_user(tile, position))
            elif tile.address is None:
                heapq.heappush(self._memory(tile).by_next_use, (-uses[-1], tile.id, tile))

    def _memory(self, tile: Buffer) -> _Memory:
        key = tile.rank, tile.core, tile.space
        if key not in self._memories:
            self._memories[key] = _Memory(capacity(tile.space, self._target))
        return self._memories[key]

    def _admit(self, tile: Buffer, position: int) -> None:
        memory = self._memory(tile)
        # A tile at a chosen address waits for whatever it overlaps instead.
        size = 0.0 if tile.address else footprint(tile, self._target)
        while memory.room < size and self._spill(memory, position):
            pass
        size = min(size, memory.room)  # one instruction's tiles do not fit: a check reports it
        users = memory.take(size)
        why = SBUF_SPACE if tile.space == "sbuf" else PSUM_SPACE
        waits = [(self._graph.join(users, position), why)] if users else []
        nodes = []
        if tile in self._saved:
            nodes = [self._move(tile, position, [*waits, (self._saved.pop(tile), DATA)], -1)]
            waits = [(nodes[0], DATA)]
        self._resident[tile] = size, waits, nodes
        self.stays.append(Stay(tile, nodes))

    def _spill(self, memory: _Memory, position: int) -> bool:
        if not memory.by_next_use or -memory.by_next_use[0][0] <= position:
            return False
        tile = heapq.heappop(memory.by_next_use)[2]
        save = self._move(tile, position, [(self._last_user(tile, position), DATA)], 1)
        self._resident[tile][2].append(save)
        self._saved[tile] = save
        self._release(tile, save)
        return True

    def _move(self, tile: Buffer, position: int, waits: list[Wait], direction: int) -> int:
        """SBUF spills to HBM by DMA, and PSUM to SBUF on the Vector engine."""
        target = self._target
        if tile.space == "sbuf":
            step, hbm_bytes = spill_step(tile.nbytes, target), tile.nbytes
        else:
            cycles = target.access_cycles + max(target.min_cycles, tile.row_bytes // 4)
            step, hbm_bytes = Step("vector", VECTOR, cycles / target.vector_ghz), 0
        node = self._graph.add(step, position, waits)
        self._graph.spills[node] = direction * hbm_bytes
        return node

    def _last_user(self, tile: Buffer, position: int) -> int:
        return self._graph.join(self._resident[tile][2], position)

    def _release(self, tile: Buffer, last_user: int) -> None:
        size = self._resident.pop(tile)[0]
        if size:
            self._memory(tile).give(size, last_user)
