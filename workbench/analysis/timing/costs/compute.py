"""What an instruction costs on the Tensor, Vector, Scalar and GpSimd engines."""

from __future__ import annotations

import math

from workbench.analysis.timing.tasks import (
    ARRAY_HALF,
    GPSIMD,
    PSUM_PORT,
    SBUF_PORT,
    SCALAR,
    TENSOR,
    VECTOR,
    Task,
)
from workbench.core.platform.capabilities import PSUM_PRELOAD
from workbench.core.platform.ops import Rate
from workbench.core.platform.targets import PARTITIONS, Target
from workbench.core.trace import Buffer, Instruction, Region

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
