"""Tries changes to a wrong kernel, and names the lines that may hold its mistake of logic.

A change is tried on one wrong tile, with only the steps that lead to it. One that mends the tile
is then tried on the whole output.
"""

import ast
import bisect
import re
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from workbench.analysis.dependence import Wanted
from workbench.core.findings import Finding, Line
from workbench.core.trace import ON_CHIP, Buffer, Instruction, Region, Trace, whole
from workbench.emulator.machine.call import Issue
from workbench.emulator.machine.replay import Inputs, Program, replay
from workbench.emulator.machine.watchers import Unwatched, Watcher
from workbench.studies.correctness import Output, stored_to
from workbench.studies.diagnosis import changes
from workbench.studies.diagnosis.chain import Chain, Suspect
from workbench.studies.diagnosis.changes import Change, Site, family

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
        self, trace: Trace, inputs: Inputs, output: Output, store: Instruction | None
    ) -> None:
        assert output.region is not None
        self.trace, self.inputs, self.region = trace, inputs, output.region
        self._stored: Region | None = store.writes[0] if store else None
        tile = output.wrong
        if store:
            tile = Wanted(trace, [(region, True) for region in store.writes]).mask(self.region)
        places, draw = np.flatnonzero(tile), np.random.default_rng(0).permutation
        wrong = places[output.wrong.flat[places]]
        chosen = np.unique([output.worst_at, *draw(places)[:_SAMPLE], *draw(wrong)[:_SAMPLE]])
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


GUESS = "Only a guess: "
_MUCH, _SOME = 0.5, 0.1  # of the error
_MOST_SUSPECTS = 5
_SECONDS_OF_REFERENCE = 2.0
_VIEW = re.compile(r"\[|\.ap\(")
_CAUSES = ("uninitialized-read", "psum-accumulate", "core-race", "loop-dependency")


def suspects(trace: Trace, search: Search, guesses: Sequence[Suspect]) -> list[Suspect]:
    strong, beside, weak = list[Suspect](), list[Suspect](), list[Suspect]()
    for line, outcome in sorted(search.best.items(), key=lambda pair: pair[1][:3], reverse=True):
        if outcome.mends_tile or outcome.gain >= _MUCH:
            is_view = outcome.change.is_of_view
            feeders = _steering(trace, line, is_view)[1][:1]
            # A view that the line only passes on was made earlier, or by its caller.
            path = outcome.change.site.steps[0].stack
            makers = (line, *feeders, *path[path.index(line) :]) if is_view else ()
            maker = next((at for at in makers if _VIEW.search(trace.source_line(*at))), line)
            strong.append(Suspect(*maker, _reason(outcome)))
            beside += [_guess(at, f"it goes with line {maker[1]}") for at in (line, *feeders)]
        elif outcome.gain >= _SOME:
            weak.append(Suspect(*line, _reason(outcome)))
    first: dict[Line, Suspect] = {}
    for suspect in (*strong, *beside[:2], *guesses, *weak):
        first.setdefault(suspect[:2], suspect)
    return list(first.values())[:_MOST_SUSPECTS]


def _reason(outcome: Outcome) -> str:
    words = f"if, in its {outcome.change.site.steps[0].op}, {outcome.change.words}"
    if outcome.mends_all:
        return f"The whole output is right {words}"
    gone = "the wrong values are right" if outcome.mends_tile else "the worst tile's error goes"
    return f"{GUESS}{min(outcome.gain, 0.99):.0%} of {gone} {words}"


def _guess(line: Line, why: str) -> Suspect:
    return Suspect(*line, f"{GUESS}{why}")


def guesses(
    trace: Trace, findings: Sequence[Finding], chain: Chain, needs: Mapping[str, str]
) -> Iterator[Suspect]:
    """What points to a line without any trial. `needs` is what the chain lacks of each argument."""
    reached = {line for step in trace for file, line in step.stack if file == trace.file}
    blocks = _statements(trace, (trace.file, trace.line), ast.For | ast.If)
    reached.update(*(_lines(block) for block in blocks if isinstance(block, ast.If)))
    for block in blocks:
        if reached.isdisjoint(_lines(block)) and _names(*block.body) & {"nl", "nisa"}:
            yield _guess((trace.file, block.lineno), "this loop issues nothing")
    yield from _gaps(trace)
    for step in chain.instructions:
        for name in needs.keys() & {region.buffer.name for region in step.reads}:
            yield _guess(step.stack[0], f"the element needs {name}[{needs[name]}]")
    for finding in findings:
        if finding.code in _CAUSES and finding.stack:
            yield _guess(finding.stack[0], f"it has the finding {finding.label}")


