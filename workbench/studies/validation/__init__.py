"""The latency model against times that others measured on devices and published."""

from __future__ import annotations

import itertools
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import NamedTuple

from workbench.analysis.timing import schedule
from workbench.core import text
from workbench.core.process.files import users_path
from workbench.core.showable import Card, Showable, Table
from workbench.studies.validation.timings import Published, published

MEDIAN_ERROR_BOUND = 0.2
SET_ASIDE = "set aside"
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
    role: str  # open or set aside
    source: str
    problem: str = ""
    lnc: int = 1
    range_ns: tuple[float, float] = (0.0, 0.0)
    busy_ns: Mapping[str, tuple[float, float]] = {}  # measured and modelled, where published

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

    def _by_role(self) -> dict[str, Report]:
        roles = sorted({row.role for row in self.kernels}, key=lambda role: role != SET_ASIDE)
        return {role: Report(tuple(r for r in self.kernels if r.role == role)) for role in roles}

    def figures(self) -> dict[str, str]:
        rows, pairs = self.kernels, len(self._distinct_pairs())
        inside = sum(row.range_ns[0] <= row.measured_ns <= row.range_ns[1] for row in rows)
        busy = [
            abs(modelled / measured - 1)
            for row in rows
            for measured, modelled in row.busy_ns.values()
            if measured >= _BUSY_ENOUGH * row.measured_ns
        ]
        named = [same for same in map(_same_bottleneck, rows) if same is not None]
        return {
            "timings": str(len(rows)),
            "median error": f"{self.median_error:.1%}",
            "within 20%": f"{sum(abs(row.error) <= 0.2 for row in rows)} of {len(rows)}",
            "worst factor": f"{self.worst_factor:.2f}",
            "inside range_ns": f"{inside} of {len(rows)}",
            "median high over low": f"{median(r.range_ns[1] / r.range_ns[0] for r in rows):.2f}",
            "variants in the right order": f"{pairs - len(self.misordered)} of {pairs}",
            "right bottleneck": f"{sum(named)} of {len(named)}",
            "median error of busy times": f"{median(busy):.1%}" if busy else "",
        }

    def summary_cells(self) -> tuple[list[str], list[list[str]]]:
        columns = {role: part.figures() for role, part in (self._by_role() | {"all": self}).items()}
        rows = [[name, *(column[name] for column in columns.values())] for name in columns["all"]]
        return ["", *columns], rows

    def summary(self) -> list[str]:
        return [
            f"{len(part.kernels)} timings, {role}: median error {part.median_error:.1%}, "
            f"worst {part.worst_factor:.2f} times off"
            for role, part in self._by_role().items()
        ]

    def _card(self) -> Card:
        header = ["target", "measured", "modelled", "range", "error", "role", "kernel"]
        rows = [
            [
                f"{row.target}, LNC 2" if row.lnc == 2 else row.target,
                *map(text.duration, (row.measured_ns, row.modelled_ns)),
                " to ".join(map(text.duration, row.range_ns)),
                f"{row.error:+z.0%}",
                row.role,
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


def _same_bottleneck(row: Row) -> bool | None:
    """Among the published engines. None unless there are two, and one is busy half the time."""
    busy = list(row.busy_ns.values())
    if len(busy) < 2 or max(busy)[0] < row.measured_ns / 2:
        return None
    return max(busy, key=lambda ns: ns[0]) == max(busy, key=lambda ns: ns[1])


# The modelled side of each published timing, in their order. tools/latency_docs.py writes it.
STORED = Path(__file__).with_name("modelled.jsonl")


def validate(*, outside: str | os.PathLike[str] | None = None) -> Report:
    """The model's times for other people's kernels, beside those that they measured.

    The modelled times are the stored ones. With `outside` they are worked out afresh, by importing
    and running the kernels from their repositories' checkouts in that folder.
    """
    if outside is None:
        stored = zip(published(), map(json.loads, STORED.read_text().splitlines()), strict=True)
        return Report(tuple(_row(point, **times) for point, times in stored), is_stored=True)
    folder = users_path(outside)
    reasons = [(point, point.unavailable(folder)) for point in published()]
    missing = tuple(dict.fromkeys(reason for _, reason in reasons if reason))
    points = [point for point, reason in reasons if not reason]
    if not points:
        raise ValueError("\n".join([f"no published kernel can be run from {folder}:", *missing]))
    timelines = ((point, schedule(point.trace(folder))) for point in points)
    return Report(tuple(_row(p, t.total_ns, t.range_ns, t.busy_ns) for p, t in timelines), missing)


def _row(
    point: Published, total_ns: float, range_ns: tuple[float, float], busy_ns: dict[str, float]
) -> Row:
    busy = {engine: (ns, busy_ns[engine]) for engine, ns in point.busy_ns.items()}
    about = point.name, point.family, point.target, point.measured_ns, total_ns
    low, high = range_ns
    return Row(*about, point.role, point.source.times, point.problem, point.lnc, (low, high), busy)
