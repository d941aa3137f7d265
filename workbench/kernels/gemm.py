"""A tiled matmul of any shape, with its epilogue fused.

The result is cut into blocks whose tiles accumulate in PSUM, and K into chunks. One step
multiplies one chunk for one block, while the operands of the next steps load.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import nki
import nki.isa as nisa
import nki.language as nl

from .gemm_epilogue import TILE, Block, Operation, add_partial, apply_all, load_operand, load_tiles

COLUMNS = 512  # of a block: the float32 values in a PSUM bank
CHUNK = 4  # K tiles in one DMA
AHEAD = 2  # steps by which the loads lead the matmuls


@dataclass
class Job(nl.NKIObject):
    a: Any
    b: Any
    k_tile: list  # the operations of two scopes
    output_tile: list
    product: Any  # where the finished tiles go
    transpose_by_dma: bool


@dataclass
class Chunk(nl.NKIObject):
    """`tiles` K tiles of `depth` each, from K tile `first` on."""

    first: int
    tiles: int
    depth: int


@dataclass
class Held(nl.NKIObject):
    """Something in SBUF. Steps that share it load it once."""

    value: Any = None
    staged: Any = None  # rows of `a` that the Tensor engine has yet to transpose


@dataclass
class Step(nl.NKIObject):
    block: Block
    chunk: Chunk
    a: Held  # [depth, tiles, rows]
    b: Held  # [depth, tiles, columns]
    operands: list  # a Held for each fused operation
    totals: list  # the block's sums so far, by output tile


@nki.jit
def gemm_kernel(
    a: nl.NkiTensor,
    b: nl.NkiTensor,
    biases: Any,
    others: Any,
    scales: Any,
    epilogue: tuple,
    dtype: Any,
    block_rows: int,
    band: int,
    split_rows: bool,
    transpose_by_dma: bool,
) -> nl.NkiTensor:
    """`a @ b`, then `epilogue`: entries of (op, scope, slot in its stack of operands, constants).

    The transposed rows of `band` blocks stay in SBUF while `b` streams past; 0 keeps none.
    """
    shape = (a.shape[0], b.shape[1])
    result = nl.ndarray(shape, dtype, buffer=nl.shared_hbm)
    stacks = {"bias": biases, "add": others, "dequant": scales}
    afterwards = _in_scope("kernel", epilogue, stacks)
    product = result
    if len(afterwards) > 0:
        product = nl.ndarray(shape, nl.float32, buffer=nl.shared_hbm, name="product")
    k_tile = _in_scope("k_tile", epilogue, stacks)
    job = Job(a, b, k_tile, _in_scope("output_tile", epilogue, stacks), product, transpose_by_dma)

    grid = _blocks(_own_share(shape[0], shape[1], split_rows), block_rows)
    _run_pipeline(job, _steps(job, grid, band))
    if len(afterwards) > 0:
        _second_pass(afterwards, product, result, grid)
    return result


def _in_scope(scope: str, epilogue: tuple, stacks: dict) -> list:
    operations = []
    for position in range(len(epilogue)):
        op, own_scope, slot, constants = epilogue[position]
        if own_scope == scope:
            operations.append(Operation(op, scope, position, stacks.get(op), slot, constants))
    return operations


def _own_share(rows: int, columns: int, split_rows: bool) -> Block:
    """This core's part of the result, which may be empty."""
    core, cores = nl.program_id(0), nl.num_programs(0)
    if split_rows:
        each = (rows + cores * TILE - 1) // (cores * TILE) * TILE
        return Block(core * each, min(each, rows - core * each), 0, columns)
    each = (columns + cores - 1) // cores
    return Block(0, rows, core * each, min(each, columns - core * each))


def _blocks(share: Block, block_rows: int) -> list:
    bottom, right = share.row + share.rows, share.column + share.columns
    grid = []
    for row in range(share.row, bottom, block_rows):
        line = []
        for column in range(share.column, right, COLUMNS):
            rows = min(block_rows, bottom - row)
            line.append(Block(row, rows, column, min(COLUMNS, right - column)))
        grid.append(line)
    return grid


