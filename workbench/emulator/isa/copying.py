"""Moves within SBUF and PSUM: copies, gathers, and fills with a constant or a pattern."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from workbench.core.platform import capabilities
from workbench.core.platform.targets import QUADRANT, SHUFFLE_KEEPS
from workbench.core.values import dtypes
from workbench.emulator.isa.registers import VirtualRegister
from workbench.emulator.machine import objects
from workbench.emulator.machine.call import Call
from workbench.emulator.machine.cores import OPERAND, deprecated, has
from workbench.emulator.machine.memory import Tensor
from workbench.emulator.numerics import casts
from workbench.emulator.numerics.arithmetic import read_like, read_rows, record_zeroing
from workbench.emulator.numerics.operators import COMPARISONS, find_operator
from workbench.emulator.rules import placement
from workbench.emulator.rules.operands import (
    ANY_DTYPE,
    INT32,
    SBUF,
    Number,
    Tile,
    choose_engine,
    expect_int32,
    expect_one_in_sbuf,
    expect_shape,
    takes,
    tiles_among,
)

_ANY = Tile(dtypes=ANY_DTYPE)


@takes(dst=_ANY, src=Tile(dtypes=ANY_DTYPE, like="dst"))
def tensor_copy(
    call: Call, dst: Tensor, src: Tensor, engine: objects.engine = objects.engine.unknown
) -> None:
    """Copy a tile: bit for bit between equal dtypes, otherwise through float32."""
    allowed: tuple[str, ...] = ("vector", "scalar")
    if "psum" not in (dst._space, src._space) and not placement.gathers(dst, src):
        allowed += ("gpsimd",)
    chosen = choose_engine(call, engine, allowed)
    bit_exact = chosen != "scalar" or capabilities.BIT_EXACT_SCALAR_COPY.on(call.core.target)
    if not bit_exact:
        call.broke(
            "copy-on-scalar-engine",
            f"the Scalar engine of {call.core.target.name} has no tensor_copy",
        )
    elif chosen == "scalar":
        placement.check_scalar_scatter(call, dst)
    if call.issue(chosen, (src,), (dst,)):
        values = read_like(call, src, dst)
        call.write(dst, casts.convert(call, values, src.dtype, dst.dtype, bit_exact))


@takes(dst=_ANY, value=Number())
def memset(
    call: Call, dst: Tensor, value: float, engine: objects.engine = objects.engine.unknown
) -> None:
    """Fill a tile with a constant of its own kind."""
    allowed = ("vector",) if dst._space == "psum" else ("vector", "gpsimd")
    chosen = choose_engine(call, engine, allowed)
    if dst.dtype.is_packed and value != 0:
        call.stop(OPERAND, f"a {dst.dtype} tile can be set only to 0, not to {value}")
    is_float = not isinstance(value, int | np.integer | np.bool_)
    if dst.dtype.is_integer and is_float:
        if float(value).is_integer() and has(capabilities.WHOLE_FLOAT_MEMSET):
            value = int(value)
        else:
            call.broke(
                "memset-float-into-integers", f"value is the float {value} and dst is {dst.dtype}"
            )
    if dst._space == "psum" and dst.dtype.itemsize < 4:
        call.broke("narrow-psum-fill", f"dst is a {dst.dtype} tile in PSUM")
    if dst._space == "psum" and value == 0:
        record_zeroing(call.core, dst)
    if call.issue(chosen, (), (dst,), zero=bool(value == 0)):
        call.write(dst, _constant(call, value, dst.dtype))


def _constant(call: Call, value: Any, dtype: dtypes.DType) -> np.ndarray:
    if dtype.is_packed:
        return np.zeros((), dtype.storage)
    if not (dtype.is_integer and isinstance(value, int | np.integer)):
        return casts.from_number(call, value, dtype)
    if not dtype.low <= value <= dtype.high:
        call.broke(
            "undocumented-result",
            f"{value} is outside {dtype}, {dtype.low} to {dtype.high}. The docs do not say whether "
            "it wraps or saturates; the emulator keeps its low bits. Pass a value in range",
        )
    return np.array(int(value) % 2**32).astype(dtype.storage)


@takes(
    dst=_ANY, src=Tile(dtypes=ANY_DTYPE, like="dst", dtype_of="dst", or_number=True),
    predicate=Tile(dtypes=dtypes.PREDICATES, like="dst"), depth=3,
)  # fmt: skip
def tensor_copy_predicated(
    call: Call, dst: Tensor, src: float | Tensor, predicate: Tensor, reverse_pred: bool = False
) -> None:
    """Copy `src`, a tile or a constant, where `predicate` is not zero. The rest of `dst` stays."""
    expect_one_in_sbuf(call, src=src, predicate=predicate)
    if isinstance(src, Tensor) and reverse_pred:
        call.broke("reversed-copy-of-tile", "reverse_pred is set, and src is a tile")
    elif isinstance(src, int | float) and isinstance(src, int) != dst.dtype.is_integer:
        call.broke("predicated-constant-kind", f"src is {src!r} and dst is {dst.dtype}")
    is_blank = not dst._storage.written
    if not call.issue("vector", tiles_among(src, predicate), (dst,)):
        return
    chosen = (read_like(call, predicate, dst) != 0) != bool(reverse_pred)
    _note_gaps(call, dst, chosen, is_blank)
    if isinstance(src, Tensor):
        values = casts.convert(call, read_like(call, src, dst), src.dtype, dst.dtype)
    elif dst.dtype.is_integer and isinstance(src, int) and has(capabilities.NARROWED_CONSTANT):
        values = np.array(src % 2**32).astype(dst.dtype.storage)
    else:
        values = _constant(call, src, dst.dtype)
    call.write(dst, np.where(chosen, values, call.read(dst)))


def _note_gaps(call: Call, dst: Tensor, chosen: np.ndarray, is_blank: bool) -> None:
    """Whether the predicated copies that began a tile have, between them, still left some out."""
    begun = call.core.state.setdefault("predicated_tiles", WeakKeyDictionary())
    if is_blank:
        begun[dst._storage] = {}
    if (masks := begun.get(dst._storage)) is not None:
        so_far = masks[dst._region.layout] = chosen | masks.get(dst._region.layout, False)
        if not (is_blank or so_far.all()):
            call.annotate(gaps=True)


Pattern = Sequence[Sequence[int]]

_PATTERN_DIMENSIONS = 4


@takes(dst=Tile(SBUF), channel_multiplier=INT32)
def iota(
    call: Call,
    dst: Tensor,
    pattern: Pattern,
    offset: int | VirtualRegister = 0,
    channel_multiplier: int = 0,
) -> None:
    """Write `offset + partition * channel_multiplier` plus a pattern of `[step, count]` pairs."""
    _check_pattern(call, dst, pattern, offset)
    if not call.issue("gpsimd", (), (dst,)):
        return
    word = dtypes.uint32 if dst.dtype is dtypes.uint32 else dtypes.int32
    values = _affine(call, dst, pattern, offset, channel_multiplier, word)
    if word is dtypes.uint32:
        call.write(dst, values.view(np.uint32))
    else:
        call.write(dst, casts.convert(call, values, dtypes.int32, dst.dtype))


@takes(
    dst=Tile(SBUF), on_true_tile=Tile(SBUF, like="dst"), on_false_value=Number(),
    channel_multiplier=INT32, depth=2,
)  # fmt: skip
def affine_select(
    call: Call,
    dst: Tensor,
    pattern: Pattern,
    channel_multiplier: int,
    on_true_tile: Tensor,
    on_false_value: float,
    cmp_op: Any = np.equal,
    offset: int | VirtualRegister = 0,
) -> None:
    """Keep `on_true_tile` where `cmp_op(pattern, 0)` holds, for a pattern like that of `iota`."""
    _check_pattern(call, dst, pattern, offset)
    if dst.ndim > 3:
        call.broke("affine-select-deep-dst", f"dst has shape {dst.shape}")
    comparison = find_operator(call, cmp_op, "cmp_op", COMPARISONS)
    if not call.issue("gpsimd", (on_true_tile,), (dst,), ops=(comparison.name,)):
        return
    tested = _affine(call, dst, pattern, offset, channel_multiplier, dtypes.int32)
    kept = comparison.apply(tested, 0) != 0
    values = read_like(call, on_true_tile, dst)
    if on_true_tile.dtype is not dst.dtype:
        # Elements that are not selected are not converted, so they cannot saturate.
        selected = np.where(kept, values, np.zeros((), values.dtype))
        values = casts.convert(call, selected, on_true_tile.dtype, dst.dtype)
    if not kept.all():
        values = np.where(kept, values, casts.from_number(call, on_false_value, dst.dtype))
    call.write(dst, values)


def _check_pattern(call: Call, dst: Tensor, pattern: Any, offset: Any) -> None:
    try:
        pairs = tuple((step.__index__(), count.__index__()) for step, count in pattern)
    except (AttributeError, TypeError, ValueError):
        call.stop(OPERAND, f"pattern must hold [step, count] pairs of ints: {pattern!r}")
    counts = [count for _, count in pairs]
    if math.prod(counts) != dst._region.free_size or min(counts, default=0) < 0:
        call.stop(
            OPERAND,
            f"pattern {pattern} has {math.prod(counts)} elements, but a partition of dst, "
            f"of shape {dst.shape}, has {dst._region.free_size}",
        )
    if len(pairs) > _PATTERN_DIMENSIONS:
        call.broke(
            "deep-iota-pattern",
            f"pattern has {len(pairs)} dimensions and the limit is {_PATTERN_DIMENSIONS}",
        )
    if isinstance(offset, VirtualRegister):
        call.use(offset)
    else:
        expect_int32(call, "offset", offset)


def _affine(
    call: Call, dst: Tensor, pattern: Pattern, offset: Any, multiplier: int, word: dtypes.DType
) -> Any:
    start = int(offset.value or 0) if isinstance(offset, VirtualRegister) else int(offset)
    reaches = [int(step) * (count - 1) for step, count in ((multiplier, dst.shape[0]), *pattern)]
    low = start + sum(reach for reach in reaches if reach < 0)
    high = start + sum(reach for reach in reaches if reach > 0)
    least, greatest = word.low, word.high
    if dst.size and (low < least or high > greatest):
        call.broke(
            "undocumented-result",
            f"the pattern reaches {low if low < least else high}, outside {least} to {greatest}. "
            "The docs do not say what that gives; the emulator keeps the low 32 bits",
        )
    row = np.zeros((), np.uint32)
    for step, count in pattern:
        row = row[..., None] + _ramp(step, count)
    column = _ramp(multiplier, dst.shape[0]) + np.uint32(start % 2**32)
    return (column[:, None] + row.reshape(-1)).view(np.int32).reshape(dst.shape)


def _ramp(step: int, count: int) -> np.ndarray:
    return np.arange(count, dtype=np.uint32) * np.uint32(int(step) % 2**32)


_RUN_LENGTHS = (1, 2, 4, 8, 16, 32)
_MOST_INDICES = 4096


_DST, _SOURCE = Tile(SBUF, ANY_DTYPE), Tile(SBUF, ANY_DTYPE, dtype_of="dst")


@takes(dst=_DST, data=_SOURCE, indices=Tile(SBUF, (dtypes.uint32,)))
def nc_n_gather(call: Call, dst: Tensor, data: Tensor, indices: Tensor) -> None:
    """`dst[p, i] = data[p, indices[p, i]]`, with the free axes flattened."""
    expect_shape(call, data.shape[0], indices._region.free_size, indices=indices, dst=dst)
    if call.issue("gpsimd", (data, indices), (dst,)):
        _gather(call, dst, data, read_rows(call, indices).astype(np.int64))


@takes(dst=_DST, src_buffer=_SOURCE, index=Tile(SBUF, (dtypes.uint16,)), num_elem_per_idx=INT32)
def local_gather(
    call: Call,
    dst: Tensor,
    src_buffer: Tensor,
    index: Tensor,
    num_elem_per_idx: int = 1,
    num_valid_indices: int | None = None,
) -> None:
    """Gather runs of elements. Each 16 partitions share one list, read down `index`'s columns."""
    placement.expect_whole_groups(call, "src_buffer", src_buffer)
    expect_shape(call, src_buffer.shape[0], index._region.free_size, index=index)
    expect_shape(call, src_buffer.shape[0], dst._region.free_size, dst=dst)
    count, run = _gather_counts(call, dst, index, num_valid_indices, num_elem_per_idx)
    if not call.issue(
        "gpsimd", (src_buffer, index), (dst,), num_valid_indices=count, num_elem_per_idx=run
    ):
        return
    starts = placement.unwind_groups(read_rows(call, index))[:, :count].astype(np.int64)
    places = (starts[:, :, None] + np.arange(run)).reshape(len(starts), -1)
    _gather(call, dst, src_buffer, places.repeat(placement.GPSIMD_GROUP, axis=0))


