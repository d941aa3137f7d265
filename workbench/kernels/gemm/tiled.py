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

NKIObject: Any = getattr(nl, "NKIObject", object)  # the parser needs it; NKI 0.8 does not list it
TILE = 128  # rows of an output tile, and the depth of a K tile


@dataclass
class Operation(NKIObject):
    op: str
    scope: str
    position: int  # in the epilogue
    stack: Any  # of bias, add and dequant: the operands of all entries of this op, in HBM
    slot: int  # which of them is this entry's
    constants: tuple  # of scale and clamp


@dataclass
class Block(NKIObject):
    """A rectangle of the result: a few output tiles, one above the other."""

    row: int
    rows: int
    column: int
    columns: int

    def tiles(self) -> int:
        return (self.rows + TILE - 1) // TILE

    def height(self, tile: int) -> int:
        return min(TILE, self.rows - tile * TILE)

    def part(self, matrix: nl.NkiTensor, tile: int) -> nl.NkiTensor:
        top = self.row + tile * TILE
        return matrix[top : top + self.height(tile), self.column : self.column + self.columns]

    def tag(self, tile: int) -> str:
        """Makes an instruction's name unique."""
        return f"{self.row + tile * TILE}_{self.column}"


def load_tiles(matrix: nl.NkiTensor, block: Block, name: str) -> list:
    tiles = []
    for tile in range(block.tiles()):
        loaded = nl.ndarray((block.height(tile), block.columns), matrix.dtype, buffer=nl.sbuf)
        nisa.dma_copy(dst=loaded, src=block.part(matrix, tile), name=f"{name}_{block.tag(tile)}")
        tiles.append(loaded)
    return tiles


def load_operand(operation: Operation, block: Block) -> Any:
    """What the operation needs in SBUF for this block: a tile, a list of tiles, or None."""
    name = label(operation, "load")
    source = operation.stack
    if operation.op == "add":
        return load_tiles(source[operation.slot], block, name)
    if operation.op == "bias":
        first, width = block.column, block.columns
    elif operation.op == "dequant":
        first, width = 0, source.shape[1]
    else:
        return None
    # No engine broadcasts across partitions for free, so the DMA reads the row once for each.
    rows = nl.ndarray((block.height(0), width), source.dtype, buffer=nl.sbuf)
    offset = operation.slot * source.shape[1] + first
    repeated = source.ap(pattern=[[0, block.height(0)], [1, width]], offset=offset)
    nisa.dma_copy(dst=rows, src=repeated, name=f"{name}_{block.tag(0)}")
    return rows


def label(operation: Operation, tag: str) -> str:
    return f"{operation.op}@{operation.scope}#{operation.position}_{tag}"


def apply_all(
    operations: list, operands: list, data: nl.NkiTensor, tile: int, k: int, dtype: Any, tag: str
) -> nl.NkiTensor:
    """Run the operations in order. Only the last one rounds, to `dtype`."""
    for i in range(len(operations)):
        last = i == len(operations) - 1
        result = nl.ndarray(data.shape, dtype if last else nl.float32, buffer=nl.sbuf)
        _apply(operations[i], operands[i], result, data, tile, k, label(operations[i], tag))
        data = result
    return data


def _apply(
    operation: Operation,
    operand: Any,
    dst: nl.NkiTensor,
    data: nl.NkiTensor,
    tile: int,
    k: int,
    name: str,
) -> None:
    op, constants, rows = operation.op, operation.constants, data.shape[0]
    if op == "bias":
        nisa.tensor_tensor(dst=dst, data1=data, data2=operand[0:rows, :], op=nl.add, name=name)
    elif op == "add":
        nisa.tensor_tensor(dst=dst, data1=data, data2=operand[tile], op=nl.add, name=name)
    elif op == "clamp":
        nisa.tensor_scalar(
            dst=dst, data=data, op0=nl.maximum, operand0=constants[0],
            op1=nl.minimum, operand1=constants[1], name=name,
        )  # fmt: skip
    elif op == "scale":
        nisa.activation(dst=dst, op=nl.copy, data=data, scale=constants[0], name=name)
    elif op == "dequant":
        nisa.activation(dst=dst, op=nl.copy, data=data, scale=operand[0:rows, k : k + 1], name=name)
    else:
        function = {"relu": nl.relu, "gelu": nl.gelu, "sigmoid": nl.sigmoid}[op]
        nisa.activation(dst=dst, op=function, data=data, name=name)


