"""One instruction's card: its source line, with its values or with what it waited for."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePath

import numpy as np
from markupsafe import Markup

from workbench.analysis.profiles import MeasuredInstruction
from workbench.analysis.timing import Timeline
from workbench.analysis.timing.tasks import DISPLAY_NAMES
from workbench.analysis.timing.views.waits import link
from workbench.core.findings import Finding, FindingList, short_place, tone_of
from workbench.core.showable import Card, Facts, Listing, Table, badge, code, quiet
from workbench.core.text import duration
from workbench.core.trace import Trace
from workbench.display.cards import callers, html
from workbench.display.plots.tiles import Cursor, Tile

_VALUES_SHOWN = 4


def step_title(trace: Trace, position: int, failure: Finding | None) -> str:
    instruction = trace[position]
    source = trace.source_line(instruction.file, instruction.line)
    place = short_place(instruction.file, instruction.line)
    stopped = f" (then stopped by {failure.code})" if failure else ""
    number = f"{position} of 0 to {len(trace) - 1}"
    return f"instruction {number}{stopped}, {place}: {source or instruction.op}"


def step_card(
    trace: Trace,
    position: int,
    tiles: Sequence[Tile],
    cursor: Cursor,
    findings: Sequence[Finding],
    failure: Finding | None,
) -> Card:
    """`failure` is what stopped the kernel, if this is the last instruction that it issued."""
    instruction = trace[position]
    where = [
        f"{instruction.engine} engine",
        f"rank {instruction.rank}" if trace.ranks > 1 else None,
        f"core {instruction.core}" if trace.lnc > 1 else None,
        instruction.stage,
        short_place(instruction.file, instruction.line),
    ]
    source = trace.sources.get(instruction.file, "")
    rows = [_operand(tile, cursor) for tile in tiles]
    return Card(
        instruction.label,
        Listing(source, instruction.line, "info", around=3),
        callers(instruction.stack, lambda file: trace.sources.get(file, "")),
        Table(("", "tile", "range", "from", "values"), rows) if rows else None,
        FindingList([replace(finding, stack=()) for finding in findings], {}),  # shown above
        failure and badge("the kernel went no further", "error"),
        failure and FindingList([failure], trace.sources),
        note=", ".join(filter(None, where)),
        tone="error" if failure else tone_of(findings) if findings else "info",
    )


def _operand(tile: Tile, cursor: Cursor) -> tuple[object, ...]:
    places = tile.sample(cursor, _VALUES_SHOWN)
    return (
        quiet(tile.verb),
        code(tile.name),
        _range(tile),
        quiet("[{},\N{NO-BREAK SPACE}{}]".format(*places[0]) if places else ""),
        code("  ".join(map(tile.spell, places))),
    )


def _range(tile: Tile) -> str:
    values = tile.values if tile.is_integer else tile.values.astype(np.float32)
    finite = values[np.isfinite(values)]
    form = "," if tile.is_integer else ".4g"
    parts = [f"{finite.min():{form}} to {finite.max():{form}}"] if finite.size else []
    if finite.size < values.size:
        parts.append(f"{values.size - finite.size:,} NaN or inf")
    return ", ".join(parts)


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
