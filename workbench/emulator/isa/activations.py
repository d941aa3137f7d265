"""Activation functions: on the Scalar engine, and trn3's exponential on Vector."""

from __future__ import annotations

import inspect
from typing import Any

import numpy as np

from workbench.core.platform import capabilities
from workbench.core.values import dtypes
from workbench.emulator.isa.reductions import FusedReduction
from workbench.emulator.machine import objects
from workbench.emulator.machine.call import Call
from workbench.emulator.machine.cores import OPERAND, has
from workbench.emulator.machine.memory import Tensor
from workbench.emulator.numerics import arithmetic, casts
from workbench.emulator.numerics.operators import (
    OPERATORS,
    ChainLink,
    activate,
    find_arithmetic,
    find_function,
)
from workbench.emulator.rules.operands import (
    FLOAT32_COLUMN,
    LIKE_DST,
    SBUF,
    Column,
    Tile,
    choose_engine,
    expect_available,
    expect_dtype,
    expect_in,
    takes,
    tiles_among,
)
from workbench.emulator.rules.placement import check_scalar_scatter

_SCALAR_COMMANDS = ("idle", "reset", "reduce", "reset_reduce")
_BIAS_DTYPES = (*dtypes.NARROW_FLOATS, dtypes.float32, *dtypes.INTEGERS)
_ACTIVATE2_PAIRS = (
    ("multiply", "add"),
    ("multiply", "subtract"),
    ("multiply", "bypass"),
    ("add", "bypass"),
    ("subtract", "bypass"),
    ("bypass", "bypass"),
)


_LONGEST_REDUCTION = 16384

_ACTIVATION_OPERANDS: dict[str, Any] = {
    "dst": Tile(),
    "data": LIKE_DST,
    "bias": Column(_BIAS_DTYPES),
    "scale": FLOAT32_COLUMN,
    "reduce_res": Tile(optional=True),
}


@takes(depth=3, **_ACTIVATION_OPERANDS)
def activation(
    call: Call,
    dst: Tensor,
    op: Any,
    data: Tensor,
    bias: float | Tensor | None = None,
    scale: float | Tensor = 1.0,
    reduce_op: Any = None,
    reduce_res: Tensor | None = None,
    reduce_cmd: objects.reduce_cmd = objects.reduce_cmd.idle,
    engine: objects.engine = objects.engine.scalar,
) -> None:
    """`dst = op(data * scale + bias)`, which can also be summed into the engine's registers."""
    function = find_function(call, op)
    chosen = _choose_engine(call, engine, function, dst, data)
    if not capabilities.SCALAR_BIAS.on(call.core.target):
        _check_bias(call, function, bias)
    reducer = find_arithmetic(call, reduce_op or np.add, "reduce_op", ("add",))
    reduction = FusedReduction(call, chosen, dst, reducer, reduce_cmd, _SCALAR_COMMANDS, reduce_res)
    if not reduction.issue(data, bias, scale, ops=(function,)):
        return
    scales = 1.0 if scale is None else arithmetic.read_per_partition(call, scale, dst)
    _run(
        call, dst, data, function, scales, arithmetic.read_per_partition(call, bias, dst), reduction
    )


_activation = inspect.unwrap(activation)  # its body, which takes another instruction's `Call`


@takes(depth=3, **_ACTIVATION_OPERANDS)
def activation_reduce(
    call: Call,
    dst: Tensor,
    op: Any,
    data: Tensor,
    reduce_op: Any,
    reduce_res: Tensor,
    bias: float | Tensor | None = None,
    scale: float | Tensor = 1.0,
) -> None:
    """`activation`, with the sum of each partition's results in `reduce_res`."""
    if (length := data._region.free_size) > _LONGEST_REDUCTION:
        problem = f"data has {length:,} elements in a partition"
        call.broke("long-activation-reduce", f"{problem} and the limit is {_LONGEST_REDUCTION:,}")
    command = objects.reduce_cmd.reset_reduce
    _activation(call, dst, op, data, bias, scale, reduce_op, reduce_res, command)


