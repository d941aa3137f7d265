"""Registers and control flow on the device. Python runs a body once, and the machine repeats it."""

import weakref
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from workbench.core.findings import Finding, Stack
from workbench.core.rules import RULES
from workbench.core.trace import Buffer, DeviceLoop
from workbench.emulator.machine import cores
from workbench.emulator.machine.objects import NKIObject

NEEDS_DATA = (
    "this control flow or pattern depends on a tensor's data, which an estimate does not have "
    "here. Pass real arrays for what decides it, or run the kernel and read run.timeline"
)
_LEFT_OUT = "at most its operands were checked: not its values, unwritten reads, capacity or races"


class Register(NKIObject):
    """`value` is None where it comes from data that the run skipped."""

    def __init__(self, state: int | None = None, frozen: bool = False) -> None:
        self.value = state
        self.frozen = frozen
        self.written = state is not None
        self.after: tuple[int, ...] = ()  # positions of the instructions that gave it its value
        if cores.inside_kernel():
            cores.current_core().record(_Start(self, state))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({'unknown' if self.value is None else self.value})"

    def assign(self, value: int | None, after: tuple[int, ...]) -> None:
        self.value, self.written, self.after = value, True, after

    def read(self) -> int | None:
        if cores.current_core().only_records:
            return None
        if not self.written:
            cores.stop(
                "unwritten-register",
                "this register holds nothing yet. Give register_alloc a value, or fill it with "
                "register_load or register_move first. From NKI 0.7, use nisa.scalar_load instead",
            )
        return self.value

    def expect_number(self, of_32_bits: str = "") -> None:
        """Report why it cannot serve as a number, or as the thing named, which has 32 bits."""

    def known(self, seen_as: type[int] = int) -> int:
        """The value, for Python's own control flow. The steps that follow hold only for it."""
        value = self.read()
        if value is None:
            cores.stop("not-emulated", NEEDS_DATA)
        cores.current_core().record(_Guard(self, seen_as(value), cores.user_stack()))
        return seen_as(value)


@dataclass(eq=False)
class _Start(cores.Step):
    register: Register
    value: int | None

    def perform(self, bindings: cores.Bindings) -> None:
        register = bindings.register(self.register)
        register.value, register.written, register.after = self.value, self.value is not None, ()


@dataclass(eq=False)
class _Guard(cores.Step):
    register: Register
    value: int
    stack: Stack

    def perform(self, bindings: cores.Bindings) -> None:
        value = bindings.register(self.register).value
        if value is not None and type(self.value)(value) != self.value:
            problem = "this line holds for its register's first value only, and that has changed"
            raise RULES["not-emulated"].fatal(problem, self.stack)


class _Unknown(Exception):
    """A register that decides a loop holds data that this pass does not have."""


def _value(operand: Register | int, bindings: cores.Bindings) -> int:
    if not isinstance(operand, Register):
        return operand
    if (value := bindings.register(operand).read()) is None:
        raise _Unknown
    return int(value)


@dataclass(eq=False)
class Loop(cores.Block):
    kind: str
    stack: Stack = field(default_factory=cores.user_stack, kw_only=True)
    body: list[cores.Step] = field(default_factory=list, kw_only=True)
    is_marked: bool = field(default=True, kw_only=True)  # a branch or an unrolled loop is not
    has_run: bool = field(default=False, kw_only=True)

    def turns(self, bindings: cores.Bindings) -> Iterator[object]:
        """Yields before each iteration, with its registers set."""
        raise NotImplementedError

    def iterations(self, bindings: cores.Bindings) -> Generator[bool, None, None]:
        """`turns`, marked in the trace."""
        core, trace = bindings.core, bindings.core.machine.trace
        place, start = len(trace.loops), len(trace)
        loop = DeviceLoop(self.kind, self.stack, core.index, core.rank, core.loops, start, start)
        if self.is_marked:
            trace.loops.append(loop)
        try:
            for _ in self.turns(bindings):
                if self.is_marked:
                    core.loops = (*loop.outer, (place, loop.iterations))
                loop.iterations += 1
                self.has_run = True
                yield True
                core.pinned_stack = self.stack
        finally:
            loop.end, core.loops = len(trace), loop.outer

    def perform(self, bindings: cores.Bindings) -> None:
        bindings.core.pinned_stack = self.stack
        try:
            for _ in self.iterations(bindings):
                bindings.perform(self.body, self.kept)
        except _Unknown:
            raise RULES["not-emulated"].fatal(NEEDS_DATA, self.stack) from None
        for step in cores.flattened(self.body) if self.kept else ():
            # A body that did not run still leaves the tensors that the kernel uses after it.
            buffer = step.buffer if isinstance(step, cores.Allocation) else None
            if buffer in self.kept and buffer not in bindings.storages:
                step.perform(bindings)


