import copy
import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from scipy import stats

import workbench as wb
from tests.operations.random.oracle import normals, oracle, uniforms
from workbench.core.platform.capabilities import NKI_VERSIONS
from workbench.random import Generator

BF16 = ml_dtypes.bfloat16
N = 20_000
RUNNERS = pytest.mark.parametrize("runner", ["emulator", "reference"])
# Words 2^32 - 1 and 0 of stream 0 would take a long search, so tests of the ends plant them.
ENDS = np.uint32([0, 1, 255, 256, 2**31 - 1, 2**31, 2**32 - 257, 2**32 - 1])


def draw(name, *arguments, seed=3, options=None, **keywords):
    generator = Generator(seed, **{"method": "bytes", **(options or {})})
    values = getattr(generator, name)(*arguments, **keywords)
    assert generator.last_run.findings == []
    return values


def fractions(words, each):
    return [sum(w << 32 * i for i, w in enumerate(row)) for row in words.reshape(-1, each).tolist()]


def defined(name, arguments, n):
    """Each stream as the manual defines it."""
    words = oracle(4 * n, 3)
    middle = (words[:n] + 0.5) / 2**32
    if name == "integers":
        (low, high), each = arguments, 2 if arguments[1] - arguments[0] <= 2**32 else 4
        return [low + (x * (high - low) >> 32 * each) for x in fractions(words, each)[:n]]
    return {
        "uniform": lambda low, high: low + (high - low) * uniforms(words[:n]),
        "normal": lambda loc, scale: loc + scale * normals(words)[:n],
        "exponential": lambda scale: -scale * np.log(middle),
        "bernoulli": lambda p: uniforms(words[:n]) < p,
        "truncated_normal": lambda a, b: stats.truncnorm.ppf(middle, a, b),
    }[name](*arguments)


CASES = [
    ("uniform", (-2, 3)), ("normal", (1, 2)), ("exponential", (2,)), ("bernoulli", (0.3,)),
    ("truncated_normal", (-1, 3)), ("integers", (-5, 2**32 - 5)),
    ("integers", (-(2**63), 2**62 + 7)),
]  # fmt: skip
LAUNCHES = [
    {"runner": "reference"},
    *(
        {"target": target, "lnc": lnc, "nki_version": version}
        for (target, lnc), version in zip(
            [("trn1", 1), ("trn2", 2), ("inf2", 1), ("trn2", 1), ("trn3", 2)],
            NKI_VERSIONS,
            strict=False,
        )
    ),
]


@pytest.mark.parametrize("options", LAUNCHES, ids=str)
@pytest.mark.parametrize(("name", "arguments"), CASES, ids=str)
def test_each_stream_follows_its_definition(name, arguments, options):
    values, expected = (
        draw(name, *arguments, (3, 347), options=options),
        defined(name, arguments, 1041),
    )
    assert values.shape == (3, 347)
    if values.dtype.kind == "f":
        np.testing.assert_allclose(values.ravel(), expected, rtol=0, atol=1e-5)
    else:
        assert values.ravel().tolist() == list(expected)


@pytest.mark.parametrize(
    ("name", "arguments", "law"),
    [
        ("random", (), stats.uniform()),
        ("uniform", (1e6, 1e6 + 1e3), stats.uniform(1e6, 1e3)),
        ("standard_normal", (), stats.norm()),
        ("normal", (-1e-20, 1e-21), stats.norm(-1e-20, 1e-21)),
        ("exponential", (1e30,), stats.expon(scale=1e30)),
        *(
            ("truncated_normal", ends, stats.truncnorm(*ends))
            for ends in [
                (-2, 2),
                (-np.inf, np.inf),
                (0, 1e-6),
                (5, 5.01),
                (8, np.inf),
                (-np.inf, -30),
            ]
        ),
    ],
)
def test_each_distribution_passes_a_ks_test(name, arguments, law):
    values = draw(name, *arguments, N).astype(float)
    assert stats.kstest(values, law.cdf).pvalue > 0.01
    assert law.support()[0] <= values.min() < values.max() <= law.support()[1]


def test_discrete_distributions_pass_their_tests():
    assert stats.chisquare(np.bincount(draw("integers", 7, size=N, dtype="u1"))).pvalue > 0.01
    # A remainder, or one word scaled, would favour a third of this range twice over.
    wide = draw("integers", 3 * 2**30, size=N, dtype="u4")
    assert stats.chisquare(np.bincount(wide % 3 + 3 * (wide >> 30))).pvalue > 0.01
    for p in (0, 0.001, 0.5, 1):
        assert stats.binomtest(int(draw("bernoulli", p, N).sum()), N, p).pvalue > 0.01


