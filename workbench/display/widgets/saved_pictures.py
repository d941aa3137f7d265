"""Lets a saved notebook show a widget's picture, where JupyterLab would say "model not found".

A widget's output holds a still picture beside the reference to the live view, which dies with
its kernel. This module is also a Jupyter server extension, which drops that reference on saving.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
_HAS_STILL = "workbench_still"

Bundle = tuple[dict[str, Any], dict[str, Any]]


def with_still(view: Mapping[str, Any], still: Mapping[str, Any]) -> Bundle:
    """The data and the metadata of an output that shows `view` while its kernel lives."""
    return {**view, **still}, {_HAS_STILL: True}


def keep_stills(notebook: Mapping[str, Any]) -> None:
    """Other people's widgets stay as they are, and so do ours if their state is saved too."""
    if "widgets" in notebook.get("metadata", {}):
        return
    for cell in notebook.get("cells", ()):
        for output in cell.get("outputs", ()):
            if output.get("metadata", {}).get(_HAS_STILL):
                output["data"].pop(WIDGET_VIEW, None)


def _before_saving(model: Mapping[str, Any], **_: Any) -> None:
    if model.get("type") == "notebook":
        keep_stills(model.get("content") or {})


def _jupyter_server_extension_points() -> list[dict[str, str]]:
    return [{"module": __name__}]


def _load_jupyter_server_extension(server: Any) -> None:
    server.contents_manager.register_pre_save_hook(_before_saving)
