"""Tiles a problem for each strategy, and turns a method into the cheapest plan that fits."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from workbench.core.platform.targets import PARTITIONS
from workbench.kernels.segment_sum.rows import WAITING, WIDEST
from workbench.kernels.segment_sum.scatter import FOLD_ELEMENTS
from workbench.kernels.segment_sum.shared import BANK
from workbench.operations.segment_sum.configs import (
    FLOAT32_WHOLE,
    MAX_GROUP,
    MAX_RADIX,
    MAX_WINDOW,
    Auto,
    AutoBatched,
    AutoBlocked,
    AutoOneHot,
    AutoSorted,
    Batched,
    Blocked,
    Config,
    Method,
    OneHot,
    Presorted,
    Sorted,
)
from workbench.operations.segment_sum.plan import DoesNotFitError, Plan, Work, ceil_div, require
from workbench.operations.segment_sum.request import Problem

MOST_AUTOMATIC_BATCHES = 1024  # by then GpSimd, which issues every scatter, is never idle
MOST_COLUMNS = 2048
TIE = 1.03  # plans this close in time count as equally fast
PSUM_ELEMENTS = 4096  # the most that one operand may read from PSUM
FEW_POINTS = 4096  # with more, grouping repays its trip through HBM
RESERVE = 8192  # SBUF bytes for constants, and for the sums on their way out
MAX_TABLE_BYTES = 2**30  # alive at once on a core
DENSE_BYTES = 2**24  # how much of a dense one-hot to fill before summing it
STAGING_BYTES = 65536  # of an SBUF partition, for points that wait to be scattered
MAX_COLUMNS = 128
MAX_BINS = 2**23 - 1  # float32 must hold a bin and a half


def families(problem: Problem) -> list[Method]:
    if problem.op != "sum":
        return [AutoOneHot(), AutoSorted()]
    return [AutoBlocked(), AutoOneHot(), AutoBatched(), AutoSorted()]


def choose(method: Method, problem: Problem) -> Plan:
    """The fastest, or one nearly as fast that is much shorter to compile and to emulate."""
    plans, refusal = [], None
    for config in _candidates(method, problem):
        try:
            plans.append(_plan(config, problem))
        except DoesNotFitError as error:
            refusal = refusal or error
    if not plans:
        tried = "" if isinstance(method, Config) else f"nothing that {method} tries fits. For one, "
        raise DoesNotFitError(f"{tried}{refusal}")
    fastest = min(plan.rough_ns for plan in plans)
    near = [plan for plan in plans if plan.rough_ns <= TIE * fastest]
    return min(near, key=lambda plan: plan.rough_ns + plan.instructions / problem.cores)


def _plan(config: Config, problem: Problem) -> Plan:
    if obstacle := _obstacle(config, problem):
        raise DoesNotFitError(f"{config} does not fit: it {obstacle}")
    if isinstance(config, Blocked):
        return plan_blocked(config, problem)
    if isinstance(config, Sorted):
        return plan_sorted(config, problem)
    if isinstance(config, Presorted):
        return plan_presorted(config, problem)
    if isinstance(config, Batched) or config.method == "scatter_set":
        return plan_scatter(config, problem)
    return plan_one_hot(config, problem)


def _obstacle(config: Config, problem: Problem) -> str:
    selects = isinstance(config, OneHot) and config.method == "select"
    if selects != (problem.op != "sum") and not isinstance(config, Sorted):
        return "takes only a maximum or a minimum" if selects else "takes only a sum or a mean"
    if isinstance(config, Presorted) and not problem.presorted:
        return "needs indices_are_sorted=True"
    if isinstance(config, Sorted | Presorted):
        if problem.encoding != "plain" or not problem.points_first:
            return "takes rows of floats whose points come first, as with axis=0"
        if problem.shards > 1:
            return "takes no shards"
    return ""


def _candidates(method: Method, problem: Problem) -> Iterator[Config]:
    """The likeliest to fit is first, as its refusal is reported. `Blocked` beats "multiply"."""
    if isinstance(method, Auto):
        for family in families(problem):
            yield from (c for c in _candidates(family, problem) if c != OneHot("multiply"))
    elif isinstance(method, AutoBatched):
        most = min(problem.points_per_core // method.min_batch_size, MOST_AUTOMATIC_BATCHES)
        for batches in _powers_of_two(1, max(most, 1)):
            yield Batched(batches if batches > 1 else None, contiguous=True)
    elif isinstance(method, AutoOneHot):
        yield OneHot("matmul", points_inner=False) if problem.op == "sum" else OneHot("select")
        yield OneHot("multiply")
    elif isinstance(method, AutoBlocked):
        whole = ceil_div(problem.points_per_core, PARTITIONS)
        for columns in _powers_of_two(min(whole, 8), min(2 * whole - 1, MOST_COLUMNS)):
            yield from _candidates(Blocked(PARTITIONS * columns), problem)
            if 64 <= columns < whole // 2:  # SBUF may hold half as much again, but not twice
                yield from _candidates(Blocked(PARTITIONS * columns * 3 // 2), problem)
    elif isinstance(method, AutoSorted):
        yield from map(Sorted, _powers_of_two(2 * PARTITIONS, MAX_GROUP))
        blocks, windows = (128, 256, 384, 512, 1024, 2048), _powers_of_two(PARTITIONS, MAX_WINDOW)
        yield from (Presorted(*sizes) for sizes in product(blocks, windows))
    elif isinstance(method, Blocked):
        radixes = _powers_of_two(1, min(problem.bins, method.radix or MAX_RADIX))
        if method.radix:  # one above the number of bins would only add padding
            del radixes[:-1]
        radixes.sort(key=lambda radix: radix * problem.planes + problem.bins / radix)
        yield from (replace(method, radix=radix) for radix in radixes)
    else:
        yield method


def _powers_of_two(least: int, most: int) -> list[int]:
    return [1 << exponent for exponent in range(most.bit_length()) if 1 << exponent >= least]


def split_into_parts(problem: Problem, unit: int, at_least: int = 1) -> tuple[int, int]:
    """Parts on each core, and points in each: a multiple of `unit` that float32 sums exactly."""
    parts = at_least
    if problem.largest_term:
        most = FLOAT32_WHOLE // problem.largest_term // unit * unit
        parts = max(parts, ceil_div(problem.points_per_core, most))
    return parts, ceil_div(problem.points_per_core, parts * unit) * unit


def even_share(total: int, most: int) -> int:
    """The smallest share that covers `total` in as few steps as `most` would."""
    return ceil_div(total, ceil_div(total, max(1, most)))


def staging_bytes(problem: Problem) -> tuple[int, int]:
    """SBUF bytes for each column of points before any one-hot: for its bins, and for each row."""
    bins = problem.index_bytes + 4 * bool(problem.sources) + 8
    planes = problem.planes * problem.plane_bytes
    if problem.points_first and not problem.largest_term:
        planes += problem.value_bytes
    return bins, planes if problem.encoding == "plain" else planes + problem.value_bytes + 1


def plan_blocked(config: Blocked, problem: Problem) -> Plan:
    """As many rows at a time as PSUM and SBUF allow. `config.radix` has been chosen by now."""
    assert config.radix is not None
    problem, target, radix = problem.for_products(), problem.target, config.radix
    highs, columns = ceil_div(problem.bins, radix), config.block_size // PARTITIONS
    require(config, "PSUM banks", ceil_div(highs, PARTITIONS), target.psum_banks, "Raise radix")
    require(config, "matmul columns", radix * problem.planes, MAX_RADIX, "Lower radix")
    fixed, per_row = staging_bytes(problem)
    fixed, room = fixed + highs * problem.mask_bytes, target.sbuf_usable_bytes
    if radix > 1:
        fixed, per_row = fixed + 2 * radix, per_row + radix * problem.planes * problem.plane_bytes
    what = f"bytes of each SBUF partition on {target.name}"
    require(config, what, RESERVE + columns * (fixed + per_row), room, "Lower block_size")
    in_sbuf = ((room - RESERVE) // columns - fixed) // per_row
    rows = even_share(problem.rows, min(in_sbuf, BANK // (radix * problem.planes)))
    depth = rows * problem.planes
    widest = min(PARTITIONS // highs, BANK // (depth * radix))
    if problem.groups * problem.points_per_core <= FEW_POINTS:
        widest = 1
    group = min(1 << max(widest.bit_length() - 1, 0), columns & -columns)  # it divides the block
    parts, points = split_into_parts(problem, PARTITIONS * group, config.num_blocks)
    columns = even_share(points // (PARTITIONS * group), columns // group) * group

    passes = problem.groups * parts * ceil_div(problem.rows, rows)
    block, store = Work(problem, passes * ceil_div(points, PARTITIONS * columns)), Work(problem)
    block.load(rows, columns)
    choices = _compare_digits(block, columns, highs, radix, depth)
    banks, steps = ceil_div(highs * group, PARTITIONS), columns // group
    block.matmul(banks * steps, highs * group // banks, depth * radix * group, steps)
    if 2 * columns * (fixed + rows * per_row) > room:  # the next block cannot start meanwhile
        block.least_ns = block.once_ns
    runs = depth * min(highs / 8, 1) * (1.5 if radix > 1 else 0.25)  # with 1, it is a transpose
    for stage, count in ((store, banks), (block, banks * (passes - 1) / block.times)):
        stage.vector(count * (1 + (group > 1)), depth * radix * group, 2)
        stage.dma(count, runs, 4 * radix, 1)
        stage.dma(2 * count * (group > 1), 1, 4 * depth * radix * group, 1)
    options = "blocked", rows, columns, (radix.bit_length() - 1, group, *choices)
    stages = [block, store, *[Work(problem)] * (2 * (group > 1))]  # the waits for that trip
    return Plan(config, problem, options, parts, points, highs * radix, stages)


def _compare_digits(
    block: Work, columns: int, highs: int, radix: int, depth: int
) -> tuple[int, bool, bool]:
    """Count the comparisons, and choose the last three options of the kernel's `Digits`."""
    target, elements, counts = block.target, depth * columns, block.problem.encoding == "count"
    digit = Work(block.problem)
    digit.vector(1, columns)
    digit.scalar(1, columns)
    broadcast_ns = 2 * columns / target.vector_sbuf_ports / target.vector_ghz
    narrow, in_psum = broadcast_ns < digit.busy_ns["Vector"], False
    block.vector(2 * (radix > 1), columns)
    if radix > 1 and counts:
        block.vector(*((1, radix * columns, 2) if narrow else (radix, columns, 1)))
    elif radix > 1:
        banks = ceil_div(highs, PARTITIONS) + ceil_div(columns, BANK)
        later = target.vector_psum_start_cycles - target.vector_start_cycles
        fits = banks <= target.psum_banks and later < elements <= PSUM_ELEMENTS
        in_psum = fits and target.vector_sbuf_ports == 1
        block.vector(radix + in_psum, later + elements if in_psum else 2 * elements)
    # Scalar takes as many of the high digit's values as leave the busier engine least to do.
    scalar_ns = digit.busy_ns["Scalar"] + columns / target.scalar_ghz
    vector_ns = min(digit.busy_ns["Vector"], broadcast_ns)
    start_ns = (target.scalar_start_cycles + target.scalar_result_cycles) / target.scalar_ghz
    alone_ns = block.busy_ns["Vector"] + (highs + 1) * vector_ns - start_ns
    on_scalar = min(highs, max(0, int(alone_ns / (vector_ns + scalar_ns))))
    if narrow:
        block.vector(on_scalar < highs, (highs - on_scalar) * columns, 2)
    else:
        block.vector(highs - on_scalar, columns)
    block.scalar(on_scalar, columns)
    block.scalar(on_scalar > 0, on_scalar * columns)
    return on_scalar, narrow, in_psum


