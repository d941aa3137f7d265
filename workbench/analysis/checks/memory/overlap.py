"""Tiles whose addresses collide, so that one destroys data that the other still needs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from workbench.analysis.checks.checked_run import Breaches, CheckedRun
from workbench.analysis.checks.memory.harmful_reads import BadRead, that_matter
from workbench.analysis.checks.wording import describe, line_of, locate
from workbench.analysis.lifetimes import Lifetime
from workbench.core.elements import ElementMaps
from workbench.core.rules import Rule
from workbench.core.trace import ON_CHIP, Buffer, Instruction

OVERWRITTEN = Rule(
    "address-overlap",
    "address-overlap",
    "Two live tiles overlap through `address=`, and one is read after a write to the other "
    "destroyed its data",
    "Move one of them: an address counts bytes",
    inherent="Tiles at one address are the same memory",
    runs=True,
)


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
        if found.is_new(OVERWRITTEN, trace[read.position]):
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
