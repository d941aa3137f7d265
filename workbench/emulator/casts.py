"""Conversions as the engines make them: through float32, to nearest-even, saturating."""

from __future__ import annotations

from typing import Any

import numpy as np

from workbench.emulator import dtypes
from workbench.emulator.call import Call
from workbench.emulator.dtypes import DType
from workbench.emulator.tensor import NkiTensor

EXACT_LIMIT = 2**24  # float32 holds every integer up to here

Bounds = tuple[float, float]


def to_float32(values: Any) -> Any:
    if isinstance(values, np.ndarray):
        return values.astype(np.float32, copy=False)
    return np.float32(values)


def bounds(values: np.ndarray) -> Bounds:
    """The least and the greatest value; both are NaN if any value is."""
    return (float(values.min()), float(values.max())) if values.size else (0.0, 0.0)


def store(call: Call, dst: NkiTensor, result: np.ndarray, known: Bounds | None = None) -> None:
    """Write float32 results to `dst`, cast to its dtype. `known` saves finding their bounds."""
    call.write(dst, from_float32(call, result, dst.dtype, known))


def from_float32(
    call: Call, values: np.ndarray, dtype: DType, known: Bounds | None = None
) -> np.ndarray:
    if dtype.is_integer:
        return _to_integer(call, values, dtype, known or bounds(values))
    if dtype is dtypes.tfloat32:
        return _to_tfloat32(values)
    return values.astype(dtype.storage, copy=False)


def convert(
    call: Call, values: np.ndarray, source: DType, dtype: DType, bit_exact: bool = True
) -> np.ndarray:
    """A copy's values. `bit_exact` is whether the engine leaves equal dtypes unconverted."""
    if source is dtype and bit_exact:
        return values
    if not (source.is_integer and dtype.is_integer):
        return from_float32(call, to_float32(values), dtype)
    low, high = bounds(values)
    if max(dtype.low, -EXACT_LIMIT) <= low and high <= min(dtype.high, EXACT_LIMIT):
        return values.astype(dtype.storage)
    exact = values.astype(np.int64)
    result = np.clip(to_float32(values).astype(np.int64), dtype.low, dtype.high)
    clamped = (exact < dtype.low) | (exact > dtype.high)
    keep_bits = f"To keep the bits, use .view(nl.{dtype}) instead of converting"
    if clamped.any():
        advice = keep_bits if source.itemsize == dtype.itemsize else "Mask it or use a wider dtype"
        _report_clamp(call, int(exact[clamped][0]), int(clamped.sum()), dtype, advice)
    lost = (result != exact) & ~clamped
    if lost.any():
        copy_exactly = "Use nisa.tensor_copy on the Vector engine, which is bit-exact"
        advice = copy_exactly if source is dtype else keep_bits
        report_lost_bits(call, int(exact[lost][0]), int(result[lost][0]), int(lost.sum()), advice)
    return result.astype(dtype.storage)


def report_lost_bits(call: Call, exact: object, got: object, count: int, advice: str) -> None:
    call.warn(
        "inexact-integer",
        f"the exact result {exact} became {got} in float32, which holds integers only up to "
        f"2^24 ({_elements(count)}). {advice}",
    )


def _to_integer(call: Call, values: np.ndarray, dtype: DType, known: Bounds) -> np.ndarray:
    low, high = known
    if dtype.low <= low and high <= dtype.high:
        if dtype is dtypes.uint32 and high < 2**31:
            return np.rint(values).astype(np.int32).view(np.uint32)  # the signed cast is faster
        return np.rint(values).astype(dtype.storage)
    rounded = np.rint(values).astype(np.float64)
    clamped = (rounded < dtype.low) | (rounded > dtype.high)
    if clamped.any():
        advice = "Casts saturate and never wrap: keep the value in range, or use a wider dtype"
        _report_clamp(call, f"{rounded[clamped][0]:.0f}", int(clamped.sum()), dtype, advice)
    if np.isnan(rounded).any():
        call.warn(
            "unverified-semantics",
            f"NaN was cast to {dtype}. The docs do not say what that gives; the emulator gives 0",
        )
    return np.clip(np.nan_to_num(rounded), dtype.low, dtype.high).astype(dtype.storage)


def _report_clamp(call: Call, value: object, count: int, dtype: DType, advice: str) -> None:
    call.warn(
        "saturating-cast",
        f"{value} was clamped to the range of {dtype}, {dtype.low} to {dtype.high} "
        f"({_elements(count)}). {advice}",
    )


def _elements(count: int) -> str:
    return "1 element" if count == 1 else f"{count:,} elements"


def _to_tfloat32(values: np.ndarray) -> np.ndarray:
    """Round away the 13 lowest bits of the mantissa, ties to even."""
    bits = np.array(values, np.float32).view(np.uint32)
    rounded = (bits + np.uint32(0xFFF) + ((bits >> 13) & 1)) & np.uint32(0xFFFFE000)
    return np.where(np.isnan(values), values, rounded.view(np.float32))
