"""The random stream on chip: a loaded state, a place in its stream, and the blocks there.

A block's number has more bits than float32 holds, so it is kept as two columns, `low` and `high`,
and is `low + 65536 * high`. `low` may exceed 16 bits until the counters are made.
"""

from __future__ import annotations

from typing import Any

import nki.isa as nisa
import nki.language as nl

from . import philox, threefry
from .words import (
    bitwise,
    calculate,
    copied,
    field,
    fields,
    load_row,
    lower,
    new_tile,
    spread,
    upper,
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
