"""What each instruction costs on its engine, as the tasks of a schedule."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import replace

from workbench.analysis.timing.tasks import (
    ARRAY_HALF,
    COLLECTIVE,
    FIRST_DMA_ENGINE,
    GPSIMD,
    GPSIMD_DMA,
    PSUM_PORT,
    SBUF_PORT,
    SCALAR,
    SCALAR_DGE,
    SEQUENCERS,
    SYNC,
    SYNC_DGE,
    TENSOR,
    VECTOR,
    Task,
)
from workbench.core.platform.capabilities import PSUM_PRELOAD
from workbench.core.platform.ops import OPS, Rate
from workbench.core.platform.targets import PARTITIONS, Target
from workbench.core.trace import ON_CHIP, Buffer, Instruction, Region, Trace

FLOATS_OF_16_BITS = ("bfloat16", "float16")


def no_cost(instruction: Instruction) -> ValueError:
    return ValueError(
        f"the latency model has no cost for {instruction.op} on the {instruction.engine} engine"
    )


def tensor_task(instruction: Instruction, target: Target) -> Task:
    op = instruction.traits
    if op.kind != "matmul" and not op.transposes:
        raise no_cost(instruction)
    stationary, result = instruction.reads[0], instruction.writes[0]
    passes = matmul_passes(instruction, target)
    moving = instruction.reads[1] if op.kind == "matmul" else stationary
    if _is_widely_strided(moving, target):
        passes = max(passes, 2)
    # One column of the result leaves the array each cycle, however deep the contraction is.
    # The next stationary tile loads meanwhile.
    loading = result.shape[0] * target.stationary_load_cycles
    cycles = max(loading, min(target.min_cycles, result.shape[0]), result.free_size) * passes
    resources = TENSOR | ARRAY_HALF if stationary.shape[0] > PARTITIONS // 2 else TENSOR
    busy_ns = cycles / target.tensor_ghz / target.tensor_sustained_share
    return Task("tensor", resources, busy_ns, target.tensor_result_cycles / target.tensor_ghz)


def matmul_passes(instruction: Instruction, target: Target) -> float:
    """float32 goes through the array in pieces. An operand of ones and zeros has fewer."""
    if instruction.reads[0].dtype != "float32":
        return 1
    if instruction.traits.transposes or instruction.is_transpose:
        return target.float32_transpose_passes
    return target.float32_matmul_passes / (2 if any(instruction.onezero) else 1)


def vector_task(instruction: Instruction, target: Target) -> Task:
    tiles, elements = _streamed(instruction)
    op = instruction.traits
    rate = target.reciprocal_cycles if op.divides else _cycles(instruction, op.rate)
    cycles = elements * rate / _vector_speedup(instruction, tiles, target)
    spaces = {region.buffer.space for region in instruction.regions}
    resources = VECTOR
    if target.vector_blocks_gpsimd and "sbuf" in spaces:
        resources |= SBUF_PORT
    if target.vector_blocks_scalar_on_psum and "psum" in spaces:
        resources |= PSUM_PORT
    ghz = target.vector_ghz
    start = target.vector_psum_start_cycles if "psum" in spaces else target.vector_start_cycles
    busy_ns = (start + _with_overheads(cycles, instruction, tiles, target)) / ghz
    return Task("vector", resources, busy_ns, target.vector_result_cycles / ghz)


def scalar_task(instruction: Instruction, target: Target) -> Task:
    tiles, elements = _streamed(instruction)
    op = instruction.traits
    cycles = elements * _cycles(instruction, op.rate)
    if op.ported_inputs == 1 and all(tile.dtype in FLOATS_OF_16_BITS for tile in tiles):
        cycles /= target.scalar_16_bit_speedup
    on_psum = any(tile.buffer.space == "psum" for tile in tiles)
    resources = SCALAR | PSUM_PORT if on_psum and target.vector_blocks_scalar_on_psum else SCALAR
    start = target.scalar_psum_start_cycles if on_psum else target.scalar_start_cycles
    ghz = target.scalar_ghz
    cycles = start + _with_overheads(cycles, instruction, tiles, target)
    return Task("scalar", resources, cycles / ghz, target.scalar_result_cycles / ghz)


def gpsimd_task(instruction: Instruction, target: Target) -> Task:
    op = instruction.traits
    elements = instruction.writes[0].free_size if op.gathers else _streamed(instruction)[1]
    cycles = target.gpsimd_start_cycles + elements * _cycles(instruction, op.gpsimd_rate)
    if op.sorts_results:
        cycles += instruction.writes[0].free_size
    return Task("gpsimd", GPSIMD | SBUF_PORT, cycles / target.gpsimd_ghz)


def psum_spill_task(tile: Buffer, share: float, target: Target) -> Task:
    """Copying a share of a tile between PSUM and SBUF."""
    elements = share * math.prod(tile.shape[1:])
    cycles = target.vector_psum_start_cycles + max(target.min_cycles, elements)
    return Task("vector", VECTOR, cycles / target.vector_ghz)


def psum_restore_task(tile: Buffer, share: float, target: Target) -> Task:
    """Bringing sums back for a matmul to add to, which mostly takes a matmul by the identity."""
    if PSUM_PRELOAD.on(target):
        return psum_spill_task(tile, share, target)
    cycles = share * math.prod(tile.shape[1:]) * target.float32_matmul_passes
    return Task("tensor", TENSOR | ARRAY_HALF, cycles / target.tensor_ghz)


def matmul_flops(instruction: Instruction) -> int:
    """Multiplications and additions of a matmul. A transpose does no useful ones."""
    op = instruction.traits
    if op.kind != "matmul" or instruction.is_transpose:
        return 0
    stationary, result = instruction.reads[0], instruction.writes[0]
    return 2 * stationary.size * op.values_per_element * result.free_size


def _cycles(instruction: Instruction, rate: Rate | None) -> float:
    if rate is None:
        raise no_cost(instruction)
    return rate.cycles


def _streamed(instruction: Instruction) -> tuple[list[Region], int]:
    """The operands that pass through the engine, and the longest one's elements per partition.

    An operand with one value per partition is loaded once, beforehand.
    """
    elements = max((region.free_size for region in instruction.regions), default=0)
    return [r for r in instruction.regions if r.free_size > 1 or elements == 1], elements


def _inner_stride(tile: Region) -> int:
    for axis in range(len(tile.shape) - 1, 0, -1):
        if tile.shape[axis] > 1:
            return abs(tile.strides[axis])
    return 1


def _is_widely_strided(tile: Region, target: Target) -> bool:
    return _inner_stride(tile) * tile.itemsize > target.fast_stride_bytes


def _vector_speedup(instruction: Instruction, tiles: list[Region], target: Target) -> float:
    """How many times faster than its listed rate: by a second port, and by packing 16-bit pairs."""
    op = instruction.traits
    in_sbuf = all(tile.buffer.space == "sbuf" for tile in tiles)
    narrow = all(tile.dtype in FLOATS_OF_16_BITS for tile in tiles)
    contiguous = narrow and all(_inner_stride(tile) == 1 for tile in tiles)
    ports = target.vector_sbuf_ports
    if op.ported_inputs == 1:
        return (ports if in_sbuf else 1) * (target.vector_16_bit_speedup if contiguous else 1)
    if op.fills:
        return 2 if narrow and instruction.fills_zero else 1
    if op.ported_inputs and any(r.buffer.space == "psum" for r in instruction.reads):
        return 2  # PSUM has a port of its own
    packs = (
        contiguous
        and all(tile.dtype == "bfloat16" for tile in tiles)
        and instruction.operators in op.packs_bfloat16
    )
    if not op.ported_inputs:
        return 2 if packs and instruction.writes[0].dtype == "bfloat16" else 1
    if op.pairwise and narrow and target.vector_16_bit_speedup > 1:
        return ports * target.vector_16_bit_speedup
    return ports * (2 if packs else 1)


def _with_overheads(
    cycles: float, instruction: Instruction, tiles: list[Region], target: Target
) -> float:
    if any(_is_widely_strided(tile, target) for tile in tiles):
        cycles *= 2
    at_runtime_offset = any(tile.indirect == "scalar" for tile in tiles)
    least = target.runtime_offset_cycles if at_runtime_offset else target.min_cycles
    # A running reduction takes another instruction to read out.
    reads_out = any(extra.free_size == 1 for extra in instruction.writes[1:])
    return max(cycles, least) + (target.min_cycles if reads_out else 0)


class Transfer:
    """A DMA as its engines see it: one descriptor for each run that is contiguous on both sides."""

    def __init__(self, instruction: Instruction, target: Target) -> None:
        sides = (*sources(instruction), instruction.writes[0])
        # A transpose reads whole rows; the crossbar, not the descriptors, spreads them out.
        runs = [_run(side) for side in (sides[:1] if instruction.traits.transposes else sides)]
        run = max(min(runs), 1)
        self.descriptors = -(-max(sides[-1].size, 1) // run)
        self.descriptor_bytes = run * max(side.itemsize for side in sides)
        self.strided = any(map(_has_gaps_in_hbm, sides))
        self.indices = max((s.shape[0] for s in sides if s.indirect == "vector"), default=0)
        self.engines = range(target.dma_engines)
        self.busiest_share = 1 / target.dma_engines  # of the descriptors, on one engine
        self.turned = False  # whether a plain copy spreads each run of HBM over the partitions
        if not (tiles := [side for side in sides if side.buffer.space in ON_CHIP]):
            return
        tile = tiles[-1]
        served = PARTITIONS // target.dma_engines
        partitions = max(tile.shape[0], 1)
        first = tile.first_partition + (tile.buffer.address[0] if tile.buffer.address else 0)
        step = max(tile.strides[0] * tile.itemsize // max(tile.buffer.row_bytes, 1), 1)
        first_engine = min(max(first, 0) // served, target.dma_engines - 1)
        last_engine = min((first + (partitions - 1) * step) // served, target.dma_engines - 1)
        self.engines = range(first_engine, max(last_engine, first_engine) + 1)
        self.busiest_share = min(partitions, -(-served // step)) / partitions
        in_hbm = [side for side in sides if side.buffer.space not in ON_CHIP and not side.indirect]
        if run == 1 < tile.free_size and any(side.strides[0] == 1 for side in in_hbm):
            self.turned, self.descriptors, self.indices = True, partitions, 0

    def move_ns(self, target: Target) -> float:
        each = max(target.dma_descriptor_ns, self.descriptor_bytes / target.dma_bytes_per_ns)
        if self.strided and self.descriptor_bytes < target.dma_saturating_bytes:
            slow_bytes = min(self.descriptor_bytes, target.dma_efficient_bytes)
            each = max(each, slow_bytes / target.dma_strided_bytes_per_ns)
        return each * self.descriptors * self.busiest_share


def dma_tasks(instruction: Instruction, target: Target) -> tuple[Task, Task]:
    transfer = Transfer(instruction, target)
    if instruction.dma_engine == "gpsimd_dma":
        move_ns = instruction.writes[0].nbytes / target.gpsimd_dma_bytes_per_ns
        trigger = Task("dma issue", GPSIMD, target.static_dma_ns)
        return trigger, Task("dma", GPSIMD_DMA, move_ns, _completion_ns(target))
    passes = len(sources(instruction)) if instruction.traits.combines else 1
    if passes == 2 and accumulates(instruction):
        passes = 1
    move_ns = transfer.move_ns(target) * passes / _throughput_share(instruction, target)
    if transfer.turned:
        move_ns = instruction.writes[0].size * transfer.busiest_share * target.dma_element_ns
    engines = sum(FIRST_DMA_ENGINE << engine for engine in transfer.engines)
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


_BY_ENGINE = {
    "tensor": tensor_task,
    "vector": vector_task,
    "scalar": scalar_task,
    "gpsimd": gpsimd_task,
}
# These need no polynomial, so they are taken to run with whichever table is loaded.
_IN_EVERY_TABLE = ("copy", "identity", "square", "abs", "sign", "relu", "prelu", "bypass")


def tasks_of(trace: Trace, target: Target) -> list[tuple[Task, ...]]:
    """Each instruction's tasks, with the costs that depend on other instructions."""
    known: dict[Hashable, tuple[Task, ...]] = {}
    costs = []
    for instruction in trace.instructions:
        tasks = known.get(form := _form(instruction))
        if tasks is None:
            tasks = known[form] = tasks_alone(instruction, target, trace.lnc)
        costs.append(tasks)
    for position in table_loads(trace):
        (task,) = costs[position]
        costs[position] = (replace(task, busy_ns=task.busy_ns + target.activation_table_ns),)
    for position, places in _matmuls_side_by_side(trace):
        (task,) = costs[position]
        costs[position] = (replace(task, busy_ns=task.busy_ns / places),)
    return costs


