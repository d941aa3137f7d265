"""Writes one view to another, or a number to a view, at once."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from workbench.emulator.frontends.legacy import rules
from workbench.emulator.frontends.legacy.kernel_state import current_program
from workbench.emulator.frontends.legacy.tensors.boxes import WHOLE, Box, sliced
from workbench.emulator.frontends.legacy.tensors.indices import Mask, Shape
from workbench.emulator.frontends.legacy.tensors.memory import WRITE
from workbench.emulator.frontends.legacy.tensors.view import View
from workbench.emulator.frontends.nki import lowering
from workbench.emulator.frontends.nki.lowering import converted, nisa
from workbench.emulator.machine.cores import report, stop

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
        stop(rules.SMALLER_DESTINATION, problem)


def paired(dst: View, src: View, mask: Any = None) -> tuple[View, View]:
    """Both at one shape, where views allow it. That is a stored tile's, if it suits the mask."""
    if dst.shape == src.shape:
        return dst, src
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
        rules.not_emulated(f"a part of a copy from shape {src.shape} to {dst.shape}: reshape one")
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
        report(rules.INDIRECT_OPERAND, "this assignment copies through a tile's indices")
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
