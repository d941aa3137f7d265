"""Writes a kernel into a job folder: its source, and only the helpers and values that it uses.

The rest of its module or notebook stays behind, so that may import what the SDK's Python lacks.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from enum import Enum
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from workbench.core.process.user_code import (
    attributes_used,
    closure_of,
    fields_of,
    globals_used,
    home_of,
    methods_of,
    package_of,
    recipe_of,
)
from workbench.core.values.arrays import as_array
from workbench.runners.nki_objects import Origins, jit_parts, without_cache
from workbench.runners.sdk.sources import Excerpt, Excerpts
from workbench.runners.sdk.worker import Encoder


class Bundle(Encoder):
    def __init__(self, folder: Path, suffix: str) -> None:
        """`suffix` goes on the name of every function, so that no cache knows it."""
        super().__init__(folder, "input")
        self.definitions: list[dict[str, Any]] = []
        self.files: dict[str, str] = {}  # the user's file, by the name of its excerpt's module
        self._suffix = suffix
        self._origins = Origins()
        self._excerpts = Excerpts()
        self._views: dict[int, tuple[Any, np.ndarray]] = {}
        self._numbers: dict[Any, int] = {}
        self._modules: list[tuple[ModuleType, dict[str, Any]]] = []
        self._attributes: set[str] = set()  # every attribute name in the code so far

    def finish(self) -> list[dict[str, Any]]:
        """Fill in what is used of the user's modules, and return all definitions."""
        while missing := [
            (module, names, name)
            for module, names in self._modules
            for name in sorted(self._attributes.intersection(vars(module)).difference(names))
        ]:
            for module, names, name in missing:
                names[name] = self._named(name, getattr(module, name), module.__name__)
        return self.definitions

    def encode_other(self, value: Any) -> Any:
        value = without_cache(value)
        if hasattr(type(value), "__array__"):
            return self._foreign_array(value)
        if name := self._origins.nki_name(value):
            return ["import", *name]
        if parts := jit_parts(value):
            return ["call", ["import", "nki", "jit"], self.encode(parts[:1]), self.encode({})]
        if isinstance(value, Enum):
            return ["call", *map(self.encode, (getattr, (type(value), value.name), {}))]
        if recipe := recipe_of(value):
            return ["call", *map(self.encode, recipe)]
        if self._origins.is_library(home_of(value)):
            return self._from_library(value)
        if isinstance(value, FunctionType | type | ModuleType):
            return ["definition", self._define(value)]
        return ["instance", self.encode(type(value)), self.encode(fields_of(value))]

    def _foreign_array(self, value: Any) -> Any:
        """As an array over the same memory, so that what the kernel writes reaches `value`."""
        if id(value) not in self._views:
            self._views[id(value)] = value, np.asarray(as_array(value))
        return self._array(self._views[id(value)][1])

    def _from_library(self, value: Any) -> Any:
        if package_of(home_of(value)) == "workbench":
            raise TypeError(
                "this is part of the workbench or of its emulator, as a Spec or with_schedule's "
                "result is, and the SDK's process has neither"
            )
        if isinstance(value, ModuleType):
            return ["import", value.__name__, ""]
        name = getattr(value, "__name__", None) or getattr(value, "_name", None) or ""
        module = getattr(value, "__module__", None) or home_of(value)
        # The package first, as its private modules differ between versions.
        for place in (package_of(module), module):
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
        definition: dict[str, Any] = {"module": module, "name": "", "early": {}, "late": {}}
        self.definitions.append(definition)
        if isinstance(value, ModuleType):
            self._modules.append((value, definition["late"]))
            return number

        functions = [value] if isinstance(value, FunctionType) else methods_of(value)
        used: dict[str, Any] = {}
        for function in functions:
            used |= globals_used(function) | closure_of(function)
        used.pop("__class__", None)
        home = getattr(sys.modules.get(value.__module__), "__dict__", {})
        scope = (functions[0].__globals__ if functions else home) | used
        if isinstance(value, FunctionType):
            excerpt = self._excerpts.of_function(value, self._suffix)
        else:
            excerpt = self._excerpts.of_class(value, scope)
        self._write(module, excerpt, value.__name__)
        self._attributes.update(*map(attributes_used, functions))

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


@contextlib.contextmanager
def naming(what: str) -> Iterator[None]:
    """Say where a value that cannot be sent came from."""
    try:
        yield
    except TypeError as error:
        raise TypeError(f"{what}: {error}") from None
