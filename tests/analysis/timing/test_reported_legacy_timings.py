"""Small legacy kernels with the mechanisms behind times that others measured on devices."""

import numpy as np

import workbench as wb

import neuronxcc.nki.isa as nisa
import neuronxcc.nki.language as nl


def test_a_transposed_bfloat16_tile_is_multiplied_as_bfloat16():
    def product(a, b):
        out = nl.ndarray((128, 128), dtype=nl.float32, buffer=nl.shared_hbm)
        flipped = nisa.nc_transpose(nl.load(a), dtype=nl.bfloat16)
        nl.store(out, nl.copy(nisa.nc_matmul(flipped, nl.load(b))))
        return out

    x = wb.Spec((128, 128), "bfloat16")
    matmul = [i for i in wb.estimate(product, x, x, target="trn1").trace if i.op == "nc_matmul"][-1]
    assert [region.dtype for region in matmul.reads] == ["bfloat16", "bfloat16"]


def fastest_ns(timeline):
    assert "the legacy compiler may merge" in timeline.range_ns.largest
    return timeline.range_ns[0]


def test_the_range_allows_for_a_loop_that_is_vectorised():
    """Autocomp's last conv1d makes 65,536 such iterations at 7 ns each."""

    def window_sums(x, w):
        data, taps, result = nl.load(x), nl.load(w), nl.zeros((128, 2048), x.dtype)
        for at in nl.affine_range(2048):
            product = nisa.tensor_tensor(data[:, nl.ds(at, 3)], taps, op=np.multiply)
            result[:, nl.ds(at, 1)] = nisa.tensor_reduce(np.add, product, axis=[1])

    x, w = wb.Spec((128, 2050), "float32"), wb.Spec((128, 3), "float32")
    timeline = wb.estimate(window_sums, x, w, target="trn1")
    assert (fastest_ns(timeline) - timeline.launch_ns) / 2048 < 15


def test_the_range_allows_for_a_refilled_tile_that_gets_several_buffers():
    """A CS149 conv2d takes 310 ns for each such round."""

    def rows(x, w):
        weights, total = nl.load(w), nl.zeros((128, 222), nl.float32, buffer=nl.psum)
        row = nl.ndarray((128, 224), dtype=x.dtype, buffer=nl.sbuf)
        for r in nl.sequential_range(x.shape[1]):
            nisa.dma_copy(dst=row, src=x[:, r, :])
            for j in nl.sequential_range(3):
                total += nisa.nc_matmul(weights, row[:, j : j + 222])

    x, w = wb.Spec((128, 224, 224), "float16"), wb.Spec((128, 128), "float16")
    assert fastest_ns(wb.estimate(rows, x, w, target="trn2", lnc=1)) / 224 < 310


def test_the_range_holds_both_reported_rates_of_short_rows_on_trn1():
    """Autocomp's GEMM moves 241 GB/s in such loads, and AWS's tutorial about 100."""

    def copy(x):
        out = nl.ndarray(x.shape, dtype=x.dtype, buffer=nl.shared_hbm)
        for i in nl.affine_range(x.shape[0] // 128):
            for j in nl.affine_range(x.shape[1] // 1024):
                part = nl.ds(128 * i, 128), nl.ds(1024 * j, 1024)
                nl.store(out[part], nl.load(x[part]))
        return out

    timeline = wb.estimate(copy, wb.Spec((4096, 8192), "bfloat16"), target="trn1")
    assert fastest_ns(timeline) < timeline.hbm_bytes / 241
    assert timeline.hbm_bytes / 100 < timeline.range_ns[1]
