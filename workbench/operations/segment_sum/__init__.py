"""Sums values into bins, with any number of duplicate indices."""

from __future__ import annotations

from typing import Any

import numpy as np

from workbench.operations.inputs import expect_data
from workbench.operations.launching import KernelCall, nothing_to_launch, run_operation
from workbench.operations.segment_sum import reference
from workbench.operations.segment_sum.arrays import finish, kernel_arguments, result_of
from workbench.operations.segment_sum.configs import Method, OneHot, find_method
from workbench.operations.segment_sum.explanation import Choice, explain_choice
from workbench.operations.segment_sum.plans.choice import choose
from workbench.operations.segment_sum.request import describe_problem, read_request
from workbench.runners.dispatch import operation
from workbench.runners.run import Run
from workbench.runners.settings import Settings, emulator_settings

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
    return run_operation(
        "segment_sum", settings, call, lambda: reference.segment_sum(request), advice
    )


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
