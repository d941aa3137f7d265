"""Reads and outputs of bad data: what nothing wrote, or what another tile has overwritten."""

import itertools
import operator
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from workbench.analysis.checks.checked_run import Breaches, CheckedRun, describe, line_of, locate
from workbench.analysis.checks.cores import find_races
from workbench.analysis.dependence import Source, Wanted, keeps_dst
from workbench.analysis.lifetimes import Lifetime
from workbench.core.elements import ElementMaps
from workbench.core.findings import Finding, Stack
from workbench.core.rules import RULES
from workbench.core.trace import ON_CHIP, Buffer, Instruction, Region, whole

_OF_A_NAN = re.compile(r"NaN was cast|holds nan")  # a note about an operand that is one


class BadRead(NamedTuple):
    position: int
    operand: int
    part: Region  # of the operand
    cells: np.ndarray  # of bool, in the shape that `ElementMap.get` gives for `part`
    is_stale: bool = False  # whether an earlier tile at its address explains it


def that_matter(run: CheckedRun, reads: Sequence[BadRead]) -> list[BadRead]:
    """Those whose bad elements can reach an output, an index or a branch."""
    if not reads or not run.finished or run.is_sketch:
        return list(reads)
    trace = run.trace
    by_place = {(read.position, read.operand): read for read in reads}
    # One read that matters speaks for all those of its line, so the walk can often end early.
    stacks = {trace[read.position].stack for read in reads}
    examples: dict[Stack, BadRead] = {}
    for source in _sources_that_matter(run, reads):
        read, stack = by_place.get((source.position, source.operand)), trace[source.position].stack
        if read and stack not in examples and _meets(read, source):
            examples[stack] = read
            if len(examples) == len(stacks):
                break
    return [examples[stack] for r in reads if (stack := trace[r.position].stack) in examples]


def _meets(read: BadRead, source: Source) -> bool:
    if read.part is not source.region or read.part.indirect:
        return bool(source.mask.any())
    return bool((read.cells.any(axis=-1) & source.mask).any())


def _sources_that_matter(run: CheckedRun, reads: Sequence[BadRead]) -> Iterator[Source]:
    wanted, reached = Wanted(run.trace), _within_reach(run, reads)

    def follow(region: Region, mask: np.ndarray | bool = True) -> None:
        if _storage(region.buffer) in reached:
            wanted.add(region, mask)

    for region in run.trace.outputs:
        follow(region)
    for position, partners in wanted.backwards():
        if position < reads[0].position and not partners:
            return
        instruction = run.trace[position]
        for region in instruction.writes:
            if region.buffer.role == "input":  # the caller sees it
                follow(region)
        link = wanted.step(position, partners)
        for source in (*(link.sources if link else ()), *_steering(position, instruction)):
            yield source
            follow(source.region, source.mask)


def _within_reach(run: CheckedRun, reads: Sequence[BadRead]) -> set[Hashable]:
    """Every storage that the bad data may get into. The elements of the rest need no following."""
    positions = {read.position for read in reads}
    reached: set[Hashable] = set()
    for position, instruction in enumerate(run.trace):
        registers = []
        if instruction.reduce_cmd and (instruction.reduce_cmd != "idle" or instruction.writes[1:]):
            registers.append(instruction.engine)
        given = [*registers, *(_storage(region.buffer) for region in instruction.reads)]
        from_another_core = instruction.meeting is not None
        if position in positions or from_another_core or not reached.isdisjoint(given):
            reached.update(registers, (_storage(region.buffer) for region in instruction.writes))
    return reached


def _storage(buffer: Buffer) -> Hashable:
    return buffer.memory if buffer.address else buffer


def _steering(position: int, instruction: Instruction) -> Iterator[Source]:
    """Indices, and what goes into registers, can do harm even if the result is never used."""
    reads = instruction.reads
    data = 1 if instruction.traits.gathers else instruction.data_count
    for operand in range(data if instruction.writes else 0, len(reads)):
        yield Source(position, operand, reads[operand], np.ones(reads[operand].shape, bool))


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
            if not self.has_gaps(buffer):
                self.whole.add(buffer)

    def spoil(self, region: Region) -> None:
        buffer = region.buffer
        cells = (self._expiries if buffer.address else self._flags)[buffer]
        if buffer in self.whole and not buffer.address:
            cells.set(whole(buffer), True)
        cells.set(region, False)
        self.whole.discard(buffer)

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


class _Survey(NamedTuple):
    written: Written  # at the end
    reads: list[BadRead]
    unknown: list[tuple[Instruction, Buffer]]  # writes at unknown indices, taken to fill all gaps