def _gaps(trace: Trace) -> Iterator[Suspect]:
    """Lines that stop short of a tensor's end, and results that nothing reads.

    A loop that ends too soon leaves no step to change, so only this finds it.
    """
    ends = {verb: defaultdict[Buffer, int](int) for verb in ("writes", "reads")}
    users = defaultdict[tuple[str, Hashable], list[tuple[Line, Region]]](list)
    unread: dict[Buffer, Instruction] = {}
    for step in trace:
        for verb, regions in (("reads", step.reads), ("writes", step.writes)):
            for region in regions:
                buffer = region.buffer
                end = buffer.row_bytes if region.indirect else region.span()[1] * region.itemsize
                ends[verb][buffer] = max(ends[verb][buffer], end)
                users[verb, family(buffer)].append((step.stack[0], region))
                unread.pop(buffer, None)
        unread |= {region.buffer: step for region in step.writes if not step.writes[1:]}
    ends["reads"] |= {region.buffer: region.buffer.row_bytes for region in trace.outputs}
    ends["writes"] |= {b: b.row_bytes for b in trace.buffers if b.role != "local"}
    last = {family(buffer): buffer for buffer in trace.buffers}
    for verb, other in (("writes", "reads"), ("reads", "writes")):
        for kind, buffer in reversed(last.items()):
            if (end := ends[verb][buffer]) < ends[other][buffer] and users[verb, kind]:
                yield from _stopping_short(trace, verb, buffer, end, users[verb, kind])
    returned = {region.buffer for region in trace.outputs}
    for buffer, step in reversed(unread.items()):
        if buffer not in returned and (buffer.role == "local" or returned):
            yield _guess(step.stack[0], "nothing reads a result of it")


