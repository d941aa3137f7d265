"""The fabric's simulation time follows its number of messages, up to 1,024 chips."""

import time

import numpy as np
from compare import best_seconds, report

from workbench import fabric

SIDES = (4, 8, 16, 32)
CASES = ((fabric.Mesh, "hierarchical"), (fabric.Torus, "hierarchical"), (fabric.Torus, "ring"))


def seconds_and_messages(topology: fabric.Torus | fabric.Mesh, algorithm: str) -> tuple[float, int]:
    arrays = np.ones((topology.ranks, 1024), np.float32)
    start = time.perf_counter()
    result = fabric.all_reduce(arrays, topology, algorithm=algorithm)
    seconds = time.perf_counter() - start
    assert all((output == topology.ranks).all() for output in result.outputs)
    if seconds < 2:
        [seconds] = best_seconds(lambda: fabric.all_reduce(arrays, topology, algorithm=algorithm))
    return seconds, result.messages


def main() -> None:
    for grid, algorithm in CASES:
        each = []
        for side in SIDES:
            seconds, messages = seconds_and_messages(grid(side, side), algorithm)
            each.append(seconds / messages)
            print(f"  {side * side:5,} chips {messages:10,} messages {seconds:8.3f} s", flush=True)
        what = f"{grid.__name__}, {algorithm}: time a message, 1,024 chips over 16"
        report(what, each[-1] / each[0], "under 3")


if __name__ == "__main__":
    main()
