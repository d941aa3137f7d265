"""What the DMA engines take: descriptor modes, run-time indices, reach and transposes."""

from __future__ import annotations

from typing import Any

from workbench.core.platform import capabilities
from workbench.core.platform.targets import GIB, PARTITIONS
from workbench.core.text import size
from workbench.core.values.dtypes import UNPACKED
from workbench.emulator.machine import enums
from workbench.emulator.machine.call import Call
from workbench.emulator.machine.cores import OPERAND, has
from workbench.emulator.machine.memory import Tensor
from workbench.emulator.rules.operands import HBM, expect_available, expect_member
from workbench.emulator.rules.placement import index_tile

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
    if dge_mode is enums.dge_mode.unknown:
        return "unknown"
    mode = expect_member(call, enums.dge_mode, "dge_mode", dge_mode).name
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
