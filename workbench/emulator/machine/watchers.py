"""What sees the values of each instruction in a replay."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from workbench.core.trace import Instruction, Region, Trace
from workbench.core.values.dtypes import bool_
from workbench.emulator.machine import cores
from workbench.emulator.machine.call import Call
from workbench.emulator.machine.memory import Tensor
from workbench.emulator.machine.run_time_views import index_in_use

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
