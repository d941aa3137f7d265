"""Makes `import nki` work: AWS's if it imports, else the emulator."""

from __future__ import annotations

import functools
import importlib
import sys
from types import ModuleType

from workbench.emulator.namespaces import build_submodules
from workbench.runners.kernel import jit, simulate
from workbench.targets import NKI_VERSIONS


@functools.cache
def emulated_modules() -> dict[str, ModuleType]:
    """The emulator's `nki` and the modules below it, by full name."""
    root = ModuleType("nki", "The workbench's emulation of NKI.")
    root.__dict__.update(
        jit=jit, simulate=simulate, __version__=f"{NKI_VERSIONS[-1]}.0+emulator", __path__=[]
    )
    modules = {"nki": root, **build_submodules()}
    for name, module in modules.items():
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(modules[parent], child, module)
    return modules


def provide_nki() -> None:
    try:
        importlib.import_module("nki")
    except Exception:  # PyPI's placeholder raises as it is imported
        sys.modules.update(emulated_modules())
