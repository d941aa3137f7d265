"""Which earlier tasks an access to memory must wait for.

Accesses are logged in order of time, in nested blocks. An access that meets all of a block waits
for one node that stands for the block. Views count as the rectangles around them.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from workbench.analysis.timing.schedule.allocation import TrackedTile
from workbench.analysis.timing.tasks import JOIN, ORDER, Graph
from workbench.core.platform.targets import Target
from workbench.core.trace import ON_CHIP, Buffer, Instruction, Region, Trace, whole

# Past this effort NumPy gives up on a pair of patterns, and they count as overlapping.
_SOLVER_WORK = 10_000
_FEW = 24

Axes = tuple[tuple[int, int], ...]


class Pattern(NamedTuple):
    """Bytes of a flat memory: a count and a positive stride for each axis, innermost first."""

    offset: int
    axes: Axes


class Box(NamedTuple):
    top: int
    bottom: int
    left: int
    right: int
    full: bool  # whether the pattern touches every byte of the box

    def meets(self, other: Box) -> bool:
        rows = self.top < other.bottom and other.top < self.bottom
        return rows and self.left < other.right and other.left < self.right

    def covers(self, other: Box) -> bool:
        rows = self.top <= other.top and other.bottom <= self.bottom
        return self.full and rows and self.left <= other.left and other.right <= self.right


@functools.lru_cache(maxsize=4096)
def byte_axes(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> tuple[int, Axes]:
    """From strides in bytes: the shift to the lowest byte, and the axes, merged if they adjoin."""
    shift = sum((n - 1) * s for n, s in zip(shape, strides, strict=True) if s < 0)
    steps = sorted((abs(s), n) for n, s in zip(shape, strides, strict=True))
    axes = [(itemsize, 1)]
    for stride, count in steps:
        inner_count, inner_stride = axes[-1]
        if count > 1 and stride == inner_count * inner_stride:
            axes[-1] = (inner_count * count, inner_stride)
        elif count > 1 and stride:
            axes.append((count, stride))
    return shift, tuple(axes)


def boxes_around(patterns: Sequence[Pattern]) -> list[Box]:
    pitch = max(pattern.axes[-1][1] for pattern in patterns)
    return [_box(pattern, pitch) for pattern in patterns]


def neighbours(patterns: Sequence[Pattern], most: float = math.inf) -> list[list[int]] | None:
    """For each pattern, the others that it overlaps. None if over `most` pairs come close."""
    boxes = boxes_around(patterns)
    found: list[list[int]] = [[] for _ in patterns]
    for pairs, (a, b) in enumerate(_boxes_that_meet(boxes)):
        if pairs >= most:
            return None
        gap = patterns[b].offset - patterns[a].offset
        if (boxes[a].full and boxes[b].full) or _share(patterns[a].axes, patterns[b].axes, gap):
            found[a].append(b)
            found[b].append(a)
    return found


def _box(pattern: Pattern, pitch: int) -> Box:
    """The rectangle around a pattern, with the memory laid out in rows of `pitch` bytes."""
    top, left = divmod(pattern.offset, pitch)
    height = width = touched = 1
    for count, stride in pattern.axes:
        touched *= count
        if stride % pitch:
            width += (count - 1) * stride
        else:
            height += (count - 1) * stride // pitch
    if left + width > pitch:
        whole_rows = len(pattern.axes) == 1 and left == 0 and width % pitch == 0
        return Box(top, top + height + (left + width - 1) // pitch, 0, pitch, whole_rows)
    is_full = len(pattern.axes) <= 2 and touched == height * width
    return Box(top, top + height, left, left + width, is_full)


def _boxes_that_meet(boxes: list[Box]) -> Iterator[tuple[int, int]]:
    if len(boxes) <= _FEW:
        for a, one in enumerate(boxes):
            for b, other in enumerate(boxes[:a]):
                if one.meets(other):
                    yield a, b
        return
    edges = np.array(boxes, np.int64).T
    # Sweep along whichever axis separates the boxes better, and test the other in bulk.
    sweeps = []
    for along, across in ((0, 2), (2, 0)):
        order = np.argsort(edges[along], kind="stable")
        reach = np.searchsorted(edges[along][order], edges[along + 1][order])
        sweeps.append((int(reach.sum()), across, order, reach))
    _, across, order, reach = min(sweeps, key=lambda sweep: sweep[0])
    low, high = edges[across][order], edges[across + 1][order]
    for a in np.flatnonzero(reach > np.arange(len(boxes)) + 1).tolist():
        later = slice(a + 1, reach[a])
        for b in order[later][(low[later] < high[a]) & (low[a] < high[later])].tolist():
            yield int(order[a]), b


@functools.lru_cache(maxsize=4096)
def _share(first: Axes, second: Axes, gap: int) -> bool:
    """Whether two patterns, `gap` bytes apart, meet. The views below are never read."""
    origins = as_strided(np.zeros(1, np.uint8), (2,), (gap,))
    one, other = (
        as_strided(origin, [count for count, _ in axes], [stride for _, stride in axes])
        for origin, axes in ((origins[:1], first), (origins[1:], second))
    )
    return bool(np.may_share_memory(one, other, max_work=_SOLVER_WORK))  # type: ignore[arg-type]


_FAN_OUT = 4
# After opening this many blocks, a search waits for the whole of each other block that it meets.
_MOST_OPENED = 48


@dataclass(slots=True)
class _Block:
    around: Box  # the smallest box that holds all its parts
    # The parts' innermost edges, which cross where the parts have no common byte. Either way,
    # a box that passes `meets` against these edges meets every part.
    shared: Box
    node: int  # -1 until a block of several is waited for
    newest: int
    parts: list[_Block]


def _joined(parts: list[_Block]) -> _Block:
    tops, bottoms, lefts, rights, _ = zip(*[part.around for part in parts], strict=True)
    around = Box(min(tops), max(bottoms), min(lefts), max(rights), False)
    tops, bottoms, lefts, rights, _ = zip(*[part.shared for part in parts], strict=True)
    shared = Box(max(tops), min(bottoms), max(lefts), min(rights), False)
    return _Block(around, shared, -1, parts[-1].newest, parts)


class _Log:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._blocks: list[_Block] = []  # the oldest first
        self._count = 0

    def append(self, box: Box, node: int) -> None:
        self._blocks.append(_Block(box, box, node, node, []))
        count = self._count = self._count + 1
        while count % _FAN_OUT == 0:
            count //= _FAN_OUT
            self._blocks[-_FAN_OUT:] = [_joined(self._blocks[-_FAN_OUT:])]

    def meeting(self, box: Box, since: int, position: int, hides: bool) -> tuple[list[int], int]:
        """The nodes after `since` that meet `box`, and the last that covers it if one `hides`."""
        found, opened, pending = [], 0, self._blocks.copy()
        while pending and (block := pending.pop()).newest > since:
            if not box.meets(block.around):
                continue
            if not block.parts or box.meets(block.shared) or opened == _MOST_OPENED:
                found.append(self._node(block, position))
                if hides and block.around.covers(box):
                    return found, block.node
            else:
                opened += 1
                pending += block.parts
        return found, since

    def _node(self, block: _Block, position: int) -> int:
        if block.node < 0:
            waits = [(self._node(part, position), ORDER) for part in block.parts]
            block.node = self._graph.add(JOIN, position, waits)
        return block.node


class AccessLogs(NamedTuple):
    reads: _Log
    writes: _Log


# If an access would have to look at more places than this, on average, its memory is logged.
_MOST_LOOKS = 64


class Place:
    """One access pattern on one core, with its last writer and the readers since."""

    __slots__ = ("box", "joined", "logs", "others", "readers", "region", "tile", "uses", "writer")

    box: Box  # around it, where its memory is logged

    def __init__(self, region: Region, tile: TrackedTile | None) -> None:
        self.region = region
        self.tile = tile
        self.logs: AccessLogs | None = None
        self.others: Sequence[Place] = ()  # that it overlaps, unless its memory is logged
        self.uses = 0
        self.writer = -1
        self.joined = -1  # a node that stands for all earlier writers of its many parts
        self.readers: list[int] = []

    def writers(self, position: int) -> list[int]:
        """The nodes that a read must wait for.

        This place's last writer waited for all earlier writers of overlapping places, so only
        later ones are listed beside it.
        """
        if self.logs:
            return self.logs.writes.meeting(self.box, self.writer - 1, position, hides=True)[0]
        newest = self.writer if self.writer > self.joined else self.joined
        found = [newest] if newest >= 0 else []
        for other in self.others:
            if other.writer > newest:
                found.append(other.writer)
        return found

    def users(self, position: int) -> list[int]:
        """Who must be done before a write."""
        if self.logs:
            found, since = self.logs.writes.meeting(self.box, self.writer - 1, position, hides=True)
            return found + self.logs.reads.meeting(self.box, since, position, hides=False)[0]
        found = self.writers(position) + self.readers
        for other in self.others:
            for reader in reversed(other.readers):
                if reader <= self.writer:
                    break
                found.append(reader)
        return found


def find_places(
    trace: Trace, target: Target, graph: Graph
) -> tuple[list[list[Place]], list[list[Place]]]:
    """What each instruction reads, and what it writes.

    Each core has places of its own, as only a synchronisation orders one core after another.
    """
    writes = [instruction.writes or _also_written(instruction, trace) for instruction in trace]
    changed = {region.buffer for regions in writes for region in regions}
    tiles: dict[Buffer, TrackedTile] = {}
    slots: dict[Hashable, Buffer] = {}
    # Most tiles have one view, so a memory's further places are kept apart from its first.
    firsts: dict[Hashable, Place] = {}
    memories: dict[Hashable, dict[Hashable, Place]] = {}

    def place_of(region: Region, core: int) -> Place:
        buffer, tile = region.buffer, None
        memory: Hashable = buffer, core
        if buffer.space in ON_CHIP:
            if buffer.address:
                # A loop that allocates at one address again and again makes one tile, not many.
                slot = buffer.memory, buffer.address, buffer.partitions, buffer.row_bytes
                buffer = slots.setdefault(slot, buffer)
                region, memory = region._replace(buffer=buffer), (buffer.rank, buffer.space, core)
            elif buffer.core == core:
                memory = buffer
            tile = tiles.get(buffer) or tiles.setdefault(buffer, TrackedTile(buffer))
        first = firsts.get(memory)
        if first is None:
            return firsts.setdefault(memory, Place(region, tile))
        views = memories.get(memory) or memories.setdefault(memory, {first.region[:7]: first})
        return views.get(region[:7]) or views.setdefault(region[:7], Place(region, tile))

    def find(regions: tuple[Region, ...], core: int, position: int) -> list[Place]:
        places = []
        for region in regions:
            buffer = region[0]
            place = firsts.get(buffer)
            if place is None or place.region is not region or buffer.core != core:
                if buffer.space not in ON_CHIP and buffer not in changed:
                    continue  # an input orders nothing
                place = place_of(region, core)
            if place.tile:
                place.tile.uses.append(position)
            place.uses += 1
            places.append(place)
        return places

    read, written = [], []
    for position, instruction in enumerate(trace):
        read.append(find(instruction.reads, instruction.core, position))
        written.append(find(writes[position], instruction.core, position))
    _link([list(views.values()) for views in memories.values() if len(views) > 1], target, graph)
    return read, written


def _also_written(instruction: Instruction, trace: Trace) -> tuple[Region, ...]:
    """A barrier counts as writing its tensor: the other core's data arrives with it."""
    if instruction.traits.kind == "barrier":
        return (whole(trace.buffers[instruction.barrier_buffer]),)
    return ()


