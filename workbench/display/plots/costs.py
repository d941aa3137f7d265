"""Bars of the engines' busy time, by source line or by stage."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
from matplotlib.patches import Patch

from workbench.analysis.profiles import Profile
from workbench.analysis.timing.tasks import DISPLAY_NAMES, LANES
from workbench.core import text
from workbench.core.arguments import integer
from workbench.display.plots.lanes import LANE_COLOURS
from workbench.display.plots.style import Picture, figure, literal
from workbench.display.plots.timings import Timings, timings_of

_MEASURED = {"hatch": "////", "edgecolor": "white", "linewidth": 0}


class _Row(NamedTuple):
    """Times are by lane."""

    name: str
    source: str
    modelled_ns: Mapping[str, float]
    measured_ns: Mapping[str, float] = {}


def cost_by_line(run: Any, top: int = 12, profile: Profile | None = None) -> Picture:
    """The source lines that keep the engines busiest.

    With `profile`, or the profile of a run on a device, each has its measured time beneath.
    """
    timings = timings_of(run, profile)
    rows = {(c.file, c.line): _Row(c.label, c.source, c.by_lane) for c in timings.timeline.by_line}
    if not timings.profile or not timings.profile.by_line:
        return _draw(timings, "line", list(rows.values()), top)
    measured: dict[tuple[str, int], Counter[str]] = {}
    for line in timings.profile.by_line:
        measured.setdefault((PurePath(line.file).name, line.line), Counter()).update(line.by_engine)
    paired = [
        rows.get((pair.file, pair.line), _Row(pair.label, "", {}))._replace(
            measured_ns=measured[PurePath(pair.file).name, pair.line] if pair.measured_ns else {}
        )
        for pair in timings.profile.beside(timings.timeline).lines
    ]
    return _draw(timings, "line", paired, top)


def cost_by_stage(run: Any, top: int = 12) -> Picture:
    """The stages that keep the engines busiest."""
    timings = timings_of(run)
    rows = [_Row(cost.label, "", cost.by_lane) for cost in timings.timeline.by_stage]
    return _draw(timings, "stage", rows, top)


def _draw(timings: Timings, kind: str, rows: Sequence[_Row], top: int) -> Picture:
    rows = rows[: integer("top", top, 1)]
    both = any(row.measured_ns for row in rows)
    leader = f": {rows[0].name} costs most" if rows else ""
    description = f"cost by {kind} of {timings.timeline._title()}{leader}"
    picture, axes = figure(description, size=(9.0, 1.6 + (0.45 if both else 0.3) * len(rows)))
    modelled, measured = [row.modelled_ns for row in rows], [row.measured_ns for row in rows]
    unit, scale = text.unit_for(max((sum(ns.values()) for ns in modelled + measured), default=0))
    heights = np.arange(len(rows))
    if both:
        _stack(axes, heights - 0.2, modelled, scale, height=0.38)
        _stack(axes, heights + 0.2, measured, scale, height=0.38, **_MEASURED)
    else:
        _stack(axes, heights, modelled, scale)
    axes.set_yticks(heights, [literal(_label(row)) for row in rows], fontsize="small")
    axes.invert_yaxis()
    axes.grid(False, axis="y")
    axes.set_xlabel(f"{'' if both else 'modelled '}busy time, summed over cores ({unit})")
    picture.suptitle(literal(timings.heading_with_range), size=11)
    used = [lane for lane in LANES if any(ns.get(lane) for ns in modelled + measured)]
    legend = [Patch(color=LANE_COLOURS[lane], label=DISPLAY_NAMES[lane]) for lane in used]
    if both:
        legend.append(Patch(fill=False, hatch="////", label="measured, under modelled"))
    if legend:
        picture.legend(handles=legend, loc="outside lower center", ncols=8, frameon=False)
    return picture


def _label(row: _Row) -> str:
    return f"{_cut(row.source, 52)}  {row.name[-30:]}" if row.source else _cut(row.name, 44)


def _cut(label: str, length: int) -> str:
    return label if len(label) <= length else label[: length - 3] + "..."


def _stack(
    axes: Any, heights: np.ndarray, times: list[Mapping[str, float]], scale: float, **style: Any
) -> None:
    left = np.zeros(len(times))
    for lane in LANES:
        widths = np.array([ns.get(lane, 0.0) for ns in times]) / scale
        if widths.any():
            axes.barh(heights, widths, left=left, color=LANE_COLOURS[lane], **style)
            left += widths
