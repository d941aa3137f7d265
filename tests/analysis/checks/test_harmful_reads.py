"""An unwritten value is a finding only if it can reach an output, an index or a branch."""

import tracemalloc

import numpy as np
import pytest

import workbench as wb
from tests.analysis.checks.support import X, emulate, filled, findings, load, only, store

import nki.isa as nisa
import nki.language as nl


def padded(x):
    """Doubled, with rows from 64 on unwritten."""
    tile = nl.ndarray((128, 8), nl.float32, nl.sbuf)
    nisa.dma_copy(tile[:64], x[:64])
    nisa.tensor_scalar(tile, tile, nl.multiply, 2.0)  # fault
    return tile


def as_integers(x, rows):
    return store(nl.copy(padded(x), dtype=nl.int32)[:rows])


def transposed(x, rows):
    result, tile = nl.ndarray((8, 128), nl.float32, nl.psum), filled((8, 128))
    nisa.nc_transpose(result, padded(x))
    nisa.tensor_copy(tile, result)
    return store(tile[:, :rows])


def contracted(x, rows):
    tile, result, copy = padded(x), nl.ndarray((8, 8), nl.float32, nl.psum), filled((8, 8))
    nisa.nc_matmul(result, tile[:rows], tile[:rows])
    nisa.tensor_copy(copy, result)
    return store(copy)


def overwritten(x, rows):
    tile = padded(x)
    nisa.dma_copy(tile[rows:] if rows > 64 else tile[64:], x[rows:])
    return store(tile)


def in_place(x, rows):
    nisa.dma_copy(x[:rows], padded(x)[:rows])
    return store(filled((1, 1)))


def through_registers(x, rows):
    """The bad rows reach the output only by the Scalar engine's running sum."""
    total, ones = nl.ndarray((128, 1), nl.float32, nl.sbuf), filled((128, 8))
    start, go_on = nisa.reduce_cmd.reset_reduce, nisa.reduce_cmd.reduce
    nisa.activation(filled((128, 8)), nl.copy, padded(x), reduce_op=nl.add, reduce_cmd=start)
    nisa.activation(
        filled((128, 8)), nl.copy, ones, reduce_op=nl.add, reduce_res=total, reduce_cmd=go_on
    )
    return store(total[:rows])


def through_an_alias(x, rows):
    tile, alias = (nl.ndarray((128, 8), nl.float32, nl.sbuf, address=(0, 0)) for _ in range(2))
    nisa.tensor_copy(tile, padded(x))
    return store(alias[:rows])


KERNELS = as_integers, transposed, contracted, overwritten, in_place


@pytest.mark.parametrize("kernel", [*KERNELS, through_registers, through_an_alias])
def test_padding_matters_only_if_it_is_stored(kernel):
    assert findings(kernel, X.copy(), 64) == []
    only(findings(kernel, X.copy(), 65), "uninitialized-read", "warning")


def test_padding_leaves_the_stored_values_right():
    assert np.array_equal(emulate(as_integers, X, 64).output, 2 * X[:64])


def test_an_index_matters_though_what_it_fetches_is_not_used():
    def kernel(x):
        unwritten, rows = nl.ndarray((128, 1), nl.int32, nl.sbuf), filled((128, 1), 0, nl.int32)
        nisa.tensor_copy(rows, unwritten)  # fault
        load(x.ap([[8, 128], [1, 8]], vector_offset=rows))
        return store(load(x))

    only(findings(kernel, X), "uninitialized-read")


def test_a_loop_s_bound_matters():
    def kernel(x):
        count, register = filled((1, 1), 0, nl.int32), nisa.register_alloc()
        nisa.tensor_copy(count, nl.ndarray((1, 1), nl.int32, nl.sbuf))  # fault
        nisa.register_load(register, count)
        nl.fori_loop(0, register, lambda i: load(x))
        return store(load(x))

    only(findings(kernel, X), "uninitialized-read")


