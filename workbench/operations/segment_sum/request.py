"""Checks the arguments of a reduction, on arrays of any library, and describes it to the planner.

Whatever the caller's axes, values are held as (groups, rows, points) and results as (groups, rows,
bins). The rows of one group share their indices.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator, Mapping, Set
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from workbench.core.arguments import integer, one_of
from workbench.core.platform.targets import Target
from workbench.kernels.segment_sum.shared import FLOAT32_MAX, IDENTITIES
from workbench.operations.frameworks import broadcast, cast, dtype_name, is_on_host, library_of
from workbench.operations.segment_sum.configs import MAX_SIZE, Method


@dataclass(frozen=True)
class Arguments:
    """values: (..., n), or a scalar for every point. float64 is rounded to float32.
    indices: (n,) integers, or (..., n) that broadcast with the values. One of `size` or more is
        dropped; a negative one is an error.
    method: a config, or "batched", "onehot", "blocked", "sorted" or "auto" for an automatic form.
    subset: (start, length) gives those bins alone. `start` is not compiled into the kernel.
    dtype: of the output; by default float32, or for a sum of integers an integer type of 32 bits
        or more. Such sums are exact, or a ValueError if it cannot hold them.
    shards: how many ranks share the points; an all-reduce joins their results.
    axis: of the points in `values`, and of the bins in the output. With 0, the layout of an
        embedding's gradient, `indices` may have the shape of several leading axes.
    ignore_index: an index to drop, such as a padding token or -100.
    initial: one more term of each bin. It broadcasts to the output's shape, and is not changed.
    take: with axis=0, reduces `values[take]` without building it, as over the edges of a graph.
    indices_are_sorted: skips the sort. Indices that are not sorted are then a ValueError.
    """

    values: Any
    indices: Any
    size: int
    method: str | Method = "auto"
    subset: tuple[int, int] | None = None
    dtype: Any = None
    shards: int = 1
    _: KW_ONLY
    axis: int = -1
    ignore_index: int | None = None
    initial: Any = None
    take: Any = None
    indices_are_sorted: bool = False


class Axes(NamedTuple):
    """The caller's axes: those that are `kept`, with the reduced one at `axis` among them."""

    kept: tuple[int, ...]
    axis: int
    grouped: tuple[int, ...] = ()  # the kept axes along which the indices differ

    def shape(self, length: int) -> tuple[int, ...]:
        return *self.kept[: self.axis], length, *self.kept[self.axis :]

    def arrange(self, array: Any, length: int) -> Any:
        """As (groups, rows, length), from anything that broadcasts to `shape(length)`."""
        library = library_of(array)
        moved = library.moveaxis(library.broadcast_to(array, self.shape(length)), *self._moves())
        grouped, rows = moved.shape[: len(self.grouped)], moved.shape[len(self.grouped) : -1]
        return moved.reshape(math.prod(grouped), math.prod(rows), length)

    def restore(self, array: Any) -> Any:
        rows = [size for axis, size in enumerate(self.kept) if axis not in self.grouped]
        apart = array.reshape(*(self.kept[axis] for axis in self.grouped), *rows, array.shape[2])
        return library_of(array).moveaxis(apart, *reversed(self._moves()))

    def _moves(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return (*self.grouped, self.axis), (*range(len(self.grouped)), len(self.kept))


@dataclass(frozen=True, eq=False)
class Request:
    """A call whose shapes are valid."""

    op: str  # "sum", "mean", "max" or "min"
    values: Any  # None to count
    indices: Any  # (groups, points)
    take: Any  # None, or (1, points)
    initial: Any  # None, or (groups, rows, length)
    size: int
    start: int  # of the subset, which is all of the bins by default
    length: int
    ignore_index: int | None
    presorted: bool
    axes: Axes
    shards: int = 1
    accumulator: str = "float32"  # the type in which a kernel may return a sum

    @property
    def points(self) -> int:
        return int(self.indices.shape[1])

    @property
    def rows(self) -> int:
        """Those that a kernel reduces. A mean counts its points by a further row, of ones."""
        return 1 if self.values is None else self.values.shape[1] + (self.op == "mean")

    @property
    def kernel_op(self) -> str:
        return "sum" if self.op == "mean" else self.op

    @property
    def identity(self) -> float:
        return IDENTITIES[self.kernel_op]

    @property
    def stop(self) -> int:
        return min(self.start + self.length, self.size)

    @property
    def bins(self) -> int:
        """Those that a kernel fills, wherever the subset starts."""
        return min(self.length, self.size)

    @property
    def is_empty(self) -> bool:
        return 0 in (self.points, self.bins, *self.axes.kept)

    def with_own_indices(self) -> Request:
        """The caller may fill its arrays anew before the backward pass."""
        take = None if self.take is None else self.take + 0
        return replace(self, indices=self.indices + 0, take=take)

    def holding(self, values: Any, initial: Any) -> Request:
        """With these arrays, which are as the caller shaped them."""
        if values is not None:
            sources = self.points if self.take is None else values.shape[0]
            flat = values.reshape(self.axes.shape(sources)) if self.axes.axis == 0 else values
            values = self.axes.arrange(flat, sources)
        if initial is not None:
            initial = self.axes.arrange(initial, self.length)
        return replace(self, values=values, initial=initial)


def read_request(op: str, given: Arguments) -> Request:
    """The arrays have been read by now, and the values are None to count."""
    values, indices, take, initial = given.values, given.indices, given.take, given.initial
    size = integer("size", given.size, 0, MAX_SIZE)
    if (ignored := given.ignore_index) is not None:
        ignored = integer("ignore_index", ignored, -(2**63))
    if not isinstance(is_sorted := given.indices_are_sorted, bool | np.bool_):
        raise TypeError(f"indices_are_sorted must be True or False, not {is_sorted!r}")
    for name, array in (("indices", indices), ("take", take)):
        if array is not None and "int" not in dtype_name(array):
            raise TypeError(f"{name} must have an integer dtype, not {dtype_name(array)}")
    shape, indexed = () if values is None else tuple(values.shape), tuple(indices.shape)
    dimensions = max(len(shape), 1)
    axis = integer("axis", given.axis, -dimensions, dimensions - 1)
    if take is not None:
        if not shape or axis % dimensions or tuple(take.shape) != indexed:
            raise ValueError(
                f"take needs an array of values whose points come first, as with axis=0, and the "
                f"shape {indexed} of the indices. It has shape {tuple(take.shape)}"
            )
        axis, shape, take = 0, indexed + shape[1:], take.reshape(1, math.prod(indexed))
    axes = _read_axes(shape, indexed, axis)
    groups = math.prod(axes.kept[each] for each in axes.grouped)
    indices = indices.reshape(groups, math.prod(indexed) if axis == 0 else indexed[-1])
    start, length = (0, size) if given.subset is None else _read_subset(given.subset)
    bins = size, min(start, size), length
    op = one_of("op", op, ("sum", "mean", "max", "min"))
    request = Request(op, None, indices, take, None, *bins, ignored, bool(is_sorted), axes)
    result = axes.shape(request.length)
    if initial is not None and broadcast(tuple(initial.shape), result) != result:
        raise ValueError(
            f"initial must broadcast to the result's shape {result}, not {tuple(initial.shape)}"
        )
    return request.holding(values, initial)


def _read_axes(shape: tuple[int, ...], indexed: tuple[int, ...], axis: int) -> Axes:
    """A scalar, whose `shape` is (), stands at every point."""
    shape, spanned = shape or (indexed if axis == 0 else indexed[-1:]), len(indexed)
    last = axis != 0 and axis in (-1, len(shape) - 1)
    if not spanned or (spanned > 1 and axis != 0 and not last):
        raise ValueError(
            f"indices must have shape (n,), not {indexed}. With axis=-1 they may broadcast with "
            "the values, and with axis=0 have the shape of their leading axes"
        )
    first, own = axis % len(shape), indexed[-1:] if last else indexed
    if (found := shape[first : first + len(own)]) != own:
        need, given = (x[0] if len(own) == 1 else x for x in (found, own))
        raise ValueError(
            f"values of shape {shape} need {need} indices, one for each point on "
            f"{'the last axis' if last else f'axis {first}'}, not {given}"
            + ". If the points come first, pass axis=0"
            * (shape[0] == given)
        )
    if not last:
        return Axes(shape[:first] + shape[first + spanned :], first)
    if (kept := broadcast(shape[:-1], indexed[:-1])) is None:
        raise ValueError(
            f"indices of shape {indexed} do not broadcast with values of shape {shape}"
        )
    sizes = enumerate(indexed[:-1], len(kept) + 1 - spanned)
    return Axes(kept, len(kept), tuple(each for each, size in sizes if size != 1))


def _read_subset(subset: Any) -> tuple[int, int]:
    in_order = not isinstance(subset, Set | Mapping)
    try:
        start, length = subset if in_order else []
    except (TypeError, ValueError):
        raise TypeError(f"subset must be a pair (start, length), not {subset!r}") from None
    return integer("subset's start", start), integer("subset's length", length, 0, MAX_SIZE)


def widened(numbers: Any) -> Any:
    """As int32, with those past its range at its ends. torch wraps a number to compare with."""
    library = library_of(numbers)
    if dtype_name(numbers) in ("uint32", "uint64", "int64"):
        least = -(2**31) if dtype_name(numbers) == "int64" else 0
        numbers = library.clip(numbers, least, 2**31 - 1)
    return cast(numbers, library.int32)


def is_ignored(indices: Any, ignore_index: int) -> Any:
    limits = np.iinfo(dtype_name(indices))
    within = limits.min <= ignore_index <= limits.max
    return (indices == (ignore_index if within else 0)) & within


def check_indices(request: Request, shape: tuple[int, ...]) -> Any:
    """Refuse wrong indices, whose `shape` was this. On a device, return whether there are any."""
    spoilt = None
    for name, numbers, wrong, why in _faults(request):
        if not is_on_host(numbers):
            spoilt = wrong.any() if spoilt is None else spoilt | wrong.any()
        elif wrong.any():
            first = int(np.argmax(np.asarray(wrong)))
            place = ", ".join(map(str, np.unravel_index(first, shape)))
            raise ValueError(f"{name}[{place}] is {int(numbers.reshape(-1)[first])}, {why}")
    return spoilt


def _faults(request: Request) -> Iterator[tuple[str, Any, Any, str]]:
    indices, take, ignored = request.indices, request.take, request.ignore_index
    negative = indices < 0 if ignored is None else (indices < 0) & ~is_ignored(indices, ignored)
    cure = "To drop a point, give it an index of size or more, or pass ignore_index"
    yield "indices", indices, negative, f"and an index may not be negative. {cure}"
    if request.presorted:
        previous = library_of(indices).concatenate([indices[:, :1], indices[:, :-1]], 1)
        why = "less than the one before it. Sort them, or leave out indices_are_sorted"
        yield "indices", indices, indices < previous, why
    if take is not None:
        sources, wide = request.values.shape[2], widened(take)
        yield "take", take, (wide < 0) | (wide >= sources), f"and values has {sources:,} points"


class Problem:
    """What the planner knows. `encoding` and `planes` are those of `kernels.segment_sum.shared`."""

    def __init__(self, request: Request, target: Target, cores: int, largest: float) -> None:
        """`largest` is the greatest magnitude that the values may have."""
        values, indices = request.values, request.indices
        self.target, self.cores, self.shards = target, cores, request.shards
        self.op, self.presorted = request.kernel_op, request.presorted
        self.groups, self.points = len(indices), request.points  # each group has its own indices
        self.points_per_core = -(-self.points // (self.shards * cores))
        # At best. Two cores share one stack of HBM.
        self.core_bytes_per_ns = min(target.dma_gb_per_s, target.hbm_bytes_per_ns / cores)
        self.bins, self.rows = request.bins, request.rows
        self.sources = 0 if request.take is None else values.shape[2]  # that `take` chooses among
        self.points_first = request.axes.axis == 0  # whether the values are (points, rows)
        # As narrow as given, within 32 bits, and wide enough for the bin of a dropped point.
        needed = 1 if request.bins < 2**8 else 2 if request.bins < 2**15 else 4
        self.index_bytes: int = max(needed, min(4, indices.dtype.itemsize))
        self.value_bytes: int = 0 if values is None else values.dtype.itemsize
        self.largest_term = 1  # of a plane that must be summed exactly; 0 for floats
        self.encoding, self.planes, self.accumulator = "count", 1, "float32"
        self.finite, self.may_overflow = True, False  # the values, and their sums
        if values is None:
            return
        if "float" not in (name := dtype_name(values)):
            self.encoding = "signed_bytes" if name.startswith("int") else "bytes"
            self.planes, self.largest_term = self.value_bytes, 255
            return
        self.encoding, self.largest_term = "plain", 0
        self.finite = math.isfinite(largest)
        self.may_overflow = not largest * request.points < FLOAT32_MAX
        if request.op == "sum" and request.initial is None:
            self.accumulator = request.accumulator

    @property
    def plane_bytes(self) -> int:
        return self.value_bytes if self.encoding in ("plain", "guarded") else 2

    @property
    def mask_bytes(self) -> int:
        return max(2, self.plane_bytes)

    @property
    def sum_bytes(self) -> int:
        return 4 if self.accumulator == "float32" else 2

    @property
    def floor_ns(self) -> float:
        """The time to read each point and to write the totals."""
        point = self.index_bytes + 4 * bool(self.sources) + self.rows * self.value_bytes
        sums = self.bins * self.rows * self.sum_bytes / self.cores
        return self.groups * (self.points_per_core * point + sums) / self.core_bytes_per_ns

    def but(self, **changes: Any) -> Problem:
        changed = copy.copy(self)
        vars(changed).update(changes)
        return changed

    def for_products(self) -> Problem:
        """As a strategy that multiplies values by zero has to see it."""
        if self.finite:
            return self
        return self.but(encoding="guarded", planes=3, accumulator="float32")
