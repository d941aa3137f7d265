"""Writes a kernel into a job folder: its source, and only the helpers and values that it uses.

The rest of its module or notebook stays behind, so that may import what the SDK's Python lacks.
"""

import ast
import contextlib
import copy
import linecache
import pickle
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import Enum
from pathlib import Path
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from workbench.analysis.source import FunctionNode, Sources
from workbench.core.process import user_code
from workbench.core.values.arrays import as_array, is_array
from workbench.emulator.machine.sdk_values import SdkValue
from workbench.runners.jit import jit
from workbench.runners.rebind import Origins, jit_parts, kernel_options, without_cache
from workbench.runners.sdk.worker import Reader, Writer

# A file, a definition in it, and the values that the definition itself needs.
Excerpt = tuple[str, FunctionNode | ast.ClassDef, dict[str, Any]]


class Excerpts:
    def __init__(self) -> None:
        self._sources = Sources()
        self._compiled: dict[str, set[CodeType]] = {}

    def of_function(self, function: FunctionType, suffix: str) -> Excerpt:
        """The function without its decorators, and with its defaults as they were evaluated."""
        node = copy.deepcopy(self._function_node(function))
        early: dict[str, Any] = {}

        def spelt(value: Any) -> ast.expr:
            if value is None or type(value) in (bool, int, float, str):
                return ast.Constant(value)
            early[placeholder := f"default_{len(early)}{suffix}"] = value
            return ast.Name(placeholder, ast.Load())

        given, named = node.args, function.__kwdefaults__ or {}
        given.defaults = list(map(spelt, function.__defaults__ or ()))
        given.kw_defaults = [
            spelt(named[k.arg]) if k.arg in named else None for k in given.kwonlyargs
        ]
        if isinstance(node, ast.FunctionDef):
            node.name, node.decorator_list = node.name + suffix, []
        return function.__code__.co_filename, node, early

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
        return (
            file,
            node,
            {n: scope[n] for n in sorted(_names(at_once) - {node.name}) if n in scope},
        )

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


def _cut(file: str, node: FunctionNode | ast.ClassDef, name: str) -> str:
    """The head as the node has it, then the body as the file has it, on the same lines."""
    if isinstance(node, ast.Lambda):
        return "\n" * (node.lineno - 1) + f"{name} = {ast.unparse(node)}\n"
    head, first = copy.copy(node), node.body[0]
    head.body = []
    text = "\n" * (node.lineno - 1 - len(node.decorator_list)) + ast.unparse(head)
    top = min(part.lineno for part in (first, *getattr(first, "decorator_list", ())))
    body = "".join(linecache.getlines(file)[top - 1 : node.end_lineno]).encode()
    if body[: first.col_offset].strip():  # it shares a line with the head. Columns count bytes
        body = body[first.col_offset :]
        return "\n" * (top - node.lineno) + f"{text} {body.decode()}\n"
    return text + "\n" * (top - node.lineno) + f"{body.decode()}\n"


def _names(nodes: Iterable[ast.AST]) -> set[str]:
    parts = (part for node in nodes for part in ast.walk(node))
    return {p.id for p in parts if isinstance(p, ast.Name) and isinstance(p.ctx, ast.Load)}