def _gather_counts(
    call: Call, dst: Tensor, index: Tensor, stated: int | None, run: int
) -> tuple[int, int]:
    """How many indices each group uses, and how many elements each index brings."""
    held, wanted = placement.GPSIMD_GROUP * index._region.free_size, dst._region.free_size
    count = held if stated is None else stated
    if stated is None and has(since := capabilities.COUNTED_LOCAL_GATHER):
        deprecated(since, "local_gather without num_valid_indices", "that parameter")
        call.broke(
            "undocumented-result", f"num_valid_indices is missing; the emulator takes all {held}"
        )
    expect_int32(call, "num_valid_indices", count)
    if not 1 <= count <= held:
        call.stop(OPERAND, f"num_valid_indices is {count}, but a group's index holds {held}")
    if count * run != wanted:
        sizes = (
            f"{count} indices times num_elem_per_idx={run} is {count * run}, but a partition of "
            f"dst has {wanted} elements. Pass both counts, and size dst to their product"
        )
        if wanted % count:
            call.stop(OPERAND, sizes)
        run = wanted // count
        call.broke("undocumented-result", f"{sizes}; the emulator takes {run} for each index")
    if run not in _RUN_LENGTHS:
        call.broke("local-gather-counts", f"num_elem_per_idx is {run}. It takes {_RUN_LENGTHS}")
    if count > _MOST_INDICES:
        call.broke(
            "local-gather-counts",
            f"a group has {count} indices and the limit is {_MOST_INDICES}. Use nc_n_gather",
        )
    return int(count), int(run)


