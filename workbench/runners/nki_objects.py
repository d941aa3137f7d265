"""Recognises NKI's own objects, ours or AWS's, among what a kernel reaches."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from enum import Enum
from types import ModuleType
from typing import Any

from workbench.core.process.user_code import NKI_PACKAGES, home_of, is_library, package_of
from workbench.emulator.frontends.legacy.grid import parse_grid, with_grid
from workbench.runners.jit import Kernel
from workbench.runners.nki_module import emulated_modules

_CACHED = type(functools.cache(abs))

NkiName = tuple[str, str]  # a module, and a dotted path within it


def jit_parts(value: Any) -> tuple[Callable[..., Any], int | None] | None:
    """The function and the degree in brackets, if `value` comes from our `nki.jit` or AWS's."""
    if isinstance(value, Kernel):
        return value.func, value.lnc
    if isinstance(value, type | ModuleType) or package_of(home_of(value)) not in NKI_PACKAGES:
        return None
    function = getattr(value, "func", None) or getattr(value, "__wrapped__", None)
    if not callable(function) or package_of(home_of(function)) in NKI_PACKAGES:
        return None
    if package_of(home_of(value)) == "neuronxcc":
        grid = getattr(value, "grid", None)
        return with_grid(function, parse_grid(grid)) if grid else function, 1
    # AWS documents `kernel[1]` and `kernel` as the same launch, so only a 2 shows brackets.
    return function, 2 if getattr(value, "lnc", None) == 2 else None


def without_cache(value: Any) -> Any:
    """The function inside `functools.cache`, which would hide it as a library's object."""
    return value.__wrapped__ if type(value) is _CACHED else value


class Origins:
    """Tells NKI's objects, libraries' and the user's apart, as the modules stand now."""

    def __init__(self) -> None:
        self.is_library = functools.cache(is_library)
        self._nki: dict[int, NkiName] = {}
        for name, ours in emulated_modules().items():
            public = [key for key in vars(ours) if not key.startswith("_")]
            for module in (ours, sys.modules.get(name)):
                for key in public:
                    value = getattr(module, key, None)
                    # Not an alias, such as a plain string or a NumPy type, that has other uses.
                    if package_of(home_of(value)) in (*NKI_PACKAGES, "workbench"):
                        self._nki.setdefault(id(value), (name, key))

    def nki_name(self, value: Any) -> NkiName | None:
        """What both our `nki` and AWS's call this object, if it belongs to either."""
        if isinstance(value, ModuleType):
            return (value.__name__, "") if package_of(value.__name__) in NKI_PACKAGES else None
        if id(value) in self._nki:
            return self._nki[id(value)]
        if isinstance(value, Enum) and (kind := self._nki.get(id(type(value)))):
            return kind[0], f"{kind[1]}.{value.name}"
        return None
