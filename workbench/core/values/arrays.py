"""Arrays from any library, and the stand-ins for them among a call's arguments."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from workbench.core.arguments import integer
from workbench.core.values.dtypes import as_dtype


@dataclass(frozen=True, init=False)
class Spec:
    """A tensor's shape and dtype, without data: an argument for `estimate`."""

    shape: tuple[int, ...]
    dtype: str

    def __init__(self, shape: int | Iterable[int], dtype: Any) -> None:
        sizes = shape if isinstance(shape, Iterable) else (shape,)
        object.__setattr__(self, "shape", tuple(integer("each size", size) for size in sizes))
        object.__setattr__(self, "dtype", str(as_dtype(dtype)))


class PerRank(tuple[Any, ...]):
    """An argument with one value for each rank. The output is then a list, by rank."""

    __slots__ = ()


def is_torch(value: Any, kind: str = "Tensor") -> bool:
    """Only a program that has imported torch can hold its values, so it is never imported here."""
    return isinstance(value, getattr(sys.modules.get("torch"), kind, ()))


def is_tensor(value: Any) -> bool:
    """A NumPy array or a torch tensor: the kinds that a kernel can write to."""
    return isinstance(value, np.ndarray) or is_torch(value)


def is_array(value: Any) -> bool:
    """A tensor of any library, JAX's and the emulator's too, but not a NumPy scalar or its type."""
    return hasattr(type(value), "__array__") and not isinstance(value, np.generic)


def as_array(value: Any) -> Any:
    """A torch tensor on the CPU as a NumPy array over the same memory. Anything else as it is."""
    if not is_torch(value):
        return value
    if value.device.type != "cpu":
        raise TypeError(f"the tensor is on {value.device}, but must be on the CPU: pass x.cpu()")
    narrow = getattr(ml_dtypes, str(value.dtype).removeprefix("torch."), None)
    if narrow is None:
        return value.detach().numpy()
    bits = getattr(sys.modules["torch"], f"int{8 * value.element_size()}")
    return value.detach().view(bits).numpy().view(narrow)


def as_torch(array: np.ndarray) -> Any:
    torch = sys.modules["torch"]
    if not hasattr(ml_dtypes, array.dtype.name):
        return torch.from_numpy(array)
    if not hasattr(torch, array.dtype.name):
        raise TypeError(
            f"torch has no {array.dtype.name}: pass NumPy arrays, or return another dtype"
        )
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))
