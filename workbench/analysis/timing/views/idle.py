"""Why each engine is idle, and for how long."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from workbench.analysis.timing.costs.tasks import DISPLAY_NAMES, ENGINES
from workbench.analysis.timing.schedule.schedules import Schedule
from workbench.analysis.timing.views.waits import link
from workbench.core import text
from workbench.core.arguments import one_of
from workbench.core.findings import short_place
from workbench.core.showable import Card, Showable, Table

SHOWN_ROWS = 4  # for each engine


class Idle(NamedTuple):
    """An engine's modelled time without work, for one reason."""

    engine: str
    idle_ns: float
    reason: str
    file: str  # of the line that it waits for; empty for the launch and the end
    line: int
    source: str


@dataclass(frozen=True, repr=False)
class Idleness(Showable):
    """An engine's rows and its `busy_ns` add up to the total. Index it by engine."""

    rows: tuple[Idle, ...]

    def __iter__(self) -> Iterator[Idle]:
        return iter(self.rows)

    def __getitem__(self, engine: str) -> list[Idle]:
        one_of("engine", engine, ENGINES)
        return [row for row in self.rows if row.engine == engine]

    def _card(self) -> Card:
        rows = []
        for engine in ENGINES:
            name, own = DISPLAY_NAMES[engine], self[engine]
            for row in own[:SHOWN_ROWS]:
                place = short_place(row.file, row.line) if row.file else ""
                rows.append([name, text.duration(row.idle_ns), row.reason, place, row.source[:60]])
            if rest := own[SHOWN_ROWS:]:
                rest_ns = sum(row.idle_ns for row in rest)
                rows.append([name, text.duration(rest_ns), f"and {len(rest):,} more", "", ""])
        header = ["engine", "idle (modelled)", "why", "waits for", "source"]
        return Card(
            "Why each engine is idle", Table(header, rows, right=[1], code=[4]), headline=""
        )


def idleness(schedule: Schedule) -> Idleness:
    return Idleness(tuple(row for engine in ENGINES for row in _rows(schedule, engine)))


def _rows(schedule: Schedule, engine: str) -> Iterator[Idle]:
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
