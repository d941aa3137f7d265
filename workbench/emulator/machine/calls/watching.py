"""Watches the values that instructions read and write, as a trace is replayed."""

from __future__ import annotations

import sys
from collections.abc import Container, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from workbench.core.trace import Instruction, Region, Trace
from workbench.emulator.machine.calls.call import Call
from workbench.emulator.machine.cores.running import Core
from workbench.emulator.machine.memory.indirect import index_in_use
from workbench.emulator.machine.memory.tensor import Tensor

Role = Literal["read", "kept", "written"]  # kept is what dst held before


class Operand(NamedTuple):
    position: int
    role: Role
    number: int  # among the instruction's reads, or its writes


class Finished(BaseException):
    """Raised by a watcher that has seen enough."""


class WatchedCall(Call):
    def __init__(self, watcher: Watcher, op: str, core: Core, attrs: dict[str, Any]) -> None:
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
        if self.watcher.needed is not None and self._position not in self.watcher.needed:
            return False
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
    needed: Container[int] | None = None  # if set, other instructions skip their arithmetic

    def new_call(self, op: str, core: Core, attrs: dict[str, Any]) -> Call:
        return WatchedCall(self, op, core, attrs)

    def wants(self, position: int) -> bool:
        return True

    def wants_operand(self, operand: Operand) -> bool:
        return operand.role != "kept"

    def see(self, operand: Operand, values: np.ndarray) -> None:
        """`values` may be a view, which the kernel will change."""

    def done(self, position: int) -> None:
        """All of the instruction's operands have been seen."""

    def end(self, results: list[tuple[Region, Tensor]]) -> None:
        """The outputs and the arguments, each under its region in `trace`."""


class Sampler(Watcher):
    """Keeps chosen elements of chosen operands, which are given as flat indices."""

    def __init__(
        self, chosen: Mapping[Operand, np.ndarray], needed: Container[int] | None = None
    ) -> None:
        self.needed = needed
        self.values: dict[Operand, np.ndarray] = {}
        self._chosen = chosen
        self._positions = {operand.position for operand in chosen}

    def wants(self, position: int) -> bool:
        return position in self._positions

    def wants_operand(self, operand: Operand) -> bool:
        return operand in self._chosen

    def see(self, operand: Operand, values: np.ndarray) -> None:
        self.values[operand] = values.flat[self._chosen[operand]].astype(np.float64)
