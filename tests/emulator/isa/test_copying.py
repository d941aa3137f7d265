import ml_dtypes
import numpy as np
import pytest

from tests.emulator.isa.tiles import clean, filled, integers, into, normal, only, run, tile

import nki.isa as nisa
import nki.language as nl

NARROW = ["bfloat16", "float16", "float8_e4m3", "float8_e4m3fn", "float8_e5m2"]


def converted(values, dtype, source=np.float32):
    return run(into(nisa.tensor_copy, dtype=dtype), np.array([values], source))


@pytest.mark.parametrize("name", NARROW)
def test_narrow_floats_round_and_widen_exactly(name):
    x = 20 * normal(8, 64)
    narrow = clean(into(nisa.tensor_copy, dtype=name), x)
    limits = ml_dtypes.finfo(name)
    spacing = 2.0 ** (np.maximum(np.floor(np.log2(np.abs(x))), limits.minexp) - limits.nmant)
    wide = clean(into(nisa.tensor_copy, dtype=nl.float32), narrow)
    assert narrow.dtype == name
    np.testing.assert_array_equal(wide, np.round(x / spacing) * spacing)


@pytest.mark.parametrize("with_nan", [False, True])
def test_a_large_tile_rounds_to_bfloat16_as_ml_dtypes_does(with_nan):
    high_halves = np.arange(2**16, dtype=np.uint32)[:, None] << 16
    x = (high_halves | np.uint32([0, 0x7FFF, 0x8000, 0x8001])).view(np.float32).reshape(128, -1)
    x = x if with_nan else np.where(np.isnan(x), np.float32(0), x)
    with np.errstate(invalid="ignore"):
        expected = x.astype(ml_dtypes.bfloat16)
    assert clean(into(nisa.tensor_copy, dtype=nl.bfloat16), x).tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    ("source", "dtype"), [("float16", "float32"), ("uint8", "float16"), ("int8", "float16")]
)
def test_every_narrow_value_converts_as_in_numpy(source, dtype):
    size = np.dtype(source).itemsize
    x = np.arange(256**size, dtype=f"u{size}").view(source).reshape(128, -1)
    x = np.where(np.isnan(x), 0, x)
    assert clean(into(nisa.tensor_copy, dtype=dtype), x).tobytes() == x.astype(dtype).tobytes()


def test_a_destination_that_repeats_an_element():
    def body(x):
        nisa.tensor_copy(tile((2, 1)).broadcast(1, 4), x)

    only(run(body, normal(2, 4)).findings, "unverified-semantics", "several times")


def test_tfloat32_keeps_ten_bits_with_ties_to_even():
    got = converted([1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-10, np.inf], nl.tfloat32).output
    assert got.tolist() == [[1, 1 + 2**-9, 1 + 2**-10, np.inf]]


def test_floats_round_to_even_and_saturate():
    assert converted([0.5, 1.5, 2.5, -0.5, 255.4], nl.uint8).findings == []
    done = converted([0.5, 1.5, -1, 300, np.inf], nl.uint8)
    only(done.findings, "saturating-cast", "-1", "3 elements")
    assert done.output.tolist() == [[0, 2, 0, 255, 255]]


def test_casts_that_the_docs_leave_open():
    only(converted([np.nan], nl.int32).findings, "unverified-semantics", "NaN")
    found = converted([500], nl.float8_e4m3fn).findings
    only(
        [finding for finding in found if finding.code != "non-finite"],
        "unverified-semantics",
        "448",
    )
    assert converted([464], nl.float8_e4m3fn).findings == []


def test_equal_dtypes_copy_bits_and_unequal_ones_go_through_float32():
    assert converted([2**24 + 1], nl.int32, np.int32).output == 2**24 + 1
    only(converted([2**24 + 1], nl.uint32, np.int32).findings, "inexact-integer", ".view(")


def test_memset():
    def body():
        return filled((2, 2), 2**32 - 1, nl.uint32), filled((2, 2), 0.1, nl.bfloat16, nl.psum)

    words, tenths = clean(body)
    assert (words == 2**32 - 1).all()
    assert (tenths == ml_dtypes.bfloat16(0.1)).all()
    only(run(lambda: filled((2, 2), 256, nl.uint8)).findings, "unverified-semantics", "256")


