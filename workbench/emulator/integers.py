"""Exact integer math: bitvec operators, GpSimd's words, and float32 math on small integers."""

from __future__ import annotations

from typing import Any

import numpy as np

from workbench.emulator.call import Call
from workbench.emulator.casts import EXACT_LIMIT, integer_bounds
from workbench.emulator.operators import COMPARISONS, LOGICAL, Operator
from workbench.emulator.steps import Step, apply_step, run_steps
from workbench.emulator.tensor import NkiTensor

Interval = tuple[int, int]

_UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4)}
_WORD_BITS = 32


def bit_math(call: Call, dst: NkiTensor, data: np.ndarray, steps: list[Step]) -> None:
    """Bitvec operators: exact, on the raw bits, with a logical right shift."""
    for step in steps:
        if step.operator.name.endswith("_shift"):
            _check_shift(call, data if step.reverse else step.operand)
    width = max(data.itemsize, dst.dtype.itemsize)
    value = bits(data, width)
    if width == dst.dtype.itemsize:
        run_steps(call, dst, value, steps, lambda operand: bits(operand, width))
        return
    for step in steps:
        value = apply_step(step, value, bits(step.operand, width))
    store_bits(call, dst, value)


def bits(values: Any, itemsize: int) -> Any:
    """The raw bits as unsigned integers of `itemsize` bytes, zero-extended or cut short."""
    unsigned = _UNSIGNED[itemsize]
    if isinstance(values, np.ndarray):
        return values.view(_UNSIGNED[values.itemsize]).astype(unsigned, copy=False)
    return unsigned.type(int(values) % (1 << 8 * itemsize))


def store_bits(call: Call, dst: NkiTensor, values: np.ndarray) -> None:
    call.write(dst, bits(values, dst.dtype.itemsize).view(dst.dtype.storage))


def _check_shift(call: Call, amounts: Any) -> None:
    if isinstance(amounts, np.ndarray):
        low, high = integer_bounds(amounts if amounts.dtype.kind in "iu" else bits(amounts, 4))
    else:
        low = high = amounts
    if low < 0 or high >= _WORD_BITS:
        call.warn(
            "unverified-semantics",
            f"a shift by {low if low < 0 else high} is outside 0 to 31. The docs do not say what "
            "that gives; the emulator gives 0. Keep the amount in range",
        )


def integer_math(
    call: Call, dst: NkiTensor, left: np.ndarray, operator: Operator, right: np.ndarray
) -> None:
    """GpSimd's native arithmetic on int32 and uint32 tiles. Sums wrap, as measured on trn2."""
    if operator.name == "multiply":
        _check_product(call, dst, left, right)
    if operator.name in ("add", "subtract", "multiply"):
        run_steps(call, dst, bits(left, 4), [Step(operator, right)], lambda words: bits(words, 4))
        return
    result = operator.apply(left.astype(np.int64), right.astype(np.int64))
    if left.dtype != right.dtype:
        unsigned = operator.apply(bits(left, 4), bits(right, 4))
        if (result.astype(np.uint32) != unsigned).any():
            call.warn(
                "unverified-semantics",
                f"nl.{operator.name} of int32 and uint32 depends here on how the top bit is read, "
                "which the docs do not say; the emulator goes by value. Give both one dtype",
            )
    call.write(dst, result.astype(dst.dtype.storage))


def _check_product(call: Call, dst: NkiTensor, left: np.ndarray, right: np.ndarray) -> None:
    low, high = _product(integer_bounds(left), integer_bounds(right))
    if dst.dtype.low <= low and high <= dst.dtype.high:
        return
    estimate = np.multiply(left, right, dtype=np.float64)
    overflows = (estimate < dst.dtype.low) | (estimate > dst.dtype.high)
    if overflows.any():
        a, b = int(left[overflows][0]), int(right[overflows][0])
        call.warn(
            "unverified-semantics",
            f"{a} * {b} = {a * b} overflows {dst.dtype}. The docs do not say whether GpSimd "
            "wraps or saturates; the emulator keeps the low 32 bits. Multiply 16-bit limbs",
        )


def small_integer_math(call: Call, dst: NkiTensor, data: np.ndarray, steps: list[Step]) -> bool:
    """Do float32 arithmetic in int32, if no value can round or saturate. False if one might.

    The result is the same, without the conversions and the checks that take most of the time.
    """
    reach = _interval(data)
    for step in steps:
        if reach is None or (operand := _interval(step.operand)) is None:
            return False
        pair = (operand, reach) if step.reverse else (reach, operand)
        reach = _after(step.operator.name, *pair)
        if reach is None or reach[0] < -EXACT_LIMIT or reach[1] > EXACT_LIMIT:
            return False
    assert reach is not None
    value = _as_int32(data)
    if dst.dtype.itemsize == 4 and reach[0] >= dst.dtype.low:
        run_steps(call, dst, value, steps, _as_int32)
        return True
    for step in steps:
        value = apply_step(step, value, _as_int32(step.operand))
    low, high = integer_bounds(value)
    if low < dst.dtype.low or high > dst.dtype.high:
        return False
    call.write(dst, value.view(dst.dtype.storage) if dst.dtype.itemsize == 4 else value)
    return True


def _interval(operand: Any) -> Interval | None:
    """Where an operand lies, if it consists of integers that float32 holds."""
    if not isinstance(operand, np.ndarray):
        small = -EXACT_LIMIT <= operand <= EXACT_LIMIT and operand == int(operand)
        return (int(operand), int(operand)) if small else None
    if operand.dtype.kind in "iu":
        low, high = integer_bounds(operand)
    elif 0 < operand.size == len(operand) and (operand == np.rint(operand)).all():
        low, high = operand.min(), operand.max()
    else:
        return None
    return (int(low), int(high)) if low >= -EXACT_LIMIT and high <= EXACT_LIMIT else None


def _after(name: str, a: Interval, b: Interval) -> Interval | None:
    if name == "add":
        return a[0] + b[0], a[1] + b[1]
    if name == "subtract":
        return a[0] - b[1], a[1] - b[0]
    if name == "multiply":
        return _product(a, b)
    if name in ("maximum", "minimum"):
        return min(a[0], b[0]), max(a[1], b[1])
    return (0, 1) if name in COMPARISONS or name in LOGICAL else None


def _product(a: Interval, b: Interval) -> Interval:
    corners = (a[0] * b[0], a[0] * b[1], a[1] * b[0], a[1] * b[1])
    return min(corners), max(corners)


def _as_int32(operand: Any) -> Any:
    if not isinstance(operand, np.ndarray):
        return np.int32(operand)
    words = operand.itemsize == 4 and operand.dtype.kind in "iu"
    return operand.view(np.int32) if words else operand.astype(np.int32)
