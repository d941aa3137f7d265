"""32 x 32 -> 64 multiplication of word tiles. The device has no multiply-high.

`by_bytes` and `by_matmuls` multiply by a constant, from the word's four bytes, with nothing shifted
or masked.

The product is summed in four columns of 16 bits. A column's sum is kept as an int32, so its low
half is a digit of the product and its high half, read as signed, is the carry to the next.

`digits[column][i]` is what byte i is multiplied by in that column: together, the digits of byte i
spell `constant * 256^i` in base 65536. Some are negative, so that no column's sum leaves
+-2^24 in whatever order it is added. Only byte 3 may reach the last column.
"""

from __future__ import annotations

from typing import Any

import nki
import nki.isa as nisa
import nki.language as nl

from .words import (
    PARTITIONS,
    bitwise,
    calculate,
    carries,
    field,
    has_two_ports,
    load_words,
    loose,
    lower,
    new_tile,
    on_gpsimd,
    on_vector,
    store_fields,
    upper,
    xor,
)

_PSUM_BANK = 512  # float32 values


def split(word: nl.NkiTensor, bits: int) -> list[nl.NkiTensor]:
    """The word's limbs, lowest first."""
    limbs = []
    for shift in range(0, 32, bits):
        limbs.append(bitwise(word, nl.right_shift, shift, nl.bitwise_and, (1 << bits) - 1))
    return limbs


def split_constant(high: int, low: int, bits: int) -> list[int]:
    """The limbs of a word given as halves, found without any integer from 2^31 up."""
    limbs = []
    for shift in range(0, 32, bits):
        limb = 0
        for bit in range(shift, min(shift + bits, 32)):
            half = low if bit < 16 else high
            limb += ((half >> (bit % 16)) & 1) << (bit - shift)
        limbs.append(limb)
    return limbs


def by_limbs(a: list[nl.NkiTensor], b: list[Any], bits: int) -> tuple[nl.NkiTensor, nl.NkiTensor]:
    """Long multiplication on Vector, giving (high, low). `b`'s limbs are tiles or constants.

    It is exact while every column's sum stays below 2^24, which holds up to 11 bits a limb.
    """
    count = len(a)
    last = 2 * count - 2
    words: list[Any] = [None, None]
    total = None
    for column in range(last + 1):
        if total != None:
            total = bitwise(total, nl.right_shift, bits)
        for i in range(max(0, column - count + 1), min(column, count - 1) + 1):
            total = _multiply_add(a[i], b[column - i], total)
        _place(words, total, column * bits, bits if column < last else 64 - column * bits)
    return words[1], words[0]


def _multiply_add(a: nl.NkiTensor, b: Any, addend: Any) -> nl.NkiTensor:
    result = new_tile(a.shape[1])
    if isinstance(b, int):
        then = None if addend is None else nl.add
        return calculate(a, nl.multiply, float(b), then, addend, result)
    on_vector(result, a, nl.multiply, b)
    return result if addend is None else calculate(result, nl.add, addend, dst=result)


def _place(words: list[Any], digit: nl.NkiTensor, position: int, bits: int) -> None:
    """Put the lowest `bits` of `digit` at bit `position` of the product's two words."""
    for index in range(2):
        shift = position - 32 * index
        if -bits < shift and shift < 32:
            direction = nl.left_shift if shift >= 0 else nl.right_shift
            if bits < 32:
                piece = bitwise(
                    digit, nl.bitwise_and, (1 << bits) - 1, direction, max(shift, -shift)
                )
            else:
                piece = digit
            words[index] = piece if words[index] == None else xor(words[index], piece)


def by_gpsimd(a: list[nl.NkiTensor], b: list[nl.NkiTensor]) -> tuple[nl.NkiTensor, nl.NkiTensor]:
    """Four products of 16-bit halves. No sum reaches 2^32, so GpSimd's overflow rule is moot."""
    lowest = on_gpsimd(a[0], nl.multiply, b[0])
    cross = on_gpsimd(on_gpsimd(a[1], nl.multiply, b[0]), nl.add, upper(lowest))
    middle = on_gpsimd(on_gpsimd(a[0], nl.multiply, b[1]), nl.add, lower(cross))
    high = on_gpsimd(on_gpsimd(a[1], nl.multiply, b[1]), nl.add, upper(cross))
    high = on_gpsimd(high, nl.add, upper(middle))
    return high, xor(bitwise(middle, nl.left_shift, 16), lower(lowest))


def by_bytes(word: nl.NkiTensor, digits: Any) -> tuple[nl.NkiTensor, nl.NkiTensor]:
    """Loose (high, low), with one multiply-add on Vector for each digit."""
    width = word.view(nl.uint32).shape[1]
    sums = [new_tile(2 * width, nl.int32), new_tile(2 * width, nl.int32)]
    for column in range(4):
        _add_on_vector(sums, column, word, digits[column])
    return loose(sums[1]), loose(sums[0])


