"""Two timelines side by side."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from workbench.analysis.timing.costs.tasks import DISPLAY_NAMES, ENGINES
from workbench.analysis.timing.views.breakdown import Breakdown
from workbench.core import text
from workbench.core.showable import Card, Showable, Table
from workbench.core.trace import Trace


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
