"""Which code is the user's own, and what each function of it uses, by its bytecode.

Whatever checks, ships, copies or fingerprints a kernel learns here what belongs to it.
"""

import contextlib
import dataclasses
import dis
import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any

NKI_PACKAGES = ("nki", "neuronxcc")
ALWAYS_LIBRARIES = sys.stdlib_module_names | {*NKI_PACKAGES, "numpy", "ml_dtypes", "torch", "jax"}
_OWN_KERNELS = ("workbench.kernels", "workbench.studies.probes.kernels")
_LOADS_GLOBAL = ("LOAD_GLOBAL", "LOAD_NAME")
_LOADS_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")


def package_of(module: str) -> str:
    return module.partition(".")[0]


def home_of(value: Any) -> str:
    """The name of the module that holds a function's, a class's or an object's code."""
    if isinstance(value, FunctionType):
        return value.__globals__.get("__name__", "__main__")
    if isinstance(value, ModuleType):
        return value.__name__
    module = (value if isinstance(value, type) else type(value)).__module__
    return module if isinstance(module, str) else "builtins"  # as for Cython's functions


def is_library(module: str) -> bool:
    """True of an installed package without kernel code, which is used as it is."""
    package = package_of(module)
    if package == "workbench":
        return not module.startswith(_OWN_KERNELS)
    if package in ALWAYS_LIBRARIES:
        return True
    folders = PurePath(getattr(sys.modules.get(package), "__file__", None) or "").parts
    if package == "__main__" or not {"site-packages", "dist-packages"}.intersection(folders):
        return False
    modules = (module for name, module in list(sys.modules.items()) if package_of(name) == package)
    return not any(
        issubclass(type(value), ModuleType) and package_of(value.__name__) in NKI_PACKAGES
        for module in modules
        for value in list(getattr(module, "__dict__", {}).values())
    )


def plain(value: Any) -> Any:
    """The function under decorators, `functools.partial`, a property or a method."""
    for _ in range(20):  # a wrapper could name itself
        if isinstance(value, functools.partial | functools.cached_property):
            value = value.func
        elif isinstance(value, property):
            value = value.fget
        elif inspect.ismethod(value) or isinstance(value, staticmethod | classmethod):
            value = value.__func__
        elif "__wrapped__" in getattr(value, "__dict__", ()):
            value = value.__wrapped__
        else:
            break
    return value


def options_set(config: Any) -> dict[str, Any]:
    """A data class's fields that differ from their defaults."""
    return {k: v for k, v in vars(config).items() if v != getattr(type(config), k, None)}


def recipe_of(value: Any) -> tuple[Any, tuple[Any, ...], dict[str, Any]] | None:
    """The call that makes it, if it merely holds other values: a function and its arguments."""
    if isinstance(value, functools.partial):
        return functools.partial, (value.func, *value.args), value.keywords
    if isinstance(value, staticmethod | classmethod):
        return type(value), (value.__func__,), {}
    if isinstance(value, property):
        return property, (value.fget, value.fset, value.fdel), {}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value), tuple(value), {}
    if type(value).__module__.endswith("nki.compiler") and dataclasses.is_dataclass(value):
        return type(value), (), options_set(value)
    if inspect.ismethod(value) and getattr(value.__self__, value.__name__, None) == value:
        return getattr, (value.__self__, value.__name__), {}
    return None


def place_of(function: Any) -> tuple[str, int]:
    """The file and line of its definition, or an empty file for a callable without code."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return (code.co_filename, code.co_firstlineno) if code else ("", 0)


def kernel_name(function: Any) -> str:
    return getattr(function, "__name__", type(function).__name__)


def codes_in(code: CodeType) -> Iterator[CodeType]:
    """The code itself, and that of everything nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


@functools.lru_cache(maxsize=512)  # every launch asks, and disassembly is slow
def _steps(code: CodeType) -> list[tuple[str, Any]]:
    steps = (step for part in codes_in(code) for step in dis.get_instructions(part))
    return [(step.opname, step.argval) for step in steps if step.opname != "EXTENDED_ARG"]


def globals_used(function: FunctionType) -> dict[str, Any]:
    names = (name for op, name in _steps(function.__code__) if op in _LOADS_GLOBAL)
    return {name: function.__globals__[name] for name in names if name in function.__globals__}


def attributes_used(function: FunctionType) -> set[str]:
    return {name for op, name in _steps(function.__code__) if op in _LOADS_ATTRIBUTE}


def imports_of(function: FunctionType) -> Iterator[tuple[str, Any, int]]:
    """The module, the names and the level of each import statement in its body."""
    steps = _steps(function.__code__)
    for (_, level), (_, names), (op, module) in zip(steps, steps[1:], steps[2:], strict=False):
        if op == "IMPORT_NAME":
            yield module, names, level


def closure_of(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # a variable that was never assigned
            values[name] = cell.cell_contents
    return values


def values_named(function: FunctionType) -> Iterator[Any]:
    """The value of each global and enclosing name that it uses, and of each `module.name`.

    NKI's modules stand for their members, some of which both of its APIs share.
    """
    enclosing, value = closure_of(function), None
    for op, name in _steps(function.__code__):
        if op in _LOADS_ATTRIBUTE and isinstance(value, ModuleType):
            in_nki, value = package_of(value.__name__) in NKI_PACKAGES, vars(value).get(name)
            if in_nki and not isinstance(value, ModuleType):
                value = None
        elif op in _LOADS_GLOBAL:
            value = function.__globals__.get(name)
        else:
            value = enclosing.get(name) if op == "LOAD_DEREF" else None
        if value is not None:
            yield value


def functions_used(
    roots: Iterable[Any], skips: Callable[[str], bool] = is_library
) -> Iterator[FunctionType]:
    """Nearest first: functions by their names, and methods by the attribute names in use.

    The walk does not enter a module whose name `skips` accepts.
    """
    pending, skips = list(roots), functools.cache(skips)
    seen: set[FunctionType] = set()
    classes: dict[type, None] = {}
    attributes = {"__init__", "__post_init__", "__call__"}
    while pending:
        count = len(seen), len(classes)
        for value in map(plain, pending):  # which grows as it is walked
            if not isinstance(value, FunctionType):
                bases = (value if isinstance(value, type) else type(value)).__mro__
                classes.update((base, None) for base in bases if not skips(home_of(base)))
            elif not skips(home_of(value)) and value not in seen:
                seen.add(value)
                yield value
                attributes |= attributes_used(value)
                pending += [*values_named(value), *filter(callable, value.__defaults__ or ())]
        members = (m for owner in classes for name, m in vars(owner).items() if name in attributes)
        pending = list(members) if count != (len(seen), len(classes)) else []


def fields_of(instance: Any) -> dict[str, Any]:
    """An object's attributes, whether in its dict or in slots."""
    state = object.__getstate__(instance)
    parts = state if isinstance(state, tuple) else (state,)
    return {name: value for part in parts if part for name, value in part.items()}


def methods_of(kind: type) -> list[FunctionType]:
    """Those in the class's own source. Python 3.14 adds one that evaluates its annotations."""
    members = (getattr(m, "fget", None) or getattr(m, "__func__", m) for m in vars(kind).values())
    return [
        member
        for member in members
        if isinstance(member, FunctionType) and home_of(member) == kind.__module__
        if member.__name__ != "__annotate__"
    ]
