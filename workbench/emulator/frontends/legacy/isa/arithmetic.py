"""Instructions that compute. Like most of the legacy `nisa`, each returns its result."""

from __future__ import annotations

import math
from typing import Any

from workbench.core.platform import capabilities
from workbench.core.values import dtypes
from workbench.core.values.dtypes import DType
from workbench.emulator.frontends.legacy.grid import current_program
from workbench.emulator.frontends.legacy.tensors import indices, operands
from workbench.emulator.frontends.legacy.tensors.results import Operation, compute, hold
from workbench.emulator.frontends.legacy.tensors.view import View, machine_dtype
from workbench.emulator.frontends.nki.lowering import (
    converted,
    fill,
    in_dtype,
    in_sbuf,
    is_number,
    new_tile,
    nisa,
)
from workbench.emulator.machine import objects
from workbench.emulator.machine.cores import OPERAND, current_core, report, stop
from workbench.emulator.machine.memory import Tensor as Tile
from workbench.emulator.numerics.operators import OPERATORS, name_of
from workbench.emulator.rules.placement import GPSIMD_GROUP

__all__ = [
    "activation", "activation_reduce", "dropout", "local_gather", "nc_matmul", "nc_transpose",
    "sequence_bounds", "tensor_partition_reduce", "tensor_reduce", "tensor_scalar", "tensor_tensor",
]  # fmt: skip

ANY_ENGINE = objects.engine.unknown


def is_bitvec(op: Any) -> bool:
    operator = OPERATORS.get(name_of(op))
    return operator is not None and operator.bitvec


def reach_of(engine: Any, *ops: Any) -> tuple[str, ...]:
    """GpSimd cannot write to PSUM."""
    on_gpsimd = engine is objects.engine.gpsimd or any(
        name_of(op) in ("power", "rsqrt") for op in ops
    )
    return ("sbuf",) if on_gpsimd else ("sbuf", "psum")


def activation(
    op: Any,
    data: Any,
    *,
    bias: Any = None,
    scale: Any = 1.0,
    reduce_op: Any = None,
    reduce_res: Any = None,
    reduce_cmd: objects.reduce_cmd = objects.reduce_cmd.idle,
    mask: Any = None,
    dtype: Any = None,
) -> View:
    """`op(data * scale + bias)` on the Scalar engine, which can also sum the results."""
    data = operands.tile_of(data, "data")
    bias, scale = operands.column_of(bias, "bias", data), operands.column_of(scale, "scale", data)
    total = operands.column_of(reduce_res, "reduce_res", data)
    if bias is None:
        current_program().if_placing("legacy-allocated-without-bias", f"{name_of(op)} has no bias")
    elif isinstance(bias, View) and bias._dtype.is_integer:
        report("legacy-activation-operand", f"bias is {bias._dtype}")
    if isinstance(scale, View) and scale._dtype is not dtypes.float32:
        report("legacy-activation-operand", f"scale is {scale._dtype}")

    def emit(dst: Tile, box: indices.Box) -> None:
        offset = operands.read_column(bias, box, as_float32=False)
        if is_number(offset) and not capabilities.SCALAR_BIAS.on(current_core().target):
            offset = new_tile((dst.shape[0], 1), dtypes.float32)
            fill(offset, bias)
        nisa.activation(
            dst, op, data._read(box), offset, operands.read_column(scale, box),
            operands.operator_of(reduce_op), operands.write_column(total, box), reduce_cmd,
        )  # fmt: skip

    along = operands.summed_axes(data.shape, mask, total, reduce_cmd)
    return compute(emit, data.shape, data._dtype, dtype, mask, along=along)


def activation_reduce(
    op: Any,
    data: Any,
    *,
    reduce_op: Any,
    reduce_res: Any,
    bias: Any = None,
    scale: Any = 1.0,
    mask: Any = None,
    dtype: Any = None,
) -> View:
    """`activation`, with the sum of each partition's results in `reduce_res`."""
    return activation(
        op, data, bias=bias, scale=scale, reduce_op=reduce_op, reduce_res=reduce_res,
        reduce_cmd=objects.reduce_cmd.reset_reduce, mask=mask, dtype=dtype,
    )  # fmt: skip


