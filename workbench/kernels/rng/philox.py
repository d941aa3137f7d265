"""Philox4x32, from Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3"."""

from __future__ import annotations

from typing import Any

import nki
import nki.isa as nisa
import nki.language as nl

from .multiply import by_bytes, by_gpsimd, by_limbs, by_matmuls, diagonals, split, split_constant
from .words import add, bitwise, constant, load_fields, new_tile, store_fields, xor, xor_with_key

MULTIPLIERS = ((0xD251, 0x1F53), (0xCD9E, 0x8D57))
KEY_STEPS = ((0x9E37, 0x79B9), (0xBB67, 0xAE85))
STREAM_ROUNDS = 10

# The two multipliers in the form that multiply.py describes. The signs are chosen for the
# fewest terms that keep the sums in range.
BYTE_DIGITS = (
    (
        (0x1F53, 0x5300 - 0x10000, 0, 0),
        (0xD251 - 0x10000, 0x5120, 0x1F53, 0x5300 - 0x10000),
        (1, 0xD2, 0xD251, 0x5120 - 0x10000),
        (0, 0, 0, 0xD3),
    ),
    (
        (0x8D57, 0x5700, 0, 0),
        (0xCD9E - 0x10000, 0x9E8D - 0x10000, 0x8D57, 0x5700),
        (1, 0xCE, 0xCD9E, 0x9E8D - 0x10000),
        (0, 0, 0, 0xCE),
    ),
)
# Bytes less 128 leave room for larger digits in the second column, which saves a term.
CENTRED_DIGITS = (
    (
        BYTE_DIGITS[0][0],
        (0xD251, 0x5120, 0x1F53, 0x5300 - 0x10000),
        (0, 0xD2, 0xD251, 0x5120 - 0x10000),
        BYTE_DIGITS[0][3],
    ),
    (
        BYTE_DIGITS[1][0],
        (0xCD9E, 0x9E8D - 0x10000, 0x8D57 - 0x10000, 0x5700),
        (0, 0xCE, 0xCD9F, 0x9E8D - 0x10000),
        BYTE_DIGITS[1][3],
    ),
)


def prepare(method: str, bits: int) -> list[Any]:
    """The two multipliers in the form that `method` needs, made once for all tiles."""
    multipliers = []
    for index in range(2):
        high, low = MULTIPLIERS[index]
        if method == "tensor":
            form: Any = diagonals(CENTRED_DIGITS[index])
        elif method == "gpsimd":
            form = [constant(0, low), constant(0, high)]
        else:
            form = split_constant(high, low, bits)
        multipliers.append((method, bits, BYTE_DIGITS[index], form))
    return multipliers


def _multiply(word: nl.NkiTensor, multiplier: Any) -> tuple[nl.NkiTensor, nl.NkiTensor]:
    method, bits, digits, form = multiplier
    if method == "tensor":
        return by_matmuls(word, digits, form)
    if method == "bytes":
        return by_bytes(word, digits)
    if method == "gpsimd":
        return by_gpsimd(split(word, 16), form)
    return by_limbs(split(word, bits), form, bits)


def _round(
    state: list[Any], first: int, keys: list[Any], multipliers: list[Any], last: bool
) -> list[Any]:
    """Each side feeds the other, so the side that was made first in the last round goes `first`."""
    after: list[Any] = [None, None, None, None]
    for side in (first, 1 - first):
        other = 1 - side
        high, low = _multiply(state[2 * side], multipliers[side])
        after[2 * other] = xor_with_key(high, state[2 * other + 1], keys[other], not last)
        after[2 * other + 1] = low
    return after


def stream_round(
    state: list[Any], number: int, scalars: list[Any], multipliers: list[Any], last: bool
) -> list[Any]:
    """One of ten rounds, on counters that differ only in their first word and its carry.

    One multiply in each of the first two rounds is then the same for all, apart from the carry,
    so the host supplies both its outcomes. The state starts as the first word, and a mask of all
    ones where the carry is set.
    """
    if number >= 2:
        return _round(
            state, 1 - number % 2, scalars[2 * number + 2 : 2 * number + 4], multipliers, last
        )
    high, low = _multiply(state[0], multipliers[number])
    mixed, wrapped = xor_with_key(high, None, scalars[number], True), state[1]
    if number == 0:
        return [mixed, wrapped, low]
    third = xor(state[2], _known_word(wrapped, scalars[2], scalars[3]))
    return [mixed, low, third, _known_word(wrapped, scalars[4], scalars[5])]


def _known_word(wrapped: nl.NkiTensor, plain: nl.NkiTensor, flips: nl.NkiTensor) -> nl.NkiTensor:
    if flips.shape[1] < wrapped.shape[1]:
        return bitwise(wrapped, nl.bitwise_and, flips, nl.bitwise_xor, plain)
    flipped = new_tile(wrapped.shape[1])
    nisa.tensor_tensor(dst=flipped, data1=wrapped, data2=flips, op=nl.bitwise_and)
    return xor(flipped, plain)


@nki.jit
def philox4x32(
    counters: nl.NkiTensor, keys: nl.NkiTensor, rounds: int, method: str, bits: int
) -> nl.NkiTensor:
    """Counters are (tiles, 128, 4 * width) and keys (tiles, 128, 2 * width)."""
    blocks = nl.ndarray(counters.shape, dtype=nl.uint32, buffer=nl.shared_hbm)
    multipliers = prepare(method, bits)
    steps = [constant(KEY_STEPS[0][0], KEY_STEPS[0][1]), constant(KEY_STEPS[1][0], KEY_STEPS[1][1])]
    for tile in range(nl.program_id(0), counters.shape[0], nl.num_programs(0)):
        schedule = load_fields(keys[tile], 2)
        for index in range(2 * rounds - 2):
            schedule.append(add(schedule[index], steps[index % 2]))
        state = load_fields(counters[tile], 4)
        for number in range(rounds):
            state = _round(
                state, number % 2, schedule[2 * number : 2 * number + 2], multipliers, True
            )
        store_fields(blocks[tile], state)
    return blocks
