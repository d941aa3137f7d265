"""Advice on which core and which engine does the work."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from workbench.analysis.timing.advice.trials import Remedy, Trials
from workbench.analysis.timing.costs.instructions import table_loads
from workbench.analysis.timing.costs.tasks import DISPLAY_NAMES, LANES
from workbench.core.platform import capabilities
from workbench.core.trace import Instruction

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
