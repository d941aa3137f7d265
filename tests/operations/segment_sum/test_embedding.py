"""`axis`, `ignore_index` and `initial`, and the strategy for an embedding's gradient."""

import ml_dtypes
import numpy as np
import pytest

import workbench as wb
from tests.operations.segment_sum.oracle import KERNELS, add_at, assert_sums, emulated
from workbench.core.platform.capabilities import NKI_VERSIONS
from workbench.reduce import Sorted, explain, segment_sum

BF16 = ml_dtypes.bfloat16
TRN2 = {"target": "trn2", "lnc": 2}
CHIPS = [("trn1", 1), ("inf2", 1), ("trn2", 1), ("trn2", 2), ("trn3", 2)]


def skewed(points, width, size, dtype=np.float32, seed=0):
    """A few tokens are most of the text, and some indices are past the last bin."""
    generator = np.random.default_rng(seed)
    indices = generator.permutation(size + 2)[generator.zipf(1.2, points) % (size + 2)]
    return generator.standard_normal((points, width)).astype(dtype), indices


@pytest.mark.parametrize("version", NKI_VERSIONS)
@pytest.mark.parametrize(("target", "lnc"), CHIPS)
def test_sorted_matches_add_at_on_every_chip_and_version(target, lnc, version):
    seed = [CHIPS.index((target, lnc)), NKI_VERSIONS.index(version)]
    draw = np.random.default_rng(seed)
    points, width, size = (
        int(draw.integers(1, most)) for most in (1200, 600, 10 ** draw.integers(1, 4))
    )
    dtype = [np.float32, BF16, np.float16, ml_dtypes.float8_e5m2][draw.integers(4)]
    values, indices = skewed(points, width, size, dtype, seed)
    config = Sorted(256 * int(draw.integers(1, 5)))
    output = emulated(
        values, indices, size, config, axis=0, target=target, lnc=lnc, nki_version=version
    )
    assert_sums(output.T, values.T, indices, size)


