"""A device's profile from Neuron Explorer's tables or JSON, alone or beside a modelled timeline."""

from __future__ import annotations

import functools
import json
import linecache
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePath
from typing import Any, NamedTuple, TypeGuard

from workbench.analysis.timing.timeline import timeline_of
from workbench.core import text
from workbench.core.findings import Line, short_place
from workbench.core.process.files import users_path
from workbench.core.showable import Card, Showable, Table

SHOWN_LINES = 10


class MeasuredInstruction(NamedTuple):
    """An instruction of the device, or on the engine "dma" a transfer. `file` may be empty."""

    engine: str
    core: int
    opcode: str
    start_ns: float
    end_ns: float
    file: str
    line: int


class MeasuredLine(NamedTuple):
    """Times are summed over engines and cores. Instructions that overlap on one count once."""

    file: str
    line: int
    source: str
    instructions: int
    busy_ns: float
    by_engine: dict[str, float]

    @property
    def label(self) -> str:
        return short_place(self.file, self.line)


def busy_by_engine_and_core(steps: Iterable[MeasuredInstruction]) -> dict[tuple[str, int], float]:
    """The length of the union of the intervals, which come in the order of their starts."""
    busy: dict[tuple[str, int], float] = defaultdict(float)
    free: dict[tuple[str, int], float] = {}
    for step in steps:
        unit = step.engine, step.core
        start = max(step.start_ns, free.get(unit, -math.inf))
        busy[unit] += max(step.end_ns - start, 0.0)
        free[unit] = max(start, step.end_ns)
    return busy


@dataclass(frozen=True, repr=False)
class Profile(Showable):
    """Every time is measured, in nanoseconds. `notes` say what the profiler's tables lacked."""

    total_ns: float | None
    busy_ns: dict[str, float]
    instructions: tuple[MeasuredInstruction, ...] = ()  # in the order of their starts
    instance_type: str = ""
    notes: tuple[str, ...] = ()

    @cached_property
    def by_line(self) -> tuple[MeasuredLine, ...]:
        """The costliest line first."""
        groups = defaultdict(list)
        for step in self.instructions:
            if step.file:
                groups[step.file, step.line].append(step)
        lines = []
        for (file, line), steps in groups.items():
            engines: dict[str, float] = defaultdict(float)
            for (engine, _), ns in busy_by_engine_and_core(steps).items():
                engines[engine] += ns
            source = linecache.getline(file, line).strip() if file.endswith(".py") else ""
            total = sum(engines.values())
            lines.append(MeasuredLine(file, line, source, len(steps), total, dict(engines)))
        return tuple(sorted(lines, key=lambda row: -row.busy_ns))

    def beside(self, modelled: object) -> MeasuredAndModelled:
        """These times beside those of a timeline, or of a run's."""
        timeline = timeline_of(modelled)
        engines = [
            TimePair(engine, "", 0, self.busy_ns.get(engine), timeline.busy_ns.get(engine))
            for engine in timeline.busy_ns | self.busy_ns
        ]
        model = {(cost.file, cost.line): cost.busy_ns for cost in timeline.by_line}
        # A profile may come from another machine, and often holds only the name of a file.
        by_name = {(PurePath(file).name, line): (file, line) for file, line in model}
        measured: dict[Line, float] = defaultdict(float)
        for row in self.by_line:
            place = row.file, row.line
            if place not in model:
                place = by_name.get((PurePath(row.file).name, row.line), place)
            measured[place] += row.busy_ns
        lines = [
            TimePair(short_place(*at), *at, measured.get(at), model.get(at))
            for at in measured | model
        ]
        total = TimePair("total", "", 0, self.total_ns, timeline.total_ns)
        return MeasuredAndModelled(total, tuple(engines), tuple(lines), self.notes)

    def _card(self) -> Card:
        totals = {"total": self.total_ns, **self.busy_ns}
        engines = [[name, _spell(ns)] for name, ns in totals.items()]
        lines = [
            [row.label, _spell(row.busy_ns), ", ".join(row.by_engine), row.source[:60]]
            for row in self.by_line
        ]
        header = ["line", "measured", "engines", "source"]
        return Card(
            "Profile",
            Table(["engine", "measured"], engines, right=[1]),
            Table(header, text.first_rows(lines, SHOWN_LINES), right=[1]) if lines else None,
            *self.notes,
            note=f"measured on {self.instance_type or 'a device'}",
            tone="warning" if self.notes else "",
            headline="",
        )


