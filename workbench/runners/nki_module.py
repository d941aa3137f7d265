"""Makes `import nki` and `import neuronxcc.nki` work: AWS's if it imports, else the emulator."""

import functools
import importlib
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from workbench.core.platform.environment import EXEC_VARIABLE
from workbench.core.process.user_code import package_of
from workbench.emulator.frontends.legacy.modules import PACKAGE
from workbench.emulator.frontends.table import APIS
from workbench.emulator.machine.sdk_values import SdkValue

_NO_NKILIB = (
    "No module named 'nkilib'. It comes with AWS's compiler, and is open source: clone "
    "https://github.com/aws-neuron/nki-library, and put its src/nkilib_src on PYTHONPATH"
)


class LastFinder:
    """It comes last in `sys.meta_path`, so it is asked only for what no installed package has."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        # Only an import is told: `importlib.util.find_spec` must give None for what is missing.
        if name == "nkilib" and sys._getframe(2).f_code.co_name != "find_spec":
            raise ModuleNotFoundError(_NO_NKILIB, name=name)
        parent, _, child = name.rpartition(".")
        above = sys.modules.get(parent)
        module: Any = emulated_modules().get(name)
        is_ours = isinstance(above, SdkValue) or hasattr(above, "_is_emulated")
        if is_ours and module is None:
            try:
                module = found if isinstance(found := getattr(above, child), SdkValue) else None
            except AttributeError as error:
                # With a name, Python would swap this for its own "cannot import name".
                raise ModuleNotFoundError(str(error)) from None
        if module is not None and (is_ours or name in ("neuronxcc", PACKAGE)):
            return ModuleSpec(name, self, loader_state=module, is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return spec.loader_state

    def exec_module(self, module: ModuleType) -> None:
        """The module is complete already."""


@functools.cache
def emulated_modules() -> dict[str, ModuleType]:
    """The emulator's modules for every API, by full name."""
    return nested({name: module for api in APIS for name, module in api.modules().items()})


def add_launchers(package: str, home: ModuleType) -> None:
    """They are added from above, as they use the runners, which use these modules."""
    root = vars(emulated_modules()[package])
    root.update({name: getattr(home, name) for name in home.__all__})
    root["__all__"] += home.__all__


def nested(modules: dict[str, ModuleType]) -> dict[str, ModuleType]:
    """Make each an attribute of its parent, as an import would."""
    for name, module in modules.items():
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(modules[parent], child, module)
    return modules


def modules_of(package: str) -> dict[str, ModuleType]:
    modules = emulated_modules().items()
    return {name: module for name, module in modules if package_of(name) == package}


def _install(package: str) -> None:
    for name in [name for name in sys.modules if package_of(name) == package]:
        del sys.modules[name]
    sys.modules.update(modules_of(package))


def _real_nki_imports() -> bool:
    try:
        # A folder that happens to be named nki imports too, but has none of these in it.
        importlib.import_module("nki.isa")
        importlib.import_module("nki.language")
        return hasattr(sys.modules["nki"], "jit")
    except Exception:  # PyPI's placeholder raises as it is imported
        return False


def _neuronxcc_is_placeholder() -> bool:
    """Whether something of that name is installed that has no `nki`, and fails to import."""
    spec = None if "neuronxcc" in sys.modules else importlib.util.find_spec("neuronxcc")
    if spec is None or any(
        Path(at, "nki").is_dir() for at in spec.submodule_search_locations or ()
    ):
        return False
    try:
        importlib.import_module("neuronxcc")
    except Exception:
        return True
    return False


def provide_nki() -> None:
    if EXEC_VARIABLE in os.environ:  # every API is the emulator's, whatever else is installed
        for api in APIS:
            _install(package_of(api.package))
    if not _real_nki_imports():
        _install("nki")
    if _neuronxcc_is_placeholder():
        _install("neuronxcc")
    if not any(isinstance(finder, LastFinder) for finder in sys.meta_path):
        sys.meta_path.append(LastFinder())
