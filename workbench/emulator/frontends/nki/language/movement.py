"""Loads, stores, and the functions that rearrange a tile."""

from __future__ import annotations

from typing import Any

from workbench.core.platform import capabilities
from workbench.core.trace import ON_CHIP
from workbench.core.values import dtypes
from workbench.emulator.frontends.nki.lowering import (
    activated,
    broadcast,
    converted,
    expect_tensor,
    expect_tile,
    in_dtype,
    integers,
    like,
    new_tile,
    nisa,
    op,
)
from workbench.emulator.frontends.nki.signatures import public
from workbench.emulator.frontends.nki.tensor import NkiTensor
from workbench.emulator.machine.cores import OPERAND, has, report, stop
from workbench.emulator.machine.layout import LayoutError


def _expect_hbm(function: str, label: str, tensor: Any) -> None:
    expect_tensor(function, **{label: tensor})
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
    tile = like(src, dtype)
    nisa.dma_copy(tile, src)
    return tile


@public
def store(dst: NkiTensor, value: NkiTensor) -> None:
    """Copy a tile in SBUF to HBM."""
    _expect_hbm("store", "dst", dst)
    expect_tensor("store", value=value)
    if value._space == "psum":
        problem = "nl.store: value is in psum, which DMA cannot read"
        report("operand-memory", problem, "Copy it to SBUF with nisa.tensor_copy first")
    nisa.dma_copy(dst, value)


@public
def load_transpose2d(src: NkiTensor, dtype: Any = None) -> NkiTensor:
    """Copy the transpose of a matrix in HBM to a new tile in SBUF."""
    _expect_hbm("load_transpose2d", "src", src)
    if src.ndim > 2 and src.size == src.shape[0] * src.shape[1]:
        problem = f"nl.load_transpose2d: src must be 2-D, not {src.shape}"
        report(OPERAND, f"{problem}. Reshape it to {src.shape[:2]}")
        src = src._restride(src.shape[:2], src.strides[:2])
    _expect_matrix("load_transpose2d", src=src)
    tile = new_tile(src.shape[::-1], src.dtype)
    nisa.dma_transpose(tile, src)
    return in_dtype(tile, dtype)


@public
def copy(x: NkiTensor, dtype: Any = None) -> NkiTensor:
    """A copy in SBUF: bit-exact from NKI 0.6, and through float32 on the Scalar engine before."""
    expect_tile("copy", x=x)
    if has(capabilities.VECTOR_COPY):
        return converted(x, dtype)
    if x._space == "psum":
        report("copy-from-psum", "nl.copy leaves PSUM only from NKI 0.6")
    return activated(x, op.copy, dtype)


@public
def transpose(x: NkiTensor, dtype: Any = None) -> NkiTensor:
    """A matrix's transpose, made by the Tensor engine in PSUM."""
    expect_tile("transpose", x=x)
    _expect_matrix("transpose", x=x)
    result = new_tile(x.shape[::-1], x.dtype, "psum")
    nisa.nc_transpose(result, x)
    return in_dtype(result, dtype)


@public
def matmul(x: NkiTensor, y: NkiTensor, transpose_x: bool = False) -> NkiTensor:
    """`x @ y`, or `x.T @ y` with `transpose_x`, as float32 in PSUM."""
    expect_tile("matmul", x=x, y=y)
    _expect_matrix("matmul", x=x, y=y)
    if not transpose_x:
        report(
            "matmul-without-transpose-x",
            "nl.matmul fails without transpose_x=True, by AWS's release notes",
        )
        x = converted(transpose(x), None)
    if x.dtype in dtypes.NARROW_FLOATS:
        report(
            "narrow-matmul-result",
            f"nl.matmul makes its result {x.dtype}, where PSUM takes float32",
        )
    result = new_tile((x.shape[1], y.shape[1]), dtypes.float32, "psum")
    nisa.nc_matmul(result, x, y)
    return result


@public
def expand_dims(x: NkiTensor, axis: int) -> NkiTensor:
    """A view with a new dimension of size 1 at `axis`."""
    expect_tensor("expand_dims", x=x)
    try:
        return x._expand(x._free_dim(axis, 1))
    except LayoutError as error:
        problem = str(error)
    x._refuse(f"nl.expand_dims: {problem}")


@public
def broadcast_to(x: NkiTensor, shape: tuple[int, ...], dtype: Any = None) -> NkiTensor:
    """A tile of `shape`, with `x` repeated along its dimensions of size 1."""
    expect_tile("broadcast_to", x=x)
    shape = integers("broadcast_to", "shape", shape)
    if len(shape) != x.ndim or any(a not in (1, b) for a, b in zip(x.shape, shape, strict=True)):
        problem = f"nl.broadcast_to: {x.shape} cannot become {shape}"
        stop(OPERAND, f"{problem}. The ranks must match, and only sizes of 1 can grow")
    result = broadcast(x, shape) if shape != x.shape else x
    return in_dtype(result, dtype) if shape[1:] == x.shape[1:] else converted(result, dtype)


@public
def gather_flattened(
    data: NkiTensor, indices: NkiTensor, axis: int = 0, dtype: Any = None
) -> NkiTensor:
    """In each partition, the elements of `data` at `indices` into its flattened free dimensions."""
    expect_tile("gather_flattened", data=data, indices=indices)
    if axis != 0:
        stop("not-emulated", f"nl.gather_flattened: the docs define only axis 0, not {axis}")
    result = like(indices, data.dtype)
    nisa.nc_n_gather(result, data, indices)
    return in_dtype(result, dtype)
