"""New tensors."""

from __future__ import annotations

from typing import Any

from workbench.emulator.dtypes import as_dtype
from workbench.emulator.enums import MemoryRegion
from workbench.emulator.machine import current_core
from workbench.emulator.storage import allocate, allocate_shared
from workbench.emulator.tensor import NkiTensor, tensor_over

__all__ = ["ndarray"]


def ndarray(
    shape: tuple[int, ...],
    dtype: Any,
    buffer: MemoryRegion = MemoryRegion.sbuf,
    name: str = "",
    address: tuple[int, int] | None = None,
) -> NkiTensor:
    """A tensor that holds nothing yet."""
    core, shape, dtype = current_core(), tuple(map(int, shape)), as_dtype(dtype)
    if buffer is MemoryRegion.shared_hbm:
        return tensor_over(allocate_shared(core, shape, dtype, name), dtype)
    return tensor_over(allocate(core, shape, dtype, buffer._value_, name, address), dtype)
