"""What each task waited for: the chain that sets the total, and why each engine is idle."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from workbench.analysis.timing import tasks
from workbench.analysis.timing.schedule import BUSY, Schedule
from workbench.analysis.timing.views.breakdown import place_of
from workbench.core import text
from workbench.core.arguments import one_of
from workbench.core.findings import short_place
from workbench.core.showable import Card, Showable, Table
from workbench.core.trace import Instruction

_REASONS = {
    tasks.ISSUE: "waits for its descriptors",
    tasks.SBUF_SPACE: "waits for free SBUF",
    tasks.PSUM_SPACE: "waits for a free PSUM bank",
    tasks.MEETING: "waits for the other cores",
}


class Link(NamedTuple):
    """One task, and what held it up. Times are modelled."""

    position: int  # in the trace
    instruction: Instruction
    lane: str
    start_ns: float
    end_ns: float
    wait_ns: float  # since what held it up ended
    reason: str  # why it could not start sooner
    waits_for: int | None = None  # the position of the instruction that held it up


def cause_of(schedule: Schedule, node: int) -> int:
    """The task that held this one up last, or -1 for the launch."""
    cause = int(schedule.causes[node])
    while cause >= 0 and schedule.lanes[cause] < 0:
        cause = int(schedule.causes[cause])
    return cause


def link(schedule: Schedule, node: int) -> Link:
    position, cause = int(schedule.positions[node]), cause_of(schedule, node)
    start_ns, end_ns = float(schedule.starts[node]), float(schedule.ends[node])
    return Link(
        position,
        schedule.trace[position],
        tasks.LANES[schedule.lanes[node]],
        start_ns,
        end_ns,
        start_ns - (float(schedule.ends[cause]) if cause >= 0 else 0.0),
        _reason(schedule, node, cause),
        int(schedule.positions[cause]) if cause >= 0 else None,
    )


def _reason(schedule: Schedule, node: int, cause: int) -> str:
    if cause < 0:
        return "waits for the launch"
    why = int(schedule.reasons[node])
    other = tasks.DISPLAY_NAMES[tasks.LANES[schedule.lanes[cause]]]
    if node in schedule.spills:
        return "spills or reloads a tile that does not fit"
    if why == BUSY or (why == tasks.ORDER and schedule.lanes[node] == schedule.lanes[cause]):
        return _held(schedule, node, cause, other)
    if why == tasks.DATA:
        is_spilled = cause in schedule.spills
        return "waits for a spilled tile" if is_spilled else f"needs data from {other}"
    if why == tasks.ORDER:
        return f"writes where {other} was reading or writing"
    return _REASONS.get(why, "waits its turn in the engine's queue")


def _held(schedule: Schedule, node: int, cause: int, other: str) -> str:
    if schedule.lanes[node] == schedule.lanes[cause]:
        return f"{other} is busy"
    shared = int(schedule.resources[node] & schedule.resources[cause])
    if shared & tasks.SBUF_PORT:
        return f"{other} holds the SBUF port"
    if shared & tasks.PSUM_PORT:
        return f"{other} holds the PSUM port"
    return "GpSimd both computes and issues DMAs" if shared & tasks.GPSIMD else f"{other} is busy"


SHOWN_ROWS = 12


class CriticalPath(Showable, list[Link]):
    """Links in order of time, from the launch to the task whose result lands last."""

    def __init__(self, schedule: Schedule) -> None:
        super().__init__(link(schedule, node) for node in schedule.critical_nodes.tolist())
        self.total_ns = schedule.total_ns

    def _card(self) -> Card:
        """Links with one line, lane and reason fold into a row. The costliest rows, in order."""
        groups: dict[tuple[str, str, str, str], list[float]] = defaultdict(lambda: [0, 0.0, 0.0])
        for task in self:
            sums = groups[place_of(task.instruction), task.instruction.op, task.lane, task.reason]
            sums[0] += 1
            sums[1] += task.wait_ns
            sums[2] += task.end_ns - task.start_ns
        shown = sorted(groups, key=lambda key: -round(sum(groups[key][1:]), 3))[:SHOWN_ROWS]
        rows = [
            [key[0], key[1], tasks.DISPLAY_NAMES[key[2]], *self._sums(*sums), key[3]]
            for key, sums in groups.items()
            if key in shown
        ]
        if rest := [sums for key, sums in groups.items() if key not in shown]:
            rows.append(["other lines", "", "", *self._sums(*np.sum(rest, axis=0)), ""])
        header = ["line", "instruction", "lane", "count", "waiting", "running", "share", "why"]
        title = f"Critical path: {len(self):,} steps, {text.duration(self.total_ns)} modelled"
        return Card(title, Table(header, rows, right=(3, 4, 5, 6)))

    def _sums(self, count: float, wait_ns: float, run_ns: float) -> list[str]:
        share = f"{(wait_ns + run_ns) / self.total_ns:.0%}"
        return [f"{count:,.0f}", text.duration(wait_ns), text.duration(run_ns), share]


SHOWN_IDLE_ROWS = 4  # for each engine


class Idle(NamedTuple):
    """An engine's modelled time without work, for one reason."""

    engine: str
    idle_ns: float
    reason: str
    file: str  # of the line that it waits for; empty for the launch and the end
    line: int
    source: str


