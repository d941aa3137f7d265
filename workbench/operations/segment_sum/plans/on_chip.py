"""Tiles a problem for the one-hot kernels, whose sums stay on chip."""

from __future__ import annotations

from typing import NamedTuple

from workbench.core.platform.targets import PARTITIONS, Target
from workbench.kernels.segment_sum.onehot import FEW, blocked_kernel, matmul_kernel, multiply_kernel
from workbench.kernels.segment_sum.shared import BANK
from workbench.operations.segment_sum.configs import MAX_RADIX, Blocked, OneHot, Problem
from workbench.operations.segment_sum.plans.parts import (
    EngineWork,
    Plan,
    ceil_div,
    cheapest,
    even_share,
    require,
    split_into_parts,
    staging_bytes,
)

PSUM_ELEMENTS = 4096  # the most that one operand may read from PSUM
FEW_POINTS = 2**16  # with more, grouping always repays its trip through HBM
RESERVE = 8192  # SBUF bytes for constants, and for the sums on their way out


class Shape(NamedTuple):
    """One block: `columns` of 128 points against `highs * radix` bins, for `rows` rows."""

    columns: int
    highs: int
    radix: int
    rows: int
    depth: int  # planes of those rows


def plan_blocked(config: Blocked, problem: Problem) -> Plan:
    """`config.radix` has been chosen by now."""
    problem = problem.for_products()
    shape = _fit(config, problem)
    widest = min(PARTITIONS // shape.highs, BANK // (shape.depth * shape.radix))
    # A power of two that divides the block.
    group = min(1 << max(widest.bit_length() - 1, 0), shape.columns & -shape.columns)
    grouped = _plan(config, problem, shape, group)
    if group == 1 or problem.points_per_core > FEW_POINTS:
        return grouped
    return cheapest([grouped, _plan(config, problem, shape, 1)])


def _fit(config: Blocked, problem: Problem) -> Shape:
    """As many rows at a time as PSUM and SBUF allow."""
    assert config.radix is not None
    target, radix = problem.target, config.radix
    highs = ceil_div(problem.bins, radix)
    require(config, "PSUM banks", ceil_div(highs, PARTITIONS), target.psum_banks, "Raise radix")
    require(config, "matmul columns", radix * problem.planes, MAX_RADIX, "Lower radix")
    columns = config.block_size // PARTITIONS
    fixed, per_row = _column_bytes(problem, highs, radix)
    require(
        config,
        f"bytes of each SBUF partition on {target.name}",
        RESERVE + columns * (fixed + per_row),
        target.sbuf_usable_bytes,
        "Lower block_size",
    )
    in_sbuf = ((target.sbuf_usable_bytes - RESERVE) // columns - fixed) // per_row
    rows = even_share(problem.rows, min(in_sbuf, BANK // (radix * problem.planes)))
    return Shape(columns, highs, radix, rows, rows * problem.planes)


def _column_bytes(problem: Problem, highs: int, radix: int) -> tuple[int, int]:
    bins, row = staging_bytes(problem)
    if radix > 1:
        bins, row = bins + 2 * radix, row + radix * problem.planes * problem.plane_bytes
    return bins + highs * problem.mask_bytes, row


def _plan(config: Blocked, problem: Problem, shape: Shape, group: int) -> Plan:
    target = problem.target
    parts, points = split_into_parts(problem, PARTITIONS * group, config.num_blocks)
    shape = shape._replace(columns=min(shape.columns, points // PARTITIONS))
    block = EngineWork(target)
    block.load(problem, shape.rows, shape.columns)
    narrow = _is_narrow(shape.columns, target)
    in_psum = _weigh(block, problem, shape, narrow)
    on_scalar = _match(block, shape, narrow)
    stationary = shape.highs * group
    banks = ceil_div(stationary, PARTITIONS)
    moving = shape.depth * shape.radix * group
    steps = shape.columns // group
    block.matmul(banks * steps, stationary // banks, moving, problem.mask_bytes, steps)

    passes = parts * ceil_div(problem.rows, shape.rows)
    fixed, per_row = _column_bytes(problem, shape.highs, shape.radix)
    two_fit = 2 * shape.columns * (fixed + shape.rows * per_row) <= target.sbuf_usable_bytes
    work = EngineWork(target)
    work.then(block, passes * points / (PARTITIONS * shape.columns), two_fit)
    store = _store(problem, shape, group)
    work.then(store, banks)
    work.beside(store, banks * (passes - 1))
    shift = shape.radix.bit_length() - 1
    options = shape.rows, shape.columns, shift, group, on_scalar, narrow, in_psum
    bins = shape.highs * shape.radix
    return Plan(config, problem, blocked_kernel, options, parts, points, bins, work)


def _is_narrow(columns: int, target: Target) -> bool:
    """Whether comparing with all of a digit's values at once beats an instruction for each."""
    each = EngineWork(target)
    each.elementwise(1, columns)
    return 2 * columns / target.vector_sbuf_ports / target.vector_ghz < each.vector_ns


def _weigh(block: EngineWork, problem: Problem, shape: Shape, narrow: bool) -> bool:
    """Count the work on the low digit, and say whether that digit should be read from PSUM."""
    columns, radix, target = shape.columns, shape.radix, problem.target
    elements, counting = shape.depth * columns, problem.encoding == "count"
    if radix == 1:
        return False
    block.compare(2, columns)
    if narrow and (counting or elements <= FEW):
        block.compare(1, radix * columns, 2)
        block.elementwise(not counting, radix * elements, 2)
        return False
    if counting:
        block.elementwise(radix, columns)
        return False
    banks = ceil_div(shape.highs, PARTITIONS) + ceil_div(columns, BANK)
    in_psum = (
        target.vector_sbuf_ports == 1 and banks <= target.psum_banks and elements <= PSUM_ELEMENTS
    )
    later = target.vector_psum_start_cycles - target.vector_start_cycles
    in_psum = in_psum and later < elements
    if in_psum:
        block.vector(1, later + columns)
        block.vector(radix, later + max(elements, target.min_cycles))
    else:
        block.elementwise(radix, elements, 2)
    return in_psum


def _match(block: EngineWork, shape: Shape, narrow: bool) -> int:
    """Count the work on the high digit, and say how many of its values Scalar should take."""
    columns, highs, target = shape.columns, shape.highs, block.target
    digit = EngineWork(target)
    digit.elementwise(1, columns)
    digit.scalar(1, columns)
    scalar_ns = digit.scalar_ns + columns / target.scalar_ghz
    vector_ns = min(digit.vector_ns, 2 * columns / target.vector_sbuf_ports / target.vector_ghz)
    start_ns = (target.scalar_start_cycles + target.scalar_result_cycles) / target.scalar_ghz
    balance = (block.vector_ns + highs * vector_ns - start_ns) / (vector_ns + scalar_ns)
    # Round to whichever side leaves the busier engine less to do.
    on_scalar = min(highs, max(0, int(balance + vector_ns / (vector_ns + scalar_ns))))
    if narrow:
        block.compare(on_scalar < highs, (highs - on_scalar) * columns, 2)
    else:
        block.compare(highs - on_scalar, columns)
    block.scalar(on_scalar, columns)
    block.scalar(on_scalar > 0, on_scalar * columns)
    return on_scalar


def _store(problem: Problem, shape: Shape, group: int) -> EngineWork:
    width, highs = shape.depth * shape.radix, min(shape.highs, PARTITIONS)
    store = EngineWork(problem.target)
    store.vector(1, width * group)
    if group > 1:
        store.dma(1, 1, 4 * width * group, highs * group)
        store.dma(1, group, 4 * width, highs, strided=True)
        store.vector(1, width * group)
    store.dma(1, shape.depth, 4 * shape.radix, highs, strided=shape.depth > 1)
    return store


MAX_COLUMNS = 512


def plan_one_hot(config: OneHot, problem: Problem) -> Plan:
    problem, by_matmul = problem.for_products(), config.method == "matmul"
    target = problem.target
    rows = even_share(problem.rows, PARTITIONS // problem.planes)
    depth = rows * problem.planes
    bins = even_share(problem.bins, BANK if by_matmul else BANK // depth)
    parts, points = split_into_parts(problem, PARTITIONS)

    bin_bytes = problem.mask_bytes if by_matmul else 2 + depth * problem.plane_bytes
    for_bins, per_row = staging_bytes(problem)
    # A third of SBUF, so that one block loads while another is compared and a third is summed.
    fitting = target.sbuf_usable_bytes // 3 // (for_bins + rows * per_row + bins * bin_bytes)
    columns = even_share(points // PARTITIONS, min(fitting, MAX_COLUMNS))

    block, store = EngineWork(target), EngineWork(target)
    block.load(problem, rows, columns)
    block.compare(1, bins * columns, 2)
    if by_matmul:
        stride = columns if config.points_inner else 1
        block.matmul(columns, depth, bins, problem.mask_bytes, stride)
        store.vector(1, bins)
        store.dma(1, 1, 4 * bins, depth)
    else:
        stride_bytes = bins * problem.plane_bytes
        far_apart = not config.points_inner and stride_bytes > target.fast_stride_bytes
        block.elementwise(1, depth * bins * columns, 2)
        block.vector(1, depth * bins * columns * (2 if far_apart else 1))
        block.elementwise(columns * PARTITIONS < points, depth * bins, 2)
        store.matmul(1, 1, depth * bins, 4)
        store.vector(1, depth * bins)
        store.dma(1, 1, 4 * depth * bins, 1)
    passes = parts * ceil_div(problem.rows, rows) * ceil_div(problem.bins, bins)
    work = EngineWork(target)
    work.then(block, passes * points / (PARTITIONS * columns))
    work.then(store)
    work.beside(store, passes - 1)
    kernel = matmul_kernel if by_matmul else multiply_kernel
    options = rows, columns, bins, config.points_inner
    return Plan(config, problem, kernel, options, parts, points, problem.bins, work)
