"""Cuts one function or class out of its file or notebook cell, keeping its line numbers."""

from __future__ import annotations

import ast
import linecache
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

from workbench.analysis.source import FunctionNode, Sources
from workbench.core.process.user_code import codes_in


@dataclass
class Excerpt:
    """Source that defines `name` when it is run, given the names that it uses."""

    file: str
    text: str
    name: str
    early: dict[str, Any]  # values that the definition itself needs
    wanted: set[str]  # other names in a class or an annotation, which bytecode does not show


class Excerpts:
    def __init__(self) -> None:
        self._sources = Sources()
        self._compiled: dict[str, set[CodeType]] = {}

    def of_function(self, function: FunctionType, suffix: str) -> Excerpt:
        """The function without its decorators, and with its defaults as they were evaluated."""
        code = function.__code__
        node = self._function_node(function)
        lines = _Lines(code.co_filename, node)
        early: dict[str, Any] = {}
        for expression, value in _defaults(node, function):
            if not (isinstance(expression, ast.Constant) and expression.value == value):
                early[placeholder := f"default_{len(early)}{suffix}"] = value
                lines.replace(expression, placeholder)
        if isinstance(node, ast.Lambda):
            name = f"anonymous{suffix}"
            return Excerpt(code.co_filename, f"{name} = ({lines.cut()})\n", name, early, set())
        name = node.name + suffix
        before, _, after = lines.cut().partition("def")
        text = f"{before}def{after.replace(node.name, name, 1)}\n"
        parameters = [part for part in ast.walk(node.args) if isinstance(part, ast.arg)]
        annotations = [node.returns, *(parameter.annotation for parameter in parameters)]
        return Excerpt(code.co_filename, text, name, early, _names(filter(None, annotations)))

    def of_class(self, kind: type, scope: dict[str, Any]) -> Excerpt:
        found = self._sources.of_class(kind)
        if found is None:
            raise TypeError(
                f"the source of class {kind.__name__} is not available: define it with a class "
                "statement in a file or a notebook cell"
            )
        file, node = found
        methods = [part for part in node.body if isinstance(part, ast.FunctionDef)]
        at_once: list[ast.AST] = [*node.bases, *node.keywords, *node.decorator_list]
        at_once += [part for part in node.body if part not in methods]
        at_once += [part for method in methods for part in (method.args, *method.decorator_list)]
        early = {name: scope[name] for name in _names(at_once) - {node.name} if name in scope}
        text = _Lines(file, node).cut(node.decorator_list) + "\n"
        return Excerpt(file, text, node.name, early, _names([node]) - {node.name, *early})

    def _function_node(self, function: FunctionType) -> FunctionNode:
        code = function.__code__
        node = self._sources.of_function(function)
        # Python 3.13 keeps the text of `python -c` as "<string>", which `exec` also uses.
        if code.co_filename == "<string>" or not linecache.getlines(code.co_filename):
            raise TypeError(
                f"the source of {code.co_name} is not available, and the SDK compiles source. "
                "Define it in a file or a notebook cell, not at a prompt or through exec"
            )
        if node is None or self._edited_since_import(function):
            raise ValueError(
                f"{code.co_filename} has changed since {code.co_name} was imported from it. "
                "Reload the module, so that every runner gets the same code"
            )
        return node

    def _edited_since_import(self, function: FunctionType) -> bool:
        file, scope = function.__code__.co_filename, function.__globals__
        # A cell's text never changes, and pytest rewrites the code of the modules that it loads.
        if scope.get("__file__") != file or "@pytest_ar" in scope:
            return False
        if file not in self._compiled:
            module = compile(self._sources.tree(file), file, "exec", dont_inherit=True)
            self._compiled[file] = set(codes_in(module))
        return function.__code__ not in self._compiled[file]


class _Lines:
    """A node's lines as bytes, because the parser's columns count UTF-8 bytes."""

    def __init__(self, file: str, node: ast.stmt | ast.expr) -> None:
        self._lines = [line.encode() for line in linecache.getlines(file)]
        self._node = node
        self._replacements: list[tuple[int, int, bytes]] = []

    def _span(self, node: ast.stmt | ast.expr) -> tuple[int, int]:
        start = sum(map(len, self._lines[: node.lineno - 1])) + node.col_offset
        end = sum(map(len, self._lines[: (node.end_lineno or 1) - 1])) + (node.end_col_offset or 0)
        return start, end

    def replace(self, node: ast.expr, text: str) -> None:
        breaks = "\n" * ((node.end_lineno or node.lineno) - node.lineno)
        self._replacements.append((*self._span(node), (text + breaks).encode()))

    def cut(self, decorators: Iterable[ast.expr] = ()) -> str:
        """The node's text, unindented, below as many lines as it had above it."""
        source = b"".join(self._lines)
        start, end = self._span(self._node)
        for low, high, text in sorted(self._replacements, reverse=True):
            source = source[:low] + text + source[high:]
            end += len(text) - (high - low)
        first = self._lines[self._node.lineno - 1].decode()
        indent = first[: len(first) - len(first.lstrip())]
        above = "".join(f"@{ast.unparse(decorator)}\n" for decorator in decorators)
        padding = "\n" * (self._node.lineno - 1 - above.count("\n"))
        return padding + above + source[start:end].decode().replace(f"\n{indent}", "\n")


def _defaults(node: FunctionNode, function: FunctionType) -> Iterator[tuple[ast.expr, Any]]:
    yield from zip(node.args.defaults, function.__defaults__ or (), strict=False)
    for parameter, expression in zip(node.args.kwonlyargs, node.args.kw_defaults, strict=True):
        if expression is not None:
            yield expression, (function.__kwdefaults__ or {})[parameter.arg]


def _names(nodes: Iterable[ast.AST]) -> set[str]:
    parts = (part for node in nodes for part in ast.walk(node))
    return {p.id for p in parts if isinstance(p, ast.Name) and isinstance(p.ctx, ast.Load)}
