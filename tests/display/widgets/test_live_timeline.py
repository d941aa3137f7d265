import re

import numpy as np
import pytest

import workbench as wb
from tests.analysis.timing.small import stream, streamed
from tests.standins.profiles import profile_like


def live(picture):
    return picture.make_live()


def point(widget, lane, ns, event="mousemove", **more):
    """Send a mouse event at a time in a lane, in an image that has shrunk, and return the card."""
    axes = widget.picture.axes[0]
    height = [label.get_text() for label in axes.get_yticklabels()].index(lane)
    x, y = axes.transData.transform((ns / 1000, height)) / widget.picture.bbox.size
    size = {"boundingRectWidth": 400, "boundingRectHeight": 200}
    place = {"relativeX": 400 * x, "relativeY": 200 * (1 - y)}
    widget.handle({"type": event, "buttons": int(event == "mousemove"), **size, **place, **more})
    return " ".join(re.sub("<[^>]*>", " ", widget.readout.value).split())


def test_pointing_at_a_bar_gives_its_instruction_its_line_and_what_it_waited_for():
    timeline = streamed(512, 512)
    square = next(at for at, step in enumerate(timeline.trace) if step.engine == "vector")
    middle = (timeline.start_ns[square] + timeline.end_ns[square]) / 2
    said = point(live(wb.plot.timeline(timeline)), "Vector", middle)
    instruction = timeline.trace[square]
    assert said.startswith(f"instruction {square}: {instruction.op}")
    assert f"small.py:{instruction.line} nisa.{instruction.op}(" in said
    assert f"needs data from DMA: instruction {square - 1}" in said


def test_zooming_keeps_its_place_and_panning_stays_inside_the_run():
    timeline = streamed(4096, 256)
    widget = live(wb.plot.timeline(timeline))
    axes = widget.picture.axes[0]
    total_us = axes.get_xlim()[1]
    point(widget, "DMA", 500 * total_us, "dblclick")
    assert axes.get_xlim() == pytest.approx((total_us / 3, total_us * 2 / 3), rel=0.01)
    for _ in range(3):
        start, end = np.multiply(axes.get_xlim(), 1000)
        point(widget, "DMA", end - 200, "mousedown")
        point(widget, "DMA", start + 200)
    assert axes.get_xlim() == pytest.approx((total_us * 2 / 3, total_us), rel=0.01)
    widget.buttons["Whole run"].click()
    assert axes.get_xlim() == pytest.approx((0, total_us))


def test_a_quick_drag_ends_where_the_button_is_released():
    widget = live(wb.plot.timeline(streamed(4096, 256)))
    widget.buttons["Zoom in"].click()
    axes = widget.picture.axes[0]
    start, end = axes.get_xlim()
    half = (end - start) / 2
    point(widget, "DMA", 1000 * (start + 1.5 * half), "mousedown")
    point(widget, "DMA", 1000 * (start + 0.5 * half), "mouseup")
    assert axes.get_xlim() == pytest.approx((start + half, end + half), rel=0.01)


@pytest.fixture
def profiled(tmp_path):
    run = wb.run(stream, np.ones((128, 1024), np.float32), 512)
    return run, profile_like(run, tmp_path, slower=2.0)


def test_each_engine_s_measured_lane_lies_under_its_modelled_one(profiled):
    run, profile = profiled
    picture = wb.plot.timeline(run, profile=profile)
    lanes = [label.get_text() for label in picture.axes[0].get_yticklabels()]
    assert lanes[lanes.index("Vector, modelled") + 1] == "Vector, measured"
    square = next(step for step in profile.instructions if step.engine == "vector")
    lead_in_ns = profile.total_ns - max(step.end_ns for step in profile.instructions)
    said = point(live(picture), "Vector, measured", lead_in_ns + square.start_ns + 100)
    assert said.startswith(square.opcode)
    assert f"small.py:{square.line} nisa." in said


def test_a_line_s_measured_cost_lies_under_its_modelled_one(profiled):
    run, profile = profiled
    axes = wb.plot.cost_by_line(run, profile=profile).axes[0]
    line = next(step.line for step in run.trace if step.engine == "vector")
    row = next(n for n, t in enumerate(axes.get_yticklabels()) if t.get_text().endswith(f":{line}"))
    bars = [bar for bar in axes.patches if bar.get_width() and round(bar.get_center()[1]) == row]
    modelled, measured = bars
    assert measured.get_hatch() and not modelled.get_hatch()
    assert measured.get_width() == pytest.approx(2 * modelled.get_width(), rel=0.01)
    with pytest.raises(TypeError, match="load_profile"):
        wb.plot.cost_by_line(run, profile="a/folder")


def test_the_wheel_zooms_only_from_a_click_until_the_pointer_leaves():
    widget = live(wb.plot.timeline(streamed(4096, 256)))
    whole = widget.picture.axes[0].get_xlim()[1]
    assert "wheel" not in widget.pointer.watched_events
    point(widget, "DMA", 500 * whole, "mousedown")
    assert "wheel" in widget.pointer.watched_events
    point(widget, "DMA", 500 * whole, "wheel", deltaY=-100)
    assert np.ptp(widget.picture.axes[0].get_xlim()) == pytest.approx(whole / 1.5)
    point(widget, "DMA", 0, "mouseleave")
    assert "wheel" not in widget.pointer.watched_events


def test_a_move_after_a_lost_release_does_not_pan():
    widget = live(wb.plot.timeline(streamed(4096, 256)))
    widget.buttons["Zoom in"].click()
    start, end = widget.picture.axes[0].get_xlim()
    point(widget, "DMA", 1000 * end - 200, "mousedown")
    point(widget, "DMA", 1000 * start + 200, buttons=0)
    assert widget.picture.axes[0].get_xlim() == (start, end)
