"""The APIs that a kernel can be written in, and which of them a given kernel uses."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from workbench.core.platform.nki_versions import LEGACY, NKI_VERSIONS
from workbench.core.process.user_code import closure_of, codes_in, place_of, plain
from workbench.core.rules import Rule
from workbench.emulator.frontends.legacy.front_end import LegacyFrontEnd
from workbench.emulator.frontends.legacy.modules import build_modules
from workbench.emulator.frontends.nki.front_end import NkiFrontEnd
from workbench.emulator.frontends.nki.namespaces import build_submodules, new_module
from workbench.emulator.machine.cores.front_end import FrontEnd


class Api(NamedTuple):
    package: str  # which kernels import; the runners add `jit` and the other launchers to it
    versions: tuple[str, ...]  # the values of `nki_version` that stand for it
    front_end: FrontEnd
    modules: Callable[[], dict[str, ModuleType]]  # by full name, parents before children

    def owns(self, module: str) -> bool:
        """Whether using this module shows that a kernel is in this API. Annotations do not."""
        return module in (self.package, f"{self.package}.language", f"{self.package}.isa")


APIS = (
    Api(
        "nki",
        NKI_VERSIONS,
        NkiFrontEnd(),
        lambda: {"nki": new_module("nki", {}), **build_submodules()},
    ),
    Api("neuronxcc.nki", (LEGACY,), LegacyFrontEnd(), build_modules),
)

WRONG_API = Rule(
    "wrong-api",
    "wont-compile",
    "A kernel is written for `neuronxcc.nki` and run as `nki`, or the reverse",
    "Leave nki_version out. `workbench port FILE` lists what replaces each legacy use",
)


def front_end_for(nki_version: str) -> FrontEnd:
    return next(api.front_end for api in APIS if nki_version in api.versions)


def version_of(function: Callable[..., Any], nki_version: str | None = None) -> str | None:
    """The version to run a kernel as: the one asked for, or its API's only one, or else None."""
    api = api_of(function)
    if api is None or nki_version in api.versions:
        return nki_version
    if nki_version is None:
        return api.versions[0] if len(api.versions) == 1 else None
    if not any(nki_version in other.versions for other in APIS):
        return nki_version  # the settings say what is wrong with it
    problem = f"this kernel is written for {api.package}, and nki_version is {nki_version!r}"
    raise WRONG_API.fatal(problem, [place_of(function)])


def api_of(function: Callable[..., Any]) -> Api | None:
    """The API of the nearest function that names one: the kernel itself, or else a helper."""
    waiting, seen = deque([function]), set()
    while waiting:
        current = plain(waiting.popleft())
        if type(current) is not FunctionType:
            current = getattr(type(current), "__call__", None)  # noqa: B004
        if type(current) is not FunctionType or current in seen:
            continue
        seen.add(current)
        names = {name for code in codes_in(current.__code__) for name in code.co_names}
        values = list(_values_of(current, names))
        modules = {name for name in names if "." in name} | set(map(_module_of, values))
        for api in APIS:
            if any(map(api.owns, modules)):
                return api
        waiting += filter(callable, values)
    return None


def _values_of(function: FunctionType, names: set[str]) -> Iterator[Any]:
    values = [function.__globals__[name] for name in sorted(names & function.__globals__.keys())]
    for value in (*values, *closure_of(function).values()):
        yield value
        if isinstance(value, ModuleType) and not value.__name__.startswith(("nki", "neuronxcc")):
            yield from (vars(value)[name] for name in sorted(names & vars(value).keys()))


def _module_of(value: Any) -> str:
    """For a function that was imported by name, the package of the API that it belongs to."""
    if isinstance(value, ModuleType):
        return value.__name__
    home = getattr(value, "__module__", "") if type(value) is FunctionType else ""
    if home.startswith(("workbench.emulator.frontends.legacy.", "neuronxcc.nki.")):
        return "neuronxcc.nki"
    return "nki" if home.startswith(("workbench.emulator.", "nki.")) else ""
