"""Tells the reads of bad data that matter from those of padding, which nothing uses."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from workbench.analysis.checks.checked_run import CheckedRun
from workbench.analysis.dependence import Source, Wanted
from workbench.core.findings import Stack
from workbench.core.trace import Buffer, Instruction, Region


class BadRead(NamedTuple):
    position: int
    operand: int
    part: Region  # of the operand
    cells: np.ndarray  # of bool, in the shape that `ElementMap.get` gives for `part`


def that_matter(run: CheckedRun, reads: Sequence[BadRead]) -> list[BadRead]:
    """Those whose bad elements can reach an output, an index or a branch."""
    if not reads or not run.finished or run.is_sketch:
        return list(reads)
    trace = run.trace
    by_place = {(read.position, read.operand): read for read in reads}
    # One read that matters speaks for all those of its line, so the walk can often end early.
    undecided = {trace[read.position].stack for read in reads}
    examples: dict[Stack, BadRead] = {}
    for source in _sources_that_matter(run, reads):
        read, stack = by_place.get((source.position, source.operand)), trace[source.position].stack
        if read and stack in undecided and _meets(read, source):
            examples[stack] = read
            undecided.remove(stack)
            if not undecided:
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
    if len(reads) < 2 and instruction.writes:
        return
    data = 1 if instruction.traits.gathers else instruction.data_count
    for operand in range(data if instruction.writes else 0, len(reads)):
        yield Source(position, operand, reads[operand], np.ones(reads[operand].shape, bool))
