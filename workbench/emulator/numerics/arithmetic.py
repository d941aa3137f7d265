"""Arithmetic in float32, as the Vector and Scalar engines do it, and the bits that it loses."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from workbench.core.values import dtypes
from workbench.emulator.machine.calls.call import Call
from workbench.emulator.machine.memory.tensor import Tensor
from workbench.emulator.numerics import casts
from workbench.emulator.numerics.casts import EXACT_LIMIT, to_float32
from workbench.emulator.numerics.integers import small_integer_math
from workbench.emulator.numerics.operator_chain import ChainLink, apply_step, run_steps

_USE_GPSIMD = (
    "Split the value into narrower limbs, or use tensor_tensor with every tile int32 or uint32 "
    "in SBUF, which runs exactly on GpSimd"
)
_SMALLEST_NORMAL = np.finfo(np.float32).smallest_normal


def float_math(call: Call, dst: Tensor, data: np.ndarray, steps: list[ChainLink]) -> None:
    """Vector's arithmetic: every step rounds to float32."""
    if dst.dtype is dtypes.float32 and _was_promoted(call, data, steps):
        result = float_stages(data, steps)[-1]
        _check_steps(call, [data, *(step.operand for step in steps)], steps, result)
        casts.store(call, dst, result)
    elif dst.dtype is dtypes.float32:
        run_steps(call, dst, to_float32(data), steps, to_float32)
    elif not (dst.dtype.is_integer and small_integer_math(call, dst, data, steps)):
        store_checked(call, dst, data, steps, float_stages(data, steps))


def _was_promoted(call: Call, data: np.ndarray, steps: list[ChainLink]) -> bool:
    """Whether an API gave uint32 and a signed integer a float32 result that nobody asked for."""
    if not call.core.machine.front_end.follows_numpy or len(steps) > 1:
        return False
    types = {data.dtype, np.asarray(steps[0].operand).dtype}
    mixed = np.dtype(np.uint32) in types and any(dtype.kind == "i" for dtype in types)
    return mixed and _gives_integers(steps)


def _gives_integers(steps: list[ChainLink]) -> bool:
    return all(step.operator.integral or step.operator.name == "power" for step in steps)


def float_stages(data: np.ndarray, steps: list[ChainLink]) -> list[np.ndarray]:
    """The float32 value after each step."""
    value, stages = to_float32(data), []
    for step in steps:
        value = apply_step(step, value, to_float32(step.operand))
        stages.append(value)
    return stages


def fused_multiply_add(data: np.ndarray, scale: Any, bias: Any) -> np.ndarray:
    """Scalar's `data * scale + bias`: rounded once, with subnormal products taken as zero."""
    scale, bias = to_float32(scale), to_float32(bias)
    adds = bias.any() if bias.ndim else bias != 0
    constant = not scale.ndim
    if constant and scale == 1:
        product = to_float32(data)
    elif not adds or (constant and abs(math.frexp(scale)[0]) == 0.5 and abs(scale) < 1):
        product = to_float32(data) * scale  # only one of the two steps rounds
    else:
        product = to_float32(data).astype(np.float64)
        product *= scale
    if not (data.dtype.kind in "iu" and constant and abs(scale) >= _SMALLEST_NORMAL):
        product = _flush_subnormals(product)
    if adds:
        product = np.add(product, bias, out=None if product is data else product)
    return to_float32(product)


def _flush_subnormals(values: np.ndarray) -> np.ndarray:
    magnitude = np.abs(values)
    if not values.size or magnitude.min() >= _SMALLEST_NORMAL:
        return values
    subnormal = (magnitude < _SMALLEST_NORMAL) & (magnitude > 0)
    return np.where(subnormal, values * 0, values) if subnormal.any() else values


def store_checked(
    call: Call, dst: Tensor, data: np.ndarray, steps: list[ChainLink], stages: list[np.ndarray]
) -> None:
    """Store the last of `stages`, the float32 values that `steps` went through from `data`."""
    result = stages[-1]
    if not dst.dtype.is_integer:
        casts.store(call, dst, result)
        return
    known = casts.bounds(result)
    if _gives_integers(steps):
        operands = [data, *(step.operand for step in steps)]
        if (
            not _small(known)
            or any(map(_may_round_on_entry, operands))
            or not all(_small(casts.bounds(stage)) for stage in stages[:-1])
        ):
            _check_steps(call, operands, steps, result)
    casts.store(call, dst, result, known)


def store_computed(
    call: Call, dst: Tensor, compute: Callable[..., Any], *operands: Any
) -> np.ndarray:
    """Store `compute(*operands)` in float32, and return it as it was before the cast.

    For an integer `dst` it is computed again in float64, to see whether float32 lost bits.
    """
    result = to_float32(np.asarray(compute(*map(to_float32, operands))))
    if dst.dtype.is_integer:
        wide = [np.asarray(operand).astype(np.float64) for operand in operands]
        if all((values == np.rint(values)).all() for values in wide):
            exact = compute(*wide)
            lost = (exact != result) & (exact == np.rint(exact)) & np.isfinite(result)
            if lost.any():
                first, got = f"{exact[lost][0]:.0f}", f"{result[lost][0]:.0f}"
                casts.report_lost_bits(call, first, got, int(lost.sum()), _USE_GPSIMD)
    casts.store(call, dst, result)
    return result


def _small(known: casts.Bounds) -> bool:
    return known[0] > -EXACT_LIMIT and known[1] < EXACT_LIMIT


def _may_round_on_entry(operand: Any) -> bool:
    if not isinstance(operand, np.ndarray):
        return abs(float(operand)) > EXACT_LIMIT
    words = operand.dtype.kind in "iu" and operand.itemsize == 4
    return words and not _small(casts.integer_bounds(operand))


def _check_steps(
    call: Call, operands: list[Any], steps: list[ChainLink], result: np.ndarray
) -> None:
    wide = [np.asarray(operand).astype(np.float64) for operand in operands]
    exact = _evaluate(wide, steps)
    lost = (np.rint(exact) != np.rint(result)) & np.isfinite(result)
    if not lost.any():
        return
    # Rounding a float is no fault. Only integer operands can lose bits.
    all_integers, rounded_on_entry = np.ones_like(lost), np.zeros_like(lost)
    for operand, values in zip(operands, wide, strict=True):
        all_integers &= values == np.rint(values)
        if np.asarray(operand).dtype.kind in "iu":
            rounded_on_entry |= values != to_float32(operand)
    lost &= all_integers | rounded_on_entry
    if lost.any():
        at = np.unravel_index(np.argmax(lost), lost.shape)
        first = [np.broadcast_to(values, lost.shape)[at] for values in wide]
        value = f"{exact[at]:.0f}"
        if np.isfinite(first).all() and not any(step.operator.instead for step in steps):
            # A product of two words is too long even for float64.
            fractions = [np.array([Fraction(operand)], object) for operand in first]
            value = str(round(_evaluate(fractions, steps)[0]))
        casts.report_lost_bits(call, value, f"{result[at]:.0f}", int(lost.sum()), _USE_GPSIMD)


def _evaluate(operands: Sequence[np.ndarray], steps: list[ChainLink]) -> np.ndarray:
    value = operands[0]
    for step, operand in zip(steps, operands[1:], strict=True):
        value = apply_step(step, value, operand)
    return value
