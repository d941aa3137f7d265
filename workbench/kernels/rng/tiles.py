"""How the blocks of the random stream fill a caller's SBUF tiles."""

from __future__ import annotations

from typing import Any

import nki.isa as nisa
import nki.language as nl

from .distributions import write_gumbels, write_normals, write_uniforms
from .stream import Stream, advanced, blocks, take_fresh
from .words import PARTITIONS, bitwise, calculate, copied, copy, new_tile, spread, write_fields

LANE_WIDTH = 1024  # blocks in a partition: two PSUM banks for each column of a product
LANES = 2  # drawn together, so that each engine has work while the other lane waits
_NARROWEST_LANE = 128  # below it, another lane's instructions cost more than their overlap saves
_NARROWEST_PIECE = 64  # blocks; below it, cutting a row saves less than joining it costs
_LAST_BLOCK = 0x7FFFFFFF  # `iota` counts in int32
_FINISHED = 2048  # columns at a time, where finishing them takes further tiles
_LOG2 = {"1": 0, "2": 1, "4": 2, "8": 3, "16": 4, "32": 5, "64": 6, "128": 7}

# The gap between neighbours at 1 if it grows with them, the least gap, and the range.
_GRIDS = {
    "bfloat16": (2.0**-7, 2.0**-133, -255 * 2.0**120, 255 * 2.0**120),
    "float16": (2.0**-10, 2.0**-24, -65504.0, 65504.0),
    "float8_e5m2": (2.0**-2, 2.0**-16, -57344.0, 57344.0),
    "float8_e4m3": (2.0**-3, 2.0**-9, -240.0, 240.0),
    "float8_e4m3fn": (2.0**-3, 2.0**-9, -448.0, 448.0),
    "int8": (0.0, 1.0, -128.0, 127.0),
    "uint8": (0.0, 1.0, 0.0, 255.0),
}


def bits(dst: nl.NkiTensor, gen: Stream, start: Any = None, row_stride: Any = None) -> None:
    """Fill a uint32 or int32 tile with words: `dst[p, w]` is word `start + p * row_stride + w`.

    `start` is an integer or a device scalar. Without it, the words are ones that `gen` has not
    used. `row_stride` defaults to the tile's width.
    """
    assert dst.dtype in (nl.uint32, nl.int32), f"rng.bits fills uint32 or int32, not {dst.dtype}"
    fill(dst, gen, start, row_stride, "bits")


def uniform(dst: nl.NkiTensor, gen: Stream, start: Any = None, row_stride: Any = None) -> None:
    """Fill a float tile with the stream's uniforms, placed as in `bits`. All are below 1."""
    fill(dst, gen, start, row_stride, "uniform")


def normal(dst: nl.NkiTensor, gen: Stream, start: Any = None, row_stride: Any = None) -> None:
    """Fill a float tile with the stream's standard normals, placed as in `bits`."""
    fill(dst, gen, start, row_stride, "normal")


def gumbel(dst: nl.NkiTensor, gen: Stream, start: Any = None, row_stride: Any = None) -> None:
    """Fill a float tile with standard Gumbel values, placed as in `bits`.

    Added to logits, they make the place of the maximum a sample from the softmax.
    """
    fill(dst, gen, start, row_stride, "gumbel")


def dropout(
    dst: nl.NkiTensor,
    data: nl.NkiTensor,
    gen: Stream,
    rate: float,
    start: Any = None,
    row_stride: Any = None,
    bits: int = 24,
) -> None:
    """`data` times 0 where the stream's uniform is below `rate`, and else times `1 / (1 - rate)`.

    The uniforms are placed as in `bits`, so the same call on a gradient is the backward pass.
    With 16 or 8 `bits` a word gives two or four, and `rate` is rounded up to what they can tell.
    `data` may be in PSUM, or be `dst` itself.
    """
    assert rate >= 0 and rate <= 1, f"rng.dropout's rate must be from 0 to 1, not {rate}"
    assert bits in (24, 16, 8), f"rng.dropout's bits must be 24, 16 or 8, not {bits}"
    levels = 1 if bits == 24 else 1 << bits
    least = float(rate) if bits == 24 else float(levels - int(levels - rate * levels))
    gain = 1.0 / (1.0 - least / levels) if least < levels else 0.0
    per_block = 4 if bits == 24 else 128 // bits
    fill(dst, gen, start, row_stride, "dropout", data, (least, gain), per_block)


def round(
    dst: nl.NkiTensor, data: nl.NkiTensor, gen: Stream, start: Any = None, row_stride: Any = None
) -> None:
    """Round `data` to either neighbour in `dst`'s dtype, by chance, so that its mean is kept.

    It takes the farther one where the stream's uniform, placed as in `bits`, is below the distance
    to the nearer one, as a share of the gap. Beyond the dtype's range it is a plain cast.
    """
    assert str(dst.dtype) in _GRIDS, f"rng.round gives narrow floats and bytes, not {dst.dtype}"
    fill(dst, gen, start, row_stride, "round", data, _GRIDS[str(dst.dtype)])


