"""New tensors, and the functions that load, store and rearrange them."""

from __future__ import annotations

import os
from typing import Any

import ml_dtypes
import numpy as np

from workbench.core.platform import capabilities
from workbench.core.platform.targets import PARTITIONS, QUADRANT, TARGETS
from workbench.core.trace import ON_CHIP
from workbench.core.values import dtypes
from workbench.core.values.dtypes import as_dtype
from workbench.emulator.frontends.nki import lowering
from workbench.emulator.frontends.nki.namespaces import public
from workbench.emulator.frontends.nki.tensor import NkiTensor
from workbench.emulator.machine.cores import (
    OPERAND,
    current_core,
    current_target,
    has,
    inside_kernel,
    report,
    require,
    stop,
)
from workbench.emulator.machine.layout import LayoutError
from workbench.emulator.machine.memory import allocate, allocate_shared, tensor_over
from workbench.emulator.machine.objects import MemoryRegion, NKIObject
from workbench.emulator.machine.sdk_values import sdk_member
from workbench.emulator.rules.operands import claim_name

__all__ = ["is_hbm", "is_on_chip", "is_psum", "is_sbuf", "tile_size"]

_SBUF = MemoryRegion.sbuf

_PSUM_SLOT_BYTES = 512


@public
def ndarray(
    shape: tuple[int, ...],
    dtype: Any,
    buffer: MemoryRegion = _SBUF,
    name: str = "",
    address: tuple[int, int] | None = None,
    prefetch: bool = False,
) -> NkiTensor:
    """A tensor that holds nothing yet. `address` is its first partition and its byte in each."""
    core, dtype, space = current_core(), as_dtype(dtype), _space(buffer)
    shape = lowering.integers("ndarray", "shape", (shape,) if isinstance(shape, int) else shape)
    if shape and min(shape) < 1:
        stop(OPERAND, f"nl.ndarray: every size must be at least 1, not {shape}")
    if name:
        claim_name("repeated-tensor-name", name)
    if prefetch:
        require(capabilities.DMA_HINTS, "prefetch=True")
        if space != "sbuf" or address is not None:
            report(OPERAND, "nl.ndarray: prefetch=True is for a tile in SBUF without an address")
    if address is not None:
        address = _checked_address(address, space)
    if space in ON_CHIP:
        return lowering.new_tile(shape, dtype, space, name or "", address)
    if space == "shared_hbm":
        return tensor_over(allocate_shared(core, shape or (1,), dtype, name or ""), dtype)
    return tensor_over(allocate(core, shape or (1,), dtype, space, name or ""), dtype)


def _space(buffer: Any) -> str:
    if type(buffer) is MemoryRegion:
        return buffer._value_
    if isinstance(buffer, str) and buffer in ("hbm", *MemoryRegion.__members__):
        report("removed-form", f"buffer is the string {buffer!r}. Pass nl.{buffer}")
        return "private_hbm" if buffer == "hbm" else buffer
    stop(OPERAND, f"buffer must be nl.sbuf, psum, hbm or shared_hbm, not {buffer!r}")


def _checked_address(address: Any, space: str) -> tuple[int, int] | None:
    place = lowering.integers("ndarray", "address", address)
    if len(place) != 2 or min(place) < 0:
        stop(OPERAND, f"address must be (partition, byte), both from 0, not {address}")
    if space not in ON_CHIP:
        report("misplaced-address", f"address places tiles in SBUF or PSUM, not in {space}")
        return None
    if place[0] % QUADRANT:
        problem = f"a tile starts at a partition that is a multiple of {QUADRANT}, not {place[0]}"
        report("misplaced-address", problem)
    if space == "psum" and place[1] % _PSUM_SLOT_BYTES:
        report("psum-address-within-slot", f"this PSUM tile starts at byte {place[1]:,}")
    return place[0], place[1]


@public
def full(
    shape: tuple[int, ...],
    fill_value: float,
    dtype: Any,
    buffer: MemoryRegion = _SBUF,
    name: str = "",
) -> NkiTensor:
    """A new tensor with `fill_value` in every element."""
    tensor = ndarray(shape, dtype, buffer, name)
    if tensor._space not in ON_CHIP:
        report("filled-in-hbm", f"a tensor in {tensor._space} cannot be made with an initial value")
    lowering.fill(tensor, fill_value)
    return tensor


