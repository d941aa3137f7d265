"""Exact integer math: bitvec operators, GpSimd's words, and float32 math on small integers."""

from __future__ import annotations

from typing import Any

import numpy as np

from workbench.emulator.machine.calls.call import Call
from workbench.emulator.machine.cores.faults import UNDEFINED
from workbench.emulator.machine.memory.tensor import Tensor
from workbench.emulator.numerics.casts import EXACT_LIMIT, bounds, integer_bounds
from workbench.emulator.numerics.operator_chain import ChainLink, apply_step, run_steps
from workbench.emulator.numerics.operators import COMPARISONS, LOGICAL, Operator

Interval = tuple[int, int]

_UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4)}
_WORD_BITS = 32


def bit_math(call: Call, dst: Tensor, data: np.ndarray, steps: list[ChainLink]) -> None:
    """Bitvec operators: exact, on the raw bits, with a logical right shift."""
    for step in steps:
        if step.operator.name.endswith("_shift"):
            _check_shift(call, data if step.reverse else step.operand)
    first = steps[0]
    if first.operator.name == "right_shift" and call.core.machine.front_end.follows_numpy:
        shifted = np.asarray(first.operand if first.reverse else data)
        if shifted.dtype.kind == "i" and (shifted < 0).any():
            problem = (
                "a negative integer is shifted right. NumPy keeps its sign, and the engine not"
            )
            call.broke(UNDEFINED, problem, "Shift an unsigned view of it")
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


def store_bits(call: Call, dst: Tensor, values: np.ndarray) -> None:
    call.write(dst, bits(values, dst.dtype.itemsize).view(dst.dtype.storage))


def _check_shift(call: Call, amounts: Any) -> None:
    if isinstance(amounts, np.ndarray):
        low, high = integer_bounds(amounts if amounts.dtype.kind in "iu" else bits(amounts, 4))
    else:
        low = high = amounts
    if low < 0 or high >= _WORD_BITS:
        call.broke(
            UNDEFINED,
            f"a shift by {low if low < 0 else high} is outside 0 to 31. The docs do not say what "
            "that gives; the emulator gives 0. Keep the amount in range",
        )


def integer_math(
    call: Call, dst: Tensor, left: np.ndarray, operator: Operator, right: np.ndarray
) -> None:
    """GpSimd's native arithmetic on int32 and uint32 tiles. Sums wrap, as measured on trn2."""
    if operator.name == "multiply":
        _check_product(call, dst, left, right)
    if operator.name in ("add", "subtract", "multiply"):
        run_steps(
            call, dst, bits(left, 4), [ChainLink(operator, right)], lambda words: bits(words, 4)
        )
        return
    result = operator.apply(left.astype(np.int64), right.astype(np.int64))
    if left.dtype != right.dtype:
        unsigned = operator.apply(bits(left, 4), bits(right, 4))
        if (result.astype(np.uint32) != unsigned).any():
            call.broke(
                UNDEFINED,
                f"nl.{operator.name} of int32 and uint32 depends here on how the top bit is read, "
                "which the docs do not say; the emulator goes by value. Give both one dtype",
            )
    call.write(dst, result.astype(dst.dtype.storage))


def _check_product(call: Call, dst: Tensor, left: np.ndarray, right: np.ndarray) -> None:
    low, high = _product(integer_bounds(left), integer_bounds(right))
    if dst.dtype.low <= low and high <= dst.dtype.high:
        return
    estimate = np.multiply(left, right, dtype=np.float64)
    overflows = (estimate < dst.dtype.low) | (estimate > dst.dtype.high)
    if overflows.any():
        a, b = int(left[overflows][0]), int(right[overflows][0])
        call.broke(
            UNDEFINED,
            f"{a} * {b} = {a * b} overflows {dst.dtype}. The docs do not say whether GpSimd "
            "wraps or saturates; the emulator keeps the low 32 bits. Multiply 16-bit limbs",
        )


def small_integer_math(call: Call, dst: Tensor, data: np.ndarray, steps: list[ChainLink]) -> bool:
    """Do float32 arithmetic in int32, if no value can round or saturate. False if one might.

    The result is the same, without the conversions and the checks that take most of the time.
    """
    entered = _enter(data)
    if entered is None:
        return False
    value, reach = entered
    exact_steps = []
    for operator, operand, reverse in steps:
        if (entered := _enter(operand)) is None:
            return False
        after = _after(operator.name, *((entered[1], reach) if reverse else (reach, entered[1])))
        if after is None or after[0] < -EXACT_LIMIT or after[1] > EXACT_LIMIT:
            return False
        exact_steps.append(ChainLink(operator, entered[0], reverse))
        reach = after
    dtype = dst.dtype
    fits = dtype.low <= reach[0] and reach[1] <= dtype.high
    if fits and exact_steps and dtype.itemsize == 4:
        run_steps(call, dst, value, exact_steps, lambda operand: operand)
        return True
    for step in exact_steps:
        value = apply_step(step, value, step.operand)
    low, high = reach if fits else integer_bounds(value)
    if low < dtype.low or high > dtype.high:
        return False
    call.write(dst, value.view(dtype.storage) if dtype.itemsize == 4 else value)
    return True


def _enter(operand: Any) -> tuple[Any, Interval] | None:
    """An operand as int32, and where it lies, if it consists of integers that float32 holds."""
    if not isinstance(operand, np.ndarray):
        small = -EXACT_LIMIT <= operand <= EXACT_LIMIT and operand == int(operand)
        return (np.int32(operand), (int(operand), int(operand))) if small else None
    if operand.dtype.kind not in "iu":
        if not (0 < operand.size == len(operand) and (operand == np.rint(operand)).all()):
            return None
        values, (low, high) = operand.astype(np.int32), bounds(operand)
    elif operand.itemsize == 4:
        values, (low, high) = operand.view(np.int32), integer_bounds(operand)
    else:
        values = operand.astype(np.int32)
        low, high = (0, 255) if operand.dtype == np.uint8 else integer_bounds(values)
    return (values, (int(low), int(high))) if low >= -EXACT_LIMIT and high <= EXACT_LIMIT else None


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
