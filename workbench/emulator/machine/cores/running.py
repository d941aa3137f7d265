"""The cores of one launch, and the order in which they take turns."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np
from greenlet import getcurrent, greenlet

from workbench.core.findings import Finding, KernelError, Stack
from workbench.core.platform.environment import MAX_INSTRUCTIONS_VARIABLE, Settings, default_target
from workbench.core.platform.targets import Target
from workbench.core.process.frames import KnownPlaces, users_frames
from workbench.core.rules import Rule
from workbench.core.trace import Iterations, Trace
from workbench.emulator.machine.cores.faults import DEADLOCK, EMULATOR_LIMIT
from workbench.emulator.machine.cores.front_end import FrontEnd
from workbench.emulator.machine.cores.limits import MemoryInUse, Progress
from workbench.emulator.machine.cores.steps import Step

_STEPS_PER_CONDITION = 20
_ESTIMATE_ALLOWANCE = 4  # a run without arithmetic is quicker, so it may be this much longer
_STEPS_PER_LOOK = 256
_MOST_TILE_BYTES = 2**28  # ten times any SBUF, so Python is holding on to tiles that are dead
_running: ContextVar[Core] = ContextVar("core")


def current_core() -> Core:
    try:
        return _running.get()
    except LookupError:
        raise RuntimeError(
            "this NKI call works only inside a running kernel: launch one with wb.run(kernel, ...)"
        ) from None


def inside_kernel() -> bool:
    return _running.get(None) is not None


def current_target() -> Target:
    """The running kernel's target, else the one that a launch would choose by the environment."""
    return current_core().target if inside_kernel() else default_target()


def user_stack() -> Stack:
    """The user's lines that led to the caller, innermost first."""
    core, frame = _running.get(None), sys._getframe(2)
    if core is None:
        return users_frames(frame, {})[:1]
    machine = core.machine
    stack = core.pinned_stack or users_frames(frame, machine.places) or machine.kernel_place
    return machine.stacks.setdefault(stack, stack)


def report(rule: Rule, problem: str, cure: str | None = None) -> None:
    """Record that a rule is broken outside any instruction, if it holds here, and carry on."""
    trace = current_core().machine.trace
    trace.notes += rule.broken(trace, problem, user_stack(), cure)


def stop(rule: Rule, problem: str, cure: str | None = None) -> NoReturn:
    """End the kernel at a fault that leaves nothing sensible to compute."""
    raise rule.fatal(problem, user_stack(), cure)


class OnlyRecorded(BaseException):
    """Ends an instruction that is checked and recorded, but does not run now."""


@dataclass
class Meeting:
    """Cores that wait for each other. `id` is recorded on each one's instruction as `sync`."""

    id: int
    payloads: dict[Core, Any] = field(default_factory=dict)
    gathered: list[Any] | None = None  # the payloads in the members' order, once all have come
    left: int = 0


class Core:
    """One physical NeuronCore: program `index` of rank `rank`."""

    def __init__(self, machine: Machine, rank: int, index: int) -> None:
        self.machine = machine
        self.rank = rank
        self.index = index
        self.options = machine.options
        self.target = machine.options.target
        self.computes = machine.options.computes
        self.new_call = getattr(machine.watcher, "new_call", None)
        self.steps: list[Step] | None = None  # where Python's calls are recorded
        self.open_body: Any = None  # the innermost device loop that Python is in
        self.only_records = False  # as in the body of a loop that has no iterations
        self.calling = ""  # the function of the API that the kernel's line calls
        self.stage = ""
        self.pinned_stack: Stack | None = None  # the place of a call that is issued later
        self.loops: Iterations = ()
        # For each open profiler region: the stage around it, and the fault if it stays open.
        self.regions: list[tuple[str, Finding]] = []
        self.in_order: tuple[int, ...] | None = None  # under no_reorder, the last instruction
        self.state: dict[str, Any] = {}  # what outlives an instruction, such as accumulators
        self.visits: Counter[Hashable] = Counter()
        self._ready: Callable[[], bool] | None = None
        self._waiting: Finding | None = None

    def record(self, step: Step) -> None:
        if self.steps is not None:
            self.steps.append(step)

    def next_visit(self, key: Hashable) -> tuple[Hashable, int]:
        """Numbers this core's uses of `key`, so that its nth pairs with another core's nth."""
        self.visits[key] += 1
        return key, self.visits[key]

    def meeting(self, key: Hashable) -> Meeting:
        if self.only_records:
            raise OnlyRecorded
        meetings = self.machine.meetings
        return meetings.setdefault(self.next_visit(key), Meeting(len(meetings)))

    def meet(self, meeting: Meeting, members: Sequence[Core], payload: Any, what: str) -> list[Any]:
        """Wait until all `members` have come. All get one list of what each brought."""
        meeting.payloads[self] = payload
        if len(meeting.payloads) == len(members):
            meeting.gathered = [meeting.payloads.pop(member) for member in members]
        self.wait_until(lambda: meeting.gathered is not None, what)
        gathered = meeting.gathered or []
        meeting.left += 1
        if meeting.left == len(members):
            meeting.gathered = None
        return gathered

    def wait_until(self, ready: Callable[[], bool], what: str) -> None:
        if ready():
            return
        who = f"core {self.index}" + (f" of rank {self.rank}" if self.machine.ranks > 1 else "")
        message = f"{who} waits at {what}, but the cores it waits for have ended or wait elsewhere"
        self._ready, self._waiting = ready, DEADLOCK.finding(message, user_stack())
        self.machine.scheduler.switch()
        self._ready = self._waiting = None
        if self.only_records:
            raise OnlyRecorded


