"""Copies and fills within SBUF and PSUM."""

from __future__ import annotations

import numpy as np

from workbench.emulator import casts, enums
from workbench.emulator.call import Call, instruction
from workbench.emulator.operands import choose_engine, expect_alike, expect_in
from workbench.emulator.tensor import NkiTensor
from workbench.trace import ON_CHIP

__all__ = ["memset", "tensor_copy"]


@instruction
def tensor_copy(
    call: Call,
    dst: NkiTensor,
    src: NkiTensor,
    engine: enums.engine = enums.engine.unknown,
    name: str | None = None,
) -> None:
    """Copy a tile: bit for bit between equal dtypes, otherwise through float32."""
    expect_in(call, ON_CHIP, dst=dst, src=src)
    expect_alike(call, dst, src=src)
    chosen = choose_engine(call, engine, "vector", ("vector", "scalar", "gpsimd"))
    if call.issue(chosen, (src,), (dst,), name):
        bit_exact = chosen != "scalar" or call.core.target.generation > 2
        call.write(dst, casts.convert(call, call.read(src), src.dtype, dst.dtype, bit_exact))


@instruction
def memset(
    call: Call,
    dst: NkiTensor,
    value: float,
    engine: enums.engine = enums.engine.unknown,
    name: str | None = None,
) -> None:
    """Fill a tile with a constant."""
    expect_in(call, ON_CHIP, dst=dst)
    chosen = choose_engine(call, engine, "vector", ("vector", "gpsimd"))
    if not call.issue(chosen, (), (dst,), name, zero=bool(value == 0)):
        return
    if dst.dtype.storage.kind in "iu":
        call.write(dst, np.array(int(value)).astype(dst.dtype.storage))
    else:
        casts.store(call, dst, np.array(value, np.float32))
