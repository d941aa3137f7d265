"""Whole draws in one launch: counters, generator and distribution fused.

Parameters arrive in a float32 tensor, so changing them needs no recompile. It is (count,) where
all values share them, or else (count, tiles, 128, width).
"""

from __future__ import annotations

from typing import Any

import nki
import nki.isa as nisa
import nki.language as nl

from .distributions import (
    activated,
    inverted,
    log_of_uniform,
    open_uniform,
    polynomial,
    write_normals,
)
from .multiply import by_limbs, split
from .tiles import LANE_WIDTH, fill, load
from .words import PARTITIONS, add, bitwise, calculate, copy, field, fields, load_row, new_tile, xor

_STORED = 4 * LANE_WIDTH  # values at a time, so that one lane leaves while the next is finished
GAMMA_TRIES = 6  # each takes a normal and a uniform; the last one's uniform serves small shapes
LEAST_ROOT = 2.0**-20  # of a gamma's proposal. Any test refuses one that is held to it
OWEN_ROUNDS = 3
HALTON_DIGITS = 24


@nki.jit
def draw(
    state: nl.NkiTensor, tiles: int, width: int, kind: str, dtype: str, method: str, rounds: int
) -> nl.NkiTensor:
    """The first `tiles * 128 * width` blocks of four values from `state` on."""
    values = nl.ndarray((tiles, PARTITIONS, 4 * width), dtype=dtype, buffer=nl.shared_hbm)
    gen = load(state, method, rounds)
    for tile in range(nl.program_id(0), tiles, nl.num_programs(0)):
        staged = _drawn(gen, kind, tile, 4 * width, values.dtype)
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
    source: tuple,
    dtype: str,
    constants: tuple,
    method: str,
) -> nl.NkiTensor:
    """`tiles * 128 * width` values. A distribution that has `constants` describes them.

    `source` is the kind of the stream's values that they are made from, and how many each takes.
    """
    kind, each = source
    columns = width * constants[0] if distribution in ("integers", "words") else width
    values = nl.ndarray((tiles, PARTITIONS, columns), dtype=dtype, buffer=nl.shared_hbm)
    gen = load(state, method)
    for tile in range(nl.program_id(0), tiles, nl.num_programs(0)):
        dst, given = new_tile(columns, values.dtype), _load_parameters(parameters, tile)
        drawn = _drawn(gen, kind, tile, each * width, nl.uint32 if kind == "bits" else nl.float32)
        if distribution == "words":
            dst = drawn
        elif distribution == "uniform":
            _place(dst, drawn, given)
        elif distribution in ("normal", "gumbel"):
            calculate(drawn, nl.multiply, given[0], nl.add, given[1], dst=dst)
        elif distribution == "lognormal":
            logs = calculate(drawn, nl.multiply, given[0], nl.add, given[1])
            calculate(activated(nl.exp, logs), nl.multiply, given[2], dst=dst)
        elif distribution == "exponential":
            calculate(log_of_uniform(drawn), nl.multiply, given[0], nl.maximum, 0.0, dst=dst)
        elif distribution == "bernoulli":
            calculate(drawn, nl.less, given[0], dst=dst)
        elif distribution == "integers":
            _integers(dst, fields(drawn, each), given, constants[0])
        elif distribution == "gamma":
            _gamma(dst, fields(drawn, each), given)
        elif distribution == "beta":
            _beta(dst, fields(drawn, each), given)
        elif distribution == "poisson":
            _poisson(dst, fields(drawn, each), given, constants[0])
        else:
            _place(dst, _truncated_normal(drawn, given[4:], constants), given)
        nisa.dma_copy(dst=values[tile], src=dst)
    return values


def _drawn(gen: Any, kind: str, tile: int, width: int, dtype: Any) -> nl.NkiTensor:
    values = new_tile(width, dtype)
    fill(values, gen, tile * PARTITIONS * width, None, kind)
    return values


def _load_parameters(parameters: nl.NkiTensor, tile: int) -> list[nl.NkiTensor]:
    count, given = parameters.shape[0], []
    if len(parameters.shape) == 1:
        return fields(load_row(parameters, 0, count), count)
    for index in range(count):
        given.append(new_tile(parameters.shape[3], nl.float32))
        nisa.dma_copy(dst=given[index], src=parameters[index, tile])
    return given


