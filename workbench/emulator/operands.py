"""Operand rules that many instructions share."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from workbench.emulator import enums
from workbench.emulator.call import Call
from workbench.emulator.tensor import NkiTensor
from workbench.trace import ON_CHIP

SBUF = ("sbuf",)
PSUM = ("psum",)
HBM = ("private_hbm", "shared_hbm")
DMA_REACH = SBUF + HBM


def expect_in(call: Call, spaces: tuple[str, ...], **tensors: Any) -> None:
    for label, tensor in tensors.items():
        if type(tensor) is not NkiTensor:
            call.fail("invalid-operand", f"{label} must be a tensor, not {type(tensor).__name__}")
        if tensor._space not in spaces:
            call.error(
                "invalid-operand",
                f"{label} is in {tensor._space} but must be in {' or '.join(spaces)}",
            )


def expect_alike(call: Call, dst: NkiTensor, **tensors: NkiTensor) -> None:
    """Each tensor has `dst`'s partitions, and as many elements in each."""
    for label, tensor in tensors.items():
        shape = tensor.shape
        if shape != dst.shape and (
            shape[0] != dst.shape[0] or math.prod(shape) != math.prod(dst.shape)
        ):
            call.fail(
                "invalid-operand",
                f"{label} has shape {shape} and dst {dst.shape}. They need the same number of "
                "partitions and of elements in each",
            )


def choose_engine(call: Call, engine: Any, default: str, allowed: tuple[str, ...]) -> str:
    if engine is enums.engine.unknown:
        return default
    if not isinstance(engine, enums.engine):
        call.fail("invalid-operand", f"engine must be a member of nisa.engine, not {engine!r}")
    if engine.name not in allowed:
        choices = " or ".join(allowed)
        call.error(
            "invalid-operand", f"with these operands it runs on {choices}, not {engine.name}"
        )
        return default
    return engine.name


def expect_per_partition(call: Call, data: NkiTensor, **operands: Any) -> tuple[NkiTensor, ...]:
    """Each operand is None, a constant or a (P, 1) tile. Returns the tiles, which are read."""
    tiles = []
    for label, operand in operands.items():
        if isinstance(operand, NkiTensor):
            expect_in(call, ON_CHIP, **{label: operand})
            if operand.size != operand.shape[0] or operand.shape[0] not in (1, data.shape[0]):
                call.fail(
                    "invalid-operand",
                    f"{label} has shape {operand.shape} but must be ({data.shape[0]}, 1)",
                )
            tiles.append(operand)
        elif operand is not None and not isinstance(operand, int | float | np.number):
            call.fail("invalid-operand", f"{label} must be a number or a tile, not {operand!r}")
    return tuple(tiles)


def read_like(call: Call, tensor: NkiTensor, like: NkiTensor) -> np.ndarray:
    values = call.read(tensor)
    return values if values.shape == like.shape else values.reshape(like.shape)


def read_per_partition(call: Call, operand: Any, like: NkiTensor) -> Any:
    """A constant as it is, or a (P, 1) tile shaped to broadcast against `like`."""
    if isinstance(operand, NkiTensor):
        return call.read(operand).reshape((-1,) + (1,) * (like.ndim - 1))
    return 0 if operand is None else operand