def add_partial(
    operations: list, operands: list, total: Any, partial: nl.NkiTensor, tile: int, k: int, tag: str
) -> nl.NkiTensor:
    """Run the `k_tile` operations on K tile k's product, and add the outcome to `total`."""
    if k == 0:
        return apply_all(operations, operands, partial, tile, k, nl.float32, tag)
    count = len(operations)
    last = operations[count - 1]
    if last.op != "dequant" and last.op != "scale":
        partial = apply_all(operations, operands, partial, tile, k, nl.float32, tag)
        nisa.tensor_tensor(dst=total, data1=partial, data2=total, op=nl.add, name=f"sum#{tag}")
        return total
    # A final multiplication rides on the addition for free.
    partial = apply_all(operations[0 : count - 1], operands, partial, tile, k, nl.float32, tag)
    if last.op == "scale":
        factor = last.constants[0]
    else:
        factor = operands[count - 1][0 : partial.shape[0], k : k + 1]
    nisa.scalar_tensor_tensor(
        dst=total, data=partial, op0=nl.multiply, operand0=factor,
        op1=nl.add, operand1=total, name=label(last, tag),
    )  # fmt: skip
    return total


def finish_tile(
    operations: list,
    operands: list,
    data: nl.NkiTensor,
    matrix: nl.NkiTensor,
    block: Block,
    tile: int,
    stage: str,
) -> None:
    """Run the operations on one tile, and store it in `matrix`."""
    tag = block.tag(tile)
    data = apply_all(operations, operands, data, tile, 0, matrix.dtype, tag)
    if data.buffer == nl.psum or data.dtype != matrix.dtype:
        moved = nl.ndarray(data.shape, matrix.dtype, buffer=nl.sbuf)
        nisa.tensor_copy(dst=moved, src=data, engine=nisa.engine.vector, name=f"{stage}#out_{tag}")
        data = moved
    nisa.dma_copy(dst=block.part(matrix, tile), src=data, name=f"{stage}#{tag}")


BLOCKS_IN_FLIGHT = 3  # one loads while one is worked on and one is stored


def second_pass(operations: list, product: nl.NkiTensor, result: nl.NkiTensor, grid: list) -> None:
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
                finish_tile(
                    operations, operands, tiles[t], result, blocks[i - 1], t, "store@kernel"
                )


def _slots_after_last_store(product: nl.NkiTensor, blocks: list) -> nl.NkiTensor:
    """Room for the second pass's loads, none of which can start before the first pass has ended.

    The compiler orders by data alone, so each slot first receives the product's last element.
    """
    first, last = blocks[0], blocks[len(blocks) - 1]
    count = BLOCKS_IN_FLIGHT * first.tiles()
    slots = nl.ndarray((first.height(0), count, first.columns), nl.float32, buffer=nl.sbuf)
    offset = (last.row + last.rows - 1) * product.shape[1] + last.column + last.columns - 1
    element = product.ap(pattern=[[0, 1], [0, count], [1, 1]], offset=offset)
    nisa.dma_copy(dst=slots[0:1, :, 0:1], src=element, name="load@kernel#fence")
    return slots


COLUMNS = 512  # of a block: the float32 values in a PSUM bank
CHUNK = 4  # K tiles in one DMA
AHEAD = 2  # steps by which the loads lead the matmuls


@dataclass
class Matmul(NKIObject):
    a: Any
    b: Any
    k_tile: list  # the operations of two scopes
    output_tile: list
    product: Any  # where the finished tiles go
    transposer: str


@dataclass
class Chunk(NKIObject):
    """`tiles` K tiles of `depth` each, from K tile `first` on."""

    first: int
    tiles: int
    depth: int


@dataclass
class Held(NKIObject):
    """Something in SBUF. Steps that share it load it once."""

    value: Any = None
    staged: Any = None  # rows of `a` that the Tensor engine has yet to transpose


@dataclass
class BlockChunk(NKIObject):
    """One step: a chunk of K for a block of the result."""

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
    transposer: str,
) -> nl.NkiTensor:
    """`a @ b`, then `epilogue`: entries of (op, scope, slot in its stack of operands, constants).

    The transposed rows of `band` blocks stay in SBUF while `b` streams past; 0 keeps none.
    `transposer` is the engine that transposes `a`: "dma", "tensor" or "fastest".
    """
    shape = (a.shape[0], b.shape[1])
    result = nl.ndarray(shape, dtype, buffer=nl.shared_hbm)
    stacks = {"bias": biases, "add": others, "dequant": scales}
    afterwards = _in_scope("kernel", epilogue, stacks)
    product = result
    if len(afterwards) > 0:
        product = nl.ndarray(shape, nl.float32, buffer=nl.private_hbm, name="product")
    k_tile = _in_scope("k_tile", epilogue, stacks)
    matmul = Matmul(a, b, k_tile, _in_scope("output_tile", epilogue, stacks), product, transposer)

    grid = _blocks(_own_share(shape[0], shape[1], split_rows), block_rows)
    _run_pipeline(matmul, _steps(matmul, grid, band))
    if len(afterwards) > 0:
        second_pass(afterwards, product, result, grid)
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


