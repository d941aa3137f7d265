"""The parts of an operation that its mask leaves. Each box becomes one instruction."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from workbench.emulator.frontends.legacy import rules
from workbench.emulator.frontends.legacy.tensors.indices import INTEGERS, Index, Mask, Shape
from workbench.emulator.machine.cores import stop

Box = tuple[range, ...] | None  # the positions along each axis; None is all of them
WHOLE: Sequence[Box] = (None,)

_Tests = Sequence[tuple[Index, Callable[[Any, int], Any]]]


def spelt_out(box: Box, shape: Shape) -> tuple[range, ...]:
    return tuple(map(range, shape)) if box is None else box


def boxes_of(mask: Any, shape: Shape, along: Sequence[int] = ()) -> Sequence[Box]:
    """A mask on loop counters alone has become a bool. Axis 0 of any other is the partitions.

    An operation that reduces or scans `along` some axes gets all of each such line in one box.
    """
    if mask is None:
        return WHOLE
    if isinstance(mask, (*INTEGERS, np.bool_)):
        return WHOLE if mask & 1 else ()  # Python's ~True is -2
    if type(mask) is not Mask:
        stop(rules.RUN_TIME_MASK, f"the mask is a {type(mask).__name__}")
    whole = tuple(map(range, shape))
    boxes = _passing(mask.tests, whole, along)
    if along and len(boxes) > 1:
        pieces = np.zeros([1 if axis in along else n for axis, n in enumerate(shape)], int)
        for box in boxes:
            pieces[np.ix_(*([0] if axis in along else part for axis, part in enumerate(box)))] += 1
        if pieces.max() > 1:
            rules.not_emulated("this mask leaves several pieces of one row to reduce or scan")
    return WHOLE if boxes == [whole] else boxes


def free_axes_of(shape: Shape) -> range:
    return range(1, len(shape))


def _passing(
    tests: _Tests, box: tuple[range, ...], along: Sequence[int]
) -> list[tuple[range, ...]]:
    if not tests:
        return [box]
    (formula, test), rest = tests[0], tests[1:]
    index = formula.within(box)
    low, high = index.bounds()
    if low == high or not low <= 0 <= high or (low == 0 and test is np.greater_equal):
        return _passing(rest, box, along) if test(low, 0) else []
    axes = [axis for axis, step in enumerate(index.steps) if step and index.shape[axis] > 1]
    axis = min(axes, key=lambda axis: (axis in along, axis == 0, index.shape[axis]))
    if len(axes) > 1:  # no one box holds what passes, so take a slice at a time
        return [found for part in _slices(box, axis) for found in _passing(tests, part, along)]
    passes = test(index.start + index.steps[axis] * np.arange(index.shape[axis]), 0)
    edges = np.flatnonzero(np.diff(passes, prepend=False, append=False)).tolist()
    runs = (box[axis][start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))
    parts = ((*box[:axis], run, *box[axis + 1 :]) for run in runs)
    return [found for part in parts for found in _passing(rest, part, along)]


def _slices(box: tuple[range, ...], axis: int) -> Iterator[tuple[range, ...]]:
    return ((*box[:axis], range(at, at + 1), *box[axis + 1 :]) for at in box[axis])


def sliced(boxes: Sequence[Box], shape: Shape, axes: Sequence[int]) -> Sequence[Box]:
    """The boxes, cut so that each has one position along each of `axes`."""
    for axis in axes:
        boxes = list(itertools.chain(*(_slices(spelt_out(box, shape), axis) for box in boxes)))
    return boxes
