import os
from enum import Enum

import numpy as np

from nki import backend

engine = Enum(
    "engine", "unknown tensor scalar gpsimd dma vector sync later_engine", module=__name__
)
_engine = engine


@backend.only_while_running
def dma_copy(dst, src):
    dst[...] = src


@backend.only_while_running
def tensor_scalar(dst, data, op0, operand0, engine=engine.unknown, later_hint=False):
    assert isinstance(engine, _engine)
    dst[...] = op0(data.astype(np.float32), np.float32(operand0))
    if os.environ.get("STANDIN_FAULT") == "inexact":
        dst.view(np.uint32)[1, 2] += 3


backend.complete(globals())
