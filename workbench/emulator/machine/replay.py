"""Runs what a kernel's Python recorded, without calling that Python again."""

from __future__ import annotations

import contextlib
import copy
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from workbench.core.findings import Stack
from workbench.core.platform.environment import Settings
from workbench.core.platform.ops import OPS
from workbench.core.process.temporary_settings import old_objects_unscanned
from workbench.core.rules import RULES
from workbench.core.trace import (
    ON_CHIP,
    Buffer,
    Instruction,
    Region,
    Trace,
    row_major_strides,
    whole,
)
from workbench.core.values import dtypes
from workbench.core.values.arrays import PerRank, Spec, as_array, as_torch, is_array, is_torch
from workbench.core.values.dtypes import DType, as_dtype, bool_
from workbench.core.values.nested import map_parts, overlapping
from workbench.emulator.machine import cores
from workbench.emulator.machine.call import Call, Issue, as_json, bound, named_by
from workbench.emulator.machine.control_flow import NEEDS_DATA
from workbench.emulator.machine.memory import Tensor, allocate, index_in_use, tensor_over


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


Role = Literal["read", "kept", "written"]  # kept is what dst held before


class Operand(NamedTuple):
    position: int
    role: Role
    number: int  # among the instruction's reads, or its writes


class Finished(BaseException):
    """Raised by a watcher that has seen enough."""


class WatchedCall(Call):
    def __init__(self, watcher: Watcher, op: str, core: cores.Core, attrs: dict[str, Any]) -> None:
        super().__init__(op, core, attrs)
        self.watcher = watcher
        self.writes: tuple[Tensor, ...] | None = None  # until it has been issued
        self._outer_error = sys.exception()

    @property
    def instruction(self) -> Instruction:
        return self.core.machine.trace[self._position]

    def issue(
        self,
        engine: str,
        reads: tuple[Tensor, ...],
        writes: tuple[Tensor, ...],
        *rest: Any,
        **attrs: Any,
    ) -> bool:
        computes = super().issue(engine, reads, writes, *rest, **attrs)
        self.writes = writes
        self.prepare(reads, writes)
        if self.watcher.wants(self._position):
            indices = (index_in_use(tensor) for tensor in reads + writes if tensor._indirection)
            self._show("read", (*reads, *(i for i in indices if isinstance(i, Tensor))))
            self._show("kept", writes[:1])
        return computes

    def prepare(self, reads: tuple[Tensor, ...], writes: tuple[Tensor, ...]) -> None:
        """Called once the instruction is in the trace, before it computes."""

    def _show(self, role: Role, tensors: tuple[Tensor, ...]) -> None:
        for number, tensor in enumerate(tensors):
            operand = Operand(self._position, role, number)
            if self.watcher.wants_operand(operand):
                self.watcher.see(operand, self.read(tensor))

    def _finish(self) -> None:
        super()._finish()
        failed = sys.exception() is not self._outer_error
        if self.writes is not None and not failed and self.watcher.wants(self._position):
            self._show("written", self.writes)
            self.watcher.done(self._position)


class Watcher:
    """Makes each instruction's `Call` in a replay, and so sees what that reads and writes."""

    trace: Trace  # the one that is replayed
    issued: Trace  # by this replay
    results: list[tuple[Region, Tensor]]  # the outputs and the arguments, by their regions in it

    def new_call(self, op: str, core: cores.Core, attrs: dict[str, Any]) -> Call:
        return WatchedCall(self, op, core, attrs)

    def wants(self, position: int) -> bool:
        return True

    def wants_operand(self, operand: Operand) -> bool:
        return operand.role != "kept"

    def see(self, operand: Operand, values: np.ndarray) -> None:
        """`values` may be a view, which the kernel will change."""

    def done(self, position: int) -> None:
        """All of the instruction's operands have been seen."""

    def result(self, region: Region, index: Any = ...) -> np.ndarray:
        """Elements of an output or an argument, as the replay left them."""
        tensor = next(tensor for own, tensor in self.results if own[:6] == region[:6])
        values = self.values_of(tensor, index)
        return values != 0 if tensor.dtype is bool_ else values

    def values_of(self, tensor: Tensor, index: Any) -> np.ndarray:
        return tensor._elements()[index]


class Unwatched(Watcher):
    """For a replay whose results alone are wanted."""

    def new_call(self, op: str, core: cores.Core, attrs: dict[str, Any]) -> Call:
        return Call(op, core, attrs)


class Sampler(Watcher):
    """Keeps chosen elements of chosen operands, which are given as flat indices."""

    def __init__(self, chosen: Mapping[Operand, np.ndarray]) -> None:
        self.values: dict[Operand, np.ndarray] = {}
        self._chosen = chosen
        self._positions = {operand.position for operand in chosen}

    def wants(self, position: int) -> bool:
        return position in self._positions

    def wants_operand(self, operand: Operand) -> bool:
        return operand in self._chosen

    def see(self, operand: Operand, values: np.ndarray) -> None:
        self.values[operand] = values.flat[self._chosen[operand]].astype(np.float64)


