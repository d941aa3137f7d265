"""A device's profile, by engine and by line, alone or beside a modelled timeline."""

from __future__ import annotations

import linecache
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePath
from typing import NamedTuple

from workbench.analysis.timing.timeline import timeline_of
from workbench.core import text
from workbench.core.findings import Line, short_place
from workbench.core.showable import Card, Showable, Table

SHOWN_LINES = 10


class MeasuredInstruction(NamedTuple):
    """An instruction of the device, or on the engine "dma" a transfer. `file` may be empty."""

    engine: str
    core: int
    opcode: str
    start_ns: float
    end_ns: float
    file: str
    line: int


class MeasuredLine(NamedTuple):
    """Times are summed over engines and cores. Instructions that overlap on one count once."""

    file: str
    line: int
    source: str
    instructions: int
    busy_ns: float
    by_engine: dict[str, float]

    @property
    def label(self) -> str:
        return short_place(self.file, self.line)


def busy_by_engine_and_core(steps: Iterable[MeasuredInstruction]) -> dict[tuple[str, int], float]:
    """The length of the union of the intervals, which come in the order of their starts."""
    busy: dict[tuple[str, int], float] = defaultdict(float)
    free: dict[tuple[str, int], float] = {}
    for step in steps:
        unit = step.engine, step.core
        start = max(step.start_ns, free.get(unit, -math.inf))
        busy[unit] += max(step.end_ns - start, 0.0)
        free[unit] = max(start, step.end_ns)
    return busy


@dataclass(frozen=True, repr=False)
class Profile(Showable):
    """Every time is measured, in nanoseconds. `notes` say what the profiler's tables lacked."""

    total_ns: float | None
    busy_ns: dict[str, float]
    instructions: tuple[MeasuredInstruction, ...] = ()  # in the order of their starts
    instance_type: str = ""
    notes: tuple[str, ...] = ()

    @cached_property
    def by_line(self) -> tuple[MeasuredLine, ...]:
        """The costliest line first."""
        groups = defaultdict(list)
        for step in self.instructions:
            if step.file:
                groups[step.file, step.line].append(step)
        lines = []
        for (file, line), steps in groups.items():
            engines: dict[str, float] = defaultdict(float)
            for (engine, _), ns in busy_by_engine_and_core(steps).items():
                engines[engine] += ns
            source = linecache.getline(file, line).strip() if file.endswith(".py") else ""
            total = sum(engines.values())
            lines.append(MeasuredLine(file, line, source, len(steps), total, dict(engines)))
        return tuple(sorted(lines, key=lambda row: -row.busy_ns))

    def beside(self, modelled: object) -> MeasuredAndModelled:
        """These times beside those of a timeline, or of a run's."""
        timeline = timeline_of(modelled)
        engines = [
            TimePair(engine, "", 0, self.busy_ns.get(engine), timeline.busy_ns.get(engine))
            for engine in timeline.busy_ns | self.busy_ns
        ]
        model = {(cost.file, cost.line): cost.busy_ns for cost in timeline.by_line}
        # A profile may come from another machine, and often holds only the name of a file.
        by_name = {(PurePath(file).name, line): (file, line) for file, line in model}
        measured: dict[Line, float] = defaultdict(float)
        for row in self.by_line:
            place = row.file, row.line
            if place not in model:
                place = by_name.get((PurePath(row.file).name, row.line), place)
            measured[place] += row.busy_ns
        lines = [
            TimePair(short_place(*at), *at, measured.get(at), model.get(at))
            for at in measured | model
        ]
        total = TimePair("total", "", 0, self.total_ns, timeline.total_ns)
        return MeasuredAndModelled(total, tuple(engines), tuple(lines), self.notes)

    def _card(self) -> Card:
        totals = {"total": self.total_ns, **self.busy_ns}
        engines = [[name, _spell(ns)] for name, ns in totals.items()]
        lines = [
            [row.label, _spell(row.busy_ns), ", ".join(row.by_engine), row.source[:60]]
            for row in self.by_line
        ]
        header = ["line", "measured", "engines", "source"]
        return Card(
            "Profile",
            Table(["engine", "measured"], engines, right=[1]),
            Table(header, text.first_rows(lines, SHOWN_LINES), right=[1]) if lines else None,
            *self.notes,
            note=f"measured on {self.instance_type or 'a device'}",
            tone="warning" if self.notes else "",
            headline="",
        )


class TimePair(NamedTuple):
    """The busy time of an engine or of a line. It is None on a side that has no such row."""

    label: str
    file: str
    line: int
    measured_ns: float | None
    modelled_ns: float | None

    def cells(self) -> list[str]:
        measured, modelled = self.measured_ns, self.modelled_ns
        ratio = f"{modelled / measured:.2f}" if measured and modelled else "-"
        return [self.label, _spell(measured), _spell(modelled), ratio]


@dataclass(frozen=True, repr=False)
class MeasuredAndModelled(Showable):
    total: TimePair
    engines: tuple[TimePair, ...]
    lines: tuple[TimePair, ...]  # the costliest on the device first
    notes: tuple[str, ...]

    def _card(self) -> Card:
        header = ["measured", "modelled", "modelled / measured"]
        engines = [pair.cells() for pair in (self.total, *self.engines)]
        lines = text.first_rows([pair.cells() for pair in self.lines], SHOWN_LINES)
        return Card(
            "Measured and modelled",
            Table(["engine", *header], engines, right=(1, 2, 3)),
            Table(["line", *header], lines, right=(1, 2, 3)) if lines else None,
            *self.notes,
            note="busy time",
            tone="warning" if self.notes else "",
            headline="",
        )


def _spell(ns: float | None) -> str:
    return "-" if ns is None else text.duration(ns)