def plan_one_hot(config: OneHot, problem: Problem) -> Plan:
    method, target = config.method, problem.target
    problem = problem if method == "select" else problem.for_products()
    rows = even_share(problem.rows, (16 if method == "select" else PARTITIONS) // problem.planes)
    depth = rows * problem.planes
    bins = even_share(problem.bins, BANK if method == "matmul" else BANK // depth)
    parts, points = split_into_parts(problem, PARTITIONS)
    bin_bytes = {"matmul": problem.mask_bytes, "multiply": 2 + depth * problem.plane_bytes}
    for_bins, per_row = staging_bytes(problem)
    column_bytes = for_bins + rows * per_row + bins * bin_bytes.get(method, 0)
    # A third of SBUF, so that one block loads while another is compared and a third is summed.
    columns = even_share(points // PARTITIONS, target.sbuf_usable_bytes // 3 // column_bytes)

    passes = problem.groups * parts * ceil_div(problem.rows, rows) * ceil_div(problem.bins, bins)
    block, store = Work(problem, passes * ceil_div(points, PARTITIONS * columns)), Work(problem, 2)
    block.load(rows, columns)
    block.vector(method != "select", bins * columns, 2)
    if method == "matmul":
        block.matmul(columns, depth, bins, columns if config.points_inner else 1)
    elif method == "multiply":
        block.vector(2, depth * bins * columns, 2)
    else:
        block.scalar(bins, columns)
        block.vector(bins * rows, target.min_cycles * target.vector_sbuf_ports + 2 * columns)
    for stage, count in ((store, 0.5), (block, (passes - 1) / block.times)):
        stage.vector(count, bins if method == "matmul" else depth * bins, 2)
        stage.dma(count, 1, 4 * bins * depth / PARTITIONS, 1)
    options = method, rows, columns, (bins, config.points_inner)
    return Plan(config, problem, options, parts, points, problem.bins, [block, store])


def plan_scatter(config: Batched | OneHot, problem: Problem) -> Plan:
    """`Batched` adds into the same tables again and again. "scatter_set" fills each only once."""
    dense = isinstance(config, OneHot)
    batches = PARTITIONS if isinstance(config, OneHot) else config.num_batches or 1
    lanes, tables = min(batches, PARTITIONS), ceil_div(batches, PARTITIONS)
    cell_bytes = problem.planes * (problem.plane_bytes if dense else 4)
    row_bytes = (problem.bins + 1) * batches * cell_bytes
    advice = "Use another method" if dense else "Use fewer batches"
    require(config, "rows in a table", (problem.bins + 1) * lanes, FLOAT32_WHOLE, advice)
    require(config, "bytes of tables in HBM", row_bytes, MAX_TABLE_BYTES, advice)
    (for_bins, per_row), room = staging_bytes(problem), STAGING_BYTES // tables
    most = min(FOLD_ELEMENTS // (max(lanes, 8) * problem.planes), MAX_TABLE_BYTES // row_bytes)
    rows = even_share(problem.rows, min(most, room // (for_bins + 2 * per_row)))
    parts, points = split_into_parts(problem, batches)
    most = min(MAX_COLUMNS, DENSE_BYTES // (rows * row_bytes)) if dense else MAX_COLUMNS
    columns = even_share(points // batches, min(most, room // (for_bins + 2 * rows * per_row)))

    passes, point_bytes = problem.groups * parts * ceil_div(problem.rows, rows), rows * cell_bytes
    step, target = Work(problem, passes * points / batches), problem.target
    step.dma(tables * bool(problem.sources), 1, rows * problem.value_bytes, lanes)
    moving_ns = step.dma(tables, 1, point_bytes * (1 if dense else 2), lanes)
    step.least_ns = 0 if dense else moving_ns + target.scatter_ns  # adds wait for each other
    table = Work(problem, step.times if dense else passes * tables)  # cleared, and then summed
    cells = (problem.bins + 1) * lanes / PARTITIONS
    table.dma(2, 1, cells * point_bytes, 1)
    table.vector(
        1, cells * rows * problem.planes, 4 if point_bytes > target.fast_stride_bytes else 2
    )
    if isinstance(config, OneHot):
        options = "scatter_set", rows, columns, (batches, config.points_inner, True)
    else:
        options = "batched", rows, columns, (batches, config.batches_inner, config.contiguous)
    return Plan(config, problem, options, parts, points, problem.bins, [step, table])


def plan_sorted(config: Sorted, problem: Problem) -> Plan:
    require(config, "bins", problem.bins, MAX_BINS)
    require(config, "rows of values", problem.sources or problem.points, FLOAT32_WHOLE)
    target, scans = problem.target, problem.op != "sum" or problem.may_overflow
    points = ceil_div(problem.points_per_core, PARTITIONS) * PARTITIONS
    own = min(config.group_size // problem.cores, points) // PARTITIONS
    groups, tiles = points / (PARTITIONS * own), own * problem.cores
    if groups > 1:  # each group adds to the sums in HBM, which must not round in between
        problem = problem.but(accumulator="float32")

    first, sort = Work(problem), Work(problem, 1 + 0.7 * (groups - 1))  # later sorts overlap
    sort.vector(2 * tiles + 4 * own + 30, PARTITIONS)
    sort.vector(3, tiles * own, 2)
    shared = target.vector_sbuf_ports * target.vector_ghz / (target.vector_ghz + target.scalar_ghz)
    sort.vector(own * (not problem.presorted), tiles * PARTITIONS * shared)
    # The first sort is hidden while the result is filled.
    fill_bytes = problem.bins * problem.rows * problem.sum_bytes / problem.cores
    first.dma(1, 1, max(0, fill_bytes - sort.once_ns * problem.core_bytes_per_ns) / PARTITIONS)
    stages, width = [first, sort], even_share(problem.rows, WIDEST)
    for adds, times in ((False, own), (True, own * (groups - 1))):
        stages.append(column := Work(problem, times * ceil_div(problem.rows, width)))
        column.dma(1, 1, width * problem.value_bytes, PARTITIONS)
        moving_ns = column.dma(1 + adds, 1, width * 4, PARTITIONS)
        column.least_ns = moving_ns * (1 + 0.4 * adds) + target.scatter_ns  # reads go in batches
        column.least_ns += scans * 3 * target.dma_latency_ns * (1 - 1 / own)  # the carried row
        column.vector(8 * 3 * scans + 3, width if scans else PARTITIONS, 2)
        column.dma(10 * scans, 1, width * 4)
        column.matmul(2 * (not scans) / target.throttled_share, PARTITIONS, width)
    options = (
        problem.bins,
        config.group_size,
        problem.accumulator,
        problem.op,
        scans,
        problem.presorted,
    )
    return Plan(config, problem, options, 1, points, problem.bins, stages)


def plan_presorted(config: Presorted, problem: Problem) -> Plan:
    """A part is a step. However the points are spread, each window wastes at most one."""
    problem, windows = problem.for_products(), ceil_div(problem.bins, config.window)
    columns, banks = config.block_size // PARTITIONS, config.window // PARTITIONS
    steps = ceil_div(problem.points // config.block_size + windows, problem.cores)
    width = even_share(problem.rows, min(BANK, WAITING // (columns + 2 * banks)) // problem.planes)
    depth, whole = width * problem.planes, width == problem.rows

    step = Work(problem, steps * ceil_div(problem.rows, width))
    if problem.sources:
        step.dma(columns, 1, width * problem.value_bytes, PARTITIONS)
    else:
        step.dma(
            1, 1 if whole else columns, (columns if whole else 1) * width * problem.value_bytes
        )
    step.vector(8 * (problem.planes > 1), columns * width)
    step.vector(columns, config.window)
    step.matmul(columns * banks, PARTITIONS, depth)
    step.vector(3, banks * depth)
    # Each write waits for the one before.
    runs, shares_gpsimd = 1 if whole else banks, bool(problem.sources)
    step.least_ns = step.dma(1, runs, banks / runs * depth * 4, shares_gpsimd)
    shape = windows, config.window, problem.planes, problem.rows
    options, bins = (shape, columns, width, problem.accumulator), windows * config.window
    return Plan(config, problem, options, steps, config.block_size, bins, [Work(problem), step])
