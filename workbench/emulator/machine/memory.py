"""The memory behind tensors, and the strided views of it that instructions take as operands."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NoReturn, Self, cast

import numpy as np

from workbench.core.findings import Finding, KernelError
from workbench.core.platform.capabilities import DEVICE_SCALARS
from workbench.core.platform.environment import MAX_BYTES_VARIABLE
from workbench.core.platform.targets import PARTITIONS
from workbench.core.trace import ON_CHIP, Buffer, Region, new_region, row_major_strides, whole
from workbench.core.values.dtypes import DType, as_dtype, int64
from workbench.emulator.machine import cores
from workbench.emulator.machine.control_flow import Register
from workbench.emulator.machine.layout import Layout

# What AWS's simulator leaves in fresh integer tiles. Float tiles hold NaN.
_FRESH_INTEGER = 4


class Storage:
    """A buffer's bytes. They are freed with its last tensor; the trace keeps only the `Buffer`."""

    __slots__ = (
        "__weakref__", "_pitch", "buffer", "bytes", "follows_psum", "machine", "products", "shadow",
        "widened", "written",
    )  # fmt: skip

    def __init__(self, machine: cores.Machine, buffer: Buffer) -> None:
        self.buffer = buffer
        self.bytes: Any = None  # stays None in a run that skips the arithmetic
        self.shadow: Any = None  # exact values, in a run that diagnoses
        self.written = False
        self.follows_psum = False  # an nl function made it from PSUM, where AWS's leaves it
        self.products: Any = None  # in PSUM, which bytes matmuls have written
        self.widened: dict[Any, Any] = {}  # float32 copies of views, until the next write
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
            cores.stop(
                "emulator-limit",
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
        settings = self.machine.settings
        if settings.computes and region.nbytes > settings.max_bytes:
            cores.stop(
                "emulator-limit",
                f"a view of shape {region.shape} spans {region.nbytes:,} bytes, past the limit of "
                f"{settings.max_bytes:,}. If that size is meant, raise {MAX_BYTES_VARIABLE}",
            )

    def place(self, memory: np.ndarray, partition: int, byte: int) -> None:
        """Live inside `memory`, so that tiles at one address overlap as they do on the device."""
        self._pitch = memory.shape[1]
        self.bytes = memory.reshape(-1)[partition * self._pitch + byte :]

    def view(self, region: Region, dtype: DType) -> np.ndarray:
        """The region's elements in place, without regard to any indirection."""
        if dtype.itemsize == region.itemsize:
            start, strides = region.in_bytes(self._pitch)
        else:  # a shadow, whose elements are wider
            start = region.offset * dtype.itemsize
            strides = tuple(stride * dtype.itemsize for stride in region.strides)
        return np.ndarray(region.shape, dtype.storage, self.bytes, start, strides)


@dataclass(slots=True, eq=False)
class _Allocation(cores.Allocation):
    buffer: Buffer
    contents: np.ndarray | None
    is_shared: bool

    def uses(self) -> Iterable[Any]:
        return (self.buffer,)

    changes = uses

    def perform(self, bindings: cores.Bindings) -> None:
        old, core = self.buffer, bindings.core
        core.pinned_stack, dtype = old.stack, as_dtype(old.dtype)
        if self.is_shared:
            storage = allocate_shared(core, old.shape, dtype, old.name, self.contents)
        else:
            place = old.space, old.name, old.address, old.role
            storage = allocate(core, old.shape, dtype, *place, self.contents)
        bindings.storages[old] = storage


def _recorded(core: cores.Core, storage: Storage, contents: Any, is_shared: bool) -> Storage:
    if core.steps is not None:
        kept = None if contents is None else contents.copy()
        core.steps.append(_Allocation(storage.buffer, kept, is_shared))
        if core.open_body is not None:
            core.open_body.hold(storage)
    return storage


def allocate(
    core: cores.Core,
    shape: tuple[int, ...],
    dtype: DType,
    space: str,
    name: str = "",
    address: tuple[int, int] | None = None,
    role: str = "local",
    contents: np.ndarray | None = None,
    is_shared: bool = False,
) -> Storage:
    machine = core.machine
    machine.step()
    if dtype is int64 and not cores.has(DEVICE_SCALARS):
        raise TypeError(f"{name or 'a tensor'} is int64, which needs NKI 0.7 or later: use int32")
    partitions = shape[0] if space in ON_CHIP else 1
    row_bytes = math.prod(shape[space in ON_CHIP :]) * dtype.itemsize
    buffers = machine.trace.buffers
    stack = machine.kernel_place if role == "input" else cores.user_stack()
    buffer = Buffer(
        len(buffers), name, space, shape, dtype, partitions, row_bytes, role, address,
        core.index, core.rank, stack, core.loops,
    )  # fmt: skip
    buffers.append(buffer)
    storage = Storage(machine, buffer)
    if core.computes and not _place_at_address(core, storage):
        storage.reserve(contents, is_first_pass=core.steps is not None)
    return storage if role == "input" else _recorded(core, storage, contents, is_shared)


@functools.cache
def _fresh_bits(dtype: DType) -> np.ndarray:
    """As an unsigned integer, with which NumPy fills many times as fast as with a narrow float."""
    value = _FRESH_INTEGER if dtype.storage.kind in "iu" else np.nan
    return np.array(value, dtype.storage).view(f"u{dtype.itemsize}")


def allocate_shared(
    core: cores.Core,
    shape: tuple[int, ...],
    dtype: DType,
    name: str,
    contents: np.ndarray | None = None,
) -> Storage:
    """Shared HBM: the same allocation on each core of a rank gives the same memory."""
    role = "local" if contents is None else "constant"
    if core.settings.lnc == 1:
        return allocate(core, shape, dtype, "shared_hbm", name, None, role, contents)
    data = None if contents is None else contents.tobytes()
    key = core.next_visit(("shared_hbm", core.rank, name, shape, dtype, data))
    if (storage := core.machine.shared.get(key)) is not None:
        return _recorded(core, storage, contents, True)
    storage = allocate(core, shape, dtype, "shared_hbm", name, None, role, contents, True)
    core.machine.shared[key] = storage
    return storage


def _place_at_address(core: cores.Core, storage: Storage) -> bool:
    """A tile that does not fit at its address gets memory of its own; a check reports it."""
    buffer = storage.buffer
    if buffer.address is None or (width := buffer.shared_pitch(core.target)) is None:
        return False
    if buffer.space not in core.state:
        # All ones is NaN in every float type.
        core.state[buffer.space] = np.full((PARTITIONS, width), 0xFF, np.uint8)
    storage.place(core.state[buffer.space], *buffer.address)
    return True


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

    # Where further axes run across partitions: each plain part, and its place in the whole.
    _blocks: tuple[tuple[Any, Tensor], ...] = ()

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
        shape, strides = self.shape[first:], self.strides[first:]
        steps = zip(shape, strides, row_major_strides(shape), strict=True)
        return all(count == 1 or stride == dense for count, stride, dense in steps)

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
        cores.stop(cores.OPERAND, f"{self._describe()}: {message}")


def tensor_over(storage: Storage, dtype: DType) -> Any:
    """The whole buffer, in the tensor class of the running kernel's front end."""
    return storage.machine.front_end.tensor_type(storage, whole(storage.buffer), dtype)
