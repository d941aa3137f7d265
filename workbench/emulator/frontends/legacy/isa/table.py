"""The instructions that differ from today's only in returning their result, and taking a mask.

Each is a row. Its operands are today's by name, and a name says what kind of operand it is.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from inspect import Parameter
from typing import Any, NamedTuple

from workbench.core.values import dtypes
from workbench.core.values.dtypes import DType
from workbench.emulator.frontends.legacy.tensors import operands
from workbench.emulator.frontends.legacy.tensors.indices import Box, boxes_of, free_axes_of
from workbench.emulator.frontends.legacy.tensors.operands import tile_of, whole_rows
from workbench.emulator.frontends.legacy.tensors.results import compute
from workbench.emulator.frontends.legacy.tensors.view import View
from workbench.emulator.frontends.nki.lowering import nisa
from workbench.emulator.machine.cores import report
from workbench.emulator.machine.memory import Tensor as Tile
from workbench.emulator.numerics.operators import name_of


class _Row(NamedTuple):
    parameters: str  # in order, and keyword-only after a star
    takes_rows: bool = True  # whether a mask must leave each row in one piece
    width: int = 0  # of the result, if it is not the data's
    dtype: DType | None = None  # the only one that it can write


_ROWS = {
    "bn_aggr": _Row("data", width=2),
    "bn_stats": _Row("data", width=6),
    "max8": _Row("* src", width=8),
    "nc_find_index8": _Row("* data vals", width=8, dtype=dtypes.uint32),
    "nc_match_replace8": _Row("* data vals imm dst_idx"),
    "reciprocal": _Row("data", takes_rows=False),
    "scalar_tensor_tensor": _Row("* data op0 operand0 op1 operand1 reverse0 reverse1", False),
    "tensor_scalar_reduce": _Row("* data op0 operand0 reduce_op reduce_res reverse0"),
    "tensor_tensor_scan": _Row("data0 data1 initial op0 op1 reverse0 reverse1"),
}
__all__ = [*_ROWS]

_DATA = ("data", "src", "data0", "data1", "operand1")  # tiles of one shape, which the mask is over


def _operand(name: str, value: Any, data: View) -> Callable[[Box], Any]:
    """What the instruction gets for a box of its data."""
    if name in ("operand0", "initial"):
        column = operands.column_of(value, name, data)
        return lambda box: operands.read_column(column, box, as_float32=name == "operand0")
    if name == "reduce_res":
        total = operands.column_of(value, name, data)
        return lambda box: operands.write_column(total, box)
    if name in ("vals", "dst_idx") and value is not None:
        rows = tile_of(value, name)
        return lambda box: (rows._read if name == "vals" else rows._write)(whole_rows(rows, box))
    return lambda box: operands.operator_of(value)


def hold_row(name: str, mask: Any = None, dtype: Any = None, **given: Any) -> View:
    row = _ROWS[name]
    tiles = {key: tile_of(given.pop(key), key) for key in _DATA if key in given}
    data, *other = operands.alike(*tiles.values())
    others = {key: _operand(key, value, data) for key, value in given.items()}
    if name == "nc_find_index8" or given.get("dst_idx") is not None:
        operands.expect_rows_from_their_start(mask, data)
    if name == "bn_stats" and any(
        box and tuple(map(len, box[1:])) != data.shape[1:] for box in boxes_of(mask, data.shape)
    ):
        report("legacy-masked-statistics", "this mask is along a free axis")

    def emit(dst: Tile, box: Box) -> None:
        read = operands.read_pair(data, other[0], box) if other else (data._read(box),)
        rest = {key: operand(box) for key, operand in others.items()}
        getattr(nisa, name)(dst, **dict(zip(tiles, read, strict=True)), **rest)

    adds_onto = "operand1" in tiles and name_of(given["op1"]) in operands.ACCUMULATING
    return compute(
        emit,
        (data.shape[0], row.width) if row.width else data.shape,
        row.dtype or operands.dtype_of(data, *other),
        dtype,
        mask,
        data.shape,
        free_axes_of(data.shape) if row.takes_rows else (),
        place=(lambda box: (box[0], range(row.width))) if row.width else None,
        converts=row.dtype is None,
        accumulators=(tiles["operand1"],) if adds_onto else (),
    )


def _instruction(name: str) -> Callable[..., View]:
    current = getattr(nisa, name)
    own = inspect.signature(current).parameters
    positional, _, keywords = _ROWS[name].parameters.partition("*")
    signature = inspect.Signature(
        [
            *(own[key] for key in positional.split()),
            *(own[key].replace(kind=Parameter.KEYWORD_ONLY) for key in keywords.split()),
            *(Parameter(key, Parameter.KEYWORD_ONLY, default=None) for key in ("mask", "dtype")),
        ]
    )

    def function(*args: Any, **kwargs: Any) -> View:
        return hold_row(name, **signature.bind(*args, **kwargs).arguments)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"It returns what `nki.isa.{name}` writes to `dst`.\n\n{current.__doc__}"
    function.__signature__ = signature  # type: ignore[attr-defined]
    return function


globals().update({name: _instruction(name) for name in _ROWS})
