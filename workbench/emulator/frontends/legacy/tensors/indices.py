"""Index tensors, the masks that compare them, and the boxes of an operation that a mask leaves."""

from __future__ import annotations

import ast
import functools
import itertools
import linecache
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from workbench.emulator.machine.cores import OPERAND, report, stop, user_stack

Shape = tuple[int, ...]
ALL = slice(None)
INTEGERS = (int, np.integer)


@functools.lru_cache(maxsize=4096)
def common_shape(first: Shape, second: Shape) -> Shape:
    try:
        return np.broadcast_shapes(first, second)
    except ValueError:
        stop(OPERAND, f"indices of shapes {first} and {second} do not broadcast")


def slice_range(part: slice, extent: int) -> range:
    """Python's meaning, but not cut short at either end: a mask may yet take the excess off."""
    start, stop, step = part.start, part.stop, part.step
    if step is not None and step < 0:
        return range(extent)[part]
    start, stop = 0 if start is None else start, extent if stop is None else stop
    if start < 0 and (stop < 0 or start + extent < stop):
        start += extent
    return range(start, stop + extent if stop < 0 else stop, 1 if step is None else step)


@functools.lru_cache(maxsize=4096)
def _reach(shape: Shape, steps: Shape) -> tuple[int, int]:
    """How far an index goes below its start, and above it. Kernels repeat a few."""
    reaches = [step * (count - 1) for count, step in zip(shape, steps, strict=True)]
    return sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0)


def _comparison(test: Callable[[Any, int], Any], sign: int = 1, gap: int = 0) -> Callable[..., Any]:
    def method(self: Index, other: Any) -> Any:
        if isinstance(other, float) and other.is_integer():
            other = int(other)
        if not isinstance(other, (Index, *INTEGERS)):
            return NotImplemented
        return Mask((((self - other) * sign - gap, test),))

    return method


