"""Transfers by the DMA engines."""

from __future__ import annotations

from typing import Any

import numpy as np

from workbench.core.platform import capabilities
from workbench.core.platform.capabilities import LEGACY
from workbench.core.values import dtypes
from workbench.emulator.machine import enums
from workbench.emulator.machine.call import Call
from workbench.emulator.machine.cores import OPERAND, has
from workbench.emulator.machine.layout import TRANSPOSE_AXES
from workbench.emulator.machine.memory import Tensor
from workbench.emulator.numerics import casts
from workbench.emulator.rules import transfers
from workbench.emulator.rules.operands import (
    ANY_DTYPE,
    DMA_REACH,
    HBM,
    SBUF,
    Tile,
    expect_available,
    expect_in,
    expect_member,
    takes,
)

_MAX_SOURCES = 16
_END = Tile(DMA_REACH, ANY_DTYPE, placed=False)
_COPY_END = Tile(DMA_REACH, ANY_DTYPE | {dtypes.int64}, placed=False)


@takes(dst=_COPY_END, src=_COPY_END)
def dma_copy(
    call: Call,
    dst: Tensor,
    src: Tensor,
    priority: int | None = None,
    oob_mode: enums.oob_mode = enums.oob_mode.error,
    dge_mode: enums.dge_mode = enums.dge_mode.unknown,
    engine: enums.engine = enums.engine.unknown,
    *,
    dma_engines: int | None = None,
) -> None:
    """Copy between HBM and SBUF, gathering or scattering if a view is indirect.

    dst and src have as many elements, in any shapes. Different dtypes convert through float32.
    """
    transfers.check_ends(call, dst, src=src)
    transfers.check_priority(call, priority)
    if dma_engines is not None:
        expect_available(call, capabilities.DMA_HINTS, "dma_engines=")
    skip = expect_member(call, enums.oob_mode, "oob_mode", oob_mode) is enums.oob_mode.skip
    mode = transfers.descriptor_mode(call, dge_mode, dst, src)
    attrs = {"dge_mode": mode}
    if engine is not enums.engine.unknown:
        attrs["trigger"] = expect_member(call, enums.engine, "engine", engine).name
        if mode != "hwdge" or attrs["trigger"] not in ("sync", "scalar"):
            problem = "engine may be sync or scalar, and only with dge_mode=nisa.dge_mode.hwdge"
            call.broke("unsuitable-dge-mode", problem)
    if mode == "hwdge" and src.dtype is not dst.dtype:
        call.broke(
            "hwdge-conversion",
            f"hwdge cannot convert {src.dtype} to {dst.dtype} (NCC_IBIR098)",
        )
    if dst._indirection is not None or src._indirection is not None:
        transfers.check_indices(call, dst, src)
    if skip:
        transfers.check_skipping(call, dst, src)
    if not call.issue("dma", (src,), (dst,), skip, **attrs):
        return
    values = casts.convert(call, call.read(src), src.dtype, dst.dtype)
    if skip:
        _record_skipped(call, dst, src)
        values = _keep_skipped(call, src, values, call.read(dst))
    if dst._region.indirect == "vector":
        _check_scatter(call, dst, values)
    call.write(dst, values)


@takes(
    dst=Tile(SBUF, ANY_DTYPE, placed=False),
    src=Tile(DMA_REACH, ANY_DTYPE, dtype_of="dst", placed=False),
)  # fmt: skip
def dma_transpose(
    call: Call,
    dst: Tensor,
    src: Tensor,
    axes: tuple[int, ...] | None = None,
    priority: int | None = None,
    dge_mode: enums.dge_mode = enums.dge_mode.unknown,
    oob_mode: enums.oob_mode = enums.oob_mode.error,
) -> None:
    """Copy into SBUF with the first and last dimensions exchanged."""
    transfers.check_ends(call, dst, src=src)
    transfers.check_priority(call, priority)
    order = _transpose_order(call, dst, src, axes)
    skip = _skips(call, oob_mode, src)
    if skip and src._region.indirect == "scalar":
        expect_available(call, capabilities.SKIPPING_TRANSPOSE, "oob_mode.skip of a scalar_offset")
    mode = transfers.descriptor_mode(call, dge_mode, dst, src)
    transfers.check_transpose(call, dst, src, mode)
    if not call.issue("dma", (src,), (dst,), skip, dge_mode=mode):
        return
    values = casts.convert(call, call.read(src), src.dtype, dst.dtype)
    if skip:
        # Each order is its own inverse.
        before = call.read(dst).reshape([src.shape[axis] for axis in order]).transpose(order)
        values = _keep_skipped(call, src, values, before)
    call.write(dst, values.transpose(order))


