"""What the checks cost beside the emulation that they check, and that the cost is linear."""

from collections.abc import Callable
from typing import Any

import numpy as np
from compare import best_seconds, peak_bytes, report

import workbench as wb
from workbench.analysis.checks import check

import nki
import nki.collectives as ncc
import nki.isa as nisa
import nki.language as nl


def fresh_tiles(x: Any, steps: int) -> Any:
    """A load, an addition and a store for each step, on new tiles."""
    out = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
    for _ in range(steps):
        tile, doubled = (nl.ndarray(x.shape, x.dtype, nl.sbuf) for _ in range(2))
        nisa.dma_copy(tile, x)
        nisa.tensor_tensor(doubled, tile, tile, nl.add)
        nisa.dma_copy(out, doubled)
    return out


def matmuls(x: Any, steps: int) -> None:
    """Sums of four products, on slices of a tile that was written in parts."""
    tile = nl.ndarray(x.shape, x.dtype, nl.sbuf)
    nisa.dma_copy(tile[:, :128], x[:, :128])
    nisa.dma_copy(tile[:, 128:], x[:, 128:])
    for _ in range(steps * 3 // 5):
        sums = nl.ndarray((32, 64), nl.float32, nl.psum)
        for k in range(4):
            nisa.nc_matmul(sums, tile[:, k : k + 32], tile[:, 64:128], accumulate=k > 0)
        nisa.tensor_copy(tile[:32, 256:320], sums)


def small_transfers(x: Any, steps: int) -> Any:
    """Both cores fill one large tensor in interleaved pieces, and read each back."""
    out = nl.ndarray((128, steps // 2, 2, 8), x.dtype, nl.shared_hbm)
    for step in range(steps // 2):
        tile = nl.ndarray((128, 8), x.dtype, nl.sbuf)
        nisa.dma_copy(tile, x[:, :8])
        nisa.dma_copy(out[:, step, nl.program_id(0)], tile)
        nisa.dma_copy(tile, out[:, step, nl.program_id(0)])
    return out


def padding(x: Any, steps: int) -> Any:
    """Every step reads unwritten rows, so each is followed to see that none reaches the output."""
    out = nl.ndarray((64, 512), x.dtype, nl.shared_hbm)
    for _ in range(steps):
        tile = nl.ndarray(x.shape, x.dtype, nl.sbuf)
        nisa.dma_copy(tile[:64], x[:64])
        nisa.tensor_scalar(tile, tile, nl.add, 1.0)
        nisa.dma_copy(out, tile[:64])
    return out


def decode(x: Any, steps: int) -> Any:
    """Appends a token to a cache, then reads the cache so far: many views that overlap."""
    cache, sums = (nl.ndarray((128, steps), x.dtype, nl.sbuf) for _ in range(2))
    for step in range(steps):
        nisa.dma_copy(cache[:, step : step + 1], x[:, :1])
        nisa.tensor_reduce(sums[:, step : step + 1], nl.add, cache[:, : step + 1], axis=1)
    out = nl.ndarray(sums.shape, x.dtype, nl.shared_hbm)
    nisa.dma_copy(out, sums)
    return out


def scatters(x: Any, steps: int) -> Any:
    """Indirect stores, each at an offset of its own."""
    out, rows = nl.ndarray((128, steps), x.dtype, nl.shared_hbm), nl.ndarray((128, 1), nl.int32)
    nisa.iota(rows, [[0, 1]], channel_multiplier=1)
    for step in range(steps):
        column = out.ap([[steps, 128], [1, 1]], offset=step, vector_offset=rows)
        nisa.dma_copy(column, nl.load(x[:, :1]))
    return out


def rows_then_columns(x: Any, steps: int) -> Any:
    scratch, out = (nl.ndarray((steps, steps), x.dtype, hbm) for hbm in (nl.hbm, nl.shared_hbm))
    for step in range(steps):
        nisa.dma_copy(scratch[step : step + 1], x.ap([[1, 1], [1, steps]]))
    for step in range(steps):
        nisa.dma_copy(out[:, step : step + 1], scratch[:, step : step + 1])
    return out


def barriers(x: Any, steps: int) -> Any:
    """Two cores, with a barrier after each store."""
    out = nl.ndarray((128, steps), x.dtype, nl.shared_hbm)
    for step in range(nl.program_id(0), steps, 2):
        nisa.dma_copy(out[:, step : step + 1], nl.load(x[:, :1]))
        nki.lnc.core_barrier(out, (0, 1))
    return out


def ranks(x: Any, steps: int) -> Any:
    """One all-reduce over `steps` ranks."""
    mine, total, out = (nl.ndarray((128, 16), x.dtype, nl.shared_hbm, name=name) for name in "abc")
    nisa.dma_copy(mine, nl.load(x[:, :16]))
    ncc.all_reduce([mine], [total], ncc.ReplicaGroup([range(steps)]), nl.add)
    nisa.dma_copy(out, total)
    return out


def measure(kernel: Callable[..., Any], steps: int, lnc: int = 1) -> None:
    x = np.ones((128, 512), np.float32)

    def run(steps: int) -> wb.Run:
        given = wb.PerRank([x] * steps) if kernel is ranks else x
        return wb.run(kernel, given, steps, runner="emulator", target="trn2", lnc=lnc)

    short, long = run(steps).trace, run(10 * steps).trace
    assert check(long, kernel) == []
    work = (lambda: run(steps), lambda: check(short, kernel), lambda: check(long, kernel))
    whole, few, many = best_seconds(*work, repeats=3)
    name, sizes = kernel.__name__, f"from {len(short):,} to {len(long):,} instructions"
    each = f"{few / len(short) * 1e6:.1f} us an instruction"
    report(f"{name} ({each}): checks against the whole run", few / whole, "under 0.5")
    report(f"{name}: time {sizes}", many / few, "at most 13")
    report(f"{name}: memory {sizes}", peak_bytes(work[2]) / peak_bytes(work[1]), "at most 13")


if __name__ == "__main__":
    for kernel in (fresh_tiles, matmuls):
        measure(kernel, 1_000)
    measure(small_transfers, 1_000, lnc=2)
    for kernel in (padding, decode, scatters, rows_then_columns):
        measure(kernel, 256)
    measure(barriers, 256, lnc=2)
    measure(ranks, 64)
