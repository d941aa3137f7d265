"""`nki.lnc`: what NKI 0.8 calls the instructions that join the two cores."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from workbench.core.platform.capabilities import LNC_MODULE
from workbench.emulator.isa import sync
from workbench.emulator.machine import objects
from workbench.emulator.machine.cores import current_core, require
from workbench.emulator.machine.memory import Tensor

__all__ = ["core_barrier", "sendrecv", "sendrecv_compute"]


def _moved(instruction: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(instruction)
    def call(*args: Any, **kwargs: Any) -> Any:
        core = current_core()
        require(LNC_MODULE, "nki.lnc", "the instruction of nki.isa")
        core.calling = f"nki.lnc.{instruction.__name__}"
        try:
            return instruction(*args, **kwargs)
        finally:
            core.calling = ""

    return call


core_barrier, sendrecv_compute = _moved(sync.core_barrier), _moved(sync.sendrecv_compute)


@_moved
def sendrecv(
    src: Tensor,
    dst: Tensor,
    send_to_rank: int,
    recv_from_rank: int,
    dma_engine: objects.dma_engine = objects.dma_engine.dma,
    name: str | None = None,
    priority: int | None = None,
) -> Any:
    """Send `src` to the other core, and receive its `src` in `dst`. Calls pair up in order."""
    return sync.sendrecv(src, dst, send_to_rank, recv_from_rank, 0, dma_engine, name, priority)
