"""Short kernels for the tests of what is built around a run: cards, stepping, files and sweeps."""

import numpy as np

import nki
import nki.isa as nisa
import nki.language as nl


def ramp(columns=8, dtype=np.float32, rows=4):
    return np.arange(rows * columns).reshape(rows, columns).astype(dtype)


@nki.jit
def double(x, tile=4):
    """Skips the last columns if `tile` does not divide them."""
    rows, columns = x.shape
    out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
    for i in range(columns // tile):
        part = nl.ndarray((rows, tile), x.dtype, buffer=nl.sbuf)
        nisa.dma_copy(part, x[:, i * tile : (i + 1) * tile])
        nisa.tensor_scalar(part, part, nl.multiply, 2.0)
        nisa.dma_copy(out[:, i * tile : (i + 1) * tile], part)
    return out


@nki.jit
def count_up(x, times):
    """Adds 1 to its argument in place, `times` times."""
    total = nl.ndarray(x.shape, x.dtype, buffer=nl.sbuf)
    nisa.dma_copy(total, x)
    for _ in range(times):
        nisa.tensor_scalar(total, total, nl.add, 1.0)
    nisa.dma_copy(x, total)
    return x


@nki.jit
def gather(x, rows):
    index = nl.ndarray(rows.shape, rows.dtype, buffer=nl.sbuf)
    nisa.dma_copy(index, rows)
    picked = nl.ndarray((rows.shape[0], x.shape[1]), x.dtype, buffer=nl.sbuf)
    nisa.dma_copy(picked, x.vector_select(0, index))
    out = nl.ndarray(picked.shape, x.dtype, buffer=nl.shared_hbm)
    nisa.dma_copy(out, picked)
    return out
