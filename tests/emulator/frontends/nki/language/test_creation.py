import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import stats

import workbench as wb
from tests.emulator.frontends.nki.launching import clean, counting, fatal, on_hbm, randoms

import nki.isa as nisa
import nki.language as nl

DTYPES = {
    nl.bool_: np.bool_,
    nl.int8: np.int8,
    nl.int16: np.int16,
    nl.int32: np.int32,
    nl.uint8: np.uint8,
    nl.uint16: np.uint16,
    nl.uint32: np.uint32,
    nl.float16: np.float16,
    nl.float32: np.float32,
    nl.tfloat32: np.float32,
    nl.bfloat16: ml_dtypes.bfloat16,
    nl.float8_e4m3: ml_dtypes.float8_e4m3,
    nl.float8_e4m3fn: ml_dtypes.float8_e4m3fn,
    nl.float8_e5m2: ml_dtypes.float8_e5m2,
    nl.float8_e8m0fnu: ml_dtypes.float8_e8m0fnu,
}


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_comes_back_as_numpys(dtype):
    assert isinstance(dtype, nl.DType)
    result = clean(on_hbm(lambda: nl.ones((2, 3), dtype)))
    assert_array_equal(result, np.ones((2, 3), DTYPES[dtype]), strict=True)


@pytest.mark.parametrize(
    ("dtype", "words"),
    [(nl.float8_e4m3fn_x4, "u4"), (nl.float8_e5m2_x4, "u4"), (nl.float4_e2m1fn_x4, "u2")],
)
def test_packed_dtypes_move_as_words(dtype, words):
    x = counting(4, 8, dtype=np.uint8)
    assert_array_equal(
        clean(on_hbm(lambda t: nl.load(t.view(dtype)), x)), x.view(words), strict=True
    )


@pytest.mark.parametrize(
    ("shape", "buffer"),
    [((4, 5), nl.sbuf), ((4, 5), nl.psum), ((300, 1001), nl.shared_hbm), ((7,), nl.hbm)],
)
def test_full(shape, buffer):
    run = on_hbm(lambda: nl.full(shape, 3, nl.float32, buffer))
    assert_array_equal(run.output, np.full(shape, 3))
    assert [finding.code for finding in run.findings] == ["wont-compile"] * nl.is_hbm(buffer)


def test_tensors_like_another():
    def body(x):
        empty = nl.empty_like(x, nl.int8, nl.sbuf)
        assert (empty.shape, empty.dtype, empty.buffer) == (x.shape, nl.int8, nl.sbuf)
        assert nl.empty_like(empty, transpose_axes=(1, 0)).shape == (5, 3)
        return nl.zeros_like(empty)

    assert_array_equal(clean(on_hbm(body, randoms(3, 5))), np.zeros((3, 5), np.int8), strict=True)


def test_constants(tmp_path):
    np.save(tmp_path / "table.npy", table := counting(3, 4))
    for constant in (table, str(tmp_path / "table.npy")):
        assert_array_equal(clean(on_hbm(lambda c=constant: nl.shared_constant(c))), table)
    assert_array_equal(clean(on_hbm(lambda: nl.shared_identity_matrix(5, nl.bfloat16))), np.eye(5))


@pytest.mark.parametrize("target", ["trn1", "trn3"])
def test_rand_is_uniform_and_follows_its_seed(target):
    def draw(seed, dtype=nl.float32):
        nl.random_seed(nl.full((1, 1), seed, nl.int32))
        return nl.rand((128, 32), dtype)

    first, again, other = (clean(on_hbm(draw, seed, target=target)) for seed in (1, 1, 2))
    assert_array_equal(first, again)
    assert (first != other).mean() > 0.99
    assert stats.kstest(first.ravel(), "uniform").pvalue > 1e-3
    assert clean(on_hbm(draw, 1, nl.bfloat16, target=target)).max() < 1


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        (((256, 4), nl.float32), "invalid-operand", "256 partitions"),
        (((4,), nl.float32), "invalid-operand", "two dimensions"),
        (((4, 4), nl.float32, "sbuf"), "wont-compile", "nl.sbuf"),
        (((4, 4), nl.float32, nl.sbuf, "", (5, 0)), "invalid-operand", "multiple of 32"),
        (((4, 4), nl.float32, nl.psum, "", (0, 256)), "NCC_IBIR110", "bank"),
    ],
)
def test_a_doubtful_allocation_is_reported(arguments, code, words):
    def kernel():
        nl.ndarray(*arguments)

    (finding,) = wb.run(kernel).findings
    assert finding.code == code
    assert words in finding.message


@pytest.mark.parametrize("shape", [(4, 0), (4, -1), (4, 2.0), None])
def test_an_impossible_shape_stops_the_kernel(shape):
    assert fatal(wb.run, lambda: nl.ndarray(shape, nl.float32)).code == "invalid-operand"


def test_an_absurd_allocation_stops_at_the_limit(monkeypatch):
    finding = fatal(wb.run, lambda: nl.ndarray((10**6, 10**6), nl.float32, nl.shared_hbm))
    assert finding.code == "emulator-limit"
    assert "WORKBENCH_MAX_BYTES" in finding.message
    monkeypatch.setenv("WORKBENCH_MAX_BYTES", "1000")
    assert fatal(wb.run, lambda: nl.ndarray((16, 16), nl.float32)).code == "emulator-limit"


def test_kinds_of_memory():
    memories = [nl.sbuf, nl.psum, nl.private_hbm, nl.shared_hbm]
    assert memories == list(nl.MemoryRegion) and nl.hbm is nl.private_hbm
    tests = [nl.is_sbuf, nl.is_psum, nl.is_on_chip, nl.is_hbm]
    table = [[test(memory) for memory in memories] for test in tests]
    assert table == [[1, 0, 0, 0], [0, 1, 0, 0], [1, 1, 0, 0], [0, 0, 1, 1]]


def test_an_argument_is_in_either_kind_of_hbm():
    def kernel(x):
        assert x.buffer == nl.hbm and x.buffer == nl.shared_hbm and x.buffer != nl.sbuf
        assert nl.is_hbm(x.buffer) and nl.hbm != nl.shared_hbm
        return nl.zeros_like(x)

    assert not wb.run(kernel, randoms(2, 2)).output.any()


@pytest.mark.parametrize(("target", "generation", "mib"), [("inf2", 2, 24), ("trn2", 3, 28)])
def test_a_kernel_sees_its_target(target, generation, mib):
    def kernel():
        size = nl.tile_size
        assert (size.pmax, size.psum_bank_fmax, size.gemm_moving_fmax) == (128, 512, 512)
        assert size.sbuf_fmax * 4 == size.sbuf_fmax_bytes < size.sbuf_size_bytes / 128
        version = nisa.get_nc_version()
        return (
            version.value,
            version >= nisa.nc_version.gen3,
            size.sbuf_size_bytes,
            nisa.get_nc_sub_version(),
        )

    assert clean(wb.run(kernel, target=target)) == (generation, generation > 2, mib * 2**20, 0)
