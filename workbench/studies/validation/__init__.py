"""The latency model against published times, with each project left out of its own fit."""

from __future__ import annotations

import ast
import csv
import hashlib
import importlib
import itertools
import json
import os
import re
import runpy
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, replace
from operator import attrgetter
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from workbench.analysis.timing import schedule
from workbench.analysis.timing.uncertainty import SPREADS
from workbench.core import text
from workbench.core.platform.capabilities import LEGACY
from workbench.core.platform.targets import Target, find_target
from workbench.core.process.files import users_path
from workbench.core.showable import Card, Showable, Table
from workbench.core.trace import Trace
from workbench.core.values.arrays import Spec
from workbench.runners.dispatch import run_emulated

TABLE = Path(__file__).with_name("published.csv")
_PROFILED_ENGINES = ("tensor", "vector", "scalar", "dma")
_SHAPES = re.compile(r"(\w*(?:float|int)\d+)\[([\d,]+)\]")
# Autocomp logs each step of a search as text, which relies on its harness for these imports.
_LOGGED_STEP = re.compile(r"^code=('''.*?'''),\nscore=", re.MULTILINE | re.DOTALL)
_HARNESS = """import math, numpy as np, neuronxcc.nki as nki
from neuronxcc.nki import isa as nisa, language as nl, typing as nt
from neuronxcc.nki.language import par_dim
"""


class Source(NamedTuple):
    """Where some kernels and their times were published."""

    project: str  # sources with the same authors or problems share it, and are left out together
    repository: str  # on GitHub. Its checkout has the name after the slash
    commit: str
    nki_version: str
    package_root: str = ""  # if the kernels import their neighbours

    @property
    def checkout(self) -> str:
        return self.repository.partition("/")[2]


_TUTORIALS, _NKIBENCH = "AWS's tutorials", "NKIBench"
SOURCES = {
    "tutorial": Source(_TUTORIALS, "aws-neuron/aws-neuron-sdk", "81ce03a", "0.6"),
    "legacy tutorial": Source(_TUTORIALS, "aws-neuron/nki-samples", "b2be1a5", "legacy"),
    "nki-autotune": Source("nki-autotune", "awslabs/nki-autotune", "dcc23bb", "0.3"),
    "nki-library": Source("nki-library", "aws-neuron/nki-library", "ddbca35", "0.3", "src"),
    "Tilebench": Source(
        "Tilebench", "Deep-Learning-Profiling-Tools/Tilebench", "bca791b", "0.7", "."
    ),
    "NKIBench": Source(_NKIBENCH, "zhang677/AccelOpt", "47e29a7", "legacy"),
    "kda-for-trainium": Source(_NKIBENCH, "Jerry2423/kda-for-trainium", "90770f2", "legacy"),
    "fusion": Source("Kernel fusion", "allenkchau/trainium-kernel-fusion", "d709ddf", "legacy"),
    "Autocomp": Source("Autocomp", "ucb-bar/autocomp", "dd26a56", "legacy"),
    "CS149": Source("CS149", "xaviergonzalez/asst4-trainium2", "d155261", "legacy"),
}

# What each project's times taught the model, undone: the figure that AWS or another project gives.
# A dict has a value for each chip.
UNLEARNT: dict[str, dict[str, Any]] = {
    _TUTORIALS: {
        "sinks_fills": False,
        "broadcasts_on_tensor": False,
        "dma_strided_bytes_per_ns": 25.0,
    },
    "nki-autotune": {"folds_zeroing": False},
    "Tilebench": {
        "second_core_launch_ns": 500.0,  # the least absolute error on the others at LNC 2
        "hbm_bytes_per_ns": 716.0,
        "scatter_ns": 0.0,
        "dma_wide_transpose_share": 0.9,
    },
    _NKIBENCH: {
        "vector_start_cycles": 60,
        "vector_psum_start_cycles": 60,
        "scalar_start_cycles": 60,
        "scalar_psum_start_cycles": 60,
        "reciprocal_cycles": 8.0,
        "dma_bytes_per_ns": {"trn1": 17.0, "trn2": 23.0},
        "reuse_distance_bytes": -1,
        "copies_on_scalar": False,
    },
    "CS149": {"launch_ns": 13_000.0, "swdge_ns": 555.0},
}


