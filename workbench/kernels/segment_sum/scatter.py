"""Segment sums by indirect DMA, which needs the indices within one transfer to be unique.

Each lane (partition) gets bins of its own in an HBM table, so no two lanes can collide. The
table has a spare bin for dropped points. Nothing is multiplied, so an inf needs no guard.
"""

from __future__ import annotations

from typing import Any

import nki.isa as nisa
import nki.language as nl

from .shared import (
    PARTITIONS,
    Grid,
    NKIObject,
    Piece,
    Reduction,
    addressed,
    blocks,
    compared,
    load_bins,
    load_planes,
    reduce_last_axis,
    spread,
    tile,
)

ZEROS = 2048  # elements per partition in each transfer that clears a table
FOLD_ELEMENTS = 8192


class Table(NKIObject):
    """A zeroed row of planes for each bin and lane. `inner` puts a bin's lanes side by side."""

    def __init__(
        self, reduction: Reduction, piece: Piece, lanes: int, inner: bool, zeros: Any
    ) -> None:
        self.lanes = lanes
        self.inner = inner
        self.bin_step = lanes if inner else 1
        self.lane_step = 1 if inner else reduction.bins + 1
        rows = (reduction.bins + 1) * lanes
        self.cells = nl.ndarray((rows, piece.planes), dtype=zeros.dtype, buffer=nl.private_hbm)
        for stretch in spread(rows * piece.planes, ZEROS):
            first, partitions, width = stretch
            cells = self.cells.ap([[width, partitions], [1, width]], first)
            nisa.dma_copy(dst=cells, src=zeros[0:partitions, 0:width])


def by_batches(reduction: Reduction, piece: Piece, columns: int, options: Any) -> None:
    """Every scatter-add carries one point from each of up to 128 batches."""
    batches, inner, contiguous = options
    steps, zeros = piece.points // batches, make_zeros(reduction, piece, nl.float32)
    lane_step, step = (steps, 1) if contiguous else (1, batches)
    tables = []
    for batch in range(0, batches, PARTITIONS):
        tables.append(Table(reduction, piece, min(PARTITIONS, batches - batch), inner, zeros))
    for done in range(0, steps, columns):
        # Adds into one table wait for each other, so the tables take turns.
        loaded = []
        width = min(columns, steps - done)
        for number in range(len(tables)):
            first = piece.first_point + number * PARTITIONS * lane_step + done * step
            grid = Grid(first, tables[number].lanes, lane_step, width, step)
            rows = table_rows(reduction, tables[number], load_bins(reduction, grid))
            loaded.append((tables[number], rows, load_points(reduction, piece, grid)))
        for column in range(width):
            for entry in loaded:
                table, rows, points = entry
                cells = addressed(table.cells, rows, column, (0, piece.planes))
                nisa.dma_compute(cells, [cells, points[:, column, :]], nl.add)
    fold(reduction, piece, tables, False)


def by_dense_tables(reduction: Reduction, piece: Piece, columns: int, inner: bool) -> None:
    """Every point is written to a row of its own in a dense one-hot, which is then summed."""
    for grid in blocks(piece, columns):
        points = load_points(reduction, piece, grid)
        zeros = make_zeros(reduction, piece, points.dtype)
        tables = []
        for _ in range(grid.columns):
            tables.append(Table(reduction, piece, PARTITIONS, inner, zeros))
        rows = table_rows(reduction, tables[0], load_bins(reduction, grid))
        for column in range(grid.columns):
            cells = addressed(tables[column].cells, rows, column, (0, piece.planes))
            nisa.dma_copy(dst=cells, src=points[:, column, :])
        fold(reduction, piece, tables, grid.first > piece.first_point)


def make_zeros(reduction: Reduction, piece: Piece, dtype: Any) -> Any:
    zeros = tile((PARTITIONS, min(ZEROS, (reduction.bins + 1) * piece.planes)), dtype)
    nisa.memset(zeros, 0.0)
    return zeros


def load_points(reduction: Reduction, piece: Piece, grid: Grid) -> Any:
    """(lanes, columns, planes), so that what one point adds is contiguous."""
    planes = load_planes(reduction, piece, grid)
    shape = (grid.lanes, grid.columns, piece.planes)
    if piece.planes == 1:
        return planes.reshape(shape)
    points = tile(shape, planes.dtype)
    lanes = [piece.planes * grid.columns, grid.lanes]
    by_point = planes.ap([lanes, [1, grid.columns], [grid.columns, piece.planes]])
    nisa.tensor_copy(points, by_point, nisa.engine.vector)
    return points


def table_rows(reduction: Reduction, table: Table, bins: Any) -> Any:
    lane_starts = tile((table.lanes, 1), nl.float32)
    nisa.iota(lane_starts, [[0, 1]], channel_multiplier=table.lane_step)
    kept = compared(bins, nl.minimum, float(reduction.bins))
    rows = tile(bins.shape, nl.int32)
    step = float(table.bin_step)
    nisa.tensor_scalar(rows, kept, nl.multiply, step, op1=nl.add, operand1=lane_starts)
    return rows


def fold(reduction: Reduction, piece: Piece, tables: list[Table], accumulate: bool) -> None:
    """Sum the tables' lanes into the piece's partial sums, or on top of them."""
    planes = piece.planes
    for stretch in spread(reduction.bins, FOLD_ELEMENTS // (tables[0].lanes * planes)):
        first, partitions, width = stretch
        pattern = [[width, partitions], [reduction.bins, planes], [1, width]]
        partial = reduction.partials.ap(pattern, piece.offset + first)
        running = tile((partitions, planes, width), nl.float32)
        if accumulate:
            nisa.dma_copy(dst=running, src=partial)
        for number in range(len(tables)):
            terms = load_lanes(tables[number], first, partitions, width)
            reduce_last_axis(running, terms, accumulate or number > 0)
        nisa.dma_copy(dst=partial, src=running)


def load_lanes(table: Table, first: int, partitions: int, width: int) -> Any:
    """(partitions, planes, width, lanes): a view of bins loaded in the table's own order."""
    planes, lanes = table.cells.shape[1], table.lanes
    bin_step, run = table.bin_step * planes, width * planes
    cells = tile((partitions, lanes, run), table.cells.dtype)
    lane_step = run if table.inner else table.lane_step * planes
    pattern = [[width * bin_step, partitions], [lane_step, lanes], [1, run]]
    nisa.dma_copy(dst=cells, src=table.cells.ap(pattern, first * bin_step))
    by_lane = [planes if table.inner else run, lanes]
    return cells.ap([[lanes * run, partitions], [1, planes], [bin_step, width], by_lane])
