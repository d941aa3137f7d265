"""Instructions whose result has another shape than their operand. A mask is over the operand."""

from __future__ import annotations

import math
from typing import Any

from workbench.emulator.frontends.legacy import rules
from workbench.emulator.frontends.legacy.isa.arithmetic import is_bitvec
from workbench.emulator.frontends.legacy.tensors.boxes import Box, free_axes_of
from workbench.emulator.frontends.legacy.tensors.indices import INTEGERS
from workbench.emulator.frontends.legacy.tensors.operands import (
    expect_rows_from_their_start,
    operator_of,
    tile_of,
    whole_rows,
)
from workbench.emulator.frontends.legacy.tensors.results import compute
from workbench.emulator.frontends.legacy.tensors.view import View
from workbench.emulator.frontends.nki.lowering import in_sbuf, nisa
from workbench.emulator.machine.memory import Tensor as Tile
from workbench.emulator.rules.placement import GPSIMD_GROUP

__all__ = ["local_gather", "sequence_bounds", "tensor_partition_reduce", "tensor_reduce"]


def free_axes(data: View, axis: Any) -> list[int]:
    rank = len(data.shape)
    given = list(axis) if isinstance(axis, tuple | list | range) else [axis]
    if not given or not all(isinstance(a, INTEGERS) and -rank < a < rank and a for a in given):
        advice = "Across partitions use nisa.tensor_partition_reduce"
        rules.invalid(f"axis must name free dimensions of {data.shape}, not {axis!r}. {advice}")
    return sorted({int(a) % rank for a in given})


def tensor_reduce(
    op: Any,
    data: Any,
    axis: Any,
    *,
    mask: Any = None,
    dtype: Any = None,
    negate: bool = False,
    keepdims: bool = False,
    **hints: Any,
) -> View:
    """Reduce free axes on the Vector engine."""
    data, op = tile_of(data, "data"), operator_of(op)
    axes = free_axes(data, axis)
    kept = [dim for dim in range(len(data.shape)) if dim not in axes]
    order = [*kept, *axes]
    moved = data if order == sorted(order) else data._permuted(order)

    def place(box: Any) -> tuple[range, ...]:
        parts = [range(1) if dim in axes else part for dim, part in enumerate(box)]
        if keepdims:
            return tuple(parts)
        return tuple(parts[dim] for dim in kept) if len(kept) > 1 else (parts[0], range(1))

    def emit(dst: Tile, box: Box) -> None:
        tile = moved._read(box and tuple(box[dim] for dim in order))
        nisa.tensor_reduce(dst, op, tile, tuple(range(len(kept), len(order))), negate)

    shape = tuple(map(len, place(map(range, data.shape))))
    return compute(
        emit,
        shape,
        data._dtype,
        dtype,
        mask,
        data.shape,
        axes,
        place=place,
        converts=not is_bitvec(op),
    )


def tensor_partition_reduce(
    op: Any, data: Any, *, mask: Any = None, dtype: Any = None, **hints: Any
) -> View:
    """Reduce across partitions, into one, on GpSimd."""
    data, op = tile_of(data, "data"), operator_of(op)

    def emit(dst: Tile, box: Box) -> None:
        nisa.tensor_partition_reduce(dst, op, in_sbuf(data._read(box)))

    return compute(
        emit, (1, *data.shape[1:]), data._dtype, dtype, mask, data.shape, (0,),
        place=lambda box: (range(1), *box[1:]), reaches=("sbuf",), converts=not is_bitvec(op),
    )  # fmt: skip


def local_gather(
    src_buffer: Any,
    index: Any,
    num_elem_per_idx: int = 1,
    num_valid_indices: int | None = None,
    *,
    mask: Any = None,
) -> View:
    """Gather runs of elements. Each 16 partitions share one list, read down `index`'s columns."""
    data, index = tile_of(src_buffer, "src_buffer"), tile_of(index, "index")
    expect_rows_from_their_start(mask, data)
    columns = math.prod(index.shape[1:])
    count = columns * GPSIMD_GROUP if num_valid_indices is None else num_valid_indices
    free = (columns, GPSIMD_GROUP) if count == columns * GPSIMD_GROUP else (count,)
    shape = (data.shape[0], *free, *[num_elem_per_idx] * (num_elem_per_idx > 1))

    def emit(dst: Tile, box: Box) -> None:
        tile, places = in_sbuf(data._read(box)), index._read(whole_rows(index, box))
        nisa.local_gather(dst, tile, places, num_elem_per_idx, count)

    return compute(
        emit, shape, data._dtype, None, mask, data.shape, free_axes_of(data.shape),
        place=lambda box: (box[0], *map(range, shape[1:])), reaches=("sbuf",), converts=False,
    )  # fmt: skip


def sequence_bounds(*, segment_ids: Any, dtype: Any = None) -> View:
    """Where each element's run of equal ids starts and ends."""
    ids = tile_of(segment_ids, "segment_ids")
    return compute(
        lambda dst, _: nisa.sequence_bounds(dst, in_sbuf(ids._read())),
        (ids.shape[0], 2, *ids.shape[1:]), ids._dtype, dtype, None,
        reaches=("sbuf",), converts=False,
    )  # fmt: skip