@pytest.mark.parametrize("reverse", [False, True])
def test_tensor_copy_predicated(reverse):
    old, new = (integers(0, 2**31, (4, 6), seed=seed) for seed in (1, 2))
    predicate = integers(0, 3, (4, 2, 3), np.uint8)

    def body(old, new, predicate):
        nisa.tensor_copy_predicated(old, new, predicate, reverse)
        nisa.tensor_copy_predicated(new, 7, predicate, reverse)
        return old, new

    chosen = (predicate.reshape(4, 6) > 0) ^ reverse
    expected = np.where(chosen, new, old), np.where(chosen, 7, new)
    version = "0.6" if reverse else None  # later, only a constant may be reversed
    np.testing.assert_array_equal(clean(body, old, new, predicate, nki_version=version), expected)


def test_iota():
    body = into(lambda dst: nisa.iota(dst, [[100, 2], [-1, 3]], 2**30, 7), (4, 6), nl.int32)
    p, y, x = np.indices((4, 2, 3))
    np.testing.assert_array_equal(clean(body), (2**30 + 7 * p + 100 * y - x).reshape(4, 6))


def test_iota_takes_its_offset_from_a_register():
    body = into(lambda dst: nisa.iota(dst, [[1, 3]], nisa.register_alloc(5)), (1, 3), nl.float32)
    assert clean(body).tolist() == [[5, 6, 7]]


def test_iota_past_int32():
    body = into(lambda dst: nisa.iota(dst, [[1, 2]], 2**31 - 1), (1, 2), nl.int32)
    only(run(body).findings, "unverified-semantics", str(2**31))


def test_affine_select_makes_a_causal_mask():
    x = normal(8, 8)
    causal = into(lambda d, x: nisa.affine_select(d, [[-1, 8]], 1, x, -9.0, nl.greater_equal))
    np.testing.assert_array_equal(clean(causal, x), np.where(np.tri(8), x, -9))
    diagonal = into(lambda d, x: nisa.affine_select(d, [[-1, 8]], 1, x, 0.0, offset=1))
    np.testing.assert_array_equal(clean(diagonal, x), x * np.eye(8, k=1))


def test_select_reduce():
    x, predicate, fill = normal(8, 6), integers(0, 2, (8, 6), np.int8), normal(8, 1)

    def body(x, predicate, fill):
        peak = tile((8, 1))
        nisa.select_reduce(
            x, predicate, x, fill, peak, nisa.reduce_cmd.reset_reduce, reverse_pred=True
        )
        return x, peak

    got, peak = clean(body, x, predicate, fill)
    np.testing.assert_array_equal(got, np.where(predicate, fill, x))
    np.testing.assert_array_equal(peak[:, 0], got.max(axis=1))


def test_range_select_reduces_before_its_fill_becomes_infinite():
    x = integers(-9, 9, (4, 8), np.float32)
    bounds = np.array([[10, 18], [12, 13], [15, 99], [0, 0]], np.float32)

    def body(x, bounds):
        dst, peak = tile(x.shape, nl.bfloat16), tile((4, 1))
        low, high = bounds[:, :1], bounds[:, 1:]
        nisa.range_select(
            dst, x, nl.greater_equal, nl.less, low, high, reduce_res=peak, range_start=10
        )
        return dst, peak

    got, peak = clean(body, x, bounds)
    kept = np.array([[low <= at < high for at in range(10, 18)] for low, high in bounds])
    np.testing.assert_array_equal(got.astype(float), np.where(kept, x, -np.inf))
    np.testing.assert_array_equal(peak[:, 0], x.max(1, where=kept, initial=np.finfo("f4").min))


def test_an_indirect_view_gathers_and_scatters():
    x, order = normal(16, 16), np.random.default_rng(0).permutation(16).astype(np.uint16)

    def body(x, index):
        gathered, scattered = tile(x.shape), filled(x.shape, 0.0)
        nisa.tensor_scalar(gathered, x.indirect(index), nl.multiply, 2.0)
        nisa.activation(scattered.indirect(index), nl.copy, gathered)
        return gathered, scattered

    np.testing.assert_array_equal(clean(body, x, order[:, None]), [2 * x[:, order], 2 * x])