def _place(dst: nl.NkiTensor, drawn: nl.NkiTensor, given: list[Any]) -> None:
    """`given` starts with a scale, a shift, and the least and the greatest value of the result."""
    placed = calculate(drawn, nl.multiply, given[0], nl.add, given[1])
    calculate(placed, nl.maximum, given[2], nl.minimum, given[3], dst=dst)


def _integers(dst: nl.NkiTensor, words: list[Any], given: list[Any], result_words: int) -> None:
    """`low` plus the whole part of `span` times a fraction, by long multiplication of bytes.

    `given` are the bytes of `low`, and then of `span`, lowest first.
    """
    point, result_bytes = 4 * len(words), 4 * result_words
    span, fraction = given[result_bytes:], []
    for word in words:
        fraction.extend(split(word, 8))
    total = new_tile(words[0].shape[1])
    nisa.memset(dst=total, value=0)
    for column in range(point + result_bytes):
        for byte in range(max(0, column - len(span) + 1), min(column + 1, point)):
            calculate(fraction[byte], nl.multiply, span[column - byte], nl.add, total, dst=total)
        if column >= point:
            place = column - point
            calculate(total, nl.add, given[place], dst=total)
            digit = bitwise(total, nl.bitwise_and, 0xFF, nl.left_shift, 8 * (place % 4))
            word = digit if place % 4 == 0 else xor(word, digit)
            if place % 4 == 3:
                copy(field(dst, place // 4, result_words), word)
        total = bitwise(total, nl.right_shift, 8)


def _truncated_normal(words: nl.NkiTensor, given: list[Any], constants: tuple) -> nl.NkiTensor:
    """The inverse of the normal's distribution function, at a point with tails p and q = 1 - p.

    That is (p - q) * sqrt(s) * polynomial(1 / sqrt(s)), where s = shift - log(p * q). Each of p, q
    and p - q has its own slope and intercept in `given`, so none loses digits near its zero. The
    host scales p and q to end at 1, and puts that in the shift. `constants` are the slope and
    intercept that bring 1 / sqrt(s) into [-1, 1], then the polynomial, highest power first.
    """
    u = open_uniform(words)
    rising = calculate(u, nl.multiply, given[2], nl.add, given[3])
    falling = calculate(open_uniform(inverted(words)), nl.multiply, given[4], nl.add, given[5])
    logs = activated(nl.log, calculate(rising, nl.multiply, falling))
    s = calculate(logs, nl.multiply, -1.0, nl.add, given[6])
    variable = activated(nl.rsqrt, s)
    difference = calculate(u, nl.multiply, given[0], nl.add, given[1])
    factor = calculate(s, nl.multiply, variable, nl.multiply, difference)
    variable = calculate(variable, nl.multiply, constants[0], nl.add, constants[1])
    total = polynomial(variable, constants[2 : len(constants) - 1])
    return calculate(total, nl.add, constants[len(constants) - 1], nl.multiply, factor)


def _gamma_root(words: list[Any], given: list[Any]) -> tuple[nl.NkiTensor, nl.NkiTensor]:
    """Marsaglia and Tsang's method. A gamma value is d * root^3 * exp(exponent).

    `given` starts with 1 / sqrt(9 d), 3 d, and 1 / shape for a shape below 1, or else 0. The first
    proposal that passes its test is taken, or the last without a test.
    """
    width = words[0].shape[1]
    normals = new_tile(GAMMA_TRIES * width, nl.float32)
    write_normals(normals, words[0:GAMMA_TRIES])
    proposals = []
    for normal in fields(normals, GAMMA_TRIES):
        proposals.append(calculate(normal, nl.multiply, given[0], nl.maximum, LEAST_ROOT - 1.0))
    chosen = proposals[GAMMA_TRIES - 1]
    for index in range(GAMMA_TRIES - 2, -1, -1):
        logs, passes = log_of_uniform(words[GAMMA_TRIES + index]), new_tile(width, nl.uint8)
        rest = _log_remainder(proposals[index])
        calculate(rest, nl.multiply, given[1], nl.greater, logs, dst=passes)
        nisa.tensor_copy_predicated(dst=chosen, src=proposals[index], predicate=passes)
    exponent = calculate(log_of_uniform(words[2 * GAMMA_TRIES - 1]), nl.multiply, given[2])
    return calculate(chosen, nl.add, 1.0), exponent


def _log_remainder(t: nl.NkiTensor) -> nl.NkiTensor:
    """log(1 + t) less its first three terms. For a small t, only the later terms keep digits."""
    rest = calculate(activated(nl.log, t, 1.0, 1.0), nl.add, polynomial(t, [-1 / 3, 1 / 2, -1.0]))
    series = polynomial(t, [-1 / 8, 1 / 7, -1 / 6, 1 / 5, -1 / 4, 0.0, 0.0, 0.0])
    small = calculate(t, nl.multiply, t, nl.less, 1 / 64, dst=new_tile(t.shape[1], nl.uint8))
    nisa.tensor_copy_predicated(dst=rest, src=series, predicate=small)
    return rest


def _gamma(dst: nl.NkiTensor, words: list[Any], given: list[Any]) -> None:
    """`given[3]` is d times the scale. Half of the exponent at a time underflows later."""
    root, exponent = _gamma_root(words, given)
    half = activated(nl.exp, exponent, 0.5)
    value = calculate(root, nl.multiply, given[3], nl.multiply, root)
    value = calculate(value, nl.multiply, root, nl.multiply, half)
    calculate(value, nl.multiply, half, dst=dst)


def _beta(dst: nl.NkiTensor, words: list[Any], given: list[Any]) -> None:
    """x / (x + y) of two gammas, from log(x / y), as both may underflow.

    `given` are three parameters for each, and the logarithm of the ratio of their d.
    """
    x, x_exponent = _gamma_root(words[0 : 2 * GAMMA_TRIES], given[0:3])
    y, y_exponent = _gamma_root(words[2 * GAMMA_TRIES :], given[3:6])
    logs = calculate(activated(nl.log, x), nl.subtract, activated(nl.log, y), nl.multiply, 3.0)
    logs = calculate(logs, nl.add, given[6], nl.add, calculate(x_exponent, nl.subtract, y_exponent))
    # The distance to the nearer of 0 and 1 keeps its digits.
    ratio = activated(nl.exp, calculate(logs, nl.multiply, -1.0, nl.minimum, logs))
    share = calculate(ratio, nl.add, 1.0)
    nisa.reciprocal(dst=share, data=share)
    above = calculate(logs, nl.greater, 0.0)
    signed = calculate(calculate(above, nl.multiply, -2.0, nl.add, 1.0), nl.multiply, ratio)
    calculate(signed, nl.multiply, share, nl.add, above, dst=dst)


def _poisson(dst: nl.NkiTensor, words: list[Any], given: list[Any], terms: int) -> None:
    """The quantile: by `terms` partial sums for a small mean, and for a large from a normal.

    `given` are the small mean, the whole part of the large one, and a polynomial for the rest.
    The host zeroes those that do not apply.
    """
    normals = new_tile(2 * dst.shape[1], nl.float32)
    write_normals(normals, words)
    rest = polynomial(field(normals, 0, 2), given[2:6])
    count = calculate(rest, nl.add, given[6], dst=new_tile(dst.shape[1], nl.int32))
    term = calculate(given[0], nl.multiply, 0.0, nl.add, 1.0)
    sums = [term]
    for k in range(1, terms + 1):
        term = calculate(term, nl.multiply, given[0], nl.multiply, 1 / k)
        sums.append(calculate(sums[k - 1], nl.add, term))
    # Against the last sum, not exp(mean), no rounding can leave a value beyond them all.
    level = calculate(open_uniform(words[0]), nl.multiply, sums[terms])
    for k in range(terms):
        calculate(level, nl.greater, sums[k], nl.add, count, dst=count)
    calculate(count, nl.add, given[1], dst=dst)


@nki.jit
def points(
    table: nl.NkiTensor, tiles: int, each: int, width: int, sequence: str, scrambled: bool
) -> nl.NkiTensor:
    """`each` points of a low-discrepancy sequence in each partition, `width` columns at a time.

    `table` has a column for each coordinate of those points. Its first row is the point's number in
    the first partition, and `_sobol` and `_halton` describe the others.
    """
    columns = table.shape[1]
    values = nl.ndarray((tiles, PARTITIONS, columns), dtype=nl.float32, buffer=nl.shared_hbm)
    for tile in range(nl.program_id(0), tiles, nl.num_programs(0)):
        first = new_tile(1)
        nisa.iota(first, [[0, 1]], offset=tile * PARTITIONS * each, channel_multiplier=each)
        for left in range(0, columns, width):
            right = min(left + width, columns)
            rows = []
            for row in range(table.shape[0]):
                rows.append(load_row(table, row * columns + left, right - left))
            if sequence == "sobol":
                fractions = _sobol(add(rows[0], first), rows[1:], scrambled)
            else:
                fractions = _halton(add(rows[0], first), rows[1:], scrambled)
            nisa.dma_copy(dst=values[tile, :, left:right], src=fractions)
    return values


def _sobol(index: nl.NkiTensor, rows: list[Any], scrambled: bool) -> nl.NkiTensor:
    """`rows` are two keys for each round, if scrambled, and the direction for each bit of `index`.

    Directions have their 24 bits in reverse. In sums and products a bit depends only on those
    below it, so each digit is flipped by a hash of those before it, which is Owen's scrambling.
    """
    rounds = OWEN_ROUNDS if scrambled else 0
    word = bitwise(index, nl.bitwise_and, 0)
    for bit in range(len(rows) - 2 * rounds):
        is_set = bitwise(index, nl.right_shift, bit, nl.bitwise_and, 1)
        word = xor(word, calculate(is_set, nl.multiply, rows[2 * rounds + bit], dst=is_set))
    for number in range(rounds):
        word = add(word, rows[2 * number])
        word = xor(word, by_limbs(split(word, 11), split(rows[2 * number + 1], 11), 11)[1])
    for swap in ((1, 0x55555555), (2, 0x33333333), (4, 0x0F0F0F0F), (8, 0x00FF00FF), (16, 0xFFFF)):
        down = bitwise(word, nl.right_shift, swap[0], nl.bitwise_and, swap[1])
        word = xor(down, bitwise(word, nl.bitwise_and, swap[1], nl.left_shift, swap[0]))
    return calculate(bitwise(word, nl.right_shift, 8), nl.multiply, 2.0**-24)


def _halton(index: nl.NkiTensor, rows: list[Any], scrambled: bool) -> nl.NkiTensor:
    """`rows` are the base, its reciprocal's bits, and for each digit a factor and a shift."""
    base, reciprocal, digits = rows[0], rows[1].view(nl.float32), []
    for place in range(HALTON_DIGITS):
        index, digit = _divide(index, base, reciprocal)
        if scrambled:
            digit = calculate(digit, nl.multiply, rows[2 * place + 2], nl.add, rows[2 * place + 3])
            digit = _divide(digit, base, reciprocal)[1]
        digits.append(digit)
    fraction = calculate(digits[HALTON_DIGITS - 1], nl.multiply, reciprocal)
    for place in range(HALTON_DIGITS - 2, -1, -1):
        fraction = calculate(fraction, nl.add, digits[place], nl.multiply, reciprocal)
    return calculate(fraction, nl.minimum, 1.0 - 2.0**-24)


def _divide(whole: nl.NkiTensor, base: nl.NkiTensor, reciprocal: nl.NkiTensor) -> tuple[Any, Any]:
    """The quotient and the remainder, up to 2^23. The rounded quotient is at most 1 too great."""
    rounded = calculate(whole, nl.multiply, reciprocal, dst=new_tile(whole.shape[1], nl.int32))
    excess = calculate(rounded, nl.multiply, base, nl.greater, whole)
    quotient = calculate(rounded, nl.subtract, excess)
    return quotient, calculate(whole, nl.subtract, calculate(quotient, nl.multiply, base))
