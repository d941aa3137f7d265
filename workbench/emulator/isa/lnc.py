"""`nki.lnc`: what NKI 0.8 calls the instructions that join the two cores."""

from __future__ import annotations

from typing import Any

from workbench.core.platform.capabilities import LNC_MODULE
from workbench.emulator.isa import sync
from workbench.emulator.machine import enums
from workbench.emulator.machine.call import Call
from workbench.emulator.machine.faults import OPERAND
from workbench.emulator.machine.memory import Tensor
from workbench.emulator.rules.operands import ANY_DTYPE, Tile, expect_in, takes
from workbench.emulator.rules.transfers import check_priority

_PRIVATE = ("sbuf", "private_hbm")


@takes(needs=LNC_MODULE, data=Tile(("shared_hbm",), ANY_DTYPE, placed=False))
def core_barrier(
    call: Call,
    data: Tensor,
    cores: tuple[int, ...],
    engine: enums.engine = enums.engine.gpsimd,
    name: str | None = None,
) -> None:
    """Wait for the other core, if there is one. Each may then read what the other wrote."""
    sync.barrier(call, data, cores, engine, name, may_be_alone=True)


@takes(sync.ONE_CORE, sync.GPSIMD_DMA_WIDTH, needs=LNC_MODULE, dst=sync.DST, src=sync.SRC)
def sendrecv(
    call: Call,
    src: Tensor,
    dst: Tensor,
    send_to_rank: int,
    recv_from_rank: int,
    dma_engine: enums.dma_engine = enums.dma_engine.dma,
    name: str | None = None,
    priority: int | None = None,
) -> None:
    """Send `src` to the other core, and receive its `src` in `dst`. Calls pair up in order."""
    check_priority(call, priority)
    if priority is not None and dma_engine is enums.dma_engine.gpsimd_dma:
        call.broke(OPERAND, "gpsimd_dma takes no priority")
    sync.swap(call, src, dst, (send_to_rank, recv_from_rank), None, dma_engine, name)


@takes(
    sync.ONE_CORE, needs=LNC_MODULE,
    dst=Tile(_PRIVATE, placed=False), src=Tile(_PRIVATE, like="dst", dtype_of="dst", placed=False),
)  # fmt: skip
def sendrecv_compute(
    call: Call,
    src: Tensor,
    dst: Tensor,
    send_to_rank: int,
    recv_from_rank: int,
    reduce_op: Any,
    name: str | None = None,
    priority: int | None = None,
) -> None:
    """`dst = reduce_op(src, the other core's src)`, in float32. Both are in one memory."""
    check_priority(call, priority)
    expect_in(call, (dst._space,), src=src)
    sync.swap_and_reduce(call, src, dst, (send_to_rank, recv_from_rank), reduce_op, name)