class TimePair(NamedTuple):
    """The busy time of an engine or of a line. It is None on a side that has no such row."""

    label: str
    file: str
    line: int
    measured_ns: float | None
    modelled_ns: float | None

    def cells(self) -> list[str]:
        measured, modelled = self.measured_ns, self.modelled_ns
        ratio = f"{modelled / measured:.2f}" if measured and modelled else "-"
        return [self.label, _spell(measured), _spell(modelled), ratio]


@dataclass(frozen=True, repr=False)
class MeasuredAndModelled(Showable):
    total: TimePair
    engines: tuple[TimePair, ...]
    lines: tuple[TimePair, ...]  # the costliest on the device first
    notes: tuple[str, ...]

    def _card(self) -> Card:
        header = ["measured", "modelled", "modelled / measured"]
        engines = [pair.cells() for pair in (self.total, *self.engines)]
        lines = text.first_rows([pair.cells() for pair in self.lines], SHOWN_LINES)
        return Card(
            "Measured and modelled",
            Table(["engine", *header], engines, right=(1, 2, 3)),
            Table(["line", *header], lines, right=(1, 2, 3)) if lines else None,
            *self.notes,
            note="busy time",
            tone="warning" if self.notes else "",
            headline="",
        )


def _spell(ns: float | None) -> str:
    return "-" if ns is None else text.duration(ns)


MAX_ROWS = 5_000_000  # of one table: each takes about 0.5 KiB while it is read
MAX_JSON_BYTES = 2**30

Row = dict[str, Any]

_PART = re.compile(r"([A-Za-z]+)(?:_(\d+))?\.parquet")
_JSON_LISTS = {
    "Metadata": "metadata",
    "Summary": "summary",
    "Warning": "warnings",
    "Instruction": "instruction",
    "ActiveTime": "active_time",
    "DmaPacketAggregated": "dma",
}


class Tables:
    """A profile's rows, under the names of the parquet schema. What is unreadable is a note."""

    def __init__(self, path: Path) -> None:
        self.notes: list[str] = []
        self._parts: dict[str, dict[int, Path]] = {}
        self._report = _json_report(path) if path.suffix == ".json" else None
        if self._report is None:
            for file in _profile_folder(path).iterdir():
                if named := _PART.fullmatch(file.name):
                    self._parts.setdefault(named[1], {})[int(named[2] or -1)] = file

    def rows(
        self, table: str, required: tuple[str, ...] = (), optional: tuple[str, ...] = ()
    ) -> list[Row]:
        """The rows that have every required value."""
        if self._report is None:
            rows = self._parquet_rows(table, (*required, *optional))
        else:
            listed = self._report.get(_JSON_LISTS.get(table)) or ()
            rows = [_as_in_parquet(row) for row in listed if isinstance(row, dict)]
        for name in required:
            if rows and not any(name in row for row in rows):
                self.notes.append(f"The {table} table has no column {name}, and is left out.")
                return []
        return [row for row in rows if all(row.get(name) is not None for name in required)]

    def _parquet_rows(self, table: str, columns: tuple[str, ...]) -> list[Row]:
        import pyarrow
        from pyarrow import parquet

        parts = self._parts.get(table, {})
        last = max(parts, default=-1)
        # The first part may be the file without a number.
        if last + 1 > len(parts.keys() - {-1}) + (-1 in parts and 0 not in parts):
            self.notes.append(f"Some parts of the {table} table are missing.")
        rows: list[Row] = []
        for _, file in sorted(parts.items()):
            try:
                with parquet.ParquetFile(file) as part:
                    if len(rows) + part.metadata.num_rows > MAX_ROWS:
                        self.notes.append(f"{table} has over {MAX_ROWS:,} rows, and is left out.")
                        return []
                    names = part.schema_arrow.names
                    rows += part.read([name for name in columns if name in names]).to_pylist()
            except (pyarrow.ArrowException, OSError) as error:
                self.notes.append(f"{file.name} cannot be read ({error}).")
        return rows


