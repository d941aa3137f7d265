"""Instructions that make constants, and that choose between values."""

from __future__ import annotations

from typing import Any

import numpy as np

from workbench.emulator.frontends.legacy import rules
from workbench.emulator.frontends.legacy.isa.arithmetic import ANY_ENGINE, reach_of
from workbench.emulator.frontends.legacy.isa.constants import fp32
from workbench.emulator.frontends.legacy.kernel_state import flushed_program
from workbench.emulator.frontends.legacy.tensors.boxes import Box, boxes_of
from workbench.emulator.frontends.legacy.tensors.copies import in_turn
from workbench.emulator.frontends.legacy.tensors.indices import INTEGERS, Index, Mask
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
from workbench.emulator.frontends.legacy.tensors.promotion import machine_dtype
from workbench.emulator.frontends.legacy.tensors.results import compute
from workbench.emulator.frontends.legacy.tensors.view import View
from workbench.emulator.frontends.nki.lowering import in_dtype, in_sbuf, is_number, nisa
from workbench.emulator.machine import enums
from workbench.emulator.machine.cores import stop
from workbench.emulator.machine.memory import Tensor as Tile

__all__ = [
    "affine_select",
    "iota",
    "memset",
    "range_select",
    "select_reduce",
    "tensor_copy_predicated",
]


def memset(
    shape: Any,
    value: float,
    dtype: Any,
    *,
    mask: Any = None,
    engine: enums.engine = ANY_ENGINE,
    **hints: Any,
) -> View:
    """A tile full of `value`. Its first dimension is the partitions, whatever `par_dim` marks."""
    shape = (*map(int, np.atleast_1d(shape)), 1)[: max(np.size(shape), 2)]

    def emit(dst: Tile, box: Box) -> None:
        nisa.memset(dst, int(value) if dst.dtype.is_integer else float(value), engine)

    return compute(emit, shape, machine_dtype(dtype), dtype, mask, reaches=reach_of(engine))


def iota(expr: Any, dtype: Any, *, mask: Any = None, **hints: Any) -> View:
    """A tile of the values of an index tensor, or of one integer."""
    if isinstance(expr, INTEGERS):
        expr = Index((1, 1), (0, 0), int(expr))
    if not isinstance(expr, Index):
        rules.invalid(f"iota takes an expression of nl.arange, not {type(expr).__name__}")
    return iota_of(expr, dtype, mask)


def affine_select(
    pred: Any,
    on_true_tile: Any,
    on_false_value: float,
    *,
    mask: Any = None,
    dtype: Any = None,
    **hints: Any,
) -> View:
    """`on_true_tile` where `pred`, one comparison of index tensors, holds."""
    if isinstance(pred, bool | np.bool_):
        pred = Index((), (), int(pred)) > 0
    if not isinstance(pred, Mask) or len(pred.tests) > 1:
        stop(rules.NOT_AFFINE, "pred must be a single comparison of index tensors")
    data, (index, test) = tile_of(on_true_tile, "on_true_tile"), pred.tests[0]
    if data.size < index.size:
        data = data._fitted(index.shape) or data
    axes = zip(index.shape, data.shape, index.steps, strict=False)
    if any(step and ours != theirs for ours, theirs, step in axes):
        rules.invalid(f"pred has shape {index.shape}, and on_true_tile {data.shape}")

    def emit(dst: Tile, box: Box) -> None:
        nisa.affine_select(
            dst, on_true_tile=in_sbuf(data._read(box)), on_false_value=on_false_value, cmp_op=test,
            **pattern_of(index, box, data.shape),
        )  # fmt: skip

    return compute(emit, data.shape, data._dtype, dtype, mask, reaches=("sbuf",))


def range_select(
    *,
    on_true_tile: Any,
    comp_op0: Any,
    comp_op1: Any,
    bound0: Any,
    bound1: Any,
    reduce_cmd: enums.reduce_cmd = enums.reduce_cmd.idle,
    reduce_res: Any = None,
    reduce_op: Any = np.max,
    range_start: int = 0,
    on_false_value: float = fp32.min,
    mask: Any = None,
    dtype: Any = None,
    **hints: Any,
) -> View:
    """Keep the elements whose position, counted from `range_start`, passes both comparisons."""
    data = tile_of(on_true_tile, "on_true_tile")
    bounds = column_of(bound0, "bound0", data), column_of(bound1, "bound1", data)
    greatest = column_of(reduce_res, "reduce_res", data)

    def emit(dst: Tile, box: Box) -> None:
        nisa.range_select(
            dst, data._read(box), comp_op0, comp_op1,
            *(read_column(bound, box, as_float32=False) for bound in bounds),
            reduce_cmd, write_column(greatest, box), operator_of(reduce_op),
            range_start + (box[-1].start if box else 0), on_false_value,
        )  # fmt: skip

    along = summed_axes(data.shape, mask, greatest, reduce_cmd)
    return compute(emit, data.shape, data._dtype, dtype, mask, along=along)


def select_reduce(
    *,
    dst: Any,
    predicate: Any,
    on_true: Any,
    on_false: Any,
    reduce_res: Any = None,
    reduce_cmd: enums.reduce_cmd = enums.reduce_cmd.idle,
    reduce_op: Any = np.max,
    reverse_pred: bool = False,
    mask: Any = None,
    dtype: Any = None,
    **hints: Any,
) -> None:
    """Write `on_true` where `predicate` is not zero, else `on_false`, a number or a (P, 1) tile."""
    dst, chosen, data = alike(
        tile_of(dst, "dst"), tile_of(predicate, "predicate"), tile_of(on_true, "on_true")
    )
    other, greatest = column_of(on_false, "on_false", dst), column_of(reduce_res, "reduce_res", dst)
    flushed_program()
    along = summed_axes(dst.shape, mask, greatest, reduce_cmd)
    for box in in_turn(dst, boxes_of(mask, dst.shape, along)):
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
    **hints: Any,
) -> None:
    """Copy `src`, a tile or a number, where `predicate` is not zero. The rest of `dst` stays."""
    sources = () if is_number(src) else (tile_of(src, "src"),)
    dst, chosen, *whole = alike(tile_of(dst, "dst"), tile_of(predicate, "predicate"), *sources)
    flushed_program()
    for box in in_turn(dst, boxes_of(mask, dst.shape)):
        flags, value = read_pair(chosen, whole[0], box) if whole else (chosen._read(box), src)
        if whole:
            value = in_dtype(value, dst._dtype)
        nisa.tensor_copy_predicated(dst._update(box), value, flags, reverse_pred)
