"""Moving elements by index: within a partition, a GpSimd group or a quadrant."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from workbench.core.platform.targets import QUADRANT, SHUFFLE_KEEPS
from workbench.core.rules import Rule
from workbench.core.values import dtypes
from workbench.emulator.machine.calls.call import Call
from workbench.emulator.machine.cores.faults import OPERAND, UNDEFINED
from workbench.emulator.machine.memory.tensor import Tensor
from workbench.emulator.numerics import casts
from workbench.emulator.numerics.operand_values import read_rows
from workbench.emulator.rules.operands import SBUF, expect_int32, expect_shape
from workbench.emulator.rules.placement import (
    GPSIMD_GROUP,
    check_start,
    expect_whole_groups,
    partition_runs,
    unwind_groups,
)
from workbench.emulator.rules.signature import ANY_DTYPE, INT32, Tile, takes

__all__ = ["local_gather", "nc_n_gather", "nc_stream_shuffle"]

_RUN_LENGTHS = (1, 2, 4, 8, 16, 32)
_MOST_INDICES = 4096


GATHER_COUNTS = Rule(
    "local-gather-counts",
    "invalid-operand",
    f"local_gather has over {_MOST_INDICES:,} indices for a group, or a run of elements whose "
    "length is not 1, 2, 4, 8, 16 or 32",
)
STRAY_INDEX = Rule(
    "stray-gather-index",
    "out-of-bounds",
    "A gather or shuffle on chip names an element that its source does not have",
    runs=True,
)

_DST, _SOURCE = Tile(SBUF, ANY_DTYPE), Tile(SBUF, ANY_DTYPE, dtype_of="dst")


@takes(STRAY_INDEX, dst=_DST, data=_SOURCE, indices=Tile(SBUF, (dtypes.uint32,)))
def nc_n_gather(
    call: Call, dst: Tensor, data: Tensor, indices: Tensor, name: str | None = None
) -> None:
    """`dst[p, i] = data[p, indices[p, i]]`, with the free axes flattened."""
    expect_shape(call, data.shape[0], indices._region.free_size, indices=indices, dst=dst)
    if call.issue("gpsimd", (data, indices), (dst,), name):
        _gather(call, dst, data, read_rows(call, indices).astype(np.int64))


@takes(
    GATHER_COUNTS, STRAY_INDEX,
    dst=_DST, src_buffer=_SOURCE, index=Tile(SBUF, (dtypes.uint16,)), num_elem_per_idx=INT32,
)  # fmt: skip
def local_gather(
    call: Call,
    dst: Tensor,
    src_buffer: Tensor,
    index: Tensor,
    num_elem_per_idx: int = 1,
    num_valid_indices: int | None = None,
    name: str | None = None,
) -> None:
    """Gather runs of elements. Each 16 partitions share one list, read down `index`'s columns."""
    expect_whole_groups(call, "src_buffer", src_buffer)
    expect_shape(call, src_buffer.shape[0], index._region.free_size, index=index)
    expect_shape(call, src_buffer.shape[0], dst._region.free_size, dst=dst)
    count, run = _gather_counts(call, dst, index, num_valid_indices, num_elem_per_idx)
    if not call.issue(
        "gpsimd", (src_buffer, index), (dst,), name, num_valid_indices=count, num_elem_per_idx=run
    ):
        return
    starts = unwind_groups(read_rows(call, index))[:, :count].astype(np.int64)
    places = (starts[:, :, None] + np.arange(run)).reshape(len(starts), -1)
    _gather(call, dst, src_buffer, places.repeat(GPSIMD_GROUP, axis=0))


def _gather_counts(
    call: Call, dst: Tensor, index: Tensor, stated: int | None, run: int
) -> tuple[int, int]:
    """How many indices each group uses, and how many elements each index brings."""
    held, wanted = GPSIMD_GROUP * index._region.free_size, dst._region.free_size
    count = held if stated is None else stated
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
        call.broke(UNDEFINED, f"{sizes}; the emulator takes {run} for each index")
    if run not in _RUN_LENGTHS:
        call.broke(GATHER_COUNTS, f"num_elem_per_idx is {run}. It takes {_RUN_LENGTHS}")
    if count > _MOST_INDICES:
        call.broke(
            GATHER_COUNTS,
            f"a group has {count} indices and the limit is {_MOST_INDICES}. Use nc_n_gather",
        )
    return int(count), int(run)


def _gather(call: Call, dst: Tensor, source: Tensor, places: np.ndarray) -> None:
    rows = read_rows(call, source)
    outside = (places < 0) | (places >= rows.shape[1])
    values = np.take_along_axis(rows, np.where(outside, 0, places), axis=1)
    if outside.any():
        call.broke(
            STRAY_INDEX,
            f"partition {np.argwhere(outside)[0, 0]} gathers element {places[outside][0]}, outside "
            f"0 to {rows.shape[1] - 1}. The device's result is undefined; the emulator gives 0",
        )
        values[outside] = 0
    call.write(dst, casts.convert(call, values, source.dtype, dst.dtype))


@takes(STRAY_INDEX, dst=Tile(dtypes=ANY_DTYPE), src=Tile(dtypes=ANY_DTYPE, dtype_of="dst"))
def nc_stream_shuffle(
    call: Call,
    dst: Tensor,
    src: Tensor,
    shuffle_mask: Sequence[int],
    name: str | None = None,
) -> None:
    """In each 32 partitions, partition i comes from `shuffle_mask[i]`, or stays if that is 255."""
    expect_shape(call, dst.shape[0], src._region.free_size, dst=dst)
    fewer, more = sorted((dst, src), key=lambda tile: tile.shape[0])
    check_start(call, "dst" if fewer is dst else "src", fewer, more.shape[0])
    mask = _check_mask(call, shuffle_mask)
    sources = {
        target: target - target % QUADRANT + mask[target % QUADRANT]
        for target in range(dst.shape[0])
        if mask[target % QUADRANT] != SHUFFLE_KEEPS
    }
    if missing := [target for target, source in sources.items() if source >= src.shape[0]]:
        call.broke(
            STRAY_INDEX,
            f"partition {missing[0]} of dst comes from partition {sources[missing[0]]}, but src "
            f"has {src.shape[0]}. The mask acts within each 32 partitions; the emulator leaves "
            "such partitions as they are",
        )
        sources = {target: source for target, source in sources.items() if target not in missing}
    reads = partition_runs(src, list(sources.values())) or (src,)
    writes = partition_runs(dst, list(sources)) or (dst,)
    if call.issue("vector", reads, writes, name, shuffle_mask=mask) and sources:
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
