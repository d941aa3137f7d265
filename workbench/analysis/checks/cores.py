"""The two cores of a launch: how they share its work, and where they race in shared HBM."""

from __future__ import annotations

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from workbench.analysis.checks.checked_run import Breaches, CheckedRun, describe, line_of, locate
from workbench.analysis.lnc import unsupported_degree
from workbench.core.elements import ElementMap, ElementMaps
from workbench.core.findings import Finding
from workbench.core.platform.targets import Target
from workbench.core.rules import RULES
from workbench.core.trace import ON_CHIP, Buffer, DeviceLoop, Instruction, Region

_COMMUTATIVE = {"add", "multiply", "maximum", "minimum", "bitwise_and", "bitwise_or", "bitwise_xor"}
_Sent = tuple[Instruction, np.ndarray]  # a sendrecv, and the labels of what it sends


def number_values(instructions: Iterable[Instruction], target: Target) -> dict[Instruction, int]:
    """Equal numbers mean the same operations on the same inputs, and so the same result.

    The instructions are those of one rank, in the order of the trace.
    """
    memory = _Memory(target)
    numbers: dict[Instruction, int] = {}
    states: dict[tuple[int, str, bool], int] = {}
    waiting: dict[int, _Sent] = {}
    for instruction in instructions:
        op, reads, meeting = instruction.traits, instruction.reads, instruction.meeting
        if op.kind == "dma" and meeting is not None:  # a sendrecv, which ends when both have sent
            sent = instruction, memory.labels(reads[0])
            if other := waiting.pop(meeting, None):
                _exchange(memory, sent, other)
                _exchange(memory, other, sent)
            else:
                waiting[meeting] = sent
            continue
        inputs = [memory.read(region) for region in reads]
        if op.pairwise and _COMMUTATIVE.issuperset(instruction.operators):
            inputs.sort()
        if instruction.adds or op.predicated:
            inputs.append(memory.read(instruction.writes[0]))
        # An engine keeps a random generator and a running reduction between instructions.
        command, state = instruction.reduce_cmd, (instruction.core, instruction.engine, op.draws)
        stateful = op.draws or (command and (command != "idle" or instruction.writes[1:]))
        if stateful and command in (None, "idle", "reduce"):
            inputs.append(states.get(state, 0))
        number = numbers[instruction] = hash((instruction.computation, *inputs))
        if stateful:
            states[state] = number
        if op.copies and _moves_labels(reads[0], instruction.writes[0]):
            memory.put(instruction.writes[0], memory.labels(reads[0]))
            continue
        for position, region in enumerate(instruction.writes):
            memory.write(region, hash((number, position)))
    return numbers


def _moves_labels(src: Region, dst: Region) -> bool:
    """Whether a copy keeps each element as it is, in its partition."""
    on_chip = src.buffer.space in ON_CHIP and dst.buffer.space in ON_CHIP
    if not on_chip or src.indirect or dst.indirect:
        return False
    ours, theirs = ((r.dtype, r.first_partition, r.shape[0], r.size) for r in (src, dst))
    return ours == theirs


def _exchange(memory: _Memory, own: _Sent, other: _Sent) -> None:
    receiver = own[0]
    sender, labels = own if receiver.sending_core == receiver.core else other
    src, dst = sender.reads[0], receiver.writes[0]
    if not receiver.traits.swaps_cores:  # it reduces the two, in either order
        both = sorted((_number(receiver.reads[0], own[1]), _number(src, labels)))
        memory.write(dst, hash((receiver.operators, *both)))
    elif _moves_labels(src, dst):
        memory.put(dst, labels)
    else:
        memory.write(dst, _number(src, labels))


def _number(region: Region, labels: np.ndarray) -> int:
    place = region.layout if region.indirect else (region.first_partition, region.shape[0])
    return hash((str(region.dtype), place, labels.tobytes()))