@pytest.fixture
def planted(monkeypatch):
    """Every block holds four of the `ENDS`, by the parity of its place."""
    from workbench.kernels.rng import tiles

    import nki.isa as nisa
    import nki.language as nl

    def blocks(gen, keys, place, firsts, width):
        words = [nl.ndarray((128, width), nl.uint32, nl.sbuf) for _ in range(4)]
        for index, word in enumerate(words):
            for column in range(width):
                nisa.memset(word[:, column : column + 1], int(ENDS[4 * (column % 2) + index]))
        return [words]

    monkeypatch.setattr(tiles, "blocks", blocks)


@pytest.mark.usefixtures("planted")
@pytest.mark.parametrize("dtype", [np.float32, BF16, np.float16])
def test_the_extreme_words_stay_within_each_range(dtype):
    def ends(name, *arguments):
        values = draw(name, *arguments, 1024, dtype)
        assert values.dtype == dtype
        return float(values.min()), float(values.max())

    assert ends("random") == (0, np.nextafter(dtype(1), dtype(0)))
    least, greatest = ends("uniform", 0.1, 0.3)
    assert 0.1 <= least < 0.101
    assert 0.298 < greatest < 0.3
    assert ends("exponential", 1) == pytest.approx((0, 33 * np.log(2)), rel=0.01)
    least, greatest = ends("truncated_normal", -0.3, 0.7)
    assert -0.3 <= least < -0.298
    assert 0.695 < greatest <= 0.7
    assert ends("bernoulli", 1) == (1, 1)
    assert ends("bernoulli", 0) == (0, 0)


@pytest.mark.usefixtures("planted")
@pytest.mark.parametrize("bounds", [(-np.inf, np.inf), (30, np.inf), (-9, -8)])
def test_the_truncated_normals_extreme_tails(bounds):
    expected = stats.truncnorm.ppf((ENDS + 0.5) / 2**32, *bounds)
    np.testing.assert_allclose(draw("truncated_normal", *bounds, 1024)[:8], expected, 2e-6, 2e-6)


@RUNNERS
@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int32", "uint32", "int64", "uint64"])
def test_integers_span_their_whole_type(dtype, runner):
    low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    values = draw("integers", low, high, 9, dtype, True, options={"runner": runner})
    assert (values.dtype, values.tolist()) == (dtype, defined("integers", (low, high + 1), 9))


@RUNNERS
@pytest.mark.parametrize(("name", "arguments"), CASES, ids=str)
def test_parameters_may_be_arrays_that_broadcast(name, arguments, runner):
    options, other = (
        {"runner": runner},
        (*arguments[:-1], arguments[-1] - (0.1 if name == "bernoulli" else 1)),
    )
    last = np.array([arguments[-1], other[-1]])
    mixed = draw(name, *arguments[:-1], last, (70, 2), options=options)
    for column, own in enumerate((arguments, other)):
        np.testing.assert_array_equal(
            mixed[:, column], draw(name, *own, (70, 2), options=options)[:, column]
        )


@pytest.mark.parametrize(
    ("name", "arguments"),
    [*CASES, ("gamma", (1, 1)), ("beta", (1, 1)), ("poisson", (3,)), ("gumbel", (0, 1))],
    ids=str,
)
@pytest.mark.parametrize("shared", [True, False])
def test_the_widest_tiles_fit_the_smallest_chip(name, arguments, shared, monkeypatch):
    def estimate(_, settings, plan, *rest):
        kernel, given, *_ = plan()
        return wb.Run(name, wb.estimate(kernel, *given).findings, "emulator", "trn1", 1, "0.7")

    monkeypatch.setattr("workbench.operations.random.generator.run_operation", estimate)
    last = arguments[-1] if shared else np.full(2, arguments[-1])
    size = 2**15 if name in ("integers", "gamma", "beta", "poisson") else 2**18
    assert getattr(Generator(0), name)(*arguments[:-1], last, (size, 2)) == []


@RUNNERS
def test_sizes_are_numpys(runner):
    generator, out = Generator(1, runner=runner, method="bytes"), np.zeros((2, 3), np.float32)
    assert isinstance(generator.normal(), np.float32)
    assert isinstance(generator.integers(5), np.int64)
    assert generator.normal(0, 1, ()).shape == ()
    assert generator.normal([[0], [9]], [1, 2, 3]).shape == (2, 3)
    assert generator.random((0, 4), "bfloat16").shape == (0, 4)
    assert generator.random(out=out) is out
    assert out.all()


def test_the_default_method_gives_the_same_values_over_several_tiles():
    options = {"method": "auto", "target": "trn2", "lnc": 2}
    np.testing.assert_array_equal(draw("random", 1001, options=options), uniforms(oracle(1001, 3)))


