"""Which earlier steps an access to memory must wait for."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable

from workbench.targets import Target
from workbench.timing.overlaps import Pattern, byte_axes, neighbours
from workbench.trace import Instruction, Region, Trace


class Place:
    """One access pattern on one core, with its last writer and the readers since."""

    __slots__ = ("overlapping", "readers", "writer")

    def __init__(self) -> None:
        self.writer = -1
        self.readers: list[int] = []
        self.overlapping: list[Place] = []

    def writers(self) -> list[int]:
        """Whose data a read sees. Writers older than its own are ordered before that one."""
        found = [other.writer for other in self.overlapping if other.writer > self.writer]
        if self.writer >= 0:
            found.append(self.writer)
        return found

    def users(self) -> list[int]:
        """Who must be done before a write."""
        found = self.writers() + self.readers
        for other in self.overlapping:
            for reader in reversed(other.readers):
                if reader <= self.writer:
                    break
                found.append(reader)
        return found


class Places:
    """Every place in a trace. Each core has its own: only a synchronisation orders two cores."""

    def __init__(self, trace: Trace, target: Target) -> None:
        self._target = target
        self._known: dict[Hashable, Place] = {}
        self._memories: dict[Hashable, list[tuple[Place, Region]]] = defaultdict(list)
        # What nothing writes, such as an input, orders nothing.
        self._written = {r.buffer for instruction in trace for r in written_by(instruction)}
        self.read = [self._find(i.reads, i.core) for i in trace]
        self.written = [self._find(written_by(i), i.core) for i in trace]
        self._link()

    def _find(self, regions: tuple[Region, ...], core: int) -> tuple[Place, ...]:
        places = []
        for region in regions:
            buffer = region.buffer
            if buffer.address is None and buffer not in self._written:
                continue
            key = region[:7], core
            place = self._known.get(key)
            if place is None:
                place = self._known[key] = Place()
                memory = (buffer.rank, buffer.space) if buffer.address else buffer
                self._memories[memory, core].append((place, region))
            places.append(place)
        return tuple(places)

    def _link(self) -> None:
        # Tiles made in a loop are sliced alike, so each layout is solved once.
        solved: dict[tuple[Pattern, ...], list[list[int]]] = {}
        for entries in self._memories.values():
            if len(entries) > 1:
                layout = tuple(self._pattern(region) for _, region in entries)
                if layout not in solved:
                    solved[layout] = neighbours(layout)
                for (place, _), others in zip(entries, solved[layout], strict=True):
                    place.overlapping = [entries[other][0] for other in others]
        self._known.clear()
        self._memories.clear()

    def _pattern(self, region: Region) -> Pattern:
        buffer = region.buffer
        shape, strides, itemsize = region.shape, region.strides, region.itemsize
        offset = region.offset * itemsize
        if region.indirect:  # where the indices point is not known from shapes alone
            shape, strides = (buffer.partitions, buffer.row_bytes), (buffer.row_bytes, 1)
            itemsize, offset = 1, 0
        if buffer.address:
            pitch, row_bytes = self._target.sbuf_partition_bytes, buffer.row_bytes or 1
            partition, byte = divmod(offset, row_bytes)
            offset = (buffer.address[0] + partition) * pitch + buffer.address[1] + byte
            strides = (strides[0] * pitch // row_bytes, *strides[1:])
        shift, axes = byte_axes(shape, strides, itemsize)
        return Pattern(offset + shift, axes)


def written_by(instruction: Instruction) -> tuple[Region, ...]:
    """A barrier counts as writing its tensor: the other core's data arrives with it."""
    if instruction.op == "core_barrier":
        return instruction.reads + instruction.writes
    return instruction.writes