def _survey(run: CheckedRun) -> _Survey:
    written = Written(run)
    survey, whole = _Survey(written, [], []), written.whole
    endings = sorted(run.lives, key=operator.attrgetter("last"), reverse=True)
    for position, instruction in enumerate(run.trace.instructions):
        for operand, region in enumerate(instruction.reads):
            if region.buffer not in whole and (fault := _unwritten(instruction, region, written)):
                read = BadRead(position, operand, fault[0], run.kept(fault[1]))
                survey.reads.append(read._replace(is_stale=written.are_stale(*fault)))
        for region in instruction.writes:
            if region.buffer in whole and not region.buffer.address:
                continue
            if region.indirect and region.is_unresolved and written.has_gaps(region.buffer):
                survey.unknown.append((instruction, region.buffer))
            if instruction.traits.predicated and (
                written.leaves_gaps(region) or instruction.leaves_gaps
            ):
                continue
            for part in _moved(instruction, region) if instruction.skipped_rows else (region,):
                written.add(part)
        for region in instruction.writes[len(instruction.writes) - instruction.spoilt_writes :]:
            written.spoil(region)
        while endings and endings[-1].last <= position:
            if (buffer := endings.pop().buffer) not in run.returned:
                written.release(buffer)
    return survey


def check_initialization(run: CheckedRun) -> Breaches:
    trace, found = run.trace, Breaches(run)
    written, reads, unknown = run.once(_survey)
    for instruction, buffer in unknown:
        found.lacks_indices("gaps in", instruction, buffer)
    if reads:  # a read whose outcome is a matter of timing has the race as its real fault
        racing = {(r.access.instruction, r.access.region.buffer) for r in run.once(find_races)}
        reads = [read for read in reads if (trace[read.position], read.part.buffer) not in racing]
    for position, _, part, cells, is_stale in that_matter(run, reads):
        rule = "stale-read-at-address" if is_stale else "unwritten-read"
        if found.is_new(rule, trace[position]):
            masked = part.buffer in written.predicated
            found.explain(*_explain_read(trace[position], part, cells, rule, masked))

    for region in trace.outputs if run.finished else ():
        missing = None if region.buffer in written.whole else written.missing(region)
        if missing is not None and found.is_new("unwritten-output", region.buffer):
            found.explain(*_explain_output(region, missing))
    return found


def check_loop_tiles(run: CheckedRun) -> Breaches:
    found = Breaches(run)
    if not (
        run.trace.loops and run.finished and RULES["loop-tile-partly-written"].holds(run.trace)
    ):
        return found
    written = Written(run)
    tiles: dict[Buffer, None] = {}
    first_run: dict[object, object] = {}  # of each line, which in a branch may be a late iteration
    for region in (region for instruction in run.trace for region in instruction.writes):
        tile = region.buffer
        is_first = first_run.setdefault((tile.core, tile.stack), tile.loops) == tile.loops
        is_first = is_first or not any(iteration for _, iteration in tile.loops)
        if tile.loops and is_first and tile.space == "sbuf" and not tile.address:
            tiles[tile] = None
            written.add(region)
    for tile in filter(written.has_gaps, tiles):
        if found.is_new("loop-tile-partly-written", tile):
            found.explain(f"the loop's body writes only a part of {describe(tile, tile.file)}")
    return found


def collect_notes(run: CheckedRun) -> Iterator[Finding]:
    """What showed as the kernel ran, less the notes about the NaNs that fill fresh tiles."""
    yield from run.trace.notes
    if not any(map(operator.attrgetter("notes"), run.trace)):
        return
    bad_positions = {read.position for read in run.once(_survey).reads}
    tainted: set[Buffer] = set()
    for position, instruction in enumerate(run.trace):
        bad = position in bad_positions or any(r.buffer in tainted for r in instruction.reads)
        if bad:
            tainted.update(region.buffer for region in instruction.writes)
        elif tainted and not keeps_dst(instruction):
            tainted -= {region.buffer for region in instruction.writes if region.covers_buffer}
        yield from (n for n in instruction.notes if not (bad and _OF_A_NAN.search(n.message)))


def _unwritten(
    instruction: Instruction, region: Region, written: Written
) -> tuple[Region, np.ndarray] | None:
    """A part of an operand that reaches the result, and its cells that hold no data."""
    gathered = instruction.traits.gathers and region is instruction.reads[0]
    # Beside skipped rows, an operand of another size than dst is the tile of indices.
    is_moved = instruction.skipped_rows and region.size == instruction.writes[0].size
    for part in _moved(instruction, region) if is_moved else (region,):
        missing = written.missing(part)
        if missing is not None and (not gathered or missing.all()):
            return part, missing
    return None


