"""Segment sums by a one-hot that never leaves the chip: a plain one, or one of two digits.

With bin = high * radix + low, a sum is (high == h).T @ (value * (low == l)): about
2 * sqrt(bins) comparisons a point where a plain one-hot makes `bins`. A small one-hot would
leave most of the systolic array idle, so one matmul takes `group` columns of 128 points. That
also crosses each column with the others, and only the blocks on the diagonal are kept.
"""

from __future__ import annotations

from typing import Any

import nki.isa as nisa
import nki.language as nl

from .shared import (
    IDENTITIES,
    PARTITIONS,
    Grid,
    NKIObject,
    Piece,
    Reduction,
    blocks,
    compared,
    load_bins,
    load_planes,
    load_values,
    plane,
    reduce_last_axis,
    tile,
)


def by_one_hot(reduction: Reduction, piece: Piece, columns: int, method: str, options: Any) -> None:
    """With "matmul", PSUM keeps the sums. Otherwise each partition has its own, until the end."""
    bins_per_pass, inner = options
    for first in range(0, reduction.bins, bins_per_pass):
        count = min(bins_per_pass, reduction.bins - first)
        labels = ramp(first, count, 1)
        if method == "matmul":
            totals = nl.ndarray((piece.planes, count), dtype=nl.float32, buffer=nl.psum)
        else:
            totals = tile((PARTITIONS, piece.planes * count), nl.float32)
        for grid in blocks(piece, columns):
            bins, again = load_bins(reduction, grid), grid.first > piece.first_point
            if method == "matmul":
                contract_each(
                    totals, load_planes(reduction, piece, grid), bins, labels, inner, again
                )
            elif method == "multiply":
                hot = one_hot(bins, labels, nl.float16, inner)
                products = weigh(hot, load_planes(reduction, piece, grid), count, inner)
                reduce_last_axis(totals, points_last(products, count, inner), again)
            else:
                values = oriented(load_values(reduction, piece, grid), reduction.op)
                reduce_last_axis(totals, maxima(values, bins, labels), again, "max")
        store(reduction, piece, totals, first, count, method)


def contract_each(sums: Any, planes: Any, bins: Any, labels: Any, inner: bool, again: bool) -> None:
    hot = one_hot(bins, labels, mask_type(planes.dtype), inner)
    for column in range(bins.shape[1]):
        mask, adds = hot[:, :, column] if inner else hot[:, column, :], again or column > 0
        nisa.nc_matmul(sums, planes[:, :, column], mask, is_moving_onezero=True, accumulate=adds)


def maxima(values: Any, bins: Any, labels: Any) -> Any:
    """(128, rows, bins, 1). Scalar marks the points outside a bin, and Vector reduces the rest."""
    found = tile((PARTITIONS, values.shape[1], labels.shape[1], 1), nl.float32)
    unused = tile(bins.shape, nl.float32)
    for label in range(labels.shape[1]):
        distances = tile(bins.shape, nl.bfloat16)
        nisa.activation(distances, nl.abs, bins, bias=labels[:, label : label + 1], scale=-1.0)
        for row in range(values.shape[1]):
            nisa.select_reduce(
                unused, distances.view(nl.uint16), values[:, row, :], IDENTITIES["max"],
                reduce_res=found[:, row, label, :], reduce_op=nl.maximum,
                reduce_cmd=nisa.reduce_cmd.reset_reduce, reverse_pred=True,
            )  # fmt: skip
    return found


def oriented(values: Any, op: str) -> Any:
    """The engines' fused reductions find only a maximum, so a minimum is that of the negatives."""
    return compared(values, nl.multiply, -1.0) if op == "min" else values


def mask_type(planes_dtype: Any) -> Any:
    """The Tensor engine takes float32 only together with float32."""
    return nl.float32 if planes_dtype == nl.float32 else nl.float16


def ramp(first: int, count: int, step: int, lane_step: int = 0) -> Any:
    labels = tile((PARTITIONS, count), nl.float32)
    nisa.iota(labels, [[step, count]], offset=first, channel_multiplier=lane_step)
    return labels


def one_hot(bins: Any, labels: Any, dtype: Any, inner: bool) -> Any:
    """(128, labels, columns) with the points on the inner axis, or else (128, columns, labels)."""
    columns, count = bins.shape[1], labels.shape[1]
    hot = tile((PARTITIONS, count, columns) if inner else (PARTITIONS, columns, count), dtype)
    compare_all(hot, bins, labels, inner)
    return hot


