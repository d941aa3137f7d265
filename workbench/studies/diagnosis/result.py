"""What `diagnose` returns."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from workbench.core.findings import FindingList, short_place
from workbench.core.showable import Card, Listing, Showable, Table, Unprinted, badge, quiet
from workbench.core.text import first_rows
from workbench.core.trace import Instruction
from workbench.runners.run import Run
from workbench.studies.diagnosis.chain import ChainLine
from workbench.studies.diagnosis.ranking import Suspect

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
