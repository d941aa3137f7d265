"""Each function of the legacy `nl`, and each operator, against NumPy."""

import math
import operator

import ml_dtypes
import numpy as np
import pytest

import workbench as wb
from tests.emulator.frontends.legacy.running import (
    BITS,
    COLUMN,
    POSITIVE,
    SHIFTS,
    X,
    Y,
    assert_near,
    clean_output,
    computed,
    ops_of,
    run_on_tiles,
    stored,
)

import neuronxcc.nki.language as nl

erf = np.vectorize(math.erf)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def normal_density(x):
    return np.exp(-(x**2) / 2) / math.sqrt(2 * math.pi)


AS_IN_NUMPY = "abs square sign sqrt exp log arctan tanh floor ceil trunc sin cos tan negative"
UNARY = {
    **{name: getattr(np, name) for name in [*AS_IN_NUMPY.split(), "reciprocal", "copy"]},
    "rsqrt": lambda x: x**-0.5,
    "relu": lambda x: np.maximum(x, 0),
    "erf": erf,
    "erf_dx": lambda x: 2 / math.sqrt(math.pi) * np.exp(-(x**2)),
    "sigmoid": sigmoid,
    "silu": lambda x: x * sigmoid(x),
    "silu_dx": lambda x: sigmoid(x) * (1 + x * (1 - sigmoid(x))),
    "softplus": lambda x: np.log1p(np.exp(x)),
    "mish": lambda x: x * np.tanh(np.log1p(np.exp(x))),
    "gelu": lambda x: x * (1 + erf(x / math.sqrt(2))) / 2,
    "gelu_dx": lambda x: (1 + erf(x / math.sqrt(2))) / 2 + x * normal_density(x),
    "gelu_apprx_sigmoid": lambda x: x * sigmoid(1.702 * x),
    "gelu_apprx_tanh": lambda x: x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x**3))) / 2,
}
ARITHMETIC = ["add", "subtract", "multiply", "divide", "power", "mod", "fmod", "maximum", "minimum"]
TESTS = ["equal", "not_equal", "less", "less_equal", "greater", "greater_equal"]
LOGICAL = ["logical_and", "logical_or", "logical_xor"]
BITWISE = ["bitwise_and", "bitwise_or", "bitwise_xor", "left_shift", "right_shift"]


@pytest.mark.parametrize("name", UNARY)
def test_a_function_of_one_tile(name):
    x = POSITIVE if name in ("sqrt", "rsqrt", "log", "reciprocal") else X * np.float32(0.7)
    assert_near(computed(getattr(nl, name), x), UNARY[name](x.astype(np.float64)))


@pytest.mark.parametrize("name", ARITHMETIC + TESTS + LOGICAL)
def test_a_function_of_two_operands_broadcasts_as_numpy_does(name):
    function, x, y = getattr(nl, name), np.ceil(POSITIVE), np.ceil(np.abs(Y)) + 1
    if name in LOGICAL:
        x, y = x - 1, y - 2
    pairs = [(x, y), (x, y[:, :1]), (x[:, :1], y), (x, y[:1]), (x[:, :1], y[:1]), (x, y[:1, :1])]
    for pair in pairs:
        assert_near(computed(function, *pair), getattr(np, name)(*pair))
    assert_near(computed(lambda t: function(t, 2.0), x), getattr(np, name)(x, 2.0))
    assert_near(computed(lambda t: function(2.0, t), x), getattr(np, name)(2.0, x))
    assert computed(function, x, y).dtype == (np.float32 if name in ARITHMETIC else np.bool_)


@pytest.mark.parametrize("name", BITWISE)
def test_a_bitwise_function(name):
    function, expected = getattr(nl, name), getattr(np, name)
    np.testing.assert_array_equal(computed(function, BITS, SHIFTS), expected(BITS, SHIFTS))
    np.testing.assert_array_equal(computed(lambda t: function(t, 3), BITS), expected(BITS, 3))


def test_inverting():
    np.testing.assert_array_equal(computed(nl.invert, BITS), ~BITS)
    np.testing.assert_array_equal(computed(nl.logical_not, SHIFTS), SHIFTS == 0)
    np.testing.assert_array_equal(computed(lambda t: nl.logical_not(t > 0), X), X <= 0)


@pytest.mark.parametrize(
    "name",
    [
        "add",
        "sub",
        "mul",
        "truediv",
        "mod",
        "pow",
        "floordiv",
        "lt",
        "le",
        "gt",
        "ge",
        "eq",
        "ne",
        "and_",
        "or_",
        "xor",
        "lshift",
        "rshift",
    ],
)
def test_an_operator_and_its_in_place_form(name):
    is_bitwise = name in ("and_", "or_", "xor", "lshift", "rshift")
    x, y = (BITS, SHIFTS) if is_bitwise else (POSITIVE, np.abs(Y) + 0.5)
    apply = getattr(operator, name)
    assert_near(computed(apply, x, y), apply(x, y))
    assert_near(computed(lambda t: apply(3, t), y), apply(3, y))
    assert_near(computed(lambda t: apply(y.dtype.type(3), t), y), apply(3, y))
    if update := getattr(operator, f"i{name.rstrip('_')}", None):

        def through_an_alias(tile, other):
            update(tile[...], other)
            return tile

        assert_near(computed(through_an_alias, x, y), apply(x, y))


