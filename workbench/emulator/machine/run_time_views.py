"""Views whose elements are settled only as an instruction runs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from workbench.core.values.dtypes import DType
from workbench.emulator.machine import cores
from workbench.emulator.machine.control_flow import Register
from workbench.emulator.machine.memory import Tensor

# How many partitions share one list of offsets from `.indirect()`.
_TENSOR_ENGINE_GROUP = 32
_GROUP = 16


def index_in_use(tensor: Tensor) -> Tensor | Register:
    """The part of a view's index that is read: a pattern may have fewer rows than indices."""
    assert tensor._indirection is not None
    kind, index = tensor._indirection.kind, tensor._indirection.index
    if kind != "vector" or isinstance(index, Register):
        return index
    rows, partitions = tensor.shape[0], index.shape[0]
    if rows > index.size:
        cores.stop(
            cores.OPERAND,
            f"the pattern has {rows} rows, but vector_offset, of shape {index.shape}, has only "
            f"{index.size} indices",
        )
    return index[:rows, : -(-rows // partitions)] if rows < index.size else index


class Resolved:
    """An indirect view with its indices read. `kept` marks those that are within bounds."""

    def __init__(self, tensor: Tensor, skip_out_of_bounds: bool, engine: str = "dma") -> None:
        indirection, region = tensor._indirection, tensor._region
        assert indirection is not None
        self.tensor = tensor
        self.indices = _read_indices(tensor, engine)
        shifts = self.indices * indirection.stride
        low, high = region.span()
        elements = region.buffer.row_bytes // region.itemsize
        self.kept = (self.indices >= 0) & (low + shifts >= 0) & (high + shifts <= elements)
        last = (elements - high) // max(indirection.stride, 1)
        if indirection.last is not None:
            self.kept &= self.indices <= indirection.last
            last = indirection.last
        if not skip_out_of_bounds and not self.kept.all():
            self._refuse(last, engine)
        self.shifts = shifts if region.indirect == "free" else shifts[self.kept]
        recorded = np.unique(shifts) if region.indirect == "free" else self.shifts
        self.region = region._replace(shifts=recorded)

    def _refuse(self, last: int, engine: str) -> None:
        indirection = self.tensor._indirection
        assert indirection is not None
        at = np.unravel_index(np.argmin(self.kept), self.kept.shape)
        place = ""
        if isinstance(indirection.index, Tensor) and indirection.kind != "scalar":
            place = f" in partition {at[0] % indirection.index.shape[0]}"
        valid = f"outside 0 to {last}" if last >= 0 else "and the pattern fits the tensor at none"
        skip = ", or pass oob_mode=nisa.oob_mode.skip to drop its transfer"
        cores.stop(
            "access-out-of-bounds",
            f"the index{place} is {self.indices[at]}, {valid}. "
            f"Fix the index{skip if engine == 'dma' else ''}",
        )

    def _target(self) -> tuple[np.ndarray, Any]:
        """An array over the buffer, and the key that picks the view's elements from it."""
        region, dtype, view = self.tensor._region, self.tensor.dtype, self.tensor._storage.view
        first = int(self.shifts.min())
        reach = int(self.shifts.max()) - first + 1
        region = region._replace(offset=region.offset + first)
        if region.indirect == "scalar":
            return view(region, dtype), ...
        if region.indirect == "vector":
            # Row i of this array is the pattern, shifted by i elements.
            shape, strides = (reach, *region.shape[1:]), (1, *region.strides[1:])
            return view(region._replace(shape=shape, strides=strides), dtype), self.shifts - first
        partitions = region.shape[0]
        rows = region._replace(shape=(partitions, reach), strides=(region.strides[0], 1))
        return view(rows, dtype), (np.arange(partitions)[:, None], self.shifts - first)

    def read(self) -> np.ndarray:
        """The view's values, with zeros for indices that were skipped."""
        values = np.zeros(self.tensor.shape, self.tensor.dtype.storage)
        if self.shifts.size:
            array, key = self._target()
            values[... if self.kept.all() else self.kept] = array[key]
        return values

    def write(self, values: np.ndarray) -> None:
        if self.shifts.size:
            array, key = self._target()
            values = np.broadcast_to(values, self.tensor.shape)
            array[key] = values if self.kept.all() else values[self.kept]

    def repeats(self) -> tuple[int, np.ndarray] | None:
        """An index that occurs more than once within bounds, and the rows where it does."""
        values, counts = np.unique(self.indices[self.kept], return_counts=True)
        if counts.max(initial=0) < 2:
            return None
        repeated = int(values[np.argmax(counts > 1)])
        return repeated, np.flatnonzero(self.indices == repeated)


def _read_indices(tensor: Tensor, engine: str) -> np.ndarray:
    index = index_in_use(tensor)
    if isinstance(index, Register):
        return np.array([index.value], np.int64)
    values = index._elements().astype(np.int64).reshape(index.shape[0], -1)
    if tensor._region.indirect != "free":
        return values.T.reshape(-1)[: tensor.shape[0]]
    # Each group of partitions reads its own offsets, down each column of the index in turn.
    group = _TENSOR_ENGINE_GROUP if engine == "tensor" else _GROUP
    partitions, count = tensor.shape
    step = np.arange(count)
    rows = np.arange(partitions)[:, None] // group * group + step % group
    if rows.max() >= partitions or count > group * values.shape[1]:
        cores.stop(
            cores.OPERAND,
            f"an index of shape {index.shape} does not hold {count} offsets for each group of "
            f"{group} partitions. Pass a smaller num_elem, or a larger index",
        )
    return values[rows, step // group]


@dataclass(eq=False, repr=False)
class LateView(Tensor):
    """A view that no `Region` describes, such as one whose counts are registers.

    Each time that an instruction runs, it gets `make(call, label, base, *parts)` in its place.
    """

    make: Callable[..., Tensor]
    base: Any
    parts: tuple[Any, ...]
    shape: tuple[Any, ...]
    dtype: DType
    buffer: Any
    _space: str
    strides: Any = ()
    size: Any = None
    _indirection: Any = True  # so that nothing takes it for a plain view
    _fault = None

    def __repr__(self) -> str:
        return f"NkiTensor(shape={self.shape}, dtype={self.dtype}, buffer={self._space})"

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        self.__getitem__(name)

    def __getitem__(self, key: Any) -> NoReturn:
        view = "a view with partition_axes, or with a run-time stride or count,"
        cores.stop("not-emulated", f"{view} can only be passed whole to an instruction of nki.isa")
