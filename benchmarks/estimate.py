"""How long `wb.estimate` takes, against NumPy additions and against a kernel a tenth the size."""

from functools import partial
from typing import Any

import numpy as np
from compare import best_seconds, report

import workbench as wb

import nki.isa as nisa
import nki.language as nl

COUNT = 100_000
TILE = (128, 512)


def additions_in_place(x: Any, count: int) -> None:
    tile = nl.ndarray(x.shape, x.dtype, buffer=nl.sbuf)
    nisa.dma_copy(tile, x)
    for _ in range(count - 1):
        nisa.tensor_tensor(tile, tile, tile, nl.add)


def vector_add(a: Any, b: Any, width: int) -> Any:
    result = nl.ndarray(a.shape, a.dtype, buffer=nl.shared_hbm)
    for start in range(0, a.shape[1], width):
        columns = slice(start, start + width)
        total, left, right = (nl.ndarray((a.shape[0], width), a.dtype) for _ in range(3))
        nisa.dma_copy(left, a[:, columns])
        nisa.dma_copy(right, b[:, columns])
        nisa.tensor_tensor(total, left, right, nl.add)
        nisa.dma_copy(result[:, columns], total)
    return result


def estimate_on_one_tile(count: int) -> float:
    return wb.estimate(additions_in_place, wb.Spec(TILE, "float32"), count, target="trn2").total_ns


def estimate_streaming(count: int) -> float:
    """The costlier case: three of four instructions are DMAs, each with a new tile and slice."""
    x = wb.Spec((TILE[0], TILE[1] * count // 4), "float32")
    return wb.estimate(vector_add, x, x, TILE[1], target="trn2").total_ns


def numpy_additions() -> None:
    total, step = np.zeros(TILE, np.float32), np.ones(TILE, np.float32)
    for _ in range(COUNT):
        total += step


def main() -> None:
    cases = ("one tile", estimate_on_one_tile, 3.0), ("streaming", estimate_streaming, 5.6)
    for name, estimate, goal in cases:
        ours, numpy = best_seconds(partial(estimate, COUNT), numpy_additions, repeats=3)
        report(
            f"estimate of 10^5 instructions ({name}) / NumPy additions", ours / numpy, f"<= {goal}"
        )
        (larger,) = best_seconds(partial(estimate, 10 * COUNT), repeats=1)
        report(f"estimate of 10^6 instructions ({name}) / of 10^5", larger / ours, "about 10")


if __name__ == "__main__":
    main()
