import functools
import itertools
import operator

import numpy as np
import pytest

from tests.emulator.isa.tiles import clean, integers, into, normal, only, run, tile

import nki.isa as nisa
import nki.language as nl

FOLDS = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "maximum": max,
    "minimum": min,
    "logical_and": lambda a, b: bool(a) and bool(b),
    "logical_or": lambda a, b: bool(a) or bool(b),
    "logical_xor": lambda a, b: bool(a) != bool(b),
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
}


@pytest.mark.parametrize("name", FOLDS)
def test_tensor_reduce(name):
    x = integers(-3, 4, (8, 5, 2, 2))
    body = into(lambda dst, x: nisa.tensor_reduce(dst, getattr(nl, name), x, (2, 3)), (8, 5))
    expected = [functools.reduce(FOLDS[name], row) for row in x.reshape(40, 4).tolist()]
    assert clean(body, x).reshape(-1).tolist() == expected


def test_tensor_reduce_negates_and_sums_narrow_floats_in_float32():
    x = np.full((2, 3), 60000, np.float16)
    body = into(lambda d, x: nisa.tensor_reduce(d, nl.add, x, -1, negate=True), (2, 1), nl.float32)
    assert clean(body, x).tolist() == [[-180000], [-180000]]


@pytest.mark.parametrize(
    ("op", "dtype", "reduce"),
    [
        (nl.add, np.float32, np.sum),
        (nl.average, np.float32, np.average),
        (nl.maximum, np.float32, np.max),
        (nl.bitwise_or, np.uint32, np.bitwise_or.reduce),
        (nl.bitwise_and, np.uint32, np.bitwise_and.reduce),
    ],
)
def test_tensor_partition_reduce(op, dtype, reduce):
    x = integers(0, 2**20, (4, 6), dtype)
    body = into(lambda dst, x: nisa.tensor_partition_reduce(dst, op, x), (1, 6))
    np.testing.assert_array_equal(clean(body, x)[0], reduce(x, axis=0))


@pytest.mark.parametrize(
    ("instruction", "shape"),
    [
        (lambda d, x: nisa.tensor_reduce(d, nl.add, x, 1), (2, 1)),
        (lambda d, x: nisa.tensor_partition_reduce(d, nl.add, x), (1, 2)),
        (lambda d, x: nisa.tensor_tensor_scan(d, x, x, 0, nl.add, nl.maximum), (2, 2)),
    ],
)
def test_integer_sums_are_exact_only_up_to_2_to_the_24(instruction, shape):
    x = np.array([[2**24 - 1, 1], [1, 1]], np.int32)
    assert clean(into(instruction, shape), x).max() == 2**24
    x[0, 0] += 1
    only(run(into(instruction, shape), x).findings, "inexact-integer", "16777217")


def test_a_sum_saturates_its_destination():
    body = into(lambda dst, x: nisa.tensor_reduce(dst, nl.add, x, 1), (1, 1))
    done = run(body, np.full((1, 3), 100, np.uint8))
    only(done.findings, "saturating-cast", "300")
    assert done.output == 255


def test_batch_norm_statistics():
    x = 5 + normal(8, 513)

    def body(x):
        stats, moments = tile((8, 12)), tile((8, 2))
        nisa.bn_stats(stats[:, :6], x[:, :512])
        nisa.bn_stats(stats[:, 6:], x[:, 512:])
        nisa.bn_aggr(moments, stats)
        return stats, moments

    stats, moments = clean(body, x)
    odd = x[:, 1:512:2]
    np.testing.assert_allclose(stats[:, 3:6].T, [[256] * 8, odd.mean(1), 256 * odd.var(1)], 1e-5)
    np.testing.assert_allclose(moments.T, [x.mean(1), x.var(1)], rtol=1e-5)


@pytest.mark.parametrize("reverse", [False, True])
def test_tensor_tensor_scan(reverse):
    a, b, start = normal(4, 12), normal(4, 12, seed=1), normal(4, 1)

    def scan(dst, a, b, start):
        nisa.tensor_tensor_scan(dst, a, b, start, nl.multiply, nl.subtract, reverse1=reverse)

    expected, state = np.empty_like(a), start[:, 0]
    for i in range(12):
        expected[:, i] = state = (a[:, i] * state - b[:, i]) * (-1 if reverse else 1)
    np.testing.assert_array_equal(clean(into(scan), a, b, start), expected)


@pytest.mark.parametrize("name", ["add", "subtract", "multiply", "maximum", "minimum"])
def test_tensor_scalar_cumulative_carries_on_between_tiles(name):
    x, op = integers(-2, 2, (4, 10), np.float32), getattr(nl, name)

    def body(x):
        load, more = nisa.reduce_cmd.load_reduce, nisa.reduce_cmd.reduce
        nisa.tensor_scalar_cumulative(x[:, :4], x[:, :4], nl.add, op, 0.5, 1.0, load)
        nisa.tensor_scalar_cumulative(x[:, 4:], x[:, 4:], nl.add, op, 0.5, reduce_cmd=more)
        return x

    expected = [
        list(itertools.accumulate(row, lambda held, term: FOLDS[name](term, held), initial=1))[1:]
        for row in (x + 0.5).tolist()
    ]
    assert clean(body, x).tolist() == expected
