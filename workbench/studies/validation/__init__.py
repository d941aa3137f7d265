"""The latency model against times that others measured on devices and published."""

from __future__ import annotations

import json
import os
from pathlib import Path

from workbench.analysis.timing import schedule
from workbench.core.process.files import users_path
from workbench.studies.validation.report import Report, Row
from workbench.studies.validation.timings import Published, published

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
