"""What a DMA costs: generating its descriptors, then moving its bytes."""

from __future__ import annotations

from typing import NamedTuple

from workbench.analysis.timing.tasks import (
    FIRST_DMA_ENGINE,
    GPSIMD,
    GPSIMD_DMA,
    SCALAR_DGE,
    SYNC,
    SYNC_DGE,
    Task,
)
from workbench.core.platform.targets import PARTITIONS, Target
from workbench.core.trace import ON_CHIP, Buffer, Instruction, Region


class Transfer(NamedTuple):
    """A DMA as its engines see it: one descriptor for each run that is contiguous on both sides."""

    descriptors: int
    descriptor_bytes: float
    first_engine: int
    engines: int
    busiest_share: float  # of the descriptors, on the engine that has most
    strided: bool  # whether the runs lie apart in HBM
    indices: int
    turned: bool = False  # whether a plain copy spreads each run of HBM over the partitions


def dma_tasks(instruction: Instruction, target: Target) -> tuple[Task, Task]:
    transfer = describe(instruction, target)
    if instruction.dma_engine == "gpsimd_dma":
        move_ns = instruction.writes[0].nbytes / target.gpsimd_dma_bytes_per_ns
        trigger = Task("dma issue", GPSIMD, target.static_dma_ns)
        return trigger, Task("dma", GPSIMD_DMA, move_ns, _completion_ns(target))
    passes = len(sources(instruction)) if instruction.traits.combines else 1
    if passes == 2 and accumulates(instruction):
        passes = 1
    move_ns = _move_ns(transfer, target) * passes / _throughput_share(instruction, target)
    if transfer.turned:
        move_ns = instruction.writes[0].size * transfer.busiest_share * target.dma_element_ns
    engines = ((1 << transfer.engines) - 1) * (FIRST_DMA_ENGINE << transfer.first_engine)
    result_ns = _completion_ns(target) + instruction.waits * target.dma_latency_ns
    if instruction.writes[0].indirect == "vector":
        result_ns += target.scatter_ns
    hbm_ns = sum(hbm_bytes(instruction)) / target.hbm_bytes_per_ns
    is_rare = bool(instruction.traits.transposes or transfer.turned or transfer.indices)
    move = Task("dma", engines, move_ns, result_ns, hbm_ns=hbm_ns, is_rare=is_rare)
    return _issue(instruction, transfer, target), move


def sbuf_spill_task(tile: Buffer, share: float, target: Target) -> Task:
    """Moving a share of a tile between SBUF and HBM, with descriptors that the compiler built."""
    engines = ((1 << target.dma_engines) - 1) * FIRST_DMA_ENGINE
    move_ns = share * tile.nbytes / target.dma_gb_per_s
    return Task("dma", engines, max(move_ns, target.static_dma_ns), _completion_ns(target))


def sources(instruction: Instruction) -> tuple[Region, ...]:
    """What a DMA moves, without the tiles that hold its indices."""
    if not instruction.traits.combines:
        return instruction.reads[:1]
    if any(region.indirect for region in instruction.regions):
        return instruction.reads[:2]
    return instruction.reads


def accumulates(instruction: Instruction) -> bool:
    result = instruction.writes[0]
    return instruction.traits.combines and any(
        source.buffer is result.buffer and source.offset == result.offset
        for source in sources(instruction)
    )


def hbm_bytes(instruction: Instruction) -> tuple[int, int]:
    """Bytes read from HBM and written to it."""
    if instruction.engine not in ("dma", "collective"):
        return 0, 0
    return (
        sum(r.nbytes for r in instruction.reads if r.buffer.space not in ON_CHIP),
        sum(r.nbytes for r in instruction.writes if r.buffer.space not in ON_CHIP),
    )


