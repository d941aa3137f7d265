"""Where a call's result goes.

`t[...] = op(...)` and `t += matmul(...)` are one instruction each, yet Python makes the call before
it shows the destination. So a call is held back until the next one. By then its result has been
assigned or not, and something still refers to it or nothing does.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

from workbench.core.findings import Stack
from workbench.core.platform import capabilities
from workbench.core.trace import ON_CHIP
from workbench.core.values import dtypes
from workbench.core.values.dtypes import DType
from workbench.emulator.frontends.legacy.bytecode import single_uses
from workbench.emulator.frontends.legacy.program import Program, current_program, flushed_program
from workbench.emulator.frontends.legacy.tensors import copies
from workbench.emulator.frontends.legacy.tensors.boxes import Box, boxes_of
from workbench.emulator.frontends.legacy.tensors.indices import Shape
from workbench.emulator.frontends.legacy.tensors.memory import PRODUCT, Memory
from workbench.emulator.frontends.legacy.tensors.promotion import machine_dtype
from workbench.emulator.frontends.legacy.tensors.view import View
from workbench.emulator.frontends.nki.lowering import op
from workbench.emulator.machine.cores.running import current_core, user_stack


@dataclass(slots=True)
class Operation:
    """A call whose instructions can write to any suitable destination."""

    emit: Callable[..., Any]  # takes the destination's tile and a box
    shape: Shape
    dtype: DType
    boxes: Sequence[Box]
    rounds: bool = False  # whether the kernel asked for a dtype that loses something
    converts: bool = True  # whether the instruction can write any dtype
    skips: bool = False  # whether it may leave parts of its destination as they are
    reaches: tuple[str, ...] = ON_CHIP  # a result of its own goes in the first
    place: Callable[[Any], Box] | None = None  # a box's part of the result, if not the same box
    accumulators: tuple[Any, ...] = ()  # writing over one of these operands is a reduction
    on_tensor_engine: str = ""  # "matmul", whose `emit` also takes `accumulate`, or "transpose"

    @classmethod
    def asked(
        cls,
        emit: Callable[..., Any],
        shape: Shape,
        natural: DType,
        dtype: Any,
        boxes: Sequence[Box],
        **traits: Any,
    ) -> Operation:
        """With the `dtype` that the kernel asked for, or else the natural one."""
        chosen = natural if dtype is None else machine_dtype(dtype)
        rounds = dtype is not None and chosen is not dtypes.float32
        return cls(emit, shape, chosen, boxes, rounds, **traits)

    def parts(self) -> list[tuple[Box, Box]]:
        place = self.place
        return [(box, box if place is None or box is None else place(box)) for box in self.boxes]

    def writes_float32(self) -> bool:
        """The Tensor engine does, unless it has a mode for transposing."""
        kind = self.on_tensor_engine
        return kind == "matmul" or (
            kind == "transpose" and not capabilities.TRANSPOSE_MODE.on(current_core().target)
        )

    def can_write(self, dst: View) -> bool:
        memory = dst._memory
        if memory.space not in self.reaches or dst.size != math.prod(self.shape) or dst._gather:
            return False
        if dst.shape[0] != self.shape[0] or dst._axes_of_many_instructions():
            return False
        if self.writes_float32() and dst._dtype is memory.dtype and memory.widen():
            return True
        return dst._dtype is self.dtype or (self.converts and not self.rounds)

    def write(self, dst: View, adds: bool = False) -> None:
        for box, part in copies.in_turn(dst, self.parts()):
            if not self.on_tensor_engine:
                self.emit(dst._update(part) if self.skips else dst._write(part), box)
                continue
            tile, block = dst._access(part, PRODUCT)
            if adds:  # None adds onto what earlier matmuls wrote, and overwrites the rest
                self.emit(tile, box, accumulate=block.preloaded or None)
            else:
                self.emit(tile, box)
                block.preloaded |= self.on_tensor_engine == "transpose"


@dataclass(slots=True)
class _Held:
    operation: Operation
    stack: Stack
    result: weakref.ref[View]
    memory: weakref.ref[Memory]  # views of the result keep this alive too
    dst: View | None = None
    adds: bool = False
    dst_stack: Stack = ()
    spent: bool = False  # whether the result has a name that is never read again

    def issue(self, program: Program) -> None:
        operation, dst, memory, core = self.operation, self.dst, self.memory(), program.launch.core
        core.pinned_stack = self.stack
        if dst is not None and (memory is None or self.spent) and self._issue_into(program, dst):
            return
        result = View._over(memory or _new_memory(program, operation, self.stack))
        operation.write(result)
        if dst is not None:
            core.pinned_stack = self.dst_stack
            parts = [part for _, part in operation.parts()]
            if self.adds:
                copies.accumulate(dst, op.add, result, parts)
            else:
                copies.copy(dst, result, parts)

    def _issue_into(self, program: Program, dst: View) -> bool:
        operation = self.operation
        if (self.adds and operation.on_tensor_engine != "matmul") or not operation.can_write(dst):
            return False
        shaped = dst._fitted(operation.shape)
        if shaped is None and any(operation.boxes):
            return False
        if self.adds or any(map(dst._is_same_view, operation.accumulators)):
            program.reducing = dst._memory
        operation.write(dst if shaped is None else shaped, self.adds)
        return True


def _new_memory(program: Program, operation: Operation, stack: Stack) -> Memory:
    memory = Memory(program.launch, operation.shape, operation.dtype, operation.reaches[0], stack)
    if operation.writes_float32():
        memory.widen()
    return memory


def hold(operation: Operation) -> View:
    """The call's result, which is computed once the kernel moves on."""
    program = flushed_program()
    stack = user_stack()
    memory = _new_memory(program, operation, stack)
    result: View = program.launch.tensor_type._over(memory)
    program.held = _Held(operation, stack, weakref.ref(result), weakref.ref(memory))
    return result


def compute(
    emit: Callable[..., Any],
    shape: Shape,
    natural: DType,
    dtype: Any,
    mask: Any,
    over: Shape | None = None,
    along: Sequence[int] = (),
    **traits: Any,
) -> View:
    """Hold a call. Its mask is over the result's shape, unless `over` is another."""
    boxes = boxes_of(mask, shape if over is None else over, along)
    return hold(Operation.asked(emit, shape, natural, dtype, boxes, **traits))


def defaulting_to(dtype: DType, result: View) -> View:
    """The result of the call just held, with another natural dtype."""
    held = current_program().held
    assert isinstance(held, _Held)
    memory = result._memory
    held.operation.dtype = result._dtype = memory.dtype = memory.stored_dtype = dtype
    return result


def direct_held(dst: View, value: View, frame: FrameType | None, adds: bool = False) -> bool:
    """If `value` is the held call's result, send it to `dst`. `frame` is making the assignment."""
    held = current_program().held
    if not isinstance(held, _Held) or held.dst is not None or held.result() is not value:
        return False
    held.dst, held.adds = dst._as_tile(), adds
    copies.check_shapes(held.dst, value)
    held.dst_stack = user_stack()
    if frame is None:  # the value is the emulator's own, made for this assignment
        held.spent = True
    elif names := single_uses(frame.f_code).get(frame.f_lineno):
        made_here = held.stack[1:] == held.dst_stack[1:]
        held.spent = made_here and any(frame.f_locals.get(name) is value for name in names)
    return True
