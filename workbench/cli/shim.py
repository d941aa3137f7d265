"""Add a small typed `nki` to this environment, for imports, editors and type checkers.

Then `import nki` and `import neuronxcc.nki` give the emulator without `import workbench` before
them. Run it again after upgrading the workbench. It refuses where AWS's package is installed.
"""

import argparse
import collections.abc
import dis
import enum
import inspect
import shutil
import sys
import sysconfig
import textwrap
import types
import typing
from collections.abc import Callable, Iterator, Mapping
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from workbench.core.process.files import replacing, write_tree
from workbench.core.process.user_code import package_of
from workbench.emulator.frontends.table import APIS
from workbench.emulator.machine.call import NkiInstruction
from workbench.emulator.machine.memory import Tensor
from workbench.runners.nki_module import modules_of

_IMPORTS = """\
import builtins
from collections.abc import Callable, Iterator, Sequence
from enum import Enum, IntEnum
from typing import Any, NoReturn
"""
_PLAIN: dict[Any, str] = {
    **{kind: kind.__name__ for kind in (bool, int, float, str, Exception, enum.Enum, enum.IntEnum)},
    None: "None",
    types.NoneType: "None",
    range: "builtins.range",  # nl has a `range` of its own
    typing.NoReturn: "NoReturn",
}
_NOT_FOR_STUBS = {"__getattr__", "__new__", "__reduce__", "__subclasshook__"}


def stub_files(modules: Mapping[str, types.ModuleType], tensor_type: type) -> dict[str, str]:
    """By path. The modules are those of one package, and their classes share a private file."""
    package, writer = package_of(next(iter(modules))), _StubWriter(tensor_type)
    bodies = {name: list(writer.module(module, modules)) for name, module in modules.items()}
    files = {f"{package}/_classes.pyi": "\n".join([_IMPORTS, *writer.class_definitions(), ""])}
    for name, body in bodies.items():
        own = vars(modules[name])
        classes = [
            f"from {package}._classes import {label}" + (f" as {label}" if label in own else "")
            for kind, label in writer.classes.items()
            if own.get(label, kind) is kind
        ]
        files[f"{name.replace('.', '/')}/__init__.pyi"] = "\n".join([_IMPORTS, *classes, *body, ""])
    return files


class _StubWriter:
    def __init__(self, tensor_type: type) -> None:
        self._tensor_type = tensor_type
        self._allocator: Callable[..., Any] | None = None
        self.classes: dict[type, str] = {}  # each that was met, and its name in the stubs

    def module(self, module: types.ModuleType, modules: Mapping[str, Any]) -> Iterator[str]:
        children = [name for name in vars(module) if f"{module.__name__}.{name}" in modules]
        yield from (f"from . import {child} as {child}" for child in children)
        if hasattr(module, "__version__"):
            yield "__version__: str"
        for name in (name for name in module.__all__ if name not in children):
            value = getattr(module, name)
            if inspect.isfunction(value) and name == "ndarray":
                # AWS's kernels annotate any tensor with it, so it stands as the tensors' class.
                self._allocator = value
                yield f"{name} = {self._class_name(self._tensor_type)}"
            elif inspect.isfunction(value):
                yield self._function(name, value)
            elif not isinstance(value, type):
                yield f"{name}: {self._type(type(value))}"
            elif self._class_name(value) != name:
                yield f"{name} = {self._class_name(value)}"

    def class_definitions(self) -> Iterator[str]:
        written = 0
        while written < len(self.classes):  # each may name further ones
            kind, label = list(self.classes.items())[written]
            written += 1
            bases = [name for base in kind.__bases__ if (name := self._class_name(base)) != "Any"]
            body = "\n".join([_docstring(kind), *self._members(kind)])
            yield f"class {label}({', '.join(bases)}):\n{textwrap.indent(body, '    ')}"

    def _members(self, kind: type) -> Iterator[str]:
        if issubclass(kind, enum.Enum):
            yield from (f"{name} = {member.value!r}" for name, member in kind.__members__.items())
            return
        members = vars(kind)
        hints = inspect.get_annotations(kind)
        fields = {*hints, *_assigned_in(members.get("__init__")), *members}
        if kind is self._tensor_type and self._allocator:
            fields.discard("__init__")
            yield self._function("__init__", self._allocator).replace("(", "(self, ", 1)
        for name in sorted(fields - _NOT_FOR_STUBS):
            value = members.get(name)
            if name.startswith("_") and not (name.endswith("__") and inspect.isfunction(value)):
                continue
            if inspect.isfunction(value):
                yield self._function(name, value)
            elif isinstance(value, property) and value.fget:
                yield f"@property\n{self._function(name, value.fget)}"
            elif name in hints:
                scope = vars(sys.modules[kind.__module__])
                yield f"{name}: {self._annotation(hints[name], scope)}"
            else:
                yield f"{name}: {_PLAIN[type(value)] if type(value) in (int, str) else 'Any'}"

    def _function(self, name: str, function: Callable[..., Any]) -> str:
        signature, scope = inspect.signature(function), inspect.unwrap(function).__globals__
        parameters = [
            parameter.replace(
                annotation=parameter.empty
                if parameter.name == "self"
                else _Text(self._annotation(parameter.annotation, scope, given=True)),
                default=_default(parameter),
            )
            for parameter in signature.parameters.values()
        ]
        result = self._annotation(signature.return_annotation, scope)
        if name == "__init__":
            result = "None"
        elif result == "None" and hasattr(function, "__signature__"):  # that is its body's
            result = self._class_name(NkiInstruction)
        body = textwrap.indent(_docstring(function), "    ")
        return f"def {name}{inspect.Signature(parameters)} -> {result}:\n{body}"

    def _annotation(self, annotation: Any, scope: dict[str, Any], given: bool = False) -> str:
        try:
            hint = eval(annotation, scope) if isinstance(annotation, str) else annotation
        except NameError:  # imported only for type checkers, so it is none of the API's own
            return "Any"
        return self._type(hint, given)

    def _type(self, hint: Any, given: bool = False) -> str:
        """What a kernel gives may be a list or a tuple, whichever our own annotation says."""
        origin, arguments = typing.get_origin(hint), typing.get_args(hint)
        if origin in (types.UnionType, typing.Union):
            return " | ".join(dict.fromkeys(self._type(part, given) for part in arguments))
        if origin is collections.abc.Callable:
            return "Callable[..., Any]"
        if origin in (list, tuple, collections.abc.Sequence, collections.abc.Iterator):
            parts = ["..." if part is ... else self._type(part, given) for part in arguments]
            if given:
                return f"Sequence[{' | '.join(sorted(set(parts) - {'...'}))}]"
            return f"{origin.__name__}[{', '.join(parts)}]"
        return self._class_name(self._tensor_type if hint is Tensor else hint)

    def _class_name(self, kind: Any) -> str:
        if not isinstance(kind, type) or not kind.__module__.startswith("workbench."):
            return _PLAIN.get(kind, "Any")
        if kind not in self.classes:
            taken = kind.__name__ in self.classes.values()
            self.classes[kind] = f"{kind.__name__}_{len(self.classes)}" if taken else kind.__name__
        return self.classes[kind]


