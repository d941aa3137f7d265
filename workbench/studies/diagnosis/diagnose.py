"""Tells a NaN, rounding and a mistake of logic apart, by replaying the kernel's trace."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import islice, starmap
from typing import Any, Literal

import numpy as np

from workbench.analysis.dependence import element
from workbench.core.findings import FindingList, KernelError, Line, short_place
from workbench.core.process.frames import brief_interrupts
from workbench.core.showable import Card, Listing, Showable, Table, Unprinted, badge, quiet
from workbench.core.text import counted, first_rows
from workbench.core.trace import CONSTANTS, Instruction
from workbench.core.values.arrays import as_array, as_torch, is_torch
from workbench.core.values.comparing import (
    Tolerance,
    check_tolerances,
    index_of_largest,
    tensors_in,
)
from workbench.core.values.dtypes import NARROW_FLOATS
from workbench.core.values.nested import map_leaves
from workbench.emulator.machine.replay import replay
from workbench.emulator.machine.watchers import Sampler
from workbench.emulator.numerics.shadow import Shadow
from workbench.runners.dispatch import LAUNCH_OPTIONS, is_operation, plain_call
from workbench.runners.non_finite import NonFinite, Origin, findings_at
from workbench.runners.run import Run
from workbench.studies.correctness import (
    Output,
    expect,
    paired,
    run_against,
    tensors_by_name,
    value_in_words,
)
from workbench.studies.diagnosis import trials
from workbench.studies.diagnosis.chain import Chain, ChainLine, Suspect, Values, rank_lines
from workbench.studies.diagnosis.trials import WORK_OF_A_SECOND, Focus, Search, work_of

Cause = Literal["non-finite", "rounding", "logic"]

_MOST_ROWS = 24


@dataclass(frozen=True, eq=False, repr=False)
class Diagnosis(Showable):
    """Why an output is wrong. `cause` is None if it is right."""

    run: Run
    comparison: str  # with the reference
    cause: Cause | None = None
    message: str = ""
    file: str = ""
    line: int = 0
    chain: Sequence[Instruction] = ()  # all that made the worst element, from its store backwards
    inputs: dict[str, str] = field(default_factory=dict)  # the slices of each that it came from
    suspects: Sequence[Suspect] = ()  # the likeliest first
    lines: Sequence[ChainLine] = ()
    matches: bool = False  # the reference, which may hold the same NaN as the output

    @property
    def ranking(self) -> Sequence[Suspect]:
        """The lines by the error that they add, if the cause is rounding."""
        return self.suspects if self.cause == "rounding" else ()

    def _card(self) -> Card:
        kernel = self.run.kernel
        verdict = "right" if self.matches else "wrong"
        tone = "error" if not self.matches else "warning" if self.cause else "good"
        return Card(
            Unprinted(f"Diagnosis of {kernel}"),
            (badge(verdict, tone, printed=f"{kernel} is {verdict}:"), " ", self.comparison),
            explanation(self) if self.cause else FindingList(self.run.findings),
            tone=tone,
        )


def explanation(diagnosis: Diagnosis) -> list[object]:
    """The cause at its line, the suspects, the chain, and then the run's other findings."""
    trace, file, line = diagnosis.run.trace, diagnosis.file, diagnosis.line
    assert trace is not None
    cause = badge(diagnosis.cause, "error", printed=f"[{diagnosis.cause}]")
    first = 0 if diagnosis.ranking else 1  # the message is the first one's reason, but for rounding
    said, suspects = "", []
    for suspect in (each for each in diagnosis.suspects if each.error or not each.dtype):
        why = "the same" if suspect.reason == said else suspect.reason.removeprefix(trials.GUESS)
        suspects.append((short_place(*suspect[:2]), why, trace.source_line(*suspect[:2])))
        said = suspect.reason
    chain = [
        (
            short_place(instruction.file, instruction.line),
            instruction.label + (f", 1 of {repeats:,}" if repeats > 1 else ""),
            f"{list(index)} = {value}",
            operands,
            trace.source_line(instruction.file, instruction.line),
        )
        for instruction, repeats, index, value, operands in diagnosis.lines
        if not diagnosis.ranking
    ]
    tables: list[tuple[Sequence[str], Sequence[Any]]] = [
        (("other guess" if first else "suspect", "reason", "source"), suspects[first:]),
        (("line", "instruction", "wrote", "from", "source"), chain),
    ]
    others = [found for found in diagnosis.run.findings if found.message != diagnosis.message]
    return [
        (quiet(short_place(file, line), ": "), cause, " ", diagnosis.message),
        Listing(trace.sources.get(file, ""), line, "error"),
        *(Table(h, first_rows(rows, _MOST_ROWS), code=[len(h) - 1]) for h, rows in tables if rows),
        FindingList(others, trace.sources),
    ]


