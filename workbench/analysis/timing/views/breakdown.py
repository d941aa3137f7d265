"""Engine time by line, stage, function or caller, and the times that no order can beat."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from workbench.analysis.source import Sources
from workbench.analysis.timing.costs import FLOATS_OF_16_BITS, matmul_flops, matmul_passes
from workbench.analysis.timing.schedule import Schedule
from workbench.analysis.timing.tasks import DATA, DISPLAY_NAMES, ISSUE, LANES
from workbench.core import text
from workbench.core.arguments import suggest
from workbench.core.findings import Line, Stack, short_place
from workbench.core.platform.targets import PARTITIONS, Target
from workbench.core.showable import Card, Showable, Table, quiet
from workbench.core.trace import Instruction

SHOWN_ROWS = 20


class Cost(NamedTuple):
    """What a line, a stage or a function costs. Times are modelled, and summed over cores."""

    label: str
    instructions: int
    busy_ns: float
    by_lane: dict[str, float]
    critical_ns: float  # its part of the critical path
    file: str  # of its first instruction
    line: int
    source: str


class Breakdown(Showable, list[Cost]):
    """Costs, the largest first. Index it by position or by label."""

    def __init__(self, kind: str, schedule: Schedule) -> None:
        super().__init__(sorted(_costs(kind, schedule), key=lambda cost: -round(cost.busy_ns, 3)))
        self.kind = kind  # line, stage, function or caller

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, str):
            return super().__getitem__(key)
        rows = {row.label: row for row in self}
        if key not in rows:
            raise KeyError(f"no {self.kind} here is labelled {key!r}{suggest(key, rows)}")
        return rows[key]

    def _card(self) -> Card:
        header = [self.kind, "count", "busy (modelled)", "critical path", "engines", "source"]
        rows = [
            [
                row.label,
                f"{row.instructions:,}",
                text.duration(row.busy_ns),
                text.duration(row.critical_ns),
                ", ".join(DISPLAY_NAMES[lane] for lane in row.by_lane),
                row.source[:60],
            ]
            for row in self[:SHOWN_ROWS]
        ]
        columns = 6 if self.kind in ("line", "caller") else 5
        table = Table(header[:columns], [row[:columns] for row in rows], right=(1, 2, 3), code=[5])
        rest = quiet(f"and {len(self) - SHOWN_ROWS:,} more") if len(self) > SHOWN_ROWS else None
        return Card(f"Cost by {self.kind}", table, rest, headline="")


def place_of(instruction: Instruction) -> str:
    return short_place(instruction.file, instruction.line)


def _costs(kind: str, schedule: Schedule) -> Iterator[Cost]:
    trace, sources = schedule.trace, Sources(schedule.trace.sources)
    stages: dict[str, Line] = {}

    @functools.cache
    def row_of(stack: Stack, stage: str) -> tuple[str, str, int]:
        """Its label, its file and its line."""
        file, line = stack[-1 if kind == "caller" else 0] if stack else ("", 0)
        if kind == "stage":
            return stage or "(no stage)", *stages.setdefault(stage, (file, line))
        if kind == "function":
            node = sources.around(file, line)
            return getattr(node, "name", "(no name)"), file, node.lineno if node else 0
        return short_place(file, line), file, line

    rows: dict[tuple[str, str, int], int] = {}
    groups = np.array([rows.setdefault(row_of(i.stack, i.stage), len(rows)) for i in trace], int)
    counts, critical = np.bincount(groups), np.bincount(groups, schedule.critical_ns)
    busy, tasks = np.zeros((len(rows), len(LANES))), schedule.is_task
    cells = groups[schedule.positions[tasks]], schedule.lanes[tasks]
    np.add.at(busy, cells, (schedule.ends - schedule.starts)[tasks])
    for (label, file, line), group in rows.items():
        lanes = {lane: ns for lane, ns in zip(LANES, busy[group].tolist(), strict=True) if ns}
        totals = int(counts[group]), round(sum(lanes.values()), 6), lanes, float(critical[group])
        yield Cost(label, *totals, file, line, trace.source_line(file, line))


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


class Roofline(Showable):
    def __init__(self, schedule: Schedule) -> None:
        trace, target, cores = schedule.trace, schedule.target, schedule.core_count
        matmuls = [i for i in trace if i.engine == "tensor"]
        others = [i for i in trace if i.engine in ("vector", "scalar", "gpsimd") and i.writes]
        flops, hbm_bytes = sum(map(matmul_flops, matmuls)), sum(schedule.hbm_traffic)
        elements = sum(max(region.size for region in i.regions) for i in others)
        self.bytes_per_ns = target.dma_gb_per_s * cores
        self.works: list[Work] = []
        for kind, amount, peak in (
            ("matmul FLOPs", flops, flops and flops / sum(_least_ns(i, target) for i in matmuls)),
            ("other elements", elements, _peak_elements_per_ns(others, target)),
        ):
            if amount:
                per_byte = amount / hbm_bytes if hbm_bytes else math.inf
                rate = amount / schedule.total_ns
                self.works.append(Work(kind, amount, per_byte, rate, peak * cores))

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
