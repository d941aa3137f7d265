"""Builds the modules below `nki`, and says plainly what is wrong with a name or a call."""

from __future__ import annotations

import functools
import importlib
import inspect
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any, TypeVar, cast

from workbench.core.arguments import suggest
from workbench.core.platform.capabilities import NKI_VERSIONS
from workbench.core.platform.environment import variable
from workbench.emulator.machine.cores import current_core, inside_kernel, report, stop
from workbench.emulator.machine.sdk_values import sdk_member
from workbench.emulator.rules.operands import NO_RESULT, document_faults

_SLICES = "slices such as t[0:128, 0:512], or .ap() for other patterns"
_BRACKETS = "kernel[2](...) with nl.program_id(0)"
_TIMING = "wb.run(kernel, ...).timeline, or runner='hardware' for measured times"
_ADDRESS = "nl.ndarray(..., address=(partition, byte))"
_NO_HINT = "nothing in its place: the compiler no longer takes this hint"
_DYNAMIC_COPY = "nisa.tensor_copy with .ap(..., scalar_offset=...)"

NAMES = {
    "arange": f"{_SLICES}; nisa.iota for the values",
    "mgrid": _SLICES,
    "par_dim": "a list of tiles for the dimensions before it, and a plain size in first place",
    "spmd_dim": _BRACKETS,
    "nc": _BRACKETS,
    "loop_reduce": "nisa.tensor_tensor into an accumulator tile",
    "atomic_rmw": "nisa.dma_compute",
    "benchmark": _TIMING,
    "profile": _TIMING,
    "baremetal": "@nki.jit, called with NumPy arrays",
    "simulate_kernel": "nki.simulate(kernel)(...)",
    "trace": "a plain function, which a kernel can call",
    "all_reduce": "nki.lnc.sendrecv between the two cores, then nisa.tensor_tensor",
    "static_cast": "array.astype(...) with a dtype of NumPy or ml_dtypes",
    "finfo": "np.finfo, or ml_dtypes.finfo",
    "fp32": "the number itself: -3.4028235e38 for fp32.min",
    "bfp16": "the number itself: float('-inf') for bfp16.min",
    "gemm_grid": _SLICES,
    "gemm_stationary_grid": _SLICES,
    "sizeinbytes": "a table of your own from dtype to bytes",
    "builtin_custom_op": "the instructions of nki.isa: there are no custom operators",
    "auto_alloc": "nl.sbuf or nl.psum",
    "force_auto_alloc": "tiles without address=",
    "multi_buffer": "a list of tiles that the iterations take in turn",
    "allocation_scope": _NO_HINT,
    "enable_stack_allocator": _NO_HINT,
    "skip_middle_end_transformations": _NO_HINT,
    "mod_alloc": _ADDRESS,
    "alloc": _ADDRESS,
    "tensor_copy_dynamic_src": _DYNAMIC_COPY,
    "tensor_copy_dynamic_dst": _DYNAMIC_COPY,
}

KEYWORDS = {
    "mask": "Clamp the slices instead, as in t[start : min(start + 128, n)]",
    "dtype": "An instruction's result takes the dtype of dst, a tile that you allocate and pass",
    "dst_rmw_op": "Use nisa.dma_compute(dst, [dst, src], reduce_op=nl.add)",
    "unique_indices": "Use nisa.dma_compute(dst, [dst, src], reduce_op=nl.add)",
    "use_gpsimd_dma": "Pass dma_engine=nisa.dma_engine.gpsimd_dma",
    "imm": "Pass src=",
    "lazy_initialization": "Leave it out",
}


F = TypeVar("F", bound=Callable[..., Any])


def _misfit(signature: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        return str(error)
    return ""


def mend_arguments(
    name: str, signature: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any] | None:
    """After a call's TypeError: the keywords to try again with, or None if the arguments fit.

    A removed keyword that would change nothing is reported and dropped. Any other misfit raises.
    """
    if not (problem := _misfit(signature, args, kwargs)):
        return None
    for keyword in (keyword for keyword in kwargs if keyword not in signature.parameters):
        if keyword in KEYWORDS:
            message = f"{name} no longer takes {keyword}=. {KEYWORDS[keyword]}"
            rest = {key: value for key, value in kwargs.items() if key != keyword}
            dst = rest.get("dst", args[0] if args and name.startswith("nisa.") else None)
            repeats_dst = keyword == "dtype" and getattr(dst, "dtype", None) == kwargs[keyword]
            if not (repeats_dst or kwargs[keyword] is None) or _misfit(signature, args, rest):
                stop("removed-form", message)
            report("removed-form", message)
            return rest
        problem = f"unknown keyword {keyword!r}{suggest(keyword, signature.parameters)}"
    lacks_dst = "missing" in problem and "dst" in signature.parameters and "dst" not in kwargs
    if lacks_dst and name.startswith("nisa."):
        problem += f". {NO_RESULT}"
    raise TypeError(f"{name}({', '.join(signature.parameters)}): {problem}") from None


def public(function: F) -> F:
    """Put a function in `nki.language`, where a wrong call of it is explained."""

    name = f"nl.{function.__name__}"

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        core = current_core() if inside_kernel() else SimpleNamespace(calling="")
        outer, core.calling = core.calling, core.calling or name
        try:
            return function(*args, **kwargs)
        except TypeError:
            if (mended := mend_arguments(name, inspect.signature(function), args, kwargs)) is None:
                raise
            return function(*args, **mended)
        finally:
            core.calling = outer

    vars(call)["is_public"] = True
    return cast(F, call)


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


def _find_missing(module: ModuleType, name: str) -> Any:
    path = f"{module.__name__}.{name}"
    if path == "nki.__version__":
        return f"{_version()}.0+emulator"
    problem = f"{module.__name__} has no name {name!r}"
    if path == "nki.experimental":
        problem = f"{path} is not emulated: AWS publishes no reference for it"
    elif name in NAMES:
        problem = f"{path} belongs to the legacy NKI API and is gone. Use {NAMES[name]}"
    elif name in _GUESSES:
        problem += f". Use {_GUESSES[name]}"
    elif not name.startswith("_"):
        problem += suggest(name, module.__all__)
    return sdk_member(module, module.__name__, name, problem)


def new_module(
    name: str, names: Mapping[str, Any], missing: Callable[[ModuleType, str], Any] = _find_missing
) -> ModuleType:
    module = ModuleType(name, f"The workbench's emulation of {name}.")
    module.__dict__.update(
        names,
        __all__=sorted(names),
        __path__=[],
        _is_emulated=True,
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
