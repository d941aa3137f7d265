"""The latency model against published times, with each project left out of its own fit."""

from __future__ import annotations

import itertools
import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from workbench.analysis.timing import schedule
from workbench.analysis.timing.uncertainty import SPREADS
from workbench.core import text
from workbench.core.platform.capabilities import LEGACY
from workbench.core.process.files import users_path
from workbench.core.showable import Card, Showable, Table
from workbench.studies.validation.timings import Published, published

MEDIAN_ERROR_BOUND = 0.2
# A range's two ends each leave out this share of the other projects' times.
_TAIL = 0.06
# Variants that differ by more than this on the device must come in the same order in the model.
_DISTINCT = 1.2
# An engine's busy time is compared if it was at least this share of the measured total.
_BUSY_ENOUGH = 0.1


class Row(NamedTuple):
    name: str
    family: str  # variants of one kernel at one size share it
    target: str
    measured_ns: float
    modelled_ns: float
    role: str  # open, or set aside until the model was frozen
    source: str  # the project
    problem: str = ""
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
    spread = SPREADS[point.source.nki_version == LEGACY]
    return {
        "total_ns": round(timeline.total_ns),
        "range_ns": [round(ns / by) for ns, by in zip(timeline.range_ns, spread, strict=True)],
        "busy_ns": {engine: round(timeline.busy_ns[engine]) for engine in point.busy_ns},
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


def _row(
    point: Published, total_ns: float, range_ns: list[float], busy_ns: dict[str, float]
) -> Row:
    busy = {engine: (ns, busy_ns[engine]) for engine, ns in point.busy_ns.items()}
    about = point.name, point.family, point.target, point.measured_ns, total_ns, point.role
    source, (low, high) = point.source, range_ns
    is_legacy = source.nki_version == LEGACY
    return Row(*about, source.project, point.problem, point.lnc, (low, high), busy, is_legacy)