@dataclass(slots=True, eq=False)
class Index:
    """At each position of `shape`, `start` plus each coordinate times its axis's step."""

    shape: Shape
    steps: Shape
    start: int
    __array_ufunc__ = None  # so that a NumPy integer on the left defers to the methods here

    @classmethod
    def over(cls, values: range, shape: Shape, axis: int) -> Index:
        """`values` along one axis of `shape`."""
        steps = [0] * len(shape)
        steps[axis] = values.step if len(values) > 1 else 0
        return cls(shape, tuple(steps), values.start)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def bounds(self) -> tuple[int, int]:
        """The least value and the greatest."""
        low, high = _reach(self.shape, self.steps)
        return self.start + low, self.start + high

    def within(self, box: Sequence[range]) -> Index:
        """The part at the positions of `box`, whose first axes are this index's."""
        steps = (*self.steps[: len(box)], *[0] * (len(box) - len(self.steps)))
        start = self.start + sum(step * part.start for step, part in zip(steps, box, strict=True))
        return Index(tuple(map(len, box)), steps, start)

    def __getitem__(self, key: Any) -> Index:
        shape, steps, start, axis = [], [], self.start, 0
        for part in key if type(key) is tuple else (key,):
            if part is None:
                shape.append(1)
                steps.append(0)
                continue
            if part is Ellipsis:
                taken = self.ndim - sum(p is not None for p in np.index_exp[key]) + 1
                shape += self.shape[axis : axis + taken]
                steps += self.steps[axis : axis + taken]
                axis += taken
                continue
            chosen = range(self.shape[axis])[part]
            if type(chosen) is range:
                shape.append(len(chosen))
                steps.append(self.steps[axis] * chosen.step if len(chosen) > 1 else 0)
                chosen = chosen.start
            start += self.steps[axis] * chosen
            axis += 1
        return Index((*shape, *self.shape[axis:]), (*steps, *self.steps[axis:]), start)

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        stop("legacy-assigned-index", "an index tensor is a formula, and has no elements to assign")

    def broadcast_to(self, shape: Sequence[int]) -> Index:
        return self + Index(tuple(shape), (0,) * len(shape), 0)

    def __add__(self, other: Any) -> Any:
        if isinstance(other, INTEGERS):
            return Index(self.shape, self.steps, self.start + int(other))
        if type(other) is not Index:
            return NotImplemented
        extra = len(self.shape) - len(other.shape)
        steps = map(operator.add, (0,) * -extra + self.steps, (0,) * extra + other.steps)
        return Index(common_shape(self.shape, other.shape), tuple(steps), self.start + other.start)

    def __mul__(self, factor: Any) -> Any:
        if type(factor) is Index:
            _refuse_formula("a product of two indices")
        if not isinstance(factor, INTEGERS):
            return NotImplemented
        factor = int(factor)
        return Index(self.shape, tuple([step * factor for step in self.steps]), self.start * factor)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + other * -1 if isinstance(other, (Index, *INTEGERS)) else NotImplemented

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __floordiv__(self, divisor: int) -> Index:
        """Affine only where what is left of each step never carries into the quotient."""
        rest = Index(self.shape, tuple(step % divisor for step in self.steps), self.start % divisor)
        if rest.bounds()[1] >= divisor:
            _refuse_formula(f"this index divided by {divisor}")
        return Index(self.shape, tuple(s // divisor for s in self.steps), self.start // divisor)

    def __mod__(self, divisor: int) -> Index:
        return self - self // divisor * divisor

    __ge__, __gt__ = _comparison(np.greater_equal), _comparison(np.greater_equal, gap=1)
    __le__, __lt__ = _comparison(np.greater_equal, -1), _comparison(np.greater_equal, -1, gap=1)
    __eq__, __ne__ = _comparison(np.equal), _comparison(np.not_equal)

    def __bool__(self) -> NoReturn:
        stop("legacy-branch-on-index", "this condition depends on an index tensor")


def _refuse_formula(what: str) -> NoReturn:
    stop("legacy-not-affine", f"{what} is not a sum of indices times constants")


class IndexGrid(tuple[Index, ...]):
    """What `nl.mgrid` gives: an index for each axis, also named `p`, `x`, `y` and `z`."""

    __slots__ = ()

    p, x, y, z = (property(operator.itemgetter(axis)) for axis in range(4))


class Mask:
    """True where every index passes its test against 0."""

    __slots__ = ("tests",)
    __array_ufunc__ = None

    def __init__(self, tests: tuple[tuple[Index, Callable[[Any, int], Any]], ...]) -> None:
        self.tests = tests

    def __and__(self, other: Any) -> Any:
        if type(other) is Mask:
            return Mask(self.tests + other.tests)
        if not isinstance(other, (*INTEGERS, np.bool_)):
            return NotImplemented
        never = Index((), (), -1), np.greater_equal
        return self if other & 1 else Mask((*self.tests, never))

    def __or__(self, other: Any) -> Any:
        if type(other) is Mask:
            stop("legacy-not-affine", "masks can be joined only by &, not by |")
        return True if other & 1 else self

    __rand__, __ror__ = __and__, __or__

    def __invert__(self) -> Mask:
        if len(self.tests) > 1:
            stop("legacy-not-affine", "the inverse of masks joined by & is not a mask")
        index, test = self.tests[0]
        if test is np.greater_equal:
            return index < 0
        return index != 0 if test is np.equal else index == 0

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        stop("legacy-assigned-index", "a mask is a formula, and has no elements to assign")

    def __bool__(self) -> bool:
        file, line = user_stack()[0]
        if line not in _lines_that_join("".join(linecache.getlines(file))):
            stop("legacy-branch-on-index", "this condition compares index tensors")
        report("legacy-masks-joined-by-and", "`and` and `or` keep one mask and drop the other")
        return True


@functools.lru_cache(maxsize=16)
def _lines_that_join(source: str) -> set[int]:
    """The lines with an `and` or an `or` that is not in a condition."""
    try:
        waiting: list[ast.AST] = [ast.parse(source)]
    except SyntaxError:  # the file has changed since it was imported
        return set()
    lines: set[int] = set()
    while waiting:
        node = waiting.pop()
        if isinstance(node, ast.BoolOp):
            lines.update(range(node.lineno, (node.end_lineno or 0) + 1))
        conditions = [getattr(node, "test", None), *getattr(node, "ifs", ())]
        waiting += [child for child in ast.iter_child_nodes(node) if child not in conditions]
    return lines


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
        stop("legacy-run-time-mask", f"the mask is a {type(mask).__name__}")
    whole = tuple(map(range, shape))
    boxes = _passing(mask.tests, whole, along)
    if along and len(boxes) > 1:
        pieces = np.zeros([1 if axis in along else n for axis, n in enumerate(shape)], int)
        for box in boxes:
            pieces[np.ix_(*([0] if axis in along else part for axis, part in enumerate(box)))] += 1
        if pieces.max() > 1:
            stop("not-emulated", "this mask leaves several pieces of one row to reduce or scan")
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
