"""Supplies `neuronxcc.nki` where nothing else does, and explains an import that must fail."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from workbench.emulator.frontends.legacy.modules import PACKAGE


class LastFinder:
    """It comes last in `sys.meta_path`, so it is asked only for what no installed package has."""

    def __init__(self, modules: Mapping[str, ModuleType]) -> None:
        self._modules = modules

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        parent, _, child = name.rpartition(".")
        is_missing = name in ("neuronxcc", PACKAGE) or self._is_ours(parent)
        if is_missing and name in self._modules:
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        if self._is_ours(parent):
            try:
                getattr(sys.modules[parent], child)
            except AttributeError as error:
                # With a name, Python would swap this for its own "cannot import name".
                raise ModuleNotFoundError(str(error)) from None
        return None

    def _is_ours(self, name: str) -> bool:
        return name in self._modules and sys.modules.get(name) is self._modules[name]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return self._modules[spec.name]

    def exec_module(self, module: ModuleType) -> None:
        """The module is complete already."""