def test_successive_draws_take_successive_whole_blocks():
    generator, words = Generator(3, 9, "reference"), oracle(24, 3, 9)
    np.testing.assert_array_equal(generator.random(5), uniforms(words[:5]))
    np.testing.assert_array_equal(generator.integers(2**32, size=3), words[9:14:2])
    np.testing.assert_array_equal(generator.random(8), uniforms(words[16:]))
    assert generator.state["offset"] == 24


def test_spawned_streams_are_all_different_and_uncorrelated():
    parent = Generator(3, runner="reference")
    family = [*parent.spawn(2), *parent.spawn(2), parent, *Generator(3, 1, "reference").spawn(1)]
    family += family[0].spawn(2)
    correlations = np.corrcoef([member.standard_normal(N) for member in family])
    assert np.abs(correlations - np.eye(len(family))).max() < 4 / np.sqrt(N)


def test_a_saved_state_goes_on_where_it_stood():
    generator = Generator(0, method="bytes")
    saved = json.loads((Path(__file__).parents[2] / "fixtures/generator-1.json").read_text())
    generator.state = saved
    assert generator.state == saved
    np.testing.assert_array_equal(generator.random(4), uniforms(oracle(4, 2**64 - 1, 7, 12)))
    twins = copy.deepcopy(generator), pickle.loads(pickle.dumps(generator))
    assert [twin.state for twin in twins] == [generator.state] * 2
    hashed = np.random.SeedSequence([2**32 - 1, 2**32 - 1, 7, 0]).spawn(3)[2]
    child = generator.spawn(1)[0].state
    assert [child["seed"], child["stream"]] == hashed.generate_state(2, np.uint64).tolist()
    with pytest.raises(ValueError, match="newer"):
        generator.state = {**saved, "version": 2}


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda g: g.random(3, np.float64), TypeError, "float32, bfloat16 or float16"),
        (lambda g: g.random(-1), ValueError, "size"),
        (lambda g: g.random(2.5), TypeError, "size"),
        (lambda g: g.random((2**20, 2**20)), ValueError, "number of values"),
        (lambda g: g.random(out=np.zeros(3)), TypeError, "out must be"),
        (lambda g: g.normal(0, -1), ValueError, "scale must not be negative"),
        (lambda g: g.normal(np.nan), ValueError, "loc must be finite"),
        (lambda g: g.normal([0, 1], 1, 3), ValueError, "do not broadcast"),
        (lambda g: g.uniform(2, 1), ValueError, "below low"),
        (lambda g: g.uniform(1.001, 1.002, dtype=BF16), ValueError, "no bfloat16 number"),
        (lambda g: g.uniform(-3e38, 3e38), ValueError, "high - low"),
        (lambda g: g.integers(0), ValueError, "below high"),
        (lambda g: g.integers(257, dtype="u1"), ValueError, "within uint8"),
        (lambda g: g.integers(2.5), TypeError, "must be an integer"),
        (lambda g: g.gamma(-1), ValueError, "shape must not be negative"),
        (lambda g: g.beta(1, 0), ValueError, "b must be above 0"),
        (lambda g: g.chisquare(0), ValueError, "df must be above 0"),
        (lambda g: g.poisson(1e9), ValueError, "lam must be at most"),
        (lambda g: g.choice(3, 4, replace=False), ValueError, "from the 3"),
        (lambda g: g.choice([], 1), ValueError, "from the 0"),
        (lambda g: g.choice(2, p=[0.5, 0.6]), ValueError, "sum to 1"),
        (lambda g: g.choice(3, p=[0.5, 0.5]), ValueError, "each of 3"),
        (lambda g: g.permutation(2.5), TypeError, "x must be an integer"),
        (lambda g: g.bernoulli(1.5), ValueError, "from 0 to 1"),
        (lambda g: g.truncated_normal(1, 1), ValueError, "below upper"),
        (lambda g: g.truncated_normal(31, 32), ValueError, "30 standard deviations"),
    ],
)
def test_a_bad_argument_is_named_and_takes_no_words(call, error, message):
    generator = Generator(0)
    with pytest.raises(error, match=message):
        call(generator)
    assert generator.state["offset"] == 0


def test_threads_that_share_a_generator_get_different_draws():
    shared, alone = wb.random.Generator(8), wb.random.Generator(8, runner="reference")
    with ThreadPoolExecutor(4) as pool:
        draws = set(pool.map(lambda _: shared.random(8).tobytes(), range(12)))
    assert draws == {alone.random(8).tobytes() for _ in range(12)}


@pytest.mark.parametrize("arguments", [(0, 1, 1000), (5, 2), (1000,)])
def test_numpys_habits_are_refused_with_a_pointer_to_the_generator(arguments):
    with pytest.raises(TypeError, match=r"wb\.random\.Generator"):
        wb.random.normal(*arguments)
    assert wb.estimate(wb.random.normal, 1000).total_ns > 0


