"""Runs one notebook through papermill, and writes its page."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nbformat
import papermill
from jupyter_client.kernelspec import find_kernel_specs
from traitlets.config import Config

from workbench.core.process.files import replacing, scratch_folder
from workbench.display import bundled_notebooks as bundled
from workbench.display.reports.exporting import as_html
from workbench.display.reports.parameters import read_notebook
from workbench.display.widgets.saved_pictures import WIDGET_VIEW

_PAPERMILL_BANNER = "papermill-error-cell-tag"


@dataclass
class Page:
    source: Path
    folder: Path
    name: str
    parameters: dict[str, Any]
    failure: str = ""
    seconds: float | None = None  # None until it has run

    @property
    def is_ours(self) -> bool:
        return self.source.parent in bundled.FOLDERS

    @property
    def html(self) -> Path:
        return self.folder / f"{self.name}.html"

    @property
    def executed(self) -> Path:
        return self.folder / "executed" / f"{self.name}.ipynb"


def run_notebook(page: Page, timeout: int | None, links: Mapping[Path, str]) -> tuple[str, float]:
    """Write the page, as far as the notebook gets. Returns why it failed, and the time taken.

    `links` has the page of each notebook in the report.
    """
    started = time.monotonic()
    page.executed.unlink(missing_ok=True)
    with scratch_folder() as sockets:
        # Sockets in a folder of their own: kernels that start together can pick one TCP port.
        config = Config(KernelManager={"transport": "ipc", "ip": f"{sockets}/kernel"})
        crash = _execute(page, timeout, config if os.name == "posix" else Config())
    began = page.executed.exists()
    notebook = nbformat.read(page.executed, as_version=4) if began else nbformat.v4.new_notebook()
    failure = crash or _first_failure(notebook)
    _tidy(notebook, failure)
    html = as_html(notebook, page.name, page.source.parent, links)
    for path, text in ((page.html, html), (page.executed, nbformat.writes(notebook))):
        with replacing(path) as file:
            file.write(text.encode())
    return failure, time.monotonic() - started


def _execute(page: Page, timeout: int | None, config: Config) -> str:
    """What went wrong outside the cells, such as a kernel that died."""
    logging.getLogger("papermill").setLevel(logging.CRITICAL)
    # papermill reads braces in a path as fields to fill, so it is given the notebook itself.
    notebook = read_notebook(page.source)
    kernel = notebook.metadata.setdefault("kernelspec", {"name": "python3", "display_name": ""})
    try:
        papermill.execute_notebook(
            notebook,
            str(page.executed).replace("{", "{{").replace("}", "}}"),
            page.parameters,
            kernel_name=_installed(kernel["name"], page),
            language="python",
            cwd=page.folder if page.is_ours else page.source.parent,
            progress_bar=False,
            execution_timeout=timeout,
            store_widget_state=False,
            config=config,
            # Now and then the kernel logs its own orderly shutdown as an error.
            extra_arguments=["--IPKernelApp.log_level=CRITICAL"],
        )
    except papermill.PapermillExecutionError:
        pass  # raised also for a cell that is meant to fail, so the cells are judged here
    except Exception as error:
        return f"{type(error).__name__}: {error}".splitlines()[0]
    return ""


def _installed(kernel: str, page: Page) -> str:
    """A notebook from another machine may name a Jupyter kernel that this one lacks."""
    if kernel.lower() in find_kernel_specs():
        return kernel
    print(f"{page.name}: no Jupyter kernel here is named {kernel!r}, so using python3", flush=True)
    return "python3"


def _first_failure(notebook: nbformat.NotebookNode) -> str:
    for cell in notebook.cells:
        if "raises-exception" not in cell.metadata.get("tags", ()):
            for output in cell.get("outputs", ()):
                if output.output_type == "error":
                    return f"In [{cell.execution_count}]: {output.ename}: {output.evalue}"
    return ""


def _tidy(notebook: nbformat.NotebookNode, failure: str) -> None:
    cells = [c for c in notebook.cells if _PAPERMILL_BANNER not in c.metadata.get("tags", ())]
    if failure:
        banner = nbformat.v4.new_code_cell("# This notebook did not run to its end.")
        banner.outputs = [nbformat.v4.new_output("stream", name="stderr", text=failure)]
        cells.insert(0, banner)
    notebook.cells = cells
    notebook.metadata.pop("widgets", None)
    for cell in cells:
        for output in cell.get("outputs", ()):
            # A widget needs its kernel. Without this the picture saved beside it shows.
            output.get("data", {}).pop(WIDGET_VIEW, None)
