"""How the blocks of the random stream fill a caller's SBUF tiles.

A block's number has more bits than float32 holds, so it is kept as two columns, `low` and `high`,
and is `low + 65536 * high`. `low` may exceed 16 bits until the counters are made.
"""

from __future__ import annotations

from typing import Any

import nki.isa as nisa
import nki.language as nl

from . import philox, threefry
from .distributions import write_gumbels, write_normals, write_uniforms
from .words import (
    PARTITIONS,
    bitwise,
    calculate,
    copied,
    copy,
    field,
    fields,
    load_row,
    lower,
    new_tile,
    spread,
    upper,
    write_fields,
    xor,
)

PHILOX_WORDS = 23  # in a state: the first counter's low word, then the generator's own
THREEFRY_WORDS = 9
PHILOX_METHODS = ("tensor", "bytes", "limbs11", "limbs8", "gpsimd")
THREEFRY_METHODS = ("halves", "gpsimd")
LEAST_ROUNDS = 7  # the fewest that Philox's authors found to pass BigCrush

# Bits of the stream's high word. Fresh draws flip them where they could meet other draws.
_SECOND_CORE = 1 << 30
_BESIDE_PLACED_DRAWS = 1 << 29
_LAP_SHIFT = 20  # counts the times that fresh draws have used 2^31 blocks

Stream = dict[str, Any]


def load(state: nl.NkiTensor, method: str = "auto", rounds: int = 10) -> Stream:
    """Bring a state on chip. Call it once in a kernel, outside loops, and pass it to every draw.

    `method` never changes the values. "auto" is "tensor", the fastest. "bytes" leaves the Tensor
    engine and PSUM free. So does "limbs11", which keeps to forms known to work on a device.
    `rounds`, from 7 to 10, does change them.
    """
    assert state.shape in ((PHILOX_WORDS,), (THREEFRY_WORDS,)), (
        f"rng.load needs the array that state(seed) makes, not one of shape {state.shape}"
    )
    assert state.dtype in (nl.uint32, nl.int32), (
        f"rng.load needs the state as uint32 or int32, not {state.dtype}"
    )
    assert rounds >= LEAST_ROUNDS and rounds <= philox.STREAM_ROUNDS, (
        f"rng.load's rounds must be from 7 to 10, not {rounds}"
    )
    count = state.shape[0]
    methods = PHILOX_METHODS if count == PHILOX_WORDS else THREEFRY_METHODS
    chosen = methods[0] if method == "auto" else method
    assert chosen in methods, f"rng.load's method must be 'auto' or one of {methods}, not {method}"
    # A tile as a bitwise operand of `tensor_scalar` is documented, but nobody reports one. The
    # other methods `spread` each word instead, which needs a whole tile.
    by_bytes = chosen == "tensor" or chosen == "bytes"
    words = []
    for word in fields(load_row(state, 0, count).view(nl.uint32), count):
        words.append(word if by_bytes else copied(word))
    if count == PHILOX_WORDS:
        constants = philox.prepare(chosen, 8 if chosen == "limbs8" else 11)
    else:
        constants = threefry.key_schedule(words[5:], threefry.STREAM_ROUNDS, chosen)
    used = new_tile(2)  # the blocks that fresh draws took, on chip so that a device loop counts on
    nisa.memset(dst=used, value=0)
    return {
        "method": chosen, "rounds": rounds, "by_bytes": by_bytes, "constants": constants,
        "first": advanced([0.0, 0.0], words[0]), "words": words[1:], "used": used, "placed": False,
    }  # fmt: skip


def advanced(place: list[Any], count: nl.NkiTensor) -> list[Any]:
    """The place that lies a column of words, `count`, further on."""
    return [calculate(lower(count), nl.add, place[0]), calculate(upper(count), nl.add, place[1])]


def take_fresh(gen: Stream, count: int) -> tuple[list[Any], list[Any]]:
    """The place of `count` blocks that `gen` has not used, and the words of their stream."""
    low, high = fields(gen["used"], 2)
    place = [
        calculate(low, nl.add, gen["first"][0]),
        calculate(bitwise(high, nl.bitwise_and, 0x7FFF), nl.add, gen["first"][1]),
    ]
    flips = nl.program_id(0) * _SECOND_CORE + (_BESIDE_PLACED_DRAWS if gen["placed"] else 0)
    laps = bitwise(high, nl.right_shift, 15, nl.left_shift, _LAP_SHIFT)
    # The stream's high word enters only the state's first word, and by an xor.
    words = [xor(bitwise(laps, nl.bitwise_or, flips), gen["words"][0])]
    words.extend(gen["words"][1:])
    total = calculate(low, nl.add, float(count % 65536), dst=new_tile(1))
    calculate(upper(total), nl.add, float(count // 65536), nl.add, high, dst=high)
    nisa.tensor_scalar(dst=low, data=total, op0=nl.bitwise_and, operand0=0xFFFF)
    return place, words


def blocks(gen: Stream, words: list[Any], place: list[Any], firsts: Any, width: int) -> list[Any]:
    """For each of `firsts`, a lane: the four words of `width` blocks from that far past `place`."""
    columns = new_tile(width, nl.float32)
    nisa.iota(dst=columns, pattern=[[1, width]], offset=0, channel_multiplier=0)
    is_philox = len(words) == PHILOX_WORDS - 1
    lanes = []
    for first in firsts:
        lane = _counters(gen, place, first, columns)
        if not is_philox:
            lane = threefry.stream_blocks(lane, words, gen["constants"], gen["method"])
        lanes.append(lane)
    if is_philox:
        keys = []
        for word in words:
            keys.append(word if gen["by_bytes"] else spread(word, width))
        for number in range(gen["rounds"]):
            for index in range(len(lanes)):
                lanes[index] = philox.stream_round(
                    lanes[index], number, keys, gen["constants"], number == gen["rounds"] - 1
                )
    return lanes


def _counters(gen: Stream, place: list[Any], first: int, columns: nl.NkiTensor) -> list[Any]:
    """The counters' low words, and a mask of all ones where they have passed 2^32."""
    width = columns.shape[1]
    low = calculate(columns, nl.add, place[0], nl.add, float(first), dst=new_tile(width))
    carry = field(low.view(nl.uint16), 1, 2) if gen["by_bytes"] else upper(low)
    high = calculate(carry, nl.add, place[1], dst=new_tile(width))
    wrapped = calculate(high, nl.greater, 65535.0, nl.multiply, -1.0, dst=new_tile(width, nl.int32))
    return [xor(bitwise(high, nl.left_shift, 16), lower(low)), wrapped.view(nl.uint32)]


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
