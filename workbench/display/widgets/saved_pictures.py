"""Lets a saved notebook show a widget as it was, where JupyterLab would say "model not found".

A widget's output holds a still beside the reference to the live view, which dies with its kernel.
Updating that output would rebuild the view under the pointer, so later stills go to an empty one
beside it. This module is also a Jupyter server extension, which keeps the last still on saving.
"""

from collections.abc import Mapping
from typing import Any

import ipywidgets
from IPython import get_ipython

WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
_STILLS = "workbench_stills"

Bundle = tuple[dict[str, Any], dict[str, Any]]


class Saveable(ipywidgets.VBox):
    _is_displayed = False

    def _still(self) -> dict[str, str]:
        """What is on screen now, by MIME type."""
        raise NotImplementedError

    def _repr_mimebundle_(self, **kwargs: Any) -> Bundle:
        self._publish(update=False)
        self._is_displayed = True
        return {**super()._repr_mimebundle_(**kwargs), **self._still()}, {}

    def _update_still(self, _: Any = None) -> None:
        if self._is_displayed:
            self._publish(update=True)

    def _publish(self, update: bool) -> None:
        if shell := get_ipython():
            stills = {self.model_id: self._still() if self._is_displayed else {}}
            place = {"display_id": self.model_id}
            shell.display_pub.publish({}, {_STILLS: stills}, transient=place, update=update)


def keep_stills(notebook: Mapping[str, Any]) -> None:
    """Other people's widgets stay as they are."""
    for cell in (cell for cell in notebook.get("cells", ()) if cell.get("outputs")):
        stills: dict[str, Any] = {}
        for output in cell["outputs"]:
            stills |= output.get("metadata", {}).get(_STILLS, {})
            view = output.get("data", {}).get(WIDGET_VIEW, {})
            if view.get("model_id") in stills:
                del output["data"][WIDGET_VIEW]
                output["data"] |= stills[view["model_id"]]
        cell["outputs"] = [output for output in cell["outputs"] if output.get("data") != {}]


def _before_saving(model: Mapping[str, Any], **_: Any) -> None:
    if model.get("type") == "notebook":
        keep_stills(model.get("content") or {})


def _jupyter_server_extension_points() -> list[dict[str, str]]:
    return [{"module": __name__}]


def _load_jupyter_server_extension(server: Any) -> None:
    server.contents_manager.register_pre_save_hook(_before_saving)