def _form(instruction: Instruction) -> Hashable:
    """All that a cost depends on. A loop repeats a few forms, so each is costed once."""
    attrs, is_dma = instruction.attrs, instruction.engine == "dma"
    regions = instruction.reads + instruction.writes
    if is_dma and instruction.skipped_rows:
        attrs = {**attrs, "skipped": 0}
    form: list[object] = [instruction.op, instruction.engine, *attrs, *attrs.values()]
    for buffer, dtype, itemsize, shape, strides, offset, indirect, _ in regions:
        form += buffer.space, dtype, shape, strides, indirect
        if is_dma and buffer.space in ON_CHIP:  # its partitions decide which DMA engines move it
            form += buffer.address, buffer.row_bytes, offset * itemsize // (buffer.row_bytes or 1)
    if is_dma and len(regions) > 2:
        form.append(accumulates(instruction))
    return tuple(form)


def tasks_alone(instruction: Instruction, target: Target, lnc: int) -> tuple[Task, ...]:
    if instruction.op not in OPS:
        raise no_cost(instruction)
    if instruction.traits.kind == "dma":
        issue, move = dma_tasks(instruction, target)  # a DMA's latency includes its signal
        return issue, replace(move, hbm_bytes=hbm_bytes(instruction))
    task = _only_task(instruction, target, lnc)
    return (replace(task, signal_ns=target.semaphore_ns, hbm_bytes=hbm_bytes(instruction)),)


