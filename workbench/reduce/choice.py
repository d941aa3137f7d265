"""Turns a method into a plan, and says why."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

from workbench.reduce.blocked_plans import plan_blocked
from workbench.reduce.configs import (
    MAX_RADIX,
    ONE_HOT_METHODS,
    Auto,
    AutoBatched,
    AutoBlocked,
    AutoOneHot,
    Batched,
    Blocked,
    Config,
    Method,
    OneHot,
)
from workbench.reduce.onehot_plans import plan_one_hot
from workbench.reduce.plans import DoesNotFitError, Plan, ceil_div, cheapest, powers_of_two
from workbench.reduce.problem import Problem
from workbench.reduce.scatter_plans import plan_batched, plan_scatter_set
from workbench.targets import PARTITIONS

MOST_AUTOMATIC_BATCHES = 1024  # by then GpSimd, which issues every scatter, is never idle
MOST_COLUMNS = 2048
FLAGS = (True, False)
FAMILIES = (AutoBlocked(), AutoOneHot(), AutoBatched())


@dataclass(frozen=True, repr=False)
class Choice:
    """The config that a method comes to, and the reason in words."""

    config: Config
    reason: str
    rough_ns: float  # modelled in closed form; `wb.estimate` runs the whole model
    read_floor_ns: float  # modelled: reading the input once, at a core's peak DMA rate

    def __repr__(self) -> str:
        return f"{self.config}\n{self.reason}"


def choose(method: Method, problem: Problem) -> Plan:
    plans, refusal = [], None
    for config in _candidates(method, problem):
        try:
            plans.append(_plan(config, problem))
        except DoesNotFitError as error:
            refusal = refusal or error
    if refusal and not plans:
        raise refusal
    return cheapest(plans)


def _plan(config: Config, problem: Problem) -> Plan:
    if isinstance(config, Batched):
        return plan_batched(config, problem)
    if isinstance(config, Blocked):
        return plan_blocked(config, problem)
    if config.method == "scatter_set":
        return plan_scatter_set(config, problem)
    return plan_one_hot(config, problem)


def _candidates(method: Method, problem: Problem) -> Iterator[Config]:
    """The likeliest to fit comes first, as its refusal is the one reported."""
    if isinstance(method, Auto):
        for family in FAMILIES:
            yield from _candidates(family, problem)
    elif isinstance(method, AutoBatched):
        most = min(problem.points_per_core // method.min_batch_size, MOST_AUTOMATIC_BATCHES)
        for batches, inner in product(reversed(powers_of_two(max(most, 1))), FLAGS):
            yield Batched(batches if batches > 1 else None, inner, contiguous=True)
    elif isinstance(method, AutoOneHot):
        yield from (OneHot(*options) for options in product(ONE_HOT_METHODS, FLAGS))
    elif isinstance(method, AutoBlocked):
        whole = ceil_div(problem.points_per_core, PARTITIONS)
        for columns in powers_of_two(min(2 * whole - 1, MOST_COLUMNS)):
            if columns >= min(whole, 8):
                yield from _candidates(Blocked(PARTITIONS * columns), problem)
    elif isinstance(method, Blocked):
        radixes = powers_of_two(min(problem.bins, method.radix or MAX_RADIX))
        if method.radix:  # one above the number of bins would only add padding
            del radixes[:-1]
        radixes.sort(key=lambda radix: radix * problem.planes + problem.bins / radix)
        yield from (replace(method, radix=radix) for radix in radixes)
    else:
        yield method


def explain_choice(method: Method, problem: Problem) -> Choice:
    plan = choose(method, problem)
    target = problem.target
    floor_ns = problem.points_per_core * problem.point_bytes / target.dma_gb_per_s
    kind = "config" if isinstance(method, Auto) else f"{type(plan.config).__name__} config"
    grounds = "as given" if plan.config == method else f"this is the cheapest {kind} that fits"
    lines = [
        f"For {_counted(problem.points, 'point')}, {_counted(problem.bins, 'bin')} and "
        f"{_counted(problem.rows, 'row')} on {target.name} at LNC {problem.cores}, "
        f"{grounds}.",
        f"It {_approach(plan)}.",
        f"{plan.work.busiest()[1]} is busiest: about {_time(plan.rough_ns)} with the launch, "
        f"against {_time(floor_ns)} to read the input.",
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
            yield f"{error}."
        else:
            if rival.config != plan.config:
                yield f"{rival.config} would take about {_time(rival.rough_ns)}."


def _approach(plan: Plan) -> str:
    config, bins = plan.config, plan.problem.bins
    if isinstance(config, Batched):
        batches = config.num_batches or 1
        return (
            f"scatters {_counted(min(batches, PARTITIONS), 'point')} with each DMA, "
            f"and clears and sums {batches * bins:,} accumulators a row"
        )
    if isinstance(config, Blocked) and config.radix and config.radix > 1:
        digits = f"{plan.bins // config.radix:,} + {config.radix}"
        return f"splits a bin into two digits: {digits} comparisons a point instead of {bins:,}"
    if isinstance(config, OneHot) and config.method == "scatter_set":
        return f"clears, fills and sums {_counted(bins, 'cell')} of HBM for each point"
    return f"compares each point with {_counted(bins, 'bin')}"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _time(ns: float) -> str:
    return f"{float(f'{ns / 1000:.3g}'):,.10g} us modelled"
