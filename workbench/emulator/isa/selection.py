"""Instructions that choose values: by a condition, by their size, or by a match."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

from workbench.core.platform import capabilities
from workbench.core.values import dtypes
from workbench.emulator.isa.reductions import FusedReduction
from workbench.emulator.machine import objects
from workbench.emulator.machine.call import Call
from workbench.emulator.machine.cores import OPERAND, has
from workbench.emulator.machine.memory import Tensor
from workbench.emulator.numerics import casts
from workbench.emulator.numerics.arithmetic import (
    as_rows,
    read_like,
    read_per_partition,
    read_rows,
    store_computed,
)
from workbench.emulator.numerics.casts import EXACT_LIMIT, to_float32
from workbench.emulator.numerics.operators import find_arithmetic
from workbench.emulator.rules import placement
from workbench.emulator.rules.operands import (
    INT32,
    SBUF,
    Column,
    Number,
    Tile,
    expect_available,
    expect_one_in_sbuf,
    expect_shape,
    takes,
    tiles_among,
)

_FLOAT32_MIN = float(np.finfo(np.float32).min)
_RANGE_TESTS = ("equal", "less", "less_equal", "greater", "greater_equal")
_SELECTABLE = (*dtypes.NARROW_FLOATS, dtypes.float32, *dtypes.NARROW_INTEGERS)


_BOUND = Column((dtypes.float32,), optional=False)


@takes(
    dst=Tile(), predicate=Tile(dtypes=dtypes.NARROW_INTEGERS, like="dst"),
    on_true=Tile(dtypes=_SELECTABLE, like="dst"), on_false=Column(optional=False),
    reduce_res=Tile(dtypes=dtypes.FLOATS, optional=True), depth=2,
)  # fmt: skip
def select_reduce(
    call: Call,
    dst: Tensor,
    predicate: Tensor,
    on_true: Tensor,
    on_false: float | Tensor,
    reduce_res: Tensor | None = None,
    reduce_cmd: objects.reduce_cmd = objects.reduce_cmd.idle,
    reduce_op: Any = np.maximum,
    reverse_pred: bool = False,
) -> None:
    """`on_true` where `predicate` is not zero, else `on_false`: a constant or a (P, 1) tile."""
    expect_one_in_sbuf(call, predicate=predicate, on_true=on_true)
    reduction = _maximum(call, dst, reduce_op, reduce_cmd, reduce_res)
    if reduction.issue(predicate, on_true, on_false):
        kept = (as_rows(read_like(call, predicate, dst)) != 0) != bool(reverse_pred)
        _select(call, dst, kept, on_true, read_per_partition(call, on_false), reduction)


@takes(
    needs=capabilities.RANGE_SELECT, depth=2, dst=Tile(),
    on_true_tile=Tile(dtypes=dtypes.FLOATS, like="dst"), bound0=_BOUND, bound1=_BOUND,
    reduce_res=Tile(optional=True), range_start=INT32, on_false_value=Number(),
)  # fmt: skip
def range_select(
    call: Call,
    dst: Tensor,
    on_true_tile: Tensor,
    comp_op0: Any,
    comp_op1: Any,
    bound0: Tensor,
    bound1: Tensor,
    reduce_cmd: objects.reduce_cmd = objects.reduce_cmd.reset_reduce,
    reduce_res: Tensor | None = None,
    reduce_op: Any = np.maximum,
    range_start: int = 0,
    on_false_value: float = _FLOAT32_MIN,
) -> None:
    """Keep the elements whose position, counted from `range_start`, passes both comparisons."""
    if len(tiles_among(bound0, bound1)) < 2:
        call.broke(OPERAND, "bound0 and bound1 must be (P, 1) tiles, not constants")
    first = find_arithmetic(call, comp_op0, "comp_op0", _RANGE_TESTS)
    second = find_arithmetic(call, comp_op1, "comp_op1", _RANGE_TESTS)
    _check_range(call, range_start, dst._region.free_size, on_false_value)
    reduction = _maximum(call, dst, reduce_op, reduce_cmd, reduce_res)
    if not reduction.issue(on_true_tile, bound0, bound1, ops=(first.name, second.name)):
        return
    positions = to_float32(range_start + np.arange(dst._region.free_size))
    kept = np.logical_and(
        first.apply(positions, to_float32(read_per_partition(call, bound0))),
        second.apply(positions, to_float32(read_per_partition(call, bound1))),
    )
    _select(call, dst, kept, on_true_tile, on_false_value, reduction)


def _check_range(call: Call, start: int, length: int, on_false_value: float) -> None:
    if np.float32(on_false_value) != _FLOAT32_MIN:
        call.broke(
            "range-select-filler",
            f"on_false_value is {on_false_value}, but the engine fills only with float32's least "
            "value, -3.4028235e+38",
        )
    farthest = max(start, start + length - 1, key=abs)
    if abs(farthest) > EXACT_LIMIT:
        call.broke(
            "inexact-integer",
            f"the positions reach {farthest} and are compared in float32, which holds integers "
            "only up to 2^24",
            "Subtract a base from range_start and from the bounds",
        )


def _maximum(
    call: Call, dst: Tensor, op: Any, command: objects.reduce_cmd, result: Tensor | None
) -> FusedReduction:
    operator = find_arithmetic(call, op or np.maximum, "reduce_op", ("maximum",))
    commands = ("idle", "reset", "reduce", "reset_reduce")
    return FusedReduction(call, "vector", dst, operator, command, commands, result)


def _select(
    call: Call,
    dst: Tensor,
    kept: np.ndarray,
    on_true: Tensor,
    on_false: Any,
    reduction: FusedReduction,
) -> None:
    values = as_rows(read_like(call, on_true, dst))
    result = store_computed(call, dst, partial(np.where, kept), values, on_false)
    reduction.read_out(reduction.run(result))


_SLOTS = 8
_LONGEST_SEARCH = 16_384
_LONGEST_SNAKE = 65_535
_INDEX_DTYPES = (dtypes.uint16, dtypes.uint32)
_FLOAT32_OR_INT32 = (dtypes.float32, dtypes.int32)


@takes(dst=Tile(), src=Tile())
def max8(call: Call, dst: Tensor, src: Tensor) -> None:
    """The 8 largest values of each partition, in descending order."""
    _check_searched(call, "src", src)
    expect_shape(call, src.shape[0], _SLOTS, dst=dst)
    if call.issue("vector", (src,), (dst,)):
        store_computed(call, dst, lambda x: np.sort(x)[:, : -_SLOTS - 1 : -1], read_rows(call, src))


@takes(dst=Tile(dtypes=_INDEX_DTYPES), data=Tile(), vals=Tile())
def nc_find_index8(call: Call, dst: Tensor, data: Tensor, vals: Tensor) -> None:
    """The place of each of 8 values in `data`, or all ones. Repeats take successive places."""
    _check_searched(call, "data", data)
    expect_shape(call, data.shape[0], _SLOTS, dst=dst, vals=vals)
    if call.issue("vector", (data, vals), (dst,)):
        places, _ = _match(call, data, vals, range(_SLOTS))
        call.write(dst, places.astype(dst.dtype.storage))


@takes(
    dst=Tile(), data=Tile(), vals=Tile(), imm=Number(),
    dst_idx=Tile(dtypes=_INDEX_DTYPES, optional=True),
)  # fmt: skip
def nc_match_replace8(
    call: Call, dst: Tensor, data: Tensor, vals: Tensor, imm: float, dst_idx: Tensor | None = None
) -> None:
    """Copy `data` with `imm` for the first match of each of 8 values, the last value first."""
    indices = {} if dst_idx is None else {"dst_idx": dst_idx}
    if indices:
        call.broke(
            "match-replace-indices",
            "this chip has no instruction that both replaces and fills dst_idx",
        )
    _check_searched(call, "data", data)
    expect_shape(call, data.shape[0], data._region.free_size, dst=dst)
    expect_shape(call, data.shape[0], _SLOTS, vals=vals, **indices)
    if not call.issue("vector", (data, vals), tiles_among(dst, dst_idx)):
        return
    places, matched = _match(call, data, vals, reversed(range(_SLOTS)))
    store_computed(call, dst, partial(np.where, matched), imm, read_rows(call, data))
    if dst_idx is not None:
        call.write(dst_idx, places.astype(dst_idx.dtype.storage))


def _check_searched(call: Call, label: str, tile: Tensor) -> None:
    length = tile._region.free_size
    problem = (
        f"{label} has {length:,} elements in a partition, but must have 8 to {_LONGEST_SEARCH:,}"
    )
    if length < _SLOTS:
        call.stop("search-length", problem, "Pad it")
    if length > _LONGEST_SEARCH:
        call.broke("search-length", problem, "Search it in parts")


def _match(
    call: Call, data: Tensor, vals: Tensor, slots: Iterable[int]
) -> tuple[np.ndarray, np.ndarray]:
    """Each slot's place, or -1, and a mask of the places that were taken."""
    rows = casts.to_float32(read_rows(call, data))
    wanted = casts.to_float32(read_rows(call, vals))
    partitions = np.arange(len(rows))
    places, taken = np.empty(wanted.shape, np.int64), np.zeros(rows.shape, bool)
    for slot in slots:
        hits = (rows == wanted[:, slot, None]) & ~taken
        first = hits.argmax(axis=1)
        found = hits[partitions, first]
        places[:, slot] = np.where(found, first, -1)
        taken[partitions, first] |= found
    return places, taken