def _choose_engine(call: Call, engine: Any, function: str, dst: Tensor, data: Tensor) -> str:
    check_scalar_scatter(call, dst)
    if engine is objects.engine.scalar and function != "log1p":
        return "scalar"
    if engine is objects.engine.unknown:
        call.broke(OPERAND, "engine must be nisa.engine.scalar or gpsimd, not unknown")
    allowed = ("gpsimd",) if function == "log1p" else ("scalar", "gpsimd")
    chosen = choose_engine(call, engine, allowed)
    if chosen == "gpsimd":
        if not has(capabilities.TRN2_GPSIMD_ACTIVATION):
            expect_available(call, capabilities.GPSIMD_ACTIVATION, f"{function} on GpSimd")
        expect_in(call, SBUF, dst=dst, data=data)
    return chosen


def _check_bias(call: Call, function: str, bias: Any) -> None:
    """On trn1 copy takes only a constant, reciprocal nothing, and the others only a tile."""
    chip, tile = call.core.target.name, isinstance(bias, Tensor)
    if function == "copy":
        if tile:
            call.broke("copy-tile-bias", f"on {chip} copy takes only a constant as its bias")
            call.broke("copy-drops-bias", f"on {chip} copy may drop a bias tile without a word")
    elif function == "reciprocal" and bias is not None:
        call.broke("reciprocal-bias", f"on {chip} reciprocal takes no bias")
    elif function == "log" and bias is None:
        call.broke(
            "log-without-bias",
            f"on {chip} log without a bias tile gets a scalar bias, which the compiler has been "
            "seen to refuse",
        )
    elif bias is not None and not tile:
        rule = "log-scalar-bias" if function == "log" else "scalar-bias"
        call.broke(rule, f"on {chip} the bias of {function} cannot be the scalar {bias}")


def _run(
    call: Call,
    dst: Tensor,
    data: Tensor,
    function: str,
    scale: Any,
    bias: Any,
    reduction: FusedReduction,
    slope: Any = 0.0,
) -> None:
    values = arithmetic.read_like(call, data, dst)
    only_copies = function == "copy" and reduction.idle
    if only_copies and data.dtype.is_integer and not _as_steps(function, scale, bias):
        call.write(dst, casts.convert(call, values, data.dtype, dst.dtype, bit_exact=False))
        return
    plain = only_copies and np.ndim(scale) == np.ndim(bias) == 0
    if plain and values.dtype == np.uint8 and dst.dtype in (dtypes.float16, dtypes.bfloat16):
        each = arithmetic.fused_multiply_add(np.arange(256, dtype=np.uint8), scale, bias)
        call.write(dst, casts.look_up(casts.from_float32(call, each, dst.dtype), values))
        return
    result = activate(call, function, arithmetic.fused_multiply_add(values, scale, bias), slope)
    held = reduction.run(result)
    if dst.dtype.is_integer and function in ("copy", "abs", "relu", "square"):
        arithmetic.store_checked(call, dst, values, _as_steps(function, scale, bias), [result])
    else:
        casts.store(call, dst, result)
    reduction.read_out(held)


def _as_steps(function: str, scale: Any, bias: Any) -> list[ChainLink]:
    steps = []
    if isinstance(scale, np.ndarray) or scale != 1:
        steps.append(ChainLink(OPERATORS["multiply"], scale))
    if isinstance(bias, np.ndarray) or bias != 0:
        steps.append(ChainLink(OPERATORS["add"], bias))
    return steps if function == "copy" else [*steps, ChainLink(OPERATORS[function], 0)]


