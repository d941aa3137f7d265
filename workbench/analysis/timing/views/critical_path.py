"""The chain of steps that sets the total, with the reason for each wait."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from workbench.analysis.timing.costs.tasks import DISPLAY_NAMES
from workbench.analysis.timing.schedule.schedules import Schedule
from workbench.analysis.timing.views.breakdown import place_of
from workbench.analysis.timing.views.waits import Link, cause_of, link
from workbench.core import text
from workbench.core.showable import Card, Showable, Table

SHOWN_ROWS = 12


class CriticalPath(Sequence[Link], Showable):
    """Links in order of time, from the launch to the task whose result lands last."""

    def __init__(self, links: list[Link], total_ns: float) -> None:
        self._links = links
        self.total_ns = total_ns

    def __len__(self) -> int:
        return len(self._links)

    def __getitem__(self, position: Any) -> Any:
        return self._links[position]

    def _card(self) -> Card:
        """Links with one line, lane and reason fold into a row. The costliest rows, in order."""
        groups: dict[tuple[str, str, str, str], list[float]] = defaultdict(lambda: [0, 0.0, 0.0])
        for task in self._links:
            sums = groups[place_of(task.instruction), task.instruction.op, task.lane, task.reason]
            sums[0] += 1
            sums[1] += task.wait_ns
            sums[2] += task.end_ns - task.start_ns
        shown = sorted(groups, key=lambda key: -round(sum(groups[key][1:]), 3))[:SHOWN_ROWS]
        rows = [
            [key[0], key[1], DISPLAY_NAMES[key[2]], *self._sums(*sums), key[3]]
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


def critical_path(schedule: Schedule) -> CriticalPath:
    if not schedule.is_task.any():
        return CriticalPath([], schedule.total_ns)
    links = []
    node = int(np.argmax(np.where(schedule.is_task, schedule.done, -1.0)))
    while node >= 0:
        links.append(link(schedule, node))
        node = cause_of(schedule, node)
    return CriticalPath(links[::-1], schedule.total_ns)
