"""Resolves a view's run-time indices, and moves data through them."""

from __future__ import annotations

import numpy as np

from workbench.emulator.machine import fail
from workbench.emulator.tensor import NkiTensor, VirtualRegister


class Resolved:
    """An indirect view with its indices read. `kept` marks those that are within bounds."""

    def __init__(self, tensor: NkiTensor, skip_out_of_bounds: bool) -> None:
        indirection, region = tensor._indirection, tensor._region
        assert indirection is not None
        index = indirection.index
        raw = [index.value] if isinstance(index, VirtualRegister) else index._elements()
        self.tensor = tensor
        self.indices = np.array(raw, np.int64).reshape(-1)
        shifts = self.indices * indirection.stride
        low, high = region.span()
        elements = region.buffer.row_bytes // region.itemsize
        self.kept = (self.indices >= 0) & (low + shifts >= 0) & (high + shifts <= elements)
        if not skip_out_of_bounds and not self.kept.all():
            partition = int(np.argmin(self.kept))
            last = (elements - high) // max(indirection.stride, 1)
            fail(
                "out-of-bounds",
                f"the index in partition {partition} is {self.indices[partition]}, outside 0 to "
                f"{last}. Fix the index, or pass oob_mode=nisa.oob_mode.skip to drop such rows",
            )
        self.shifts = shifts[self.kept]
        self.region = region._replace(shifts=self.shifts)

    def _rows(self) -> np.ndarray:
        """A view whose row i is the pattern shifted by i elements."""
        region = self.tensor._region
        reach = int(self.shifts.max()) + 1
        rows = region._replace(shape=(reach, *region.shape[1:]), strides=(1, *region.strides[1:]))
        return self.tensor._storage.view(rows, self.tensor.dtype)

    def _shifted(self) -> np.ndarray:
        region = self.tensor._region
        shifted = region._replace(offset=region.offset + int(self.shifts[0]))
        return self.tensor._storage.view(shifted, self.tensor.dtype)

    def read(self) -> np.ndarray:
        """The view's values, with zeros for indices that were skipped."""
        values = np.zeros(self.tensor.shape, self.tensor.dtype.storage)
        if self.shifts.size and self.region.indirect == "scalar":
            values[...] = self._shifted()
        elif self.shifts.size:
            values[self.kept] = self._rows()[self.shifts]
        return values

    def write(self, values: np.ndarray) -> None:
        if self.shifts.size and self.region.indirect == "scalar":
            self._shifted()[...] = values
        elif self.shifts.size:
            self._rows()[self.shifts] = np.broadcast_to(values, self.tensor.shape)[self.kept]
