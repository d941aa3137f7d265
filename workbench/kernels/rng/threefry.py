"""Threefry4x32, from the same paper as Philox: additions, rotations and xors, and no multiply."""

from __future__ import annotations

from typing import Any

import nki
import nki.language as nl

from .words import (
    add,
    bitwise,
    constant,
    copied,
    load_fields,
    on_gpsimd,
    spread,
    store_fields,
    xor,
)

ROTATIONS = ((10, 26), (11, 21), (13, 27), (23, 5), (6, 20), (17, 11), (25, 10), (18, 20))
PARITY = 0x1BD11BDA
STREAM_ROUNDS = 20


def _add(a: nl.NkiTensor, b: nl.NkiTensor, method: str) -> nl.NkiTensor:
    if method == "gpsimd":
        return on_gpsimd(a, nl.add, b)  # wraps, by a third party's measurement on trn2
    return add(a, b)


def key_schedule(key: list[Any], rounds: int, method: str) -> list[Any]:
    """The four words that are added before the first round and after every fourth."""
    parity = bitwise(xor(xor(key[0], key[1]), xor(key[2], key[3])), nl.bitwise_xor, PARITY)
    words = [key[0], key[1], key[2], key[3], parity]
    schedule = []
    for number in range(rounds // 4 + 1):
        last = _add(words[(number + 3) % 5], constant(0, number), method)
        schedule.append([words[number % 5], words[(number + 1) % 5], words[(number + 2) % 5], last])
    return schedule


def _inject(state: list[Any], subkey: list[Any], method: str) -> None:
    for index in range(4):
        state[index] = _add(state[index], subkey[index], method)


def encrypt(state: list[Any], schedule: list[Any], rounds: int, method: str) -> list[Any]:
    _inject(state, schedule[0], method)
    for number in range(rounds):
        for pair in range(2):
            a = 2 * pair
            b = 1 + 2 * ((pair + number) % 2)
            rotation = ROTATIONS[number % 8][pair]
            state[a] = _add(state[a], state[b], method)
            left = bitwise(state[b], nl.left_shift, rotation)
            right = bitwise(state[b], nl.right_shift, 32 - rotation)
            state[b] = xor(xor(left, right), state[a])
        if number % 4 == 3:
            _inject(state, schedule[number // 4 + 1], method)
    return state


def stream_blocks(
    counters: list[Any], words: list[Any], schedule: list[Any], method: str
) -> list[Any]:
    """`words` are the second counter word, the bits that a carry flips in it, and the last two."""
    counter, wrapped = counters
    state = [counter, bitwise(wrapped, nl.bitwise_and, words[1], nl.bitwise_xor, words[0])]
    for word in words[2:4]:
        state.append(copied(spread(word, counter.shape[1])))
    return encrypt(state, schedule, STREAM_ROUNDS, method)


@nki.jit
def threefry4x32(
    counters: nl.NkiTensor, keys: nl.NkiTensor, rounds: int, method: str
) -> nl.NkiTensor:
    """Counters and keys are (tiles, 128, 4 * width)."""
    blocks = nl.ndarray(counters.shape, dtype=nl.uint32, buffer=nl.shared_hbm)
    for tile in range(nl.program_id(0), counters.shape[0], nl.num_programs(0)):
        schedule = key_schedule(load_fields(keys[tile], 4), rounds, method)
        state = load_fields(counters[tile], 4)
        store_fields(blocks[tile], encrypt(state, schedule, rounds, method))
    return blocks
