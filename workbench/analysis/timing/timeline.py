"""A kernel's modelled latency, and where the time goes."""

from __future__ import annotations

import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from workbench.analysis.timing.advice import Advice, advise
from workbench.analysis.timing.costs import matmul_flops
from workbench.analysis.timing.schedule import Schedule, make_schedule
from workbench.analysis.timing.tasks import DISPLAY_NAMES, ENGINES
from workbench.analysis.timing.trials import WhatIf
from workbench.analysis.timing.uncertainty import Range, latency_range
from workbench.analysis.timing.views import lanes
from workbench.analysis.timing.views.breakdown import SHOWN_ROWS, Breakdown, Roofline, floor_ns
from workbench.analysis.timing.views.lanes import Occupancy, perfetto
from workbench.analysis.timing.views.waits import CriticalPath, Idleness, idle_rows
from workbench.core import text
from workbench.core.arguments import integer
from workbench.core.findings import Finding, Findings
from workbench.core.platform.targets import Target
from workbench.core.process.files import replacing, users_path
from workbench.core.process.frames import brief_interrupts
from workbench.core.showable import Card, Facts, Listing, Meter, Showable, Table, Unprinted, badge
from workbench.core.trace import Trace

_ALWAYS_LISTED = ("tensor", "vector", "scalar", "gpsimd", "dma")
_NOTABLE = 0.01  # of the total, for the change in one line


class Timeline(Showable):
    """A trace scheduled on its target's engines. Every time is modelled, in nanoseconds."""

    def __init__(
        self,
        steps: Schedule,
        find: Callable[[], Iterable[Finding]] = list,
        what_ifs: tuple[WhatIf, ...] = (),
    ) -> None:
        """`steps` has had `what_ifs` applied."""
        self._find = find
        self._what_ifs = what_ifs
        self._schedule = steps
        self.trace = steps.trace
        self.total_ns = steps.total_ns
        self.launch_ns = steps.launch_ns if len(self.trace) else 0.0  # what any kernel takes
        self.calibration = steps.target.calibration  # empty for the published figures

    @cached_property
    def findings(self) -> Findings:
        """The run's findings; for an estimate, all those that need no values."""
        return Findings(self._find())

    @cached_property
    def start_ns(self) -> np.ndarray:
        """When each instruction of the trace starts. A DMA starts as it is issued."""
        return self._schedule.starts[self._schedule.graph.first_nodes]

    @cached_property
    def end_ns(self) -> np.ndarray:
        """When each instruction of the trace leaves its engine."""
        return self._schedule.ends[self._schedule.graph.last_nodes]

    @cached_property
    def busy_ns(self) -> dict[str, float]:
        """Each engine's busy time on the core where it is busiest. DMA includes issuing."""
        busy = {engine: self._schedule.busiest_ns(engine) for engine in ENGINES}
        return {engine: ns for engine, ns in busy.items() if ns or engine in _ALWAYS_LISTED}

    @property
    def utilisation(self) -> dict[str, float]:
        """`busy_ns` as fractions of the total."""
        return {engine: ns / (self.total_ns or 1.0) for engine, ns in self.busy_ns.items()}

    @property
    def bottleneck(self) -> str:
        """The busiest engine, or "none" for a kernel without instructions."""
        return max(self.busy_ns, key=self.busy_ns.__getitem__) if len(self.trace) else "none"

    @property
    def hbm_read_bytes(self) -> int:
        return self._schedule.hbm_traffic[0]

    @property
    def hbm_write_bytes(self) -> int:
        return self._schedule.hbm_traffic[1]

    @property
    def hbm_bytes(self) -> int:
        """Read and written by all cores, spills included."""
        return sum(self._schedule.hbm_traffic)

    @cached_property
    def matmul_flops(self) -> int:
        return sum(map(matmul_flops, self.trace))

    @cached_property
    def critical_path(self) -> CriticalPath:
        return CriticalPath(self._schedule)

    @cached_property
    def by_line(self) -> Breakdown:
        return Breakdown("line", self._schedule)

    @cached_property
    def by_stage(self) -> Breakdown:
        return Breakdown("stage", self._schedule)

    @cached_property
    def by_function(self) -> Breakdown:
        """By the function that makes the NKI call, without the functions that it calls."""
        return Breakdown("function", self._schedule)

    @cached_property
    def by_caller(self) -> Breakdown:
        """By the line of the kernel itself, with all that it calls."""
        return Breakdown("caller", self._schedule)

    @cached_property
    def idle(self) -> Idleness:
        """For each engine, why it is idle and for how long, by the line that it waits for."""
        return Idleness(row for engine in ENGINES for row in idle_rows(self._schedule, engine))

    @cached_property
    def range_ns(self) -> Range:
        """`(low, high)` around the total. Its `largest` names the assumption that matters most."""
        return latency_range(self._schedule)

    @cached_property
    def floor_ns(self) -> float:
        """No order of this work is faster: the busiest resource, or the longest chain of data."""
        return floor_ns(self._schedule)

    def what_if(
        self, line: int | str | None = None, engine: str | None = None, factor: float = 0.0
    ) -> Timeline:
        """A timeline in which the work of a line, an engine or both costs `factor` times as much.

        `line` is a number or a label such as "kernel.py:12", and includes all that it calls.
        """
        change = WhatIf(self.trace, line, engine, factor)
        return Timeline(change.applied(self._schedule), self._find, (*self._what_ifs, change))

    def _with_what_ifs(self, steps: Schedule) -> Schedule:
        for change in self._what_ifs:
            steps = change.applied(steps)
        return steps

    @cached_property
    def advice(self) -> list[Advice]:
        return advise(self._schedule, self._with_what_ifs)

    @cached_property
    def occupancy(self) -> Occupancy:
        return Occupancy(self._schedule)

    @cached_property
    def roofline(self) -> Roofline:
        return Roofline(self._schedule)

    def compare(self, other: object) -> Difference:
        """This timeline beside another, or beside a run's."""
        return Difference(self, timeline_of(other))

    def chart(self, width: int = 72) -> str:
        """The lanes as text. A darker mark means busier: by quarters, `.`, `:`, `+` and `#`."""
        return lanes.chart(self._schedule, integer("width", width, 1, 10_000))

    def to_perfetto(self, path: str | os.PathLike[str]) -> Path:
        """Write a JSON trace that Perfetto and chrome://tracing open."""
        with replacing(path) as file:
            file.write(json.dumps(perfetto(self._schedule)).encode())
        return users_path(path)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Timeline):
            return NotImplemented
        return (
            self.trace.target == other.trace.target
            and self.total_ns == other.total_ns
            and np.array_equal(self.start_ns, other.start_ns)
            and np.array_equal(self.end_ns, other.end_ns)
        )

    def __hash__(self) -> int:
        return hash(self.total_ns)

    def _title(self) -> str:
        trace = self.trace
        ranks = f", {trace.ranks} ranks" if trace.ranks > 1 else ""
        changes = "".join(f", if {change}" for change in self._what_ifs)
        own = f", calibrated by {self.calibration}" if self.calibration else ""
        return f"{trace.kernel} on {trace.target}, LNC {trace.lnc}{ranks}{own}{changes}"

    def _card(self) -> Card:
        total = f"{text.duration(self.total_ns)} modelled"
        floor = "{}: the model has no faster order of this work"
        read, written = map(text.size, self._schedule.hbm_traffic)
        summary = {
            (Unprinted("likely "), "range"): str(self.range_ns),
            "floor": Unprinted(lambda: floor.format(text.duration(self.floor_ns))),
            "bottleneck": DISPLAY_NAMES.get(self.bottleneck, self.bottleneck),
        }
        rows = [
            [DISPLAY_NAMES[engine], text.duration(self.busy_ns[engine]), f"{use:.0%}", Meter(use)]
            for engine, use in self.utilisation.items()
        ]
        return Card(
            total,
            Facts(summary),
            Table(["engine", "busy", "utilisation", ""], rows, right=(1, 2)),
            Facts({"HBM": f"{read} read, {written} written"}),
            *map(self._advice_lines, self.advice),
            Unprinted(self._folded_views),
            note=self._title(),
            tone="info",
            headline=f"{self._title()}: {total}",
        )

    def _advice_lines(self, advice: Advice) -> list[object]:
        gain = badge(f"saves {advice.gain_ns / self.total_ns:.0%}", "good", printed="advice:")
        source = self.trace.sources.get(advice.file, "")
        return [(gain, f" {advice!r}"), Listing(source, advice.line)]

    def _folded_views(self) -> list[Card]:
        views: list[Showable] = [self.idle, self.critical_path, self.by_line]
        if any(len(instruction.stack) > 1 for instruction in self.trace):
            views += [self.by_function, self.by_caller]
        if any(instruction.stage for instruction in self.trace):
            views.append(self.by_stage)
        return [view._card() for view in views]


