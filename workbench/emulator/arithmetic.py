"""The three kinds of elementwise math: float32, raw bits, and GpSimd's 32-bit integers."""

from __future__ import annotations

from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from workbench.emulator import casts, dtypes
from workbench.emulator.call import Call
from workbench.emulator.casts import EXACT_LIMIT, to_float32
from workbench.emulator.operators import Operator
from workbench.emulator.tensor import NkiTensor

USE_GPSIMD = (
    "Split the value into narrower limbs, or use tensor_tensor with every tile int32 or uint32 "
    "in SBUF, which runs exactly on GpSimd"
)
_SMALLEST_NORMAL = np.finfo(np.float32).smallest_normal


class Step(NamedTuple):
    """`value = value <op> operand`, or the other way round."""

    operator: Operator
    operand: Any  # a constant, or values that broadcast against the data
    reverse: bool = False


def _apply(step: Step, value: Any, operand: Any) -> Any:
    if step.reverse and not step.operator.unary:
        return step.operator.apply(operand, value)
    return step.operator.apply(value, operand)


def float_math(call: Call, dst: NkiTensor, data: np.ndarray, steps: list[Step]) -> None:
    """Vector's arithmetic: every step rounds to float32."""
    operator, operand, reverse = steps[0]
    if (
        dst.dtype is dtypes.float32
        and len(steps) == 1
        and not reverse
        and type(operator.apply) is np.ufunc
        and dst._indirection is None
        and data.shape == dst.shape
    ):
        operator.apply(to_float32(data), to_float32(operand), out=dst._elements())
        return
    stages = [to_float32(data)]
    for step in steps:
        stages.append(_apply(step, stages[-1], to_float32(step.operand)))
    store_checked(call, dst, data, steps, stages)


def fused_multiply_add(data: np.ndarray, scale: Any, bias: Any) -> np.ndarray:
    """Scalar's `data * scale + bias`: rounded once, with subnormal products taken as zero."""
    data, scale, bias = to_float32(data), to_float32(scale), to_float32(bias)
    if np.ndim(scale) == 0 and scale == 1:
        return data + bias if np.ndim(bias) or bias else data
    product = np.multiply(data, scale, dtype=np.float64)
    if data.size and not np.abs(product).min() >= _SMALLEST_NORMAL:
        product *= ~(np.abs(product) < _SMALLEST_NORMAL)
    if np.ndim(bias) or bias:
        product += bias
    return product.astype(np.float32)


def store_checked(
    call: Call, dst: NkiTensor, data: np.ndarray, steps: list[Step], stages: list[np.ndarray]
) -> None:
    """Store the last of `stages`, the float32 values that `steps` went through from `data`."""
    result = stages[-1]
    if not dst.dtype.is_integer:
        casts.store(call, dst, result)
        return
    known = casts.bounds(result)
    if all(step.operator.integral for step in steps):
        earlier = [*stages[:-1], *(np.asarray(step.operand, np.float32) for step in steps)]
        if not (_small(known) and all(_small(casts.bounds(values)) for values in earlier)):
            _check_exactness(call, data, steps, result)
    casts.store(call, dst, result, known)


def _small(known: casts.Bounds) -> bool:
    return known[0] > -EXACT_LIMIT and known[1] < EXACT_LIMIT


def _check_exactness(call: Call, data: np.ndarray, steps: list[Step], result: np.ndarray) -> None:
    operands = [np.asarray(data), *(np.asarray(step.operand) for step in steps)]
    wide = [operand.astype(np.float64) for operand in operands]
    exact = wide[0]
    for step, operand in zip(steps, wide[1:], strict=True):
        exact = _apply(step, exact, operand)
    lost = (np.rint(exact) != np.rint(result)) & np.isfinite(result)
    if not lost.any():
        return
    # Rounding a float is no fault. Only integer operands can lose bits.
    all_integers, rounded_on_entry = np.ones_like(lost), np.zeros_like(lost)
    for operand, values in zip(operands, wide, strict=True):
        all_integers &= values == np.rint(values)
        if operand.dtype.kind in "iu":
            rounded_on_entry |= values != to_float32(operand)
    lost &= all_integers | rounded_on_entry
    if lost.any():
        at = np.unravel_index(np.argmax(lost), lost.shape)
        first = [np.broadcast_to(values, lost.shape)[at] for values in wide]
        value = round(_without_rounding(first, steps)) if np.isfinite(first).all() else exact[at]
        casts.report_lost_bits(call, value, f"{result[at]:.0f}", int(lost.sum()), USE_GPSIMD)


def _without_rounding(operands: list[float], steps: list[Step]) -> Any:
    value, *rest = (np.array([Fraction(operand)], object) for operand in operands)
    for step, operand in zip(steps, rest, strict=True):
        value = _apply(step, value, operand)
    return value[0]


def bit_math(call: Call, dst: NkiTensor, data: np.ndarray, steps: list[Step]) -> None:
    """Bitvec operators: exact, on the raw bits, with a logical right shift."""
    width = max(data.itemsize, dst.dtype.itemsize)
    value = _bits(data, width)
    for step in steps:
        value = _apply(step, value, _bits(step.operand, width))
    call.write(dst, _bits(value, dst.dtype.itemsize).view(dst.dtype.storage))


def _bits(values: Any, itemsize: int) -> Any:
    unsigned = np.dtype(f"u{itemsize}")
    if isinstance(values, np.ndarray):
        return values.view(f"u{values.itemsize}").astype(unsigned, copy=False)
    return unsigned.type(int(values) % 2 ** (8 * itemsize))


def integer_math(
    call: Call, dst: NkiTensor, left: np.ndarray, operator: Operator, right: np.ndarray
) -> None:
    """GpSimd's native arithmetic on int32 and uint32 tiles. Sums wrap, as measured on trn2."""
    if operator.name in ("add", "subtract"):
        result = operator.apply(left.view(np.uint32), right.view(np.uint32))
        call.write(dst, result.view(dst.dtype.storage))
        return
    if operator.name == "multiply":
        estimate = np.multiply(left, right, dtype=np.float64)
        overflows = (estimate < dst.dtype.low) | (estimate > dst.dtype.high)
        if overflows.any():
            a, b = int(left[overflows][0]), int(right[overflows][0])
            call.warn(
                "unverified-semantics",
                f"{a} * {b} = {a * b} overflows {dst.dtype}. The docs do not say whether GpSimd "
                "wraps or saturates; the emulator keeps the low 32 bits. Multiply 16-bit limbs",
            )
    result = operator.apply(left.astype(np.int64), right.astype(np.int64))
    call.write(dst, result.astype(dst.dtype.storage))
