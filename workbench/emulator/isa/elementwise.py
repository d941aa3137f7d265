"""Elementwise instructions on tiles, constants, or one value for each partition."""

from __future__ import annotations

from typing import Any

import numpy as np

from workbench.core.platform import capabilities
from workbench.core.platform.targets import PARTITIONS
from workbench.core.values import dtypes
from workbench.core.values.dtypes import WORDS
from workbench.emulator.isa.reductions import FusedReduction
from workbench.emulator.machine import objects
from workbench.emulator.machine.call import Call
from workbench.emulator.machine.cores import OPERAND, deprecated, has
from workbench.emulator.machine.memory import Tensor
from workbench.emulator.numerics import arithmetic, casts
from workbench.emulator.numerics.operators import (
    OPERATORS,
    ChainLink,
    Operator,
    expect_operand_for,
    find_arithmetic,
    find_operator,
)
from workbench.emulator.rules.operands import (
    FLOAT32_COLUMN,
    LIKE_DST,
    SBUF,
    Column,
    Tile,
    choose_engine,
    expect_available,
    expect_bitvec,
    expect_dtype,
    expect_float32_column,
    expect_in,
    expect_one_in_sbuf,
    takes,
    tiles_among,
)
from workbench.emulator.rules.placement import check_scalar_scatter, expect_one_base


@takes(depth=3, dst=Tile(), data1=LIKE_DST, data2=LIKE_DST)
def tensor_tensor(
    call: Call,
    dst: Tensor,
    data1: Tensor,
    data2: Tensor,
    op: Any,
    engine: objects.engine = objects.engine.unknown,
) -> None:
    """`dst = data1 <op> data2`. Exact on GpSimd if all are int32 or uint32, else in float32."""
    expect_one_in_sbuf(call, data1=data1, data2=data2)
    if dst.shape[0] < PARTITIONS:
        expect_one_base(call, "unequal-start-partitions", data1=data1, data2=data2)
    operator = find_operator(call, op)
    if operator.unary and operator.name != "bypass":
        call.broke(OPERAND, f"nl.{operator.name} takes one operand. Use tensor_scalar")
    elif operator.since_trn3:
        expect_available(call, capabilities.TRN3_OPERATORS, f"nl.{operator.name}")
    if operator.bitvec:
        expect_bitvec(call, dst, data1=data1, data2=data2)
    words = dst.dtype in WORDS and data1.dtype in WORDS and data2.dtype in WORDS
    if operator.name == "power":
        expect_in(call, SBUF, dst=dst, data1=data1, data2=data2)
        chosen = choose_engine(call, engine, ("gpsimd",))
    elif operator.bitvec:
        chosen = _bitvec_engine(call, engine, "gpsimd")
    elif "psum" in (dst._space, data1._space, data2._space):
        chosen = choose_engine(call, engine, ("vector",))
    else:
        chosen = choose_engine(
            call, engine, ("gpsimd", "vector") if words else ("vector", "gpsimd")
        )
        if chosen == "gpsimd" and not data1.dtype.is_integer:
            problem = f"this chip's GpSimd has no nl.{operator.name} of {data1.dtype}"
            call.broke("gpsimd-floats", problem)
            if operator.name == "equal":
                call.broke("gpsimd-equality", problem)
    if not call.issue(chosen, (data1, data2), (dst,), ops=(operator.name,)):
        return
    left, right = arithmetic.read_like(call, data1, dst), arithmetic.read_like(call, data2, dst)
    if operator.bitvec:
        arithmetic.bit_math(call, dst, left, [ChainLink(operator, right)])
    elif words and chosen == "gpsimd" and operator.integral:
        arithmetic.integer_math(call, dst, left, operator, right)
    else:
        arithmetic.float_math(call, dst, left, [ChainLink(operator, right)])


