"""Draws a tensor in the library of its state: NumPy, PyTorch or JAX, wherever the state is."""

import math
from collections.abc import Sequence
from typing import Any

from workbench.core.arguments import integer, one_of
from workbench.core.platform.targets import find_target
from workbench.kernels.rng.draws import draw
from workbench.operations.frameworks import FLOAT_BYTES, launch_for
from workbench.operations.random.planning import TILE_WIDTH, plan_tiles

Shape = int | Sequence[int]


def rand(
    shape: Shape, state: Any, *, target: str, lnc: int = 1, dtype: str = "float32", rounds: int = 10
) -> Any:
    """The stream's uniforms in [0, 1), from `state` on."""
    return _tensor("uniform", shape, state, target, lnc, dtype, rounds)


def randn(
    shape: Shape, state: Any, *, target: str, lnc: int = 1, dtype: str = "float32", rounds: int = 10
) -> Any:
    """The stream's standard normals, from `state` on."""
    return _tensor("normal", shape, state, target, lnc, dtype, rounds)


def randbits(shape: Shape, state: Any, *, target: str, lnc: int = 1, rounds: int = 10) -> Any:
    """The stream's words as int32, which every library has, from `state` on."""
    return _tensor("bits", shape, state, target, lnc, "int32", rounds)


def _tensor(
    kind: str, shape: Shape, state: Any, target: str, lnc: int, dtype: str, rounds: int
) -> Any:
    one_of("dtype", dtype, ["int32"] if kind == "bits" else FLOAT_BYTES)
    given = shape if isinstance(shape, Sequence) else [shape]
    sizes = tuple(integer("each size", size, 1) for size in given)
    count = integer("the number of values", math.prod(sizes), 1, 2**30)
    tiling = plan_tiles(math.ceil(count / 4), TILE_WIDTH, integer("lnc", lnc, 1, 2))
    values = launch_for(find_target(target), draw[lnc], state, *tiling, kind, dtype, "auto", rounds)
    return values.reshape(-1)[:count].reshape(sizes)
