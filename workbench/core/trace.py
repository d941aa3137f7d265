"""What a kernel did, as plain data. Checks, timing and pictures are functions of it."""

from __future__ import annotations

import functools
import math
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Final, NamedTuple, cast, overload

import numpy as np

from workbench.core.findings import Finding, Placed, Stack, short_place
from workbench.core.platform.ops import OPS, Op
from workbench.core.platform.targets import PARTITIONS, Target
from workbench.core.showable import Card, Facts, Showable, Table, quiet
from workbench.core.values.dtypes import as_dtype

ON_CHIP = ("sbuf", "psum")

_LONGEST_CALL = 12  # in lines
_MOST_SHOWN = 40  # instructions

# What stands in an instruction's `attrs` for an operand that is not a constant.
TENSOR = "<tensor>"
REGISTER = "<register>"

# The name of the tile of `y` in a legacy kernel's `y = op(...)` and then `t[...] = y`.
ASSIGNED_RESULT = "the assigned result"

# Each device loop around something, outermost first: its place in `Trace.loops`, and the iteration.
Iterations = tuple[tuple[int, int], ...]


@dataclass(slots=True, eq=False)
class Buffer(Placed):
    """One allocation: `partitions` rows of `row_bytes` each. HBM has a single row."""

    id: int
    name: str
    space: str  # sbuf, psum, private_hbm or shared_hbm
    shape: tuple[int, ...]
    dtype: str
    partitions: int
    row_bytes: int
    role: str = "local"  # or input, constant: those hold data from the start
    address: tuple[int, int] | None = None  # (partition, byte), where the kernel chose it
    core: int = 0  # the core that allocated it first
    rank: int = 0
    stack: Stack = ()
    loops: Iterations = ()

    @property
    def nbytes(self) -> int:
        return self.partitions * self.row_bytes

    @property
    def memory(self) -> tuple[int, int, str]:
        """Each core of each rank has its own SBUF and PSUM."""
        return self.rank, self.core, self.space

    @property
    def columns(self) -> tuple[int, int]:
        """Its first byte in a partition, and one past its last. Without an address, from 0."""
        start = self.address[1] if self.address else 0
        return start, start + self.row_bytes

    def shared_pitch(self, target: Target) -> int | None:
        """The bytes in a partition of its memory, if it lies there at an address.

        Such tiles may overlap. Any other, or one that does not fit, has bytes of its own.
        """
        if self.address is None or self.space not in ON_CHIP:
            return None
        pitch = target.sbuf_partition_bytes if self.space == "sbuf" else target.psum_partition_bytes
        top, left = self.address
        fits = 0 <= top <= PARTITIONS - self.partitions and 0 <= left <= pitch - self.row_bytes
        return pitch if fits else None