_QUICK_WORK = 2**25
_ASKING_WORK = 2**27  # the most for which the reference is called with other arguments
_SECONDS, _SECONDS_IN_A_CARD = 10, 3  # of trials, counted as work
_RUNS_OF_TRIALS = 4  # in a long kernel
_LEAST_RANKED = 6
_SAFEGUARDS = (*CONSTANTS, "offset", "cmp_op", "range_start")  # epsilons, and masks' bounds
_CANCELS = 100  # times the relative error
_REFERENCES_OWN_ROUNDING = 2e-6  # most are computed in float32


def diagnose(
    kernel: Any,
    /,
    *args: Any,
    reference: Any,
    rtol: Tolerance = None,
    atol: Tolerance = None,
    **options: Any,
) -> Diagnosis:
    """Find why a kernel's output differs from `reference`, and at which line.

    `reference` is the expected output, or a function of the same arguments. `options` are those of
    `wb.run`, and the kernel's own keywords. The kernel's Python runs once, on the emulator, and
    the arguments stay as they are. Changes are tried for about ten seconds at most, or for as long
    as four runs take.
    """
    if is_operation(kernel):
        raise TypeError("diagnose takes a kernel: a built-in operation does some work on the host")
    if options.pop("runner", "auto") not in ("auto", "emulator"):
        raise ValueError("diagnose runs on the emulator, as no other runner shows its values")
    if reference is None:
        raise TypeError("reference must be the expected output, or a function that gives it")
    with brief_interrupts():
        case = Case(kernel, args, {**options, "runner": "emulator"}, reference, rtol, atol)
        return case.diagnosis(_SECONDS)


