"""The arithmetic of strided layouts. Each function gives a new layout or raises `LayoutError`."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from workbench.core.trace import row_major_strides

# The orders in which the DMA engines can transpose, by rank.
TRANSPOSE_AXES = {2: (1, 0), 3: (2, 1, 0), 4: (3, 1, 2, 0)}


class LayoutError(Exception):
    """The view asked for does not exist. The message says why."""


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    def splice(self, start: int, stop: int, shape: Sequence[int], strides: Sequence[int]) -> Layout:
        """With dimensions `start` up to `stop` replaced."""
        return Layout(
            (*self.shape[:start], *shape, *self.shape[stop:]),
            (*self.strides[:start], *strides, *self.strides[stop:]),
            self.offset,
        )


def whole_number(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise LayoutError(f"{name} must be an integer, not {value!r}") from None


def whole_numbers(name: str, values: Any) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, values))
    except TypeError:
        raise LayoutError(f"{name} must be a tuple of integers, not {values!r}") from None


def dimension(dim: Any, rank: int) -> int:
    """`dim` counted from the front."""
    index = whole_number("dim", dim)
    if not -rank <= index < rank:
        raise LayoutError(f"dim must be from 0 to {rank - 1}, not {dim}")
    return index % rank


def permute(layout: Layout, dims: Sequence[int]) -> Layout:
    if sorted(dims) != list(range(len(layout.shape))):
        raise LayoutError(f"{tuple(dims)} must name each dimension once")
    shape, strides, offset = layout
    return Layout(tuple(shape[d] for d in dims), tuple(strides[d] for d in dims), offset)


def infer(sizes: Sequence[int], total: int) -> tuple[int, ...]:
    """`sizes`, with its one -1 worked out so that they multiply to `total`."""
    known = math.prod(size for size in sizes if size != -1)
    full = tuple(total // known if size == -1 and known > 0 else size for size in sizes)
    if list(sizes).count(-1) > 1 or min(full, default=0) < 1 or math.prod(full) != total:
        raise LayoutError(f"the sizes {tuple(sizes)} do not multiply to {total}")
    return full


def split(layout: Layout, dim: int, sizes: Sequence[int]) -> Layout:
    shape = infer(sizes, layout.shape[dim])
    strides = [step * layout.strides[dim] for step in row_major_strides(shape)]
    return layout.splice(dim, dim + 1, shape, strides)


def merge(layout: Layout, first: int, last: int) -> Layout:
    if first > last:
        raise LayoutError(f"start_dim {first} is after end_dim {last}")
    shape, strides = layout.shape[first : last + 1], layout.strides[first : last + 1]
    runs = _runs(shape, strides)
    if len(runs) > 1:
        raise LayoutError(
            f"dimensions {first} to {last}, with strides {strides}, are not contiguous. "
            "Copy the view to a new tile first"
        )
    count, stride = runs[0] if runs else (1, strides[-1])
    return layout.splice(first, last + 1, [count], [stride])


def _runs(shape: Sequence[int], strides: Sequence[int]) -> list[tuple[int, int]]:
    """The fewest (count, stride) pairs that visit the same elements in the same order."""
    runs: list[tuple[int, int]] = []
    for count, stride in zip(shape, strides, strict=True):
        if runs and runs[-1][1] == count * stride:
            runs[-1] = (runs[-1][0] * count, stride)
        elif count != 1:
            runs.append((count, stride))
    return runs


def reshape(layout: Layout, shape: Sequence[int], kept: int) -> Layout:
    """The same elements in a new shape, whose first `kept` dimensions stay as they are."""
    runs = _runs(layout.shape[kept:], layout.strides[kept:])
    strides: list[int] = []
    left, step = 1, 1
    for count in reversed(shape[kept:]):
        if left == 1 and count != 1:
            left, step = runs.pop()
        if left % count:
            raise LayoutError(
                f"strides {layout.strides} cannot give shape {tuple(shape)} without copying. "
                "Copy the view to a new tile first"
            )
        strides.append(step)
        left, step = left // count, step * count
    return layout.splice(kept, len(layout.shape), shape[kept:], strides[::-1])


def rearrange(
    layout: Layout, source: Iterable[Any], target: Iterable[Any], sizes: Mapping[str, int]
) -> Layout:
    """Split, reorder and merge dimensions by name, as einops does."""
    before, after = (
        [(g,) if isinstance(g, str) else tuple(g) for g in p] for p in (source, target)
    )
    names, wanted = ([name for group in groups for name in group] for groups in (before, after))
    if len(before) != len(layout.shape):
        raise LayoutError(f"src_pattern has {len(before)} dimensions, not {len(layout.shape)}")
    if sorted(names) != sorted(wanted) or len(set(names)) < len(names):
        raise LayoutError(f"both patterns must use each name once, not {names} and {wanted}")
    for dim in reversed(range(len(before))):
        layout = split(layout, dim, [sizes.get(name, -1) for name in before[dim]])
    layout = permute(layout, [names.index(name) for name in wanted])
    for dim, group in enumerate(after):
        layout = merge(layout, dim, dim + len(group) - 1)
    return layout


def rescale(count: int, old_size: int, new_size: int, what: str) -> int:
    """`count` elements of `old_size` bytes, in elements of `new_size` bytes."""
    if count * old_size % new_size:
        raise LayoutError(
            f"{what} is {count * old_size} bytes, which is not a multiple of {new_size}"
        )
    return count * old_size // new_size


def reinterpret(layout: Layout, old_size: int, new_size: int) -> Layout:
    """The same bytes as elements of another size: the last dimension shrinks or grows."""
    if old_size == new_size:
        return layout
    shape, strides, offset = layout
    if shape[-1] > 1 and strides[-1] != 1:
        raise LayoutError(f"the last dimension must be contiguous, but has stride {strides[-1]}")
    last = rescale(shape[-1], old_size, new_size, "the last dimension")
    outer = [
        rescale(stride, old_size, new_size, "a stride")
        if count > 1
        else stride * old_size // new_size
        for count, stride in zip(shape[:-1], strides[:-1], strict=True)
    ]
    return Layout(
        (*shape[:-1], last), (*outer, 1), rescale(offset, old_size, new_size, "the offset")
    )


def pattern_rows(pattern: Any, also: type) -> list[list[Any]]:
    """Its `[stride, count]` pairs, each an int or of the class `also`."""
    try:
        rows = [[x if isinstance(x, also) else operator.index(x) for x in row] for row in pattern]
    except TypeError:
        rows = []
    if not rows or any(len(row) != 2 for row in rows):
        raise LayoutError(
            f"pattern must be a list of [stride, count] pairs of integers, not {pattern!r}"
        )
    return rows


def from_pattern(rows: list[list[int]], offset: int) -> Layout:
    strides, shape = zip(*rows, strict=True)
    if min(shape) < 1:
        raise LayoutError(f"every count in pattern {rows} must be at least 1")
    return Layout(shape, strides, offset)


def broadcast_shape(shape: tuple[int, ...], goal: tuple[int, ...]) -> tuple[int, ...] | None:
    """`shape` in the rank of `goal`, such that it broadcasts to it."""
    if shape[0] not in (1, goal[0]):
        return None
    if math.prod(shape[1:]) == math.prod(goal[1:]):
        return (shape[0], *goal[1:])
    if math.prod(shape[1:]) == 1:
        return (shape[0], *[1] * (len(goal) - 1))
    fits = len(shape) == len(goal) and all(n in (1, m) for n, m in zip(shape, goal, strict=True))
    return shape if fits else None
