"""A strided view of a buffer: what instructions take as an operand."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NoReturn, Self

import numpy as np

from workbench.core.findings import Finding, KernelError
from workbench.core.trace import ON_CHIP, Region, new_region, whole
from workbench.core.values.dtypes import DType
from workbench.emulator.machine.cores.faults import OPERAND
from workbench.emulator.machine.cores.registers import Register
from workbench.emulator.machine.cores.running import stop
from workbench.emulator.machine.memory import layout
from workbench.emulator.machine.memory.layout import Layout
from workbench.emulator.machine.memory.storage import Storage


@dataclass(frozen=True)
class Indirection:
    """A run-time addition to a view's offset: each value of `index`, times `stride`."""

    kind: str  # scalar, vector or free
    index: Tensor | Register
    stride: int
    last: int | None = None  # the greatest valid index, where less than the buffer bounds it


class Tensor:
    """A view of SBUF, PSUM or HBM. On chip, dimension 0 runs across partitions.

    A front end subclasses it with the methods that its kernels call. What they must not see here
    starts with an underscore.
    """

    def __init__(
        self,
        storage: Storage,
        region: Region,
        dtype: DType,
        indirection: Indirection | None = None,
    ) -> None:
        self._storage = storage
        self._region = region
        self._indirection = indirection
        self._array: np.ndarray | None = None
        # Kernels make empty or overlong views and then skip them, so only a use is a fault.
        self._fault: Finding | None = None
        self._space = region.buffer.space
        self.dtype = dtype
        self.shape = region.shape

    @property
    def strides(self) -> tuple[int, ...]:
        return self._region.strides

    @property
    def offset(self) -> int:
        return self._region.offset

    @property
    def name(self) -> str:
        return self._region.buffer.name

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def is_contiguous(self) -> bool:
        """Whether the view is dense and row-major: within each partition, if on chip."""
        first = self._space in ON_CHIP
        return layout.is_dense(self.shape[first:], self.strides[first:])

    def is_indirect(self) -> bool:
        """Whether the view has an index that is known only at run time."""
        return self._indirection is not None

    def __getitem__(self, key: Any) -> Self:
        raise NotImplementedError("each front end has its own rules of indexing")

    def _has_values(self) -> bool:
        return self._storage.machine.computes and not (self._indirection or self._fault)

    def _describe(self) -> str:
        return f"a {self.shape} {self.dtype} tensor in {self._space}"

    def _elements(self) -> np.ndarray:
        if self._array is None:
            if self._fault is not None:
                raise KernelError([self._fault])
            self._array = self._storage.view(self._region, self.dtype)
        return self._array

    @property
    def _layout(self) -> Layout:
        return Layout(self.shape, self._region.strides, self._region.offset)

    def _restride(
        self,
        shape: Any,
        strides: Any,
        offset: int | None = None,
        dtype: DType | None = None,
        indirection: Indirection | None = None,
    ) -> Self:
        dtype = dtype or self.dtype
        indirection = indirection or self._indirection
        if len(shape) < 2 and (not shape or self._space in ON_CHIP):
            shape, strides = (*shape, 1), (*strides, 1)
        buffer, kind = self._region.buffer, indirection.kind if indirection else ""
        offset = self._region.offset if offset is None else offset
        region = new_region(
            (buffer, dtype, dtype.itemsize, tuple(shape), tuple(strides), offset, kind, None)
        )
        view = type(self)(self._storage, region, dtype, indirection)
        view._fault = self._fault
        return view

    def _refuse(self, message: str) -> NoReturn:
        stop(OPERAND, f"{self._describe()}: {message}")


def tensor_over(storage: Storage, dtype: DType) -> Any:
    """The whole buffer, in the tensor class of the running kernel's front end."""
    return storage.machine.front_end.tensor_type(storage, whole(storage.buffer), dtype)
