"""NKI's data types. As in AWS's API they are strings; ours also know how they are stored."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

_BY_NAME: dict[str, DType] = {}


class DType(str):
    storage: np.dtype[Any]
    itemsize: int
    is_integer: bool
    is_packed: bool
    low: int
    high: int

    def __reduce__(self) -> tuple[Any, ...]:
        return as_dtype, (str(self),)


def _define(name: str, storage: Any) -> DType:
    dtype = _BY_NAME[name] = DType(name)
    dtype.storage = np.dtype(storage)
    dtype.itemsize = dtype.storage.itemsize
    dtype.is_packed = name.endswith("_x4")
    dtype.is_integer = dtype.storage.kind in "iu" and not dtype.is_packed
    if dtype.is_integer:
        dtype.low, dtype.high = int(np.iinfo(storage).min), int(np.iinfo(storage).max)
    return dtype


bool_ = _define("bool", np.uint8)
int8 = _define("int8", np.int8)
int16 = _define("int16", np.int16)
int32 = _define("int32", np.int32)
uint8 = _define("uint8", np.uint8)
uint16 = _define("uint16", np.uint16)
uint32 = _define("uint32", np.uint32)
float16 = _define("float16", np.float16)
float32 = _define("float32", np.float32)
bfloat16 = _define("bfloat16", ml_dtypes.bfloat16)
tfloat32 = _define("tfloat32", np.float32)
float8_e4m3 = _define("float8_e4m3", ml_dtypes.float8_e4m3)
float8_e4m3fn = _define("float8_e4m3fn", ml_dtypes.float8_e4m3fn)
float8_e5m2 = _define("float8_e5m2", ml_dtypes.float8_e5m2)
float8_e8m0fnu = _define("float8_e8m0fnu", ml_dtypes.float8_e8m0fnu)
float8_e5m2_x4 = _define("float8_e5m2_x4", np.uint32)
float8_e4m3fn_x4 = _define("float8_e4m3fn_x4", np.uint32)
float4_e2m1fn_x4 = _define("float4_e2m1fn_x4", np.uint16)

WORDS = (int32, uint32)
NARROW_INTEGERS = (int8, uint8, int16, uint16, bool_)
INTEGERS = (*NARROW_INTEGERS, *WORDS)
FLOAT8 = (float8_e4m3, float8_e4m3fn, float8_e5m2)
NARROW_FLOATS = (*FLOAT8, float16, bfloat16)
WIDE_FLOATS = (tfloat32, float32)
FLOATS = (*NARROW_FLOATS, *WIDE_FLOATS)
PREDICATES = (uint8, uint16, uint32, bool_)
NUMBERS = (int, float, np.number, np.bool_, ml_dtypes.bfloat16)  # the types of a constant
ALL = frozenset(_BY_NAME.values())
UNPACKED = frozenset(dtype for dtype in ALL if not dtype.is_packed)
int64 = _define("int64", np.int64)  # not among ALL: only a DMA and the device scalars take it


def as_dtype(dtype: Any) -> DType:
    """The NKI type for one of ours, its name, or a NumPy or torch type."""
    if type(dtype) is DType:
        return dtype
    name = str(dtype).removeprefix("torch.")
    if name not in _BY_NAME and dtype is not None:
        try:
            name = np.dtype(dtype).name
        except TypeError:
            name = repr(dtype)
    if name not in _BY_NAME:
        narrower = name.replace("64", "32")
        advice = f"The engines have no 64-bit types: use {narrower}" if narrower in _BY_NAME else ""
        raise TypeError(f"{name} is not an NKI dtype. {advice or 'Use ' + ', '.join(_BY_NAME)}")
    return _BY_NAME[name]
