import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import workbench as wb
from tests.emulator.frontends.nki.launching import clean, codes, fatal, on_hbm, on_tiles, randoms

import nki.isa as nisa
import nki.language as nl

X = randoms(8, 24)
Y = randoms(8, 24, seed=1).round()
POSITIVE = np.abs(X) + np.float32(0.1)
WORDS = np.random.default_rng(0).integers(0, 2**32, (2, 8, 24), np.uint32)
EDGES = [0, 0.5, 1.5, 2.5, 3, 1e-30, 2**23 - 0.5, 2**23 + 1, 2**24 + 2, 3e38, np.inf]
WIDE = np.array([[*EDGES, *X[0] * 100], [*np.negative(EDGES), *X[1]]], np.float32)


def slope(function):
    return lambda x: (function(x + 1e-6) - function(x - 1e-6)) / 2e-6


def gelu(x):
    return x * stats.norm.cdf(x)


def gelu_by_sigmoid(x):
    return x * special.expit(1.702 * x)


def silu(x):
    return x * special.expit(x)


UNARY = [
    (nl.abs, np.abs, X),
    (nl.negative, np.negative, X),
    (nl.sign, np.sign, Y),
    (nl.square, np.square, X),
    (nl.sqrt, np.sqrt, POSITIVE),
    (nl.rsqrt, lambda x: x**-0.5, POSITIVE),
    (nl.reciprocal, np.reciprocal, X),
    (nl.exp, np.exp, X),
    (nl.log, np.log, POSITIVE),
    (nl.log1p, np.log1p, POSITIVE),
    (nl.sin, np.sin, X * 5000),
    (nl.cos, np.cos, X * 5000),
    (nl.tan, np.tan, X * 3),
    (nl.arctan, np.arctan, X * 0.75),
    (nl.tanh, np.tanh, X),
    (nl.erf, special.erf, X),
    (nl.erf_dx, slope(special.erf), X),
    (nl.relu, lambda x: np.maximum(x, 0), X),
    (nl.sigmoid, special.expit, X),
    (nl.silu, silu, X),
    (nl.silu_dx, slope(silu), X),
    (nl.softplus, lambda x: np.logaddexp(0, x), X),
    (nl.mish, lambda x: x * np.tanh(np.logaddexp(0, x)), X),
    (nl.gelu, gelu, X),
    (nl.gelu_dx, slope(gelu), X),
    (nl.gelu_apprx_sigmoid, gelu_by_sigmoid, X),
    (nl.gelu_apprx_sigmoid_dx, slope(gelu_by_sigmoid), X),
    (nl.gelu_apprx_tanh, lambda x: x / 2 * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x**3))), X),
    (nl.logical_not, np.logical_not, (X > 0).astype(np.uint8)),
    (nl.logical_not, np.logical_not, (X > 0).astype(np.float32)),
]

BINARY = [
    (nl.add, np.add),
    (nl.subtract, np.subtract),
    (nl.multiply, np.multiply),
    (nl.maximum, np.maximum),
    (nl.minimum, np.minimum),
    (nl.equal, np.equal),
    (nl.not_equal, np.not_equal),
    (nl.less, np.less),
    (nl.less_equal, np.less_equal),
    (nl.greater, np.greater),
    (nl.greater_equal, np.greater_equal),
    (nl.logical_and, np.logical_and),
    (nl.logical_or, np.logical_or),
    (nl.logical_xor, np.logical_xor),
]


def name_of(value):
    return getattr(value, "__name__", "")


@pytest.mark.parametrize(("function", "expected", "x"), UNARY, ids=name_of)
def test_a_function_of_one_tile(function, expected, x):
    result = clean(on_tiles(function, x))
    assert result.dtype == x.dtype
    assert_allclose(result, expected(x.astype(np.float64)), rtol=1e-4, atol=2e-6)


@pytest.mark.parametrize(
    ("function", "expected"), [(nl.floor, np.floor), (nl.ceil, np.ceil), (nl.trunc, np.trunc)]
)
def test_rounding_is_exact_for_every_size(function, expected):
    assert_array_equal(clean(on_tiles(function, WIDE)), expected(WIDE))


@pytest.mark.parametrize(("function", "expected"), BINARY, ids=name_of)
def test_a_function_of_two_operands(function, expected):
    x, column = X.round(), Y[:, :1]
    assert_array_equal(clean(on_tiles(function, x, Y)), expected(x, Y))
    assert_array_equal(clean(on_tiles(function, x, column)), expected(x, column))
    assert_array_equal(clean(on_tiles(function, column, x)), expected(column, x))
    assert_array_equal(clean(on_tiles(lambda t: function(t, 1.0), x)), expected(x, 1))
    assert_array_equal(clean(on_tiles(lambda t: function(1.0, t), x)), expected(1, x))


