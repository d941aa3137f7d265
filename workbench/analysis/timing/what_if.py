"""A change in the cost of one line's or one engine's work."""

from __future__ import annotations

from numbers import Integral
from typing import NamedTuple

import numpy as np

from workbench.analysis.timing.costs.tasks import DISPLAY_NAMES, ENGINES
from workbench.analysis.timing.schedule.schedules import Schedule
from workbench.core.arguments import finite_amount, one_of
from workbench.core.findings import short_place
from workbench.core.trace import Trace

_LINES_LISTED = 12


class WhatIf(NamedTuple):
    places: frozenset[tuple[str, int]] | None
    engine: str | None
    factor: float

    @classmethod
    def of(cls, trace: Trace, line: object, engine: object, factor: object) -> WhatIf:
        if line is None and engine is None:
            raise ValueError("what_if needs a line, an engine, or both")
        factor = finite_amount("factor", factor)
        named = engine.lower() if isinstance(engine, str) else engine
        return cls(
            None if line is None else _places(trace, line),
            None if engine is None else one_of("engine", named, ENGINES),
            factor,
        )

    def applied(self, schedule: Schedule) -> Schedule:
        chosen = schedule.is_task if self.engine is None else schedule.on_engine(self.engine)
        if self.places is not None:
            called = [not self.places.isdisjoint(step.stack) for step in schedule.trace]
            chosen = chosen & np.array(called)[schedule.positions]
        return schedule.scaled(np.where(chosen, self.factor, 1.0))

    def __str__(self) -> str:
        line = [f"line {min(line for _, line in self.places)}"] if self.places else []
        engine = [DISPLAY_NAMES[self.engine]] if self.engine else []
        return f"{' on '.join(line + engine)} cost {self.factor:g} times as much"


def _places(trace: Trace, line: object) -> frozenset[tuple[str, int]]:
    """A bare number means the kernel's own file, unless only one other has work at that line."""
    known = {place for stack in {step.stack for step in trace} for place in stack}
    labels = {place: short_place(*place) for place in sorted(known)}
    if isinstance(line, str):
        found = {place for place, label in labels.items() if label == line.strip()}
    elif isinstance(line, Integral) and not isinstance(line, bool):
        found = {place for place in known if place[1] == line}
    else:
        raise TypeError(f"line must be a number or a label such as 'kernel.py:12', not {line!r}")
    found = {place for place in found if place[0] == trace.file} or found
    if len({labels[place] for place in found}) != 1:
        problem = "is in several files" if found else "issues no instruction"
        choices = [labels[place] for place in labels if place in (found or known)]
        raise ValueError(f"line {line!r} {problem}. Try {', '.join(choices[:_LINES_LISTED])}")
    return frozenset(found)
