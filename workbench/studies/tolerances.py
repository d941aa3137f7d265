"""The default tolerances: room for the roundings of a right kernel, and for nothing more."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

_TIGHTEST = 1e-4
_ROUNDINGS_ALLOWED = 2.5
_WIDEST_SHARE = 0.02  # bfloat16's. A result in fp8 is computed in a wider type, and rounded once
_FLUSHED = float(np.finfo(np.float32).smallest_normal)

_SMALLEST_MASK = 32.0
_GAP_BELOW_MASKS = 3  # powers of two
_BEYOND_CHANCE = 20  # bits: a gap of g powers of two above n values has a chance of 2^-(g * n)

_PLAINLY_WRONG = 0.25  # of the largest value in a row or column
_FEWEST_IN_A_LINE = 3  # fewer may all be small by chance
_NOISE = 1e-6  # of the usual size: what a reference leaves of a sum that cancels exactly
_STRETCH = 16


def default_rtol(dtype: np.dtype[Any]) -> float:
    if dtype.kind in "iub":
        return 0.0
    step = float(ml_dtypes.finfo(dtype).eps)
    return step if dtype.itemsize == 1 else max(_TIGHTEST, _ROUNDINGS_ALLOWED * step)


def default_atol(
    actual: np.ndarray, expected: np.ndarray, dtype: np.dtype[Any], rtol: float
) -> np.ndarray:
    """A sum that cancels is off by a share of its terms, not of itself.

    A fixed figure would not do: it passes zeros where all values are small, as a softmax's are.
    """
    if not (rtol and expected.size):
        return np.zeros(())
    sizes = np.abs(expected)
    sizes[~np.isfinite(sizes)] = 0
    sizes[sizes >= _least_mask(sizes)] = 0
    usual = _usual_size(sizes)
    allowed = (min(rtol, _WIDEST_SHARE) if dtype.itemsize == 1 else rtol) * usual
    noise = _NOISE * float(usual.min())
    for axis in range(sizes.ndim):
        allowed = np.minimum(allowed, _most_in_line(sizes, axis, noise))
    if (dropped := _dropped_stretches(actual, sizes > noise)).any():
        allowed = np.where(dropped, 0.0, allowed)
    if dtype.kind in "iub":
        return allowed
    underflow = max(float(ml_dtypes.finfo(dtype).smallest_subnormal), _FLUSHED)
    # A dtype in which every value underflows does not hold the result.
    return allowed if 0 < sizes.max() < underflow else np.maximum(allowed, underflow)


def _least_mask(sizes: np.ndarray) -> float:
    """Masks such as -1e9 lie far above the other values, and say nothing of their errors."""
    if sizes.max() < _SMALLEST_MASK:
        return np.inf
    exponents = np.frexp(sizes[sizes > 0])[1]
    counts = np.bincount(exponents - exponents.min())
    present = np.flatnonzero(counts)
    gaps, below = np.diff(present) - 1, np.cumsum(counts[present])[:-1]
    floors = np.ldexp(0.5, present[1:] + exponents.min())
    is_mask = (gaps >= _GAP_BELOW_MASKS) & (gaps * below >= _BEYOND_CHANCE)
    return float(floors[is_mask & (floors >= _SMALLEST_MASK)].min(initial=np.inf))


def _usual_size(sizes: np.ndarray) -> np.ndarray:
    """For each element, the greatest median magnitude: of the tensor, its row, its column.

    The first rows of a causal attention are many times as large as the rest, and so are their
    errors. Zeros do not count, nor does the largest magnitude, which may be a clamp's.
    """
    lesser = sizes < 0.99 * sizes.max()
    sizes = (sizes * lesser if sizes[lesser].any() else sizes).clip(max=3e38).astype(np.float32)
    usual = _median(sizes.reshape(-1), 0)
    for axis in range(sizes.ndim):
        if 1 < sizes.shape[axis] < sizes.size:
            usual = np.maximum(usual, _median(sizes, axis))
    return usual


def _median(sizes: np.ndarray, axis: int) -> np.ndarray:
    """The lower median of those that are not zero."""
    middle = sizes.shape[axis] - 1 - np.count_nonzero(sizes, axis, keepdims=True) // 2
    return np.take_along_axis(np.sort(sizes, axis), middle, axis)


def _most_in_line(sizes: np.ndarray, axis: int, noise: float) -> np.ndarray:
    """A row of small values does not get the room of its larger neighbours."""
    largest = sizes.max(axis, keepdims=True)
    judged = np.count_nonzero(sizes, axis, keepdims=True) >= _FEWEST_IN_A_LINE
    # A rare row is zero in theory, as the first of a causal attention's gradient is.
    cancelled = judged & (largest < noise)
    if cancelled.mean() < 1 / _STRETCH:
        judged &= ~cancelled
    return np.where(judged, _PLAINLY_WRONG * largest, np.inf)


def _dropped_stretches(actual: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Runs of exact zeros where the reference has values, which no rounding explains."""
    missing = ((actual == 0) & counts).reshape(-1)
    runs = missing[: missing.size // _STRETCH * _STRETCH].reshape(-1, _STRETCH)
    runs &= runs.all(1, keepdims=True)
    missing[runs.size :] = False
    return missing.reshape(actual.shape)
