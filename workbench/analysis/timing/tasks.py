"""Tasks, each a stretch of work on some of a core's resources, and what each must wait for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

LANES = ("tensor", "vector", "scalar", "gpsimd", "dma issue", "dma", "sync", "collective")
ENGINES = tuple(lane for lane in LANES if lane != "dma issue")
DISPLAY_NAMES = {
    "tensor": "Tensor",
    "vector": "Vector",
    "scalar": "Scalar",
    "gpsimd": "GpSimd",
    "dma issue": "DMA issue",
    "dma": "DMA",
    "sync": "Sync",
    "collective": "Collective",
}

# A core's resources, one bit each. Tasks that share a bit cannot overlap.
TENSOR, VECTOR, SCALAR, GPSIMD, SYNC, COLLECTIVE = (1 << bit for bit in range(6))
SBUF_PORT, PSUM_PORT, SYNC_DGE, SCALAR_DGE, GPSIMD_DMA = (1 << bit for bit in range(6, 11))
ARRAY_HALF = 1 << 11  # the rows of Tensor's array that a contraction of 64 or less leaves idle
FIRST_DMA_ENGINE = 1 << 12
SEQUENCERS = {"tensor": TENSOR, "vector": VECTOR, "scalar": SCALAR, "gpsimd": GPSIMD, "sync": SYNC}
_TIMES = "busy_ns", "result_ns", "signal_ns", "hbm_ns"


@dataclass(frozen=True, slots=True)
class Task:
    lane: str
    resources: int
    busy_ns: float
    result_ns: float = 0.0  # from the end of `busy_ns` until what it wrote can be read
    signal_ns: float = 0.0  # and from then until another engine knows it
    hbm_ns: float = 0.0  # how long it would take if only HBM, which two cores share, set its pace
    hbm_bytes: tuple[int, int] = (0, 0)  # read and written
    is_rare: bool = False  # a kind of DMA that few published timings cover

    def scaled(self, factor: float) -> Task:
        times = {name: factor * getattr(self, name) for name in _TIMES}
        return replace(self, **times)


# Why one node waits for another.
DATA, ORDER, ISSUE, SBUF_SPACE, PSUM_SPACE, MEETING = range(6)
Wait = tuple[int, int]  # the node waited for, and why

JOIN = Task("", 0, 0.0)  # takes no time: stands for all that it waits for
_FEW = 4


@dataclass
class Graph:
    """Nodes in program order, which is also their priority."""

    tasks: list[Task] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)  # of the instruction that caused each
    waits: list[list[Wait]] = field(default_factory=list)
    first_nodes: list[int] = field(default_factory=list)  # of each instruction
    last_nodes: list[int] = field(default_factory=list)
    spills: dict[int, int] = field(default_factory=dict)  # node: bytes to HBM, or negative from it

    def add(self, task: Task, position: int, waits: list[Wait]) -> int:
        self.tasks.append(task)
        self.positions.append(position)
        self.waits.append(waits)
        return len(self.tasks) - 1

    def few(self, nodes: Sequence[int], position: int) -> Sequence[int]:
        """`nodes`, or if they are many, one node that is done when all of them are."""
        if len(nodes) <= _FEW:
            return nodes
        return (self.add(JOIN, position, [(node, ORDER) for node in nodes]),)
