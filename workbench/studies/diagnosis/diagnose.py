"""Tells a NaN, rounding and a mistake of logic apart, by replaying the kernel's trace."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from workbench.analysis.dependence import Wanted, needed_for
from workbench.core.findings import Finding, FindingList, KernelError, Line, short_place
from workbench.core.process.frames import brief_interrupts
from workbench.core.showable import Card, Listing, Showable, Table, Unprinted, badge, quiet
from workbench.core.text import first_rows
from workbench.core.trace import Instruction, Region, Trace
from workbench.core.values.comparing import index_of_largest, mismatches
from workbench.core.values.dtypes import NARROW_FLOATS
from workbench.emulator.machine.replay import Inputs, Sampler, replay
from workbench.emulator.numerics.shadow import Shadow
from workbench.runners.dispatch import LAUNCH_OPTIONS, is_operation, plain_call
from workbench.runners.non_finite import NON_FINITE, NonFinite, findings_at
from workbench.runners.run import Run
from workbench.studies.correctness import Output, Verdict, paired, try_kernel, value_in_words
from workbench.studies.diagnosis.chain import Chain, ChainLine, Suspect, Values, rank_lines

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
    ranking: Sequence[Suspect] = ()  # if the cause is rounding
    lines: Sequence[ChainLine] = ()

    def _card(self) -> Card:
        kernel = self.run.kernel
        verdict, tone = ("right", "good") if self.cause is None else ("wrong", "error")
        return Card(
            Unprinted(f"Diagnosis of {kernel}"),
            (badge(verdict, tone, printed=f"{kernel} is {verdict}:"), " ", self.comparison),
            explanation(self) if self.cause else FindingList(self.run.findings),
            tone=tone,
        )


def _evidence(diagnosis: Diagnosis) -> Table:
    """The ranking of lines if there is one, and otherwise the chain. The source comes last."""
    trace = diagnosis.run.trace
    assert trace is not None
    if diagnosis.ranking:
        ranked = [
            (
                short_place(file, line),
                dtype,
                f"{error:.2g}" if error < 10 else f"{error:,.0f}",
                trace.source_line(file, line),
            )
            for file, line, dtype, error in diagnosis.ranking
            if error
        ]
        header = "line", "dtype", "adds, in tolerances", "source"
        return Table(header, first_rows(ranked, _MOST_ROWS), code=[3])
    chain = [
        (
            short_place(instruction.file, instruction.line),
            instruction.label + (f", 1 of {repeats:,}" if repeats > 1 else ""),
            f"{list(index)} = {value}",
            operands,
            trace.source_line(instruction.file, instruction.line),
        )
        for instruction, repeats, index, value, operands in diagnosis.lines
    ]
    columns = "line", "instruction", "wrote", "from", "source"
    return Table(columns, first_rows(chain, _MOST_ROWS), code=[4])


def explanation(diagnosis: Diagnosis) -> list[object]:
    """The cause at its line, the evidence for it, and then the run's other findings."""
    trace, file, line = diagnosis.run.trace, diagnosis.file, diagnosis.line
    assert trace is not None
    cause = badge(diagnosis.cause, "error", printed=f"[{diagnosis.cause}]")
    evidence = _evidence(diagnosis)
    others = [found for found in diagnosis.run.findings if found.message != diagnosis.message]
    return [
        (quiet(short_place(file, line), ": "), cause, " ", diagnosis.message),
        Listing(trace.sources.get(file, ""), line, "error"),
        evidence if evidence.rows else None,
        FindingList(others, trace.sources),
    ]


# Work is counted in elements, so that a notebook's cards do not depend on the machine's speed.
_WORK_OF_AN_INSTRUCTION = 2**14
_QUICK_WORK = 2**25
_WORK_OF_RANKING = 2**26
_LEAST_RUNS = 3
_CANCELS = 100  # times the relative error
_REFERENCES_OWN_ROUNDING = 2e-6  # most are computed in float32


