"""Selections on the Vector engine, which can also reduce their results to a maximum."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from workbench.core.platform import capabilities
from workbench.core.rules import Rule
from workbench.core.values import dtypes
from workbench.emulator.isa.arithmetic.fused_reduction import FusedReduction
from workbench.emulator.machine.calls import enums
from workbench.emulator.machine.calls.call import Call
from workbench.emulator.machine.cores.faults import OPERAND
from workbench.emulator.machine.memory.tensor import Tensor
from workbench.emulator.numerics.arithmetic import store_computed
from workbench.emulator.numerics.casts import EXACT_LIMIT, INEXACT, to_float32
from workbench.emulator.numerics.operand_values import as_rows, read_like, read_per_partition
from workbench.emulator.numerics.operators import find_arithmetic
from workbench.emulator.rules.operands import (
    TWO_IN_PSUM,
    expect_one_in_sbuf,
    tiles_among,
)
from workbench.emulator.rules.signature import INT32, Column, Number, Tile, takes

__all__ = ["range_select", "select_reduce"]

_FLOAT32_MIN = float(np.finfo(np.float32).min)
_RANGE_TESTS = ("equal", "less", "less_equal", "greater", "greater_equal")
_SELECTABLE = (*dtypes.NARROW_FLOATS, dtypes.float32, *dtypes.NARROW_INTEGERS)


FILLER = Rule(
    "range-select-filler",
    "invalid-operand",
    "range_select is given an on_false_value other than float32's least value",
    "Leave it out, or use select_reduce",
)

_BOUND = Column((dtypes.float32,), optional=False)


@takes(
    TWO_IN_PSUM,
    dst=Tile(),
    predicate=Tile(dtypes=dtypes.NARROW_INTEGERS, like="dst"),
    on_true=Tile(dtypes=_SELECTABLE, like="dst"),
    on_false=Column(optional=False),
    reduce_res=Tile(dtypes=dtypes.FLOATS, optional=True),
)
def select_reduce(
    call: Call,
    dst: Tensor,
    predicate: Tensor,
    on_true: Tensor,
    on_false: float | Tensor,
    reduce_res: Tensor | None = None,
    reduce_cmd: enums.reduce_cmd = enums.reduce_cmd.idle,
    reduce_op: Any = np.maximum,
    reverse_pred: bool = False,
    name: str | None = None,
) -> None:
    """`on_true` where `predicate` is not zero, else `on_false`: a constant or a (P, 1) tile."""
    expect_one_in_sbuf(call, predicate=predicate, on_true=on_true)
    reduction = _maximum(call, dst, reduce_op, reduce_cmd, reduce_res)
    if call.issue(
        "vector", tiles_among(predicate, on_true, on_false), (dst, *reduction.writes), name,
        **reduction.attrs,
    ):  # fmt: skip
        kept = (as_rows(read_like(call, predicate, dst)) != 0) != bool(reverse_pred)
        _select(call, dst, kept, on_true, read_per_partition(call, on_false), reduction)


@takes(
    FILLER, needs=capabilities.RANGE_SELECT,
    dst=Tile(), on_true_tile=Tile(dtypes=dtypes.FLOATS, like="dst"), bound0=_BOUND, bound1=_BOUND,
    reduce_res=Tile(optional=True), range_start=INT32, on_false_value=Number(),
)  # fmt: skip
def range_select(
    call: Call,
    dst: Tensor,
    on_true_tile: Tensor,
    comp_op0: Any,
    comp_op1: Any,
    bound0: Tensor,
    bound1: Tensor,
    reduce_cmd: enums.reduce_cmd = enums.reduce_cmd.reset_reduce,
    reduce_res: Tensor | None = None,
    reduce_op: Any = np.maximum,
    range_start: int = 0,
    on_false_value: float = _FLOAT32_MIN,
    name: str | None = None,
) -> None:
    """Keep the elements whose position, counted from `range_start`, passes both comparisons."""
    tiles = tiles_among(bound0, bound1)
    if len(tiles) < 2:
        call.broke(OPERAND, "bound0 and bound1 must be (P, 1) tiles, not constants")
    first = find_arithmetic(call, comp_op0, "comp_op0", _RANGE_TESTS)
    second = find_arithmetic(call, comp_op1, "comp_op1", _RANGE_TESTS)
    _check_range(call, range_start, dst._region.free_size, on_false_value)
    reduction = _maximum(call, dst, reduce_op, reduce_cmd, reduce_res)
    if not call.issue(
        "vector", (on_true_tile, *tiles), (dst, *reduction.writes), name,
        ops=(first.name, second.name), **reduction.attrs,
    ):  # fmt: skip
        return
    positions = to_float32(range_start + np.arange(dst._region.free_size))
    kept = np.logical_and(
        first.apply(positions, to_float32(read_per_partition(call, bound0))),
        second.apply(positions, to_float32(read_per_partition(call, bound1))),
    )
    _select(call, dst, kept, on_true_tile, on_false_value, reduction)


def _check_range(call: Call, start: int, length: int, on_false_value: float) -> None:
    if np.float32(on_false_value) != _FLOAT32_MIN:
        call.broke(
            FILLER,
            f"on_false_value is {on_false_value}, but the engine fills only with float32's least "
            "value, -3.4028235e+38",
        )
    farthest = max(start, start + length - 1, key=abs)
    if abs(farthest) > EXACT_LIMIT:
        call.broke(
            INEXACT,
            f"the positions reach {farthest} and are compared in float32, which holds integers "
            "only up to 2^24",
            "Subtract a base from range_start and from the bounds",
        )


def _maximum(
    call: Call, dst: Tensor, op: Any, command: enums.reduce_cmd, result: Tensor | None
) -> FusedReduction:
    operator = find_arithmetic(call, op or np.maximum, "reduce_op", ("maximum",))
    commands = ("idle", "reset", "reduce", "reset_reduce")
    return FusedReduction(call, "vector", dst, operator, command, commands, result)


def _select(
    call: Call,
    dst: Tensor,
    kept: np.ndarray,
    on_true: Tensor,
    on_false: Any,
    reduction: FusedReduction,
) -> None:
    values = as_rows(read_like(call, on_true, dst))
    result = store_computed(call, dst, partial(np.where, kept), values, on_false)
    reduction.read_out(reduction.run(result))
