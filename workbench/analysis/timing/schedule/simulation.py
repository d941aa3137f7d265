"""Plays a graph on the engines.

Whenever resources are free, the ready task that comes first in the program takes them. That
stands for the compiler, which reorders instructions to keep the engines busy.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from heapq import heappop, heappush

from workbench.analysis.timing.tasks import ARRAY_HALF, DATA, ISSUE, TENSOR, Graph, Task
from workbench.core.platform.targets import Target


class Throttle:
    """One core's Tensor engine. It starts limited, and is limited again when it idles too much."""

    __slots__ = ("_free_since", "_limited", "_ramp_ns", "_reserve_ns", "_share", "_window_ns")

    def __init__(self, target: Target) -> None:
        self._share, self._window_ns = target.throttled_share, target.throttle_window_ns
        self._limited = True
        self._ramp_ns = 0.0  # while limited: how long it has worked without a pause
        self._reserve_ns = 0.0  # while not: how much longer it may idle than it works
        self._free_since = 0.0

    def duration(self, now: float, busy_ns: float, fills_array: bool) -> float:
        """How long work that starts now takes, given its time at the full rate."""
        if (idle_ns := now - self._free_since) > 0:
            self._ramp_ns = 0.0
            self._reserve_ns -= idle_ns
            self._limited |= self._reserve_ns < 0
        if not self._limited:
            self._reserve_ns = min(self._reserve_ns + busy_ns, self._window_ns / 2)
        elif not fills_array:  # half of the array draws too little current to ramp up
            busy_ns, self._ramp_ns = busy_ns / self._share, 0.0
        else:
            limited_ns = min(busy_ns / self._share, self._window_ns - self._ramp_ns)
            busy_ns += limited_ns * (1 - self._share)
            self._ramp_ns += limited_ns
            if self._ramp_ns >= self._window_ns:
                self._limited, self._reserve_ns = False, self._window_ns / 2
        self._free_since = now + busy_ns
        return busy_ns


class _Stack:
    """The HBM that a logical core's two halves share. Each gets at least half of its rate."""

    __slots__ = ("_free_at",)

    def __init__(self) -> None:
        self._free_at = 0.0

    def duration(self, now: float, hbm_ns: float) -> float:
        self._free_at = max(self._free_at, now) + hbm_ns
        return min(self._free_at - now, 2 * hbm_ns)


BUSY = -1  # a reason beside those of the graph: another task held a resource


@dataclass
class Played:
    """For each node: when it ran, which node last held it up (-1 for none), and why."""

    starts: list[float]
    ends: list[float]
    causes: list[int]
    reasons: list[int]


class _Core:
    __slots__ = ("just_ended", "ready", "stack", "taken", "throttle")

    def __init__(self, target: Target, stack: _Stack) -> None:
        self.stack = stack
        self.taken = 0
        self.ready: dict[int, list[int]] = {}  # a heap of nodes for each set of resources
        self.just_ended: list[int] = []
        self.throttle = Throttle(target)


class _Player:
    def __init__(
        self, graph: Graph, core_numbers: list[int], lnc: int, target: Target, launch_ns: float
    ) -> None:
        count = len(graph.tasks)
        self.tasks: list[Task] = graph.tasks
        self.played = Played([launch_ns] * count, [0.0] * count, [-1] * count, [BUSY] * count)
        stacks: dict[int, _Stack] = defaultdict(_Stack)
        cores = {number: _Core(target, stacks[number // lnc]) for number in set(core_numbers)}
        self.cores = [cores[number] for number in core_numbers]
        self.pending = list(map(len, graph.waits))
        self.waits = graph.waits
        followers: list[list[int]] = [[] for _ in range(count)]
        self.followers = followers
        for node, waits in enumerate(graph.waits):
            for earlier, _ in waits:
                followers[earlier].append(node)
        # A node that becomes ready, or the complement of one that ends.
        self.events = [(launch_ns, node) for node in range(count) if not self.pending[node]]

    def play(self) -> None:
        events, tasks, cores = self.events, self.tasks, self.cores
        changed: dict[_Core, None] = {}
        while events:
            now, node = heappop(events)
            if node < 0:
                core = cores[~node]
                core.taken ^= tasks[~node].resources
                core.just_ended.append(~node)
                changed[core] = None
            elif resources := tasks[node].resources:
                core = cores[node]
                if resources in core.ready:
                    heappush(core.ready[resources], node)
                else:
                    core.ready[resources] = [node]
                changed[core] = None
            else:
                self._finish(node, now)
            if not events or events[0][0] > now:
                for core in changed:
                    if core.ready:
                        self._dispatch(core, now)
                    core.just_ended.clear()
                changed.clear()

    def _dispatch(self, core: _Core, now: float) -> None:
        played, ready, tasks = self.played, core.ready, self.tasks
        while ready:
            first, taken = None, core.taken
            for wanted, heap in ready.items():
                if not wanted & taken and (first is None or heap[0] < first[0]):
                    first, resources = heap, wanted
            if first is None:
                break
            node = heappop(first)
            if not first:
                del ready[resources]
            core.taken |= resources
            if played.starts[node] < now:
                played.starts[node], played.reasons[node] = now, BUSY
                for ended in core.just_ended:
                    if tasks[ended].resources & resources:
                        played.causes[node] = ended
            busy_ns = tasks[node].busy_ns
            if resources & TENSOR:
                busy_ns = core.throttle.duration(now, busy_ns, resources & ARRAY_HALF > 0)
            elif hbm_ns := tasks[node].hbm_ns:
                busy_ns = max(busy_ns, core.stack.duration(now, hbm_ns))
            heappush(self.events, (now + busy_ns, ~node))
            self._finish(node, now + busy_ns)

    def _finish(self, node: int, end: float) -> None:
        """Its end is known, and with it perhaps when some of its followers are ready."""
        pending, tasks, played = self.pending, self.tasks, self.played
        played.ends[node] = end
        for follower in self.followers[node]:
            pending[follower] -= 1
            if pending[follower]:
                continue
            latest, own_lane = -1.0, tasks[follower].lane
            for earlier, why in self.waits[follower]:
                ready = played.ends[earlier]
                if why != ISSUE:
                    task = tasks[earlier]
                    if task.lane != own_lane:
                        ready += task.result_ns + task.signal_ns
                    elif why == DATA:
                        ready += task.result_ns
                if ready > latest:
                    latest, cause, reason = ready, earlier, why
            played.starts[follower] = latest
            played.causes[follower], played.reasons[follower] = cause, reason
            heappush(self.events, (latest, follower))


def play(
    graph: Graph, core_numbers: list[int], lnc: int, target: Target, launch_ns: float
) -> Played:
    player = _Player(graph, core_numbers, lnc, target, launch_ns)
    player.play()
    if any(player.pending):
        raise ValueError(
            "the kernel cannot be timed: its cores reach their synchronisations in different "
            "orders, so each would wait for the other"
        )
    return player.played
