"""Checks each distribution's arguments, and turns them into the `variates` kernel's."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from workbench.operations.inputs import (
    FLOAT32,
    convert,
    is_whole,
    read_device_float,
    read_dtype,
    read_reals,
)
from workbench.operations.random import reference

FARTHEST_TAIL = 30  # standard deviations
_SHIFT = 4.0  # of the logarithm, where the normal's inverse takes the shortest polynomial
_DEGREE = 18


class Distribution(NamedTuple):
    name: str
    parameters: Sequence[Any]  # they broadcast together
    dtype: np.dtype[Any]
    by_numpy: Callable[[np.ndarray], np.ndarray]  # from words (*shape, words) to values
    words: int = 1  # of the stream, for each value
    constants: tuple[Any, ...] = ()
    on_chip: np.dtype[Any] | None = None  # the kernel's dtype, where it is not the result's


def uniform(low: Any, high: Any, dtype: Any) -> Distribution:
    low, high, dtype = _finite("low", low), _finite("high", high), read_device_float(dtype)
    _expect(low <= high, "high must not be below low")
    span = convert("high - low", np.asarray(high - low), FLOAT32)
    placing = span, low, *_representable(low, high, dtype, high_is_out=low < high)

    def by_numpy(words: np.ndarray) -> np.ndarray:
        return _place(reference.uniform(words[..., 0]), *placing)

    return Distribution("uniform", placing, dtype, by_numpy)


def normal(loc: Any, scale: Any, dtype: Any) -> Distribution:
    loc, scale = _finite("loc", loc), _scale(scale)

    def by_numpy(normals: np.ndarray) -> np.ndarray:
        return normals[..., 0] * np.float32(scale) + np.float32(loc)

    return Distribution("normal", (scale, loc), read_device_float(dtype), by_numpy)


def exponential(scale: Any, dtype: Any) -> Distribution:
    scale = _scale(scale)

    def by_numpy(words: np.ndarray) -> np.ndarray:
        return np.abs(np.log(reference.open_uniform(words[..., 0]), dtype=np.float64)) * scale

    return Distribution("exponential", (-scale,), read_device_float(dtype), by_numpy)


def bernoulli(p: Any, dtype: Any) -> Distribution:
    p, dtype = _real("p", p), read_dtype(dtype)
    _expect((p >= 0) & (p <= 1), "p must be from 0 to 1")
    on_chip = np.dtype(np.uint8) if is_whole(dtype) else read_device_float(dtype)
    return Distribution(
        "bernoulli", (np.ceil(p * 2**24),), dtype,
        lambda words: reference.uniform(words[..., 0]).astype(np.float64) < p, on_chip=on_chip,
    )  # fmt: skip


def integers(low: Any, high: Any, dtype: Any, endpoint: bool) -> Distribution:
    dtype = read_dtype(dtype)
    if not is_whole(dtype):
        raise TypeError(f"dtype must be an integer type or bool, not {dtype}")
    low, high = (0, low) if high is None else (low, high)
    low, end = _whole("low", low), _whole("high", high) + bool(endpoint)
    least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    _expect(low < end, f"low must be {'at most' if endpoint else 'below'} high")
    _expect((low >= least) & (end - 1 <= most), f"low and high must lie within {dtype}")
    span = end - low
    widest = int(np.max(span, initial=1))
    words, result_words = 2 if widest <= 2**32 else 4, 2 if dtype.itemsize == 8 else 1
    parameters = [low >> shift & 255 for shift in range(0, 32 * result_words, 8)]
    parameters += [span >> shift & 255 for shift in range(0, widest.bit_length(), 8)]

    def by_numpy(drawn: np.ndarray) -> np.ndarray:
        fraction = sum(drawn[..., word].astype(object) << 32 * word for word in range(words))
        return np.asarray(low + (fraction * span >> 32 * words), object)

    constants = words, result_words
    return Distribution("integers", parameters, dtype, by_numpy, words, constants, np.dtype("u4"))


def truncated_normal(lower: Any, upper: Any, loc: Any, scale: Any, dtype: Any) -> Distribution:
    from scipy.special import erf, log_ndtr, ndtr, ndtri  # slow to import

    a, b, dtype = _real("lower", lower), _real("upper", upper), read_device_float(dtype)
    loc, scale = _finite("loc", loc), _scale(scale)
    _expect(a < b, "lower must be below upper")
    _expect(
        (a <= FARTHEST_TAIL) & (b >= -FARTHEST_TAIL),
        f"lower and upper must not both lie over {FARTHEST_TAIL} standard deviations to one side",
    )
    # Nothing is drawn this far out, and an infinite bound has no product with a scale of 0.
    a, b = np.maximum(a, -2 * FARTHEST_TAIL), np.minimum(b, 2 * FARTHEST_TAIL)
    least, greatest = _representable(loc + a * scale, loc + b * scale, dtype, high_is_out=False)
    placing = scale, loc, least, greatest
    start, end = erf(a / np.sqrt(2)), erf(b / np.sqrt(2))
    lines = [end - start, start]
    for near, far in ((a, b), (-b, -a)):
        log_share = log_ndtr(near) - log_ndtr(far)
        lines += [-np.expm1(log_share), np.exp(log_share)]
    shift = _SHIFT - np.log(4) - log_ndtr(b) - log_ndtr(-a)

    def by_numpy(words: np.ndarray) -> np.ndarray:
        u = (words[..., 0] + 0.5) / 2**32
        p, q = ndtr(a) * (1 - u) + ndtr(b) * u, ndtr(-a) * (1 - u) + ndtr(-b) * u
        return _place(np.where(p < q, ndtri(p), -ndtri(q)).astype(np.float32), *placing)

    parameters = (*placing, *lines, shift)
    return Distribution("truncated_normal", parameters, dtype, by_numpy, 1, _inverse_normal())


@functools.cache
def _inverse_normal() -> tuple[float, ...]:
    """The polynomial that the kernel describes, interpolated at Chebyshev's points."""
    from scipy.special import ndtri

    def wanted(variable: np.ndarray) -> np.ndarray:
        log_tails = _SHIFT - variable**-2.0  # log(4 p q)
        difference = np.sqrt(-np.expm1(log_tails))
        return -ndtri(np.exp(log_tails) / (2 + 2 * difference)) / difference * variable

    domain = ((FARTHEST_TAIL + 2) ** 2 / 2) ** -0.5, _SHIFT**-0.5
    series = np.polynomial.Chebyshev.interpolate(wanted, _DEGREE, domain)
    intercept, slope = series.mapparms()
    powers = np.polynomial.chebyshev.cheb2poly(series.coef)[::-1]
    return tuple(np.array([slope, intercept, *powers], np.float32).tolist())


