"""Instructions of the Scalar engine."""

from __future__ import annotations

from typing import Any

from workbench.emulator import casts, enums
from workbench.emulator.activation_functions import activate, find_function
from workbench.emulator.arithmetic import Step, fused_multiply_add, store_checked
from workbench.emulator.call import Call, instruction
from workbench.emulator.operands import (
    expect_alike,
    expect_in,
    expect_per_partition,
    read_like,
    read_per_partition,
)
from workbench.emulator.operators import OPERATORS
from workbench.emulator.tensor import NkiTensor
from workbench.trace import ON_CHIP

__all__ = ["activation"]


@instruction
def activation(
    call: Call,
    dst: NkiTensor,
    op: Any,
    data: NkiTensor,
    bias: float | NkiTensor | None = None,
    scale: float | NkiTensor = 1.0,
    reduce_op: Any = None,
    reduce_res: NkiTensor | None = None,
    reduce_cmd: enums.reduce_cmd = enums.reduce_cmd.idle,
    name: str | None = None,
) -> None:
    """`dst = op(data * scale + bias)`."""
    expect_in(call, ON_CHIP, dst=dst, data=data)
    expect_alike(call, dst, data=data)
    tiles = expect_per_partition(call, data, bias=bias, scale=scale)
    function = find_function(call, op)
    if reduce_res is not None or reduce_cmd is not enums.reduce_cmd.idle:
        call.fail("not-emulated", "the fused reduction is not emulated")
    if call.core.target.generation == 2 and function == "log" and isinstance(bias, int | float):
        call.error("NCC_IBIR605", "on trn1 and inf2 the bias of log must be a (P, 1) tile")
    if not call.issue("scalar", (data, *tiles), (dst,), name, ops=(function,)):
        return
    values = read_like(call, data, dst)
    scales, biases = read_per_partition(call, scale, dst), read_per_partition(call, bias, dst)
    narrow = casts.to_float32(values)
    result = activate(call, function, fused_multiply_add(narrow, scales, biases))
    if function == "copy":
        steps = [Step(OPERATORS["multiply"], scales), Step(OPERATORS["add"], biases)]
        store_checked(call, dst, values, steps, [narrow, result])
    else:
        casts.store(call, dst, result)