@takes(
    depth=2, dst=Tile(), data=LIKE_DST, operand0=Column(), operand1=LIKE_DST,
    reduce_res=Tile(optional=True),
)  # fmt: skip
def scalar_tensor_tensor(
    call: Call,
    dst: Tensor,
    data: Tensor,
    op0: Any,
    operand0: float | Tensor,
    op1: Any,
    operand1: Tensor,
    reverse0: bool = False,
    reverse1: bool = False,
    reduce_cmd: objects.reduce_cmd = objects.reduce_cmd.reset_reduce,
    reduce_op: Any = None,
    reduce_res: Tensor | None = None,
) -> None:
    """`dst = (data <op0> operand0) <op1> operand1`, where `operand1` is a whole tile.

    From NKI 0.7 it can also sum each row, and from 0.8 both operators may be bitvec.
    """
    expect_one_in_sbuf(call, data=data, operand1=operand1)
    if dst.shape[0] < PARTITIONS:
        inputs = {"data": data, "operand0": operand0, "operand1": operand1}
        expect_one_base(call, "unequal-start-partitions-of-three", **inputs)
    first, second = find_operator(call, op0, "op0"), find_operator(call, op1, "op1")
    expect_operand_for(call, first, "operand0", operand0)
    if bitvec := _are_bitvec(call, first, second):
        scope, instead = capabilities.BITVEC_SCALAR_TENSOR_TENSOR, "tensor_scalar and tensor_tensor"
        expect_available(call, scope, "a bitvec operator", instead)
        expect_bitvec(call, dst, data=data, operand1=operand1)
        _check_operand(call, "operand0", ChainLink(first, operand0))
    reduction = None
    if reduce_op is not None or reduce_res is not None:
        expect_available(call, capabilities.REDUCING_SCALAR_TENSOR_TENSOR, "a fused sum")
        if bitvec:
            call.stop(OPERAND, "the result of bitvec operators cannot be summed in one instruction")
        adds = find_operator(call, reduce_op, "reduce_op", ("add",))
        commands = ("reset_reduce", "reduce")
        reduction = FusedReduction(call, "vector", dst, adds, reduce_cmd, commands, reduce_res)
    reads, ops = tiles_among(data, operand0, operand1), (first.name, second.name)
    if reduction:
        computes = reduction.issue(*reads, ops=ops)
    else:
        computes = call.issue("vector", reads, (dst,), ops=ops, reduce_cmd=None)
    if not computes:
        return
    values = arithmetic.read_like(call, data, dst)
    steps = [
        ChainLink(first, arithmetic.read_per_partition(call, operand0, dst), reverse0),
        ChainLink(second, arithmetic.read_like(call, operand1, dst), reverse1),
    ]
    if reduction:
        _compute_and_reduce(call, dst, values, steps, reduction)
    else:
        (arithmetic.bit_math if bitvec else arithmetic.float_math)(call, dst, values, steps)


def _compute_and_reduce(
    call: Call,
    dst: Tensor,
    values: np.ndarray,
    steps: list[ChainLink],
    reduction: FusedReduction,
    negate: bool = False,
) -> None:
    stages = arithmetic.float_stages(values, steps)
    held = reduction.run(stages[-1], negate)
    arithmetic.store_checked(call, dst, values, steps, stages)
    reduction.read_out(held)


@takes(dst=Tile(), data=LIKE_DST)
def reciprocal(call: Call, dst: Tensor, data: Tensor) -> None:
    """`dst = 1 / data` on the Vector engine, for any input."""
    if call.issue("vector", (data,), (dst,)):
        casts.store(
            call, dst, np.reciprocal(casts.to_float32(arithmetic.read_like(call, data, dst)))
        )


_SCALAR_ENGINE_PAIRS = (("multiply", "add"), ("multiply",), ("add",))


@takes(depth=3, dst=Tile(), data=LIKE_DST, operand0=Column(), operand1=Column())
def tensor_scalar(
    call: Call,
    dst: Tensor,
    data: Tensor,
    op0: Any,
    operand0: float | Tensor,
    reverse0: bool = False,
    op1: Any = None,
    operand1: float | Tensor | None = None,
    reverse1: bool = False,
    engine: objects.engine = objects.engine.unknown,
) -> None:
    """`dst = (data <op0> operand0) <op1> operand1`, each operand a constant or a (P, 1) tile."""
    stated = [ChainLink(find_operator(call, op0, "op0"), operand0, reverse0)]
    if op1 is not None:
        stated.append(ChainLink(find_operator(call, op1, "op1"), operand1, reverse1))
    elif operand1 is not None:
        call.broke(OPERAND, "operand1 is given without op1. Pass both or neither")
    _check_steps(call, dst, data, stated)
    ops = tuple([step.operator.name for step in stated])
    chosen = _tensor_scalar_engine(call, engine, dst, data, ops)
    if not call.issue(chosen, tiles_among(data, operand0, operand1), (dst,), ops=ops):
        return
    values = arithmetic.read_like(call, data, dst)
    steps = [
        ChainLink(op, arithmetic.read_per_partition(call, x, dst), reverse)
        for op, x, reverse in stated
    ]
    if steps[0].operator.bitvec:
        arithmetic.bit_math(call, dst, values, steps)
    elif chosen == "scalar" and ops in _SCALAR_ENGINE_PAIRS:
        operands = {step.operator.name: step.operand for step in steps}
        result = arithmetic.fused_multiply_add(
            values, operands.get("multiply", 1), operands.get("add", 0)
        )
        arithmetic.store_checked(call, dst, values, steps, [result])
    else:
        arithmetic.float_math(call, dst, values, steps)


def _bitvec_engine(call: Call, engine: Any, *tolerated: str) -> str:
    since = capabilities.BITVEC_ONLY_ON_VECTOR
    if getattr(engine, "name", "") not in tolerated or not has(since):
        return choose_engine(call, engine, ("vector",))
    deprecated(since, f"a bitvec {call.op} on {engine.name}", "the Vector engine")
    return "vector"


def _are_bitvec(call: Call, first: Operator, last: Operator) -> bool:
    if first.bitvec != last.bitvec:
        problem = f"nl.{first.name} and nl.{last.name} must be both bitvec or both arithmetic"
        call.stop(OPERAND, problem, "Use two instructions")
    return first.bitvec


