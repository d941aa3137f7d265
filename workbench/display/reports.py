"""Runs notebooks through papermill into a folder of HTML pages, with an index."""

from __future__ import annotations

import ast
import contextlib
import copy
import itertools
import json
import logging
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

import nbformat
import papermill
from bs4 import BeautifulSoup
from IPython.core.inputtransformer2 import TransformerManager
from jupyter_client.kernelspec import find_kernel_specs
from markupsafe import Markup
from nbconvert import HTMLExporter
from traitlets.config import Config

from workbench.core.arguments import suggest
from workbench.core.process.files import replacing, scratch_folder
from workbench.core.showable import Card, Facts, Table, badge, code
from workbench.display import bundled_notebooks as bundled
from workbench.display.cards import html, image
from workbench.display.widgets.saved_pictures import WIDGET_VIEW, keep_stills

# nbconvert's own template fetches these three libraries from the internet.
_TEMPLATE = """{% extends "lab/index.html.j2" %}
{% block html_head_js %}{% endblock %}
{% block html_head_js_mathjax %}{% endblock %}
{% block html_head_js_mermaidjs %}{% endblock %}"""


def as_html(
    notebook: nbformat.NotebookNode, title: str, folder: Path, pages: Mapping[Path, str]
) -> str:
    """`folder` is the notebook's own. `pages` has the page of each notebook in the report."""
    exporter = HTMLExporter(raw_template=_TEMPLATE, embed_images=True)
    resources = {"metadata": {"name": title, "path": str(folder)}}
    html, _ = exporter.from_notebook_node(_with_alt_text(notebook), resources)
    page = BeautifulSoup(html, "html.parser")
    for link in page.select("a[href]"):
        try:
            address = urlsplit(str(link["href"]))
        except ValueError:
            continue
        if address.scheme or address.netloc or not address.path:
            continue
        if target := pages.get((folder / unquote(address.path)).resolve()):
            link["href"] = address._replace(path=quote(target)).geturl()
        else:
            link.unwrap()  # the report does not hold that file
    return str(page)


def _with_alt_text(notebook: nbformat.NotebookNode) -> nbformat.NotebookNode:
    notebook = copy.deepcopy(notebook)
    for cell in notebook.cells:
        for data in (output.get("data", {}) for output in cell.get("outputs", ())):
            if "image/png" in data and "text/html" not in data:
                text = data.get("text/plain", "picture").removeprefix("<picture: ").strip("<>")
                data["text/html"] = str(image(data["image/png"], text))
    return notebook


def read_notebook(path: Path) -> nbformat.NotebookNode:
    return nbformat.reads(path.read_text("utf-8-sig"), as_version=4)


def share_out(given: Mapping[str, str], notebooks: Sequence[Path]) -> list[dict[str, Any]]:
    """For each notebook, the given parameters that it declares. papermill would only warn."""
    defaults = [_declared(notebook) for notebook in notebooks]
    known = sorted(set().union(*defaults))
    for name in given:
        if name not in known:
            raise ValueError(
                f"no notebook here has a parameter {name!r} "
                f"(they have {', '.join(known) or 'none'}){suggest(name, known)}"
            )
    return [
        {
            name: _value(name, text, declared[name])
            for name, text in given.items()
            if name in declared
        }
        for declared in defaults
    ]


def _declared(path: Path) -> dict[str, Any]:
    """What the cell tagged `parameters` assigns. A default that is not a literal is None.

    `papermill.inspect_notebook` drops any line with two equals signs, such as `flags = "--lnc=2"`.
    """
    try:
        cells = read_notebook(path).cells
        tagged = [cell for cell in cells if "parameters" in cell.metadata.get("tags", ())]
        source = TransformerManager().transform_cell(tagged[0].source) if tagged else ""
        statements = ast.parse(source).body
    except (ValueError, AttributeError, SyntaxError, nbformat.ValidationError) as error:
        raise ValueError(f"{path} is not a notebook that can be run: {error}") from None
    declared = {}
    for statement in statements:
        if isinstance(statement, ast.Assign | ast.AnnAssign):
            default = statement.value.value if isinstance(statement.value, ast.Constant) else None
            for node in ast.walk(statement):
                if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                    declared[node.id] = default
    return declared


def _value(name: str, text: str, default: Any) -> Any:
    """A Python literal, unless the default is a string: an NKI version of 0.6 is no float."""
    if isinstance(default, str):
        return text
    try:
        literal = ast.literal_eval(text.capitalize() if text in ("true", "false") else text)
        # Through JSON a tuple becomes a list; papermill would make a string of it.
        value = json.loads(json.dumps(literal))
    except (ValueError, SyntaxError, TypeError):
        value = text
    if isinstance(default, int | float) and isinstance(value, str):
        raise ValueError(f"parameter {name} takes a value such as {default!r}, not {text!r}")
    return value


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
    keep_stills(notebook)
    for cell in cells:
        for output in cell.get("outputs", ()):
            # A widget needs its kernel. Without this the picture saved beside it shows.
            output.get("data", {}).pop(WIDGET_VIEW, None)