@takes(
    needs=capabilities.ACTIVATE2, depth=2, dst=Tile(), data=LIKE_DST, imm0=Column(), imm1=Column(),
    relu_param=Column(), reduce_res=Tile(optional=True),
)  # fmt: skip
def activate2(
    call: Call,
    dst: Tensor,
    op: Any,
    data: Tensor,
    imm0: float | Tensor,
    imm1: float | Tensor,
    op0: Any,
    op1: Any,
    relu_param: float | Tensor = 0.0,
    reverse0: bool = False,
    reverse1: bool = False,
    reduce_op: Any = None,
    reduce_res: Tensor | None = None,
    reduce_cmd: objects.reduce_cmd = objects.reduce_cmd.idle,
    engine: objects.engine = objects.engine.scalar,
) -> None:
    """`dst = op((data <op0> imm0) <op1> imm1)`, which can also be reduced into the registers."""
    function = find_function(call, op)
    chosen = _choose_engine(call, engine, function, dst, data)
    stated = [
        ChainLink(find_arithmetic(call, op0, "op0"), imm0, reverse0),
        ChainLink(find_arithmetic(call, op1, "op1"), imm1, reverse1),
    ]
    pair = _check_activate2_steps(call, *stated)
    if tiles := tiles_among(imm0, imm1, relu_param):
        expect_dtype(call, (tiles[0].dtype,), imm1=imm1, relu_param=relu_param)
    reducers = ("add", "maximum", "minimum", "abs_max", "abs_min")
    reducer = find_arithmetic(call, reduce_op or np.add, "reduce_op", reducers)
    reduction = FusedReduction(call, chosen, dst, reducer, reduce_cmd, _SCALAR_COMMANDS, reduce_res)
    if not reduction.issue(data, imm0, imm1, relu_param, ops=(function, *pair), function=function):
        return
    scale, bias = 1.0, 0.0
    for operator, immediate, reverse in stated:
        operand = casts.to_float32(arithmetic.read_per_partition(call, immediate, dst))
        if operator.name == "multiply":
            scale = operand
        elif operator.name == "subtract":
            scale, bias = (-scale, operand) if reverse else (scale, -operand)
        elif operator.name == "add":
            bias = operand
    slope = casts.to_float32(arithmetic.read_per_partition(call, relu_param, dst))
    _run(call, dst, data, function, scale, bias, reduction, slope)


def _check_activate2_steps(call: Call, first: ChainLink, second: ChainLink) -> tuple[str, str]:
    pair = (first.operator.name, second.operator.name)
    if pair not in _ACTIVATE2_PAIRS:
        pairs = ", ".join(f"({a}, {b})" for a, b in _ACTIVATE2_PAIRS)
        call.stop(OPERAND, f"(op0, op1) is ({', '.join(pair)}). It takes {pairs}")
    for position, step in enumerate((first, second)):
        if step.reverse and step.operator.name == "bypass":
            call.broke(OPERAND, f"reverse{position} needs op{position}, which is bypass")
    return pair


@takes(
    needs=capabilities.EXPONENTIAL,
    depth=3,
    dst=Tile(dtypes=(*dtypes.FLOATS, *dtypes.NARROW_INTEGERS, dtypes.int32)),
    src=Tile(dtypes=_BIAS_DTYPES, like="dst"),
    max_value=FLOAT32_COLUMN,
    reduce_res=Tile(dtypes=dtypes.FLOATS, optional=True),
    reduce_init=FLOAT32_COLUMN,
)
def exponential(
    call: Call,
    dst: Tensor,
    src: Tensor,
    max_value: float | Tensor = 0.0,
    reduce_res: Tensor | None = None,
    reduce_cmd: objects.reduce_cmd = objects.reduce_cmd.idle,
    reduce_init: float | Tensor = 0.0,
) -> None:
    """`dst = exp(src - max_value)`, which can also be summed into Vector's registers."""
    loads = reduce_cmd is objects.reduce_cmd.load_reduce
    if not loads and (isinstance(reduce_init, Tensor) or reduce_init):
        call.broke(OPERAND, "reduce_init is only for reduce_cmd.load_reduce")
    commands = ("idle", "reset_reduce", "reduce", "load_reduce")
    reduction = FusedReduction(
        call, "vector", dst, OPERATORS["add"], reduce_cmd, commands, reduce_res, reduce_init
    )
    if not reduction.issue(src, max_value, reduce_init, ops=("exp",)):
        return
    shift = ChainLink(OPERATORS["subtract"], arithmetic.read_per_partition(call, max_value, dst))
    result = np.exp(arithmetic.float_stages(arithmetic.read_like(call, src, dst), [shift])[-1])
    held = reduction.run(result)
    casts.store(call, dst, result)
    reduction.read_out(held)
