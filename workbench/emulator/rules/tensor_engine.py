"""What the Tensor engine's two matmuls share: their sizes and tiling modes."""

from __future__ import annotations

from typing import Any

import numpy as np

from workbench.core.platform import capabilities
from workbench.core.platform.targets import PARTITIONS, QUADRANT
from workbench.core.rules import Rule
from workbench.core.values import dtypes
from workbench.emulator.machine.calls.call import Call
from workbench.emulator.machine.cores.availability import has
from workbench.emulator.machine.cores.faults import OPERAND
from workbench.emulator.machine.memory.tensor import Tensor
from workbench.emulator.rules.operands import expect_available, expect_shape
from workbench.emulator.rules.placement import gathers

TILING = Rule(
    "matmul-tiling",
    "invalid-operand",
    "tile_size is not 32, 64 or 128 each way, or tile_position is not a multiple of it",
)
SIZES = Rule(
    "matmul-sizes",
    "invalid-operand",
    "stationary is over 128 by 128, or moving has over 512 elements in a partition; on trn3 over "
    "4,096, or 8,192 into bfloat16",
    "Split it into tiles",
)
ONE_BANK = Rule(
    "matmul-across-banks",
    "invalid-operand",
    "A matmul's dst crosses the edge of a PSUM bank",
    "Give it a tile of its own, or split it at the bank's edge",
)


def check_tiling(call: Call, position: Any, size: Any, *tiles: Tensor) -> dict[str, Any]:
    """Returns the `tile_position` and `tile_size` for the trace: empty without tiling."""
    position, size = _pair(call, "tile_position", position), _pair(call, "tile_size", size)
    if bool(position) != bool(size):
        call.broke(TILING, "pass both tile_position and tile_size, or neither")
        position = size = ()
    for label, start, extent in zip(("row", "column"), position, size, strict=False):
        if extent not in (QUADRANT, 2 * QUADRANT, PARTITIONS):
            call.broke(TILING, f"the {label} tile size is {extent}: use 32, 64 or 128")
        elif start % extent or not 0 <= start < PARTITIONS:
            call.broke(
                TILING,
                f"the {label} tile starts at {start}, but must start at a multiple of its size, "
                f"{extent}, below {PARTITIONS}",
            )
    if size and size[0] == QUADRANT:
        expect_available(call, capabilities.QUARTER_ROW_TILES, f"a row tile of {QUADRANT}")
    if any(position) and gathers(*tiles):
        call.broke(OPERAND, "with an .indirect() operand, tile_position must be (0, 0)")
    return {"tile_position": position, "tile_size": size}


def _pair(call: Call, label: str, value: Any) -> tuple[int, ...]:
    pair = tuple(value) if isinstance(value, tuple | list) else (value,)
    if value is None or not pair:
        return ()
    if len(pair) != 2 or not all(isinstance(n, int | np.integer) for n in pair):
        call.stop(OPERAND, f"{label} must be (row, column), not {value!r}")
    return tuple(map(int, pair))


def check_sizes(
    call: Call,
    dst: Tensor,
    stationary: Tensor,
    moving: Tensor,
    tile_size: tuple[int, ...],
    depth: int = 1,
) -> None:
    """`depth` is how many rows of the contraction a partition holds along its first free axis."""
    if stationary.shape[0] != moving.shape[0]:
        call.stop(
            OPERAND,
            f"stationary has shape {stationary.shape} and moving {moving.shape}. The contraction "
            "runs along the partitions, so they need as many",
        )
    height, width = stationary._region.free_size // depth, moving._region.free_size // depth
    target = call.core.target
    rows, columns = tile_size or (PARTITIONS, target.matmul_stationary_max)
    widest = target.matmul_moving_max
    if dst.dtype is dtypes.bfloat16 and has(capabilities.DOUBLE_WIDTH_BFLOAT16_MATMUL):
        widest *= 2
    for what, size, limit in (
        ("stationary has {} partitions", min(stationary.shape[0], PARTITIONS), rows),
        ("stationary has {} elements in a partition", height, columns),
        ("moving has {} elements in a partition", width, widest),
    ):
        if size > limit:
            where = f"tile_size={tile_size}" if limit in tile_size else target.name
            fits = dst.shape[0] == height and dst.size == height * width
            report = call.broke if fits else call.stop
            report(SIZES, f"{what.format(size)} and the limit for {where} is {limit}")
    expect_shape(call, height, width, dst=dst)
    if width <= widest and dst._space == "psum":
        _check_one_bank(call, dst)


def _check_one_bank(call: Call, dst: Tensor) -> None:
    """A tile that the compiler places is taken to start on a bank."""
    region, bank = dst._region, call.core.target.psum_bank_bytes
    base = region.buffer.address[1] if region.buffer.address else 0
    if base % bank + region.buffer.row_bytes <= bank or not region.size or region.indirect:
        return
    start, end = (base + edge * region.itemsize for edge in region.span())
    if start // bank != (end - 1) // bank:
        call.broke(
            ONE_BANK,
            f"dst covers bytes {start:,} to {end - 1:,} of each partition, but on "
            f"{call.core.target.name} a matmul writes within one PSUM bank of {bank:,} bytes",
        )
