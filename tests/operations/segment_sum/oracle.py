"""`np.add.at`, and an emulated run that must have no findings."""

import numpy as np

from workbench import reduce
from workbench.reduce import Batched, Blocked, OneHot, segment_sum

ONE_HOTS = [
    OneHot(method, inner)
    for method in ("matmul", "multiply", "scatter_set")
    for inner in (True, False)
]
REDUCTIONS = {op: getattr(reduce, f"segment_{op}") for op in ("sum", "mean", "max", "min")}
# One config of each kernel.
KERNELS = [Batched(128), *ONE_HOTS[::2], Blocked()]


def add_at(values, indices, size, subset=None):
    values = np.asarray(values)
    wide = np.int64 if values.dtype.kind in "biu" else np.float64
    values = np.broadcast_to(values.astype(wide), (*values.shape[:-1], len(indices)))
    start, length = subset or (0, size)
    sums = np.zeros((max(size, start + length), *values.shape[:-1]), wide)
    kept = np.asarray(indices) < size
    with np.errstate(invalid="ignore"):
        np.add.at(
            sums, np.asarray(indices)[kept].astype(np.int64), np.moveaxis(values, -1, 0)[kept]
        )
    return np.moveaxis(sums[start : start + length], 0, -1)


def emulated(*arguments, **options):
    run = segment_sum(*arguments, runner="emulator", **options)
    assert run.findings == [], run.findings
    return run.output


def assert_sums(output, values, indices, size, subset=None):
    """Whole numbers exactly; floats within float32's rounding of each bin's own terms."""
    expected = add_at(values, indices, size, subset)
    assert output.shape == expected.shape
    if expected.dtype == np.int64:
        np.testing.assert_array_equal(output, expected)
        return
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(output[~finite], expected[~finite])
    magnitude = add_at(np.abs(np.asarray(values, np.float64)), indices, size, subset)
    assert (np.abs(output[finite] - expected[finite]) <= 2e-6 * magnitude[finite]).all()


def skewed_case(draw, shape, indexed, size, dtype=np.float32, finite=False):
    """A few bins have most of the points, some have none, and some indices are past the last."""
    indices = draw.permutation(size + 2)[draw.zipf(1.2, indexed) % (size + 2)]
    values = np.array(draw.standard_normal(shape), dtype)
    if not finite and values.size:
        values.flat[draw.integers(0, values.size, 4)] = np.inf, -np.inf, np.nan, np.inf
    return values, indices


def reduced(op, values, indices, size, axis=-1, take=None, subset=None, initial=None, **options):
    """In float64, one row at a time. With axis=0 the values have at most two axes."""
    values = np.asarray(values, np.float64)
    values = values if take is None else values[take]
    values, indices = np.broadcast_arrays(values.T if axis == 0 else values, indices)
    start, length = subset or (0, size)
    combine, empty = {"max": (np.maximum, -np.inf), "min": (np.minimum, np.inf)}.get(
        op, (np.add, 0)
    )
    bins = np.full((*values.shape[:-1], max(size, start + length)), empty, np.float64)
    bins[...], counts = (
        empty if initial is None else initial,
        np.full(bins.shape, 1.0 * (initial is not None)),
    )
    for row in np.ndindex(values.shape[:-1]):
        kept = (indices[row] < size) & (indices[row] != options.get("ignore_index"))
        with np.errstate(invalid="ignore"):
            combine.at(bins[row], indices[row][kept], values[row][kept])
        np.add.at(counts[row], indices[row][kept], 1)
    bins = (bins / np.maximum(counts, 1) if op == "mean" else bins)[..., start : start + length]
    return bins.T if axis == 0 else bins


def assert_reduces(op, values, indices, size, method="auto", runner="emulator", **options):
    run = REDUCTIONS[op](values, indices, size, method, runner=runner, **options)
    assert run.findings == [], run.findings
    expected = reduced(op, values, indices, size, **options)
    assert run.output.shape == expected.shape
    tolerance = 0 if op in ("max", "min") else 2e-5
    np.testing.assert_allclose(run.output, expected, rtol=tolerance, atol=tolerance)
