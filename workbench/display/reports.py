"""Runs notebooks through papermill into a folder of HTML pages, with an index."""

import ast
import base64
import itertools
import json
import logging
import mimetypes
import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urldefrag

import nbformat
import papermill
from bs4 import BeautifulSoup
from IPython.core.inputtransformer2 import TransformerManager
from jupyter_client.kernelspec import find_kernel_specs
from jupyter_core.utils import ensure_event_loop
from markupsafe import Markup
from nbconvert import HTMLExporter
from traitlets.config import Config

from workbench.core.arguments import suggest
from workbench.core.process.files import replacing, scratch_folder
from workbench.core.showable import Card, Facts, Table, badge, code
from workbench.display import bundled_notebooks as bundled
from workbench.display.cards import html
from workbench.display.widgets.saved_pictures import WIDGET_VIEW, keep_stills

# nbconvert's own template fetches these three libraries from the internet.
_TEMPLATE = """{% extends "lab/index.html.j2" %}
{% block html_head_js %}{% endblock %}
{% block html_head_js_mathjax %}{% endblock %}
{% block html_head_js_mermaidjs %}{% endblock %}
{% block body_header %}{{ super() }}
<nav class="jp-RenderedHTMLCommon"><a href="index.html">All notebooks</a></nav>{% endblock %}
{% block data_png scoped %}
<img src="data:image/png;base64,{{ output.data['image/png'] | e }}" style="max-width:100%"
  alt="{{ output.data.get('text/plain', 'picture').removeprefix('<picture: ').strip('<>') | e }}">
{% endblock %}"""
_ELSEWHERE = re.compile(r"[a-z][a-z\d+.-]*:|//|#|$", re.IGNORECASE)  # as a link begins


def as_html(
    notebook: nbformat.NotebookNode, title: str, folder: Path, pages: Mapping[Path, str]
) -> str:
    """`folder` is the notebook's own. `pages` has the page of each notebook in the report."""
    exporter = HTMLExporter(raw_template=_TEMPLATE)
    html, _ = exporter.from_notebook_node(notebook, {"metadata": {"name": title}})
    page = BeautifulSoup(html, "html.parser")
    for tag in page.select(".jp-Cell :is(a[href], img[src])"):
        address = str(tag["href" if tag.name == "a" else "src"])
        if _ELSEWHERE.match(address):
            continue
        path, fragment = urldefrag(address)
        file, kind = (folder / unquote(path)).resolve(), mimetypes.guess_type(path)[0] or ""
        if tag.name == "a" and file in pages:
            tag["href"] = quote(pages[file]) + (fragment and f"#{fragment}")
        elif tag.name == "a":
            tag.unwrap()  # the report does not hold that file
        elif kind.startswith("image/") and os.path.isfile(file):
            tag["src"] = f"data:{kind};base64,{base64.b64encode(file.read_bytes()).decode()}"
        else:
            tag.replace_with(f"[no picture at {unquote(path)}]")
            print(f"{title}: there is no picture at {file}", flush=True)
    return str(page)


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
    """What the cell tagged `parameters` assigns. A default that needs a name or a call is None.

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
            default = _evaluated(ast.unparse(statement.value or statement), True, None)
            for node in ast.walk(statement):
                if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                    declared[node.id] = default
    return declared


def _evaluated(text: str, arithmetic: bool, otherwise: Any) -> Any:
    """A literal, or if `arithmetic` also a formula of literals such as `2**16`."""
    try:
        tree = ast.parse(text.strip(), mode="eval")
        names = any(isinstance(node, ast.Name | ast.Attribute) for node in ast.walk(tree))
        value = eval(text) if arithmetic and not names else ast.literal_eval(tree)
        # Through JSON a tuple becomes a list; papermill would make a string of it.
        return json.loads(json.dumps(value))
    except (ValueError, SyntaxError, TypeError, ArithmeticError, LookupError):
        return otherwise


def _value(name: str, text: str, default: Any) -> Any:
    """Text stays so if the default is a string: an NKI version of 0.6 is no float."""
    if isinstance(default, str):
        return text
    python = text.capitalize() if text in ("true", "false") else text
    value = _evaluated(python, default is not None, text)  # or a date would be a subtraction
    if default is not None and isinstance(value, str):
        raise ValueError(f"parameter {name} takes a value such as {default!r}, not {text!r}")
    return value


_PAPERMILL_BANNER = "papermill-error-cell-tag"
_WIDGET_STATE = "application/vnd.jupyter.widget-state+json"


@dataclass
class Page:
    source: Path
    folder: Path
    name: str
    parameters: dict[str, Any]
    failure: str = ""
    seconds: float | None = None  # None until it has run

    @property
    def html(self) -> Path:
        return self.folder / f"{self.name}.html"

    @property
    def executed(self) -> Path:
        return self.folder / "executed" / f"{self.name}.ipynb"


def run_notebook(page: Page, timeout: int | None, links: Mapping[Path, str], sockets: Path) -> Page:
    """Write the page, as far as the notebook gets. `links` has each notebook's page."""
    started = time.monotonic()
    page.executed.unlink(missing_ok=True)
    # Sockets in a folder: kernels that start together can pick one TCP port.
    config = Config(KernelManager={"transport": "ipc", "ip": f"{sockets}/{id(page):x}"})
    with closing(ensure_event_loop()):  # which Jupyter opens for each thread
        crash = _execute(page, timeout, config if os.name == "posix" else Config())
    began = page.executed.exists()
    notebook = nbformat.read(page.executed, as_version=4) if began else nbformat.v4.new_notebook()
    page.failure = crash or _first_failure(notebook)
    _tidy(notebook, page.failure)
    html = as_html(notebook, page.name, page.source.parent, links)
    for path, text in ((page.html, html), (page.executed, nbformat.writes(notebook))):
        with replacing(path) as file:
            file.write(text.encode())
    page.seconds = time.monotonic() - started
    return page


