"""Builds the modules below `nki` from the files that implement them."""

from __future__ import annotations

import importlib
import pkgutil
from types import ModuleType

from workbench.emulator import collectives, isa, language


def _gather(name: str, sources: list[ModuleType]) -> ModuleType:
    module = ModuleType(name, f"The workbench's emulation of {name}.")
    names = {public: getattr(source, public) for source in sources for public in source.__all__}
    module.__dict__.update(names, __all__=sorted(names), __path__=[])
    return module


def _files(package: ModuleType) -> list[ModuleType]:
    found = pkgutil.iter_modules(package.__path__, f"{package.__name__}.")
    return [importlib.import_module(file.name) for file in found]


def build_submodules() -> dict[str, ModuleType]:
    """Each module by its full name, parents before children."""
    sources = {
        "nki.language": _files(language),
        "nki.isa": _files(isa),
        "nki.collectives": _files(collectives),
        "nki.isa.constants": [importlib.import_module("workbench.emulator.isa.constants")],
    }
    return {name: _gather(name, files) for name, files in sources.items()}
