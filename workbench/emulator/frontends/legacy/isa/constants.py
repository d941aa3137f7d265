"""The enumerations and target queries of the legacy `nisa`, which are also `nisa.constants`."""

from types import SimpleNamespace

import numpy as np

from workbench.emulator.isa import constants as current
from workbench.emulator.machine.objects import engine

fp32 = SimpleNamespace(min=np.finfo(np.float32).min)

_UNCHANGED = ("dge_mode", "engine", "get_nc_version", "nc_version", "oob_mode", "reduce_cmd")
_ENGINES = ("tensor", "vector", "scalar", "gpsimd", "dma", "unknown")
NAMES = {
    **{name: getattr(current, name) for name in _UNCHANGED},
    **{f"{name}_engine": engine[name] for name in _ENGINES},
    "fp32": fp32,
}
