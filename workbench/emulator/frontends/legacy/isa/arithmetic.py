"""Elementwise instructions. Like most of the legacy `nisa`, each returns its result."""

from __future__ import annotations

from typing import Any

from workbench.core.platform import capabilities
from workbench.core.values import dtypes
from workbench.core.values.dtypes import DType
from workbench.emulator.frontends.legacy import rules
from workbench.emulator.frontends.legacy.kernel_state import current_program
from workbench.emulator.frontends.legacy.tensors.boxes import Box
from workbench.emulator.frontends.legacy.tensors.indices import Shape
from workbench.emulator.frontends.legacy.tensors.operands import (
    ACCUMULATING,
    alike,
    as_bits,
    column_of,
    dtype_of,
    operator_of,
    read_column,
    read_pair,
    summed_axes,
    tile_of,
    write_column,
)
from workbench.emulator.frontends.legacy.tensors.promotion import machine_dtype
from workbench.emulator.frontends.legacy.tensors.results import compute
from workbench.emulator.frontends.legacy.tensors.view import View
from workbench.emulator.frontends.nki.lowering import (
    fill,
    in_dtype,
    in_sbuf,
    is_number,
    new_tile,
    nisa,
)
from workbench.emulator.machine import enums
from workbench.emulator.machine.cores import current_core, report
from workbench.emulator.machine.memory import Tensor as Tile
from workbench.emulator.numerics.operators import OPERATORS, name_of

__all__ = ["activation", "activation_reduce", "dropout", "tensor_scalar", "tensor_tensor"]

ANY_ENGINE = enums.engine.unknown


def is_bitvec(op: Any) -> bool:
    operator = OPERATORS.get(name_of(op))
    return operator is not None and operator.bitvec


def reach_of(engine: Any, *ops: Any) -> tuple[str, ...]:
    """GpSimd cannot write to PSUM."""
    on_gpsimd = engine is enums.engine.gpsimd or any(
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
    reduce_cmd: enums.reduce_cmd = enums.reduce_cmd.idle,
    mask: Any = None,
    dtype: Any = None,
    **hints: Any,
) -> View:
    """`op(data * scale + bias)` on the Scalar engine, which can also sum the results."""
    data = tile_of(data, "data")
    bias, scale = column_of(bias, "bias", data), column_of(scale, "scale", data)
    total = column_of(reduce_res, "reduce_res", data)
    if bias is None:
        current_program().if_placing(rules.ALLOCATED_WITHOUT_BIAS, f"{name_of(op)} has no bias")
    elif isinstance(bias, View) and bias._dtype.is_integer:
        report(rules.ACTIVATION_OPERAND, f"bias is {bias._dtype}")
    if isinstance(scale, View) and scale._dtype is not dtypes.float32:
        report(rules.ACTIVATION_OPERAND, f"scale is {scale._dtype}")

    def emit(dst: Tile, box: Box) -> None:
        offset = read_column(bias, box, as_float32=False)
        if is_number(offset) and not capabilities.SCALAR_BIAS.on(current_core().target):
            offset = new_tile((dst.shape[0], 1), dtypes.float32)
            fill(offset, bias)
        nisa.activation(
            dst, op, data._read(box), offset, read_column(scale, box),
            operator_of(reduce_op), write_column(total, box), reduce_cmd,
        )  # fmt: skip

    along = summed_axes(data.shape, mask, total, reduce_cmd)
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
    **hints: Any,
) -> View:
    """`activation`, with the sum of each partition's results in `reduce_res`."""
    return activation(
        op, data, bias=bias, scale=scale, reduce_op=reduce_op, reduce_res=reduce_res,
        reduce_cmd=enums.reduce_cmd.reset_reduce, mask=mask, dtype=dtype,
    )  # fmt: skip


def tensor_tensor(
    data1: Any,
    data2: Any,
    op: Any,
    *,
    dtype: Any = None,
    mask: Any = None,
    engine: enums.engine = ANY_ENGINE,
    **hints: Any,
) -> View:
    """`data1 <op> data2`, in their promoted dtype."""
    given = tile_of(data1, "data1"), tile_of(data2, "data2")
    left, right = alike(*given)
    op, reaches = operator_of(op), reach_of(engine, op)

    def emit(dst: Tile, box: Box) -> None:
        pair: Any = read_pair(left, right, box)
        if "psum" not in reaches:
            pair = map(in_sbuf, pair)
        if is_bitvec(op):
            pair = [as_bits(tile, dst.dtype) for tile in pair]
        nisa.tensor_tensor(dst, *pair, op, engine)

    if is_bitvec(op):
        return _on_bits(emit, left.shape, _bits_dtype(op, left, right), dtype, mask, reaches)
    return compute(
        emit, left.shape, dtype_of(left, right), dtype, mask, reaches=reaches,
        accumulators=given if name_of(op) in ACCUMULATING else (),
    )  # fmt: skip


def _bits_dtype(op: Any, left: View, right: View) -> DType:
    """The promoted dtype, but never a float in the place of two integers."""
    if left._dtype is not right._dtype and not (left._dtype.is_integer and right._dtype.is_integer):
        rules.invalid(f"{name_of(op)} takes integers, not {left._dtype} and {right._dtype}")
    promoted = dtype_of(left, right)
    if promoted.is_integer or left._dtype is right._dtype:
        return promoted
    shifts_signed = name_of(op).endswith("_shift") and left._dtype.storage.kind == "i"
    return dtypes.int32 if shifts_signed else dtypes.uint32


def _on_bits(
    emit: Any, shape: Shape, natural: DType, dtype: Any, mask: Any, reaches: tuple[str, ...]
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
    engine: enums.engine = ANY_ENGINE,
    **hints: Any,
) -> View:
    """`(data <op0> operand0) <op1> operand1`, each operand a number or a (P, 1) tile."""
    data, op0, op1 = tile_of(data, "data"), operator_of(op0), operator_of(op1)
    first, second = column_of(operand0, "operand0", data), column_of(operand1, "operand1", data)
    bitvec, reaches = is_bitvec(op0), reach_of(engine, op0, op1)

    def emit(dst: Tile, box: Box) -> None:
        tile = data._read(box) if "psum" in reaches else in_sbuf(data._read(box))
        if bitvec:
            tile = as_bits(tile, dst.dtype)
        nisa.tensor_scalar(
            dst, tile, op0, read_column(first, box, not bitvec), reverse0,
            op1, read_column(second, box, not bitvec), reverse1, engine,
        )  # fmt: skip

    if bitvec:
        return _on_bits(emit, data.shape, data._dtype, dtype, mask, reaches)
    reduces = op1 is None and name_of(op0) in ACCUMULATING
    return compute(
        emit, data.shape, data._dtype, dtype, mask, reaches=reaches,
        accumulators=(data, first) if reduces else (),
    )  # fmt: skip


def dropout(data: Any, prob: Any, *, mask: Any = None, dtype: Any = None, **hints: Any) -> View:
    """`data` with each element zeroed with probability `prob`. The rest are not scaled."""
    data = tile_of(data, "data")
    rate = column_of(prob, "prob", data, across_partitions=True)

    def emit(dst: Tile, box: Box) -> None:
        nisa.dropout(dst, in_dtype(data._read(box), dst.dtype), read_column(rate, box))

    return compute(emit, data.shape, data._dtype, dtype, mask)
