"""Elementwise instructions on whole tiles."""

from __future__ import annotations

from typing import Any

import numpy as np

from workbench.core.platform import capabilities
from workbench.core.platform.targets import PARTITIONS
from workbench.core.rules import Rule
from workbench.core.values.dtypes import WORDS
from workbench.emulator.machine.calls import enums
from workbench.emulator.machine.calls.call import Call
from workbench.emulator.machine.cores.faults import OPERAND
from workbench.emulator.machine.memory.tensor import Tensor
from workbench.emulator.numerics import casts
from workbench.emulator.numerics.arithmetic import float_math
from workbench.emulator.numerics.integers import bit_math, integer_math
from workbench.emulator.numerics.operand_values import read_like, read_per_partition
from workbench.emulator.numerics.operator_chain import ChainLink
from workbench.emulator.numerics.operators import (
    NO_SUCH_OPERATOR,
    expect_operand_for,
    find_arithmetic,
    find_operator,
)
from workbench.emulator.rules.operands import (
    BITVEC_CONVERSION,
    SBUF,
    TWO_IN_PSUM,
    choose_engine,
    expect_available,
    expect_bitvec,
    expect_in,
    expect_one_in_sbuf,
    tiles_among,
)
from workbench.emulator.rules.placement import (
    UNEQUAL_BASES,
    UNEQUAL_BASES_OF_THREE,
    expect_one_base,
)
from workbench.emulator.rules.signature import LIKE_DST, Column, Tile, takes

__all__ = ["reciprocal", "scalar_tensor_tensor", "tensor_tensor"]

GPSIMD_FLOATS = Rule(
    "gpsimd-floats",
    "NCC_IXCG965",
    "tensor_tensor is given the GpSimd engine for arithmetic on floats",
    "Use the Vector engine",
)
GPSIMD_EQUALITY = Rule(
    "gpsimd-equality",
    "NCC_IBIR766",
    "tensor_tensor is given the GpSimd engine for nl.equal of floats",
    "Use the Vector engine",
)


@takes(
    TWO_IN_PSUM, UNEQUAL_BASES, GPSIMD_FLOATS, GPSIMD_EQUALITY, BITVEC_CONVERSION,
    NO_SUCH_OPERATOR,
    dst=Tile(), data1=LIKE_DST, data2=LIKE_DST,
)  # fmt: skip
def tensor_tensor(
    call: Call,
    dst: Tensor,
    data1: Tensor,
    data2: Tensor,
    op: Any,
    engine: enums.engine = enums.engine.unknown,
    name: str | None = None,
) -> None:
    """`dst = data1 <op> data2`. Exact on GpSimd if all are int32 or uint32, else in float32."""
    expect_one_in_sbuf(call, data1=data1, data2=data2)
    if dst.shape[0] < PARTITIONS:
        expect_one_base(call, UNEQUAL_BASES, data1=data1, data2=data2)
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
    elif operator.bitvec or "psum" in (dst._space, data1._space, data2._space):
        chosen = choose_engine(call, engine, ("vector",))
    else:
        chosen = choose_engine(
            call, engine, ("gpsimd", "vector") if words else ("vector", "gpsimd")
        )
        if chosen == "gpsimd" and not data1.dtype.is_integer:
            problem = f"this chip's GpSimd has no nl.{operator.name} of {data1.dtype}"
            call.broke(GPSIMD_FLOATS, problem)
            if operator.name == "equal":
                call.broke(GPSIMD_EQUALITY, problem)
    if not call.issue(chosen, (data1, data2), (dst,), name, ops=(operator.name,)):
        return
    left, right = read_like(call, data1, dst), read_like(call, data2, dst)
    if operator.bitvec:
        bit_math(call, dst, left, [ChainLink(operator, right)])
    elif words and chosen == "gpsimd" and operator.integral:
        integer_math(call, dst, left, operator, right)
    else:
        float_math(call, dst, left, [ChainLink(operator, right)])


@takes(
    TWO_IN_PSUM, UNEQUAL_BASES_OF_THREE, NO_SUCH_OPERATOR,
    dst=Tile(), data=LIKE_DST, operand0=Column(), operand1=LIKE_DST,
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
    name: str | None = None,
) -> None:
    """`dst = (data <op0> operand0) <op1> operand1`, where `operand1` is a whole tile."""
    expect_one_in_sbuf(call, data=data, operand1=operand1)
    if dst.shape[0] < PARTITIONS:
        inputs = {"data": data, "operand0": operand0, "operand1": operand1}
        expect_one_base(call, UNEQUAL_BASES_OF_THREE, **inputs)
    first, second = find_arithmetic(call, op0, "op0"), find_arithmetic(call, op1, "op1")
    expect_operand_for(call, first, "operand0", operand0)
    reads = tiles_among(data, operand0, operand1)
    if call.issue("vector", reads, (dst,), name, ops=(first.name, second.name)):
        steps = [
            ChainLink(first, read_per_partition(call, operand0, dst), reverse0),
            ChainLink(second, read_like(call, operand1, dst), reverse1),
        ]
        float_math(call, dst, read_like(call, data, dst), steps)


@takes(dst=Tile(), data=LIKE_DST)
def reciprocal(call: Call, dst: Tensor, data: Tensor, name: str | None = None) -> None:
    """`dst = 1 / data` on the Vector engine, for any input."""
    if call.issue("vector", (data,), (dst,), name):
        casts.store(call, dst, np.reciprocal(casts.to_float32(read_like(call, data, dst))))