class Idleness(Showable, list[Idle]):
    """An engine's rows and its `busy_ns` add up to the total. Index it by engine."""

    def __getitem__(self, engine: Any) -> Any:
        one_of("engine", engine, tasks.ENGINES)
        return [row for row in self if row.engine == engine]

    def _card(self) -> Card:
        rows = []
        for engine in tasks.ENGINES:
            name, own = tasks.DISPLAY_NAMES[engine], self[engine]
            for row in own[:SHOWN_IDLE_ROWS]:
                place = short_place(row.file, row.line) if row.file else ""
                rows.append([name, text.duration(row.idle_ns), row.reason, place, row.source[:60]])
            if rest := own[SHOWN_IDLE_ROWS:]:
                rest_ns = sum(row.idle_ns for row in rest)
                rows.append([name, text.duration(rest_ns), f"and {len(rest):,} more", "", ""])
        header = ["engine", "idle (modelled)", "why", "waits for", "source"]
        return Card(
            "Why each engine is idle", Table(header, rows, right=[1], code=[4]), headline=""
        )


def idle_rows(schedule: Schedule, engine: str) -> Iterator[Idle]:
    """On the core where it is busiest. Each gap counts against what the next task waited for."""
    own, trace = schedule.on_engine(engine), schedule.trace
    if not own.any():
        return
    busiest = schedule.busy_by_core(own).argmax()
    nodes = np.flatnonzero(own & (schedule.cores == busiest))
    nodes = nodes[np.argsort(schedule.starts[nodes], kind="stable")]
    launch_ns = schedule.launch_ns
    busy_until = np.maximum.accumulate(np.r_[launch_ns, schedule.ends[nodes]])
    gaps = schedule.starts[nodes] - busy_until[:-1]
    times: dict[tuple[str, str, int], float] = defaultdict(float)
    times["waits for the launch", "", 0] = launch_ns
    times["has finished its work", "", 0] = schedule.total_ns - float(busy_until[-1])
    for node, gap in zip(nodes[gaps > 0].tolist(), gaps[gaps > 0].tolist(), strict=True):
        task = link(schedule, node)
        awaited = None if task.waits_for is None else trace[task.waits_for]
        times[(task.reason, awaited.file, awaited.line) if awaited else (task.reason, "", 0)] += gap
    for (reason, file, line), ns in sorted(times.items(), key=lambda item: -round(item[1], 3)):
        if ns > 0:
            yield Idle(engine, ns, reason, file, line, trace.source_line(file, line))