class Row(NamedTuple):
    name: str
    family: str  # variants of one problem share it, if they have the same inputs, chip and LNC
    target: str
    measured_ns: float
    modelled_ns: float
    role: str  # open, or set aside until the model was frozen
    source: str  # the project
    lnc: int = 1
    range_ns: tuple[float, float] = (0.0, 0.0)
    busy_ns: Mapping[str, tuple[float, float]] = {}  # measured and modelled, where published
    is_legacy: bool = False

    @property
    def api(self) -> str:
        return "legacy API" if self.is_legacy else "today's API"

    @property
    def error(self) -> float:
        return self.modelled_ns / self.measured_ns - 1

    @property
    def factor(self) -> float:
        return max(self.modelled_ns / self.measured_ns, self.measured_ns / self.modelled_ns)


class Published(NamedTuple):
    """One launch of a kernel. Its `row` has what was measured, and no modelled times yet."""

    row: Row
    source: Source
    file: str
    digest: str  # the start of the SHA-256 of that file's text; empty where it is not known
    call: str  # Python, in which `float32[2,3]` is a tensor

    @property
    def unfitted_target(self) -> Target:
        """Its chip, with no figure that was fitted to its own project."""
        figures, chip = UNLEARNT.get(self.source.project, {}), self.row.target
        own = {name: v[chip] if isinstance(v, dict) else v for name, v in figures.items()}
        return replace(find_target(chip), **own)

    def unavailable(self, folder: Path) -> str:
        """Why its kernel cannot be run from `folder`, or nothing if it can."""
        path = folder / self.source.checkout / self.file
        wanted = f"{self.source.repository} at {self.source.commit}"
        if not path.is_file():
            return f"{folder / self.source.checkout} is not a checkout of {wanted}"
        if self.digest and digest(path) != self.digest:
            return f"{path} differs from the file in {wanted}"
        return ""

    def trace(self, folder: Path) -> Trace:
        source, checkout = self.source, folder / self.source.checkout
        entry, _, arguments = self.call.partition("(")
        # Some kernels log as they are traced.
        with (
            _names_in(checkout, self.file, source.package_root, entry) as names,
            redirect_stdout(None),
        ):
            call = "(lambda *a, **k: (a, k))(" + _SHAPES.sub(r"_Spec([\2], '\1')", arguments)
            args, kwargs = eval(call, {**names, "_Spec": Spec})
            kwargs.update(target=self.row.target, lnc=self.row.lnc, nki_version=source.nki_version)
            trace = run_emulated(names[entry], args, kwargs, computes=False).trace
        assert trace is not None
        trace.compiler_flags = ("--disable-dge",) if source.project == _NKIBENCH else ()
        return trace


def published() -> list[Published]:
    with TABLE.open(newline="", encoding="utf-8") as table:
        return [_from_row(row) for row in csv.DictReader(table)]


def digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()[:8]


def _from_row(cells: dict[str, str]) -> Published:
    source, call = SOURCES[cells["source"]], cells["call"]
    total_ns = float(cells["measured_us"]) * 1e3
    shapes = _SHAPES.sub(lambda found: found[2].replace(",", "x"), call)
    inputs = " ".join(found[0] for found in _SHAPES.finditer(call))
    family = f"{source.project} {cells['problem']} {inputs} {cells['target']} {cells['lnc']}"
    busy_ns = {e: (float(cells[e]) * total_ns, 0.0) for e in _PROFILED_ENGINES if cells[e]}
    name, is_legacy = f"{Path(cells['file']).stem}: {shapes}", source.nki_version == LEGACY
    row = Row(name, family, cells["target"], total_ns, 0.0, cells["role"], source.project)
    row = row._replace(lnc=int(cells["lnc"]), busy_ns=busy_ns, is_legacy=is_legacy)
    return Published(row, source, cells["file"], cells["digest"], call)


