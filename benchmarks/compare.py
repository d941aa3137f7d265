"""Side-by-side measurement, shared by the benchmarks."""

import gc
import time
import tracemalloc
from collections.abc import Callable


def best_seconds(*contenders: Callable[[], object], repeats: int = 5) -> list[float]:
    """Each one's best wall time. They take turns, so a busy machine slows them alike."""
    best = [float("inf")] * len(contenders)
    for _ in range(repeats):
        for position, contender in enumerate(contenders):
            gc.collect()
            start = time.perf_counter()
            contender()
            best[position] = min(best[position], time.perf_counter() - start)
    return best


def peak_bytes(work: Callable[[], object]) -> int:
    """The most memory that Python and NumPy held for `work` at any moment."""
    gc.collect()
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def report(what: str, ratio: float, goal: str) -> None:
    print(f"{what:<72} {ratio:8.2f}x  (goal: {goal})", flush=True)
