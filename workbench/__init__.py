"""A workbench for NKI kernels. After `import workbench`, `import nki` works on any machine."""

import importlib
import pkgutil
from typing import Any

from workbench import display
from workbench.emulator.host_values import PerRank, Spec
from workbench.runners.dispatch import estimate, run
from workbench.runners.nki_module import provide_nki
from workbench.runners.run import Run
from workbench.trace import Finding, KernelError

__version__ = "0.1.0"
__all__ = ["Finding", "KernelError", "PerRank", "Run", "Spec", "estimate", "run"]

provide_nki()

for _found in pkgutil.iter_modules(display.__path__, "workbench.display."):
    if _found.name.endswith("_html"):
        importlib.import_module(_found.name)

_SUBMODULES = ("random", "reduce", "fabric", "plot", "validation")
_ON_FIRST_USE = {
    "check_lnc": "checks.lnc",
    "compare": "comparison",
    "gemm": "matmul",
    "load": "saving",
    "load_ipython_extension": "display.magics",
    "probe": "probes",
    "save": "saving",
    "step": "display.stepper",
    "sweep": "display.sweep",
}


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"workbench.{name}")
    if name in _ON_FIRST_USE:
        return getattr(importlib.import_module(f"workbench.{_ON_FIRST_USE[name]}"), name)
    raise AttributeError(f"module 'workbench' has no attribute {name!r}")
