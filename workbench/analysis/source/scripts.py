"""Reads a script or a notebook as syntax trees, without running any of it."""

from __future__ import annotations

import ast
import importlib.util
import warnings
from pathlib import Path
from typing import NamedTuple

# Cell magics whose body is not Python. Any other's is tried as Python.
_OTHER_LANGUAGES = {"bash", "sh", "script", "html", "js", "javascript", "latex", "markdown", "svg"}
_TIMING_MAGICS = {"time", "timeit", "prun"}


class Piece(NamedTuple):
    """A script, or one cell of a notebook. `tree` is None if it is not valid Python."""

    place: str
    tree: ast.Module | None
    problem: str = ""
    text: str = ""


def read_pieces(path: Path) -> list[Piece]:
    text = _read_source(path)
    if path.suffix.lower() != ".ipynb":
        piece = _parse(str(path), text)
        if piece.tree is None:
            raise ValueError(piece.problem)
        return [piece]
    return [_parse(f"{path} cell {number}", code) for number, code in _code_cells(path, text)]


def magic_call(node: ast.AST) -> list[str]:
    """The name and arguments of the IPython magic that `node` stands for, or nothing."""
    match node:
        case ast.Call(func=ast.Attribute(attr="run_line_magic" | "run_cell_magic"), args=parts):
            texts = [part.value for part in parts if isinstance(part, ast.Constant)]
            return [str(text) for text in texts] if len(texts) == len(parts) >= 2 else []
    return []


def _read_source(path: Path) -> str:
    try:
        return importlib.util.decode_source(path.read_bytes())
    except (UnicodeError, SyntaxError) as error:
        raise ValueError(f"{path} is not UTF-8, so Python cannot run it either: {error}") from None


def _code_cells(path: Path, text: str) -> list[tuple[int, str]]:
    """Each code cell with its number, which counts cells of all kinds from 1."""
    import nbformat  # late, as it takes long to import

    try:
        # Not `nbformat.reads`, which logs every departure from the schema.
        cells = enumerate(nbformat.convert(nbformat.reader.reads(text), 4).cells, 1)
        return [(number, cell.source) for number, cell in cells if cell.cell_type == "code"]
    except nbformat.reader.NotJSONError as error:
        problem = f"its JSON is broken ({error.__cause__})"
    except (nbformat.ValidationError, ValueError, TypeError, AttributeError) as error:
        problem = f"it has no list of cells that Jupyter can read ({error})"
    raise ValueError(f"{path} is not a notebook: {problem}")


def _parse(place: str, code: str) -> Piece:
    try:
        return Piece(place, _python(code), text=code)
    except SyntaxError as error:
        return Piece(place, None, f"{place}:{error.lineno or 1} is not valid Python: {error.msg}")
    except (ValueError, RecursionError, MemoryError) as error:
        return Piece(place, None, f"{place} cannot be read as Python: {error}")


def _python(code: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):  # the scanned code's, such as a bad escape
        try:
            return ast.parse(code)
        except SyntaxError:
            return _with_magics(code)


def _with_magics(code: str) -> ast.Module:
    """Parse IPython's syntax, and the Python inside magics such as `%time` and `%%capture`."""
    from IPython.core.inputtransformer2 import TransformerManager

    lines = code.splitlines()
    blank = next((number for number, line in enumerate(lines) if line.strip()), 0)
    tree = ast.parse("\n" * blank + TransformerManager().transform_cell("\n".join(lines[blank:])))
    for node in list(ast.walk(tree)):
        if not isinstance(node, ast.Call):
            continue
        match magic_call(node):
            case [name, _, body] if name not in _OTHER_LANGUAGES:
                tree.body += _embedded(body, node.lineno)
            case [name, words] if name in _TIMING_MAGICS:
                # The statement starts after the magic's options, wherever those end.
                tails = (words.split(None, skipped)[-1] for skipped in range(len(words.split())))
                statements = (_embedded(t, node.lineno - 1) for t in tails if t[0] != "-")
                tree.body += next(filter(None, statements), [])
    return tree


def _embedded(code: str, lines_before: int) -> list[ast.stmt]:
    tree = _parse("", code).tree
    return ast.increment_lineno(tree, lines_before).body if tree else []