@pytest.mark.parametrize("lnc", [1, 2])
@pytest.mark.parametrize(
    "indices",
    [np.full(768, 3), np.arange(768)[::-1], np.arange(768) // 128, np.arange(769) % 2, [7]],
    ids=["one bin", "all distinct", "bins end with the tiles", "two bins", "one point"],
)
def test_bins_that_cross_tiles_and_cores(indices, lnc):
    values = np.arange(len(indices) * 3, dtype=np.float32).reshape(-1, 3)
    output = emulated(values, indices, 800, Sorted(), axis=0, target="trn2", lnc=lnc)
    np.testing.assert_array_equal(output.T, add_at(values.T, indices, 800))


def test_rows_wider_than_one_pass_onto_initial_sums_in_bfloat16():
    values, indices = skewed(600, 2100, 9)
    values, initial = np.sign(values), np.arange(9.0)[:, None]
    output = emulated(values, indices, 9, Sorted(), dtype=BF16, axis=0, initial=initial, **TRN2)
    assert output.dtype == BF16
    np.testing.assert_array_equal(output, add_at(values.T, indices, 9).T + initial)


def test_an_embeddings_gradient_equals_torchs_index_add():
    torch = pytest.importorskip("torch")
    values, indices = skewed(4096, 256, 19_998, BF16)
    gradient = torch.from_numpy(np.float32(values)).bfloat16().reshape(8, 512, 256)
    tokens = torch.from_numpy(indices).reshape(8, 512)
    padding = int(np.bincount(indices).argmax())
    arguments, options = (gradient, tokens, 20_000), {"axis": 0, "ignore_index": padding, **TRN2}
    assert isinstance(explain(*arguments, **options).config, Sorted)
    expected = torch.zeros(20_000, 256, dtype=torch.float64)
    expected.index_add_(0, tokens.flatten(), gradient.flatten(0, 1).double())[padding] = 0
    np.testing.assert_allclose(
        emulated(*arguments, **options), expected.numpy(), rtol=1e-6, atol=1e-5
    )


def test_the_embedding_case_is_near_its_floor_which_counts_the_output():
    arguments = wb.Spec((8192, 768), BF16), wb.Spec(8192, "int32"), 50_000
    choice = explain(*arguments, axis=0, **TRN2)
    timeline = wb.estimate(segment_sum, *arguments, axis=0, **TRN2)
    moved = 8192 * (768 * 2 + 4) + 50_000 * 768 * 4
    assert choice.read_floor_ns == pytest.approx(moved / 675)  # the GB/s that two cores share
    assert timeline.total_ns == pytest.approx(1.61 * choice.read_floor_ns, rel=0.02)
    assert choice.rough_ns == pytest.approx(timeline.total_ns, rel=0.1)
    assert [(f.code, f.accepted) for f in timeline.findings] == [("not-checked", True)]
    transposed = explain(wb.Spec((768, 8192), BF16), *arguments[1:], **TRN2)
    assert "axis=0" in transposed.reason


@pytest.mark.parametrize("huge", [np.inf, np.nan, 3e38])
def test_a_sum_that_is_not_finite_stays_in_its_bin(huge):
    values, indices = np.ones((300, 130), np.float32), np.arange(300) % 150
    values[[1, 151], 5] = huge
    output = segment_sum(values, indices, 2000, axis=0, target="trn2").output
    assert np.argwhere(~np.isfinite(output)).tolist() == [[1, 5]]
    by_scan = segment_sum(values, indices, 2000, Sorted(), axis=0).output
    np.testing.assert_array_equal(by_scan, output)


@pytest.mark.parametrize("method", KERNELS, ids=str)
@pytest.mark.parametrize(("dtype", "rows"), [(np.float32, 3), (np.int16, 2), (BF16, 601)])
def test_every_strategy_reads_points_that_come_first(method, dtype, rows):
    values, indices = skewed(131, rows, 5)
    values = (10 * values).astype(dtype)
    launch = {} if rows > 3 else {"shards": 2, **TRN2}
    output = emulated(values, indices, 5, method, subset=(1, 6), axis=0, **launch)
    assert output.flags.c_contiguous
    assert_sums(output.T, values.T, indices, 5, (1, 6))


def test_the_host_passes_points_first_as_they_lie():
    run = segment_sum(np.ones((256, 3), np.float32), np.zeros(256, int), 4, "blocked", axis=0)
    assert [x.shape for x in run.trace.buffers if x.name == "values"] == [(256, 3)]


@pytest.mark.parametrize("runner", ["emulator", "reference"])
@pytest.mark.parametrize("axis", [0, 1, 2, -2])
def test_any_axis_with_an_ignored_index_and_initial_sums(axis, runner):
    values, indices = np.arange(64).reshape(4, 4, 4), np.int8([2, -100, 2, 0])
    initial = np.arange(4**2 * 200).reshape(np.roll([200, 4, 4], axis))
    output = segment_sum(
        values, indices, 200, axis=axis, ignore_index=-100, initial=initial, runner=runner
    ).output
    expected = initial.copy()
    np.add.at(np.moveaxis(expected, axis, 0), [2, 2, 0], np.moveaxis(values, axis, 0)[[0, 2, 3]])
    np.testing.assert_array_equal(output, expected)
    assert indices[1] == -100


def test_counts_take_indices_of_any_shape_and_no_points_leave_the_initial_sums():
    assert emulated(1, [[0, 2], [2, 1]], 3, axis=0, ignore_index=1, initial=5).tolist() == [6, 5, 7]
    assert emulated(np.ones((0, 2)), [], 1, axis=0, initial=[1.5, 2]).tolist() == [[1.5, 2]]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"axis": -1}, ValueError, "pass axis=0"),
        ({"axis": 2}, ValueError, "axis must be an integer from -2 to 1"),
        ({"indices": [[0, 1, 2]]}, ValueError, r"need \(3, 2\) indices"),
        ({"indices": [0, -100, 1]}, ValueError, "ignore_index"),
        ({"initial": np.ones(3)}, ValueError, r"result's shape \(4, 2\)"),
        ({"values": np.ones((3, 2), int), "initial": 0.5}, TypeError, "use a float dtype"),
        ({"values": np.ones((3, 2), "i4"), "initial": 2**31 - 1}, ValueError, "cannot hold"),
        ({"method": "sorted", "shards": 2}, ValueError, "no shards"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    arguments = {"values": np.ones((3, 2)), "indices": [0, 1, 2], "size": 4, "axis": 0, **change}
    with pytest.raises(error, match=message):
        segment_sum(**arguments)
