"""Times that no order of a kernel's work can beat: its floor, and its roofline."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from workbench.analysis.timing.costs.compute import FLOATS_OF_16_BITS, matmul_flops, matmul_passes
from workbench.analysis.timing.schedule import Schedule
from workbench.analysis.timing.tasks import DATA, ISSUE
from workbench.core.platform.targets import PARTITIONS, Target
from workbench.core.showable import Card, Showable, Table
from workbench.core.trace import Instruction


def floor_ns(schedule: Schedule) -> float:
    """Spills are left out, since another order might need none."""
    if not len(schedule.trace):
        return 0.0
    busy = np.array([task.busy_ns for task in schedule.graph.tasks])
    busy[list(schedule.spills)] = 0.0
    longest = max(_busiest_resource(schedule, busy), _longest_chain(schedule, busy.tolist()))
    return schedule.launch_ns + longest


def _busiest_resource(schedule: Schedule, busy: np.ndarray) -> float:
    bits = range(int(schedule.resources.max()).bit_length())
    loads = (np.bincount(schedule.cores, busy * (schedule.resources >> bit & 1)) for bit in bits)
    return max((float(load.max()) for load in loads), default=0.0)


def _longest_chain(schedule: Schedule, busy: list[float]) -> float:
    """Of tasks that each need the one before: its result, or for a DMA its descriptors."""
    graph = schedule.graph
    ends, done = [0.0] * len(busy), [0.0] * len(busy)
    for node, (task, waits) in enumerate(zip(graph.tasks, graph.waits, strict=True)):
        if node not in schedule.spills:
            needs = [done[n] for n, why in waits if why == DATA]
            needs += [ends[n] for n, why in waits if why == ISSUE]
            ends[node] = max(needs, default=0.0) + busy[node]
            done[node] = ends[node] + task.result_ns
    return max(done)


class Work(NamedTuple):
    """One kind of work. Rates are for all the cores that ran, per nanosecond."""

    kind: str
    amount: int
    per_byte: float  # of HBM traffic
    rate: float
    peak_rate: float


@dataclass(frozen=True, repr=False)
class Roofline(Showable):
    works: tuple[Work, ...]
    bytes_per_ns: float

    def limit(self, work: Work) -> float:
        return min(work.peak_rate, work.per_byte * self.bytes_per_ns)

    def _card(self) -> Card:
        rows = [
            [
                work.kind,
                f"{work.per_byte:.4g}",
                f"{work.rate:,.1f}",
                f"{self.limit(work):,.1f}",
                f"{work.rate / self.limit(work):.0%}",
                "DMA bandwidth" if self.limit(work) < work.peak_rate else "the engines",
            ]
            for work in self.works
        ]
        header = ["work", "per HBM byte", "per ns (modelled)", "limit", "reached", "set by"]
        return Card("Roofline", Table(header, rows, right=(1, 2, 3, 4)), headline="")


def roofline(schedule: Schedule) -> Roofline:
    target, cores, hbm_bytes = schedule.target, schedule.core_count, sum(schedule.hbm_traffic)
    matmuls = [i for i in schedule.trace if i.engine == "tensor"]
    others = [i for i in schedule.trace if i.engine in ("vector", "scalar", "gpsimd") and i.writes]
    flops = sum(map(matmul_flops, matmuls))
    elements = sum(max(region.size for region in i.regions) for i in others)
    works = []
    for kind, amount, peak in (
        ("matmul FLOPs", flops, flops and flops / sum(_least_ns(i, target) for i in matmuls)),
        ("other elements", elements, _peak_elements_per_ns(others, target)),
    ):
        if amount:
            per_byte = amount / hbm_bytes if hbm_bytes else math.inf
            works.append(Work(kind, amount, per_byte, amount / schedule.total_ns, peak * cores))
    return Roofline(tuple(works), target.dma_gb_per_s * cores)


def _least_ns(matmul: Instruction, target: Target) -> float:
    """Its time if it filled the array: a multiply and an add per cell, cycle and packed row."""
    packed = matmul.traits.values_per_element
    packed *= 2 if matmul.perf_mode == "double_row" else 1
    flops_per_ns = 2 * PARTITIONS**2 * packed * target.tensor_ghz / matmul_passes(matmul, target)
    return matmul_flops(matmul) / flops_per_ns


def _peak_elements_per_ns(instructions: list[Instruction], target: Target) -> float:
    """Vector and Scalar together. GpSimd would only take Vector's place."""
    vector, scalar = target.vector_ghz * target.vector_sbuf_ports, target.scalar_ghz
    if any(i.writes[0].dtype in FLOATS_OF_16_BITS for i in instructions):
        vector *= target.vector_16_bit_speedup
        scalar *= target.scalar_16_bit_speedup
    return PARTITIONS * (vector + scalar)
