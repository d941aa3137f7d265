"""Tiles a problem for the kernels that scatter by DMA into tables in HBM."""

from __future__ import annotations

import math
from dataclasses import replace

from workbench.core.platform.targets import PARTITIONS
from workbench.kernels.segment_sum.rows import AHEAD, FILL_WIDTH, WAITING, WIDEST, sorted_kernel
from workbench.kernels.segment_sum.scatter import (
    FOLD_ELEMENTS,
    ZEROS,
    batched_kernel,
    scatter_set_kernel,
)
from workbench.kernels.segment_sum.shared import BANK
from workbench.operations.segment_sum.configs import (
    FLOAT32_WHOLE,
    Batched,
    Config,
    OneHot,
    Problem,
    Sorted,
)
from workbench.operations.segment_sum.plans.parts import (
    DoesNotFitError,
    EngineWork,
    Plan,
    ceil_div,
    even_share,
    require,
    split_into_parts,
    staging_bytes,
)

MAX_TABLE_BYTES = 2**30  # alive at once on a core
DENSE_BYTES = 2**24  # how much of a dense one-hot to fill before summing it
STAGING_BYTES = 65536  # of an SBUF partition, for points that wait to be scattered
MAX_COLUMNS = 128


def plan_batched(config: Batched, problem: Problem) -> Plan:
    target, batches = problem.target, config.num_batches or 1
    lanes, tables = min(batches, PARTITIONS), ceil_div(batches, PARTITIONS)
    cell_bytes = 4
    rows = _rows_per_pass(config, problem, lanes, batches, cell_bytes)
    rows = even_share(problem.rows, min(rows, STAGING_BYTES // tables // _column_bytes(problem, 1)))
    depth = rows * problem.planes
    parts, points = split_into_parts(problem, batches)
    steps = points // batches
    columns = even_share(
        steps, min(MAX_COLUMNS, STAGING_BYTES // tables // _column_bytes(problem, rows))
    )

    scatter = _scatter(problem, lanes, depth * cell_bytes, 1 / target.dma_accumulate_share)
    loading = EngineWork(target)
    runs, run = (1, columns) if config.contiguous else (columns, 1)
    loading.dma(1, runs * (1 + rows), run * 4, lanes, strided=True, prebuilt=config.contiguous)
    loading.elementwise(6, columns)
    piece = EngineWork(target)
    piece.then(_clear(problem, lanes, depth, cell_bytes), tables)
    piece.then(loading, tables * (1 if config.contiguous else steps / columns))
    # The adds into one table form a chain, and those into different tables overlap.
    piece.elapsed_ns += steps * max(scatter.in_series_ns(), tables * scatter.dma_ns)
    piece.add(scatter, steps * tables)
    piece.then(_fold(problem, lanes, depth, cell_bytes, config.batches_inner), tables)

    options = rows, columns, batches, config.batches_inner, config.contiguous
    work = _in_passes(piece, parts * ceil_div(problem.rows, rows))
    return Plan(config, problem, batched_kernel, options, parts, points, problem.bins, work)


def plan_scatter_set(config: OneHot, problem: Problem) -> Plan:
    cell_bytes = problem.plane_bytes
    rows = _rows_per_pass(config, problem, PARTITIONS, PARTITIONS, cell_bytes)
    depth = rows * problem.planes
    parts, points = split_into_parts(problem, PARTITIONS)
    table_bytes = (problem.bins + 1) * PARTITIONS * depth * cell_bytes
    most = min(
        MAX_COLUMNS, DENSE_BYTES // table_bytes, STAGING_BYTES // _column_bytes(problem, rows)
    )
    columns = even_share(points // PARTITIONS, most)

    piece, loading = EngineWork(problem.target), EngineWork(problem.target)
    loading.load(problem, rows, columns)
    piece.then(loading)
    for stage in (
        _clear(problem, PARTITIONS, depth, cell_bytes),
        _scatter(problem, PARTITIONS, depth * cell_bytes, 1),
        _fold(problem, PARTITIONS, depth, cell_bytes, config.points_inner),
    ):
        piece.then(stage, points // PARTITIONS)
    options = rows, columns, config.points_inner
    work = _in_passes(piece, parts * ceil_div(problem.rows, rows))
    return Plan(config, problem, scatter_set_kernel, options, parts, points, problem.bins, work)


def _rows_per_pass(
    config: Config, problem: Problem, lanes: int, copies: int, cell_bytes: int
) -> int:
    """Refuses tables that are too large even for a single row."""
    advice = "Use fewer batches" if isinstance(config, Batched) else "Use another method"
    row_bytes = (problem.bins + 1) * copies * problem.planes * cell_bytes
    require(config, "rows in a table", (problem.bins + 1) * lanes, FLOAT32_WHOLE, advice)
    require(config, "bytes of tables in HBM", row_bytes, MAX_TABLE_BYTES, advice)
    foldable = FOLD_ELEMENTS // (max(lanes, 8) * problem.planes)
    return even_share(problem.rows, min(foldable, MAX_TABLE_BYTES // row_bytes))


def _column_bytes(problem: Problem, rows: int) -> int:
    for_bins, per_row = staging_bytes(problem)
    return for_bins + 2 * rows * per_row


def _in_passes(piece: EngineWork, passes: int) -> EngineWork:
    work = EngineWork(piece.target, elapsed_ns=passes * piece.elapsed_ns)
    work.add(piece, passes)
    return work


def _clear(problem: Problem, lanes: int, depth: int, cell_bytes: int) -> EngineWork:
    elements = (problem.bins + 1) * lanes * depth / PARTITIONS
    clear = EngineWork(problem.target)
    clear.dma(1 + elements // ZEROS, 1, min(elements, ZEROS) * cell_bytes)
    return clear


def _scatter(problem: Problem, lanes: int, point_bytes: int, slowdown: float) -> EngineWork:
    target, scatter = problem.target, EngineWork(problem.target)
    scatter.dma(1, slowdown, point_bytes, lanes, strided=True)
    scatter.dma_ns += lanes * (target.swdge_index_ns - (slowdown - 1) * target.swdge_descriptor_ns)
    return scatter


def _fold(problem: Problem, lanes: int, depth: int, cell_bytes: int, inner: bool) -> EngineWork:
    width = min(FOLD_ELEMENTS // (lanes * depth), ceil_div(problem.bins, PARTITIONS))
    tiles, partitions = ceil_div(problem.bins, PARTITIONS * width), min(problem.bins, PARTITIONS)
    runs = 1 if inner else lanes
    elements = width * lanes * depth
    tile = EngineWork(problem.target)
    tile.dma(1, runs, elements / runs * cell_bytes, partitions, strided=runs > 1)
    lane_bytes = depth * cell_bytes * (1 if inner else width)
    tile.vector(1, elements * (2 if lane_bytes > problem.target.fast_stride_bytes else 1))
    tile.dma(1, depth, 4 * width, partitions, strided=depth > 1)
    fold = EngineWork(problem.target, latency_ns=tile.in_series_ns() - tile.busiest()[0])
    fold.add(tile, tiles)
    fold.latency_ns -= min(fold.vector_ns, fold.dma_ns)  # the tiles' loads and sums overlap
    return fold


MAX_BINS = 2**23 - 1  # float32 must hold a bin and a half


def plan_sorted(config: Sorted, problem: Problem) -> Plan:
    if obstacle := _obstacle(problem):
        raise DoesNotFitError(f"{config} does not fit: it {obstacle}")
    require(config, "bins", problem.bins, MAX_BINS)
    target = problem.target
    points = ceil_div(problem.points_per_core, PARTITIONS) * PARTITIONS
    tiles = min(config.group_size // problem.cores, points) // PARTITIONS
    groups = points / (PARTITIONS * tiles)
    if groups > 1:  # each group adds to the sums in HBM, which must not round in between
        problem = replace(problem, accumulator="float32")

    fill = EngineWork(target)
    cells = problem.bins * problem.rows / (problem.cores * PARTITIONS)
    fills = ceil_div(math.ceil(cells), FILL_WIDTH)
    fill.dma(fills, 1, min(cells, FILL_WIDTH) * problem.sum_bytes, prebuilt=True)
    sort = _sort(problem, tiles)
    first, later = (_column(problem, adds) for adds in (problem.has_initial, True))
    work = EngineWork(target)
    for stage, times in ((fill, 1), (sort, groups), (first, tiles), (later, tiles * (groups - 1))):
        work.add(stage, times)
    # A group is sorted while the result is filled, or while the last columns before it are written.
    exposed_ns = max(sort.elapsed_ns - AHEAD * later.elapsed_ns, 0.0)
    work.elapsed_ns = max(fill.dma_ns, sort.elapsed_ns) + tiles * first.elapsed_ns
    work.elapsed_ns += (groups - 1) * max(
        exposed_ns + tiles * later.elapsed_ns, sort.elapsed_ns + tiles * later.vector_ns
    )
    options = problem.bins, config.group_size, problem.accumulator
    return Plan(config, problem, sorted_kernel, options, 1, points, problem.bins, work)


def _obstacle(problem: Problem) -> str:
    if problem.encoding != "plain" or not problem.points_first:
        return "takes rows of floats whose points come first, as with axis=0"
    if problem.windowed or problem.shards > 1:
        return "takes no subset and no shards"
    if problem.may_overflow:
        return "takes no inf or NaN, nor values whose sum could overflow"
    return ""


def _sort(problem: Problem, own_tiles: int) -> EngineWork:
    target, tiles = problem.target, own_tiles * problem.cores
    sort, comparisons = EngineWork(target), own_tiles * tiles * PARTITIONS
    sort.elementwise(2 * tiles + 4 * own_tiles + 30, PARTITIONS)
    sort.elementwise(3, tiles * own_tiles, 2)
    sort.matmul(2 * tiles, PARTITIONS, PARTITIONS, 4)
    shared_ns = comparisons / (target.vector_ghz + target.scalar_ghz)
    sort.vector(own_tiles, shared_ns * target.vector_ghz / own_tiles)
    sort.elapsed_ns = sort.vector_ns + (2 + problem.cores) * target.dma_latency_ns
    return sort


def _column(problem: Problem, adds: bool) -> EngineWork:
    """128 points. Their writes form a chain, as each waits for the one before."""
    target, column = problem.target, EngineWork(problem.target)
    issue_ns = target.swdge_ns + PARTITIONS * (target.swdge_descriptor_ns + target.swdge_index_ns)
    for left in range(0, problem.rows, WIDEST):
        width = min(WIDEST, problem.rows - left)
        read, write, sums = EngineWork(target), EngineWork(target), EngineWork(target)
        read.dma(1, 1, width * problem.value_bytes, strided=True, prebuilt=True)
        write.dma(1, 1, width * 4, strided=True, prebuilt=True)
        banks = ceil_div(width, BANK)
        for itemsize in (problem.mask_bytes, 4):
            sums.matmul(banks, PARTITIONS, width // banks, itemsize)
        sums.scalar(banks, width / banks)
        sums.elementwise(3, PARTITIONS)
        sums.elementwise(2 * adds, width, 2)
        step_ns = issue_ns + write.dma_ns + target.dma_latency_ns - target.swdge_ns
        if adds:
            alone_ns = max(issue_ns, write.dma_ns)
            step_ns += alone_ns + (step_ns - alone_ns) / min(8, WAITING // width)
        busy_ns = max(
            sums.tensor_ns / target.throttled_share, read.dma_ns + (1 + adds) * write.dma_ns
        )
        column.elapsed_ns += max(step_ns, busy_ns)
        for stage, times in ((read, 1), (write, 1 + adds), (sums, 1)):
            column.add(stage, times)
    return column
