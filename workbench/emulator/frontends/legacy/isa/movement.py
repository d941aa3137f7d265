"""Copies, by DMA and on chip."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from workbench.emulator.frontends.legacy import rules
from workbench.emulator.frontends.legacy.isa.arithmetic import ANY_ENGINE, reach_of
from workbench.emulator.frontends.legacy.kernel_state import flushed_program
from workbench.emulator.frontends.legacy.tensors.boxes import Box, boxes_of, sliced
from workbench.emulator.frontends.legacy.tensors.copies import in_turn, paired, parts_of
from workbench.emulator.frontends.legacy.tensors.operands import operator_of, tile_of
from workbench.emulator.frontends.legacy.tensors.results import Operation, compute, hold
from workbench.emulator.frontends.legacy.tensors.view import View
from workbench.emulator.frontends.nki.lowering import in_dtype, new_tile, nisa
from workbench.emulator.machine import enums
from workbench.emulator.machine.cores import report
from workbench.emulator.machine.layout import TRANSPOSE_AXES
from workbench.emulator.machine.memory import Tensor as Tile

__all__ = [
    "builtin_custom_op",
    "dma_copy",
    "dma_transpose",
    "nc_stream_shuffle",
    "tensor_copy",
    "tensor_copy_dynamic_dst",
    "tensor_copy_dynamic_src",
]


def copying(
    instruction: Any,
    src: View,
    dtype: Any,
    mask: Any,
    reaches: tuple[str, ...],
    skips: bool = False,
) -> View:
    """Hold a copy of `src`, which may take several instructions to walk."""
    operation = Operation.asked(
        lambda dst, box: instruction(dst, src._read(box)),
        src.shape,
        src._dtype,
        dtype,
        sliced(boxes_of(mask, src.shape), src.shape, src._axes_of_many_instructions()),
        reaches=reaches,
        skips=skips,
    )
    if skips:
        operation.repeats_from = (src, src._gather.index) if src._gather else (src,)
    operation.rounds &= operation.dtype is not src._dtype
    return hold(operation)


def tensor_copy(
    src: Any,
    *,
    mask: Any = None,
    dtype: Any = None,
    engine: enums.engine = ANY_ENGINE,
    **hints: Any,
) -> View:
    """A copy of a tile."""

    def instruction(dst: Tile, tile: Tile) -> None:
        nisa.tensor_copy(dst, tile, engine)

    return copying(instruction, tile_of(src, "src"), dtype, mask, reach_of(engine))


tensor_copy_dynamic_src = tensor_copy  # any view may have a tile's value as its offset


def tensor_copy_dynamic_dst(
    *,
    dst: Any,
    src: Any,
    mask: Any = None,
    dtype: Any = None,
    engine: enums.engine = ANY_ENGINE,
    **hints: Any,
) -> None:
    """Copy a tile to a view whose offset is the value of a tile."""
    dst, src = paired(tile_of(dst, "dst"), tile_of(src, "src"), mask)
    flushed_program()
    for box in in_turn(dst, parts_of(dst, src, boxes_of(mask, dst.shape))):
        tile = src._read(box)
        nisa.tensor_copy(dst._write(box), tile, engine)


def dma_copy(
    *,
    dst: Any,
    src: Any,
    mask: Any = None,
    dst_rmw_op: Any = None,
    oob_mode: enums.oob_mode = enums.oob_mode.error,
    dge_mode: enums.dge_mode = enums.dge_mode.unknown,
    **hints: Any,
) -> None:
    """Copy between HBM and SBUF. With `dst_rmw_op=np.add`, add to `dst` instead."""
    dst, src = paired(tile_of(dst, "dst"), tile_of(src, "src"), mask)
    program = flushed_program()
    keeps_some = oob_mode is enums.oob_mode.skip
    for box in in_turn(dst, parts_of(dst, src, boxes_of(mask, dst.shape))):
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
    dge_mode: enums.dge_mode = enums.dge_mode.unknown,
    **hints: Any,
) -> View:
    """A copy in SBUF with the first and last dimensions exchanged. A mask is over `src`."""
    src = tile_of(src, "src")
    order = TRANSPOSE_AXES.get(len(src.shape))
    if order is None:
        rules.invalid(f"src must have 2 to 4 dimensions, not shape {src.shape}")
    if src._gather is not None:
        report(rules.INDIRECT_OPERAND, "src is indexed by a tile")

    def emit(dst: Tile, box: Box) -> None:
        tile = src._read(box)
        direct = dst.dtype is tile.dtype and dst.ndim == tile.ndim
        moved = dst if direct else new_tile(tuple(tile.shape[axis] for axis in order), tile.dtype)
        nisa.dma_transpose(moved, tile, axes, dge_mode=dge_mode)
        if not direct:
            nisa.tensor_copy(dst, moved)

    return compute(
        emit, tuple(src.shape[axis] for axis in order), src._dtype, dtype, mask, src.shape,
        place=lambda box: tuple(box[axis] for axis in order), reaches=("sbuf",),
    )  # fmt: skip


def nc_stream_shuffle(
    src: Any,
    dst: Any,
    shuffle_mask: Sequence[int],
    *,
    dtype: Any = None,
    mask: Any = None,
    **hints: Any,
) -> None:
    """In each 32 partitions, partition i comes from `shuffle_mask[i]`. A mask is over `dst`."""
    src, dst = tile_of(src, "src"), tile_of(dst, "dst")
    flushed_program()
    for box in boxes_of(mask, dst.shape):
        if box and (box[0].start or src.shape[1:] != dst.shape[1:]):
            rules.not_emulated(
                "a masked shuffle must start at partition 0, and keep the free shape"
            )
        tile = in_dtype(src._read(box and (range(src.shape[0]), *box[1:])), dst._dtype)
        nisa.nc_stream_shuffle(dst._update(box), tile, list(shuffle_mask))


def builtin_custom_op(function_name: str, *args: Any, **kwargs: Any) -> None:
    """Call compiled GpSimd code, which only a device can run."""
    rules.not_emulated(f"builtin_custom_op runs {function_name!r}, which is compiled GpSimd code")
