"""Runs what a kernel's Python recorded, without calling that Python again."""

from __future__ import annotations

import contextlib
import copy
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from workbench.core.findings import Stack
from workbench.core.platform.environment import Settings
from workbench.core.platform.ops import OPS
from workbench.core.process.temporary_settings import old_objects_unscanned
from workbench.core.rules import RULES
from workbench.core.trace import ON_CHIP, Buffer, Region, Trace, whole
from workbench.core.values.arrays import PerRank
from workbench.emulator.machine import cores
from workbench.emulator.machine.call import Issue, as_json, bound, named_by
from workbench.emulator.machine.control_flow import NEEDS_DATA
from workbench.emulator.machine.host import HostValues
from workbench.emulator.machine.memory import Tensor
from workbench.emulator.machine.watchers import Finished, Watcher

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
