"""When each on-chip tile is live, and how much of SBUF or PSUM the live tiles take."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from workbench.core.platform.targets import PARTITIONS, QUADRANT, Target
from workbench.core.trace import ON_CHIP, Buffer, Instruction

# A tile starts at a multiple of 32 partitions, so short tiles can stack in one column range.
QUADRANTS = PARTITIONS // QUADRANT


class Lifetime(NamedTuple):
    """A tile, and the trace positions of the first and the last instruction that touch it."""

    buffer: Buffer
    first: int
    last: int


def lifetimes(instructions: Iterable[Instruction], hbm: bool = False) -> list[Lifetime]:
    """One for each tile that is touched, in order of first use. `hbm` adds the HBM tensors."""
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    for position, instruction in enumerate(instructions):
        for region in instruction.reads + instruction.writes:
            buffer = region.buffer
            if buffer not in last:
                first[buffer] = position
            last[buffer] = position
    return [Lifetime(b, at, last[b]) for b, at in first.items() if hbm or b.space in ON_CHIP]


def capacity(space: str, target: Target) -> int:
    """Bytes in each partition that a kernel may use."""
    return target.sbuf_usable_bytes if space == "sbuf" else target.psum_partition_bytes


def width(buffer: Buffer, target: Target) -> int:
    """Bytes that a tile takes in each of its partitions. The compiler hands out PSUM by banks."""
    if buffer.space == "psum" and buffer.address is None:
        return -(-buffer.row_bytes // target.psum_bank_bytes) * target.psum_bank_bytes
    return buffer.row_bytes


def footprint(buffer: Buffer, target: Target) -> float:
    """A tile's width averaged over all partitions: the part of `capacity` that it takes."""
    quadrants = -(-buffer.partitions // QUADRANT)
    return width(buffer, target) * (quadrants if quadrants <= 2 else QUADRANTS) / QUADRANTS


def occupancy(
    lives: Sequence[Lifetime], starts: Sequence[float], ends: Sequence[float], target: Target
) -> tuple[np.ndarray, np.ndarray]:
    """A step function for one memory: the moments of change, and the bytes in use from each on.

    Tile i is live from `starts[i]` up to `ends[i]`, in positions or in time. Bytes that several
    addressed tiles share count once.
    """
    moments = np.concatenate([ends, starts])
    order = np.argsort(moments, kind="stable")
    sizes = np.array([0.0 if t.buffer.address else footprint(t.buffer, target) for t in lives])
    used = np.cumsum(np.concatenate([-sizes, sizes])[order])
    if any(life.buffer.address for life in lives):
        used += _addressed_bytes([life.buffer for life in lives], order.tolist())
    moments = moments[order]
    settled = np.diff(moments, append=np.inf) > 0
    return moments[settled], used[settled]


def _addressed_bytes(buffers: list[Buffer], events: list[int]) -> np.ndarray:
    """The area under addressed tiles after each event. Events count all ends, then all starts."""
    edges = sorted({edge for buffer in buffers if buffer.address for edge in buffer.columns})
    column = {edge: number for number, edge in enumerate(edges)}
    widths = np.diff(edges) / QUADRANTS
    tiles_over = np.zeros((QUADRANTS, len(widths)), np.int64)
    changes = np.zeros(len(events))
    for step, event in enumerate(events):
        begins, number = divmod(event, len(buffers))
        buffer = buffers[number]
        if buffer.address:
            partition, (start, end) = buffer.address[0], buffer.columns
            rows = slice(partition // QUADRANT, -(-(partition + buffer.partitions) // QUADRANT))
            columns = slice(column[start], column[end])
            cells = tiles_over[rows, columns]
            before = (cells > 0).sum(axis=0)
            cells += 1 if begins else -1
            changes[step] = ((cells > 0).sum(axis=0) - before) @ widths[columns]
    return np.cumsum(changes)
