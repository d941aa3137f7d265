"""Launches a segment sum on arrays of NumPy, PyTorch or JAX, wherever they are."""

from __future__ import annotations

import functools
import math
import sys
from typing import Any

import numpy as np

from workbench.core.arguments import integer, one_of
from workbench.core.platform.targets import find_target
from workbench.operations.frameworks import FLOAT_BYTES, cast, dtype_name, launch_for, library_of
from workbench.operations.segment_sum.configs import MAX_SIZE, Method, Problem, Sorted, find_method
from workbench.operations.segment_sum.plans.choice import choose

_SCALE = 2.0**64
_HUGE = 2.0**96  # 2^31 values below it have a finite sum, and so have as many of it


def segment_sum(
    values: Any,
    indices: Any,
    size: int,
    method: str | Method = "auto",
    *,
    target: str,
    lnc: int = 1,
    axis: int = -1,
    ignore_index: int | None = None,
    initial: Any = None,
    assume_finite: bool = False,
) -> Any:
    """Add each point of `values` into bin `indices[i]`, in float32.

    `values` are float32, bfloat16 or float16, with the points on their last axis. With
    `axis=0` the points come first, and `indices` may have the shape of several leading axes.
    `indices` are int32. One that is negative, `ignore_index`, or `size` or more is dropped.
    `initial` is a float32 array in the result's shape, to which the sums are added.

    An inf or NaN affects only its own bin, for which three times as many rows are summed.
    `assume_finite=True` saves that, if no value or sum is ever infinite or NaN.
    """
    library, first = library_of(values), integer("axis", axis, -1, 0) == 0
    value_bytes = FLOAT_BYTES[one_of("the values' dtype", dtype_name(values), FLOAT_BYTES)]
    one_of("the indices' dtype", dtype_name(indices), ["int32"])
    shape, indexed = tuple(values.shape), tuple(indices.shape)
    row_shape = shape[len(indexed) :] if first else shape[:-1]
    if shape != (indexed + row_shape if first else row_shape + indexed) or 0 in shape:
        raise ValueError(
            f"values {shape} need an index for each point on axis {axis}, not {indexed}"
        )
    points, rows = math.prod(indexed), math.prod(row_shape)
    size = integer("size", size, 1, MAX_SIZE)
    result_shape = (size, *row_shape) if first else (*row_shape, size)
    expected = result_shape, "float32"
    if initial is not None and (tuple(initial.shape), dtype_name(initial)) != expected:
        raise ValueError(f"initial must be float32, of the result's shape {result_shape}")
    if not assume_finite:
        across = 1 if first else 0
        values = values.reshape((points, rows) if first else (rows, points))
        planes = library.concatenate(_finite_planes(values), across)
        options: Any = {"target": target, "lnc": lnc, "axis": axis, "ignore_index": ignore_index}
        sums = segment_sum(
            planes, indices.reshape(points), size, method, **options, assume_finite=True
        )
        parts = [
            sums[:, at : at + rows] if first else sums[at : at + rows] for at in (0, rows, 2 * rows)
        ]
        sums = _from_planes(*parts).reshape(result_shape)
        return sums if initial is None else sums + initial
    problem = Problem(
        points=points, bins=size, rows=rows, index_bytes=4, windowed=False, shards=1,
        cores=integer("lnc", lnc, 1, 2), target=find_target(target), max_instructions=sys.maxsize,
        encoding="plain", value_bytes=value_bytes, largest_term=0, points_first=first,
        has_initial=initial is not None,
    )  # fmt: skip
    plan = choose(find_method(method), problem)
    launch = functools.partial(launch_for, problem.target, plan.kernel[problem.cores])
    indices = indices.reshape(points)
    if ignore_index is not None:
        indices = library.where(indices == ignore_index, size, indices)
    indices = _padded(indices, 0, plan.points, size)
    values = values.reshape((points, rows) if first else (rows, points))
    if isinstance(plan.config, Sorted):
        start = None if initial is None else initial.reshape(size, rows)
        return launch(indices, values, start, *plan.options).reshape(result_shape)
    values = _padded(values, 0 if first else 1, plan.points, 0)
    output = launch(indices, values, None, plan.layout, *plan.options)
    sums = (output[0] if problem.cores > 1 else output).reshape(rows, plan.bins)[:, :size]
    sums = (sums.T if first else sums).reshape(result_shape)
    return sums if initial is None else sums + initial


def _finite_planes(values: Any) -> list[Any]:
    """The values of ordinary size, and the sizes of the huge ones of each sign, scaled down.

    The kernels multiply by zero, so no term or sum of these may be infinite.
    """
    library = library_of(values)
    wide = cast(values, library.float32)
    planes = [library.where(abs(wide) < _HUGE, wide, 0.0)]
    for signed in (wide, -wide):
        scaled = library.where(signed < math.inf, signed / _SCALE, _HUGE)
        planes.append(library.where(signed < _HUGE, 0.0, scaled))
    # bfloat16 has float32's range.
    return [cast(p, values.dtype) if dtype_name(values) == "bfloat16" else p for p in planes]


def _from_planes(ordinary: Any, rising: Any, falling: Any) -> Any:
    library = library_of(ordinary)
    rising, falling = (library.where(x < _HUGE, x, math.inf) for x in (rising, falling))
    with np.errstate(all="ignore"):
        return ordinary + (rising - falling) * _SCALE


def _padded(array: Any, axis: int, length: int, value: int) -> Any:
    shape = list(array.shape)
    shape[axis] = length - shape[axis]
    if shape[axis] == 0:
        return array
    library = library_of(array)
    filler = library.full_like(array.reshape(-1)[:1], value)
    return library.concatenate([array, library.broadcast_to(filler, tuple(shape))], axis)
