"""The method and the tiling of a launch."""

import math

from workbench.core.arguments import one_of
from workbench.core.platform.capabilities import Scope
from workbench.core.platform.targets import PARTITIONS, Target
from workbench.kernels.rng.tiles import LANE_WIDTH, LANES, PHILOX_METHODS, THREEFRY_METHODS

GENERATOR_METHODS = {"philox": PHILOX_METHODS, "threefry": THREEFRY_METHODS}
# Each keeps to forms that are known to work on a device.
CONSERVATIVE_METHODS = {"philox": "limbs11", "threefry": "gpsimd"}

_SLOW_VECTOR = Scope("trn1")
TILE_WIDTH = LANES * LANE_WIDTH  # blocks in a partition, for a plain draw


def generator_method(generator: str, method: str, target: Target) -> str:
    """What "auto" means is the latency model's choice. A test holds it to that."""
    methods = GENERATOR_METHODS[one_of("generator", generator, GENERATOR_METHODS)]
    if one_of(f"{generator}'s method", method, ("auto", *methods)) != "auto":
        return method
    return "gpsimd" if generator == "threefry" and _SLOW_VECTOR.on(target) else methods[0]


def conservative_advice(generator: str, method: str) -> str:
    safest = CONSERVATIVE_METHODS[generator]
    return "" if method == safest else f'method="{safest}"'


def plan_tiles(count: int, widest: int, cores: int) -> tuple[int, int]:
    """The number and width of equal tiles for all cores. A narrow last tile would waste time."""
    columns = math.ceil(count / (PARTITIONS * cores))
    tiles = math.ceil(columns / widest)
    return tiles * cores, math.ceil(columns / max(tiles, 1))
