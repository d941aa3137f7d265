"""Turns a method into the cheapest plan that fits."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from workbench.core.platform.targets import PARTITIONS
from workbench.operations.segment_sum.configs import (
    MAX_GROUP,
    MAX_RADIX,
    ONE_HOT_METHODS,
    Auto,
    AutoBatched,
    AutoBlocked,
    AutoOneHot,
    AutoSorted,
    Batched,
    Blocked,
    Config,
    Method,
    OneHot,
    Problem,
    Sorted,
)
from workbench.operations.segment_sum.plans.in_hbm import (
    plan_batched,
    plan_scatter_set,
    plan_sorted,
)
from workbench.operations.segment_sum.plans.on_chip import plan_blocked, plan_one_hot
from workbench.operations.segment_sum.plans.parts import (
    DoesNotFitError,
    Plan,
    ceil_div,
    cheapest,
    powers_of_two,
)

MOST_AUTOMATIC_BATCHES = 1024  # by then GpSimd, which issues every scatter, is never idle
MOST_COLUMNS = 2048
FLAGS = (True, False)
FAMILIES = (AutoBlocked(), AutoOneHot(), AutoBatched(), AutoSorted())


def choose(method: Method, problem: Problem) -> Plan:
    plans, refusal = [], None
    for config in _candidates(method, problem):
        try:
            plans.append(_plan(config, problem))
        except DoesNotFitError as error:
            refusal = refusal or error
    if plans:
        return cheapest(plans)
    tried = "" if isinstance(method, Config) else f"nothing that {method} tries fits. For one, "
    raise DoesNotFitError(f"{tried}{refusal}")


def _plan(config: Config, problem: Problem) -> Plan:
    if isinstance(config, Batched):
        return plan_batched(config, problem)
    if isinstance(config, Blocked):
        return plan_blocked(config, problem)
    if isinstance(config, Sorted):
        return plan_sorted(config, problem)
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
            if 64 <= columns < whole // 2:  # SBUF may hold half as much again, but not twice
                yield from _candidates(Blocked(PARTITIONS * columns * 3 // 2), problem)
    elif isinstance(method, AutoSorted):
        yield from (Sorted(size) for size in powers_of_two(MAX_GROUP) if size >= 256)
    elif isinstance(method, Blocked):
        radixes = powers_of_two(min(problem.bins, method.radix or MAX_RADIX))
        if method.radix:  # one above the number of bins would only add padding
            del radixes[:-1]
        radixes.sort(key=lambda radix: radix * problem.planes + problem.bins / radix)
        yield from (replace(method, radix=radix) for radix in radixes)
    else:
        yield method