class _Memory:
    """A label for each element of private memory: its value's number, plus its place in that value.

    So the labels do not depend on the order of the writes, nor on where a copy has put them.
    """

    def __init__(self, target: Target) -> None:
        self._maps = ElementMaps(target, np.int64)

    def labels(self, region: Region) -> np.ndarray:
        """With a first axis of 1 if all partitions are alike."""
        labels = self._maps[region.buffer].get(region)[..., 0]
        return (labels[:1] if (labels == labels[:1]).all() else labels).copy()

    def read(self, region: Region) -> int:
        buffer = region.buffer
        if _is_shared(buffer):  # the cores share a constant only if its values are the same
            return hash((buffer.id, region.layout))
        return _number(region, self.labels(region))

    def write(self, region: Region, number: int) -> None:
        if _is_shared(region.buffer):
            return
        if region.indirect or region.buffer.space not in ON_CHIP:
            self._maps[region.buffer].set(region, hash((number, region.layout)))
        else:
            base = hash((number, region.first_partition)) >> 1
            self.put(region, base + np.arange(math.prod(region.shape[1:]))[None])

    def put(self, region: Region, labels: np.ndarray) -> None:
        self._maps[region.buffer].assign(region, labels.reshape(len(labels), *region.shape[1:]))


def _is_shared(buffer: Buffer) -> bool:
    """Then its contents are not followed: a race on it is reported for itself."""
    return buffer.space == "shared_hbm"


def check_degree(run: CheckedRun) -> tuple[Finding, ...]:
    trace = run.trace
    if trace.lnc <= run.target.max_lnc:
        return ()
    problem = unsupported_degree(f"this launch of {trace.kernel}", trace.lnc, run.target)
    cure = "Launch it with lnc=1, or choose trn2 or later"
    return RULES["unsupported-lnc"].broken(trace, problem, run.definition, cure)


def check_loops_agree(run: CheckedRun) -> Breaches:
    found = Breaches(run)
    by_rank: dict[int, tuple[list[DeviceLoop], list[DeviceLoop]]] = defaultdict(lambda: ([], []))
    for loop in run.trace.loops if run.trace.lnc > 1 else ():
        by_rank[loop.rank][loop.core].append(loop)
    for first, second in by_rank.values():
        outermost = [sum(not loop.outer for loop in loops) for loops in (first, second)]
        if run.finished and outermost[0] != outermost[1]:
            more, fewer = (first, second) if outermost[0] > outermost[1] else (second, first)
            shared = {loop.stack for loop in fewer}
            extra = next((loop for loop in more if loop.stack not in shared), more[-1])
            if found.is_new("unequal-device-loops", extra):
                counts = f"core 0 has {outermost[0]:,} and core 1 has {outermost[1]:,}"
                found.explain(f"both cores must have the same device loops, but {counts}")
            continue
        pairs = zip(first, second, strict=False)
        pair = next((p for p in pairs if p[0].iterations != p[1].iterations), None)
        if pair and _shorter_ended(run, pair) and found.is_new("unequal-iterations", pair[0]):
            found.explain(
                f"this {pair[0].kind} runs {pair[0].iterations:,} times on core 0 and "
                f"{pair[1].iterations:,} times on core 1, which hangs the device"
            )
    return found


def _shorter_ended(run: CheckedRun, pair: Sequence[DeviceLoop]) -> bool:
    """In a run that stopped, the core with fewer iterations may only have been behind."""
    loop = min(pair, key=lambda loop: loop.iterations)
    return run.finished or loop.end < len(run.trace)


def redundant_ranks(run: CheckedRun) -> list[int]:
    """The ranks whose two cores do the same work."""
    programs = run.by_core
    return [
        rank
        for rank in (range(run.trace.ranks) if run.trace.lnc > 1 and run.finished else ())
        if _same_work(programs.get((rank, 0), ()), programs.get((rank, 1), ()))
    ]


def check_work_is_split(run: CheckedRun) -> Iterator[Finding]:
    for rank in run.once(redundant_ranks)[:1]:
        program = run.by_core[rank, 0]
        read: set[Buffer] = set()
        updated = []
        for instruction in program:
            read.update(region.buffer for region in instruction.reads)
            targets = (region.buffer for region in instruction.writes)
            updated += [b.name for b in targets if b.role == "input" and b in read]
        if not updated and getattr(run.trace.program, "counts_cores", False):
            return  # it knows of both cores, and has chosen not to split work of this size
        harm = f", and may apply its update of {updated[0]} twice" if updated else ""
        problem = (
            f"both cores run the same {len(program):,} instructions on the same data, so the "
            f"second core gains nothing{harm}"
        )
        yield from RULES["redundant-cores"].broken(run.trace, problem, run.definition)