@public
def zeros(
    shape: tuple[int, ...], dtype: Any, buffer: MemoryRegion = _SBUF, name: str = ""
) -> NkiTensor:
    """A new tensor of zeros."""
    return full(shape, 0, dtype, buffer, name)


@public
def ones(
    shape: tuple[int, ...], dtype: Any, buffer: MemoryRegion = _SBUF, name: str = ""
) -> NkiTensor:
    """A new tensor of ones."""
    return full(shape, 1, dtype, buffer, name)


@public
def zeros_like(
    x: NkiTensor, dtype: Any = None, buffer: MemoryRegion | None = None, name: str = ""
) -> NkiTensor:
    """Zeros with the shape of `x`, and its dtype and buffer unless others are given."""
    lowering.expect_tensor("zeros_like", x=x)
    return zeros(x.shape, x.dtype if dtype is None else dtype, buffer or x.buffer, name)


@public
def shared_constant(constant: np.ndarray | str) -> NkiTensor:
    """A tensor in shared HBM that holds an array, or the contents of a `.npy` file."""
    values = np.load(constant) if isinstance(constant, str | os.PathLike) else np.asarray(constant)
    dtype = as_dtype(values.dtype)
    storage = allocate_shared(current_core(), values.shape or (1,), dtype, "", values)
    return tensor_over(storage, dtype)


@public
def shared_identity_matrix(
    n: int, dtype: Any = dtypes.uint8, dst: NkiTensor | None = None
) -> NkiTensor:
    """An identity matrix in SBUF, in `dst` if that is given."""
    if not isinstance(n, int | np.integer) or not 1 <= n <= PARTITIONS:
        stop(OPERAND, f"nl.shared_identity_matrix: n must be 1 to {PARTITIONS}, not {n!r}")
    tile = ndarray((n, n), dtype) if dst is None else dst
    lowering.expect_tensor("shared_identity_matrix", dst=tile)
    lowering.nisa.dma_copy(tile, shared_constant(np.eye(n, dtype=tile.dtype.storage)))
    return tile


@public
def random_seed(seed: NkiTensor) -> None:
    """Seed `nl.rand` from a (1, 1) tile."""
    if not isinstance(seed, NkiTensor):
        cure = f"Pass nl.full((1, 1), {seed!r}, nl.int32)"
        report("constant-seed", "nl.random_seed takes a (1, 1) tile", cure)
        seed = full((1, 1), seed, dtypes.int32)
    report("seed-on-other-engine", "nl.rand may draw on another engine than this call seeds")
    lowering.nisa.set_rng_seed(seed)


@public
def rand(
    shape: tuple[int, ...], dtype: Any, buffer: MemoryRegion = _SBUF, name: str = ""
) -> NkiTensor:
    """Uniform values in [0, 1). They have the device's distribution, but not its stream."""
    tensor = ndarray(shape, dtype, buffer, name)
    if tensor.dtype.storage.kind in "iu":
        stop(OPERAND, f"nl.rand gives floats, not {tensor.dtype}. For bits use nisa.rng")
    lowering.generate(tensor, _uniform)
    return tensor


def _uniform(tile: NkiTensor) -> None:
    # No more bits than the dtype holds, so that nothing rounds up to 1.
    stored = np.float16 if tile.dtype is dtypes.tfloat32 else tile.dtype.storage
    bits = ml_dtypes.finfo(stored).nmant + 1
    words = lowering.like(tile, dtypes.uint32)
    lowering.nisa.rng(words)
    steps = lowering.with_scalar(words, lowering.op.right_shift, 32 - bits, dtype=dtypes.uint32)
    lowering.nisa.tensor_scalar(tile, steps, lowering.op.multiply, 2.0**-bits)


