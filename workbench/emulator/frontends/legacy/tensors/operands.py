"""Brings a call's operands into the forms that instructions take, as the legacy compiler does."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from workbench.core.values import dtypes
from workbench.core.values.dtypes import DType
from workbench.emulator.frontends.legacy.tensors import indices
from workbench.emulator.frontends.legacy.tensors.results import compute
from workbench.emulator.frontends.legacy.tensors.subscripts import ShiftedTile
from workbench.emulator.frontends.legacy.tensors.view import (
    View,
    dtype_of_number,
    machine_dtype,
    promote,
)
from workbench.emulator.frontends.nki.lowering import in_dtype, in_sbuf, is_number, nisa, op
from workbench.emulator.machine.cores import OPERAND, report, stop
from workbench.emulator.machine.memory import Tensor as Tile
from workbench.emulator.machine.objects import reduce_cmd

# NumPy's other names for an operator.
_OPERATORS = {"amax": np.maximum, "amin": np.minimum, "prod": np.multiply, "remainder": op.mod}
# Applied to its own destination, each is a reduction, which a parallel loop may do.
ACCUMULATING = ("add", "subtract", "multiply", "maximum", "minimum")


def operator_of(function: Any) -> Any:
    return _OPERATORS.get(getattr(function, "__name__", ""), function)


def tile_of(value: Any, label: str) -> View:
    """An operand as a tile. Indices and masks are computed into one."""
    if isinstance(value, View):
        return value._as_tile()
    if isinstance(value, ShiftedTile):
        return tile_of(value.tile + tile_of(value.shift, label), label)  # type: ignore[operator]
    if isinstance(value, indices.Index):
        return iota_of(value, dtypes.int32, None)
    if isinstance(value, indices.Mask):
        passed = (test(iota_of(index, dtypes.int32, None), 0) for index, test in value.tests)
        return tile_of(functools.reduce(np.logical_and, passed), label)
    if isinstance(value, Tile):
        stop(OPERAND, f"{label} comes from nki, and this call is of neuronxcc.nki. Use one API")
    advice = ". Use nl.shared_constant, and load it" if isinstance(value, np.ndarray) else ""
    stop(OPERAND, f"{label} must be a tensor, not {type(value).__name__}{advice}")


def tile_or_number(value: Any, label: str) -> Any:
    return value if value is None or is_number(value) else tile_of(value, label)


def dtype_of(*operands: Any) -> DType:
    """The promoted dtype of tiles and numbers."""
    own = (x._dtype if isinstance(x, View) else dtype_of_number(x) for x in operands)
    return functools.reduce(promote, own)


def pattern_of(index: indices.Index, box: indices.Box, shape: indices.Shape) -> dict[str, Any]:
    """The keywords with which `iota` and `affine_select` compute an index."""
    part = index.within(indices.spelt_out(box, shape))
    pairs = [[step, n] for step, n in zip(part.steps[1:], part.shape[1:], strict=True) if n > 1]
    return {"pattern": pairs or [[0, 1]], "offset": part.start, "channel_multiplier": part.steps[0]}


def iota_of(index: indices.Index, dtype: Any, mask: Any) -> View:
    shape = (*index.shape, 1, 1)[: max(index.ndim, 2)]

    def emit(dst: Tile, box: indices.Box) -> None:
        nisa.iota(dst, **pattern_of(index, box, shape))

    asked = None if machine_dtype(dtype) is dtypes.int32 else dtype  # int32 rounds nothing
    return compute(emit, shape, dtypes.int32, asked, mask, reaches=("sbuf",))


def alike(*tiles: View, across_partitions: bool = False) -> list[View]:
    """The tiles at one shape. Only functions of `nl` broadcast across partitions unasked."""
    shapes = {tile.shape for tile in tiles}
    if len(shapes) == 1:
        return list(tiles)
    listed = f"the operands have shapes {' and '.join(str(tile.shape) for tile in tiles)}"
    rank = max(map(len, shapes))
    padded = [(*shape, *[1] * (rank - len(shape))) for shape in shapes]
    widest = tuple(map(max, *padded))
    largest = max((tile.shape for tile in tiles), key=lambda shape: (math.prod(shape), len(shape)))
    if not across_partitions and any(tile.shape[0] != widest[0] for tile in tiles):
        if any(tile.shape[0] not in (1, widest[0]) for tile in tiles):
            stop(OPERAND, f"{listed}, which do not broadcast")
        report("legacy-partition-broadcast", listed)
    for shape in (
        largest,
        *(tile.shape for tile in tiles if tile.size == math.prod(largest)),
        widest,
    ):
        fitted = [view for tile in tiles if (view := tile._fitted(shape)) is not None]
        if len(fitted) == len(tiles):
            return fitted
    stop(OPERAND, f"{listed}, which do not broadcast")


def column_of(value: Any, label: str, data: View, across_partitions: bool = False) -> Any:
    """None, a number, or a tile with one value for each partition of `data`."""
    operand = tile_or_number(value, label)
    if not isinstance(operand, View):
        return operand
    partitions = data.shape[0]
    varying = [n for n, step in zip(operand.shape[1:], operand._strides[1:], strict=True) if step]
    if math.prod(varying) > 1 or operand.shape[0] not in (1, partitions):
        wanted = f"a number or a tile of shape ({partitions}, 1)"
        stop(OPERAND, f"{label} has shape {operand.shape}, but must be {wanted}")
    if operand.shape[0] != partitions and not across_partitions:
        report("legacy-partition-broadcast", f"{label} has one partition against {partitions}")
    if operand.shape == (partitions, 1):
        return operand
    return operand._mapped((partitions, 1), [(0, 0, 1)] * (operand.shape[0] > 1))


def whole_rows(tile: View, box: indices.Box) -> indices.Box:
    """The same partitions of another tile, with all of its free dimensions."""
    return box and (box[0], *map(range, tile.shape[1:]))


def expect_rows_from_their_start(mask: Any, data: View) -> None:
    """An instruction counts places from the first element that it is given."""
    for box in indices.boxes_of(mask, data.shape, indices.free_axes_of(data.shape)):
        if box and (box[1].start or tuple(map(len, box[2:])) != data.shape[2:]):
            stop("not-emulated", "this mask leaves out the start of a row whose places are counted")


def read_column(operand: Any, box: indices.Box, as_float32: bool = True) -> Any:
    """The engines take a column of arithmetic as float32."""
    if not isinstance(operand, View):
        return operand
    tile = operand._read(whole_rows(operand, box))
    return in_dtype(tile, dtypes.float32) if as_float32 else tile


def summed_axes(shape: indices.Shape, mask: Any, total: View | None, command: Any) -> Sequence[int]:
    """The axes that an instruction reduces as it goes, in registers that outlast one part of it."""
    if total is None and command is reduce_cmd.idle:
        return ()
    if command is not reduce_cmd.reset_reduce and len(indices.boxes_of(mask, shape)) > 1:
        stop("not-emulated", "this mask leaves several rectangles of a running reduction")
    return indices.free_axes_of(shape)


def as_bits(tile: Tile, dtype: DType) -> Tile:
    """An integer tile in a type that is at least as wide, without passing through float32."""
    if tile.dtype.itemsize < dtype.itemsize:
        signed = tile.dtype.storage.kind == "i"
        tile = in_dtype(tile, f"{'int' if signed else 'uint'}{8 * dtype.itemsize}")
    return tile._restride(tile.shape, tile.strides, dtype=dtype)


def write_column(operand: View | None, box: indices.Box) -> Tile | None:
    return None if operand is None else operand._write(whole_rows(operand, box))


def read_pair(first: View, second: View, box: indices.Box) -> tuple[Tile, Tile]:
    """PSUM has one read port, so of two tiles there, one is copied out."""
    left, right = first._read(box), second._read(box)
    return left, in_sbuf(right) if left._space == "psum" else right
