"""Kernels within the few operations that the stand-in SDK has."""

import numpy as np

import workbench  # noqa: F401

import nki
import nki.isa as nisa
import nki.language as nl

X = np.arange(12, dtype=np.float32).reshape(3, 4)


def apply(x, op, operand):
    tile = nl.ndarray(x.shape, x.dtype, buffer=nl.sbuf)
    nisa.dma_copy(tile, x)
    nisa.tensor_scalar(tile, tile, op, operand, engine=nisa.engine.vector)
    out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
    nisa.dma_copy(out, tile)
    return out


@nki.jit
def scale(x, factor=2.0):
    return apply(x, nl.multiply, factor)


@nki.jit
def increment_in_place(x):
    tile = nl.ndarray(x.shape, x.dtype, buffer=nl.sbuf)
    nisa.dma_copy(tile, x)
    nisa.tensor_scalar(tile, tile, nl.add, 1.0, engine=nisa.engine.vector)
    nisa.dma_copy(x, tile)
    return x


@nki.jit
def write_and_return_another(x):
    out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
    nisa.dma_copy(out, x)
    nisa.dma_copy(x, apply(x, nl.add, 1.0))
    return out