@pytest.mark.parametrize(("function", "wins"), [(nl.abs_max, np.greater), (nl.abs_min, np.less)])
def test_comparing_by_size_keeps_the_sign(function, wins):
    column = Y[:, :1]
    expected = np.where(wins(np.abs(X), np.abs(column)), X, column)
    assert_array_equal(clean(on_tiles(function, X, column)), expected)


@pytest.mark.parametrize(
    ("function", "expected", "y"),
    [
        (nl.bitwise_and, np.bitwise_and, WORDS[1]),
        (nl.bitwise_or, np.bitwise_or, WORDS[1]),
        (nl.bitwise_xor, np.bitwise_xor, WORDS[1]),
        (nl.left_shift, np.left_shift, WORDS[1] % 32),
        (nl.right_shift, np.right_shift, WORDS[1] % 32),
    ],
)
def test_bitwise_functions_keep_all_32_bits(function, expected, y):
    assert_array_equal(clean(on_tiles(function, WORDS[0], y)), expected(WORDS[0], y))
    assert_array_equal(clean(on_tiles(lambda t: function(t, 5), WORDS[0])), expected(WORDS[0], 5))


def test_invert_and_power():
    assert_array_equal(clean(on_tiles(nl.invert, WORDS[0])), ~WORDS[0])
    assert_allclose(clean(on_tiles(nl.power, POSITIVE, X)), POSITIVE**X, rtol=1e-6)


@pytest.mark.parametrize(
    ("function", "expected", "x", "y"),
    [
        (nl.divide, np.divide, X, POSITIVE),
        (nl.mod, np.mod, X, POSITIVE),
        (nl.fmod, np.fmod, X, POSITIVE),
        (nl.multiply, np.multiply, randoms(128, 1), randoms(1, 128)),
        (nl.add, np.add, X, Y[:1]),
        (nl.add, np.add, WORDS[0] >> 12, WORDS[1, :, :1] >> 12),
        (lambda x, _: nl.power(x, 2.0), lambda x, _: x * x, POSITIVE, X),
    ],
)
def test_what_simulates_but_does_not_compile(function, expected, x, y):
    run = on_tiles(function, x, y)
    assert codes(run) == ["wont-compile"]
    assert_allclose(run.output, expected(x, y), rtol=1e-6)


@pytest.mark.parametrize("columns", [1, 4])
def test_an_integer_column_operand_points_to_tensor_tensor(columns):
    def corrected(x, y):
        nisa.tensor_tensor(x, x, y.broadcast(1, columns), nl.add)
        return x

    x, y = np.full((128, columns), 5, np.uint32), np.full((128, 1), 2, np.uint32)
    (finding,) = on_tiles(nl.add, x, y).findings
    assert finding.code == "wont-compile"
    assert "nl.add" in finding.message and "tensor_tensor" in finding.message
    assert_array_equal(clean(on_tiles(corrected, x, y)), x + y)


def test_copy_between_signs_saturates_where_a_view_keeps_the_bits():
    x = np.array([[0xD2511F53]], np.uint32)
    run = on_tiles(lambda t: nl.copy(t, dtype=nl.int32), x)
    assert (run.output.item(), codes(run)) == (0x7FFFFFFF, ["saturating-cast"])
    assert ".view(" in run.findings[0].message
    assert clean(on_tiles(lambda t: nl.copy(t.view(nl.int32)), x)) == x.view(np.int32)


@pytest.mark.parametrize("version", ["0.3", "0.4", "0.5", "0.6", "0.7"])
def test_copy_is_exact_from_nki_0_6(version):
    run = on_tiles(nl.copy, np.array([[2**24 + 1]], np.int32), nki_version=version, target="trn1")
    exact = version >= "0.6"
    assert (run.output.item(), codes(run)) == (2**24 + exact, [] if exact else ["inexact-integer"])


def test_log_is_a_warning_on_trn1_only():
    (finding,) = on_tiles(nl.log, POSITIVE, target="trn1").findings
    assert (finding.code, finding.severity) == ("NCC_IBIR605", "warning")
    clean(on_tiles(nl.log, POSITIVE, target="trn2"))


@pytest.mark.parametrize("target", ["trn1", "trn2"])
@pytest.mark.parametrize("version", ["0.3", "0.7"])
def test_functions_of_several_instructions_suit_every_target(target, version):
    def body(t):
        return nl.add(nl.rsqrt(nl.softmax(nl.trunc(t))), nl.sin(t))

    run = on_tiles(body, np.full((2, 4), 9, np.float32), target=target, nki_version=version)
    assert_allclose(clean(run), 2.412, atol=1e-3)
    assert run.timeline.total_ns > 0


