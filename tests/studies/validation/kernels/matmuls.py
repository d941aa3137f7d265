"""The matmuls of AWS's tutorials: `left.T @ right`, with more and more reuse of loaded tiles."""

from __future__ import annotations

from typing import Any

import nki.isa as nisa
import nki.language as nl

EDGE = 128  # of a tile, in M and in K
WIDTH = 512  # in N


def _load(matrix: Any, k: int, column: int, columns: int) -> Any:
    tile = nl.ndarray((EDGE, columns), matrix.dtype, buffer=nl.sbuf)
    nisa.dma_copy(tile, matrix[k * EDGE : (k + 1) * EDGE, column : column + columns])
    return tile


def _load_strip(matrix: Any, column: int, columns: int) -> list[Any]:
    return [_load(matrix, k, column, columns) for k in range(matrix.shape[0] // EDGE)]


def _new_sums() -> Any:
    return nl.ndarray((EDGE, WIDTH), nl.float32, buffer=nl.psum)


def _new_product(left: Any, right: Any) -> Any:
    return nl.ndarray((left.shape[1], right.shape[1]), left.dtype, buffer=nl.shared_hbm)


def _store(product: Any, row: int, column: int, sums: Any) -> None:
    tile = nl.ndarray(sums.shape, product.dtype, buffer=nl.sbuf)
    nisa.tensor_copy(tile, sums)
    nisa.dma_copy(product[row : row + EDGE, column : column + WIDTH], tile)


def matmul_reloading(left: Any, right: Any) -> Any:
    """Loads both tiles for every `nc_matmul`."""
    product = _new_product(left, right)
    for row in range(0, left.shape[1], EDGE):
        for column in range(0, right.shape[1], WIDTH):
            sums = _new_sums()
            for k in range(left.shape[0] // EDGE):
                stationary, moving = _load(left, k, row, EDGE), _load(right, k, column, WIDTH)
                nisa.nc_matmul(sums, stationary, moving, accumulate=k > 0)
            _store(product, row, column, sums)
    return product


def matmul_strips(left: Any, right: Any, strips: int) -> Any:
    """Holds `strips` strips of each matrix, whole in K. Those of `left` are loaded only once."""
    product = _new_product(left, right)
    for top in range(0, left.shape[1], strips * EDGE):
        rows = range(top, top + strips * EDGE, EDGE)
        lefts = [_load_strip(left, row, EDGE) for row in rows]
        for start in range(0, right.shape[1], strips * WIDTH):
            columns = range(start, start + strips * WIDTH, WIDTH)
            rights = [_load_strip(right, column, WIDTH) for column in columns]
            for row, stationaries in zip(rows, lefts, strict=True):
                for column, movings in zip(columns, rights, strict=True):
                    _store(product, row, column, _contract(stationaries, movings))
    return product


def _contract(stationaries: list[Any], movings: list[Any]) -> Any:
    sums = _new_sums()
    for k, (stationary, moving) in enumerate(zip(stationaries, movings, strict=True)):
        nisa.nc_matmul(sums, stationary, moving, accumulate=k > 0)
    return sums


def matmul_blocked(left: Any, right: Any, tiles_m: int, tiles_n: int, tiles_k: int) -> Any:
    """Blocked in M, N and K. A block of the product's columns is summed in SBUF."""
    product = _new_product(left, right)
    height, width = tiles_m * EDGE, tiles_n * WIDTH
    for start in range(0, right.shape[1], width):
        totals = [nl.ndarray((EDGE, width), left.dtype) for _ in range(left.shape[1] // EDGE)]
        for total in totals:
            nisa.memset(total, 0.0)
        for first in range(0, left.shape[0] // EDGE, tiles_k):
            depths = range(first, first + tiles_k)
            rights = [_load(right, k, start, width) for k in depths]
            for top in range(0, left.shape[1], height):
                lefts = [_load(left, k, top, height) for k in depths]
                _add_block(totals[top // EDGE : (top + height) // EDGE], lefts, rights)
        for m, total in enumerate(totals):
            nisa.dma_copy(product[m * EDGE : (m + 1) * EDGE, start : start + width], total)
    return product


def _add_block(totals: list[Any], lefts: list[Any], rights: list[Any]) -> None:
    stationaries = [[t[:, m * EDGE : (m + 1) * EDGE] for t in lefts] for m in range(len(totals))]
    for column in range(0, rights[0].shape[1], WIDTH):
        movings = [tile[:, column : column + WIDTH] for tile in rights]
        for total, own in zip(totals, stationaries, strict=True):
            part = total[:, column : column + WIDTH]
            nisa.tensor_tensor(part, part, _contract(own, movings), nl.add)
