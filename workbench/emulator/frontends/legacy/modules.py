"""Builds the modules below `neuronxcc.nki` from the files that implement them."""

from __future__ import annotations

import functools
import inspect
from types import ModuleType
from typing import Any, NoReturn

from workbench.core.arguments import suggest
from workbench.emulator.frontends.legacy import compiler
from workbench.emulator.frontends.legacy.isa import arithmetic, constants, movement, table
from workbench.emulator.frontends.legacy.language import annotations as typing_names
from workbench.emulator.frontends.legacy.language import (
    control,
    creation,
    elementwise,
    reductions,
    types,
)
from workbench.emulator.frontends.legacy.tensor import Tensor
from workbench.emulator.frontends.legacy.tensors.indices import Index
from workbench.emulator.frontends.nki.namespaces import new_module
from workbench.emulator.machine.cores import report

# Public kernels pass these to steer the compiler. They change no value.
HINTS = {
    "asynchronous",
    "dge_mode",
    "directives",
    "engine",
    "lazy_initialization",
    "name",
    "parallel_reduce",
    "precise_schedule",
}


def _taking_hints(value: Any) -> Any:
    """AWS's functions take any keyword. One that is neither a parameter nor a hint is reported."""
    if not inspect.isfunction(value):
        return value
    signature = inspect.signature(value)
    own = frozenset(signature.parameters)

    @functools.wraps(value)
    def call(*args: Any, **kwargs: Any) -> Any:
        for keyword in () if own.issuperset(kwargs) else sorted(kwargs.keys() - own):
            del kwargs[keyword]
            if keyword not in HINTS:
                problem = f"{value.__name__} has no parameter {keyword!r}"
                problem += f", so the emulator ignores it{suggest(keyword, own)}"
                cure = "Assign the result instead, as in dst[...] = op(...)"
                report("legacy-ignored-keyword", problem, cure if keyword == "dst" else "")
        return value(*args, **kwargs)

    hints = inspect.Parameter("hints", inspect.Parameter.VAR_KEYWORD, annotation="Any")
    vars(call)["__signature__"] = signature.replace(
        parameters=[*signature.parameters.values(), hints]
    )
    return call


PACKAGE = "neuronxcc.nki"

_NOT_EMULATED = {
    "kernels": "it holds AWS's own kernels. Their sources in nki-samples do run here",
    "nccl": "the legacy collectives have no reference. Use nki.collectives",
    "FrameworkKernel": "it writes the configuration of a compiled kernel, and nothing is compiled",
}


def _explain_missing(module: ModuleType, name: str) -> NoReturn:
    path = f"{module.__name__}.{name}"
    if not path.startswith(f"{PACKAGE}."):
        raise AttributeError(
            f"{path} is part of AWS's compiler, neuronx-cc, which is not in use here. "
            f"The workbench provides only {PACKAGE}"
        )
    if reason := _NOT_EMULATED.get(name):
        raise AttributeError(f"{path} is not emulated: {reason}")
    hint = "" if name.startswith("_") else suggest(name, module.__all__)
    raise AttributeError(f"the emulator's {module.__name__} has no name {name!r}{hint}")


def _public(*files: ModuleType) -> dict[str, Any]:
    return {name: getattr(file, name) for file in files for name in file.__all__}


def _operations(*files: ModuleType) -> dict[str, Any]:
    return {name: _taking_hints(value) for name, value in _public(*files).items()}


def build_modules() -> dict[str, ModuleType]:
    """Each module by its full name, parents before children."""
    below = {
        ".language": _operations(control, creation, elementwise, reductions) | types.NAMES,
        ".language.constants": types.NAMES,
        ".isa": _operations(arithmetic, movement, table) | constants.NAMES,
        ".isa.constants": constants.NAMES,
        ".typing": _public(typing_names),
        ".compiler": _public(compiler),
        ".compiler.sbuf": compiler.allocators("sbuf"),
        ".compiler.psum": compiler.allocators("psum"),
        # Kernels of nki-samples import these two classes, for their annotations.
        ".compiler.backends": {},
        ".compiler.backends.neuron": {},
        ".compiler.backends.neuron.tensor": {"local_tile": Tensor},
        ".compiler.backends.neuron.indexing": {"TileIndex": Index},
    }
    contents = {"neuronxcc": {}, PACKAGE: {"tensor": Tensor}}
    contents |= {PACKAGE + suffix: names for suffix, names in below.items()}
    return {name: new_module(name, names, _explain_missing) for name, names in contents.items()}