def _check_steps(call: Call, dst: Tensor, data: Tensor, steps: list[ChainLink]) -> None:
    if _are_bitvec(call, steps[0].operator, steps[-1].operator):
        expect_bitvec(call, dst, data=data)
    for label, step in zip(("operand0", "operand1"), steps, strict=False):
        _check_operand(call, label, step)


def _check_operand(call: Call, label: str, step: ChainLink) -> None:
    operator, operand, _ = step
    tile = isinstance(operand, Tensor)
    if operator.since_trn3:
        expect_available(call, capabilities.TRN3_OPERATORS, f"nl.{operator.name} as an operator")
    if operator.unary:
        if (tile or operand) and operator.name != "bypass":
            call.broke(OPERAND, f"{label} must be None or 0 for nl.{operator.name}")
    elif operand is None:
        expect_operand_for(call, operator, label, operand)
    elif operator.name == "power":
        call.broke(
            "scalar-exponent", "nl.power with a scalar operand simulates, but does not compile"
        )
    elif tile and operator.bitvec:
        expect_dtype(call, dtypes.INTEGERS, **{label: operand})
    elif tile:
        expect_float32_column(call, label, operand)
    elif operator.bitvec and not (-(2**31) <= operand < 2**32 and operand == int(operand)):
        call.stop(OPERAND, f"{label} is {operand}, but must be a 32-bit integer")


def _tensor_scalar_engine(
    call: Call, engine: Any, dst: Tensor, data: Tensor, ops: tuple[str, ...]
) -> str:
    if "rsqrt" in ops:
        expect_in(call, SBUF, dst=dst, data=data)
        return choose_engine(call, engine, ("gpsimd",))
    if OPERATORS[ops[0]].bitvec:
        return _bitvec_engine(call, engine, "gpsimd", "scalar")
    chosen = choose_engine(call, engine, ("vector", "scalar", "gpsimd"))
    if chosen == "vector":
        return chosen
    steps = " then ".join(ops)
    if chosen == "gpsimd":
        expect_in(call, SBUF, dst=dst, data=data)
        if not has(capabilities.GPSIMD_TENSOR_SCALAR):
            call.broke("gpsimd-tensor-scalar", f"on gpsimd it takes only rsqrt, not {steps}")
    else:
        check_scalar_scatter(call, dst)
        if ops not in _SCALAR_ENGINE_PAIRS:
            problem = "trn2's Scalar engine takes multiply, add, or multiply then add"
            call.broke("scalar-engine-operators", f"{problem}, not {steps}")
    return chosen


@takes(
    depth=3, dst=Tile(), data=LIKE_DST, operand0=Column(), reduce_res=Tile(optional=True),
    reduce_init=FLOAT32_COLUMN,
)  # fmt: skip
def tensor_scalar_reduce(
    call: Call,
    dst: Tensor,
    data: Tensor,
    op0: Any,
    operand0: float | Tensor,
    reduce_op: Any,
    reduce_res: Tensor | None = None,
    reverse0: bool = False,
    reduce_cmd: objects.reduce_cmd = objects.reduce_cmd.reset_reduce,
    reduce_init: float | Tensor | None = None,
    reduce_res_negate: bool = False,
) -> None:
    """`dst = data <op0> operand0`, which is also reduced into Vector's registers."""
    operator = find_arithmetic(call, op0, "op0")
    _check_steps(call, dst, data, [ChainLink(operator, operand0)])
    if data.dtype.is_integer:
        call.broke("fused-reduce-of-integers", f"data is {data.dtype}, but must be of floats")
    if reverse0:
        call.broke(OPERAND, "reverse0 is not supported here. Use tensor_scalar")
    if (reduce_init is not None) != (reduce_cmd is objects.reduce_cmd.load_reduce):
        call.broke(OPERAND, "pass reduce_init with reduce_cmd.load_reduce, and only then")
    if reduce_cmd is not objects.reduce_cmd.reset_reduce:
        expect_available(call, capabilities.CHAINED_REDUCE, "reduce_cmd=")
    if reduce_res is None or reduce_res_negate:
        what = "reduce_res_negate" if reduce_res_negate else "reduce_res=None"
        expect_available(call, capabilities.REDUCE_WITHOUT_RESULT, what)
    if reduce_res is not None and reduce_res.dtype.is_integer:
        call.broke(
            "fused-reduce-into-integers", f"reduce_res is {reduce_res.dtype}, but must be of floats"
        )
    reducer = find_arithmetic(
        call, reduce_op, "reduce_op", ("add", "multiply", "maximum", "minimum")
    )
    commands = ("reset_reduce", "reduce", "load_reduce")
    reduction = FusedReduction(
        call, "vector", dst, reducer, reduce_cmd, commands, reduce_res, reduce_init
    )
    if not reduction.issue(data, operand0, reduce_init, ops=(operator.name,)):
        return
    values = arithmetic.read_like(call, data, dst)
    steps = [ChainLink(operator, arithmetic.read_per_partition(call, operand0, dst), reverse0)]
    _compute_and_reduce(call, dst, values, steps, reduction, reduce_res_negate)