class Case:
    """One run of a kernel, with its verdict if there is a reference."""

    def __init__(
        self, kernel: Any, args: Any, kwargs: Any, reference: Any, rtol: Tolerance, atol: Tolerance
    ) -> None:
        check_tolerances(rtol=rtol, atol=atol)
        self.kernel, self.args, self.kwargs, self.reference = kernel, args, kwargs, reference
        expected = expect(reference, args, kwargs, {})
        self.run, self.verdict = run_against(kernel, args, kwargs, expected, rtol, atol)
        self.outputs = self.verdict.outputs if self.verdict else ()

    def quick_diagnosis(self) -> Diagnosis | None:
        """Of a fault, unless that would take more than a few seconds."""
        trace, is_emulated = self.run.trace, self.run.runner == "emulator"
        if not (self.outputs and is_emulated) or trace is None or is_operation(self.kernel):
            return None
        found = self.diagnosis(_SECONDS_IN_A_CARD) if work_of(trace) <= _QUICK_WORK else None
        return found if found and found.cause else None

    def diagnosis(self, seconds: float) -> Diagnosis:
        trace, verdict = self.run.trace, self.verdict
        assert trace is not None and verdict is not None
        own = {name: value for name, value in self.kwargs.items() if name not in LAUNCH_OPTIONS}
        self.trace, self.inputs = trace, plain_call(self.kernel, self.args, own)[1:]
        self._budget = int(max(seconds * WORK_OF_A_SECOND, _RUNS_OF_TRIALS * work_of(trace)))
        found = Diagnosis(self.run, verdict.message, matches=verdict.correct)
        if verdict.correct:
            return self._hidden_nan(found)
        output = max(self.outputs, key=lambda output: output.worst_error, default=None)
        if output is None or output.region is None:
            message = "The outputs are not those of the reference, in number or in shape"
            if output:
                message = f"No chain leads to {output.name}: return only tensors, to have one"
            return _named(found, "logic", message, [Suspect(trace.file, trace.line, message)])

        found, chain, values, origin = self._traced(found, output, output.worst)
        focus = Focus(trace, self.inputs, output, next(iter(chain.instructions), None))
        if origin:
            return self._non_finite(found, origin, chain, focus)
        exact = focus.values(Shadow({}), focus.program)
        if exact is not None and not _is_right(focus.output, exact):
            return self._logic(found, output, chain, focus)
        try:
            replay(trace, self.inputs, shadow := Shadow(chain.chosen))
        except KernelError as error:  # an index, or a loop's end, may depend on rounding
            message = (
                f"The kernel does not run to its end in float64, so rounding steers it: {error}"
            )
            fault = error.findings[0]
            return _named(found, "rounding", message, [Suspect(fault.file, fault.line, message)])
        shadows = ((each, shadow.result(each.region)) for each in self.outputs if each.region)
        is_rounding = exact is not None and all(starmap(_is_right, shadows))
        if is_rounding and (ranking := self._ranking(chain, focus, exact)):
            return _rounding(found, ranking, chain, values, shadow.values)
        return self._logic(found, output, chain, focus)

    def _non_finite(
        self, found: Diagnosis, origin: Suspect, chain: Chain, focus: Focus
    ) -> Diagnosis:
        """The cause is logic after all if a change mends it, other than an epsilon or a mask."""
        search = Search(focus, self.outputs, max(WORK_OF_A_SECOND // 2, work_of(self.trace)))
        search.run([step.stack[0] for step in chain.instructions])
        search.best = {line: outcome for line, outcome in search.best.items() if outcome.mends_all}
        others = [s for s in trials.suspects(self.trace, search, ()) if s[:2] != origin[:2]]
        changes = (outcome.change for outcome in search.best.values())
        is_slip = any(c.operands.keys().isdisjoint(_SAFEGUARDS) for c in islice(changes, 1))
        if is_slip and origin[:2] not in search.best:
            message = f"{others[0].reason}. As it is, line {origin.line} makes a NaN or an infinity"
            return _named(found, "logic", message, [*others, origin])
        return _named(found, "non-finite", origin.reason, [origin, *others])

    def _hidden_nan(self, found: Diagnosis) -> Diagnosis:
        """A reference that overflows as the kernel does hides a NaN, but does not excuse it."""
        made = {f.message for f in self.run.findings if f.code == "non-finite" and not f.accepted}
        for output in self.outputs if made else ():
            if output.region and (nans := np.isnan(output.actual)).any():
                traced, *_, origin = self._traced(found, output, index_of_largest(nans))
                if origin and origin.reason in made:
                    return _named(traced, "non-finite", origin.reason, [origin])
        return found

    def _traced(
        self, found: Diagnosis, output: Output, index: tuple[int, ...]
    ) -> tuple[Diagnosis, Chain, Values, Suspect | None]:
        """An element's chain with its values, and where it became a NaN or infinite, if it did."""
        assert output.region is not None
        trace, seen = self.trace, None
        if not np.isfinite(output.actual[index]):
            replay(trace, self.inputs, seen := NonFinite())
        chain = Chain(trace, output.region, index, seen)
        replay(trace, self.inputs, sampler := Sampler(chain.chosen))
        lines = chain.lines(sampler.values)
        found = replace(found, chain=chain.instructions, inputs=chain.inputs, lines=lines)
        origins = seen.origins([(output.region, element(output.region, index))]) if seen else []
        return found, chain, sampler.values, self._origin(origins[:1], chain) if seen else None

    def _origin(self, origins: list[Origin], chain: Chain) -> Suspect | None:
        for made in findings_at(origins, self.trace, self.inputs):
            same = (f for f in self.run.findings if (f.code, f.stack) == (made.code, made.stack))
            return Suspect(made.file, made.line, next(same, made).message)
        for name, values in self._arguments().items():
            if (unfit := chain.read[name] & ~np.isfinite(values)).any():
                at = index_of_largest(unfit)
                loads = (i for i in chain.instructions if name in (r.buffer.name for r in i.reads))
                said = f"The argument {name}{list(at)} is {values[at]}, and this line reads it"
                return Suspect(*next(loads).stack[0], f"{said}. The kernel only passes it on")
        return None

    def _arguments(self) -> dict[str, np.ndarray]:
        """The tensors of floats, by their buffers' names."""
        shapes = {b.name: b.shape for b in self.trace.buffers if b.role == "input"}
        given = tensors_by_name(self.kernel, self.args, self.kwargs).items()
        arrays = ((name, np.asarray(as_array(value))) for name, value in given)
        return {n: a for n, a in arrays if a.shape == shapes.get(n) and a.dtype.kind not in "iub"}

    def _ranking(self, chain: Chain, focus: Focus, exact: Any) -> list[Suspect]:
        def error_of(line: Line) -> float:
            values = focus.values(Shadow({}, [line]), focus.program)
            return np.inf if values is None else focus.output.at(..., values).errors(exact).max()

        runs = max(self._budget // (8 * focus.work), _LEAST_RANKED)
        return rank_lines(chain.instructions, error_of, runs)

    def _missed(self, output: Output, chain: Chain) -> dict[str, str]:
        given = tensors_by_name(self.kernel, self.args, self.kwargs)

        def value_with(name: str, values: np.ndarray) -> float:
            new = as_torch(values) if is_torch(given[name]) else values
            args, kwargs = map_leaves(
                lambda v, _: new if v is given[name] else v, (self.args, self.kwargs)
            )
            with np.errstate(all="ignore"):
                expected = tensors_in(expect(self.reference, args, kwargs, {}).output)  # type: ignore[union-attr]
            by_position = list(expected.values())[self.outputs.index(output)]
            return float(np.atleast_1d(expected.get(output.name, by_position))[output.worst])

        if callable(self.reference) and chain.instructions and work_of(self.trace) <= _ASKING_WORK:
            return trials.missed_inputs(value_with, self._arguments(), chain)
        return {}

    def _logic(self, found: Diagnosis, output: Output, chain: Chain, focus: Focus) -> Diagnosis:
        missed = self._missed(output, chain)
        guesses = list(trials.guesses(self.trace, self.run.findings, chain, missed))
        search = Search(focus, self.outputs, self._budget)
        steps = sorted(chain.instructions, key=lambda step: step.traits.copies)
        is_thorough = search.run([*(g[:2] for g in guesses), *(step.stack[0] for step in steps)])
        assert output.region is not None
        store = chain.instructions[0] if chain.instructions else output.region.buffer
        last_resort = Suspect(store.file, store.line, f"{trials.GUESS}the worst element ends here")
        suspects = trials.suspects(self.trace, search, guesses) or [last_resort]

        worst = value_in_words(output, output.worst)
        message = f"{suspects[0].reason}. The worst element is {worst}. "
        message += trials.pattern(output, focus)
        if chain.instructions:
            read, needed = (
                ", ".join(f"{name}[{box}]" for name, box in boxes.items())
                for boxes in (chain.inputs, missed)
            )
            message += f"It comes from {read or 'no argument'}"
            message += f", but in the reference it depends on {needed}" if needed else ""
            message += ". The kernel is wrong in float64 too, so rounding is not the cause"
        else:
            message += "No instruction wrote it"
        if not any(outcome.mends_all for outcome in search.best.values()):
            more = "" if is_thorough else ", and the time for more ran out"
            message += f". Of {counted(search.tried, 'change')} tried, none mends it all{more}"
        return _named(found, "logic", message, suspects)


def _named(found: Diagnosis, cause: Cause, message: str, suspects: Sequence[Suspect]) -> Diagnosis:
    file, line = suspects[0][:2]
    return replace(found, cause=cause, message=message, file=file, line=line, suspects=suspects)


def _is_right(output: Output, exact: np.ndarray) -> bool:
    wrong = output.at(..., exact).wrong
    if wrong.any():  # a mask of -3e38 is -inf in the kernel's dtype, and in the reference
        with np.errstate(all="ignore"):
            wrong &= exact.astype(output.actual.dtype).astype(np.float64) != output.expected
    is_float = output.actual.dtype.kind not in "iub"
    if wrong.any() and output.rtol < _REFERENCES_OWN_ROUNDING and is_float:
        wrong &= paired("", exact, output.expected, _REFERENCES_OWN_ROUNDING, None).wrong
    return not wrong.any()


def _rounding(
    found: Diagnosis, ranking: list[Suspect], chain: Chain, values: Values, exact: Values
) -> Diagnosis:
    # In float64, a loop that its data ends may have taken another number of iterations.
    alike = exact.keys() == values.keys()
    factor, culprit = chain.magnifier(values, exact) if alike else (1.0, None)
    times = f"{float(f'{factor:.2g}'):,.0f} times"
    first, cancels = ranking[0], factor >= _CANCELS
    if culprit and cancels and first.dtype == "float32":
        # There is no wider dtype, so what must change is the line that magnifies the error.
        first = first._replace(
            file=culprit.file, line=culprit.line, reason=f"It magnifies errors {times}"
        )
        ranking = [first, *(other for other in ranking if other[:2] != first[:2])]
        said = (
            f"This {culprit.label} magnifies the relative error {times}, as nearly equal values "
            "cancel. Rearrange the formula so that it does not take their difference"
        )
    else:
        said = f"This line adds the most error, in {first.dtype}"
        if alike and any((np.isinf(values[at]) & (abs(exact[at]) < 1e30)).any() for at in exact):
            said += ", and a value overflows on its way to the output"
        elif culprit and cancels and (culprit.file, culprit.line) != first[:2]:
            said += f", and {short_place(culprit.file, culprit.line)} magnifies it {times}"
        narrow = first.dtype in NARROW_FLOATS
        said += ". Keep its result in float32" if narrow else ". Keep its values in a smaller range"
        said += ", or allow more with rtol and atol"
    message = f"The kernel is right in float64, so its rounding is at fault. {said}"
    return _named(found, "rounding", message, ranking)
