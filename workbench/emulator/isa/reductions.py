"""Reductions and scans, and the engines' registers that fuse a reduction to other work."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from workbench.core.platform import capabilities
from workbench.core.platform.targets import PARTITIONS
from workbench.core.values import dtypes
from workbench.emulator.machine import objects
from workbench.emulator.machine.call import Call
from workbench.emulator.machine.cores import OPERAND
from workbench.emulator.machine.memory import Tensor
from workbench.emulator.machine.objects import reduce_cmd
from workbench.emulator.numerics import arithmetic, casts, operators
from workbench.emulator.rules.operands import (
    FLOAT32_COLUMN,
    LIKE_DST,
    SBUF,
    Column,
    Tile,
    choose_engine,
    expect_available,
    expect_bitvec,
    expect_member,
    expect_one_in_sbuf,
    expect_shape,
    takes,
    tiles_among,
)

BN_STATS_MAX = 512

_ACROSS_PARTITIONS = ("add", "average", "maximum", "bitwise_or", "bitwise_and", "bitwise_xor")


@takes(dst=Tile(), data=Tile())
def tensor_reduce(
    call: Call,
    dst: Tensor,
    op: Any,
    data: Tensor,
    axis: int | Sequence[int],
    negate: bool = False,
    keepdims: bool = False,
    *,
    engine: objects.engine = objects.engine.unknown,
) -> None:
    """Reduce the last free axes of `data`."""
    if engine is not objects.engine.unknown:
        expect_available(call, capabilities.GPSIMD_REDUCE, "engine=")
    in_psum = "psum" in (dst._space, data._space)
    chosen = choose_engine(call, engine, ("vector",) if in_psum else ("vector", "gpsimd"))
    operator = _find_reduction(call, op, operators.REDUCTIONS, dst, data)
    if negate and operator.bitvec:
        call.broke(OPERAND, f"negate is for arithmetic, not for nl.{operator.name}")
    axes = _find_axes(call, axis, data)
    kept = [dim for dim in range(data.ndim) if dim not in axes]
    expect_shape(call, data.shape[0], math.prod(data.shape[dim] for dim in kept[1:]), dst=dst)
    if call.issue(chosen, (data,), (dst,), ops=(operator.name,), axis=axes, negate=bool(negate)):
        values = call.read(data).transpose(*kept, *axes).reshape(dst.size, -1)
        _reduce(call, dst, operator, values, 1, negate)


@takes(dst=Tile(SBUF), data=Tile(SBUF))
def tensor_partition_reduce(call: Call, dst: Tensor, op: Any, data: Tensor) -> None:
    """Reduce across the partitions of `data`, into one."""
    operator = _find_reduction(call, op, _ACROSS_PARTITIONS, dst, data)
    if data.dtype.is_integer and not operator.bitvec:
        call.broke("partition-reduce-of-integers", f"data is {data.dtype}")
    expect_shape(call, 1, data._region.free_size, dst=dst)
    if call.issue("gpsimd", (data,), (dst,), ops=(operator.name,)):
        _reduce(call, dst, operator, arithmetic.read_rows(call, data), 0)


def _find_reduction(
    call: Call, op: Any, among: tuple[str, ...], dst: Tensor, data: Tensor
) -> operators.Operator:
    operator = operators.find_operator(call, op, among=among)
    if operator.bitvec:
        expect_bitvec(call, dst, data=data)
    return operator


def _find_axes(call: Call, axis: Any, data: Tensor) -> tuple[int, ...]:
    stated = list(axis) if isinstance(axis, Sequence) else [axis]
    rank = data.ndim
    if not stated or not all(isinstance(n, int | np.integer) and -rank <= n < rank for n in stated):
        call.stop(OPERAND, f"axis={axis!r} names no axes of a tile of shape {data.shape}")
    axes = tuple(sorted({int(n) % rank for n in stated}))
    if axes[0] == 0:
        call.stop(
            OPERAND,
            "axis 0 is the partition axis, which Vector cannot reduce. "
            "Use tensor_partition_reduce, or a matmul with ones",
        )
    if any(data.shape[dim] > 1 for dim in range(axes[0], rank) if dim not in axes):
        call.broke(
            "reduce-of-inner-axes",
            f"axis={axis!r} of shape {data.shape} must be the last free axes, with none left out",
        )
    return axes


def _reduce(
    call: Call,
    dst: Tensor,
    operator: operators.Operator,
    values: np.ndarray,
    axis: int,
    negate: bool = False,
) -> None:
    if operator.bitvec:
        arithmetic.store_bits(
            call,
            dst,
            operators.reduce_along(operator, arithmetic.bits(values, values.itemsize), axis),
        )
        return
    sign = -1 if negate else 1
    arithmetic.store_computed(
        call, dst, lambda x: sign * operators.reduce_along(operator, x, axis), values
    )


@takes(dst=Tile(), data=Tile())
def bn_stats(call: Call, dst: Tensor, data: Tensor) -> None:
    """The count, mean and sum of squared deviations of the even elements, then of the odd."""
    expect_shape(call, data.shape[0], 6, dst=dst)
    if data._region.free_size > BN_STATS_MAX:
        call.broke(
            "bn-stats-width",
            f"data has {data._region.free_size} elements in a partition and the limit is "
            f"{BN_STATS_MAX}",
        )
    if not call.issue("vector", (data,), (dst,)):
        return
    rows = casts.to_float32(arithmetic.read_rows(call, data))
    columns = []
    for half in (rows[:, 0::2], rows[:, 1::2]):
        mean = half.sum(axis=1) / max(half.shape[1], 1)
        squares = np.square(half - mean[:, None]).sum(axis=1)
        columns += [np.full_like(mean, half.shape[1]), mean, squares]
    casts.store(call, dst, np.stack(columns, axis=1))


@takes(dst=Tile(), data=Tile())
def bn_aggr(call: Call, dst: Tensor, data: Tensor) -> None:
    """The mean and variance of everything that the `bn_stats` results in `data` describe."""
    expect_shape(call, data.shape[0], 2, dst=dst)
    if data._region.free_size % 3:
        call.stop(
            OPERAND,
            f"data has {data._region.free_size} elements in a partition, but the results of "
            "bn_stats come in threes",
        )
    if not call.issue("vector", (data,), (dst,)):
        return
    rows = casts.to_float32(arithmetic.read_rows(call, data))
    counts, means, squares = rows[:, 0::3], rows[:, 1::3], rows[:, 2::3]
    total = counts.sum(axis=1)
    mean = (counts * means).sum(axis=1) / total
    variance = (squares + counts * np.square(means - mean[:, None])).sum(axis=1) / total
    casts.store(call, dst, np.stack([mean, variance], axis=1))


_SPLIT_THE_SUM = "Reduce fewer elements at a time, and combine the parts with tensor_tensor"


@dataclass
class _Registers:
    values: np.ndarray = field(default_factory=lambda: np.zeros(PARTITIONS, np.float32))
    started: bool = False
    disturbed_by: str = ""  # an idle Vector instruction since the last start


class FusedReduction:
    """One instruction's use of its engine's registers. `issue` it, and then `run` it."""

    def __init__(
        self,
        call: Call,
        engine: str,
        dst: Tensor,
        operator: operators.Operator,
        command: reduce_cmd,
        commands: Collection[str],
        result: Tensor | None = None,
        initial: Any = None,
    ) -> None:
        command = expect_member(call, reduce_cmd, "reduce_cmd", command)
        if command.name not in commands:
            call.broke(
                OPERAND,
                f"reduce_cmd cannot be {command.name}. It takes {', '.join(commands)}",
            )
        if result is not None:
            expect_shape(call, dst.shape[0], 1, reduce_res=result)
        self.call, self.engine, self.operator, self.command = call, engine, operator, command
        self.result, self.initial, self.partitions = result, initial, dst.shape[0]
        self.writes = tiles_among(dst, result)
        self.idle = command is reduce_cmd.idle and result is None
        if engine == "gpsimd" and not self.idle:
            call.broke("unsuitable-engine", "GpSimd has no reduction registers. Use Scalar")
        key = f"{engine}_registers"
        self.registers = call.core.state.get(key) or call.core.state.setdefault(key, _Registers())
        if not call.core.only_records:
            self._follow_command()

    def issue(self, *operands: Any, **attrs: Any) -> bool:
        """`Call.issue` for an instruction that reads the tiles among `operands`."""
        attrs["reduce_cmd"] = self.command.name
        if self.command is not reduce_cmd.idle:
            attrs["reduce_op"] = self.operator.name
        return self.call.issue(self.engine, tiles_among(*operands), self.writes, **attrs)

    def _follow_command(self) -> None:
        registers, command, engine = self.registers, self.command, self.engine
        if command not in (reduce_cmd.idle, reduce_cmd.reduce):
            registers.started, registers.disturbed_by = True, ""
            return
        if command is reduce_cmd.idle and engine == "vector":
            registers.disturbed_by = self.call.op
        if self.idle:
            return
        start = "Start the reduction with reduce_cmd=nisa.reduce_cmd.reset_reduce"
        if not registers.started:
            self.call.broke(
                "unwritten-register",
                f"reduce_cmd.{command.name} uses the {engine} engine's reduction registers, "
                f"which nothing has reset. {start}",
            )
        elif registers.disturbed_by:
            self.call.broke(
                "undocumented-result",
                f"{registers.disturbed_by} ran with reduce_cmd.idle, which may change the vector "
                f"engine's reduction registers; the emulator keeps them. {start}",
            )

    def start(self) -> np.ndarray:
        """The registers in use, reset or loaded as the command says. Assign to change them."""
        if len(self.registers.values) < self.partitions:
            self.registers.values = np.resize(self.registers.values, self.partitions)
        self.registers.values = casts.to_float32(self.registers.values)
        held = self.registers.values[: self.partitions]
        if self.command is reduce_cmd.load_reduce:
            held[:, None] = casts.to_float32(arithmetic.read_per_partition(self.call, self.initial))
        elif self.command in (reduce_cmd.reset, reduce_cmd.reset_reduce):
            held[:] = self.operator.identity
        return held

    def run(self, values: np.ndarray, negate: bool = False) -> np.ndarray | None:
        """Reduce float32 results into the registers. Returns what `read_out` must be given."""
        if self.idle:
            return None
        held = self.start()
        if self.command not in (reduce_cmd.idle, reduce_cmd.reset) and values.size:
            rows, before = arithmetic.as_rows(values), held.copy()
            held[:] = self._reduce(before, rows)
            if self.result is not None and self.result.dtype.is_integer:
                self._check_exactness(before, rows, held)
        return -held if negate else held

    def read_out(self, held: np.ndarray | None) -> None:
        """Write reduce_res. That comes after dst, which it may overlap."""
        if self.result is not None and held is not None:
            casts.store(self.call, self.result, held)

    def _reduce(self, held: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return self.operator.apply(held, operators.reduce_along(self.operator, rows, 1))

    def _check_exactness(self, before: np.ndarray, rows: np.ndarray, after: np.ndarray) -> None:
        exact = self._reduce(before.astype(np.float64), rows.astype(np.float64))
        lost = (exact != after) & np.isfinite(after) & (rows == np.rint(rows)).all(axis=1)
        if lost.any():
            first, got = f"{exact[lost][0]:.0f}", f"{after[lost][0]:.0f}"
            casts.report_lost_bits(self.call, first, got, int(lost.sum()), _SPLIT_THE_SUM)


_CUMULATIVE = ("add", "subtract", "multiply", "maximum", "minimum")
_CUMULATIVE_DTYPES = (*dtypes.NARROW_FLOATS, dtypes.float32, *dtypes.NARROW_INTEGERS)


@takes(depth=2, dst=Tile(), data0=LIKE_DST, data1=LIKE_DST, initial=Column(optional=False))
def tensor_tensor_scan(
    call: Call,
    dst: Tensor,
    data0: Tensor,
    data1: Tensor,
    initial: float | Tensor,
    op0: Any,
    op1: Any,
    reverse0: bool = False,
    reverse1: bool = False,
) -> None:
    """`dst[i] = (data0[i] <op0> dst[i - 1]) <op1> data1[i]`, carried in float32 from `initial`."""
    expect_one_in_sbuf(call, data0=data0, data1=data1)
    first = operators.ChainLink(operators.find_arithmetic(call, op0, "op0"), None, reverse0)
    second = operators.ChainLink(operators.find_arithmetic(call, op1, "op1"), None, reverse1)
    for step in (first, second):
        if step.operator.unary and step.operator.name != "bypass":
            call.broke(OPERAND, f"nl.{step.operator.name} is not a binary operator")
    ops = (first.operator.name, second.operator.name)
    if not call.issue("vector", tiles_among(data0, data1, initial), (dst,), ops=ops):
        return

    def scan(left: np.ndarray, right: np.ndarray, start: Any) -> np.ndarray:
        result = np.empty(left.T.shape, left.dtype)
        state = np.reshape(start, -1)
        for at, (a, b) in enumerate(zip(left.T.copy(), right.T.copy(), strict=True)):
            state = result[at] = operators.apply_step(
                second, operators.apply_step(first, a, state), b
            )
        return result.T

    rows = (arithmetic.as_rows(arithmetic.read_like(call, tile, dst)) for tile in (data0, data1))
    arithmetic.store_computed(call, dst, scan, *rows, arithmetic.read_per_partition(call, initial))


@takes(
    depth=3,
    dst=Tile(dtypes=_CUMULATIVE_DTYPES),
    src=Tile(dtypes=_CUMULATIVE_DTYPES, like="dst"),
    imm0=FLOAT32_COLUMN,
    imm1=FLOAT32_COLUMN,
)
def tensor_scalar_cumulative(
    call: Call,
    dst: Tensor,
    src: Tensor,
    op0: Any,
    op1: Any,
    imm0: float | Tensor,
    imm1: float | Tensor | None = None,
    reduce_cmd: objects.reduce_cmd = objects.reduce_cmd.reset_reduce,
) -> None:
    """`dst[i] = register = (src[i] <op0> imm0) <op1> register`. `load_reduce` starts at `imm1`."""
    if imm1 is None and reduce_cmd is objects.reduce_cmd.load_reduce:
        call.broke(OPERAND, "reduce_cmd.load_reduce needs imm1, the value to load")
    first = operators.find_arithmetic(call, op0, "op0")
    second = operators.find_arithmetic(call, op1, "op1", _CUMULATIVE)
    operators.expect_operand_for(call, first, "imm0", imm0)
    commands = ("reset_reduce", "reduce", "load_reduce")
    reduction = FusedReduction(call, "vector", dst, second, reduce_cmd, commands, initial=imm1)
    if not reduction.issue(src, imm0, imm1, ops=(first.name, second.name)):
        return
    held = reduction.start()
    result = arithmetic.store_computed(
        call,
        dst,
        lambda values, operand, start: _accumulate(second, first.apply(values, operand), start),
        arithmetic.as_rows(arithmetic.read_like(call, src, dst)),
        arithmetic.read_per_partition(call, imm0),
        held,
    )
    if result.size:
        held[:] = result[:, -1]


def _accumulate(operator: operators.Operator, terms: np.ndarray, start: np.ndarray) -> np.ndarray:
    running = np.column_stack([start, terms])
    if type(operator.apply) is np.ufunc and operator.name != "subtract":
        return operator.apply.accumulate(running, axis=1)[:, 1:]
    for at in range(1, running.shape[1]):
        running[:, at] = operator.apply(running[:, at], running[:, at - 1])
    return running[:, 1:]