def _chunks(k: int) -> list:
    whole = k // TILE
    chunks = []
    for first in range(0, whole, CHUNK):
        chunks.append(Chunk(first, min(CHUNK, whole - first), TILE))
    if k % TILE > 0:
        chunks.append(Chunk(whole, 1, k % TILE))
    return chunks


def _holders(count: int) -> list:
    holders = []
    for _ in range(count):
        holders.append(Held())
    return holders


def _steps(job: Job, grid: list, band: int) -> list:
    """Band by band, and within a band column by column, so that its blocks share `b`'s tiles."""
    chunks = _chunks(job.a.shape[1])
    fused = job.k_tile + job.output_tile
    for_all_blocks = _holders(len(fused))
    steps = []
    for top in range(0, len(grid), max(band, 1)):
        lines = grid[top : top + max(band, 1)]
        a_held = _holders(len(lines) * len(chunks))
        for column in range(len(lines[0])):
            if band == 0:
                a_held = _holders(len(chunks))
            b_held = _holders(len(chunks))
            for_column = _holders(len(fused))
            for line in range(len(lines)):
                operands = _holders(len(fused))
                for i in range(len(fused)):
                    if fused[i].op == "dequant":
                        operands[i] = for_all_blocks[i]
                    elif fused[i].op == "bias":
                        operands[i] = for_column[i]
                block = lines[line][column]
                totals: list = []
                for c in range(len(chunks)):
                    held = a_held[line * len(chunks) + c]
                    steps.append(Step(block, chunks[c], held, b_held[c], operands, totals))
    return steps


def _run_pipeline(job: Job, steps: list) -> None:
    for i in range(len(steps) + AHEAD):
        if i < len(steps):
            _load(job, steps[i])
        if i >= AHEAD:
            _multiply(job, steps[i - AHEAD])
            steps[i - AHEAD] = None  # lets go of tiles that no later step shares


def _load(job: Job, step: Step) -> None:
    block, chunk = step.block, step.chunk
    k, n = job.b.shape
    start, tag = chunk.first * TILE, f"{block.tag(0)}_{chunk.first}"
    if step.a.value is None:
        shape = (chunk.depth, chunk.tiles, block.rows)
        step.a.value = nl.ndarray(shape, job.a.dtype, buffer=nl.sbuf)
        if job.transpose_by_dma:
            pattern = [[k, block.rows], [TILE, chunk.tiles], [1, chunk.depth]]
            rows = job.a.ap(pattern=pattern, offset=block.row * k + start)
            nisa.dma_transpose(dst=step.a.value, src=rows, name=f"load#a_{tag}")
        else:
            part = Block(block.row, block.rows, start, chunk.tiles * chunk.depth)
            step.a.staged = load_tiles(job.a, part, f"load#a_{tag}")
    if step.b.value is None:
        shape = (chunk.depth, chunk.tiles, block.columns)
        step.b.value = nl.ndarray(shape, job.b.dtype, buffer=nl.sbuf)
        pattern = [[n, chunk.depth], [TILE * n, chunk.tiles], [1, block.columns]]
        rows = job.b.ap(pattern=pattern, offset=start * n + block.column)
        nisa.dma_copy(dst=step.b.value, src=rows, name=f"load#b_{tag}")
    fused = job.k_tile + job.output_tile
    for i in range(len(fused)):
        needed = fused[i].scope == "k_tile" or _ends_block(job, chunk)
        if needed and step.operands[i].value is None:
            step.operands[i].value = load_operand(fused[i], block)


def _ends_block(job: Job, chunk: Chunk) -> bool:
    return (chunk.first + chunk.tiles) * TILE >= job.a.shape[1]


def _transpose(step: Step) -> None:
    """On trn1, where a transpose is a matmul by the identity and so gives float32."""
    block, chunk, held = step.block, step.chunk, step.a
    for tile in range(block.tiles()):
        rows, tag = block.height(tile), f"{block.tag(tile)}_{chunk.first}"
        turned = nl.ndarray((chunk.depth, chunk.tiles, rows), nl.float32, buffer=nl.psum)
        for t in range(chunk.tiles):
            data = held.staged[tile][:, t * TILE : t * TILE + chunk.depth]
            name = f"transpose#{tag}_{t}"
            nisa.nc_transpose(dst=turned[:, t, :], data=data, engine=nisa.engine.tensor, name=name)
        own = held.value[:, :, tile * TILE : tile * TILE + rows]
        nisa.tensor_copy(dst=own, src=turned, engine=nisa.engine.vector, name=f"transpose#{tag}")
    held.staged = None