_DOCUMENT = Markup(
    '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
    '<meta name="color-scheme" content="light dark"><title>NKI workbench report</title></head>'
    '<body style="font-family:sans-serif;margin:2em">{}</body></html>\n'
)


def write_index(pages: Sequence[Page], parameters: Mapping[str, str], folder: Path) -> Path:
    passed = sum(page.seconds is not None and not page.failure for page in pages)
    body = Card(
        "NKI workbench report",
        Facts({name: code(value) for name, value in parameters.items()}),
        Table(("notebook", "result", "wall time", ""), [*map(_row, pages)], right=[2]),
        note=f"{passed} of {len(pages)} notebooks ran to their end",
        tone="good" if passed == len(pages) else "error",
    )
    path = folder / "index.html"
    with replacing(path) as file:
        file.write(_DOCUMENT.format(html(body)).encode())
    return path


def _row(page: Page) -> tuple[object, ...]:
    if page.seconds is None:
        return page.name, badge("not run"), "", ""
    link = Markup('<a href="{}">{}</a>').format(quote(page.html.name), page.name)
    result = badge("failed", "error") if page.failure else badge("ok", "good")
    return link, result, f"{page.seconds:.0f} s", code(page.failure)


_SECONDS_BETWEEN_LOOKS = 0.2
_SECONDS_TO_SHUT_DOWN = 2.0


def write_report(
    notebooks: Sequence[Path],
    parameters: Mapping[str, str],
    folder: Path,
    jobs: int,
    timeout: int | None,
) -> list[Page]:
    """Run every notebook, whatever becomes of the others. Nothing starts if a parameter is bad."""
    names = _page_names(notebooks)
    shares = share_out(parameters, notebooks)
    pages = [
        Page(notebook.resolve(), folder.resolve(), name, share)
        for notebook, name, share in zip(notebooks, names, shares, strict=True)
    ]
    sources = {page.source for page in pages}
    if clashes := [page.executed for page in pages if page.executed in sources]:
        raise ValueError(f"the report would replace {clashes[0]}: choose another --output folder")
    pages[0].executed.parent.mkdir(parents=True, exist_ok=True)
    index = write_index(pages, parameters, folder)
    for page in _run_all(pages, jobs, timeout):
        outcome = f"FAILED: {page.failure}" if page.failure else "ok"
        print(f"{page.name} ({page.seconds:.0f} s): {outcome}", flush=True)
        write_index(pages, parameters, folder)
    print(f"report: {index}")
    return pages


def _page_names(notebooks: Sequence[Path]) -> list[str]:
    """A different name for each, even where the file system ignores letter case."""
    taken, names = {"index"}, []
    for notebook in notebooks:
        numbered = (f"{notebook.stem}-{number}" for number in itertools.count(2))
        choices = itertools.chain([notebook.stem], numbered)
        names.append(next(name for name in choices if name.casefold() not in taken))
        taken.add(names[-1].casefold())
    return names


def _run_all(pages: Sequence[Page], jobs: int, timeout: int | None) -> Iterator[Page]:
    # Nothing is queued ahead of a free process, so that Ctrl-C starts no further notebook.
    waiting = iter(pages)
    links = {page.source: page.html.name for page in pages}
    running: dict[Future[tuple[str, float]], Page] = {}
    with _workers(min(jobs, len(pages))) as pool:
        while True:
            for page in itertools.islice(waiting, jobs - len(running)):
                running[pool.submit(run_notebook, page, timeout, links)] = page
            if not running:
                return
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                page = running.pop(future)
                page.failure, page.seconds = future.result()
                yield page


@contextlib.contextmanager
def _workers(count: int) -> Iterator[ProcessPoolExecutor]:
    """Processes, as papermill changes the working folder. SIGINT or SIGTERM stops them too."""
    others = set(multiprocessing.active_children())
    on_sigterm = signal.signal(signal.SIGTERM, signal.default_int_handler)
    with ProcessPoolExecutor(count, initializer=_start_worker) as pool:
        try:
            yield pool
        except BaseException:
            for worker in set(multiprocessing.active_children()) - others:
                worker.terminate()  # while a notebook runs, this shuts its Jupyter kernel down
            raise
        finally:
            signal.signal(signal.SIGTERM, on_sigterm)


def _start_worker() -> None:
    threading.Thread(target=_end_with_parent, args=(os.getppid(),), daemon=True).start()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)


def _end_with_parent(parent: int) -> None:
    """A worker would wait for its next notebook for ever, if the report were killed."""
    while os.getppid() == parent:
        time.sleep(_SECONDS_BETWEEN_LOOKS)
    os.kill(os.getpid(), signal.SIGTERM)  # while a notebook runs, this shuts its kernel down
    time.sleep(_SECONDS_TO_SHUT_DOWN)
    os._exit(1)
