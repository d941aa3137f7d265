"""Transfers by the DMA engines, and what those engines take."""

from __future__ import annotations

from typing import Any

import numpy as np

from workbench.core.platform import capabilities
from workbench.core.platform.capabilities import LEGACY
from workbench.core.platform.targets import GIB, PARTITIONS
from workbench.core.text import size
from workbench.core.values import dtypes
from workbench.core.values.dtypes import UNPACKED
from workbench.emulator.machine import objects
from workbench.emulator.machine.call import Call
from workbench.emulator.machine.cores import OPERAND, has
from workbench.emulator.machine.layout import TRANSPOSE_AXES
from workbench.emulator.machine.memory import Tensor
from workbench.emulator.numerics import casts
from workbench.emulator.rules.operands import (
    ANY_DTYPE,
    DMA_REACH,
    HBM,
    SBUF,
    Tile,
    expect_available,
    expect_in,
    expect_int32,
    expect_member,
    takes,
)
from workbench.emulator.rules.placement import first_partition, index_tile

_TRANSPOSE_ROWS = 16  # the DMA engines transpose this many rows at a time
_TRANSPOSE_ALIGNMENT = 32  # bytes
_PRIORITIES = range(4)
_MOST_ELEMENTS = 2**31
_WIDEST_SPAN = 4 * GIB


def check_priority(call: Call, priority: Any) -> None:
    if priority is not None:
        expect_available(call, capabilities.DMA_PRIORITY, "priority")
        if priority not in _PRIORITIES:
            call.broke(OPERAND, f"priority must be 0, 1, 2 or 3, not {priority!r}")


def descriptor_mode(call: Call, dge_mode: Any, *tensors: Tensor) -> str:
    if dge_mode is objects.dge_mode.unknown:
        return "unknown"
    mode = expect_member(call, objects.dge_mode, "dge_mode", dge_mode).name
    if mode == "hwdge":
        expect_available(call, capabilities.HWDGE, "hwdge", "the default dge_mode")
    indexed = any(tensor._region.indirect == "vector" for tensor in tensors)
    if indexed and mode not in ("swdge", "unknown"):
        call.broke("unsuitable-dge-mode", f"a vector_offset needs dge_mode swdge, not {mode}")
    return mode


def check_ends(call: Call, dst: Tensor, **sources: Tensor) -> None:
    """What holds for every transfer."""
    for label, src in sources.items():
        if dst.shape != src.shape and dst.size != src.size:
            shapes = f"{label} has shape {src.shape} and dst {dst.shape}"
            call.stop(OPERAND, shapes, "They need as many elements")
        if src.dtype is not dst.dtype and not {src.dtype, dst.dtype} <= UNPACKED:
            problem = f"{src.dtype} cannot be converted to {dst.dtype}"
            call.stop(OPERAND, problem, "To keep the bits, use .view()")
        if src._region.buffer.row_bytes > _MOST_ELEMENTS:
            _check_reach(call, label, src)
        if src._indirection is not None and src._space == "sbuf":
            call.broke("dma-from-run-time-offset", f"{label} lies at a run-time offset in SBUF")
    for end in (dst, *sources.values()):
        if end._region.indirect == "vector" and (start := first_partition(index_tile(end))):
            call.broke("index-off-first-partition", f"vector_offset starts at partition {start}")
    if dst._region.buffer.row_bytes > _MOST_ELEMENTS:
        _check_reach(call, "dst", dst)
    if dst._indirection is not None and dst._space == "sbuf" and call.core.loops:
        problem = "dst lies at a run-time offset in SBUF, inside a device loop"
        call.broke("dma-to-run-time-offset", f"{problem}. That compiles, but does not load")