def _stopping_short(
    trace: Trace, verb: str, buffer: Buffer, end: int, uses: Sequence[tuple[Line, Region]]
) -> Iterator[Suspect]:
    line, region = uses[-1]
    axis = None
    if end and buffer.space not in ON_CHIP:
        reached = np.unravel_index((end - 1) // whole(buffer).itemsize, buffer.shape)
        axis = int(np.argmax(np.add(reached, 1) < buffer.shape))
    loops, feeders = _steering(trace, line, True, axis)
    # A loop that writes one place again has its iterations, and a wrong index.
    repeats = verb == "writes" and sum(at == line and r[:6] == region[:6] for at, r in uses) > 1
    what = buffer.name or f"the tensor of line {buffer.line}"
    for place in (*feeders, line, *loops) if repeats else (*loops[:1], *feeders[:1], line):
        yield _guess(place, f"nothing {verb} the end of {what}, as line {line[1]} stops short")


def _lines(node: ast.stmt) -> range:
    return range(node.lineno, (node.end_lineno or 0) + 1)


def _statements(trace: Trace, line: Line, kind: Any = ast.stmt) -> list[Any]:
    """Of the function that holds the line, in order."""
    try:
        tree = ast.parse(trace.sources.get(line[0], ""))
    except SyntaxError:  # a cell with a magic
        return []
    around = (
        n for n in ast.walk(tree) if isinstance(n, ast.FunctionDef) and line[1] <= _lines(n)[-1]
    )
    function = min(around, key=lambda node: node.lineno, default=tree)
    return sorted((n for n in ast.walk(function) if isinstance(n, kind)), key=lambda n: n.lineno)


def _names(*nodes: ast.AST) -> set[str]:
    return {name.id for node in nodes for name in ast.walk(node) if isinstance(name, ast.Name)}


def _steering(
    trace: Trace, line: Line, indices_only: bool, axis: int | None = None
) -> tuple[list[Line], list[Line]]:
    """The loops around a line, and the lines of plain Python that feed it, the likeliest first."""
    file, statements = line[0], _statements(trace, line)
    *outer, own = [node for node in statements if line[1] in _lines(node)] or [ast.Pass()]
    indices = [node.slice for node in ast.walk(own) if isinstance(node, ast.Subscript)]
    if axis is not None:
        indices = [i for each in indices for i in getattr(each, "elts", [each])[axis : axis + 1]]
    names, feeders = _names(*indices if indices_only and indices else [own]), []
    busy = {n for placed in (*trace, *trace.buffers) for f, n in placed.stack if f == file}
    for node in (node for node in reversed(statements) if node.lineno < line[1]):
        if (
            isinstance(node, ast.Assign)
            and names & _names(*node.targets)
            and busy.isdisjoint(_lines(node))
        ):
            names |= _names(node.value)
            feeders.append(node)
    loops = [node for node in reversed(outer) if isinstance(node, ast.For)]
    start = loops[-1].lineno if loops and indices_only else line[1]
    loops.sort(key=lambda loop: not names & _names(loop.target))
    feeders.sort(key=lambda node: node.lineno if node.lineno > start else np.inf)
    return [(file, node.lineno) for node in loops], [(file, node.lineno) for node in feeders]


def pattern(output: Output, focus: Focus) -> str:
    """What the wrong values have in common, as a sentence, if anything."""
    tile, shape = focus.output, output.actual.shape
    wrong = tile.at(tile.wrong)
    got, want = wrong.actual.astype(np.float64), wrong.expected.astype(np.float64)
    if got.size > 2 and output.actual.dtype.kind not in "iub":
        with np.errstate(all="ignore"):
            factor, excess = np.median(got / want), np.median(got - want)
            if not got.any():
                return "The wrong values of its tile are 0. "
            if not wrong.at(..., got / factor).wrong.any():
                return f"The wrong values of its tile are {factor:.5g} times the reference's. "
            if not wrong.at(..., got - excess).wrong.any():
                return f"The wrong values of its tile are the reference's plus {excess:.5g}. "
    turned = output.actual.swapaxes(-1, -min(len(shape), 2))
    if turned.shape == shape and not tile.at(..., turned[focus.index]).wrong.any():
        return "The output is the reference's transpose. "
    if focus.is_alone and not np.isnan(got).all():
        return "Only its tile is wrong. "
    for axis, size in enumerate(shape):
        along = np.flatnonzero(output.wrong.any(tuple(a for a in range(len(shape)) if a != axis)))
        if along.size and along[0] >= size / 2 and along[-1] == size - 1:
            return f"Only the last {size - along[0]} along axis {axis} are wrong. "
    return ""


def missed_inputs(
    value_with: Callable[[str, np.ndarray], Any], arguments: Mapping[str, np.ndarray], chain: Chain
) -> dict[str, str]:
    """The slices that the reference's element depends on, where the kernel's lacks some of them.

    `value_with` gives that element with one argument replaced, which is disturbed in ever smaller
    parts.
    """
    deadline = time.process_time() + _SECONDS_OF_REFERENCE

    def matters(name: str, part: Any) -> bool:
        if time.process_time() > deadline:
            raise TimeoutError
        values = arguments[name].copy()
        noise = np.random.default_rng(0).uniform(1, 2, values[part].shape)
        values[part] = np.abs(values[part].astype(np.float64)) * noise + noise
        return not np.array_equal(value_with(name, values), usual, equal_nan=True)

    def extent(name: str, axis: int) -> str:
        before, size = (slice(None),) * axis, arguments[name].shape[axis]
        start = bisect.bisect(
            range(size), False, key=lambda n: matters(name, (*before, slice(n + 1)))
        )
        stop = bisect.bisect(
            range(size), False, key=lambda n: not matters(name, (*before, slice(n, None)))
        )
        return f"{start}:{stop}"

    found = {}
    for name, values in arguments.items():
        try:
            usual = value_with(name, values)
            if not matters(name, np.zeros(values.shape, bool)) and matters(name, ~chain.read[name]):
                found[name] = ", ".join(extent(name, axis) for axis in range(values.ndim))
        except Exception:  # out of time, or the reference refuses such values: no hint, then
            break
    return found