def _add_on_vector(sums: list[Any], column: int, word: nl.NkiTensor, digits: Any) -> None:
    total = field(sums[column // 2], column % 2, 2)
    addend = _carry_into(sums, column) if column > 0 else None
    for i in range(4):
        if digits[i] != 0:
            byte, digit = _byte(word.view(nl.uint8), i, word), float(digits[i])
            if addend == None:
                nisa.activation(dst=total, op=nl.copy, data=byte, scale=digit)
            else:
                calculate(byte, nl.multiply, digit, nl.add, addend, dst=total)
            addend = total


def _byte(planes: nl.NkiTensor, i: int, word: nl.NkiTensor) -> nl.NkiTensor:
    """Byte i of each word, from `planes` that lie as the bytes of the whole or parted `word` do."""
    if word.dtype == nl.uint32:
        return field(planes, i, 4)
    return field(planes[:, i // 2 * word.shape[1] : (i // 2 + 1) * word.shape[1]], i % 2, 2)


def _carry_into(sums: list[Any], column: int) -> nl.NkiTensor:
    return carries(sums[(column - 1) // 2], (column - 1) % 2)


def diagonals(digits: Any) -> list[Any]:
    """For each column that the Tensor engine sums, its terms and what to add to their sum.

    A term is a byte less 128, and a multiple of the identity. The last column has one. Vector adds
    that with the carry, if it can read both at once.
    """
    off_diagonal = new_tile(PARTITIONS, nl.float32)
    nisa.iota(dst=off_diagonal, pattern=[[1, PARTITIONS]], offset=0, channel_multiplier=-1)
    factors: list[int] = []
    matrices = []
    columns, owed = [], 0
    for column in range(3 if has_two_ports() else 4):
        terms = []
        for i in range(4):
            owed += 128 * digits[column][i]
            for factor in _terms_of(digits[column][i]):
                if factor not in factors:
                    factors.append(factor)
                    matrices.append(new_tile(PARTITIONS, nl.float16))
                    matrix = matrices[len(matrices) - 1]
                    calculate(off_diagonal, nl.equal, 0.0, nl.multiply, float(factor), dst=matrix)
                terms.append((i, matrices[factors.index(factor)]))
        passed_on = owed // 65536 if column == 1 else 0  # which keeps this column within 2^24
        columns.append((terms, float(owed - 65536 * passed_on)))
        owed = passed_on
    return columns


def _terms_of(digit: int) -> list[int]:
    """float16 holds 11 significant bits, so a digit takes up to two terms."""
    if digit == 0:
        return []
    if digit % 32 == 0 or (digit > 0 and digit < 2048):
        return [digit]
    return [digit % 256, digit - digit % 256]


def by_matmuls(word: nl.NkiTensor, digits: Any, columns: Any) -> tuple[nl.NkiTensor, nl.NkiTensor]:
    """Loose (high, low), with the Tensor engine summing each of the `diagonals` columns in PSUM.

    The bytes are converted where they lie, as Scalar may be slower on strided ones.
    """
    width = word.view(nl.uint32).shape[1]
    planes = new_tile(4 * width, nl.float16)
    nisa.activation(dst=planes, op=nl.copy, data=word.view(nl.uint8), bias=-128.0)
    banks = []  # for each bank of a sum, its part of each byte's plane
    for first in range(0, width, _PSUM_BANK):
        parts = []
        for i in range(4):
            parts.append(_byte(planes, i, word)[:, first : min(first + _PSUM_BANK, width)])
        banks.append(parts)
    sums = [new_tile(2 * width, nl.int32), new_tile(2 * width, nl.int32)]
    for column in range(4):
        if column >= len(columns):
            _add_on_vector(sums, column, word, digits[column])
            continue
        terms, owed = columns[column]
        total = _sum_terms(banks, terms, width)
        dst = field(sums[column // 2], column % 2, 2)
        if column == 0:
            nisa.activation(dst=dst, op=nl.copy, data=total, bias=owed)
        else:
            calculate(total, nl.add, owed, nl.add, _carry_into(sums, column), dst=dst)
    return loose(sums[1]), loose(sums[0])


def _sum_terms(banks: list[Any], terms: Any, width: int) -> nl.NkiTensor:
    total = nl.ndarray((PARTITIONS, width), dtype=nl.float32, buffer=nl.psum)
    for bank in range(len(banks)):
        dst = total[:, bank * _PSUM_BANK : min((bank + 1) * _PSUM_BANK, width)]
        for term in range(len(terms)):
            i, matrix = terms[term]
            nisa.nc_matmul(dst, matrix, banks[bank][i], accumulate=term > 0)
    return total


def directly(a: nl.NkiTensor, b: nl.NkiTensor) -> tuple[nl.NkiTensor, nl.NkiTensor]:
    """Wrong, and kept to show why: float32 keeps 24 bits, and the cast saturates."""
    high = calculate(a, nl.multiply, 2.0**-32, nl.multiply, b, dst=new_tile(a.shape[1]))
    return high, calculate(a, nl.multiply, b, dst=new_tile(a.shape[1]))


@nki.jit
def mulhilo32(left: nl.NkiTensor, right: nl.NkiTensor, method: str, bits: int) -> nl.NkiTensor:
    """Words (tiles, 128, width) in; records (high, low) out."""
    tiles, partitions, width = left.shape
    products = nl.ndarray((tiles, partitions, 2 * width), dtype=nl.uint32, buffer=nl.shared_hbm)
    for tile in range(nl.program_id(0), tiles, nl.num_programs(0)):
        a = load_words(left[tile])
        b = load_words(right[tile])
        if method == "direct":
            high, low = directly(a, b)
        elif method == "gpsimd":
            high, low = by_gpsimd(split(a, 16), split(b, 16))
        else:
            high, low = by_limbs(split(a, bits), split(b, bits), bits)
        store_fields(products[tile], [high, low])
    return products
