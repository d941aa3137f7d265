"""The dtypes, memories and constants of the legacy `nl`, which are also `nl.constants`."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import ml_dtypes
import numpy as np

from workbench.core.values import dtypes
from workbench.emulator.frontends.legacy.isa.constants import fp32
from workbench.emulator.frontends.legacy.tensors.view import TFLOAT32, machine_dtype
from workbench.emulator.frontends.nki.language import types as current
from workbench.emulator.frontends.nki.language.creation import tile_size
from workbench.emulator.numerics.casts import round_to_tfloat32

_OF_NUMPY = ("bool_", "float16", "float32", "int8", "int16", "int32", "uint8", "uint16", "uint32")
_NARROW_FLOATS = ("bfloat16", "float8_e4m3", "float8_e5m2")
_MEMORIES = ("hbm", "private_hbm", "psum", "sbuf", "shared_hbm")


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


NAMES = {
    **{name: getattr(np, name) for name in _OF_NUMPY},
    **{name: getattr(dtypes, name).storage for name in _NARROW_FLOATS},
    **{name: getattr(current, name) for name in _MEMORIES},
    **{function.__name__: function for function in (finfo, sizeinbytes, static_cast)},
    "bfp16": SimpleNamespace(min=np.float32("-inf")),  # the reference gives its bits, 0xff80
    "fp32": fp32,
    "tfloat32": TFLOAT32,
    "tile_size": tile_size,
}
