"""The random generators against NumPy and against trnrand 0.5.0 (the `bench` extra)."""

import numpy as np
from compare import best_seconds, peak_bytes, report

import workbench as wb

N = 2**20
TILE_SET_BYTES = 24 * 2**20  # all of trn1's SBUF


def emulator_time() -> None:
    generator = np.random.Generator(np.random.Philox(0))
    ours, numpy = best_seconds(
        lambda: wb.random.normal(N, seed=0, runner="emulator", target="trn1"),
        lambda: generator.standard_normal(N),
        repeats=9,
    )
    report("2^20 normals: emulator's time over NumPy's", ours / numpy, "at most 25")


def emulator_memory() -> None:
    for n in (N, 4 * N, 16 * N):
        peak = peak_bytes(lambda n=n: wb.random.normal(n, seed=0, runner="emulator", target="trn1"))
        what = f"2^{n.bit_length() - 1} normals: peak memory over the output plus one SBUF"
        report(what, peak / (4 * n + TILE_SET_BYTES), "level as n grows")


def reference_time() -> None:
    from trnrand.nki.dispatch import philox_uniform_cpu

    ours, theirs = best_seconds(
        lambda: wb.random.uniform(N, seed=0, runner="reference"),
        lambda: philox_uniform_cpu(N, seed=0),
        repeats=15,
    )
    report("2^20 uniforms: trnrand's CPU time over the reference's", theirs / ours, "at least 3")


def modelled_time() -> None:
    from trnrand.nki.dispatch import philox4x32_kernel

    lanes = [wb.Spec((128, 1), np.int32) for _ in range(3)]
    theirs = wb.estimate(philox4x32_kernel, *lanes, target="trn1")
    ours = wb.estimate(wb.random.bits, N, target="trn1")
    what = "Modelled time a word on trn1: trnrand's kernel over ours"
    report(what, (theirs.total_ns / 512) / (ours.total_ns / N), "at least 100")


if __name__ == "__main__":
    emulator_time()
    emulator_memory()
    reference_time()
    modelled_time()
