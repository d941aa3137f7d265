"""A generator with NumPy's methods, whose draws run on chip."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from workbench.core.arguments import integer
from workbench.core.platform.targets import PARTITIONS
from workbench.core.process.files import check_header
from workbench.core.values.arrays import Spec
from workbench.kernels.rng.draws import variates
from workbench.operations.launching import (
    FLOAT32,
    KernelCall,
    convert,
    is_whole,
    nothing_to_launch,
    read_device_float,
    read_dtype,
    read_reals,
    run_operation,
)
from workbench.operations.random import planning, reference, states
from workbench.operations.random.stream import MAX_VALUES
from workbench.runners.dispatch import choose_settings
from workbench.runners.emulate import Settings
from workbench.runners.run import Run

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


Size = int | tuple[int, ...] | None
F = TypeVar("F", bound=Callable[..., Any])

_FORMAT, _VERSION = "nki-workbench generator", 1
# Blocks of four values in a partition. Some distributions hold many tiles at once.
_WIDEST = {"uniform": 1024, "normal": 1024, "exponential": 1024, "bernoulli": 1024, "integers": 128}
_WIDEST_OTHERWISE = 512


def _locked(method: F) -> F:
    @functools.wraps(method)
    def locked(self: Generator, /, *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            return method(self, *args, **kwargs)

    return cast(F, locked)


class Generator:
    """Draws as `numpy.random.Generator` does, but on chip, and from the Philox stream.

    Successive draws take successive words of the stream `(seed, stream)`. `size` is a shape, and
    parameters may be arrays that broadcast to it. Floats are float32 unless `dtype` says bfloat16
    or float16. `last_run` is the latest draw's `Run`, with its trace and timeline.
    """

    def __init__(
        self,
        seed: int,
        stream: int = 0,
        runner: str = "auto",
        target: str | None = None,
        lnc: int | None = None,
        *,
        nki_version: str | None = None,
        method: str = "auto",
    ) -> None:
        self._seed, self._stream, self._offset = states.checked_place(seed, stream, 0)
        self._spawned = 0
        self._lock = threading.RLock()  # threads that share a generator take turns, as in NumPy
        self._launch, self._method = (runner, target, lnc, nki_version), method
        planning.generator_method("philox", method, choose_settings(*self._launch).target)
        self.last_run: Run | None = None

    def __repr__(self) -> str:
        return f"Generator(seed={self._seed}, stream={self._stream}) at word {self._offset:,}"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "last_run": None, "_lock": None}

    def __setstate__(self, fields: dict[str, Any]) -> None:
        vars(self).update(fields, _lock=threading.RLock())

    @property
    @_locked
    def state(self) -> dict[str, Any]:
        """Where it stands, as a dict that JSON can hold. Assign one to go back there."""
        place = {"seed": self._seed, "stream": self._stream, "offset": self._offset}
        return {"format": _FORMAT, "version": _VERSION, **place, "spawned": self._spawned}

    @state.setter
    @_locked
    def state(self, saved: Mapping[str, Any]) -> None:
        check_header(saved, _FORMAT, _VERSION, "the state")
        seed, stream = (integer(name, saved.get(name), 0, 2**64 - 1) for name in ("seed", "stream"))
        offset = integer("offset", saved.get("offset"), 0, states.STREAM_LENGTH)
        if offset % 4:
            raise ValueError(f"a generator's offset is a multiple of 4, not {offset}")
        self._spawned = integer("spawned", saved.get("spawned"))
        self._seed, self._stream, self._offset = seed, stream, offset

    @_locked
    def spawn(self, n_children: int) -> list[Generator]:
        """New generators, independent of this one, of each other, and of those spawned before."""
        parent = [
            word >> shift & 0xFFFFFFFF for word in (self._seed, self._stream) for shift in (0, 32)
        ]
        runner, target, lnc, nki_version = self._launch
        children = []
        for number in range(self._spawned, self._spawned + integer("n_children", n_children)):
            hashed = np.random.SeedSequence(parent, spawn_key=(number,))
            seed, stream = hashed.generate_state(2, np.uint64).tolist()
            children.append(
                Generator(
                    seed, stream, runner, target, lnc, nki_version=nki_version, method=self._method
                )
            )
        self._spawned += len(children)
        return children

    def random(self, size: Size = None, dtype: Any = np.float32, out: Any = None) -> Any:
        """Uniform in [0, 1)."""
        return self._into(out, uniform(0, 1, dtype), size)

    def uniform(
        self, low: Any = 0.0, high: Any = 1.0, size: Size = None, dtype: Any = np.float32
    ) -> Any:
        """Uniform in [low, high). Rounding never gives `high`."""
        return self._draw(uniform(low, high, dtype), size)

    def standard_normal(self, size: Size = None, dtype: Any = np.float32, out: Any = None) -> Any:
        """Normal, with mean 0 and standard deviation 1."""
        return self._into(out, normal(0, 1, dtype), size)

    def normal(
        self, loc: Any = 0.0, scale: Any = 1.0, size: Size = None, dtype: Any = np.float32
    ) -> Any:
        """Normal, with mean `loc` and standard deviation `scale`."""
        return self._draw(normal(loc, scale, dtype), size)

    def integers(
        self,
        low: Any,
        high: Any = None,
        size: Size = None,
        dtype: Any = np.int64,
        endpoint: bool = False,
    ) -> Any:
        """Integers in [low, high), or [0, low). A chance is off by under 2^-32 of itself."""
        return self._draw(integers(low, high, dtype, endpoint), size)

    def exponential(self, scale: Any = 1.0, size: Size = None, dtype: Any = np.float32) -> Any:
        """Exponential, with mean `scale`."""
        return self._draw(exponential(scale, dtype), size)

    def bernoulli(self, p: Any = 0.5, size: Size = None, dtype: Any = np.bool_) -> Any:
        """True, or 1, with probability `p`, rounded up to a multiple of 2^-24."""
        return self._draw(bernoulli(p, dtype), size)

    def truncated_normal(
        self,
        lower: Any = -2.0,
        upper: Any = 2.0,
        size: Size = None,
        dtype: Any = np.float32,
        *,
        loc: Any = 0.0,
        scale: Any = 1.0,
    ) -> Any:
        """`loc + scale * z`, for a standard normal `z` in [lower, upper], as in SciPy and JAX."""
        return self._draw(truncated_normal(lower, upper, loc, scale, dtype), size)

    def _into(self, out: Any, distribution: Distribution, size: Size) -> Any:
        if out is None:
            return self._draw(distribution, size)
        if not isinstance(out, np.ndarray) or out.dtype != distribution.dtype:
            raise TypeError(f"out must be a NumPy array of {distribution.dtype}, as dtype says")
        if not out.flags.writeable or (size is not None and _shape(size, []) != out.shape):
            raise ValueError(f"out must be writeable, and have the shape that size gives: {size}")
        out[...] = self._draw(distribution, out.shape)
        return out

    @_locked
    def _draw(self, distribution: Distribution, size: Size) -> Any:
        shape = _shape(size, distribution.parameters)
        count, settings = math.prod(shape), choose_settings(*self._launch)
        words = count * distribution.words
        integer(
            f"the number of values of shape {shape}", count, 0, MAX_VALUES // distribution.words
        )
        if self._offset + words > states.STREAM_LENGTH:
            raise ValueError("this draw would pass the end of the stream, after 2^66 words")
        method = planning.generator_method("philox", self._method, settings.target)
        place = self._seed, self._stream, self._offset

        def by_numpy() -> np.ndarray:
            kind = "normal" if distribution.name == "normal" else "bits"
            flat = reference.draw(kind, "philox", words, *place)
            drawn = flat.reshape(*shape, distribution.words)
            with np.errstate(over="ignore"):
                return np.asarray(distribution.by_numpy(drawn)).astype(distribution.dtype)

        def plan() -> KernelCall:
            return _plan(distribution, shape, states.state(*place), method, settings)

        if count == 0:
            empty = np.empty(shape, distribution.dtype)
            run = nothing_to_launch(distribution.name, empty, settings)
        else:
            advice = planning.conservative_advice("philox", method)
            run = run_operation(distribution.name, settings, plan, by_numpy, advice)
        self.last_run = run
        self._offset += words + -words % 4
        return run.output[()] if size is None else run.output


def _shape(size: Any, parameters: Any) -> tuple[int, ...]:
    least = np.broadcast_shapes(*map(np.shape, parameters))
    if size is None:
        return least
    shape = tuple(integer("size", each) for each in (size if np.ndim(size) == 1 else [size]))
    if len(least) > len(shape) or any(
        a not in (1, b) for a, b in zip(least[::-1], shape[::-1], strict=False)
    ):
        raise ValueError(f"parameters of shape {least} do not broadcast to size {shape}")
    return shape


def _plan(
    distribution: Distribution,
    shape: tuple[int, ...],
    state: np.ndarray,
    method: str,
    settings: Settings,
) -> KernelCall:
    name, given, count = distribution.name, distribution.parameters, math.prod(shape)
    shared = all(np.size(parameter) == 1 for parameter in given)
    widest = _WIDEST.get(name, _WIDEST_OTHERWISE) // (1 if shared else 2)
    tiles, blocks = planning.plan_tiles(math.ceil(count / 4), widest, settings.lnc)
    on_chip = distribution.on_chip or distribution.dtype
    options = 4 * blocks, name, on_chip.name, distribution.constants, method

    def shapes(tiles: int) -> tuple[Any, ...]:
        each = () if shared else (tiles, PARTITIONS, 4 * blocks)
        return state, Spec((len(given), *each), np.float32), tiles, *options

    planning.refuse_too_many_tiles(f"a draw of {count:,} values", variates, shapes, tiles, settings)
    parameters = np.empty(shapes(tiles)[1].shape, np.float32)
    for row, parameter in zip(parameters.reshape(len(given), -1), given, strict=True):
        values = np.broadcast_to(np.asarray(parameter, np.float32), shape).flat[: row.size]
        row[: values.size], row[values.size :] = values, values[-1]

    def finish(output: np.ndarray) -> np.ndarray:
        in_two_words = name == "integers" and distribution.dtype.itemsize == 8
        whole = output.ravel().view(np.uint64 if in_two_words else on_chip)
        return whole[:count].astype(distribution.dtype, copy=False).reshape(shape)

    return KernelCall(variates, (state, parameters, tiles, *options), finish)
