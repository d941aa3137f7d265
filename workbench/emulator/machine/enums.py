"""The enumerations of the NKI API, under AWS's names and values."""

from enum import Enum


class MemoryRegion(Enum):
    sbuf = "sbuf"
    psum = "psum"
    private_hbm = "private_hbm"
    shared_hbm = "shared_hbm"

    def __eq__(self, other: object) -> bool:
        if self is INPUT_HBM or other is INPUT_HBM:
            return all(isinstance(x, MemoryRegion) and "hbm" in x._value_ for x in (self, other))
        return self is other

    __hash__ = Enum.__hash__


# Where an argument lives at LNC 1. AWS's guides say hbm in one place and shared_hbm in another, and
# kernels assert either, so this is shared HBM that compares equal to both.
INPUT_HBM = object.__new__(MemoryRegion)
INPUT_HBM.__dict__.update(MemoryRegion.shared_hbm.__dict__)


class engine(Enum):
    unknown = 0
    tensor = 1
    scalar = 2
    gpsimd = 3
    dma = 4
    vector = 5
    sync = 6


class reduce_cmd(Enum):
    idle = 0
    reset = 1
    reduce = 2
    reset_reduce = 3
    load_reduce = 4


class dge_mode(Enum):
    unknown = 0
    swdge = 1
    hwdge = 2
    none = 3


class oob_mode(Enum):
    error = 0
    skip = 1


class matmul_perf_mode(Enum):
    none = "none"
    double_row = "double_row"


class nc_version(int, Enum):
    gen2 = 2
    gen3 = 3
    gen4 = 4


class dma_engine(Enum):
    dma = 1
    gpsimd_dma = 2
