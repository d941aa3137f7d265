"""What assignment and operators do to tensors, in terms of instructions."""

from __future__ import annotations

from typing import Any

from workbench.emulator.language import elementwise
from workbench.emulator.lowering import fill, nisa
from workbench.emulator.machine import note
from workbench.emulator.tensor import NkiTensor
from workbench.trace import ERROR, ON_CHIP


def assign(dst: NkiTensor, value: Any) -> None:
    if not isinstance(value, NkiTensor):
        fill(dst, value)
    elif dst._space in ON_CHIP and value._space in ON_CHIP:
        nisa.tensor_copy(dst, value)
    else:
        nisa.dma_copy(dst, value)


def apply_operator(name: str, left: Any, right: Any) -> NkiTensor:
    note(
        "wont-compile",
        ERROR,
        f"Python's operators do not work on tensors. Write nl.{name}(x, y), or nisa.tensor_tensor "
        f"with op=nl.{name}. To choose by a tensor's values, use nl.where or a device loop",
    )
    return getattr(elementwise, name)(left, right)
