"""A run as JSON records, each of which holds the fields of its class.

A field added to one of those classes changes the format, and needs an entry in `_ADDED_LATER`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, fields, replace
from itertools import chain
from typing import Any, TypeVar

import numpy as np

from workbench.analysis.source import functions_around
from workbench.core.findings import Finding, Findings
from workbench.core.process.files import from_record
from workbench.core.trace import Buffer, DeviceLoop, Instruction, Region, Trace
from workbench.runners.run import Measurement, Run
from workbench.runners.saving.consistency import check_trace
from workbench.runners.saving.values import AddArray, ReadArray, decode, encode

Record = dict[str, Any]
T = TypeVar("T")

# What a record of an earlier version gets for each field that it lacks.
_ADDED_LATER: Record = {
    "loops": [], "compiler_flags": [], "evidence": "", "rule": "", "accepted": False,
    "profile": None,
}  # fmt: skip


def _record(source: Any, **stored: Any) -> Record:
    return {field.name: getattr(source, field.name) for field in fields(source)} | stored


def _read(kind: type[T], record: Record, **built: Any) -> T:
    return from_record(kind, _upgraded(record), **built)


def _upgraded(record: Record) -> Record:
    derived: Record = {}
    if "file" in record:
        derived["stack"] = [[record["file"], record["line"]]] if record["file"] else []
    if "warm_ns" in record and "compile_ns" not in record:
        derived["compile_ns"] = max(record["cold_ns"] - record["warm_ns"], 0.0)
    return _ADDED_LATER | derived | record


def _findings(records: list[Record]) -> Findings:
    return Findings(_read(Finding, record) for record in records)


def run_record(run: Run, add_array: AddArray) -> Record:
    trace = run.trace and replace(run.trace, sources=_sources_in_use(run.trace, run.findings))
    return _record(
        run,
        output=encode(run.output, add_array),
        findings=list(map(_record, run.findings)),
        measured=run.measured and asdict(run.measured),
        trace=None if trace is None else _trace_record(trace, add_array),
    )


def _sources_in_use(trace: Trace, findings: Sequence[Finding]) -> dict[str, str]:
    """The rest of a script is not the run's, and may hold secrets."""
    parts = chain[Any](trace, trace.buffers, trace.loops, trace.notes, findings)
    places = {(trace.file, trace.line)}.union(*{part.stack for part in parts})
    return {
        file: functions_around(text, {line for name, line in places if name == file})
        for file, text in trace.sources.items()
    }


def run_from_record(record: Record, read_array: ReadArray) -> Run:
    measured, trace = record["measured"], record["trace"]
    return _read(
        Run,
        record,
        output=decode(record["output"], read_array),
        findings=_findings(record["findings"]),
        measured=None if measured is None else _read(Measurement, measured),
        trace=None if trace is None else _trace(trace, read_array),
    )


def _trace_record(trace: Trace, add_array: AddArray) -> Record:
    # Loops touch the same regions again and again, so each is stored once and named by position.
    regions: list[Record] = []
    positions: dict[tuple[Any, ...], int] = {}

    def position(region: Region) -> int:
        key = tuple(region._replace(shifts=id(region.shifts)))  # type: ignore[arg-type]
        if key not in positions:
            positions[key] = len(regions)
            shifts = None if region.shifts is None else region.shifts.tolist()
            regions.append(region._asdict() | {"buffer": region.buffer.id, "shifts": shifts})
        return positions[key]

    instructions = [
        _record(
            instruction,
            reads=list(map(position, instruction.reads)),
            writes=list(map(position, instruction.writes)),
            attrs={name: encode(value, add_array) for name, value in instruction.attrs.items()},
            notes=list(map(_record, instruction.notes)),
        )
        for instruction in trace
    ]
    return _record(
        trace,
        buffers=list(map(_record, trace.buffers)),
        instructions=instructions,
        outputs=list(map(position, trace.outputs)),
        regions=regions,
        notes=list(map(_record, trace.notes)),
        loops=list(map(_record, trace.loops)),
    )


def _trace(record: Record, read_array: ReadArray) -> Trace:
    buffers = {buffer["id"]: _read(Buffer, buffer) for buffer in record["buffers"]}
    regions = [
        _read(
            Region,
            region,
            buffer=buffers[region["buffer"]],
            shifts=None if region["shifts"] is None else np.array(region["shifts"], np.int64),
        )
        for region in record["regions"]
    ]
    instructions = [
        _read(
            Instruction,
            stored,
            reads=tuple(regions[position] for position in stored["reads"]),
            writes=tuple(regions[position] for position in stored["writes"]),
            attrs={name: decode(value, read_array) for name, value in stored["attrs"].items()},
            notes=tuple(_findings(stored["notes"])),
        )
        for stored in record["instructions"]
    ]
    trace = _read(
        Trace,
        record,
        instructions=instructions,
        buffers=list(buffers.values()),
        outputs=[regions[position] for position in record["outputs"]],
        notes=_findings(record["notes"]),
        loops=[_read(DeviceLoop, loop) for loop in record.get("loops", ())],
    )
    check_trace(trace, regions)
    return trace