Inputs = tuple[Sequence[Any], Mapping[str, Any]]  # a kernel's arguments, by position and by name


@dataclass
class Program:
    """A trace's `program`. The keys are a core's rank and index."""

    settings: Settings
    front_end: cores.FrontEnd
    names: list[str]  # of the arguments that were given by position
    counts_cores: bool = False  # whether the kernel asked how many there are
    steps: dict[tuple[int, int], list[cores.Step]] = field(
        default_factory=lambda: defaultdict(list)
    )
    inputs: dict[int, list[Buffer]] = field(default_factory=dict)  # by rank
    results: dict[int, list[Any]] = field(default_factory=dict)  # by rank: the returned tensors
    borrows: bool = False  # its arguments, which it then cannot write to, and does not copy

    def issues(self) -> list[Issue]:
        return [
            s for own in self.steps.values() for s in cores.flattened(own) if isinstance(s, Issue)
        ]

    def changed(self, changes: Mapping[Any, Issue | None]) -> Program:
        """With others in the place of some steps. None leaves one out."""
        named = ({*new.uses()} - {*old.uses()} for old, new in changes.items() if new)
        tiles = {b for b in set().union(*named) if b.space in ON_CHIP}

        def rebuilt(steps: list[cores.Step]) -> list[cores.Step]:
            new = [
                changes.get(s, s) if not isinstance(s, cores.Block) else copy.copy(s) for s in steps
            ]
            for block in (step for step in new if isinstance(step, cores.Block)):
                block.body = rebuilt(block.body)
            # A changed step may use a tile sooner.
            early = [s for s in new if isinstance(s, cores.Allocation) and s.buffer in tiles]
            return list(dict.fromkeys(filter(None, (*early, *new))))

        return replace(self, steps={core: rebuilt(own) for core, own in self.steps.items()})

    def leading_to(self, stored: Region) -> Program:
        """Without the steps that the stores to one part of an output do not need.

        It follows whole tensors, and each core by itself, so compare its result with the run's.
        """
        needs = {}
        # A trace that a replay finished has buffers of its own.
        place = stored.buffer.id, *stored[1:6]
        for (rank, index), steps in self.steps.items():
            returned = set(named_by(self.results.get(rank, [])))
            live, named = set[Any](), set(returned)
            needs[rank, index] = kept = list[cores.Step]()
            for step in reversed(steps):
                if isinstance(step, cores.Allocation) and step.buffer not in named:
                    continue
                if isinstance(step, Issue):
                    counts = any(
                        r.buffer in live or (r[0].id, *r[1:6]) == place for r in step.written
                    )
                    if step.written and not counts and not _has_hidden_inputs(step):
                        continue
                    operands = dict(step.operands)
                    if _replaces_dst(step):
                        live.discard(operands.pop("dst").buffer)
                    live.update(set(named_by(operands.values())) - returned)
                elif not isinstance(step, cores.Allocation):
                    live.update(step.uses())
                named.update(step.uses())
                is_output = isinstance(step, cores.Allocation) and step.buffer in returned
                kept.append(_Zeroed(step) if is_output else step)  # type: ignore[arg-type]
            kept.reverse()
        return replace(self, steps=needs)


class _Zeroed(cores.Step):
    """An allocation that takes no time, as only the pages that are written come to exist."""

    def __init__(self, step: cores.Allocation) -> None:
        self._step = step

    def perform(self, bindings: cores.Bindings) -> None:
        buffer, bindings.core.computes = self._step.buffer, False
        self._step.perform(bindings)
        bindings.core.computes = True
        if (storage := bindings.storages[buffer]).bytes is None:
            storage.bytes = np.zeros(buffer.nbytes, np.uint8)