class Region(NamedTuple):
    """The elements that an instruction touches: a strided pattern over the flattened buffer.

    Offsets and strides count elements of `dtype`. An indirect region is the pattern repeated at
    each of `shifts`, which is None when the run skipped the arithmetic.
    """

    buffer: Buffer
    dtype: str
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    indirect: str = ""  # scalar, vector or free
    shifts: np.ndarray | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    @property
    def free_size(self) -> int:
        """Elements per partition."""
        return math.prod(self.shape[1:])

    @property
    def first_partition(self) -> int:
        """Counted from the buffer's own first partition."""
        return self.offset * self.itemsize // (self.buffer.row_bytes or 1)

    @property
    def is_unresolved(self) -> bool:
        """In a run without values, a run-time index could lead anywhere in the buffer."""
        return bool(self.indirect) and self.shifts is None

    @property
    def shifts_each_row(self) -> bool:
        """Whether row i is at `shifts[i]`. Skipped rows have no shift, which breaks the pairing."""
        if self.indirect != "vector" or self.shifts is None:
            return False
        return len(self.shifts) == self.shape[0]

    @property
    def covers_buffer(self) -> bool:
        buffer, _, itemsize, shape, strides, offset, indirect, _ = self
        if offset or indirect:
            return False
        return _dense_size(shape, strides) * itemsize == buffer.partitions * buffer.row_bytes

    @property
    def layout(self) -> Hashable:
        """All but its buffer, in a form that can be compared."""
        shifts = None if self.shifts is None else self.shifts.tobytes()
        return str(self.dtype), self.shape, self.strides, self.offset, shifts

    def in_bytes(
        self, pitch: int, address: tuple[int, int] | None = None, shifts: Any = 0
    ) -> tuple[Any, tuple[int, ...]]:
        """Which bytes it touches: the first element's, and the stride of each axis.

        The memory's partitions lie `pitch` bytes apart, and the buffer starts at `address` in it.
        With an array of `shifts`, there is a first byte for each.
        """
        buffer, _, itemsize, _, steps, offset, _, _ = self
        start, strides = (offset + shifts) * itemsize, _times(steps, itemsize)
        if buffer.space in ON_CHIP and (address or pitch != buffer.row_bytes):
            top, left = address or (0, 0)
            partition, byte = divmod(start, buffer.row_bytes or 1)
            start = (top + partition) * pitch + left + byte
            strides = (strides[0] // (buffer.row_bytes or 1) * pitch, *strides[1:])
        return start, strides

    def span(self) -> tuple[int, int]:
        """The pattern's first element and one past its last: within a partition, if on chip."""
        low, shape, strides = self.offset, self.shape, self.strides
        if self.buffer.space in ON_CHIP:
            low %= self.buffer.row_bytes // self.itemsize or 1
            shape, strides = shape[1:], strides[1:]
        high = low
        for count, stride in zip(shape, strides, strict=True):
            if stride < 0:
                low += (count - 1) * stride
            else:
                high += (count - 1) * stride
        return low, high + 1

    def spans_meet(self, other: Region) -> bool:
        (start, end), (low, high) = self.span(), other.span()
        return start < high and low < end


@functools.lru_cache(maxsize=1024)
def _times(strides: tuple[int, ...], factor: int) -> tuple[int, ...]:
    return tuple(stride * factor for stride in strides)


@functools.lru_cache(maxsize=1024)
def _dense_size(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """The number of elements if the pattern has no gap and no repeat, else -1."""
    size = 1
    for stride, count in sorted(zip(strides, shape, strict=True)):
        if count != 1 and stride != size:
            return -1
        size *= count
    return size


# From a tuple of all its fields, three times as fast as `Region(...)`. Every view makes one.
new_region: Callable[[tuple[Any, ...]], Region] = functools.partial(tuple.__new__, Region)


@functools.lru_cache(maxsize=1024)
def row_major_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides, step = [], 1
    for count in reversed(shape):
        strides.append(step)
        step *= count
    return tuple(reversed(strides))


def whole(buffer: Buffer) -> Region:
    itemsize = as_dtype(buffer.dtype).itemsize
    strides = row_major_strides(buffer.shape)
    return new_region((buffer, buffer.dtype, itemsize, buffer.shape, strides, 0, "", None))


def _recorded(key: str, otherwise: Any = None) -> Any:
    return property(lambda instruction: instruction.attrs.get(key, otherwise))


class _TypedOperands:
    """What an instruction was told to do. Only these fields know the keys of `attrs`.

    An instruction without such an operand, or from a file that lacks it, gives the default.
    """

    __slots__ = ()

    operators: Final[tuple[str, ...]] = _recorded("ops", ())  # in the order that they apply
    asked_engine: Final[str | None] = _recorded("engine")  # "unknown" leaves it to the compiler
    table_function: Final[str | None] = _recorded("function")  # where other operators come with it
    fills_zero: Final[bool] = _recorded("zero", False)
    axes: Final[tuple[int, ...]] = _recorded("axis", ())  # that it reduces
    reduce_cmd: Final[str | None] = _recorded("reduce_cmd")  # to its engine's running reduction
    spoilt_writes: Final[int] = _recorded("spoilt", 0)  # the last of its writes, which get junk
    leaves_gaps: Final[bool] = _recorded("gaps", False)  # as did the predicated copies before it
    shuffle_mask: Final[tuple[int, ...]] = _recorded("shuffle_mask", ())

    # An affine pattern: (step, count) pairs, the step between partitions, and an int or REGISTER.
    pattern: Final[tuple[tuple[int, int], ...]] = _recorded("pattern", ())
    channel_multiplier: Final[int] = _recorded("channel_multiplier", 0)
    pattern_offset: Final[int | str | None] = _recorded("offset")

    # A matmul.
    accumulate: Final[bool | None] = _recorded("accumulate", False)  # None: the compiler decides
    adds: Final[bool] = _recorded("adds", False)  # onto all of dst
    adds_partly: Final[bool] = _recorded("adds_partly", False)  # and overwrites the rest
    is_transpose: Final[bool] = _recorded("transpose", False)
    onezero: Final[tuple[bool, ...]] = _recorded("onezero", ())  # each factor: only ones and zeros?
    perf_mode: Final[str | None] = _recorded("perf_mode")
    tile_size: Final[tuple[int, ...] | None] = _recorded("tile_size")
    tile_position: Final[tuple[int, ...] | None] = _recorded("tile_position")

    # A DMA.
    dge_mode: Final[str] = _recorded("dge_mode", "unknown")
    dma_engine: Final[str | None] = _recorded("dma_engine")
    trigger: Final[str | None] = _recorded("trigger")  # the engine that starts it
    oob_mode: Final[str | None] = _recorded("oob_mode")
    skipped_rows: Final[Sequence[int]] = _recorded("skipped", ())  # whose index was out of bounds
    waits: Final[int] = _recorded("waits", 0)  # for its own addition to a row that it names again

    # Between cores or ranks. Instructions with the same `meeting` wait for each other.
    meeting: Final[int | None] = _recorded("sync")
    barrier_buffer: Final[int] = _recorded("buffer", -1)  # its place in `Trace.buffers`
    sending_core: Final[int | None] = _recorded("recv_from_rank")
    group: Final[Sequence[int]] = _recorded("group", ())  # of ranks
    pairs: Final[Sequence[Sequence[int]]] = _recorded("pairs", ())  # of ranks: from, to


# These say with whom an instruction meets, or when and how it runs, and not what it computes.
_INCIDENTAL = {"sync", "send_to_rank", "recv_from_rank", "pipe_id", "priority", "dge_mode"}

# The parameters that may hold a number which an instruction computes with, or writes.
CONSTANTS = (
    "operand0", "operand1", "imm0", "imm1", "bias", "scale", "imm", "initial", "max_value",
    "on_false", "on_false_value", "reduce_init", "src", "value",
)  # fmt: skip


@dataclass(slots=True, eq=False, repr=False)
class Instruction(Placed, _TypedOperands):
    """One `nki.isa` or `nki.collectives` call."""

    op: str
    engine: str  # tensor, vector, scalar, gpsimd, dma, sync or collective
    reads: tuple[Region, ...]  # operands in signature order, then the tiles of any indices
    writes: tuple[Region, ...]
    attrs: Mapping[str, Any]  # each parameter as a JSON value, and what the emulator made of them
    stack: Stack
    core: int = 0
    rank: int = 0
    name: str = ""
    stage: str = ""
    after: tuple[int, ...] = ()  # positions of instructions that it waits for, beyond its data
    notes: tuple[Finding, ...] = ()  # what showed as it ran
    loops: Iterations = ()

    @property
    def traits(self) -> Op:
        """What every instruction of this op does."""
        return OPS[self.op]

    @property
    def regions(self) -> tuple[Region, ...]:
        return self.reads + self.writes

    @property
    def data_count(self) -> int:
        """How many of `reads` come before the tiles of run-time indices."""
        indexed = [region for region in self.reads + self.writes if region.indirect]
        return max(len(self.reads) - len(indexed), 1)

    @property
    def constants(self) -> dict[str, float]:
        given = ((name, self.attrs.get(name)) for name in CONSTANTS)
        return {name: float(v) for name, v in given if v not in (None, TENSOR, REGISTER)}

    @property
    def computation(self) -> str:
        """Equal for two instructions that make the same values from the same tensors."""
        return repr([self.op, *(item for item in self.attrs.items() if item[0] not in _INCIDENTAL)])

    @property
    def label(self) -> str:
        """Such as `activation(exp)`."""
        return f"{self.op}({', '.join(self.operators)})" if self.operators else self.op

    def on_engine(self, engine: str) -> Instruction:
        """As if the kernel had asked for that engine."""
        return replace(self, engine=engine, attrs={**self.attrs, "engine": engine})

    def __repr__(self) -> str:
        shape = f" {self.writes[0].dtype}{list(self.writes[0].shape)}" if self.writes else ""
        return f"{self.engine}: {self.label}{shape} at {short_place(self.file, self.line)}"


@dataclass(eq=False)
class DeviceLoop:
    """One entry into a loop that the device runs, and that the compiler does not unroll."""

    kind: str  # dynamic_range, fori_loop, while_loop, or while for Python's own on a register
    stack: Stack
    core: int
    rank: int
    outer: Iterations
    start: int  # its core's instructions from this position on are in it,
    end: int  # up to this one
    iterations: int = 0


@dataclass(eq=False, repr=False)
class Trace(Sequence[Instruction], Showable):
    """A run's instructions. Each core's come in its program order."""

    kernel: str
    target: str
    lnc: int
    nki_version: str
    ranks: int = 1
    file: str = ""  # where the kernel is defined
    line: int = 0
    instructions: list[Instruction] = field(default_factory=list)
    buffers: list[Buffer] = field(default_factory=list)
    outputs: list[Region] = field(default_factory=list)
    notes: list[Finding] = field(default_factory=list)  # from allocations and views
    sources: dict[str, str] = field(default_factory=dict)  # each file's text when it ran
    loops: list[DeviceLoop] = field(default_factory=list)
    compiler_flags: tuple[str, ...] = ()  # from NEURON_CC_FLAGS

    # What the emulator can run again. It holds code, so it is neither stored nor pickled.
    program = cast(Any, None)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "program": None}

    def __len__(self) -> int:
        return len(self.instructions)

    def __iter__(self) -> Iterator[Instruction]:
        return iter(self.instructions)

    @overload
    def __getitem__(self, position: int) -> Instruction: ...
    @overload
    def __getitem__(self, position: slice) -> list[Instruction]: ...
    def __getitem__(self, position: int | slice) -> Instruction | list[Instruction]:
        return self.instructions[position]

    def _by_engine(self) -> str:
        engines = Counter(instruction.engine for instruction in self).most_common()
        return ", ".join(f"{count:,} {engine}" for engine, count in engines) or "none"

    def __repr__(self) -> str:
        return f"Trace of {self.kernel} on {self.target}: {len(self):,} instructions"

    def _card(self) -> Card:
        rows = [
            (
                position,
                instruction.engine,
                instruction.op,
                ", ".join(f"{r.dtype}{list(r.shape)}" for r in instruction.writes),
                quiet(short_place(instruction.file, instruction.line)),
                self.source_line(instruction.file, instruction.line),
            )
            for position, instruction in enumerate(self[:_MOST_SHOWN])
        ]
        header = ("", "engine", "instruction", "writes", "at", "source")
        which = "instructions" if len(rows) == len(self) else f"first {len(rows)} of {len(self):,}"
        return Card(
            f"Trace of {self.kernel}",
            Facts({"instructions": self._by_engine(), "buffers": f"{len(self.buffers):,}"}),
            Card(which, Table(header, rows, right=[0], code=(2, 3, 5))) if rows else None,
            note=f"on {self.target}, LNC {self.lnc}",
        )

    def source_line(self, file: str, line: int) -> str:
        """The line's text, with the rest of a call that goes on over further lines."""
        lines = self.sources.get(file, "").split("\n")[line - 1 : line + _LONGEST_CALL - 1]
        whole = ""
        for text in lines if line > 0 else ():
            whole += f" {text.strip()}"
            if whole.count("(") <= whole.count(")"):
                break
        return re.sub(r"(?<=\() |,? (?=\))", "", whole.strip())