def _place(drawn: np.ndarray, scale: Any, shift: Any, least: Any, greatest: Any) -> np.ndarray:
    return np.clip(drawn * np.float32(scale) + np.float32(shift), least, greatest)


def _representable(
    low: np.ndarray, high: np.ndarray, dtype: np.dtype[Any], high_is_out: Any
) -> tuple[np.ndarray, np.ndarray]:
    """The least and the greatest number of `dtype` in a range, so that rounding stays within it."""
    least, greatest = (np.asarray(convert("the range", np.asarray(x), dtype)) for x in (low, high))
    up, down = np.array([np.inf, -np.inf], dtype)
    past = (greatest.astype(float) > high) | (greatest.astype(float) == high) & high_is_out
    apart = low < high  # a single point is just rounded
    with np.errstate(over="ignore"):
        least = np.where(apart & (least.astype(float) < low), np.nextafter(least, up), least)
        greatest = np.where(apart & past, np.nextafter(greatest, down), greatest)
    _expect(least <= greatest, f"the range holds no {dtype} number")
    return least.astype(np.float32), greatest.astype(np.float32)


def _real(name: str, given: Any) -> np.ndarray:
    return np.asarray(read_reals(name, given), np.float64)


def _finite(name: str, given: Any) -> np.ndarray:
    value = _real(name, given)
    _expect(np.abs(value) <= np.finfo(np.float32).max, f"{name} must be finite in float32")
    return value


def _scale(given: Any) -> np.ndarray:
    scale = _finite("scale", given)
    _expect(scale >= 0, "scale must not be negative")
    return scale


def _whole(name: str, given: Any) -> np.ndarray:
    """As Python's integers, which hold 2^64."""
    value = np.asarray(
        given if isinstance(given, int | list | tuple) else read_reals(name, given), object
    )
    if not all(isinstance(item, int | np.integer) for item in value.flat):
        raise TypeError(f"{name} must be an integer or an array of them, not {given!r}")
    return np.asarray(np.frompyfunc(int, 1, 1)(value), object)


def _expect(holds: Any, message: str) -> None:
    if not np.all(holds):
        raise ValueError(message)
