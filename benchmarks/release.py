"""A run's CPU time against that of an earlier commit: `python benchmarks/release.py [COMMIT]`."""

import gc
import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from compare import report
from emulator import add_into_new_tiles, add_repeatedly, tiled_matmul

import workbench as wb

import nki.isa as nisa
import nki.language as nl

ROOT = Path(__file__).resolve().parents[1]
RELEASE = "906ed58"


def device_loop(x: Any) -> Any:
    total = nl.load(x[:128])

    def add_rows(i: Any) -> None:
        rows = nl.load(x.ap([[64, 128], [1, 64]], scalar_offset=i))
        nisa.tensor_tensor(total, total, rows, nl.add)

    nl.fori_loop(0, 10_000, add_rows)
    out = nl.ndarray(total.shape, x.dtype, buffer=nl.shared_hbm)
    nl.store(out, total)
    return out


def seconds() -> dict[str, float]:
    ones, run = partial(np.ones, dtype=np.float32), partial(wb.run, target="trn2")
    cases = {
        "10,000 additions on one tile": partial(run, add_repeatedly, ones((128, 512)), 10_000),
        "10,000 additions into tiny tiles": partial(run, add_into_new_tiles, ones((1, 1)), 10_000),
        "a 1024^3 matmul": partial(run, tiled_matmul, ones((1024, 1024)), ones((1024, 1024))),
        "2^18 normals": partial(wb.random.normal, 2**18, seed=0, target="trn1"),
        "a device loop of 10,000 iterations": partial(run, device_loop, ones((10_128, 64))),
    }
    best = dict.fromkeys(cases, float("inf"))
    gc.freeze()
    for name, work in [*cases.items()] * 3:
        start = time.process_time()
        work()
        gc.collect()  # or the next case would pay for freeing this one's trace
        best[name] = min(best[name], time.process_time() - start)
    return best


def seconds_in(folder: Path | str) -> dict[str, float]:
    environment = {**os.environ, "PYTHONPATH": str(folder), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, __file__, "--measure"]
    return json.loads(subprocess.check_output(command, env=environment))


def main(commit: str = RELEASE) -> None:
    archive = subprocess.check_output(["git", "archive", commit, "workbench"], cwd=ROOT)
    with tempfile.TemporaryDirectory() as folder, tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(folder, filter="data")
        turns = [(seconds_in(ROOT), seconds_in(folder)) for _ in range(4)]
    for name in turns[0][0]:
        now, then = (min(turn[side][name] for turn in turns) for side in (0, 1))
        report(f"{name}, against {commit}", now / then, "< 1" if "loop" in name else "<= 1.1")


if __name__ == "__main__":
    if sys.argv[1:] == ["--measure"]:
        print(json.dumps(seconds()))
    else:
        main(*sys.argv[1:])
