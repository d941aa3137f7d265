"""The types and memory regions of `nki.language`."""

from typing import NamedTuple

from workbench.core.values import dtypes
from workbench.core.values.dtypes import DType
from workbench.emulator.frontends.nki.tensor import NkiTensor
from workbench.emulator.machine.objects import DynamicSlice, MemoryRegion, NKIObject


class Op(NamedTuple):
    """For annotations: the type of an operator such as `nl.add`."""

    name: str


_DTYPES = {name: value for name, value in vars(dtypes).items() if type(value) is DType}
globals().update(_DTYPES)

__all__ = [
    "DType", "DynamicSlice", "MemoryRegion", "NKIObject", "NkiTensor", "Op",
    "hbm", "private_hbm", "psum", "sbuf", "shared_hbm", "uint64",
]  # fmt: skip
__all__ += list(_DTYPES)

uint64 = "uint64"  # AWS names it, and no instruction takes it

sbuf = MemoryRegion.sbuf
psum = MemoryRegion.psum
hbm = private_hbm = MemoryRegion.private_hbm
shared_hbm = MemoryRegion.shared_hbm
