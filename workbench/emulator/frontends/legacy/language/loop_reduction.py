"""`nl.loop_reduce`: each call brings one term, to a tensor or to a total that is kept here."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np

from workbench.core.findings import Stack
from workbench.emulator.frontends.legacy import rules
from workbench.emulator.frontends.legacy.kernel_state import Program, flushed_program
from workbench.emulator.frontends.legacy.tensors import copies
from workbench.emulator.frontends.legacy.tensors.boxes import Box, boxes_of
from workbench.emulator.frontends.legacy.tensors.memory import Memory
from workbench.emulator.frontends.legacy.tensors.operands import operator_of, tile_of
from workbench.emulator.frontends.legacy.tensors.promotion import machine_dtype
from workbench.emulator.frontends.legacy.tensors.view import View
from workbench.emulator.machine.cores import user_stack

__all__ = ["loop_reduce"]


@dataclass
class _Total:
    """Of `total = nl.loop_reduce(...)`. Its loop has ended once it is read and an index recurs."""

    tile: View
    indices: set[tuple[int, ...]] = field(default_factory=set)
    is_read: bool = False


@dataclass
class _HeldTerm:
    term: View
    operator: Any
    boxes: Sequence[Box]
    index: tuple[int, ...]
    stack: Stack
    result: View
    dst: View | None = None

    def take(self, dst: View, value: View, adds: bool = False, is_ours: bool = False) -> bool:
        """Only the statement that made the call. One after the loop wants the whole total."""
        if value is not self.result or adds or self.dst is not None:
            return False
        (file, line), *callers = user_stack()
        (own_file, own_line), *own_callers = self.stack[-1 - len(callers) :]
        total = dst._memory.launch.program.loop_totals.get(self.stack)
        if (file, callers) == (own_file, own_callers) and line <= own_line and total is None:
            self.dst = dst._as_tile()
        return self.dst is not None

    def issue(self, program: Program) -> None:
        """A destination that nothing else has written starts from its first term."""
        program.launch.core.pinned_stack = self.stack
        self.result._memory.restore = _refuse_partial_total
        dst = self._join_total(program) if self.dst is None else self.dst
        program.reducing = dst._memory
        if self.boxes and dst._starts_reduction(self.boxes[0]):
            copies.copy(dst, self.term, self.boxes)
        else:
            copies.accumulate(dst, self.operator, self.term, self.boxes)

    def _join_total(self, program: Program) -> View:
        total, own = program.loop_totals.get(self.stack), self.result._memory
        if total is not None and total.is_read != (self.index in total.indices):
            _refuse_partial_total(own)
        if total is None or total.is_read:
            memory = Memory(program.launch, own.tile_shape, own.dtype, "sbuf", self.stack)
            memory.name = "the result of loop_reduce"
            total = program.loop_totals[self.stack] = _Total(View._over(memory))
        total.indices.add(self.index)
        terms = len(total.indices)

        def read(result: Memory) -> None:
            if len(total.indices) != terms:
                _refuse_partial_total(result)
            result.blocks, total.is_read = total.tile._memory.blocks, True

        own.restore = read
        tile: View = total.tile
        return tile


def _refuse_partial_total(result: Memory) -> NoReturn:
    rules.not_emulated(
        f"it is not clear which terms the nl.loop_reduce of line {result.stack[0][1]} combines. "
        "Create its result before the loop, and write total[...] = nl.loop_reduce(...)"
    )


def loop_reduce(
    x: Any, op: Any, loop_indices: Any, *, dtype: Any = None, mask: Any = None, **hints: Any
) -> View:
    """Reduce over loops: `total[...] = nl.loop_reduce(x, np.add, [i])`, or `total = ...`."""
    x = tile_of(x, "x")
    program, stack = flushed_program(), user_stack()
    own = x._dtype if dtype is None else machine_dtype(dtype)
    launch, index = program.launch, tuple(np.ravel(loop_indices).tolist())
    result: View = launch.tensor_type._over(Memory(launch, x.shape, own, "sbuf", stack))
    program.held = _HeldTerm(x, operator_of(op), boxes_of(mask, x.shape), index, stack, result)
    return result
