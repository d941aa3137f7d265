"""Plays a graph on the engines.

Whenever resources are free, the ready task that comes first in the program takes them. That
stands for the compiler, which reorders instructions to keep the engines busy.
"""

from __future__ import annotations

from collections import defaultdict
from heapq import heappop, heappush

from workbench.analysis.timing.tasks import ARRAY_HALF, DATA, ISSUE, TENSOR, Graph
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


BUSY = -1  # a reason beside those of the graph: another task held a resource


class _Core:
    __slots__ = ("just_ended", "ready", "taken", "throttle")

    def __init__(self, target: Target) -> None:
        self.taken = 0
        self.ready: dict[int, list[int]] = defaultdict(list)  # a heap for each set of resources
        self.just_ended: list[int] = []
        self.throttle = Throttle(target)

    def take(self) -> list[int]:
        """The ready nodes that get their resources, the earliest first."""
        ready, chosen, free = self.ready, [], []
        for wanted, heap in ready.items():
            if not wanted & self.taken:
                free.append((heap[0], wanted))
        free.sort()
        for _, wanted in free:
            if not wanted & self.taken:
                self.taken |= wanted
                chosen.append(heappop(ready[wanted]))
                if not ready[wanted]:
                    del ready[wanted]
        return chosen


def play(
    graph: Graph, core_numbers: list[int], lnc: int, target: Target, launch_ns: float
) -> tuple[list[float], list[float], list[int], list[int]]:
    """For each node: its start, its end, which node last held it up (-1 for none), and why."""
    tasks, waits, count = graph.tasks, graph.waits, len(graph.tasks)
    starts, ends, causes, reasons = [launch_ns] * count, [0.0] * count, [-1] * count, [BUSY] * count
    hbm_free_at: dict[int, float] = defaultdict(float)  # by rank, whose two cores share a stack
    by_number = {number: _Core(target) for number in set(core_numbers)}
    cores = list(map(by_number.__getitem__, core_numbers))
    pending = list(map(len, waits))
    followers: list[list[int]] = [[] for _ in range(count)]
    for node, own in enumerate(waits):
        for earlier, why in own:
            if why != ISSUE:  # a transfer is queued as its issue ends, without an event of its own
                followers[earlier].append(node)
    # A node that becomes ready, or the complement of one that ends.
    events = [(launch_ns, node) for node in range(count) if not pending[node]]

    def finish(node: int, end: float) -> None:
        """Its end is known, and with it perhaps when some of its followers are ready."""
        ends[node] = end
        for follower in followers[node]:
            pending[follower] -= 1
            if pending[follower]:
                continue
            latest, own_lane = -1.0, tasks[follower].lane
            for earlier, why in waits[follower]:
                ready, task = ends[earlier], tasks[earlier]
                if task.lane != own_lane:
                    ready += task.result_ns + task.signal_ns
                elif why == DATA:
                    ready += task.result_ns
                if ready > latest:
                    latest, cause, reason = ready, earlier, why
            starts[follower], causes[follower], reasons[follower] = latest, cause, reason
            heappush(events, (latest, follower))

    def start(core: _Core, node: int, now: float) -> None:
        task = tasks[node]
        resources, busy_ns = task.resources, task.busy_ns
        if starts[node] < now:
            starts[node], reasons[node] = now, BUSY
            for ended in core.just_ended:
                if tasks[ended].resources & resources:
                    causes[node] = ended
        if resources & TENSOR:
            busy_ns = core.throttle.duration(now, busy_ns, resources & ARRAY_HALF > 0)
        elif task.hbm_ns and lnc > 1:
            rank = core_numbers[node] // lnc
            end = hbm_free_at[rank] = max(hbm_free_at[rank], now) + task.hbm_ns
            busy_ns = max(busy_ns, min(end - now, 2 * task.hbm_ns))  # each gets at least half
        heappush(events, (now + busy_ns, ~node))
        finish(node, now + busy_ns)

    changed: dict[_Core, None] = {}
    while events:
        now, node = heappop(events)
        if node < 0:
            node = ~node
            core, task = cores[node], tasks[node]
            core.taken ^= task.resources
            core.just_ended.append(node)
            changed[core] = None
            if task.lane == "dma issue":
                move = node + 1
                starts[move], causes[move], reasons[move], pending[move] = now, node, ISSUE, 0
                heappush(core.ready[tasks[move].resources], move)
        elif resources := tasks[node].resources:
            core = cores[node]
            heappush(core.ready[resources], node)
            if not resources & core.taken:
                changed[core] = None
        else:
            finish(node, now)
        if changed and (not events or events[0][0] > now):
            for core in changed:
                for node in core.take() if core.ready else ():
                    start(core, node, now)
                core.just_ended.clear()
            changed.clear()
    if any(pending):
        raise ValueError(
            "the kernel cannot be timed: its cores reach their synchronisations in different "
            "orders, so each would wait for the other"
        )
    return starts, ends, causes, reasons
