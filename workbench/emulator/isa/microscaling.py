"""trn3's MX formats, where 32 values (4 in each of 8 partitions) share a power-of-two scale."""

from __future__ import annotations

import ml_dtypes
import numpy as np

from workbench.core.platform import capabilities
from workbench.core.platform.ops import OPS
from workbench.core.platform.targets import PARTITIONS, QUADRANT
from workbench.core.values import dtypes
from workbench.emulator.isa import matmul
from workbench.emulator.machine.call import Call
from workbench.emulator.machine.cores import OPERAND, has
from workbench.emulator.machine.memory import Tensor
from workbench.emulator.numerics import casts, products
from workbench.emulator.numerics.arithmetic import read_rows
from workbench.emulator.rules.operands import (
    PSUM,
    SBUF,
    Tile,
    expect_available,
    expect_shape,
    takes,
)
from workbench.emulator.rules.placement import first_partition, gathers

_PACK = 4
_GROUP_PARTITIONS = 8
_SCALE_ROWS = QUADRANT // _GROUP_PARTITIONS  # in each quadrant
_SCALE_STARTS = (0, 4, 8, 12)
_SCALE_BIAS = 127
_NAN_SCALE = 255

_FLOAT8 = {dtypes.float8_e4m3fn_x4: dtypes.float8_e4m3fn, dtypes.float8_e5m2_x4: dtypes.float8_e5m2}
_PACKED = (*_FLOAT8, dtypes.float4_e2m1fn_x4)
_FLOAT4_VALUES = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)


_SCALES = Tile(SBUF, (dtypes.float8_e8m0fnu, dtypes.uint8), placed=False)


@takes(
    needs=capabilities.MICROSCALING, dst=Tile(SBUF, tuple(_FLOAT8)),
    src=Tile(SBUF, (dtypes.float16, dtypes.bfloat16)), dst_scale=_SCALES,
)  # fmt: skip
def quantize_mx(call: Call, dst: Tensor, src: Tensor, dst_scale: Tensor) -> None:
    """Quantize to MXFP8. A quadrant's 4 rows of scales go to that quadrant of `dst_scale`."""
    if src.shape[-1] > 1 and src.strides[-1] != 1:
        call.broke("mx-strided-source", f"src steps by {src.strides[-1]} elements")
    _expect_packed(call, "dst", dst, tuple(_FLOAT8))
    expect_shape(call, dst.shape[0], _PACK * dst._region.free_size, src=src)
    scale_rows = _scale_rows(call, "dst_scale", dst_scale, dst)
    if not call.issue("vector", (src,), (dst, *scale_rows)):
        return
    element = _FLOAT8[dst.dtype].storage
    groups = casts.to_float32(call.read(src)).reshape(
        -1, _GROUP_PARTITIONS, dst._region.free_size, _PACK
    )
    largest = np.abs(groups).max(axis=1).max(axis=2)
    # From NKI 0.5 the scale is twice the OCP sample's, so that rounding up never saturates.
    limits = ml_dtypes.finfo(element)
    headroom = limits.maxexp - (2 if has(capabilities.MX_SCALE_HEADROOM) else 1)
    codes = np.maximum((largest.view(np.int32) >> 23) - headroom, 0).astype(np.uint8)
    scaled = np.ldexp(groups, _SCALE_BIAS - codes[:, None, :, None].astype(np.int32))
    if not np.isfinite(largest).all():
        call.broke(
            "undocumented-result",
            f"src holds {largest[~np.isfinite(largest)][0]!s}. The docs do not give the scale of "
            "such a group; the emulator makes it NaN",
        )
        codes[~np.isfinite(largest)] = _NAN_SCALE
    clamped = np.clip(scaled, -float(limits.max), float(limits.max))
    call.write(dst, np.ascontiguousarray(clamped.astype(element)).view(np.uint32))
    for at, rows in enumerate(scale_rows):
        call.write(rows, codes[at * _SCALE_ROWS : (at + 1) * _SCALE_ROWS].view(rows.dtype.storage))


