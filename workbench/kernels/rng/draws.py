"""Whole draws in one launch: counters, generator and distribution fused.

Parameters arrive in a float32 tensor, so changing them needs no recompile. It is (count,) where
all values share them, or else (count, tiles, 128, width).
"""

from __future__ import annotations

from typing import Any

import nki
import nki.isa as nisa
import nki.language as nl

from .distributions import bias_tile, log_of_uniform
from .tiles import LANE_WIDTH, bits, load, normal, uniform
from .words import PARTITIONS, bitwise, constant, field, new_tile, on_vector, xor

_STORED = 4 * LANE_WIDTH  # values at a time, so that one lane leaves while the next is finished


@nki.jit
def draw(
    state: nl.NkiTensor, tiles: int, width: int, distribution: str, method: str
) -> nl.NkiTensor:
    """The first `tiles * 128 * width` blocks of four values from `state` on."""
    dtype = nl.uint32 if distribution == "bits" else nl.float32
    values = nl.ndarray((tiles, PARTITIONS, 4 * width), dtype=dtype, buffer=nl.shared_hbm)
    gen = load(state, method)
    for tile in range(nl.program_id(0), tiles, nl.num_programs(0)):
        staged, start = new_tile(4 * width, dtype), tile * PARTITIONS * 4 * width
        if distribution == "bits":
            bits(staged, gen, start)
        elif distribution == "uniform":
            uniform(staged, gen, start)
        else:
            normal(staged, gen, start)
        for left in range(0, 4 * width, _STORED):
            right = min(left + _STORED, 4 * width)
            nisa.dma_copy(dst=values[tile, :, left:right], src=staged[:, left:right])
    return values


@nki.jit
def variates(
    state: nl.NkiTensor,
    parameters: nl.NkiTensor,
    tiles: int,
    width: int,
    distribution: str,
    dtype: str,
    constants: tuple,
    method: str,
) -> nl.NkiTensor:
    """`tiles * 128 * width` values. A distribution that has `constants` describes them."""
    columns = width * constants[1] if distribution == "integers" else width
    values = nl.ndarray((tiles, PARTITIONS, columns), dtype=dtype, buffer=nl.shared_hbm)
    gen = load(state, method)
    for tile in range(nl.program_id(0), tiles, nl.num_programs(0)):
        dst, start = new_tile(columns, values.dtype), tile * PARTITIONS * width
        given = _load_parameters(parameters, tile)
        if distribution == "uniform":
            drawn = new_tile(width, nl.float32)
            uniform(drawn, gen, start)
            _place(dst, drawn, given)
        elif distribution == "normal":
            drawn = new_tile(width, nl.float32)
            normal(drawn, gen, start)
            _chain(dst, drawn, nl.multiply, given[0], nl.add, given[1])
        elif distribution == "exponential":
            logs = log_of_uniform(_words(gen, start, width, 1))
            _chain(dst, logs, nl.multiply, given[0], nl.maximum, 0.0)
        elif distribution == "bernoulli":
            top = bitwise(_words(gen, start, width, 1), nl.right_shift, 8)
            _apply(dst, top, nl.less, given[0])
        elif distribution == "integers":
            _integers(dst, _words(gen, start, width, constants[0]), given, constants)
        else:
            _place(
                dst, _truncated_normal(_words(gen, start, width, 1), given[4:], constants), given
            )
        nisa.dma_copy(dst=values[tile], src=dst)
    return values


def _load_parameters(parameters: nl.NkiTensor, tile: int) -> list[nl.NkiTensor]:
    count, given = parameters.shape[0], []
    if len(parameters.shape) == 1:
        shared = new_tile(count, nl.float32)
        nisa.dma_copy(dst=shared, src=parameters.ap([[0, PARTITIONS], [1, count]]))
    for index in range(count):
        if len(parameters.shape) == 1:
            given.append(shared[:, index : index + 1])
        else:
            given.append(new_tile(parameters.shape[3], nl.float32))
            nisa.dma_copy(dst=given[index], src=parameters[index, tile])
    return given


def _words(gen: Any, start: int, width: int, each: int) -> nl.NkiTensor:
    words = new_tile(each * width)
    bits(words, gen, each * start)
    return words


def _apply(dst: nl.NkiTensor, data: nl.NkiTensor, op: Any, operand: Any) -> None:
    if isinstance(operand, float) or operand.shape[1] == 1:
        nisa.tensor_scalar(dst=dst, data=data, op0=op, operand0=operand)
    else:
        on_vector(dst, data, op, operand)