def _gather(call: Call, dst: Tensor, source: Tensor, places: np.ndarray) -> None:
    rows = read_rows(call, source)
    outside = (places < 0) | (places >= rows.shape[1])
    values = np.take_along_axis(rows, np.where(outside, 0, places), axis=1)
    if outside.any():
        call.broke(
            "stray-gather-index",
            f"partition {np.argwhere(outside)[0, 0]} gathers element {places[outside][0]}, outside "
            f"0 to {rows.shape[1] - 1}. The device's result is undefined; the emulator gives 0",
        )
        values[outside] = 0
    call.write(dst, casts.convert(call, values, source.dtype, dst.dtype))


@takes(dst=Tile(dtypes=ANY_DTYPE), src=Tile(dtypes=ANY_DTYPE, dtype_of="dst"))
def nc_stream_shuffle(call: Call, dst: Tensor, src: Tensor, shuffle_mask: Sequence[int]) -> None:
    """In each 32 partitions, partition i comes from `shuffle_mask[i]`, or stays if that is 255."""
    expect_shape(call, dst.shape[0], src._region.free_size, dst=dst)
    fewer, more = sorted((dst, src), key=lambda tile: tile.shape[0])
    placement.check_start(call, "dst" if fewer is dst else "src", fewer, more.shape[0])
    mask = _check_mask(call, shuffle_mask)
    sources = {
        target: target - target % QUADRANT + mask[target % QUADRANT]
        for target in range(dst.shape[0])
        if mask[target % QUADRANT] != SHUFFLE_KEEPS
    }
    if missing := [target for target, source in sources.items() if source >= src.shape[0]]:
        call.broke(
            "stray-gather-index",
            f"partition {missing[0]} of dst comes from partition {sources[missing[0]]}, but src "
            f"has {src.shape[0]}. The mask acts within each 32 partitions; the emulator leaves "
            "such partitions as they are",
        )
        sources = {target: source for target, source in sources.items() if target not in missing}
    reads = placement.partition_runs(src, list(sources.values())) or (src,)
    writes = placement.partition_runs(dst, list(sources)) or (dst,)
    if call.issue("vector", reads, writes, shuffle_mask=mask) and sources:
        values = read_rows(call, dst).copy()
        moved = read_rows(call, src)[list(sources.values())]
        values[list(sources)] = casts.convert(call, moved, src.dtype, dst.dtype)
        call.write(dst, values)


def _check_mask(call: Call, mask: Sequence[int]) -> tuple[int, ...]:
    if not hasattr(mask, "__len__") or len(mask) != QUADRANT:
        call.stop(OPERAND, f"shuffle_mask must be a list of {QUADRANT} partitions")
    for entry in mask:
        if not isinstance(entry, int | np.integer) or not (
            0 <= entry < QUADRANT or entry == SHUFFLE_KEEPS
        ):
            call.stop(
                OPERAND,
                f"shuffle_mask holds {entry!r}, but takes 0 to 31, or 255 to keep a partition",
            )
    return tuple(map(int, mask))
