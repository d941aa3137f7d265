"""Schedules a kernel again as it would be after a change."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from numbers import Integral
from typing import NamedTuple

import numpy as np

from workbench.analysis.timing.schedule import Schedule, make_schedule
from workbench.analysis.timing.tasks import DISPLAY_NAMES, ENGINES, LANES
from workbench.core.arguments import finite_amount, one_of
from workbench.core.findings import Line, short_place
from workbench.core.platform.targets import Target
from workbench.core.trace import Instruction, Trace

LEAST_GAIN = 0.03  # of the total


class Remedy(NamedTuple):
    code: str
    message: str
    place: Line
    total_ns: float  # once it is followed


class Trials:
    def __init__(
        self, schedule: Schedule, critical_ns: np.ndarray, adjust: Callable[[Schedule], Schedule]
    ) -> None:
        """`adjust` repeats on a new schedule the what-ifs that this one has had."""
        self.schedule, self.trace, self.target = schedule, schedule.trace, schedule.target
        self.critical_ns = critical_ns
        self.least_gain_ns = LEAST_GAIN * schedule.total_ns
        self._adjust = adjust

    @cached_property
    def repeats(self) -> list[list[int]]:
        """The positions of each call that a core makes again and again on operands of one shape."""
        groups: dict[Hashable, list[int]] = defaultdict(list)
        for position, i in enumerate(self.trace):
            if i.writes:
                groups[i.rank, i.core, i.stack, i.op, i.writes[0].shape].append(position)
        return [group for group in groups.values() if len(group) > 1]

    def matter(self, positions: Iterable[int]) -> bool:
        """Work that is hardly on the critical path cannot save much, and needs no trial."""
        return self.critical_ns[list(positions)].sum() >= self.least_gain_ns

    def costliest_lines(self, positions: Iterable[int]) -> list[tuple[Line, list[int], float]]:
        """Each line, those of the positions that are on it, and their time on the critical path."""
        lines = defaultdict(list)
        for position in positions:
            instruction = self.trace[position]
            lines[instruction.file, instruction.line].append(position)
        costs = [(line, own, sum(self.critical_ns[own])) for line, own in lines.items()]
        return sorted(costs, key=lambda cost: -cost[2])

    def costliest(self, positions: Iterable[int]) -> Line:
        return self.costliest_lines(positions)[0][0]

    def scaled(self, factors: np.ndarray) -> float:
        """The total, with a factor on the cost of each node."""
        return self.schedule.scaled(factors).total_ns

    def replaced(self, changes: Iterable[tuple[list[int], Instruction, int]]) -> float:
        """The total if, of the instructions at some positions, each so many became a given one."""
        factors = np.ones((len(self.trace), len(LANES) + 1))  # a join's lane is -1
        delays = np.ones(len(self.trace))
        for positions, merged, count in changes:
            before, after = self._cost(self.trace[positions[0]]), self._cost(merged)
            ratios = np.divide(after, before, out=np.ones(len(LANES)), where=before > 0)
            factors[positions, :-1] = ratios / count
            delays[positions] = 1 / count
        nodes = self.schedule.positions
        return self.schedule.scaled(factors[nodes, self.schedule.lanes], delays[nodes]).total_ns

    def _cost(self, instruction: Instruction) -> np.ndarray:
        """Its time in each lane, after a twin that pays for whatever only the first one needs."""
        alone = replace(instruction, after=(), loops=())
        pair = make_schedule(replace(self.trace, instructions=[alone, alone]), self.target)
        return pair.by_lane(pair.durations, pair.positions, 2)[1]

    def rebuilt(
        self, changed: Mapping[int, Instruction] | None = None, target: Target | None = None
    ) -> float:
        """The total with other instructions at some positions, or with other hardware figures."""
        instructions = list(self.trace)
        for position, instruction in (changed or {}).items():
            instructions[position] = instruction
        trace = replace(self.trace, instructions=instructions)
        return self._adjust(make_schedule(trace, target or self.target)).total_ns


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
