"""The range around a modelled latency: the model's error on other projects, and what widens it."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from workbench.analysis.timing.costs import tasks_of
from workbench.analysis.timing.schedule import Schedule
from workbench.analysis.timing.tasks import GPSIMD, LANES
from workbench.core import text
from workbench.core.platform.capabilities import LEGACY

ERROR = "the model's error on other projects' kernels"
# For today's API and for the legacy one. The validation fits them, and a test holds them to it.
SPREADS = {False: (0.95, 1.34), True: (0.76, 1.19)}

# AWS's `nrtpy` tutorial shows 3.2 us for a whole kernel, and a profiled launch takes 7 us longer.
_LAUNCH_SAVED, _PROFILER_NS = 0.6, 7000.0
_ITERATION_NS = 1500.0
# Factors for the fast and the slow end of work that few published timings cover, or none.
_THINLY_COVERED = 0.7, 1.5
_OTHER_CHIP = 0.85, 1.2


class Assumption(NamedTuple):
    """Something that is not known, and what it may take from the total or add to it."""

    name: str
    less_ns: float
    more_ns: float


class Range(tuple[float, float]):
    """`(low, high)` in nanoseconds. `assumptions` has the most telling first."""

    assumptions: tuple[Assumption, ...]

    @property
    def largest(self) -> str:
        """The name of the assumption that moves the total most."""
        return self.assumptions[0].name if self.assumptions else ""

    def __str__(self) -> str:
        cause = f", mostly from {self.largest}" if self.assumptions else ""
        return f"{text.duration(self[0])} to {text.duration(self[1])}{cause}"


def latency_range(schedule: Schedule) -> Range:
    total_ns = schedule.total_ns
    found = [one for one in _assumptions(schedule) if any(one[1:])] if total_ns else []
    # As ratios, so that several large savings cannot pass zero.
    low = total_ns * math.prod(1 - one.less_ns / total_ns for one in found)
    high = total_ns * math.prod(1 + one.more_ns / total_ns for one in found)
    result = Range((low, high))
    result.assumptions = tuple(sorted(found, key=lambda one: -one.less_ns - one.more_ns))
    return result


def _scaled(name: str, ns: float, factors: tuple[float, float]) -> Assumption:
    return Assumption(name, float(ns) * (1 - factors[0]), float(ns) * (factors[1] - 1))


def _assumptions(schedule: Schedule) -> Iterator[Assumption]:
    trace, target, total_ns = schedule.trace, schedule.target, schedule.total_ns
    is_legacy = trace.nki_version == LEGACY
    yield _scaled(ERROR, total_ns, SPREADS[is_legacy])
    yield Assumption("the launch", _LAUNCH_SAVED * schedule.launch_ns, _PROFILER_NS)
    if target.name == "trn3" and not target.calibration:
        yield _scaled("the lack of published timings for trn3", total_ns, _OTHER_CHIP)
    iterations = sum(loop.iterations for loop in trace.loops) / schedule.core_count
    yield Assumption("the cost of a device loop's iteration", 0.0, iterations * _ITERATION_NS)
    nodes = schedule.critical_nodes
    times = np.diff(schedule.starts[nodes], append=total_ns)
    for name, chosen in {
        "GpSimd's rates": schedule.in_lane("gpsimd")[nodes],
        "what the compiler spills": np.isin(nodes, list(schedule.spills)),
        "the fabric between chips": schedule.in_lane("collective")[nodes],
        "indirect and transposing DMAs": [schedule.graph.tasks[n].is_rare for n in nodes.tolist()],
    }.items():
        yield _scaled(name, times[chosen].sum(), _THINLY_COVERED)
    if not is_legacy:
        by_software = schedule.in_lane("dma issue") & (schedule.resources == GPSIMD)
        yield _scaled("how DMA descriptors are built", times[by_software[nodes]].sum(), (0.5, 1.0))
    elif (bare_ns := _without_fixed_costs(schedule)) < total_ns / 2:
        name = "small instructions and DMAs, which the legacy compiler may merge or overlap"
        yield Assumption(name, total_ns - bare_ns, 0.0)


def _without_fixed_costs(schedule: Schedule) -> float:
    """The launch and the busiest lane, if only elements and bytes took time."""
    target, trace = schedule.target, schedule.trace
    free = replace(
        target,
        min_cycles=0,
        runtime_offset_cycles=0,
        vector_start_cycles=0,
        vector_psum_start_cycles=0,
        scalar_start_cycles=0,
        scalar_psum_start_cycles=0,
        dma_descriptor_ns=0.0,
        dma_strided_bytes_per_ns=target.dma_bytes_per_ns,
    )
    busy = np.zeros((schedule.core_count, len(LANES)))
    runs = schedule.is_task[schedule.graph.first_nodes].tolist()
    for i, (*_, task), is_kept in zip(trace, tasks_of(trace, free), runs, strict=True):
        busy[i.rank * trace.lnc + i.core, LANES.index(task.lane)] += task.busy_ns if is_kept else 0
    return schedule.launch_ns + float(busy.max())
