"""The schedule along a time axis: for drawing, as a text chart, and for Perfetto."""

import heapq
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from workbench.analysis import lifetimes
from workbench.analysis.timing.schedule import Schedule, merged
from workbench.analysis.timing.tasks import DATA, DISPLAY_NAMES, LANES
from workbench.analysis.timing.views.breakdown import place_of
from workbench.analysis.timing.views.waits import cause_of, link
from workbench.core import text
from workbench.core.arguments import one_of
from workbench.core.showable import Card, Showable, Table
from workbench.core.trace import ON_CHIP

_SHADES = " .:+#"


class Lane(NamedTuple):
    name: str
    core: int
    label: str
    nodes: np.ndarray


def used_lanes(schedule: Schedule, rank: int | None = None) -> list[Lane]:
    """Each lane that any core uses, for every core, so that an idle core shows."""
    lnc = schedule.trace.lnc
    cores = range(schedule.core_count) if rank is None else range(rank * lnc, (rank + 1) * lnc)
    in_lane = {name: np.flatnonzero(schedule.in_lane(name)) for name in LANES}
    return [
        Lane(
            name,
            core,
            f"{schedule.core_name(core)} {DISPLAY_NAMES[name]}".strip(),
            nodes[schedule.cores[nodes] == core],
        )
        for core in cores
        for name, nodes in in_lane.items()
        if nodes.size
    ]


