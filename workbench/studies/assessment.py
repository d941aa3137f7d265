"""Judges a sample from any generator: its fit, its resolution and its independence.

Each value becomes a uniform by its distribution function. It stands for all the numbers that round
to it, so it takes a random place among them, and every test is fair to counts and narrow floats.
A test gives a score, in standard errors, at each place where it looks.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from scipy import fft, special, stats

from workbench.core.arguments import one_of
from workbench.core.showable import Card, Showable, Table, Unprinted, badge, draw
from workbench.operations.launching import is_float, is_whole, read_reals

FALSE_ALARMS = 0.001  # the most that the tests together reject of sound samples
_LEAST_VALUES, _MOST_VALUES = 1000, 2**26
_SLACK = 8  # a sound sampler's arithmetic may skip this many neighbouring floats
_CHUNK = 2**12  # blocks at a time, which stay in the cache


class Scores(NamedTuple):
    test: str
    cause: str  # the likely one, if it fails
    unit: str  # of `places`
    places: Any
    scores: np.ndarray

    @property
    def worst(self) -> int:
        return int(np.argmax(np.abs(self.scores)))

    @property
    def p_value(self) -> float:
        """Of the worst place, corrected for the number of places."""
        return min(1.0, 2 * len(self.scores) * special.ndtr(-abs(self.scores[self.worst])))

    def limit(self, p_value: float) -> float:
        """The score that has this p-value."""
        return float(_as_scores(p_value / len(self.scores)))

    @property
    def where(self) -> str:
        return f"{self.unit} {self.places[self.worst]}"


@dataclass(repr=False, eq=False)
class Assessment(Showable):
    """`ok` is the verdict of all the tests together, and `table` has a row for each."""

    subject: str
    tests: list[Scores]
    uniforms: np.ndarray  # the values, by the distribution function

    @property
    def threshold(self) -> float:
        return FALSE_ALARMS / len(self.tests)

    @property
    def failures(self) -> list[Scores]:
        """In the order of the tests, where a cause comes before what it also disturbs."""
        return [test for test in self.tests if test.p_value < self.threshold]

    @property
    def ok(self) -> bool:
        return not self.failures

    @property
    def table(self) -> Any:
        import pandas as pd  # slow to import

        rows = [(t.test, t.p_value, t.p_value >= self.threshold, t.where) for t in self.tests]
        return pd.DataFrame(rows, columns=["test", "p_value", "ok", "worst_at"])

    def _card(self) -> Card:
        failures, tone = self.failures, "good" if self.ok else "error"
        rows = [(t.test, f"{t.p_value:.2g}", t.where) for t in self.tests]
        header = "test", "p-value", "worst at"
        return Card(
            (badge("passed" if self.ok else "rejected", tone), " ", self.subject),
            f"{len(failures)} of {len(rows)} tests have a p-value under {self.threshold:.1g}. "
            f"At most 1 sound sample in {1 / FALSE_ALARMS:,.0f} has any.",
            *(f"Likely cause: {t.cause} ({t.test}, at {t.where})." for t in failures[:1]),
            Unprinted(lambda: draw(self)),
            Card("Every test", Table(header, rows, right=[1])),
            tone=tone,
        )


def assess(values: Any, distribution: Any) -> Assessment:
    """Test whether `values`, in C order, are independent draws from `distribution`.

    That is "bits" for integers whose every bit is random, "uniform" for [0, 1), "normal" for the
    standard one, or a frozen SciPy distribution. Pass the values in the dtype they were made in.
    """
    flat = np.ravel(read_reals("values", values))  # type: ignore[arg-type]
    if not _LEAST_VALUES <= flat.size <= _MOST_VALUES:
        raise ValueError(f"assess needs from 1,000 to 2^26 values, not {flat.size:,}")
    law, name = _read_law(distribution, flat.dtype)
    if law is None:
        flat = flat.view(f"u{flat.itemsize}")
    widened = flat if is_whole(flat.dtype) else flat.astype(float)
    distinct, ranks, counts = np.unique(widened, return_inverse=True, return_counts=True)
    with np.errstate(all="ignore"):
        below, chances, allowed = _cells(distinct, flat.dtype, law, name)
    possible = np.isfinite(below + chances)
    below, chances = np.where(possible, below, 0), np.where(possible, chances, 1)
    jitter = np.random.default_rng(0x5A17ED).random(flat.size)
    uniforms = np.clip(below[ranks] + jitter * chances[ranks], 2.0**-60, 1 - 2.0**-53)
    tops = (uniforms * 2**16).astype(np.uint16)
    strays, cause = counts[~possible].sum(), "some values are NaN, or outside the distribution"
    tests = [
        Scores("range", cause, "count", [strays], _as_scores([float(strays == 0)])),
        _repeats(ranks, counts.max() / flat.size),
        *([_single_bits(flat)] if law is None else []),
        *_ties(counts, np.where(possible, allowed, 1), exact=law is None),
        *_fit(uniforms, grain=np.median((allowed - chances)[ranks])),
        *_correlations(uniforms),
        *_patterns(tops),
        _bit_pairs(flat if law is None else tops),
    ]
    subject = f"{flat.size:,} {flat.dtype} values as {name}"
    return Assessment(subject, tests, uniforms)


def _read_law(distribution: Any, dtype: np.dtype[Any]) -> tuple[Any, str]:
    """A SciPy distribution, or None for bits, and its name."""
    if isinstance(distribution, str):
        laws = {"bits": None, "uniform": stats.uniform(), "normal": stats.norm()}
        law = laws[one_of("distribution", distribution, laws)]
        if not (dtype.kind in "iu" if law is None else is_float(dtype)):
            needed = "integers" if law is None else "floats"
            raise TypeError(f"values must be {needed} to be assessed as {distribution}: {dtype}")
        return law, distribution
    if not hasattr(distribution, "dist") or np.ndim(distribution.median()):
        raise TypeError(
            'distribution must be "bits", "uniform", "normal" or one frozen SciPy distribution, '
            f"such as scipy.stats.gamma(2), not {distribution!r}"
        )
    if np.isnan(distribution.support()).any():
        raise ValueError(f"SciPy refuses these parameters of {distribution.dist.name}")
    if is_whole(dtype) and not hasattr(distribution, "pmf"):
        raise TypeError(f"values must be floats for a continuous distribution, not {dtype}")
    return distribution, distribution.dist.name


def _cells(values: np.ndarray, dtype: np.dtype[Any], law: Any, name: str) -> tuple[Any, ...]:
    """For each value: the chance of less, its own chance, and the most that a sampler may give it.

    An impossible value gets NaN.
    """
    if law is None:
        chances = np.full(len(values), 256.0**-dtype.itemsize)
        return values * chances, chances, chances
    if hasattr(law, "pmf"):
        values = values.astype(float)
        chances = law.pmf(values)
        return np.where(chances > 0, law.cdf(values) - chances, np.nan), chances, chances
    info = ml_dtypes.finfo(dtype)
    step, tiny, most = float(info.eps), float(info.tiny), float(info.max)
    up = np.nextafter(values.astype(dtype), np.array(np.inf, dtype)).astype(float)
    down = np.nextafter(values.astype(dtype), np.array(-np.inf, dtype)).astype(float)
    low, high = values + (down - values) / 2, values + (up - values) / 2
    # Chips flush what is below the least normal float, and overflow gives an infinity.
    low, high = np.where(np.abs(values) < tiny, [[-tiny], [tiny]], [low, high])
    overflows = np.sort([np.sign(values) * most, values * np.inf], 0)
    low, high = np.where(np.abs(values) >= most, overflows, [low, high])
    (first, last), slack = law.support(), _SLACK
    if name == "uniform" and up[-1] >= last:  # what would round to the end is kept below it
        high[-1] = last
    if name == "uniform" and (first, last) == (0, 1):  # often a word's first bits, unrounded
        grids, slack = [grid for grid in (step, step / 2) if (values % grid == 0).all()], 2
        low, high = (values, values + grids[0]) if grids else (low, high)
    # A sampler works from a uniform of limited bits, so it may reach the very end of the support.
    grain = min(step / 2, 2.0**-24)
    below = np.minimum(law.cdf(low), 1 - grain * (high >= last))
    chances = np.maximum(law.cdf(high) - below, grain * (low <= first))
    possible = (high >= first) & (low <= last) & (np.isfinite(values) | (chances > grain))
    allowed = np.minimum(slack * np.maximum(chances, grain), 1)
    return np.where(possible, below, np.nan), chances, allowed


def _as_scores(p_values: Any) -> np.ndarray:
    return -special.ndtri(np.clip(p_values, 1e-300, 1) / 2)


def _binomial(counts: Any, n: int, chance: Any) -> np.ndarray:
    tail = np.minimum(stats.binom.cdf(counts, n, chance), stats.binom.sf(counts - 1, n, chance))
    return _as_scores(2 * tail) * np.sign(counts - n * chance)


def _either_way(below: Any) -> np.ndarray:
    """From the chance of a smaller statistic. Too good a fit fails too."""
    return special.ndtri(np.clip(below, 1e-300, 1 - 2.0**-53))


def _chi_square(cells: np.ndarray, count: int) -> float:
    return float(-_either_way(stats.chisquare(np.bincount(cells, minlength=count)).pvalue))


def _repeats(ranks: np.ndarray, commonest: float) -> Scores:
    """Finds a run that comes twice, and is too long to do so by chance."""
    n, length, hashes = len(ranks), 1, ranks.astype(np.uint64)
    while n**2 * commonest**length > 1e-12 and 4 * length <= n:
        hashes = hashes[:-length] * np.uint64(0x9E3779B97F4A7C15) + hashes[length:]
        hashes ^= hashes >> np.uint64(29)
        hashes *= np.uint64(0xBF58476D1CE4E5B9)
        length *= 2
    ordered = np.sort(hashes)
    twice = ordered[1:][ordered[1:] == ordered[:-1]]
    first, second = np.flatnonzero(hashes == twice[0])[:2] if twice.size else (0, 0)
    score = _as_scores([n**2 * commonest**length if twice.size else 1])
    cause = "a stretch of values comes twice, as when tiles, steps or cores share a counter"
    return Scores("repeats", cause, "distance", [second - first], score)


def _single_bits(words: np.ndarray) -> Scores:
    places = range(8 * words.itemsize)
    ones = np.array([np.count_nonzero(words & words.dtype.type(1 << bit)) for bit in places])
    cause = "a bit is stuck or biased. Low bits go when words pass through float32"
    return Scores("single bits", cause, "bit", places, _binomial(ones, len(words), 0.5))


def _ties(counts: np.ndarray, allowed: np.ndarray, exact: bool) -> Iterator[Scores]:
    """`counts` are of each distinct value. Only for words is too few ties a fault."""
    n, others = int(counts.sum()), counts.sum() * np.maximum(allowed, 1e-300)
    ties, chance = n - len(counts), np.dot(counts, 1 + np.expm1(-others) / others) / n
    score = _binomial(np.array([ties]), n, max(chance, 1e-300))
    cause = "too many values are equal: they were made with fewer bits than their dtype holds"
    if score[0] < 0:
        cause = "too few values are equal, as from a generator whose whole state is its output"
    yield Scores("resolution", cause, "ties", [ties], score if exact else np.maximum(score, 0))
    most = np.argsort(counts / (1 + others))[-1:]
    p_values = len(counts) * stats.binom.sf(counts[most] - 2, n - 1, allowed[most])
    cause = "one value comes far too often, as after clipping or where a tile was left unwritten"
    yield Scores("commonest value", cause, "count", counts[most], _as_scores(p_values))


def _fit(uniforms: np.ndarray, grain: float) -> Iterator[Scores]:
    """Finer than `grain`, a sampler's own rounding may show."""
    n, ordered = len(uniforms), np.sort(uniforms)
    shares = 2.0 ** -np.arange(3, n.bit_length() + 8)
    low, high = np.searchsorted(ordered, shares), n - np.searchsorted(ordered, 1 - shares)
    sides = [_binomial(low, n, shares), _binomial(high, n, shares)]
    cause = "the tails are clipped, or too light or too heavy"
    places = [f"{share:.0e} {side}" for side in ("low", "high") for share in shares]
    yield Scores("tails", cause, "share", places, np.concatenate(sides))
    beyond = np.array([ordered[0], 1 - ordered[-1], 2 * min(ordered[0], 1 - ordered[-1])])
    scores = -_either_way((1 - beyond) ** n)
    yield Scores("extremes", cause, "the", ["least", "greatest", "farther"], scores)
    normals = special.ndtri(ordered)
    moments = [normals.sum() / n**0.5, -_either_way(stats.chi2.sf(normals @ normals, n))]
    cause = "the values are shifted or scaled"
    yield Scores("moments", cause, "the", ["mean", "variance"], np.array(moments))
    cause = "the values follow another distribution"
    p_value = stats.ks_1samp(ordered, lambda u: u, method="asymp").pvalue
    yield Scores("Kolmogorov-Smirnov", cause, "the", ["whole"], _as_scores([p_value]))
    bins = [16, *(count for count in (256, 4096, 65536) if 10 * count <= n and count * grain < 1)]
    scores = np.array([_chi_square((ordered * count).astype(int), count) for count in bins])
    yield Scores("chi-square", cause, "bins", bins, scores)


