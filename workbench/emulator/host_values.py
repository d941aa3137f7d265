"""Carries a launch's arguments onto the emulated device, and its results back."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.arguments import integer
from workbench.emulator import dtypes
from workbench.emulator.dtypes import as_dtype
from workbench.emulator.machine import Core
from workbench.emulator.storage import allocate
from workbench.emulator.tensor import NkiTensor, tensor_over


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


class HostValues:
    """One rank's arguments and results."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._inputs: dict[int, tuple[Any, NkiTensor]] = {}

    def to_device(self, value: Any, name: str) -> Any:
        if isinstance(value, PerRank):
            return self.to_device(value[self._core.rank], name)
        if type(value) in (tuple, list):
            return type(value)(self.to_device(v, f"{name}[{i}]") for i, v in enumerate(value))
        if not isinstance(value, np.ndarray | Spec):
            return value
        if isinstance(value, Spec) and self._core.computes:
            raise TypeError(f"{name} is a Spec, which has no data: pass an array, or use estimate")
        if id(value) not in self._inputs or isinstance(value, Spec):
            try:
                dtype = as_dtype(value.dtype)
            except TypeError as error:
                raise TypeError(f"argument {name}: {error}") from None
            contents = value if isinstance(value, np.ndarray) else None
            storage = allocate(
                self._core, value.shape or (1,), dtype, "shared_hbm", name, None, "input", contents
            )
            self._inputs[id(value)] = value, tensor_over(storage, dtype)
        return self._inputs[id(value)][1]

    def to_host(self, value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(self.to_host, value))
        if not isinstance(value, NkiTensor):
            return value
        self._core.machine.trace.outputs.append(value._region)
        if not self._core.computes:
            return Spec(value.shape, value.dtype)
        elements = np.ascontiguousarray(value._elements())
        return elements != 0 if value.dtype is dtypes.bool_ else elements

    def write_back(self) -> None:
        """Done last, so that a kernel which fails leaves its inputs as they were."""
        for array, tensor in self._inputs.values():
            if self._core.computes and tensor._storage.written:
                array[...] = tensor._elements().reshape(array.shape)
