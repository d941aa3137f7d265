"""Pictures of where a kernel's time goes. Each takes a run, or a timeline from `wb.estimate`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
from matplotlib.collections import PolyCollection
from matplotlib.patches import Patch, StepPatch

from workbench.analysis.profiles import Profile
from workbench.analysis.timing import Timeline
from workbench.analysis.timing.tasks import DISPLAY_NAMES, LANES
from workbench.analysis.timing.timeline import timeline_of
from workbench.analysis.timing.views.lanes import busy_between, used_lanes
from workbench.core import text
from workbench.core.arguments import integer
from workbench.core.text import duration
from workbench.core.trace import ON_CHIP
from workbench.display.plots.style import (
    BLUE,
    GREEN,
    GREY,
    LANE_COLOURS,
    PALETTE,
    RED,
    Picture,
    figure,
    literal,
    log_axes,
)


class Timings(NamedTuple):
    timeline: Timeline
    profile: Profile | None
    measured_ns: float | None

    @property
    def heading(self) -> str:
        measured = "" if self.measured_ns is None else f", {duration(self.measured_ns)} measured"
        return f"{self.timeline._title()}: {duration(self.timeline.total_ns)} modelled{measured}"

    @property
    def heading_with_range(self) -> str:
        low, high = map(duration, self.timeline.range_ns)
        return f"{self.heading}\nlikely range {low} to {high}"

    @property
    def lead_in_ns(self) -> float:
        """A profile's times count from its first instruction. This makes them end at its total."""
        return max((self.measured_ns or 0.0) - self._profiled_ns, 0.0)

    @property
    def extent_ns(self) -> float:
        """The length of a time axis that shows it all."""
        return 1.02 * max(self.timeline.range_ns[1], self.measured_ns or 0.0, self._profiled_ns, 1)

    @property
    def _profiled_ns(self) -> float:
        return max((i.end_ns for i in self.profile.instructions), default=0) if self.profile else 0


def timings_of(run: Any, profile: Profile | None = None) -> Timings:
    """`run` may be a timeline. `profile` takes the place of the run's own measurement."""
    if profile is not None:
        if not isinstance(profile, Profile):
            raise TypeError(f"profile must come from wb.load_profile, not be {profile!r:.60}")
        return Timings(timeline_of(run), profile, profile.total_ns)
    measured = getattr(run, "measured", None)
    return Timings(timeline_of(run), measured and measured.profile, measured and measured.device_ns)


COLUMNS = 600
BAR_HEIGHT = 0.8

_MEASURED_COLOUR = "#404040"
_MARKS_HEIGHT = 0.5  # in rows
_OTHER = "other"
_STAGE_PALETTE = [colour for colour in PALETTE if colour != GREY]
_MOST_BARS = 250
_POINTER_COLUMNS = 3  # how far from a thin bar the pointer may be

Window = tuple[float, float]


class Row(NamedTuple):
    """One engine of one core. The arrays have an entry for each bar."""

    label: str
    core: int
    lane: str
    measured: bool
    items: np.ndarray  # nodes of the schedule, or positions in the profile's instructions
    starts: np.ndarray
    ends: np.ndarray


def rows_of(timings: Timings, rank: int) -> list[Row]:
    """With a profile, each engine's measured row lies under its modelled one."""
    timeline, measured = timings.timeline, timings.profile.instructions if timings.profile else ()
    schedule, suffix = timeline._schedule, ", modelled" if measured else ""
    rows = [
        Row(label + suffix, core, name, False, nodes, schedule.starts[nodes], schedule.ends[nodes])
        for name, core, label, nodes in used_lanes(schedule, rank)
    ]
    members: dict[tuple[int, str], list[int]] = {}
    for position, instruction in enumerate(measured):
        members.setdefault((instruction.core, instruction.engine), []).append(position)
    several_cores = timeline.trace.lnc > 1 or len({core for core, _ in members}) > 1
    for (core, engine), own in members.items():
        label = f"core {core} " * several_cores + f"{DISPLAY_NAMES.get(engine, engine)}, measured"
        times = np.array([(measured[at].start_ns, measured[at].end_ns) for at in own], float).T
        rows.append(Row(label, core, engine, True, np.array(own), *(times + timings.lead_in_ns)))
    order = {lane: number for number, lane in enumerate(LANES)}
    return sorted(rows, key=lambda row: (row.core, order.get(row.lane, len(order)), row.measured))


def stage_colours(*timelines: Timeline) -> dict[str, str]:
    """A colour for each of the costliest stages, in program order. Empty if none is named."""
    named = dict.fromkeys(i.stage for timeline in timelines for i in timeline.trace)
    if not any(named):
        return {}
    costs = Counter[str]()
    for timeline in timelines:
        costs.update({c.label: round(c.busy_ns) for c in timeline.by_stage if c.label in named})
    costliest = dict(costs.most_common(len(_STAGE_PALETTE)))
    colours = dict(zip((s for s in named if s in costliest), _STAGE_PALETTE, strict=False))
    return colours if len(colours) == len(named) else colours | {_OTHER: GREY}


def add_legend(picture: Picture, colours: dict[str, str]) -> None:
    if colours:
        patches = [Patch(color=colour) for colour in colours.values()]
        labels = [literal(stage[:24]) for stage in colours]
        columns = len(labels) if sum(map(len, labels)) < 60 else 4
        style = {"frameon": False, "fontsize": "small", "columnspacing": 1.2}
        picture.legend(patches, labels, loc="outside lower center", ncols=columns, **style)


