"""The blocks of the random stream, and how they fill a caller's SBUF tiles."""

from __future__ import annotations

from typing import Any

import nki.isa as nisa
import nki.language as nl

from . import philox, threefry
from .distributions import write_normals, write_uniforms
from .words import (
    PARTITIONS,
    bitwise,
    copy,
    field,
    lower,
    new_tile,
    packed,
    spread,
    upper,
    write_fields,
    xor,
)

NKIObject: Any = getattr(nl, "NKIObject", object)  # the parser needs it; NKI 0.8 does not list it
PHILOX_WORDS = 23  # in a state: the first counter's low word, then the generator's own
THREEFRY_WORDS = 9


class Stream(NKIObject):
    """A state in SBUF, with the constants that its generator and method need."""

    def __init__(self, state: nl.NkiTensor, method: str, limb_bits: int) -> None:
        count = state.shape[0]
        loaded = new_tile(count, state.dtype)
        nisa.dma_copy(dst=loaded, src=state.ap([[0, PARTITIONS], [1, count]]))
        if state.dtype != nl.uint32:
            loaded = loaded.view(nl.uint32)
        self.method = method
        self.is_philox = count == PHILOX_WORDS
        self.by_bytes = method == "tensor" or method == "bytes"
        self.first_low = _as_float(lower(loaded[:, 0:1]))
        self.first_high = _as_float(upper(loaded[:, 0:1]))
        self.words = []
        for index in range(1, count):
            word = field(loaded, index, count)
            if not self.by_bytes:  # `spread` needs a whole tile
                word = new_tile(1)
                copy(word, field(loaded, index, count))
            self.words.append(word)
        if self.is_philox:
            self.constants = philox.prepare(method, limb_bits)
        else:
            self.constants = threefry.key_schedule(self.words[4:], threefry.STREAM_ROUNDS, method)


def blocks(
    stream: Stream, first: int, rows: int, row_step: int, width: int, lanes: int
) -> list[Any]:
    """For each of `lanes`, the four words of its blocks, for `rows` partitions.

    Partition p, column w has block `first + p * row_step + lane * width + w`.
    """
    columns = new_tile(width, nl.float32)
    nisa.iota(dst=columns, pattern=[[1, width]], offset=0, channel_multiplier=0)
    states = []
    for lane in range(lanes):
        state = _counters(stream, first + lane * width, rows, row_step, columns)
        if not stream.is_philox:
            state = threefry.stream_blocks(state, stream.words, stream.constants, stream.method)
        states.append(state)
    if stream.is_philox:
        # A tile as a bitwise operand of `tensor_scalar` is documented, but nobody reports one.
        keys = []
        for word in stream.words:
            keys.append(word if stream.by_bytes else spread(word, width))
        for number in range(philox.STREAM_ROUNDS):
            for lane in range(lanes):
                states[lane] = philox.stream_round(states[lane], number, keys, stream.constants)
    return states


def _counters(
    stream: Stream, first: int, rows: int, row_step: int, columns: nl.NkiTensor
) -> list[Any]:
    """The counters' low words, and a mask of all ones where they have passed 2^32.

    They are added in halves, which float32 holds.
    """
    row_start = new_tile(1)
    if rows < PARTITIONS:
        nisa.memset(dst=row_start, value=0)
    nisa.iota(dst=row_start[0:rows, :], pattern=[[0, 1]], offset=first, channel_multiplier=row_step)
    row_low = _plus(lower(row_start), stream.first_low, nl.float32)
    row_high = _plus(upper(row_start), stream.first_high, nl.float32)
    low = _plus(columns, row_low, nl.uint32)
    high = _plus(upper(low), row_high, nl.uint32)
    wrapped = new_tile(columns.shape[1], nl.int32)
    nisa.tensor_scalar(
        dst=wrapped, data=high, op0=nl.greater, operand0=65535.0, op1=nl.multiply, operand1=-1.0
    )
    return [xor(bitwise(high, nl.left_shift, 16), lower(low)), wrapped.view(nl.uint32)]


def _plus(tile: nl.NkiTensor, addend: Any, dtype: Any) -> nl.NkiTensor:
    total = new_tile(tile.shape[1], dtype)
    nisa.tensor_scalar(dst=total, data=tile, op0=nl.add, operand0=addend)
    return total


