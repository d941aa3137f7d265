"""Instructions that generate an affine pattern of integers."""

from __future__ import annotations

import math

import numpy as np

from workbench.emulator import casts, dtypes
from workbench.emulator.call import Call, instruction
from workbench.emulator.operands import SBUF, expect_in
from workbench.emulator.tensor import NkiTensor

__all__ = ["iota"]


def _affine(partitions: int, pattern: list[list[int]], offset: int, multiplier: int) -> np.ndarray:
    values = offset + multiplier * np.arange(partitions)
    for step, count in pattern:
        values = values[..., None] + step * np.arange(count)
    return values.astype(np.int32)


@instruction
def iota(
    call: Call,
    dst: NkiTensor,
    pattern: list[list[int]],
    offset: int = 0,
    channel_multiplier: int = 0,
    name: str | None = None,
) -> None:
    """Write `offset + partition * channel_multiplier` plus a pattern of `[step, count]` pairs."""
    expect_in(call, SBUF, dst=dst)
    if math.prod(count for _, count in pattern) != dst._region.free_size:
        call.fail("invalid-operand", f"pattern {pattern} does not fill a partition of {dst.shape}")
    if not call.issue("gpsimd", (), (dst,), name):
        return
    values = _affine(dst.shape[0], pattern, offset, channel_multiplier)
    if dst.dtype is dtypes.uint32:
        call.write(dst, values.view(np.uint32))
    else:
        call.write(dst, casts.convert(call, values, dtypes.int32, dst.dtype))