EXTREMES = [
    *(("gamma", (shape, 3), stats.gamma(shape, scale=3)) for shape in (0.01, 0.5, 1, 7, 1e4)),
    *(("beta", ab, stats.beta(*ab)) for ab in [(0.01, 0.01), (0.5, 3), (1e4, 1e4), (1e4, 0.1)]),
    *(("poisson", (mean,), stats.poisson(mean)) for mean in (0.01, 4, 31.9, 32, 1e6)),
    ("chisquare", (3,), stats.chi2(3)),
    ("lognormal", (50, 0.01), stats.lognorm(0.01, scale=np.exp(50))),
    ("lognormal", (-1, 5), stats.lognorm(5, scale=np.exp(-1))),
    ("gumbel", (1, 2), stats.gumbel_r(1, 2)),
]
MIXED = {"gamma": [0.3, 50], "beta": [0.3, 50], "poisson": [2, 500], "lognormal": [0.5, 2]}


@pytest.mark.parametrize("case", range(len(EXTREMES)), ids=lambda at: str(EXTREMES[at][:2]))
def test_each_distribution_is_assessed_sound_and_agrees_with_its_reference(case):
    name, arguments, law = EXTREMES[case]
    values = draw(name, *arguments, N, options=LAUNCHES[1 + case % (len(LAUNCHES) - 1)])
    assert wb.random.assess(values, law).ok
    expected = draw(name, *arguments, N, options=LAUNCHES[0])
    assert values.dtype == expected.dtype
    assert np.isclose(values, expected, rtol=1e-4, atol=1e-37).mean() > 0.999


@pytest.mark.parametrize("name", MIXED)
def test_a_value_depends_only_on_its_place_and_its_own_parameters(name):
    first = () if name == "poisson" else (2,)
    mixed = draw(name, *first, MIXED[name], (35, 2))
    for column, own in enumerate(MIXED[name]):
        np.testing.assert_array_equal(mixed[:, column], draw(name, *first, own, 99)[column:70:2])


@pytest.mark.usefixtures("planted")
def test_the_extreme_words_give_finite_values_and_exact_gumbel_tails():
    expected = stats.gumbel_r.ppf((ENDS + 0.5) / 2**32)
    np.testing.assert_allclose(draw("gumbel", 0, 1, 1024)[:8], expected, atol=4e-6)
    assert (draw("gamma", 0, 1, 64) == 0).all()
    assert (draw("poisson", 0, 64) == 0).all()
    assert np.isfinite([draw("gamma", 1e-40, 1, 64), draw("beta", 1e-40, 1e38, 64)]).all()


def test_permutations_sort_the_streams_keys():
    order = np.argsort(oracle(14, 3).view(np.uint64))
    np.testing.assert_array_equal(draw("permutation", 7), order)
    items = np.arange(14).reshape(2, 7)
    np.testing.assert_array_equal(draw("permutation", items, axis=1), items[:, order])
    assert draw("permutation", []).shape == (0,)


def test_choices_have_their_chances():
    generator, p = Generator(3, runner="reference"), np.array([0.5, 0, 0.3, 0.2])
    counts = np.bincount(generator.choice(4, N, p=p))
    assert counts[1] == 0
    assert stats.chisquare(counts[p > 0], N * p[p > 0]).pvalue > 0.01
    pairs = np.array([generator.choice(4, 2, replace=False, p=p) for _ in range(1000)])
    assert stats.binomtest(int((pairs == [0, 2]).all(1).sum()), 1000, 0.5 * 0.6).pvalue > 0.01
    assert sorted(generator.choice(["a", "b", "c"], 3, replace=False)) == ["a", "b", "c"]
    assert generator.choice(np.eye(3), (2, 5)).shape == (2, 5, 3)
    assert isinstance(generator.choice(10**12), np.int64)


def test_a_latin_hypercube_has_a_point_in_each_part_of_each_axis():
    points = draw("latin_hypercube", 1000, 3)
    parts = np.floor(points.astype(float) * 1000)
    assert (points.dtype, np.sort(parts, 0).T.tolist()) == (np.float32, [list(range(1000))] * 3)
    assert np.abs(np.corrcoef(points.T) - np.eye(3)).max() < 0.13


def test_out_may_be_a_torch_tensor():
    torch = pytest.importorskip("torch")
    out = torch.zeros(5, 3, dtype=torch.bfloat16, requires_grad=True)
    assert draw("standard_normal", dtype=torch.bfloat16, out=out) is out
    assert out.tolist() == draw("standard_normal", (5, 3), BF16).tolist()
