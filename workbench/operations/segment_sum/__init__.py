"""Reduces values into bins, with any number of duplicate indices."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.core.platform.targets import PARTITIONS
from workbench.core.text import counted, duration
from workbench.core.values.arrays import as_torch, is_torch
from workbench.kernels.segment_sum.graphs import gather_kernel
from workbench.operations.frameworks import library_of, with_gradient
from workbench.operations.launching import (
    FLOAT32,
    KernelCall,
    expect_data,
    expect_within_limit,
    read_operand,
    run_operation,
)
from workbench.operations.segment_sum import configs
from workbench.operations.segment_sum.arrays import kernel_call
from workbench.operations.segment_sum.configs import Auto, Config, Method, OneHot
from workbench.operations.segment_sum.host import Job, largest_of, read_job
from workbench.operations.segment_sum.plan import DoesNotFitError, Plan
from workbench.operations.segment_sum.planning import choose, families
from workbench.operations.segment_sum.request import Arguments, Problem, Request
from workbench.operations.segment_sum.standalone import gradients
from workbench.runners.dispatch import operation
from workbench.runners.emulate import Settings, emulator_settings
from workbench.runners.jit import warn_of
from workbench.runners.run import Run


@dataclass(frozen=True, repr=False)
class Choice:
    """The config that a method comes to, and the reason in words."""

    config: Config
    reason: str
    rough_ns: float  # modelled in closed form; `wb.estimate` runs the whole model
    read_floor_ns: float  # modelled: reading the input and writing the totals, at the peak rate

    def __repr__(self) -> str:
        return f"{self.config}\n{self.reason}"


def _rivals(plan: Plan, problem: Problem) -> Iterator[str]:
    for family in families(problem):
        try:
            rival = choose(family, problem)
        except DoesNotFitError as error:
            if not isinstance(family, configs.AutoSorted) or problem.rows >= PARTITIONS:
                yield f"{error}."
        else:
            if rival.config != plan.config:
                yield f"{rival.config} would take about {duration(rival.rough_ns)} modelled."


def _approach(plan: Plan) -> str:
    config, bins = plan.config, plan.problem.bins
    if isinstance(config, configs.Batched):
        batches = config.num_batches or 1
        return (
            f"scatters {counted(min(batches, PARTITIONS), 'point')} with each DMA, "
            f"and clears and sums {batches * bins:,} accumulators a row"
        )
    if isinstance(config, configs.Sorted):
        group = counted(min(config.group_size, plan.problem.points), "point")
        verb = "takes" if plan.problem.presorted else "sorts"
        return f"{verb} {group} at a time on chip, and writes each of their bins once"
    if isinstance(config, configs.Presorted):
        return f"adds {config.block_size:,} points at a time into {config.window:,} bins on chip"
    if isinstance(config, configs.Blocked) and config.radix and config.radix > 1:
        digits = f"{plan.bins // config.radix:,} + {config.radix}"
        return f"splits a bin into two digits: {digits} comparisons a point instead of {bins:,}"
    if isinstance(config, OneHot) and config.method == "scatter_set":
        return f"clears, fills and sums {counted(bins, 'cell')} of HBM for each point"
    return f"compares each point with {counted(bins, 'bin')}"


def _launch(job: Job, method: Method, settings: Settings) -> Run:
    """Its output is (groups, rows, bins)."""
    request, name = job.request, f"segment_{job.request.op}"

    def call() -> KernelCall:
        plan = choose(method, Problem(request, settings.target, settings.lnc, job.largest))
        expect_within_limit(f"{name} by {plan.config}", plan.instructions)
        kernel, arguments = kernel_call(plan, job.operands(plan, settings.computes))
        return KernelCall(kernel, arguments, lambda output: job.result(output, plan))

    plain = method == OneHot("matmul", points_inner=False) or request.kernel_op != "sum"
    advice = "" if plain else 'method=OneHot("matmul", points_inner=False)'
    return run_operation(name, settings, call, job.reference, advice, request.is_empty)


def _output(result: np.ndarray, job: Job, given: Arguments, settings: Settings) -> Any:
    """In the caller's axes. If the values or `initial` need a gradient, a tensor that has one."""
    values, initial = _needing_gradient(given.values), _needing_gradient(given.initial)
    if values is None and initial is None:
        return np.ascontiguousarray(job.request.axes.restore(result))
    if job.request.values is None and values is not None:
        raise TypeError("a scalar weight has no gradient: expand it to the indices' shape")
    request, tensors = job.request.with_own_indices(), job.request.holding(values, initial)

    def output_of(run: Run) -> Any:
        warn_of(run.findings)
        return run.output

    def reduce(part: Request) -> Any:
        return output_of(_launch(Job(part, FLOAT32, largest_of(part.values)), Auto(), settings))

    def gather(table: np.ndarray, places: np.ndarray) -> Any:
        call = KernelCall(gather_kernel, (table, places), np.asarray)
        return output_of(run_operation("gather", settings, lambda: call, lambda: table[places]))

    def backward(gradient: Any, _: Any, *inputs: Any) -> list[Any]:
        # A narrow maximum has been rounded, and may equal none of its terms.
        exact = reduce(request) if request.kernel_op != "sum" and job.dtype != FLOAT32 else result
        found = gradients(request, exact, read_operand("gradient", gradient), reduce, gather)
        return [None if x is None else as_torch(g) for x, g in zip(inputs, found, strict=True)]

    output = with_gradient(lambda *_: as_torch(result), backward, tensors.values, tensors.initial)
    return request.axes.restore(output).contiguous()


