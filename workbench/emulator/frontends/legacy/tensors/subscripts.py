"""`tensor[...]`: by slices, by index tensors, or by a tile whose values are known at run time."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeVar

from workbench.emulator.frontends.legacy.tensors.indices import (
    ALL,
    INTEGERS,
    Index,
    IndexGrid,
    Shape,
    common_shape,
    slice_range,
)
from workbench.emulator.frontends.legacy.tensors.view import Gather, Overhang, Term, View
from workbench.emulator.machine.cores import OPERAND, report, stop

V = TypeVar("V", bound=View)


@dataclass(frozen=True)
class ShiftedTile:
    """A tile plus an index tensor or a range. As a subscript, the sum needs no instruction."""

    tile: View
    shift: Index | slice

    def __add__(self, other: Any) -> ShiftedTile:
        return ShiftedTile(self.tile, self.shift + other)

    __radd__ = __add__


def subscript(view: V, key: Any) -> V:
    """Loops repeat a subscript at other offsets, so the shape of one within bounds is kept."""
    parts = key if isinstance(key, tuple) else () if key is Ellipsis else (key,)
    if view._overhangs or view._gather or len(parts) > len(view.shape):
        return _work_out(view, key)
    memory, offset = view._memory, view._offset
    forms: list[Any] = [view.shape, view._strides, view._partition_axis, memory.space]
    for part, extent, stride in zip(parts, view.shape, view._strides, strict=False):
        if isinstance(part, int):
            start = low = high = part
            forms.append(None)
        elif type(part) is Index:
            (low, high), start = part.bounds(), part.start
            forms.append((part.shape, part.steps))
        elif type(part) is slice and part.step is None:
            start = low = 0 if part.start is None else part.start
            high = extent if part.stop is None else part.stop
            if type(low) is not int or type(high) is not int:
                return _work_out(view, key)
            high -= 1
            forms.append(high - low)
        else:
            return _work_out(view, key)
        if not 0 <= low <= high < extent:
            return _work_out(view, key)
        offset += start * stride
    known = memory.launch.subscripts
    if form := known.get(tuple(forms)):
        return type(view)(memory, view._dtype, form[0], form[1], offset, form[2])
    notes = memory.launch.core.machine.trace.notes
    count, result = len(notes), _work_out(view, key)
    if len(notes) == count:
        known[tuple(forms)] = result.shape, result._strides, result._partition_axis
    return result


def _work_out(view: V, key: Any) -> V:
    keys = _spelt_out(view, key)
    tile: View | None = None
    tile_dim = 0
    indexed: Shape | None = None  # the shape that the index tensors make together
    for dim, part in enumerate(keys):
        if type(part) is int or type(part) is slice:
            continue
        if isinstance(part, View | ShiftedTile):
            if tile is not None or view._gather is not None:
                stop("not-emulated", "a view takes one tile as an index: add the tiles up first")
            tile, tile_dim = part.tile if isinstance(part, ShiftedTile) else part, dim
            part = keys[dim] = part.shift if isinstance(part, ShiftedTile) else 0
        if type(part) is Index:
            indexed = part.shape if indexed is None else common_shape(indexed, part.shape)
        elif isinstance(part, INTEGERS):
            keys[dim] = int(part)
        elif type(part) is not slice:
            stop(OPERAND, f"{part!r} cannot index {view._describe()}")
    if tile is not None:
        return _by_tile(view, keys, indexed, tile._as_tile(), tile_dim)
    if indexed is None:
        return _by_slices(view, keys)
    return _by_indices(view, keys, indexed)


def _spelt_out(view: View, key: Any) -> list[Any]:
    """The parts of a subscript, with an ellipsis and an `nl.mgrid` written out."""
    keys: list[Any] = []
    for part in key if isinstance(key, tuple) else (key,):
        if type(part) is IndexGrid:
            keys += part
        elif part is Ellipsis:
            given = len(key) - 1 if isinstance(key, tuple) else 0
            keys += [ALL] * (len(view.shape) - given)
        else:
            keys.append(part)
    if len(keys) > len(view.shape):
        stop(OPERAND, f"{len(keys)} indices for {view._describe()}")
    return keys


def _taken(view: View, dim: int, part: int | slice) -> range:
    extent = view.shape[dim]
    if isinstance(part, int):
        start = part + extent if -extent <= part < 0 else part
        return range(start, start + 1)
    try:
        taken = slice_range(part, extent)
    except (TypeError, ValueError):
        stop(OPERAND, f"a slice needs integers, and a step that is not 0, not {part!r}")
    if not taken:
        stop("legacy-out-of-bounds", f"the slice {part.start}:{part.stop} takes nothing")
    return taken


def _by_slices(view: V, keys: list[Any]) -> V:
    """An integer drops its dimension, but for the partition dimension of a tile."""
    kept = view._partition_axis if view._on_chip else -1
    shape: list[int] = []
    terms: list[Term] = []
    starts, outside, axis = [], [], 0
    for dim, extent in enumerate(view.shape):
        part = keys[dim] if dim < len(keys) else ALL
        taken = range(extent) if part == ALL else _taken(view, dim, part)
        starts.append(taken.start)
        if not (0 <= taken.start < extent and taken[-1] < extent):
            outside.append(dim)
        if dim == kept:
            axis = len(shape)
        if dim == kept or type(part) is slice:
            terms.append((dim, len(shape), taken.step))
            shape.append(len(taken))
    if len(shape) == (axis + 1 if kept >= 0 else 0):
        shape.append(1)
    return _finished(view, tuple(shape), terms, starts, axis, outside)


def _finished(
    view: V, shape: Shape, terms: list[Term], starts: list[int], axis: int, outside: list[int]
) -> V:
    result = view._mapped(shape, terms, starts, axis)
    for dim in outside:
        steps = [0] * len(shape)
        for moved, along, step in terms:
            steps[along] += step * (moved == dim)
        index = Index(shape, tuple(steps), starts[dim])
        result._overhangs += (Overhang(index, view.shape[dim], dim),)
    return result


def _by_indices(view: V, keys: list[Any], shape: Shape, has_tile: bool = False) -> V:
    """The result has the shape that the index tensors broadcast to, as in NumPy."""
    if view._on_chip and len(shape) < 2:
        report("legacy-one-dimensional-index", f"the index has shape {shape}")
    if len(keys) < len(view.shape) or slice in map(type, keys):
        if not has_tile and slice in map(type, keys):
            report("legacy-mixed-indexing", "this subscript mixes a slice with an index tensor")
        keys, shape = _slices_as_indices(view, keys, shape)
    terms: list[Term] = []
    starts, outside = [], []
    for dim, part in enumerate(keys):
        extent = view.shape[dim]
        if type(part) is int:
            low = high = start = part + extent if -extent <= part < 0 else part
        else:
            (low, high), start = part.bounds(), part.start
            for axis, step in enumerate(part.steps, len(shape) - len(part.steps)):
                if step:
                    terms.append((dim, axis, step))
        starts.append(start)
        if low < 0 or high >= extent:
            outside.append(dim)
    if view._on_chip:
        shape, terms = _partitions_first(view, shape, terms)
    return _finished(view, shape, terms, starts, 0, outside)


def _slices_as_indices(view: View, keys: list[Any], shape: Shape) -> tuple[list[Any], Shape]:
    """Slices, and dimensions that are left out, become axes before or after the indexed ones."""
    left_out = [ALL if extent > 1 else 0 for extent in view.shape[len(keys) :]]
    keys = [*keys, *left_out]
    ranges = {dim: _taken(view, dim, p) for dim, p in enumerate(keys) if type(p) is slice}
    if not ranges:
        return keys, shape
    first = next(dim for dim, part in enumerate(keys) if type(part) is Index)
    before = [len(taken) for dim, taken in ranges.items() if dim < first]
    after = [len(taken) for dim, taken in ranges.items() if dim > first]
    long = [axis for axis, count in enumerate(shape) if count > 1]
    kept = long if before else sorted({0, *long})
    whole = (*before, *(shape[axis] for axis in kept), *after)
    for dim, part in enumerate(keys):
        if type(part) is Index:
            steps = (0,) * (len(shape) - part.ndim) + part.steps
            padded = (*[0] * len(before), *(steps[axis] for axis in kept), *[0] * len(after))
            keys[dim] = Index(whole, padded, part.start)
    for at, (dim, taken) in enumerate(ranges.items()):
        keys[dim] = Index.over(taken, whole, at if dim < first else at + len(kept))
    return keys, whole


def _partitions_first(view: View, shape: Shape, terms: list[Term]) -> tuple[Shape, list[Term]]:
    """In a tile, the first axis and no other runs across partitions."""
    across = within = False
    for dim, axis, _ in terms:
        if dim != view._partition_axis:
            within |= axis == 0
        elif axis:
            stop("legacy-not-a-tile", f"axis {axis} of the indices runs across partitions")
        else:
            across = True
    if across and within:
        stop("legacy-not-a-tile", "the first axis of the indices moves along two dimensions")
    if within:
        shape, terms = (1, *shape), [(dim, axis + 1, step) for dim, axis, step in terms]
    return (shape if len(shape) > 1 else (*shape, 1)), terms


def _by_tile(view: V, keys: list[Any], indexed: Shape | None, tile: View, dim: int) -> V:
    if not tile._dtype.is_integer:
        stop(OPERAND, f"an index must hold integers, and is {tile._describe()}")
    if view._on_chip and dim <= view._partition_axis:
        stop("not-emulated", "on chip, a tile can index only a free dimension")
    shift = keys[dim]
    reach = shift.bounds()[1] if type(shift) is Index else _taken(view, dim, shift)[-1]
    if indexed is None and tile.size == 1:
        result = _by_slices(view, keys)
    else:
        shape = indexed or tile.shape
        shape = common_shape(shape, tile.shape + (1,) * (len(shape) - len(tile.shape)))
        if type(shift) is not slice:
            keys[dim] = Index(shape, (0,) * len(shape), 0) + shift
        elif indexed is None:
            stop("not-emulated", "the start of nl.ds must be a tile of one element")
        result = _by_indices(view, keys, shape, has_tile=True)
    index = tile._fitted(result.shape)
    if index is None:
        stop("legacy-indirect-free-dimension", f"the index has shape {tile.shape}")
    index = index._mapped(index.shape, [(d, d, 1) for d, n in enumerate(index.shape) if n > 1])
    if not index._strides[0] and any(index._strides):
        report("legacy-indirect-free-dimension", f"the index has shape {tile.shape}")
    result._gather = Gather(index, view._strides[dim], view.shape[dim] - 1 - reach)
    return result
