"""Kernels of one instruction each, which ask a device what the documentation leaves open."""

from __future__ import annotations

from typing import Any

import nki
import nki.isa as nisa
import nki.language as nl

OPERATORS = {
    "add": nl.add,
    "arctan": nl.arctan,
    "copy": nl.copy,
    "divide": nl.divide,
    "exp": nl.exp,
    "gelu": nl.gelu,
    "greater": nl.greater,
    "left_shift": nl.left_shift,
    "log": nl.log,
    "maximum": nl.maximum,
    "multiply": nl.multiply,
    "prelu": nl.prelu,
    "reciprocal": nl.reciprocal,
    "right_shift": nl.right_shift,
    "rsqrt": nl.rsqrt,
    "sigmoid": nl.sigmoid,
    "sin": nl.sin,
    "sqrt": nl.sqrt,
    "subtract": nl.subtract,
    "tanh": nl.tanh,
}
ENGINES = {"vector": nisa.engine.vector, "gpsimd": nisa.engine.gpsimd}


def loaded(source: nl.NkiTensor) -> nl.NkiTensor:
    tile = nl.ndarray(source.shape, dtype=source.dtype, buffer=nl.sbuf)
    nisa.dma_copy(dst=tile, src=source)
    return tile


def stored(tile: nl.NkiTensor) -> nl.NkiTensor:
    result = nl.ndarray(tile.shape, dtype=tile.dtype, buffer=nl.shared_hbm)
    nisa.dma_copy(dst=result, src=tile)
    return result


def copied(tile: nl.NkiTensor, dtype: Any) -> nl.NkiTensor:
    copy = nl.ndarray(tile.shape, dtype=dtype, buffer=nl.sbuf)
    nisa.tensor_copy(dst=copy, src=tile, engine=nisa.engine.vector)
    return copy


def column_of(value: float, partitions: int) -> nl.NkiTensor:
    column = nl.ndarray((partitions, 1), dtype=nl.float32, buffer=nl.sbuf)
    nisa.memset(dst=column, value=value)
    return column


@nki.jit
def pairwise(a: nl.NkiTensor, b: nl.NkiTensor, op: str, engine: str) -> nl.NkiTensor:
    tile = loaded(a)
    nisa.tensor_tensor(tile, tile, loaded(b), op=OPERATORS[op], engine=ENGINES[engine])
    return stored(tile)


@nki.jit
def halved(a: nl.NkiTensor) -> nl.NkiTensor:
    tile = loaded(a)
    nisa.tensor_scalar(tile, tile, nl.multiply, 0.5, engine=nisa.engine.vector)
    return stored(tile)


@nki.jit
def cast(a: nl.NkiTensor, through: str, dtype: str) -> nl.NkiTensor:
    return stored(copied(copied(loaded(a), through), dtype))


@nki.jit
def activate(a: nl.NkiTensor, op: str, scale: float, bias: float) -> nl.NkiTensor:
    tile = loaded(a)
    # On trn1 log needs a tile as its bias, copy needs a constant, and reciprocal takes none.
    if op == "reciprocal":
        nisa.activation(tile, OPERATORS[op], tile, scale=scale)
    elif op == "copy":
        nisa.activation(tile, OPERATORS[op], tile, bias=bias, scale=scale)
    else:
        nisa.activation(tile, OPERATORS[op], tile, bias=column_of(bias, a.shape[0]), scale=scale)
    return stored(tile)


@nki.jit
def biased(a: nl.NkiTensor, op: str, bias: float, as_tile: bool) -> nl.NkiTensor:
    tile = loaded(a)
    operand = column_of(bias, a.shape[0]) if as_tile else bias
    nisa.activation(tile, OPERATORS[op], tile, bias=operand)
    return stored(tile)


@nki.jit
def transposed_to_byte_8(a: nl.NkiTensor) -> nl.NkiTensor:
    wide = nl.ndarray((a.shape[1], 2 * a.shape[0]), dtype=a.dtype, buffer=nl.sbuf)
    part = wide[:, 4 : 4 + a.shape[0]]
    nisa.dma_transpose(part, loaded(a))
    return stored(part)


@nki.jit
def half_by_its_own_stride(a: nl.NkiTensor) -> nl.NkiTensor:
    half = loaded(a)[:, 1]
    width = a.shape[2]
    return stored(half.ap([[width, a.shape[0]], [1, width]]))


@nki.jit
def invert(a: nl.NkiTensor) -> nl.NkiTensor:
    tile = loaded(a)
    nisa.reciprocal(tile, tile)
    return stored(tile)


@nki.jit
def row_total(a: nl.NkiTensor, op: str) -> nl.NkiTensor:
    total = nl.ndarray((a.shape[0], 1), dtype=a.dtype, buffer=nl.sbuf)
    nisa.tensor_reduce(total, OPERATORS[op], loaded(a), axis=1)
    return stored(total)