def _as_float(half: nl.NkiTensor) -> nl.NkiTensor:
    return _plus(half, 0.0, nl.float32)


PHILOX_METHODS = ("tensor", "bytes", "limbs11", "limbs8", "gpsimd")
THREEFRY_METHODS = ("halves", "gpsimd")
LANE_WIDTH = 1024  # blocks in a partition: two PSUM banks for each column of a product
LANES = 2  # drawn together, so that each engine has work while the other lane waits
_NARROWEST_LANE = 128  # below it, another lane's instructions cost more than their overlap saves
_LAST_BLOCK = 0x7FFFFFFF  # `iota` counts in int32


def load(state: nl.NkiTensor, method: str = "auto") -> Stream:
    """Bring a state on chip. Call it once in a kernel, and pass its result to every draw.

    `method` never changes the values. "auto" is "tensor", the fastest. "bytes" leaves the Tensor
    engine and PSUM free. So does "limbs11", which keeps to forms known to work on a device.
    """
    assert state.shape in ((PHILOX_WORDS,), (THREEFRY_WORDS,)), (
        f"rng.load needs the array that state(seed) makes, not one of shape {state.shape}"
    )
    assert state.dtype in (nl.uint32, nl.int32), (
        f"rng.load needs the state as uint32 or int32, not {state.dtype}"
    )
    methods = PHILOX_METHODS if state.shape[0] == PHILOX_WORDS else THREEFRY_METHODS
    chosen = methods[0] if method == "auto" else method
    assert chosen in methods, f"rng.load's method must be 'auto' or one of {methods}, not {method}"
    return Stream(state, chosen, 8 if chosen == "limbs8" else 11)


def bits(dst: nl.NkiTensor, gen: Stream, start: int = 0, row_stride: Any = None) -> None:
    """Fill a uint32 or int32 tile with words: `dst[p, w]` is word `start + p * row_stride + w`.

    `row_stride` defaults to the tile's width. It and `start` must be multiples of 4.
    """
    assert dst.dtype in (nl.uint32, nl.int32), f"rng.bits fills uint32 or int32, not {dst.dtype}"
    words = dst if dst.dtype == nl.uint32 else dst.view(nl.uint32)
    _fill(words, gen, start, row_stride, "bits", None, 0.0)


def uniform(dst: nl.NkiTensor, gen: Stream, start: int = 0, row_stride: Any = None) -> None:
    """Fill a float tile with the stream's uniforms, placed as in `bits`. All are below 1."""
    _expect_float(dst, "uniform")
    _fill(dst, gen, start, row_stride, "uniform", None, 0.0)


def normal(dst: nl.NkiTensor, gen: Stream, start: int = 0, row_stride: Any = None) -> None:
    """Fill a float tile with the stream's standard normals, placed as in `bits`."""
    _expect_float(dst, "normal")
    _fill(dst, gen, start, row_stride, "normal", None, 0.0)


def dropout(
    dst: nl.NkiTensor,
    data: nl.NkiTensor,
    gen: Stream,
    rate: float,
    start: int = 0,
    row_stride: Any = None,
) -> None:
    """`data` times 0 where the stream's uniform is below `rate`, and else times `1 / (1 - rate)`.

    The uniforms are placed as in `bits`, so the same call on a gradient is the backward pass.
    `data` may be in PSUM, or be `dst` itself.
    """
    _expect_float(dst, "dropout")
    assert rate >= 0 and rate <= 1, f"rng.dropout's rate must be from 0 to 1, not {rate}"
    assert data.shape == dst.shape, f"rng.dropout's data is {data.shape}, but dst is {dst.shape}"
    _fill(dst, gen, start, row_stride, "dropout", _as_rows(data), float(rate))


