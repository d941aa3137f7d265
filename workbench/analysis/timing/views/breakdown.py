"""Engine time by source line, stage, function or caller, for one timeline or for two."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from workbench.analysis.source import Sources
from workbench.analysis.timing.schedule import Schedule
from workbench.analysis.timing.tasks import DISPLAY_NAMES, ENGINES, LANES
from workbench.core import text
from workbench.core.arguments import suggest
from workbench.core.findings import Line, Stack, short_place
from workbench.core.showable import Card, Showable, Table, quiet
from workbench.core.trace import Instruction, Trace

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


def breakdown(kind: str, schedule: Schedule, critical_ns: np.ndarray) -> Breakdown:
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
    counts, critical = np.bincount(groups), np.bincount(groups, critical_ns)
    busy = schedule.by_lane(schedule.durations, groups[schedule.positions], len(rows))
    costs = []
    for (label, file, line), group in rows.items():
        lanes = {lane: ns for lane, ns in zip(LANES, busy[group].tolist(), strict=True) if ns}
        totals = int(counts[group]), round(sum(lanes.values()), 6), lanes, float(critical[group])
        costs.append(Cost(label, *totals, file, line, trace.source_line(file, line)))
    return Breakdown(kind, tuple(sorted(costs, key=lambda cost: -round(cost.busy_ns, 3))))


class Timed(Protocol):
    """What is compared of a timeline."""

    trace: Trace
    total_ns: float

    @property
    def busy_ns(self) -> dict[str, float]: ...
    @property
    def by_stage(self) -> Breakdown: ...
    @property
    def bottleneck(self) -> str: ...
    @property
    def hbm_bytes(self) -> int: ...


@dataclass(frozen=True, repr=False)
class Difference(Showable):
    before: Timed
    after: Timed

    @property
    def speedup(self) -> float:
        """How many times as fast `after` is, by the model."""
        if not self.after.total_ns:
            return float("inf") if self.before.total_ns else 1.0
        return self.before.total_ns / self.after.total_ns

    def _title(self) -> str:
        if self.speedup == 1:
            return "The two take the same time (modelled)"
        if not self.before.total_ns or not self.after.total_ns:
            return f"The {'second' if self.before.total_ns else 'first'} issues no instruction"
        if self.speedup > 1:
            return f"The second is {self.speedup:.4g} times as fast (modelled)"
        return f"The second takes {1 / self.speedup:.4g} times as long (modelled)"

    def _card(self) -> Card:
        both = self.before, self.after
        rows = [
            ["kernel", *(t.trace.kernel for t in both)],
            ["target", *(f"{t.trace.target}, LNC {t.trace.lnc}" for t in both)],
            ["total", *(text.duration(t.total_ns) for t in both)],
            ["bottleneck", *(DISPLAY_NAMES.get(t.bottleneck, "none") for t in both)],
            ["instructions", *(f"{len(t.trace):,}" for t in both)],
            ["HBM traffic", *(text.size(t.hbm_bytes) for t in both)],
        ]
        for engine in ENGINES:
            if any(busy := [t.busy_ns.get(engine, 0.0) for t in both]):
                rows.append([f"{DISPLAY_NAMES[engine]} busy", *map(text.duration, busy)])
        if any(instruction.stage for t in both for instruction in t.trace):
            stages = [{cost.label: cost.busy_ns for cost in t.by_stage} for t in both]
            for stage in stages[0] | stages[1]:
                rows.append([f"stage {stage}", *(text.duration(s.get(stage, 0)) for s in stages)])
        header = ["", "first", "second"]
        return Card(self._title(), Table(header, rows, right=(1, 2)))
