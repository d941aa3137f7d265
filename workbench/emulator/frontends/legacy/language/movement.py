"""Loads, stores, and the functions that rearrange a tile."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from workbench.emulator.frontends.legacy import rules
from workbench.emulator.frontends.legacy.isa import movement
from workbench.emulator.frontends.legacy.isa.matmul import nc_matmul, nc_transpose
from workbench.emulator.frontends.legacy.isa.selection import memset
from workbench.emulator.frontends.legacy.kernel_state import flushed_program
from workbench.emulator.frontends.legacy.language.creation import parse_shape
from workbench.emulator.frontends.legacy.tensors import copies
from workbench.emulator.frontends.legacy.tensors.boxes import Box, boxes_of
from workbench.emulator.frontends.legacy.tensors.indices import Index, Mask
from workbench.emulator.frontends.legacy.tensors.operands import tile_of, whole_rows
from workbench.emulator.frontends.legacy.tensors.results import compute
from workbench.emulator.frontends.legacy.tensors.view import View
from workbench.emulator.frontends.nki.lowering import in_dtype, in_sbuf, is_number, nisa
from workbench.emulator.machine.cores import report, stop
from workbench.emulator.machine.enums import dge_mode, oob_mode
from workbench.emulator.machine.memory import Tensor as Tile

__all__ = [
    "atomic_rmw",
    "broadcast_to",
    "copy",
    "expand_dims",
    "gather_flattened",
    "load",
    "load_transpose2d",
    "matmul",
    "store",
    "transpose",
]


def _in_hbm(value: Any, label: str) -> View:
    view = tile_of(value, label)
    if view._on_chip:
        report(rules.WRONG_MEMORY, f"{label} is in {view._memory.space}, but must be in HBM")
    return view


def _matrix(view: View, label: str) -> View:
    if len(view.shape) > 2:
        stop(rules.TOO_MANY_DIMENSIONS, f"{label} has shape {view.shape}")
    return view


def _descriptors(hints: dict[str, Any]) -> dge_mode:
    return hints.get("dge_mode", dge_mode.unknown)


def load(
    src: Any, *, mask: Any = None, dtype: Any = None, mode: oob_mode = oob_mode.error, **hints: Any
) -> View:
    """Copy from HBM to a tile in SBUF. `mode=oob_mode.skip` leaves out rows past the tensor."""
    instruction = functools.partial(nisa.dma_copy, oob_mode=mode, dge_mode=_descriptors(hints))
    skips = mode is oob_mode.skip
    return movement.copying(instruction, _in_hbm(src, "src"), dtype, mask, ("sbuf",), skips)


def store(
    dst: Any, value: Any, *, mask: Any = None, mode: oob_mode = oob_mode.error, **hints: Any
) -> None:
    """Copy a tile or a number to HBM. A tile in PSUM goes by way of SBUF."""
    dst = _in_hbm(dst, "dst")
    if is_number(value):
        flushed_program()
        copies.fill(dst, value, boxes_of(mask, dst.shape))
        return
    dst, value = copies.paired(dst, tile_of(value, "value"), mask)
    if not value._on_chip:
        report(rules.WRONG_MEMORY, "value is in HBM, but must be a tile")
    if value._memory.space == "psum":
        value = movement.tensor_copy(value, dtype=dst._dtype, mask=mask)
    movement.dma_copy(dst=dst, src=value, mask=mask, oob_mode=mode, dge_mode=_descriptors(hints))


def atomic_rmw(dst: Any, value: Any, op: Any, *, mask: Any = None, **hints: Any) -> None:
    """Add a tile or a number to rows of HBM. Rows that are named twice get both additions."""
    dst = _in_hbm(dst, "dst")
    tile = memset(dst.shape, value, dst._dtype) if is_number(value) else tile_of(value, "value")
    if tile._memory.space == "psum":
        tile = movement.tensor_copy(tile, mask=mask)
    movement.dma_copy(dst=dst, src=tile, mask=mask, dst_rmw_op=op)


def load_transpose2d(src: Any, *, mask: Any = None, dtype: Any = None, **hints: Any) -> View:
    """Copy the transpose of a matrix in HBM to a tile in SBUF."""
    return movement.dma_transpose(_matrix(_in_hbm(src, "src"), "src"), mask=mask, dtype=dtype)


def copy(src: Any, *, mask: Any = None, dtype: Any = None, **hints: Any) -> View:
    """A copy of a tile, in SBUF unless it is assigned to PSUM."""
    return movement.tensor_copy(src, mask=mask, dtype=dtype)


def transpose(x: Any, *, dtype: Any = None, mask: Any = None, **hints: Any) -> View:
    """A matrix's transpose, made by the Tensor engine."""
    return nc_transpose(_matrix(tile_of(x, "x"), "x"), dtype=dtype, mask=mask)


def matmul(x: Any, y: Any, *, transpose_x: bool = False, mask: Any = None, **hints: Any) -> View:
    """`x @ y`, or `x.T @ y` with `transpose_x`, as float32 in PSUM."""
    if not transpose_x:
        own = getattr(x, "_mask", None)
        if own is None and not isinstance(mask, Mask):
            own = mask
        x = transpose(x, mask=own)
        x._mask = own
        if isinstance(own, Mask):
            swapped = (Index(i.shape[::-1], i.steps[::-1], i.start) for i, _ in own.tests)
            x._mask = Mask(tuple(zip(swapped, (test for _, test in own.tests), strict=True)))
    return nc_matmul(x, y, mask=mask)


def expand_dims(data: Any, axis: Any) -> View:
    """A view with a new dimension of size 1 at each of `axis`."""
    data = tile_of(data, "data")
    shape = np.expand_dims(np.broadcast_to(0, data.shape), axis).shape
    view = data._reshaped(shape)
    if view is None or (data._on_chip and shape[0] != data.shape[0]):
        rules.invalid(f"a new axis must come after the partitions of {data.shape}, not at {axis}")
    return view


def broadcast_to(src: Any, shape: Any, **hints: Any) -> View:
    """A view of `shape`, with `src` repeated along its dimensions of size 1."""
    view, sizes = tile_of(src, "src"), parse_shape(shape)[0]
    if isinstance(src, View) and not src._on_chip and len(src.shape) < len(sizes):
        view = src._reshaped((1,) * (len(sizes) - len(src.shape)) + src.shape) or view
    result = view._fitted(sizes)
    if result is None:
        rules.invalid(f"shape {view.shape} does not broadcast to {sizes}")
    return result


def gather_flattened(
    data: Any, indices: Any, *, mask: Any = None, dtype: Any = None, **hints: Any
) -> View:
    """In each partition, the elements of `data` at `indices` into its flattened free dimensions."""
    data, indices = tile_of(data, "data"), tile_of(indices, "indices")

    def emit(dst: Tile, box: Box) -> None:
        rows = in_dtype(in_sbuf(data._read(whole_rows(data, box))), dst.dtype)
        nisa.nc_n_gather(dst, rows, in_sbuf(indices._read(box)))

    return compute(emit, indices.shape, data._dtype, dtype, mask, reaches=("sbuf",))