def test_unary_operators_and_numpys_functions_work_on_tiles():
    assert_near(computed(lambda t: np.exp(-abs(t)), X), np.exp(-abs(X)))
    assert_near(computed(operator.matmul, X, Y.T), X @ Y.T)


@pytest.mark.parametrize(
    ("first", "second", "promoted"),
    [
        (np.int32, np.float16, np.float16),
        (np.float32, nl.bfloat16, np.float32),
        (np.float16, nl.bfloat16, np.float32),
        (nl.float8_e4m3, np.float16, np.float16),
        (nl.float8_e4m3, nl.float8_e5m2, nl.bfloat16),
        (np.uint16, nl.tfloat32, nl.tfloat32),
        (np.float32, nl.tfloat32, np.float32),
        (np.uint8, np.uint16, np.uint16),
        (np.int8, np.uint8, np.int16),
        (np.int8, np.uint16, np.int32),
        (np.int32, np.uint32, np.float32),
        (np.int8, 2, np.int32),
        (np.float16, 1.2, np.float32),
        (np.float16, np.float16(2), np.float16),
    ],
    ids=str,
)
def test_dtypes_are_promoted_as_the_reference_says(first, second, promoted):
    def add():
        other = second if np.isscalar(second) else nl.ones((4, 4), second)
        total = nl.add(nl.ones((4, 4), first), other)
        assert total.dtype == promoted
        assert nl.add(total, other, dtype=nl.int16).dtype == nl.int16
        return total

    expected = 1 + (second if np.isscalar(second) else 1)
    assert_near(computed(add), np.full((4, 4), expected))


@pytest.mark.parametrize("name", ["sum", "prod", "max", "min", "mean", "var", "all"])
def test_a_reduction(name):
    x = (np.floor(X) if name == "all" else X).reshape(32, 4, 4)
    function, expected = getattr(nl, name), getattr(np, name)
    assert_near(computed(lambda t: function(t, axis=2), x), expected(x, 2))
    assert_near(computed(lambda t: function(t, axis=[1]), x), expected(x, 1))
    assert_near(computed(lambda t: function(t, axis=(1, -1)), x), expected(x, (1, 2))[:, None])
    if name not in ("all", "var"):
        kept = computed(lambda t: function(t, [1, 2], keepdims=True), x)
        assert_near(kept, expected(x, (1, 2), keepdims=True))


@pytest.mark.parametrize("name", ["sum", "max", "mean", "var"])
def test_a_masked_reduction_takes_only_what_the_mask_leaves(name):
    def reduce(tile):
        i_p, i_f = nl.mgrid[0:32, 0:16]
        return getattr(nl, name)(tile, 1, mask=(i_p < 20) & (i_f >= 3))[:20]

    assert_near(computed(reduce, X), getattr(np, name)(X[:20, 3:], 1, keepdims=True))


def test_softmax_and_rms_norm():
    assert_near(computed(lambda t: nl.softmax(t, 1), X), np.exp(X) / np.exp(X).sum(1)[:, None])
    expected = X / np.sqrt(np.mean(X**2, 1, keepdims=True) + 0.01) * Y[:1]
    assert_near(computed(lambda t, w: nl.rms_norm(t, w, 1, 16, 0.01), X, Y[:1]), expected)


def test_where_takes_tiles_numbers_and_masks():
    assert_near(computed(lambda x, y: nl.where(x > 0, x, y), X, COLUMN), np.where(X > 0, X, COLUMN))

    def in_place(tile):
        i_p, i_f = nl.mgrid[0:32, 0:16]
        tile[...] = nl.where(i_f <= i_p, tile, -1.0)
        return tile

    assert_near(computed(in_place, X), np.where(np.tri(32, 16), X, -1))


@pytest.mark.parametrize("target", ["trn1", "trn2"])
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_transposes_and_products(target, dtype):
    x, y = X.astype(dtype), Y.astype(dtype)
    wide_x, wide_y = x.astype(np.float32), y.astype(np.float32)
    assert_near(computed(nl.transpose, x, target=target), wide_x.T)
    assert_near(computed(nl.matmul, x, y.T, target=target), wide_x @ wide_y.T)
    turned = computed(lambda a, b: nl.matmul(a, b, transpose_x=True), x, y, target=target)
    assert_near(turned, wide_x.T @ wide_y)
    loaded = wb.run(lambda t: stored(nl.load_transpose2d(t, dtype=nl.float32)), x, target=target)
    assert_near(clean_output(loaded), wide_x.T)


