"""Copies a kernel that was written against AWS's packages, so that the copy calls the emulator.

Nothing is patched: AWS's modules and the user's own functions stay as they are.
"""

import builtins
import functools
import importlib
import inspect
import re
import sys
from collections.abc import Callable
from enum import Enum
from types import CellType, FunctionType, GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any

from workbench.core.platform.installed_sdk import imported_aws_nki
from workbench.core.process.user_code import (
    NKI_PACKAGES,
    closure_of,
    fields_of,
    globals_used,
    home_of,
    is_library,
    package_of,
    recipe_of,
)
from workbench.emulator.frontends.legacy.grid import parse_grid, split_grid, with_grid
from workbench.emulator.machine.sdk_values import SdkValue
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


_OPTIONS = ("compile_config", "specialization_config", "additional_compile_opt")
_LAUNCHERS_OWN = re.compile(r"platform_target|warmup|iters|save_\w+|\w+_dir(ectory)?|profile_nth")


def kernel_options(kernel: Any) -> dict[str, Any]:
    """What the user set on a kernel, for the SDK's `jit`. Raises if some of it would be lost."""
    kernel = without_partial(kernel)
    if (parts := jit_parts(kernel)) is None:
        return {}
    if isinstance(kernel, Kernel):
        is_legacy, options = type(kernel) is not Kernel, kernel.options.items()
        return {k: v for k, v in options if not (is_legacy and _LAUNCHERS_OWN.fullmatch(k))}
    # AWS documents none of its kernel's attributes, so they are held against a plain kernel's.
    package = "nki" if package_of(home_of(kernel)) == "nki" else "neuronxcc.nki"
    jit = importlib.import_module(package).jit
    plain = fields_of(jit(parts[0]))
    takes = {*_OPTIONS, *list(inspect.signature(jit).parameters)[1:]} - {"kwargs"}
    changed = {
        name.lstrip("_"): value
        for name, value in fields_of(kernel).items()
        if name.lstrip("_") in takes or re.search("config|schedul|edges|opt|flags|kwargs", name)
        if value != plain.get(name) and not _LAUNCHERS_OWN.fullmatch(name)
    }
    if lost := sorted(changed.keys() - takes):
        raise ValueError(
            f"the kernel's {lost[0]} cannot be sent to the SDK's process, which would run it "
            "without. Call the kernel itself, or launch it without that option"
        )
    return changed


def without_partial(kernel: Any) -> Any:
    return without_partial(kernel.func) if isinstance(kernel, functools.partial) else kernel


def without_cache(value: Any) -> Any:
    """The function inside `functools.cache`, which would hide it as a library's object."""
    return value.__wrapped__ if type(value) is _CACHED else value


class Origins:
    """Tells NKI's objects, libraries' and the user's apart, as the modules stand now."""

    def __init__(self) -> None:
        self.is_library = functools.cache(is_library)
        self._nki: dict[int, NkiName] = {}
        only_aws: dict[int, NkiName] = {}
        for name, ours in emulated_modules().items():
            for key, value in [*vars(ours).items(), *vars(sys.modules.get(name) or ours).items()]:
                # Not an alias, such as a plain string or a NumPy type, that has other uses.
                is_nkis = package_of(home_of(value)) in (*NKI_PACKAGES, "workbench")
                if is_nkis and not (key.startswith("_") or isinstance(value, SdkValue)):
                    (self._nki if key in vars(ours) else only_aws).setdefault(
                        id(value), (name, key)
                    )
        self._nki = only_aws | self._nki

    def nki_name(self, value: Any) -> NkiName | None:
        """What both our `nki` and AWS's call this object, if it belongs to either."""
        if isinstance(value, ModuleType):
            return (value.__name__, "") if package_of(value.__name__) in NKI_PACKAGES else None
        if id(value) in self._nki:
            return self._nki[id(value)]
        if isinstance(value, Enum) and (kind := self._nki.get(id(type(value)))):
            return kind[0], f"{kind[1]}.{value.name}"
        return None


# What `type` makes for itself, and refuses to be given.
_MADE_BY_TYPE = (GetSetDescriptorType, MemberDescriptorType)


def for_emulator(value: Any) -> Any:
    """`value`, with whatever it reaches of AWS's NKI exchanged for the emulator's."""
    aws_legacy = "__file__" in getattr(sys.modules.get("neuronxcc.nki"), "__dict__", ())
    return _Rebinder().convert(value) if aws_legacy or imported_aws_nki() else value


