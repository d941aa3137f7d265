import base64
import json
import tomllib
from pathlib import Path
from types import SimpleNamespace

import ipywidgets
import pandas as pd
import pytest
from IPython.core.formatters import DisplayFormatter

import workbench as wb
from tests.analysis.timing.small import streamed
from workbench.display.widgets import saved_pictures


def blank():
    return wb.plot.figure("a <blank>", size=(1, 1))[0]


def pictures(explorer):
    return explorer.children[-1].children


@pytest.mark.parametrize(
    ("error", "said"),
    [
        (KeyboardInterrupt(), "Stopped"),
        (ValueError("too big"), "</span> too big"),
        (OSError(), "OSE"),
    ],
)
def test_a_redraw_that_fails_takes_the_old_picture_away(error, said):
    def draw(size):
        if size == 2:
            raise error
        return blank()

    explorer = wb.plot.explore(draw, size=[1, 2])
    explorer.controls["size"].value = 2
    assert said in explorer.text.value
    assert not pictures(explorer)
    explorer.controls["size"].value = 1
    assert explorer.text.value == ""
    assert pictures(explorer) == (explorer.image,)


def test_several_results_are_all_shown_and_all_saved():
    explorer = wb.plot.explore(lambda: ("a < b", pd.DataFrame({"p": [0.25]}), blank(), blank()))
    assert len(pictures(explorer)) == 2
    still = explorer._repr_mimebundle_()[0]["text/html"]
    assert "a &lt; b" in still
    assert "<td>0.25</td>" in still
    assert still.count('alt="a &lt;blank&gt;"') == 2


def test_timelines_that_were_replaced_are_closed():
    explorer = wb.plot.explore(lambda n: wb.plot.timeline(streamed(512, n)), n=[512, 256])
    (first,) = pictures(explorer)
    explorer.controls["n"].value = 256
    assert first.comm is first.pointer.comm is first.readout.comm is None


class Cell:
    """Holds outputs as a front end does, which replaces those of a display that is updated."""

    def __init__(self, monkeypatch, value):
        self.outputs = []
        shell = SimpleNamespace(display_pub=self)
        monkeypatch.setattr(saved_pictures, "get_ipython", lambda: shell)
        self.publish(*DisplayFormatter().format(value))

    def publish(self, data, metadata, transient=None, update=False):
        if not update:
            self.outputs.append({"id": transient})
        for output in self.outputs:
            if output["id"] == transient:
                output.update(data=data, metadata=metadata)

    def saved(self, **metadata):
        notebook = json.loads(json.dumps({"cells": [vars(self)], "metadata": metadata}))
        saved_pictures.keep_stills(notebook)
        (output,) = notebook["cells"][0]["outputs"]
        return output["data"]


def test_only_our_widgets_become_stills_whatever_state_was_saved_before(monkeypatch):
    assert set(Cell(monkeypatch, wb.plot.explore(blank)).saved(widgets={})) == {
        "text/plain",
        "text/html",
    }
    assert saved_pictures.WIDGET_VIEW in Cell(monkeypatch, ipywidgets.IntSlider()).saved()


def test_a_still_is_what_was_on_screen_with_its_settings(monkeypatch):
    secret = ipywidgets.Password("hidden")
    explorer = wb.plot.explore(
        lambda n, key: f"{n * n}!", n=[("<two>", 2), ("ten", 10)], key=secret
    )
    cell = Cell(monkeypatch, explorer)
    assert cell.saved()["text/plain"].endswith(": n = <two>\n4!")
    assert "n = &lt;two&gt;" in cell.saved()["text/html"]
    explorer.controls["n"].value = 10
    assert cell.saved()["text/plain"].endswith(": n = ten\n100!")
    assert "100!" in cell.saved()["text/html"]
    assert "hidden" not in str(cell.outputs)


def test_a_timeline_is_saved_as_it_was_zoomed(monkeypatch):
    explorer = wb.plot.explore(lambda: wb.plot.timeline(streamed(512, 512)))
    alone = wb.plot.timeline(streamed(512, 512)).make_live()
    for shown, timeline in ((explorer, pictures(explorer)[0]), (alone, alone)):
        cell, whole = Cell(monkeypatch, shown), timeline.image.value
        timeline.zoom(3)
        assert timeline.image.value != whole
        assert base64.b64encode(timeline.image.value).decode() in str(cell.saved())


def test_installing_the_package_turns_the_server_extension_on():
    root = Path(__file__).parents[3]
    wheel = tomllib.loads((root / "pyproject.toml").read_text())["tool"]["hatch"]["build"]
    shared = wheel["targets"]["wheel"]["shared-data"]
    (ours,) = (file for file, to in shared.items() if "etc/jupyter/jupyter_server_config.d/" in to)
    settings = json.loads((root / ours).read_text())
    assert settings["ServerApp"]["jpserver_extensions"] == {saved_pictures.__name__: True}