def compare_all(hot: Any, bins: Any, labels: Any, inner: bool) -> None:
    columns, count = bins.shape[1], labels.shape[1]
    if inner:
        each_bin = bins.ap([[columns, PARTITIONS], [0, count], [1, columns]])
        each_label = labels.ap([[count, PARTITIONS], [1, count], [0, columns]])
    else:
        each_bin = bins.ap([[columns, PARTITIONS], [1, columns], [0, count]])
        each_label = labels.ap([[count, PARTITIONS], [0, columns], [1, count]])
    nisa.tensor_tensor(hot, each_bin, each_label, nl.equal, nisa.engine.vector)


def weigh(hot: Any, planes: Any, count: int, inner: bool) -> Any:
    """(128, planes, the one-hot's elements): every plane times the one-hot of `count` bins."""
    depth, columns = planes.shape[1], planes.shape[2]
    products = tile((PARTITIONS, depth, count * columns), planes.dtype)
    # In the tile's own order, so that the engine reads and writes neighbouring elements.
    axes = [[0, count], [1, columns]] if inner else [[1, columns], [0, count]]
    weights = planes.ap([[depth * columns, PARTITIONS], [columns, depth], axes[0], axes[1]])
    masks = hot.ap([[count * columns, PARTITIONS], [0, depth], [1, count * columns]])
    nisa.tensor_tensor(products, masks, weights, nl.multiply)
    return products


def points_last(products: Any, count: int, inner: bool) -> Any:
    """The products seen as (128, planes, bins, columns)."""
    depth, area = products.shape[1], products.shape[2]
    columns = area // count
    axes = [[columns, count], [1, columns]] if inner else [[1, count], [count, columns]]
    return products.ap([[depth * area, PARTITIONS], [area, depth], axes[0], axes[1]])


def store(
    reduction: Reduction, piece: Piece, totals: Any, first: int, count: int, method: str
) -> None:
    staged = tile(totals.shape if method == "matmul" else (1, totals.shape[1]), nl.float32)
    if method == "matmul":
        nisa.tensor_copy(staged, totals, nisa.engine.vector)
    else:
        nisa.tensor_partition_reduce(staged, nl.add if method == "multiply" else nl.maximum, totals)
    partial = reduction.partials.ap(
        [[reduction.bins, piece.planes], [1, count]], piece.offset + first
    )
    nisa.dma_copy(dst=partial, src=oriented(staged, reduction.op))


class Digits(NKIObject):
    """How a bin splits, which engines compare its digits, and the constants they compare with."""

    def __init__(self, reduction: Reduction, options: Any) -> None:
        shift, group, on_scalar, narrow, in_psum = options
        self.shift = shift
        self.group = group
        self.radix = 1 << shift
        self.highs = reduction.bins // self.radix
        self.on_scalar = on_scalar  # how many values of the high digit go to the Scalar engine
        self.narrow = narrow  # whether one broadcast comparison beats one for each value
        self.in_psum = in_psum  # whether the low digit is read from PSUM
        if on_scalar > 0:
            self.negated_highs = ramp(0, on_scalar, -1)
            self.one = ramp(1, 1, 1)
        if narrow and on_scalar < self.highs:
            self.other_highs = ramp(on_scalar, self.highs - on_scalar, 1)
        if narrow and shift > 0:
            self.lows = ramp(0, self.radix, 1)


def by_digits(reduction: Reduction, piece: Piece, columns: int, digits: Digits) -> None:
    group, sums = digits.group, []
    for first in range(0, digits.highs * group, PARTITIONS):
        shape = (min(PARTITIONS, digits.highs * group - first), piece.planes * digits.radix * group)
        sums.append(nl.ndarray(shape, dtype=nl.float32, buffer=nl.psum))
    for grid in blocks(piece, columns):
        bins = load_bins(reduction, grid)
        high = compared(bins, nl.right_shift, digits.shift, bins.dtype) if digits.shift else bins
        weighted = weigh_low_digit(reduction, piece, grid, bins, digits)
        hot = match_high_digit(high, digits, mask_type(weighted.dtype))
        contract(sums, hot, weighted, group, grid.first > piece.first_point)
    for number in range(len(sums)):
        kept, offset = diagonal(sums[number], group), number * PARTITIONS * digits.radix
        pattern = [[digits.radix, kept.shape[0]], [reduction.bins, piece.planes], [1, digits.radix]]
        nisa.dma_copy(dst=reduction.partials.ap(pattern, piece.offset + offset), src=kept)