@contextmanager
def _names_in(checkout: Path, file: str, package_root: str, entry: str) -> Iterator[dict[str, Any]]:
    """What a file defines. Its package is importable only meanwhile."""
    if file.endswith("_trace.py"):
        steps = _LOGGED_STEP.findall((checkout / file).read_text(encoding="utf-8"))
        with tempfile.TemporaryDirectory() as folder:
            script = Path(folder, f"{entry}.py")
            logged = steps[int(entry.removeprefix("step_"))]
            script.write_text(_HARNESS + ast.literal_eval(logged), encoding="utf-8")
            yield {entry: runpy.run_path(str(script))["test"]}
        return
    if not package_root:
        yield runpy.run_path(str(checkout / file))
        return
    parts = Path(file).relative_to(package_root).with_suffix("").parts
    sys.path.insert(0, root := str(checkout / package_root))
    try:
        yield vars(importlib.import_module(".".join(parts)))
    finally:
        sys.path.remove(root)
        for name in [name for name in sys.modules if name.partition(".")[0] == parts[0]]:
            del sys.modules[name]


MEDIAN_ERROR_BOUND = 0.2
# A range's two ends each leave out this share of the other projects' times.
_TAIL = 0.06
# Variants that differ by more than this on the device must come in the same order in the model.
_DISTINCT = 1.2
# An engine's busy time is compared if it was at least this share of the measured total.
_BUSY_ENOUGH = 0.1


@dataclass(frozen=True, repr=False)
class Report(Showable):
    kernels: tuple[Row, ...]
    missing: tuple[str, ...] = ()  # why some kernels were not run
    is_stored: bool = False

    @property
    def median_error(self) -> float:
        return median(abs(row.error) for row in self.kernels)

    @property
    def worst_factor(self) -> float:
        return max(row.factor for row in self.kernels)

    @property
    def misordered(self) -> list[tuple[Row, Row]]:
        """Variants, the faster on the device first, that the model does not put in that order."""
        return [(a, b) for a, b in self._distinct_pairs() if a.modelled_ns >= b.modelled_ns]

    @property
    def ok(self) -> bool:
        return self.median_error <= MEDIAN_ERROR_BOUND

    def _distinct_pairs(self) -> list[tuple[Row, Row]]:
        return [
            (a, b)
            for a, b in itertools.permutations(self.kernels, 2)
            if a.family == b.family and b.measured_ns > _DISTINCT * a.measured_ns
        ]

    def by(self, key: Callable[[Row], str]) -> dict[str, Report]:
        """Its parts, such as `report.by(lambda row: row.api)`, with today's API first."""
        rows = sorted(self.kernels, key=lambda row: row.is_legacy)
        names = dict.fromkeys(map(key, rows))
        return {name: Report(tuple(row for row in rows if key(row) == name)) for name in names}

    def figures(self) -> dict[str, str]:
        rows, pairs = self.kernels, len(self._distinct_pairs())
        inside = sum(row.range_ns[0] <= row.measured_ns <= row.range_ns[1] for row in rows)
        busy = [
            abs(modelled / measured - 1)
            for row in rows
            for measured, modelled in row.busy_ns.values()
            if measured >= _BUSY_ENOUGH * row.measured_ns
        ]
        return {
            "timings": str(len(rows)),
            "median error": f"{self.median_error:.1%}",
            "within 20%": f"{sum(abs(row.error) <= 0.2 for row in rows)} of {len(rows)}",
            "worst factor": f"{self.worst_factor:.2f}",
            "inside range_ns": f"{inside} of {len(rows)}",
            "median high over low": f"{median(r.range_ns[1] / r.range_ns[0] for r in rows):.2f}",
            "variants in the right order": f"{pairs - len(self.misordered)} of {pairs}",
            "median error of busy times": f"{median(busy):.1%}" if busy else "",
        }

    def summary_cells(self) -> tuple[list[str], list[list[str]]]:
        columns = {api: part.figures() for api, part in self.by(attrgetter("api")).items()}
        rows = [[name, *(column[name] for column in columns.values())] for name in self.figures()]
        return ["", *columns], rows

    def summary(self) -> list[str]:
        return [
            f"{len(part.kernels)} timings, {api}: median error {part.median_error:.1%}, "
            f"worst {part.worst_factor:.2f} times off"
            for api, part in self.by(attrgetter("api")).items()
        ]

    def _card(self) -> Card:
        header = ["target", "measured", "modelled", "range", "error", "project", "kernel"]
        rows = [
            [
                f"{row.target}, LNC 2" if row.lnc == 2 else row.target,
                *map(text.duration, (row.measured_ns, row.modelled_ns)),
                " to ".join(map(text.duration, row.range_ns)),
                f"{row.error:+z.0%}",
                row.source,
                row.name,  # last, as some are wider than a terminal
            ]
            for row in self.kernels
        ]
        return Card(
            "The latency model against published times",
            Table(header, rows, right=(1, 2, 3, 4)),
            Table(*self.summary_cells()),
            [f"not run: {reason}" for reason in self.missing],
            note="(the modelled times are stored ones)" if self.is_stored else "",
        )


