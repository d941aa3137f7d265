"""The reduction registers of the Scalar and Vector engines: a float32 for each partition."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from workbench.core.platform.targets import PARTITIONS
from workbench.emulator.machine.calls.call import Call
from workbench.emulator.machine.calls.enums import reduce_cmd
from workbench.emulator.machine.cores.faults import OPERAND, UNDEFINED, UNWRITTEN_REGISTER
from workbench.emulator.machine.memory.tensor import Tensor
from workbench.emulator.numerics import casts
from workbench.emulator.numerics.operand_values import as_rows, read_per_partition
from workbench.emulator.numerics.operators import Operator, reduce_along
from workbench.emulator.rules.operands import expect_member, expect_shape

_SPLIT_THE_SUM = "Reduce fewer elements at a time, and combine the parts with tensor_tensor"


@dataclass
class _Registers:
    values: np.ndarray = field(default_factory=lambda: np.zeros(PARTITIONS, np.float32))
    started: bool = False
    disturbed_by: str = ""  # an idle Vector instruction since the last start


class FusedReduction:
    """One instruction's use of its engine's registers. Make it before `issue`, `run` it after."""

    def __init__(
        self,
        call: Call,
        engine: str,
        data: Tensor,
        operator: Operator,
        command: reduce_cmd,
        commands: Collection[str],
        result: Tensor | None = None,
        initial: Any = None,
    ) -> None:
        command = expect_member(call, reduce_cmd, "reduce_cmd", command)
        if command.name not in commands:
            call.broke(
                OPERAND,
                f"reduce_cmd cannot be {command.name}. It takes {', '.join(commands)}",
            )
        if result is not None:
            expect_shape(call, data.shape[0], 1, reduce_res=result)
        self.call, self.operator, self.command = call, operator, command
        self.result, self.initial, self.partitions = result, initial, data.shape[0]
        self.writes = () if result is None else (result,)
        self.idle = command is reduce_cmd.idle and result is None
        self.attrs: dict[str, Any] = {"reduce_cmd": command.name}
        if command is not reduce_cmd.idle:
            self.attrs["reduce_op"] = operator.name
        key = f"{engine}_registers"
        self.registers = call.core.state.get(key) or call.core.state.setdefault(key, _Registers())
        if not call.core.only_records:
            self._follow_command(engine)

    def _follow_command(self, engine: str) -> None:
        registers, command = self.registers, self.command
        if command not in (reduce_cmd.idle, reduce_cmd.reduce):
            registers.started, registers.disturbed_by = True, ""
            return
        if command is reduce_cmd.idle and engine == "vector":
            registers.disturbed_by = self.call.op
        if self.idle:
            return
        start = "Start the reduction with reduce_cmd=nisa.reduce_cmd.reset_reduce"
        if not registers.started:
            self.call.broke(
                UNWRITTEN_REGISTER,
                f"reduce_cmd.{command.name} uses the {engine} engine's reduction registers, "
                f"which nothing has reset. {start}",
            )
        elif registers.disturbed_by:
            self.call.broke(
                UNDEFINED,
                f"{registers.disturbed_by} ran with reduce_cmd.idle, which may change the vector "
                f"engine's reduction registers; the emulator keeps them. {start}",
            )

    def start(self) -> np.ndarray:
        """The registers in use, reset or loaded as the command says. Assign to change them."""
        if len(self.registers.values) < self.partitions:
            self.registers.values = np.resize(self.registers.values, self.partitions)
        self.registers.values = casts.to_float32(self.registers.values)
        held = self.registers.values[: self.partitions]
        if self.command is reduce_cmd.load_reduce:
            held[:, None] = casts.to_float32(read_per_partition(self.call, self.initial))
        elif self.command in (reduce_cmd.reset, reduce_cmd.reset_reduce):
            held[:] = self.operator.identity
        return held

    def run(self, values: np.ndarray, negate: bool = False) -> np.ndarray | None:
        """Reduce float32 results into the registers. Returns what `read_out` must be given."""
        if self.idle:
            return None
        held = self.start()
        if self.command not in (reduce_cmd.idle, reduce_cmd.reset) and values.size:
            rows, before = as_rows(values), held.copy()
            held[:] = self._reduce(before, rows)
            if self.result is not None and self.result.dtype.is_integer:
                self._check_exactness(before, rows, held)
        return -held if negate else held

    def read_out(self, held: np.ndarray | None) -> None:
        """Write reduce_res. That comes after dst, which it may overlap."""
        if self.result is not None and held is not None:
            casts.store(self.call, self.result, held)

    def _reduce(self, held: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return self.operator.apply(held, reduce_along(self.operator, rows, 1))

    def _check_exactness(self, before: np.ndarray, rows: np.ndarray, after: np.ndarray) -> None:
        exact = self._reduce(before.astype(np.float64), rows.astype(np.float64))
        lost = (exact != after) & np.isfinite(after) & (rows == np.rint(rows)).all(axis=1)
        if lost.any():
            first, got = f"{exact[lost][0]:.0f}", f"{after[lost][0]:.0f}"
            casts.report_lost_bits(self.call, first, got, int(lost.sum()), _SPLIT_THE_SUM)
