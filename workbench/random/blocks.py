"""The generators' parts on arrays of the user's own: multiply, block functions, Box-Muller."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from workbench.arguments import integer, one_of
from workbench.emulator.host_values import Spec
from workbench.kernels import distributions, multiply, philox, threefry
from workbench.random.planning import MULTIPLY_METHODS, generator_method, parse_method, plan_tiles
from workbench.reference import random as reference
from workbench.runners.dispatch import operation
from workbench.runners.operation import Launch, nothing_to_launch, run_operation
from workbench.runners.run import Run
from workbench.runners.settings import SHAPES_ONLY, Settings, settle
from workbench.targets import PARTITIONS

# Narrower than the stream's tiles, because every key word takes a whole tile here.
_TILE_WIDTH = 512


@operation
def mulhilo32(
    a: ArrayLike,
    b: ArrayLike,
    method: str = "limbs11",
    *,
    runner: str = "auto",
    target: str | None = None,
    lnc: int | None = None,
    nki_version: str | None = None,
) -> Run:
    """The high and low words of `a * b`, for 32-bit words that broadcast together.

    "gpsimd" and "limbs4" to "limbs11" are exact. "direct" and "limbs12" to "limbs16" are wrong
    for most words, and say so in their findings.
    """
    chosen = parse_method(one_of("method", method, MULTIPLY_METHODS))
    settings = settle(runner, target, lnc, nki_version)
    left, right = np.broadcast_arrays(_words("a", a, settings), _words("b", b, settings))
    return _map_records(
        multiply.mulhilo32, [np.stack([left.ravel(), right.ravel()], axis=1)], chosen, settings,
        finish=lambda out: (out[:, 0].reshape(left.shape), out[:, 1].reshape(left.shape)),
        on_host=lambda pairs: np.stack(reference.mulhilo32(*pairs.T), axis=1),
    )  # fmt: skip


@operation
def philox4x32(
    counters: ArrayLike,
    keys: ArrayLike,
    rounds: int = 10,
    *,
    method: str = "auto",
    runner: str = "auto",
    target: str | None = None,
    lnc: int | None = None,
    nki_version: str | None = None,
) -> Run:
    """Philox blocks, (n, 4), for counters (n, 4) and keys (n, 2), or one key for all."""
    settings = settle(runner, target, lnc, nki_version)
    chosen = generator_method("philox", method, settings.target)
    options = (integer("rounds", rounds, 1, 16), *chosen)
    return _map_records(
        philox.philox4x32, _counters_and_keys(counters, keys, 2, settings), options, settings,
        on_host=lambda *records: reference.philox4x32(records[0], records[1], rounds),
    )  # fmt: skip


@operation
def threefry4x32(
    counters: ArrayLike,
    keys: ArrayLike,
    rounds: int = 20,
    *,
    method: str = "auto",
    runner: str = "auto",
    target: str | None = None,
    lnc: int | None = None,
    nki_version: str | None = None,
) -> Run:
    """Threefry blocks, (n, 4), for counters (n, 4) and keys (n, 4), or one key for all."""
    settings = settle(runner, target, lnc, nki_version)
    chosen = generator_method("threefry", method, settings.target)
    options = (integer("rounds", rounds, 1, 72), chosen.name)
    return _map_records(
        threefry.threefry4x32, _counters_and_keys(counters, keys, 4, settings), options, settings,
        on_host=lambda *records: reference.threefry4x32(records[0], records[1], rounds),
    )  # fmt: skip


@operation
def box_muller(
    words: ArrayLike,
    *,
    runner: str = "auto",
    target: str | None = None,
    lnc: int | None = None,
    nki_version: str | None = None,
) -> Run:
    """Two standard normal float32 values from each two words: a radius, then an angle."""
    settings = settle(runner, target, lnc, nki_version)
    flat = _words("words", words, settings)
    if flat.ndim != 1 or flat.size % 2:
        raise ValueError(f"words must have one axis of even length, not shape {flat.shape}")
    return _map_records(
        distributions.box_muller, [flat.reshape(-1, 2)], (), settings,
        finish=np.ravel, on_host=lambda pairs: reference.box_muller(pairs.ravel()),
    )  # fmt: skip


def _words(name: str, value: Any, settings: Settings) -> np.ndarray:
    if isinstance(value, Spec):
        if settings.runner is not SHAPES_ONLY:
            raise TypeError(f"{name} is a Spec, which has no data: pass an array, or use estimate")
        return np.broadcast_to(np.uint32(0), value.shape)
    array = np.asarray(value)
    huge = array.dtype == object and all(isinstance(item, int) for item in array.flat)
    if array.size and array.dtype.kind not in "iu" and not huge:
        raise TypeError(f"{name} must hold integers from 0 to 2^32 - 1, not {array.dtype}")
    if array.size and array.dtype != np.uint32:
        for extreme in (array.min(), array.max()):
            integer(f"each of {name}", extreme, 0, 2**32 - 1)
    return array.astype(np.uint32, copy=False)


def _counters_and_keys(
    counters: Any, keys: Any, key_words: int, settings: Settings
) -> list[np.ndarray]:
    counters, keys = _words("counters", counters, settings), _words("keys", keys, settings)
    if counters.ndim != 2 or counters.shape[1] != 4:
        raise ValueError(f"counters must have shape (n, 4), not {counters.shape}")
    shape = (len(counters), key_words)
    if keys.shape not in (shape, (1, key_words), (key_words,)):
        raise ValueError(f"keys must have shape {shape} or ({key_words},), not {keys.shape}")
    return [counters, np.broadcast_to(keys, shape)]


def _map_records(
    kernel: Any,
    records: list[np.ndarray],
    options: tuple[Any, ...],
    settings: Settings,
    on_host: Callable[..., np.ndarray],
    finish: Callable[[np.ndarray], Any] = lambda out: out,
) -> Run:
    """Run a kernel that turns each row of `records` into a row like those of the first."""
    count, fields = records[0].shape
    if count == 0:
        return nothing_to_launch(kernel.__name__, finish(on_host(*records)), settings)

    def plan() -> Launch:
        tiling = plan_tiles(count, _TILE_WIDTH, settings.lnc)
        padding = ((0, tiling.capacity - count), (0, 0))
        tiled = [np.pad(rows, padding).reshape(tiling.tiles, PARTITIONS, -1) for rows in records]
        return Launch(
            kernel, (*tiled, *options), {}, lambda out: finish(out.reshape(-1, fields)[:count])
        )

    return run_operation(kernel.__name__, settings, plan, lambda: finish(on_host(*records)))
