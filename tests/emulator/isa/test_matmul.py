import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.emulator.isa.tiles import clean, filled, integers, into, normal, only, run, tile
from workbench.emulator.numerics import arithmetic

import nki.isa as nisa
import nki.language as nl


def product(shape, dtype=nl.float32, **options):
    return into(lambda dst, a, b: nisa.nc_matmul(dst, a, b, **options), shape, dtype, nl.psum)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float8_e4m3", "float8_e5m2"])
def test_products_accumulate_in_float32(dtype):
    a, b = normal(128, 16, dtype=dtype), normal(128, 3, 8, dtype=dtype)
    expected = np.einsum("km,kij->mij", a.astype(float), b.astype(float))
    np.testing.assert_allclose(clean(product((16, 3, 8)), a, b), expected, atol=2e-5)


def test_tfloat32_operands_lose_their_low_bits():
    x = np.full((1, 1), 1 + 2**-12, np.float32)
    body = into(lambda d, x: nisa.nc_matmul(d, x.view(nl.tfloat32), x), buffer=nl.psum)
    assert clean(body, x) == 1 + 2**-12


def test_double_row_contracts_the_first_free_axis_too():
    a, b = (normal(32, 2, n, dtype=ml_dtypes.float8_e4m3) for n in (16, 32))
    body = product((16, 32), perf_mode=nisa.matmul_perf_mode.double_row)
    expected = np.einsum("krm,krn->mn", a.astype(float), b.astype(float))
    np.testing.assert_allclose(clean(body, a, b, target="trn2"), expected, atol=1e-5)


def test_tiling_modes_leave_the_product_as_it_is():
    a, b = normal(128, 32), normal(128, 8)

    def body(a, b):
        dst = tile((64, 8), buffer=nl.psum)
        for row, column in ((0, 0), (64, 0), (64, 32)):
            rows, tiling = (
                slice(row, row + 64),
                {"tile_position": (row, column), "tile_size": (64, 32)},
            )
            nisa.nc_matmul(dst[column : column + 32], a[rows], b[rows], **tiling)
        return dst

    np.testing.assert_allclose(
        clean(body, a, b), np.vstack([a.T @ b, a[64:].T @ b[64:]]), atol=1e-4
    )


def test_accumulate_overwrites_or_adds_as_told():
    def body():
        one, dst = filled((1, 1), 1.0), tile((1, 1), buffer=nl.psum)
        for accumulate in (None, None, False, True, None):
            nisa.nc_matmul(dst, one, one, accumulate=accumulate)
        return dst

    done = run(body, target="trn1")
    assert (done.output, done.findings) == (3, [])
    matmuls = [i for i in done.trace if i.op == "nc_matmul"]
    assert [i.attrs["adds"] for i in matmuls] == [False, True, False, True, True]
    assert all(region.buffer.space == "sbuf" for i in matmuls for region in i.reads)


windows = st.tuples(
    st.sampled_from([slice(0, 32), slice(32, 64), slice(0, 64)]),
    st.builds(slice, st.integers(0, 5), st.integers(6, 12), st.integers(1, 3)),
)


@given(st.lists(windows, max_size=6))
def test_default_accumulation_is_decided_for_each_element(writes):
    def body():
        ones, dst = filled((1, 64), 1.0), filled((64, 12), 100.0, buffer=nl.psum)
        for window in writes:
            height, width = dst[window].shape
            nisa.nc_matmul(dst[window], ones[:, :height], ones[:, :width])
        return dst

    counts = np.zeros((64, 12))
    for window in writes:
        counts[window] += 1
    np.testing.assert_array_equal(run(body).output, np.where(counts, counts, 100))


def test_zeroing_psum_starts_the_accumulation_afresh():
    def body():
        one, dst = filled((1, 1), 1.0), tile((1, 1), buffer=nl.psum)
        for _ in range(2):
            nisa.memset(dst, 0.0)
            nisa.nc_matmul(dst, one, one)
            nisa.nc_matmul(dst, one, one)
        return dst

    assert clean(body, target="trn1") == 2


def test_a_bfloat16_destination_rounds_at_each_step():
    def body():
        one, dst = filled((1, 1), 1.0), tile((1, 1), nl.bfloat16, nl.psum)
        for term in (256.0, 1.0, 1.0):
            nisa.nc_matmul(dst, one, filled((1, 1), term))
        return dst

    assert clean(body) == 256


def test_a_false_onezero_hint():
    ones, body = np.ones((2, 2), np.float32), product((2, 2), is_moving_onezero=True)
    assert (clean(body, 3 * ones, ones) == 6).all()
    only(run(body, ones, 3 * ones).findings, "unverified-semantics", "is_moving_onezero")


@pytest.mark.parametrize(("buffer", "engine"), [(nl.psum, "tensor"), (nl.sbuf, "vector")])
def test_nc_transpose_is_bit_exact(buffer, engine):
    x = integers(0, 2**31, (5, 3, 4))
    done = run(into(nisa.nc_transpose, (12, 5), buffer=buffer), x)
    np.testing.assert_array_equal(done.output, x.reshape(5, 12).T)
    assert (done.findings, done.trace[1].engine) == ([], engine)


def test_transposing_infinity_is_exact_from_trn2():
    x = np.array([[1, np.inf], [3, 4]], np.float32)
    body, identity = product((2, 2), is_transpose=True), np.eye(2, dtype=np.float32)
    np.testing.assert_array_equal(clean(body, x, identity, target="trn2"), x.T)
    only(run(body, x, identity, target="trn1").findings, "unverified-semantics", "inf")