@pytest.mark.parametrize(
    ("function", "expected"),
    [(nl.sum, np.sum), (nl.prod, np.prod), (nl.max, np.max), (nl.min, np.min), (nl.mean, np.mean)],
)
@pytest.mark.parametrize("axis", [-1, (1, 2)])
@pytest.mark.parametrize("keepdims", [False, True])
def test_a_reduction(function, expected, axis, keepdims):
    x = X.reshape(8, 4, 6)
    wanted = expected(x, axis, keepdims=keepdims)
    run = on_tiles(lambda t: function(t, axis, keepdims=keepdims), x)
    assert [f.rule for f in run.findings] == ["reduction-to-one-dimension"] * (wanted.ndim == 1)
    result = run.output
    assert_allclose(result, wanted[:, None] if wanted.ndim == 1 else wanted, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("axis", [2, (1, 2)])
def test_statistics(axis):
    x = X.reshape(8, 4, 6)
    assert_allclose(clean(on_tiles(lambda t: nl.var(t, axis), x)), x.var(axis, keepdims=True), 1e-5)
    softmax = clean(on_tiles(lambda t: nl.softmax(t, axis), x + 200))
    assert_allclose(softmax, special.softmax(x + 200, axis), 1e-5)


def test_other_reductions():
    assert_array_equal(clean(on_tiles(lambda t: nl.all(t, 1), Y[:, :3]))[:, 0], Y[:, :3].all(1))
    assert_allclose(clean(on_tiles(lambda t: nl.mean(t, 0), X))[0], X.mean(0), atol=1e-6)
    expected = X / np.sqrt((X * X).mean(1, keepdims=True) + 1e-6) * Y
    assert_allclose(clean(on_tiles(lambda x, w: nl.rms_norm(x, w, 1, 24), X, Y)), expected, 1e-5)
    assert "last free dimensions" in fatal(on_tiles, lambda t: nl.prod(t, 0), X).message


def test_where():
    assert_array_equal(clean(on_tiles(nl.where, Y, X, POSITIVE)), np.where(Y, X, POSITIVE))
    assert_array_equal(clean(on_tiles(lambda c, x: nl.where(c, 2, x), Y, X)), np.where(Y, 2, X))


def test_matrices():
    result = clean(on_tiles(lambda x, y: nl.matmul(x, y, transpose_x=True), X, Y))
    assert_allclose(result, X.T @ Y, atol=1e-5)
    run = on_tiles(nl.matmul, X, Y.T, nki_version="0.7")
    assert [finding.severity for finding in run.findings] == ["warning"]
    assert_allclose(run.output, X @ Y.T, atol=1e-5)
    assert_array_equal(clean(on_tiles(nl.transpose, X)), X.T)
    halves = clean(on_hbm(lambda x: nl.load_transpose2d(x, nl.float16), X))
    assert_array_equal(halves, X.T.astype(np.float16), strict=True)


@pytest.mark.parametrize("x", [X[:1], X[:, :1], X[:1, :1], X])
def test_broadcast_to(x):
    result = clean(on_tiles(lambda t: nl.broadcast_to(t, (8, 24)), x))
    assert_array_equal(result, np.broadcast_to(x, (8, 24)))


def test_gather_flattened():
    indices = WORDS[0, :, :5] % 24
    result = clean(on_tiles(nl.gather_flattened, X.reshape(8, 4, 6), indices))
    assert_array_equal(result, np.take_along_axis(X, indices, 1))


def test_dropout_zeroes_its_share():
    result = clean(on_tiles(lambda t: nl.dropout(t, 0.25), np.ones((128, 64), np.float32)))
    assert set(result.flat) == {0, 1}
    assert result.mean() == pytest.approx(0.75, abs=0.02)


def test_store_refuses_psum_once():
    def kernel(x):
        nl.store(x, nl.zeros(x.shape, nl.float32, nl.psum))
        return x

    (finding,) = wb.run(kernel, X.copy()).findings
    assert "tensor_copy" in finding.message


def test_misuse_is_explained():
    assert "nl.load" in on_hbm(nl.exp, X).findings[0].message
    assert "must be a tensor" in fatal(on_hbm, lambda: nl.add(1.0, 2.0)).message
    assert "must match" in fatal(on_tiles, nl.add, X, Y[:, :5]).message
    assert "op of an instruction" in fatal(on_tiles, nl.prelu, X).message
