"""The kernel's arguments: how it cuts up a matmul so that its tiles fit SBUF, and its epilogue."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from workbench.core.platform.capabilities import TRANSPOSE_MODE
from workbench.core.platform.targets import Target
from workbench.kernels.gemm.epilogue import TILE
from workbench.kernels.gemm.tiled import AHEAD, CHUNK, COLUMNS
from workbench.operations.gemm.epilogue import FIELDS, WITH_TENSOR, Entry, operands

METHODS = ("auto", "simple")

_TILE_BYTES = COLUMNS * 4  # of a float32 output tile, in each partition
_SCRATCH_TILES = 4  # results on their way from one operation to the next, or to HBM
# Half of PSUM's banks, so that a block accumulates while the one before it leaves.
_TILES_IN_A_BLOCK = (4, 2, 1)


def sizes_of(a: Any, b: Any) -> tuple[int, int, int]:
    """M, N and K."""
    if len(a.shape) != 2 or len(b.shape) != 2 or a.shape[1] != b.shape[0]:
        raise ValueError(f"a and b must have shapes (M, K) and (K, N), not {a.shape} and {b.shape}")
    return a.shape[0], b.shape[1], a.shape[1]


def choose_transposer(method: str, target: Target, is_finite: Callable[[], bool]) -> str:
    """A transpose that is a matmul would spread an inf or NaN in `a` to other rows."""
    if not (TRANSPOSE_MODE.on(target) or is_finite()):
        return "dma"
    return "tensor" if method == "simple" else "fastest"


def pack(entries: Sequence[Entry], stack: Callable[[list[Any]], Any]) -> tuple[Any, ...]:
    """The kernel's `biases`, `others`, `scales` and `epilogue`."""
    slots: Counter[str] = Counter()
    packed = []
    for entry in entries:
        op = entry["op"]
        constants = () if op in WITH_TENSOR else tuple(entry[field] for field in FIELDS[op])
        packed.append((op, entry["scope"], slots[op], constants))
        slots[op] += 1
    stacks = (stack(operands(entries, op)) if slots[op] else None for op in WITH_TENSOR)
    return *stacks, tuple(packed)


def choose_blocking(
    m: int, n: int, k: int, itemsize: int, entries: Sequence[Entry], target: Target
) -> tuple[int, int, bool]:
    """The kernel's `block_rows`, `band` and `split_rows`."""
    k_tiles = math.ceil(k / TILE)
    for tiles in _TILES_IN_A_BLOCK:
        a_tile, b_tile = tiles * TILE * itemsize, COLUMNS * itemsize
        # Rows of `a` may have to wait for the Tensor engine to transpose them.
        beside = _operand_bytes(tiles, k_tiles, entries) + _held(0) * a_tile
        needed = beside + _held(0) * (a_tile + b_tile)
        if needed <= target.sbuf_usable_bytes:
            band = _band(target.sbuf_usable_bytes - beside, k_tiles, a_tile, b_tile)
            return tiles * TILE, band, _halves_by_rows(m, n)
    raise ValueError(
        f"the epilogue's operands take {needed:,} bytes of each SBUF partition, and {target.name} "
        f"has {target.sbuf_usable_bytes:,}. Use fewer 'bias', 'add' and 'dequant' entries"
    )


def _operand_bytes(tiles: int, k_tiles: int, entries: Sequence[Entry]) -> int:
    """What each partition holds at most for the epilogue."""
    ops = Counter(entry["op"] for entry in entries)
    loaded = (AHEAD + 1) * (ops["bias"] + ops["add"] * tiles)
    return (loaded + tiles + _SCRATCH_TILES) * _TILE_BYTES + ops["dequant"] * k_tiles * 4


def _held(kept: int) -> int:
    """The most K tiles of one matrix in SBUF at once, if `kept` of them stay for later steps."""
    return max(kept + CHUNK, (AHEAD + 1) * CHUNK)


def _band(room: int, k_tiles: int, a_tile: int, b_tile: int) -> int:
    """How many blocks' rows of `a` can stay. From two on, a block's columns of `b` stay too."""
    band = ((room - _held(k_tiles) * b_tile) // a_tile - CHUNK) // k_tiles
    if band >= 2:
        return band
    return int(_held(k_tiles) * a_tile + _held(0) * b_tile <= room)


def _halves_by_rows(m: int, n: int) -> bool:
    """A matmul's time goes by whole tiles of rows, but by single columns."""
    row_tiles = math.ceil(m / TILE)
    return math.ceil(row_tiles / 2) * n <= row_tiles * math.ceil(n / 2) and row_tiles > 1
