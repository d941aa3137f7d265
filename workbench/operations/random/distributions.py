"""Each distribution's checks, the parameters that its kernel takes, and its NumPy reference."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from workbench.kernels.rng.draws import GAMMA_TRIES, LEAST_ROOT
from workbench.operations.launching import (
    FLOAT32,
    convert,
    dtype_of,
    is_whole,
    read_device_float,
    read_dtype,
    read_reals,
)
from workbench.operations.random import reference

FARTHEST_TAIL = 30  # standard deviations
_SHIFT = 4.0  # of the logarithm, where the normal's inverse takes the shortest polynomial
_DEGREE = 18
_LARGEST_MEAN = 10**7  # of a Poisson: float32 must hold every count
_SMALL_MEAN, _POISSON_TERMS = 32, 76  # below that mean, a larger count has a chance under 2^-32


class Distribution(NamedTuple):
    name: str
    parameters: Sequence[Any]  # they broadcast together
    dtype: np.dtype[Any]
    by_numpy: Callable[[np.ndarray], np.ndarray]  # from the stream's (*shape, words) to values
    kind: str = "bits"  # of the stream's values that it is made from
    words: int = 1  # of the stream, for each value
    constants: tuple[Any, ...] = ()
    on_chip: np.dtype[Any] | None = None  # the kernel's dtype, where it is not the result's
    widest: int = 1024  # blocks of four values in a partition: some hold many tiles at once


def uniform(low: Any, high: Any, dtype: Any) -> Distribution:
    low, high, dtype = _finite("low", low), _finite("high", high), read_device_float(dtype)
    _expect(low <= high, "high must not be below low")
    span = convert("high - low", np.asarray(high - low), FLOAT32)
    placing = span, low, *_representable(low, high, dtype, high_is_out=low < high)
    return Distribution("uniform", placing, dtype, lambda u: _place(u[..., 0], *placing), "uniform")


def scaled(kind: str, loc: Any, scale: Any, dtype: Any) -> Distribution:
    """A normal or a Gumbel."""
    loc, scale = _finite("loc", loc), _size("scale", scale)

    def by_numpy(standard: np.ndarray) -> np.ndarray:
        return standard[..., 0] * np.float32(scale) + np.float32(loc)

    return Distribution(kind, (scale, loc), read_device_float(dtype), by_numpy, kind)


def lognormal(mean: Any, sigma: Any, dtype: Any) -> Distribution:
    mean, sigma = _finite("mean", mean), _size("sigma", sigma)
    outside = np.where(sigma < 1, np.clip(mean, -80, 80), 0)  # a large mean would cost z its digits
    return Distribution(
        "lognormal", (sigma, mean - outside, np.exp(outside)), read_device_float(dtype),
        lambda z: np.exp(z[..., 0] * sigma + mean), "normal",
    )  # fmt: skip


def exponential(scale: Any, dtype: Any) -> Distribution:
    scale = _size("scale", scale)

    def by_numpy(words: np.ndarray) -> np.ndarray:
        return np.abs(np.log(reference.open_uniform(words[..., 0]), dtype=np.float64)) * scale

    return Distribution("exponential", (-scale,), read_device_float(dtype), by_numpy)


def bernoulli(p: Any, dtype: Any) -> Distribution:
    p, dtype = _real("p", p), read_dtype(dtype)
    _expect((p >= 0) & (p <= 1), "p must be from 0 to 1")
    on_chip = np.dtype(np.uint8) if is_whole(dtype) else read_device_float(dtype)
    return Distribution(
        "bernoulli", (np.ceil(p * 2**24) / 2**24,), dtype,
        lambda u: u[..., 0].astype(np.float64) < p, "uniform", on_chip=on_chip,
    )  # fmt: skip


def keys() -> Distribution:
    """uint64 values of two words each, the low one first, for the host to sort or to look up."""
    return Distribution(
        "words", (0,), np.dtype(np.uint64), lambda words: words.view(np.uint64)[..., 0],
        words=2, constants=(2,), on_chip=np.dtype(np.uint32),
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

    return Distribution(
        "integers", parameters, dtype, by_numpy,
        words=words, constants=(result_words,), on_chip=np.dtype(np.uint32), widest=128,
    )  # fmt: skip


def gamma(shape: Any, scale: Any, dtype: Any) -> Distribution:
    shape, scale = _size("shape", shape), _size("scale", scale)
    d, *tests = _gamma_parameters(shape)
    factor = convert("shape * scale", np.asarray(d * scale * (shape > 0)), FLOAT32)
    return Distribution(
        "gamma", (*tests, factor), read_device_float(dtype),
        lambda words: np.exp(_log_gamma(words, *tests)) * factor, words=2 * GAMMA_TRIES, widest=128,
    )  # fmt: skip


def chisquare(df: Any, dtype: Any) -> Distribution:
    return gamma(_positive("df", df) / 2, 2.0, dtype)


def beta(a: Any, b: Any, dtype: Any) -> Distribution:
    (d_x, *x), (d_y, *y) = map(_gamma_parameters, (_positive("a", a), _positive("b", b)))

    def by_numpy(words: np.ndarray) -> np.ndarray:
        first, second = np.split(words, 2, axis=-1)
        return 1 / (1 + d_y / d_x * np.exp(_log_gamma(second, *y) - _log_gamma(first, *x)))

    parameters, dtype = (*x, *y, np.log(d_x / d_y)), read_device_float(dtype)
    return Distribution("beta", parameters, dtype, by_numpy, words=4 * GAMMA_TRIES, widest=64)


def _gamma_parameters(shape: np.ndarray) -> tuple[np.ndarray, ...]:
    """Marsaglia and Tsang's d, and then what the kernel describes. A small shape is raised by 1."""
    d = shape + (shape < 1) - 1 / 3
    power = (shape < 1) / np.maximum(shape, 1e-30)
    return d, (9 * d) ** -0.5, np.minimum(3 * d, 1e38), power


