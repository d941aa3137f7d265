"""A generator with NumPy's methods, whose draws run on chip."""

from __future__ import annotations

import copy
import math
import threading
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from workbench.core.arguments import integer
from workbench.core.platform.targets import PARTITIONS
from workbench.core.process.files import check_header
from workbench.core.values.arrays import Spec, as_array, as_torch, is_tensor, is_torch
from workbench.kernels.rng.draws import variates
from workbench.operations.frameworks import broadcast
from workbench.operations.launching import KernelCall, read_dtype, run_operation
from workbench.operations.random import distributions, planning, reference, states
from workbench.operations.random.distributions import Distribution
from workbench.operations.random.stream import MAX_VALUES, refuse_too_many_tiles
from workbench.runners.dispatch import choose_settings
from workbench.runners.emulate import Settings
from workbench.runners.run import Run

Size = int | tuple[int, ...] | None

_FORMAT, _VERSION = "nki-workbench generator", 1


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
    def state(self) -> dict[str, Any]:
        """Where it stands, as a dict that JSON can hold. Assign one to go back there."""
        with self._lock:
            place = {"seed": self._seed, "stream": self._stream, "offset": self._offset}
            return {"format": _FORMAT, "version": _VERSION, **place, "spawned": self._spawned}

    @state.setter
    def state(self, saved: Mapping[str, Any]) -> None:
        check_header(saved, _FORMAT, _VERSION, "the state")
        seed, stream = (integer(name, saved.get(name), 0, 2**64 - 1) for name in ("seed", "stream"))
        offset = integer("offset", saved.get("offset"), 0, states.STREAM_LENGTH)
        if offset % 4:
            raise ValueError(f"a generator's offset is a multiple of 4, not {offset}")
        with self._lock:
            self._spawned = integer("spawned", saved.get("spawned"))
            self._seed, self._stream, self._offset = seed, stream, offset

    def spawn(self, n_children: int) -> list[Generator]:
        """New generators, independent of this one, of each other, and of those spawned before."""
        children = [copy.copy(self) for _ in range(integer("n_children", n_children))]
        with self._lock:
            parent = np.array([self._seed, self._stream], "<u8").view("<u4").tolist()
            for child in children:
                hashed = np.random.SeedSequence(parent, spawn_key=(self._spawned,))
                child._seed, child._stream = hashed.generate_state(2, np.uint64).tolist()
                child._offset = child._spawned = 0
                self._spawned += 1
        return children

    def random(self, size: Size = None, dtype: Any = np.float32, out: Any = None) -> Any:
        """Uniform in [0, 1)."""
        return self._into(out, distributions.uniform(0, 1, dtype), size)

    def uniform(
        self, low: Any = 0.0, high: Any = 1.0, size: Size = None, dtype: Any = np.float32
    ) -> Any:
        """Uniform in [low, high). Rounding never gives `high`."""
        return self._draw(distributions.uniform(low, high, dtype), size)

    def standard_normal(self, size: Size = None, dtype: Any = np.float32, out: Any = None) -> Any:
        """Normal, with mean 0 and standard deviation 1."""
        return self._into(out, distributions.scaled("normal", 0, 1, dtype), size)

    def normal(
        self, loc: Any = 0.0, scale: Any = 1.0, size: Size = None, dtype: Any = np.float32
    ) -> Any:
        """Normal, with mean `loc` and standard deviation `scale`."""
        return self._draw(distributions.scaled("normal", loc, scale, dtype), size)

    def integers(
        self,
        low: Any,
        high: Any = None,
        size: Size = None,
        dtype: Any = np.int64,
        endpoint: bool = False,
    ) -> Any:
        """Integers in [low, high), or [0, low). A chance is off by under 2^-32 of itself."""
        return self._draw(distributions.integers(low, high, dtype, endpoint), size)

    def exponential(self, scale: Any = 1.0, size: Size = None, dtype: Any = np.float32) -> Any:
        """Exponential, with mean `scale`."""
        return self._draw(distributions.exponential(scale, dtype), size)

    def bernoulli(self, p: Any = 0.5, size: Size = None, dtype: Any = np.bool_) -> Any:
        """True, or 1, with probability `p`, rounded up to a multiple of 2^-24."""
        return self._draw(distributions.bernoulli(p, dtype), size)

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
        return self._draw(distributions.truncated_normal(lower, upper, loc, scale, dtype), size)

    def lognormal(
        self, mean: Any = 0.0, sigma: Any = 1.0, size: Size = None, dtype: Any = np.float32
    ) -> Any:
        """The exponential of a normal with that `mean` and standard deviation `sigma`."""
        return self._draw(distributions.lognormal(mean, sigma, dtype), size)

    def gumbel(
        self, loc: Any = 0.0, scale: Any = 1.0, size: Size = None, dtype: Any = np.float32
    ) -> Any:
        """Gumbel, with its mode at `loc`."""
        return self._draw(distributions.scaled("gumbel", loc, scale, dtype), size)

    def gamma(
        self, shape: Any, scale: Any = 1.0, size: Size = None, dtype: Any = np.float32
    ) -> Any:
        """Gamma, by six tries of a rejection sampler. All six fail under once in 2^26 values."""
        return self._draw(distributions.gamma(shape, scale, dtype), size)

    def chisquare(self, df: Any, size: Size = None, dtype: Any = np.float32) -> Any:
        """Chi-square with `df` degrees of freedom, which is `gamma(df / 2, 2)`."""
        return self._draw(distributions.chisquare(df, dtype), size)

    def beta(self, a: Any, b: Any, size: Size = None, dtype: Any = np.float32) -> Any:
        """Beta, from two gammas."""
        return self._draw(distributions.beta(a, b, dtype), size)

    def poisson(self, lam: Any = 1.0, size: Size = None) -> Any:
        """Poisson counts as int64, for a mean `lam` of up to 10^7."""
        return self._draw(distributions.poisson(lam), size)

    def permutation(self, x: Any, axis: int = 0) -> np.ndarray:
        """A shuffled copy of an array, or of `arange(x)`. The host sorts keys from the chip."""
        count, pick = _population("x", x, axis)
        return pick(np.argsort(self._keys(count), kind="stable"))

    def choice(
        self, a: Any, size: Size = None, replace: bool = True, p: Any = None, axis: int = 0
    ) -> Any:
        """Items of an array, or of `arange(a)`, with chances `p`. The host looks them up."""
        (count, pick), shape = _population("a", a, axis), _shape(size, [])
        chances = None if p is None else distributions.chances(p, count)
        wanted, possible = math.prod(shape), count if chances is None else np.count_nonzero(chances)
        if wanted and (not possible or (wanted > possible and not replace)):
            raise ValueError(f"{wanted:,} items cannot be chosen from the {possible:,} that may be")
        if replace and chances is None:
            return pick(self.integers(max(count, 1), size=shape))
        fractions = (self._keys(shape if replace else count) >> 11) * 2.0**-53
        if replace and chances is not None:
            steps = np.cumsum(chances)
            return pick(np.searchsorted(steps / steps[-1], fractions, side="right"))
        # Each item waits an exponential time, at its own rate, and the first to come are taken.
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            waits = (
                fractions if chances is None else np.log(-np.log1p(-fractions)) - np.log(chances)
            )
        return pick(np.argsort(waits, kind="stable")[:wanted].reshape(shape))

    def latin_hypercube(self, n: int, d: int) -> np.ndarray:
        """`n` float32 points in [0, 1)^d. On each axis, each of `n` equal parts holds one."""
        n, d = integer("n", n, 0, 2**24), integer("d", d)
        with self._lock:
            parts = np.argsort(self._keys((n, d)), axis=0, kind="stable")
            return self.uniform(parts / n, (parts + 1) / n)

    def _keys(self, size: Size) -> np.ndarray:
        return self._draw(distributions.keys(), size)

    def _into(self, out: Any, distribution: Distribution, size: Size) -> Any:
        if out is None:
            return self._draw(distribution, size)
        if not is_tensor(out) or read_dtype(out.dtype) != distribution.dtype:
            raise TypeError(
                f"out must be an array or a tensor of {distribution.dtype}, as dtype says"
            )
        shape = tuple(out.shape)
        if not (is_torch(out) or out.flags.writeable) or _shape(size, []) not in ((), shape):
            raise ValueError(f"out must be writeable, and have the shape that size gives: {size}")
        values = self._draw(distribution, shape)
        if is_torch(out):
            out.detach().copy_(as_torch(values))
        else:
            out[...] = values
        return out

    def _draw(self, distribution: Distribution, size: Size) -> Any:
        shape = _shape(size, distribution.parameters)
        most = MAX_VALUES // distribution.words
        count = integer(f"the number of values of shape {shape}", math.prod(shape), 0, most)
        words, settings = count * distribution.words, choose_settings(*self._launch)
        method = planning.generator_method("philox", self._method, settings.target)
        advice = planning.conservative_advice("philox", method)

        def by_numpy() -> np.ndarray:
            flat = reference.draw(distribution.kind, "philox", words, *place)
            drawn = flat.reshape(*shape, distribution.words)
            with np.errstate(over="ignore"):
                return np.asarray(distribution.by_numpy(drawn)).astype(distribution.dtype)

        def plan() -> KernelCall:
            return _plan(distribution, shape, states.state(*place), method, settings)

        with self._lock:
            place = self._seed, self._stream, self._offset
            if self._offset + words > states.STREAM_LENGTH:
                raise ValueError("this draw would pass the end of the stream, after 2^66 words")
            run = run_operation(distribution.name, settings, plan, by_numpy, advice, count == 0)
            self.last_run = run
            self._offset += words + -words % 4
        return run.output[()] if size is None else run.output


