"""When each task of a trace runs, as arrays. Everything that a timeline reports comes from here.

Whenever resources are free, the ready task that comes first in the program takes them. That
stands for the compiler, which reorders instructions to keep the engines busy.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from functools import cached_property
from heapq import heappop, heappush

import numpy as np

from workbench.analysis.timing.calibration import calibrated
from workbench.analysis.timing.costs import tasks_of
from workbench.analysis.timing.passes import compiled
from workbench.analysis.timing.schedule.allocation import Allocator, Stay
from workbench.analysis.timing.schedule.hazards import Place, find_places
from workbench.analysis.timing.tasks import (
    ARRAY_HALF,
    DATA,
    ISSUE,
    JOIN,
    LANES,
    MEETING,
    ORDER,
    TENSOR,
    Graph,
    Wait,
)
from workbench.core.platform.targets import Target, find_target
from workbench.core.process.temporary_settings import old_objects_unscanned
from workbench.core.trace import Trace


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


_MANY_WRITERS = 16


def build_graph(trace: Trace, target: Target) -> tuple[Graph, list[Stay]]:
    """The graph of what the compiler makes of `trace`. Its positions are those of `trace`."""
    program, origins = compiled(trace, target)
    graph = Graph(first_nodes=[-1] * len(trace), last_nodes=[-1] * len(trace))
    allocator = Allocator(target, graph)
    meetings: dict[int, int] = {}
    costs = tasks_of(program, target)
    rows = zip(
        program.instructions, origins, costs, *find_places(program, target, graph), strict=True
    )
    for position, (instruction, origin, tasks, read, written) in enumerate(rows):
        waits = _memory_waits(read, written, graph, allocator, position)
        for earlier in instruction.after:
            if earlier < origin:  # one on a later instruction could close a cycle
                waits.append((graph.last_nodes[earlier], DATA))
        if (meeting := instruction.meeting) is not None:
            waits = _meet(graph, meetings, meeting, position, waits)
        node = graph.first_nodes[origin] = graph.add(tasks[0], position, waits)
        if len(tasks) > 1:
            node = graph.add(tasks[1], position, [(node, ISSUE)])
        graph.last_nodes[origin] = node
        # Only an unchanged input has no place.
        _record(read, written, allocator, position, node, not read and instruction.traits.copies)
    if program is not trace:
        graph.positions = [origins[position] for position in graph.positions]
        for dropped in sorted(set(range(len(trace))).difference(origins)):
            graph.first_nodes[dropped] = graph.last_nodes[dropped] = graph.add(JOIN, dropped, [])
    return graph, allocator.stays


def _memory_waits(
    read: list[Place], written: list[Place], graph: Graph, allocator: Allocator, position: int
) -> list[Wait]:
    waits: list[Wait] = []
    last = -1  # operands often have one writer, and one wait for it is enough
    for place in read:
        if tile := place.tile:
            if tile.spilled:
                waits += allocator.bring_back(tile, place.region, position, reads=True)
            elif tile.nodes is None:
                allocator.admit(tile, position)
        if place.others or place.logs:
            writers = place.writers(position)
            if len(writers) > _MANY_WRITERS:
                writers = list(graph.few(writers, position))
                place.joined = writers[0]
            for writer in writers:
                waits.append((writer, DATA))
        elif place.writer != last:
            last = place.writer
            if last >= 0:
                waits.append((last, DATA))
    for place in written:
        if tile := place.tile:
            if tile.spilled:
                waits += allocator.bring_back(tile, place.region, position, reads=False)
            elif place.writer < 0:
                if tile.nodes is None:
                    allocator.admit(tile, position)
                waits += tile.arrival
        if place.others or place.logs or place.readers:
            for user in place.users(position):
                if user != last:
                    waits.append((user, ORDER))
        elif place.writer != last and place.writer >= 0:
            waits.append((place.writer, ORDER))
    return waits


def _meet(
    graph: Graph, meetings: dict[int, int], meeting: int, position: int, waits: list[Wait]
) -> list[Wait]:
    """Instructions with one `meeting` start when all of them are ready."""
    if meeting not in meetings:
        meetings[meeting] = graph.add(JOIN, position, [])
    graph.waits[meetings[meeting]] += waits
    return [(meetings[meeting], MEETING)]


def _record(
    read: list[Place],
    written: list[Place],
    allocator: Allocator,
    position: int,
    node: int,
    from_input: bool,
) -> None:
    for place in read:
        if place.logs:
            place.logs.reads.append(place.box, node)
        else:
            place.readers.append(node)
        if place.tile:
            allocator.used(place.tile, position, node)
    for place in written:
        place.writer = node
        if place.logs:
            place.logs.writes.append(place.box, node)
        elif place.readers:
            place.readers = []
        if tile := place.tile:
            if from_input:
                tile.saved = node
            else:
                tile.changed[id(place)] = place.region
            allocator.used(tile, position, node)


class Schedule:
    """Arrays have an entry for each node: a task of an instruction, a spill, or a join."""

    @old_objects_unscanned
    def __init__(self, trace: Trace, target: Target, graph: Graph, stays: list[Stay]) -> None:
        self.trace, self.target, self.graph, self.stays = trace, target, graph, stays
        self.spills, self.core_count = graph.spills, trace.ranks * trace.lnc
        self.launch_ns = target.launch_ns + (target.second_core_launch_ns if trace.lnc > 1 else 0.0)
        self.positions = np.fromiter(graph.positions, np.int64)  # of the instruction in the trace
        cores = np.fromiter([i.rank * trace.lnc + i.core for i in trace], np.int64)
        self.cores = cores[self.positions]
        played = play(graph, self.cores.tolist(), trace.lnc, target, self.launch_ns)
        self.starts, self.ends, self.causes, self.reasons = map(np.array, played)
        # When each result can be read.
        self.done = self.ends + np.fromiter([task.result_ns for task in graph.tasks], float)
        self.total_ns = float(self.done.max(initial=0.0))

    @cached_property
    def lanes(self) -> np.ndarray:
        """Positions in LANES; -1 for a join."""
        numbers = {lane: number for number, lane in enumerate(LANES)}
        return np.array([numbers.get(task.lane, -1) for task in self.graph.tasks], np.int8)

    @cached_property
    def resources(self) -> np.ndarray:
        return np.array([task.resources for task in self.graph.tasks], np.int64)

    @property
    def is_task(self) -> np.ndarray:
        """False for a join, which takes no time and no engine."""
        return self.lanes >= 0

    @cached_property
    def hbm_traffic(self) -> tuple[int, int]:
        """Bytes read and written by all cores: with spills, and without loads that were dropped."""
        moved = [task.hbm_bytes for task in self.graph.tasks]
        moved += [(max(-n, 0), max(n, 0)) for n in self.spills.values()]
        return sum(read for read, _ in moved), sum(written for _, written in moved)

    @cached_property
    def critical_nodes(self) -> np.ndarray:
        """The tasks that set the total. Each was last held up by the one before."""
        causes, nodes = self.causes.tolist(), []
        node = int(np.argmax(np.where(self.is_task, self.done, -1.0))) if causes else -1
        while node >= 0:
            nodes.append(node)
            node = causes[node]
        chain = np.array(nodes[::-1], np.int64)
        return chain[self.is_task[chain]]

    @cached_property
    def critical_ns(self) -> np.ndarray:
        """Each instruction's part of the critical path. The launch is no instruction's."""
        nodes = self.critical_nodes
        times = np.diff(self.ends[nodes], prepend=self.starts[nodes[:1]])
        return np.bincount(self.positions[nodes], times, len(self.trace))

    def scaled(self, factors: np.ndarray) -> Schedule:
        """The same work scheduled again, with each node taking `factors[node]` times as long."""
        tasks = list(self.graph.tasks)
        for node in np.flatnonzero(factors != 1).tolist():
            tasks[node] = tasks[node].scaled(float(factors[node]))
        return Schedule(self.trace, self.target, replace(self.graph, tasks=tasks), self.stays)

    def core_name(self, core: int) -> str:
        rank, index = divmod(core, self.trace.lnc)
        of_rank = f"rank {rank} " if self.trace.ranks > 1 else ""
        return f"{of_rank}core {index}" if self.trace.lnc > 1 else of_rank.strip()

    def in_lane(self, lane: str) -> np.ndarray:
        return self.lanes == LANES.index(lane)

    def on_engine(self, engine: str) -> np.ndarray:
        own = self.in_lane(engine)
        return own | self.in_lane("dma issue") if engine == "dma" else own

    def busy_by_core(self, chosen: np.ndarray) -> np.ndarray:
        """For each core, the time during which any of the chosen nodes runs."""
        nodes, busy = np.flatnonzero(chosen), np.zeros(self.core_count)
        for core in range(self.core_count):
            own = nodes[self.cores[nodes] == core]
            starts, ends = merged(self.starts[own], self.ends[own])
            busy[core] = (ends - starts).sum()
        return busy

    def busiest_ns(self, engine: str) -> float:
        """An engine's busy time, on the core where that is longest."""
        return float(self.busy_by_core(self.on_engine(engine)).max())


def merged(starts: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The union of intervals."""
    if not len(starts):
        return starts, ends
    order = np.argsort(starts, kind="stable")
    starts, reach = starts[order], np.maximum.accumulate(ends[order])
    breaks = starts[1:] > reach[:-1]
    return starts[np.r_[True, breaks]], reach[np.r_[breaks, True]]


@old_objects_unscanned
def make_schedule(trace: Trace, target: Target | None = None) -> Schedule:
    """`target` gives the hardware figures. By default they are those in use for its chip."""
    target = target or calibrated(find_target(trace.target))
    if "--disable-dge" in trace.compiler_flags:
        target = replace(target, static_dmas=True)
    return Schedule(trace, target, *build_graph(trace, target))