def _log_gamma(words: np.ndarray, *parameters: np.ndarray) -> np.ndarray:
    """The logarithm of a gamma value over d."""
    spread, weight, power = (np.expand_dims(parameter, -1) for parameter in parameters)
    proposing, testing = np.split(words, 2, axis=-1)
    normals = reference.box_muller(proposing.ravel()).reshape(proposing.shape)
    t, logs = np.maximum(normals * spread, LEAST_ROOT - 1), np.log(reference.open_uniform(testing))
    passes = logs < weight * (np.log1p(t) - t + t**2 / 2 - t**3 / 3)
    passes[..., -1] = True
    chosen = np.take_along_axis(t, passes.argmax(-1, keepdims=True), -1)
    return (3 * np.log1p(chosen) + logs[..., -1:] * power)[..., 0]


def poisson(lam: Any) -> Distribution:
    """A large mean takes the normal expansion of the quantile, from Giles's Algorithm 955."""
    lam = _size("lam", lam)
    _expect(lam <= _LARGEST_MEAN, f"lam must be at most {_LARGEST_MEAN:,}")
    is_large, large = lam >= _SMALL_MEAN, np.maximum(lam, _SMALL_MEAN)
    root = np.sqrt(large)
    # Less a half, because the kernel rounds to the nearest.
    constant = large % 1 + 1 / 3 - 8 / (405 * large) - 1 / 2
    powers = 1 / (270 * large), -1 / (72 * root), 1 / 6 + 7 / (810 * large), root - 1 / (36 * root)
    small, terms = lam * ~is_large, 0 if is_large.all() else _POISSON_TERMS
    whole, *series = (is_large * x for x in (np.floor(large), *powers, constant))

    def by_numpy(words: np.ndarray) -> np.ndarray:
        from scipy.special import pdtr

        z = reference.box_muller(words.ravel()).reshape(words.shape)[..., 0]
        rest = functools.reduce(lambda total, coefficient: total * z + coefficient, series)
        u = (words[..., 0] + 0.5) / 2**32
        return whole + np.rint(rest) + sum(u > pdtr(k, small) for k in range(terms))

    return Distribution(
        "poisson", (small, whole, *series), np.dtype(np.int64), by_numpy, words=2,
        constants=(terms,), on_chip=np.dtype(np.int32), widest=64 if small.size > 1 else 512,
    )  # fmt: skip


def truncated_normal(lower: Any, upper: Any, loc: Any, scale: Any, dtype: Any) -> Distribution:
    from scipy.special import erf, log_ndtr, ndtr, ndtri  # slow to import

    a, b, dtype = _real("lower", lower), _real("upper", upper), read_device_float(dtype)
    loc, scale = _finite("loc", loc), _size("scale", scale)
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

    return Distribution(
        "truncated_normal", (*placing, *lines, shift), dtype, by_numpy,
        constants=_inverse_normal(), widest=512,
    )  # fmt: skip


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


def _size(name: str, given: Any) -> np.ndarray:
    value = _finite(name, given)
    _expect(value >= 0, f"{name} must not be negative")
    return value


def _positive(name: str, given: Any) -> np.ndarray:
    value = _finite(name, given)
    _expect(value > 0, f"{name} must be above 0")
    return value


def chances(p: Any, count: int) -> np.ndarray:
    """As NumPy's `choice` takes them. Narrow floats may miss a sum of 1 by more."""
    given = _size("p", p)
    _expect(given.shape == (count,), f"p must have one chance for each of {count:,} items")
    slack = np.finfo(np.float64 if dtype_of(read_reals("p", p)).itemsize == 8 else np.float32).eps
    _expect(abs(given.sum() - 1) <= np.sqrt(slack), f"p must sum to 1, not to {given.sum()}")
    return given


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
