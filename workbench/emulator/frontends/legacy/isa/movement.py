"""Instructions that copy values, make constants, or choose between values."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from workbench.emulator.frontends.legacy.grid import flushed_program
from workbench.emulator.frontends.legacy.isa.arithmetic import ANY_ENGINE, reach_of
from workbench.emulator.frontends.legacy.isa.constants import fp32
from workbench.emulator.frontends.legacy.tensors import indices, results
from workbench.emulator.frontends.legacy.tensors.operands import (
    alike,
    column_of,
    iota_of,
    operator_of,
    pattern_of,
    read_column,
    read_pair,
    summed_axes,
    tile_of,
    write_column,
)
from workbench.emulator.frontends.legacy.tensors.view import View, machine_dtype
from workbench.emulator.frontends.nki.lowering import in_dtype, in_sbuf, is_number, new_tile, nisa
from workbench.emulator.machine import objects
from workbench.emulator.machine.cores import OPERAND, report, stop
from workbench.emulator.machine.layout import TRANSPOSE_AXES
from workbench.emulator.machine.memory import Tensor as Tile

__all__ = [
    "affine_select", "builtin_custom_op", "dma_copy", "dma_transpose", "iota", "memset",
    "nc_stream_shuffle", "range_select", "select_reduce", "tensor_copy", "tensor_copy_dynamic_dst",
    "tensor_copy_dynamic_src", "tensor_copy_predicated",
]  # fmt: skip


def copying(
    instruction: Any,
    src: View,
    dtype: Any,
    mask: Any,
    reaches: tuple[str, ...],
    skips: bool = False,
) -> View:
    """Hold a copy of `src`, which may take several instructions to walk."""
    operation = results.Operation(
        lambda dst, box: instruction(dst, src._read(box)),
        src.shape,
        src._dtype,
        indices.sliced(
            indices.boxes_of(mask, src.shape), src.shape, src._axes_of_many_instructions()
        ),
        reaches=reaches,
        skips=skips,
    )
    if skips:
        operation.repeats_from = (src, src._gather.index) if src._gather else (src,)
    converts = dtype is not None and machine_dtype(dtype) is not src._dtype
    return results.hold(operation, dtype if converts else None)


def tensor_copy(
    src: Any, *, mask: Any = None, dtype: Any = None, engine: objects.engine = ANY_ENGINE
) -> View:
    """A copy of a tile."""
    instruction = functools.partial(nisa.tensor_copy, engine=engine)
    return copying(instruction, tile_of(src, "src"), dtype, mask, reach_of(engine))


tensor_copy_dynamic_src = tensor_copy  # any view may have a tile's value as its offset


def tensor_copy_dynamic_dst(
    *, dst: Any, src: Any, mask: Any = None, dtype: Any = None, engine: objects.engine = ANY_ENGINE
) -> None:
    """Copy a tile to a view whose offset is the value of a tile."""
    dst, src = results.paired(tile_of(dst, "dst"), tile_of(src, "src"), mask)
    flushed_program()
    for box in results.in_turn(dst, results.parts_of(dst, src, indices.boxes_of(mask, dst.shape))):
        tile = src._read(box)
        nisa.tensor_copy(dst._write(box), tile, engine)


def dma_copy(
    *,
    dst: Any,
    src: Any,
    mask: Any = None,
    dst_rmw_op: Any = None,
    oob_mode: objects.oob_mode = objects.oob_mode.error,
    dge_mode: objects.dge_mode = objects.dge_mode.unknown,
) -> None:
    """Copy between HBM and SBUF. With `dst_rmw_op=np.add`, add to `dst` instead."""
    dst, src = results.paired(tile_of(dst, "dst"), tile_of(src, "src"), mask)
    program = flushed_program()
    keeps_some = oob_mode is objects.oob_mode.skip
    for box in results.in_turn(dst, results.parts_of(dst, src, indices.boxes_of(mask, dst.shape))):
        tile = src._read(box)
        if dst_rmw_op is None:
            target = dst._update(box) if keeps_some else dst._write(box)
            nisa.dma_copy(target, tile, oob_mode=oob_mode, dge_mode=dge_mode)
            continue
        program.reducing = dst._memory
        total = dst._update(box)
        program.reducing = None
        nisa.dma_compute(total, [total, tile], operator_of(dst_rmw_op), oob_mode=oob_mode)


def dma_transpose(
    src: Any,
    *,
    axes: tuple[int, ...] | None = None,
    mask: Any = None,
    dtype: Any = None,
    dge_mode: objects.dge_mode = objects.dge_mode.unknown,
) -> View:
    """A copy in SBUF with the first and last dimensions exchanged. A mask is over `src`."""
    src = tile_of(src, "src")
    order = TRANSPOSE_AXES.get(len(src.shape))
    if order is None:
        stop(OPERAND, f"src must have 2 to 4 dimensions, not shape {src.shape}")
    if src._gather is not None:
        report("legacy-indirect-operand", "src is indexed by a tile")

    def emit(dst: Tile, box: indices.Box) -> None:
        tile = src._read(box)
        direct = dst.dtype is tile.dtype and dst.ndim == tile.ndim
        moved = dst if direct else new_tile(tuple(tile.shape[axis] for axis in order), tile.dtype)
        nisa.dma_transpose(moved, tile, axes, dge_mode=dge_mode)
        if not direct:
            nisa.tensor_copy(dst, moved)

    return results.compute(
        emit, tuple(src.shape[axis] for axis in order), src._dtype, dtype, mask, src.shape,
        place=lambda box: tuple(box[axis] for axis in order), reaches=("sbuf",),
    )  # fmt: skip


def nc_stream_shuffle(
    src: Any, dst: Any, shuffle_mask: Sequence[int], *, dtype: Any = None, mask: Any = None
) -> None:
    """In each 32 partitions, partition i comes from `shuffle_mask[i]`. A mask is over `dst`."""
    src, dst = tile_of(src, "src"), tile_of(dst, "dst")
    flushed_program()
    for box in indices.boxes_of(mask, dst.shape):
        if box and (box[0].start or src.shape[1:] != dst.shape[1:]):
            stop(
                "not-emulated",
                "a masked shuffle must start at partition 0, and keep the free shape",
            )
        tile = in_dtype(src._read(box and (range(src.shape[0]), *box[1:])), dst._dtype)
        nisa.nc_stream_shuffle(dst._update(box), tile, list(shuffle_mask))


def builtin_custom_op(function_name: str, *args: Any) -> None:
    """Call compiled GpSimd code, which only a device can run."""
    stop("not-emulated", f"builtin_custom_op runs {function_name!r}, which is compiled GpSimd code")


def memset(
    shape: Any, value: float, dtype: Any, *, mask: Any = None, engine: objects.engine = ANY_ENGINE
) -> View:
    """A tile full of `value`. Its first dimension is the partitions, whatever `par_dim` marks."""
    shape = (*map(int, np.atleast_1d(shape)), 1)[: max(np.size(shape), 2)]

    def emit(dst: Tile, box: indices.Box) -> None:
        nisa.memset(dst, int(value) if dst.dtype.is_integer else float(value), engine)

    return results.compute(emit, shape, machine_dtype(dtype), dtype, mask, reaches=reach_of(engine))


def iota(expr: Any, dtype: Any, *, mask: Any = None) -> View:
    """A tile of the values of an index tensor, or of one integer."""
    if isinstance(expr, indices.INTEGERS):
        expr = indices.Index((1, 1), (0, 0), int(expr))
    if not isinstance(expr, indices.Index):
        stop(OPERAND, f"iota takes an expression of nl.arange, not {type(expr).__name__}")
    return iota_of(expr, dtype, mask)


def affine_select(
    pred: Any, on_true_tile: Any, on_false_value: float, *, mask: Any = None, dtype: Any = None
) -> View:
    """`on_true_tile` where `pred`, one comparison of index tensors, holds."""
    if isinstance(pred, bool | np.bool_):
        pred = indices.Index((), (), int(pred)) > 0
    if not isinstance(pred, indices.Mask) or len(pred.tests) > 1:
        stop("legacy-not-affine", "pred must be a single comparison of index tensors")
    data, (index, test) = tile_of(on_true_tile, "on_true_tile"), pred.tests[0]
    if data.size < index.size:
        data = data._fitted(index.shape) or data
    axes = zip(index.shape, data.shape, index.steps, strict=False)
    if any(step and ours != theirs for ours, theirs, step in axes):
        stop(OPERAND, f"pred has shape {index.shape}, and on_true_tile {data.shape}")

    def emit(dst: Tile, box: indices.Box) -> None:
        nisa.affine_select(
            dst, on_true_tile=in_sbuf(data._read(box)), on_false_value=on_false_value, cmp_op=test,
            **pattern_of(index, box, data.shape),
        )  # fmt: skip

    return results.compute(emit, data.shape, data._dtype, dtype, mask, reaches=("sbuf",))


def range_select(
    *,
    on_true_tile: Any,
    comp_op0: Any,
    comp_op1: Any,
    bound0: Any,
    bound1: Any,
    reduce_cmd: objects.reduce_cmd = objects.reduce_cmd.idle,
    reduce_res: Any = None,
    reduce_op: Any = np.max,
    range_start: int = 0,
    on_false_value: float = fp32.min,
    mask: Any = None,
    dtype: Any = None,
) -> View:
    """Keep the elements whose position, counted from `range_start`, passes both comparisons."""
    data = tile_of(on_true_tile, "on_true_tile")
    bounds = column_of(bound0, "bound0", data), column_of(bound1, "bound1", data)
    greatest = column_of(reduce_res, "reduce_res", data)

    def emit(dst: Tile, box: indices.Box) -> None:
        nisa.range_select(
            dst, data._read(box), comp_op0, comp_op1,
            *(read_column(bound, box, as_float32=False) for bound in bounds),
            reduce_cmd, write_column(greatest, box), operator_of(reduce_op),
            range_start + (box[-1].start if box else 0), on_false_value,
        )  # fmt: skip

    along = summed_axes(data.shape, mask, greatest, reduce_cmd)
    return results.compute(emit, data.shape, data._dtype, dtype, mask, along=along)


def select_reduce(
    *,
    dst: Any,
    predicate: Any,
    on_true: Any,
    on_false: Any,
    reduce_res: Any = None,
    reduce_cmd: objects.reduce_cmd = objects.reduce_cmd.idle,
    reduce_op: Any = np.max,
    reverse_pred: bool = False,
    mask: Any = None,
    dtype: Any = None,
) -> None:
    """Write `on_true` where `predicate` is not zero, else `on_false`, a number or a (P, 1) tile."""
    dst, chosen, data = alike(
        tile_of(dst, "dst"), tile_of(predicate, "predicate"), tile_of(on_true, "on_true")
    )
    other, greatest = column_of(on_false, "on_false", dst), column_of(reduce_res, "reduce_res", dst)
    flushed_program()
    along = summed_axes(dst.shape, mask, greatest, reduce_cmd)
    for box in results.in_turn(dst, indices.boxes_of(mask, dst.shape, along)):
        operands = *read_pair(chosen, data, box), read_column(other, box, as_float32=False)
        nisa.select_reduce(
            dst._write(box), *operands, write_column(greatest, box), reduce_cmd,
            operator_of(reduce_op), reverse_pred,
        )  # fmt: skip


def tensor_copy_predicated(
    *,
    src: Any,
    dst: Any,
    predicate: Any,
    reverse_pred: bool = False,
    mask: Any = None,
    dtype: Any = None,
) -> None:
    """Copy `src`, a tile or a number, where `predicate` is not zero. The rest of `dst` stays."""
    sources = () if is_number(src) else (tile_of(src, "src"),)
    dst, chosen, *whole = alike(tile_of(dst, "dst"), tile_of(predicate, "predicate"), *sources)
    flushed_program()
    for box in results.in_turn(dst, indices.boxes_of(mask, dst.shape)):
        flags, value = read_pair(chosen, whole[0], box) if whole else (chosen._read(box), src)
        if whole:
            value = in_dtype(value, dst._dtype)
        nisa.tensor_copy_predicated(dst._update(box), value, flags, reverse_pred)
