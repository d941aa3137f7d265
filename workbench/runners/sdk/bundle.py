"""Writes a kernel into a job folder: its source, and only the helpers and values that it uses.

The rest of its module or notebook stays behind, so that may import what the SDK's Python lacks.
"""

import ast
import contextlib
import linecache
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from workbench.analysis.source import FunctionNode, Sources
from workbench.core.process import user_code
from workbench.core.values.arrays import as_array
from workbench.emulator.machine.sdk_values import SdkValue
from workbench.runners.jit import jit
from workbench.runners.rebind import Origins, jit_parts, kernel_options, without_cache
from workbench.runners.sdk.worker import Encoder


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
        for method in user_code.methods_of(kind):
            if method.__code__.co_filename == file:
                self._function_node(method)  # which refuses a file that has changed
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
            self._compiled[file] = set(user_code.codes_in(module))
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


class Bundle(Encoder):
    def __init__(self, folder: Path, suffix: str) -> None:
        """`suffix` goes on the name of every function, so that no cache knows it."""
        super().__init__(folder, "input")
        self.definitions: list[dict[str, Any]] = []
        self.files: dict[str, str] = {}  # the user's file, by the name of its excerpt's module
        self.unemulated: set[str] = set()  # names that only the SDK has
        self._suffix = suffix
        self._origins = Origins()
        self._excerpts = Excerpts()
        self._views: dict[int, tuple[Any, np.ndarray]] = {}
        self._numbers: dict[Any, int] = {}
        self._attributes: set[str] = set()  # every attribute name in the code so far

    def finish(self) -> list[dict[str, Any]]:
        """Add each attribute in use as it stands now, and return all definitions."""
        while missing := [
            (owner, members, name)
            for owner, number in self._numbers.items()
            for members in [self.definitions[number]["members"]]
            for name in sorted(self._attributes.intersection(vars(owner)).difference(members))
            if not _is_in_source(owner, vars(owner)[name])
        ]:
            for owner, members, name in missing:
                members[name] = self._named(name, vars(owner)[name], owner.__name__)
        return self.definitions

    @property
    def nki_modules(self) -> list[str]:
        """Those that the code may reach as attributes, which they are only once imported."""
        ours = (name for name in sorted(sys.modules) if name.startswith("nki."))
        return [name for name in ours if self._attributes.issuperset(name.split(".")[1:])]

    def encode_other(self, value: Any) -> Any:
        value = without_cache(value)
        if isinstance(value, SdkValue):
            self.unemulated.add(value.sdk_name)
            return self._call(*value.sdk_call)
        if hasattr(type(value), "__array__"):
            return self._foreign_array(value)
        if name := self._origins.nki_name(value):
            return ["import", *name]
        if parts := jit_parts(value):
            return self._call(jit, parts[:1], kernel_options(value))
        if isinstance(value, Enum):
            return self._call(getattr, (type(value), value.name), {})
        if recipe := user_code.recipe_of(value):
            return self._call(*recipe)
        if self._origins.is_library(user_code.home_of(value)):
            return self._from_library(value)
        if isinstance(value, FunctionType | type | ModuleType):
            return ["definition", self._define(value)]
        return ["instance", self.encode(type(value)), self.encode(user_code.fields_of(value))]

    def _call(self, function: Any, args: Any, kwargs: Any) -> Any:
        if function is getattr:
            return ["member", *map(self.encode, args)]
        return ["call", *map(self.encode, (function, args, kwargs))]

    def _foreign_array(self, value: Any) -> Any:
        """As an array over the same memory, so that what the kernel writes reaches `value`."""
        if id(value) not in self._views:
            self._views[id(value)] = value, np.asarray(as_array(value))
        return self._array(self._views[id(value)][1])

    def _from_library(self, value: Any) -> Any:
        if user_code.package_of(user_code.home_of(value)) == "workbench":
            raise TypeError(
                "this is part of the workbench or of its emulator, as a Spec or with_schedule's "
                "result is, and the SDK's process has neither"
            )
        if isinstance(value, ModuleType):
            return ["import", value.__name__, ""]
        name = getattr(value, "__name__", None) or getattr(value, "_name", None) or ""
        module = getattr(value, "__module__", None) or user_code.home_of(value)
        # The package first, as its private modules differ between versions.
        for place in (user_code.package_of(module), module):
            loaded = sys.modules.get(place)
            if self._origins.is_library(place) and getattr(loaded, name, 0) is value:
                return ["import", place, name]
        raise TypeError(
            f"a {type(value).__name__} cannot be sent to the SDK's process. Numbers, strings, "
            "arrays, containers, and your own functions, classes and their instances can"
        )

    def _define(self, value: FunctionType | type | ModuleType) -> int:
        if value in self._numbers:
            return self._numbers[value]
        number = self._numbers[value] = len(self.definitions)
        module = f"shipped_{number}{self._suffix}"
        definition: dict[str, Any] = {"module": module, "name": ""}
        definition |= {part: {} for part in ("early", "late", "members")}
        self.definitions.append(definition)
        if isinstance(value, ModuleType):
            return number

        functions = [value] if isinstance(value, FunctionType) else user_code.methods_of(value)
        used: dict[str, Any] = {}
        for function in functions:
            used |= user_code.globals_used(function) | user_code.closure_of(function)
        used.pop("__class__", None)
        home = getattr(sys.modules.get(value.__module__), "__dict__", {})
        scope = (functions[0].__globals__ if functions else home) | used
        if isinstance(value, FunctionType):
            excerpt = self._excerpts.of_function(value, self._suffix)
        else:
            excerpt = self._excerpts.of_class(value, scope)
        self._write(module, excerpt, value.__name__)
        self._attributes.update(*map(user_code.attributes_used, functions))

        definition["name"] = excerpt.name
        for part, values in (("early", excerpt.early), ("late", used)):
            definition[part] = {k: self._named(k, v, value.__name__) for k, v in values.items()}
        for name in sorted(excerpt.wanted.intersection(scope).difference(used)):
            if self._origins.nki_name(scope[name]):  # annotations matter only if they are NKI's
                definition["late"][name] = self.encode(scope[name])
        return number

    def _write(self, module: str, excerpt: Excerpt, name: str) -> None:
        try:
            compile(excerpt.text, excerpt.file, "exec")
        except SyntaxError as error:
            raise TypeError(f"{name} cannot stand apart from its scope: {error.msg}") from None
        (self.folder / f"{module}.py").write_text(excerpt.text, encoding="utf-8")
        self.files[module] = excerpt.file

    def _named(self, name: str, value: Any, user: str) -> Any:
        with naming(f"{user} uses {name}"):
            return self.encode(value)


def _is_in_source(owner: Any, member: Any) -> bool:
    """Whether a class statement makes it again. Its data may have been assigned since."""
    if not isinstance(owner, type):
        return False
    if name := getattr(user_code.plain(member), "__qualname__", ""):
        return name.startswith(f"{owner.__qualname__}.")
    return issubclass(owner, Enum) or hasattr(type(member), "__get__")


@contextlib.contextmanager
def naming(what: str) -> Iterator[None]:
    """Say where a value that cannot be sent came from."""
    try:
        yield
    except TypeError as error:
        raise TypeError(f"{what}: {error}") from None