_FLOAT32_BYTES = 4
_HELD_BACK_BYTES = 8  # Tilebench read an sbuf_fmax_bytes of 212,984 on trn2
_FIRST = TARGETS["trn1"]  # the sizes that are constants hold on every target
_IN_BYTES = "sbuf_size_bytes sbuf_fmax sbuf_fmax_bytes psum_bank_fmax psum_bank_fmax_bytes"
_LATER_SIZES = {
    **dict.fromkeys(_IN_BYTES.split(), capabilities.TILE_SIZE_IN_BYTES),
    "psum_num_banks": capabilities.PSUM_BANK_COUNT,
}


def is_sbuf(buffer: MemoryRegion) -> bool:
    return buffer is MemoryRegion.sbuf


def is_psum(buffer: MemoryRegion) -> bool:
    return buffer is MemoryRegion.psum


def is_on_chip(buffer: MemoryRegion) -> bool:
    return is_sbuf(buffer) or is_psum(buffer)


def is_hbm(buffer: MemoryRegion) -> bool:
    return buffer in (MemoryRegion.private_hbm, MemoryRegion.shared_hbm)


class _TileSize(NKIObject):
    """Limits on tiles. A name that ends in fmax counts float32 elements in one partition."""

    pmax = PARTITIONS
    psum_bank_fmax_bytes = _FIRST.psum_bank_bytes
    psum_bank_fmax = psum_fmax = _FIRST.psum_bank_bytes // _FLOAT32_BYTES
    gemm_stationary_fmax = _FIRST.matmul_stationary_max
    gemm_moving_fmax = _FIRST.matmul_moving_max
    bn_stats_fmax = 512
    psum_min_align = sbuf_min_align = _FLOAT32_BYTES

    def __getattribute__(self, name: str) -> Any:
        if name in _LATER_SIZES and inside_kernel():
            require(_LATER_SIZES[name], f"nl.tile_size.{name}")
        return super().__getattribute__(name)

    def __getattr__(self, name: str) -> Any:
        return sdk_member(self, "nl.tile_size", name)

    @property
    def psum_num_banks(self) -> int:
        return current_target().psum_banks

    @property
    def sbuf_size_bytes(self) -> int:
        return current_target().sbuf_partition_bytes * PARTITIONS

    @property
    def sbuf_fmax_bytes(self) -> int:
        return current_target().sbuf_usable_bytes - _HELD_BACK_BYTES

    @property
    def sbuf_fmax(self) -> int:
        return self.sbuf_fmax_bytes // _FLOAT32_BYTES

    @property
    def total_available_sbuf_size(self) -> int:
        return current_target().sbuf_usable_bytes


tile_size = _TileSize()


def _expect_hbm(function: str, label: str, tensor: Any) -> None:
    lowering.expect_tensor(function, **{label: tensor})
    if tensor._space in ON_CHIP:
        problem = f"nl.{function}: {label} is in {tensor._space} but must be in HBM"
        report("operand-memory", problem, "On chip, use nisa.tensor_copy")


def _expect_matrix(function: str, **operands: NkiTensor) -> None:
    for label, tensor in operands.items():
        if tensor.ndim != 2:
            stop(OPERAND, f"nl.{function}: {label} must be 2-D, not {tensor.shape}")


@public
def load(src: NkiTensor, dtype: Any = None) -> NkiTensor:
    """Copy from HBM to a new tile in SBUF."""
    _expect_hbm("load", "src", src)
    tile = lowering.like(src, dtype)
    lowering.nisa.dma_copy(tile, src)
    return tile


@public
def store(dst: NkiTensor, value: NkiTensor) -> None:
    """Copy a tile in SBUF to HBM."""
    _expect_hbm("store", "dst", dst)
    lowering.expect_tensor("store", value=value)
    lowering.nisa.dma_copy(dst, value)


@public
def load_transpose2d(src: NkiTensor, dtype: Any = None) -> NkiTensor:
    """Copy the transpose of a matrix in HBM to a new tile in SBUF."""
    _expect_hbm("load_transpose2d", "src", src)
    if src.ndim > 2 and src.size == src.shape[0] * src.shape[1]:
        problem = f"nl.load_transpose2d: src must be 2-D, not {src.shape}"
        report(OPERAND, f"{problem}. Reshape it to {src.shape[:2]}")
        src = src._restride(src.shape[:2], src.strides[:2])
    _expect_matrix("load_transpose2d", src=src)
    tile = lowering.new_tile(src.shape[::-1], src.dtype)
    lowering.nisa.dma_transpose(tile, src)
    return lowering.in_dtype(tile, dtype)


