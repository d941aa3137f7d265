"""Timelines that zoom, pan and say what a bar is, in JupyterLab. Elsewhere they are pictures."""

import base64
from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any

import ipyevents
import ipywidgets
import numpy as np
from matplotlib.patches import Rectangle

from workbench.analysis.timing.views.waits import cause_of
from workbench.core.arguments import integer
from workbench.core.showable import Card, quiet
from workbench.display.cards import html
from workbench.display.instruction_cards import measured_bar, modelled_bar
from workbench.display.plots.style import Picture, figure, literal
from workbench.display.plots.timeline import (
    BAR_HEIGHT,
    Lanes,
    Timings,
    Window,
    add_legend,
    rows_of,
    stage_colours,
    timings_of,
)
from workbench.display.widgets.explorer import FULL_WIDTH, WRAPPING, button, picture_widget
from workbench.display.widgets.saved_pictures import Saveable

_HINT = Card(
    "Point at a bar to see its instruction, its source line and what it waited for",
    quiet("Drag to pan. Double-click to zoom, or click and turn the wheel."),
)
_POINTER_EVENTS = ["mousedown", "mouseup", "mousemove", "mouseleave", "dblclick"]
_MS_BETWEEN_EVENTS = 120  # about as long as a redraw takes
_WHEEL_STEP = 1.5
_BUTTON_STEP = 3.0
_NARROWEST_NS = 10.0


def timeline(
    run: Any, start_ns: float = 0.0, end_ns: float | None = None, rank: int = 0, profile: Any = None
) -> Picture:
    """A lane for each engine of one rank, coloured by stage. `start_ns` and `end_ns` zoom in.

    Where instructions are too many to tell apart, a lane's height shows how busy it is. Measured
    lanes come from `profile`, else from the profile of a run on a device.
    """
    timings = timings_of(run, profile)
    rank = integer("rank", rank, 0, timings.timeline.trace.ranks - 1)
    end_ns = timings.extent_ns if end_ns is None else end_ns
    if not isinstance(start_ns, Real) or not isinstance(end_ns, Real):
        raise TypeError(
            f"start_ns and end_ns must be numbers, not {type(start_ns).__name__} and "
            f"{type(end_ns).__name__}. To draw two runs, use wb.plot.timelines"
        )
    if not 0 <= start_ns < end_ns < np.inf:
        raise ValueError(f"the window needs 0 <= start_ns < end_ns, not {start_ns} to {end_ns}")
    return _panels(f"timeline of {timings.heading}", [timings], [""], (start_ns, end_ns), rank)


def timelines(first: Any, second: Any, labels: tuple[str, str] = ("first", "second")) -> Picture:
    """Two runs on one time axis. The text form is `first.timeline.compare(second)`."""
    if isinstance(labels, str) or len(labels) != 2:
        raise ValueError(f"labels must be a pair of names, not {labels!r}")
    both = [timings_of(first), timings_of(second)]
    description = f"timelines of {both[0].heading} and of {both[1].heading}"
    window = 0.0, max(timings.extent_ns for timings in both)
    return _panels(description, both, [f"{label}: " for label in labels], window, 0)


def _panels(
    description: str, all_timings: list[Timings], labels: list[str], window: Window, rank: int
) -> Picture:
    rows = [rows_of(timings, rank) for timings in all_timings]
    heights = [max(len(own), 1) for own in rows]
    size = 7.0, 0.9 + 0.85 * len(all_timings) + 0.32 * sum(heights)
    picture, grid = figure(
        description, len(all_timings), size=size, sharex=True, squeeze=False, height_ratios=heights
    )
    picture.set_layout_engine("constrained", w_pad=0.18)  # for a last tick label after a zoom
    colours = stage_colours(*(timings.timeline for timings in all_timings))
    panels = []
    for axes, timings, own, label in zip(grid.flat, all_timings, rows, labels, strict=True):
        panels.append(Lanes(axes, timings, own, window, colours))
        axes.set_title(literal(label + timings.heading), loc="left", size=11, pad=18)
        axes.label_outer()
    add_legend(picture, colours)
    picture.make_live = partial(LiveTimeline, picture, panels)
    return picture