def weigh_low_digit(
    reduction: Reduction, piece: Piece, grid: Grid, bins: Any, digits: Digits
) -> Any:
    """(128, planes * radix, columns): each point's weights, at its low digit alone."""
    radix, columns, depth = digits.radix, grid.columns, piece.planes
    if radix == 1:
        return load_planes(reduction, piece, grid)
    low = low_digit(bins, digits)
    shape = (PARTITIONS, depth * radix, columns)
    if reduction.encoding == "count":
        if digits.narrow:
            return one_hot(low, digits.lows, nl.float16, True)
        masks = tile(shape, nl.float16)
        compare_each(masks, low, 0)
        return masks
    planes = load_planes(reduction, piece, grid)
    weighted = tile(shape, planes.dtype)
    each_low = low.ap([[columns, PARTITIONS], [0, depth], [1, columns]])
    for digit in range(radix):
        row = plane(weighted, radix, digit)
        nisa.scalar_tensor_tensor(row, each_low, nl.equal, float(digit), nl.multiply, planes)
    return weighted


def low_digit(bins: Any, digits: Digits) -> Any:
    low = compared(bins, nl.bitwise_and, digits.radix - 1, bins.dtype)
    if not digits.in_psum:
        return low
    # With one port to SBUF, Vector reads two operands in a cycle only if one is in PSUM.
    widened = nl.ndarray(bins.shape, dtype=nl.float32, buffer=nl.psum)
    nisa.tensor_copy(widened, low, nisa.engine.vector)
    return widened


def match_high_digit(high: Any, digits: Digits, dtype: Any) -> Any:
    """(128, highs, columns). A dropped point's high digit matches none, or only the padding."""
    hot = tile((PARTITIONS, digits.highs, high.shape[1]), dtype)
    shared = digits.on_scalar
    if not digits.narrow:
        compare_each(hot, high, shared)
    elif shared < digits.highs:
        compare_all(hot[:, shared : digits.highs, :], high, digits.other_highs, True)
    if shared > 0:
        # Scalar cannot compare, but for whole numbers relu(1 - |x - digit|) is x == digit.
        for digit in range(shared):
            negated = digits.negated_highs[:, digit : digit + 1]
            nisa.activation(hot[:, digit, :], nl.abs, high, bias=negated)
        distances = hot[:, 0:shared, :]
        nisa.activation(distances, nl.relu, distances, bias=digits.one, scale=-1.0)
    return hot


def compare_each(hot: Any, numbers: Any, first: int) -> None:
    for digit in range(first, hot.shape[1]):
        row = hot[:, digit, :]
        nisa.tensor_scalar(row, numbers, nl.equal, float(digit), engine=nisa.engine.vector)


def contract(sums: list[Any], hot: Any, weighted: Any, group: int, accumulate: bool) -> None:
    # A group is every `steps`-th column, which gives each operand a single stride.
    steps = hot.shape[2] // group
    stationary = hot.reshape((PARTITIONS, hot.shape[1] * group, steps))
    moving = weighted.reshape((PARTITIONS, weighted.shape[1] * group, steps))
    for step in range(steps):
        columns = moving[:, :, step]
        for number in range(len(sums)):
            first = number * PARTITIONS
            nisa.nc_matmul(
                sums[number],
                stationary[:, first : first + sums[number].shape[0], step],
                columns,
                is_stationary_onezero=True,
                accumulate=accumulate or step > 0,
            )


def diagonal(crossed: Any, group: int) -> Any:
    """From (highs * group, width * group) in PSUM, the sum of the diagonal: (highs, width)."""
    highs, width = crossed.shape[0] // group, crossed.shape[1] // group
    row = width * group
    staged = tile((highs * group, group, width), nl.float32)
    by_column = crossed.ap([[row, highs * group], [1, group], [group, width]])
    nisa.tensor_copy(staged, by_column, nisa.engine.vector)
    if group == 1:
        return staged
    # Only a DMA can step through partitions and columns together, and only in HBM. A mask
    # would not do: a block off the diagonal may have overflowed to inf.
    spilled = nl.ndarray(staged.shape, dtype=nl.float32, buffer=nl.private_hbm)
    nisa.dma_copy(dst=spilled, src=staged)
    kept = tile((highs, group, width), nl.float32)
    source = spilled.ap([[group * row, highs], [row + width, group], [1, width]])
    nisa.dma_copy(dst=kept, src=source)
    sums = tile((highs, width), nl.float32)
    reduce_last_axis(sums, kept.ap([[row, highs], [1, width], [width, group]]), False)
    return sums