def describe(instruction: Instruction, target: Target) -> Transfer:
    sides = (*sources(instruction), instruction.writes[0])
    elements = max(sides[-1].size, 1)
    # A transpose reads whole rows; the crossbar, not the descriptors, spreads them out.
    runs = [_run(side) for side in (sides[:1] if instruction.traits.transposes else sides)]
    run = max(min(runs), 1)
    descriptors = -(-elements // run)
    descriptor_bytes = run * max(side.itemsize for side in sides)
    strided = any(map(_has_gaps_in_hbm, sides))
    indices = max((s.shape[0] for s in sides if s.indirect == "vector"), default=0)
    tiles = [side for side in sides if side.buffer.space in ON_CHIP]
    if not tiles:
        engines = target.dma_engines
        return Transfer(descriptors, descriptor_bytes, 0, engines, 1 / engines, strided, indices)
    tile = tiles[-1]
    served = PARTITIONS // target.dma_engines
    partitions = max(tile.shape[0], 1)
    first = tile.first_partition + (tile.buffer.address[0] if tile.buffer.address else 0)
    step = max(tile.strides[0] * tile.itemsize // max(tile.buffer.row_bytes, 1), 1)
    first_engine = min(max(first, 0) // served, target.dma_engines - 1)
    last_engine = min((first + (partitions - 1) * step) // served, target.dma_engines - 1)
    engines = max(last_engine - first_engine, 0) + 1
    share = min(partitions, -(-served // step)) / partitions
    in_hbm = [side for side in sides if side.buffer.space not in ON_CHIP and not side.indirect]
    if run == 1 < tile.free_size and any(side.strides[0] == 1 for side in in_hbm):
        row_bytes = tile.free_size * descriptor_bytes
        return Transfer(partitions, row_bytes, first_engine, engines, share, False, 0, turned=True)
    return Transfer(descriptors, descriptor_bytes, first_engine, engines, share, strided, indices)


def _has_gaps_in_hbm(region: Region) -> bool:
    if region.buffer.space in ON_CHIP:
        return False
    low, high = region.span()
    return region.indirect == "vector" or high - low > region.size


def _run(region: Region) -> int:
    """Elements in each contiguous piece. A piece ends with its partition or its indexed row."""
    first_axis = 1 if region.buffer.space in ON_CHIP or region.indirect == "vector" else 0
    run = 1
    for axis in reversed(range(first_axis, len(region.shape))):
        if region.shape[axis] > 1 and region.strides[axis] != run:
            break
        run *= region.shape[axis]
    return run


def _move_ns(transfer: Transfer, target: Target) -> float:
    each = max(target.dma_descriptor_ns, transfer.descriptor_bytes / target.dma_bytes_per_ns)
    if transfer.strided and transfer.descriptor_bytes < target.dma_saturating_bytes:
        slow_bytes = min(transfer.descriptor_bytes, target.dma_efficient_bytes)
        each = max(each, slow_bytes / target.dma_strided_bytes_per_ns)
    return each * transfer.descriptors * transfer.busiest_share


def _throughput_share(instruction: Instruction, target: Target) -> float:
    if instruction.traits.transposes:
        source = instruction.reads[0]
        if source.itemsize == 4:
            return target.dma_wide_transpose_share
        within_sbuf = source.buffer.space in ON_CHIP
        return target.dma_sbuf_transpose_share if within_sbuf else target.dma_transpose_share
    return target.dma_accumulate_share if accumulates(instruction) else 1.0


def _issue(instruction: Instruction, transfer: Transfer, target: Target) -> Task:
    mode = instruction.dge_mode
    static = mode == "none" or (mode == "unknown" and target.static_dmas)
    if static and not transfer.indices:
        return Task("dma issue", SYNC, target.static_dma_ns)
    if mode == "hwdge" and not transfer.indices:
        by_scalar = instruction.trigger == "scalar"
        return Task("dma issue", SCALAR_DGE if by_scalar else SYNC_DGE, target.hwdge_ns)
    # AWS's profiles of kernels that leave the choice to the compiler show GpSimd at this work.
    descriptors_ns = transfer.descriptors * target.swdge_descriptor_ns
    indices_ns = transfer.indices * target.swdge_index_ns
    return Task("dma issue", GPSIMD, target.swdge_ns + descriptors_ns + indices_ns)


def _completion_ns(target: Target) -> float:
    return target.dma_latency_ns - target.swdge_ns
