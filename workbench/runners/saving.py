"""Keep a run in a file, and open it elsewhere. The format is in docs/formats.md.

A field added to one of those classes changes the format, and needs an entry in `_ADDED_LATER`.
"""

import json
import math
import os
import zipfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields, replace
from itertools import chain
from typing import Any, TypeVar

import ml_dtypes
import numpy as np

from workbench.analysis.source import functions_around
from workbench.core.findings import Finding, Findings
from workbench.core.platform.environment import MAX_BYTES_VARIABLE, max_bytes
from workbench.core.platform.ops import OPS
from workbench.core.platform.targets import find_target
from workbench.core.process import files
from workbench.core.trace import ON_CHIP, Buffer, DeviceLoop, Instruction, Region, Trace
from workbench.core.values.arrays import as_array
from workbench.core.values.dtypes import as_dtype
from workbench.runners.run import Measurement, Run

_SPACES = (*ON_CHIP, "private_hbm", "shared_hbm")
_ENGINES = ("tensor", "vector", "scalar", "gpsimd", "dma", "sync", "collective")


def check_trace(trace: Trace, regions: Iterable[Region]) -> None:
    find_target(trace.target)
    if trace.lnc not in (1, 2) or trace.ranks < 1:
        raise ValueError(f"it has LNC {trace.lnc} and {trace.ranks} ranks")
    for kind, sound in (
        ("buffer", (_buffer_is_sound(buffer, trace) for buffer in trace.buffers)),
        ("region", map(_region_is_sound, regions)),
        ("instruction", (_instruction_is_sound(step, trace) for step in trace)),
    ):
        for position, holds in enumerate(sound):
            if not holds:
                raise ValueError(f"{kind} {position} does not fit the rest of the trace")


def _is_placed(part: Buffer | Instruction, trace: Trace) -> bool:
    in_loops = all(0 <= loop < len(trace.loops) for loop, _ in part.loops)
    return in_loops and 0 <= part.core < trace.lnc and 0 <= part.rank < trace.ranks


def _buffer_is_sound(buffer: Buffer, trace: Trace) -> bool:
    nbytes = math.prod(buffer.shape) * as_dtype(buffer.dtype).itemsize
    sized = min(*buffer.shape, buffer.partitions, 0) == 0 and buffer.nbytes == nbytes
    return sized and buffer.space in _SPACES and _is_placed(buffer, trace)


def _region_is_sound(region: Region) -> bool:
    if len(region.shape) != len(region.strides) or min(region.shape, default=-1) < 0:
        return False
    if region.itemsize != as_dtype(region.dtype).itemsize:
        return False
    reach = [(n - 1) * stride for n, stride in zip(region.shape, region.strides, strict=True)]
    low, high = (region.offset + sum(side(step, 0) for step in reach) for side in (min, max))
    inside = low >= 0 and high * region.itemsize < region.buffer.nbytes
    return inside or not region.size or bool(region.indirect)


def _instruction_is_sound(instruction: Instruction, trace: Trace) -> bool:
    known = instruction.op in OPS and instruction.engine in _ENGINES
    ordered = all(0 <= position < len(trace) for position in instruction.after)
    return known and ordered and _is_placed(instruction, trace)


AddArray = Callable[[memoryview], str]  # stores bytes, and returns their name
ReadArray = Callable[[str], bytes]


def encode(value: Any, add_array: AddArray) -> Any:
    if isinstance(value, np.generic) and not isinstance(value, str):
        return {"scalar": _array_record(np.asarray(value), add_array)}
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else {"float": repr(value)}
    if isinstance(value, list):
        return [encode(part, add_array) for part in value]
    if isinstance(value, tuple):
        return {"tuple": encode(list(value), add_array)}
    if isinstance(value, Mapping):
        return {"dict": [encode(list(pair), add_array) for pair in value.items()]}
    array = as_array(value)
    if not isinstance(array, np.ndarray):
        raise TypeError(
            f"cannot save a run that holds a {type(value).__name__}: only tensors, numbers, "
            "strings, None, and tuples, lists and dicts of them are stored"
        )
    return {"array": _array_record(array, add_array)}


