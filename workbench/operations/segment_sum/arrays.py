"""From the caller's arrays to a kernel's arguments, and from its sums or NumPy's to the result."""

from __future__ import annotations

from typing import Any

import numpy as np

from workbench.core.values.arrays import PerRank, Spec
from workbench.kernels.segment_sum.shared import HALF
from workbench.operations.launching import dtype_of, is_whole
from workbench.operations.segment_sum.configs import Sorted
from workbench.operations.segment_sum.plans.parts import Plan
from workbench.operations.segment_sum.request import Request


def kernel_arguments(request: Request, plan: Plan, computes: bool) -> tuple[Any, ...]:
    """Padded to the plan's tile grid, and dealt out to the ranks. In an estimate, one is all."""
    index_type = np.dtype(f"u{plan.problem.index_bytes}")
    indices = (
        _deal(_indices(request, plan, index_type)) if computes else Spec(plan.points, index_type)
    )
    if isinstance(plan.config, Sorted):
        return indices, request.values, _initial(request, computes), *plan.options
    return indices, _values(request, plan, computes), _window(request), plan.layout, *plan.options


def _indices(request: Request, plan: Plan, index_type: np.dtype[Any]) -> np.ndarray:
    given = np.asarray(request.indices)
    if given.itemsize == 8:
        given = np.minimum(given, request.size)  # so that none wraps round into a bin
    padded = np.full(plan.points * request.shards, np.iinfo(index_type).max, index_type)
    padded[: request.points] = given
    return padded.reshape(request.shards, plan.points)


def _values(request: Request, plan: Plan, computes: bool) -> Any:
    """Whole numbers go as their bytes, which lie along the last axis."""
    if request.values is None:
        return None
    dtype, points = dtype_of(request.values), plan.points
    height, width = (points, request.rows) if request.points_first else (request.rows, points)
    if not computes:
        if is_whole(dtype):
            return Spec((height, width * dtype.itemsize), np.uint8)
        return Spec((height, width), dtype)
    shards = np.zeros((request.shards, height, width), dtype)
    for rank, shard in enumerate(shards):
        own = slice(rank * points, (rank + 1) * points)
        share = np.asarray(request.values)[own if request.points_first else np.s_[:, own]]
        shard[: share.shape[0], : share.shape[1]] = share
    if dtype.kind == "b":
        np.minimum(shards.view(np.uint8), 1, out=shards.view(np.uint8))  # any nonzero byte is True
    return _deal(shards.view(np.uint8) if is_whole(dtype) else shards)


def _initial(request: Request, computes: bool) -> Any:
    if request.initial is None:
        return None
    shape = request.length, request.rows
    if not computes:
        return Spec(shape, np.float32)
    return np.ascontiguousarray(request.initial, np.float32).reshape(shape)


def _deal(shards: np.ndarray) -> Any:
    return shards[0] if len(shards) == 1 else PerRank(shards)


def _window(request: Request) -> np.ndarray | None:
    if request.subset is None:
        return None
    kept = min(request.length, request.size - request.start)
    return np.array([[request.start - 1, kept]], np.float32)


def result_of(output: Any, request: Request, plan: Plan) -> np.ndarray:
    if isinstance(plan.config, Sorted):
        with np.errstate(over="ignore"):
            return np.asarray(output, request.dtype).reshape(request.shape)
    return finish(_join_planes(output, plan), request)


def _join_planes(output: Any, plan: Plan) -> np.ndarray:
    """(rows, bins): each row's sums from the sums of its planes."""
    problem = plan.problem
    first_rank = output[0] if problem.shards > 1 else output
    sums = first_rank[0] if problem.cores > 1 else first_rank
    shape = (plan.halves, problem.rows, problem.planes, plan.bins)
    halves = np.asarray(sums).reshape(shape)[..., : problem.bins]
    if problem.encoding == "plain":
        return halves[0, :, 0]
    if problem.encoding == "guarded":
        finite, rising, falling = halves[0].transpose(1, 0, 2)
        return np.select(
            [(rising > 0) & (falling > 0), rising > 0, falling > 0],
            [np.nan, np.inf, -np.inf],
            finite,
        )
    planes = sum(half.astype(np.int64) * int(HALF) ** place for place, half in enumerate(halves))
    digits = np.asarray(planes, object if problem.planes == 8 else np.int64)
    return np.asarray(sum(digits[:, byte] << 8 * byte for byte in range(problem.planes)))


def finish(sums: np.ndarray, request: Request) -> np.ndarray:
    """From sums (rows, up to `length` bins) to the result. The work is per bin, never per point."""
    exact = sums.dtype == object or is_whole(sums.dtype)
    sums = np.hstack([sums, np.zeros((len(sums), request.length - sums.shape[1]), sums.dtype)])
    with np.errstate(over="ignore", invalid="ignore"):
        if isinstance(request.weight, float):
            sums, exact = np.where(sums > 0, sums * request.weight, 0.0), False
        elif request.weight != 1:
            sums = sums.astype(object) * request.weight
        if request.initial is not None:
            initial = np.moveaxis(np.asarray(request.initial), request.axis, -1).reshape(sums.shape)
            exact = exact and is_whole(initial.dtype)
            wide = object if exact else np.float64
            sums = sums.astype(wide) + initial.astype(wide)
        cast = _cast_exactly(sums, request) if exact else sums
        result = np.moveaxis(cast.reshape(*request.row_shape, request.length), -1, request.axis)
        return np.ascontiguousarray(result, request.dtype)


def _cast_exactly(sums: np.ndarray, request: Request) -> np.ndarray:
    dtype = request.dtype
    if is_whole(dtype):
        lost = (sums < np.iinfo(dtype).min) | (sums > np.iinfo(dtype).max)
    else:
        rounded = sums.astype(np.float64).astype(dtype).astype(np.float64)
        lost = rounded.astype(object) != sums.astype(object)  # Python compares them exactly
    if lost.any():
        row, place = np.argwhere(lost)[0]
        wider = np.abs(sums.astype(object)).max() < 2**63
        raise ValueError(
            f"the sum in bin {request.start + place} is {sums[row, place]}, which {dtype} cannot "
            f"hold exactly. {'Pass dtype=np.int64' if wider else 'Sum fewer or smaller values'}"
        )
    return sums.astype(dtype) if is_whole(dtype) else rounded


def segment_sum(request: Request) -> np.ndarray:
    """It adds whole numbers exactly, and others in float64."""
    start, length = request.start, request.length
    values = np.ones((1, request.points), np.int8) if request.values is None else request.values
    values = np.asarray(values).T if request.points_first else np.asarray(values)
    if is_whole(values.dtype):
        wide = np.dtype(object if values.dtype.itemsize == 8 else np.int64)
    else:
        wide = np.dtype(np.float64)
    bins = np.asarray(request.indices, np.uint64)
    kept = (bins >= start) & (bins < min(start + length, request.size))
    places = (bins[kept] - start).astype(np.intp)
    sums = np.zeros((len(values), length), wide)
    with np.errstate(invalid="ignore"):  # inf - inf is NaN, as it should be
        for row, terms in zip(sums, values, strict=True):
            np.add.at(row, places, terms[kept].astype(wide))
    return finish(sums, request)