def _check_reach(call: Call, label: str, tensor: Tensor) -> None:
    region = tensor._region
    reach = region.buffer.row_bytes // region.itemsize
    if reach > _MOST_ELEMENTS and not region.indirect:
        reach = region.span()[1]
    if reach > _MOST_ELEMENTS:
        call.broke(
            "far-dma-offset", f"{label} can reach element {reach - 1:,} of its tensor, past 2^31"
        )
    rows, step = min(tensor.shape[0], PARTITIONS), tensor.strides[0] * region.itemsize
    if rows > PARTITIONS // 2 and rows * step >= _WIDEST_SPAN:
        call.broke(
            "wide-dma-span",
            f"{label} has {rows} rows that are {size(step)} apart. Over a span of 4 GiB the device "
            "takes those from 64 on from the wrong place",
        )


def _index_shape(tensor: Tensor) -> tuple[int, int]:
    index = index_tile(tensor)
    return index.shape[0], index._region.free_size


def check_indices(call: Call, dst: Tensor, src: Tensor) -> None:
    scatters, gathers = dst._region.indirect == "vector", src._region.indirect == "vector"
    if (scatters or gathers) and dst._space in HBM and src._space in HBM:
        call.broke(
            "indexed-within-hbm", "with a vector_offset, src and dst are both in HBM (NCC_IBIR231)"
        )
    if gathers and src._space in HBM:
        _check_within_row(call, src)
    if scatters and (shape := _index_shape(dst))[1] > 1:
        call.broke(OPERAND, f"the vector_offset of dst must have shape (P, 1), not {shape}")
    if gathers and (shape := _index_shape(src))[1] > 1:
        what = f"a vector_offset of shape {shape}"
        expect_available(call, capabilities.INDEX_COLUMNS, what, "one call for each column")
        if shape[0] != PARTITIONS:
            problem = f"a vector_offset with columns needs {PARTITIONS} rows, not {shape[0]}"
            call.broke(OPERAND, problem)


def check_skipping(call: Call, dst: Tensor, src: Tensor) -> None:
    """Gathers into a loop's tiles are known to work, and a tile with an address never spills."""
    tile = dst._region.buffer
    if (
        src._region.indirect == "scalar"
        and dst._space == "sbuf"
        and tile.loops
        and not tile.address
    ):
        problem = "dst was allocated in a device loop, and this transfer may be skipped"
        call.broke("skip-into-loop-tile", f"{problem}. The compiler cannot spill such a tile")


def _check_within_row(call: Call, src: Tensor) -> None:
    """An index into a flat tensor counts elements, so there a row has no end to pass."""
    assert src._indirection is not None
    row = src._indirection.stride
    if src.strides[-1] == 1 and 1 < row < src.shape[-1]:
        problem = f"src takes {src.shape[-1]:,} elements for each index, from rows of {row:,}"
        call.broke("gather-past-row", f"{problem}. On the device that has given wrong data")


def check_transpose(call: Call, dst: Tensor, src: Tensor, mode: str) -> None:
    if src._region.indirect == "vector":
        _check_gather_transpose(call, src)
    elif mode == "hwdge":
        _check_hardware_transpose(call, src)
    elif mode == "swdge" and src._indirection is None:
        call.broke("unsuitable-dge-mode", "swdge is only for an indirect src", "Leave dge_mode out")
    if src._blocks:
        needs = {
            "dge_mode=nisa.dge_mode.hwdge": mode == "hwdge",
            "blocks of 2, 4, 8 or 16 partitions": src.shape[0] in (2, 4, 8, 16),
            "integer strides and counts in dst": not call.has_registers,
        }
        _require(call, "with partition_axes, a transpose", src, needs)
    if src._region.indirect == "scalar":
        call.broke("dma-transpose-at-run-time-offset", "src lies at a run-time offset")
    if src._space == "sbuf":
        call.broke(
            "dma-transpose-within-sbuf", "src is in SBUF, but this chip transposes only from HBM"
        )
    region = dst._region
    for count, stride in zip(dst.shape[1:-1], dst.strides[1:-1], strict=True):
        if count > 1 and stride * region.itemsize % _TRANSPOSE_ALIGNMENT:
            call.broke("dma-transpose-step", f"dst steps by {stride * region.itemsize} bytes")
    base = region.buffer.address[1] if region.buffer.address else 0
    if (start := base + region.span()[0] * region.itemsize) % _TRANSPOSE_ALIGNMENT:
        call.broke("dma-transpose-start", f"dst starts at byte {start:,} of each partition")
    for label, end in (("dst", dst), ("src", src)):
        if end.shape[-1] > 1 and end.strides[-1] != 1:
            call.broke(
                "strided-dma-transpose", f"{label} steps by {end.strides[-1]} elements at the end"
            )


