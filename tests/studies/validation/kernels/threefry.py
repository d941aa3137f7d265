"""Normals from Threefry4x32-20 and Box-Muller, arranged as trnrand 0.9.0 describes its kernel.

Additions run on GpSimd, rotations and xors on Vector. The cores take whole chunks.

A chunk has the 62 additions and 160 rotation and xor instructions that the source describes. Its
profile counts more, 734 on GpSimd and 2,225 on Vector a core, but gives the additions only 1.43 ms,
so we take the rest to be mostly synchronisation. A chain of that many full-width instructions would
take about 1.5 times the published time.
"""

from __future__ import annotations

import math
from typing import Any

from tests.studies.validation.kernels.additions import load

import nki.isa as nisa
import nki.language as nl

CHUNK = (128, 512)
_ROTATIONS = ((10, 26), (11, 21), (13, 27), (23, 5), (6, 20), (17, 11), (25, 10), (18, 20))


def threefry_normals(keys: Any, chunks: int) -> Any:
    """`keys` is (128, 24): in every partition, the four words added at each of six injections."""
    result = nl.ndarray((chunks, *CHUNK, 4), nl.float32, buffer=nl.shared_hbm)
    loaded = load(keys)
    key_words = [loaded[:, j : j + 1].broadcast(1, CHUNK[1]) for j in range(24)]
    for chunk in range(nl.program_id(0), chunks, nl.num_programs()):
        counters = nl.ndarray(CHUNK, nl.uint32)
        nisa.iota(counters, [[1, CHUNK[1]]], chunk * math.prod(CHUNK), CHUNK[1])
        words = _encrypt(counters, key_words)
        normals = nl.ndarray((*CHUNK, 4), nl.float32)
        for pair in (0, 2):
            radius = _radius(_uniform(words[pair]))
            turns = _uniform(words[pair + 1])
            for side, phase in enumerate((0.25, 0.0)):
                sine = _sine(turns, phase)
                nisa.tensor_tensor(normals[:, :, pair + side], radius, sine, nl.multiply)
        nisa.dma_copy(result[chunk], normals)
    return result


def _encrypt(counters: Any, key_words: list[Any]) -> list[Any]:
    x = [_both(counters, key_words[0], nl.add), *key_words[1:4]]
    for round_ in range(20):
        pairs = ((0, 3), (2, 1)) if round_ % 2 else ((0, 1), (2, 3))
        for (summed, turned), bits in zip(pairs, _ROTATIONS[round_ % 8], strict=True):
            x[summed] = _both(x[summed], x[turned], nl.add)
            up = _one(x[turned], nl.uint32, nl.left_shift, bits)
            down = _one(x[turned], nl.uint32, nl.right_shift, 32 - bits)
            x[turned] = _both(_both(up, down, nl.bitwise_or), x[summed], nl.bitwise_xor)
        if round_ % 4 == 3:
            x = [_both(x[j], key_words[round_ + 1 + j], nl.add) for j in range(4)]
    return x


def _uniform(word: Any) -> Any:
    low = _one(word, nl.uint32, nl.bitwise_and, 2**24 - 1)
    return _one(low, nl.float32, nl.multiply, 2.0**-24, op1=nl.maximum, operand1=1e-7)


def _radius(uniform: Any) -> Any:
    return _activation(nl.sqrt, _activation(nl.log, uniform, 1.0), -2.0)


def _sine(turns: Any, phase: float) -> Any:
    """sin(2 pi (turns + phase)), with the angle brought into [-pi, pi]."""
    angle = _one(turns, nl.float32, nl.add, phase)
    whole = _one(angle, nl.float32, nl.greater, 0.5)
    return _activation(nl.sin, _both(angle, whole, nl.subtract), 2 * math.pi)


def _both(x: Any, y: Any, op: Any) -> Any:
    result = nl.ndarray(CHUNK, x.dtype)
    nisa.tensor_tensor(result, x, y, op)
    return result


def _one(x: Any, dtype: Any, op: Any, operand: float, **second: Any) -> Any:
    result = nl.ndarray(CHUNK, dtype)
    nisa.tensor_scalar(result, x, op, operand, **second)
    return result


def _activation(op: Any, x: Any, scale: float) -> Any:
    result = nl.ndarray(CHUNK, nl.float32)
    nisa.activation(result, op, x, scale=scale)
    return result
