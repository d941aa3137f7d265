"""Instructions of the Tensor engine."""

from __future__ import annotations

from workbench.emulator import casts, enums
from workbench.emulator.call import Call, instruction
from workbench.emulator.operands import PSUM, SBUF, expect_in
from workbench.emulator.tensor import NkiTensor

__all__ = ["nc_matmul"]


@instruction
def nc_matmul(
    call: Call,
    dst: NkiTensor,
    stationary: NkiTensor,
    moving: NkiTensor,
    is_stationary_onezero: bool = False,
    is_moving_onezero: bool = False,
    is_transpose: bool = False,
    accumulate: bool | None = None,
    tile_position: tuple[int, ...] = (),
    tile_size: tuple[int, ...] = (),
    perf_mode: enums.matmul_perf_mode = enums.matmul_perf_mode.none,
    name: str | None = None,
) -> None:
    """`dst = stationary.T @ moving`, or `dst += ...` when it accumulates."""
    expect_in(call, PSUM, dst=dst)
    expect_in(call, SBUF, stationary=stationary, moving=moving)
    started = call.core.state.setdefault("matmul_started", set())
    key = (dst._region.buffer.id, dst.offset)
    adds = key in started if accumulate is None else bool(accumulate)
    started.add(key)
    if not call.issue(
        "tensor", (stationary, moving), (dst,), name,
        accumulate=accumulate, adds=adds, onezero=(is_stationary_onezero, is_moving_onezero),
        transpose=is_transpose, perf_mode=perf_mode.name, tile_size=tuple(tile_size),
    ):  # fmt: skip
        return
    depth = stationary.shape[0]
    left = casts.to_float32(call.read(stationary)).reshape(depth, -1)
    product = left.T @ casts.to_float32(call.read(moving)).reshape(depth, -1)
    if adds:
        product += casts.to_float32(call.read(dst)).reshape(product.shape)
    casts.store(call, dst, product)
