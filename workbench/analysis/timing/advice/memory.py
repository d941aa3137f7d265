"""Advice on what a kernel keeps in SBUF and PSUM."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import replace

import numpy as np

from workbench.analysis.dependence import keeps_dst
from workbench.analysis.timing.advice.trials import Remedy, Trials
from workbench.analysis.timing.passes.program import with_buffers
from workbench.analysis.timing.schedule.graph import ORDER
from workbench.analysis.timing.views.occupancy import occupancy
from workbench.core import text
from workbench.core.trace import ON_CHIP, Buffer, Instruction, Region


def fewer_reloads(trials: Trials) -> Iterator[Remedy]:
    trace, schedule = trials.trace, trials.schedule
    written = {region.buffer for instruction in trace for region in instruction.writes}
    loads: dict[str, dict[Hashable, list[int]]] = defaultdict(lambda: defaultdict(list))
    for position, i in enumerate(trace):
        if i.traits.kind == "dma" and i.reads and i.writes[0].buffer.space == "sbuf":
            source = i.reads[0]
            if not (source.buffer.space in ON_CHIP or source.indirect or source.buffer in written):
                piece = i.rank, i.core, source.buffer, source.shape, source.strides, source.offset
                loads[source.buffer.name][piece].append(position)
    for name, pieces in loads.items():
        again = [position for repeats in pieces.values() for position in repeats[1:]]
        if not trials.matter(again):
            continue
        kept = (trace[repeats[0]].writes[0] for repeats in pieces.values() if repeats[1:])
        needed = sum(tile.free_size * tile.itemsize for tile in kept) / schedule.core_count
        if needed <= trials.target.sbuf_usable_bytes - occupancy(schedule).peak_bytes("sbuf"):
            cure = f"Load it once, and keep it in SBUF: that takes {text.size(needed)} a partition."
        else:
            again = [position for repeats in pieces.values() for position in repeats[1::2]]
            cure = "Use each loaded tile twice as often, by working on larger blocks."
        times = sum(map(len, pieces.values())) / len(pieces)
        message = f"{name or 'This tensor'} is read from HBM {times:.3g} times over. {cure}"
        factors = np.where(np.isin(schedule.positions, again), 0.0, 1.0)
        yield Remedy("reloads", message, trials.costliest(again), trials.scaled(factors))


def no_spills(trials: Trials) -> Iterator[Remedy]:
    schedule = trials.schedule
    if not schedule.spills:
        return
    moved = sum(map(abs, schedule.spills.values()))
    what = (
        f"SBUF, which adds {text.size(moved)} of HBM traffic"
        if moved
        else "PSUM, so some are copied to SBUF and back"
    )
    factors = np.ones(len(schedule.lanes))
    factors[list(schedule.spills)] = 0.0
    place = trials.costliest(set(schedule.positions[list(schedule.spills)].tolist()))
    message = f"The live tiles do not fit in {what}. Keep fewer or smaller tiles at once."
    yield Remedy("spills", message, place, trials.scaled(factors))


def _starts_afresh(instruction: Instruction, tile: Region) -> bool:
    """Whether the instruction overwrites a whole tile that the kernel did not place."""
    buffer = tile.buffer
    keeps_some = keeps_dst(instruction) or instruction.oob_mode == "skip"
    whole = buffer.space in ON_CHIP and tile.nbytes == buffer.nbytes and not tile.indirect
    read = any(region.buffer is buffer for region in instruction.reads)
    return whole and not (keeps_some or read or buffer.address)


def fresh_tiles(trials: Trials) -> Iterator[Remedy]:
    """Each refill of a tile gets one of its own, and need not wait for the last one's readers."""
    trace, schedule = trials.trace, trials.schedule
    held_up = np.unique(schedule.positions[(schedule.reasons == ORDER) & schedule.is_task])
    refills = [
        position
        for position in held_up[trials.critical_ns[held_up] > 0].tolist()
        if trace[position].writes and _starts_afresh(trace[position], trace[position].writes[0])
    ]
    if not refills:
        return
    reused = {trace[position].writes[0].buffer for position in refills}
    current: dict[Buffer, Buffer] = {}
    changed = {}
    for position, i in enumerate(trace):
        for tile in i.writes:
            if tile.buffer in reused and _starts_afresh(i, tile):
                current[tile.buffer] = replace(tile.buffer, id=len(trace.buffers) + position)
        changed[position] = with_buffers(i, current)
    lines = ", ".join(map(str, sorted({buffer.line for buffer in reused})))
    message = (
        "This line refills a tile, and must wait until its last contents have been used, so the "
        f"engines cannot overlap. Allocate it inside the loop, instead of at line {lines}."
    )
    yield Remedy("little-overlap", message, trials.costliest(refills), trials.rebuilt(changed))
