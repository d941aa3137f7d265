"""How far the modelled latency could be off, from the assumptions that a trace is sensitive to.

Each assumption gives other durations to some tasks. Its effect is what those add to the critical
path, or to the busiest engine if that is more. Assumptions are independent, so their effects add
as squares.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from workbench.analysis.timing.costs import tasks_alone
from workbench.analysis.timing.passes import may_move
from workbench.analysis.timing.schedule import Schedule
from workbench.analysis.timing.tasks import ARRAY_HALF, LANES
from workbench.core import text

# How far each kind of figure may be off: factors for the fast and for the slow end.
_ENGINE_RATES = 0.92, 1.12
_GPSIMD_RATES = 0.7, 1.4
_DMA_RATES = 0.92, 1.15
_SPILLS = 0.7, 1.6
_COLLECTIVES = 0.7, 1.6
_LAUNCH = 0.4, 1.4
# Of the other engines' work that the schedule hides behind the busiest, the share that may show.
_EXPOSED = 0.2
# Of the time in which the busiest engine waits, the share that a better schedule may save.
_SAVED = 0.5


class Assumption(NamedTuple):
    """Something that is not known, and what it may take from the total or add to it."""

    name: str
    less_ns: float
    more_ns: float


class Range(tuple[float, float]):
    """`(low, high)` in nanoseconds. `assumptions` has the most telling first."""

    assumptions: tuple[Assumption, ...]

    @property
    def largest(self) -> str:
        """The name of the assumption that moves the total most."""
        return self.assumptions[0].name if self.assumptions else ""

    def __str__(self) -> str:
        cause = f", mostly from {self.largest}" if self.assumptions else ""
        return f"{text.duration(self[0])} to {text.duration(self[1])}{cause}"


def latency_range(schedule: Schedule) -> Range:
    found = list(_Sensitivity(schedule).assumptions()) if len(schedule.trace) else []
    found = [one for one in found if one.less_ns or one.more_ns]
    total_ns = schedule.total_ns
    # As ratios, so that several large savings cannot pass zero.
    faster = math.hypot(*(math.log(1 - one.less_ns / total_ns) for one in found))
    slower = math.hypot(*(math.log(1 + one.more_ns / total_ns) for one in found))
    result = Range((total_ns * math.exp(-faster), total_ns * math.exp(slower)))
    result.assumptions = tuple(sorted(found, key=lambda one: -one.less_ns - one.more_ns))
    return result


class _Sensitivity:
    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self.durations = schedule.durations
        self.critical = _critical_nodes(schedule)
        self.spills = np.zeros(len(self.durations), bool)
        self.spills[list(schedule.spills)] = True
        # By core and lane. DMAs overlap each other, so a lane is busy for less than their sum.
        self.busy = np.stack([schedule.busy_by_core(schedule.in_lane(n)) for n in LANES], axis=1)
        self.sums = self._by_lane(self.durations)
        # Instructions of one form share their task, so one of each stands for the rest.
        identities = np.fromiter(map(id, schedule.graph.tasks), np.int64, len(self.durations))
        identities[self.spills | ~schedule.is_task] = 0
        _, self.samples, self.forms = np.unique(identities, return_index=True, return_inverse=True)

    def assumptions(self) -> Iterator[Assumption]:
        schedule, lane = self.schedule, self.schedule.in_lane
        launch_ns = schedule.launch_ns
        yield Assumption("the launch", launch_ns * (1 - _LAUNCH[0]), launch_ns * (_LAUNCH[1] - 1))
        yield self._overlap()
        engines = lane("tensor") | lane("vector") | lane("scalar")
        yield self._scaled("the engines' rates", engines, *_ENGINE_RATES)
        yield self._scaled("GpSimd's rates", lane("gpsimd"), *_GPSIMD_RATES)
        yield self._scaled("the DMA engines' rate", lane("dma"), *_DMA_RATES)
        yield self._scaled("what the compiler spills", self.spills, *_SPILLS)
        yield self._scaled("the fabric between chips", lane("collective"), *_COLLECTIVES)
        yield self._between("how DMA descriptors are built", self._recosted(static_dmas=True), 0.0)
        slow_paths = self._recosted(trusts_fast_paths=False)
        yield self._between("the engines' rates on strided and mixed types", 0.0, slow_paths)
        yield self._engine_choice()
        yield self._throttling()

    def _overlap(self) -> Assumption:
        running_ns = self.schedule.total_ns - self.schedule.launch_ns
        engines = [n for n, lane in enumerate(LANES) if lane not in ("dma issue", "sync")]
        hidden_ns = max(self.busy[:, engines].sum(axis=1).max() - running_ns, 0.0)
        waiting_ns = max(running_ns - self.busy.max(), 0.0)
        name = "how well the compiler overlaps the engines"
        return Assumption(name, float(_SAVED * waiting_ns), float(_EXPOSED * hidden_ns))

    def _engine_choice(self) -> Assumption:
        """Half of what may move leaves Vector, or all that moved to Scalar is on Vector."""
        schedule = self.schedule
        movable = np.array([may_move(schedule.trace[p]) for p in schedule.positions[self.samples]])
        movable = movable[self.forms] & ~self.spills
        less_ns = -self._effect(-0.5 * self.durations * (movable & schedule.in_lane("vector")))
        moved = self._by_lane(self.durations * movable)[:, LANES.index("scalar")]
        vector_ns = schedule.launch_ns + (self.busy[:, LANES.index("vector")] + moved).max()
        more_ns = max(float(vector_ns) - schedule.total_ns, 0.0) / 2
        return Assumption("which engine the compiler picks", less_ns, more_ns)

    def _throttling(self) -> Assumption:
        """Tensor is never limited, or it is for half of the work that fills half of the array."""
        schedule, tensor = self.schedule, self.schedule.in_lane("tensor")
        unlimited = np.array([task.busy_ns for task in schedule.graph.tasks])
        shallow = tensor & (schedule.resources & ARRAY_HALF == 0)
        limited = unlimited / schedule.target.throttled_share
        faster = (unlimited - self.durations) * tensor
        return self._between(
            "Tensor's throttling", faster, (limited - self.durations) * shallow / 2
        )

    def _recosted(self, **figures: Any) -> np.ndarray:
        """What each node gains in time if those figures change."""
        schedule = self.schedule
        targets = schedule.target, replace(schedule.target, **figures)
        changes = np.zeros(len(self.samples))
        for form, node in enumerate(self.samples.tolist()):
            lane = LANES[schedule.lanes[node]]
            if schedule.lanes[node] < 0 or self.spills[node] or lane == "collective":
                continue
            instruction = schedule.trace[int(schedule.positions[node])]
            if lane == "tensor" and instruction.engine != lane:  # a broadcast
                continue
            if lane == "scalar":
                instruction = replace(instruction, engine=lane)
            for sign, target in zip((-1, 1), targets, strict=True):
                tasks = tasks_alone(instruction, target, schedule.trace.lnc)
                changes[form] += sign * sum(task.busy_ns for task in tasks if task.lane == lane)
        return changes[self.forms]

    def _scaled(self, name: str, chosen: np.ndarray, fast: float, slow: float) -> Assumption:
        durations = self.durations * chosen
        return self._between(name, durations * (fast - 1), durations * (slow - 1))

    def _between(self, name: str, fast: np.ndarray | float, slow: np.ndarray | float) -> Assumption:
        return Assumption(name, max(-self._effect(fast), 0.0), max(self._effect(slow), 0.0))

    def _effect(self, changes: np.ndarray | float) -> float:
        if not isinstance(changes, np.ndarray) or not changes.any():
            return 0.0
        busy = self.busy * (1 + self._by_lane(changes) / np.maximum(self.sums, 1e-9))
        on_busiest = self.schedule.launch_ns + busy.max() - self.schedule.total_ns
        return float(max(changes[self.critical].sum(), on_busiest))

    def _by_lane(self, values: np.ndarray) -> np.ndarray:
        return self.schedule.by_lane(values, self.schedule.cores, self.schedule.core_count)


def _critical_nodes(schedule: Schedule) -> list[int]:
    causes, node, nodes = schedule.causes.tolist(), int(np.argmax(schedule.done)), []
    while node >= 0:
        nodes.append(node)
        node = causes[node]
    return nodes
