"""Instructions that generate an affine pattern of integers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from workbench.core.rules import Rule
from workbench.core.values import dtypes
from workbench.emulator.isa.registers import VirtualRegister
from workbench.emulator.machine.calls.call import Call
from workbench.emulator.machine.cores.faults import OPERAND, UNDEFINED
from workbench.emulator.machine.memory.tensor import Tensor
from workbench.emulator.numerics import casts
from workbench.emulator.numerics.operand_values import read_like
from workbench.emulator.numerics.operators import COMPARISONS, find_operator
from workbench.emulator.rules.operands import SBUF, expect_int32
from workbench.emulator.rules.signature import INT32, Number, Tile, takes

__all__ = ["affine_select", "iota"]

Pattern = Sequence[Sequence[int]]

_PATTERN_DIMENSIONS = 4


PATTERN_DEPTH = Rule(
    "deep-iota-pattern",
    "invalid-operand",
    f"The pattern has more than {_PATTERN_DIMENSIONS} dimensions",
)
DEEP_DST = Rule(
    "affine-select-deep-dst",
    "NCC_INLA001",
    "The dst of affine_select has four dimensions",
    "Pass a view with its free dimensions flattened, or loop over one of them",
)


@takes(PATTERN_DEPTH, dst=Tile(SBUF), channel_multiplier=INT32)
def iota(
    call: Call,
    dst: Tensor,
    pattern: Pattern,
    offset: int | VirtualRegister = 0,
    channel_multiplier: int = 0,
    name: str | None = None,
) -> None:
    """Write `offset + partition * channel_multiplier` plus a pattern of `[step, count]` pairs."""
    _check_pattern(call, dst, pattern, offset)
    if not call.issue("gpsimd", (), (dst,), name):
        return
    word = dtypes.uint32 if dst.dtype is dtypes.uint32 else dtypes.int32
    values = _affine(call, dst, pattern, offset, channel_multiplier, word)
    if word is dtypes.uint32:
        call.write(dst, values.view(np.uint32))
    else:
        call.write(dst, casts.convert(call, values, dtypes.int32, dst.dtype))


@takes(
    PATTERN_DEPTH, DEEP_DST,
    dst=Tile(SBUF), on_true_tile=Tile(SBUF, like="dst"), on_false_value=Number(),
    channel_multiplier=INT32,
)  # fmt: skip
def affine_select(
    call: Call,
    dst: Tensor,
    pattern: Pattern,
    channel_multiplier: int,
    on_true_tile: Tensor,
    on_false_value: float,
    cmp_op: Any = np.equal,
    offset: int | VirtualRegister = 0,
    name: str | None = None,
) -> None:
    """Keep `on_true_tile` where `cmp_op(pattern, 0)` holds, for a pattern like that of `iota`."""
    _check_pattern(call, dst, pattern, offset)
    if dst.ndim > 3:
        call.broke(DEEP_DST, f"dst has shape {dst.shape}")
    comparison = find_operator(call, cmp_op, "cmp_op", COMPARISONS)
    if not call.issue("gpsimd", (on_true_tile,), (dst,), name, ops=(comparison.name,)):
        return
    tested = _affine(call, dst, pattern, offset, channel_multiplier, dtypes.int32)
    kept = comparison.apply(tested, 0) != 0
    values = read_like(call, on_true_tile, dst)
    if on_true_tile.dtype is not dst.dtype:
        # Elements that are not selected are not converted, so they cannot saturate.
        selected = np.where(kept, values, np.zeros((), values.dtype))
        values = casts.convert(call, selected, on_true_tile.dtype, dst.dtype)
    if not kept.all():
        values = np.where(kept, values, casts.from_number(call, on_false_value, dst.dtype))
    call.write(dst, values)


def _check_pattern(call: Call, dst: Tensor, pattern: Any, offset: Any) -> None:
    try:
        pairs = tuple((step.__index__(), count.__index__()) for step, count in pattern)
    except (AttributeError, TypeError, ValueError):
        call.stop(OPERAND, f"pattern must hold [step, count] pairs of ints: {pattern!r}")
    counts = [count for _, count in pairs]
    if math.prod(counts) != dst._region.free_size or min(counts, default=0) < 0:
        call.stop(
            OPERAND,
            f"pattern {pattern} has {math.prod(counts)} elements, but a partition of dst, "
            f"of shape {dst.shape}, has {dst._region.free_size}",
        )
    if len(pairs) > _PATTERN_DIMENSIONS:
        call.broke(
            PATTERN_DEPTH,
            f"pattern has {len(pairs)} dimensions and the limit is {_PATTERN_DIMENSIONS}",
        )
    if isinstance(offset, VirtualRegister):
        call.use(offset)
    else:
        expect_int32(call, "offset", offset)


def _affine(
    call: Call, dst: Tensor, pattern: Pattern, offset: Any, multiplier: int, word: dtypes.DType
) -> Any:
    start = int(offset.value or 0) if isinstance(offset, VirtualRegister) else int(offset)
    reaches = [int(step) * (count - 1) for step, count in ((multiplier, dst.shape[0]), *pattern)]
    low = start + sum(reach for reach in reaches if reach < 0)
    high = start + sum(reach for reach in reaches if reach > 0)
    least, greatest = word.low, word.high
    if dst.size and (low < least or high > greatest):
        call.broke(
            UNDEFINED,
            f"the pattern reaches {low if low < least else high}, outside {least} to {greatest}. "
            "The docs do not say what that gives; the emulator keeps the low 32 bits",
        )
    row = np.zeros((), np.uint32)
    for step, count in pattern:
        row = row[..., None] + _ramp(step, count)
    column = _ramp(multiplier, dst.shape[0]) + np.uint32(start % 2**32)
    return (column[:, None] + row.reshape(-1)).view(np.int32).reshape(dst.shape)


def _ramp(step: int, count: int) -> np.ndarray:
    return np.arange(count, dtype=np.uint32) * np.uint32(int(step) % 2**32)
