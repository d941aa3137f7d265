"""Which earlier tasks an access to memory must wait for."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from workbench.analysis.timing.schedule.allocation import Tile
from workbench.analysis.timing.schedule.crowds import Crowd
from workbench.analysis.timing.schedule.graph import Graph
from workbench.analysis.timing.schedule.overlaps import (
    Box,
    Pattern,
    boxes_around,
    byte_axes,
    neighbours,
)
from workbench.core.platform.targets import Target
from workbench.core.trace import ON_CHIP, Buffer, Instruction, Region, Trace

# A memory is crowded if an access would have to look at more places than this, on average.
_CROWDED = 64


class Place:
    """One access pattern on one core, with its last writer and the readers since."""

    __slots__ = ("box", "crowd", "joined", "others", "readers", "region", "tile", "uses", "writer")

    box: Box  # in a crowd

    def __init__(self, region: Region, tile: Tile | None) -> None:
        self.region = region
        self.tile = tile
        self.crowd: Crowd | None = None
        self.others: Sequence[Place] = ()  # that it overlaps, outside a crowd
        self.uses = 0
        self.writer = -1
        self.joined = -1  # a node that stands for all earlier writers of its many parts
        self.readers: list[int] = []

    def writers(self, position: int) -> list[int]:
        """Whose data a read sees. Writers older than its own are ordered before that one."""
        if self.crowd:
            return self.crowd.writers(self.box, self.writer, position)
        newest = self.writer if self.writer > self.joined else self.joined
        found = [newest] if newest >= 0 else []
        for other in self.others:
            if other.writer > newest:
                found.append(other.writer)
        return found

    def users(self, position: int) -> list[int]:
        """Who must be done before a write."""
        if self.crowd:
            return self.crowd.users(self.box, self.writer, position)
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
    tiles: dict[Buffer, Tile] = {}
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
                tile = tiles[buffer] = Tile(buffer)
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
    return tile.rank, tile.core, tile.space, tile.address, tile.partitions, tile.row_bytes


def _also_written(instruction: Instruction, trace: Trace) -> tuple[Region, ...]:
    """A barrier counts as writing its tensor: the other core's data arrives with it."""
    if instruction.traits.kind == "barrier":
        buffer = trace.buffers[instruction.barrier_buffer]
        return (Region(buffer, "uint8", 1, (buffer.nbytes,), (1,), 0),)
    return ()


def _link(memories: list[list[Place]], target: Target, graph: Graph) -> None:
    # Tiles made in a loop are sliced alike, so each layout is solved once.
    solved: dict[tuple[Pattern, ...], list[list[int]] | None] = {}
    for places in memories:
        layout = tuple([_pattern(place.region, target) for place in places])
        if layout not in solved:
            solved[layout] = neighbours(layout, _CROWDED * len(layout))
        found = solved[layout]
        if found is None or (len(places) > _CROWDED and _too_many_looks(places, found)):
            crowd = Crowd(graph)
            for place, box in zip(places, boxes_around(layout), strict=True):
                place.crowd, place.box = crowd, box
            continue
        for place, others in zip(places, found, strict=True):
            if others:
                place.others = [places[other] for other in others]


def _too_many_looks(places: list[Place], found: list[list[int]]) -> bool:
    looks = sum(place.uses * len(others) for place, others in zip(places, found, strict=True))
    return looks > _CROWDED * sum(place.uses for place in places)


def _pattern(region: Region, target: Target) -> Pattern:
    buffer = region.buffer
    shape, strides, itemsize = region.shape, region.strides, region.itemsize
    offset = region.offset * itemsize
    if region.indirect:  # where the indices point is not known from shapes alone
        shape, strides = (buffer.partitions, buffer.row_bytes), (buffer.row_bytes, 1)
        itemsize, offset = 1, 0
    if buffer.address and buffer.space in ON_CHIP:
        pitch, row_bytes = target.sbuf_partition_bytes, buffer.row_bytes or 1
        partition, byte = divmod(offset, row_bytes)
        offset = (buffer.address[0] + partition) * pitch + buffer.address[1] + byte
        strides = (strides[0] * pitch // row_bytes, *strides[1:])
    shift, axes = byte_axes(shape, strides, itemsize)
    return Pattern(offset + shift, axes)
