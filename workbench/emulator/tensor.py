"""`NkiTensor`: a strided view of a buffer."""

from __future__ import annotations

import builtins
import math
import operator
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from workbench.emulator.dtypes import DType, as_dtype
from workbench.emulator.enums import MemoryRegion
from workbench.emulator.machine import fail, note
from workbench.emulator.storage import Storage, row_major_strides, whole
from workbench.trace import ERROR, ON_CHIP, Region

_MEMORY_REGIONS = {region.value: region for region in MemoryRegion}


class NKIObject:
    """The base of every class whose instances a kernel may use."""

    def __init__(self, **kwargs: Any) -> None:
        self.__dict__.update(kwargs)


class VirtualRegister(NKIObject):
    """A run-time integer. `value` is None where it comes from data that the run skipped."""

    def __init__(self, state: int | None = None, frozen: bool = False) -> None:
        self.value = state
        self.frozen = frozen


@dataclass(frozen=True)
class DynamicSlice:
    start: Any
    size: int


@dataclass(frozen=True)
class Indirection:
    """A run-time addition to a view's offset: each value of `index`, times `stride`."""

    kind: str  # scalar, vector or free
    index: NkiTensor | VirtualRegister
    stride: int


class NkiTensor(NKIObject):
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
    def buffer(self) -> MemoryRegion:
        return _MEMORY_REGIONS[self._space]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __repr__(self) -> str:
        return f"NkiTensor(shape={self.shape}, dtype={self.dtype}, buffer={self._space})"

    def _elements(self) -> np.ndarray:
        if self._array is None:
            self._array = self._storage.view(self._region, self.dtype)
        return self._array

    def _restride(
        self,
        shape: Any,
        strides: Any,
        offset: int | None = None,
        dtype: DType | None = None,
        indirection: Indirection | None = None,
    ) -> NkiTensor:
        dtype = dtype or self.dtype
        indirection = indirection or self._indirection
        region = Region(
            self._region.buffer,
            dtype,
            dtype.itemsize,
            tuple(shape),
            tuple(strides),
            self._region.offset if offset is None else offset,
            indirection.kind if indirection else "",
        )
        return NkiTensor(self._storage, region, dtype, indirection)

    def _refuse(self, message: str) -> NoReturn:
        fail("invalid-operand", f"{message} ({self!r})")

    def is_indirect(self) -> bool:
        return self._indirection is not None

    def get_pattern(self) -> list[list[int]]:
        return [[stride, count] for stride, count in zip(self.strides, self.shape, strict=True)]

    def __getitem__(self, key: Any) -> NkiTensor:
        keys = key if type(key) is tuple else (key,)
        old_shape, old_strides, offset = self.shape, self._region.strides, self._region.offset
        if any(part is Ellipsis for part in keys):
            at = [part is Ellipsis for part in keys].index(True)
            filler = (builtins.slice(None),) * (len(old_shape) - len(keys) + 1)
            keys = keys[:at] + filler + keys[at + 1 :]
        if len(keys) > len(old_shape):
            self._refuse(f"{len(keys)} indices for {len(old_shape)} dimensions")
        on_chip = self._space in ON_CHIP
        shape, strides = [], []
        for dim, part in enumerate(keys):
            extent, stride = old_shape[dim], old_strides[dim]
            if type(part) is DynamicSlice:
                part = builtins.slice(part.start, part.start + part.size)
            if type(part) is builtins.slice:
                start, stop, step = part.indices(extent)
                count = len(range(start, stop, step))
                if part.stop is not None and part.stop > extent:
                    problem = f"slice {part.start}:{part.stop} passes the end of dimension {dim}"
                    note("out-of-bounds", ERROR, f"{problem}, of size {extent}. Clamp its end")
                offset += start * stride
                shape.append(count)
                strides.append(stride * step)
                continue
            index = operator.index(part)
            if not -extent <= index < extent:
                fail("out-of-bounds", f"index {index} is outside dimension {dim}, of size {extent}")
            offset += index % extent * stride
            if on_chip and dim == 0:
                shape.append(1)
                strides.append(stride)
        shape += old_shape[len(keys) :]
        strides += old_strides[len(keys) :]
        if len(shape) < 1 + on_chip:
            shape.append(1)
            strides.append(1)
        return self._restride(shape, strides, offset)

    def permute(self, dims: tuple[int, ...]) -> NkiTensor:
        return self._restride([self.shape[d] for d in dims], [self.strides[d] for d in dims])

    def broadcast(self, dim: int, size: int) -> NkiTensor:
        shape, strides = list(self.shape), list(self.strides)
        shape[dim], strides[dim] = size, 0
        return self._restride(shape, strides)

    def expand_dim(self, dim: int) -> NkiTensor:
        shape, strides = list(self.shape), list(self.strides)
        shape.insert(dim, 1)
        strides.insert(dim, 1)
        return self._restride(shape, strides)

    def reshape_dim(self, dim: int, shape: tuple[int, ...]) -> NkiTensor:
        split = tuple(step * self.strides[dim] for step in row_major_strides(tuple(shape)))
        return self._restride(
            self.shape[:dim] + tuple(shape) + self.shape[dim + 1 :],
            self.strides[:dim] + split + self.strides[dim + 1 :],
        )

    def reshape(self, shape: tuple[int, ...]) -> NkiTensor:
        on_chip = self._space in ON_CHIP
        inner = row_major_strides(self.shape[on_chip:])
        pairs = zip(self.shape[on_chip:], self.strides[on_chip:], inner, strict=True)
        if math.prod(shape) != self.size or any(n > 1 and a != b for n, a, b in pairs):
            self._refuse(f"cannot reshape to {shape} without copying")
        return self._restride(
            shape, self.strides[:on_chip] + row_major_strides(tuple(shape[on_chip:]))
        )

    def view(self, dtype: Any) -> NkiTensor:
        new = as_dtype(dtype)
        old_size, new_size = self.dtype.itemsize, new.itemsize
        if old_size == new_size:
            return self._restride(self.shape, self.strides, dtype=new)
        return self._restride(
            (*self.shape[:-1], self.shape[-1] * old_size // new_size),
            (*(stride * old_size // new_size for stride in self.strides[:-1]), 1),
            self.offset * old_size // new_size,
            new,
        )

    def vector_select(self, dim: int, vector_offset: NkiTensor) -> NkiTensor:
        return self._restride(
            (vector_offset.shape[0], *self.shape[1:]),
            (0, *self.strides[1:]),
            indirection=Indirection("vector", vector_offset, self.strides[0]),
        )

    def ap(
        self,
        pattern: list[list[int]],
        offset: int | None = None,
        scalar_offset: NkiTensor | VirtualRegister | None = None,
        vector_offset: NkiTensor | None = None,
        indirect_dim: int = 0,
        dtype: Any = None,
    ) -> NkiTensor:
        new = self.dtype if dtype is None else as_dtype(dtype)
        strides, shape = (list(column) for column in zip(*pattern, strict=True))
        start = self.offset * self.dtype.itemsize // new.itemsize + (offset or 0)
        step = self.strides[indirect_dim] * self.dtype.itemsize // new.itemsize
        indirection = None
        if vector_offset is not None:
            indirection, strides[0] = Indirection("vector", vector_offset, step), 0
        elif scalar_offset is not None:
            indirection = Indirection("scalar", scalar_offset, step)
        return self._restride(shape, strides, start, new, indirection)


def tensor_over(storage: Storage, dtype: DType) -> NkiTensor:
    return NkiTensor(storage, whole(storage.buffer, dtype), dtype)