@takes(
    needs=capabilities.TOPK, depth=2, val_dst=Tile(SBUF, (dtypes.bfloat16,)),
    idx_dst=Tile(SBUF, (dtypes.uint32,)), src=Tile(SBUF, (dtypes.bfloat16,), depth=3), n=INT32,
)  # fmt: skip
def topk(
    call: Call, val_dst: Tensor, idx_dst: Tensor, src: Tensor, n: int, sorted: bool = False
) -> None:
    """The K largest of `n` values, ascending, and their places, for each 16 partitions.

    Values and results both run down a group's 16 partitions and then on to the next column.
    The rest of their last column gets junk. From NKI 0.7, AWS promises an order only with
    `sorted`, which gives them descending.
    """
    placement.expect_whole_groups(call, "src", src)
    k = val_dst._region.free_size
    expect_shape(call, src.shape[0], k, val_dst=val_dst, idx_dst=idx_dst)
    if src._region.free_size % 2:
        call.broke("topk-odd-columns", f"src has {src._region.free_size} elements in a partition")
    held = placement.GPSIMD_GROUP * src._region.free_size
    if not 1 <= k <= n <= held:
        call.stop(
            OPERAND,
            f"K is {k} and n is {n}, but they need 1 <= K <= n <= {held}, the size of 16 "
            "partitions of src",
        )
    most = 8192 if sorted else 16_384 if has(capabilities.SORTED_TOPK) else 32_767
    if not (_SLOTS <= n <= _LONGEST_SNAKE and k <= most):
        limits = f"n must be 8 to {_LONGEST_SNAKE:,} and K at most {most:,}"
        call.broke("topk-sizes", f"n is {n} and K is {k}, but {limits}")
    if sorted:
        expect_available(call, capabilities.SORTED_TOPK, "sorted=True")
    used = src[:, : -(-n // placement.GPSIMD_GROUP)] if src.ndim == 2 else src
    (values, spoilt), (indices, also) = _snakes(val_dst, k), _snakes(idx_dst, k)
    writes = (*values, *indices, *spoilt, *also)
    if not call.issue("gpsimd", (used,), writes, n=int(n), k=k, spoilt=len(spoilt + also)):
        return
    snakes = casts.to_float32(placement.unwind_groups(read_rows(call, used)))[:, :n]
    if np.isnan(snakes).any():
        call.broke("undocumented-result", "src holds NaN, which may be chosen. Replace it first")
    places = np.argsort(-snakes, kind="stable")[:, :k][:, :: 1 if sorted else -1]
    largest = np.take_along_axis(snakes, places, 1)
    for dst, found, junk in ((val_dst, largest, 2.0**127), (idx_dst, places, 2**32 - 1)):
        lists = placement.unwind_groups(read_rows(call, dst)).copy()
        lists[:, :k], lists[:, k : k + -k % placement.GPSIMD_GROUP] = found, junk
        call.write(dst, lists.reshape(len(lists), k, placement.GPSIMD_GROUP).transpose(0, 2, 1))


def _snakes(tile: Tensor, k: int) -> tuple[list[Tensor], list[Tensor]]:
    """Views of the K results of each 16 partitions, and of the junk that ends their last column."""
    if tile.is_indirect() or (tile.ndim > 2 and not tile.is_contiguous()):
        return [tile], []
    if tile.ndim > 2:
        tile = tile._restride((tile.shape[0], k), (tile.strides[0], 1))
    columns, left = divmod(k, placement.GPSIMD_GROUP)
    starts = range(0, tile.shape[0], placement.GPSIMD_GROUP) if left else ()
    lasts = [tile[at : at + placement.GPSIMD_GROUP, columns : columns + 1] for at in starts]
    full = [tile[:, :columns]] if columns else []
    return full + [last[:left] for last in lasts], [last[left:] for last in lasts]


@takes(
    needs=capabilities.NONZERO_WITH_COUNT,
    dst=Tile(SBUF, (dtypes.int32,)), src=Tile(SBUF, _FLOAT32_OR_INT32),
    index_offset=INT32, padding_val=INT32, depth=3,
)  # fmt: skip
def nonzero_with_count(
    call: Call, dst: Tensor, src: Tensor, index_offset: int = 0, padding_val: int = -1
) -> None:
    """In every 16th partition: the places of the nonzero elements, padding, and their count."""
    expect_shape(call, src.shape[0], src._region.free_size + 1, dst=dst)
    if src.shape[0] > 1 and (src.is_indirect() or dst.is_indirect()):
        call.stop("not-emulated", "a run-time offset is not emulated here. Copy the tile first")
    leaders = list(range(0, src.shape[0], placement.GPSIMD_GROUP))
    reads, writes = placement.partition_runs(src, leaders), placement.partition_runs(dst, leaders)
    if not call.issue("gpsimd", reads, writes):
        return
    for source, target in zip(reads, writes, strict=True):
        places = np.flatnonzero(call.read(source) != 0)
        row = np.full(target.size, padding_val)
        row[: places.size], row[-1] = places + index_offset, places.size
        call.write(target, row.astype(dst.dtype.storage))


@takes(
    depth=3, dst=Tile(SBUF, _FLOAT32_OR_INT32), segment_ids=Tile(SBUF, _FLOAT32_OR_INT32, depth=2)
)
def sequence_bounds(call: Call, dst: Tensor, segment_ids: Tensor) -> None:
    """Where each element's run of equal ids starts and ends. Id 0 is padding: (length, -1)."""
    partitions, length = segment_ids.shape[0], segment_ids._region.free_size
    expect_shape(call, partitions, 2 * length, dst=dst)
    if partitions != 1:
        call.broke(OPERAND, f"segment_ids has {partitions} partitions, but must have 1")
    if not call.issue("gpsimd", (segment_ids,), (dst,)):
        return
    ids = read_rows(call, segment_ids)
    if (wrong := ids[(ids < 0) | (ids % 1 > 0)]).size:
        call.broke(
            "undocumented-result",
            f"the segment id {wrong[0]!s} is not a non-negative integer, the only kind that the "
            "docs define; the emulator treats it as any other id",
        )
    positions = np.arange(length)
    opens = np.where(ids != np.roll(ids, 1, axis=1), positions, 0)
    closes = np.where(ids != np.roll(ids, -1, axis=1), positions + 1, length)
    starts = np.maximum.accumulate(opens, axis=1)
    ends = np.minimum.accumulate(closes[:, ::-1], axis=1)[:, ::-1]
    pairs = np.stack([np.where(ids == 0, length, starts), np.where(ids == 0, -1, ends)], axis=1)
    casts.store(call, dst, pairs.astype(np.float32))