def _same_work(first: Sequence[Instruction], second: Sequence[Instruction]) -> bool:
    if len(first) != len(second) or all(i.engine == "collective" for i in first):
        return False
    twins: dict[Buffer, Buffer] = {}
    for ours, theirs in zip(first, second, strict=True):
        if ours.op != theirs.op or ours.attrs != theirs.attrs:
            return False
        if len(ours.regions) != len(theirs.regions):
            return False
        for mine, yours in zip(ours.regions, theirs.regions, strict=True):
            if mine.buffer.space == "shared_hbm":
                twins[mine.buffer] = mine.buffer
            if twins.setdefault(mine.buffer, yours.buffer) is not yours.buffer:
                return False
            # From shapes alone, an offset from a register may differ unseen.
            if mine.layout != yours.layout or (mine.indirect == "scalar" and mine.is_unresolved):
                return False
    return True


class _Access(NamedTuple):
    instruction: Instruction
    region: Region
    writes: bool
    barrier: Instruction | None  # the last that its core passed, on whichever tensor


class _Race(NamedTuple):
    access: _Access
    other: _Access  # the other core's write
    contested: np.ndarray


# Each core's accesses to one buffer between two synchronisations, in order.
_Phase = tuple[list[_Access], list[_Access]]


def _by_rank(run: CheckedRun) -> dict[int, list[Instruction]]:
    ranks = defaultdict(list)
    for instruction in run.trace if run.trace.lnc > 1 else ():
        ranks[instruction.rank].append(instruction)
    return ranks


def _undecided(run: CheckedRun) -> Iterator[_Access]:
    """Accesses at unknown indices that the other core could meet."""
    ranks = run.once(_by_rank)
    for instructions in ranks.values() if ranks and run.unknown_accesses else ():
        for phase in chain.from_iterable(_contested_phases(run, instructions).values()):
            for ours, theirs in (phase, phase[::-1]):
                they_write = any(access.writes for access in theirs)
                unknown = (a for a in ours if a.region.is_unresolved)
                yield from (access for access in unknown if access.writes or they_write)


def find_races(run: CheckedRun) -> list[_Race]:
    redundant = set(run.once(redundant_ranks))
    return [
        race._replace(contested=run.kept(race.contested))
        for rank, instructions in run.once(_by_rank).items()
        for race in _races(run, instructions, only_arguments=rank in redundant)
    ]


def check_races(run: CheckedRun) -> Breaches:
    found = Breaches(run)
    for instruction, region, *_ in _undecided(run):
        found.lacks_indices("races on", instruction, region.buffer)
    for race in run.once(find_races):
        instruction = race.access.instruction
        earlier, later = sorted((race.access.barrier, race.other.barrier), key=_meeting)
        if later is None or _meeting(earlier) == _meeting(later):
            if found.is_new("unordered-core-access", instruction):
                cure = "Give each core its own part by nl.program_id(0)"
                problem = f"{_explain(race)}, and no barrier orders them"
                found.explain(problem, cure if race.access.writes else None)
        elif found.is_new("barrier-on-other-tensor", instruction):
            named = describe(run.trace.buffers[later.barrier_buffer], instruction.file)
            place = line_of(later, instruction.file)
            found.explain(f"{_explain(race)}, and the barrier at {place} orders only {named}")
    return found


def _meeting(barrier: Instruction | None) -> int:
    return -1 if barrier is None or barrier.meeting is None else barrier.meeting


def _races(run: CheckedRun, program: list[Instruction], only_arguments: bool) -> Iterator[_Race]:
    """Cores that do the same work harm each other only where they update an argument in place."""
    if only_arguments and not any(buffer.role == "input" for buffer in run.written):
        return
    values = functools.cache(lambda: number_values(program, run.target))
    for buffer, contested in _contested_phases(run, program).items():
        if not contested or (only_arguments and buffer.role != "input"):
            continue
        # The maps are wiped after each phase, which costs less than new ones for a large tensor.
        narrowest = min(a.region.itemsize for phase in contested for side in phase for a in side)
        touched, *writers = (
            ElementMap(1, buffer.row_bytes, dtype, cell_bytes=narrowest)
            for dtype in (bool, np.int32, np.int32)
        )
        for phase in contested:
            for core in (1, 0):
                ours, theirs = phase[core], phase[1 - core]
                if _overlap(ours, theirs, touched):
                    yield from _conflicts(ours, theirs, writers, values, with_writes=core == 1)


