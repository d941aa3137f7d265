"""`wb.random.assess` on generators known to be sound or flawed."""

import ml_dtypes
import numpy as np
import pytest
from scipy import stats

import workbench as wb
from tests.operations.random.oracle import normals, oracle, uniforms

N = 2**16
WORDS = oracle(N, 1)
NORMALS = np.float32(normals(WORDS))
RANDU = np.cumprod(np.full(N, 65539, np.uint32), dtype=np.uint32) % 2**31


def few_rounds(rounds):
    counters = np.arange(N // 4)[:, None] * [1, 0, 0, 0]
    return wb.random.philox4x32(counters, [7, 0], rounds, runner="reference")


def changed(values, where, to):
    values = values.copy()
    values[where] = to
    return values


FLAWED = {
    "stuck bits": (WORDS | 0xFFF, "bits", "single bits"),
    "words through float32": (
        np.uint32(np.float32(WORDS >> 1)) * 2 + WORDS % 2,
        "bits",
        "single bits",
    ),
    "a bit copied": (WORDS & ~np.uint32(8) | WORDS >> 20 & 8, "bits", "pairs of bits"),
    "20-bit uniforms": (np.float32(uniforms(WORDS >> 12 << 12)), "uniform", "resolution"),
    "through bfloat16": (np.float32(NORMALS.astype(ml_dtypes.bfloat16)), "normal", "resolution"),
    "clipped": (NORMALS.clip(-3.3, 3.3), "normal", "commonest value"),
    "a half twice": (np.tile(NORMALS[: N // 2], 2), "normal", "repeats"),
    "a row twice": (changed(NORMALS, np.s_[5000:5016], NORMALS[:16]), "normal", "repeats"),
    "mirrored core": (
        np.append(NORMALS[: N // 2], -NORMALS[: N // 2]),
        "normal",
        "correlation of values",
    ),
    "one NaN": (changed(NORMALS, 9, np.nan), "normal", "range"),
    "one infinity": (changed(NORMALS, 9, np.inf), "normal", "range"),
    "one outlier": (changed(NORMALS, 9, 8), "normal", "extremes"),
    "constant": (np.zeros(N, np.float32), "normal", "resolution"),
    "a wide lane": (
        NORMALS * (1 + (np.arange(N) % 128 == 5)).astype("f4"),
        "normal",
        "lanes and rows of sizes",
    ),
    "a shifted row": (
        changed(NORMALS, np.s_[512:1024], NORMALS[512:1024] + 0.4),
        "normal",
        "lanes and rows of values",
    ),
    "scaled": (NORMALS * 1.02, "normal", "moments"),
    "RANDU": (RANDU / 2**31, "uniform", "spacings"),
    "a negative count": (
        changed(np.random.default_rng(0).poisson(3, N), 0, -1),
        stats.poisson(3),
        "range",
    ),
}


@pytest.mark.parametrize("name", FLAWED)
def test_a_flaw_is_found_by_its_own_test(name):
    values, law, test = FLAWED[name]
    report = wb.random.assess(values, law)
    assert not report.ok
    assert not report.table.set_index("test").ok[test]


@pytest.mark.parametrize("rounds", [1, 2, 3, 4, 7])
def test_philox_needs_its_rounds(rounds):
    assert wb.random.assess(few_rounds(rounds), "bits").ok == (rounds == 7)


def test_tails_clipped_far_out_are_found_in_a_large_sample():
    values = np.random.default_rng(0).standard_normal(2**20, np.float32).clip(-4.2, 4.2)
    assert not wb.random.assess(values, "normal").table.set_index("test").ok["extremes"]


FLOATS = [np.float64, np.float32, np.float16, ml_dtypes.bfloat16]


@pytest.mark.parametrize("n", [1000, 20_001])
def test_sound_samples_of_every_kind_and_dtype_pass(n):
    draw = np.random.default_rng(n)
    samples = [
        *((draw.integers(2**64, size=n, dtype="u8").astype(d), "bits") for d in ("u1", "i4", "u8")),
        *((draw.random(n).astype(dtype), "uniform") for dtype in FLOATS),
        *((draw.standard_normal(n).astype(dtype), "normal") for dtype in FLOATS),
        ((draw.integers(256, size=n) / 256).astype(ml_dtypes.bfloat16), "uniform"),
        (np.float32(draw.gamma(0.01, size=n)), stats.gamma(0.01)),
        (np.float16(draw.lognormal(0, 4, n).clip(0, 65504)), stats.lognorm(4)),
        (changed(draw.standard_exponential(20_001, "f4"), 0, 0), stats.expon()),
        (draw.poisson(0.01, n), stats.poisson(0.01)),
        (draw.random(n) < 0.3, stats.bernoulli(0.3)),
    ]
    assert [str(report) for x in samples if not (report := wb.random.assess(*x)).ok] == []


def test_the_card_names_the_cause_and_draws_it():
    report = wb.random.assess(*FLAWED["a half twice"][:2])
    assert "share a counter (repeats, at distance 32768)" in str(report)
    assert "<img" in report._repr_html_()


@pytest.mark.parametrize(
    ("values", "law", "error", "message"),
    [
        (NORMALS[:999], "normal", ValueError, "from 1,000"),
        (NORMALS, "bits", TypeError, "integers"),
        (WORDS, "uniform", TypeError, "floats"),
        (NORMALS, "gauss", ValueError, "distribution"),
        (NORMALS, stats.norm, TypeError, "frozen"),
        (NORMALS, stats.norm([0, 1]), TypeError, "one frozen"),
        (NORMALS, stats.gamma(-1), ValueError, "parameters"),
    ],
)
def test_a_bad_argument_is_named(values, law, error, message):
    with pytest.raises(error, match=message):
        wb.random.assess(values, law)
