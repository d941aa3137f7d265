"""Matrix products and transposes."""

from __future__ import annotations

import math
from typing import Any

from workbench.core.platform import capabilities
from workbench.core.values import dtypes
from workbench.emulator.frontends.legacy import rules
from workbench.emulator.frontends.legacy.isa.arithmetic import ANY_ENGINE
from workbench.emulator.frontends.legacy.kernel_state import current_program
from workbench.emulator.frontends.legacy.tensors.boxes import WHOLE, Box, boxes_of, spelt_out
from workbench.emulator.frontends.legacy.tensors.indices import Mask
from workbench.emulator.frontends.legacy.tensors.operands import tile_of
from workbench.emulator.frontends.legacy.tensors.promotion import machine_dtype
from workbench.emulator.frontends.legacy.tensors.results import Operation, compute, hold
from workbench.emulator.frontends.legacy.tensors.view import View
from workbench.emulator.frontends.nki.lowering import converted, in_sbuf, nisa
from workbench.emulator.machine import enums
from workbench.emulator.machine.cores import current_core
from workbench.emulator.machine.memory import Tensor as Tile

__all__ = ["nc_matmul", "nc_transpose"]

_PERF_MODES = {
    "": enums.matmul_perf_mode.none,
    "double_row_gen3": enums.matmul_perf_mode.double_row,
}


def nc_matmul(
    stationary: Any,
    moving: Any,
    *,
    is_stationary_onezero: bool = False,
    is_moving_onezero: bool = False,
    is_transpose: bool = False,
    tile_position: tuple[int, ...] = (),
    tile_size: tuple[int, ...] = (),
    mask: Any = None,
    perf_mode: str | None = "",
    **hints: Any,
) -> View:
    """`stationary.T @ moving`, in PSUM. An operand may carry a mask of its own: `x[i < n]`."""
    left, right = tile_of(stationary, "stationary"), tile_of(moving, "moving")
    if (mode := _PERF_MODES.get(perf_mode or "")) is None:
        rules.invalid(f"perf_mode must be 'double_row_gen3' or left out, not {perf_mode!r}")
    if left.shape[0] != right.shape[0]:
        problem = f"stationary has shape {left.shape} and moving {right.shape}"
        rules.invalid(f"{problem}. The contraction runs along the partitions, so they need as many")
    first_free = 2 if perf_mode else 1
    shape = (math.prod(left.shape[first_free:]), *(right.shape[first_free:] or (1,)))
    boxes = _masked_operands(left, right, stationary._mask, moving._mask, mask)

    def emit(dst: Tile, box: Any, accumulate: bool | None = False) -> None:
        tiles = [in_sbuf(left._read(box and box[0])), in_sbuf(right._read(box and box[1]))]
        wide = dtypes.WIDE_FLOATS
        if not is_transpose and (tiles[0].dtype in wide) != (tiles[1].dtype in wide):
            tiles = [t if t.dtype in wide else converted(t, dtypes.float32) for t in tiles]
        nisa.nc_matmul(
            dst, *tiles, is_stationary_onezero, is_moving_onezero, is_transpose, accumulate,
            tile_position, tile_size, mode,
        )  # fmt: skip

    def place(box: Any) -> Box:
        rows = box[0][first_free:]
        if len(rows) > 1 and math.prod(map(len, rows)) != shape[0]:
            rules.not_emulated("a mask cuts a stationary operand of several free dimensions")
        return (rows[0] if len(rows) == 1 else range(shape[0]), *box[1][first_free:])

    keeps_dtype = is_transpose and capabilities.TRANSPOSE_MODE.on(current_core().target)
    return hold(
        Operation(
            emit, shape, left._dtype if keeps_dtype else dtypes.float32, boxes, converts=False,
            reaches=("psum",), place=place, repeats_from=(left, right),
            on_tensor_engine="transpose" if is_transpose else "matmul",
        )
    )  # fmt: skip


def _masked_operands(left: View, right: View, left_mask: Any, right_mask: Any, mask: Any) -> Any:
    """A pair of boxes, one of each operand, for each instruction."""
    if left_mask is None and right_mask is None and not isinstance(mask, Mask):
        return boxes_of(mask, ())
    masks = [True if own is None else own for own in (left_mask, right_mask)]
    if not isinstance(mask, Mask):
        masks[0] = masks[0] if boxes_of(mask, ()) else False
    for index, test in mask.tests if isinstance(mask, Mask) else ():
        # The call's own mask does not say whose free axis it means. The index's size mostly does.
        free = [(axis, index.shape[axis]) for axis, step in enumerate(index.steps) if axis and step]
        fits = [all(x.shape[axis : axis + 1] == (n,) for axis, n in free) for x in (left, right)]
        for at in (0, 1):
            if fits[at] or not any(fits):
                masks[at] = Mask(((index, test),)) & masks[at]
    lefts, rights = boxes_of(masks[0], left.shape), boxes_of(masks[1], right.shape)
    if lefts is WHOLE and rights is WHOLE:
        return WHOLE
    if not (lefts and rights):
        return ()
    if len(lefts) > 1 or len(rights) > 1:
        rules.not_emulated("a matmul's masks must leave one rectangle of each operand")
    a, b = spelt_out(lefts[0], left.shape), spelt_out(rights[0], right.shape)
    depth = range(max(a[0].start, b[0].start), min(a[0].stop, b[0].stop))
    return [((depth, *a[1:]), (depth, *b[1:]))] if depth else ()


def nc_transpose(
    data: Any,
    *,
    mask: Any = None,
    dtype: Any = None,
    engine: enums.engine = ANY_ENGINE,
    **hints: Any,
) -> View:
    """Swap the partitions with the flattened free axes: into PSUM, unless on the Vector engine."""
    data = tile_of(data, "data")
    shape = (math.prod(data.shape[1:]), data.shape[0])
    on_vector = engine is enums.engine.vector
    if not on_vector:
        current_program().if_placing(rules.ALLOCATED_TRANSPOSE, "this needs an identity matrix")

    def emit(dst: Tile, box: Box) -> None:
        tile = data._read(box)
        nisa.nc_transpose(dst, tile if on_vector else in_sbuf(tile), engine)

    def place(box: Any) -> Box:
        if len(box) > 2 and math.prod(map(len, box[1:])) != shape[0]:
            rules.not_emulated("a mask cuts the free dimensions that a transpose flattens")
        return (box[1] if len(box) == 2 else range(shape[0]), box[0])

    result = compute(
        emit, shape, data._dtype, None, mask, data.shape, place=place, converts=False,
        reaches=("sbuf", "psum") if on_vector else ("psum",),
        on_tensor_engine="" if on_vector else "transpose",
        repeats_from=() if on_vector else (data,),
    )  # fmt: skip
    if dtype is None or machine_dtype(dtype) is data._dtype:
        return result
    boxes = [box and place(box) for box in boxes_of(mask, data.shape)]

    def convert(dst: Tile, box: Box) -> None:
        nisa.tensor_copy(dst, result._read(box))

    return hold(Operation.asked(convert, shape, data._dtype, dtype, boxes))