def tensor_tensor(
    data1: Any,
    data2: Any,
    op: Any,
    *,
    dtype: Any = None,
    mask: Any = None,
    engine: objects.engine = ANY_ENGINE,
) -> View:
    """`data1 <op> data2`, in their promoted dtype."""
    given = operands.tile_of(data1, "data1"), operands.tile_of(data2, "data2")
    left, right = operands.alike(*given)
    op, reaches = operands.operator_of(op), reach_of(engine, op)

    def emit(dst: Tile, box: indices.Box) -> None:
        pair: Any = operands.read_pair(left, right, box)
        if "psum" not in reaches:
            pair = map(in_sbuf, pair)
        if is_bitvec(op):
            pair = [operands.as_bits(tile, dst.dtype) for tile in pair]
        nisa.tensor_tensor(dst, *pair, op, engine)

    if is_bitvec(op):
        return _on_bits(emit, left.shape, _bits_dtype(op, left, right), dtype, mask, reaches)
    return compute(
        emit, left.shape, operands.dtype_of(left, right), dtype, mask, reaches=reaches,
        accumulators=given if name_of(op) in operands.ACCUMULATING else (),
    )  # fmt: skip


def _bits_dtype(op: Any, left: View, right: View) -> DType:
    """The promoted dtype, but never a float in the place of two integers."""
    if left._dtype is not right._dtype and not (left._dtype.is_integer and right._dtype.is_integer):
        stop(OPERAND, f"{name_of(op)} takes integers, not {left._dtype} and {right._dtype}")
    promoted = operands.dtype_of(left, right)
    if promoted.is_integer or left._dtype is right._dtype:
        return promoted
    shifts_signed = name_of(op).endswith("_shift") and left._dtype.storage.kind == "i"
    return dtypes.int32 if shifts_signed else dtypes.uint32


def _on_bits(
    emit: Any, shape: indices.Shape, natural: DType, dtype: Any, mask: Any, reaches: tuple[str, ...]
) -> View:
    """A bit operator converts nothing, so a narrower or a float result takes a copy after it."""
    asked = natural if dtype is None else machine_dtype(dtype)
    holds = asked.is_integer and natural.is_integer and asked.itemsize >= natural.itemsize
    own = asked if holds else natural
    bits = compute(emit, shape, own, None, mask, reaches=reaches, converts=False)
    if own is asked:
        return bits
    return compute(lambda dst, box: nisa.tensor_copy(dst, bits._read(box)), shape, own, dtype, mask)


def tensor_scalar(
    data: Any,
    op0: Any,
    operand0: Any,
    reverse0: bool = False,
    op1: Any = None,
    operand1: Any = None,
    reverse1: bool = False,
    *,
    dtype: Any = None,
    mask: Any = None,
    engine: objects.engine = ANY_ENGINE,
) -> View:
    """`(data <op0> operand0) <op1> operand1`, each operand a number or a (P, 1) tile."""
    data, op0, op1 = (
        operands.tile_of(data, "data"),
        operands.operator_of(op0),
        operands.operator_of(op1),
    )
    first, second = (
        operands.column_of(operand0, "operand0", data),
        operands.column_of(operand1, "operand1", data),
    )
    bitvec, reaches = is_bitvec(op0), reach_of(engine, op0, op1)

    def emit(dst: Tile, box: indices.Box) -> None:
        tile = data._read(box) if "psum" in reaches else in_sbuf(data._read(box))
        if bitvec:
            tile = operands.as_bits(tile, dst.dtype)
        nisa.tensor_scalar(
            dst, tile, op0, operands.read_column(first, box, not bitvec), reverse0,
            op1, operands.read_column(second, box, not bitvec), reverse1, engine,
        )  # fmt: skip

    if bitvec:
        return _on_bits(emit, data.shape, data._dtype, dtype, mask, reaches)
    reduces = op1 is None and name_of(op0) in operands.ACCUMULATING
    return compute(
        emit, data.shape, data._dtype, dtype, mask, reaches=reaches,
        accumulators=(data, first) if reduces else (),
    )  # fmt: skip


def dropout(data: Any, prob: Any, *, mask: Any = None, dtype: Any = None) -> View:
    """`data` with each element zeroed with probability `prob`. The rest are not scaled."""
    data = operands.tile_of(data, "data")
    rate = operands.column_of(prob, "prob", data, across_partitions=True)

    def emit(dst: Tile, box: indices.Box) -> None:
        nisa.dropout(dst, in_dtype(data._read(box), dst.dtype), operands.read_column(rate, box))

    return compute(emit, data.shape, data._dtype, dtype, mask)


