"""Vector addition, a tile at a time, and kernels around single instructions."""

from __future__ import annotations

from typing import Any

import nki.isa as nisa
import nki.language as nl


def load(source: Any) -> Any:
    tile = nl.ndarray(source.shape, source.dtype, buffer=nl.sbuf)
    nisa.dma_copy(tile, source)
    return tile


def vector_add(a: Any, b: Any, width: int) -> Any:
    """Two loads, one addition and one store for every `width` columns."""
    result = nl.ndarray(a.shape, a.dtype, buffer=nl.shared_hbm)
    for start in range(0, a.shape[1], width):
        columns = slice(start, start + width)
        total = nl.ndarray((a.shape[0], width), a.dtype, buffer=nl.sbuf)
        nisa.tensor_tensor(total, load(a[:, columns]), load(b[:, columns]), nl.add)
        nisa.dma_copy(result[:, columns], total)
    return result


def combine(x: Any, op: str) -> None:
    tile = load(x)
    nisa.tensor_tensor(nl.ndarray(x.shape, x.dtype), tile, tile, getattr(nl, op))


def multiply(x: Any) -> None:
    tile = load(x)
    nisa.nc_matmul(nl.ndarray((1, x.shape[1]), nl.float32, buffer=nl.psum), tile[:, :1], tile)


def shift(x: Any) -> None:
    nisa.tensor_scalar(nl.ndarray(x.shape, x.dtype), load(x), nl.left_shift, 7)


def activate(x: Any, op: str, times: int) -> None:
    """Each activation reads the result of the one before."""
    tile = load(x)
    for _ in range(times):
        nisa.activation(tile, getattr(nl, op), tile)


def xor_beside_add(x: Any) -> None:
    tile = load(x)
    nisa.tensor_tensor(nl.ndarray(x.shape, x.dtype), tile, tile, nl.add)
    nisa.tensor_tensor(nl.ndarray(x.shape, x.dtype), tile, tile, nl.bitwise_xor)


def load_by_hardware(x: Any) -> None:
    for _ in range(2):
        nisa.dma_copy(nl.ndarray(x.shape, x.dtype), x, dge_mode=nisa.dge_mode.hwdge)
