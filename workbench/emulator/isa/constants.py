"""The enumerations and target queries of `nki.isa`, which are also `nki.isa.constants`."""

from workbench.emulator.machine.call import NkiInstruction
from workbench.emulator.machine.cores import current_target
from workbench.emulator.machine.enums import (
    dge_mode,
    dma_engine,
    engine,
    matmul_perf_mode,
    nc_version,
    oob_mode,
    reduce_cmd,
)

__all__ = [
    "NkiInstruction",
    "NkiValidationError",
    "dge_mode",
    "dma_engine",
    "engine",
    "get_nc_sub_version",
    "get_nc_version",
    "gpsimd_engine",
    "matmul_perf_mode",
    "nc_version",
    "oob_mode",
    "reduce_cmd",
    "scalar_engine",
    "tensor_engine",
    "unknown_engine",
    "vector_engine",
]

tensor_engine = engine.tensor
vector_engine = engine.vector
scalar_engine = engine.scalar
gpsimd_engine = engine.gpsimd
unknown_engine = engine.unknown


class NkiValidationError(Exception):
    """AWS's class for a broken hardware rule. The emulator reports most as findings instead."""


def get_nc_version() -> nc_version:
    """The target's generation. Generations compare by age."""
    return nc_version(current_target().generation)


def get_nc_sub_version() -> int:
    """The silicon revision within a generation: every target here is the first, 0."""
    return 0
