"""Tiles of 32-bit words, and exact operations on them.

A word tile is a whole (128, width) uint32 tile; one of width 1 stands for the same word in every
column. Reading a half or a byte through an access pattern costs nothing, and gives a number small
enough for the float32 engines. The patterns assume little-endian words, as `.view()` does.

Arithmetic on halves leaves each half in an int32 of its own, below its carry. Such *loose* words
are a (128, 2 * width) uint16 view of the halves alone. `xor` reads them where they lie. *Parted*
words are a whole tile of that shape, with all the low halves and then all the high ones.
"""

from __future__ import annotations

from typing import Any

import nki
import nki.isa as nisa
import nki.language as nl

PARTITIONS = 128
_MAY_FUSE = nki.__version__ >= "0.8"  # here too, so that an older parser never compares strings


def new_tile(width: int, dtype: Any = nl.uint32) -> nl.NkiTensor:
    return nl.ndarray((PARTITIONS, width), dtype=dtype, buffer=nl.sbuf)


def loose(sums: nl.NkiTensor) -> nl.NkiTensor:
    """The words whose low and high halves are the low halves of each two neighbouring `sums`."""
    return sums.ap([[2 * sums.shape[1], PARTITIONS], [2, sums.shape[1]]], dtype=nl.uint16)


def packed(words: nl.NkiTensor, by_vector: bool = False) -> nl.NkiTensor:
    """As a word tile, whether loose or not. Scalar packs them, or Vector if it is the less busy."""
    if words.dtype == nl.uint32:
        return words
    result = new_tile(words.shape[1] // 2)
    if by_vector:
        copy(result.view(nl.uint16), words)
    else:
        nisa.activation(dst=result.view(nl.uint16), op=nl.copy, data=words)
    return result


def spread(tile: nl.NkiTensor, width: int) -> nl.NkiTensor:
    """A tile of width 1 repeated in `width` columns. A wider one stays as it is."""
    if tile.shape[1] == width:
        return tile
    return tile.ap([[1, PARTITIONS], [0, width]])


def constant(high: int, low: int) -> nl.NkiTensor:
    """A word given as 16-bit halves, because older compilers refuse immediates from 2^31 up."""
    word = new_tile(1)
    nisa.memset(dst=word, value=high)
    return bitwise(word, nl.left_shift, 16, nl.bitwise_or, low)


def bitwise(a: nl.NkiTensor, op: Any, b: Any, then: Any = None, c: Any = None) -> nl.NkiTensor:
    """`(a <op> b) <then> c`, where `b` and `c` are integers or tiles of width 1."""
    result = nl.ndarray(a.shape, dtype=a.dtype, buffer=nl.sbuf)
    nisa.tensor_scalar(dst=result, data=a, op0=op, operand0=b, op1=then, operand1=c)
    return result


def upper(word: nl.NkiTensor) -> nl.NkiTensor:
    return bitwise(word, nl.right_shift, 16)


def lower(word: nl.NkiTensor) -> nl.NkiTensor:
    return bitwise(word, nl.bitwise_and, 0xFFFF)


def xor(a: nl.NkiTensor, b: nl.NkiTensor) -> nl.NkiTensor:
    """Either may be loose, and `b` may have width 1."""
    if b.shape[1] == 1 and a.shape[1] > 1:
        return bitwise(packed(a), nl.bitwise_xor, b)
    # With one port to SBUF, Vector takes longer over two inputs than Scalar does to pack them.
    if a.dtype == b.dtype and a.dtype == nl.uint16 and has_two_ports():
        result = new_tile(a.shape[1] // 2)
        nisa.tensor_tensor(dst=result.view(nl.uint16), data1=a, data2=b, op=nl.bitwise_xor)
        return result
    a = packed(a)
    result = new_tile(a.shape[1])
    nisa.tensor_tensor(dst=result, data1=a, data2=packed(b), op=nl.bitwise_xor)
    return result


def xor_with_key(a: nl.NkiTensor, b: Any, key: nl.NkiTensor, may_part: bool) -> nl.NkiTensor:
    """`a ^ b ^ key`, where `b` may be None. From NKI 0.8 one instruction does both xors.

    A key's halves differ, so loose words then take an instruction for each, and come out parted.
    """
    if not (_MAY_FUSE and nki.__version__ >= "0.8" and key.shape[1] == 1):
        return xor(a if b is None else xor(a, b), key)
    if not (may_part and a.dtype == nl.uint16 and has_two_ports()):
        a = packed(a)
        return _xors(new_tile(a.shape[1]), a, None if b is None else packed(b), key)
    width = a.shape[1] // 2
    result = new_tile(2 * width, nl.uint16)
    for half in range(2):
        other = None if b is None else field(b if b.dtype == a.dtype else b.view(a.dtype), half, 2)
        dst = result[:, half * width : (half + 1) * width]
        _xors(dst, field(a, half, 2), other, field(key.view(nl.uint16), half, 2))
    return result


def _xors(dst: nl.NkiTensor, a: nl.NkiTensor, b: Any, column: nl.NkiTensor) -> nl.NkiTensor:
    if b is None:
        nisa.tensor_scalar(dst, a, nl.bitwise_xor, column)
    else:
        nisa.scalar_tensor_tensor(dst, a, nl.bitwise_xor, column, nl.bitwise_xor, b)
    return dst


def has_two_ports() -> bool:
    """Whether Vector can read two SBUF operands in a cycle, as it can from trn2 on."""
    return nisa.get_nc_version() >= nisa.nc_version.gen3


def on_gpsimd(a: nl.NkiTensor, op: Any, b: nl.NkiTensor) -> nl.NkiTensor:
    """GpSimd's native integer arithmetic: exact, but slow, and Vector waits while it runs."""
    result = new_tile(a.shape[1])
    nisa.tensor_tensor(
        dst=result, data1=a, data2=spread(b, a.shape[1]), op=op, engine=nisa.engine.gpsimd
    )
    return result


def add(a: nl.NkiTensor, b: nl.NkiTensor) -> nl.NkiTensor:
    """`a + b` modulo 2^32. It adds 16-bit halves on Vector."""
    width = a.shape[1]
    sums = new_tile(2 * width, nl.int32)
    halves = [[2 * b.shape[1], PARTITIONS], [1, 2 * width]]
    if b.shape[1] != width:
        halves = [[2, PARTITIONS], [0, width], [1, 2]]
    on_vector(sums, a.view(nl.uint16), nl.add, b.ap(halves, dtype=nl.uint16))
    high = field(sums, 1, 2)
    on_vector(high, high, nl.add, carries(sums, 0))
    return packed(loose(sums))


def carries(sums: nl.NkiTensor, half: int) -> nl.NkiTensor:
    """What lies above the low (0) or the high (1) half of each loose word, with its sign."""
    pattern = [[2 * sums.shape[1], PARTITIONS], [4, sums.shape[1] // 2]]
    return sums.ap(pattern, offset=2 * half + 1, dtype=nl.int16)


def on_vector(dst: nl.NkiTensor, a: nl.NkiTensor, op: Any, b: nl.NkiTensor) -> None:
    """In float32. Left to itself, the compiler gives integer tiles to GpSimd."""
    nisa.tensor_tensor(dst=dst, data1=a, data2=b, op=op, engine=nisa.engine.vector)


def calculate(
    a: nl.NkiTensor, op: Any, b: Any, then: Any = None, c: Any = None, dst: Any = None
) -> nl.NkiTensor:
    """`(a <op> b) <then> c` on Vector, for floats, columns or tiles, into `dst` or a new tile."""
    if _is_tile(b) and then != None:
        return calculate(calculate(a, op, b), then, c, dst=dst)
    result = nl.ndarray(a.shape, dtype=nl.float32, buffer=nl.sbuf) if dst is None else dst
    if _is_tile(b):
        on_vector(result, a, op, b)
    elif _is_tile(c):
        nisa.scalar_tensor_tensor(dst=result, data=a, op0=op, operand0=b, op1=then, operand1=c)
    else:
        nisa.tensor_scalar(dst=result, data=a, op0=op, operand0=b, op1=then, operand1=c)
    return result


def _is_tile(operand: Any) -> bool:
    """Rather than a constant or a float32 column, which an instruction takes as a scalar."""
    if operand is None or isinstance(operand, float):
        return False
    return operand.shape[1] > 1 or operand.dtype != nl.float32


def copy(dst: nl.NkiTensor, src: nl.NkiTensor) -> None:
    # On trn1 only Vector and GpSimd copy bit for bit.
    nisa.tensor_copy(dst=dst, src=src, engine=nisa.engine.vector)


def copied(src: nl.NkiTensor) -> nl.NkiTensor:
    """In a whole tile of its own, which starts at partition 0."""
    result = nl.ndarray(src.shape, dtype=src.dtype, buffer=nl.sbuf)
    copy(result, src)
    return result


def field(records: nl.NkiTensor, index: int, count: int) -> nl.NkiTensor:
    """Field `index` of a tile of interleaved records, each of `count` fields."""
    return records[:, index : records.shape[1] : count]


def fields(records: nl.NkiTensor, count: int) -> list[nl.NkiTensor]:
    views = []
    for index in range(count):
        views.append(field(records, index, count))
    return views


def load_row(table: nl.NkiTensor, first: int, width: int) -> nl.NkiTensor:
    """`width` neighbouring elements of a tensor in HBM, in every partition."""
    row = new_tile(width, table.dtype)
    nisa.dma_copy(dst=row, src=table.ap([[0, PARTITIONS], [1, width]], offset=first))
    return row


def load_words(source: nl.NkiTensor) -> nl.NkiTensor:
    words = new_tile(source.shape[1])
    nisa.dma_copy(dst=words, src=source)
    return words


def load_fields(records: nl.NkiTensor, count: int) -> list[nl.NkiTensor]:
    """Read records of `count` words from HBM, and return a word tile for each field."""
    words = []
    for view in fields(load_words(records), count):
        words.append(copied(view))
    return words


def write_fields(dst: nl.NkiTensor, words: list[nl.NkiTensor]) -> None:
    for index in range(len(words)):
        copy(field(dst, index, len(words)), packed(words[index]))


def store_fields(records: nl.NkiTensor, words: list[nl.NkiTensor]) -> None:
    staged = new_tile(records.shape[1])
    write_fields(staged, words)
    nisa.dma_copy(dst=records, src=staged)
