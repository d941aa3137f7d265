"""Instructions that join the two cores of a logical NeuronCore."""

from __future__ import annotations

from typing import Any

import numpy as np

from workbench.core.platform import capabilities
from workbench.emulator.isa.collectives.exchange import REDUCTIONS
from workbench.emulator.isa.dma import check_priority
from workbench.emulator.isa.registers import SEQUENCERS
from workbench.emulator.machine import objects
from workbench.emulator.machine.call import Call
from workbench.emulator.machine.cores import OPERAND, Core, deprecated, has
from workbench.emulator.machine.memory import Tensor
from workbench.emulator.numerics import casts
from workbench.emulator.rules import operands
from workbench.emulator.rules.placement import GPSIMD_GROUP

_GPSIMD_DMA_ELEMENTS = 256  # in each partition


def _ends(*spaces: str) -> dict[str, Any]:
    src = operands.Tile(spaces, operands.ANY_DTYPE, like="dst", dtype_of="dst", placed=False)
    return {"dst": operands.Tile(spaces, operands.ANY_DTYPE, placed=False), "src": src}


@operands.takes(data=operands.Tile(("shared_hbm", "sbuf"), operands.ANY_DTYPE, placed=False))
def core_barrier(
    call: Call, data: Tensor, cores: tuple[int, ...], engine: objects.engine = objects.engine.gpsimd
) -> None:
    """Wait for the other core, after which each may read what the other wrote to `data`."""
    _moved(call)
    if data._space == "sbuf":
        call.broke("barrier-form", "data is in sbuf but must be in shared_hbm")
    if call.core.settings.lnc == 1 and cores in (0, (0,), [0]):
        call.broke("barrier-form", "it names one core, but joins two")
        members = [call.core]
    else:
        is_alone = call.core.settings.lnc == 1 and has(capabilities.BARRIER_AT_LNC_1)
        members = [call.core] if is_alone else _both_cores(call)
        if not isinstance(cores, tuple | list) or sorted(cores) != [0, 1]:
            call.broke(OPERAND, f"cores must be (0, 1), not {cores!r}")
    chosen = operands.choose_engine(call, engine, SEQUENCERS)
    meeting = call.core.meeting(("core_barrier", call.core.rank))
    call.issue(chosen, (), (), sync=meeting.id, buffer=data._region.buffer.id)
    call.core.meet(meeting, members, None, "core_barrier")


@operands.takes(**_ends("sbuf"))
def sendrecv(
    call: Call,
    src: Tensor,
    dst: Tensor,
    send_to_rank: int,
    recv_from_rank: int,
    pipe_id: int,
    dma_engine: objects.dma_engine = objects.dma_engine.dma,
    name: str | None = None,
    priority: int | None = None,
) -> None:
    """Send `src` to the other core, and receive its `src` in `dst`."""
    _moved(call, priority)
    dma_engine = operands.expect_member(call, objects.dma_engine, "dma_engine", dma_engine)
    if dma_engine.name == "gpsimd_dma" and src._region.free_size > _GPSIMD_DMA_ELEMENTS:
        call.broke(
            "gpsimd-dma-width",
            f"gpsimd_dma moves at most {_GPSIMD_DMA_ELEMENTS} elements in each partition, not "
            f"{src._region.free_size}",
        )
    if dma_engine.name == "gpsimd_dma" and src.shape[0] % GPSIMD_GROUP:
        problem = f"gpsimd_dma moves a multiple of {GPSIMD_GROUP} partitions, not {src.shape[0]}"
        call.broke("gpsimd-dma-groups", problem)
    if dma_engine.name == "gpsimd_dma" and priority is not None:
        call.broke(OPERAND, "gpsimd_dma takes no priority")
    peers, pipe = (send_to_rank, recv_from_rank), None if has(capabilities.LNC_MODULE) else pipe_id
    received = _exchange(call, src, dst, peers, pipe, dma_engine=dma_engine.name)
    if received is not None:
        call.write(dst, received)


@operands.takes(needs=capabilities.SENDRECV_COMPUTE, **_ends("sbuf", "private_hbm"))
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
    """`dst = reduce_op(src, the other core's src)`, in float32."""
    _moved(call, priority)
    operands.expect_in(call, (dst._space,), src=src)
    if dst._space != "sbuf":
        operands.expect_available(call, capabilities.LNC_MODULE, "an exchange in private HBM")
    op = getattr(reduce_op, "__name__", repr(reduce_op))
    if op not in REDUCTIONS:
        call.stop(OPERAND, f"reduce_op must be nl.add, maximum or minimum, not {op}")
    received = _exchange(call, src, dst, (send_to_rank, recv_from_rank), None, ops=(op,))
    if received is not None:
        own = casts.to_float32(call.read(src)).reshape(dst.shape)
        casts.store(call, dst, REDUCTIONS[op](own, casts.to_float32(received).reshape(dst.shape)))


def _moved(call: Call, priority: int | None = None) -> None:
    check_priority(call, priority)
    deprecated(capabilities.LNC_MODULE, f"nisa.{call.op}", f"nki.lnc.{call.op}")


def _both_cores(call: Call) -> list[Core]:
    core = call.core
    if core.settings.lnc < 2:
        call.broke(
            "two-core-instruction-at-lnc-1", "it joins two cores, but the kernel runs at LNC 1"
        )
    return [core.machine.core(core.rank, index) for index in range(core.settings.lnc)]


def _exchange(
    call: Call, src: Tensor, dst: Tensor, peers: tuple[int, int], pipe_id: Any, **attrs: Any
) -> np.ndarray | None:
    """What arrives, fit for `dst`, or None if the run skips the arithmetic."""
    core, members = call.core, _both_cores(call)
    if any(peer not in range(len(members)) for peer in peers):
        cores = "0 or 1" if len(members) > 1 else "0, the only core at LNC 1"
        call.stop(OPERAND, f"send_to_rank and recv_from_rank must be {cores}, not {peers}")
    meeting = core.meeting((call.op, core.rank, pipe_id))
    computes = call.issue("dma", (src,), (dst,), sync=meeting.id, **attrs)
    sent = (peers[0], src, call.read(src).copy() if computes else None)
    where = call.op if pipe_id is None else f"{call.op} on pipe {pipe_id}"
    receiver, tile, values = core.meet(meeting, members, sent, where)[peers[1]]
    if receiver != core.index:
        call.stop(
            "unanswered-wait",
            f"core {core.index} waits for core {peers[1]}, which sends to core {receiver} instead",
        )
    operands.expect_alike(call, dst, **{"the other core's src": tile})
    # The launch may have gone on without values while this core waited.
    return (
        casts.convert(call, values, tile.dtype, dst.dtype) if computes and core.computes else None
    )