def _multiply(job: Job, step: Step) -> None:
    block, chunk, totals = step.block, step.chunk, step.totals
    if step.a.staged is not None:
        _transpose(step)
    operands = []
    for held in step.operands:
        operands.append(held.value)
    for tile in range(block.tiles()):
        shape = (block.height(tile), block.columns)
        if chunk.first == 0:
            totals.append(None)
        for t in range(chunk.tiles):
            k = chunk.first + t
            tag = f"{block.tag(tile)}_{k}"
            # The k_tile operations need each product apart; otherwise PSUM sums them for free.
            adds = k > 0 and len(job.k_tile) == 0
            partial = totals[tile] if adds else nl.ndarray(shape, nl.float32, buffer=nl.psum)
            nisa.nc_matmul(
                dst=partial,
                stationary=step.a.value[:, t, tile * TILE : tile * TILE + shape[0]],
                moving=step.b.value[:, t, :],
                accumulate=adds,
                name=f"matmul#{tag}",
            )
            if len(job.k_tile) > 0:
                partial = add_partial(job.k_tile, operands, totals[tile], partial, tile, k, tag)
            totals[tile] = partial
        if _ends_block(job, chunk):
            own = operands[len(job.k_tile) :]
            _finish(job.output_tile, own, totals[tile], job.product, block, tile, "store")


def _finish(
    operations: list,
    operands: list,
    data: nl.NkiTensor,
    matrix: nl.NkiTensor,
    block: Block,
    tile: int,
    stage: str,
) -> None:
    tag = block.tag(tile)
    data = apply_all(operations, operands, data, tile, 0, matrix.dtype, tag)
    if data.buffer == nl.psum or data.dtype != matrix.dtype:
        moved = nl.ndarray(data.shape, matrix.dtype, buffer=nl.sbuf)
        nisa.tensor_copy(dst=moved, src=data, engine=nisa.engine.vector, name=f"{stage}#out_{tag}")
        data = moved
    nisa.dma_copy(dst=block.part(matrix, tile), src=data, name=f"{stage}#{tag}")


def _second_pass(operations: list, product: nl.NkiTensor, result: nl.NkiTensor, grid: list) -> None:
    """Read the stored product back, a block ahead, and run the `kernel` operations on it."""
    blocks = []
    for line in grid:
        blocks.extend(line)
    if len(blocks) == 0:
        return
    slots = _slots_after_last_store(product, blocks)
    loaded = []
    for i in range(len(blocks) + 1):
        if i < len(blocks):
            block, tiles, operands = blocks[i], [], []
            for t in range(block.tiles()):
                slot = (i * blocks[0].tiles() + t) % slots.shape[1]
                tiles.append(slots[0 : block.height(t), slot, 0 : block.columns])
                name = f"load@kernel#{block.tag(t)}"
                nisa.dma_copy(dst=tiles[t], src=block.part(product, t), name=name)
            for operation in operations:
                operands.append(load_operand(operation, block))
            loaded.append((tiles, operands))
        if i > 0:
            tiles, operands = loaded.pop(0)
            for t in range(len(tiles)):
                _finish(operations, operands, tiles[t], result, blocks[i - 1], t, "store@kernel")


def _slots_after_last_store(product: nl.NkiTensor, blocks: list) -> nl.NkiTensor:
    """Room for the second pass's loads, none of which can start before the first pass has ended.

    The compiler orders by data alone, so each slot first receives the product's last element.
    """
    first, last = blocks[0], blocks[len(blocks) - 1]
    count = (AHEAD + 1) * first.tiles()
    slots = nl.ndarray((first.height(0), count, first.columns), nl.float32, buffer=nl.sbuf)
    offset = (last.row + last.rows - 1) * product.shape[1] + last.column + last.columns - 1
    element = product.ap(pattern=[[0, 1], [0, count], [1, 1]], offset=offset)
    nisa.dma_copy(dst=slots[0:1, :, 0:1], src=element, name="load@kernel#fence")
    return slots