@dataclass(eq=False)
class CountedLoop(Loop):
    lower: Register | int
    upper: Register | int
    step: int
    index: Register

    def deciders(self) -> Iterable[Any]:
        return [bound for bound in (self.lower, self.upper) if isinstance(bound, Register)]

    def turns(self, bindings: cores.Bindings) -> Iterator[None]:
        machine = bindings.core.machine
        indices = range(_value(self.lower, bindings), _value(self.upper, bindings), self.step)
        after = tuple(at for bound in self.deciders() for at in bindings.register(bound).after)
        for value in machine.within_limit(indices):
            machine.step()
            bindings.register(self.index).assign(value, after)
            yield


@dataclass(eq=False)
class WhileLoop(Loop):
    first: Register | int
    given: Register  # to the body, holding the condition that let it run
    later: Register | int  # as the body leaves it

    def deciders(self) -> Iterable[Any]:
        return [given for given in (self.first, self.later) if isinstance(given, Register)]

    def turns(self, bindings: cores.Bindings) -> Iterator[None]:
        condition = self.first
        while value := _value(condition, bindings):
            bindings.core.machine.step_while()
            after = bindings.register(condition).after if isinstance(condition, Register) else ()
            bindings.register(self.given).assign(value, after)
            yield
            condition = self.later


@dataclass(eq=False)
class Branch(Loop):
    """One side of `if_else`."""

    condition: Register
    wanted: bool

    def deciders(self) -> Iterable[Any]:
        return (self.condition,)

    def turns(self, bindings: cores.Bindings) -> Iterator[None]:
        if bool(_value(self.condition, bindings)) == self.wanted:
            yield


def unrun_bodies(machine: cores.Machine) -> list[Finding]:
    """Those that ran on no core, unless they lie within another such."""
    ran = {(loop.kind, loop.stack) for loop, _ in machine.bodies if loop.has_run}
    unrun = {
        (loop.kind, loop.stack): None
        for loop, outer in machine.bodies
        if any(True for _ in loop.uses()) and (outer is None or outer.has_run)
    }
    return [
        RULES["body-not-run"].warning(f"the body of this {kind} did not run, so {_LEFT_OUT}", stack)
        for kind, stack in unrun
        if (kind, stack) not in ran
    ]


class OpenBody:
    """A loop whose body Python is running. That is its first iteration, if it has any."""

    def __init__(self, loop: Loop) -> None:
        core: cores.Core = cores.current_core()
        core.record(loop)
        core.machine.bodies.append((loop, core.open_body and core.open_body.loop))
        self.loop, self._core = loop, core
        self._outer = core.open_body, core.steps, core.only_records, core.calling
        self._first_buffer = len(core.machine.trace.buffers)
        self._made: weakref.WeakValueDictionary[Buffer, Any] = weakref.WeakValueDictionary()
        self._bindings = cores.Bindings(core, is_live=True)
        self._iterations = loop.iterations(self._bindings)
        self._runs = not core.only_records and self._goes_on()
        core.open_body, core.steps, core.only_records = self, loop.body, not self._runs
        core.calling = ""

    def hold(self, storage: Any) -> None:
        """Later iterations need what the body names, whether or not Python still does."""
        if storage.buffer.id < self._first_buffer:
            self._bindings.storages[storage.buffer] = storage
        else:
            self._made[storage.buffer] = storage

    def _goes_on(self) -> bool:
        try:
            return next(self._iterations, False)
        except _Unknown:
            self._core.machine.leave_to_replay(self.loop.stack)
            return False

    def close(self) -> None:
        """Run the remaining iterations."""
        core, storages = self._core, self._bindings.storages
        self.loop.kept = set(outliving := dict(self._made))
        core.open_body, core.steps = None, None
        while self._runs and not core.only_records and self._goes_on():
            self._bindings.perform(self.loop.body, self.loop.kept)
        self._iterations.close()
        core.open_body, core.steps, only_records, core.calling = self._outer
        core.only_records = only_records or bool(core.machine.undecided)
        core.pinned_stack = None
        for buffer, first in outliving.items():
            first.take_over(storages.pop(buffer, first))
        for storage in (*storages.values(), *outliving.values()) if core.open_body else ():
            core.open_body.hold(storage)