def _require(call: Call, what: str, src: Tensor, needs: dict[str, bool]) -> None:
    if unmet := [need for need, met in needs.items() if not met]:
        call.broke(
            "dma-transpose-form", f"{what} of {src._describe()} needs {', and '.join(unmet)}"
        )


def _check_hardware_transpose(call: Call, src: Tensor) -> None:
    rows, relaxed = src.shape[0], has(capabilities.SMALL_HWDGE_TRANSPOSE)
    needs = {"a 2-byte dtype": src.dtype.itemsize == 2}
    if src.ndim == 2 or not relaxed:
        needs[f"a first dimension of {_TRANSPOSE_ROWS}"] = rows == _TRANSPOSE_ROWS
    else:
        needs[f"a first dimension that divides {_TRANSPOSE_ROWS}"] = _TRANSPOSE_ROWS % rows == 0
        needs[f"shape[0] * shape[-2] to be a multiple of {_TRANSPOSE_ROWS}"] = (
            rows * src.shape[-2] % _TRANSPOSE_ROWS == 0
        )
    if not relaxed:
        needs[f"a last dimension of {PARTITIONS} before NKI 0.6"] = src.shape[-1] == PARTITIONS
    _require(call, "an hwdge transpose", src, needs)


def _check_gather_transpose(call: Call, src: Tensor) -> None:
    expect_available(call, capabilities.GATHER_TRANSPOSE, "an indirect transpose")
    partitions, columns = _index_shape(src)
    multiple = f"a multiple of {_TRANSPOSE_ROWS}"
    needs = {
        "a 2-byte dtype": src.dtype.itemsize == 2,
        "uint32 indices": index_tile(src).dtype == "uint32",
        f"{multiple} rows": src.shape[0] % _TRANSPOSE_ROWS == 0,
        f"indices in {multiple} partitions": partitions % _TRANSPOSE_ROWS == 0,
        f"{PARTITIONS} partitions in an index with columns": columns == 1
        or partitions == PARTITIONS,
        "size 1 in dimension 1 or 2": src.ndim < 4 or 1 in src.shape[1:3],
    }
    _require(call, "an indirect transpose", src, needs)
    if src.shape[-1] != PARTITIONS:
        call.broke("narrow-gather-transpose", f"an indirect src has shape {src.shape}")


_MAX_SOURCES = 16
_END = Tile(DMA_REACH, ANY_DTYPE, placed=False)
_COPY_END = Tile(DMA_REACH, ANY_DTYPE | {dtypes.int64}, placed=False)


