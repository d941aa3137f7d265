"""Integers that exist only while the device runs."""

from __future__ import annotations

from dataclasses import dataclass

from workbench.core.findings import Stack
from workbench.emulator.machine.cores.faults import NOT_EMULATED, UNWRITTEN_REGISTER
from workbench.emulator.machine.cores.objects import NKIObject
from workbench.emulator.machine.cores.running import current_core, inside_kernel, stop, user_stack
from workbench.emulator.machine.cores.steps import Bindings, Step

NEEDS_DATA = (
    "this control flow depends on a tensor's data, which an estimate does not have here. "
    "Pass real arrays for what decides it, or run the kernel and read run.timeline"
)


class Register(NKIObject):
    """`value` is None where it comes from data that the run skipped."""

    def __init__(self, state: int | None = None, frozen: bool = False) -> None:
        self.value = state
        self.frozen = frozen
        self.written = state is not None
        self.after: tuple[int, ...] = ()  # positions of the instructions that gave it its value
        if inside_kernel():
            current_core().record(_Start(self, state))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({'unknown' if self.value is None else self.value})"

    def assign(self, value: int | None, after: tuple[int, ...]) -> None:
        self.value, self.written, self.after = value, True, after

    def read(self) -> int | None:
        if current_core().only_records:
            return None
        if not self.written:
            stop(
                UNWRITTEN_REGISTER,
                "this register holds nothing yet. Give register_alloc a value, or fill it with "
                "register_load or register_move first",
            )
        return self.value

    def known(self, seen_as: type[int] = int) -> int:
        """The value, for Python's own control flow. The steps that follow hold only for it."""
        value = self.read()
        if value is None:
            stop(NOT_EMULATED, NEEDS_DATA)
        current_core().record(_Guard(self, seen_as(value), user_stack()))
        return seen_as(value)


@dataclass(eq=False)
class _Start(Step):
    register: Register
    value: int | None

    def perform(self, bindings: Bindings) -> None:
        register = bindings.register(self.register)
        register.value, register.written, register.after = self.value, self.value is not None, ()


@dataclass(eq=False)
class _Guard(Step):
    register: Register
    value: int
    stack: Stack

    def perform(self, bindings: Bindings) -> None:
        value = bindings.register(self.register).value
        if value is not None and type(self.value)(value) != self.value:
            problem = "this branch on a register goes another way than when it was traced"
            raise NOT_EMULATED.fatal(problem, self.stack, "Use a device loop of 0 or 1 iterations")
