"""Known answers, exactness, and the types of a segment sum."""

import ml_dtypes
import numpy as np
import pytest

import workbench as wb
from tests.operations.segment_sum.oracle import KERNELS, add_at, emulated
from workbench.reduce import Batched, Blocked, Sorted, segment_sum

every_kernel = pytest.mark.parametrize("method", [*KERNELS, "auto"], ids=str)
both_runners = pytest.mark.parametrize("runner", ["emulator", "reference"])


@every_kernel
def test_uint8_indices_do_not_wrap_into_300_bins(method):
    indices = np.array([0, 0, 43, 255], np.uint8)
    np.testing.assert_array_equal(
        emulated(1, indices, 300, method), np.bincount(indices, None, 300)
    )
    assert emulated(1, indices, 300, method, subset=(255, 3)).tolist() == [1, 0, 0]


@every_kernel
def test_an_inf_or_nan_stays_in_its_bin(method):
    assert emulated([np.inf, 1], [0, 1], 2, method).tolist() == [np.inf, 1]
    values = np.array([np.inf, -np.inf, np.nan, 2, -np.inf, 3, np.nan], np.float16)
    output = emulated(values, [0, 0, 1, 2, 3, 3, 9], 5, method)
    np.testing.assert_array_equal(output, [np.nan, np.nan, 2, -np.inf, 0])


@pytest.mark.parametrize("method", [*KERNELS, Blocked(2**17)], ids=str)
def test_a_sum_that_overflows_stays_in_its_bin(method):
    indices = np.arange(2**17 if method == Blocked(2**17) else 1024) % 2
    values = np.where(indices, 1, 3e38).astype(np.float32)
    run = segment_sum(values, indices, 3, method, runner="emulator")
    assert run.output.tolist() == [np.inf, len(values) / 2, 0]
    assert {finding.code for finding in run.findings} == {"non-finite"}


@every_kernel
def test_float16_is_added_in_float32(method):
    values = np.array([60000, 60000], np.float16)
    assert emulated(values, [0, 0], 1, method, dtype=np.float32).tolist() == [120000]


@every_kernel
def test_narrow_values_reach_the_device_narrow(method):
    run = segment_sum(np.ones(256, ml_dtypes.bfloat16), [0] * 256, 2, method, runner="emulator")
    assert {b.dtype for b in run.trace.buffers if b.name == "values"} == {"bfloat16"}


def test_a_count_past_2_to_the_24_is_exact():
    indices = np.zeros(2**24 + 4, np.uint8)
    indices[7] = 1
    assert emulated(1, indices, 2).tolist() == [2**24 + 3, 1]


@pytest.mark.parametrize("method", [Batched(1024), "onehot", "blocked"], ids=str)
@pytest.mark.parametrize("options", [{}, {"shards": 3, "target": "trn2", "lnc": 2}], ids=str)
def test_integer_sums_past_2_to_the_24_are_exact_in_every_byte(method, options):
    values = np.full(70_001, 2**32 - 1, np.uint32)
    output = emulated(values, np.zeros(70_001, np.uint8), 1, method, dtype=np.uint64, **options)
    assert output.tolist() == [70_001 * (2**32 - 1)]


@every_kernel
def test_64_bit_integers_are_exact_to_their_limits(method):
    values = np.array([2**63 - 1, 2**62, -(2**62), -(2**63), 1])
    assert emulated(values, [0, 0, 0, 1, 1], 2, method).tolist() == [2**63 - 1, 1 - 2**63]
    values = np.array([2**63, 2**63 - 1], np.uint64)
    assert emulated(values, [0, 0], 1, method).tolist() == [2**64 - 1]


@every_kernel
@pytest.mark.parametrize("subset", [None, (1, 5)])
def test_huge_indices_are_dropped_and_never_wrap(method, subset):
    for indices in (
        np.array([1, 2**32 + 1, 2**64 - 1, 2**63, 3], np.uint64),
        np.array([1, 2**32 - 1, 2**31, 2**24 + 1, 3], np.uint32),
    ):
        expected = add_at(1, indices, 3, subset)
        np.testing.assert_array_equal(emulated(1, indices, 3, method, subset), expected)


def test_a_subset_at_the_far_end_of_the_largest_size():
    size = 2**24 - 1
    indices = np.array([size - 3, size - 2, size - 1, size - 1, size, size + 1, size + 2])
    assert emulated(1, indices, size, subset=(size - 2, 5)).tolist() == [1, 2, 0, 0, 0]