@takes(dst=_END)
def dma_compute(
    call: Call,
    dst: Tensor,
    srcs: list[Tensor],
    reduce_op: Any,
    scales: list[float] | None = None,
    unique_indices: bool = True,
    oob_mode: enums.oob_mode = enums.oob_mode.error,
) -> None:
    """`dst = srcs[0] + srcs[1] + ...` in float32. With an index, a scatter- or gather-add."""
    if not isinstance(srcs, list | tuple) or not srcs:
        call.stop(OPERAND, f"srcs must be a list of tensors, not {srcs!r}")
    named = {f"srcs[{at}]": src for at, src in enumerate(srcs)}
    expect_in(call, DMA_REACH, **named)
    transfers.check_ends(call, dst, **named)
    _check_sum(call, srcs, reduce_op, scales)
    skip = _skips(call, oob_mode, dst, *srcs)
    if skip:
        expect_available(call, capabilities.DMA_COMPUTE_SKIPS, "oob_mode")
    indirect = any(tensor._indirection is not None for tensor in (dst, *srcs))
    if indirect:
        _check_read_modify_write(call, dst, srcs, unique_indices)
    mode = "swdge" if indirect else "none"
    if not call.issue("dma", tuple(srcs), (dst,), skip, dge_mode=mode, ops=("add",)):
        return
    if skip:
        _record_skipped(call, dst, *srcs)
    terms = [call.read(src).reshape(dst.shape) for src in srcs]
    if dst._region.indirect == "vector":
        if call.core.machine.trace.nki_version == LEGACY:
            terms[0] = _with_earlier_rows(call, dst, terms[0], terms[1])
        _check_scatter_add(call, dst)
    if scales is not None and any(scale != 1 for scale in scales):
        terms = [casts.to_float32(t) * np.float32(s) for t, s in zip(terms, scales, strict=True)]
    casts.store(call, dst, _sum(call, dst, terms))


def _skips(call: Call, oob_mode: Any, *tensors: Tensor) -> bool:
    skip = expect_member(call, enums.oob_mode, "oob_mode", oob_mode) is enums.oob_mode.skip
    if skip and all(tensor._indirection is None for tensor in tensors):
        call.broke(OPERAND, "oob_mode.skip is only for indirect access. Leave it out")
    return skip


def _record_skipped(call: Call, *tensors: Tensor) -> None:
    indirect = [call.resolved(tensor) for tensor in tensors if tensor._indirection is not None]
    rows = {row for resolved in indirect for row in np.flatnonzero(~resolved.kept).tolist()}
    if rows:
        call.annotate(skipped=sorted(rows))


def _keep_skipped(call: Call, src: Tensor, values: np.ndarray, before: np.ndarray) -> np.ndarray:
    """`values`, but what the destination held `before` where the index of `src` was skipped."""
    if src._indirection is None or (kept := call.resolved(src).kept).all():
        return values
    rows = (kept.size, -1)
    return np.where(kept[:, None], values.reshape(rows), before.reshape(rows)).reshape(src.shape)


def _check_scatter(call: Call, dst: Tensor, values: np.ndarray) -> None:
    """Rows that share an index are harmless if they are equal, as padding usually is."""
    resolved = call.resolved(dst)
    if resolved.repeats() is None:
        return
    rows = np.ascontiguousarray(values).reshape(dst.shape[0], -1).view(np.uint8)
    _, first, group = np.unique(resolved.indices, return_index=True, return_inverse=True)
    differs = (rows != rows[first[group]]).any(axis=1) & resolved.kept
    if differs.any():
        index = int(resolved.indices[np.argmax(differs)])
        repeat = index, np.flatnonzero(resolved.indices == index)
        _report_repeat(call, repeat, "Their rows differ, and which one stays is not defined")


def _check_scatter_add(call: Call, dst: Tensor) -> None:
    resolved = call.resolved(dst)
    if call.core.machine.trace.nki_version != LEGACY and (repeat := resolved.repeats()):
        _report_repeat(call, repeat, "Only one of their additions lands")
    if call.core.settings.lnc > 1 and not resolved.kept.all():
        skipped = f"{np.count_nonzero(~resolved.kept)} of its {resolved.kept.size} rows"
        call.broke(
            "skipping-scatter-add", f"dst skips {skipped}. At LNC 2 that hangs some executions"
        )


