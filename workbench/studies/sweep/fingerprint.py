"""A digest of functions and values that is the same in every process.

A pickle's is not: it holds the names of notebook cells, and depends on which objects are shared.
"""

from __future__ import annotations

import contextlib
import copyreg
import hashlib
import linecache
import random
import sys
from collections.abc import Iterator
from enum import Enum
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from workbench.core.process.user_code import (
    closure_of,
    codes_in,
    fields_of,
    globals_used,
    home_of,
    imports_of,
    package_of,
    plain,
)
from workbench.core.values.arrays import as_array
from workbench.runners.rebind import Origins, jit_parts

_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, slice, np.generic, np.dtype)
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_DEEPEST = 150
_NOT_BEHAVIOUR = ("__annotate__", "__annotate_func__", "__loader__")


class Fingerprints:
    """They follow the user's helpers and constants. A library's code counts by name alone."""

    def __init__(self) -> None:
        self._origins = Origins()

    def of_study(self, value: Any) -> str:
        """Random generators count by type alone, as an interrupted sweep has moved them on."""
        return self._digest(value, _GENERATORS)

    def of_values(self, values: dict[str, Any]) -> str | None:
        """None if it holds a value that cannot be told from another, such as an open file."""
        digest = self._digest(sorted(values.items()), ())
        return digest if self._complete else None

    def _digest(self, value: Any, unread: tuple[type, ...]) -> str:
        self._unread, self._complete = unread, True
        self._within: list[int] = []  # the data that is being described, outermost first
        self._numbers: dict[int, int] = {}
        self._pending: list[Any] = []
        parts = [self._describe(value)]
        # Code is described once and in turn, so that no chain of helpers is too long.
        parts += [self._code(code) for code in self._pending]
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]

    def _describe(self, value: Any) -> Any:
        value = as_array(value)
        if isinstance(value, _PLAIN) and self._origins.is_library(home_of(value)):
            return repr(value)
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).hexdigest()
        if name := self._origins.nki_name(value):
            return name
        if isinstance(value, FunctionType | ModuleType | type):
            if id(value) not in self._numbers:
                self._numbers[id(value)] = len(self._pending)
                self._pending.append(value)
            return "code", self._numbers[id(value)]
        if id(value) in self._within:
            return "itself", self._within.index(id(value))
        if len(self._within) > _DEEPEST:
            self._complete = False
            return None
        self._within.append(id(value))
        description = self._data(value)
        self._within.pop()
        return description

    def _data(self, value: Any) -> Any:
        if type(value) in (tuple, list, dict):
            parts = value.items() if isinstance(value, dict) else value
            return [self._describe(part) for part in parts]
        if isinstance(value, set | frozenset):  # whose order differs between processes
            parts = sorted(value, key=lambda part: getattr(part, "__qualname__", repr(part)))
            return [self._describe(part) for part in parts]
        if isinstance(value, self._unread):
            return type(value).__name__
        return self._describe(jit_parts(value) or (type(value), self._state(value)))

    def _state(self, value: Any) -> Any:
        if isinstance(value, Enum):
            return value.name, value.value
        try:
            reducer = copyreg.dispatch_table.get(type(value))  # as NumPy's ufuncs have
            reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception:  # such as a property, or an open file
            self._complete &= plain(value) is not value
            reduced = ""
        if isinstance(reduced, str):
            return reduced, plain(value) if plain(value) is not value else None
        state = [list(part) if isinstance(part, Iterator) else part for part in reduced]
        # A class of the user's may leave fields out of its pickle.
        return state, None if self._origins.is_library(home_of(value)) else fields_of(value)

    def _code(self, value: FunctionType | ModuleType | type) -> Any:
        home = home_of(value)
        library = self._origins.is_library(home)
        if library and not getattr(value, "__closure__", None):
            release = getattr(sys.modules.get(package_of(home)), "__version__", "")
            return home, getattr(value, "__qualname__", ""), str(release)
        if not isinstance(value, FunctionType):
            members = {
                name: member
                for name, member in vars(value).items()
                if name[:2] != "__" or (callable(plain(member)) and name not in _NOT_BEHAVIOUR)
            }
            return value.__name__, self._describe((members, getattr(value, "__bases__", ())))
        program = list(map(_without_places, codes_in(value.__code__))), _allowances(value)
        reached = () if library else (globals_used(value), list(_imported(value)), vars(value))
        defaults = value.__defaults__, value.__kwdefaults__
        return self._describe((program, defaults, reached, closure_of(value)))


def _without_places(code: CodeType) -> tuple[Any, ...]:
    """All that its source says, apart from comments and where it stands."""
    constants = [constant for constant in code.co_consts if type(constant) is not CodeType]
    names = code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
    return code.co_code, code.co_exceptiontable, constants, names, counts


def _allowances(function: FunctionType) -> list[str]:
    """The comments that accept findings, which decide whether a point can be best."""
    code = function.__code__
    last = max(end or 0 for part in codes_in(code) for _, end, _, _ in part.co_positions())
    lines = linecache.getlines(code.co_filename)[code.co_firstlineno - 1 : last]
    return [line for line in lines if "workbench:" in line]


def _imported(function: FunctionType) -> Iterator[ModuleType]:
    """The modules of the import statements in its body."""
    for module, names, level in imports_of(function):
        with contextlib.suppress(Exception):  # a point that gets that far reports it
            yield __import__(module, function.__globals__, {}, names, level)
