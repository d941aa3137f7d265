"""The lines that may hold a mistake of logic: those that a change mends, and then guesses."""

from __future__ import annotations

import ast
import bisect
import re
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from workbench.core.findings import Finding, Line
from workbench.core.trace import ON_CHIP, Buffer, Instruction, Region, Trace, whole
from workbench.studies.correctness import Output
from workbench.studies.diagnosis.chain import Chain, Suspect
from workbench.studies.diagnosis.changes import family
from workbench.studies.diagnosis.trials import Focus, Outcome, Search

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
    return f"Only a guess: {min(outcome.gain, 0.99):.0%} of {gone} {words}"


def _guess(line: Line, why: str) -> Suspect:
    return Suspect(*line, f"Only a guess: {why}")


def guesses(
    trace: Trace, findings: Sequence[Finding], chain: Chain, needs: Mapping[str, str]
) -> Iterator[Suspect]:
    """What points to a line without any trial. `needs` is what the chain lacks of each argument."""
    reached = {line for step in trace for file, line in step.stack if file == trace.file}
    blocks = _statements(trace, (trace.file, trace.line), ast.For | ast.If)
    reached.update(*(_lines(block) for block in blocks if isinstance(block, ast.If)))
    for loop in (
        b for b in blocks if reached.isdisjoint(_lines(b)) and _names(*b.body) & {"nl", "nisa"}
    ):
        yield _guess((trace.file, loop.lineno), "this loop issues nothing")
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
