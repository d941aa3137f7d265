"""How long `wb.estimate` takes, against NumPy additions and against a kernel a tenth the size.

With the path of another checkout, it also compares estimating and printing a matmul with that one.
"""

import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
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


def matmul(a: Any, b: Any) -> Any:
    (depth, rows), columns = a.shape, b.shape[1]
    out = nl.ndarray((rows, columns), a.dtype, buffer=nl.shared_hbm)
    for i in range(0, rows, 128):
        for j in range(0, columns, 512):
            total = nl.ndarray(TILE, nl.float32, buffer=nl.psum)
            for k in range(0, depth, 128):
                left = nl.load(a[k : k + 128, i : i + 128])
                nisa.nc_matmul(total, left, nl.load(b[k : k + 128, j : j + 512]))
            narrow = nl.ndarray(TILE, a.dtype, buffer=nl.sbuf)
            nisa.tensor_copy(narrow, total)
            nl.store(out[i : i + 128, j : j + 512], narrow)
    return out


def time_matmul() -> None:
    """Prints the CPU seconds to estimate and print 99,328 instructions, and their total."""
    a, b = wb.Spec((8192, 4096), "bfloat16"), wb.Spec((8192, 8192), "bfloat16")
    start = time.process_time()
    timeline = wb.estimate(matmul, a, b, target="trn2")
    repr(timeline)
    print(time.process_time() - start, timeline.total_ns)


def against_checkout(other: str) -> None:
    here = Path(__file__).parent
    command = [sys.executable, "-c", "import estimate; estimate.time_matmul()"]

    def timed(checkout: object) -> list[float]:
        env = {**os.environ, "PYTHONPATH": str(checkout)}
        return list(map(float, subprocess.check_output(command, cwd=here, env=env).split()))

    rounds = [(timed(here.parent), timed(Path(other).resolve())) for _ in range(3)]
    (seconds, total_ns), (their_seconds, their_ns) = map(min, zip(*rounds, strict=True))
    report(
        "matmul estimated and printed, other checkout / this one", their_seconds / seconds, ">= 3"
    )
    report("its modelled total, this one / other checkout", total_ns / their_ns, "1")


def main() -> None:
    if sys.argv[1:]:
        return against_checkout(sys.argv[1])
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