class _Rebinder:
    def __init__(self) -> None:
        self._origins = Origins()
        self._copies: dict[int, tuple[Any, Any]] = {}  # the original too, so that its id stays
        self._builtins = {**vars(builtins), "__import__": self._import}

    def convert(self, value: Any) -> Any:
        if id(value) not in self._copies:
            self._remember(value, value)  # a container that holds itself ends here
            self._remember(value, self._copy(without_cache(value)))
        return self._copies[id(value)][1]

    def _remember(self, value: Any, copy: Any) -> Any:
        self._copies[id(value)] = value, copy
        return copy

    def _copy(self, value: Any) -> Any:
        if name := self._origins.nki_name(value):
            return _emulated(name, value)
        if parts := jit_parts(value):
            kernel = self._remember(value, Kernel(*parts))
            kernel.func = self.convert(parts[0])
            return kernel
        if isinstance(value, FunctionType) and split_grid(value)[1]:
            function, grid = split_grid(value)
            return with_grid(self.convert(function), grid)
        if recipe := recipe_of(value):
            make, args, kwargs = copy = self.convert(recipe)
            return value if copy is recipe else make(*args, **kwargs)
        if isinstance(value, tuple | list | set | frozenset | dict):
            return self._container(value)
        if self._origins.is_library(home_of(value)) or isinstance(value, Enum):
            return value
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, ModuleType):
            return self._module(value)
        return self._class(value) if isinstance(value, type) else self._instance(value)

    def _container(self, container: Any) -> Any:
        items = list(container.items() if isinstance(container, dict) else container)
        copies = [self.convert(item) for item in items]
        kind = self.convert(type(container))
        if kind is type(container) and all(a is b for a, b in zip(items, copies, strict=True)):
            return container
        return dict(copies) if isinstance(container, dict) else kind(copies)

    def _function(self, function: FunctionType) -> FunctionType:
        cells = {name: CellType() for name in function.__code__.co_freevars}
        namespace = {**function.__globals__, "__builtins__": self._builtins}
        copy = FunctionType(function.__code__, namespace, None, None, tuple(cells.values()))
        self._remember(function, functools.update_wrapper(copy, function))
        del copy.__wrapped__  # type: ignore[attr-defined]
        vars(copy).update(self.convert(vars(function)))
        copy.__defaults__ = self.convert(function.__defaults__)
        copy.__kwdefaults__ = self.convert(function.__kwdefaults__)
        namespace.update(self.convert(globals_used(function)))
        for name, value in closure_of(function).items():
            cells[name].cell_contents = self.convert(value)
        return copy

    def _module(self, module: ModuleType) -> ModuleType:
        copy = ModuleType(module.__name__)
        vars(copy)["__getattr__"] = lambda name: self.convert(getattr(module, name))
        return copy

    def _class(self, kind: type) -> type:
        if issubclass(kind, Enum):
            return kind
        members = {k: v for k, v in vars(kind).items() if not isinstance(v, _MADE_BY_TYPE)}
        members["__qualname__"] = kind.__qualname__
        copy = type(kind)(kind.__name__, self.convert(kind.__bases__), members)  # type: ignore[misc]
        self._remember(kind, copy)
        for name, member in members.items():
            if (converted := self.convert(member)) is not member:
                setattr(copy, name, converted)
        return copy

    def _instance(self, instance: Any) -> Any:
        try:
            copy = self._remember(instance, object.__new__(self.convert(type(instance))))
        except TypeError:  # built on a native type, such as an array
            return instance
        for name, value in fields_of(instance).items():
            object.__setattr__(copy, name, self.convert(value))
        return copy

    def _import(self, name: str, scope: Any, _: Any, names: Any = (), level: int = 0) -> Any:
        """Serves an import statement in the body of a kernel."""
        if level == 0 and name in emulated_modules():
            return emulated_modules()[name if names else package_of(name)]
        return self.convert(importlib.__import__(name, scope, None, names or (), level))


def _emulated(name: NkiName, original: Any) -> Any:
    """The emulator's object of that name, or what stands for the SDK's if it has none."""
    package, *path = ".".join(filter(None, name)).split(".")
    try:
        return functools.reduce(getattr, path, emulated_modules()[package])
    except AttributeError:
        return original
