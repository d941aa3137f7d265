"""Schedules a kernel again as it would be after a change."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral

import numpy as np

from workbench.analysis.timing.schedule import Schedule, make_schedule
from workbench.analysis.timing.tasks import DISPLAY_NAMES, ENGINES
from workbench.core.arguments import finite_amount, one_of
from workbench.core.findings import Line, short_place
from workbench.core.trace import Instruction, Trace

LEAST_GAIN = 0.03  # of the total
# A longer kernel is tried on a few stretches, each of which stands for an equal part of its time.
_TRIED_WHOLE, _STRETCHES, _STRETCH = 6000, 3, 400  # instructions

Rewrite = dict[int, Instruction | None]  # by position; None drops one


@dataclass(eq=False)
class Stretch:
    """Some of a kernel's instructions, or all, scheduled by themselves."""

    schedule: Schedule
    origins: Sequence[int]  # their positions in the whole trace
    weight: float  # the kernel's time that each of its nanoseconds stands for
    adjust: Callable[[Schedule], Schedule]  # repeats the kernel's what-ifs on a new schedule

    @property
    def trace(self) -> Trace:
        return self.schedule.trace

    def critical_ns(self, positions: Iterable[int]) -> float:
        return float(self.schedule.critical_ns[list(positions)].sum())

    def matter(self, positions: Iterable[int]) -> bool:
        """Work that is hardly on the critical path cannot save much, and needs no trial."""
        return self.critical_ns(positions) >= LEAST_GAIN * self.schedule.total_ns

    def gain_ns(self, rewrite: Rewrite, figures: Mapping[str, float]) -> float:
        """What the whole kernel saves here with other instructions, or other hardware figures."""
        trace = _selection(self.trace, {**dict(enumerate(self.trace)), **rewrite})
        target = replace(self.schedule.target, **figures)  # type: ignore[arg-type]
        after = self.adjust(make_schedule(trace, target))
        return self.weight * (self.schedule.total_ns - after.total_ns)


def stretches(schedule: Schedule, adjust: Callable[[Schedule], Schedule]) -> list[Stretch]:
    trace = schedule.trace
    if len(trace) <= _TRIED_WHOLE:
        return [Stretch(schedule, range(len(trace)), 1.0, adjust)]
    nodes = np.array(schedule.graph.last_nodes)
    each_ns = (schedule.total_ns - schedule.launch_ns) / _STRETCHES
    middles = schedule.launch_ns + each_ns * (np.arange(_STRETCHES) + 0.5)
    chosen: list[list[int]] = [[] for _ in middles]
    for core in range(trace.lnc):  # the first rank stands for all
        own = np.flatnonzero(schedule.cores[nodes] == core)
        reached = np.searchsorted(np.maximum.accumulate(schedule.ends[nodes[own]]), middles)
        for positions, at in zip(chosen, reached.tolist(), strict=True):
            if at < len(own):
                positions += own[max(at - _STRETCH // 2, 0) : at + _STRETCH // 2].tolist()
    found = []
    for positions in map(sorted, filter(None, chosen)):
        part = _selection(trace, {position: trace[position] for position in positions})
        alone = adjust(make_schedule(part, schedule.target))
        # Where it is shorter than its part, the rest is taken to be like it.
        weight = each_ns / max(alone.total_ns - alone.launch_ns, each_ns / len(trace))
        found.append(Stretch(alone, positions, weight, adjust))
    return found


def _selection(trace: Trace, chosen: Mapping[int, Instruction | None]) -> Trace:
    kept = {position: i for position, i in chosen.items() if i is not None}
    places = {position: place for place, position in enumerate(kept)}
    instructions = [
        replace(i, after=tuple(places[p] for p in i.after if p in places)) if i.after else i
        for i in kept.values()
    ]
    return replace(trace, instructions=instructions)


def costliest(schedule: Schedule, positions: Iterable[int]) -> Line:
    """Of the lines of those instructions, the one with most time on the critical path."""
    lines: dict[Line, float] = defaultdict(float)
    for position in positions:
        instruction = schedule.trace[position]
        lines[instruction.file, instruction.line] += schedule.critical_ns[position]
    return max(lines, key=lines.__getitem__)


_LINES_LISTED = 12


class WhatIf:
    def __init__(self, trace: Trace, line: object, engine: object, factor: object) -> None:
        if line is None and engine is None:
            raise ValueError("what_if needs a line, an engine, or both")
        self.factor = finite_amount("factor", factor)
        self.places = None if line is None else _places(trace, line)
        named = engine.lower() if isinstance(engine, str) else engine
        self.engine = None if engine is None else one_of("engine", named, ENGINES)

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