def _with_earlier_rows(call: Call, dst: Tensor, rows: np.ndarray, terms: np.ndarray) -> np.ndarray:
    """What each row's addition finds. The legacy compiler makes those to one row wait in turn."""
    resolved, rows = call.resolved(dst), rows.copy()
    latest: dict[int, int] = {}  # by index
    waits = start = 0
    for row in np.flatnonzero(resolved.kept).tolist():
        index = int(resolved.indices[row])
        if (earlier := latest.get(index)) is not None:
            total = _sum(call, dst, [rows[earlier], terms[earlier]])
            rows[row] = casts.convert(call, total, dtypes.float32, dst.dtype)
            if earlier >= start:
                waits, start = waits + 1, row
        latest[index] = row
    if waits:
        call.annotate(waits=waits)
    return rows


def _report_repeat(call: Call, repeat: tuple[int, np.ndarray], consequence: str) -> None:
    index, rows = repeat
    more = f" and {rows.size - 2} more" if rows.size > 2 else ""
    where = f"partitions {rows[0]}{', ' if more else ' and '}{rows[1]}{more}"
    call.broke("duplicate-index", f"index {index} is in {where}. {consequence}")


def _transpose_order(call: Call, dst: Tensor, src: Tensor, axes: Any) -> tuple[int, ...]:
    order = TRANSPOSE_AXES.get(src.ndim)
    if order is None:
        call.stop(OPERAND, f"src must have 2 to 4 dimensions, not shape {src.shape}")
    if axes is not None and tuple(axes) != order:
        call.stop(OPERAND, f"for {src.ndim} dimensions axes must be {order}, not {axes}")
    shape = tuple(src.shape[axis] for axis in order)
    padded = has(capabilities.PADDED_TRANSPOSE) and dst.shape[0] == shape[0]
    if dst.shape != shape and not padded:
        call.broke(OPERAND, f"src {src.shape} transposes to {shape}, but dst has shape {dst.shape}")
    return order


def _check_sum(call: Call, srcs: list[Tensor], reduce_op: Any, scales: Any) -> None:
    if (op := getattr(reduce_op, "__name__", reduce_op)) != "add":
        call.stop(OPERAND, f"reduce_op must be nl.add, not {op}")
    if len(srcs) > _MAX_SOURCES:
        call.broke("dma-compute-form", f"it takes at most {_MAX_SOURCES} sources, not {len(srcs)}")
    if scales is not None and len(scales) != len(srcs):
        call.stop(OPERAND, f"there are {len(scales)} scales for {len(srcs)} sources")
    if scales is not None and any(scale != 1 for scale in scales):
        call.broke(
            "dma-compute-form",
            f"every scale must be 1.0, not {list(scales)}",
            "Scale with tensor_scalar first",
        )


def _check_read_modify_write(
    call: Call, dst: Tensor, srcs: list[Tensor], unique_indices: bool
) -> None:
    if not unique_indices:
        call.broke(
            "dma-compute-form", "unique_indices must be True: repeated indices are not supported"
        )
    others = [src for src in srcs if src._region != dst._region]
    if len(srcs) != 2 or len(others) != 1:
        call.broke(
            "dma-compute-form", "with an index it takes exactly two sources, one of them dst itself"
        )
        return
    rows, tile = (dst, others[0]) if dst._indirection is not None else (others[0], dst)
    if rows._space not in HBM or rows._region.indirect != "vector" or tile._space not in SBUF:
        call.broke(
            "dma-compute-form", "with an index it adds an SBUF tile and HBM rows of a vector_offset"
        )


def _sum(call: Call, dst: Tensor, terms: list[np.ndarray]) -> np.ndarray:
    total = casts.to_float32(terms[0])
    for term in terms[1:]:
        total = total + casts.to_float32(term)
    if dst.dtype.is_integer and all(term.dtype.kind in "iu" for term in terms):
        exact = np.asarray(np.sum(terms, axis=0, dtype=np.int64))
        lost = (exact != total) & (exact >= dst.dtype.low) & (exact <= dst.dtype.high)
        if lost.any():
            advice = "Add 32-bit integers with nisa.tensor_tensor on GpSimd, which is exact"
            casts.report_lost_bits(
                call, exact[lost][0], int(total[lost][0]), int(lost.sum()), advice
            )
    return total
