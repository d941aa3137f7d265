"""How much of SBUF and PSUM is in use over time."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from workbench.analysis import lifetimes
from workbench.analysis.timing.schedule.schedules import Schedule
from workbench.core import text
from workbench.core.arguments import one_of
from workbench.core.showable import Card, Showable, Table
from workbench.core.trace import ON_CHIP


class Usage(NamedTuple):
    """One memory of one core: `used_bytes[i]` in each partition, from `moments_ns[i]` on."""

    space: str
    rank: int
    core: int
    capacity_bytes: int
    moments_ns: np.ndarray
    used_bytes: np.ndarray

    @property
    def peak_bytes(self) -> float:
        return float(self.used_bytes.max(initial=0.0))


@dataclass(frozen=True, eq=False, repr=False)
class Occupancy(Showable):
    """A tile takes space from the start of its first instruction to the end of its last."""

    memories: tuple[Usage, ...]
    total_ns: float

    def peak_bytes(self, space: str) -> float:
        """The most that any core holds in one partition of "sbuf" or "psum"."""
        one_of("space", space, ON_CHIP)
        return max(usage.peak_bytes for usage in self.memories if usage.space == space)

    def _card(self) -> Card:
        several_ranks = self.memories[-1].rank > 0
        rows = []
        for usage in self.memories:
            mean = usage.used_bytes[:-1] @ np.diff(usage.moments_ns) / (self.total_ns or 1.0)
            rank = f"rank {usage.rank} " if several_ranks else ""
            sizes = map(text.size, (usage.peak_bytes, mean, usage.capacity_bytes))
            rows.append([f"{rank}core {usage.core} {usage.space.upper()}", *sizes])
        header = ["each partition of", "peak (modelled)", "mean", "capacity"]
        return Card("SBUF and PSUM in use", Table(header, rows, right=(1, 2, 3)), headline="")


def occupancy(schedule: Schedule) -> Occupancy:
    trace, target = schedule.trace, schedule.target
    starts, ends = schedule.starts.tolist(), schedule.ends.tolist()
    stays = defaultdict(list)
    for buffer, nodes in schedule.stays:
        stays[buffer.memory].append((buffer, nodes))
    memories = []
    for rank, core in np.ndindex(trace.ranks, trace.lnc):
        for space in ON_CHIP:
            own = stays[rank, core, space]
            moments, used = lifetimes.occupancy(
                [lifetimes.Lifetime(buffer, nodes[0], nodes[-1]) for buffer, nodes in own],
                [min(starts[node] for node in nodes) for _, nodes in own],
                [max(ends[node] for node in nodes) for _, nodes in own],
                target,
            )
            capacity = lifetimes.capacity(space, target)
            memories.append(Usage(space, rank, core, capacity, moments, used))
    return Occupancy(tuple(memories), schedule.total_ns)