class Machine:
    """Everything that one launch shares. Nothing in it outlives the launch but the trace."""

    def __init__(
        self, options: Settings, trace: Trace, front_end: FrontEnd, watcher: Any = None
    ) -> None:
        self.watcher = watcher
        self.computes = options.computes
        self.undecided: Stack = ()  # a loop whose count the first pass could not know
        self.front_end = front_end
        self.options = options
        self.trace = trace
        self.ranks = trace.ranks
        self.cores = [Core(self, r, i) for r in range(trace.ranks) for i in range(options.lnc)]
        self.shared: dict[Hashable, Any] = {}
        self.meetings: dict[Hashable, Meeting] = {}
        self.scheduler = getcurrent()
        self.steps = 0
        self.max_steps = options.max_instructions * (1 if options.computes else _ESTIMATE_ALLOWANCE)
        self.progress = Progress(trace.kernel)
        self._next_look = 0
        self.memory = MemoryInUse(options.max_bytes)
        self.tiles = MemoryInUse(min(_MOST_TILE_BYTES, options.max_bytes // 8))
        self.kernel_place: Stack = ((trace.file, trace.line),)
        self.stacks: dict[Stack, Stack] = {}  # so that equal stacks are one object
        self.places: KnownPlaces = {}

    def core(self, rank: int, index: int) -> Core:
        return self.cores[rank * self.options.lnc + index]

    def go_on_without_values(self) -> None:
        """A replay will compute them, and it knows when each tile can be freed."""
        self.computes = False
        for core in self.cores:
            core.computes = False

    def leave_to_replay(self, loop: Stack) -> None:
        """From a loop that this pass cannot count, steps are only recorded."""
        self.undecided = self.undecided or loop
        for core in self.cores:
            core.only_records = True

    def within_limit(self, indices: range) -> range:
        if indices[self.max_steps :]:
            count = (indices[-1] - indices[0]) // indices.step + 1
            self.stop_at_limit(f"this loop has {count:,} iterations")
        return indices

    def step(self) -> None:
        """Count an instruction, an allocation or a device loop's iteration against the limit."""
        self.steps += 1
        if self.steps > self._next_look:
            if self.steps > self.max_steps:
                self.stop_at_limit("the kernel is still running")
            self._next_look = min(self.steps + _STEPS_PER_LOOK, self.max_steps)
            self.progress.show(len(self.trace.instructions))

    def step_while(self) -> None:
        """A loop that only its data can end is the likeliest runaway, so it counts for more."""
        self.steps += _STEPS_PER_CONDITION
        if self.steps > self.max_steps:
            counted = f"each test of it counts as {_STEPS_PER_CONDITION} steps"
            self.stop_at_limit(f"this loop's condition is still not 0, and {counted}")

    def stop_at_limit(self, what: str) -> NoReturn:
        stop(
            EMULATOR_LIMIT,
            f"{what}. The limit is {self.max_steps:,} steps: instructions, allocations and "
            f"iterations. If it is meant to run that long, raise {MAX_INSTRUCTIONS_VARIABLE}",
        )

    def run(self, program: Callable[[Core], Any]) -> list[Any]:
        """Run `program` on every core. Each runs until it must wait, so the order is fixed."""
        results: dict[Core, Any] = {}

        def run_core(core: Core) -> None:
            _running.set(core)
            with np.errstate(all="ignore"):
                results[core] = program(core)
            self.trace.notes += [unclosed for _, unclosed in core.regions]

        pending = {core: greenlet(run_core) for core in self.cores}
        try:
            while pending:
                self._give_turns(pending)
        finally:
            for task in pending.values():
                task.throw()
            self.progress.close()
        return [results[core] for core in self.cores]

    def _give_turns(self, pending: dict[Core, greenlet]) -> None:
        moved = False
        for core, task in list(pending.items()):
            if core._ready is None or core.only_records or core._ready():
                moved = True
                task.switch(core)
                if task.dead:
                    del pending[core]
        if not moved:
            raise KernelError(core._waiting for core in pending if core._waiting)