class LiveTimeline(Saveable):
    """An image, which shrinks to its column, and is drawn anew as the pointer asks."""

    def __init__(
        self,
        picture: Picture,
        panels: list[Lanes],
        image: ipywidgets.Image | None = None,
        on_redraw: Callable[[], None] | None = None,
    ) -> None:
        self.picture, self._panels = picture, panels
        self.image = image or picture_widget(picture._repr_png_())
        self._on_redraw = on_redraw or self._update_still
        whole_ns = max(panels[0].window[1], *(panel.timings.extent_ns for panel in panels))
        self._whole = whole_ns / panels[0].ns_per_unit
        self._pointed: tuple[Lanes, int, int] | None = None
        self._marks: list[Any] = []
        self._grip: float | None = None  # the time under the pointer during a drag
        picture.set_layout_engine("none")  # the image has placed everything, and it is slow
        self.readout = ipywidgets.HTML(html(_HINT), layout={**FULL_WIDTH, "min_height": "122px"})
        zooms = {"Zoom in": _BUTTON_STEP, "Zoom out": 1 / _BUTTON_STEP, "Whole run": 1e-12}
        self.buttons = {label: button(label, partial(self.zoom, by)) for label, by in zooms.items()}
        row = ipywidgets.HBox(list(self.buttons.values()), layout=WRAPPING)
        self.pointer = ipyevents.Event(
            source=self.image,
            watched_events=_POINTER_EVENTS,
            prevent_default_action=True,
            wait=_MS_BETWEEN_EVENTS,
        )
        self.pointer.on_dom_event(self.handle)
        super().__init__([self.image, row, self.readout], layout=FULL_WIDTH)

    def close(self) -> None:
        """ipywidgets keeps each widget, with all that it refers to, until it is closed."""
        self.pointer.watched_events = []  # the image goes on to show another picture
        for part in (self.pointer, *self.buttons.values(), *self.children[1:]):
            part.close()
        super().close()

    def _still(self) -> dict[str, str]:
        png = base64.b64encode(self.image.value).decode()
        return {"text/plain": repr(self.picture), "image/png": png}

    def zoom(self, factor: float, around: float | None = None) -> None:
        """`around` stays where it is. By default it is the bar pointed at last, else the middle."""
        start, end = self._panels[0].axes.get_xlim()
        if around is None:
            pointed = self._marks[0].get_center()[0] if self._marks else np.nan
            around = pointed if start < pointed < end else (start + end) / 2
        narrowest = _NARROWEST_NS / self._panels[0].ns_per_unit
        width = min(max((end - start) / factor, narrowest), self._whole)
        self._look_at(around - (around - start) / (end - start) * width, width)

    def _look_at(self, start: float, width: float) -> None:
        start = min(max(start, 0.0), self._whole - width)
        for panel in self._panels:
            panel.axes.set_xlim(start, start + width)
            panel.paint()
        self._redraw()

    def _redraw(self) -> None:
        self.image.value = self.picture._repr_png_()
        self._on_redraw()

    def handle(self, event: dict[str, Any]) -> None:
        """`event` is the browser's, whose places are in the image as large as it is shown."""
        across = event["relativeX"] / max(event["boundingRectWidth"], 1)
        down = event["relativeY"] / max(event["boundingRectHeight"], 1)
        place = self.picture.transFigure.transform((across, 1 - down))
        panel = next((p for p in self._panels if p.axes.contains_point(place)), None)
        time, height = (panel or self._panels[0]).axes.transData.inverted().transform(place)
        # The browser drops a release that another event follows closely.
        if event["type"] in ("mousemove", "dblclick") and not event.get("buttons"):
            self._grip = None
        match event["type"]:
            case "mousedown":
                self._grip = time if panel else None
                # Not before a click, or the page could not scroll past.
                self.pointer.watched_events = [*_POINTER_EVENTS, "wheel"]
            case "mouseleave":
                self._grip, self.pointer.watched_events = None, _POINTER_EVENTS
            case "dblclick" if panel:
                self.zoom(_BUTTON_STEP, time)
            case "wheel" if panel:
                self.zoom(_WHEEL_STEP ** -np.sign(event["deltaY"]), time)
            case "mousemove" | "mouseup" if self._grip is not None:
                start, end = self._panels[0].axes.get_xlim()
                self._look_at(start + self._grip - time, end - start)
                self._grip = self._grip if event["buttons"] else None
            case "mousemove" if panel and (bar := panel.bar_at(time, height)):
                self._point_at(panel, *bar)

    def _point_at(self, panel: Lanes, height: int, bar: int) -> None:
        if self._pointed == (panel, height, bar):
            return
        self._pointed = panel, height, bar
        while self._marks:
            self._marks.pop().remove()
        self._outline(panel, height, bar, "-")
        row = panel.rows[height]
        item = int(row.items[bar])
        modelled, profile, _ = panel.timings
        if row.measured and profile:
            measured = profile.instructions[item]
            self.readout.value = measured_bar(measured, panel.timings.lead_in_ns, modelled.trace)
        else:
            self.readout.value = modelled_bar(modelled, item)
            cause = cause_of(modelled._schedule, item)
            for other, lane in enumerate(panel.rows):
                for found in () if lane.measured else np.flatnonzero(lane.items == cause):
                    self._outline(panel, other, int(found), "--")
        self._redraw()

    def _outline(self, panel: Lanes, height: int, bar: int, style: str) -> None:
        row = panel.rows[height]
        start, end = row.starts[bar] / panel.ns_per_unit, row.ends[bar] / panel.ns_per_unit
        corner = start, height - BAR_HEIGHT / 2
        mark = Rectangle(corner, end - start, BAR_HEIGHT, fill=False, ls=style, lw=1.5, zorder=3)
        self._marks.append(panel.axes.add_artist(mark))
