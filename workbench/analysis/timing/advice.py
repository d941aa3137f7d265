"""What to change, ranked by what it would save. A change is made to the trace, and scheduled."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from workbench.analysis.dependence import keeps_dst
from workbench.analysis.timing.costs import table_loads
from workbench.analysis.timing.merging import ends, joined_dmas, larger_iterations, users_of
from workbench.analysis.timing.passes import with_buffers, with_regions
from workbench.analysis.timing.schedule import Schedule
from workbench.analysis.timing.tasks import DISPLAY_NAMES, ORDER
from workbench.analysis.timing.trials import LEAST_GAIN, Rewrite, Stretch, costliest, stretches
from workbench.core import text
from workbench.core.findings import Line, short_place
from workbench.core.platform import capabilities
from workbench.core.platform.targets import PARTITIONS, QUADRANT
from workbench.core.process.frames import brief_interrupts
from workbench.core.process.temporary_settings import old_objects_unscanned
from workbench.core.trace import ON_CHIP, Buffer, Instruction, Region

_ELEMENTWISE = ("vector", "scalar", "gpsimd")
_BOTH_ENGINES_APPLY = (("multiply", "add"), ("multiply",), ("add",))
_MOST_TRIALS = 8  # in one stretch
_WELL_USED = 0.8
_LONG_ROW = 512  # elements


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


class Change(NamedTuple):
    code: str
    message: str
    blamed: list[int]  # the positions whose time it would save
    rewrite: Rewrite
    figures: Mapping[str, float] = {}


def larger_calls(part: Stretch) -> Iterator[Change]:
    """Each line's DMAs are joined, or its whole loop takes tiles that are taller or wider."""
    trace, target, users = part.trace, part.schedule.target, users_of(part.trace)
    grown: set[tuple[bool, int]] = set()
    repeats: dict[Hashable, list[int]] = defaultdict(list)  # a call, on operands of one shape
    for position, i in enumerate(trace):
        if i.writes:
            repeats[i.stack, i.op, i.writes[0].shape].append(position)
    for dmas in repeats.values():
        if len(dmas) < 2 or not (pair := ends(trace[dmas[0]])):
            continue
        tile, rows, width = pair[0], pair[0].shape[0], pair[0].free_size
        wider = target.dma_saturating_bytes // (width * tile.itemsize)
        for taller, most in (True, PARTITIONS // rows), (False, wider):
            if most < 2 or (taller, dmas[len(dmas) // 2]) in grown:
                continue
            rewrite, times = larger_iterations(trace, users, dmas, most, taller, target)
            grown.update((taller, position) for position in rewrite)
            by_dmas = 2 * part.critical_ns(p for p in rewrite if trace[p].engine == "dma")
            is_dma = by_dmas > part.critical_ns(rewrite)
            how = f"on {rows * times} partitions" if taller else f"{width * times:,} elements wide"
            message = (
                f"This loop works on tiles of shape {tile.shape}, and each "
                f"{'DMA' if is_dma else 'instruction'} has a fixed cost. Use tiles {how}."
            )
            code = "small-dmas" if is_dma else "few-partitions" if taller else "narrow-tiles"
            yield Change(code, message, list(rewrite), rewrite)
        if wider > 1 and part.matter(dmas):
            rewrite, times = joined_dmas(trace, users, dmas, wider)
            joint = f"a tile of shape {(rows, times, *tile.shape[1:])}"
            how = f"Collect {times} in {joint}, and store that."
            if tile is trace[dmas[0]].writes[0]:
                how = f"Load {times} in one DMA, into {joint}, and slice that."
            message = f"Each DMA here moves only {text.size(tile.nbytes)}, at a fixed cost. {how}"
            yield Change("small-dmas", message, dmas if times else [], rewrite)


def _thin_tile(line: Line, instructions: list[Instruction]) -> Buffer | None:
    """The tile of a few long rows that a line works on, if it treats each element by itself."""
    found = None
    for i in instructions:
        for region in i.regions:
            if region.free_size >= _LONG_ROW and (region.buffer.file, region.buffer.line) != line:
                found = region.buffer
                is_elementwise = i.engine in _ELEMENTWISE and i.writes[0].free_size >= _LONG_ROW
                if found.partitions > QUADRANT or not is_elementwise:
                    return None
    return found


def more_partitions(part: Stretch) -> Iterator[Change]:
    """Work on a few long rows is spread over all the partitions."""
    lines: dict[Line, dict[int, Instruction]] = defaultdict(dict)
    for position, i in enumerate(part.trace):
        if i.engine != "dma" and i.writes:
            lines[i.file, i.line][position] = i
    by_rows: dict[int, Rewrite] = defaultdict(dict)
    for line, own in lines.items():
        if tile := _thin_tile(line, list(own.values())):
            times = PARTITIONS // tile.partitions
            for position, i in own.items():
                cut = [_cut(region, times) for region in i.regions]
                by_rows[tile.partitions][position] = with_regions(i, cut)
    for rows, rewrite in by_rows.items():
        message = (
            f"This line works on {rows} of {PARTITIONS} partitions, and the rest would cost "
            f"nothing. Cut each row of its tiles into {PARTITIONS // rows}, a partition for each."
        )
        yield Change("few-partitions", message, list(rewrite), rewrite)


def _cut(region: Region, times: int) -> Region:
    """Only a row's length costs time, so the other partitions need not be added."""
    if region.free_size < _LONG_ROW:
        return region
    shape = region.shape[0], region.free_size // times
    return region._replace(shape=shape, strides=(region.strides[0], 1))


def _runs_on_either(instruction: Instruction) -> bool:
    """On Vector or Scalar, with the same values."""
    if instruction.asked_engine is None or instruction.traits.pairwise:
        return False
    if any("int" in region.dtype or region.indirect for region in instruction.regions):
        return False
    return instruction.traits.copies or instruction.operators in _BOTH_ENGINES_APPLY


def other_engine(part: Stretch) -> Iterator[Change]:
    schedule, trace = part.schedule, part.trace
    busy = {lane: schedule.busiest_ns(lane) for lane in _ELEMENTWISE}
    # GpSimd's time counts against Vector, with which it shares a port to SBUF.
    crowded = busy["vector"] + busy["gpsimd"] > busy["scalar"]
    old, new = ("vector", "scalar") if crowded else ("scalar", "vector")
    code, why = "busy-engine", f"{DISPLAY_NAMES[old]} is busier than {DISPLAY_NAMES[new]}."
    if crowded and busy["gpsimd"] > busy["vector"] / 4:
        code, why = "shared-port", "Vector and GpSimd share a port to SBUF, and cannot overlap."
    lines: dict[Hashable, list[int]] = defaultdict(list)
    for position in np.unique(schedule.positions[schedule.in_lane(old)]).tolist():
        if _runs_on_either(i := trace[position]):
            lines[i.file, i.line, i.op].append(position)
    for own in filter(part.matter, lines.values()):
        # The line may call nki.language, which takes no engine, so the whole call is spelt out.
        how = f"nisa.{trace[own[0]].op}(..., engine=nisa.engine.{new})"
        if new == "scalar" and not capabilities.BIT_EXACT_SCALAR_COPY.on(schedule.target):
            how = "nisa.activation with nl.copy"
        for which, chosen in (("this line", own), ("every second call of this line", own[::2])):
            moved: Rewrite = {position: trace[position].on_engine(new) for position in chosen}
            message = f"{why} Run {which} on {DISPLAY_NAMES[new]}: write it as {how}."
            yield Change(code, message, own, moved)


def fewer_tables(part: Stretch) -> Iterator[Change]:
    trace = part.trace
    loads = list(table_loads(trace))
    needed = len({(trace[p].rank, trace[p].core, trace[p].operators) for p in loads})
    if needed < len(loads):
        cheaper = part.schedule.target.activation_table_ns * needed / len(loads)
        message = (
            "Scalar loads a table each time the activation function changes. Apply one function "
            "to all the tiles before the next."
        )
        yield Change("activation-tables", message, loads, {}, {"activation_table_ns": cheaper})


def _starts_afresh(instruction: Instruction, tile: Region) -> bool:
    """Whether the instruction overwrites a whole tile that the kernel did not place."""
    buffer = tile.buffer
    keeps_some = keeps_dst(instruction) or instruction.oob_mode == "skip"
    whole = buffer.space in ON_CHIP and tile.nbytes == buffer.nbytes and not tile.indirect
    read = any(region.buffer is buffer for region in instruction.reads)
    return whole and not (keeps_some or read or buffer.address or instruction.loops)


def fresh_tiles(part: Stretch) -> Iterator[Change]:
    """Each refill of a tile gets one of its own, and need not wait for the last one's readers."""
    trace, schedule = part.trace, part.schedule
    held_up = np.unique(schedule.positions[(schedule.reasons == ORDER) & schedule.is_task])
    refills = [
        position
        for position in held_up[schedule.critical_ns[held_up] > 0].tolist()
        if trace[position].writes and _starts_afresh(trace[position], trace[position].writes[0])
    ]
    if not refills or trace.nki_version == capabilities.LEGACY:  # that compiler does it by itself
        return
    reused = {trace[position].writes[0].buffer for position in refills}
    current: dict[Buffer, Buffer] = {}
    rewrite: Rewrite = {}
    for position, i in enumerate(trace):
        for tile in i.writes:
            if tile.buffer in reused and _starts_afresh(i, tile):
                current[tile.buffer] = replace(tile.buffer, id=len(trace.buffers) + position)
        rewrite[position] = with_buffers(i, current)
    lines = ", ".join(map(str, sorted({buffer.line for buffer in reused})))
    message = (
        "This line refills a tile, and must wait until its last contents have been used, so the "
        f"engines cannot overlap. Allocate it inside the loop, instead of at line {lines}."
    )
    yield Change("little-overlap", message, refills, rewrite)


def _reloads(schedule: Schedule) -> Iterator[tuple[str, set[int]]]:
    """For each input that a core loads again and again: the cure, and the loads that it saves."""
    trace = schedule.trace
    loads: dict[Buffer, dict[Hashable, list[int]]] = defaultdict(lambda: defaultdict(list))
    for position, i in enumerate(trace.instructions):
        if i.engine == "dma" and len(i.reads) == 1 and (source := i.reads[0])[0].role != "local":
            loads[source[0]][i.rank, i.core, source[3:6]].append(position)
    written = {region.buffer for region in trace.outputs}
    for tensor, pieces in loads.items():
        repeated = [own for own in pieces.values() if len(own) > 1]
        if not repeated or tensor in written or trace[repeated[0][0]].loops:
            continue
        # Each is kept from its first load until its last. The cores' positions do not interleave.
        tiles = [trace[own[0]].writes[0] for own in repeated]
        sizes = np.array([tile.free_size * tile.itemsize for tile in tiles])
        moments = [own[0] for own in repeated] + [own[-1] for own in repeated]
        needed = np.cumsum(np.r_[sizes, -sizes][np.argsort(moments)]).max()
        times = sum(map(len, pieces.values())) / len(pieces)
        fault = f"{tensor.name or 'This tensor'} is read from HBM {times:.3g} times over."
        if needed <= _WELL_USED * schedule.target.sbuf_usable_bytes:
            cure = f"Load each tile once, and keep it: that takes {text.size(needed)} a partition."
            yield f"{fault} {cure}", {position for own in repeated for position in own[1:]}
        else:
            cure = "Work on two blocks of the result at once, so that each load serves both."
            yield f"{fault} {cure}", {position for own in repeated for position in own[1::2]}


def _shares(schedule: Schedule) -> Iterator[Advice]:
    """What concerns the kernel as a whole, and needs no other instructions to be tried."""
    trace, launch_ns, total_ns = schedule.trace, schedule.launch_ns, schedule.total_ns
    if launch_ns > total_ns / 2:
        message = (
            f"The launch is {launch_ns / total_ns:.0%} of the time. Do this work inside another "
            "kernel, or do more in each launch."
        )
        yield Advice("launch-bound", message, trace.file, trace.line, launch_ns)
    if schedule.spills:
        moved = sum(map(abs, schedule.spills.values()))
        what = (
            f"SBUF, which adds {text.size(moved)} of HBM traffic"
            if moved
            else "PSUM, so some are copied to SBUF and back"
        )
        factors = np.ones(len(schedule.lanes))
        factors[list(schedule.spills)] = 0.0
        place = costliest(schedule, set(schedule.positions[list(schedule.spills)].tolist()))
        message = f"The live tiles do not fit in {what}. Keep fewer or smaller tiles at once."
        yield Advice("spills", message, *place, total_ns - schedule.scaled(factors).total_ns)
    if trace.lnc > 1:
        working = schedule.is_task & ~schedule.in_lane("sync") & ~schedule.in_lane("collective")
        busy = schedule.busy_by_core(working).reshape(-1, trace.lnc).mean(axis=0)
        if busy.min() < _WELL_USED * busy.max():
            message = (
                f"Core {busy.argmin()} works {busy.min() / busy.max():.0%} as long as core "
                f"{busy.argmax()}. Split the work evenly by nl.program_id(0)."
            )
            hbm_ns = sum(schedule.hbm_traffic) / trace.ranks / schedule.target.hbm_bytes_per_ns
            gain_ns = float(busy.max() - max(busy.mean(), hbm_ns))
            yield Advice("idle-core", message, *costliest(schedule, range(len(trace))), gain_ns)


_ADVISERS = larger_calls, more_partitions, fresh_tiles, other_engine, fewer_tables


def _tried(part: Stretch, reloads: list[tuple[str, set[int]]]) -> list[Advice]:
    """For each code and line, the change that saves most."""
    changes = [change for adviser in _ADVISERS for change in adviser(part)]
    for message, saved in reloads:
        own = [position for position, origin in enumerate(part.origins) if origin in saved]
        changes.append(Change("reloads", message, own, dict.fromkeys(own)))
    changes = [c for c in changes if c.code == "little-overlap" or part.matter(c.blamed)]
    changes.sort(key=lambda change: -part.critical_ns(change.blamed))
    found = [
        Advice(code, message, *costliest(part.schedule, blamed), part.gain_ns(rewrite, figures))
        for code, message, blamed, rewrite, figures in changes[:_MOST_TRIALS]
    ]
    found.sort(key=lambda advice: advice.gain_ns)
    return list({(advice.code, advice.file, advice.line): advice for advice in found}.values())


@brief_interrupts()
@old_objects_unscanned
def advise(schedule: Schedule, adjust: Callable[[Schedule], Schedule]) -> list[Advice]:
    """The best change at each line, if it saves enough. `adjust` repeats the what-ifs."""
    if not schedule.total_ns:
        return []
    reloads = list(_reloads(schedule))
    totals: dict[Hashable, Advice] = {}
    for part in stretches(schedule, adjust):
        for advice in _tried(part, reloads):
            key = advice.code, advice.file, advice.line
            so_far = totals.get(key, advice._replace(gain_ns=0.0))
            totals[key] = so_far._replace(gain_ns=so_far.gain_ns + advice.gain_ns)
    best: dict[Line, Advice] = {}
    for advice in sorted([*totals.values(), *_shares(schedule)], key=lambda a: -a.gain_ns):
        if advice.gain_ns >= LEAST_GAIN * schedule.total_ns:
            best.setdefault((advice.file, advice.line), advice)
    return list(best.values())