@nki.jit
def product(a: nl.NkiTensor, b: nl.NkiTensor, onto_zeros: bool, hinted: bool) -> nl.NkiTensor:
    sums = nl.ndarray((a.shape[1], b.shape[1]), dtype=nl.float32, buffer=nl.psum)
    if onto_zeros:
        nisa.memset(dst=sums, value=0.0)
    nisa.nc_matmul(sums, loaded(a), loaded(b), is_stationary_onezero=hinted, accumulate=onto_zeros)
    return stored(copied(sums, nl.float32))


@nki.jit
def transposed(a: nl.NkiTensor) -> nl.NkiTensor:
    turned = nl.ndarray((a.shape[1], a.shape[0]), dtype=a.dtype, buffer=nl.psum)
    nisa.nc_transpose(turned, loaded(a), engine=nisa.engine.tensor)
    return stored(copied(turned, a.dtype))


@nki.jit
def filled(value: int, dtype: Any) -> nl.NkiTensor:
    tile = nl.ndarray((1, 4), dtype=dtype, buffer=nl.sbuf)
    nisa.memset(dst=tile, value=value)
    return stored(tile)


@nki.jit
def copied_to_one_place(a: nl.NkiTensor) -> nl.NkiTensor:
    place = column_of(0.0, 1)
    nisa.tensor_copy(place.ap([[1, 1], [0, a.shape[1]]]), loaded(a), engine=nisa.engine.vector)
    return stored(place)


@nki.jit
def count_up(offset: int, length: int) -> nl.NkiTensor:
    tile = nl.ndarray((1, length), dtype=nl.int32, buffer=nl.sbuf)
    nisa.iota(tile, [[1, length]], offset=offset)
    return stored(tile)


@nki.jit
def scatter(rows: nl.NkiTensor, indices: nl.NkiTensor) -> nl.NkiTensor:
    count, width = rows.shape
    tile = nl.ndarray(rows.shape, dtype=rows.dtype, buffer=nl.sbuf)
    nisa.memset(dst=tile, value=0.0)
    result = stored(tile)
    places = result.ap([[width, count], [1, width]], vector_offset=loaded(indices), indirect_dim=0)
    nisa.dma_copy(dst=places, src=loaded(rows), oob_mode=nisa.oob_mode.skip)
    return result


@nki.jit
def repeat_load(a: nl.NkiTensor, count: int) -> nl.NkiTensor:
    """Every second column, so that the compiler cannot join the loads."""
    tile = nl.ndarray((a.shape[0], count), dtype=a.dtype, buffer=nl.sbuf)
    for step in range(count):
        nisa.dma_copy(tile[:, step : step + 1], a[:, 2 * step : 2 * step + 1])
    return stored(tile)


# In the kernels below every step needs the one before, so that the compiler can drop none.


@nki.jit
def repeat_on_tile(a: nl.NkiTensor, instruction: str, count: int) -> nl.NkiTensor:
    tile = loaded(a)
    other = loaded(a)
    column = column_of(0.0, a.shape[0])
    for _ in range(count):
        if instruction in ENGINES:
            nisa.tensor_tensor(tile, tile, other, op=nl.add, engine=ENGINES[instruction])
        elif instruction == "tensor_scalar":
            nisa.tensor_scalar(tile, tile, nl.multiply, 0.5, engine=nisa.engine.vector)
        elif instruction == "reciprocal":
            nisa.reciprocal(tile, tile)
        else:
            nisa.activation(tile, nl.tanh, tile, bias=column)
            if instruction == "handover":
                nisa.tensor_scalar(tile, tile, nl.multiply, 0.5, engine=nisa.engine.vector)
    return stored(tile)


@nki.jit
def repeat_matmul(a: nl.NkiTensor, count: int) -> nl.NkiTensor:
    tile = loaded(a)
    sums = nl.ndarray(a.shape, dtype=nl.float32, buffer=nl.psum)
    for step in range(count):
        nisa.nc_matmul(sums, tile[:, 0:128], tile, accumulate=step > 0)
    return stored(copied(sums, nl.float32))


@nki.jit
def repeat_round_trip(a: nl.NkiTensor, count: int) -> nl.NkiTensor:
    source = a
    for _ in range(count):
        scratch = nl.ndarray(a.shape, dtype=a.dtype, buffer=nl.private_hbm)
        nisa.dma_copy(scratch, loaded(source))
        source = scratch
    return stored(loaded(source))


@nki.jit
def repeat_gather(table: nl.NkiTensor, count: int) -> nl.NkiTensor:
    rows = table.shape[0]
    index = loaded(table)
    for _ in range(count):
        found = nl.ndarray(table.shape, dtype=table.dtype, buffer=nl.sbuf)
        nisa.dma_copy(found, table.ap([[1, rows], [1, 1]], vector_offset=index, indirect_dim=0))
        index = found
    return stored(index)
