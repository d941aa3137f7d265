"""A workbench for NKI kernels. After `import workbench`, `import nki` works on any machine.

The names in `__all__` are public. Everything else is private, and may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

from workbench.runners.nki_module import provide_nki

provide_nki()  # before any kernel is imported

from workbench import fabric, random, reduce, validation
from workbench.checks.lnc import check_lnc
from workbench.comparison import compare

# Importing these registers the HTML forms.
from workbench.display import fabric_html, lnc_html, run_html, runners_html, timeline_html  # noqa: F401
from workbench.emulator.host_values import PerRank, Spec
from workbench.matmul import gemm
from workbench.probes import probe
from workbench.runners.dispatch import estimate, run
from workbench.runners.kernel import FindingWarning
from workbench.runners.run import Run
from workbench.saving import load, save
from workbench.trace import Finding, KernelError
from workbench.version import __version__

if TYPE_CHECKING:
    from workbench import plot
    from workbench.display.magics import load_ipython_extension
    from workbench.display.stepper import step
    from workbench.display.sweep import sweep

__all__ = [
    "Finding",
    "FindingWarning",
    "KernelError",
    "PerRank",
    "Run",
    "Spec",
    "__version__",
    "check_lnc",
    "compare",
    "estimate",
    "fabric",
    "gemm",
    "load",
    "load_ipython_extension",
    "plot",
    "probe",
    "random",
    "reduce",
    "run",
    "save",
    "step",
    "sweep",
    "validation",
]

# These need matplotlib, pandas or IPython, which take seconds to import.
_ON_FIRST_USE = {
    "load_ipython_extension": "workbench.display.magics",
    "step": "workbench.display.stepper",
    "sweep": "workbench.display.sweep",
}


def __getattr__(name: str) -> Any:
    if name == "plot":
        return importlib.import_module("workbench.plot")
    if name in _ON_FIRST_USE:
        return getattr(importlib.import_module(_ON_FIRST_USE[name]), name)
    raise AttributeError(f"module 'workbench' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
