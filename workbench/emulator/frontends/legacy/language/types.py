"""The dtypes, memories and constants of the legacy `nl`, which are also `nl.constants`."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import ml_dtypes
import numpy as np
from numpy import bool_, float16, float32, int8, int16, int32, uint8, uint16, uint32

from workbench.core.values import dtypes
from workbench.emulator.frontends.legacy.isa.constants import fp32
from workbench.emulator.frontends.legacy.tensors.view import TFLOAT32, machine_dtype
from workbench.emulator.frontends.nki.language.creation import tile_size
from workbench.emulator.frontends.nki.language.types import hbm, private_hbm, psum, sbuf, shared_hbm
from workbench.emulator.numerics.casts import round_to_tfloat32

__all__ = [
    "bfloat16",
    "bfp16",
    "bool_",
    "finfo",
    "float8_e4m3",
    "float8_e5m2",
    "float16",
    "float32",
    "fp32",
    "hbm",
    "int8",
    "int16",
    "int32",
    "private_hbm",
    "psum",
    "sbuf",
    "shared_hbm",
    "sizeinbytes",
    "static_cast",
    "tfloat32",
    "tile_size",
    "uint8",
    "uint16",
    "uint32",
]

bfloat16 = dtypes.bfloat16.storage
float8_e4m3 = dtypes.float8_e4m3.storage
float8_e5m2 = dtypes.float8_e5m2.storage
tfloat32 = TFLOAT32

bfp16 = SimpleNamespace(min=np.float32("-inf"))  # the reference gives its bits, 0xff80


def sizeinbytes(dtype: Any) -> int:
    return machine_dtype(dtype).itemsize


def finfo(dtype: Any) -> Any:
    """The limits of a float dtype, as `np.finfo` gives them."""
    return ml_dtypes.finfo(machine_dtype(dtype).storage)


def static_cast(input_data: Any, dtype: Any) -> Any:
    """A number or an array of the host in another dtype. tfloat32 comes as rounded float32."""
    values = np.asarray(input_data)
    if dtype is TFLOAT32:
        return round_to_tfloat32(values.astype(np.float32))[()]
    return values.astype(dtype)[()]
