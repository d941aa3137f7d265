"""The patterns of `.ap()` that are settled only in an instruction: run-time ones, and blocks."""

import itertools
import math
from typing import Any

from workbench.core.platform import capabilities
from workbench.core.platform.targets import PARTITIONS
from workbench.core.values.dtypes import DType
from workbench.emulator.isa.registers import NkiScalar
from workbench.emulator.machine import cores
from workbench.emulator.machine.call import Call
from workbench.emulator.machine.control_flow import Register
from workbench.emulator.machine.layout import LayoutError
from workbench.emulator.machine.memory import Tensor
from workbench.emulator.machine.run_time_views import LateView

Rows = list[list[Any]]  # of a pattern: [stride, count]


def late_view(
    base: Any, rows: Rows, offset: int, indices: tuple[Any, ...], dtype: DType, axes: Any
) -> LateView | None:
    """None for a plain pattern. `indices` are the scalar offset, the vector one and their axis."""
    registers = [part for row in rows for part in row if isinstance(part, Register)]
    if not registers and axes is None:
        return None
    if axes is not None or any(isinstance(register, NkiScalar) for register in registers):
        what = "a scalar in a pattern" if axes is None else "partition_axes="
        cores.require(capabilities.SCALAR_PATTERNS, what)
    else:
        cores.require(capabilities.RUN_TIME_PATTERNS, "a register in a pattern")
    for register in registers:
        register.expect_number("a stride or a count")
    has_index = indices[0] is not None or indices[1] is not None
    make: Any = _at_run_time
    parts: tuple[Any, ...] = rows, offset, indices, dtype
    if block_axes := _block_axes(base, rows, dtype, axes):
        if registers or has_index:
            raise LayoutError("with partition_axes, no part of the pattern may come at run time")
        make, parts = _in_blocks, (rows, offset, dtype, block_axes)
    elif registers and has_index:
        cores.report("indexed-run-time-pattern", ".ap() has a run-time index too")
    cores.current_core().has_late_views = True
    strides, shape = zip(*rows, strict=True)
    size = None if any(isinstance(count, Register) for count in shape) else math.prod(shape)
    return LateView(make, base, parts, shape, dtype, base.buffer, base._space, strides, size)


def _block_axes(base: Tensor, rows: Rows, dtype: DType, axes: Any) -> list[int]:
    """The rows after the first that step across partitions."""
    if axes is None:
        return []
    if not isinstance(axes, tuple | list) or 0 not in axes or {*axes} - {*range(len(rows))}:
        problem = f".ap(): the emulator takes partition_axes as the numbers of rows, not {axes!r}"
        cores.stop("not-emulated", problem, "Pass a tuple that starts with the first, as in (0, 1)")
    further, row_bytes = sorted({*axes} - {0}), base._region.buffer.row_bytes
    if further and base._space != "sbuf":
        raise LayoutError("partition_axes is for tiles in SBUF")
    for stride, _ in (rows[axis] for axis in further):
        if isinstance(stride, int) and stride * dtype.itemsize % row_bytes:
            whole = f"a multiple of {row_bytes // dtype.itemsize}, the elements in one partition"
            raise LayoutError(f"a row of partition_axes has stride {stride}, but needs {whole}")
    return further


def _at_run_time(
    call: Call, label: str, base: Any, rows: Rows, offset: int, indices: Any, dtype: DType
) -> Tensor:
    rows = [[call.know(x) if isinstance(x, Register) else x for x in row] for row in rows]
    if min(count for _, count in rows) == 0:
        problem = f"{label} has a count of 0, of which the docs say nothing. Here nothing happens"
        call.broke("undocumented-result", problem, "Leave the instruction out with nl.if_else")
        raise cores.OnlyRecorded
    view: Tensor = base.ap(rows, offset, *indices, dtype)
    return view


def _in_blocks(
    call: Call, label: str, base: Any, rows: Rows, offset: int, dtype: DType, axes: list[int]
) -> Tensor:
    if (call.op, label) != ("dma_transpose", "src"):
        call.stop("not-emulated", "the emulator takes partition_axes only for dma_transpose's src")
    strides, shape = zip(*rows, strict=True)
    if not 0 < math.prod(shape[axis] for axis in (0, *axes)) <= PARTITIONS:
        call.stop(cores.OPERAND, f"pattern {rows} must take 1 to {PARTITIONS} partitions")
    one = [[stride, 1 if axis in axes else count] for axis, (stride, count) in enumerate(rows)]
    blocks = []
    for place in itertools.product(*(range(shape[axis]) for axis in axes)):
        key, start = [slice(None)] * len(shape), offset
        for axis, at in zip(axes, place, strict=True):
            key[axis], start = slice(at, at + 1), start + at * strides[axis]
        blocks.append((tuple(key), base.ap(one, start, dtype=dtype)))
    view: Tensor = blocks[0][1]._restride(shape, strides)
    view._blocks = tuple(blocks)
    return view
