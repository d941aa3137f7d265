"""Time and memory at ten times the instructions: for views that overlap, and for ranks."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from compare import best_seconds, peak_bytes, report

import workbench as wb

import nki
import nki.collectives as ncc
import nki.isa as nisa
import nki.language as nl


def new(shape: tuple[int, int], buffer: Any = nl.shared_hbm) -> Any:
    return nl.ndarray(shape, nl.float32, buffer=buffer)


def decode(x: Any, n: int) -> Any:
    """Append a token to a cache, then read the cache so far."""
    cache, sums, out = new((128, n), nl.sbuf), new((128, n), nl.sbuf), new((128, n))
    for i in range(n):
        nisa.dma_copy(cache[:, i : i + 1], x[:, i : i + 1])
        nisa.tensor_reduce(sums[:, i : i + 1], nl.add, cache[:, : i + 1], axis=1)
    nisa.dma_copy(out, sums)
    return out


def scatter(x: Any, n: int) -> Any:
    """Indirect stores, each at another static offset."""
    out, rows = new(x.shape), nl.ndarray((128, 1), nl.int32, buffer=nl.sbuf)
    nisa.iota(rows, [[0, 1]], channel_multiplier=1)
    for i in range(n):
        column = out.ap([[n, 128], [1, 1]], offset=i, vector_offset=rows, indirect_dim=0)
        nisa.dma_copy(column, nl.load(x[:, i : i + 1]))
    return out


def rows_then_columns(x: Any, n: int) -> Any:
    scratch, out = new((n, n), nl.private_hbm), new((n, n))
    for i in range(n):
        nisa.dma_copy(scratch[i : i + 1], x[0:1])
    for i in range(n):
        nisa.dma_copy(out[:, i : i + 1], scratch[:, i : i + 1])
    return out


def barriers(x: Any, n: int) -> Any:
    """At LNC 2, with a barrier after each store."""
    out = new(x.shape)
    for i in range(nl.program_id(0), n, 2):
        nisa.dma_copy(out[:, i : i + 1], nl.load(x[:, i : i + 1]))
        nki.lnc.core_barrier(out, (0, 1))
    return out


def reduced(x: Any, group: Any) -> Any:
    source, result, out = new(x.shape, nl.private_hbm), new(x.shape, nl.private_hbm), new(x.shape)
    nisa.dma_copy(source, x)
    ncc.all_reduce(srcs=[source], dsts=[result], replica_group=group, op=nl.add)
    nisa.dma_copy(out, result)
    return out


def show_pattern(kernel: Callable[..., Any], n: int) -> None:
    """From shapes alone, since these tensors themselves grow faster than the instructions."""
    x = wb.Spec((128, n), "float32")
    repr(wb.estimate(kernel, x, n, target="trn2", lnc=1 + (kernel is barriers)))


def run_ranks(ranks: int) -> None:
    arrays = wb.PerRank([np.ones((128, 8), np.float32)] * ranks)
    wb.run(reduced, arrays, ncc.ReplicaGroup([range(ranks)]), target="trn2", lnc=1)


def main() -> None:
    patterns = decode, scatter, rows_then_columns, barriers
    cases = [(kernel.__name__, partial(show_pattern, kernel), 400) for kernel in patterns]
    for name, work, size in [*cases, ("ranks", run_ranks, 50)]:
        small, large = partial(work, size), partial(work, 10 * size)
        seconds = best_seconds(small, large, repeats=3)
        report(f"{name}: time at ten times the size", seconds[1] / seconds[0], "<= 13")
        report(f"{name}: memory", peak_bytes(large) / peak_bytes(small), "<= 13")


if __name__ == "__main__":
    main()
