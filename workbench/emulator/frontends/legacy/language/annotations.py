"""`neuronxcc.nki.typing`."""

from __future__ import annotations

from typing import Any

from workbench.core.values.arrays import Spec
from workbench.emulator.frontends.legacy.grid import flushed_program
from workbench.emulator.frontends.legacy.tensors.operands import tile_of
from workbench.emulator.frontends.legacy.tensors.view import machine_dtype
from workbench.emulator.frontends.nki import annotations as current
from workbench.emulator.frontends.nki.lowering import nisa

__all__ = ["mutable", "mutable_tensor", "scalar", "tensor"]


class mutable:
    """`tensor[mutable]` is another spelling of `mutable_tensor`."""


class tensor(current.tensor):
    """`tensor[128, 512]` annotates. `tensor[[128, 512], dtype]` is an argument without values."""

    def __class_getitem__(cls, key: Any) -> Any:
        if key is mutable:
            return mutable_tensor
        match key:
            case (list() | tuple() as shape, dtype) if cls is tensor:
                return Spec(tuple(shape), machine_dtype(dtype))
        return super().__class_getitem__(key)


class mutable_tensor(tensor):
    """A parameter that the kernel writes to, and returns."""


def scalar(x: Any) -> int:
    """A tile's one element, as the count of a loop on the device: `for _ in range(scalar(n))`."""
    tile, register = tile_of(x, "x"), nisa.register_alloc()
    flushed_program()
    nisa.register_load(register, tile._read())
    return register.known()
