"""Matches the command line's parameters with those that each notebook declares."""

from __future__ import annotations

import ast
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import nbformat
from IPython.core.inputtransformer2 import TransformerManager

from workbench.core.arguments import suggest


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