def _population(name: str, given: Any, axis: int) -> tuple[int, Callable[[np.ndarray], Any]]:
    """How many items there are, and a function from their places to them."""
    items = np.asarray(as_array(given))
    if items.ndim == 0:
        return integer(name, given), lambda places: places[()]
    return np.size(items, axis), lambda places: items.take(places, axis)


def _shape(size: Any, parameters: Any) -> tuple[int, ...]:
    least = np.broadcast_shapes(*map(np.shape, parameters))
    if size is None:
        return least
    shape = tuple(integer("size", each) for each in (size if np.ndim(size) == 1 else [size]))
    if broadcast(least, shape) != shape:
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
    widest = distribution.widest // (1 if shared else 2)
    tiles, blocks = planning.plan_tiles(math.ceil(count / 4), widest, settings.lnc)
    on_chip = distribution.on_chip or distribution.dtype
    source = distribution.kind, distribution.words
    options = 4 * blocks, name, source, on_chip.name, distribution.constants, method

    def shapes(tiles: int) -> tuple[Any, ...]:
        each = () if shared else (tiles, PARTITIONS, 4 * blocks)
        return state, Spec((len(given), *each), np.float32), tiles, *options

    refuse_too_many_tiles(f"a draw of {count:,} values", variates, shapes, tiles, settings)
    parameters = np.empty(shapes(tiles)[1].shape, np.float32)
    for row, parameter in zip(parameters.reshape(len(given), -1), given, strict=True):
        values = np.broadcast_to(np.asarray(parameter, np.float32), shape).flat[: row.size]
        row[: values.size], row[values.size :] = values, values[-1]

    def finish(output: np.ndarray) -> np.ndarray:
        in_two_words = on_chip == np.uint32 and distribution.dtype.itemsize == 8
        whole = output.ravel().view(np.uint64 if in_two_words else on_chip)
        return whole[:count].astype(distribution.dtype, copy=False).reshape(shape)

    return KernelCall(variates, (state, parameters, tiles, *options), finish)
