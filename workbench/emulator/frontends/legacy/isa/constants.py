"""The enumerations and target queries of the legacy `nisa`, which are also `nisa.constants`."""

from types import SimpleNamespace

import numpy as np

from workbench.emulator.isa.constants import get_nc_version
from workbench.emulator.machine.objects import dge_mode, engine, nc_version, oob_mode, reduce_cmd

__all__ = [
    "dge_mode",
    "dma_engine",
    "engine",
    "fp32",
    "get_nc_version",
    "gpsimd_engine",
    "nc_version",
    "oob_mode",
    "reduce_cmd",
    "scalar_engine",
    "tensor_engine",
    "unknown_engine",
    "vector_engine",
]

tensor_engine, vector_engine, scalar_engine = engine.tensor, engine.vector, engine.scalar
gpsimd_engine, dma_engine, unknown_engine = engine.gpsimd, engine.dma, engine.unknown
fp32 = SimpleNamespace(min=np.finfo(np.float32).min)