def dequantized(packed, scales, element):
    """The values of (P, F) packed words as (P, F, 4), by the OCP definition."""
    if element is ml_dtypes.float4_e2m1fn:
        codes = np.stack([packed // 16**n % 16 for n in range(4)], axis=-1)
        values = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes % 8] * np.where(codes > 7, -1, 1)
    else:
        values = packed[..., None].view(element).astype(float)
    rows = [p // 32 * 32 + p % 32 // 8 for p in range(len(packed))]
    return values * 2.0 ** (scales[rows].astype(int) - 127)[..., None]


@pytest.mark.parametrize(
    ("name", "top", "version"),
    [("float8_e4m3fn", 7, None), ("float8_e5m2", 14, None), ("float8_e4m3fn", 8, "0.4")],
)
def test_quantize_mx(name, top, version):
    x = (normal(64, 6, 4) * 2.0 ** integers(-9, 9, (1, 6, 1))).astype(ml_dtypes.bfloat16)
    x[:8, 0] = 0

    def body(x):
        packed, scales = tile((64, 6), getattr(nl, f"{name}_x4")), filled((64, 6), 0, nl.uint8)
        nisa.quantize_mx(packed, x, scales[4:])
        return packed.view(nl.uint32), scales

    packed, scales = clean(body, x, nki_version=version)
    largest = np.abs(x.astype(float)).reshape(8, 8, 6, 4).max(axis=(1, 3))
    codes = np.floor(np.log2(np.maximum(largest, 1e-99))) - top + 127
    np.testing.assert_array_equal(scales[[4, 5, 6, 7, 36, 37, 38, 39]], codes.clip(0))
    got = dequantized(packed, scales[4:], getattr(ml_dtypes, name))
    np.testing.assert_allclose(got, x.astype(float), rtol=1 / 8, atol=1e-6)


def test_nc_matmul_mx():
    left = normal(64, 6, 4, dtype=ml_dtypes.float8_e5m2).view(np.uint32)[..., 0]
    right = integers(0, 2**16, (64, 5), np.uint16)
    left_scale, right_scale = (integers(124, 130, (36, n), np.uint8) for n in (6, 5))

    def twice(dst, left, right, left_scale, right_scale):
        operands = left.view(nl.float8_e5m2_x4), right.view(nl.float4_e2m1fn_x4)
        for _ in range(2):
            nisa.nc_matmul_mx(dst, *operands, left_scale.view(nl.float8_e8m0fnu), right_scale)

    got = clean(into(twice, (6, 5), nl.float32, nl.psum), left, right, left_scale, right_scale)
    a = dequantized(left, left_scale, ml_dtypes.float8_e5m2)
    b = dequantized(right, right_scale, ml_dtypes.float4_e2m1fn)
    np.testing.assert_allclose(got, 2 * np.einsum("kmq,knq->mn", a, b), rtol=1e-5)


@pytest.mark.parametrize("address", [None, (0, 0)])
def test_an_operand_that_is_rewritten_between_products_is_read_afresh(address):
    def body(ones):
        moving = nl.ndarray((4, 2), nl.bfloat16, address=address)
        alias = nl.ndarray((4, 2), nl.bfloat16, address=address) if address else moving
        total = nl.ndarray((1, 2), nl.float32, nl.psum)
        for step, value in enumerate((1.0, 10.0)):
            nisa.memset(alias, value)
            nisa.nc_matmul(total, ones, moving, accumulate=step > 0)
        return total

    assert clean(body, np.ones((4, 1), ml_dtypes.bfloat16)).tolist() == [[44, 44]]


@pytest.mark.parametrize(
    ("moving", "options", "words"),
    [
        (lambda b: filled((32, 16), 1.0, nl.bfloat16)[:, :8], {}, "moving bfloat16"),
        (lambda b: filled((32, 16), 1.0, buffer=nl.psum)[:, :8], {}, "moving is in psum"),
        (lambda b: b[:, :8], {"tile_size": (64, 64)}, "pass both"),
        (lambda b: b[:, :8], {"tile_size": [64, 64]}, "pass both"),
    ],
)
def test_a_faulty_matmul_is_reported_each_time_after_a_sound_one_like_it(moving, options, words):
    def body(a, b):
        dst = tile((4, 8), buffer=nl.psum)
        nisa.nc_matmul(dst, a, b[:, :8])
        for _ in range(3):
            nisa.nc_matmul(dst, a, moving(b), **options)
        return dst

    (finding,) = run(body, normal(32, 4), normal(32, 16)).findings
    assert words in finding.message and finding.count == 3


@pytest.mark.parametrize("stray", [0, -0.0, np.inf, np.nan])
@pytest.mark.parametrize("diagonal", [[2, 2, 2], [-3, 0, 0.1]])
def test_a_diagonal_gives_the_bits_of_the_whole_product(diagonal, stray):
    left, right = np.diag(np.float32(diagonal)), np.float32(np.arange(-7, 8).reshape(3, 5) / 7)
    right[0, 1] = stray
    with np.errstate(invalid="ignore"):
        assert (
            arithmetic.multiply(*map(arithmetic.Factor, (left, right))).tobytes()
            == (left.T @ right).tobytes()
        )
