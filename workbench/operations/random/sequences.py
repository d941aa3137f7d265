"""Low-discrepancy sequences. The host makes a table for each dimension, and the chip the points."""

import math
from collections.abc import Callable

import numpy as np

from workbench.core.arguments import integer
from workbench.kernels.rng import draws
from workbench.operations.launching import KernelCall, run_operation
from workbench.operations.random import planning, reference, states
from workbench.operations.random.stream import MAX_VALUES, refuse_too_many_tiles
from workbench.runners.dispatch import operation
from workbench.runners.emulate import Settings
from workbench.runners.run import Run

_MOST_DIMENSIONS = 21_201  # for which SciPy has direction numbers
_SOBOL_POINTS, _HALTON_POINTS = 2**30, 2**23
_WIDTH = 256  # columns at a time: each row of the table takes a tile
_REVERSED_BYTES = np.packbits(np.unpackbits(np.arange(256, dtype=np.uint8)), bitorder="little")


@operation
def sobol(n: int, d: int, *, seed: int | None = None, offset: int = 0, settings: Settings) -> Run:
    """Points `offset` to `offset + n - 1` of Sobol's sequence in `d` dimensions, as float32.

    Without a seed they are SciPy's. With one they have Owen's scrambling. They are best balanced
    where `n` is a power of two.
    """
    from scipy.stats import qmc  # slow to import

    n, d, offset = _checked(n, d, offset, _SOBOL_POINTS)
    # SciPy has no public way to the direction numbers, but by stepping through 2^30 points.
    directions = _reverse(qmc.Sobol(d, scramble=False, bits=30)._sv.T << 2) & 0xFFFFFF
    directions[1:] ^= directions[:-1].copy()  # SciPy counts in Gray code
    directions = directions[: max(offset + n - 1, 1).bit_length()]
    keys = _keys(seed, d, 2 * draws.OWEN_ROUNDS)
    keys[1::2] <<= 1  # the factors are even

    def by_numpy(index: np.ndarray) -> np.ndarray:
        words = np.zeros((n, d), np.uint32)
        for bit, direction in enumerate(directions):
            words ^= (index >> bit & 1) * direction
        for shift, factor in zip(keys[0::2], keys[1::2], strict=True):
            words += shift
            words ^= words * factor
        return reference.uniform(_reverse(words))

    return _run("sobol", [*keys, *directions], n, offset, seed is not None, by_numpy, settings)


@operation
def halton(n: int, d: int, *, seed: int | None = None, offset: int = 0, settings: Settings) -> Run:
    """Points `offset` to `offset + n - 1` of Halton's sequence in `d` dimensions, as float32.

    Without a seed they are SciPy's. With one, each digit goes through a random linear map.
    """
    from scipy.stats import qmc  # slow to import

    n, d, offset = _checked(n, d, offset, _HALTON_POINTS)
    bases = np.rint(1 / qmc.Halton(d, scramble=False).random(2)[1]).astype(np.uint32)
    keys = _keys(seed, d, 2 * draws.HALTON_DIGITS)
    keys[0::2] = 1 + keys[0::2] % (np.minimum(bases, _HALTON_POINTS // bases) - 1)
    keys[1::2] %= bases

    def by_numpy(index: np.ndarray) -> np.ndarray:
        fractions = np.zeros((n, d))
        for place in range(draws.HALTON_DIGITS):
            index, digit = np.divmod(index, bases)
            if seed is not None:
                digit = (digit * keys[2 * place] + keys[2 * place + 1]) % bases
            fractions += digit * bases ** -(place + 1.0)
        return np.minimum(fractions, 1 - 2**-24).astype(np.float32)

    rows = [bases, (1 / bases).astype(np.float32).view(np.uint32), *keys]
    return _run("halton", rows, n, offset, seed is not None, by_numpy, settings)


def _checked(n: int, d: int, offset: int, length: int) -> tuple[int, int, int]:
    d, offset = integer("d", d, 1, _MOST_DIMENSIONS), integer("offset", offset, 0, length)
    return integer("n", n, 0, min(length - offset, MAX_VALUES // d)), d, offset


def _keys(seed: int | None, d: int, count: int) -> np.ndarray:
    """`count` rows of words. Dimension j has the same ones, whatever `d` is."""
    if seed is None:
        return np.empty((0, d), np.uint32)
    place = states.checked_place(seed, 2**64 - 1, 0)  # apart from the streams that people count
    return reference.draw("bits", "philox", d * count, *place).reshape(d, count).T


def _reverse(words: np.ndarray) -> np.ndarray:
    return _REVERSED_BYTES[words.astype(">u4", order="C").view(np.uint8)].view("<u4")


def _run(
    name: str,
    rows: list[np.ndarray],
    n: int,
    offset: int,
    scrambled: bool,
    by_numpy: Callable[[np.ndarray], np.ndarray],
    settings: Settings,
) -> Run:
    d = len(rows[0])

    def plan() -> KernelCall:
        tiles, each = planning.plan_tiles(n, max(_WIDTH // d, 1), settings.lnc)
        numbers = np.arange(offset, offset + each, dtype=np.uint32).repeat(d)
        table = np.vstack([numbers, np.tile(rows, each)])
        options = each, math.ceil(each * d / math.ceil(each * d / _WIDTH)), name, scrambled
        what = f"{n:,} points in {d:,} dimensions"
        refuse_too_many_tiles(what, draws.points, lambda t: (table, t, *options), tiles, settings)
        return KernelCall(draws.points, (table, tiles, *options), lambda x: x.reshape(-1, d)[:n])

    def by_reference() -> np.ndarray:
        return by_numpy(np.arange(offset, offset + n, dtype=np.uint32)[:, None])

    return run_operation(name, settings, plan, by_reference, is_empty=n == 0)