def free_axes(data: View, axis: Any) -> list[int]:
    rank = len(data.shape)
    given = list(axis) if isinstance(axis, tuple | list | range) else [axis]
    if not given or not all(
        isinstance(a, indices.INTEGERS) and -rank < a < rank and a for a in given
    ):
        advice = "Across partitions use nisa.tensor_partition_reduce"
        stop(OPERAND, f"axis must name free dimensions of {data.shape}, not {axis!r}. {advice}")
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
) -> View:
    """Reduce free axes on the Vector engine."""
    data, op = operands.tile_of(data, "data"), operands.operator_of(op)
    axes = free_axes(data, axis)
    kept = [dim for dim in range(len(data.shape)) if dim not in axes]
    order = [*kept, *axes]
    moved = data if order == sorted(order) else data._permuted(order)

    def place(box: Any) -> tuple[range, ...]:
        parts = [range(1) if dim in axes else part for dim, part in enumerate(box)]
        if keepdims:
            return tuple(parts)
        return tuple(parts[dim] for dim in kept) if len(kept) > 1 else (parts[0], range(1))

    def emit(dst: Tile, box: indices.Box) -> None:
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


def tensor_partition_reduce(op: Any, data: Any, *, mask: Any = None, dtype: Any = None) -> View:
    """Reduce across partitions, into one, on GpSimd."""
    data, op = operands.tile_of(data, "data"), operands.operator_of(op)

    def emit(dst: Tile, box: indices.Box) -> None:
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
    data, index = operands.tile_of(src_buffer, "src_buffer"), operands.tile_of(index, "index")
    operands.expect_rows_from_their_start(mask, data)
    columns = math.prod(index.shape[1:])
    count = columns * GPSIMD_GROUP if num_valid_indices is None else num_valid_indices
    free = (columns, GPSIMD_GROUP) if count == columns * GPSIMD_GROUP else (count,)
    shape = (data.shape[0], *free, *[num_elem_per_idx] * (num_elem_per_idx > 1))

    def emit(dst: Tile, box: indices.Box) -> None:
        tile, places = in_sbuf(data._read(box)), index._read(operands.whole_rows(index, box))
        nisa.local_gather(dst, tile, places, num_elem_per_idx, count)

    return compute(
        emit, shape, data._dtype, None, mask, data.shape, indices.free_axes_of(data.shape),
        place=lambda box: (box[0], *map(range, shape[1:])), reaches=("sbuf",), converts=False,
    )  # fmt: skip


def sequence_bounds(*, segment_ids: Any, dtype: Any = None) -> View:
    """Where each element's run of equal ids starts and ends."""
    ids = operands.tile_of(segment_ids, "segment_ids")
    return compute(
        lambda dst, _: nisa.sequence_bounds(dst, in_sbuf(ids._read())),
        (ids.shape[0], 2, *ids.shape[1:]), ids._dtype, dtype, None,
        reaches=("sbuf",), converts=False,
    )  # fmt: skip


_PERF_MODES = {
    "": objects.matmul_perf_mode.none,
    "double_row_gen3": objects.matmul_perf_mode.double_row,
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
) -> View:
    """`stationary.T @ moving`, in PSUM. An operand may carry a mask of its own: `x[i < n]`."""
    left, right = operands.tile_of(stationary, "stationary"), operands.tile_of(moving, "moving")
    if (mode := _PERF_MODES.get(perf_mode or "")) is None:
        stop(OPERAND, f"perf_mode must be 'double_row_gen3' or left out, not {perf_mode!r}")
    if left.shape[0] != right.shape[0]:
        problem = f"stationary has shape {left.shape} and moving {right.shape}"
        stop(OPERAND, f"{problem}. The contraction runs along the partitions, so they need as many")
    first_free = 2 if perf_mode else 1
    shape = (math.prod(left.shape[first_free:]), *(right.shape[first_free:] or (1,)))
    boxes = _masked_operands(left, right, stationary._mask, moving._mask, mask)

    def emit(dst: Tile, box: Any, accumulate: bool | None = False) -> None:
        tiles = [
            _for_tensor_engine(left, box and box[0]),
            _for_tensor_engine(right, box and box[1]),
        ]
        wide = dtypes.WIDE_FLOATS
        if not is_transpose and (tiles[0].dtype in wide) != (tiles[1].dtype in wide):
            tiles = [t if t.dtype in wide else converted(t, dtypes.float32) for t in tiles]
        nisa.nc_matmul(
            dst, *tiles, is_stationary_onezero, is_moving_onezero, is_transpose, accumulate,
            tile_position, tile_size, mode,
        )  # fmt: skip

    def place(box: Any) -> indices.Box:
        rows = box[0][first_free:]
        if len(rows) > 1 and math.prod(map(len, rows)) != shape[0]:
            stop("not-emulated", "a mask cuts a stationary operand of several free dimensions")
        return (rows[0] if len(rows) == 1 else range(shape[0]), *box[1][first_free:])

    keeps_dtype = is_transpose and capabilities.TRANSPOSE_MODE.on(current_core().target)
    return hold(
        Operation(
            emit, shape, left._dtype if keeps_dtype else dtypes.float32, boxes, converts=False,
            reaches=("psum",), place=place, repeats_from=(left, right),
            on_tensor_engine="transpose" if is_transpose else "matmul",
        )
    )  # fmt: skip