def _only_task(instruction: Instruction, target: Target, lnc: int) -> Task:
    kind = instruction.traits.kind
    if kind == "collective":
        from workbench.analysis.timing.fabric import collective_ns

        return Task("collective", COLLECTIVE, collective_ns(instruction, target, lnc))
    if kind == "barrier":
        # The cores signal each other as a DMA signals an engine.
        return Task("sync", SYNC, target.semaphore_ns, _completion_ns(target))
    if kind == "register":
        lane = instruction.engine if instruction.engine in SEQUENCERS else "sync"
        return Task(lane, SEQUENCERS[lane], target.min_cycles / target.scalar_ghz)
    if instruction.engine not in _BY_ENGINE:
        raise no_cost(instruction)
    return _BY_ENGINE[instruction.engine](instruction, target)


def table_loads(trace: Trace) -> Iterator[int]:
    """The activations before which the Scalar engine must load another function's table."""
    loaded: dict[tuple[int, int], str] = {}
    for position, instruction in enumerate(trace):
        if instruction.engine == "scalar" and instruction.traits.uses_table:
            function = instruction.table_function or instruction.operators[0]
            core = instruction.rank, instruction.core
            if function not in _IN_EVERY_TABLE and loaded.get(core) != function:
                loaded[core] = function
                yield position


def _matmuls_side_by_side(trace: Trace) -> list[tuple[int, int]]:
    """Each tiled matmul, with how many places in the array its size uses. Those run in parallel."""
    tiled = [(p, i) for p, i in enumerate(trace) if i.engine == "tensor" and i.tile_size]
    places = defaultdict(set)
    for _, matmul in tiled:
        places[matmul.tile_size].add(matmul.tile_position)
    return [(position, len(places[matmul.tile_size])) for position, matmul in tiled]
