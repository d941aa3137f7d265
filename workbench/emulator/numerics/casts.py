"""Conversions as the engines make them: through float32, to nearest-even, saturating."""

import functools
from contextvars import ContextVar
from typing import Any

import numpy as np

from workbench.core.text import counted
from workbench.core.values import dtypes
from workbench.core.values.dtypes import DType
from workbench.emulator.machine.call import Call
from workbench.emulator.machine.cores import OPERAND
from workbench.emulator.machine.memory import Tensor

EXACT_LIMIT = 2**24  # float32 holds every integer up to here

# Set while an instruction computes shadow values in float64, for a diagnosis.
EXACT: ContextVar[bool] = ContextVar("exact", default=False)

Bounds = tuple[float, float]

_FLOAT32 = np.dtype(np.float32)
_E4M3FN_ROUNDS_TO_NAN = 464  # halfway from the largest value, 448, to the code that means NaN


def to_float32(values: Any) -> Any:
    if EXACT.get():
        return np.asarray(values, np.float64)
    if not isinstance(values, np.ndarray):
        return np.float32(values)
    storage = values.dtype
    if storage == _FLOAT32:
        return values
    if storage == dtypes.bfloat16.storage and values.strides[-1:] == (values.itemsize,):
        return values.astype(np.float32, order="C")  # along unbroken rows, faster than a table
    if storage.itemsize <= 2 and storage.kind not in "iub" and values.ndim:
        return _by_table(values, _FLOAT32)
    return values.astype(np.float32)


def _by_table(values: np.ndarray, storage: np.dtype[Any]) -> np.ndarray:
    """Faster than NumPy's and ml_dtypes' own casts to and from narrow floats."""
    return look_up(_every_value(values.dtype, storage), values.view(f"u{values.itemsize}"))


def look_up(table: np.ndarray, places: np.ndarray) -> np.ndarray:
    """A few rows at a time, so that NumPy's 64-bit copy of the places stays in the cache."""
    large = places.size >= 2**18 and places.flags.c_contiguous and places.shape[-1] % 2 == 0
    if large and table.shape == (256,) and table.itemsize == 2:  # then two bytes at once
        halves = table.view("<u2").astype("<u4")
        pairs = (halves[:, None] << 16 | halves).ravel()
        return look_up(pairs, places.view("<u2")).view(table.dtype)
    found, rows = np.empty(places.shape, table.dtype), len(places) * 2**15 // (places.size + 1) + 1
    for top in range(0, len(places), rows):
        table.take(places[top : top + rows], out=found[top : top + rows], mode="clip")
    return found


@functools.cache
def _every_value(source: np.dtype[Any], storage: np.dtype[Any]) -> np.ndarray:
    every = np.arange(256**source.itemsize, dtype=f"u{source.itemsize}").view(source)
    return every.astype(np.float32).astype(storage)


def bounds(values: np.ndarray) -> Bounds:
    """The least and the greatest value; both are NaN if any value is."""
    if not values.size:
        return 0.0, 0.0
    return float(np.minimum.reduce(values, None)), float(np.maximum.reduce(values, None))


def integer_bounds(values: np.ndarray) -> tuple[int, int]:
    """An interval that holds every value: from zero, if that saves a pass over them."""
    if not values.size:
        return 0, 0
    signed = values.dtype.kind == "i"
    high = int(np.maximum.reduce(values.view(f"u{values.itemsize}") if signed else values, None))
    if signed and high >> (8 * values.itemsize - 1):
        return int(values.min()), int(values.max())
    return 0, high


def store(call: Call, dst: Tensor, result: np.ndarray, known: Bounds | None = None) -> None:
    """Write float32 results to `dst`, cast to its dtype. `known` saves finding their bounds."""
    dtype = dst.dtype
    if dtype.is_integer:
        known = known or bounds(result)
        if dtype.low <= known[0] and known[1] <= dtype.high:
            # The write itself converts, and does it faster to int32 than to uint32.
            if dtype is dtypes.uint32 and known[1] < 2**31 and dst._indirection is None:
                dst._elements().view(np.int32)[...] = np.rint(result).reshape(
                    dst.shape if result.ndim else ()
                )
            else:
                call.write(dst, np.rint(result))
            return
    call.write(dst, from_float32(call, result, dtype, known))


