"""New tensors, and questions about the memories that hold them."""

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
from workbench.emulator.frontends.nki.lowering import (
    expect_tensor,
    fill,
    generate,
    integers,
    like,
    new_tile,
    nisa,
    op,
    with_scalar,
)
from workbench.emulator.frontends.nki.signatures import public
from workbench.emulator.frontends.nki.tensor import NkiTensor
from workbench.emulator.machine.cores import (
    OPERAND,
    current_core,
    current_target,
    inside_kernel,
    report,
    require,
    stop,
)
from workbench.emulator.machine.enums import MemoryRegion
from workbench.emulator.machine.memory import allocate, allocate_shared, tensor_over
from workbench.emulator.machine.objects import NKIObject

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
    shape = integers("ndarray", "shape", (shape,) if isinstance(shape, int) else shape)
    if shape and min(shape) < 1:
        stop(OPERAND, f"nl.ndarray: every size must be at least 1, not {shape}")
    if prefetch:
        require(capabilities.DMA_HINTS, "prefetch=True")
        if space != "sbuf" or address is not None:
            report(OPERAND, "nl.ndarray: prefetch=True is for a tile in SBUF without an address")
    if address is not None:
        address = _checked_address(address, space)
    if space in ON_CHIP:
        return new_tile(shape, dtype, space, name or "", address)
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
    place = integers("ndarray", "address", address)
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
    fill(tensor, fill_value)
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
    expect_tensor("zeros_like", x=x)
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
    expect_tensor("shared_identity_matrix", dst=tile)
    nisa.dma_copy(tile, shared_constant(np.eye(n, dtype=tile.dtype.storage)))
    return tile


@public
def random_seed(seed: NkiTensor) -> None:
    """Seed `nl.rand` from a (1, 1) tile."""
    if not isinstance(seed, NkiTensor):
        cure = f"Pass nl.full((1, 1), {seed!r}, nl.int32)"
        report("constant-seed", "nl.random_seed takes a (1, 1) tile", cure)
        seed = full((1, 1), seed, dtypes.int32)
    nisa.set_rng_seed(seed)


@public
def rand(
    shape: tuple[int, ...], dtype: Any, buffer: MemoryRegion = _SBUF, name: str = ""
) -> NkiTensor:
    """Uniform values in [0, 1). They have the device's distribution, but not its stream."""
    tensor = ndarray(shape, dtype, buffer, name)
    if tensor.dtype.storage.kind in "iu":
        stop(OPERAND, f"nl.rand gives floats, not {tensor.dtype}. For bits use nisa.rng")
    generate(tensor, _uniform)
    return tensor


def _uniform(tile: NkiTensor) -> None:
    # No more bits than the dtype holds, so that nothing rounds up to 1.
    stored = np.float16 if tile.dtype is dtypes.tfloat32 else tile.dtype.storage
    bits = ml_dtypes.finfo(stored).nmant + 1
    words = like(tile, dtypes.uint32)
    nisa.rng(words)
    steps = with_scalar(words, op.right_shift, 32 - bits, dtype=dtypes.uint32)
    nisa.tensor_scalar(tile, steps, op.multiply, 2.0**-bits)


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
