import json
import tomllib
from pathlib import Path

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
    assert first.comm is first.canvas.comm is first.canvas.toolbar.comm is None


def saved(value, **metadata):
    data, own = DisplayFormatter().format(value)
    notebook = {"cells": [{"outputs": [{"data": data, "metadata": own}]}], "metadata": metadata}
    saved_pictures.keep_stills(notebook)
    return set(data)


def test_only_our_widgets_without_saved_state_become_stills():
    for ours in (wb.plot.explore(blank), wb.plot.timeline(streamed(512, 512))):
        assert saved(ours) == {"text/plain", "image/png"}
    assert saved_pictures.WIDGET_VIEW in saved(wb.plot.explore(blank), widgets={})
    assert saved_pictures.WIDGET_VIEW in saved(ipywidgets.IntSlider())


def test_installing_the_package_turns_the_server_extension_on():
    root = Path(__file__).parents[3]
    wheel = tomllib.loads((root / "pyproject.toml").read_text())["tool"]["hatch"]["build"]
    shared = wheel["targets"]["wheel"]["shared-data"]
    (ours,) = (file for file, to in shared.items() if "etc/jupyter/jupyter_server_config.d/" in to)
    settings = json.loads((root / ours).read_text())
    assert settings["ServerApp"]["jpserver_extensions"] == {saved_pictures.__name__: True}
