"""The cores of one launch, and the order in which they take turns."""

from __future__ import annotations

import copy
import inspect
import sys
import time
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np
from greenlet import getcurrent, greenlet

from workbench.core.findings import Finding, KernelError, Stack
from workbench.core.platform.capabilities import Scope
from workbench.core.platform.environment import MAX_INSTRUCTIONS_VARIABLE, Settings, default_target
from workbench.core.platform.targets import Target
from workbench.core.process.frames import KnownPlaces, users_frames
from workbench.core.process.progress import progress_bar
from workbench.core.rules import RULES
from workbench.core.trace import Buffer, Iterations, Trace

OPERAND = "unsuitable-operand"  # the rule of any fault in an operand that has none of its own


class FrontEnd:
    """A subclass names its tensor class, and overrides what its API does differently."""

    tensor_type: type  # a subclass of the machine's `Tensor`
    # Whether its functions promise NumPy's results, and choose a result's dtype by themselves.
    follows_numpy = False

    def call(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        """Run the kernel on the current core. Arrays among the arguments are tensors by now."""
        return function(*args, **kwargs)

    def check_argument(self, value: Any, name: str) -> None:
        """Note what this API's compiler refuses of an argument, or a part, that is no array."""

    def check_output(self, buffer: Buffer) -> list[Finding]:
        """What is wrong with returning a view of this buffer."""
        return []

    def as_written(self, op: str) -> str:
        """The running instruction's name for a message."""
        return op

    def mend_arguments(
        self, op: str, signature: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> dict[str, Any] | None:
        """After an instruction's TypeError: the keywords to try again with, or None to raise it."""
        return None


_QUIET_SECONDS = 5.0  # of CPU time


class MemoryInUse:
    """Freed arrays are found only when room is short: a finaliser would swallow Ctrl-C."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._taken = 0
        self._arrays: list[weakref.ref[np.ndarray]] = []

    def take(self, size: int) -> np.ndarray | None:
        """So many new bytes, or None if they would pass the limit."""
        if self._taken + size > self.limit:
            live = [array for held in self._arrays if (array := held()) is not None]
            self._arrays = list(map(weakref.ref, live))
            self._taken = sum(map(len, live))
            if self._taken + size > self.limit:
                return None
        array = np.empty(size, np.uint8)
        self._arrays.append(weakref.ref(array))
        self._taken += size
        return array


class Progress:
    """A count of instructions in a terminal or a notebook, once a launch has taken a while."""

    def __init__(self, kernel: str) -> None:
        self._kernel = kernel
        self._quiet_until = time.thread_time() + _QUIET_SECONDS
        self._bar: Any = None

    def show(self, instructions: int) -> None:
        if self._bar is not None:
            self._bar.update(instructions - self._bar.n)
        elif time.thread_time() > self._quiet_until:
            title, unit = f"emulating {self._kernel}", " instructions"
            self._bar = progress_bar(desc=title, unit=unit, initial=instructions, mininterval=1)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


class Step:
    """An instruction, an allocation, a device loop, or something that steers those."""

    __slots__ = ()

    def perform(self, bindings: Bindings) -> None:
        raise NotImplementedError

    def uses(self) -> Iterable[Any]:
        """The buffers and registers that it names."""
        return ()

    def changes(self) -> Iterable[Any]:
        """Those of them that it writes."""
        return ()

    def deciders(self) -> Iterable[Any]:
        """The registers that say how often it runs, or on how many elements."""
        return ()


class Allocation(Step):
    __slots__ = ()
    buffer: Buffer


class Block(Step):
    """A step that holds others. `kept` are its buffers that the kernel may use after it."""

    body: list[Step]
    kept: Container[Buffer] = ()

    def uses(self) -> Iterator[Any]:
        return (thing for step in self.body for thing in step.uses())


def flattened(steps: Iterable[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        if isinstance(step, Block):
            yield from flattened(step.body)


class Bindings:
    """What the buffers, registers and instructions that steps name are in this run of them."""

    def __init__(self, core: Any, is_live: bool = False) -> None:
        self.core = core
        self.storages: dict[Buffer, Any] = {}
        self.positions: dict[Step, int] = {}
        self.computed: Container[Step] | None = None  # in an estimate, those that get values
        # While the kernel's Python is still running, it must see what becomes of its registers.
        self._registers: dict[Any, Any] | None = None if is_live else {}
        self._endings: dict[int, dict[Step, list[Buffer]]] = {}

    def register(self, recorded: Any) -> Any:
        if self._registers is None:
            return recorded
        if recorded not in self._registers:
            self._registers[recorded] = copy.copy(recorded)
        return self._registers[recorded]

    def perform(self, steps: Sequence[Step], kept: Container[Buffer]) -> None:
        """Each buffer that they allocate is freed after its last use, unless it is `kept`."""
        if id(steps) not in self._endings:
            self._endings[id(steps)] = _last_uses(steps, kept)
        endings = self._endings[id(steps)]
        for step in steps:
            if self.computed is not None:
                self.core.computes = step in self.computed
            step.perform(self)
            for buffer in endings.get(step, ()):
                del self.storages[buffer]


def _last_uses(steps: Sequence[Step], kept: Container[Buffer]) -> dict[Step, list[Buffer]]:
    last = {thing: step for step in steps for thing in step.uses()}
    endings: dict[Step, list[Buffer]] = {}
    for step in steps:
        if isinstance(step, Allocation) and step.buffer not in kept:
            endings.setdefault(last[step.buffer], []).append(step.buffer)
    return endings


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


def report(rule: str, problem: str, cure: str | None = None) -> None:
    """Record that a rule is broken outside any instruction, if it holds here, and carry on."""
    trace = current_core().machine.trace
    trace.notes += RULES[rule].broken(trace, problem, user_stack(), cure)


def stop(rule: str, problem: str, cure: str | None = None) -> NoReturn:
    """End the kernel at a fault that leaves nothing sensible to compute."""
    raise RULES[rule].fatal(problem, user_stack(), cure)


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
        self.settings = machine.settings
        self.target = machine.settings.target
        self.computes = machine.settings.computes
        self.new_call = getattr(machine.watcher, "new_call", None)
        self.steps: list[Step] | None = None  # where Python's calls are recorded
        self.open_body: Any = None  # the innermost device loop that Python is in
        self.only_records = False  # as in the body of a loop that has no iterations
        self.has_late_views = False  # until then, no instruction needs to look for one
        self.calling = ""  # the function of the API that the kernel's line calls
        self.stage = ""
        self.pinned_stack: Stack | None = None  # the place of a call that is issued later
        self.loops: Iterations = ()
        self.regions: list[str] = []  # for each open profiler region, the stage around it
        self.owed: dict[Hashable, Finding] = {}  # the faults, should the kernel end here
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
        self._ready, self._waiting = ready, RULES["unanswered-wait"].finding(message, user_stack())
        self.machine.scheduler.switch()
        self._ready = self._waiting = None
        if self.only_records:
            raise OnlyRecorded


class Machine:
    """Everything that one launch shares. Nothing in it outlives the launch but the trace."""

    def __init__(
        self, settings: Settings, trace: Trace, front_end: FrontEnd, watcher: Any = None
    ) -> None:
        self.watcher = watcher
        self.computes = settings.computes
        self.undecided: Stack = ()  # a loop whose count the first pass could not know
        self.bodies: list[tuple[Any, Any]] = []  # each loop or branch, and the one around it
        self.front_end = front_end
        self.settings = settings
        self.trace = trace
        self.ranks = trace.ranks
        self.cores = [Core(self, r, i) for r in range(trace.ranks) for i in range(settings.lnc)]
        self.shared: dict[Hashable, Any] = {}
        self.meetings: dict[Hashable, Meeting] = {}
        self.scheduler = getcurrent()
        self.steps = 0
        self.max_steps = settings.max_instructions * (
            1 if settings.computes else _ESTIMATE_ALLOWANCE
        )
        self.progress = Progress(trace.kernel)
        self._next_look = 0
        self.memory = MemoryInUse(settings.max_bytes)
        self.tiles = MemoryInUse(min(_MOST_TILE_BYTES, settings.max_bytes // 8))
        self.kernel_place: Stack = ((trace.file, trace.line),)
        self.stacks: dict[Stack, Stack] = {}  # so that equal stacks are one object
        self.places: KnownPlaces = {}

    def core(self, rank: int, index: int) -> Core:
        return self.cores[rank * self.settings.lnc + index]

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
            "emulator-limit",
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
            self.trace.notes += core.owed.values()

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


def deprecated(since: Scope, what: str, instead: str) -> None:
    """As AWS does, warn at the user's line. It still compiles, so this is no finding."""
    core = current_core()
    # An instruction that is issued again, or for a function of `nl`, is not the user's call.
    if since.in_nki(core.settings.nki_version) and not (core.pinned_stack or core.calling):
        message = f"{what} is deprecated from NKI {since.versions[0]}. Use {instead}"
        file, line = user_stack()[0]
        if (message, file, line) not in core.machine.shared:
            core.machine.shared[message, file, line] = True
            warnings.warn_explicit(message, DeprecationWarning, file, line)


def has(capability: Scope) -> bool:
    trace = current_core().machine.trace
    return capability.covers(trace.target, trace.nki_version)


def require(
    capability: Scope,
    what: str,
    instead: str = "",
    broke: Callable[[str, str, str | None], None] = report,
) -> None:
    """Within an instruction, pass `call.broke`."""
    trace = current_core().machine.trace
    cure = f"Use {instead}" if instead else None
    if not capability.on(trace.target):
        problem = f"{what} exists on {capability.chips_in_words}, not on {trace.target}"
        broke("later-chip", problem, cure)
    if not capability.in_nki(trace.nki_version):
        needed = capability.versions[0]
        problem = f"{what} needs NKI {needed} or later, and this is {trace.nki_version}"
        broke("later-nki", problem, cure and f"{cure}, or a newer NKI")