@dataclass(frozen=True, repr=False)
class Difference(Showable):
    before: Timeline
    after: Timeline

    @property
    def speedup(self) -> float:
        """How many times as fast `after` is, by the model."""
        if not self.after.total_ns:
            return float("inf") if self.before.total_ns else 1.0
        return self.before.total_ns / self.after.total_ns

    @property
    def by_line(self) -> dict[str, tuple[float, float]]:
        """Each line's part of the two critical paths, the largest change first.

        Lines are matched by their text, as an edit moves them.
        """
        parts: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
        for side, timeline in enumerate((self.before, self.after)):
            for cost in timeline.by_line:
                parts[cost.source or cost.label][side] += cost.critical_ns
        changed = sorted(parts.items(), key=lambda item: -abs(item[1][1] - item[1][0]))
        return {line: (before, after) for line, (before, after) in changed}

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
        if any(t.calibration for t in both):
            rows.append(["calibrated by", *(t.calibration for t in both)])
        lines = [
            [line[:60], *map(text.duration, (before, after))]
            for line, (before, after) in self.by_line.items()
            if abs(after - before) > _NOTABLE * max(t.total_ns for t in both)
        ]
        header = ["on the critical path", "first", "second"]
        by_line = Table(header, lines[:SHOWN_ROWS], right=(1, 2), code=[0]) if lines else None
        return Card(self._title(), Table(["", *header[1:]], rows, right=(1, 2)), by_line)


@brief_interrupts()
def schedule(
    trace: Trace, target: Target | None = None, find: Callable[[], Iterable[Finding]] = list
) -> Timeline:
    """Model a trace's latency, which depends on shapes and never on values.

    `find` gives the timeline's findings, and is called only if they are asked for.
    """
    return Timeline(make_schedule(trace, target), find)


def timeline_of(subject: object) -> Timeline:
    """A timeline, or the timeline of a run."""
    found = subject if isinstance(subject, Timeline) else getattr(subject, "timeline", subject)
    if found is None:
        raise ValueError(
            "this run has no trace, and so no timeline: run it on the emulator, or use wb.estimate"
        )
    if not isinstance(found, Timeline):
        raise TypeError(f"expected a run or a timeline, not {type(subject).__name__}")
    return found