class Pass:
    """One run of a program's cores on a launch's arguments, into `trace`."""

    def __init__(
        self, program: Program, trace: Trace, inputs: Inputs, watcher: Watcher | None = None
    ) -> None:
        args, kwargs = self._inputs = inputs
        counts = {len(value) for value in (*args, *kwargs.values()) if isinstance(value, PerRank)}
        if len(counts) > 1 or 0 in counts:
            raise ValueError(
                f"PerRank arguments need one length of at least 1, not {sorted(counts)}"
            )
        trace.ranks, self.has_ranks = max(counts, default=1), bool(counts)
        self._program = program
        self.machine = cores.Machine(program.settings, trace, program.front_end, watcher)
        self.hosts = [HostValues(self.machine.core(rank, 0)) for rank in range(trace.ranks)]

    def run(self, work: Callable[[cores.Core, list[Any], dict[str, Any]], Any]) -> list[Any]:
        """`work` gets a core and the arguments on the device. Returns each rank's first result."""
        (args, kwargs), machine = self._inputs, self.machine

        def on_core(core: cores.Core) -> Any:
            host = self.hosts[core.rank]
            core.computes &= not self._program.borrows  # `perform` lends it the arguments
            own_args = list(map(host.to_device, args, self._program.names))
            own_kwargs = {name: host.to_device(value, name) for name, value in kwargs.items()}
            if core.index == 0:
                host.share_memory()
            core.computes = machine.computes
            return work(core, own_args, own_kwargs)

        try:
            return machine.run(on_core)[:: machine.settings.lnc]
        finally:
            # These refer back to the machine; clearing them frees its memory at once.
            machine.shared.clear()
            machine.meetings.clear()
            while machine.cores:
                machine.cores.pop().state.clear()

    def perform(self, undecided: Stack = ()) -> list[list[Tensor]]:
        """The program's steps, to each rank's returned tensors.

        In an estimate, only what the counts of loops depend on is computed.
        """
        program = self._program
        needed, steps = (
            (set(), None) if program.settings.computes else _deciding(program, undecided)
        )

        def work(core: cores.Core, *_: Any) -> list[Tensor]:
            bindings, given = cores.Bindings(core), self.hosts[core.rank].inputs
            bindings.computed = steps
            for buffer, (tensor, values) in zip(program.inputs[core.rank], given, strict=True):
                bindings.storages[buffer] = storage = tensor._storage
                if program.borrows and storage.bytes is None:
                    dense = np.ascontiguousarray(values, tensor.dtype.storage)
                    storage.bytes = np.frombuffer(dense.view(np.uint8).data.toreadonly(), np.uint8)
                elif buffer in needed and storage.bytes is None:
                    if values is None:
                        raise RULES["not-emulated"].fatal(NEEDS_DATA, undecided)
                    storage.reserve(values)
            results = program.results.get(core.rank, []) if core.index == 0 else []
            bindings.perform(program.steps[core.rank, core.index], set(named_by(results)))
            return list(bound(results, bindings))

        return self.run(work)


@old_objects_unscanned
def replay(trace: Trace, inputs: Inputs, watcher: Watcher, program: Program | None = None) -> None:
    """Run a trace's program, or a changed one, on these arguments, which are not written to."""
    watcher.trace = trace
    scratch = replace(trace, instructions=[], buffers=[], outputs=[], notes=[], loops=[])
    watcher.issued = scratch
    again = Pass(program or trace.program, scratch, inputs, watcher)
    with contextlib.suppress(Finished):
        outputs = [tensor for returned in again.perform() for tensor in returned]
        arguments = [tensor for host in again.hosts for tensor, _ in host.inputs]
        regions = [whole(buffer) for buffer in trace.buffers if buffer.role == "input"]
        results = *zip(trace.outputs, outputs, strict=False), *zip(regions, arguments, strict=True)
        watcher.results = list(results)
    again.machine.watcher = None  # or a cycle would keep the results' memory


def _deciding(program: Program, loop: Stack) -> tuple[set[Any], set[cores.Step]]:
    """The buffers and registers on which control flow depends, and the steps that write them."""
    steps = [step for own in program.steps.values() for step in cores.flattened(own)]
    writers: dict[Any, list[cores.Step]] = defaultdict(list)
    for step in steps:
        for thing in step.changes():
            writers[thing].append(step)
    pending = [thing for step in steps for thing in step.deciders()]
    needed: set[Any] = set()
    computed: set[cores.Step] = set()
    while pending:
        if (thing := pending.pop()) not in needed:
            needed.add(thing)
            computed.update(writers[thing])
            pending += [used for step in writers[thing] for used in step.uses()]
    is_placed = any(isinstance(thing, Buffer) and thing.address for thing in needed)
    if is_placed or any(map(_has_hidden_inputs, computed)):
        raise RULES["not-emulated"].fatal(NEEDS_DATA, loop)
    return needed, computed


def _replaces_dst(step: Issue) -> bool:
    op, dst = OPS[step.op], step.operands.get("dst")
    keeps = op.kind == "matmul" or op.predicated or op.shuffles or "oob_mode" in step.operands
    return not keeps and type(dst) is Region and dst.covers_buffer


def _has_hidden_inputs(step: cores.Step) -> bool:
    """Whether it also takes values from another core, or from what an engine remembers."""
    if not isinstance(step, Issue):
        return False
    op, command = OPS[step.op], step.operands.get("reduce_cmd", step.defaults.get("reduce_cmd"))
    continues = as_json(command) == "reduce" or (as_json(command) == "idle" and step.written[1:])
    return bool(continues or op.draws or op.kind == "collective" or "send_to_rank" in step.operands)
