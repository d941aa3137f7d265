"""Where a call's result goes, and how one view is written to another.

`t[...] = op(...)` and `t += matmul(...)` are one instruction each, yet Python makes the call before
it shows the destination. So a call is held back until the next one, by when its result has been
assigned or not. A result from an earlier line has a name, and gets a tile of its own as well. The
destination's values are the same either way.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from workbench.core.findings import Stack
from workbench.core.platform import capabilities
from workbench.core.trace import ASSIGNED_RESULT, ON_CHIP
from workbench.core.values import dtypes
from workbench.core.values.dtypes import DType
from workbench.emulator.frontends.legacy.grid import Program, current_program, flushed_program
from workbench.emulator.frontends.legacy.tensors.indices import (
    WHOLE,
    Box,
    Mask,
    Shape,
    boxes_of,
    sliced,
)
from workbench.emulator.frontends.legacy.tensors.view import (
    PRODUCT,
    WRITE,
    Memory,
    View,
    machine_dtype,
    promote,
)
from workbench.emulator.frontends.nki import lowering
from workbench.emulator.frontends.nki.lowering import converted, nisa, op
from workbench.emulator.machine.cores import current_core, report, stop, user_stack

T = TypeVar("T")


def in_turn(dst: View, parts: Sequence[T]) -> Iterable[T]:
    """The parts of one operation, all of which must read `dst` as it was before the first."""
    return _while_writing(dst, parts) if len(parts) > 1 and dst._on_chip else parts


def _while_writing(dst: View, parts: Sequence[T]) -> Iterator[T]:
    program = current_program()
    program.writing = dst
    try:
        yield from parts
    finally:
        program.writing = None
        program.before_writing.clear()


def _same_rows(dst: View, src: View) -> bool:
    """Whether an instruction can take both as they are, walking each in its own order."""
    return dst.size == src.size and (
        dst.shape[0] == src.shape[0] or not (dst._on_chip and src._on_chip)
    )


def check_shapes(dst: View, src: View) -> None:
    if dst.shape != src.shape and not _same_rows(dst, src) and src._fitted(dst.shape) is None:
        problem = f"the value has shape {src.shape}, and its destination {dst.shape}"
        stop("legacy-smaller-destination", problem)


def paired(dst: View, src: View, mask: Any = None) -> tuple[View, View]:
    """Both at one shape, where views allow it. That is a stored tile's, if it suits the mask."""
    check_shapes(dst, src)
    follows_src = src._on_chip and not dst._on_chip
    if isinstance(mask, Mask) and len(dst.shape) != len(src.shape):
        follows_src = max(index.ndim for index, _ in mask.tests) == len(src.shape)
    if follows_src and dst.size == src.size and (shaped := dst._fitted(src.shape)) is not None:
        return shaped, src
    fitted = src._fitted(dst.shape)
    if fitted is not None:
        return dst, fitted
    shaped = dst._fitted(src.shape)
    return dst if shaped is None else shaped, src


def parts_of(dst: View, src: View, boxes: Sequence[Box]) -> Sequence[Box]:
    """The boxes of a transfer between paired views, cut so that each is one instruction."""
    boxes = sliced(
        boxes, dst.shape, dst._axes_of_many_instructions() + src._axes_of_many_instructions()
    )
    if dst.shape != src.shape and any(boxes):
        stop("not-emulated", f"a part of a copy from shape {src.shape} to {dst.shape}: reshape one")
    return boxes


def _carried(boxes: Sequence[Box], old: Shape, new: Shape) -> Sequence[Box]:
    """Boxes of a value as boxes of what it is broadcast to. Other axes are taken whole."""
    if old == new:
        return boxes
    moved = [
        box and tuple(box[a] if old[a : a + 1] == (n,) else range(n) for a, n in enumerate(new))
        for box in boxes
    ]
    return list(dict.fromkeys(moved))


def copy(dst: View, src: View, boxes: Sequence[Box] = WHOLE) -> None:
    """`dst[...] = src`, within `boxes` of `src`."""
    if dst._on_chip and (dst._gather or src._gather):
        report("legacy-indirect-operand", "this assignment copies through a tile's indices")
    shape = src.shape
    dst, src = paired(dst, src)
    for box in in_turn(dst, parts_of(dst, src, _carried(boxes, shape, src.shape))):
        tile = src._read(box)
        if tile._space == "psum" and not dst._on_chip:
            tile = converted(tile, dst._dtype)
        lowering.assign(dst._write(box), tile)


def accumulate(dst: View, operator: Any, src: View, boxes: Sequence[Box] = WHOLE) -> None:
    """`dst = dst <operator> src`, which the iterations of a parallel loop may all do."""
    shape = src.shape
    dst, src = paired(dst, src)
    program = current_program()
    program.reducing = dst._memory
    for box in in_turn(dst, parts_of(dst, src, _carried(boxes, shape, src.shape))):
        total, term = dst._read(box), src._read(box)
        if total._space == term._space == "psum":
            term = converted(term, None)
        nisa.tensor_tensor(dst._write(box), total, term, operator)
    program.reducing = None


