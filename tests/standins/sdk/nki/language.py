from enum import Enum

import numpy as np

from nki import backend
from nki.isa import dma_copy as _copy

float32, bfloat16, int32, uint32 = "float32", "bfloat16", "int32", "uint32"
MemoryRegion = Enum("MemoryRegion", "sbuf psum private_hbm shared_hbm", module=__name__)
sbuf, psum, private_hbm, shared_hbm = MemoryRegion


class NKIObject:
    pass


@backend.only_while_running
def ndarray(shape, dtype, buffer=sbuf):
    assert isinstance(buffer, MemoryRegion)
    return np.zeros(shape, dtype)


@backend.only_while_running
def add(x, y):
    return x + y


@backend.only_while_running
def multiply(x, y):
    return x * y


# The emulator has none of these.
LATER_TWO, later_alias = 2, _copy


class LaterGain:
    def __init__(self, value):
        self.value = value


@backend.only_while_running
def later_product(x, y):
    return x * y


@backend.only_while_running
def later_scaled(x, factor):
    return x * np.float32(factor)


backend.complete(globals())
