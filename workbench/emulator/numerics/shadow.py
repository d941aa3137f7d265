"""Runs the emulator's own instructions on float64 shadows of every float tensor.

A tensor's bytes still hold its values, rounded. Beside each shadow value lie the bits that were
stored with it, and it counts only while those are still there. So a write through another dtype,
or through another tile at the same address, needs no bookkeeping.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from workbench.core.findings import Line
from workbench.core.platform.ops import OPS
from workbench.core.values import dtypes
from workbench.emulator.machine.call import Call
from workbench.emulator.machine.cores import Core
from workbench.emulator.machine.memory import Storage, Tensor
from workbench.emulator.machine.watchers import Operand, Sampler, WatchedCall
from workbench.emulator.numerics.casts import EXACT
from workbench.emulator.numerics.operators import OPERATORS

# Adding one of these to a float32 is how a kernel rounds to an integer.
_ROUNDERS = (2.0**23, -(2.0**23), 1.5 * 2**23, -1.5 * 2**23)


@functools.cache
def _plain_dtype(name: str) -> dtypes.DType:
    dtype = dtypes.DType(name)
    dtype.storage = np.dtype(name)
    dtype.itemsize = dtype.storage.itemsize
    return dtype


def _twins(tensor: Tensor) -> list[Tensor]:
    """The same view of the shadow values, and of the bits that were stored with them."""
    storage, dtype = tensor._storage, tensor.dtype
    kinds = _plain_dtype("float64"), _plain_dtype(f"u{dtype.itemsize}")
    if storage.shadow is None:
        storage.shadow = {}
    if dtype not in storage.shadow:
        storage.shadow[dtype] = [Storage(storage.machine, storage.buffer) for _ in kinds]
        for twin, kind in zip(storage.shadow[dtype], kinds, strict=True):
            twin.bytes = np.zeros(storage.buffer.nbytes // dtype.itemsize, kind.storage)
    return [
        Tensor(twin, tensor._region, kind, tensor._indirection)
        for twin, kind in zip(storage.shadow[dtype], kinds, strict=True)
    ]


def _merged(stored: np.ndarray, exact: np.ndarray, bits: np.ndarray) -> np.ndarray:
    current = stored.view(bits.dtype) == bits
    return exact if current.all() else np.where(current, exact, stored.astype(np.float64))


def _has_shadow(tensor: Tensor) -> bool:
    return tensor.dtype in (tensor._storage.shadow or ())


class _ShadowCall(WatchedCall):
    watcher: Shadow
    _shadowed = False  # whether it reads shadow values
    _unstored: tuple[Tensor, ...] = ()

    def prepare(self, reads: tuple[Tensor, ...], writes: tuple[Tensor, ...]) -> None:
        instruction = self.instruction
        self._unstored = writes
        self._shadowed = (
            bool(writes)
            and OPS[self.op].kind != "register"
            and not any(tensor.dtype.is_packed for tensor in reads + writes)
            and not any(
                name in OPERATORS and OPERATORS[name].bitvec for name in instruction.operators
            )
        )
        rounds = (instruction.file, instruction.line) in self.watcher.rounding_lines
        EXACT.set(self._shadowed and not rounds and not self._rounds_on_purpose(reads))

    def _rounds_on_purpose(self, reads: tuple[Tensor, ...]) -> bool:
        if any(value in _ROUNDERS for value in self.instruction.constants.values()):
            return True
        if not OPS[self.op].pairwise or reads[1].dtype is not dtypes.float32 or not reads[1].size:
            return False
        tile = super().read(reads[1])
        fits = tile.flat[0] in (0, *_ROUNDERS) and tile.any()
        return bool(fits and np.isin(tile, (0, *_ROUNDERS)).all())

    def _resolved_as(self, tensor: Tensor, twin: Tensor) -> Any:
        resolved = copy.copy(self.resolved(tensor))
        resolved.tensor = twin
        return resolved

    def read(self, tensor: Tensor) -> np.ndarray:
        stored = super().read(tensor)
        if not self._shadowed or tensor.dtype not in dtypes.FLOATS:
            return stored
        if not _has_shadow(tensor):
            return stored.astype(np.float64)
        exact, bits = (
            self._resolved_as(tensor, twin).read() if twin._indirection else twin._elements()
            for twin in _twins(tensor)
        )
        return _merged(stored, exact, bits)

    def write(self, tensor: Tensor, values: Any) -> None:
        if tensor.dtype not in dtypes.FLOATS:
            super().write(tensor, values)
            return
        exact = np.asarray(values)
        exact = exact.reshape(tensor.shape) if exact.ndim else exact
        stored = exact.astype(tensor.dtype.storage)
        super().write(tensor, stored)
        for twin, new in zip(
            _twins(tensor), (exact, stored.view(f"u{stored.itemsize}")), strict=True
        ):
            if twin._indirection:
                self._resolved_as(tensor, twin).write(new)
            else:
                twin._elements()[...] = new
        self._unstored = tuple(other for other in self._unstored if other is not tensor)

    def _finish(self) -> None:
        EXACT.set(False)
        for tensor in self._unstored:  # written in place, in its own precision
            if _has_shadow(tensor):
                self.write(tensor, super().read(tensor))
        super()._finish()


class Shadow(Sampler):
    """A run in which only `rounding_lines` round as the device does."""

    def __init__(
        self, chosen: Mapping[Operand, np.ndarray], rounding_lines: Collection[Line] = ()
    ) -> None:
        super().__init__(chosen)
        self.rounding_lines = frozenset(rounding_lines)

    def new_call(self, op: str, core: Core, attrs: dict[str, Any]) -> Call:
        return _ShadowCall(self, op, core, attrs)

    def values_of(self, tensor: Tensor, index: Any) -> np.ndarray:
        views = [tensor, *_twins(tensor)] if _has_shadow(tensor) else [tensor]
        stored, *twins = (view._elements()[index] for view in views)
        return _merged(stored, *twins) if twins else stored