def diagnose(
    kernel: Any,
    /,
    *args: Any,
    reference: Any,
    rtol: float | None = None,
    atol: float | None = None,
    **options: Any,
) -> Diagnosis:
    """Find why a kernel's output differs from `reference`, and at which line.

    `reference` is the expected output, or a function of the same arguments. `options` are those of
    `wb.run`, and the kernel's own keywords. The kernel's Python runs once, on the emulator, and
    the arguments stay as they are.
    """
    if is_operation(kernel):
        raise TypeError("diagnose takes a kernel: a built-in operation does some work on the host")
    if options.pop("runner", "auto") not in ("auto", "emulator"):
        raise ValueError("diagnose runs on the emulator, as no other runner shows its values")
    if reference is None:
        raise TypeError("reference must be the expected output, or a function that gives it")
    with brief_interrupts():
        emulated = {**options, "runner": "emulator"}
        run, verdict = try_kernel(kernel, args, emulated, reference, rtol, atol)
        assert verdict is not None
        return _diagnosis(kernel, args, options, run, verdict)


def diagnose_if_quick(
    kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any], run: Run, verdict: Verdict | None
) -> Diagnosis | None:
    """For a run that `try_kernel` found wrong, unless that would take more than a few seconds."""
    if verdict is None or verdict.correct or not verdict.outputs or is_operation(kernel):
        return None
    if run.runner != "emulator" or run.trace is None or _work(run.trace) > _QUICK_WORK:
        return None
    return _diagnosis(kernel, args, kwargs, run, verdict)


def _work(trace: Trace) -> int:
    return sum(_WORK_OF_AN_INSTRUCTION + sum(r.size for r in step.writes) for step in trace) + 1


def _diagnosis(
    kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any], run: Run, verdict: Verdict
) -> Diagnosis:
    trace, found = run.trace, Diagnosis(run, verdict.message)
    assert trace is not None
    # A reference that overflows as the kernel does hides a NaN, but does not excuse it.
    made_nan = any(finding.code == NON_FINITE.code for finding in run.findings)
    faults = [(o, o.wrong | (made_nan & np.isnan(o.actual))) for o in verdict.outputs]
    if verdict.correct and not any(mask.any() for _, mask in faults):
        return found
    worst = _worst_element(faults)
    if worst is None or worst[0].region is None:
        message = "The outputs are not those of the reference, in number or in shape"
        if worst:
            message = f"No chain leads to {worst[0].name}: return only tensors, to have one"
        return replace(found, cause="logic", message=message, file=trace.file, line=trace.line)

    own = {name: value for name, value in kwargs.items() if name not in LAUNCH_OPTIONS}
    inputs = plain_call(kernel, args, own)[1:]
    output, index = worst
    chain = Chain(trace, worst[0].region, index)
    masks, needed = _scope(trace, verdict.outputs, output, chain)
    replay(trace, inputs, sampler := Sampler(chain.chosen, needed))
    values = sampler.values
    found = replace(found, chain=chain.instructions, inputs=chain.inputs, lines=chain.lines(values))
    if not np.isfinite(output.actual[index]) and (origin := _origin(run, chain, faults, inputs)):
        return replace(
            found, cause="non-finite", message=origin.message, file=origin.file, line=origin.line
        )
    try:
        replay(trace, inputs, exact := Shadow(chain.chosen))
    except KernelError as error:  # an index, or a loop's end, may depend on rounding
        message = f"The kernel does not run to its end in float64, so rounding steers it: {error}"
        fault = error.findings[0]
        return replace(found, cause="rounding", message=message, file=fault.file, line=fault.line)
    if all(_is_right(each, _shadow_of(each, exact)) for each in verdict.outputs):
        ranking = _ranking(trace, chain, masks, needed, exact, inputs)
        if ranking:
            return _rounding(found, ranking, chain, values, exact.values)
    return _logic(found, output, index)


def _worst_element(
    faults: Sequence[tuple[Output, np.ndarray]],
) -> tuple[Output, tuple[int, ...]] | None:
    candidates = []
    for output, mask in faults:
        if mask.any():
            errors = output.in_tolerances(output.errors(output.actual))
            errors = np.where(mask, np.where(np.isfinite(output.actual), errors, np.inf), -1.0)
            index = index_of_largest(errors)
            candidates.append((errors[index], output, index))
    return max(candidates, key=lambda found: found[0])[1:] if candidates else None