def _fill(
    dst: nl.NkiTensor, gen: Stream, start: int, row_stride: Any, kind: str, data: Any, rate: float
) -> None:
    """Cuts the tile's columns into equal lanes, and draws a few of those at a time."""
    assert isinstance(gen, Stream), "rng needs gen = rng.load(state), not the state itself"
    assert dst.buffer == nl.sbuf, "rng fills a tile in SBUF. Copy it to HBM afterwards"
    tile = _as_rows(dst)
    rows, width = tile.shape
    count = (width + 3) // 4
    row_step = _row_step(rows, count, start, width if row_stride == None else row_stride)
    lanes = (count + LANE_WIDTH - 1) // LANE_WIDTH
    if count >= LANES * _NARROWEST_LANE:
        lanes = (lanes + LANES - 1) // LANES * LANES
    lane_width = (count + lanes - 1) // lanes
    for first in range(0, lanes, LANES):
        block = start // 4 + first * lane_width
        drawn = blocks(gen, block, rows, row_step, lane_width, min(LANES, lanes - first))
        for lane in range(len(drawn)):
            left = 4 * (first + lane) * lane_width
            right = min(left + 4 * lane_width, width)
            if kind == "dropout":
                _drop(tile[:, left:right], data[:, left:right], drawn[lane], rate)
            else:
                _write(tile[:, left:right], drawn[lane], kind)


def _row_step(rows: int, count: int, start: int, stride: int) -> int:
    """The blocks from one row to the next, for `rows` of `count` blocks."""
    assert start >= 0 and start % 4 == 0, f"rng needs start = 0, 4, 8 and so on, not {start}"
    assert rows == 1 or (stride >= 0 and stride % 4 == 0), (
        f"rng needs row_stride, by default the tile's width, = 0, 4, 8 and so on, not {stride}"
    )
    step = stride // 4 if rows > 1 else 0
    assert start // 4 + (rows - 1) * step <= _LAST_BLOCK - count + 1, (
        "rng reaches 2^33 values from one state. Put the rest of the position in state's offset"
    )
    return step


def _write(dst: nl.NkiTensor, words: list[Any], kind: str) -> None:
    """Whole blocks are written on all partitions, so another shape or dtype is staged first."""
    width, dtype = 4 * words[0].shape[1], nl.uint32 if kind == "bits" else nl.float32
    direct = dst.shape == (PARTITIONS, width) and dst.dtype == dtype
    staged = dst if direct else new_tile(width, dtype)
    if kind == "bits":
        write_fields(staged, words)
    elif kind == "uniform":
        write_uniforms(staged, words)
    else:
        write_normals(staged, words)
    values = staged[0 : dst.shape[0], 0 : dst.shape[1]]
    if kind == "uniform" and dst.dtype != dtype:  # rounding must not reach 1
        below_one = 1.0 - (2.0**-8 if dst.dtype == nl.bfloat16 else 2.0**-11)
        nisa.tensor_scalar(dst=dst, data=values, op0=nl.minimum, operand0=below_one)
    elif not direct:
        copy(dst, values)


def _drop(dst: nl.NkiTensor, data: nl.NkiTensor, words: list[Any], rate: float) -> None:
    rows, width = dst.shape
    gain = 1.0 / (1.0 - rate) if rate < 1 else 0.0
    mask = new_tile(4 * words[0].shape[1], nl.float32)
    for index in range(4):
        nisa.tensor_scalar(
            dst=field(mask, index, 4), data=bitwise(packed(words[index]), nl.right_shift, 8),
            op0=nl.greater_equal, operand0=rate * 2.0**24, op1=nl.multiply, operand1=gain,
        )  # fmt: skip
    # Two SBUF inputs must start at one partition, and so few rows may start at 32, 64 or 96.
    if rows <= PARTITIONS // 2:
        moved = nl.ndarray(data.shape, dtype=data.dtype, buffer=nl.sbuf)
        copy(moved, data)
        data = moved
    nisa.tensor_tensor(dst=dst, data1=data, data2=mask[0:rows, 0:width], op=nl.multiply)


def _as_rows(tile: nl.NkiTensor) -> nl.NkiTensor:
    if len(tile.shape) == 2:
        return tile
    width = 1
    for size in tile.shape[1:]:
        width *= size
    return tile.reshape((tile.shape[0], width))


def _expect_float(dst: nl.NkiTensor, name: str) -> None:
    assert dst.dtype in (nl.float32, nl.bfloat16, nl.float16), (
        f"rng.{name} fills float32, bfloat16 or float16, not {dst.dtype}"
    )
