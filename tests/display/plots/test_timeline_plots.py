import numpy as np
import pytest

import workbench as wb
from tests.analysis.timing.small import stream, streamed, tile
from workbench.core.text import duration
from workbench.runners.run import Measurement

import nki.isa as nisa

PICTURES = ["timeline", "occupancy", "roofline", "cost_by_line", "cost_by_stage"]


def texts(picture):
    return [artist.get_text() for artist in picture.findobj(lambda a: hasattr(a, "get_text"))]


def awkward():
    nisa.memset(tile(), 0.0, name=r"$\bad$<b>#1")


@pytest.mark.parametrize("name", PICTURES)
def test_pictures_draw_any_text_and_an_empty_kernel(name):
    for timeline in (wb.estimate(awkward), wb.estimate(lambda: None)):
        picture = getattr(wb.plot, name)(timeline)
        picture.draw_without_rendering()
        assert any("modelled" in text for text in texts(picture))


def test_the_card_escapes_text():
    card = wb.estimate(awkward)._repr_html_()
    assert "&lt;b&gt;" in card
    assert "us modelled" in card


def test_a_timeline_has_a_lane_for_each_engine_and_core_and_names_its_stages():
    picture = wb.plot.timeline(streamed(1024, 512, lnc=2))
    assert {"core 0 Vector", "core 1 DMA", "load", "square", "store"} <= set(texts(picture))


def test_a_long_timeline_draws_few_shapes_and_a_zoom_draws_bars():
    timeline = streamed(2000, 1)
    whole = wb.plot.timeline(timeline).axes[0]
    assert sum(len(shapes.get_paths()) for shapes in whole.collections) < 12
    zoomed = wb.plot.timeline(timeline, 1e6, 1.02e6).axes[0]
    assert sum(len(shapes.get_paths()) for shapes in zoomed.collections) > 12


def test_a_measured_time_is_shown_beside_the_modelled_one():
    run = wb.run(stream, np.ones((128, 512), np.float32), 512)
    run.measured = Measurement(50_000.0, 1e9, 1e6)
    for picture in (wb.plot.timeline(run), wb.plot.timelines(streamed(512, 512), run)):
        assert "50 us measured" in texts(picture)
        assert picture.axes[-1].get_xlim()[1] > 50
    assert "other elements, measured" in texts(wb.plot.roofline(run))


def test_pictures_give_the_range_and_a_timeline_the_floor():
    timeline = streamed(512, 512)
    likely = "likely range {} to {}".format(*map(duration, timeline.range_ns))
    for name in PICTURES:
        assert likely in " ".join(texts(getattr(wb.plot, name)(timeline)))
    assert f"floor {duration(timeline.floor_ns)}" in texts(wb.plot.timeline(timeline))


def test_a_call_that_spans_lines_is_labelled_with_its_arguments():
    labels = texts(wb.plot.cost_by_line(wb.estimate(wb.random.bits, 4096, method="limbs11")))
    assert any(label.startswith("nisa.scalar_tensor_tensor(dst=") for label in labels)


def test_bad_arguments():
    timeline = streamed(512, 512)
    with pytest.raises(ValueError, match="start_ns < end_ns"):
        wb.plot.timeline(timeline, 5, 5)
    with pytest.raises(ValueError, match="rank"):
        wb.plot.occupancy(timeline, rank=1)
    with pytest.raises(TypeError, match="report"):
        wb.plot.validation(timeline)


def test_a_second_run_is_sent_to_the_picture_of_two():
    timeline = wb.estimate(lambda: None)
    with pytest.raises(TypeError, match="timelines"):
        wb.plot.timeline(timeline, timeline)
