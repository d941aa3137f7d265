"""Masks and operators give what NumPy gives, or the run says that they do not."""

import itertools
import operator

import ml_dtypes
import numpy as np
import pytest

import workbench as wb
from tests.emulator.frontends.legacy.running import assert_near, computed, run_on_tiles

import neuronxcc.nki.isa as nisa
import neuronxcc.nki.language as nl
from neuronxcc import nki

INTEGERS = [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32]
FLOATS = [ml_dtypes.bfloat16, np.float16, np.float32]
BITS = ["and_", "or_", "xor", "lshift", "rshift"]
OTHERS = [
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "lt",
    "le",
    "gt",
    "ge",
    "eq",
    "ne",
]


def operands(name, first, second, is_large, random):
    def draw(dtype, least, most):
        if dtype in FLOATS:
            return random.integers(least, most, (4, 8)).astype(dtype)
        limits = np.iinfo(dtype)
        low, high = (limits.min, limits.max) if is_large else (max(least, limits.min), most)
        return random.integers(low, high, (4, 8)).astype(dtype)

    left, right = draw(first, -11, 12), draw(second, 1, 11)
    if name in ("lshift", "rshift", "pow"):
        right = random.integers(1, 3, (4, 8)).astype(second)
    return left, np.where(right == 0, 1, right).astype(second)


@pytest.mark.parametrize("form", ["tile", "column", "number"])
@pytest.mark.parametrize("name", BITS + OTHERS)
def test_an_operator_on_any_two_dtypes_is_right_or_says_that_it_is_not(name, form):
    apply, random, clean = getattr(operator, name), np.random.default_rng(0), 0
    dtypes = INTEGERS if name in BITS else INTEGERS + FLOATS
    seconds = [np.int32, *dtypes[8:]] if form == "number" else dtypes
    for first, second, is_large in itertools.product(dtypes, seconds, [False, True]):
        left, right = operands(name, first, second, is_large, random)
        right = {"tile": right, "column": right[:, :1].copy(), "number": right[0, 0].item()}[form]
        if form == "number":
            run = run_on_tiles(lambda x, number=right: apply(x, number), left)
        else:
            run = run_on_tiles(apply, left, right)
        if run.findings:
            continue
        clean += 1
        whole = first in INTEGERS and second in INTEGERS and name != "truediv"
        exact = apply(*(np.asarray(x).astype(object if whole else float) for x in (left, right)))
        if name in BITS or (name in ("add", "sub") and first is second and first in INTEGERS[4:]):
            # These keep as many bits as the result has, as in NumPy.
            assert run.output.dtype.kind in "iu"
            assert not ((run.output.astype(object) - exact) % 256**run.output.itemsize).any()
        elif whole:
            assert (run.output.astype(object) == exact).all(), (first, second)
        elif not (is_large and name in ("floordiv", "mod")):  # a float32 operand has rounded
            with np.errstate(over="ignore"):
                wb.testing.assert_close(run.output, exact.astype(run.output.dtype))
    assert clean >= len(dtypes) * len(seconds) // 2


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_a_quotient_that_is_whole_is_not_rounded_down(dtype):
    b = np.arange(1, 129, dtype=dtype)[None]
    assert (computed(operator.floordiv, -3 * b, b) == -3).all()


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: nl.right_shift(x, 28, dtype=nl.float32), [6, 0]),
        (lambda x: nl.right_shift(x, 24, dtype=nl.uint8), [110, 0]),
        (lambda x: nl.where(x < 20, x, 0.5), [0.5, 8]),
        (lambda x: nl.floor(x), [1850333181, 8]),
    ],
)
def test_a_word_does_not_pass_through_the_results_dtype(function, expected):
    assert computed(function, np.int32([[1850333181, 8]])).tolist() == [expected]


def random_masks(count):
    """Each as a function of indices, which NumPy's and NKI's both suit."""
    random = np.random.default_rng(0)
    for _ in range(count):
        (a, b), c = random.choice([-2, -1, 1, 2], 2).tolist(), int(random.integers(-4, 8))
        test = random.choice([operator.le, operator.gt, operator.ge, operator.ne, operator.eq])
        yield lambda p, f, a=a, b=b, c=c, test=test: test(a * p + b * f, c)
    yield lambda p, f: (f <= p + 2) & (f >= p)
    yield lambda p, f: f <= p


def softmax(x, kept):
    weights = np.exp(x) * kept
    return weights / weights.sum(1, keepdims=True)


def summing(tile, mask):
    total = nl.zeros((6, 1), nl.float32)
    nisa.activation_reduce(nl.exp, tile, reduce_op=np.add, reduce_res=total, mask=mask)
    return total


