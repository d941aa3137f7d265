"""Checks the arguments of a segment sum, chooses its types, and describes it for the planner."""

from __future__ import annotations

import math
from collections.abc import Mapping, Set
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np

from workbench.core.arguments import integer
from workbench.core.platform.environment import max_instructions
from workbench.core.values.arrays import Spec
from workbench.kernels.segment_sum.shared import FLOAT32_MAX
from workbench.operations.launching import (
    BFLOAT16,
    DEVICE_FLOATS,
    FLOAT32,
    Operand,
    convert,
    dtype_of,
    is_whole,
    read_dtype,
    read_reals,
)
from workbench.operations.segment_sum.configs import MAX_SIZE, Problem
from workbench.runners.emulate import Settings

MAX_SHARDS = 128

# The 8-bit floats that every target computes with. Any other is widened to bfloat16.
PORTABLE_FLOAT8 = (np.dtype(ml_dtypes.float8_e4m3), np.dtype(ml_dtypes.float8_e5m2))


@dataclass(frozen=True, eq=False)
class Request:
    """A valid call. With a scalar for values, `values` is None and `weight` is that scalar."""

    values: Operand | None  # (points, rows) if `points_first`, or else (rows, points)
    weight: int | float
    indices: Operand
    size: int
    subset: tuple[int, int] | None
    dtype: np.dtype[Any]
    shards: int
    row_shape: tuple[int, ...] = ()  # the axes of the values that are kept
    axis: int = 0  # of the bins, in the result
    initial: Operand | None = None  # in the result's shape

    @property
    def points(self) -> int:
        return self.indices.shape[0]

    @property
    def points_first(self) -> bool:
        return self.axis == 0 and self.row_shape != ()

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the result."""
        return *self.row_shape[: self.axis], self.length, *self.row_shape[self.axis :]

    @property
    def rows(self) -> int:
        return math.prod(self.row_shape)

    @property
    def start(self) -> int:
        return min(self.subset[0], self.size) if self.subset else 0

    @property
    def length(self) -> int:
        return self.subset[1] if self.subset else self.size

    @property
    def is_empty(self) -> bool:
        return 0 in (self.points, self.rows, self.size, self.length)


def read_request(
    values: Any,
    indices: Any,
    size: Any,
    subset: Any,
    dtype: Any,
    shards: Any,
    axis: Any,
    ignore_index: Any,
    initial: Any,
) -> Request:
    size = integer("size", size, 0, MAX_SIZE)
    shards = integer("shards", shards, 1, MAX_SHARDS)
    subset = _read_subset(subset)
    indices = _read_indices(indices, size, ignore_index)
    asked = None if dtype is None else _read_dtype(dtype)
    operand = read_reals("values", values)
    if isinstance(operand, Spec) and not operand.shape:
        operand = np.ones((), dtype_of(operand))
    dimensions = max(len(operand.shape), 1)
    axis = integer("axis", axis, -dimensions, dimensions - 1)
    if len(indices.shape) != 1 and (axis != 0 or not indices.shape):
        raise ValueError(
            f"indices must have shape (n,), not {indices.shape}. With axis=0 they may have the "
            "shape of the values' leading axes"
        )
    flat = _reshaped(indices, (math.prod(indices.shape),))
    if isinstance(operand, np.ndarray) and operand.ndim == 0:
        weight, result = _read_weight(operand, not hasattr(values, "dtype"), asked)
        return _with_initial(Request(None, weight, flat, size, subset, result, shards), initial)
    if not is_whole(dtype_of(operand)):
        operand = _fit_floats(operand, asked)
    result = _default_dtype(dtype_of(operand)) if asked is None else asked
    axis %= dimensions
    matrix, row_shape = _as_matrix(operand, indices.shape, axis)
    request = Request(matrix, 1, flat, size, subset, result, shards, row_shape, axis)
    return _with_initial(request, initial)


def _as_matrix(
    values: Operand, indexed: tuple[int, ...], axis: int
) -> tuple[Operand, tuple[int, ...]]:
    """The values as `Request` holds them, and their other axes. Only a middle axis is moved."""
    shape, end = values.shape, axis + len(indexed)
    if shape[axis:end] != indexed:
        where = "the last axis" if axis == len(shape) - 1 else f"axis {axis}"
        need, given = (x[0] if len(indexed) == 1 else x for x in (shape[axis:end], indexed))
        raise ValueError(
            f"values of shape {shape} need {need} indices, one for each point on {where}, "
            f"not {given}" + ". If the points come first, pass axis=0" * (shape[0] == given)
        )
    row_shape = shape[:axis] + shape[end:]
    rows, points = math.prod(row_shape), math.prod(indexed)
    if axis == 0 and row_shape:
        return _reshaped(values, (points, rows)), row_shape
    if end < len(shape) and isinstance(values, np.ndarray):
        values = np.moveaxis(values, axis, -1)
    return _reshaped(values, (rows, points)), row_shape


def _reshaped(operand: Operand, shape: tuple[int, ...]) -> Operand:
    return Spec(shape, operand.dtype) if isinstance(operand, Spec) else operand.reshape(shape)


def _with_initial(request: Request, given: Any) -> Request:
    if given is None:
        return request
    initial = read_reals("initial", given)
    if is_whole(request.dtype) and not is_whole(dtype_of(initial)):
        raise TypeError(
            f"initial is {initial.dtype}, but the sums are {request.dtype}: use a float dtype"
        )
    if request.dtype in DEVICE_FLOATS and not is_whole(dtype_of(initial)):
        initial = convert("initial", initial, FLOAT32)
    try:
        spread = np.broadcast_to(
            np.broadcast_to(0, initial.shape) if isinstance(initial, Spec) else initial,
            request.shape,
        )
    except ValueError:
        raise ValueError(
            f"initial must broadcast to the result's shape {request.shape}, not {initial.shape}"
        ) from None
    return replace(
        request, initial=Spec(spread.shape, initial.dtype) if isinstance(initial, Spec) else spread
    )


def _read_subset(subset: Any) -> tuple[int, int] | None:
    if subset is None:
        return None
    in_order = not isinstance(subset, Set | Mapping)
    try:
        start, length = subset if in_order else []
    except (TypeError, ValueError):
        raise TypeError(f"subset must be a pair (start, length), not {subset!r}") from None
    return integer("subset's start", start), integer("subset's length", length, 0, MAX_SIZE)


def _read_indices(given: Any, size: int, ignore_index: Any) -> Operand:
    """An ignored index becomes `size`, which is dropped."""
    ignored = None if ignore_index is None else integer("ignore_index", ignore_index, -(2**63))
    if isinstance(given, list | tuple | range) and len(given) == 0:
        return np.zeros(0, np.int32)
    indices = read_reals("indices", given)
    if dtype_of(indices).kind not in "iu":
        raise TypeError(f"indices must have an integer dtype, not {indices.dtype}")
    if isinstance(indices, Spec):
        return indices
    if ignored is not None and (dropped := indices == ignored).any():
        indices = indices.astype(indices.dtype if np.iinfo(indices.dtype).max >= size else np.int32)
        indices[dropped] = size
    if indices.min(initial=0) < 0:
        first = np.unravel_index(np.argmax(indices < 0), indices.shape)
        raise ValueError(
            f"indices[{', '.join(map(str, first))}] is {indices[first]}, and an index may not be "
            "negative. To drop a point, give it an index of size or more, or pass ignore_index"
        )
    return indices


def _read_dtype(given: Any) -> np.dtype[Any]:
    dtype = read_dtype(given)
    if dtype.kind not in "iu" and dtype not in (*DEVICE_FLOATS, np.float64):
        raise TypeError(
            f"dtype must be an integer type, float16, bfloat16, float32 or float64, not {dtype}"
        )
    return dtype


def _default_dtype(values: np.dtype[Any]) -> np.dtype[Any]:
    if not is_whole(values):
        return FLOAT32
    return np.dtype(f"{'u' if values.kind == 'u' else 'i'}{max(4, values.itemsize)}")


def _read_weight(
    scalar: np.ndarray, plain_python: bool, asked: np.dtype[Any] | None
) -> tuple[int | float, np.dtype[Any]]:
    """The weight, as an int where the sums must be exact, and the result's dtype."""
    if is_whole(scalar.dtype):
        small = plain_python and abs(int(scalar)) < 2**31
        default = np.dtype(np.int32) if small else _default_dtype(scalar.dtype)
        return int(scalar), default if asked is None else asked
    weight, result = float(scalar), FLOAT32 if asked is None else asked
    if is_whole(result) and not weight.is_integer():
        raise TypeError(f"a weight of {weight} cannot be summed in {result}: use a float dtype")
    if result in DEVICE_FLOATS:
        convert("values", scalar, FLOAT32)  # refuses a weight that would become infinite
    return int(weight) if weight == 1 or is_whole(result) else weight, result