def _json_report(file: Path) -> dict[Any, Any]:
    if file.stat().st_size > MAX_JSON_BYTES:
        raise ValueError(f"{file} is over 1 GiB: write it with --output-format=parquet")
    try:
        report = json.loads(file.read_bytes())
    except ValueError as error:
        raise ValueError(f"{file} is not JSON, or is cut short: {error}") from None
    if not (isinstance(report, dict) and isinstance(report.get("summary"), list)):
        raise ValueError(f"{file} is not what `neuron-explorer view --output-format=json` writes")
    return report


def _as_in_parquet(row: Row) -> Row:
    """The JSON has a subgraph for each core, and draws matmuls under a label of their own."""
    if not (_is_number(row.get("timestamp")) and _is_number(row.get("duration"))):
        return row
    core = re.search(r"\d+$", str(row.get("subgraph")))
    return row | {
        "start_ts": row["timestamp"],
        "end_ts": row["timestamp"] + row["duration"],
        "engine": row.get("subgroup") or row.get("label"),
        "pcore_idx": int(core[0]) if core else 0,
    }


def _profile_folder(folder: Path) -> Path:
    """`--data-path` puts the tables three folders down."""
    if not folder.exists():
        raise FileNotFoundError(f"there is no folder {folder}")
    if folder.suffix == ".parquet" and folder.is_file():
        return folder.parent
    for pattern in ("*.parquet", "*/*.parquet", "profiles/*/*/*.parquet"):
        found = sorted({file.parent for file in folder.glob(pattern)})
        if len(found) > 1:
            raise ValueError(f"{folder} holds {len(found)} profiles: name one, such as {found[0]}")
        if found:
            return found[0]
    raise ValueError(
        f"{folder} is neither a .json file nor a folder of parquet tables. Make one with "
        "`neuron-explorer view -n KERNEL.neff -s PROFILE.ntff --output-format=parquet "
        "--output-file=FOLDER --ingest-only`"
    )


SCHEMA_MAJOR = 25  # a higher one may have renamed a column, or changed its meaning

_TIMES = ("start_ts", "end_ts")
_SOURCES = ("nki_source_location", "kernel_instruction_name", "bir_debug_info_source_location")
_ACTIVE_TIMES = {
    **{e: f"{e}_engine_active_time" for e in ("tensor", "vector", "scalar", "gpsimd", "sync")},
    "dma": "dma_active_time",
}
_DMA_TIMES = ("dma_trigger_start_ts", "dma_last_trigger_start_ts", "dma_trigger_end_ts")
_MOST_UNTIED = 0.1  # of DMA time, as the runtime makes a few transfers of its own
_WAIT = "EVENT_SEMAPHORE"  # lasts as long as its engine waits
_OF_FRAMEWORKS = re.compile("compiler metrics|HLO stats")  # warnings that every lone kernel gets
_LOCATION = re.compile(r"([^\s\[\]'\",;][^\[\]'\",;\n]*?\.py):(\d+)")


def load_profile(folder: str | os.PathLike[str]) -> Profile:
    """Read the folder of parquet tables, or the JSON file, that `neuron-explorer view` wrote."""
    return read_profile(users_path(folder), {})


