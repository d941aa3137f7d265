"""Elementwise instructions."""

from __future__ import annotations

from typing import Any

from workbench.emulator import dtypes, enums
from workbench.emulator.arithmetic import (
    Step,
    bit_math,
    float_math,
    fused_multiply_add,
    integer_math,
    store_checked,
)
from workbench.emulator.call import Call, instruction
from workbench.emulator.casts import to_float32
from workbench.emulator.operands import (
    choose_engine,
    expect_alike,
    expect_in,
    expect_per_partition,
    read_like,
    read_per_partition,
)
from workbench.emulator.operators import find_operator
from workbench.emulator.tensor import NkiTensor
from workbench.trace import ON_CHIP

__all__ = ["scalar_tensor_tensor", "tensor_scalar", "tensor_tensor"]

_WORDS = (dtypes.int32, dtypes.uint32)


@instruction
def tensor_tensor(
    call: Call,
    dst: NkiTensor,
    data1: NkiTensor,
    data2: NkiTensor,
    op: Any,
    engine: enums.engine = enums.engine.unknown,
    name: str | None = None,
) -> None:
    """`dst = data1 <op> data2`."""
    expect_in(call, ON_CHIP, dst=dst, data1=data1, data2=data2)
    expect_alike(call, dst, data1=data1, data2=data2)
    operator = find_operator(call, op)
    words = dst.dtype in _WORDS and data1.dtype in _WORDS and data2.dtype in _WORDS
    if operator.bitvec or "psum" in (dst._space, data1._space, data2._space):
        chosen = choose_engine(call, engine, "vector", ("vector",))
    else:
        default = "gpsimd" if words or operator.name == "power" else "vector"
        chosen = choose_engine(call, engine, default, ("vector", "gpsimd"))
    if not call.issue(chosen, (data1, data2), (dst,), name, ops=(operator.name,)):
        return
    left, right = read_like(call, data1, dst), read_like(call, data2, dst)
    if operator.bitvec:
        bit_math(call, dst, left, [Step(operator, right)])
    elif words and chosen == "gpsimd" and operator.integral:
        integer_math(call, dst, left, operator, right)
    else:
        float_math(call, dst, left, [Step(operator, right)])


@instruction
def tensor_scalar(
    call: Call,
    dst: NkiTensor,
    data: NkiTensor,
    op0: Any,
    operand0: float | NkiTensor,
    reverse0: bool = False,
    op1: Any = None,
    operand1: float | NkiTensor | None = None,
    reverse1: bool = False,
    engine: enums.engine = enums.engine.unknown,
    name: str | None = None,
) -> None:
    """`dst = (data <op0> operand0) <op1> operand1`, each operand a constant or a (P, 1) tile."""
    expect_in(call, ON_CHIP, dst=dst, data=data)
    expect_alike(call, dst, data=data)
    tiles = expect_per_partition(call, data, operand0=operand0, operand1=operand1)
    stated = [Step(find_operator(call, op0), operand0, reverse0)]
    if op1 is not None:
        stated.append(Step(find_operator(call, op1), operand1, reverse1))
    bitvec = stated[0].operator.bitvec
    allowed = ("vector",) if bitvec else ("vector", "scalar", "gpsimd")
    chosen = choose_engine(call, engine, "vector", allowed)
    ops = tuple(step.operator.name for step in stated)
    if not call.issue(chosen, (data, *tiles), (dst,), name, ops=ops):
        return
    values = read_like(call, data, dst)
    steps = [Step(op, read_per_partition(call, x, dst), reverse) for op, x, reverse in stated]
    if bitvec:
        bit_math(call, dst, values, steps)
    elif chosen == "scalar" and ops == ("multiply", "add"):
        narrow = to_float32(values)
        result = fused_multiply_add(narrow, steps[0].operand, steps[1].operand)
        store_checked(call, dst, values, steps, [narrow, result])
    else:
        float_math(call, dst, values, steps)


@instruction
def scalar_tensor_tensor(
    call: Call,
    dst: NkiTensor,
    data: NkiTensor,
    op0: Any,
    operand0: float | NkiTensor,
    op1: Any,
    operand1: NkiTensor,
    reverse0: bool = False,
    reverse1: bool = False,
    name: str | None = None,
) -> None:
    """`dst = (data <op0> operand0) <op1> operand1`, where `operand1` is a whole tile."""
    expect_in(call, ON_CHIP, dst=dst, data=data, operand1=operand1)
    expect_alike(call, dst, data=data, operand1=operand1)
    tiles = expect_per_partition(call, data, operand0=operand0)
    first, second = find_operator(call, op0), find_operator(call, op1)
    ops = (first.name, second.name)
    if call.issue("vector", (data, *tiles, operand1), (dst,), name, ops=ops):
        steps = [
            Step(first, read_per_partition(call, operand0, dst), reverse0),
            Step(second, read_like(call, operand1, dst), reverse1),
        ]
        float_math(call, dst, read_like(call, data, dst), steps)
