"""Engine time by source line, stage, function or caller, for one timeline or for two."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from workbench.analysis.source import Sources
from workbench.analysis.timing.schedule import Schedule
from workbench.analysis.timing.tasks import DISPLAY_NAMES, LANES
from workbench.core import text
from workbench.core.arguments import suggest
from workbench.core.findings import Line, Stack, short_place
from workbench.core.showable import Card, Showable, Table, quiet
from workbench.core.trace import Instruction

SHOWN_ROWS = 20


class Cost(NamedTuple):
    """What a line, a stage or a function costs. Times are modelled, and summed over cores."""

    label: str
    instructions: int
    busy_ns: float
    by_lane: dict[str, float]
    critical_ns: float  # its part of the critical path
    file: str  # of its first instruction
    line: int
    source: str


@dataclass(frozen=True, repr=False)
class Breakdown(Showable):
    """Costs, the largest first. Index it by position or by label."""

    kind: str  # line, stage, function or caller
    rows: tuple[Cost, ...]

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Cost]:
        return iter(self.rows)

    def __getitem__(self, key: int | slice | str) -> Any:
        if isinstance(key, str):
            rows = {row.label: row for row in self.rows}
            if key not in rows:
                raise KeyError(f"no {self.kind} here is labelled {key!r}{suggest(key, rows)}")
            return rows[key]
        return self.rows[key]

    def _card(self) -> Card:
        header = [self.kind, "count", "busy (modelled)", "critical path", "engines", "source"]
        rows = [
            [
                row.label,
                f"{row.instructions:,}",
                text.duration(row.busy_ns),
                text.duration(row.critical_ns),
                ", ".join(DISPLAY_NAMES[lane] for lane in row.by_lane),
                row.source[:60],
            ]
            for row in self.rows[:SHOWN_ROWS]
        ]
        columns = 6 if self.kind in ("line", "caller") else 5
        table = Table(header[:columns], [row[:columns] for row in rows], right=(1, 2, 3), code=[5])
        rest = quiet(f"and {len(self) - SHOWN_ROWS:,} more") if len(self) > SHOWN_ROWS else None
        return Card(f"Cost by {self.kind}", table, rest, headline="")


def place_of(instruction: Instruction) -> str:
    return short_place(instruction.file, instruction.line)


def breakdown(kind: str, schedule: Schedule) -> Breakdown:
    trace, sources = schedule.trace, Sources(schedule.trace.sources)
    stages: dict[str, Line] = {}

    @functools.cache
    def row_of(stack: Stack, stage: str) -> tuple[str, str, int]:
        """Its label, its file and its line."""
        file, line = stack[-1 if kind == "caller" else 0] if stack else ("", 0)
        if kind == "stage":
            return stage or "(no stage)", *stages.setdefault(stage, (file, line))
        if kind == "function":
            node = sources.around(file, line)
            return getattr(node, "name", "(no name)"), file, node.lineno if node else 0
        return short_place(file, line), file, line

    rows: dict[tuple[str, str, int], int] = {}
    groups = np.array([rows.setdefault(row_of(i.stack, i.stage), len(rows)) for i in trace], int)
    counts, critical = np.bincount(groups), np.bincount(groups, schedule.critical_ns)
    busy, tasks = np.zeros((len(rows), len(LANES))), schedule.is_task
    cells = groups[schedule.positions[tasks]], schedule.lanes[tasks]
    np.add.at(busy, cells, (schedule.ends - schedule.starts)[tasks])
    costs = []
    for (label, file, line), group in rows.items():
        lanes = {lane: ns for lane, ns in zip(LANES, busy[group].tolist(), strict=True) if ns}
        totals = int(counts[group]), round(sum(lanes.values()), 6), lanes, float(critical[group])
        costs.append(Cost(label, *totals, file, line, trace.source_line(file, line)))
    return Breakdown(kind, tuple(sorted(costs, key=lambda cost: -round(cost.busy_ns, 3))))