class Bundle(Writer):
    def __init__(self, folder: Path, suffix: str) -> None:
        """`suffix` goes on the name of every function, so that no cache knows it."""
        super().__init__(folder, "input")
        self.files: dict[str, str] = {}  # the user's file, by the name of its excerpt's module
        self.constants: list[str] = []  # the files of arrays that are more than tensor arguments
        self.unemulated: set[str] = set()  # names that only the SDK has
        self._suffix = suffix
        self._origins = Origins()
        self._excerpts = Excerpts()
        self._sent: list[tuple[Any, set[str]]] = []  # each definition, with its attributes so far
        self._unsent: list[tuple[str, Any, str, Any]] = []  # a user, then an owner, name and value
        self._attributes: set[str] = set()  # every attribute name in the code so far

    def of_launch(
        self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], options: Any
    ) -> bytes:
        """For `Reader.link`. The tensors come last, so that every array before is a constant."""
        others = [value for value in (*args, *kwargs.values()) if not is_array(value)]
        self.dump((SimpleNamespace(), "kernel", [function, options]))
        self._unsent.append(("the launch", SimpleNamespace(), "an argument", others))
        while self._unsent:
            user, *binding = self._unsent.pop()
            with _naming(f"{user} uses {binding[1]}"):
                self.dump(tuple(binding))
            if not self._unsent:
                self._add_attributes()
        self.constants = list(self.arrays)
        return self.dumps([function, tuple(args), dict(kwargs), options])

    def _add_attributes(self) -> None:
        """Those in use, as they stand now."""
        for owner, sent in self._sent:
            for name in sorted(self._attributes.intersection(vars(owner)) - sent):
                sent.add(name)
                if not _is_in_source(owner, member := vars(owner)[name]):
                    self._unsent.append((owner.__name__, owner, name, member))

    @property
    def nki_modules(self) -> list[str]:
        """Those that the code may reach as attributes, which they are only once imported."""
        ours = (name for name in sorted(sys.modules) if name.startswith("nki."))
        return [name for name in ours if self._attributes.issuperset(name.split(".")[1:])]

    def reducer_override(self, value: Any) -> Any:
        home = user_code.home_of(value := without_cache(value))
        if isinstance(value, SdkValue):
            self.unemulated.add(value.sdk_name)
            return Reader.call, value.sdk_call
        if isinstance(value, np.dtype):
            return Reader.dtype, (value.name,)
        if hasattr(type(value), "__array__"):
            return self.of_array(value, np.asarray(as_array(value)))
        if name := self._origins.nki_name(value):
            return Reader.imported, name
        if parts := jit_parts(value):
            return Reader.call, (jit, parts[:1], kernel_options(value))
        if isinstance(value, Enum):
            return getattr, (type(value), value.name)
        if recipe := user_code.recipe_of(value):
            return Reader.call, recipe
        if self._origins.is_library(home):
            return self._from_library(value, home)
        is_code = isinstance(value, FunctionType | type | ModuleType)
        return (Reader.definition, self._define(value)) if is_code else NotImplemented

    def _from_library(self, value: Any, home: str) -> Any:
        if user_code.package_of(home) == "workbench" and home != Reader.__module__:
            raise TypeError(
                "this is part of the workbench or of its emulator, as a Spec or with_schedule's "
                "result is, and the SDK's process has neither"
            )
        if isinstance(value, ModuleType):
            return Reader.imported, (home, "")
        # By its package where that has it, as private modules differ between versions.
        package = user_code.package_of(getattr(value, "__module__", None) or home)
        name = str(getattr(value, "__name__", ""))
        is_public = package != "builtins" and getattr(sys.modules.get(package), name, 0) is value
        return (Reader.imported, (package, name)) if is_public else NotImplemented

    def _define(self, value: FunctionType | type | ModuleType) -> tuple[str, str, dict[str, Any]]:
        module = f"shipped_{len(self._sent)}{self._suffix}"
        self._sent.append((value, set()))
        if isinstance(value, ModuleType):
            return module, "", {}
        functions = [value] if isinstance(value, FunctionType) else user_code.methods_of(value)
        used: dict[str, Any] = {}
        for function in functions:
            used |= user_code.globals_used(function) | user_code.closure_of(function)
            self._attributes |= user_code.attributes_used(function)
        used.pop("__class__", None)
        home = getattr(sys.modules.get(value.__module__), "__dict__", {})
        scope = (functions[0].__globals__ if functions else home) | used
        if isinstance(value, FunctionType):
            file, node, early = self._excerpts.of_function(value, self._suffix)
        else:
            file, node, early = self._excerpts.of_class(value, scope)
        name = getattr(node, "name", f"anonymous{self._suffix}")
        try:
            compile(text := _cut(file, node, name), file, "exec")
        except SyntaxError as error:
            problem = f"{value.__name__} cannot stand apart from its scope: {error.msg}"
            raise TypeError(problem) from None
        (self.folder / f"{module}.py").write_text(text, encoding="utf-8")
        self.files[module] = file
        # Bytecode does not show the names in annotations, which matter only if they are NKI's.
        used |= {
            n: scope[n] for n in sorted(_names([node])) if self._origins.nki_name(scope.get(n))
        }
        self._unsent += [(value.__name__, module, key, each) for key, each in used.items()]
        return module, name, early


def _is_in_source(owner: Any, member: Any) -> bool:
    """Whether a class statement makes it again. Its data may have been assigned since."""
    if not isinstance(owner, type):
        return False
    if name := getattr(user_code.plain(member), "__qualname__", ""):
        return name.startswith(f"{owner.__qualname__}.")
    return issubclass(owner, Enum) or hasattr(type(member), "__get__")


@contextlib.contextmanager
def _naming(what: str) -> Iterator[None]:
    """Say where a value that cannot be sent came from."""
    try:
        yield
    except (TypeError, pickle.PicklingError) as error:
        raise TypeError(f"{what}, which cannot be sent to the SDK's process: {error}") from None
