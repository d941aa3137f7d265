"""Costs a problem for the kernel that sorts its points."""

from __future__ import annotations

import math
from dataclasses import replace

from workbench.core.platform.targets import PARTITIONS
from workbench.kernels.segment_sum.points import BANK
from workbench.kernels.segment_sum.rows import AHEAD, FILL_WIDTH, WAITING, WIDEST, sorted_kernel
from workbench.operations.segment_sum.configs import Sorted
from workbench.operations.segment_sum.plans.engine_work import EngineWork
from workbench.operations.segment_sum.plans.parts import DoesNotFitError, Plan, ceil_div, require
from workbench.operations.segment_sum.problem import Problem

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
