"""The built-in kernels on AWS's runners, against oracles that share no code with them."""

import ml_dtypes
import numpy as np
import pytest
import randomgen
from scipy import stats

import workbench as wb
from workbench.kernels import rng as kernel_rng

import nki.isa as nisa
import nki.language as nl

SEED, STREAM = 0xFEDCBA9876543210, 5


def output_of(run, runner):
    assert run.runner == runner
    assert (run.measured is not None and run.measured.device_ns > 0) == (runner == "hardware")
    return run.output


def words(count, generator=randomgen.Philox):
    source = generator(key=SEED, counter=(STREAM << 64) - 1, number=4, width=32)
    return source.random_raw(count).astype(np.uint32)


@pytest.mark.parametrize("method", ["limbs8", "limbs11", "gpsimd"])
def test_multiplication(runner, method):
    a, b = np.append(words(1998), np.uint32([2**32 - 1] * 2)).reshape(-1, 2).T
    high, low = output_of(wb.random.mulhilo32(a, b, method, runner=runner), runner)
    np.testing.assert_array_equal(high.astype(np.uint64) << 32 | low, a.astype(np.uint64) * b)


def test_random123s_known_answer(runner):
    counter = np.uint32([[0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344]])
    run = wb.random.philox4x32(counter, np.uint32([[0xA4093822, 0x299F31D0]]), runner=runner)
    assert output_of(run, runner).tolist() == [[0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1]]


@pytest.mark.parametrize(
    ("name", "oracle"), [("philox", randomgen.Philox), ("threefry", randomgen.ThreeFry)]
)
def test_words(runner, name, oracle):
    run = wb.random.bits(5000, seed=SEED, stream=STREAM, offset=3, generator=name, runner=runner)
    np.testing.assert_array_equal(output_of(run, runner), words(5003, oracle)[3:])


def test_uniforms(runner):
    run = wb.random.uniform(5000, seed=SEED, stream=STREAM, runner=runner)
    np.testing.assert_array_equal(output_of(run, runner), (words(5000) >> 8) * 2.0**-24)


def test_normals(runner):
    first, second = words(5000).reshape(-1, 2).T
    u = first.astype(np.float32) * np.float32(2**-32) + np.float32(2**-33)
    radius, angle = np.sqrt(-2 * np.log(u.astype(float))), 2 * np.pi * (second >> 8) * 2.0**-24
    expected = np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=1).ravel()
    run = wb.random.normal(5000, seed=SEED, stream=STREAM, runner=runner)
    # Wide enough for the error that the Scalar engine's log is reported to have near 1.
    np.testing.assert_allclose(output_of(run, runner), expected, rtol=1e-3, atol=1e-4)


def dropout(x, state):
    tile = nl.ndarray(x.shape, x.dtype, buffer=nl.sbuf)
    nisa.dma_copy(tile, x)
    kernel_rng.dropout(tile, tile, kernel_rng.load(state), 0.5, 0)
    out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
    nisa.dma_copy(out, tile)
    return out


def test_a_dropout_mask(runner):
    x = np.arange(1, 128 * 64 + 1, dtype=np.float32).reshape(128, 64)
    run = wb.run(dropout, x, wb.random.state(SEED, STREAM), runner=runner)
    kept = words(x.size).reshape(x.shape) >= 2**31
    np.testing.assert_array_equal(output_of(run, runner), 2 * x * kept)


def gumbels_and_rounded(x, state):
    tile, gen = nl.ndarray(x.shape, x.dtype, buffer=nl.sbuf), kernel_rng.load(state)
    narrow = nl.ndarray(x.shape, nl.bfloat16, buffer=nl.sbuf)
    nisa.dma_copy(tile, x)
    kernel_rng.round(narrow, tile, gen, 0)
    kernel_rng.gumbel(tile, gen, 0)
    gumbels = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
    rounded = nl.ndarray(x.shape, nl.bfloat16, buffer=nl.shared_hbm)
    nisa.dma_copy(gumbels, tile)
    nisa.dma_copy(rounded, narrow)
    return gumbels, rounded


def test_gumbels_and_stochastic_rounding_in_a_kernel(runner):
    x = np.full((128, 64), 1 + 2.0**-9, np.float32)  # a quarter of the way to the next bfloat16
    run = wb.run(gumbels_and_rounded, x, wb.random.state(SEED, STREAM), runner=runner)
    gumbels, rounded = output_of(run, runner)
    goes_up = words(x.size).reshape(x.shape) < 2**30
    np.testing.assert_array_equal(rounded.astype(np.float32), 1 + goes_up * 2.0**-7)
    assert stats.kstest(gumbels.ravel(), stats.gumbel_r.cdf).pvalue > 1e-3


@pytest.mark.parametrize(
    ("name", "oracle", "error"), [("sobol", stats.qmc.Sobol, 0), ("halton", stats.qmc.Halton, 2e-7)]
)
def test_sequences(runner, name, oracle, error):
    run = getattr(wb.random, name)(256, 5, runner=runner)
    expected = oracle(5, scramble=False).random(256)
    np.testing.assert_allclose(output_of(run, runner), expected, rtol=0, atol=error)