ROWS = {"axis": 1, "keepdims": True}
MASKED = {
    "exp": (lambda t, m: nl.exp(t, mask=m), lambda x, k: np.exp(x)),
    "sum": (lambda t, m: nl.sum(t, mask=m, **ROWS), lambda x, k: x.sum(where=k, **ROWS)),
    "min": (lambda t, m: nl.min(t, mask=m, **ROWS), lambda x, k: x.min(where=k, initial=9, **ROWS)),
    "mean": (
        lambda t, m: nl.mean(t, mask=m, **ROWS),
        lambda x, k: x.sum(where=k, **ROWS) / k.sum(**ROWS),
    ),
    "softmax": (lambda t, m: nl.softmax(t, 1, mask=m), softmax),
    "rms_norm": (
        lambda t, m: nl.rms_norm(t, nl.ones((6, 8), nl.float32), 1, 8, 0.0, mask=m),
        lambda x, k: x / np.sqrt((x * x).sum(where=k, **ROWS) / 8),
    ),
    "scan": (
        lambda t, m: nisa.tensor_tensor_scan(
            nl.ones((6, 8), nl.float32), t, 0.0, np.multiply, np.add, mask=m
        ),
        lambda x, k: (x * k).cumsum(1),
    ),
    "activation_reduce": (summing, lambda x, k: np.exp(x).sum(where=k, **ROWS)),
    "partitions": (
        lambda t, m: nisa.tensor_partition_reduce(np.add, t, mask=m),
        lambda x, k: x.sum(0, where=k, keepdims=True),
    ),
}
X = np.random.default_rng(1).uniform(0.5, 2, (6, 8)).astype(np.float32)


@pytest.mark.parametrize("name", MASKED)
def test_a_mask_on_both_axes_is_right_or_refused(name):
    (function, by_numpy), right = MASKED[name], 0
    for mask in random_masks(20):
        kept = mask(*np.mgrid[0:6, 0:8])
        with np.errstate(all="ignore"):
            expected = by_numpy(X, kept)
        reduced = tuple(axis for axis in (0, 1) if expected.shape[axis] == 1)
        expected = np.where(kept.any(reduced, keepdims=True), expected, 0)

        def masked(tile, mask=mask, shape=expected.shape):
            result = nl.zeros(shape, nl.float32)
            result[...] = function(tile, mask(*nl.mgrid[0:6, 0:8]))
            return result

        try:
            run = run_on_tiles(masked, X)
        except wb.KernelError as error:
            assert error.findings[0].code == "not-emulated"
        else:
            assert run.findings or np.allclose(run.output, expected, rtol=1e-5)
            right += not run.findings
    assert right >= (1 if name == "mean" else 12)


@pytest.mark.parametrize("shift", [np.s_[1:, :-1], np.s_[:-1, 1:]])
def test_a_masked_operation_does_not_read_its_own_writes(shift):
    to, source = (part.start or 0 for part in shift)
    for mask in random_masks(10):

        def add_neighbour(tile, mask=mask):
            p, f = nl.mgrid[0:6, 0:7]
            tile[p, f + to] = nl.add(tile[p, f + to], tile[p, f + source], mask=mask(p, f))
            return tile

        expected = X.copy()
        expected[:, shift[0]] += X[:, shift[1]] * mask(*np.mgrid[0:6, 0:7])
        assert_near(computed(add_neighbour, X), expected)


def test_a_matmul_adds_to_a_transpose_in_psum():
    def both(tile):
        total = nl.ndarray(tile.shape, nl.float32, buffer=nl.psum)
        total[...] = nisa.nc_transpose(tile)
        total += nisa.nc_matmul(tile, tile)
        return total

    x = X[:, :6].copy()
    assert_near(run_on_tiles(both, x).output, x.T + x.T @ x)


def test_a_result_from_a_helper_is_still_there_after_it_was_assigned():
    def put(dst, value):
        dst[...] = value

    def twice(tile):
        other = nl.ndarray(tile.shape, tile.dtype)
        result = tile + 1.0
        put(other, result)
        return other + result

    assert_near(computed(twice, X), 2 * X + 2)


@pytest.mark.parametrize(
    "kernel",
    [
        nki.jit(lambda x: nl.load(x))[10**8],
        nki.jit(lambda x: nl.load(x))[10**4, 10**4],
        lambda x: nl.zeros((10**7, nl.par_dim(1), 1), nl.float32),
    ],
)
def test_a_grid_or_a_tensor_of_blocks_past_the_limit_is_refused_at_once(kernel):
    with pytest.raises(wb.KernelError, match=r"emulator-limit.* has 10+,000,000"):
        wb.run(kernel, X)
