"""How near `auto` comes to the best config, and how emulating a reduction scales.

    python benchmarks/reductions.py [--seed 3] [--problems 60] [--margin 1.5]

Every time but the emulator's is modelled. Tracing a hopeless config takes minutes, so one that the
planner's closed form puts at more than `margin` times auto's modelled time is left out. The closed
form was fitted to the problems of seeds 0 to 2.
"""

import argparse
import itertools
from collections import Counter
from typing import Any

import numpy as np
from compare import best_seconds, peak_bytes, report

import workbench as wb
from workbench.reduce import Batched, Blocked, OneHot, Presorted, Sorted, explain, segment_sum

FLAGS = (True, False)
METHODS = ("matmul", "multiply", "scatter_set", "select")
CONFIGS = [
    *(OneHot(*options) for options in itertools.product(METHODS, FLAGS)),
    *(Batched(*options) for options in itertools.product([2**k for k in range(12)], FLAGS, FLAGS)),
    *(Blocked(128 * 2**k, 1, 2**r) for k in range(12) for r in range(10)),
    *(Blocked(384 * 2**k) for k in range(10)),
    *(Blocked(2048 * 4**k, 2) for k in range(4)),
    *(Sorted(256 * k) for k in (1, 2, 4, 8, 12, 16, 24, 32)),
    *(Presorted(128 * b, 128 * w) for b in (1, 2, 3, 4, 8, 16) for w in (1, 2, 3, 4, 8)),
]
CHIPS = [("trn1", 1), ("trn2", 1), ("trn2", 2), ("trn3", 2)]


def draw_problem(draw: np.random.Generator) -> tuple[str, tuple[Any, ...], dict[str, Any]]:
    """Wide rows and many bins take long to trace, so they get fewer points."""
    kind = draw.choice(["rows", "rows", "counts", "trees", "embedding", "graph", "max"])
    wide = kind in ("embedding", "graph") or (kind == "max" and draw.random() < 0.5)
    bins = int(2 ** draw.uniform(1, {"trees": 9, "rows": 18}.get(kind, 16)))
    rows = int(2 ** draw.uniform(*((4, 10) if wide else (0, 5))))
    points = int(2 ** draw.uniform(9, 14 if wide or bins * rows > 2**12 else 19))
    target, lnc = CHIPS[draw.integers(len(CHIPS))]
    options: dict[str, Any] = {"target": target, "lnc": lnc, "axis": 0 if wide else -1}
    dtype = draw.choice(["float32", "bfloat16", "int32"][: 3 if kind == "rows" else 2])
    values = wb.Spec((points, rows) if wide else (rows, points), dtype)
    indices = wb.Spec((rows, points) if kind == "trees" else points, "int32")
    if kind == "graph":
        options |= {"indices_are_sorted": True, "take": indices if draw.random() < 0.5 else None}
    if kind == "max" and not wide:
        bins = min(bins, 2**11 // rows)
    return str(kind), (1 if kind == "counts" else values, indices, bins), options


def survey(seed: int, problems: int, margin: float) -> None:
    draw, ratios, errors, winners = np.random.default_rng(seed), [], [], Counter[str]()
    for _ in range(problems):
        kind, arguments, options = draw_problem(draw)
        op = "max" if kind == "max" else "sum"
        reduce, choice = getattr(wb.reduce, f"segment_{op}"), explain(*arguments, op=op, **options)
        times = {choice.config: (auto := wb.estimate(reduce, *arguments, **options).total_ns)}
        for config in CONFIGS:
            if isinstance(config, Blocked) and config.block_size >= 2 * arguments[1].shape[-1]:
                continue  # the same kernel as with a smaller block
            try:
                rival = explain(*arguments, config, op=op, **options)
            except ValueError:
                continue
            if rival.rough_ns < margin * auto and rival.config not in times:
                times[rival.config] = wb.estimate(reduce, *arguments, config, **options).total_ns
                errors.append(rival.rough_ns / times[rival.config])
        best = min(times, key=times.__getitem__)
        ratios.append(auto / times[best])
        winners[type(best).__name__] += 1
        print(f"{ratios[-1]:.2f} {kind}", *arguments, options, choice.config, best, flush=True)
    print(f"closed form / model over {len(errors)} configs: {min(errors):.2f} to {max(errors):.2f}")
    print(f"the best: {dict(winners)}; the median of auto / best: {np.median(ratios):.2f}")
    report(f"auto / best config, worst of {problems} problems", max(ratios), "at most 1.15")


def emulation() -> None:
    generator = np.random.default_rng(0)
    values = generator.standard_normal(2**22, np.float32)
    indices = generator.integers(0, 64, 2**22, np.int32)

    def emulate(points: int) -> wb.Run:
        return segment_sum(values[:points], indices[:points], 64, runner="emulator", target="trn1")

    for exponent in (20, 22):
        ratio = peak_bytes(lambda points=2**exponent: emulate(points)) / (8 * 2**exponent)
        report(f"emulating 2^{exponent} points into 64 bins: peak memory / input", ratio, "bounded")
    small, large = best_seconds(lambda: emulate(2**20), lambda: emulate(2**22), repeats=3)
    report("emulation time, 2^22 points / 2^20", large / small, "about 4")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=3)
    parser.add_argument("--problems", type=int, default=60)
    parser.add_argument("--margin", type=float, default=1.5)
    options = parser.parse_args()
    emulation()
    survey(options.seed, options.problems, options.margin)