@takes(
    needs=capabilities.MICROSCALING, dst=Tile(PSUM, (dtypes.float32, dtypes.bfloat16)),
    stationary=Tile(SBUF, _PACKED), moving=Tile(SBUF, _PACKED), stationary_scale=_SCALES,
    moving_scale=_SCALES,
)  # fmt: skip
def nc_matmul_mx(
    call: Call,
    dst: Tensor,
    stationary: Tensor,
    moving: Tensor,
    stationary_scale: Tensor,
    moving_scale: Tensor,
    tile_position: tuple[int, ...] | None = None,
    tile_size: tuple[int, ...] | None = None,
    accumulate: bool | None = None,
) -> None:
    """`nc_matmul` of scaled MX tiles, contracting the partitions and each element's 4 values."""
    _expect_packed(call, "stationary", stationary, _PACKED)
    _expect_packed(call, "moving", moving, _PACKED)
    tiling = matmul.check_tiling(call, tile_position, tile_size, dst, stationary, moving)
    if tiling["tile_size"] and tiling["tile_size"][1] != PARTITIONS:
        call.broke(OPERAND, f"it has no column tiling: tile_size[1] must be {PARTITIONS}")
    matmul.check_sizes(call, dst, stationary, moving, tiling["tile_size"])
    if dst.shape[0] % 2:
        call.broke(
            OPERAND,
            f"stationary has {dst.shape[0]} elements in a partition, but needs an even number",
        )
    left_rows = _scale_rows(call, "stationary_scale", stationary_scale, stationary)
    right_rows = _scale_rows(call, "moving_scale", moving_scale, moving)
    adds = products.plan_accumulation(call, dst, accumulate)
    if call.issue(
        "tensor", (stationary, moving, *left_rows, *right_rows), (dst,),
        **tiling, **products.accumulation_attrs(accumulate, adds),
    ):  # fmt: skip
        left, right = _expand(call, stationary, left_rows), _expand(call, moving, right_rows)
        products.store_product(call, dst, left.T @ right, adds)


def _expect_packed(call: Call, label: str, tile: Tensor, allowed: tuple[dtypes.DType, ...]) -> None:
    if tile.dtype not in allowed:
        call.stop(OPERAND, f"{label} is {tile.dtype} but must be {' or '.join(allowed)}")
    partitions = tile.shape[0]
    problem = f"{label} has {partitions} partitions, but needs a multiple of {QUADRANT}"
    if partitions % _GROUP_PARTITIONS or not tile.size:
        call.stop("mx-partial-quadrant", problem)
    if partitions % QUADRANT:
        call.broke("mx-partial-quadrant", problem)


def _scale_rows(call: Call, label: str, scale: Tensor, data: Tensor) -> tuple[Tensor, ...]:
    """The rows of `scale` that hold the scales of `data`: a view for each quadrant."""
    if scale.dtype.itemsize != 1:
        call.stop(OPERAND, f"{label} is {scale.dtype} but must be float8_e8m0fnu or uint8")
    if scale.dtype is dtypes.float8_e8m0fnu:
        expect_available(call, capabilities.E8M0_SCALES, "a float8_e8m0fnu scale")
    if first_partition(scale) % QUADRANT not in _SCALE_STARTS:
        call.broke(
            "mx-scale-start",
            f"{label} starts at partition {first_partition(scale)}, but must start at "
            f"{', '.join(map(str, _SCALE_STARTS))} within a quadrant",
        )
    if gathers(scale) and not OPS[call.op].indirect_operands:
        call.stop(OPERAND, f"{label} cannot be an .indirect() view")
    if _index_of(scale) != _index_of(data):
        call.stop(OPERAND, f"{label} and its data need one .indirect() index, or none")
    groups, region = data.shape[0] // _GROUP_PARTITIONS, scale._region
    spans = [
        (first * _GROUP_PARTITIONS, min(_SCALE_ROWS, groups - first))
        for first in range(0, groups, _SCALE_ROWS)
    ]
    # The engine steps by quadrants from the view's start, whatever height the view has.
    if (
        region.free_size != data._region.free_size
        or region.first_partition + sum(spans[-1]) > region.buffer.partitions
    ):
        call.stop(
            OPERAND,
            f"{label} has shape {scale.shape}, but data of shape {data.shape} needs "
            f"{data._region.free_size} scales in each of the first {_SCALE_ROWS} partitions of "
            f"every quadrant, which takes {sum(spans[-1])} partitions",
        )
    if gathers(scale):
        return (scale,)
    step = region.buffer.row_bytes
    return tuple(
        scale._restride(
            (count, *scale.shape[1:]), (step, *scale.strides[1:]), region.offset + start * step
        )
        for start, count in spans
    )


def _index_of(tile: Tensor) -> object:
    index = tile._indirection.index if tile._indirection and gathers(tile) else None
    return index._region if isinstance(index, Tensor) else None


def _expand(call: Call, tile: Tensor, scale_rows: tuple[Tensor, ...]) -> np.ndarray:
    """The scaled values as float32, with each element's four in rows of their own."""
    packed = np.ascontiguousarray(read_rows(call, tile))[..., None]
    if tile.dtype in _FLOAT8:
        values = casts.to_float32(packed.view(_FLOAT8[tile.dtype].storage))
    else:
        values = _FLOAT4_VALUES[packed >> np.arange(0, 16, 4, dtype=np.uint16) & 0xF]
    codes = np.concatenate([read_rows(call, rows) for rows in scale_rows])
    if gathers(tile):
        codes = codes[np.arange(len(codes)) % QUADRANT < _SCALE_ROWS]
    scales = casts.to_float32(codes.view(dtypes.float8_e8m0fnu.storage))
    values *= scales.repeat(_GROUP_PARTITIONS, axis=0)[:, :, None]
    return values.transpose(0, 2, 1).reshape(_PACK * len(values), -1)
