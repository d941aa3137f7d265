"""Accesses of two cores to shared HBM that nothing puts in order."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from workbench.analysis.checks.checked_run import Breaches, CheckedRun
from workbench.analysis.checks.cores.provenance import number_values
from workbench.analysis.checks.cores.work import redundant_ranks
from workbench.analysis.checks.wording import describe, line_of, locate
from workbench.core.elements import ElementMap
from workbench.core.rules import Rule
from workbench.core.trace import Buffer, Instruction, Region

RACE = Rule(
    "unordered-core-access",
    "core-race",
    "Both cores touch an element of shared HBM, one of them writing, with no barrier between",
    "Put nisa.core_barrier(tensor, (0, 1)) between the two, or give each core its own part",
    inherent="The two cores run at their own pace",
    runs=True,
)
WRONG_BARRIER = Rule(
    "barrier-on-other-tensor",
    "core-race",
    "The only barrier between two cores' accesses to a tensor names another tensor",
    "Call nisa.core_barrier on this tensor too",
    runs=True,
)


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


def _is_contested(phase: _Phase) -> bool:
    return all(phase) and any(access.writes for side in phase for access in side)


def _undecided(run: CheckedRun) -> Iterator[_Access]:
    """Accesses at unknown indices that the other core could meet."""
    ranks = run.once(_by_rank)
    for instructions in ranks.values() if ranks and run.unknown_accesses else ():
        phases = (
            p for by_number in _phases(run, instructions).values() for p in by_number.values()
        )
        for phase in filter(_is_contested, phases):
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
            if found.is_new(RACE, instruction):
                cure = "Give each core its own part by nl.program_id(0)"
                problem = f"{_explain(race)}, and no barrier orders them"
                found.explain(problem, cure if race.access.writes else None)
        elif found.is_new(WRONG_BARRIER, instruction):
            named = describe(run.trace.buffers[later.barrier_buffer], instruction.file)
            place = line_of(later, instruction.file)
            found.explain(f"{_explain(race)}, and the barrier at {place} orders only {named}")
    return found


def _meeting(barrier: Instruction | None) -> int:
    return -1 if barrier is None or barrier.meeting is None else barrier.meeting


def _races(
    run: CheckedRun, instructions: Sequence[Instruction], only_arguments: bool
) -> Iterator[_Race]:
    """Cores that do the same work harm each other only where they update an argument in place."""
    if only_arguments and not any(buffer.role == "input" for buffer in run.written):
        return
    values = functools.cache(lambda: number_values(instructions, run.target))
    for buffer, phases in _phases(run, instructions).items():
        contested = list(filter(_is_contested, phases.values()))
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


def _phases(
    run: CheckedRun, instructions: Sequence[Instruction]
) -> dict[Buffer, dict[int, _Phase]]:
    """A barrier on an HBM tensor orders the accesses to that one. Any other meeting orders all."""
    meetings = [instruction.meeting for instruction in instructions]
    arrivals = Counter(meetings)
    phases: dict[Buffer, dict[int, _Phase]] = defaultdict(lambda: defaultdict(lambda: ([], [])))
    passed: list[dict[Buffer | None, int]] = [defaultdict(int), defaultdict(int)]
    last_barrier: list[Instruction | None] = [None, None]
    for instruction, meeting in zip(instructions, meetings, strict=True):
        core = instruction.core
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
    return phases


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
