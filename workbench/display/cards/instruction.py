"""One instruction of a run: its source line, its values and its findings."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from workbench.core.findings import Finding, FindingList, short_place, tone_of
from workbench.core.showable import Card, Listing, Table, badge, code, quiet
from workbench.core.trace import Trace
from workbench.display.cards.findings import callers
from workbench.display.plots.tiles import Cursor, Tile

_VALUES_SHOWN = 4


def step_title(trace: Trace, position: int, failure: Finding | None) -> str:
    instruction = trace[position]
    source = trace.source_line(instruction.file, instruction.line)
    place = short_place(instruction.file, instruction.line)
    stopped = f" (then stopped by {failure.code})" if failure else ""
    return f"instruction {position} of {len(trace):,}{stopped}, {place}: {source or instruction.op}"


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