def _link(memories: list[list[Place]], target: Target, graph: Graph) -> None:
    # Tiles made in a loop are sliced alike, so each layout is solved once.
    solved: dict[tuple[Pattern, ...], list[list[int]] | None] = {}
    for places in memories:
        layout = tuple([_pattern(place.region, target) for place in places])
        if layout not in solved:
            solved[layout] = neighbours(layout, _MOST_LOOKS * len(layout))
        found = solved[layout]
        if found is None or (len(places) > _MOST_LOOKS and _too_many_looks(places, found)):
            logs = AccessLogs(_Log(graph), _Log(graph))
            for place, box in zip(places, boxes_around(layout), strict=True):
                place.logs, place.box = logs, box
            continue
        for place, others in zip(places, found, strict=True):
            if others:
                place.others = [places[other] for other in others]


def _too_many_looks(places: list[Place], found: list[list[int]]) -> bool:
    looks = sum(place.uses * len(others) for place, others in zip(places, found, strict=True))
    return looks > _MOST_LOOKS * sum(place.uses for place in places)


def _pattern(region: Region, target: Target) -> Pattern:
    buffer = region.buffer
    if region.indirect:  # where the indices point is not known from shapes alone
        region = whole(buffer)
    pitch = target.sbuf_partition_bytes if buffer.address else buffer.row_bytes
    start, strides = region.in_bytes(pitch, buffer.address)
    shift, axes = byte_axes(region.shape, strides, region.itemsize)
    return Pattern(start + shift, axes)
