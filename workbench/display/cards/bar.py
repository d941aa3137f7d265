"""What one bar of a timeline is: its instruction, its source line and what it waited for."""

from __future__ import annotations

from pathlib import PurePath

from markupsafe import Markup

from workbench.analysis.profiles import MeasuredInstruction
from workbench.analysis.timing import Timeline
from workbench.analysis.timing.tasks import DISPLAY_NAMES
from workbench.analysis.timing.views.waits import link
from workbench.core.findings import short_place
from workbench.core.showable import Card, Facts, code, quiet
from workbench.core.text import duration
from workbench.core.trace import Trace
from workbench.display.cards.markup import html


def modelled_bar(timeline: Timeline, node: int) -> Markup:
    task, trace = link(timeline._schedule, node), timeline.trace
    waited: list[object] = [task.reason]
    if task.waits_for is not None:
        awaited = trace[task.waits_for]
        place = _source(trace, awaited.file, awaited.line)
        waited += [f": instruction {task.waits_for} (dashed), ", place]
    rows = {
        "source": _source(trace, task.instruction.file, task.instruction.line),
        "modelled": _times(task.start_ns, task.end_ns),
        "why not sooner": tuple(waited),
    }
    title = f"instruction {task.position}: {task.instruction.label}"
    return html(Card(title, Facts(rows), note=DISPLAY_NAMES[task.lane], tone="info"))


def measured_bar(instruction: MeasuredInstruction, lead_in_ns: float, trace: Trace) -> Markup:
    file = instruction.file
    if file not in trace.sources:  # a profile often holds only a file's name
        file = next((f for f in trace.sources if PurePath(f).name == PurePath(file).name), file)
    rows = {
        "source": _source(trace, file, instruction.line) if file else None,
        "measured": _times(lead_in_ns + instruction.start_ns, lead_in_ns + instruction.end_ns),
    }
    lane = DISPLAY_NAMES.get(instruction.engine, instruction.engine)
    return html(Card(instruction.opcode, Facts(rows), note=lane))


def _source(trace: Trace, file: str, line: int) -> object:
    return quiet(f"{short_place(file, line)} "), code(trace.source_line(file, line))


def _times(start_ns: float, end_ns: float) -> str:
    return f"from {duration(start_ns)} for {duration(end_ns - start_ns)}"
