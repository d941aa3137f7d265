"""Pictures of where a kernel's time goes. Each takes a run, or a timeline from `wb.estimate`."""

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
from workbench.core.trace import ON_CHIP
from workbench.display.plots.lanes import LANE_COLOURS, Timings, timings_of
from workbench.display.plots.style import BLUE, GREEN, RED, Picture, figure, literal, log_axes


def occupancy(run: Any, rank: int = 0) -> Picture:
    """SBUF and PSUM in use over time, against their capacity."""
    timings = timings_of(run)
    modelled = timings.timeline
    rank = integer("rank", rank, 0, modelled.trace.ranks - 1)
    peaks = (f"{s.upper()} peaks at {text.size(modelled.occupancy.peak_bytes(s))}" for s in ON_CHIP)
    description = f"occupancy of {modelled._title()}: {', '.join(peaks)} a partition"
    picture, panels = figure(description, rows=2, size=(7.0, 4.2), sharex=True)
    unit, scale = text.unit_for(modelled.total_ns)
    for usage in modelled.occupancy.memories:
        if usage.rank == rank:
            axes = panels[ON_CHIP.index(usage.space)]
            moments, used = np.r_[0.0, usage.moments_ns], np.r_[0.0, usage.used_bytes]
            axes.step(moments / scale, used / 1024, where="post", label=f"core {usage.core}", lw=1)
            if usage.core == modelled.trace.lnc - 1:
                axes.axhline(usage.capacity_bytes / 1024, color=RED, ls="--", label="capacity")
                axes.set(ylabel=f"{usage.space.upper()}\n(KiB a partition)", ylim=(0, None))
    panels[0].set_title(literal(timings.heading_with_range), loc="left", size=10)
    panels[1].set(xlabel=f"modelled time ({unit})", xlim=(0, modelled.total_ns / scale or 1))
    picture.legend(*panels[0].get_legend_handles_labels(), loc="outside right upper", frameon=False)
    return picture


def roofline(run: Any) -> Picture:
    """Each kind of work against its roof: DMA bandwidth on the left, the engines on the right."""
    modelled, _, measured_ns = timings = timings_of(run)
    roofs = modelled.roofline
    reached = [f"{w.kind} at {w.rate / roofs.limit(w):.0%} of the limit" for w in roofs.works]
    description = f"roofline of {modelled._title()}: {', '.join(reached) or 'no arithmetic'}"
    picture, axes = figure(description, size=(7.0, 4.0))
    ridges = [work.peak_rate / roofs.bytes_per_ns for work in roofs.works]
    known = [*ridges, *(work.per_byte for work in roofs.works if np.isfinite(work.per_byte))]
    low, high = min(known, default=1.0) / 8, max(known, default=1.0) * 8
    for work, ridge, colour in zip(roofs.works, ridges, (BLUE, GREEN), strict=False):
        roof = [low * roofs.bytes_per_ns, work.peak_rate, work.peak_rate]
        axes.plot([low, ridge, high], roof, color=colour, label=f"limit for {work.kind}")
        per_byte = min(work.per_byte, high)
        axes.plot(per_byte, work.rate, "o", color=colour, label=f"{work.kind}, modelled")
        if measured_ns:
            rate = work.amount / measured_ns
            axes.plot(per_byte, rate, "x", color=colour, label=f"{work.kind}, measured")
    log_axes(axes, "work per byte of HBM traffic", "work per ns")
    axes.set_title(literal(timings.heading_with_range), loc="left", size=10)
    if roofs.works:
        picture.legend(loc="outside right upper", frameon=False, fontsize="small")
    return picture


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
    picture, axes = figure(description, size=(7.0, 1.6 + 0.42 * len(rows)))
    modelled, measured = [row.modelled_ns for row in rows], [row.measured_ns for row in rows]
    unit, scale = text.unit_for(max((sum(ns.values()) for ns in modelled + measured), default=0))
    heights = np.arange(len(rows))
    if both:
        _stack(axes, heights - 0.2, modelled, scale, height=0.38)
        _stack(axes, heights + 0.2, measured, scale, height=0.38, **_MEASURED)
    else:
        _stack(axes, heights, modelled, scale)
    axes.set_yticks(heights, [literal(_label(row)) for row in rows], fontsize=9)
    axes.invert_yaxis()
    axes.grid(False, axis="y")
    axes.set_xlabel(f"{'' if both else 'modelled '}busy time, summed over cores ({unit})")
    picture.suptitle(literal(timings.heading_with_range), size=11)
    used = [lane for lane in LANES if any(ns.get(lane) for ns in modelled + measured)]
    legend = [Patch(color=LANE_COLOURS[lane], label=DISPLAY_NAMES[lane]) for lane in used]
    if both:
        legend.append(Patch(fill=False, hatch="////", label="measured, under modelled"))
    if legend:
        picture.legend(handles=legend, loc="outside lower center", ncols=5, frameon=False)
    return picture


def _label(row: _Row) -> str:
    return f"{_cut(row.source, 48)}\n{row.name[-48:]}" if row.source else _cut(row.name, 44)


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
