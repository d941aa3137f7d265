"""The memory behind tensors."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from workbench.core.platform.environment import MAX_BYTES_VARIABLE
from workbench.core.platform.targets import PARTITIONS
from workbench.core.trace import ON_CHIP, Buffer, Region
from workbench.core.values.dtypes import DType
from workbench.emulator.machine.cores.faults import EMULATOR_LIMIT
from workbench.emulator.machine.cores.running import Core, Machine, stop, user_stack

# What AWS's simulator leaves in fresh integer tiles. Float tiles hold NaN.
_FRESH_INTEGER = 4


class Storage:
    """A buffer's bytes. They are freed with its last tensor; the trace keeps only the `Buffer`."""

    __slots__ = ("_pitch", "buffer", "bytes", "machine", "shadow", "widened", "written")

    def __init__(self, machine: Machine, buffer: Buffer) -> None:
        self.buffer = buffer
        self.bytes: Any = None  # stays None in a run that skips the arithmetic
        self.shadow: Any = None  # exact values, in a run that diagnoses
        self.written = False
        self.widened: dict[Any, np.ndarray] = {}  # float32 copies of views, until the next write
        self.machine = machine
        self._pitch = buffer.row_bytes

    def reserve(self) -> None:
        size, memory = self.buffer.nbytes, self.machine.memory
        self.bytes = memory.take(size)
        if self.bytes is None:
            stop(
                EMULATOR_LIMIT,
                f"a {self.buffer.dtype} tensor of shape {self.buffer.shape} takes {size:,} bytes, "
                f"which brings the kernel past the limit of {memory.limit:,}. "
                f"If that size is meant, raise {MAX_BYTES_VARIABLE}",
            )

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
        start = region.offset * dtype.itemsize
        strides = [stride * dtype.itemsize for stride in region.strides]
        if self._pitch != self.buffer.row_bytes:
            partition, byte = divmod(start, self.buffer.row_bytes)
            start = partition * self._pitch + byte
            strides[0] = strides[0] // self.buffer.row_bytes * self._pitch
        return np.ndarray(region.shape, dtype.storage, self.bytes, start, strides)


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
        storage.reserve()
        if contents is None:
            bits = _fresh_bits(dtype)
            storage.bytes.view(bits.dtype).fill(bits)
        else:
            storage.bytes.view(dtype.storage).reshape(contents.shape)[...] = contents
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
        storage = allocate(core, shape, dtype, "shared_hbm", name, None, role, contents)
        core.machine.shared[key] = storage
    return core.machine.shared[key]


def _place_at_address(core: Core, storage: Storage) -> bool:
    """A tile that does not fit at its address gets memory of its own; a check reports it."""
    buffer, target = storage.buffer, core.target
    if buffer.address is None or buffer.space not in ON_CHIP:
        return False
    partition, byte = buffer.address
    width = target.sbuf_partition_bytes if buffer.space == "sbuf" else target.psum_partition_bytes
    if not (
        0 <= partition <= PARTITIONS - buffer.partitions and 0 <= byte <= width - buffer.row_bytes
    ):
        return False
    if buffer.space not in core.state:
        # All ones is NaN in every float type.
        core.state[buffer.space] = np.full((PARTITIONS, width), 0xFF, np.uint8)
    storage.place(core.state[buffer.space], partition, byte)
    return True
