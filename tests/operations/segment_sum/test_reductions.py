"""Each reduction against NumPy's `ufunc.at`: with batches of indices, and over graphs."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import workbench as wb
from tests.operations.segment_sum.oracle import KERNELS, REDUCTIONS, assert_reduces, skewed_case
from workbench.core.platform.capabilities import NKI_VERSIONS
from workbench.reduce import OneHot, Presorted, Sorted, explain, segment_max, segment_sum

CHIPS = [("trn1", 1), ("inf2", 1), ("trn2", 1), ("trn2", 2), ("trn3", 2)]
TRN2 = {"target": "trn2", "lnc": 2}
FLOATS = [np.float32, ml_dtypes.bfloat16, np.float16]


def pick(draw, choices):
    return choices[draw.integers(len(choices))]


@pytest.mark.parametrize(("chip", "version"), list(itertools.product(CHIPS, NKI_VERSIONS)), ids=str)
@pytest.mark.parametrize("kernel", ["select", "scan", "presorted"])
def test_each_kernel_is_right_and_clean_on_every_chip_and_version(kernel, chip, version):
    draw = np.random.default_rng([len(kernel), CHIPS.index(chip), NKI_VERSIONS.index(version)])
    points, size = int(draw.integers(1, 700)), int(draw.integers(1, pick(draw, [4, 40, 600])))
    options = {"target": chip[0], "lnc": chip[1], "nki_version": version, "axis": 0}
    if kernel == "select":
        op, method, size = pick(draw, ["max", "min"]), OneHot("select"), size % 40 + 1
        options |= pick(draw, [{}, {"shards": 2}])
    elif kernel == "scan":
        op, method = pick(draw, list(REDUCTIONS)), Sorted(256 * int(draw.integers(1, 4)))
    else:
        op, method = pick(draw, ["sum", "mean"]), Presorted(*(128 * draw.integers(1, 4, 2)))
    options |= pick(draw, [{}, {}, {"subset": (size // 3, size)}])
    shape = (points, int(draw.integers(1, 5)))
    finite = kernel == "presorted" and draw.random() < 0.5
    values, indices = skewed_case(draw, shape, points, size, pick(draw, FLOATS), finite)
    if kernel == "presorted" or draw.random() < 0.5:
        indices, options["indices_are_sorted"] = np.sort(indices), True
    if draw.random() < 0.5:
        values = values[: points // 3 + 1]
        options["take"] = draw.integers(0, len(values), points)
    if draw.random() < 0.5:
        options["ignore_index"] = int(pick(draw, indices))
    assert_reduces(op, values, indices, size, method, **options)


@pytest.mark.parametrize("runner", ["emulator", "reference"])
@pytest.mark.parametrize("op", REDUCTIONS)
@pytest.mark.parametrize(
    ("shape", "indexed"),
    [
        ((), (3, 130)),
        ((130,), (3, 130)),
        ((3, 130), (3, 130)),
        ((2, 1, 130), (3, 130)),
        ((3, 2, 130), (3, 1, 130)),
        ((2, 2, 130), (2, 1, 1, 130)),
        ((2, 130), (1, 130)),
        ((2, 0), (2, 0)),
        ((5,), (0, 5)),
    ],
    ids=str,
)
def test_each_row_may_have_its_own_indices(op, shape, indexed, runner):
    draw = np.random.default_rng(len(shape))
    values, indices = skewed_case(draw, shape, indexed, 7, finite=not shape)
    initial = draw.standard_normal(7).astype(np.float32) if len(shape) % 2 else None
    assert_reduces(op, values, indices, 7, initial=initial, runner=runner, **TRN2)


@pytest.mark.parametrize("method", KERNELS, ids=str)
@pytest.mark.parametrize("dtype", [np.float32, np.int16])
def test_every_strategy_takes_batches_of_indices_and_gathered_rows(method, dtype):
    draw = np.random.default_rng(0)
    values, indices = draw.integers(-99, 99, (3, 200)).astype(dtype), draw.integers(0, 9, (3, 200))
    assert_reduces("sum", values, indices, 8, method, subset=(1, 9), shards=2, **TRN2)
    take = draw.integers(0, 3, 200)
    assert_reduces("sum", values[:, :2], indices[0], 8, method, axis=0, take=take, shards=2)
    assert_reduces("mean", values[:, 0], indices[0], 8, method, take=take, axis=0)


@pytest.mark.parametrize("lnc", [1, 2])
@pytest.mark.parametrize(
    "indices",
    [[5], np.full(900, 300), np.arange(900), np.arange(900) // 256 * 128, np.full(900, 999)],
    ids=["one point", "one bin", "all distinct", "windows end with the blocks", "all dropped"],
)
@pytest.mark.parametrize(("op", "method"), [("sum", Presorted(256, 128)), ("max", Sorted(512))])
def test_sorted_bins_that_cross_steps_and_cores(op, method, indices, lnc):
    values = np.arange(len(indices) * 2, dtype=np.float32).reshape(-1, 2) % 97
    options = {"axis": 0, "indices_are_sorted": True, "target": "trn2", "lnc": lnc}
    assert_reduces(op, values, np.asarray(indices), 900, method, **options)


@pytest.mark.parametrize(("op", "method"), [("sum", Presorted()), ("min", Sorted())])
def test_sorted_rows_wider_than_one_pass(op, method):
    values, indices = skewed_case(np.random.default_rng(0), (140, 2100), 140, 9)
    assert_reduces(op, values, np.sort(indices), 9, method, axis=0, indices_are_sorted=True)


def test_known_answers():
    values, indices = [1, 5, -2, np.nan, 3, np.inf, -np.inf], [0, 0, 1, 3, 3, 4, 5]
    expected = {
        "max": [5, -2, -np.inf, np.nan, np.inf, -np.inf],
        "min": [1, -2, np.inf, np.nan, np.inf, -np.inf],
        "mean": [3, -2, 0, np.nan, np.inf, -np.inf],
    }
    for op, bins in expected.items():
        np.testing.assert_array_equal(REDUCTIONS[op](values, indices, 6).output, bins)
    assert segment_max([2**24, -3], [0, 1], 2).output.tolist() == [2**24, -3]


def test_take_builds_nothing_of_the_size_of_the_edges():
    nodes, edges = wb.Spec((100, 64), "float32"), wb.Spec(5000, "int32")
    for is_sorted in (False, True):
        options = {"axis": 0, "take": edges, "indices_are_sorted": is_sorted}
        timeline = wb.estimate(segment_sum, nodes, edges, 100, "sorted", **options)
        assert (
            max(buffer.nbytes for buffer in timeline.trace.buffers if "hbm" in buffer.space) < 1e5
        )


@pytest.mark.parametrize("method", [Sorted(), Presorted(128, 128)], ids=str)
def test_a_run_that_skips_writes_takes_the_time_of_its_estimate(method):
    arguments = np.ones((300, 2), np.float32), np.arange(300) // 100, 3, method
    options = {"axis": 0, "indices_are_sorted": True, **TRN2}
    run = segment_sum(*arguments, runner="emulator", **options)
    assert run.timeline.total_ns == wb.estimate(segment_sum, *arguments, **options).total_ns


def test_explain_takes_each_reduction():
    shapes = wb.Spec((4096, 64), "float32"), wb.Spec(4096, "int32")
    assert explain(*shapes, 2, op="max", axis=0).config == OneHot("select")
    assert isinstance(explain(*shapes, 5000, op="min", axis=0).config, Sorted)
    assert isinstance(explain(*shapes, 500, axis=0, indices_are_sorted=True).config, Presorted)


@pytest.mark.parametrize(
    ("op", "change", "error", "message"),
    [
        ("sum", {"indices_are_sorted": True}, ValueError, r"indices\[2\] is 1, less than"),
        ("sum", {"indices_are_sorted": "yes"}, TypeError, "True or False"),
        ("sum", {"take": [0, 3, 1]}, ValueError, r"take\[1\] is 3, and values has 3 points"),
        ("sum", {"take": [0, 1, -1]}, ValueError, r"take\[2\] is -1"),
        ("sum", {"take": [0, 1]}, ValueError, r"shape \(3,\) of the indices"),
        ("sum", {"take": [0.0, 1.0, 2.0]}, TypeError, "take must have an integer dtype"),
        ("sum", {"take": [0, 1, 2], "axis": -1}, ValueError, "points come first"),
        ("sum", {"indices": np.ones((2, 2), int), "axis": -1}, ValueError, "do not broadcast"),
        ("sum", {"indices": [[0, 0]] * 2 + [[0, -1]], "axis": 1}, ValueError, r"\[2, 1\] is -1"),
        ("sum", {"method": Presorted()}, ValueError, "needs indices_are_sorted"),
        ("sum", {"method": OneHot("select")}, ValueError, "only a maximum"),
        ("max", {"method": "blocked"}, ValueError, "only a sum"),
        ("max", {"values": [1, -(2**24) - 1, 2]}, ValueError, "holds -16777217"),
        ("mean", {"dtype": np.int32}, TypeError, "works in float32"),
    ],
)
def test_bad_arguments_are_named(op, change, error, message):
    arguments = {"values": np.ones((3, 2)), "indices": [0, 2, 1], "size": 4, "axis": 0, **change}
    with pytest.raises(error, match=message):
        REDUCTIONS[op](**arguments)