def read_profile(path: Path, originals: Mapping[str, str]) -> Profile:
    """`originals` has the user's file for the stem of each file that was compiled in its place."""
    tables = Tables(path)
    facts = ("profile_schema_version", "instance_type", "capture_type", "is_simulation")
    summary = tables.rows("Summary", optional=("total_time", *_ACTIVE_TIMES.values(), *facts))
    about = {k: v for row in summary + tables.rows("Metadata", (), facts) for k, v in row.items()}
    if about.get("is_simulation") or about.get("capture_type") not in (None, "hardware"):
        raise ValueError(f"{path} is the profile of a simulation, so its times are not measured")
    version = str(about.get("profile_schema_version") or "")
    if (major := re.match(r"\d+", version)) and int(major[0]) > SCHEMA_MAJOR:
        tables.notes.append(
            f"The tables have schema {version}, newer than the {SCHEMA_MAJOR}.x that this release "
            "knows. Columns that kept their names are read as before."
        )
    warned = dict.fromkeys(str(row["message"]) for row in tables.rows("Warning", ("message",)))
    tables.notes += [f"The profiler warns: {w}" for w in warned if not _OF_FRAMEWORKS.search(w)]

    total_ns = _largest_ns(summary, "total_time")
    # The summary adds up the cores, so it serves only where nothing else gives an engine's time.
    stated = {engine: _largest_ns(summary, column) for engine, column in _ACTIVE_TIMES.items()}
    busy = {engine: ns for engine, ns in stated.items() if ns is not None}
    try:
        steps = _from_zero(_instructions(tables, originals), total_ns)
        active = tables.rows("ActiveTime", (*_TIMES, "engine"), ("pcore_idx",))
        busy |= _busiest(steps)
        busy |= _busiest(_from_zero((_step(row, row["engine"]) for row in active), total_ns))
    except TypeError as error:
        tables.notes.append(f"The instructions are left out: {error}.")
        steps = ()
    if total_ns is None and not busy:
        raise ValueError(
            " ".join([f"{path} has no Summary or Instruction table with times.", *tables.notes])
        )
    notes = (*tables.notes, *_gaps(total_ns, steps))
    return Profile(total_ns, busy, steps, str(about.get("instance_type") or ""), notes)


def _gaps(total_ns: float | None, steps: tuple[MeasuredInstruction, ...]) -> Iterator[str]:
    if total_ns is None:
        yield "There is no Summary table with a total_time, so the total is unknown."
    issued = [step for step in steps if step.engine != "dma"]
    moved = sum(step.end_ns - step.start_ns for step in steps if step.engine == "dma")
    untied = sum(s.end_ns - s.start_ns for s in steps if s.engine == "dma" and not s.file)
    if not issued:
        yield "There is no Instruction table with times, so nothing is known by line."
    elif not any(step.file for step in issued):
        yield f"No instruction has a line in {_SOURCES[0]}: compile with NKI_DEBUG_INFO=True."
    elif untied >= _MOST_UNTIED * moved:
        yield (
            f"The times by line leave out {untied / moved if moved else 1:.0%} of DMA, which needs "
            "DmaPacketAggregated with a trigger, a Flow to its id, or dma_trigger_start_ts; or "
            "else dma_trigger_end_ts. Capture with --enable-dge-notifs."
        )
    if issued and not any(step.opcode for step in issued):
        yield "The Instruction table has no column opcode, so waits count as work."


def _largest_ns(summary: list[Row], column: str) -> float | None:
    """Its times are in seconds. Of several rows, the slowest counts."""
    values = (row.get(column) for row in summary)
    return max((1e9 * v for v in values if _is_number(v) and v >= 0), default=None)


def _is_number(value: Any) -> TypeGuard[float]:
    return type(value) in (int, float) and math.isfinite(value)


