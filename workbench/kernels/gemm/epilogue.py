"""The operations that follow a matmul: on one tile, or in a pass over the stored result."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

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