def test_a_nan_that_the_kernel_s_own_data_holds_is_still_noted():
    def kernel(x):
        padded(x)
        return store(nl.copy(load(x), dtype=nl.int32))  # fault

    only(findings(kernel, X * np.nan), "unverified-semantics")


def test_padding_hides_no_overflow_beside_it():
    def kernel(x):
        return store(nl.copy(padded(x), dtype=nl.float8_e4m3fn)[:64])

    assert "600 is beyond float8_e4m3fn" in str(findings(kernel, X * 0 + 300, target="trn3"))


def test_a_tile_that_was_filled_anew_hides_no_nan():
    def kernel(x):
        tile = padded(x)
        nisa.dma_copy(tile, x)
        return store(nl.copy(tile, dtype=nl.int32))  # fault

    only(findings(kernel, X * np.nan), "unverified-semantics")


def stream(x, unwritten_read):
    """A long chain of fresh tiles, after one read of a tile that nothing wrote."""
    out = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
    bias = nl.add(nl.ndarray((128, 1), x.dtype, nl.sbuf), 1.0)
    tile = nl.load(x)
    for _ in range(300):
        previous, tile = tile, nl.ndarray(x.shape, x.dtype, nl.sbuf)
        nisa.tensor_scalar(tile, previous, nl.add, bias if unwritten_read == "used" else 1.0)
    nisa.dma_copy(out[1:], tile[1:])  # not every partition, so each takes flags of its own
    nisa.dma_copy(out[:1], x[:1])
    return out


@pytest.mark.parametrize(("read", "codes"), [("dead", []), ("used", ["uninitialized-read"])])
def test_following_a_read_takes_no_memory_for_tiles_that_are_finished(read, codes):
    shape = 128, 2048
    timeline = wb.estimate(stream, wb.Spec(shape, "float32"), read, target="trn2")
    tracemalloc.start()
    try:
        found, (_, peak) = timeline.findings, tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert [finding.code for finding in found] == codes
    assert peak < 20 * np.prod(shape)  # a flag for each element of 20 tiles, of the 300


@pytest.mark.parametrize("padded_factor", ["stationary", "moving"])
@pytest.mark.parametrize("kept", [6, 7])
def test_padding_of_an_mx_factor_reaches_only_its_own_products(padded_factor, kept):
    def quantized(written):
        values = nl.ndarray((64, 32), nl.bfloat16)
        data, scale = nl.ndarray((64, 8), nl.float8_e4m3fn_x4), nl.ndarray((64, 8), nl.uint8)
        nisa.memset(values[:, :written], 1.0)
        nisa.quantize_mx(data, values, scale)  # fault
        return data, scale

    def kernel():
        is_left = padded_factor == "stationary"
        (left, left_scale), (right, right_scale) = map(quantized, (27, 32) if is_left else (32, 27))
        sums = nl.ndarray((8, 8), nl.float32, nl.psum)
        nisa.nc_matmul_mx(sums, left, right, left_scale, right_scale)
        return store(nl.copy(sums[:kept] if is_left else sums[:, :kept]))

    run = emulate(kernel, target="trn3")
    if kept == 6:
        assert (run.output == 256).all() and run.findings == []
    else:
        assert np.isnan(run.output).any()
        only(run.findings, "uninitialized-read")


def test_a_nan_is_followed_through_an_mx_scale_to_what_made_it():
    def kernel():
        values = filled((32, 8), 100, nl.bfloat16)
        nisa.activation(values, nl.exp, values)  # fault
        data, scale = nl.ndarray((32, 2), nl.float8_e4m3fn_x4), filled((32, 2), 0, nl.uint8)
        nisa.quantize_mx(data, values, scale)
        moved, sums = load(scale), nl.ndarray((2, 2), nl.float32, nl.psum)
        nisa.nc_matmul_mx(sums, data, data, moved, moved)
        return store(nl.copy(sums))

    only([f for f in findings(kernel, target="trn3") if f.rule == "non-finite"], "non-finite")
