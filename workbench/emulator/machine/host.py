"""Takes a launch's arguments to the device, and its results back."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from workbench.core.rules import RULES
from workbench.core.trace import row_major_strides
from workbench.core.values import dtypes
from workbench.core.values.arrays import PerRank, Spec, as_array, as_torch, is_array, is_torch
from workbench.core.values.dtypes import DType, as_dtype
from workbench.core.values.nested import map_parts, overlapping
from workbench.emulator.machine import cores
from workbench.emulator.machine.memory import Tensor, allocate, tensor_over


def _is_foreign_dtype(value: Any) -> bool:
    scalar_type = isinstance(value, type) and issubclass(value, np.generic)
    return scalar_type or isinstance(value, np.dtype) or is_torch(value, "dtype")


class HostValues:
    """One rank's arguments and results."""

    def __init__(self, core: cores.Core) -> None:
        self._core = core
        # By the argument's id: the argument, which keeps that id in use, its array and its tensor.
        self._inputs: dict[int, tuple[Any, Any, Tensor]] = {}
        self._dense: dict[tuple[int, int], tuple[np.ndarray, Tensor]] = {}  # by span of memory
        self._specs: dict[str, Tensor] = {}
        self._in_torch = False
        self.inputs: list[tuple[Tensor, np.ndarray | None]] = []  # each buffer, and its values
        self.returned: list[Tensor] = []

    def to_device(self, value: Any, name: str) -> Any:
        if isinstance(value, PerRank):
            return self.to_device(value[self._core.rank], name)
        if isinstance(value, Spec):
            return self._spec_tensor(value, name)
        if is_array(value) and not isinstance(value, Tensor):
            return self._array_tensor(value, name)
        if _is_foreign_dtype(value):
            return self._dtype(value, name)
        self._core.machine.front_end.check_argument(value, name)
        # An object without tensors, such as a group of all the ranks, is walked once for them all.
        plain = self._core.machine.shared.setdefault("objects without tensors", set())
        converted = value if id(value) in plain else map_parts(self.to_device, value, name)
        if converted is value:
            plain.add(id(value))
        return converted

    @staticmethod
    def _dtype(dtype: Any, name: str) -> DType:
        try:
            return as_dtype(dtype)
        except TypeError as error:
            raise TypeError(f"argument {name}: {error}") from None

    def _new_input(self, value: np.ndarray | Spec, name: str) -> Tensor:
        dtype, shape = self._dtype(value.dtype, name), value.shape or (1,)
        contents = None if isinstance(value, Spec) else value
        storage = allocate(self._core, shape, dtype, "shared_hbm", name, None, "input", contents)
        self.inputs.append((tensor_over(storage, dtype), contents))
        return self.inputs[-1][0]

    def _spec_tensor(self, spec: Spec, name: str) -> Tensor:
        if self._core.settings.computes:
            raise TypeError(f"{name} is a Spec, which has no data: pass an array, or use estimate")
        if name not in self._specs:
            self._specs[name] = self._new_input(spec, name)
        return self._specs[name]

    def _array_tensor(self, value: Any, name: str) -> Tensor:
        if id(value) not in self._inputs:
            self._in_torch |= is_torch(value)
            try:
                array = np.asarray(as_array(value))
            except TypeError as error:
                raise TypeError(f"argument {name}: {error}") from None
            self._inputs[id(value)] = value, array, self._tensor_for(array, name)
        return self._inputs[id(value)][2]

    def _tensor_for(self, array: np.ndarray, name: str) -> Tensor:
        """Dense arrays over the very same bytes are views of one buffer, as checks must know."""
        if not (array.flags.c_contiguous and array.dtype.isnative and array.size):
            return self._new_input(array, name)
        span = byte_bounds(array)
        if span not in self._dense:
            self._dense[span] = array, self._new_input(array, name)
            return self._dense[span][1]
        shape, dtype = array.shape or (1,), self._dtype(array.dtype, name)
        return self._dense[span][1]._restride(shape, row_major_strides(shape), 0, dtype)

    def share_memory(self) -> None:
        """Dense arguments that overlap in part on the host do so on the device too."""
        for group in overlapping(self._dense.values() if self._core.computes else ()):
            spans = [byte_bounds(array) for array, _ in group]
            start = spans[0][0]
            memory = np.empty(max(high for _, high in spans) - start, np.uint8)
            for (low, high), (_, tensor) in zip(spans, group, strict=True):
                memory[low - start : high - start] = tensor._storage.bytes
                tensor._storage.bytes = memory[low - start : high - start]

    def to_host(self, value: Any, name: str = "") -> Any:
        if not isinstance(value, Tensor):
            return map_parts(self.to_host, value, name)
        self._check_output(value)
        self.returned.append(value)
        self._core.machine.trace.outputs.append(value._region)
        if not self._core.machine.computes:
            return Spec(value.shape, value.dtype)
        elements = np.require(value._elements(), requirements="C")
        array = elements != 0 if value.dtype is dtypes.bool_ else elements
        return as_torch(array) if self._in_torch else array

    def _check_output(self, tensor: Tensor) -> None:
        machine, buffer = self._core.machine, tensor._region.buffer
        if tensor.is_indirect():
            message = "the kernel returns an indirect view. Copy it to a tensor and return that"
            raise RULES[cores.OPERAND].fatal(message, buffer.stack)
        machine.trace.notes += machine.front_end.check_output(buffer)

    def written(self) -> list[tuple[Any, Tensor]]:
        """Each argument that the kernel stored to, with its tensor."""
        inputs = self._inputs.values() if self._core.machine.computes else ()
        return [(given, tensor) for given, _, tensor in inputs if tensor._storage.written]