def _fit_floats(values: Operand, asked: np.dtype[Any] | None) -> Operand:
    """Float values in a type of the device. Only float64 loses bits."""
    dtype = dtype_of(values)
    if asked is not None and asked not in DEVICE_FLOATS:
        raise TypeError(
            f"{dtype} values cannot be summed in {asked}: the device adds floats in float32. "
            "Use dtype=np.float32, bfloat16 or float16, or pass integer values"
        )
    if dtype in DEVICE_FLOATS + PORTABLE_FLOAT8:
        return values
    return convert("values", values, BFLOAT16 if dtype.itemsize == 1 else FLOAT32)


def _index_bytes(request: Request) -> int:
    """As narrow as given, within 32 bits, and wide enough to pad with an index that is dropped."""
    return max(
        min(4, dtype_of(request.indices).itemsize), np.min_scalar_type(request.size).itemsize
    )


def describe_problem(request: Request, settings: Settings) -> Problem:
    counting = Problem(
        points=request.points,
        bins=min(request.length, request.size),
        rows=request.rows,
        index_bytes=_index_bytes(request),
        windowed=request.subset is not None,
        shards=request.shards,
        cores=settings.lnc,
        target=settings.target,
        max_instructions=max_instructions(),
        points_first=request.points_first,
        has_initial=request.initial is not None,
    )
    values = request.values
    if values is None:
        return counting
    dtype = dtype_of(values)
    if is_whole(dtype):
        return replace(
            counting,
            encoding="signed_bytes" if dtype.kind == "i" else "bytes",
            planes=dtype.itemsize,
            value_bytes=dtype.itemsize,
            largest_term=255,
        )
    with np.errstate(invalid="ignore"):  # NaN has no place in the order
        ends = (values.min(), values.max()) if isinstance(values, np.ndarray) else (0, 0)
    largest = np.abs(np.array(ends, np.float64)).max()
    return replace(
        counting,
        encoding="plain",
        value_bytes=dtype.itemsize,
        largest_term=0,
        finite=bool(np.isfinite(largest)),
        may_overflow=not largest * request.points < FLOAT32_MAX,
        accumulator=request.dtype.name if request.initial is None else "float32",
    )