@both_runners
@pytest.mark.parametrize(
    ("values", "dtype", "total"),
    [
        (np.array([2**31 - 1, 1], np.int32), None, 2**31),
        (np.array([2**63 - 1, 1]), None, 2**63),
        (np.array([1, -2], np.int8), np.uint32, -1),
        (np.array([2**24, 1], np.int32), np.float32, 2**24 + 1),
        (np.array([2**53, 1]), np.float64, 2**53 + 1),
        (100, np.int8, 200),
        (40_000, np.float16, 80_000),
    ],
)
def test_a_whole_sum_that_the_dtype_cannot_hold_is_refused(values, dtype, total, runner):
    with pytest.raises(ValueError, match=f"bin 1 is {total}, which .* cannot hold"):
        segment_sum(values, [1, 1], 2, dtype=dtype, runner=runner)


def test_a_weight_of_one_is_a_count_even_as_a_float():
    with pytest.raises(ValueError, match="257, which bfloat16 cannot hold"):
        segment_sum(1.0, [0] * 257, 1, dtype=ml_dtypes.bfloat16)


@both_runners
@pytest.mark.parametrize(
    ("values", "dtype", "result", "expected"),
    [
        (1, None, "int32", [2, 0, 1]),
        (True, None, "int32", [2, 0, 1]),
        (-3, np.int8, "int8", [-6, 0, -3]),
        (2**40, None, "int64", [2**41, 0, 2**40]),
        (1.0, None, "float32", [2, 0, 1]),
        (2.0, int, "int64", [4, 0, 2]),
        (0.1, np.float64, "float64", [0.2, 0, 0.1]),
        (np.inf, None, "float32", [np.inf, 0, np.inf]),
        (np.array([True, True, False]), None, "int32", [2, 0, 0]),
        (np.array([200, 200, 1], np.uint8), None, "uint32", [400, 0, 1]),
        (np.array([1, 2, 3], ">i4"), None, "int32", [3, 0, 3]),
        ([1, 2, 3], None, "int64", [3, 0, 3]),
        ([1, 2, 3], np.float32, "float32", [3, 0, 3]),
        ([0.5, 0.25, 0.1], None, "float32", [0.75, 0, np.float32(0.1)]),
        (np.array([0.5, 0.25, 0.1]), None, "float32", [0.75, 0, np.float32(0.1)]),
        (np.array([0.5, 0.25, 0.1]), "float32", "float32", [0.75, 0, np.float32(0.1)]),
        (np.array([1, 2, 3], np.float32), np.float16, "float16", [3, 0, 3]),
        (np.array([1, 2, 448], ml_dtypes.float8_e4m3fn), None, "float32", [3, 0, 448]),
    ],
)
def test_result_types(values, dtype, result, expected, runner):
    run = segment_sum(values, [0, 0, 2], 3, dtype=dtype, runner=runner)
    assert (run.runner, run.findings, run.output.dtype.name) == (runner, [], result)
    assert run.output.tolist() == expected


def test_the_reference_matches_add_at():
    generator = np.random.default_rng(0)
    values, indices = generator.integers(-99, 99, (2, 3, 50)), generator.integers(0, 12, 50)
    output = segment_sum(values, indices, 10, subset=(4, 9), runner="reference").output
    np.testing.assert_array_equal(output, add_at(values, indices, 10, (4, 9)))


@pytest.mark.parametrize("method", ["auto", "batched", "onehot", "blocked", Sorted(256)])
def test_a_narrow_sum_is_rounded_once(method):
    values, indices = np.ones((4096, 1), ml_dtypes.bfloat16), np.zeros(4096, np.int32)
    values[:256], initial = 512, np.float32([[255.0], [257.0]])
    options = {"dtype": "bfloat16", "axis": 0, "target": "trn2"}
    for start in (None, initial):
        run = wb.reduce.segment_sum(values, indices, 2, method, initial=start, **options)
        exact = np.float64([[256 * 512 + 3840], [0]]) + (0 if start is None else start)
        assert (run.output == exact.astype(ml_dtypes.bfloat16)).all()


def test_auto_does_not_stall_a_narrow_sum_into_many_bins():
    ones, indices = np.ones(4096, ml_dtypes.bfloat16), np.zeros(4096, np.int32)
    run = wb.reduce.segment_sum(ones, indices, 2**20, dtype="bfloat16", target="trn2")
    assert run.output[0] == 4096


@pytest.mark.parametrize("target", ["trn1", "trn2"])
@pytest.mark.parametrize("method", ["batched", "onehot", "blocked", "sorted"])
def test_subnormals_are_kept(method, target):
    values = np.full((256, 2), 2.0**-140, np.float32)
    run = wb.reduce.segment_sum(values, np.arange(256) % 4, 4, method, axis=0, target=target)
    assert (run.output == 2.0**-134).all() and not run.findings