def _execute(page: Page, timeout: int | None, config: Config) -> str:
    """What went wrong outside the cells, such as a kernel that died."""
    logging.getLogger("papermill").setLevel(logging.CRITICAL)
    # papermill reads braces in a path as fields to fill, so it is given the notebook itself.
    notebook = read_notebook(page.source)
    kernel = notebook.metadata.setdefault("kernelspec", {"name": "python3", "display_name": ""})
    if kernel["name"].lower() not in find_kernel_specs():  # as from another machine
        print(f"{page.name}: no Jupyter kernel here is named {kernel['name']!r}, so using python3")
        kernel["name"] = "python3"
    folder = page.folder if page.source.parent in bundled.FOLDERS else page.source.parent
    try:
        papermill.execute_notebook(
            notebook,
            str(page.executed).replace("{", "{{").replace("}", "}}"),
            page.parameters,
            kernel_name=kernel["name"],
            language="python",
            resources={"metadata": {"path": str(folder)}},  # `cwd` would move every thread
            progress_bar=False,
            execution_timeout=timeout,
            config=config,
            # Now and then the kernel logs its own orderly shutdown as an error.
            extra_arguments=["--IPKernelApp.log_level=CRITICAL"],
        )
    except papermill.PapermillExecutionError:
        pass  # raised also for a cell that is meant to fail, so the cells are judged here
    except Exception as error:
        return f"{type(error).__name__}: {error}".splitlines()[0]
    return ""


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
    keep_stills(notebook)
    widgets = notebook.metadata.pop("widgets", {}).get(_WIDGET_STATE, {}).get("state", {})
    for cell in (cell for cell in cells if "outputs" in cell):
        cell.outputs = [part for output in cell.outputs for part in _at_rest(output, widgets)]


def _at_rest(output: Any, widgets: Mapping[str, Any]) -> Iterator[Any]:
    """A widget needs its kernel, so a page has its text, and what its `Output` widgets held."""
    waiting = [output.get("data", {}).pop(WIDGET_VIEW, {}).get("model_id", "")]
    yield nbformat.from_dict(output)
    for name in waiting:
        state = widgets.get(name.removeprefix("IPY_MODEL_"), {}).get("state", {})
        waiting += state.get("children", ())
        for held in state.get("outputs", ()):
            yield from _at_rest(held, widgets)


_DOCUMENT = Markup(
    '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
    '<meta name="color-scheme" content="light dark"><title>NKI workbench report</title></head>'
    '<body style="font-family:sans-serif;margin:2em">{}</body></html>\n'
)


def write_index(pages: Sequence[Page], parameters: Mapping[str, str], folder: Path) -> Path:
    passed = sum(page.seconds is not None and not page.failure for page in pages)
    names = {file.stem for file in folder.glob("executed/*.ipynb")} - {page.name for page in pages}
    earlier = [_link(name) for name in sorted(names) if (folder / f"{name}.html").exists()]
    body = Card(
        "NKI workbench report",
        Facts({name: code(value) for name, value in parameters.items()}),
        Table(("notebook", "result", "wall time", ""), [*map(_row, pages)], right=[2]),
        Facts({"left by an earlier report": earlier or None}),
        note=f"{passed} of {len(pages)} notebooks ran to their end",
        tone="good" if passed == len(pages) else "error",
    )
    path = folder / "index.html"
    with replacing(path) as file:
        file.write(_DOCUMENT.format(html(body)).encode())
    return path


def _link(name: str) -> Markup:
    return Markup('<a href="{}.html">{}</a>').format(quote(name), name)


def _row(page: Page) -> tuple[object, ...]:
    if page.seconds is None:
        return page.name, badge("not run"), "", ""
    result = badge("failed", "error") if page.failure else badge("ok", "good")
    return _link(page.name), result, f"{page.seconds:.0f} s", code(page.failure)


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
    links = {page.source: page.html.name for page in pages}
    # These threads do not hold up an exit, and a Jupyter kernel ends with its parent.
    with scratch_folder() as sockets, ThreadPool(min(jobs, len(pages))) as pool:
        run = partial(run_notebook, timeout=timeout, links=links, sockets=sockets)
        for page in pool.imap_unordered(run, pages):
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
