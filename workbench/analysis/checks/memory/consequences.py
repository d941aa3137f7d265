"""Tells the reads of bad data that matter from those of padding, which nothing uses."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from workbench.analysis.checks.checked_run import CheckedRun
from workbench.analysis.dependence import Source, Wanted, backwards
from workbench.core.findings import Stack
from workbench.core.trace import Instruction, Region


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
    for source in _sources_that_matter(run, reads[0].position):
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


def _sources_that_matter(run: CheckedRun, earliest: int) -> Iterator[Source]:
    wanted = Wanted(run.trace)
    for region in run.trace.outputs:
        wanted.add(region)
    for position, partners in backwards(run.trace):
        if position < earliest and not partners:
            return
        instruction = run.trace[position]
        for region in instruction.writes:
            if region.buffer.role == "input":  # the caller sees it
                wanted.add(region)
        link = wanted.step(position, partners)
        for source in (*(link.sources if link else ()), *_steering(position, instruction)):
            yield source
            wanted.add(source.region, source.mask)


def _steering(position: int, instruction: Instruction) -> Iterator[Source]:
    """Indices, and what goes into registers, can do harm even if the result is never used."""
    reads = instruction.reads
    indices = sum(bool(region.indirect) for region in reads + instruction.writes)
    data = 1 if instruction.traits.gathers else max(len(reads) - indices, 1)
    for operand in range(data if instruction.writes else 0, len(reads)):
        yield Source(position, operand, reads[operand], np.ones(reads[operand].shape, bool))
