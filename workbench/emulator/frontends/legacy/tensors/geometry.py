"""The shape and strides of a view. It may overhang: bounds count only once a mask has cut it."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from workbench.core.trace import ON_CHIP, row_major_strides
from workbench.core.values.dtypes import DType
from workbench.emulator.frontends.legacy import rules
from workbench.emulator.frontends.legacy.tensors.indices import Index, Mask, Shape
from workbench.emulator.frontends.legacy.tensors.memory import Memory
from workbench.emulator.machine import layout
from workbench.emulator.machine.cores import stop

Term = tuple[int, int, int]  # an old dimension moves, along a new axis, by a step


class Overhang(NamedTuple):
    """The positions that a view takes along one dimension, some of which are outside it."""

    positions: Index
    extent: int
    dim: int


class Gather(NamedTuple):
    """A tile whose values, times `stride`, are added to a view's offset at run time."""

    index: Any  # a view of it, with the same axes
    stride: int
    last: int


class Geometry:
    """Strides and the offset count elements of the whole tensor, through all of its blocks."""

    __slots__ = (
        "_dtype", "_gather", "_mask", "_memory", "_offset", "_overhangs",
        "_partition_axis", "_strides", "shape",
    )  # fmt: skip

    def __init__(
        self, memory: Memory, dtype: DType, shape: Shape, strides: Shape, offset: int, axis: int
    ) -> None:
        self._memory, self._dtype = memory, dtype
        self.shape, self._strides, self._offset = shape, strides, offset
        self._partition_axis = axis  # 0 in HBM
        self._overhangs: tuple[Overhang, ...] = ()
        self._gather: Gather | None = None
        self._mask: Mask | bool | None = None  # of a matmul's operand

    @classmethod
    def _over(cls, memory: Memory) -> Self:
        shape = memory.block_shape + memory.tile_shape
        strides = row_major_strides(shape)
        return cls(memory, memory.dtype, shape, strides, 0, len(memory.block_shape))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def _on_chip(self) -> bool:
        return self._memory.space in ON_CHIP

    def _describe(self) -> str:
        return f"a {self.shape} {self._dtype} tensor in {self._memory.space}"

    def _is_same_view(self, other: Any) -> bool:
        return (
            isinstance(other, Geometry)
            and other._memory is self._memory
            and other._offset == self._offset
            and other.shape == self.shape
            and other._strides == self._strides
            and other._dtype is self._dtype
            and other._gather is self._gather
        )

    def _mapped(
        self, shape: Shape, terms: Sequence[Term], starts: Sequence[int] = (), axis: int = 0
    ) -> Self:
        """The view in which old dimension d is at `starts[d]`, plus its terms."""

        def through(steps: Shape, start: int) -> tuple[Shape, int]:
            new = [0] * len(shape)
            for dim, along, step in terms:
                new[along] += steps[dim] * step
            return tuple(new), start + sum(map(operator.mul, steps, starts))

        strides, offset = through(self._strides, self._offset)
        view = type(self)(self._memory, self._dtype, shape, strides, offset, axis)
        for old in self._overhangs:
            index = Index(shape, *through(old.positions.steps, old.positions.start))
            view._overhangs += (old._replace(positions=index),)
        if self._gather is not None:
            view._gather = self._gather._replace(
                index=self._gather.index._mapped(shape, terms, starts)
            )
        return view

    def _permuted(self, order: Sequence[int]) -> Self:
        terms = [(dim, axis, 1) for axis, dim in enumerate(order)]
        return self._mapped(tuple(self.shape[dim] for dim in order), terms)

    def _reshaped(self, shape: Shape) -> Self | None:
        """The same elements in `shape`, if a view can have it. The partitions must come first."""
        if math.prod(shape) != self.size:
            return None
        old = [dim for dim, count in enumerate(self.shape) if count != 1]
        new = [axis for axis, count in enumerate(shape) if count != 1]
        if [self.shape[dim] for dim in old] == [shape[axis] for axis in new]:
            return self._mapped(shape, [(dim, axis, 1) for dim, axis in zip(old, new, strict=True)])
        if self._overhangs or self._gather:
            return None
        try:
            result = layout.reshape(
                layout.Layout(self.shape, self._strides, self._offset), shape, 0
            )
        except layout.LayoutError:
            return None
        return type(self)(self._memory, self._dtype, *result, 0)

    def _fitted(self, shape: Shape) -> Self | None:
        """Reshaped or broadcast to `shape`. Where ranks differ, first dimensions go together."""
        own = self.shape
        if own == shape:
            return self
        keeps_partitions = not self._on_chip or own[0] == shape[0]
        if keeps_partitions and (reshaped := self._reshaped(shape)) is not None:
            return reshaped
        extra = len(shape) - len(own)
        for axes in (range(len(own)), (0, *range(1 + extra, len(shape)))):
            pairs = [
                (dim, axis) for dim, axis in enumerate(axes) if dim < len(own) and own[dim] != 1
            ]
            in_order = all(0 < axis < len(shape) or dim == 0 for dim, axis in pairs)
            if in_order and all(own[dim] == shape[axis] for dim, axis in pairs):
                return self._mapped(shape, [(dim, axis, 1) for dim, axis in pairs])
        return None

    def _as_tile(self) -> Self:
        """With the partition dimension first, and at least one free dimension."""
        view, axis = self, self._partition_axis
        if axis:
            if math.prod(self.shape[:axis]) > 1:
                stop(rules.NOT_A_TILE, f"{self._describe()} has {axis} block dimensions")
            view = self._permuted(range(axis, len(self.shape)))
        if len(view.shape) < 2:
            return view._mapped((view.size, 1), [(0, 0, 1)] * len(view.shape))
        return view

    def _axes_of_many_instructions(self) -> list[int]:
        """The axes that cross blocks or the columns of an index tile, which no instruction does."""
        if not (
            self._gather or (self._memory.block_shape and max(self._strides) >= self._block_size())
        ):
            return []
        steps = zip(self.shape, self._strides, strict=True)
        limit = self._block_size() if self._memory.block_shape else math.inf
        axes = [
            axis for axis, (count, step) in enumerate(steps) if count > 1 and abs(step) >= limit
        ]
        if self._gather is not None:
            axes += [axis for axis, step in enumerate(self._gather.index._strides) if axis and step]
        return axes

    def _block_size(self) -> int:
        return self._memory.tile_size * self._memory.dtype.itemsize // self._dtype.itemsize
