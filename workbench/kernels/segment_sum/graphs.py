"""Sums over the sorted edges of a graph, and the gather that is every reduction's backward pass.

Sorted points fall into one *window* of consecutive bins after another. A *step* adds a block of
points into one window by matmuls, and a window's last step writes it whole. So no DMA scatters,
and nothing is cleared. Core 0 goes up from the first step and core 1 down from the last.
"""

from __future__ import annotations

from typing import Any

import nki
import nki.isa as nisa
import nki.language as nl

from .onehot import mask_type
from .rows import WIDEST, from_other_core, leave_psum, merge
from .shared import PARTITIONS, Grid, compared, gather, load_numbers, set_infinities_apart, tile

STEPS_PER_LOAD = 32


@nki.jit
def presorted_kernel(
    steps: Any, values: Any, take: Any, shape: Any, columns: int, width: int, dtype: str
) -> Any:
    """Sums of `shape` (windows, bins in each, planes, rows) from values (n, rows), `width` a pass.

    steps: int32 (128, steps, columns + 3), core 0's and then core 1's. A partition has its points'
        bins within the window; the window to write, or one past the last; whether the next step
        has the same window; and the block's first point.
    take: None, or int32 (128, steps, columns): the points' rows, in place of the block's.
    """
    sums = nl.ndarray(shape, dtype=dtype, buffer=nl.shared_hbm)
    banks, count = shape[1] // PARTITIONS, steps.shape[1] // nl.num_programs(0)
    # A partition holds consecutive bins, so that it writes them in one piece.
    labels = tile((PARTITIONS, shape[1]), nl.float32)
    nisa.iota(labels, [[1, banks], [banks, PARTITIONS]], offset=0)
    for left in range(0, shape[3], width):
        span = (left, min(width, shape[3] - left))
        before: Any = None
        for done in range(0, count, STEPS_PER_LOAD):
            first, length = nl.program_id(0) * count + done, min(STEPS_PER_LOAD, count - done)
            loaded = _load_steps(steps, first, length)
            taken = None if take is None else _load_steps(take, first, length)
            floats = compared(loaded, nl.add, 0.0)
            for step in range(length):
                fields, goes_on = loaded[:, step, :], floats[:, step, columns + 1 : columns + 2]
                rows = tile((PARTITIONS, columns, span[1]), values.dtype)
                if taken is None:
                    _load_block(rows, values, fields[0:1, columns + 2 : columns + 3], left)
                else:
                    gather(rows, values, taken[:, step, :], left)
                planes = rows if shape[2] == 1 else set_infinities_apart(rows)
                totals = _add_block(planes, floats[:, step, 0:columns], labels)
                if before is not None:
                    merge(totals, before[0], before[1], "sum")
                if done + step == count - 1 and nl.num_programs(0) > 1:
                    merge(totals, from_other_core(totals), goes_on, "sum")
                _write_window(sums, totals, fields[0:1, columns : columns + 1], span)
                before = (totals, goes_on)
    return sums


def _load_steps(steps: Any, first: int, length: int) -> Any:
    loaded = tile((PARTITIONS, length, steps.shape[2]), nl.int32)
    nisa.dma_copy(dst=loaded, src=steps[:, first : first + length, :], dge_mode=nisa.dge_mode.none)
    return loaded


def _load_block(rows: Any, values: Any, start: Any, left: int) -> None:
    columns, pitch = rows.shape[1], values.shape[1]
    pattern = [[columns * pitch, PARTITIONS], [pitch, columns], [1, rows.shape[2]]]
    nisa.dma_copy(dst=rows, src=values.ap(pattern, left, scalar_offset=start, indirect_dim=0))


def _add_block(planes: Any, bins: Any, labels: Any) -> Any:
    """(128, banks * planes * rows): the window's sums over one block."""
    columns, banks = bins.shape[1], labels.shape[1] // PARTITIONS
    width = planes.shape[1] * planes.shape[2] // columns
    rows, sums = planes.reshape((PARTITIONS, columns, width)), []
    for _ in range(banks):
        sums.append(nl.ndarray((PARTITIONS, width), dtype=nl.float32, buffer=nl.psum))
    for column in range(columns):
        hot = compared(labels, nl.equal, bins[:, column : column + 1], mask_type(planes.dtype))
        for bank in range(banks):
            mask, moving = hot[:, bank * PARTITIONS : (bank + 1) * PARTITIONS], rows[:, column, :]
            nisa.nc_matmul(
                sums[bank], mask, moving, is_stationary_onezero=True, accumulate=column > 0
            )
    totals = tile((PARTITIONS, banks * width), nl.float32)
    for bank in range(banks):
        leave_psum(totals[:, bank * width : (bank + 1) * width], sums[bank])
    return totals


def _write_window(sums: Any, totals: Any, window: Any, span: Any) -> None:
    """One step alone writes each window, which an estimate has no indices to check."""
    lines, pitch = totals.shape[1] // span[1], sums.shape[3]
    pattern = [[lines * pitch, PARTITIONS], [pitch, lines], [1, span[1]]]
    place = sums.ap(pattern, span[0], scalar_offset=window, indirect_dim=0)
    skip = nisa.oob_mode.skip
    nisa.dma_copy(dst=place, src=totals, oob_mode=skip)  # workbench: allow[not-checked]


@nki.jit
def gather_kernel(table: Any, places: Any) -> Any:
    """`table[places]`, for int32 places padded to 128 for each core."""
    pitch, share = table.shape[1], places.shape[0] // (PARTITIONS * nl.num_programs(0))
    taken = nl.ndarray((places.shape[0], pitch), dtype=table.dtype, buffer=nl.shared_hbm)
    batch = max(1, WIDEST // pitch)
    for done in range(0, share, batch):
        first, columns = (nl.program_id(0) * share + done) * PARTITIONS, min(batch, share - done)
        own = load_numbers(places, Grid(first, PARTITIONS, columns, columns, 1))
        for left in range(0, pitch, WIDEST):
            width = min(WIDEST, pitch - left)
            rows = tile((PARTITIONS, columns, width), table.dtype)
            gather(rows, table, own, left)
            pattern = [[columns * pitch, PARTITIONS], [pitch, columns], [1, width]]
            nisa.dma_copy(dst=taken.ap(pattern, first * pitch + left), src=rows)
    return taken