class Lanes:
    """Rows on a time axis. They are painted anew for each window, at the detail that it allows."""

    def __init__(
        self, axes: Any, timings: Timings, rows: list[Row], window: Window, colours: dict[str, str]
    ) -> None:
        self.axes, self.timings, self.rows = axes, timings, rows
        timeline, profile, _ = timings
        unit, self.ns_per_unit = text.unit_for(window[1])
        self._colours = list(colours.values())
        numbers = {stage: number for number, stage in enumerate(colours)}
        stages = [numbers.get(i.stage, numbers.get(_OTHER, 0)) for i in timeline.trace]
        self._stages = np.array(stages, int)[timeline._schedule.positions]
        self._painted: list[Any] = []
        axes.axvspan(0, timeline.launch_ns / self.ns_per_unit, color=GREY, alpha=0.12, lw=0)
        axes.set_yticks(range(len(rows)), [literal(row.label) for row in rows])
        axes.set_xlim(np.divide(window, self.ns_per_unit))
        axes.set_ylim(max(len(rows), 1) - 0.5, -0.5 - _MARKS_HEIGHT)
        axes.set_xlabel(f"{'time' if profile else 'modelled time'} ({unit})")
        axes.ticklabel_format(axis="x", useOffset=False)
        axes.grid(False, axis="y")
        self._mark_totals()
        self.paint()

    @property
    def window(self) -> Window:
        start, end = self.axes.get_xlim()
        return start * self.ns_per_unit, end * self.ns_per_unit

    def paint(self) -> None:
        while self._painted:
            self._painted.pop().remove()
        start, end = self.window
        for height, row in enumerate(self.rows):
            shown = np.flatnonzero((row.ends > start) & (row.starts < end))
            if row.measured or not self._colours:
                groups = [(_MEASURED_COLOUR if row.measured else LANE_COLOURS[row.lane], shown)]
            else:
                stages = self._stages[row.items[shown]]
                groups = [(c, shown[stages == n]) for n, c in enumerate(self._colours)]
            spans = [(c, row.starts[own], row.ends[own]) for c, own in groups if own.size]
            (self._bars if len(shown) <= _MOST_BARS else self._density)(spans, height)

    def bar_at(self, x: float, y: float) -> tuple[int, int] | None:
        """The row and the bar at a point of the axes. Of overlapping bars, the last to start."""
        height, moment = round(y), x * self.ns_per_unit
        if not 0 <= height < len(self.rows) or not self.rows[height].items.size:
            return None
        row = self.rows[height]
        distances = np.maximum(np.maximum(row.starts - moment, moment - row.ends), 0)
        if distances.min() > _POINTER_COLUMNS * self._column_ns:
            return None
        nearest = np.flatnonzero(distances == distances.min())
        return height, int(nearest[np.argmax(row.starts[nearest])])

    @property
    def _column_ns(self) -> float:
        start, end = self.window
        return (end - start) / COLUMNS

    def _bars(self, spans: list[tuple[str, np.ndarray, np.ndarray]], height: int) -> None:
        for colour, starts, ends in spans:
            ends = np.maximum(ends, starts + self._column_ns)
            across = np.column_stack([starts, starts, ends, ends]) / self.ns_per_unit
            down = height + BAR_HEIGHT / 2 * np.array([-1, 1, 1, -1])
            # An outline parts neighbours, but would hide a narrow bar.
            outlines = np.where(ends - starts > 3 * self._column_ns, 0.5, 0.0).tolist()
            corners = list(np.dstack(np.broadcast_arrays(across, down)))
            bars = PolyCollection(corners, facecolor=colour, edgecolor="white", linewidths=outlines)
            self._painted.append(self.axes.add_collection(bars, autolim=False))

    def _density(self, spans: list[tuple[str, np.ndarray, np.ndarray]], height: int) -> None:
        edges = np.linspace(*self.window, COLUMNS + 1)
        floor = base = np.full(COLUMNS, height + BAR_HEIGHT / 2)
        for colour, starts, ends in spans:
            top = floor - BAR_HEIGHT * busy_between(starts, ends, edges)
            top = np.maximum(top, base - BAR_HEIGHT)  # DMAs of different stages can overlap
            style: dict[str, Any] = {"baseline": floor, "facecolor": colour, "linewidth": 0}
            shape = StepPatch(top, edges / self.ns_per_unit, fill=True, **style)
            self._painted.append(self.axes.add_artist(shape))
            floor = top

    def _mark_totals(self) -> None:
        """Above the lanes: the range in which the kernel is likely to end, its floor, and so on."""
        timeline, _, measured_ns = self.timings
        low, high = timeline.range_ns
        above, unit = -0.5 - _MARKS_HEIGHT / 2, self.ns_per_unit
        spread = np.maximum([[timeline.total_ns - low], [high - timeline.total_ns]], 0) / unit
        style = {"color": "black", "ms": 4, "lw": 1, "capsize": 3}
        likely = self.axes.errorbar(timeline.total_ns / unit, above, None, spread, "o", **style)
        (floor,) = self.axes.plot(timeline.floor_ns / unit, above, ">", color=GREY, ms=5)
        self.axes.text(0, above, " launch", color=GREY, size=9, va="center", clip_on=True)
        marks = {
            f"floor {text.duration(timeline.floor_ns)}": floor,
            f"likely range {text.duration(low)} to {text.duration(high)}": likely,
        }
        if measured_ns is not None:
            line = self.axes.axvline(measured_ns / unit, color=RED, ls="--")
            marks[f"{text.duration(measured_ns)} measured"] = line
        place = {"loc": (0, 1.01), "borderpad": 0}
        self.axes.legend(marks.values(), marks, ncols=3, fontsize=9, frameon=False, **place)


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
    _stack(axes, heights - (0.2 if both else 0), modelled, scale, height=0.38 if both else 0.8)
    _stack(axes, heights + 0.2, measured, scale, height=0.38, **_MEASURED)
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
