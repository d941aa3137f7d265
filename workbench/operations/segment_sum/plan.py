"""A planned launch: its split into parts, its limits, and its work by engine.

The latency model needs a trace, which takes as long as a small run. Choosing among hundreds of
tilings needs an answer in microseconds, and only has to put them in the right order.
"""

from dataclasses import dataclass
from typing import Any

from workbench.core.platform.targets import PARTITIONS
from workbench.operations.segment_sum.configs import FLOAT32_WHOLE, Config, Presorted, Sorted
from workbench.operations.segment_sum.request import Problem

MAX_EXACT_PARTS = 4096
MAX_ELEMENTS = 2**31 - 1  # an offset is an int32


class Work:
    """One core's time on each engine for a stage of a kernel, which it does `times` times."""

    def __init__(self, problem: Problem, times: float = 1) -> None:
        self.problem, self.target, self.times = problem, problem.target, times
        self.busy_ns = dict.fromkeys(("Vector", "Scalar", "Tensor", "DMA"), 0.0)
        self.instructions = 0.0
        self.least_ns = 0.0  # from one time to the next, where each waits for the one before

    def _add(self, engine: str, count: float, each_ns: float) -> None:
        self.instructions += count * self.times
        self.busy_ns[engine] += count * each_ns

    def vector(self, count: float, elements: float, inputs: int = 1) -> None:
        target = self.target
        cycles = max(target.min_cycles, elements * inputs / target.vector_sbuf_ports)
        self._add("Vector", count, (target.vector_start_cycles + cycles) / target.vector_ghz)

    def scalar(self, count: float, elements: float) -> None:
        cycles = self.target.scalar_start_cycles + max(self.target.min_cycles, elements)
        self._add("Scalar", count, cycles / self.target.scalar_ghz)

    def matmul(self, count: float, stationary: int, moving: int, stride: int = 1) -> None:
        """One operand is a one-hot, which halves the passes that float32 takes."""
        target, itemsize = self.target, self.problem.mask_bytes
        passes = 2 if itemsize == 4 or stride * itemsize > target.fast_stride_bytes else 1
        loading = max(
            min(target.min_cycles, stationary), stationary * target.stationary_load_cycles
        )
        cycles = max(loading, moving) * passes / target.tensor_sustained_share
        self._add("Tensor", count, cycles / target.tensor_ghz)

    def dma(self, count: float, runs: float, run_bytes: float, indices: int = 0) -> float:
        """Transfers of `runs` runs for each partition. Returns how long one is under way."""
        target, each = self.target, PARTITIONS * run_bytes / self.problem.core_bytes_per_ns
        served = PARTITIONS // target.dma_engines
        slow_bytes = min(run_bytes, target.dma_efficient_bytes) if runs > 1 or indices else 0
        apart = max(target.dma_descriptor_ns, slow_bytes / target.dma_strided_bytes_per_ns)
        move_ns = runs * max(each, served * apart)
        issue_ns = indices * (target.swdge_descriptor_ns + target.swdge_index_ns)
        least_ns = target.swdge_ns + issue_ns if indices else target.static_dma_ns
        gap_ns = 0 if indices else 0.4 * target.static_dma_ns  # its issue is not always hidden
        self._add("DMA", count, max(move_ns + gap_ns, least_ns))
        return issue_ns + move_ns + target.dma_latency_ns

    def load(self, rows: int, columns: int) -> None:
        """Bring a block of points on chip, and turn its values into planes."""
        problem, row_bytes = self.problem, rows * self.problem.value_bytes
        self.dma(1, 1, columns * problem.index_bytes)
        by_point = problem.points_first and problem.rows > 1
        if problem.sources:
            self.dma(columns, 1, row_bytes, PARTITIONS)
        elif by_point and rows < problem.rows:
            self.dma(1, columns, row_bytes)
        elif row_bytes:
            self.dma(1, 1 if by_point else rows, columns * row_bytes / (1 if by_point else rows))
        self.vector(by_point, rows * columns, 1 + (row_bytes > self.target.fast_stride_bytes))
        self.vector(
            {"plain": 0, "count": 0, "guarded": 8}.get(problem.encoding, problem.planes),
            rows * columns,
        )

    @property
    def once_ns(self) -> float:
        vector, scalar, tensor, dma = self.busy_ns.values()
        return self.target.dma_latency_ns + dma + max(vector, scalar) + tensor

    @property
    def total_ns(self) -> float:
        return self.once_ns + (self.times - 1) * max(self.least_ns, *self.busy_ns.values())


class DoesNotFitError(ValueError):
    """A config is past a limit for this problem."""


@dataclass(frozen=True)
class Plan:
    """A launch, with the `options` that are its kernel's own."""

    config: Config
    problem: Problem
    options: tuple[Any, ...]
    parts: int  # on each core
    part_points: int
    bins: int  # with padding
    stages: list[Work]  # of one core, one after another

    def __post_init__(self) -> None:
        problem = self.problem
        slots = self.parts * problem.cores
        inputs = self.sources * (problem.planes if problem.largest_term else 1)
        partials = (1 if self.writes_rows else slots) * problem.planes * self.bins
        elements = problem.groups * problem.rows * max(inputs, partials)
        require(self.config, "elements in one tensor", elements, MAX_ELEMENTS)
        if self.halves == 2:
            require(self.config, "exact partial sums", slots * problem.shards, MAX_EXACT_PARTS)

    @property
    def points(self) -> int:
        """Of each group on each rank, with padding."""
        return self.problem.cores * self.parts * self.part_points

    @property
    def sources(self) -> int:
        """The points that the kernel's values must hold for each group."""
        problem, least = self.problem, self.part_points if isinstance(self.config, Presorted) else 0
        return problem.sources or (max(problem.points, least) if self.writes_rows else self.points)

    @property
    def writes_rows(self) -> bool:
        """Whether the kernel returns a row for each bin, and has no partial sums."""
        return isinstance(self.config, Sorted | Presorted)

    @property
    def by_point(self) -> bool:
        """Whether the kernel's values are (points, rows), or else (rows, points)."""
        problem = self.problem
        return problem.points_first and (
            problem.rows > 1 or problem.sources > 0 or self.writes_rows
        )

    @property
    def halves(self) -> int:
        return 2 if self.problem.points * self.problem.largest_term > FLOAT32_WHOLE else 1

    @property
    def instructions(self) -> int:
        each = sum(stage.instructions for stage in self.stages)
        return round(each * self.problem.cores * self.problem.shards)

    @property
    def rough_ns(self) -> float:
        """A closed form of the latency model, good enough to rank plans."""
        problem, target, stages = self.problem, self.problem.target, self.stages
        slots = self.parts * problem.cores
        is_final = slots * problem.shards == 1 and problem.accumulator == "float32"
        if not (is_final or self.writes_rows):
            cells = problem.groups * problem.rows * problem.planes * self.bins
            stages = [*stages, joining := Work(problem, 2)]
            joining.dma(1, slots, 4 * cells / (PARTITIONS * problem.cores))
        launch_ns = target.launch_ns + (problem.cores - 1) * target.second_core_launch_ns
        return launch_ns + sum(stage.total_ns for stage in stages)


def require(config: Config, what: str, need: int, limit: int, advice: str = "") -> None:
    if need > limit:
        raise DoesNotFitError(
            f"{config} does not fit: it needs {need:,} {what}, and the limit is {limit:,}. "
            f"{advice or 'Use another method, or sum fewer points, rows or bins in one call'}"
        )


def ceil_div(total: int, step: int) -> int:
    return -(-total // step)