def _instructions(tables: Tables, originals: Mapping[str, str]) -> Iterator[MeasuredInstruction]:
    named = tables.rows("KernelInstructions", (_SOURCES[1],), ("file_path", "line_number"))
    by_name = {
        row[_SOURCES[1]]: f"{row.get('file_path')}:{row.get('line_number')}" for row in named
    }

    @functools.cache
    def place_in(text: str) -> Line:
        """Fused instructions list several places. The first stands for all."""
        found = _LOCATION.search(text)
        if found is None:
            return "", 0
        return originals.get(PurePath(found[1]).stem, found[1]), int(found[2])

    # A transfer's line, by its instruction's id, by that one's start, and by its own start.
    places: dict[tuple[Any, ...], Line] = {}
    spans = []
    optional = ("id", "opcode", "pcore_idx", "sub_row", *_DMA_TIMES, *_SOURCES)
    for row in tables.rows("Instruction", (*_TIMES, "engine"), optional):
        own, name, compilers = map(row.get, _SOURCES)
        place = places["id", row.get("id")] = place_in(f"{own};{by_name.get(name)};{compilers}")
        if row.get("sub_row") or str(row.get("opcode")).startswith(_WAIT):
            continue  # a sub-row draws the phases of an instruction that has its own row
        yield (step := _step(row, row["engine"], place))
        first, last, end = map(row.get, _DMA_TIMES)
        if first or "DMA" in step.opcode or ("trigger", step.core, step.start_ns) not in places:
            places["trigger", step.core, step.start_ns] = place
        places["start", step.core, first] = places["start", step.core, last] = place
        if first is not None and end:  # only up to schema 7
            spans.append(_step(row | {"start_ts": first, "end_ts": end}, "dma", place))
    triggers = {
        edge["out_id"]: edge["in_id"]
        for edge in tables.rows("Flow", ("in_id", "out_id", "out_table"), ("in_table",))
        if "dma" in str(edge["out_table"]).lower()
        and "dma" not in str(edge.get("in_table")).lower()
    }
    transfers = []
    columns = ("id", "pcore_idx", "queue_type", "trigger")
    for row in tables.rows("DmaPacketAggregated", _TIMES, columns):
        core, flow = row.get("pcore_idx") or 0, triggers.get(row.get("id"), "")
        keys = ("id", flow), ("trigger", core, row.get("trigger")), ("start", core, row["start_ts"])
        if row.get("queue_type") != "instruction":  # which fetches the program, and no tensor
            transfers.append(_step(row, "dma", next(filter(None, map(places.get, keys)), ("", 0))))
    yield from spans if spans and not any(step.file for step in transfers) else transfers


def _step(row: Row, engine: Any, place: Line = ("", 0)) -> MeasuredInstruction:
    start, end, core = row["start_ts"], row["end_ts"], row.get("pcore_idx") or 0
    if not (_is_number(start) and _is_number(end) and _is_number(core)):
        raise TypeError("start_ts, end_ts and pcore_idx are not all numbers")
    opcode = "DMA" if engine == "dma" else str(row.get("opcode") or "")
    return MeasuredInstruction(str(engine).lower(), int(core), opcode, start, end, *place)


def _from_zero(
    steps: Iterable[MeasuredInstruction], total_ns: float | None
) -> tuple[MeasuredInstruction, ...]:
    """In order. Timestamps stay integers until here, as a float cannot hold a clock's."""
    ordered = sorted(steps, key=lambda step: step.start_ns)
    zero = ordered[0].start_ns if ordered else 0
    span = max((step.end_ns - zero for step in ordered), default=0)
    ticks = 1000 if total_ns and 30 < span / total_ns < 2000 else 1  # some JSON has picoseconds
    return tuple(
        step._replace(start_ns=(step.start_ns - zero) / ticks, end_ns=(step.end_ns - zero) / ticks)
        for step in ordered
    )


def _busiest(steps: Iterable[MeasuredInstruction]) -> dict[str, float]:
    """Each engine's time on the core where it is busiest, as a timeline gives it."""
    busy: dict[str, float] = {}
    for (engine, _), ns in busy_by_engine_and_core(steps).items():
        busy[engine] = max(ns, busy.get(engine, 0.0))
    return busy
