"""Which of the access patterns on one memory share a byte."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

# Past this effort NumPy gives up on a pair of patterns, and they count as overlapping.
_SOLVER_WORK = 10_000
_FEW = 24

Axes = tuple[tuple[int, int], ...]


class Pattern(NamedTuple):
    """Bytes of a flat memory: a count and a positive stride for each axis, innermost first."""

    offset: int
    axes: Axes


class Box(NamedTuple):
    top: int
    bottom: int
    left: int
    right: int
    full: bool  # whether the pattern touches every byte of the box

    def meets(self, other: Box) -> bool:
        rows = self.top < other.bottom and other.top < self.bottom
        return rows and self.left < other.right and other.left < self.right

    def covers(self, other: Box) -> bool:
        rows = self.top <= other.top and other.bottom <= self.bottom
        return self.full and rows and self.left <= other.left and other.right <= self.right


@functools.lru_cache(maxsize=4096)
def byte_axes(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> tuple[int, Axes]:
    """From strides in bytes: the shift to the lowest byte, and the axes, merged if they adjoin."""
    shift = sum((n - 1) * s for n, s in zip(shape, strides, strict=True) if s < 0)
    steps = sorted((abs(s), n) for n, s in zip(shape, strides, strict=True))
    axes = [(itemsize, 1)]
    for stride, count in steps:
        inner_count, inner_stride = axes[-1]
        if count > 1 and stride == inner_count * inner_stride:
            axes[-1] = (inner_count * count, inner_stride)
        elif count > 1 and stride:
            axes.append((count, stride))
    return shift, tuple(axes)


def boxes_around(patterns: Sequence[Pattern]) -> list[Box]:
    pitch = max(pattern.axes[-1][1] for pattern in patterns)
    return [_box(pattern, pitch) for pattern in patterns]


def neighbours(patterns: Sequence[Pattern], most: float = math.inf) -> list[list[int]] | None:
    """For each pattern, the others that it overlaps. None if over `most` pairs come close."""
    boxes = boxes_around(patterns)
    found: list[list[int]] = [[] for _ in patterns]
    for pairs, (a, b) in enumerate(_boxes_that_meet(boxes)):
        if pairs >= most:
            return None
        gap = patterns[b].offset - patterns[a].offset
        if (boxes[a].full and boxes[b].full) or _share(patterns[a].axes, patterns[b].axes, gap):
            found[a].append(b)
            found[b].append(a)
    return found


def _box(pattern: Pattern, pitch: int) -> Box:
    """The rectangle around a pattern, with the memory laid out in rows of `pitch` bytes."""
    top, left = divmod(pattern.offset, pitch)
    height = width = touched = 1
    for count, stride in pattern.axes:
        touched *= count
        if stride % pitch:
            width += (count - 1) * stride
        else:
            height += (count - 1) * stride // pitch
    if left + width > pitch:
        whole_rows = len(pattern.axes) == 1 and left == 0 and width % pitch == 0
        return Box(top, top + height + (left + width - 1) // pitch, 0, pitch, whole_rows)
    return Box(
        top, top + height, left, left + width, len(pattern.axes) <= 2 and touched == height * width
    )


def _boxes_that_meet(boxes: list[Box]) -> Iterator[tuple[int, int]]:
    if len(boxes) <= _FEW:
        for a, one in enumerate(boxes):
            for b, other in enumerate(boxes[:a]):
                if one.meets(other):
                    yield a, b
        return
    edges = np.array(boxes, np.int64).T
    # Sweep along whichever axis separates the boxes better, and test the other in bulk.
    sweeps = []
    for along, across in ((0, 2), (2, 0)):
        order = np.argsort(edges[along], kind="stable")
        reach = np.searchsorted(edges[along][order], edges[along + 1][order])
        sweeps.append((int(reach.sum()), across, order, reach))
    _, across, order, reach = min(sweeps, key=lambda sweep: sweep[0])
    low, high = edges[across][order], edges[across + 1][order]
    for a in np.flatnonzero(reach > np.arange(len(boxes)) + 1).tolist():
        later = slice(a + 1, reach[a])
        for b in order[later][(low[later] < high[a]) & (low[a] < high[later])].tolist():
            yield int(order[a]), b


@functools.lru_cache(maxsize=4096)
def _share(first: Axes, second: Axes, gap: int) -> bool:
    """Whether two patterns, `gap` bytes apart, meet. The views below are never read."""
    origins = as_strided(np.zeros(1, np.uint8), (2,), (gap,))
    one, other = (
        as_strided(origin, [count for count, _ in axes], [stride for _, stride in axes])
        for origin, axes in ((origins[:1], first), (origins[1:], second))
    )
    return bool(np.may_share_memory(one, other, max_work=_SOLVER_WORK))  # type: ignore[arg-type]