def _contested_phases(run: CheckedRun, program: list[Instruction]) -> dict[Buffer, list[_Phase]]:
    """A barrier on an HBM tensor orders the accesses to that one. Any other meeting orders all."""
    arrivals = Counter(instruction.meeting for instruction in program)
    phases: dict[Buffer, dict[int, _Phase]] = defaultdict(lambda: defaultdict(lambda: ([], [])))
    passed: list[dict[Buffer | None, int]] = [defaultdict(int), defaultdict(int)]
    last_barrier: list[Instruction | None] = [None, None]
    for instruction in program:
        core, meeting = instruction.core, instruction.meeting
        if meeting is not None and arrivals[meeting] > 1:
            is_barrier = instruction.traits.kind == "barrier"
            named = run.trace.buffers[instruction.barrier_buffer] if is_barrier else None
            named = named if named and named.space == "shared_hbm" else None
            passed[core][named] += 1
            last_barrier[core] = instruction if named else None
            continue  # what it touches itself, it touches for both cores at once
        for regions, writes in ((instruction.reads, False), (instruction.writes, True)):
            for region in regions:
                if region.buffer.space == "shared_hbm":
                    phase = passed[core][None] + passed[core][region.buffer]
                    access = _Access(instruction, region, writes, last_barrier[core])
                    phases[region.buffer][phase][core].append(access)
    return {buffer: list(filter(_is_contested, own.values())) for buffer, own in phases.items()}


def _is_contested(phase: _Phase) -> bool:
    return all(phase) and any(access.writes for side in phase for access in side)


def _overlap(ours: Sequence[_Access], theirs: Sequence[_Access], touched: ElementMap) -> bool:
    """Whether any of our accesses meets one of their writes."""
    written = [access.region for access in theirs if access.writes]
    for region in written:
        touched.set(region, True)
    overlap = bool(written) and any(touched.get(access.region).any() for access in ours)
    for region in written:
        touched.set(region, False)
    return overlap


def _conflicts(
    ours: Sequence[_Access],
    theirs: Sequence[_Access],
    writers: Sequence[ElementMap],
    values: Callable[[], dict[Instruction, int]],
    with_writes: bool,
) -> Iterator[_Race]:
    """Overlaps that matter: those where we have not put the same value there ourselves."""
    writes = [access for access in (*theirs, *ours) if access.writes]
    numbers = {id(access): number for number, access in enumerate(writes, 1)}
    stored = np.array([0, *(hash((values().get(w.instruction), w.region.layout)) for w in writes)])
    their_last, our_last = writers

    def conflict(access: _Access) -> Iterator[_Race]:
        other, own = their_last.get(access.region), our_last.get(access.region)
        contested = (other > 0) & (stored[other] != stored[own])
        if access.writes:
            contested &= own == numbers[id(access)]
        if contested.any():
            yield _Race(access, writes[other[contested][0] - 1], contested)

    for access in theirs:
        if access.writes:
            their_last.set(access.region, numbers[id(access)])
    for access in ours:
        if access.writes:
            our_last.set(access.region, numbers[id(access)])
        else:
            yield from conflict(access)
    for access in ours:
        if access.writes and with_writes:
            yield from conflict(access)
    for access in writes:
        their_last.set(access.region, 0)
        our_last.set(access.region, 0)


def _explain(race: _Race) -> str:
    (instruction, region, writes, _), other = race.access, race.other.instruction
    return (
        f"core {instruction.core}'s {instruction.op} {'writes' if writes else 'reads'} "
        f"{describe(region.buffer, instruction.file)} where core {other.core}'s {other.op} at "
        f"{line_of(other, instruction.file)} writes ({locate(region, race.contested)})"
    )