def _correlations(uniforms: np.ndarray) -> Iterator[Scores]:
    """At every lag, and so at those of lanes, partitions, tiles and cores, whatever the tiling."""
    n = len(uniforms)
    length, lags = fft.next_fast_len(2 * n, real=True), np.arange(1, n - 500)
    for name, series in (("values", uniforms), ("sizes", np.abs(uniforms - 0.5))):
        centred = ((series - series.mean()) / max(series.std(), 1e-30)).astype(np.float32)
        power = np.abs(fft.rfft(centred, length)) ** 2
        cause = f"{name} that far apart are related, as when lanes, rows or tiles share words"
        scores = fft.irfft(power, length)[lags] / np.sqrt(n - lags)
        yield Scores(f"correlation of {name}", cause, "lag", lags, scores)
        yield _groups(name, centred)


def _groups(name: str, centred: np.ndarray) -> Scores:
    """The mean of each lane and of each row, for widths that are powers of two."""
    places, scores = [], []
    for width in 2 ** np.arange(1, len(centred).bit_length() - 1):
        rows = centred[: len(centred) // width * width].reshape(-1, width)
        for kind, groups in (("lane", rows.T), ("row", rows)):
            if len(groups) <= 2048:
                places += [f"{kind} {at} at a width of {width}" for at in range(len(groups))]
                scores.append(groups.sum(1) / groups.shape[1] ** 0.5)
    cause = f"the {name} of one lane, partition or tile differ from the others'"
    return Scores(f"lanes and rows of {name}", cause, "the", places, np.concatenate(scores))


def _patterns(tops: np.ndarray) -> Iterator[Scores]:
    """`tops` are the uniforms' first 16 bits."""
    n, cause = len(tops), "neighbours fall on a lattice, as a linear generator's do"
    sizes, scores = [size for size in (2, 3, 4, 6) if 10 * size * 2**size <= n], []
    for size in sizes:
        bits = min(int(math.log2(n / size / 10)) // size, 8)
        digits = tops[: n - n % size].reshape(-1, size) >> 16 - bits
        scores.append(_chi_square(digits @ (1 << bits * np.arange(size)), 1 << bits * size))
    yield Scores("tuples", cause, "length", sizes, np.array(scores))
    # Marsaglia's birthday spacings. A mean of 1 is far more than a sound sample has.
    spacings = np.diff(np.sort(tops[: min(n - n % 4, 2**20)].view(np.uint64)))
    equal = len(spacings) - len(np.unique(spacings))
    yield Scores("spacings", cause, "ties", [equal], _as_scores([stats.poisson.sf(equal - 1, 1)]))


def _bit_pairs(words: np.ndarray) -> Scores:
    """Each bit against every other of its block of 128 bits, and of the next block."""
    blocks = words.view(np.uint8)[: words.nbytes // 16 * 16].reshape(-1, 16)
    sums = np.zeros((2, 128, 128))
    for first in range(0, len(blocks) - 1, _CHUNK):
        bits = np.unpackbits(blocks[first : first + _CHUNK + 1], 1, bitorder="little")
        signs = bits * np.float32(2) - np.float32(1)
        sums += np.triu(signs[:-1].T @ signs[:-1], 1), signs[:-1].T @ signs[1:]
    places = [f"{a} and {b + 128 * later}" for later, a, b in np.ndindex(sums.shape)]
    cause = "bits of neighbouring words are related, as after too few rounds"
    return Scores("pairs of bits", cause, "bits", places, sums.ravel() / len(blocks) ** 0.5)