# The modelled side of each published timing, in their order. tools/latency_docs.py writes it.
STORED = Path(__file__).with_name("modelled.jsonl")


def validate(*, outside: str | os.PathLike[str] | None = None) -> Report:
    """The model's times for other people's kernels, beside those that they measured.

    The modelled times are the stored ones. With `outside` they are worked out afresh, by importing
    and running the kernels from their repositories' checkouts in that folder.
    """
    if outside is None:
        return Report(_with_spreads(stored_rows()), is_stored=True)
    folder = users_path(outside)
    reasons = [(point, point.unavailable(folder)) for point in published()]
    missing = tuple(dict.fromkeys(reason for _, reason in reasons if reason))
    points = [point for point, reason in reasons if not reason]
    if not points:
        raise ValueError("\n".join([f"no published kernel can be run from {folder}:", *missing]))
    rows = [_row(point, **modelled(point, folder)) for point in points]
    return Report(_with_spreads(rows), missing)


def modelled(point: Published, folder: Path) -> dict[str, Any]:
    """A record of the stored table. Its range lacks the spread, which is fitted to them all."""
    timeline = schedule(point.trace(folder), point.unfitted_target)
    spread = SPREADS[point.row.is_legacy]
    return {
        "total_ns": round(timeline.total_ns),
        "range_ns": [round(ns / by) for ns, by in zip(timeline.range_ns, spread, strict=True)],
        "busy_ns": {engine: round(timeline.busy_ns[engine]) for engine in point.row.busy_ns},
    }


def stored_rows() -> list[Row]:
    records = map(json.loads, STORED.read_text().splitlines())
    return [_row(point, **times) for point, times in zip(published(), records, strict=True)]


def fitted_spread(rows: Sequence[Row]) -> tuple[float, float]:
    """The factors on the ends of these rows' ranges with which each misses only a few times."""
    lows, highs = ([row.measured_ns / row.range_ns[end] for row in rows] for end in (0, 1))
    low, high = np.quantile(lows, _TAIL), np.quantile(highs, 1 - _TAIL)
    return round(min(float(low), 1.0), 2), round(max(float(high), 1.0), 2)


def _with_spreads(rows: list[Row]) -> tuple[Row, ...]:
    """Each row's range, with the spread that the other projects of its API give."""

    def widened(row: Row) -> Row:
        others = [r for r in rows if r.is_legacy == row.is_legacy and r.source != row.source]
        low, high = fitted_spread(others) if others else SPREADS[row.is_legacy]
        return row._replace(range_ns=(row.range_ns[0] * low, row.range_ns[1] * high))

    return tuple(map(widened, rows))


def _row(point: Published, total_ns: float, range_ns: Any, busy_ns: dict[str, float]) -> Row:
    busy = {engine: (ns, busy_ns[engine]) for engine, (ns, _) in point.row.busy_ns.items()}
    return point.row._replace(modelled_ns=total_ns, range_ns=tuple(range_ns), busy_ns=busy)
