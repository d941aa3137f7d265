"""Which earlier tasks an access to memory must wait for."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from workbench.analysis.timing.schedule.access_logs import AccessLogs
from workbench.analysis.timing.schedule.allocation import TrackedTile
from workbench.analysis.timing.schedule.graph import Graph
from workbench.analysis.timing.schedule.overlaps import (
    Box,
    Pattern,
    boxes_around,
    byte_axes,
    neighbours,
)
from workbench.core.platform.targets import Target
from workbench.core.trace import ON_CHIP, Buffer, Instruction, Region, Trace, whole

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
            return self.logs.writers(self.box, self.writer, position)
        newest = self.writer if self.writer > self.joined else self.joined
        found = [newest] if newest >= 0 else []
        for other in self.others:
            if other.writer > newest:
                found.append(other.writer)
        return found

    def users(self, position: int) -> list[int]:
        """Who must be done before a write."""
        if self.logs:
            return self.logs.users(self.box, self.writer, position)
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
    instructions = trace.instructions
    writes = [
        instruction.writes or _also_written(instruction, trace) for instruction in instructions
    ]
    changed = {region.buffer for regions in writes for region in regions}
    tiles: dict[Buffer, TrackedTile] = {}
    slots: dict[Hashable, Buffer] = {}
    memories: dict[Hashable, dict[Hashable, Place]] = {}
    # Most operands are a view that was used before. The trace keeps each alive, and so its id.
    seen: list[dict[int, Place]] = [{} for _ in range(trace.lnc)]

    def place_of(region: Region, core: int) -> Place:
        buffer, tile = region.buffer, None
        memory: Hashable = buffer, core
        if buffer.space in ON_CHIP:
            if buffer.address:
                # A loop that allocates at one address again and again makes one tile, not many.
                buffer = slots.setdefault(_slot(buffer), buffer)
                region, memory = region._replace(buffer=buffer), (buffer.rank, buffer.space, core)
            tile = tiles.get(buffer)
            if tile is None:
                tile = tiles[buffer] = TrackedTile(buffer)
        fresh = Place(region, tile)
        if memory not in memories:
            memories[memory] = {region[:7]: fresh}
            return fresh
        return memories[memory].setdefault(region[:7], fresh)

    def find(regions: tuple[Region, ...], core: int, position: int) -> list[Place]:
        places, known = [], seen[core]
        for region in regions:
            place = known.get(id(region))
            if place is None:
                buffer = region[0]
                if buffer not in changed and buffer.space not in ON_CHIP:
                    continue  # an input orders nothing
                place = known[id(region)] = place_of(region, core)
            if place.tile:
                place.tile.uses.append(position)
            place.uses += 1
            places.append(place)
        return places

    read, written = [], []
    for position, instruction in enumerate(instructions):
        read.append(find(instruction.reads, instruction.core, position))
        written.append(find(writes[position], instruction.core, position))
    _link([list(views.values()) for views in memories.values() if len(views) > 1], target, graph)
    return read, written


def _slot(tile: Buffer) -> Hashable:
    return tile.memory, tile.address, tile.partitions, tile.row_bytes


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
            logs = AccessLogs(graph)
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