def busy_between(starts: np.ndarray, ends: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """For each interval between `edges`, the part of it in which one of the tasks runs."""
    starts, ends = merged(starts, ends)
    if not starts.size:
        return np.zeros(len(edges) - 1)
    after = np.cumsum(ends - starts)
    moments = np.column_stack([starts, ends]).ravel()
    busy_so_far = np.column_stack([after - (ends - starts), after]).ravel()
    return np.clip(np.diff(np.interp(edges, moments, busy_so_far)) / np.diff(edges), 0.0, 1.0)


def chart(schedule: Schedule, width: int) -> str:
    lanes = used_lanes(schedule)
    edges = np.linspace(0.0, schedule.total_ns, width + 1)
    margin = max((len(lane.label) for lane in lanes), default=0)
    lines = []
    for lane in lanes:
        busy = busy_between(schedule.starts[lane.nodes], schedule.ends[lane.nodes], edges)
        levels = np.ceil(np.round(busy, 6) * 4).astype(int)
        lines.append(f"{lane.label:<{margin}} |{''.join(_SHADES[level] for level in levels)}|")
    end = f"{text.duration(schedule.total_ns)} modelled"
    return "\n".join([*lines, f"{'':<{margin}} 0{end:>{width + 1}}"])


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


class Occupancy(Showable):
    """A tile takes space from the start of its first instruction to the end of its last."""

    def __init__(self, schedule: Schedule) -> None:
        trace, target = schedule.trace, schedule.target
        starts, ends = schedule.starts.tolist(), schedule.ends.tolist()
        stays = defaultdict(list)
        for buffer, nodes in schedule.stays:
            stays[buffer.memory].append((buffer, nodes))
        self.total_ns = schedule.total_ns
        self.memories: list[Usage] = []
        for rank, core, space in product(range(trace.ranks), range(trace.lnc), ON_CHIP):
            own = stays[rank, core, space]
            steps = lifetimes.occupancy(
                [lifetimes.Lifetime(buffer, nodes[0], nodes[-1]) for buffer, nodes in own],
                [min(starts[node] for node in nodes) for _, nodes in own],
                [max(ends[node] for node in nodes) for _, nodes in own],
                target,
            )
            capacity = lifetimes.capacity(space, target)
            self.memories.append(Usage(space, rank, core, capacity, *steps))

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


VERSION = 2

Event = dict[str, Any]


def perfetto(schedule: Schedule) -> dict[str, Any]:
    """The Trace Event format: a process for each core, and a thread for each lane."""
    trace = schedule.trace
    events = []
    for core in range(schedule.core_count):
        name = f"{trace.kernel} {schedule.core_name(core)}".strip()
        events.append(_naming("process_name", core, 0, f"{name} (modelled)"))
    thread = 0
    slices: dict[int, Event] = {}  # by node
    for lane in used_lanes(schedule):
        for number, nodes in enumerate(_without_overlap(schedule, lane.nodes)):
            thread += 1
            name = DISPLAY_NAMES[lane.name] + (f" {number + 1}" if number else "")
            events.append(_naming("thread_name", lane.core, thread, name))
            slices.update(zip(nodes, _slices(schedule, lane, nodes, thread), strict=True))
    events += [*slices.values(), *_arrows(schedule, slices), *_counters(schedule)]
    about = {"kernel": trace.kernel, "target": trace.target, "lnc": trace.lnc, "times": "modelled"}
    about |= {"total_ns": schedule.total_ns, "version": VERSION}
    return {"traceEvents": events, "displayTimeUnit": "ns", "otherData": about}


def _naming(what: str, core: int, thread: int, name: str) -> Event:
    return {"ph": "M", "name": what, "pid": core + 1, "tid": thread, "args": {"name": name}}


def _without_overlap(schedule: Schedule, nodes: np.ndarray) -> list[list[int]]:
    """Perfetto drops slices that partly overlap on one thread, so concurrent DMAs get their own."""
    nodes = nodes[np.argsort(schedule.starts[nodes], kind="stable")]
    threads: list[list[int]] = []
    free_at: list[tuple[float, int]] = []
    times = schedule.starts[nodes].tolist(), schedule.ends[nodes].tolist()
    for node, start, end in zip(nodes.tolist(), *times, strict=True):
        if free_at and free_at[0][0] <= start:
            thread = heapq.heappop(free_at)[1]
        else:
            thread = len(threads)
            threads.append([])
        threads[thread].append(node)
        heapq.heappush(free_at, (end, thread))
    return threads


def _slices(schedule: Schedule, lane: Lane, nodes: list[int], thread: int) -> Iterator[Event]:
    # Perfetto counts whole nanoseconds. Ending each slice half of one early keeps rounding, there
    # or in any other reader, from making neighbours overlap.
    starts, ends = (np.round(t[nodes]).tolist() for t in (schedule.starts, schedule.ends))
    positions = schedule.positions[nodes].tolist()
    for node, position, start, end in zip(nodes, positions, starts, ends, strict=True):
        instruction = schedule.trace[position]
        details = {"position": position, "line": place_of(instruction)}
        details |= {"stage": instruction.stage, "instruction": repr(instruction)}
        details["waited"] = link(schedule, node).reason
        yield {
            "ph": "X",
            "name": "spill" if node in schedule.spills else instruction.name or instruction.op,
            "cat": lane.name,
            "pid": lane.core + 1,
            "tid": thread,
            "ts": start / 1000,
            "dur": max(end - start - 0.5, 0.0) / 1000,
            "args": details,
        }


def _arrows(schedule: Schedule, slices: Mapping[int, Event]) -> Iterator[Event]:
    """To each task, from other threads: from what it reads, and from what held it up."""
    number = 0
    for node, end in slices.items():
        read = (earlier for earlier, why in schedule.graph.waits[node] if why == DATA)
        for earlier in dict.fromkeys((cause_of(schedule, node), *read)):
            if (start := slices.get(earlier)) and start["tid"] != end["tid"]:
                number += 1
                flow = {"name": "waits for", "cat": "dependency", "id": number, "bp": "e"}
                for phase, event in (("s", start), ("f", end)):
                    inside = {"ts": event["ts"] + event["dur"] / 2}
                    yield flow | {"ph": phase, "pid": event["pid"], "tid": event["tid"]} | inside


def _counters(schedule: Schedule) -> Iterator[Event]:
    for usage in Occupancy(schedule).memories:
        core = usage.rank * schedule.trace.lnc + usage.core
        track = {"ph": "C", "name": usage.space.upper(), "pid": core + 1}
        for moment, used in zip(usage.moments_ns.tolist(), usage.used_bytes.tolist(), strict=True):
            yield track | {"ts": round(moment) / 1000, "args": {"bytes a partition": used}}
