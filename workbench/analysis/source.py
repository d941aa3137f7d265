"""Reads source as syntax trees, without running it: a kernel's, a script's or a notebook's."""

import ast
import functools
import importlib.util
import linecache
import sys
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from workbench.core.process.frames import warn_the_caller
from workbench.core.process.user_code import functions_used, methods_of, plain
from workbench.core.trace import Trace

FunctionNode = ast.FunctionDef | ast.Lambda


class Sources:
    """Parses each file or notebook cell once: from `texts`, or else as it is now."""

    def __init__(self, texts: Mapping[str, str] | None = None) -> None:
        self._texts = texts or {}
        self.tree = functools.cache(self._parse)
        self._in_file = functools.cache(self._definitions)

    def _parse(self, file: str) -> ast.Module:
        linecache.checkcache(file)
        try:
            return ast.parse(self._texts.get(file) or "".join(linecache.getlines(file)))
        except (SyntaxError, ValueError):
            warn_the_caller(f"{file} is no longer valid Python, so its source is not checked")
            return ast.Module([], [])

    def _definitions(self, file: str) -> list[FunctionNode | ast.ClassDef]:
        """Outer definitions come before those inside them."""
        return [n for n in ast.walk(self.tree(file)) if isinstance(n, FunctionNode | ast.ClassDef)]

    def of_function(self, function: FunctionType) -> FunctionNode | None:
        code = function.__code__
        nodes = (n for n in self._in_file(code.co_filename)[::-1] if isinstance(n, FunctionNode))
        return next((node for node in nodes if _defines(node, code)), None)

    def around(self, file: str, line: int) -> FunctionNode | None:
        nodes = (node for node in self._in_file(file)[::-1] if isinstance(node, FunctionNode))
        return next((node for node in nodes if _spans(node, line)), None)

    def of_class(self, kind: type) -> tuple[str, ast.ClassDef] | None:
        codes = [method.__code__ for method in methods_of(kind)]
        module_file = getattr(sys.modules.get(kind.__module__), "__file__", None)
        # A class in a cell does not know its cell. Cells are cached in the order that they ran.
        cells = [file for file, entry in linecache.cache.items() if entry[1:2] == (None,)]
        for file in filter(None, (*(c.co_filename for c in codes), module_file, *reversed(cells))):
            classes = (node for node in self._in_file(file) if isinstance(node, ast.ClassDef))
            if nodes := [node for node in classes if node.name == kind.__name__]:
                exact = [n for n in nodes if any(_defines(m, c) for m in n.body for c in codes)]
                return file, (exact or nodes)[-1]
        return None


def functions_around(text: str, lines: Collection[int]) -> str:
    """The innermost function around each of `lines`, unindented, with all other lines blank."""
    source = text.split("\n")
    kept = {line: source[line - 1].strip() for line in lines if 0 < line <= len(source)}
    sources = Sources({"": text})
    innermost = {node for line in lines if (node := sources.around("", line))}
    # An outer function comes last, so that its text replaces that of one inside it.
    for node in sorted(innermost, key=lambda node: (node.lineno, node.col_offset), reverse=True):
        if isinstance(node, ast.Lambda):
            own = f"({ast.get_source_segment(text, node)})".split("\n")
        else:
            indent = source[node.lineno - 1][: node.col_offset]
            own = [s.removeprefix(indent) for s in source[_first_line(node) - 1 : node.end_lineno]]
        kept.update(enumerate(own, _first_line(node)))
    return "".join(f"{kept.get(line, '')}\n" for line in range(1, max(kept, default=0) + 1))


def _first_line(node: FunctionNode) -> int:
    return min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))


def called_name(node: ast.AST) -> str:
    """The last name of the function that `node` calls, if it is a call."""
    match node:
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)):
            return name
    return ""


def _spans(node: FunctionNode, line: int) -> bool:
    return _first_line(node) <= line <= (node.end_lineno or node.lineno)


def _defines(node: ast.AST, code: CodeType) -> bool:
    if isinstance(node, ast.FunctionDef):
        return node.name == code.co_name and _first_line(node) <= code.co_firstlineno <= node.lineno
    if isinstance(node, ast.Lambda) and code.co_name == "<lambda>":
        body = node.body
        low, high = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
        spans = [span for span in code.co_positions() if span[2] or span[3]]
        inside = all(low <= (span[0], span[2]) and (span[1], span[3]) <= high for span in spans)
        return node.lineno == code.co_firstlineno and inside
    return False


class Definition(NamedTuple):
    file: str
    node: ast.FunctionDef
    is_kernel: bool
    function: FunctionType | None = None  # None if only an instruction's line led to it


def kernel_definitions(
    kernel: Callable[..., Any], trace: Trace, passed: Iterable[Any]
) -> list[Definition]:
    """The kernel, what it names or was passed, then whatever else issued an instruction."""
    sources = Sources(trace.sources)
    functions: dict[CodeType, FunctionType] = {}
    for function in functions_used([kernel, *passed]):
        functions.setdefault(function.__code__, function)  # closures share their definition
    found = [
        Definition(function.__code__.co_filename, node, function is plain(kernel), function)
        for function in functions.values()
        if isinstance(node := sources.of_function(function), ast.FunctionDef)
    ]
    # A helper that was looked up in a table is named nowhere, but its instructions show it.
    for file, line in dict.fromkeys((i.file, i.line) for i in trace.instructions):
        known = any(d.file == file and _spans(d.node, line) for d in found)
        if not known and isinstance(node := sources.around(file, line), ast.FunctionDef):
            found.append(Definition(file, node, False))
    return found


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
        notebook = nbformat.reader.reads(text)
        if "nbformat" not in notebook:  # it would pass for version 1, and lose its cells' text
            raise ValueError("its nbformat is missing")
        cells = enumerate(nbformat.convert(notebook, 4).cells, 1)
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