def _scope(
    trace: Trace, outputs: Sequence[Output], worst: Output, chain: Chain
) -> tuple[dict[Output, Any], set[int] | None]:
    """The elements on which lines are ranked, and the instructions that those need.

    In a long kernel they are the tile that was stored with the worst element.
    """
    if _work(trace) <= _QUICK_WORK or not chain.instructions or worst.region is None:
        return dict.fromkeys(outputs, ...), None
    stored = Wanted(trace, [(region, True) for region in chain.instructions[0].writes])
    tile = stored.mask(worst.region)
    return {worst: tile}, needed_for(trace, worst.region, tile)


def _origin(
    run: Run, chain: Chain, faults: Sequence[tuple[Output, np.ndarray]], inputs: Inputs
) -> Finding | None:
    """The run's own finding, or else a NaN made from infinities among the arguments."""
    stacks = {instruction.stack for instruction in chain.instructions}
    found = [f for f in run.findings if f.code == NON_FINITE.code and f.stack in stacks]
    if not found and run.trace is not None:
        replay(run.trace, inputs, seen := NonFinite())
        seeds = [(o.region, mask & ~np.isfinite(o.actual)) for o, mask in faults if o.region]
        found = findings_at(seen.origins(seeds, given_too=True), seen.trace, inputs)
    return found[0] if found else None


def _place(region: Region) -> tuple[Any, ...]:
    return region.buffer.id, region.dtype, region.shape, region.strides, region.offset


def _shadow_of(output: Output, shadow: Shadow) -> np.ndarray:
    results = {_place(region): values for region, values in shadow.results}
    found = results.get(_place(output.region)) if output.region else None
    return output.actual if found is None else found.astype(np.float64, copy=False)


def _is_right(output: Output, exact: np.ndarray) -> bool:
    wrong = mismatches(output.expected, exact, output.rtol, output.atol)
    if wrong.any():  # a mask of -3e38 is -inf in the kernel's dtype, and in the reference
        with np.errstate(all="ignore"):
            wrong &= exact.astype(output.dtype).astype(np.float64) != output.expected
    if wrong.any() and output.rtol < _REFERENCES_OWN_ROUNDING and output.dtype.kind not in "iub":
        wrong &= paired("", exact, output.expected, _REFERENCES_OWN_ROUNDING, None).wrong
    return not wrong.any()


def _ranking(
    trace: Trace,
    chain: Chain,
    masks: Mapping[Output, Any],
    needed: set[int] | None,
    exact: Shadow,
    inputs: Inputs,
) -> list[Suspect]:
    def largest(values_of: Callable[[Output], np.ndarray]) -> float:
        errors = (
            o.in_tolerances(o.errors(values_of(o), _shadow_of(o, exact)))[masks[o]] for o in masks
        )
        return max(float(error.max(initial=0.0)) for error in errors)

    def error_of(lines: Sequence[Line]) -> float:
        replay(trace, inputs, shadow := Shadow({}, lines, needed))
        return largest(lambda output: _shadow_of(output, shadow))

    runs = max(_WORK_OF_RANKING // _work(trace), _LEAST_RUNS)
    return rank_lines(chain.instructions, error_of, largest(lambda output: output.actual), runs)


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
        first = first._replace(file=culprit.file, line=culprit.line)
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
    return replace(
        found, cause="rounding", message=message, file=first.file, line=first.line, ranking=ranking
    )


def _logic(found: Diagnosis, output: Output, index: tuple[int, ...]) -> Diagnosis:
    assert output.region is not None
    message = f"The worst element is {value_in_words(output, index)}. "
    if found.chain:
        inputs = ", ".join(f"{name}[{box}]" for name, box in found.inputs.items())
        message = (
            f"The kernel is wrong in float64 too, so rounding is not the cause. {message}"
            f"It comes from {inputs or 'no argument'} by the lines below. This one stored it"
        )
    else:
        message += "No instruction wrote it"
    place = found.chain[0] if found.chain else output.region.buffer
    return replace(found, cause="logic", message=message, file=place.file, line=place.line)