def fill(dst: View, value: Any, boxes: Sequence[Box] = WHOLE) -> None:
    """`dst[...] = value`, block by block."""
    if axis := dst._partition_axis:
        terms = [(dim, dim - axis, 1) for dim in range(axis, len(dst.shape))]
        for at in np.ndindex(dst.shape[:axis]):
            fill(dst._mapped(dst.shape[axis:], terms, at), value, boxes)
        return
    for box in sliced(boxes, dst.shape, dst._axes_of_many_instructions()):
        tile, block = dst._access(box, WRITE)
        lowering.fill(tile, value)
        clears = tile.size == math.prod(dst._memory.tile_shape)
        block.preloaded = value != 0 or (block.preloaded and not clears)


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
    # The operands of one that no copy can stand in for. It is repeated if its result is read.
    repeats_from: tuple[View, ...] = ()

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
        for box, part in in_turn(dst, self.parts()):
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
class HeldCall:
    operation: Operation
    stack: Stack
    result: Any
    dst: View | None = None
    adds: bool = False
    dst_stack: Stack = ()
    is_named: bool = False  # whether the kernel is likely to read the result again
    # Each memory that the result can be had from again, and its count of writes at the time.
    sources: Sequence[tuple[Memory, int]] = ()

    def take(self, dst: View, value: View, adds: bool = False, is_ours: bool = False) -> bool:
        """Send the result to `dst`, if it is `value`. One that `is_ours` has no other use."""
        if value is not self.result:
            return False
        if self.dst is not None:
            self.is_named = True
            return False
        self.dst, self.adds, self.dst_stack = dst._as_tile(), adds, user_stack()
        check_shapes(self.dst, value)
        self.is_named = not is_ours and self.dst_stack != self.stack[-len(self.dst_stack) :]
        return True

    def issue(self, program: Program) -> None:
        operation, dst, result = self.operation, self.dst, self.result
        self.result = None  # it may come to refer to this call, and a cycle would be freed late
        program.launch.core.pinned_stack = self.stack
        if dst is None:
            operation.write(result)
        elif (shaped := self._as_destination(dst)) is None:
            operation.write(result)
            self._copy(program, result, dst)
        else:
            if self.adds or any(map(dst._is_same_view, operation.accumulators)):
                program.reducing = dst._memory
            if self.is_named and not operation.repeats_from:
                self._copy(program, self._write_unrounded(program, result, dst), dst)
            else:
                self._write_directly(result, shaped)

    def _as_destination(self, dst: View) -> View | None:
        """The view that the operation itself could write, if there is one."""
        operation = self.operation
        if (self.adds and operation.on_tensor_engine != "matmul") or not operation.can_write(dst):
            return None
        shaped = dst._fitted(operation.shape)
        return dst if shaped is None and not any(operation.boxes) else shaped

    def _copy(self, program: Program, src: View, dst: View) -> None:
        program.launch.core.pinned_stack = self.dst_stack
        parts = [part for _, part in self.operation.parts()]
        if self.adds:
            accumulate(dst, op.add, src, parts)
        else:
            copy(dst, src, parts)

    def _write_unrounded(self, program: Program, result: View, dst: View) -> View:
        """Compute into a tile from which both the result and `dst` are rounded only once."""
        own, tile = result._dtype, result
        wide = promote(own, dst._dtype)
        if own is not dst._dtype and not wide.is_integer:
            wide = own if own.is_integer and own.itemsize == 4 else dtypes.float32
        if wide is not own:
            memory = Memory(program.launch, result.shape, wide, result._memory.space, self.stack)
            tile = View._over(memory)
            parts = [part for _, part in self.operation.parts()]
            result._memory.restore = lambda named: copy(View._over(named), tile, parts)
        tile._memory.name = ASSIGNED_RESULT
        self.operation.write(tile)
        return tile

    def _write_directly(self, result: View, dst: View) -> None:
        operation = self.operation
        self.sources = [(view._memory, view._memory.writes) for view in operation.repeats_from]
        operation.write(dst, self.adds)
        self.sources = self.sources or ((dst._memory, dst._memory.writes),)
        self.dst, result._memory.restore = dst, self._restore

    def _restore(self, memory: Memory) -> None:
        """The kernel reads a result that went straight to its destination."""
        operation, dst, result = self.operation, self.dst, View._over(memory)
        assert dst is not None
        is_kept = all(source.writes == then and not source.place for source, then in self.sources)
        if is_kept and operation.repeats_from:
            operation.write(result)
        elif is_kept and promote(dst._dtype, memory.dtype) is dst._dtype:
            copy(result, dst, [part for _, part in operation.parts()])
        else:
            stop(
                "not-emulated",
                f"this reads the result of line {self.stack[0][1]}, which went straight into "
                "another tensor and cannot be had again. Assign it to a tile of its own first",
            )


def hold(operation: Operation, dtype: Any = None) -> View:
    """The call's result, in any `dtype` that the kernel asked for. It is computed later."""
    if dtype is not None:
        operation.dtype = machine_dtype(dtype)
        operation.rounds = operation.dtype is not dtypes.float32
    program = flushed_program()
    stack = user_stack()
    memory = Memory(program.launch, operation.shape, operation.dtype, operation.reaches[0], stack)
    if operation.writes_float32():
        memory.widen()
    result: View = program.launch.tensor_type._over(memory)
    program.held = HeldCall(operation, stack, result)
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
    return hold(Operation(emit, shape, natural, boxes, **traits), dtype)


def defaulting_to(dtype: DType, result: View) -> View:
    """The result of the call just held, with another natural dtype."""
    held = current_program().held
    assert isinstance(held, HeldCall)
    memory = result._memory
    held.operation.dtype = result._dtype = memory.dtype = memory.stored_dtype = dtype
    return result
