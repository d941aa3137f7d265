"""The memory behind tensors."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from workbench.core.platform.environment import MAX_BYTES_VARIABLE
from workbench.core.platform.targets import PARTITIONS
from workbench.core.trace import ON_CHIP, Buffer, Region
from workbench.core.values.dtypes import DType, as_dtype
from workbench.emulator.machine.cores.faults import EMULATOR_LIMIT
from workbench.emulator.machine.cores.running import Core, Machine, stop, user_stack
from workbench.emulator.machine.cores.steps import Allocation, Bindings

# What AWS's simulator leaves in fresh integer tiles. Float tiles hold NaN.
_FRESH_INTEGER = 4


class Storage:
    """A buffer's bytes. They are freed with its last tensor; the trace keeps only the `Buffer`."""

    __slots__ = (
        "__weakref__", "_pitch", "buffer", "bytes", "machine", "products", "shadow", "widened",
        "written",
    )  # fmt: skip

    def __init__(self, machine: Machine, buffer: Buffer) -> None:
        self.buffer = buffer
        self.bytes: Any = None  # stays None in a run that skips the arithmetic
        self.shadow: Any = None  # exact values, in a run that diagnoses
        self.written = False
        self.products: Any = None  # in PSUM, which bytes matmuls have written
        self.widened: dict[Any, np.ndarray] = {}  # float32 copies of views, until the next write
        self.machine = machine
        self._pitch = buffer.row_bytes

    def reserve(self, contents: np.ndarray | None, is_first_pass: bool = False) -> None:
        size, memory = self.buffer.nbytes, self.machine.memory
        dtype = cast(DType, self.buffer.dtype)
        if is_first_pass and self.buffer.space in ON_CHIP and self.machine.ranks == 1:
            self.bytes = self.machine.tiles.take(size)
            if self.bytes is None:
                self.machine.go_on_without_values()
                return
        else:
            self.bytes = memory.take(size)
        if self.bytes is None:
            stop(
                EMULATOR_LIMIT,
                f"a {self.buffer.dtype} tensor of shape {self.buffer.shape} takes {size:,} bytes, "
                f"which brings the kernel past the limit of {memory.limit:,}. "
                f"If that size is meant, raise {MAX_BYTES_VARIABLE}",
            )
        if contents is None:
            bits = _fresh_bits(dtype)
            self.bytes.view(bits.dtype).fill(bits)
        else:
            self.bytes.view(dtype.storage).reshape(contents.shape or -1)[...] = contents

    def take_over(self, later: Storage) -> None:
        """A tile that outlives its loop holds what the last iteration left in it."""
        if self.bytes is not None and later.bytes is not None and self.buffer.address is None:
            self.bytes[...] = later.bytes
            self.widened.clear()

    def check_view_size(self, region: Region) -> None:
        """A view that repeats elements can be far larger than its buffer, and as slow to use."""
        options = self.machine.options
        if options.computes and region.nbytes > options.max_bytes:
            stop(
                EMULATOR_LIMIT,
                f"a view of shape {region.shape} spans {region.nbytes:,} bytes, past the limit of "
                f"{options.max_bytes:,}. If that size is meant, raise {MAX_BYTES_VARIABLE}",
            )

    def place(self, memory: np.ndarray, partition: int, byte: int) -> None:
        """Live inside `memory`, so that tiles at one address overlap as they do on the device."""
        self._pitch = memory.shape[1]
        self.bytes = memory.reshape(-1)[partition * self._pitch + byte :]

    def view(self, region: Region, dtype: DType) -> np.ndarray:
        """The region's elements in place, without regard to any indirection."""
        start, strides = region.in_bytes(self._pitch)
        return np.ndarray(region.shape, dtype.storage, self.bytes, start, strides)


@dataclass(slots=True, eq=False)
class _Allocation(Allocation):
    buffer: Buffer
    contents: np.ndarray | None
    is_shared: bool

    def uses(self) -> Iterable[Any]:
        return (self.buffer,)

    changes = uses

    def perform(self, bindings: Bindings) -> None:
        old, core = self.buffer, bindings.core
        core.pinned_stack, dtype = old.stack, as_dtype(old.dtype)
        if self.is_shared:
            storage = allocate_shared(core, old.shape, dtype, old.name, self.contents)
        else:
            place = old.space, old.name, old.address, old.role
            storage = allocate(core, old.shape, dtype, *place, self.contents)
        bindings.storages[old] = storage


def _recorded(core: Core, storage: Storage, contents: Any, is_shared: bool) -> Storage:
    if core.steps is not None:
        kept = None if contents is None else contents.copy()
        core.steps.append(_Allocation(storage.buffer, kept, is_shared))
        if core.open_body is not None:
            core.open_body.hold(storage)
    return storage


def allocate(
    core: Core,
    shape: tuple[int, ...],
    dtype: DType,
    space: str,
    name: str = "",
    address: tuple[int, int] | None = None,
    role: str = "local",
    contents: np.ndarray | None = None,
) -> Storage:
    storage = _new_storage(core, shape, dtype, space, name, address, role, contents)
    return storage if role == "input" else _recorded(core, storage, contents, False)


def _new_storage(
    core: Core,
    shape: tuple[int, ...],
    dtype: DType,
    space: str,
    name: str,
    address: tuple[int, int] | None,
    role: str,
    contents: np.ndarray | None,
) -> Storage:
    machine = core.machine
    machine.step()
    partitions = shape[0] if space in ON_CHIP else 1
    row_bytes = math.prod(shape[space in ON_CHIP :]) * dtype.itemsize
    buffers = machine.trace.buffers
    stack = machine.kernel_place if role == "input" else user_stack()
    buffer = Buffer(
        len(buffers), name, space, shape, dtype, partitions, row_bytes, role, address,
        core.index, core.rank, stack, core.loops,
    )  # fmt: skip
    buffers.append(buffer)
    storage = Storage(machine, buffer)
    if core.computes and not _place_at_address(core, storage):
        storage.reserve(contents, is_first_pass=core.steps is not None)
    return storage


@functools.cache
def _fresh_bits(dtype: DType) -> np.ndarray:
    """As an unsigned integer, with which NumPy fills many times as fast as with a narrow float."""
    value = _FRESH_INTEGER if dtype.storage.kind in "iu" else np.nan
    return np.array(value, dtype.storage).view(f"u{dtype.itemsize}")


def allocate_shared(
    core: Core, shape: tuple[int, ...], dtype: DType, name: str, contents: np.ndarray | None = None
) -> Storage:
    """Shared HBM: the same allocation on each core of a rank gives the same memory."""
    role = "local" if contents is None else "constant"
    if core.options.lnc == 1:
        return allocate(core, shape, dtype, "shared_hbm", name, None, role, contents)
    data = None if contents is None else contents.tobytes()
    key = core.next_visit(("shared_hbm", core.rank, name, shape, dtype, data))
    if key not in core.machine.shared:
        storage = _new_storage(core, shape, dtype, "shared_hbm", name, None, role, contents)
        core.machine.shared[key] = storage
    return _recorded(core, core.machine.shared[key], contents, True)


def _place_at_address(core: Core, storage: Storage) -> bool:
    """A tile that does not fit at its address gets memory of its own; a check reports it."""
    buffer = storage.buffer
    if buffer.address is None or (width := buffer.shared_pitch(core.target)) is None:
        return False
    if buffer.space not in core.state:
        # All ones is NaN in every float type.
        core.state[buffer.space] = np.full((PARTITIONS, width), 0xFF, np.uint8)
    storage.place(core.state[buffer.space], *buffer.address)
    return True