def decode(stored: Any, read_array: ReadArray) -> Any:
    if isinstance(stored, list):
        return [decode(part, read_array) for part in stored]
    if not isinstance(stored, dict):
        return stored
    ((kind, content),) = stored.items()
    match kind:
        case "float":
            return float(content)
        case "tuple":
            return tuple(decode(content, read_array))
        case "dict":
            return dict(decode(content, read_array))
        case "array":
            return _array(content, read_array)
        case "scalar":
            return _array(content, read_array)[()]
    raise ValueError(f"unknown kind of value {kind!r}")


def _numeric_dtype(name: str) -> np.dtype[Any]:
    numeric = name.startswith(("bfloat", "float", "int", "uint", "bool", "complex"))
    if numeric and name.isidentifier():
        return np.dtype(getattr(ml_dtypes, name, name))
    raise TypeError(f"only arrays of numbers are stored, not of {name}")


def _array_record(array: np.ndarray, add_array: AddArray) -> dict[str, Any]:
    # Trainium's hosts and laptops alike are little-endian, so this is the format's byte order.
    elements = np.ascontiguousarray(array, _numeric_dtype(array.dtype.name))
    member = add_array(elements.reshape(-1).view(np.uint8).data)
    return {"dtype": array.dtype.name, "shape": list(array.shape), "member": member}


def _array(record: Mapping[str, Any], read_array: ReadArray) -> np.ndarray:
    elements = np.frombuffer(read_array(record["member"]), _numeric_dtype(str(record["dtype"])))
    return elements.reshape(record["shape"]).copy()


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
    derived: Record = {}
    if "file" in record:
        derived["stack"] = [[record["file"], record["line"]]] if record["file"] else []
    if "warm_ns" in record and "compile_ns" not in record:
        derived["compile_ns"] = max(record["cold_ns"] - record["warm_ns"], 0.0)
    return files.from_record(kind, _ADDED_LATER | derived | record, **built)


def _findings(records: list[Record]) -> Findings:
    return Findings(_read(Finding, record) for record in records)


def _as_json(run: Run, add_array: AddArray) -> str:
    trace = run.trace and replace(run.trace, sources=_sources_in_use(run.trace, run.findings))
    output = encode(run.output, add_array)
    record = _record(run, output=output, trace=None if trace is None else _stored(trace, add_array))
    return json.dumps(record, separators=(",", ":"), allow_nan=False, default=_record)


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


def _stored(trace: Trace, add_array: AddArray) -> Record:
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
        )
        for instruction in trace
    ]
    outputs = list(map(position, trace.outputs))
    return _record(trace, instructions=instructions, outputs=outputs, regions=regions)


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


_FORMAT = "nki-workbench run"
_VERSION = 3
_HEADER, _RUN = "header.json", "run.json"


def save(run: Run, path: str | os.PathLike[str]) -> None:
    """Write a run's output, trace, findings, kernel's source and measured times, atomically."""
    if not isinstance(run, Run):
        raise TypeError(f"save takes a Run and then a path, not {type(run).__name__} first")
    with files.replacing(path) as file, zipfile.ZipFile(file, "w") as archive:

        def add(name: str, content: Any, compression: int = zipfile.ZIP_DEFLATED) -> None:
            # A bare ZipInfo has a fixed date, so that one run always gives the same bytes.
            archive.writestr(zipfile.ZipInfo(name), content, compression)

        def add_array(content: memoryview) -> str:
            name = f"arrays/{len(archive.filelist)}"
            add(name, content, zipfile.ZIP_STORED)
            return name

        add(_HEADER, json.dumps({"format": _FORMAT, "version": _VERSION}))
        add(_RUN, _as_json(run, add_array))


def load(path: str | os.PathLike[str]) -> Run:
    """Open a saved run. Nothing in the file is executed, and the kernel is not needed."""
    limit, unpacked = max_bytes(), 0

    def read(name: str) -> bytes:
        nonlocal unpacked
        size = archive.getinfo(name).file_size
        unpacked += size
        if unpacked > limit:
            raise files.UnreadableFile(
                f"{path} unpacks to more than the limit of {limit:,} bytes. "
                f"If it is meant to be that large, raise {MAX_BYTES_VARIABLE}"
            )
        with archive.open(name) as member:
            return member.read(size + 1)  # one more reaches the end, where the checksum is tested

    with (
        files.users_path(path).open("rb") as file,
        files.naming_damage(path, "a saved run or sweep"),
        zipfile.ZipFile(file) as archive,
    ):
        files.check_header(json.loads(read(_HEADER)), _FORMAT, _VERSION, path)
        return run_from_record(json.loads(read(_RUN)), read)