def test_orders_and_strata(runner):
    generator = wb.random.Generator(SEED, runner=runner)
    order = generator.permutation(500)
    assert sorted(order) == list(range(500)) != list(order)
    assert set(generator.choice(3, 200, p=[0.5, 0, 0.5])) == {0, 2}
    strata = np.sort(np.floor(generator.latin_hypercube(64, 3) * 64), axis=0)
    assert (np.arange(64) == strata.T).all() and generator.last_run.runner == runner


@pytest.mark.parametrize(
    ("name", "arguments", "law"),
    [
        ("gamma", (0.5, 1), stats.gamma(0.5)),
        ("beta", (2, 3), stats.beta(2, 3)),
        ("chisquare", (3,), stats.chi2(3)),
        ("lognormal", (0, 1), stats.lognorm(1)),
        ("poisson", (4,), stats.poisson(4)),
        ("gumbel", (0, 1), stats.gumbel_r()),
    ],
)
def test_distributions(runner, name, arguments, law):
    generator = wb.random.Generator(SEED, runner=runner)
    getattr(generator, name)(*arguments, 5000)
    assert wb.random.assess(output_of(generator.last_run, runner), law).ok


@pytest.mark.parametrize("method", ["batched", "onehot", "blocked", "sorted"])
def test_segment_sum(runner, method):
    rng = np.random.default_rng(0)
    values, indices = rng.integers(-8, 9, 700).astype(np.float32), rng.integers(0, 300, 700)
    run = wb.reduce.segment_sum(values, indices, 300, method=method, runner=runner)
    np.testing.assert_array_equal(output_of(run, runner), np.bincount(indices, values, 300))


def test_sums_with_indices_for_each_row(runner):
    rng = np.random.default_rng(0)
    values, indices = np.float32(rng.integers(-8, 9, (5, 200))), rng.integers(0, 30, (5, 200))
    expected = [np.bincount(own, row, 30) for own, row in zip(indices, values, strict=True)]
    run = wb.reduce.segment_sum(values, indices, 30, runner=runner)
    np.testing.assert_array_equal(output_of(run, runner), expected)


@pytest.mark.parametrize("method", ["onehot", "sorted"])
@pytest.mark.parametrize(("name", "empty"), [("max", -np.inf), ("min", np.inf), ("mean", 0)])
def test_other_reductions_keep_a_nan_in_its_bin(runner, name, empty, method):
    values, indices = np.arange(700, dtype=np.float32), np.arange(700) % 30
    values[3] = np.nan
    expected = [*(getattr(values[indices == each], name)() for each in range(30)), empty]
    run = getattr(wb.reduce, f"segment_{name}")(values, indices, 31, method, runner=runner)
    np.testing.assert_allclose(output_of(run, runner), expected, rtol=1e-6 * (name == "mean"))


@pytest.mark.parametrize("taken", [False, True])
def test_a_sum_over_sorted_edges(runner, taken):
    rng = np.random.default_rng(0)
    nodes, sources = np.float32(rng.integers(-8, 9, (300, 16))), rng.integers(0, 300, 900)
    targets, expected = np.sort(rng.integers(0, 300, 900)), np.zeros_like(nodes)
    np.add.at(expected, targets, nodes[sources])
    values, take = (nodes, sources) if taken else (nodes[sources], None)
    options = {"axis": 0, "take": take, "indices_are_sorted": True, "runner": runner}
    run = wb.reduce.segment_sum(values, targets, 300, wb.reduce.Presorted(), **options)
    np.testing.assert_array_equal(output_of(run, runner), expected)


def test_the_gradient_of_a_sum_is_a_gather(runner):
    torch = pytest.importorskip("torch")
    values, indices = torch.ones(300, 4, requires_grad=True), np.arange(300) % 7
    sums = output_of(wb.reduce.segment_sum(values, indices, 7, axis=0, runner=runner), runner)
    sums.backward(gradient := torch.arange(28.0).reshape(7, 4))
    np.testing.assert_array_equal(values.grad, gradient[indices])


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_gemm_with_an_epilogue(runner, dtype):
    rng = np.random.default_rng(0)
    a, b, bias = (rng.integers(-3, 4, shape) for shape in ((130, 200), (200, 520), 520))
    epilogue = [{"op": "bias", "bias": bias.astype(np.float32)}, {"op": "relu"}]
    run = wb.gemm(a.astype(dtype), b.astype(dtype), epilogue, dtype=np.float32, runner=runner)
    np.testing.assert_array_equal(output_of(run, runner), np.maximum(a @ b + bias, 0))


@pytest.mark.parametrize(
    ("check", "name", "arguments"),
    [
        (test_normals, "hardware", ()),
        (test_a_dropout_mask, "hardware", ()),
        (test_segment_sum, "simulator", ("blocked",)),
        (test_a_sum_over_sorted_edges, "simulator", (True,)),
        (test_gemm_with_an_epilogue, "simulator", (ml_dtypes.bfloat16,)),
    ],
)
def test_each_suite_reaches_the_stand_in_sdk(machine, check, name, arguments):
    machine.use_whole_api()
    check(name, *arguments)
    assert machine.records("launches")[0]["mode"] == name