def _moved(instruction: Instruction, region: Region) -> Sequence[Region]:
    """What is left of the direct side of a transfer once `oob_mode.skip` has dropped rows."""
    skipped = instruction.skipped_rows
    if region.indirect:
        return (region,)
    indirect = next(other for other in instruction.regions if other.indirect)
    if indirect.shifts is None or not indirect.shifts.size:
        return ()
    rows = region.shape[0]
    if rows != len(indirect.shifts) + len(skipped):
        return (region,)
    return [
        region._replace(
            shape=(end - gap - 1, *region.shape[1:]),
            offset=region.offset + (gap + 1) * region.strides[0],
        )
        for gap, end in itertools.pairwise([-1, *skipped, rows])
        if end > gap + 1
    ]


def _explain_read(
    instruction: Instruction, region: Region, missing: np.ndarray, rule: str, masked: bool
) -> tuple[str, str | None]:
    reads = f"{instruction.op} reads {describe(region.buffer, instruction.file)} where"
    where = locate(region, missing)
    if masked:
        problem = f"{reads} at most a predicated copy has written ({where})"
        left_out = "Those that its predicate left out hold leftovers"
        return f"{problem}. {left_out}", "Fill the tile before that copy"
    if rule == "stale-read-at-address":
        return f"{reads} only an earlier tile at its address has written ({where})", None
    return f"{reads} nothing has written ({where}). On the device they hold leftovers", None


def _explain_output(region: Region, missing: np.ndarray) -> tuple[str, str | None]:
    returns = f"the kernel returns {describe(region.buffer, region.buffer.file)}"
    if missing.all():
        return f"{returns}, but nothing stores to it", "Copy the result into it with nisa.dma_copy"
    return f"{returns} with a part that nothing stores to ({locate(region, missing)})", None


def check_overlap(run: CheckedRun) -> Breaches:
    trace, found = run.trace, Breaches(run)
    lives = _colliding([t for t in run.lives if t.buffer.address and t.buffer.space in ON_CHIP])
    if not lives:
        return found
    # Any other tile that lies inside another, or around it, is taken for an alias.
    with_own_data = {r.buffer for i in trace for r in i.reads if r.buffer in lives} - {
        tile
        for tile, life in lives.items()
        if any(r.buffer is tile for r in trace[life.first].reads)
    }
    last_write = ElementMaps(run.target, np.int32)
    writes: list[tuple[Instruction, Buffer]] = []
    for instruction, region in run.unknown_accesses:
        if region.buffer in lives:
            found.lacks_indices("overlaps of", instruction, region.buffer)
    first_write: dict[Buffer, int] = {}  # a tile that is never written is a window onto others
    reads, culprits = [], {}
    for position, instruction in enumerate(trace):
        for operand, region in enumerate(instruction.reads):
            if (tile := region.buffer) not in first_write:
                continue
            numbers = last_write[tile].get(region)
            for number in np.unique(numbers[numbers > first_write[tile]]).tolist():
                rival = writes[number - 1][1]
                if rival is not tile and (rival in with_own_data or _straddle(tile, rival)):
                    reads.append(BadRead(position, operand, region, run.kept(numbers == number)))
                    culprits[position, operand] = writes[number - 1]
                    break
        for region in instruction.writes:
            if region.buffer in lives:
                writes.append((instruction, region.buffer))
                first_write.setdefault(region.buffer, len(writes))
                last_write[region.buffer].set(region, len(writes))
    for read in that_matter(run, reads):
        if found.is_new("address-overlap", trace[read.position]):
            found.explain(_explain(trace[read.position], read, *culprits[read[:2]]))
    return found


def _straddle(one: Buffer, other: Buffer) -> bool:
    (start, end), (low, high) = sorted((one.columns, other.columns))
    return start < low < end < high


def _colliding(lives: Sequence[Lifetime]) -> dict[Buffer, Lifetime]:
    """The tiles that share columns with another while both are live."""
    colliding, by_memory = {}, defaultdict(list)
    for life in lives:
        by_memory[life.buffer.memory].append(life)
    for group in by_memory.values():
        starts, ends = np.array([life.buffer.columns for life in group]).T
        firsts = np.array([life.first for life in group])
        collides = np.zeros(len(group), bool)
        for number, life in enumerate(group):
            later = slice(number + 1, int(np.searchsorted(firsts, life.last, side="right")))
            meets = (starts[later] < ends[number]) & (starts[number] < ends[later])
            collides[later] |= meets
            collides[number] |= meets.any()
        colliding.update({group[n].buffer: group[n] for n in np.flatnonzero(collides).tolist()})
    return colliding


def _explain(reader: Instruction, read: BadRead, write: Instruction, rival: Buffer) -> str:
    tile, here = read.part.buffer, reader.file
    (start, end), (rival_start, rival_end) = tile.columns, rival.columns
    return (
        f"{reader.op} reads {describe(tile, here)}, at bytes {start:,} to {end:,}, after "
        f"{write.op} at {line_of(write, here)} wrote over it ({locate(read.part, read.cells)}) "
        f"through {describe(rival, here)}, at bytes {rival_start:,} to {rival_end:,}"
    )
