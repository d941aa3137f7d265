"""From random words to uniform, normal and Gumbel values, without leaving SBUF.

Each function takes one word tile for each field of `dst`'s interleaved records.
"""

from __future__ import annotations

from typing import Any

import nki
import nki.isa as nisa
import nki.language as nl

from .words import (
    bitwise,
    calculate,
    field,
    has_two_ports,
    load_fields,
    new_tile,
    on_vector,
    packed,
    write_fields,
)

# The float32 just below pi, so that no angle leaves the range of `sin`.
_PI = 3.141592502593994
# `sqrt` may not be given 0, and is reported to lose accuracy below this.
_LEAST_SQUARE = 2.0**-52


def write_uniforms(dst: nl.NkiTensor, words: list[Any]) -> None:
    for index in range(len(words)):
        top = bitwise(packed(words[index]), nl.right_shift, 8)
        nisa.activation(dst=field(dst, index, len(words)), op=nl.copy, data=top, scale=2.0**-24)


def write_normals(dst: nl.NkiTensor, words: list[Any]) -> None:
    """Box-Muller: each two words give two values.

    A change of activation function loads a table, so each function is applied to all in turn.
    """
    radii, directions = [], []
    for index in range(0, len(words), 2):
        radii.append(log_of_uniform(words[index]))
    for radius in radii:
        calculate(radius, nl.multiply, -2.0, nl.maximum, _LEAST_SQUARE, dst=radius)
        nisa.activation(dst=radius, op=nl.sqrt, data=radius)
    for index in range(1, len(words), 2):
        directions.extend(_cosine_and_sine(packed(words[index], has_two_ports())))
    for index in range(len(words)):
        on_vector(field(dst, index, len(words)), radii[index // 2], nl.multiply, directions[index])


def write_gumbels(dst: nl.NkiTensor, words: list[Any]) -> None:
    """-log(-log(u)). Near 1, where float32 has few digits of u, a series in 1 - u gives log(u)."""
    word = new_tile(dst.shape[1])
    write_fields(word, words)
    series = polynomial(open_uniform(inverted(word)), [-1 / 3, -1 / 2, -1.0])
    # The series never lies below the logarithm, so the lesser is the better, but for rounding.
    logs = calculate(log_of_uniform(word), nl.add, 2.0**-24, nl.minimum, series, dst=series)
    calculate(activated(nl.log, logs, -1.0), nl.multiply, -1.0, dst=dst)


def open_uniform(word: nl.NkiTensor) -> nl.NkiTensor:
    """(word + 1/2) / 2^32, which is never 0."""
    return calculate(word, nl.multiply, 2.0**-32, nl.add, 2.0**-33)


def log_of_uniform(word: nl.NkiTensor) -> nl.NkiTensor:
    return activated(nl.log, word, 2.0**-32, 2.0**-33)


def inverted(word: nl.NkiTensor) -> nl.NkiTensor:
    return bitwise(word.view(nl.int32), nl.bitwise_xor, -1).view(nl.uint32)


def polynomial(x: nl.NkiTensor, coefficients: Any) -> nl.NkiTensor:
    """The highest power comes first, and the last coefficient is that of x itself."""
    total = calculate(x, nl.multiply, coefficients[0])
    for index in range(1, len(coefficients)):
        calculate(total, nl.add, coefficients[index], nl.multiply, x, dst=total)
    return total


def activated(op: Any, x: nl.NkiTensor, scale: float = 1.0, bias: float = 0.0) -> nl.NkiTensor:
    """`op(x * scale + bias)` on Scalar. trn1 takes the bias only as a tile."""
    result, column = new_tile(x.shape[1], nl.float32), bias
    if not has_two_ports():
        column = new_tile(1, nl.float32)
        nisa.memset(dst=column, value=bias)
    nisa.activation(dst=result, op=op, data=x, scale=scale, bias=column)
    return result


def _cosine_and_sine(word: nl.NkiTensor) -> list[nl.NkiTensor]:
    width = word.shape[1]
    # Read as signed, the word's top 24 bits are the same angle, already within [-pi, pi).
    angle = bitwise(word, nl.right_shift, 8, nl.left_shift, 8).view(nl.int32)
    radians = _PI * 2.0**-31
    sine = new_tile(width, nl.float32)
    nisa.activation(dst=sine, op=nl.sin, data=angle, scale=radians)
    # There is no cosine activation: cos(t) = sin(pi / 2 - |t|).
    return [activated(nl.sin, calculate(angle, nl.abs, 0.0), -radians, _PI / 2), sine]


@nki.jit
def box_muller(pairs: nl.NkiTensor) -> nl.NkiTensor:
    """Words in and normals out, both shaped (tiles, 128, 2 * width)."""
    normals = nl.ndarray(pairs.shape, dtype=nl.float32, buffer=nl.shared_hbm)
    for tile in range(nl.program_id(0), pairs.shape[0], nl.num_programs(0)):
        staged = new_tile(pairs.shape[2], nl.float32)
        write_normals(staged, load_fields(pairs[tile], 2))
        nisa.dma_copy(dst=normals[tile], src=staged)
    return normals