def test_views_and_methods():
    def views(tile):
        assert (tile.ndim, tile.itemsize, tile.size, len(tile)) == (2, 4, 512, 32)
        return (
            tile.assert_shape((32, 16)).reshape((32, -1, 8)),
            tile.view(nl.uint16),
            tile.astype(nl.float16),
            tile.expand_dims(2),
            nl.expand_dims(tile, (1, 3)),
            tile[:, 3].broadcast_to((32, 5)),
            nl.broadcast_to(tile[0], shape=(8, 16)),
        )

    expected = (
        X.reshape(32, 2, 8),
        X.view(np.uint16),
        X.astype(np.float16),
        X[:, :, None],
        X[:, None, :, None],
        X[:, [3] * 5],
        X[[0] * 8],
    )
    for actual, wanted in zip(computed(views, X), expected, strict=True):
        np.testing.assert_array_equal(actual, wanted, strict=True)


def test_new_tensors():
    def create(tile):
        filled = nl.empty_like(tile)
        filled[...] = 7
        return (
            filled,
            nl.zeros_like(tile, nl.int8),
            nl.ones((2, 3), nl.bfloat16),
            nl.full((2, 3), 1.5, nl.float32, buffer=nl.psum),
            nl.load(nl.shared_constant(Y, dtype=nl.float16)),
            nl.load(nl.shared_identity_matrix(4)),
        )

    expected = (
        np.full_like(X, 7),
        np.zeros(X.shape, np.int8),
        np.ones((2, 3), ml_dtypes.bfloat16),
        np.full((2, 3), 1.5, np.float32),
        Y.astype(np.float16),
        np.eye(4, dtype=np.uint8),
    )
    for actual, wanted in zip(computed(create, X), expected, strict=True):
        np.testing.assert_array_equal(actual, wanted, strict=True)


def test_random_values_follow_their_seed():
    def draw(seed):
        nl.random_seed(seed)
        return nl.rand((64, 64)), nl.dropout(nl.ones((64, 64), nl.float32), 0.25)

    uniform, kept = computed(lambda: draw(1))
    assert 0 <= uniform.min() < uniform.max() < 1 and abs(uniform.mean() - 0.5) < 0.03
    assert set(np.unique(kept)) == {0, 1} and abs(kept.mean() - 0.75) < 0.03
    np.testing.assert_array_equal(computed(draw, np.ones((1, 1), np.int32))[0], uniform)
    assert (computed(lambda: draw(2))[0] != uniform).any()


def test_gather_flattened():
    gathered = computed(nl.gather_flattened, X, SHIFTS.astype(np.uint32))
    np.testing.assert_array_equal(gathered, np.take_along_axis(X, SHIFTS, 1))


def test_dtypes_and_constants_serve_on_the_host():
    assert nl.static_cast(X, nl.bfloat16).dtype == ml_dtypes.bfloat16
    assert nl.static_cast(1 + 2**-12, nl.tfloat32) == 1
    assert nl.finfo(nl.float16).max == 65504 and nl.sizeinbytes(nl.bfloat16) == 2
    assert np.float32(nl.fp32.min).view(np.uint32) == 0xFF7FFFFF
    assert np.array(nl.bfp16.min, nl.bfloat16).view(np.uint16) == 0xFF80
    assert (nl.gemm_grid().x.shape, nl.gemm_stationary_grid().p.shape) == ((128, 512), (128, 128))
    assert nl.tile_size.pmax == 128 and nl.bool_ is np.bool_


def test_a_dtype_argument_arrives_as_numpys():
    def kernel(x, dtype):
        assert dtype == np.float16 and x.dtype == nl.float32
        return stored(nl.load(x, dtype=dtype))

    assert clean_output(wb.run(kernel, X, nl.float16)).dtype == np.float16


def test_device_print_shows_the_masked_part(capsys):
    def show(tile):
        nl.device_print("corner", tile + 1, mask=nl.arange(2)[:, None] < 1)
        return tile

    assert ops_of(run_on_tiles(show, np.array([[1, 2], [3, 4]], np.int32))) == ["tensor_scalar"]
    assert capsys.readouterr().out == "corner\n[[2 3]]\n"


@pytest.mark.parametrize("dtype", [nl.bfloat16, nl.float16])
def test_a_narrow_scalar_is_a_number(dtype):
    low, half = nl.finfo(dtype).min, nl.static_cast(0.5, dtype)

    def use(x):
        floor = nl.full(x.shape, low, dtype)
        floor[:, :8] = half
        chosen = nl.where(x > half, nl.full(x.shape, half, dtype), half)
        return nl.maximum(x * half, floor) + half * chosen

    floor = np.where(np.arange(16) < 8, 0.5, float(low))
    assert_near(computed(use, X), np.maximum(X / 2, floor) + 0.25)