@public
def copy(x: NkiTensor, dtype: Any = None) -> NkiTensor:
    """A copy in SBUF: bit-exact from NKI 0.6, and through float32 on the Scalar engine before."""
    lowering.expect_tile("copy", x=x)
    if has(capabilities.VECTOR_COPY):
        return lowering.converted(x, dtype)
    if x._space == "psum":
        report("copy-from-psum", "nl.copy leaves PSUM only from NKI 0.6")
    return lowering.activated(x, lowering.op.copy, dtype)


@public
def transpose(x: NkiTensor, dtype: Any = None) -> NkiTensor:
    """A matrix's transpose, made by the Tensor engine in PSUM."""
    lowering.expect_tile("transpose", x=x)
    _expect_matrix("transpose", x=x)
    widens = as_dtype(dtype or x.dtype) is dtypes.float32 and not has(capabilities.TRANSPOSE_MODE)
    result = lowering.new_tile(x.shape[::-1], dtypes.float32 if widens else x.dtype, "psum")
    lowering.nisa.nc_transpose(result, x)
    return lowering.in_dtype(result, dtype)


@public
def matmul(x: NkiTensor, y: NkiTensor, transpose_x: bool = False) -> NkiTensor:
    """`x @ y`, or `x.T @ y` with `transpose_x`, as float32 in PSUM."""
    lowering.expect_tile("matmul", x=x, y=y)
    _expect_matrix("matmul", x=x, y=y)
    if not transpose_x:
        report(
            "matmul-without-transpose-x",
            "nl.matmul fails without transpose_x=True, by AWS's release notes",
        )
        x = lowering.converted(transpose(x), None)
    if x.dtype in dtypes.NARROW_FLOATS:
        report(
            "narrow-matmul-result",
            f"nl.matmul makes its result {x.dtype}, where PSUM takes float32",
        )
    result = lowering.new_tile((x.shape[1], y.shape[1]), dtypes.float32, "psum")
    lowering.nisa.nc_matmul(result, x, y)
    return result


@public
def expand_dims(x: NkiTensor, axis: int) -> NkiTensor:
    """A view with a new dimension of size 1 at `axis`."""
    lowering.expect_tensor("expand_dims", x=x)
    try:
        return x._expand(x._free_dim(axis, 1))
    except LayoutError as error:
        problem = str(error)
    x._refuse(f"nl.expand_dims: {problem}")


@public
def broadcast_to(x: NkiTensor, shape: tuple[int, ...], dtype: Any = None) -> NkiTensor:
    """A tile of `shape`, with `x` repeated along its dimensions of size 1."""
    lowering.expect_tile("broadcast_to", x=x)
    shape = lowering.integers("broadcast_to", "shape", shape)
    if len(shape) != x.ndim or any(a not in (1, b) for a, b in zip(x.shape, shape, strict=True)):
        problem = f"nl.broadcast_to: {x.shape} cannot become {shape}"
        stop(OPERAND, f"{problem}. The ranks must match, and only sizes of 1 can grow")
    result = lowering.broadcast(x, shape) if shape != x.shape else x
    return (
        lowering.in_dtype(result, dtype)
        if shape[1:] == x.shape[1:]
        else lowering.converted(result, dtype)
    )


@public
def gather_flattened(
    data: NkiTensor, indices: NkiTensor, axis: int = 0, dtype: Any = None
) -> NkiTensor:
    """In each partition, the elements of `data` at `indices` into its flattened free dimensions."""
    lowering.expect_tile("gather_flattened", data=data, indices=indices)
    if axis != 0:
        stop("not-emulated", f"nl.gather_flattened: the docs define only axis 0, not {axis}")
    result = lowering.like(indices, data.dtype)
    lowering.nisa.nc_n_gather(result, data, indices)
    return lowering.in_dtype(result, dtype)
