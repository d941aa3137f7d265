"""A task: one stretch of work on a set of a core's resources. An instruction has one or two."""

from __future__ import annotations

from dataclasses import dataclass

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


@dataclass(frozen=True, slots=True)
class Task:
    lane: str
    resources: int
    busy_ns: float
    result_ns: float = 0.0  # from the end of `busy_ns` until what it wrote can be read
    signal_ns: float = 0.0  # and from then until another engine knows it

    def scaled(self, factor: float, delay: float) -> Task:
        times = self.busy_ns * factor, self.result_ns * delay, self.signal_ns * delay
        return Task(self.lane, self.resources, *times)
