"""The generators' parts on arrays of the user's own: multiply, block functions, Box-Muller."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from workbench.core.arguments import integer, one_of
from workbench.core.platform.targets import PARTITIONS
from workbench.core.values.arrays import Spec
from workbench.kernels.rng import distributions, multiply, philox, threefry
from workbench.operations.frameworks import broadcast
from workbench.operations.launching import KernelCall, expect_data, read_operand, run_operation
from workbench.operations.random import reference
from workbench.operations.random.planning import conservative_advice, generator_method, plan_tiles
from workbench.operations.random.stream import refuse_too_many_tiles
from workbench.runners.dispatch import operation
from workbench.runners.emulate import Settings
from workbench.runners.run import Run

# Narrower than the stream's tiles, because every key word takes a whole tile here.
_TILE_WIDTH = 512
_MULTIPLY_METHODS = ("auto", "gpsimd", "direct", *(f"limbs{bits}" for bits in range(4, 17)))


@operation
def mulhilo32(a: ArrayLike, b: ArrayLike, method: str = "auto", *, settings: Settings) -> Run:
    """The high and low words of `a * b`, for 32-bit words that broadcast together.

    "gpsimd" and "limbs4" to "limbs11" are exact; "auto" is "limbs11". "direct" and "limbs12" to
    "limbs16" can be wrong, and then say so in their findings.
    """
    one_of("method", method, _MULTIPLY_METHODS)
    chosen = _name_and_limb_bits("limbs11" if method == "auto" else method)
    records = {name: _words(name, x, settings)[..., None] for name, x in (("a", a), ("b", b))}
    return _map_records(
        multiply.mulhilo32, records, chosen, settings,
        finish=lambda out: (out[..., 0], out[..., 1]),
        on_host=lambda left, right: np.hstack(reference.mulhilo32(left, right)),
    )  # fmt: skip


@operation
def philox4x32(
    counters: ArrayLike,
    keys: ArrayLike,
    rounds: int = 10,
    *,
    method: str = "auto",
    settings: Settings,
) -> Run:
    """Philox blocks for counters (..., 4) and keys (..., 2), whose leading axes broadcast."""
    chosen = generator_method("philox", method, settings.target)
    options = (integer("rounds", rounds, 1, 16), *_name_and_limb_bits(chosen))
    return _map_records(
        philox.philox4x32, _counters_and_keys(counters, keys, 2, settings), options, settings,
        on_host=partial(reference.philox4x32, rounds=options[0]),
        conservative=conservative_advice("philox", chosen),
    )  # fmt: skip


@operation
def threefry4x32(
    counters: ArrayLike,
    keys: ArrayLike,
    rounds: int = 20,
    *,
    method: str = "auto",
    settings: Settings,
) -> Run:
    """Threefry blocks for counters (..., 4) and keys (..., 4), whose leading axes broadcast."""
    chosen = generator_method("threefry", method, settings.target)
    options = (integer("rounds", rounds, 1, 72), chosen)
    return _map_records(
        threefry.threefry4x32, _counters_and_keys(counters, keys, 4, settings), options, settings,
        on_host=partial(reference.threefry4x32, rounds=options[0]),
        conservative=conservative_advice("threefry", chosen),
    )  # fmt: skip


@operation
def box_muller(words: ArrayLike, *, settings: Settings) -> Run:
    """Two standard normal float32 values from each two words: a radius, then an angle."""
    flat = _words("words", words, settings)
    if flat.ndim != 1 or flat.size % 2:
        raise ValueError(f"words must have one axis of even length, not shape {flat.shape}")
    return _map_records(
        distributions.box_muller, {"words": flat.reshape(-1, 2)}, (), settings,
        finish=np.ravel, on_host=lambda pairs: reference.box_muller(pairs.ravel()).reshape(-1, 2),
    )  # fmt: skip


def _name_and_limb_bits(method: str) -> tuple[str, int]:
    name = method.rstrip("0123456789")
    return name, int(method.removeprefix(name) or 16)


def _words(name: str, given: Any, settings: Settings) -> np.ndarray:
    """As uint32. A `Spec` becomes an array of its shape that takes no memory."""
    expect_data(settings, given)
    array = read_operand(name, given)
    if isinstance(array, Spec):
        return np.broadcast_to(np.uint32(0), array.shape)
    huge = array.dtype == object and all(isinstance(item, int) for item in array.flat)
    if array.size and array.dtype.kind not in "iu" and not huge:
        raise TypeError(f"{name} must hold integers from 0 to 2^32 - 1, not {array.dtype}")
    if array.size and array.dtype != np.uint32:
        for extreme in (array.min(), array.max()):
            integer(f"each of {name}", extreme, 0, 2**32 - 1)
    return array.astype(np.uint32, copy=False)


def _counters_and_keys(
    counters: Any, keys: Any, key_words: int, settings: Settings
) -> dict[str, np.ndarray]:
    records = {}
    for name, given, words in (("counters", counters, 4), ("keys", keys, key_words)):
        records[name] = array = _words(name, given, settings)
        if array.shape[-1:] != (words,):
            raise ValueError(
                f"{name} must have shape (n, {words}) or ({words},), not {array.shape}"
            )
    return records


def _map_records(
    kernel: Any,
    records: dict[str, np.ndarray],
    options: tuple[Any, ...],
    settings: Settings,
    on_host: Callable[..., np.ndarray],
    finish: Callable[[np.ndarray], Any] = lambda out: out,
    conservative: str = "",
) -> Run:
    """Run a kernel on records that lie along each array's last axis. The other axes broadcast."""
    entries = {name: array.shape[:-1] for name, array in records.items()}
    if (leading := broadcast(*entries.values())) is None:
        counts = " and ".join(f"{name} has {shape} entries" for name, shape in entries.items())
        raise ValueError(f"{counts}, which do not broadcast together")
    count = math.prod(leading)

    def rows(array: np.ndarray) -> np.ndarray:
        return np.broadcast_to(array, (*leading, array.shape[-1])).reshape(count, array.shape[-1])

    def from_rows(out: np.ndarray) -> Any:
        return finish(out[:count].reshape(*leading, out.shape[1]))

    def by_reference() -> Any:
        return from_rows(on_host(*map(rows, records.values())))

    def plan() -> KernelCall:
        tiles, width = plan_tiles(count, _TILE_WIDTH, settings.lnc)
        capacity = tiles * PARTITIONS * width

        def shapes(tiles: int) -> tuple[Any, ...]:
            sizes = (width * array.shape[-1] for array in records.values())
            return *(Spec((tiles, PARTITIONS, size), np.uint32) for size in sizes), *options

        def tiled(array: np.ndarray) -> np.ndarray:
            padded = np.pad(rows(array), ((0, capacity - count), (0, 0)))
            return padded.reshape(tiles, PARTITIONS, -1)

        what = f"{kernel.__name__} of {count:,} entries"
        refuse_too_many_tiles(what, kernel, shapes, tiles, settings)
        arguments = shapes(tiles)
        if settings.computes:
            arguments = (*map(tiled, records.values()), *options)
        return KernelCall(kernel, arguments, lambda out: from_rows(out.reshape(capacity, -1)))

    return run_operation(kernel.__name__, settings, plan, by_reference, conservative, count == 0)
