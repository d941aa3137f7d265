"""Matrix products and transposes, and trn3's MX formats, whose values share scales."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

from workbench.core.platform import capabilities
from workbench.core.platform.ops import OPS
from workbench.core.platform.targets import PARTITIONS, QUADRANT
from workbench.core.values import dtypes
from workbench.emulator.machine import objects
from workbench.emulator.machine.call import Call
from workbench.emulator.machine.cores import OPERAND, has
from workbench.emulator.machine.memory import Tensor
from workbench.emulator.numerics import arithmetic, casts
from workbench.emulator.numerics.arithmetic import read_rows
from workbench.emulator.rules.operands import (
    ANY_DTYPE,
    PSUM,
    SBUF,
    Tile,
    choose_engine,
    expect_available,
    expect_dtype,
    expect_in,
    expect_member,
    expect_same_dtype,
    expect_shape,
    takes,
)
from workbench.emulator.rules.placement import first_partition, gathers


def check_tiling(call: Call, position: Any, size: Any, *tiles: Tensor) -> dict[str, Any]:
    """Returns the `tile_position` and `tile_size` for the trace: empty without tiling."""
    position, size = _pair(call, "tile_position", position), _pair(call, "tile_size", size)
    if bool(position) != bool(size):
        call.broke("matmul-tiling", "pass both tile_position and tile_size, or neither")
        position = size = ()
    for label, start, extent in zip(("row", "column"), position, size, strict=False):
        if extent not in (QUADRANT, 2 * QUADRANT, PARTITIONS):
            call.broke("matmul-tiling", f"the {label} tile size is {extent}: use 32, 64 or 128")
        elif start % extent or not 0 <= start < PARTITIONS:
            call.broke(
                "matmul-tiling",
                f"the {label} tile starts at {start}, but must start at a multiple of its size, "
                f"{extent}, below {PARTITIONS}",
            )
    if size and size[0] == QUADRANT:
        expect_available(call, capabilities.QUARTER_ROW_TILES, f"a row tile of {QUADRANT}")
    if any(position) and gathers(*tiles):
        call.broke(OPERAND, "with an .indirect() operand, tile_position must be (0, 0)")
    for label, tile in zip(("dst", "stationary", "moving"), tiles, strict=True) if size else ():
        buffer, start, wanted = tile._region.buffer, first_partition(tile), position[label == "dst"]
        if start != wanted and (buffer.address or buffer.partitions > PARTITIONS // 2):
            problem = f"{label} starts at partition {start}, and tile_position needs {wanted}"
            call.broke("operand-off-its-matmul-tile", problem)
    return {"tile_position": position, "tile_size": size}


def _pair(call: Call, label: str, value: Any) -> tuple[int, ...]:
    pair = tuple(value) if isinstance(value, tuple | list) else (value,)
    if value is None or not pair:
        return ()
    if len(pair) != 2 or not all(isinstance(n, int | np.integer) for n in pair):
        call.stop(OPERAND, f"{label} must be (row, column), not {value!r}")
    return tuple(map(int, pair))


def check_sizes(
    call: Call,
    dst: Tensor,
    stationary: Tensor,
    moving: Tensor,
    tile_size: tuple[int, ...],
    depth: int = 1,
) -> None:
    """`depth` is how many rows of the contraction a partition holds along its first free axis."""
    if stationary.shape[0] != moving.shape[0]:
        call.stop(
            OPERAND,
            f"stationary has shape {stationary.shape} and moving {moving.shape}. The contraction "
            "runs along the partitions, so they need as many",
        )
    height, width = stationary._region.free_size // depth, moving._region.free_size // depth
    target = call.core.target
    rows, columns = tile_size or (PARTITIONS, target.matmul_stationary_max)
    widest = target.matmul_moving_max
    if dst.dtype is dtypes.bfloat16 and has(capabilities.DOUBLE_WIDTH_BFLOAT16_MATMUL):
        widest *= 2
    for what, size, limit in (
        ("stationary has {} partitions", min(stationary.shape[0], PARTITIONS), rows),
        ("stationary has {} elements in a partition", height, columns),
        ("moving has {} elements in a partition", width, widest),
    ):
        if size > limit:
            where = f"tile_size={tile_size}" if limit in tile_size else target.name
            fits = dst.shape[0] == height and dst.size == height * width
            report = call.broke if fits else call.stop
            report("matmul-sizes", f"{what.format(size)} and the limit for {where} is {limit}")
    expect_shape(call, height, width, dst=dst)
    if width <= widest and dst._space == "psum":
        _check_one_bank(call, dst)


def _check_one_bank(call: Call, dst: Tensor) -> None:
    """A tile that the compiler places is taken to start on a bank."""
    region, bank = dst._region, call.core.target.psum_bank_bytes
    base = region.buffer.address[1] if region.buffer.address else 0
    if base % bank + region.buffer.row_bytes <= bank or not region.size or region.indirect:
        return
    start, end = (base + edge * region.itemsize for edge in region.span())
    if start // bank != (end - 1) // bank:
        call.broke(
            "matmul-across-banks",
            f"dst covers bytes {start:,} to {end - 1:,} of each partition, but on "
            f"{call.core.target.name} a matmul writes within one PSUM bank of {bank:,} bytes",
        )


_PAIR_STEP_BYTES = 16
_ROWS = Tile(SBUF)


@takes(depth=3, dst=Tile(PSUM), stationary=_ROWS, moving=_ROWS)
def nc_matmul(
    call: Call,
    dst: Tensor,
    stationary: Tensor,
    moving: Tensor,
    is_stationary_onezero: bool = False,
    is_moving_onezero: bool = False,
    is_transpose: bool = False,
    accumulate: bool | None = None,
    tile_position: tuple[int, ...] = (),
    tile_size: tuple[int, ...] = (),
    perf_mode: objects.matmul_perf_mode = objects.matmul_perf_mode.none,
) -> None:
    """`dst = stationary.T @ moving`, or `dst += ...` when it accumulates.

    The factors are floats, and the contraction runs along their partitions. dst is float32, or on
    trn3 also bfloat16.
    """
    perf_mode = expect_member(call, objects.matmul_perf_mode, "perf_mode", perf_mode)
    tiling = check_tiling(call, tile_position, tile_size, dst, stationary, moving)
    depth = 1  # the rows of the contraction that a partition holds
    if perf_mode is objects.matmul_perf_mode.double_row:
        _check_double_row(call, stationary, moving, tiling["tile_size"])
        depth = 2
    check_sizes(call, dst, stationary, moving, tiling["tile_size"], depth)
    _check_dtypes(call, dst, stationary, moving, is_transpose)
    if is_transpose and accumulate is None:
        adds: bool | np.ndarray = False
    else:
        adds = arithmetic.plan_accumulation(call, dst, accumulate)
    if not call.issue(
        "tensor", (stationary, moving), (dst,),
        onezero=(bool(is_stationary_onezero), bool(is_moving_onezero)),
        transpose=bool(is_transpose), perf_mode=perf_mode.name,
        **tiling, **arithmetic.accumulation_attrs(accumulate, adds),
    ):  # fmt: skip
        return
    right = _operand(call, moving, dst, depth, "moving", is_moving_onezero)
    if is_transpose and adds is False and np.array_equal(right.values, np.eye(len(right.values))):
        _transpose_on_tensor_engine(call, dst, stationary)
        return
    left = _operand(call, stationary, dst, depth, "stationary", is_stationary_onezero)
    arithmetic.store_product(call, dst, arithmetic.multiply(left, right), adds)


def _operand(
    call: Call, tile: Tensor, dst: Tensor, depth: int, label: str, onezero: bool
) -> arithmetic.Factor:
    factor = arithmetic.widen(call, tile, dst)
    values, shape = factor.values, (tile.shape[0] * depth, tile._region.free_size // depth)
    if tile.dtype is dtypes.tfloat32:
        values = casts.round_to_tfloat32(values)
    elif onezero and tile.dtype is dtypes.float32:
        others = values[(values != 0) & (values != 1)]
        if others.size and not np.isnan(others).all():
            call.broke(
                "undocumented-result",
                f"is_{label}_onezero is set, but {label} holds {others[0]!s}. The device may then "
                "drop the low bits; the emulator keeps them. Remove the hint",
            )
    unchanged = values is factor.values and values.shape == shape
    return factor if unchanged else arithmetic.Factor(values.reshape(shape))


def _check_double_row(
    call: Call, stationary: Tensor, moving: Tensor, tile_size: tuple[int, ...]
) -> None:
    expect_available(call, capabilities.DOUBLE_ROW, "perf_mode=double_row")
    expect_dtype(call, dtypes.FLOAT8, stationary=stationary, moving=moving)
    if tile_size and tile_size[1] != PARTITIONS:
        call.broke(OPERAND, "double_row cannot be combined with column tiling")
    for label, tile in (("stationary", stationary), ("moving", moving)):
        if tile.shape[1:2] != (2,):
            call.stop(
                OPERAND,
                f"{label} has shape {tile.shape}, but for double_row it must be (K / 2, 2, ...)",
            )
        if (step := tile.strides[1] * tile.dtype.itemsize) % _PAIR_STEP_BYTES:
            call.broke("double-row-step", f"the two rows of {label} are {step} bytes apart")


def _check_dtypes(
    call: Call, dst: Tensor, stationary: Tensor, moving: Tensor, is_transpose: bool
) -> None:
    pair = (stationary.dtype, moving.dtype)
    if is_transpose:
        _check_transposed_dtype(call, dst, stationary, "tensor")
        if gathers(moving):
            call.broke(OPERAND, "with is_transpose, moving cannot be an .indirect() view")
        return
    expect_dtype(call, dtypes.FLOATS, stationary=stationary, moving=moving)
    narrow_dst = (dtypes.bfloat16,) if capabilities.BFLOAT16_PSUM.on(call.core.target) else ()
    expect_dtype(call, (dtypes.float32, *narrow_dst), dst=dst)
    if (pair[0] in dtypes.WIDE_FLOATS) != (pair[1] in dtypes.WIDE_FLOATS):
        call.broke(
            "matmul-of-mixed-widths",
            f"stationary is {pair[0]} and moving {pair[1]}. If one is float32 or tfloat32, the "
            "other must be too",
        )
    if dtypes.float8_e4m3fn in pair:
        expect_available(call, capabilities.FLOAT8_E4M3FN_MATMUL, "a matmul of float8_e4m3fn")
        if dtypes.float8_e4m3 in pair:
            call.broke("matmul-of-mixed-widths", "float8_e4m3 and float8_e4m3fn cannot be mixed")
    for label, tile in (("stationary", stationary), ("moving", moving)):
        if tile._region.indirect == "free":
            expect_dtype(call, dtypes.NARROW_FLOATS, **{f"the .indirect() view {label}": tile})


@takes(dst=Tile(dtypes=ANY_DTYPE, depth=1), data=Tile(dtypes=ANY_DTYPE))
def nc_transpose(
    call: Call, dst: Tensor, data: Tensor, engine: objects.engine = objects.engine.unknown
) -> None:
    """Swap the partition axis with the flattened free axes: into PSUM, or up to 32 x 32."""
    partitions, elements = data.shape[0], data._region.free_size
    expect_shape(call, elements, partitions, dst=dst)
    to_psum = (data._space, dst._space) == ("sbuf", "psum")
    chosen = choose_engine(call, engine, ("tensor", "vector") if to_psum else ("vector", "tensor"))
    if chosen == "tensor":
        expect_in(call, PSUM, dst=dst)
        expect_in(call, SBUF, data=data)
    elif max(partitions, elements) > QUADRANT:
        call.broke(
            "large-vector-transpose",
            f"data has shape {data.shape}, and Vector transposes up to ({QUADRANT}, {QUADRANT})",
        )
    _check_transposed_dtype(call, dst, data, chosen)
    if not call.issue(chosen, (data,), (dst,)):
        return
    if chosen == "tensor":
        _transpose_on_tensor_engine(call, dst, data)
    else:
        call.write(dst, casts.convert(call, read_rows(call, data).T, data.dtype, dst.dtype))


def _check_transposed_dtype(call: Call, dst: Tensor, data: Tensor, engine: str) -> None:
    # Without its own mode, a transpose is a plain matmul, which writes float32.
    plain_matmul = engine == "tensor" and not capabilities.TRANSPOSE_MODE.on(call.core.target)
    if not (plain_matmul and dst.dtype is dtypes.float32):
        expect_same_dtype(call, dst, data=data)
        if plain_matmul and dst.dtype is data.dtype:
            call.broke(
                "narrow-psum-transpose", f"dst is {dst.dtype}, but on this chip it must be float32"
            )


def _transpose_on_tensor_engine(call: Call, dst: Tensor, data: Tensor) -> None:
    values = read_rows(call, data).T
    if not capabilities.TRANSPOSE_MODE.on(call.core.target) and data.dtype in dtypes.FLOATS:
        wide = casts.to_float32(values)
        if not np.isfinite(wide).all():
            call.broke(
                "undocumented-result",
                f"data holds {wide[~np.isfinite(wide)][0]!s}. On {call.core.target.name} this "
                "transpose multiplies by an identity matrix, which can spread NaN along the "
                "partition; the emulator copies. Use the largest finite value instead",
            )
    call.write(dst, casts.convert(call, values, data.dtype, dst.dtype))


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
    needs=capabilities.MICROSCALING, dst=Tile(SBUF, tuple(_FLOAT8), depth=1),
    src=Tile(SBUF, (dtypes.float16, dtypes.bfloat16), depth=3), dst_scale=_SCALES,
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
    needs=capabilities.MICROSCALING, dst=Tile(PSUM, (dtypes.float32, dtypes.bfloat16), depth=3),
    stationary=Tile(SBUF, _PACKED), moving=Tile(SBUF, _PACKED), stationary_scale=_SCALES,
    moving_scale=_SCALES, depth=1,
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
    tiling = check_tiling(call, tile_position, tile_size, dst, stationary, moving)
    if tiling["tile_size"] and tiling["tile_size"][1] != PARTITIONS:
        call.broke(OPERAND, f"it has no column tiling: tile_size[1] must be {PARTITIONS}")
    check_sizes(call, dst, stationary, moving, tiling["tile_size"])
    if min(tiling["tile_size"], default=PARTITIONS) < PARTITIONS and dst.shape[0] <= 2 * QUADRANT:
        call.broke("narrow-mx-row-tile", f"stationary has {dst.shape[0]} elements in a partition")
    if dst.shape[0] % 2:
        call.broke(
            OPERAND,
            f"stationary has {dst.shape[0]} elements in a partition, but needs an even number",
        )
    left_rows = _scale_rows(call, "stationary_scale", stationary_scale, stationary)
    right_rows = _scale_rows(call, "moving_scale", moving_scale, moving)
    adds = arithmetic.plan_accumulation(call, dst, accumulate)
    if call.issue(
        "tensor", (stationary, moving, *left_rows, *right_rows), (dst,),
        **tiling, **arithmetic.accumulation_attrs(accumulate, adds),
    ):  # fmt: skip
        left, right = _expand(call, stationary, left_rows), _expand(call, moving, right_rows)
        arithmetic.store_product(call, dst, left.T @ right, adds)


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
