"""Reductions along the free axes and across partitions, and the batch-norm statistics."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from workbench.core.rules import Rule
from workbench.emulator.machine.calls.call import Call
from workbench.emulator.machine.cores.faults import OPERAND
from workbench.emulator.machine.memory.tensor import Tensor
from workbench.emulator.numerics import casts
from workbench.emulator.numerics.arithmetic import store_computed
from workbench.emulator.numerics.integers import bits, store_bits
from workbench.emulator.numerics.operand_values import read_rows
from workbench.emulator.numerics.operators import REDUCTIONS, Operator, find_operator, reduce_along
from workbench.emulator.rules.operands import (
    BITVEC_CONVERSION,
    SBUF,
    expect_bitvec,
    expect_shape,
)
from workbench.emulator.rules.signature import Tile, takes

__all__ = ["bn_aggr", "bn_stats", "tensor_partition_reduce", "tensor_reduce"]

BN_STATS_MAX = 512

_ACROSS_PARTITIONS = ("add", "average", "maximum", "bitwise_or", "bitwise_and")


LAST_AXES = Rule(
    "reduce-of-inner-axes",
    "invalid-operand",
    "tensor_reduce is given other axes than the last free ones",
    "Bring them to the end with .permute()",
)
BN_STATS_WIDTH = Rule(
    "bn-stats-width",
    "invalid-operand",
    f"bn_stats is given more than {BN_STATS_MAX} elements in a partition",
    "Take it in parts, and join their statistics with bn_aggr",
)


@takes(LAST_AXES, BITVEC_CONVERSION, dst=Tile(), data=Tile())
def tensor_reduce(
    call: Call,
    dst: Tensor,
    op: Any,
    data: Tensor,
    axis: int | Sequence[int],
    negate: bool = False,
    keepdims: bool = False,
    name: str | None = None,
) -> None:
    """Reduce the last free axes of `data`."""
    operator = _find_reduction(call, op, REDUCTIONS, dst, data)
    if negate and operator.bitvec:
        call.broke(OPERAND, f"negate is for arithmetic, not for nl.{operator.name}")
    axes = _find_axes(call, axis, data)
    kept = [dim for dim in range(data.ndim) if dim not in axes]
    expect_shape(call, data.shape[0], math.prod(data.shape[dim] for dim in kept[1:]), dst=dst)
    if call.issue(
        "vector", (data,), (dst,), name, ops=(operator.name,), axis=axes, negate=bool(negate)
    ):
        values = call.read(data).transpose(*kept, *axes).reshape(dst.size, -1)
        _reduce(call, dst, operator, values, 1, negate)


@takes(BITVEC_CONVERSION, dst=Tile(SBUF), data=Tile(SBUF))
def tensor_partition_reduce(
    call: Call, dst: Tensor, op: Any, data: Tensor, name: str | None = None
) -> None:
    """Reduce across the partitions of `data`, into one."""
    operator = _find_reduction(call, op, _ACROSS_PARTITIONS, dst, data)
    expect_shape(call, 1, data._region.free_size, dst=dst)
    if call.issue("gpsimd", (data,), (dst,), name, ops=(operator.name,)):
        _reduce(call, dst, operator, read_rows(call, data), 0)


def _find_reduction(
    call: Call, op: Any, among: tuple[str, ...], dst: Tensor, data: Tensor
) -> Operator:
    operator = find_operator(call, op, among=among)
    if operator.bitvec:
        expect_bitvec(call, dst, data=data)
    return operator


def _find_axes(call: Call, axis: Any, data: Tensor) -> tuple[int, ...]:
    stated = list(axis) if isinstance(axis, Sequence) else [axis]
    rank = data.ndim
    if not stated or not all(isinstance(n, int | np.integer) and -rank <= n < rank for n in stated):
        call.stop(OPERAND, f"axis={axis!r} names no axes of a tile of shape {data.shape}")
    axes = tuple(sorted({int(n) % rank for n in stated}))
    if axes[0] == 0:
        call.stop(
            OPERAND,
            "axis 0 is the partition axis, which Vector cannot reduce. "
            "Use tensor_partition_reduce, or a matmul with ones",
        )
    if any(data.shape[dim] > 1 for dim in range(axes[0], rank) if dim not in axes):
        call.broke(
            LAST_AXES,
            f"axis={axis!r} of shape {data.shape} must be the last free axes, with none left out",
        )
    return axes


def _reduce(
    call: Call,
    dst: Tensor,
    operator: Operator,
    values: np.ndarray,
    axis: int,
    negate: bool = False,
) -> None:
    if operator.bitvec:
        store_bits(call, dst, reduce_along(operator, bits(values, values.itemsize), axis))
        return
    sign = -1 if negate else 1
    store_computed(call, dst, lambda x: sign * reduce_along(operator, x, axis), values)


@takes(BN_STATS_WIDTH, dst=Tile(), data=Tile())
def bn_stats(call: Call, dst: Tensor, data: Tensor, name: str | None = None) -> None:
    """The count, mean and sum of squared deviations of the even elements, then of the odd."""
    expect_shape(call, data.shape[0], 6, dst=dst)
    if data._region.free_size > BN_STATS_MAX:
        call.broke(
            BN_STATS_WIDTH,
            f"data has {data._region.free_size} elements in a partition and the limit is "
            f"{BN_STATS_MAX}",
        )
    if not call.issue("vector", (data,), (dst,), name):
        return
    rows = casts.to_float32(read_rows(call, data))
    columns = []
    for half in (rows[:, 0::2], rows[:, 1::2]):
        mean = half.sum(axis=1) / max(half.shape[1], 1)
        squares = np.square(half - mean[:, None]).sum(axis=1)
        columns += [np.full_like(mean, half.shape[1]), mean, squares]
    casts.store(call, dst, np.stack(columns, axis=1))


@takes(dst=Tile(), data=Tile())
def bn_aggr(call: Call, dst: Tensor, data: Tensor, name: str | None = None) -> None:
    """The mean and variance of everything that the `bn_stats` results in `data` describe."""
    expect_shape(call, data.shape[0], 2, dst=dst)
    if data._region.free_size % 3:
        call.stop(
            OPERAND,
            f"data has {data._region.free_size} elements in a partition, but the results of "
            "bn_stats come in threes",
        )
    if not call.issue("vector", (data,), (dst,), name):
        return
    rows = casts.to_float32(read_rows(call, data))
    counts, means, squares = rows[:, 0::3], rows[:, 1::3], rows[:, 2::3]
    total = counts.sum(axis=1)
    mean = (counts * means).sum(axis=1) / total
    variance = (squares + counts * np.square(means - mean[:, None])).sum(axis=1) / total
    casts.store(call, dst, np.stack([mean, variance], axis=1))