def _for_tensor_engine(view: View, box: indices.Box) -> Tile:
    """In SBUF, in the dtype that the kernel sees. PSUM may hold it as float32."""
    tile = view._read(box)
    return converted(tile, view._dtype) if tile._space == "psum" else tile


def _masked_operands(left: View, right: View, left_mask: Any, right_mask: Any, mask: Any) -> Any:
    """A pair of boxes, one of each operand, for each instruction."""
    if left_mask is None and right_mask is None and not isinstance(mask, indices.Mask):
        return indices.boxes_of(mask, ())
    masks = [True if own is None else own for own in (left_mask, right_mask)]
    if not isinstance(mask, indices.Mask):
        masks[0] = masks[0] if indices.boxes_of(mask, ()) else False
    for index, test in mask.tests if isinstance(mask, indices.Mask) else ():
        # The call's own mask does not say whose free axis it means. The index's size mostly does.
        free = [(axis, index.shape[axis]) for axis, step in enumerate(index.steps) if axis and step]
        fits = [all(x.shape[axis : axis + 1] == (n,) for axis, n in free) for x in (left, right)]
        for at in (0, 1):
            if fits[at] or not any(fits):
                masks[at] = indices.Mask(((index, test),)) & masks[at]
    lefts, rights = indices.boxes_of(masks[0], left.shape), indices.boxes_of(masks[1], right.shape)
    if lefts is indices.WHOLE and rights is indices.WHOLE:
        return indices.WHOLE
    if not (lefts and rights):
        return ()
    if len(lefts) > 1 or len(rights) > 1:
        stop("not-emulated", "a matmul's masks must leave one rectangle of each operand")
    a, b = indices.spelt_out(lefts[0], left.shape), indices.spelt_out(rights[0], right.shape)
    depth = range(max(a[0].start, b[0].start), min(a[0].stop, b[0].stop))
    return [((depth, *a[1:]), (depth, *b[1:]))] if depth else ()


def nc_transpose(
    data: Any, *, mask: Any = None, dtype: Any = None, engine: objects.engine = ANY_ENGINE
) -> View:
    """Swap the partitions with the flattened free axes: into PSUM, unless on the Vector engine."""
    data = operands.tile_of(data, "data")
    shape = (math.prod(data.shape[1:]), data.shape[0])
    on_vector = engine is objects.engine.vector
    if not on_vector:
        current_program().if_placing("legacy-allocated-transpose", "this needs an identity matrix")

    def emit(dst: Tile, box: indices.Box) -> None:
        tile = data._read(box) if on_vector else _for_tensor_engine(data, box)
        nisa.nc_transpose(dst, tile, engine)

    def place(box: Any) -> indices.Box:
        if len(box) > 2 and math.prod(map(len, box[1:])) != shape[0]:
            stop("not-emulated", "a mask cuts the free dimensions that a transpose flattens")
        return (box[1] if len(box) == 2 else range(shape[0]), box[0])

    result = compute(
        emit, shape, data._dtype, None, mask, data.shape, place=place, converts=False,
        reaches=("sbuf", "psum") if on_vector else ("psum",),
        on_tensor_engine="" if on_vector else "transpose",
        repeats_from=() if on_vector else (data,),
    )  # fmt: skip
    if dtype is None or machine_dtype(dtype) is data._dtype:
        return result
    boxes = [box and place(box) for box in indices.boxes_of(mask, data.shape)]

    def convert(dst: Tile, box: indices.Box) -> None:
        nisa.tensor_copy(dst, result._read(box))

    return hold(Operation(convert, shape, data._dtype, boxes), dtype)
