"""Builds the graph of a trace."""

from __future__ import annotations

from workbench.analysis.timing.costs.instructions import tasks_of
from workbench.analysis.timing.passes import compiled
from workbench.analysis.timing.schedule.allocation import Allocator, Stay
from workbench.analysis.timing.schedule.graph import DATA, ISSUE, JOIN, MEETING, ORDER, Graph, Wait
from workbench.analysis.timing.schedule.hazards import Place, find_places
from workbench.core.platform.targets import Target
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