def _needing_gradient(given: Any) -> Any:
    given = given.output if isinstance(given, Run) else given
    needs = is_torch(given) and given.requires_grad and library_of(given).is_grad_enabled()
    return given if needs else None


def _taking_arguments(function: Callable[..., Any]) -> Callable[..., Any]:
    """Show the `Arguments` in place of a function's `*args` and `**kwargs`."""
    signature = inspect.signature(function)
    _, *own, _ = signature.parameters.values()
    shared = inspect.signature(Arguments).parameters.values()
    vars(function)["__signature__"] = signature.replace(parameters=[*shared, *own])
    return function


def _reduction(op: str, summary: str) -> Callable[..., Run]:
    def reduction(*args: Any, settings: Settings, **kwargs: Any) -> Run:
        given = Arguments(*args, **kwargs)
        method, job = configs.find_method(given.method), read_job(op, given)
        expect_data(settings, given.values, given.indices, given.initial, given.take)
        run = _launch(job, method, settings)
        if settings.computes:
            run.output = _output(run.output, job, given, settings)
        return run

    reduction.__name__ = reduction.__qualname__ = f"segment_{op}"
    reduction.__doc__ = f"{summary}\n\n{inspect.getdoc(Arguments)}"
    return operation(_taking_arguments(reduction))


segment_sum = _reduction("sum", "Add `values[..., i]` into bin `indices[i]`, to shape (..., size).")
segment_mean = _reduction("mean", "The mean of each bin's values, or 0 if it has none.")
segment_max = _reduction("max", "The greatest of each bin's values, or -inf if it has none.")
segment_min = _reduction("min", "The least of each bin's values, or inf if it has none.")


@_taking_arguments
def explain(
    *args: Any, op: str = "sum", target: str | None = None, lnc: int | None = None, **kwargs: Any
) -> Choice:
    """The config that `segment_sum` would run for these arguments, and why. Takes `Spec`s too.

    op: "mean", "max" or "min" asks about that reduction instead.
    """
    given, settings = Arguments(*args, **kwargs), emulator_settings(target, lnc)
    method, job = configs.find_method(given.method), read_job(op, given)
    if job.request.is_empty:
        raise ValueError("there is nothing to choose: with no points, rows or bins, no kernel runs")
    problem = Problem(job.request, settings.target, settings.lnc, job.largest)
    plan = choose(method, problem)
    kind = "config" if isinstance(method, Auto) else f"{type(plan.config).__name__} config"
    grounds = "as given" if plan.config == method else f"this is the cheapest {kind} that fits"
    groups = f"each of {problem.groups:,} sets of " * (problem.groups > 1)
    lines = [
        f"For {groups}{counted(problem.points, 'point')}, {counted(problem.bins, 'bin')} and "
        f"{counted(problem.rows, 'row')} on {problem.target.name} at LNC {problem.cores}, "
        f"{grounds}.",
        f"It {_approach(plan)}.",
        f"That takes about {duration(plan.rough_ns)} modelled with the launch, "
        f"against {duration(problem.floor_ns)} modelled to read the input and write the sums.",
    ]
    if plan.problem.encoding == "guarded":
        lines.append("The values hold an inf or NaN, so each row is summed as three planes.")
    if not isinstance(method, Config):
        lines += _rivals(plan, problem)
    return Choice(plan.config, "\n".join(lines), plan.rough_ns, problem.floor_ns)