def from_float32(
    call: Call, values: np.ndarray, dtype: DType, known: Bounds | None = None
) -> np.ndarray:
    if dtype.is_integer:
        return _to_integer(call, values, dtype, known or bounds(values))
    if EXACT.get():
        return values
    if dtype is dtypes.tfloat32:
        return round_to_tfloat32(values)
    if dtype is dtypes.float8_e4m3fn:
        _check_e4m3fn(call, values)
    elif dtype.is_packed:
        _refuse_packed(call, dtype)
    return values.astype(dtype.storage, copy=False)


def from_number(call: Call, value: float, dtype: DType) -> np.ndarray:
    """A constant, cast through float32, as an array of no dimensions."""
    return from_float32(call, to_float32(np.array([value], np.float64)), dtype).reshape(())


def convert(
    call: Call, values: np.ndarray, source: DType, dtype: DType, bit_exact: bool = True
) -> np.ndarray:
    """A copy's values. `bit_exact` is whether the engine leaves equal dtypes unconverted."""
    if source is dtype and (bit_exact or source.is_packed):
        return values
    if source.is_packed:
        _refuse_packed(call, source)
    if source.is_integer and source.itemsize == 1 and dtype in (dtypes.float16, dtypes.bfloat16):
        return _by_table(values, dtype.storage)
    if not (source.is_integer and dtype.is_integer):
        return from_float32(call, to_float32(values), dtype)
    if source is dtype and dtype.itemsize <= 2:  # float32 holds them all
        return values
    low, high = integer_bounds(values)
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
    call.broke(
        "inexact-integer",
        f"the exact result {exact} became {got} in float32, which holds integers only up to "
        f"2^24 ({counted(count, 'element')})",
        advice,
    )


def round_to_tfloat32(values: np.ndarray) -> np.ndarray:
    """Round away the 13 lowest bits of the mantissa, ties to even."""
    if EXACT.get():
        return values
    bits = np.array(values, np.float32).view(np.uint32)
    rounded = (bits + np.uint32(0xFFF) + ((bits >> 13) & 1)) & np.uint32(0xFFFFE000)
    return np.where(np.isnan(values), values, rounded.view(np.float32))


def _to_integer(call: Call, values: np.ndarray, dtype: DType, known: Bounds) -> np.ndarray:
    low, high = known
    if dtype.low <= low and high <= dtype.high:
        return np.rint(values).astype(dtype.storage)
    rounded = np.asarray(np.rint(values), np.float64)
    clamped = (rounded < dtype.low) | (rounded > dtype.high)
    if clamped.any():
        advice = "Casts saturate and never wrap: keep the value in range, or use a wider dtype"
        _report_clamp(call, f"{rounded[clamped][0]:.0f}", int(clamped.sum()), dtype, advice)
    if np.isnan(rounded).any():
        call.broke(
            "undocumented-result",
            f"NaN was cast to {dtype}. The docs do not say what that gives; the emulator gives 0",
        )
    return np.clip(np.nan_to_num(rounded), dtype.low, dtype.high).astype(dtype.storage)


def _check_e4m3fn(call: Call, values: np.ndarray) -> None:
    beyond = np.abs(values) > _E4M3FN_ROUNDS_TO_NAN
    if beyond.any():
        call.broke(
            "undocumented-result",
            f"{values[beyond][0]:g} is beyond float8_e4m3fn, which ends at 448 and has no "
            f"infinity ({counted(int(beyond.sum()), 'element')}). The docs do not say whether "
            "the cast saturates; the emulator gives NaN. Clamp the value first",
        )


def _refuse_packed(call: Call, dtype: DType) -> None:
    call.stop(
        OPERAND,
        f"{dtype} packs four values and cannot be converted. Only quantize_mx writes it and only "
        "nc_matmul_mx reads it; to move its bits, copy between equal dtypes or use .view()",
    )


def _report_clamp(call: Call, value: object, count: int, dtype: DType, advice: str) -> None:
    call.broke(
        "saturating-cast",
        f"{value} was clamped to the range of {dtype}, {dtype.low} to {dtype.high} "
        f"({counted(count, 'element')})",
        advice,
    )