def fill(
    dst: nl.NkiTensor,
    gen: Stream,
    start: Any,
    row_stride: Any,
    kind: str,
    data: Any = None,
    constants: Any = None,
    per_block: int = 4,
) -> None:
    """Cuts the tile's columns into equal lanes, and draws a few of those at a time.

    Where the rows are few, each lane's part of a row is cut into pieces, one for each partition.
    Where a row may start within a block, each lane draws a spare block.
    """
    assert isinstance(gen, dict), "rng needs gen = rng.load(state), not the state itself"
    assert dst.buffer == nl.sbuf, "rng fills a tile in SBUF. Copy it to HBM afterwards"
    assert kind in ("bits", "round") or dst.dtype in (nl.float32, nl.bfloat16, nl.float16), (
        f"rng.{kind} fills float32, bfloat16 or float16, not {dst.dtype}"
    )
    assert data is None or data.shape == dst.shape, f"rng.{kind} needs data of shape {dst.shape}"
    tile = _as_rows(dst.view(nl.uint32) if dst.dtype == nl.int32 else dst)
    rows, width = tile.shape
    if not (start is None or isinstance(start, int)) and hasattr(start, "item"):
        start = start.item()  # one of NumPy's integers, and no device scalar
    stride = 0 if rows == 1 else width if row_stride is None else row_stride
    pieces = 1
    while 2 * pieces * rows <= PARTITIONS and width >= 2 * pieces * per_block * _NARROWEST_PIECE:
        pieces *= 2
    aligned = start is None or (isinstance(start, int) and start % per_block == 0)
    spare = 0 if aligned and stride % per_block == 0 else 1
    count = _divide_up(width, per_block * pieces)
    lanes = _divide_up(count, LANE_WIDTH - spare)
    if count >= LANES * _NARROWEST_LANE:
        lanes = _divide_up(lanes, LANES) * LANES
    lane_width = _divide_up(count, lanes)
    place, words, phase = _origin(gen, start, stride, (rows - 1) * stride + width, per_block)
    place, phase = _row_origins(
        place, phase if spare else None, stride, per_block, pieces, lane_width
    )
    step = pieces * lane_width
    for first in range(0, lanes, LANES):
        firsts = range(first * step, min(first + LANES, lanes) * step, step)
        drawn = blocks(gen, words, place, firsts, lane_width + spare)
        for lane in range(len(drawn)):
            left = per_block * (first + lane) * step
            right = min(left + per_block * step, width)
            part = tile[:, left:right]
            plain = data is None and pieces == 1 and spare == 0
            values = _values(drawn[lane], kind, per_block, part if plain else None)
            if values is not None:
                values = _shifted(values, phase, per_block) if spare == 1 else values
                values = _joined(values, rows, pieces) if pieces > 1 else values
                given = None if data is None else _as_rows(data)[:, left:right]
                _finish(part, values, kind, given, constants)


