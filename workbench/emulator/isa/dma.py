"""Transfers by the DMA engines."""

from __future__ import annotations

from workbench.emulator import casts, enums
from workbench.emulator.call import Call, instruction
from workbench.emulator.operands import DMA_REACH, expect_in
from workbench.emulator.tensor import NkiTensor

__all__ = ["dma_copy"]


@instruction
def dma_copy(
    call: Call,
    dst: NkiTensor,
    src: NkiTensor,
    priority: int | None = None,
    oob_mode: enums.oob_mode = enums.oob_mode.error,
    dge_mode: enums.dge_mode = enums.dge_mode.unknown,
    engine: enums.engine = enums.engine.unknown,
    name: str | None = None,
) -> None:
    """Copy between HBM and SBUF, gathering or scattering if a view is indirect."""
    expect_in(call, DMA_REACH, dst=dst, src=src)
    if dst.size != src.size:
        call.fail(
            "invalid-operand",
            f"src has shape {src.shape} and dst {dst.shape}. They need as many elements",
        )
    skip = oob_mode is enums.oob_mode.skip
    if not call.issue("dma", (src,), (dst,), name, skip, dge_mode=dge_mode.name):
        return
    values = casts.convert(call, call.read(src), src.dtype, dst.dtype)
    if src._indirection is not None and not (kept := call.resolved(src).kept).all():
        values = values.copy()
        values.reshape(kept.size, -1)[~kept] = call.read(dst).reshape(kept.size, -1)[~kept]
    call.write(dst, values)
