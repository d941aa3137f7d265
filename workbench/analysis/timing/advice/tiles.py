"""Advice on the size and the layout of tiles and transfers."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import replace
from itertools import chain

import numpy as np

from workbench.analysis.timing.advice.trials import Remedy, Trials
from workbench.core import text
from workbench.core.platform.targets import PARTITIONS, Target
from workbench.core.trace import ON_CHIP, Instruction, Region, row_major_strides

_MOST_OF_A_LOOP = 0.7  # of its instructions; the rest may be those of an outer loop


def _is_dma(instruction: Instruction) -> bool:
    return instruction.traits.kind == "dma"


def _tiles(instruction: Instruction) -> list[Region]:
    return [region for region in instruction.regions if region.buffer.space in ON_CHIP]


def _can_grow(instruction: Instruction) -> bool:
    plain = instruction.meeting is None and not any(r.indirect for r in instruction.regions)
    return plain and instruction.traits.kind != "register" and bool(_tiles(instruction))


def _room_to_widen(instruction: Instruction, target: Target) -> int:
    """How many times as wide its tiles can usefully be: to a PSUM bank, or a DMA's full rate."""
    limits = {"psum": target.psum_bank_bytes, "sbuf": target.dma_saturating_bytes}
    tiles = _tiles(instruction)
    return min(limits[t.buffer.space] // max(t.free_size * t.itemsize, 1) for t in tiles)


def _room_to_heighten(instruction: Instruction, target: Target) -> int:
    if instruction.engine == "tensor":
        return 1
    return PARTITIONS // max(1, *(tile.shape[0] for tile in _tiles(instruction)))


def _wider(first: Instruction, second: Instruction, times: int) -> Instruction:
    """One instruction for so many like `first`, with `second` as the next of them."""
    widest = max(region.free_size for region in first.regions)

    def widen(region: Region, beside: Region) -> Region:
        (*outer, last), (*steps, step) = region.shape, region.strides
        if region.buffer.space in ON_CHIP:
            if region.free_size == 1 < widest:  # a value for each partition
                return region
            buffer = replace(region.buffer, row_bytes=region.buffer.row_bytes * times, address=None)
            strides = (*(stride * times for stride in steps), step)
            return region._replace(
                buffer=buffer, shape=(*outer, last * times), strides=strides, offset=0
            )
        apart = abs(beside.offset - region.offset)
        if not outer or steps[-1] > last * step:  # its rows go on in HBM
            return region._replace(shape=(*outer, last * times))
        shape = (outer[0], times, *region.shape[1:])
        strides = (steps[0], apart, *region.strides[1:])
        return region._replace(shape=shape, strides=strides)

    reads = tuple(map(widen, first.reads, second.reads))
    if first.traits.kind == "matmul":  # the stationary tile stays as it is
        reads = first.reads[:1] + reads[1:]
    return replace(first, reads=reads, writes=tuple(map(widen, first.writes, second.writes)))


def _taller(first: Instruction, second: Instruction, times: int) -> Instruction:
    def heighten(region: Region) -> Region:
        rows = region.shape[0] * times
        on_chip = region.buffer.space in ON_CHIP
        buffer = replace(region.buffer, partitions=rows, address=None) if on_chip else region.buffer
        return region._replace(buffer=buffer, shape=(rows, *region.shape[1:]), offset=0)

    reads, writes = (tuple(map(heighten, side)) for side in (first.reads, first.writes))
    return replace(first, reads=reads, writes=writes)


def _inner_loops(trials: Trials) -> Iterator[list[list[int]]]:
    """Calls that a core repeats equally often, with little between them, are one loop's body."""
    bodies: dict[int, list[list[int]]] = defaultdict(list)
    for group in trials.repeats:
        bodies[len(group)].append(group)
    cores = np.array([i.rank * trials.trace.lnc + i.core for i in trials.trace])
    for body in bodies.values():
        positions = np.concatenate(body)
        own = positions[cores[positions] == cores[positions[0]]]
        between = np.count_nonzero(cores[own.min() : own.max() + 1] == cores[own[0]])
        if len(own) >= _MOST_OF_A_LOOP * between and trials.matter(positions):
            yield body


def larger_tiles(trials: Trials) -> Iterator[Remedy]:
    """A loop makes fewer iterations, on tiles that are wider or that fill more partitions."""
    trace = trials.trace
    for body in _inner_loops(trials):
        firsts = [trace[group[0]] for group in body]
        if not all(map(_can_grow, firsts)):
            continue
        shape = max((tile for i in firsts for tile in _tiles(i)), key=lambda tile: tile.size).shape
        for room, grow in ((_room_to_heighten, _taller), (_room_to_widen, _wider)):
            times = min(len(body[0]), *(room(first, trials.target) for first in firsts))
            if times < 2:
                continue
            merged = [(g, grow(trace[g[0]], trace[g[1]], times), times) for g in body]
            total_ns = trials.replaced(merged)
            if grow is _taller:
                code, how = "few-partitions", f"on {shape[0] * times} partitions"
            else:
                code, how = "narrow-tiles", f"{math.prod(shape[1:]) * times:,} elements wide"
            dmas = [change for change in merged if _is_dma(change[1])]
            # The DMAs are to blame only if merging them alone brings half of the gain.
            by_dmas = (
                bool(dmas) and 2 * trials.replaced(dmas) <= trials.schedule.total_ns + total_ns
            )
            blamed = (group for group, merger, _ in merged if _is_dma(merger) == by_dmas)
            message = (
                f"This loop runs {len(body[0]):,} times on tiles of shape {shape}, and each "
                f"{'DMA' if by_dmas else 'instruction'} has a fixed cost. Use tiles {how}."
            )
            place = trials.costliest([*chain(*blamed)] or chain(*body))
            yield Remedy("small-dmas" if by_dmas else code, message, place, total_ns)


def _dmas(trials: Trials) -> Iterator[list[list[int]]]:
    """For each line whose transfers matter, its repeats on every core."""
    by_line: dict[Hashable, list[list[int]]] = defaultdict(list)
    for group in trials.repeats:
        if _is_dma(first := trials.trace[group[0]]) and _can_grow(first):
            by_line[first.file, first.line].append(group)
    return (groups for groups in by_line.values() if trials.matter(chain(*groups)))


def merged_dmas(trials: Trials) -> Iterator[Remedy]:
    """One line's transfers are joined, and the rest of its loop stays as it is."""
    trace = trials.trace
    for groups in _dmas(trials):
        first = trace[groups[0][0]]
        times = min(len(groups[0]), _room_to_widen(first, trials.target))
        if times >= 2:
            merged = [(g, _wider(trace[g[0]], trace[g[1]], times), times) for g in groups]
            message = (
                f"This line makes {sum(map(len, groups)):,} DMAs of only "
                f"{text.size(first.writes[0].nbytes)}, and each has a fixed cost. Move the data of "
                f"{times} of them in one DMA, and slice that tile."
            )
            yield Remedy("small-dmas", message, (first.file, first.line), trials.replaced(merged))


def _dense(region: Region) -> Region:
    if region.buffer.space in ON_CHIP or region.indirect:
        return region
    return region._replace(strides=row_major_strides(region.shape))


def contiguous_dmas(trials: Trials) -> Iterator[Remedy]:
    changes = []
    singles = set(trials.critical_ns.nonzero()[0].tolist()).difference(*trials.repeats)
    for group in (*trials.repeats, *([position] for position in singles)):
        if _is_dma(first := trials.trace[group[0]]):
            reads, writes = (tuple(map(_dense, side)) for side in (first.reads, first.writes))
            if [r.strides for r in reads + writes] != [r.strides for r in first.regions]:
                changes.append((group, replace(first, reads=reads, writes=writes), 1))
    positions = [position for group, _, _ in changes for position in group]
    if trials.matter(positions):
        message = (
            "DMAs like this one gather short pieces that lie apart in HBM, which is slow. Lay the "
            "tensors out so that each tile is contiguous, or load whole rows and slice on chip."
        )
        place = trials.costliest(positions)
        yield Remedy("fragmented-dmas", message, place, trials.replaced(changes))
