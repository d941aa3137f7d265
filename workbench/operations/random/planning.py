"""The method and the tiling of a launch."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from workbench.core.arguments import one_of
from workbench.core.platform.capabilities import Scope
from workbench.core.platform.environment import max_instructions
from workbench.core.platform.targets import PARTITIONS, Target
from workbench.emulator.frontends.table import front_end_for
from workbench.emulator.machine.execution import execute, new_trace
from workbench.kernels.rng.tiles import PHILOX_METHODS, THREEFRY_METHODS
from workbench.operations.launching import expect_within_limit
from workbench.runners.dispatch import unwrap
from workbench.runners.emulate import Settings

GENERATOR_METHODS = {"philox": PHILOX_METHODS, "threefry": THREEFRY_METHODS}
# Each keeps to forms that are known to work on a device.
CONSERVATIVE_METHODS = {"philox": "limbs11", "threefry": "gpsimd"}

_SLOW_VECTOR = Scope("trn1")
_MOST_STEPS_IN_A_TILE = 20_000


def generator_method(generator: str, method: str, target: Target) -> str:
    """What "auto" means is the latency model's choice. A test holds it to that."""
    methods = GENERATOR_METHODS[one_of("generator", generator, GENERATOR_METHODS)]
    if one_of(f"{generator}'s method", method, ("auto", *methods)) != "auto":
        return method
    return "gpsimd" if generator == "threefry" and _SLOW_VECTOR.on(target) else methods[0]


def conservative_advice(generator: str, method: str) -> str:
    safest = CONSERVATIVE_METHODS[generator]
    return "" if method == safest else f'method="{safest}"'


class Tiling(NamedTuple):
    tiles: int
    width: int

    @property
    def capacity(self) -> int:
        return self.tiles * PARTITIONS * self.width


def plan_tiles(count: int, widest: int, cores: int) -> Tiling:
    """Equal tiles for `count` items, as many for each core. A narrow last tile would waste time."""
    columns = math.ceil(count / (PARTITIONS * cores))
    tiles = math.ceil(columns / widest)
    return Tiling(tiles * cores, math.ceil(columns / max(tiles, 1)))


def refuse_too_many_tiles(
    what: str,
    kernel: Any,
    arguments: Callable[[int], tuple[Any, ...]],
    tiles: int,
    settings: Settings,
) -> None:
    """Before anything is computed. `arguments` gives the kernel's for a number of tiles."""
    turns = tiles // settings.lnc
    may_pass = tiles * _MOST_STEPS_IN_A_TILE > max_instructions()
    if settings.runner == "emulator" and settings.computes and turns > 2 and may_pass:
        one, two = (_steps(kernel, arguments(count * settings.lnc), settings) for count in (1, 2))
        expect_within_limit(what, one + (turns - 1) * (two - one))


def _steps(kernel: Any, args: tuple[Any, ...], settings: Settings) -> int:
    """Not through a runner, as this is no launch of the user's for a strict run to hear of."""
    function = unwrap(kernel)[0]
    shapes_only = replace(settings, computes=False)
    trace = new_trace(function, shapes_only)
    execute(function, args, {}, shapes_only, trace, front_end_for(settings.nki_version))
    return len(trace) + len(trace.buffers)
