"""A workbench for NKI kernels. After `import workbench`, `import nki` works on any machine.

The names in `__all__` are public. Everything else is private, and may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

from workbench.runners import launchers, legacy_launchers, nki_module

nki_module.add_launchers("nki", launchers)
nki_module.add_launchers("neuronxcc.nki", legacy_launchers)
nki_module.provide_nki()  # before any kernel is imported

from workbench.analysis.lnc import check_lnc
from workbench.core.findings import Finding, KernelError
from workbench.core.release import __version__
from workbench.core.values.arrays import PerRank, Spec
from workbench.display import cards  # noqa: F401
from workbench.runners.dispatch import estimate, run
from workbench.runners.jit import FindingWarning
from workbench.runners.run import Run
from workbench.runners.saving import save
from workbench.studies.compare import compare
from workbench.studies.loading import load

if TYPE_CHECKING:
    from workbench import fabric, plot, random, reduce, testing, validation
    from workbench.analysis.profiles import load_profile
    from workbench.display.widgets.magics import load_ipython_extension
    from workbench.display.widgets.stepper import step
    from workbench.operations.gemm import gemm
    from workbench.runners.compiling import compile
    from workbench.studies.diagnosis.diagnose import diagnose
    from workbench.studies.probes.catalogue import probe
    from workbench.studies.sweep.running import sweep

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
    "compile",
    "diagnose",
    "estimate",
    "fabric",
    "gemm",
    "load",
    "load_ipython_extension",
    "load_profile",
    "plot",
    "probe",
    "random",
    "reduce",
    "run",
    "save",
    "step",
    "sweep",
    "testing",
    "validation",
]

# Loaded on first use: some need matplotlib, pandas or IPython, and the others define kernels.
_MODULES = ("fabric", "plot", "random", "reduce", "testing", "validation")
_ON_FIRST_USE = {
    "compile": "workbench.runners.compiling",
    "diagnose": "workbench.studies.diagnosis.diagnose",
    "load_profile": "workbench.analysis.profiles",
    "gemm": "workbench.operations.gemm",
    "load_ipython_extension": "workbench.display.widgets.magics",
    "probe": "workbench.studies.probes.catalogue",
    "step": "workbench.display.widgets.stepper",
    "sweep": "workbench.studies.sweep.running",
}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"workbench.{name}")
    if name in _ON_FIRST_USE:
        return getattr(importlib.import_module(_ON_FIRST_USE[name]), name)
    raise AttributeError(f"module 'workbench' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
