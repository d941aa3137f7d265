"""Builds the graph of a trace."""

from __future__ import annotations

from collections.abc import Hashable

from workbench.targets import Target
from workbench.timing.allocation import Allocator, Stay
from workbench.timing.costs import steps_of
from workbench.timing.graph import DATA, ISSUE, JOIN, MEETING, ORDER, Graph, Wait
from workbench.timing.hazards import Place, Places
from workbench.trace import Trace


def build_graph(trace: Trace, target: Target) -> tuple[Graph, list[Stay]]:
    graph = Graph()
    places = Places(trace, target)
    allocator = Allocator(trace, target, graph)
    meetings: dict[Hashable, int] = {}
    for position, steps in enumerate(steps_of(trace, target)):
        instruction, read, written = (
            trace[position],
            places.read[position],
            places.written[position],
        )
        waits = allocator.before(position) + _hazards(read, written)
        for earlier in instruction.after:
            if earlier < position:
                waits.append((graph.last_nodes[earlier], DATA))
        if (sync := instruction.attrs.get("sync")) is not None:
            if sync not in meetings:
                meetings[sync] = graph.add(JOIN, position, [])
            graph.waits[meetings[sync]] += waits
            waits = [(meetings[sync], MEETING)]
        node = graph.add(steps[0], position, waits)
        graph.first_nodes.append(node)
        for step in steps[1:]:
            node = graph.add(step, position, [(node, ISSUE)])
        graph.last_nodes.append(node)
        _record(node, read, written)
        allocator.after(position, node)
    return graph, allocator.stays


def _hazards(read: tuple[Place, ...], written: tuple[Place, ...]) -> list[Wait]:
    waits = [(writer, DATA) for place in read for writer in place.writers()]
    return waits + [(user, ORDER) for place in written for user in place.users()]


def _record(node: int, read: tuple[Place, ...], written: tuple[Place, ...]) -> None:
    for place in read:
        place.readers.append(node)
    for place in written:
        place.writer = node
        place.readers = []
