"""When each task of a trace runs, as arrays. Everything that a timeline reports comes from here."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from workbench.analysis.timing.calibration import calibrated
from workbench.analysis.timing.costs import tasks_of
from workbench.analysis.timing.passes import compiled
from workbench.analysis.timing.schedule.allocation import Allocator, Stay
from workbench.analysis.timing.schedule.hazards import Place, find_places
from workbench.analysis.timing.schedule.simulation import play
from workbench.analysis.timing.tasks import DATA, ISSUE, JOIN, LANES, MEETING, ORDER, Graph, Wait
from workbench.core.platform.targets import Target, find_target
from workbench.core.process.temporary_settings import old_objects_unscanned
from workbench.core.trace import Trace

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


@dataclass(frozen=True, eq=False, repr=False)
class Schedule:
    """Arrays have an entry for each node: a task of an instruction, a spill, or a join."""

    trace: Trace
    target: Target
    launch_ns: float
    total_ns: float
    graph: Graph
    stays: list[Stay]
    starts: np.ndarray
    ends: np.ndarray
    done: np.ndarray  # when the result can be read
    cores: np.ndarray  # rank * lnc + core
    positions: np.ndarray  # of the instruction in the trace
    causes: np.ndarray  # the node that last held it up, or -1
    reasons: np.ndarray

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

    @property
    def spills(self) -> dict[int, int]:
        return self.graph.spills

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
        return _played(self.trace, self.target, replace(self.graph, tasks=tasks), self.stays)

    @property
    def core_count(self) -> int:
        return self.trace.ranks * self.trace.lnc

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
    return _played(trace, target, *build_graph(trace, target))


@old_objects_unscanned
def _played(trace: Trace, target: Target, graph: Graph, stays: list[Stay]) -> Schedule:
    positions = np.fromiter(graph.positions, np.int64)
    cores = np.fromiter([i.rank * trace.lnc + i.core for i in trace], np.int64)[positions]
    launch_ns = target.launch_ns + (target.second_core_launch_ns if trace.lnc > 1 else 0.0)
    starts, ends, causes, reasons = map(
        np.array, play(graph, cores.tolist(), trace.lnc, target, launch_ns)
    )
    done = ends + np.fromiter([task.result_ns for task in graph.tasks], float)
    times, total_ns = (starts, ends, done), float(done.max(initial=0.0))
    return Schedule(
        trace, target, launch_ns, total_ns, graph, stays, *times, cores, positions, causes, reasons
    )
