"""Timelines that zoom, pan and say what a bar is, in JupyterLab. Elsewhere they are pictures."""

from __future__ import annotations

import base64
import warnings
from functools import partial
from typing import Any
from unittest import mock

import ipywidgets
import numpy as np
from matplotlib.patches import Rectangle

from workbench.analysis.timing.views.waits import cause_of
from workbench.core.showable import Card, quiet
from workbench.display.cards import html
from workbench.display.instruction_cards import measured_bar, modelled_bar
from workbench.display.plots.lanes import BAR_HEIGHT, Lanes
from workbench.display.plots.style import Picture
from workbench.display.plots.timeline import draw_timeline, draw_timelines
from workbench.display.widgets.explorer import FULL_WIDTH, WRAPPING, button, picture_widget
from workbench.display.widgets.saved_pictures import Bundle, with_still

_HINT = Card(
    "Point at a bar to see its instruction, its source line and what it waited for",
    quiet("Drag to pan. Double-click to zoom, or click and turn the wheel. The corner resizes."),
)
_WHEEL_STEP = 1.3
_BUTTON_STEP = 3.0
_NARROWEST_NS = 10.0


def timeline(
    run: Any, start_ns: float = 0.0, end_ns: float | None = None, rank: int = 0, profile: Any = None
) -> Picture:
    """A lane for each engine of one rank, coloured by stage. `start_ns` and `end_ns` zoom in.

    Where instructions are too many to tell apart, a lane's height shows how busy it is. Measured
    lanes come from `profile`, else from the profile of a run on a device.
    """
    return _zoomable(*draw_timeline(run, start_ns, end_ns, rank, profile))


def timelines(first: Any, second: Any, labels: tuple[str, str] = ("first", "second")) -> Picture:
    """Two runs on one time axis. The text form is `first.timeline.compare(second)`."""
    return _zoomable(*draw_timelines(first, second, labels))


def _zoomable(picture: Picture, panels: list[Lanes]) -> Picture:
    picture.make_live = partial(LiveTimeline, picture, panels)
    return picture


def _canvas_for(picture: Picture) -> Any:
    # Importing ipympl would make it the backend of the user's own pyplot figures too.
    with mock.patch("matplotlib.use"):
        from ipympl.backend_nbagg import Canvas, FigureManager

    canvas = Canvas(picture)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # ipympl's own
        manager = FigureManager(canvas, 0)
    # matplotlib's own shortcuts, such as "k" for a logarithmic axis.
    canvas.mpl_disconnect(manager.key_press_handler_id)
    canvas.mpl_disconnect(manager.button_press_handler_id)
    canvas.header_visible = canvas.footer_visible = canvas.toolbar_visible = False
    return canvas


class LiveTimeline(ipywidgets.VBox):
    """Shows a still image until the browser's canvas answers, which waits for running cells."""

    def __init__(self, picture: Picture, panels: list[Lanes], png: bytes) -> None:
        self._panels = panels
        whole_ns = max(panels[0].window[1], *(panel.timings.extent_ns for panel in panels))
        self._whole = whole_ns / panels[0].ns_per_unit
        self._pointed: tuple[Lanes, int, int] | None = None
        self._marks: list[Any] = []
        self._grip: float | None = None  # the time under the pointer during a drag
        layout: Any = picture.get_layout_engine()
        picture.set_layout_engine("none")  # the still has placed everything, and it is slow
        self.canvas = _canvas_for(picture)
        self.readout = ipywidgets.HTML(html(_HINT), layout={**FULL_WIDTH, "min_height": "122px"})
        zooms = {"Zoom in": _BUTTON_STEP, "Zoom out": 1 / _BUTTON_STEP, "Whole run": 1e-12}
        self.buttons = {label: button(label, partial(self.zoom, by)) for label, by in zooms.items()}
        self._still = picture_widget(png)
        row = ipywidgets.HBox(list(self.buttons.values()), layout=WRAPPING)
        self._live = ipywidgets.VBox(
            [self.canvas, row, self.readout], layout={**FULL_WIDTH, "display": "none"}
        )
        super().__init__([self._still, self._live], layout=FULL_WIDTH)
        self.canvas.on_msg(self._come_alive)
        self._handlers = {
            "button_press_event": self._pressed,
            "button_release_event": self._released,
            "motion_notify_event": self._moved,
            "scroll_event": self._scrolled,
            "figure_leave_event": self._left,
            "resize_event": lambda _: layout and layout.execute(picture),
        }
        for name in self._handlers:
            self.canvas.mpl_connect(name, self._handle)

    def _repr_mimebundle_(self, **kwargs: Any) -> Bundle:
        png = base64.b64encode(self._still.value).decode()
        still = {"text/plain": repr(self.canvas.figure), "image/png": png}
        return with_still(super()._repr_mimebundle_(**kwargs), still)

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
        self.canvas.draw_idle()

    def _come_alive(self, _: Any, message: dict[str, Any], __: Any) -> None:
        if message["type"] == "draw":
            self._still.layout.display, self._live.layout.display = "none", None

    def _handle(self, event: Any) -> None:
        if event.canvas is self.canvas:  # a picture that is shown twice has two
            self._handlers[event.name](event)

    def _pressed(self, event: Any) -> None:
        self.canvas.capture_scroll = True  # not before, or the page could not scroll past
        if event.inaxes and event.dblclick:
            self.zoom(_BUTTON_STEP, event.xdata)
        elif event.inaxes:
            self._grip = event.xdata

    def _released(self, event: Any) -> None:
        if self._grip is not None:
            self._moved(event)  # the browser throttles moves, so the last one can still be due
        self._grip = None

    def _left(self, _: Any) -> None:
        self._grip, self.canvas.capture_scroll = None, False

    def _scrolled(self, event: Any) -> None:
        if event.inaxes and self.canvas.capture_scroll:
            self.zoom(_WHEEL_STEP ** np.sign(event.step), event.xdata)

    def _moved(self, event: Any) -> None:
        panel = next((panel for panel in self._panels if panel.axes is event.inaxes), None)
        if panel and self._grip is not None:
            start, end = panel.axes.get_xlim()
            self._look_at(start + self._grip - event.xdata, end - start)
        elif panel and (bar := panel.bar_at(event.xdata, event.ydata)):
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
        self.canvas.draw_idle()

    def _outline(self, panel: Lanes, height: int, bar: int, style: str) -> None:
        row = panel.rows[height]
        start, end = row.starts[bar] / panel.ns_per_unit, row.ends[bar] / panel.ns_per_unit
        corner = start, height - BAR_HEIGHT / 2
        mark = Rectangle(corner, end - start, BAR_HEIGHT, fill=False, ls=style, lw=1.5, zorder=3)
        self._marks.append(panel.axes.add_artist(mark))
