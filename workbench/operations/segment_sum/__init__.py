"""Sums values into bins, with any number of duplicate indices."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.core.platform.targets import PARTITIONS
from workbench.core.text import counted, duration
from workbench.operations.launching import KernelCall, expect_data, nothing_to_launch, run_operation
from workbench.operations.segment_sum import arrays
from workbench.operations.segment_sum.arrays import finish, kernel_arguments, result_of
from workbench.operations.segment_sum.configs import (
    Auto,
    AutoSorted,
    Batched,
    Blocked,
    Config,
    Method,
    OneHot,
    Problem,
    Sorted,
    find_method,
)
from workbench.operations.segment_sum.plans.choice import FAMILIES, choose
from workbench.operations.segment_sum.plans.parts import DoesNotFitError, Plan
from workbench.operations.segment_sum.request import describe_problem, read_request
from workbench.runners.dispatch import operation
from workbench.runners.emulate import Settings, emulator_settings
from workbench.runners.run import Run


@dataclass(frozen=True, repr=False)
class Choice:
    """The config that a method comes to, and the reason in words."""

    config: Config
    reason: str
    rough_ns: float  # modelled in closed form; `wb.estimate` runs the whole model
    read_floor_ns: float  # modelled: reading the input and writing the sums, at the peak DMA rate

    def __repr__(self) -> str:
        return f"{self.config}\n{self.reason}"


def explain_choice(method: Method, problem: Problem) -> Choice:
    plan = choose(method, problem)
    target, floor_ns = problem.target, problem.floor_ns
    kind = "config" if isinstance(method, Auto) else f"{type(plan.config).__name__} config"
    grounds = "as given" if plan.config == method else f"this is the cheapest {kind} that fits"
    lines = [
        f"For {counted(problem.points, 'point')}, {counted(problem.bins, 'bin')} and "
        f"{counted(problem.rows, 'row')} on {target.name} at LNC {problem.cores}, "
        f"{grounds}.",
        f"It {_approach(plan)}.",
        f"{plan.work.busiest()[1]} is busiest: about {_modelled(plan.rough_ns)} with the launch, "
        f"against {_modelled(floor_ns)} to read the input and write the sums.",
    ]
    if plan.problem.encoding == "guarded":
        lines.append("The values hold an inf or NaN, so each row is summed as three planes.")
    if not isinstance(method, Config):
        lines += _rivals(plan, problem)
    return Choice(plan.config, "\n".join(lines), plan.rough_ns, floor_ns)


def _rivals(plan: Plan, problem: Problem) -> Iterator[str]:
    for family in FAMILIES:
        try:
            rival = choose(family, problem)
        except DoesNotFitError as error:
            if not isinstance(family, AutoSorted) or problem.rows >= PARTITIONS:
                yield f"{error}."
        else:
            if rival.config != plan.config:
                yield f"{rival.config} would take about {_modelled(rival.rough_ns)}."


def _approach(plan: Plan) -> str:
    config, bins = plan.config, plan.problem.bins
    if isinstance(config, Batched):
        batches = config.num_batches or 1
        return (
            f"scatters {counted(min(batches, PARTITIONS), 'point')} with each DMA, "
            f"and clears and sums {batches * bins:,} accumulators a row"
        )
    if isinstance(config, Sorted):
        group = counted(min(config.group_size, plan.problem.points), "point")
        return f"sorts {group} at a time on chip, and writes each of their bins once"
    if isinstance(config, Blocked) and config.radix and config.radix > 1:
        digits = f"{plan.bins // config.radix:,} + {config.radix}"
        return f"splits a bin into two digits: {digits} comparisons a point instead of {bins:,}"
    if isinstance(config, OneHot) and config.method == "scatter_set":
        return f"clears, fills and sums {counted(bins, 'cell')} of HBM for each point"
    return f"compares each point with {counted(bins, 'bin')}"


def _modelled(ns: float) -> str:
    return f"{duration(ns)} modelled"


_CONSERVATIVE = OneHot("matmul", points_inner=False)


@operation
def segment_sum(
    values: Any,
    indices: Any,
    size: int,
    method: str | Method = "auto",
    subset: tuple[int, int] | None = None,
    dtype: Any = None,
    shards: int = 1,
    *,
    axis: int = -1,
    ignore_index: int | None = None,
    initial: Any = None,
    settings: Settings,
) -> Run:
    """Add `values[..., i]` into bin `indices[i]`. The output has shape (..., size).

    values: (..., n), or a scalar that weights every point. float64 is rounded to float32.
    indices: (n,) integers. One of `size` or more is dropped; a negative one is an error.
    method: a config, or "batched", "onehot", "blocked", "sorted" or "auto" for an automatic form.
    subset: (start, length) gives those bins alone. `start` is not compiled into the kernel.
    dtype: of the sums; by default float32, or an integer type of 32 bits or more. Counts and
        integer sums are exact, or a ValueError if it cannot hold them.
    shards: how many ranks share the points; an all-reduce adds their sums.
    axis: of the points in `values`, and of the bins in the output. With 0, the layout of an
        embedding's gradient, `indices` may have the shape of several leading axes.
    ignore_index: an index to drop, such as a padding token or -100.
    initial: what the sums are added to. It broadcasts to the output's shape, and is not changed.
    """
    strategy = find_method(method)
    request = read_request(
        values, indices, size, subset, dtype, shards, axis, ignore_index, initial
    )
    expect_data(settings, values, indices, initial)
    if request.is_empty:
        nothing = np.zeros((request.rows, 0), np.int64)
        output = finish(nothing, request) if settings.computes else None
        return nothing_to_launch("segment_sum", output, settings)

    def call() -> KernelCall:
        plan = choose(strategy, describe_problem(request, settings))
        arguments = kernel_arguments(request, plan, settings.computes)
        return KernelCall(plan.kernel, arguments, lambda raw: result_of(raw, request, plan))

    advice = "" if strategy == _CONSERVATIVE else 'method=OneHot("matmul", points_inner=False)'
    return run_operation("segment_sum", settings, call, lambda: arrays.segment_sum(request), advice)


def explain(
    values: Any,
    indices: Any,
    size: int,
    method: str | Method = "auto",
    subset: tuple[int, int] | None = None,
    dtype: Any = None,
    shards: int = 1,
    *,
    axis: int = -1,
    ignore_index: int | None = None,
    initial: Any = None,
    target: str | None = None,
    lnc: int | None = None,
) -> Choice:
    """The config that `segment_sum` would run for these arguments, and why. Takes `Spec`s too."""
    strategy = find_method(method)
    request = read_request(
        values, indices, size, subset, dtype, shards, axis, ignore_index, initial
    )
    if request.is_empty:
        raise ValueError("there is nothing to choose: with no points, rows or bins, no kernel runs")
    return explain_choice(strategy, describe_problem(request, emulator_settings(target, lnc)))
