"""The APIs that a kernel can be written in, and which of them a given kernel uses."""

from __future__ import annotations

from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from workbench.core.platform.capabilities import LEGACY, Scope
from workbench.core.process import user_code
from workbench.core.rules import RULES
from workbench.emulator.frontends.legacy.front_end import LegacyFrontEnd
from workbench.emulator.frontends.legacy.modules import build_modules
from workbench.emulator.frontends.nki import namespaces
from workbench.emulator.frontends.nki.front_end import NkiFrontEnd
from workbench.emulator.machine.cores import FrontEnd


class Api(NamedTuple):
    package: str  # which kernels import; the runners add `jit` and the other launchers to it
    scope: Scope  # the values of `nki_version` that stand for it
    front_end: FrontEnd
    modules: Callable[[], dict[str, ModuleType]]  # by full name, parents before children

    def owns(self, module: str) -> bool:
        """Whether using this module shows that a kernel is in this API. Annotations do not."""
        return module in (self.package, f"{self.package}.language", f"{self.package}.isa")


APIS = (
    Api("nki", Scope(nki="0.3+"), NkiFrontEnd(), namespaces.build_modules),
    Api("neuronxcc.nki", Scope(nki=LEGACY), LegacyFrontEnd(), build_modules),
)


def front_end_for(nki_version: str) -> FrontEnd:
    return next(api.front_end for api in APIS if api.scope.in_nki(nki_version))


def version_of(
    function: Callable[..., Any], nki_version: str | None = None, decorated_by: str = ""
) -> str | None:
    """The version to run a kernel as: the one asked for, or its API's only one, or else None."""
    _refuse_both_apis(user_code.plain(function), decorated_by)
    api = api_of(function)
    if api is None:
        return nki_version
    if nki_version is None:
        return api.scope.versions[0] if len(api.scope.versions) == 1 else None
    if not any(other.scope.in_nki(nki_version) for other in APIS if other is not api):
        return nki_version  # if it is nobody's, the settings say what is wrong with it
    problem = f"this kernel is written for {api.package}, and nki_version is {nki_version!r}"
    raise RULES["wrong-api"].fatal(problem, [user_code.place_of(function)])


def _refuse_both_apis(function: Any, decorated_by: str) -> None:
    used = user_code.globals_used(function) if isinstance(function, FunctionType) else {}
    homes = {f"`{name}`": v.__name__ for name, v in used.items() if isinstance(v, ModuleType)}
    homes["its decorator"] = decorated_by
    apis = {name: api.package for name in homes for api in APIS if api.owns(homes[name])}
    if len(set(apis.values())) > 1:
        sources = ", ".join(f"{name} is from {package}" for name, package in apis.items())
        cure = "Use one API. In a notebook, an import changes that name in every cell"
        raise RULES["wrong-api"].fatal(
            f"this kernel mixes two APIs: {sources}", [user_code.place_of(function)], cure
        )


def api_of(function: Callable[..., Any]) -> Api | None:
    """The API of the nearest function that names one: the kernel itself, or else a helper."""
    for current in user_code.functions_used(
        [function], lambda home: user_code.package_of(home) in user_code.ALWAYS_LIBRARIES
    ):
        modules = set(map(_module_of, user_code.values_named(current)))
        modules.update(module for module, _, _ in user_code.imports_of(current))
        for api in APIS:
            if any(map(api.owns, modules)):
                return api
    return None


def _module_of(value: Any) -> str:
    """For a function that was imported by name, the package of the API that it belongs to."""
    if isinstance(value, ModuleType):
        return value.__name__
    home = getattr(value, "__module__", "") if type(value) is FunctionType else ""
    if home.startswith(("workbench.emulator.frontends.legacy.", "neuronxcc.nki.")):
        return "neuronxcc.nki"
    return "nki" if home.startswith(("workbench.emulator.", "nki.")) else ""
