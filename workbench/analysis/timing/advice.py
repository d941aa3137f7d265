"""What to change, ranked by what it would save. Each remedy is tried on a new schedule."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from workbench.analysis.dependence import keeps_dst
from workbench.analysis.timing.costs import table_loads
from workbench.analysis.timing.passes import with_buffers
from workbench.analysis.timing.tasks import DISPLAY_NAMES, LANES, ORDER
from workbench.analysis.timing.trials import Remedy, Trials
from workbench.analysis.timing.views.lanes import occupancy
from workbench.core import text
from workbench.core.findings import short_place
from workbench.core.platform import capabilities
from workbench.core.platform.targets import PARTITIONS, Target
from workbench.core.process.frames import brief_interrupts
from workbench.core.trace import ON_CHIP, Buffer, Instruction, Region, row_major_strides

_ELEMENTWISE = ("vector", "scalar", "gpsimd")
_BOTH_ENGINES_APPLY = (("multiply", "add"), ("multiply",), ("add",))
_LINES_TRIED = 2
_WELL_USED = 0.8  # of the time after the launch


def even_cores(trials: Trials) -> Iterator[Remedy]:
    schedule, lnc = trials.schedule, trials.trace.lnc
    working = schedule.is_task & ~schedule.in_lane("sync") & ~schedule.in_lane("collective")
    busy = schedule.busy_by_core(working).reshape(-1, lnc).sum(axis=0)
    if busy.min() >= _WELL_USED * busy.max():
        return
    shares = np.divide(busy.mean(), busy, out=np.ones(lnc), where=busy > 0)
    message = (
        f"Core {busy.argmin()} works {busy.min() / busy.max():.0%} as long as core "
        f"{busy.argmax()}. Split the work evenly by nl.program_id(0)."
    )
    place = trials.costliest(trials.critical_ns.nonzero()[0].tolist())
    factors = np.where(working, shares[schedule.cores % lnc], 1.0)
    yield Remedy("idle-core", message, place, trials.scaled(factors))


def _runs_on_either(instruction: Instruction) -> bool:
    """On Vector or Scalar, with the same values."""
    if instruction.asked_engine is None or instruction.traits.pairwise:
        return False
    if any("int" in region.dtype or region.indirect for region in instruction.regions):
        return False
    return instruction.traits.copies or instruction.operators in _BOTH_ENGINES_APPLY


def other_engine(trials: Trials) -> Iterator[Remedy]:
    schedule, trace = trials.schedule, trials.trace
    busy = {lane: schedule.busiest_ns(lane) for lane in _ELEMENTWISE}
    # GpSimd's time counts against Vector, with which it shares a port to SBUF.
    crowded = busy["vector"] + busy["gpsimd"] > busy["scalar"]
    old, new = ("vector", "scalar") if crowded else ("scalar", "vector")
    on_old = np.unique(schedule.positions[schedule.in_lane(old)]).tolist()
    movable = [position for position in on_old if _runs_on_either(trace[position])]
    for place, own, critical_ns in trials.costliest_lines(movable)[:_LINES_TRIED]:
        if critical_ns < trials.least_gain_ns:
            break
        shared = crowded and busy["gpsimd"] > busy["vector"] / 4
        why = (
            "Vector and GpSimd share a port to SBUF, and cannot overlap."
            if shared
            else f"{DISPLAY_NAMES[old]} is busier than {DISPLAY_NAMES[new]}."
        )
        how = f"pass engine=nisa.engine.{new}"
        if new == "scalar" and not capabilities.BIT_EXACT_SCALAR_COPY.on(trials.target):
            how = "use nisa.activation with nl.copy"
        for which, chosen in (("this line", own), ("every second call of this line", own[::2])):
            moved = {position: trace[position].on_engine(new) for position in chosen}
            message = f"{why} Run {which} on {DISPLAY_NAMES[new]}: {how}."
            code = "shared-port" if shared else "busy-engine"
            yield Remedy(code, message, place, trials.rebuilt(moved))


def fewer_tables(trials: Trials) -> Iterator[Remedy]:
    trace, target = trials.trace, trials.target
    loads = list(table_loads(trace))
    needed = len({(trace[p].rank, trace[p].core, trace[p].operators) for p in loads})
    if needed < len(loads) and trials.matter(loads):
        cheaper = target.activation_table_ns * needed / len(loads)
        message = (
            f"Scalar loads a table each time the activation function changes, here {len(loads):,} "
            "times. Apply one function to all the tiles before the next."
        )
        total_ns = trials.rebuilt(target=replace(target, activation_table_ns=cheaper))
        yield Remedy("activation-tables", message, trials.costliest(loads), total_ns)


def shared_launch(trials: Trials) -> Iterator[Remedy]:
    share = trials.schedule.launch_ns / trials.schedule.total_ns
    if share > 0.5:
        message = (
            f"The launch is {share:.0%} of the time. Do this work inside another kernel, or do "
            "more in each launch."
        )
        free = replace(trials.target, launch_ns=0.0, second_core_launch_ns=0.0)
        total_ns = trials.rebuilt(target=free)
        yield Remedy("launch-bound", message, (trials.trace.file, trials.trace.line), total_ns)


def cheaper_line(trials: Trials) -> Iterator[Remedy]:
    """Where nothing else helps, and neither matmuls nor DMA bind: the lines to work on."""
    schedule = trials.schedule
    running_ns = schedule.total_ns - schedule.launch_ns
    bound_ns = max(schedule.busy_by_core(schedule.in_lane(n)).max() for n in ("tensor", "dma"))
    if bound_ns >= _WELL_USED * running_ns:
        return
    elementwise = np.isin(schedule.lanes, [LANES.index(lane) for lane in _ELEMENTWISE])
    positions = np.unique(schedule.positions[elementwise]).tolist()
    for place, own, critical_ns in trials.costliest_lines(positions)[:_LINES_TRIED]:
        nodes = elementwise & np.isin(schedule.positions, own)
        message = (
            f"This line is {critical_ns / schedule.total_ns:.0%} of the critical path, on "
            f"{DISPLAY_NAMES[LANES[schedule.lanes[nodes][0]]]}. Halve its work: fuse it into "
            "another instruction, use 16-bit tiles, or give half of it to another engine."
        )
        yield Remedy("costly-line", message, place, trials.scaled(np.where(nodes, 0.5, 1.0)))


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


_ADVISERS = (
    larger_tiles,
    merged_dmas,
    contiguous_dmas,
    fewer_reloads,
    no_spills,
    fresh_tiles,
    even_cores,
    other_engine,
    fewer_tables,
    shared_launch,
)


class Advice(NamedTuple):
    code: str
    message: str
    file: str = ""
    line: int = 0
    gain_ns: float = 0.0  # modelled

    def __repr__(self) -> str:
        place = f"{short_place(self.file, self.line)}: " if self.file else ""
        return (
            f"{place}[{self.code}] {self.message} Saves {text.duration(self.gain_ns)} (modelled)."
        )


@brief_interrupts()
def advise(trials: Trials) -> list[Advice]:
    if not trials.schedule.total_ns:
        return []
    remedies = [remedy for adviser in _ADVISERS for remedy in adviser(trials)]
    return _ranked(remedies, trials) or _ranked(list(cheaper_line(trials)), trials)


def _ranked(remedies: list[Remedy], trials: Trials) -> list[Advice]:
    """The best remedy at each line, if it saves enough."""
    best: dict[tuple[str, int], Advice] = {}
    for code, message, place, total_ns in sorted(remedies, key=lambda remedy: remedy.total_ns):
        gain_ns = trials.schedule.total_ns - total_ns
        if gain_ns >= trials.least_gain_ns:
            best.setdefault(place, Advice(code, message, *place, gain_ns))
    return list(best.values())
