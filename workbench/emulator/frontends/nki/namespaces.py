"""Builds the modules below `nki` from the files that implement them."""

from __future__ import annotations

import functools
import importlib
import inspect
import pkgutil
from collections.abc import Callable, Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from workbench.core.arguments import suggest
from workbench.core.platform.capabilities import NKI_VERSIONS
from workbench.core.platform.environment import variable
from workbench.emulator.frontends.nki.signatures import NAMES as LEGACY_NAMES
from workbench.emulator.machine.cores import current_core, inside_kernel
from workbench.emulator.rules.operands import document_faults

# The package or file behind each module, parents before children.
_SOURCES = {
    "nki.language": "frontends.nki.language",
    "nki.isa": "isa",
    "nki.isa.constants": "isa.constants",
    "nki.lnc": "isa.lnc",
    "nki.collectives": "isa.collectives",
    "nki.compiler": "frontends.nki.compiler",
    "nki.dtype": "frontends.nki.language.types",
    "nki.typing": "frontends.nki.annotations",
}

_APART = ("isa.collectives", "isa.lnc")  # the other files of isa/ make up nki.isa

NOT_EMULATED = {
    "nki.experimental": "AWS publishes no reference for it",
}

# Names that other array languages lead people to expect.
_GUESSES = {
    "cast": "nl.copy(x, dtype=...)",
    "clip": "nl.minimum(nl.maximum(x, low), high)",
    "dot": "nl.matmul(x, y, transpose_x=True)",
    "empty": "nl.ndarray",
}


def _version() -> str:
    """The running kernel's, so that it can choose its spelling as it would under that release."""
    if inside_kernel():
        return current_core().settings.nki_version
    return variable("WORKBENCH_NKI_VERSION") or NKI_VERSIONS[-1]


def _find_missing(module: ModuleType, name: str) -> str:
    path = f"{module.__name__}.{name}"
    if path == "nki.__version__":
        return f"{_version()}.0+emulator"
    if path in NOT_EMULATED:
        raise AttributeError(f"{path} is not emulated: {NOT_EMULATED[path]}")
    if name in LEGACY_NAMES:
        raise AttributeError(
            f"{path} belongs to the legacy NKI API and is gone. Use {LEGACY_NAMES[name]}"
        )
    if name in _GUESSES:
        raise AttributeError(f"{module.__name__} has no name {name!r}. Use {_GUESSES[name]}")
    hint = "" if name.startswith("_") else suggest(name, module.__all__)
    raise AttributeError(f"{module.__name__} has no name {name!r}{hint}")


def new_module(
    name: str, names: Mapping[str, Any], missing: Callable[[ModuleType, str], str] = _find_missing
) -> ModuleType:
    module = ModuleType(name, f"The workbench's emulation of {name}.")
    module.__dict__.update(
        names,
        __all__=sorted(names),
        __path__=[],
        __spec__=ModuleSpec(name, None, is_package=True),
        __getattr__=functools.partial(missing, module),
    )
    return module


@functools.cache
def submodule(name: str) -> ModuleType:
    source = importlib.import_module(f"workbench.emulator.{_SOURCES[name]}")
    return new_module(name, _public_names(source))


def _public_names(source: ModuleType) -> dict[str, Any]:
    """The instructions and `public` functions of a file or a folder, and what `__all__` adds."""
    names = {public: getattr(source, public) for public in getattr(source, "__all__", ())}
    for name, value in vars(source).items():
        is_marked = inspect.isfunction(value) and hasattr(value, "is_public")
        if is_marked and value.__module__ == source.__name__ and not name.startswith("_"):
            names[name] = value
            if source.__name__.startswith("workbench.emulator.isa"):
                document_faults(value)
    for part in pkgutil.iter_modules(getattr(source, "__path__", []), f"{source.__name__}."):
        if part.name.removeprefix("workbench.emulator.") not in _APART:
            names |= _public_names(importlib.import_module(part.name))
    return names


def build_modules() -> dict[str, ModuleType]:
    """Each module by its full name, parents before children."""
    return {"nki": new_module("nki", {})} | {name: submodule(name) for name in _SOURCES}
