"""The emulator's speed and memory, with every check on, against NumPy and against itself."""

from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any
from unittest.mock import patch

import ml_dtypes
import numpy as np
from compare import best_seconds, peak_bytes, report

import workbench as wb
from workbench.core.process import frames
from workbench.emulator.machine import cores

import nki
import nki.isa as nisa
import nki.language as nl

TILE = (128, 512)
REPEATS = 2000
MATMUL_SIZE = 2048


@nki.jit
def add_repeatedly(x: Any, times: int) -> Any:
    total, term = nl.load(x), nl.load(x)
    for _ in range(times):
        nisa.tensor_tensor(total, total, term, nl.add)
    out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
    nisa.dma_copy(out, total)
    return out


@nki.jit
def add_into_new_tiles(x: Any, times: int) -> Any:
    total, term = nl.load(x), nl.load(x)
    for _ in range(times):
        earlier, total = total, nl.ndarray(x.shape, x.dtype)
        nisa.tensor_tensor(total, earlier, term, nl.add)
    out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
    nisa.dma_copy(out, total)
    return out


@nki.jit
def tiled_matmul(left_t: Any, right: Any) -> Any:
    """The plainest tiling: both operands are loaded for every `nc_matmul`."""
    (depth, height), width = left_t.shape, right.shape[1]
    out = nl.ndarray((height, width), nl.float32, buffer=nl.shared_hbm)
    for m in range(0, height, 128):
        for n in range(0, width, 512):
            total = nl.ndarray(TILE, nl.float32, buffer=nl.psum)
            for k in range(0, depth, 128):
                stationary = nl.ndarray((128, 128), left_t.dtype)
                moving = nl.ndarray(TILE, right.dtype)
                nisa.dma_copy(stationary, left_t[k : k + 128, m : m + 128])
                nisa.dma_copy(moving, right[k : k + 128, n : n + 512])
                nisa.nc_matmul(total, stationary, moving)
            result = nl.ndarray(TILE, nl.float32)
            nisa.tensor_copy(result, total)
            nisa.dma_copy(out[m : m + 128, n : n + 512], result)
    return out


def emulated(kernel: Any, *args: Any) -> Callable[[], np.ndarray]:
    def work() -> np.ndarray:
        run = wb.run(kernel, *args, runner="emulator", target="trn1")
        assert not run.findings, run.findings
        return run.output

    return work


def elementwise_time() -> None:
    x = np.ones(TILE, np.float32)
    total = x.copy()

    def in_numpy() -> None:
        for _ in range(REPEATS):
            np.add(total, x, out=total)

    ours, numpy = best_seconds(emulated(add_repeatedly, x, REPEATS), in_numpy, repeats=9)
    report(
        "(128, 512) float32 tensor_tensor: time over NumPy's in place", ours / numpy, "at most 5"
    )


def matmul_time() -> None:
    shape = (2, MATMUL_SIZE, MATMUL_SIZE)
    narrow = np.random.default_rng(0).standard_normal(shape, np.float32).astype(ml_dtypes.bfloat16)
    left_t, right = narrow.astype(np.float32)
    work = emulated(tiled_matmul, *narrow)
    np.testing.assert_allclose(work(), left_t.T @ right, atol=1e-3)
    ours, numpy = best_seconds(work, lambda: left_t.T @ right, repeats=9)
    report("Tiled 2048^3 bfloat16 matmul: time over NumPy's in float32", ours / numpy, "at most 5")


def growth() -> None:
    x = np.ones((128, 8), np.float32)
    for kernel, tiles in ((add_repeatedly, "in place"), (add_into_new_tiles, "a new tile each")):
        short, long = (emulated(kernel, x, times) for times in (10**4, 10**5))
        fewer, more = best_seconds(short, long, repeats=3)
        what = f"10^5 instructions over 10^4, {tiles}"
        report(f"{what}: time", more / fewer, "about 10")
        report(f"{what}: peak memory", peak_bytes(long) / peak_bytes(short), "about 10")


def call_stacks() -> None:
    """Against recording the innermost line alone. Small tiles leave the least else to do."""

    def innermost_line(frame: FrameType, known: object) -> Any:
        while frames.AUTHOR_OF[frame.f_code.co_filename] != frames.USERS and frame.f_back:
            frame = frame.f_back
        return ((frame.f_code.co_filename, frame.f_lineno),)

    def through_a_helper(x: Any, times: int) -> Any:
        return add_into_new_tiles(x, times)

    def without_stacks(work: Callable[[], object]) -> None:
        with patch.object(cores, "users_frames", innermost_line):
            work()

    for shape in ((128, 8), TILE):
        work = emulated(through_a_helper, np.ones(shape, np.float32), REPEATS)
        whole, one = best_seconds(work, partial(without_stacks, work), repeats=15)
        report(f"{shape} tiles: time with call stacks over one line", whole / one, "at most 1.1")


if __name__ == "__main__":
    elementwise_time()
    matmul_time()
    growth()
    call_stacks()