@takes(dst=_COPY_END, src=_COPY_END)
def dma_copy(
    call: Call,
    dst: Tensor,
    src: Tensor,
    priority: int | None = None,
    oob_mode: objects.oob_mode = objects.oob_mode.error,
    dge_mode: objects.dge_mode = objects.dge_mode.unknown,
    engine: objects.engine = objects.engine.unknown,
    *,
    dma_engines: int | None = None,
) -> None:
    """Copy between HBM and SBUF, gathering or scattering if a view is indirect.

    dst and src have as many elements, in any shapes. Different dtypes convert through float32.
    """
    check_ends(call, dst, src=src)
    check_priority(call, priority)
    if dma_engines is not None:
        expect_available(call, capabilities.DMA_HINTS, "dma_engines=")
        expect_int32(call, "dma_engines", dma_engines)
    skip = expect_member(call, objects.oob_mode, "oob_mode", oob_mode) is objects.oob_mode.skip
    mode = descriptor_mode(call, dge_mode, dst, src)
    attrs = {"dge_mode": mode}
    if engine is not objects.engine.unknown:
        attrs["trigger"] = expect_member(call, objects.engine, "engine", engine).name
        if mode != "hwdge" or attrs["trigger"] not in ("sync", "scalar"):
            problem = "engine may be sync or scalar, and only with dge_mode=nisa.dge_mode.hwdge"
            call.broke("unsuitable-dge-mode", problem)
    if mode == "hwdge" and src.dtype is not dst.dtype:
        call.broke(
            "hwdge-conversion",
            f"hwdge cannot convert {src.dtype} to {dst.dtype} (NCC_IBIR098)",
        )
    if dst._indirection is not None or src._indirection is not None:
        check_indices(call, dst, src)
    if skip:
        check_skipping(call, dst, src)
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
    dge_mode: objects.dge_mode = objects.dge_mode.unknown,
    oob_mode: objects.oob_mode = objects.oob_mode.error,
) -> None:
    """Copy into SBUF with the first and last dimensions exchanged."""
    check_ends(call, dst, src=src)
    check_priority(call, priority)
    order = _transpose_order(call, dst, src, axes)
    skip = _skips(call, oob_mode, src)
    if skip and src._region.indirect == "scalar":
        expect_available(call, capabilities.SKIPPING_TRANSPOSE, "oob_mode.skip of a scalar_offset")
    mode = descriptor_mode(call, dge_mode, dst, src)
    check_transpose(call, dst, src, mode)
    blocks = src._blocks or ((..., src),)
    if not call.issue("dma", tuple(block for _, block in blocks), (dst,), skip, dge_mode=mode):
        return
    parts = [casts.convert(call, call.read(block), src.dtype, dst.dtype) for _, block in blocks]
    values = np.empty(src.shape, parts[0].dtype)
    for (place, _), part in zip(blocks, parts, strict=True):
        values[place] = part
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
    oob_mode: objects.oob_mode = objects.oob_mode.error,
) -> None:
    """`dst = srcs[0] + srcs[1] + ...` in float32. With an index, a scatter- or gather-add."""
    if not isinstance(srcs, list | tuple) or not srcs:
        call.stop(OPERAND, f"srcs must be a list of tensors, not {srcs!r}")
    named = {f"srcs[{at}]": src for at, src in enumerate(srcs)}
    expect_in(call, DMA_REACH, **named)
    check_ends(call, dst, **named)
    _check_sum(call, srcs, reduce_op, scales)
    skip = _skips(call, oob_mode, dst, *srcs)
    if skip:
        expect_available(call, capabilities.DMA_COMPUTE_SKIPS, "oob_mode")
    indirect = any(tensor._indirection is not None for tensor in (dst, *srcs))
    by_register = call.has_registers or any(t._region.indirect == "scalar" for t in (dst, *srcs))
    if by_register and has(capabilities.SCALAR_PATTERNS):
        _check_run_time_sum(call, srcs, scales)
    elif indirect:
        _check_read_modify_write(call, dst, srcs, unique_indices)
    mode = "swdge" if indirect or by_register else "none"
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
    skip = expect_member(call, objects.oob_mode, "oob_mode", oob_mode) is objects.oob_mode.skip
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


def _check_run_time_sum(call: Call, srcs: list[Tensor], scales: Any) -> None:
    if len(srcs) > 1:
        call.broke("run-time-dma-sum", f"it has {len(srcs)} sources and a run-time pattern")
    if any(scale != 1 for scale in scales or ()):
        call.broke("run-time-dma-scale", f"it has a run-time pattern and scales {list(scales)}")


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