def _chain(dst: nl.NkiTensor, data: nl.NkiTensor, op: Any, a: Any, then: Any, b: Any) -> None:
    """`dst = (data <op> a) <then> b`. The float32 `data` may be overwritten."""
    if a.shape[1] == 1:
        nisa.tensor_scalar(dst=dst, data=data, op0=op, operand0=a, op1=then, operand1=b)
    else:
        _apply(data, data, op, a)
        _apply(dst, data, then, b)


def _place(dst: nl.NkiTensor, drawn: nl.NkiTensor, given: list[Any]) -> None:
    """`given` starts with a scale, a shift, and the least and the greatest value of the result."""
    _chain(drawn, drawn, nl.multiply, given[0], nl.add, given[1])
    _chain(dst, drawn, nl.maximum, given[2], nl.minimum, given[3])


def _integers(dst: nl.NkiTensor, words: nl.NkiTensor, given: list[Any], constants: tuple) -> None:
    """`low` plus the whole part of `span` times a fraction, by long multiplication of bytes.

    `constants` are the words of a fraction and of a result. `given` are the bytes of `low`, and
    then of `span`, lowest first.
    """
    point, result_bytes = 4 * constants[0], 4 * constants[1]
    width, span = words.shape[1] // constants[0], given[result_bytes:]
    fraction = []
    for byte in range(point):
        word = field(words, byte // 4, constants[0])
        fraction.append(bitwise(word, nl.right_shift, 8 * (byte % 4), nl.bitwise_and, 0xFF))
    total, product = new_tile(width), new_tile(width, nl.float32)
    nisa.memset(dst=total, value=0)
    for column in range(point + result_bytes):
        for byte in range(max(0, column - len(span) + 1), min(column + 1, point)):
            _apply(product, fraction[byte], nl.multiply, span[column - byte])
            on_vector(total, total, nl.add, product)
        if column >= point:
            place = column - point
            _apply(total, total, nl.add, given[place])
            digit = bitwise(total, nl.bitwise_and, 0xFF, nl.left_shift, 8 * (place % 4))
            word = digit if place % 4 == 0 else xor(word, digit)
            if place % 4 == 3:
                nisa.tensor_copy(field(dst, place // 4, constants[1]), word, nisa.engine.vector)
        total = bitwise(total, nl.right_shift, 8)


def _truncated_normal(words: nl.NkiTensor, given: list[Any], constants: tuple) -> nl.NkiTensor:
    """The inverse of the normal's distribution function, at a point with tails p and q = 1 - p.

    That is (p - q) * sqrt(s) * polynomial(1 / sqrt(s)), where s = shift - log(p * q). Each of p, q
    and p - q has its own slope and intercept in `given`, so none loses digits near its zero. The
    host scales p and q to end at 1, and puts that in the shift. `constants` are the slope and
    intercept that bring 1 / sqrt(s) into [-1, 1], then the polynomial, highest power first.
    """
    inverted = xor(words, constant(0xFFFF, 0xFFFF))
    rising, falling = _open_uniform(words), _open_uniform(inverted)
    s, result = new_tile(words.shape[1], nl.float32), _open_uniform(words)
    _chain(result, result, nl.multiply, given[0], nl.add, given[1])
    _chain(rising, rising, nl.multiply, given[2], nl.add, given[3])
    _chain(falling, falling, nl.multiply, given[4], nl.add, given[5])
    on_vector(s, rising, nl.multiply, falling)
    nisa.activation(dst=s, op=nl.log, data=s, bias=bias_tile(0.0))
    _apply(s, s, nl.multiply, -1.0)
    _apply(s, s, nl.add, given[6])
    variable, total = rising, falling
    nisa.activation(dst=variable, op=nl.rsqrt, data=s)
    on_vector(s, s, nl.multiply, variable)
    on_vector(result, result, nl.multiply, s)
    nisa.tensor_scalar(
        variable, variable, nl.multiply, constants[0], op1=nl.add, operand1=constants[1]
    )
    _apply(total, variable, nl.multiply, constants[2])
    for coefficient in constants[3 : len(constants) - 1]:
        nisa.scalar_tensor_tensor(total, total, nl.add, coefficient, nl.multiply, variable)
    nisa.scalar_tensor_tensor(
        result, total, nl.add, constants[len(constants) - 1], nl.multiply, result
    )
    return result


def _open_uniform(words: nl.NkiTensor) -> nl.NkiTensor:
    """(word + 1/2) / 2^32."""
    result = new_tile(words.shape[1], nl.float32)
    nisa.tensor_scalar(result, words, nl.multiply, 2.0**-32, op1=nl.add, operand1=2.0**-33)
    return result
