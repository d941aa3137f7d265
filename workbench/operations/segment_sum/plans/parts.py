"""What the strategies' plans share: the split into parts, the limits, and the work by engine.

The latency model needs a trace, which takes as long as a small run. Choosing among hundreds of
tilings needs an answer in microseconds, and only has to put them in the right order.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from workbench.core.platform.targets import PARTITIONS, Target
from workbench.kernels.segment_sum.shared import LONG_ROW
from workbench.operations.segment_sum.configs import FLOAT32_WHOLE, Config, Problem, Sorted


@dataclass
class EngineWork:
    target: Target
    vector_ns: float = 0.0
    scalar_ns: float = 0.0
    tensor_ns: float = 0.0
    dma_ns: float = 0.0
    latency_ns: float = 0.0  # waits that keep no engine busy
    values_ns: float = 0.0  # the share of dma_ns that follows the indices
    compare_ns: float = 0.0  # the share of vector_ns that needs the indices alone
    elapsed_ns: float = 0.0  # of the stages taken in with `then`
    instructions: float = 0.0

    def vector(self, count: float, cycles: float) -> None:
        target = self.target
        self.instructions += count
        self.vector_ns += (
            count * self._cycles(target.vector_start_cycles, cycles) / target.vector_ghz
        )

    def elementwise(self, count: float, elements: float, inputs: int = 1) -> None:
        self.vector(count, elements * inputs / self.target.vector_sbuf_ports)

    def compare(self, count: float, elements: float, inputs: int = 1) -> None:
        """Elementwise work that can start while the values are still loading."""
        before = self.vector_ns
        self.elementwise(count, elements, inputs)
        self.compare_ns += self.vector_ns - before

    def scalar(self, count: float, cycles: float) -> None:
        target = self.target
        self.instructions += count
        self.scalar_ns += (
            count * self._cycles(target.scalar_start_cycles, cycles) / target.scalar_ghz
        )

    def matmul(
        self, count: float, stationary: int, moving: int, itemsize: int, stride: int = 1
    ) -> None:
        """One operand is a one-hot, which halves the passes that float32 takes."""
        target = self.target
        passes = target.float32_matmul_passes / 2 if itemsize == 4 else 1
        if stride * itemsize > target.fast_stride_bytes:
            passes = max(passes, 2)
        loading = max(
            min(target.min_cycles, stationary), stationary * target.stationary_load_cycles
        )
        cycles = max(loading, moving) * passes / target.tensor_sustained_share
        self.instructions += count
        self.tensor_ns += count * cycles / target.tensor_ghz

    def dma(
        self,
        count: float,
        runs: float,
        run_bytes: float,
        partitions: int = PARTITIONS,
        strided: bool = False,
        prebuilt: bool = False,
    ) -> None:
        """Transfers of `runs` contiguous runs for each partition."""
        target = self.target
        each = max(target.dma_descriptor_ns, run_bytes / target.dma_bytes_per_ns)
        if strided:
            slow_bytes = min(run_bytes, target.dma_efficient_bytes)
            each = max(each, slow_bytes / target.dma_strided_bytes_per_ns)
        move_ns = each * runs * min(partitions, PARTITIONS // target.dma_engines)
        issue_ns = target.swdge_ns + partitions * runs * target.swdge_descriptor_ns
        if prebuilt:
            issue_ns = target.static_dma_ns
        self.instructions += count
        self.dma_ns += count * max(move_ns, issue_ns)
        latency_ns = min(move_ns, issue_ns) + target.dma_latency_ns - target.swdge_ns
        self.latency_ns = (
            max(self.latency_ns, latency_ns) if prebuilt else self.latency_ns + latency_ns
        )

    def load(self, problem: Problem, rows: int, columns: int) -> None:
        """Bring a block of points on chip, and turn its values into planes."""
        self.dma(1, 1, columns * problem.index_bytes, prebuilt=True)
        if problem.windowed:
            self.elementwise(3, columns * 4 / 3)
        if problem.value_bytes and problem.points_first and problem.rows > 1:
            runs = 1 if rows == problem.rows else columns
            row_bytes, before = rows * problem.value_bytes, self.dma_ns
            self.dma(1, runs, row_bytes * columns / runs, strided=runs > 1, prebuilt=runs == 1)
            self.values_ns = self.dma_ns - before
            far_apart = row_bytes > self.target.fast_stride_bytes
            self.elementwise(not problem.largest_term, rows * columns, 1 + far_apart)
        elif problem.value_bytes:
            together = 1 if columns >= LONG_ROW else rows
            row_bytes, before = columns * problem.value_bytes, self.dma_ns
            self.dma(rows / together, together, row_bytes, strided=together > 1, prebuilt=True)
            self.values_ns = self.dma_ns - before
        if problem.encoding == "guarded":
            self.elementwise(6, rows * columns * 4 / 3)
        elif problem.encoding.endswith("bytes"):
            self.elementwise(problem.planes, rows * columns)

    def in_series_ns(self) -> float:
        vector_ns = self.vector_ns - min(self.compare_ns, self.values_ns)
        scalar_ns = self.scalar_ns - self.values_ns
        return self.latency_ns + self.dma_ns + max(vector_ns, scalar_ns) + self.tensor_ns

    def busiest(self) -> tuple[float, str]:
        return max(
            (self.vector_ns, "Vector"),
            (self.scalar_ns, "Scalar"),
            (self.tensor_ns, "Tensor"),
            (self.dma_ns, "DMA"),
        )

    def then(self, stage: EngineWork, times: float = 1, overlap: bool = True) -> None:
        """Follow what is here with repeats of a stage, which may overlap each other."""
        alone = stage.in_series_ns()
        repeat = stage.busiest()[0] if overlap else alone
        self.elapsed_ns += alone + (times - 1) * repeat
        self.add(stage, times)

    def beside(self, stage: EngineWork, times: float) -> None:
        """Add repeats of a stage that take time only as far as they load the busiest engine."""
        before = self.busiest()[0]
        self.add(stage, times)
        self.elapsed_ns += self.busiest()[0] - before

    def add(self, stage: EngineWork, times: float) -> None:
        self.vector_ns += times * stage.vector_ns
        self.scalar_ns += times * stage.scalar_ns
        self.tensor_ns += times * stage.tensor_ns
        self.dma_ns += times * stage.dma_ns
        self.instructions += times * stage.instructions

    def _cycles(self, start: int, cycles: float) -> float:
        return start + max(self.target.min_cycles, cycles)


TIE = 1.03  # plans this close in time count as equally fast
MAX_EXACT_PARTS = 4096
MAX_ELEMENTS = 2**31 - 1  # an offset is an int32


class DoesNotFitError(ValueError):
    """A config is past a limit for this problem."""


@dataclass(frozen=True)
class Plan:
    """A launch of `kernel`, whose arguments after the layout are `options`."""

    config: Config
    problem: Problem
    kernel: Any
    options: tuple[Any, ...]
    parts: int  # on each core
    part_points: int
    bins: int  # with padding
    work: EngineWork  # of one core

    def __post_init__(self) -> None:
        problem = self.problem
        slots = self.parts * problem.cores
        instructions = round(self.work.instructions * problem.cores * problem.shards)
        advice = "Use another method, sum less in one call, or raise WORKBENCH_MAX_INSTRUCTIONS"
        require(self.config, "instructions", instructions, problem.max_instructions, advice)
        inputs = self.points * problem.rows * (problem.planes if problem.largest_term else 1)
        copies = 1 if isinstance(self.config, Sorted) else slots
        partials = copies * problem.rows * problem.planes * self.bins
        require(self.config, "elements in one tensor", max(inputs, partials), MAX_ELEMENTS)
        if self.halves == 2:
            require(self.config, "exact partial sums", slots * problem.shards, MAX_EXACT_PARTS)

    @property
    def points(self) -> int:
        """On each rank, with padding."""
        return self.problem.cores * self.parts * self.part_points

    @property
    def halves(self) -> int:
        return 2 if self.problem.points * self.problem.largest_term > FLOAT32_WHOLE else 1

    @property
    def layout(self) -> tuple[Any, ...]:
        """As `kernels.segment_sum.points.Reduction` reads it."""
        problem = self.problem
        return (
            problem.rows,
            self.bins,
            problem.encoding,
            problem.planes,
            self.parts,
            problem.shards,
            self.halves,
            problem.accumulator,
            problem.windowed,
            problem.points_first and problem.rows > 1,
        )

    @property
    def rough_ns(self) -> float:
        """A closed form of the latency model, good enough to rank plans."""
        problem, target = self.problem, self.problem.target
        ending = EngineWork(target)
        slots = self.parts * problem.cores
        joins = slots * problem.shards > 1 or problem.accumulator != "float32"
        if joins and not isinstance(self.config, Sorted):
            share = problem.rows * problem.planes * self.bins / (PARTITIONS * problem.cores)
            ending.dma(1, slots, 4 * share, strided=slots > 1)
            ending.vector(1, slots * share)
            ending.dma(1, self.halves, 4 * share)
        launch_ns = target.launch_ns + (problem.cores - 1) * target.second_core_launch_ns
        return launch_ns + self.work.elapsed_ns + ending.in_series_ns()


def cheapest(plans: list[Plan]) -> Plan:
    """The fastest, or one nearly as fast that is much shorter to compile and to emulate."""
    fastest = min(plan.rough_ns for plan in plans)
    near = [plan for plan in plans if plan.rough_ns <= TIE * fastest]
    return min(near, key=lambda plan: plan.rough_ns + plan.work.instructions)


def require(config: Config, what: str, need: int, limit: int, advice: str = "") -> None:
    if need > limit:
        raise DoesNotFitError(
            f"{config} does not fit: it needs {need:,} {what}, and the limit is {limit:,}. "
            f"{advice or 'Use another method, or sum fewer points, rows or bins in one call'}"
        )


def split_into_parts(problem: Problem, unit: int, at_least: int = 1) -> tuple[int, int]:
    """Parts on each core, and points in each: a multiple of `unit` that float32 sums exactly."""
    parts = at_least
    if problem.largest_term:
        most = FLOAT32_WHOLE // problem.largest_term // unit * unit
        parts = max(parts, ceil_div(problem.points_per_core, most))
    return parts, ceil_div(problem.points_per_core, parts * unit) * unit


def even_share(total: int, most: int) -> int:
    """The smallest share that covers `total` in as few steps as `most` would."""
    return ceil_div(total, ceil_div(total, max(1, most)))


def staging_bytes(problem: Problem) -> tuple[int, int]:
    """SBUF bytes for each column of points before any one-hot: for its bins, and for each row."""
    bins = problem.index_bytes + 8 * problem.windowed + 8
    planes = problem.planes * problem.plane_bytes
    if problem.points_first and not problem.largest_term:
        planes += problem.value_bytes
    return bins, planes if problem.encoding == "plain" else planes + problem.value_bytes + 1


def ceil_div(total: int, step: int) -> int:
    return -(-total // step)


def powers_of_two(most: int) -> list[int]:
    return [1 << exponent for exponent in range(most.bit_length())]