def _origin(gen: Stream, start: Any, stride: int, extent: int, per_block: int) -> tuple[Any, ...]:
    """The place of a draw's first block, its stream's words, and where it starts in that block."""
    first = start if isinstance(start, int) else 0
    assert first >= 0 and stride >= 0, "rng needs a start and a row_stride that are not negative"
    assert (first + extent - 1) // per_block <= _LAST_BLOCK, (
        "rng reaches 2^33 words from one state. Put the rest of the position in state's offset"
    )
    if start is None:
        place, words = take_fresh(gen, _divide_up(extent, per_block))
        return place, words, 0.0
    gen["placed"] = True
    column = new_tile(1)
    if isinstance(start, int):
        nisa.iota(dst=column, pattern=[[0, 1]], offset=start // per_block, channel_multiplier=0)
        return advanced(gen["first"], column), gen["words"], float(start % per_block)
    nisa.iota(dst=column, pattern=[[0, 1]], offset=start, channel_multiplier=0)
    place = advanced(gen["first"], bitwise(column, nl.right_shift, _LOG2[str(per_block)]))
    return place, gen["words"], bitwise(column, nl.bitwise_and, per_block - 1)


def _row_origins(
    place: list[Any], phase: Any, stride: int, per_block: int, pieces: int, piece_width: int
) -> tuple[list[Any], Any]:
    """The same for each partition. Partition p has piece `p % pieces` of row `p // pieces`."""
    row, step, low = new_tile(1), stride // per_block, place[0]
    nisa.iota(dst=row, pattern=[[0, 1]], offset=0, channel_multiplier=1)
    if pieces > 1:
        piece = bitwise(row, nl.bitwise_and, pieces - 1)
        low = calculate(piece, nl.multiply, float(piece_width), nl.add, low)
        row = bitwise(row, nl.right_shift, _LOG2[str(pieces)])
    if phase is not None:
        rest = float(stride % per_block)
        phase = calculate(row, nl.multiply, rest, nl.add, phase, dst=new_tile(1))
        low = calculate(bitwise(phase, nl.right_shift, _LOG2[str(per_block)]), nl.add, low)
    low = calculate(row, nl.multiply, float(step % 65536), nl.add, low)
    return [low, calculate(row, nl.multiply, float(step // 65536), nl.add, place[1])], phase


def _values(words: list[Any], kind: str, per_block: int, dst: Any) -> Any:
    """A lane's values on all partitions. None if they fitted `dst` exactly, and are there."""
    width = 4 * words[0].shape[1]
    dtype = nl.uint32 if kind == "bits" or per_block > 4 else nl.float32
    direct = dst is not None and dst.shape == (PARTITIONS, width) and dst.dtype == dtype
    values = dst if direct else new_tile(width, dtype)
    if dtype == nl.uint32:
        write_fields(values, words)
    elif kind == "normal":
        write_normals(values, words)
    elif kind == "gumbel":
        write_gumbels(values, words)
    else:
        write_uniforms(values, words)
    if per_block > 4:
        return values.view(nl.uint16 if per_block == 8 else nl.uint8)
    return None if direct else values


def _shifted(values: nl.NkiTensor, phase: nl.NkiTensor, per_block: int) -> nl.NkiTensor:
    """Each partition's values from its own `phase` on, moved by one bit of that at a time."""
    for bit in range(_LOG2[str(per_block)]):
        width = values.shape[1] - (1 << bit)
        moved = copied(values[:, 0:width])
        moves = spread(bitwise(phase, nl.bitwise_and, 1 << bit), width)
        nisa.tensor_copy_predicated(dst=moved, src=values[:, 1 << bit :], predicate=moves)
        values = moved
    return values[:, 0 : values.shape[1] - 1]


def _joined(values: nl.NkiTensor, rows: int, pieces: int) -> nl.NkiTensor:
    """Whole rows, in HBM: no engine moves values from many partitions into one."""
    stored = nl.ndarray((rows * pieces, values.shape[1]), values.dtype, buffer=nl.private_hbm)
    nisa.dma_copy(dst=stored, src=values[0 : rows * pieces, :])
    return stored.reshape((rows, pieces * values.shape[1]))


def _finish(dst: nl.NkiTensor, values: nl.NkiTensor, kind: str, data: Any, constants: Any) -> None:
    rows, width = dst.shape
    in_hbm = values.buffer != nl.sbuf
    if in_hbm and data is None and dst.dtype == values.dtype:
        nisa.dma_copy(dst=dst, src=values[:, 0:width])
        return
    for left in range(0, width, _FINISHED):
        right = min(left + _FINISHED, width)
        part, drawn = dst[:, left:right], values[0:rows, left:right]
        if in_hbm:
            drawn = nl.ndarray(part.shape, values.dtype, buffer=nl.sbuf)
            nisa.dma_copy(dst=drawn, src=values[:, left:right])
        if kind == "dropout":
            # Two SBUF inputs must start at one partition, and few rows may start at 32, 64 or 96.
            given = copied(data[:, left:right]) if 2 * rows <= PARTITIONS else data[:, left:right]
            kept = calculate(drawn, nl.greater_equal, constants[0], nl.multiply, given)
            if values.dtype == nl.float32:
                calculate(kept, nl.multiply, constants[1], dst=part)
            else:  # Scalar has time to spare here, though it takes subnormal numbers as 0
                nisa.activation(dst=part, op=nl.copy, data=kept, scale=constants[1])
        elif kind == "round":
            _round(part, calculate(data[:, left:right], nl.multiply, 1.0), drawn, constants)
        elif kind == "uniform" and dst.dtype != nl.float32:  # rounding must not reach 1
            calculate(drawn, nl.minimum, 1.0 - _GRIDS[str(dst.dtype)][0] / 2, dst=part)
        else:
            copy(part, drawn)


def _round(dst: nl.NkiTensor, data: nl.NkiTensor, uniforms: nl.NkiTensor, grid: Any) -> None:
    held = calculate(data, nl.maximum, grid[2], nl.minimum, grid[3])
    power = bitwise(held.view(nl.uint32), nl.bitwise_and, 0x7F800000).view(nl.float32)
    gap = calculate(power, nl.multiply, grid[0], nl.maximum, grid[1])
    nearest = nl.ndarray(dst.shape, dst.dtype, buffer=nl.sbuf)
    copy(nearest, held)
    error, reach = calculate(held, nl.subtract, nearest), calculate(uniforms, nl.multiply, gap)
    down = calculate(error, nl.multiply, -1.0, nl.greater, reach)
    move = calculate(calculate(error, nl.greater, reach), nl.subtract, down, nl.multiply, gap)
    calculate(data, nl.subtract, calculate(error, nl.subtract, move), dst=dst)


def _divide_up(count: int, size: int) -> int:
    return (count + size - 1) // size


def _as_rows(tile: nl.NkiTensor) -> nl.NkiTensor:
    if len(tile.shape) == 2:
        return tile
    width = 1
    for size in tile.shape[1:]:
        width *= size
    return tile.reshape((tile.shape[0], width))