class _Text(str):
    """Stands in a signature without quotes."""

    __slots__ = ()
    __repr__ = str.__str__


def _default(parameter: inspect.Parameter) -> Any:
    value = parameter.default
    shown = value is parameter.empty or type(value) in (bool, int, str, types.NoneType)
    return value if shown else _Text("...")


def _assigned_in(constructor: Any) -> list[str]:
    steps = dis.get_instructions(constructor) if inspect.isfunction(constructor) else ()
    return [step.argval for step in steps if step.opname == "STORE_ATTR"]


def _docstring(thing: Any) -> str:
    text = inspect.cleandoc(thing.__doc__ or "").replace("\\", "\\\\").replace('"', '\\"')
    return f'"""{text}"""' if text else "..."


# A folder of its own, named in a .pth file. Python looks there last, so a package of AWS's that is
# installed later comes first, and removing the shim cannot touch it.
_FOLDER = "_nki_workbench_shim"
_PACKAGE = '''"""Written by `workbench shim`. `workbench shim --remove` takes it away."""

from workbench.cli.shim import stand_in

stand_in(__name__)
'''


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--remove", action="store_true", help="take the shim away again")


def run(arguments: argparse.Namespace) -> int:
    site = Path(sysconfig.get_path("purelib"))
    folder, pointer = site / _FOLDER, site / f"{_FOLDER}.pth"
    if arguments.remove:
        present = folder.exists() or pointer.exists()
        pointer.unlink(missing_ok=True)
        if folder.exists():
            shutil.rmtree(folder)
        print(f"Removed the shim from {site}" if present else f"There is no shim in {site}")
        return 0
    write_tree(folder, {name: text.encode() for name, text in _files().items()})
    with replacing(pointer) as file:
        file.write(f"{_FOLDER}\n".encode())
    print(f"Added {' and '.join(api.package for api in APIS)}, with type stubs, to {site}")
    return 0


def _files() -> dict[str, str]:
    files: dict[str, str] = {}
    for api in APIS:
        package = package_of(api.package)
        _refuse_beside_another(package)
        files |= stub_files(modules_of(package), api.front_end.tensor_type)
        files |= {f"{package}/__init__.py": _PACKAGE, f"{package}/py.typed": ""}
    return files


def _refuse_beside_another(package: str) -> None:
    spec = PathFinder.find_spec(package, [at for at in sys.path if Path(at).name != _FOLDER])
    if spec and spec.origin:  # a mere folder of that name has none, and hides nothing
        raise ValueError(
            f"{package} is already installed, at {spec.origin}, so the shim would never be used. "
            "If that is AWS's package, you need no shim. If it is PyPI's placeholder, uninstall it"
        )


def stand_in(package: str) -> None:
    """Put the emulator in the place of a shim's package. Installed shims call this by name."""
    sys.modules.update(modules_of(package))
