"""Replays changes to a wrong kernel, and keeps for each line the one that takes most error away.

A change is tried on one wrong tile, with only the steps that lead to it. One that mends the tile
is then tried on the whole output.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from workbench.analysis.dependence import Wanted
from workbench.core.findings import Line
from workbench.core.trace import Instruction, Region, Trace
from workbench.emulator.machine.call import Issue
from workbench.emulator.machine.replay import Inputs, Program, Unwatched, Watcher, replay
from workbench.studies.correctness import Output, stored_to
from workbench.studies.diagnosis import changes
from workbench.studies.diagnosis.changes import Change, Site

# Work is counted in elements, so that an answer does not depend on the machine's speed.
WORK_OF_A_SECOND = 2**28
_WORK_OF_AN_INSTRUCTION = 2**14
_WORK_OF_A_LOOK = 2**10  # at a step that is changed or passed over, and not run
_SAMPLE = 2048  # elements of the tile, and as many of its wrong ones
_WORST_ERROR = 1e6  # in tolerances, which is also what a NaN counts for
_SECANT_STEPS = 6


def work_of(trace: Trace, copies: bool = True) -> int:
    """Of one replay, which `copies` the arguments and fills the outputs."""
    in_hbm = sum(buffer.nbytes for buffer in trace.buffers if buffer.space == "shared_hbm")
    computed = sum(_WORK_OF_AN_INSTRUCTION + sum(r.size for r in step.writes) for step in trace)
    return computed + copies * in_hbm // 8 + 4 * _WORK_OF_AN_INSTRUCTION


class Focus:
    """A sample of the tile that `store` wrote, and a `program` that computes just that."""

    def __init__(
        self, trace: Trace, inputs: Inputs, output: Output, worst: int, store: Instruction | None
    ) -> None:
        assert output.region is not None
        self.trace, self.inputs, self.region = trace, inputs, output.region
        self._stored: Region | None = store.writes[0] if store else None
        tile = output.wrong
        if store:
            tile = Wanted(trace, [(region, True) for region in store.writes]).mask(self.region)
        places, draw = np.flatnonzero(tile), np.random.default_rng(0).permutation
        wrong = places[output.wrong.flat[places]]
        chosen = np.unique([worst, *draw(places)[:_SAMPLE], *draw(wrong)[:_SAMPLE]])
        self.index = np.unravel_index(chosen, tile.shape)
        self.output = output.at(self.index)
        self.is_alone = wrong.size == np.count_nonzero(output.wrong) and places.size < tile.size
        self.program = self.part_of(trace.program)
        self.work, self._borrows = 0, not stored_to(trace)
        alone = self.values(Unwatched(), self.program)
        if alone is None or self.output.at(..., alone).errors(self.output.actual).any():
            self._stored, self.program = None, trace.program

    def part_of(self, program: Program) -> Program:
        return program.leading_to(self._stored) if self._stored else program

    def runs(self, watcher: Watcher, program: Program) -> bool:
        """A changed program may break any rule, or never end."""
        turns = sum(loop.iterations for loop in self.trace.loops)
        most = 4 * (len(self.trace) + len(self.trace.buffers)) + 100 * turns
        settings = replace(program.settings, max_instructions=most)
        bounded = replace(program, settings=settings, borrows=self._borrows)
        try:
            replay(self.trace, self.inputs, watcher, bounded)
        except Exception:
            return False
        finally:
            self.work += work_of(watcher.issued, copies=not (self._borrows and self._stored))
        return True

    def values(self, watcher: Watcher, program: Program) -> np.ndarray | None:
        return watcher.result(self.region, self.index) if self.runs(watcher, program) else None


class Outcome(NamedTuple):
    """The better of two is the greater."""

    mends_all: bool
    mends_tile: bool
    gain: float  # the share that goes: of the wrong values if it mends the tile, else of its error
    change: Change


class Search:
    """`best` has the lines in the order in which their changes were found."""

    def __init__(self, focus: Focus, outputs: Sequence[Output], budget: int) -> None:
        self._focus, self._outputs, self._budget = focus, outputs, focus.work + budget
        self._needed = set(focus.program.issues())
        self._error = _error_of(focus.output)
        self._seen: dict[Hashable, np.ndarray | None] = {}
        self.best: dict[Line, Outcome] = {}
        self.tried = 0

    def run(self, first: Sequence[Line]) -> bool:
        """The likeliest kinds of change come first, and in each the `first` lines.

        Returns whether all were tried within the budget.
        """
        steps = self._focus.trace.program.issues()
        rank = {line: at for at, line in reversed(list(enumerate(first)))}
        sites = sorted(changes.sites_of(steps), key=lambda s: rank.get(s.stack[0], len(rank)))
        places = changes.Places(steps, sites)
        kinds: list[Callable[[Site], Iterator[Change]]] = [
            changes.bounds,
            changes.accumulations,
            partial(places.moves, spreading=True),
            changes.operators,
            changes.swaps,
            partial(self._fitted, unstated=False),
            changes.layouts,
            changes.extents,
            changes.omissions,
            partial(places.moves, spreading=False),
            partial(self._fitted, unstated=True),
            places.tensors,
        ]
        for change in (change for kind in kinds for site in sites for change in kind(site)):
            if self._focus.work > self._budget:
                return False
            self._judge(change)
        return True

    def _judge(self, change: Change) -> None:
        line, focus = change.site.stack[-1], self._focus
        known = self.best.get(line)
        if (known and known.mends_all) or (values := self._values(change)) is None:
            return
        tile = focus.output.at(..., values)
        outcome = Outcome(False, False, 1 - _error_of(tile) / self._error, change)
        if not tile.wrong.any():
            spent, left = focus.work, self._wrong_after(change)
            share = 1 - left / sum(np.count_nonzero(output.wrong) for output in self._outputs)
            outcome = Outcome(not left, share > 0, max(share, 0.0), change)
            if not left:  # other lines may mend it as well, and get as long again
                self._budget = min(self._budget, focus.work + spent + WORK_OF_A_SECOND // 4)
        if not known or outcome[:3] > known[:3]:
            self.best.pop(line, None)
            self.best[line] = outcome

    def _changed(self, change: Change) -> Program:
        program, steps = self._focus.trace.program, change.site.steps
        self._focus.work += _WORK_OF_A_LOOK * (
            sum(map(len, program.steps.values())) + 4 * len(steps)
        )
        return program.changed({step: change.step(at) for at, step in enumerate(steps)})

    def _values(self, change: Change) -> np.ndarray | None:
        """Of the tile. Many changes come to the same there, and are run once."""
        focus, steps = self._focus, change.site.steps
        edits = {step: change.step(at) for at, step in enumerate(steps) if step in self._needed}
        focus.work += _WORK_OF_A_LOOK * (8 * len(edits) + 32)
        key = tuple((old, _said(new)) for old, new in edits.items() if _said(new) != _said(old))
        # Steps that the tile does not need matter only if something that it needs is unwritten.
        if not key and not ("dst" in change.operands and focus.output.worst_error == np.inf):
            return None
        if not key or key not in self._seen:
            self.tried += 1
            is_alike = key and all(
                new and {*new.uses()} == {*old.uses()} for old, new in edits.items()
            )
            if is_alike and not change.rework and "dst" not in change.operands:
                program = focus.program.changed(edits)
            else:
                program = focus.part_of(self._changed(change))
            self._seen[key] = focus.values(Unwatched(), program)
        return self._seen[key]

    def _wrong_after(self, change: Change) -> float:
        if not self._focus.runs(after := Unwatched(), self._changed(change)):
            return np.inf
        self._focus.work += sum(output.actual.size for output in self._outputs) * 4
        outputs = (o.at(..., after.result(o.region)) if o.region else o for o in self._outputs)
        return sum(int(np.count_nonzero(output.wrong)) for output in outputs)

    def _fitted(self, site: Site, unstated: bool) -> Iterator[Change]:
        """A few usual values for each constant, and then the secant method's."""
        tile = self._focus.output
        expected = tile.expected.astype(np.float64)
        weights = 1 / np.maximum(tile.atol + tile.rtol * np.abs(expected), 1e-30)
        for old, change in changes.constants(site, unstated):
            yield from map(change, () if unstated else (0, 1, -old, old * 2, old / 2, -3e38))
            last, value = (old, tile.actual), 1.25 * old if 1e-3 < abs(old) < 1e30 else 0.5
            for _ in range(_SECANT_STEPS):
                if (values := self._values(change(value))) is None:
                    break
                got = values.astype(np.float64)
                with np.errstate(all="ignore"):
                    both = weights * [got - last[1], expected - got]
                    slope, rest = np.nan_to_num(both, posinf=0, neginf=0)
                    step = slope @ rest / (slope @ slope)
                    if not step * (slope @ rest) > (rest @ rest) / 4:  # it explains too little
                        break
                new = float(value + step * (value - last[0]))
                # A secant overshoots on a curve, and a first step past zero may well make a NaN.
                last, value = (value, got), value / 8 if new * old < 0 and last[0] == old else new
            yield change(value)


def _error_of(tile: Output) -> float:
    """By logarithms, so that a change which makes some elements right counts for most."""
    return max(float(np.log1p(np.minimum(tile.errors(), _WORST_ERROR)).sum()), 1e-30)


def _said(step: Issue | None) -> Hashable:
    values = step.operands.items() if step else ()
    return tuple((name, v[:6] if type(v) is Region else repr(v)) for name, v in values)