def _steps(matmul: Matmul, grid: list, band: int) -> list:
    """Band by band, and within a band column by column, so that its blocks share `b`'s tiles."""
    chunks = _chunks(matmul.a.shape[1])
    fused = matmul.k_tile + matmul.output_tile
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
                    steps.append(BlockChunk(block, chunks[c], held, b_held[c], operands, totals))
    return steps


def _run_pipeline(matmul: Matmul, steps: list) -> None:
    for i in range(len(steps) + AHEAD):
        if i < len(steps):
            _load(matmul, steps[i])
        if i >= AHEAD:
            _multiply(matmul, steps[i - AHEAD])
            steps[i - AHEAD] = None  # lets go of tiles that no later step shares


def _load(matmul: Matmul, step: BlockChunk) -> None:
    block, chunk = step.block, step.chunk
    k, n = matmul.b.shape
    start, tag = chunk.first * TILE, f"{block.tag(0)}_{chunk.first}"
    if step.a.value is None:
        # A transposing DMA must step by whole multiples of 32 bytes.
        shape = (chunk.depth, chunk.tiles, (block.rows + 15) // 16 * 16)
        step.a.value = nl.ndarray(shape, matmul.a.dtype, buffer=nl.sbuf)
        if _transposes_by_dma(matmul, chunk):
            pattern = [[k, block.rows], [TILE, chunk.tiles], [1, chunk.depth]]
            rows = matmul.a.ap(pattern=pattern, offset=block.row * k + start)
            nisa.dma_transpose(
                dst=step.a.value[:, :, 0 : block.rows], src=rows, name=f"load#a_{tag}"
            )
        else:
            part = Block(block.row, block.rows, start, chunk.tiles * chunk.depth)
            step.a.staged = load_tiles(matmul.a, part, f"load#a_{tag}")
    if step.b.value is None:
        shape = (chunk.depth, chunk.tiles, block.columns)
        step.b.value = nl.ndarray(shape, matmul.b.dtype, buffer=nl.sbuf)
        pattern = [[n, chunk.depth], [TILE * n, chunk.tiles], [1, block.columns]]
        rows = matmul.b.ap(pattern=pattern, offset=start * n + block.column)
        nisa.dma_copy(dst=step.b.value, src=rows, name=f"load#b_{tag}")
    fused = matmul.k_tile + matmul.output_tile
    for i in range(len(fused)):
        needed = fused[i].scope == "k_tile" or _ends_block(matmul, chunk)
        if needed and step.operands[i].value is None:
            step.operands[i].value = load_operand(fused[i], block)


def _transposes_by_dma(matmul: Matmul, chunk: Chunk) -> bool:
    """Each DMA engine serves 8 partitions, so a shallow K tile would leave most of them idle."""
    if matmul.transposer != "fastest":
        return matmul.transposer == "dma"
    return _has_transpose_mode() and chunk.depth > TILE // 4


def _has_transpose_mode() -> bool:
    """Before trn2 a transpose is a matmul by the identity, and transposing DMAs are slow."""
    return nisa.get_nc_version() >= nisa.nc_version.gen3


def _ends_block(matmul: Matmul, chunk: Chunk) -> bool:
    return (chunk.first + chunk.tiles) * TILE >= matmul.a.shape[1]


def _transpose(step: BlockChunk) -> None:
    block, chunk, held = step.block, step.chunk, step.a
    dtype = held.value.dtype if _has_transpose_mode() else nl.float32
    for tile in range(block.tiles()):
        rows, tag = block.height(tile), f"{block.tag(tile)}_{chunk.first}"
        turned = nl.ndarray((chunk.depth, chunk.tiles, TILE), dtype, buffer=nl.psum)[:, :, 0:rows]
        for t in range(chunk.tiles):
            data = held.staged[tile][:, t * TILE : t * TILE + chunk.depth]
            name = f"transpose#{tag}_{t}"
            nisa.nc_transpose(dst=turned[:, t, :], data=data, engine=nisa.engine.tensor, name=name)
        own = held.value[:, :, tile * TILE : tile * TILE + rows]
        nisa.tensor_copy(dst=own, src=turned, engine=nisa.engine.vector, name=f"transpose#{tag}")
    held.staged = None


def _multiply(matmul: Matmul, step: BlockChunk) -> None:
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
            adds = k > 0 and len(matmul.k_tile) == 0
            partial = totals[tile] if adds else nl.ndarray(shape, nl.float32, buffer=nl.psum)
            nisa.nc_matmul(
                dst=partial,
                stationary=step.a.value[:, t, tile * TILE : tile * TILE + shape[0]],
                moving=step.b.value[:, t, :],
                accumulate=adds,
                name=f"matmul#{tag}",
            )
            if len(matmul.k_tile) > 0:
                partial = add_partial(matmul.k_tile, operands, totals[tile], partial, tile, k, tag)
            totals[tile] = partial
        if _ends_block(matmul, chunk):
            own = operands[len(matmul.k_tile) :]
            finish_tile(matmul.output_tile, own, totals[tile], matmul.product, block, tile, "store")
