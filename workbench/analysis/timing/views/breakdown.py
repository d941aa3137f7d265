"""Engine time by source line, stage, function or caller."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from workbench.analysis.source.kernel_source import Sources
from workbench.analysis.timing.costs.tasks import DISPLAY_NAMES, LANES
from workbench.analysis.timing.schedule.schedules import Schedule
from workbench.core import text
from workbench.core.arguments import suggest
from workbench.core.findings import short_place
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


def by_line(schedule: Schedule, critical_ns: np.ndarray) -> Breakdown:
    return Breakdown("line", _costs(schedule, critical_ns, lambda i: (i.file, i.line), _label))


def by_caller(schedule: Schedule, critical_ns: np.ndarray) -> Breakdown:
    """By the line of the kernel itself, with all that it calls."""
    return Breakdown("caller", _costs(schedule, critical_ns, lambda i: i.stack[-1], _label))


def by_function(schedule: Schedule, critical_ns: np.ndarray) -> Breakdown:
    """By the function that makes the NKI call, without the functions that it calls."""
    sources = Sources(schedule.trace.sources)

    @functools.cache
    def function(file: str, line: int) -> tuple[str, int, str]:
        node = sources.around(file, line)
        return file, node.lineno if node else 0, getattr(node, "name", "(no name)")

    rows = _costs(schedule, critical_ns, lambda i: function(i.file, i.line), lambda key: key[2])
    return Breakdown("function", rows)


def by_stage(schedule: Schedule, critical_ns: np.ndarray) -> Breakdown:
    return Breakdown("stage", _costs(schedule, critical_ns, lambda i: i.stage or "(no stage)", str))


def _label(place: tuple[str, int]) -> str:
    return short_place(*place)


def _costs(
    schedule: Schedule,
    critical_ns: np.ndarray,
    key: Callable[[Instruction], Any],
    label: Callable[[Any], str],
) -> tuple[Cost, ...]:
    """A key that is a tuple starts with the row's file and line."""
    trace = schedule.trace
    numbers: dict[Hashable, int] = {}
    groups = np.array([numbers.setdefault(key(i), len(numbers)) for i in trace], np.int64)
    _, firsts, counts = np.unique(groups, return_index=True, return_counts=True)
    real = schedule.lanes >= 0
    busy = np.zeros((len(numbers), len(LANES)))
    cells = groups[schedule.positions[real]], schedule.lanes[real]
    np.add.at(busy, cells, (schedule.ends - schedule.starts)[real])
    critical = np.bincount(groups, critical_ns, len(numbers))
    costs = []
    for name, group in numbers.items():
        first = trace[int(firsts[group])]
        file, line = name[:2] if isinstance(name, tuple) else (first.file, first.line)
        lanes = {lane: ns for lane, ns in zip(LANES, busy[group].tolist(), strict=True) if ns}
        totals = int(counts[group]), round(sum(lanes.values()), 6), lanes, float(critical[group])
        costs.append(Cost(label(name), *totals, file, line, trace.source_line(file, line)))
    return tuple(sorted(costs, key=lambda cost: -round(cost.busy_ns, 3)))
