"""A run as JSON records.

The tables below are the stored format, written out so that no change to a class can alter it
unnoticed. A field added to a class needs an entry here, and one in `_SINCE_VERSION_2`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from workbench.analysis.profiles.profile import MeasuredInstruction, Profile
from workbench.analysis.source.kernel_source import functions_around
from workbench.core.findings import Finding, Findings
from workbench.core.trace import Buffer, DeviceLoop, Instruction, Region, Trace
from workbench.runners.run import Measurement, Run
from workbench.runners.saving.consistency import check_trace
from workbench.runners.saving.values import AddArray, ReadArray, decode, encode

Record = dict[str, Any]
Check = Callable[[Any], Any]  # takes a JSON value, and returns it as its class holds it
Fields = Mapping[str, Check]


def _exactly(*kinds: type) -> Check:
    def check(value: Any) -> Any:
        if type(value) not in kinds:
            raise TypeError(f"expected {kinds[0].__name__}, found {type(value).__name__}")
        return value

    return check


_text, _whole, _number, _object = _exactly(str), _exactly(int), _exactly(float, int), _exactly(dict)


def _each(check: Check) -> Check:
    return lambda values: tuple(map(check, _exactly(list)(values)))


def _row(*checks: Check) -> Check:
    return lambda values: tuple(check(v) for check, v in zip(checks, values, strict=True))


def _or_null(check: Check) -> Check:
    return lambda value: None if value is None else check(value)


def _by_name(check: Check) -> Check:
    return lambda values: {name: check(value) for name, value in _object(values).items()}


_wholes = _each(_whole)
_stack = _each(_row(_text, _whole))
_iterations = _each(_row(_whole, _whole))
_measured_row = _row(_text, _whole, _text, _number, _number, _text, _whole)

_PLACE: Fields = {"file": _text, "line": _whole}
_ORIGIN: Fields = {"core": _whole, "rank": _whole, "stack": _stack, "loops": _iterations}
_LAUNCH: Fields = {"kernel": _text, "target": _text, "lnc": _whole, "nki_version": _text}
_RUN: Fields = {**_LAUNCH, "runner": _text}
_MEASURED: Fields = {"device_ns": _number, "cold_ns": _number, "compile_ns": _or_null(_number)}
_PROFILE: Fields = {
    "total_ns": _or_null(_number), "busy_ns": _by_name(_number), "instance_type": _text,
    "instructions": _each(lambda row: MeasuredInstruction(*_measured_row(row))),
    "notes": _each(_text),
}  # fmt: skip
_FINDING: Fields = {
    "code": _text, "severity": _text, "message": _text, "count": _whole,
    "stack": _stack, "evidence": _text, "accepted": _exactly(bool), "rule": _text,
}  # fmt: skip
_TRACE: Fields = {
    **_LAUNCH, "ranks": _whole, **_PLACE, "sources": _by_name(_text),
    "compiler_flags": _each(_text),
}  # fmt: skip
_LOOP: Fields = {
    "kind": _text, "stack": _stack, "core": _whole, "rank": _whole, "outer": _iterations,
    "start": _whole, "end": _whole, "iterations": _whole,
}  # fmt: skip
_BUFFER: Fields = {
    "id": _whole, "name": _text, "space": _text, "shape": _wholes, "dtype": _text,
    "partitions": _whole, "row_bytes": _whole, "role": _text,
    "address": _or_null(_row(_whole, _whole)), **_ORIGIN,
}  # fmt: skip
_REGION: Fields = {
    "dtype": _text, "itemsize": _whole, "shape": _wholes, "strides": _wholes, "offset": _whole,
    "indirect": _text,
}  # fmt: skip
_INSTRUCTION: Fields = {
    "op": _text, "engine": _text, **_ORIGIN, "name": _text, "stage": _text, "after": _wholes,
}  # fmt: skip

# What a record of version 1 gets for each field that it lacks.
_SINCE_VERSION_2: Mapping[str, Callable[[Record], Any]] = {
    "stack": lambda record: [[record["file"], record["line"]]] if record["file"] else [],
    "loops": lambda _: [],
    "compiler_flags": lambda _: [],
    "evidence": lambda _: "",
    "rule": lambda _: "",
    "accepted": lambda _: False,
    "compile_ns": lambda record: max(record["cold_ns"] - record["warm_ns"], 0.0),
}


def _record(source: object, fields: Fields) -> Record:
    return {name: getattr(source, name) for name in fields}


def _read(record: Record, fields: Fields) -> Record:
    return {
        name: check(record[name] if name in record else _SINCE_VERSION_2[name](record))
        for name, check in fields.items()
    }


def _finding_records(findings: Any) -> list[Record]:
    return [_record(finding, _FINDING) for finding in findings]


def _findings(records: list[Record]) -> Findings:
    return Findings(Finding(**_read(record, _FINDING)) for record in records)


def run_record(run: Run, add_array: AddArray) -> Record:
    trace = run.trace and replace(run.trace, sources=_sources_in_use(run.trace, run.findings))
    return {
        **_record(run, _RUN),
        "output": encode(run.output, add_array),
        "findings": _finding_records(run.findings),
        "measured": None if run.measured is None else _measured_record(run.measured),
        "trace": None if trace is None else _trace_record(trace, add_array),
    }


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
    return Run(
        **_read(record, _RUN),
        output=decode(record["output"], read_array),
        findings=_findings(record["findings"]),
        measured=None if measured is None else _measured(measured),
        trace=None if trace is None else _trace(trace, read_array),
    )


def _measured_record(measured: Measurement) -> Record:
    profile = None if measured.profile is None else _record(measured.profile, _PROFILE)
    return {**_record(measured, _MEASURED), "profile": profile}


def _measured(record: Record) -> Measurement:
    stored = record.get("profile")
    profile = None if stored is None else Profile(**_read(stored, _PROFILE))
    return Measurement(**_read(record, _MEASURED), profile=profile)


def _trace_record(trace: Trace, add_array: AddArray) -> Record:
    # Loops touch the same regions again and again, so each is stored once and named by position.
    regions: list[Record] = []
    positions: dict[tuple[Any, ...], int] = {}

    def position(region: Region) -> int:
        key = tuple(region._replace(shifts=id(region.shifts)))  # type: ignore[arg-type]
        if key not in positions:
            positions[key] = len(regions)
            shifts = None if region.shifts is None else region.shifts.tolist()
            regions.append(
                {**_record(region, _REGION), "buffer": region.buffer.id, "shifts": shifts}
            )
        return positions[key]

    instructions = [
        {
            **_record(instruction, _INSTRUCTION),
            "reads": list(map(position, instruction.reads)),
            "writes": list(map(position, instruction.writes)),
            "attrs": {name: encode(v, add_array) for name, v in instruction.attrs.items()},
            "notes": _finding_records(instruction.notes),
        }
        for instruction in trace
    ]
    return {
        **_record(trace, _TRACE),
        "buffers": [_record(buffer, _BUFFER) for buffer in trace.buffers],
        "instructions": instructions,
        "outputs": list(map(position, trace.outputs)),
        "regions": regions,
        "notes": _finding_records(trace.notes),
        "loops": [_record(loop, _LOOP) for loop in trace.loops],
    }


def _trace(record: Record, read_array: ReadArray) -> Trace:
    buffers = {b["id"]: Buffer(**_read(b, _BUFFER)) for b in record["buffers"]}
    regions = [
        Region(
            **_read(region, _REGION),
            buffer=buffers[region["buffer"]],
            shifts=None if region["shifts"] is None else np.array(region["shifts"], np.int64),
        )
        for region in record["regions"]
    ]
    instructions = [
        Instruction(
            **_read(stored, _INSTRUCTION),
            reads=tuple(regions[position] for position in stored["reads"]),
            writes=tuple(regions[position] for position in stored["writes"]),
            attrs={name: decode(v, read_array) for name, v in _object(stored["attrs"]).items()},
            notes=tuple(_findings(stored["notes"])),
        )
        for stored in record["instructions"]
    ]
    trace = Trace(
        **_read(record, _TRACE),
        instructions=instructions,
        buffers=list(buffers.values()),
        outputs=[regions[position] for position in record["outputs"]],
        notes=_findings(record["notes"]),
        loops=[DeviceLoop(**_read(loop, _LOOP)) for loop in record.get("loops", ())],
    )
    check_trace(trace, regions)
    return trace
