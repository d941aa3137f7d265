"""What the functions of `nki.language` are built from: new tiles, and `nki.isa` instructions."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from workbench.core.findings import KernelError
from workbench.core.platform.targets import PARTITIONS
from workbench.core.trace import ON_CHIP
from workbench.core.values import dtypes
from workbench.core.values.dtypes import DType, as_dtype
from workbench.emulator.frontends.nki.namespaces import submodule
from workbench.emulator.machine.cores import OPERAND, current_core, report, stop
from workbench.emulator.machine.layout import LayoutError, whole_numbers
from workbench.emulator.machine.memory import Tensor, allocate, tensor_over
from workbench.emulator.rules import view_rules
from workbench.emulator.rules.operands import not_a_tensor

nisa: Any = submodule("nki.isa")

Tile = Any  # a tensor of the running front end's own class

_STAGING_COLUMNS = 2048  # of the tile through which a tensor in HBM is filled


class _Operators:
    """`op.add` does for `nl.add` as an instruction's operator, of which only the name counts."""

    def __getattr__(self, name: str) -> Any:
        def operator(*args: Any, **kwargs: Any) -> NoReturn:
            """An operator for `nki.isa` instructions."""
            stop(OPERAND, f"nl.{name} is not called: pass it as the op of an instruction")

        operator.__name__ = name
        setattr(self, name, operator)
        return operator


op = _Operators()


def new_tile(
    shape: tuple[int, ...],
    dtype: Any,
    space: str = "sbuf",
    name: str = "",
    address: tuple[int, int] | None = None,
    contents: np.ndarray | None = None,
) -> Tile:
    if len(shape) < 2:
        if math.prod(shape) > 1:
            problem = f"a tile in {space} needs two dimensions or more, not shape {shape}"
            report(OPERAND, f"{problem}. Use {(*shape, 1)} or {(1, *shape)}")
        shape = (math.prod(shape), 1)
    if shape[0] > PARTITIONS:
        report(
            "partition-count",
            f"a tile of shape {shape} takes {shape[0]} partitions, but {space} has {PARTITIONS}",
        )
    dtype = as_dtype(dtype)
    storage = allocate(current_core(), shape, dtype, space, name, address, contents=contents)
    return tensor_over(storage, dtype)


def like(x: Tensor, dtype: Any = None) -> Tile:
    """A new tile in SBUF with the shape of `x`, and its dtype unless another is given."""
    return new_tile(x.shape, x.dtype if dtype is None else dtype)


def expect_tensor(function: str, **operands: Any) -> None:
    for label, value in operands.items():
        if not isinstance(value, Tensor):
            stop(OPERAND, f"nl.{function}: {not_a_tensor(label, value)}")
        if value._fault is not None:
            raise KernelError([value._fault])


def expect_tile(function: str, **operands: Any) -> None:
    expect_tensor(function, **operands)
    for label, value in operands.items():
        if value._space not in ON_CHIP:
            problem = f"nl.{function}: {label} is in {value._space}"
            report("operand-memory", problem, "Bring it on chip with nl.load first")


def integers(function: str, label: str, values: Any) -> tuple[int, ...]:
    try:
        return whole_numbers(label, values)
    except LayoutError as error:
        problem = str(error)
    stop(OPERAND, f"nl.{function}: {problem}")


def is_number(value: Any) -> bool:
    return isinstance(value, dtypes.NUMBERS)


def converted(x: Tensor, dtype: Any) -> Tile:
    """A copy of `x` in SBUF."""
    result = like(x, dtype)
    nisa.tensor_copy(result, x)
    return result


def in_dtype(x: Tensor, dtype: Any) -> Tile:
    """`x` itself, or a copy if `dtype` is another than its own."""
    return x if dtype is None or as_dtype(dtype) is x.dtype else converted(x, dtype)


def in_sbuf(x: Tensor) -> Tile:
    """`x` itself, or a copy if it is in PSUM."""
    return converted(x, None) if x._space == "psum" else x


def with_scalar(x: Tensor, *steps: Any, dtype: Any = dtypes.float32) -> Tile:
    """A new tile from one `tensor_scalar`, of op0, operand0, and maybe op1, operand1."""
    result = like(x, dtype)
    nisa.tensor_scalar(result, x, *steps[:2], False, *steps[2:])
    return result


def with_tile(x: Tensor, operator: Any, y: Tensor, dtype: Any = dtypes.float32) -> Tile:
    result = like(x, dtype)
    nisa.tensor_tensor(result, x, in_sbuf(y) if x._space == "psum" else y, operator)
    return result


def activated(x: Tensor, function: Any, dtype: Any = dtypes.float32, **options: Any) -> Tile:
    result = like(x, dtype)
    nisa.activation(result, function, x, **options)
    return result


def broadcast(x: Tensor, shape: tuple[int, ...]) -> Tile:
    """`x` at `shape`, of its rank: a view along free dimensions, a copy across partitions."""
    if x.shape[0] != shape[0]:
        spread = new_tile((shape[0], *x.shape[1:]), x.dtype)
        row = in_sbuf(x)
        repeated = (1, shape[0], *row.shape[1:]), (row.strides[0], 0, *row.strides[1:])
        nisa.dma_copy(spread, row._restride(*repeated))
        x = spread
    steps = zip(x.shape, x.strides, shape, strict=True)
    return x._restride(shape, [stride if old == new else 0 for old, stride, new in steps])


def broadcast_together(function: str, **tiles: Tensor) -> list[Tile]:
    """The tiles at one shape. AWS's simulator broadcasts as NumPy does; its compiler does not."""
    shapes = [tile.shape for tile in tiles.values()]
    if len(set(shapes)) == 1:
        return list(tiles.values())
    listed = " and ".join(f"{label} has shape {tile.shape}" for label, tile in tiles.items())
    try:
        shape = np.broadcast_shapes(*shapes)
    except ValueError:
        shape = ()
    if any(tile.ndim != len(shape) and tile.size > 1 for tile in tiles.values()):
        stop(OPERAND, f"nl.{function}: {listed}, but they must match")
    why = "only a (P, 1) operand of arithmetic broadcasts"
    advice = f"Bring them to {shape} with nl.broadcast_to first"
    report("implicit-broadcast", f"nl.{function}: {listed}, and {why}", advice)
    ones = (1,) * len(shape)
    ranked = (t if t.ndim == len(shape) else t._restride(ones, ones) for t in tiles.values())
    return [broadcast(tile, shape) for tile in ranked]


def reshape_across_partitions(x: Tensor, shape: tuple[int, ...]) -> Tile:
    """AWS's simulator has run this, so a tile that holds data goes on as a copy."""
    problem = f"the new shape is {shape}, but {view_rules.PARTITIONS_STAY}"
    if x.is_indirect() or not x._storage.written:
        raise LayoutError(problem)
    carry_on = "The emulator carries on with a copy"
    report(OPERAND, f".reshape() of {x._describe()}: {problem}. {carry_on}")
    result = new_tile(shape, x.dtype)
    nisa.dma_copy(result, in_sbuf(x))
    return result


def assign(dst: Tensor, value: Any) -> None:
    """`dst[...] = value`."""
    if not isinstance(value, Tensor):
        fill(dst, value)
    elif dst._space in ON_CHIP and value._space in ON_CHIP:
        nisa.tensor_copy(dst, value)
    else:
        nisa.dma_copy(dst, value)


def fill(dst: Tensor, value: Any) -> None:
    if not is_number(value):
        stop(OPERAND, not_a_tensor("the value", value, "a tensor or a number"))
    value = _of_kind(value, dst.dtype)
    generate(dst, lambda tile: nisa.memset(tile, value))


def _of_kind(value: Any, dtype: DType) -> Any:
    """`memset` takes an int for an integer tile and a float for any other."""
    if dtype.storage.kind not in "iu":
        return float(value)
    return int(value) if float(value).is_integer() else value


def generate(dst: Tensor, make: Callable[[Tile], Any]) -> None:
    """Write `dst` by `make`, which writes tiles: a piece at a time through SBUF if it is in HBM."""
    if dst._space in ON_CHIP:
        make(dst)
        return
    if not dst.is_contiguous() or dst.is_indirect():
        for first in range(0, dst.shape[0], PARTITIONS):
            _through_sbuf(dst[first : min(first + PARTITIONS, dst.shape[0])], make)
        return
    done = 0
    while left := dst.size - done:
        rows = min(left, PARTITIONS)
        columns = min(left // rows, _STAGING_COLUMNS)
        _through_sbuf(dst._restride((rows, columns), (columns, 1), dst.offset + done), make)
        done += rows * columns


def _through_sbuf(dst: Tensor, make: Callable[[Tile], Any]) -> None:
    tile = new_tile((dst.shape[0], dst._region.free_size), dst.dtype)
    make(tile)
    nisa.dma_copy(dst, tile)


_Recipe = Callable[[Tensor, Any], Tile]

_WHOLE_FROM = 2.0**23  # every float32 of this size is an integer
_ROUNDER = 1.5 * _WHOLE_FROM  # adding this and taking it away again rounds to an integer
_BELOW_PI = float(np.nextafter(np.float32(math.pi), np.float32(0)))
# 2 pi in parts so short that a whole number of turns times each of the first three is exact.
_TURN_PARTS = (6.25, 0.033203125, -1.7821788787841797e-05)
_TURN = (*_TURN_PARTS, 2 * math.pi - sum(_TURN_PARTS))


def logical_not(x: Tensor, dtype: Any) -> Tile:
    if x.dtype.is_integer and dtypes.as_dtype(dtype) is x.dtype:
        return with_scalar(x, op.bitwise_xor, 1, dtype=dtype)
    return with_scalar(x, op.logical_xor, 1.0, dtype=dtype)


def reciprocal(x: Tensor, dtype: Any) -> Tile:
    result = like(x, dtype)
    nisa.reciprocal(result, x)
    return result


def _nearest(x: Tensor) -> tuple[Tile, Tile]:
    """The nearest integer, and how far `x` is above it."""
    small = with_scalar(x, op.minimum, _WHOLE_FROM, op.maximum, -_WHOLE_FROM)
    rounder = with_scalar(activated(small, op.sign), op.multiply, _WHOLE_FROM)
    rounded = with_tile(with_tile(small, op.add, rounder), op.subtract, rounder)
    excess = with_tile(small, op.subtract, rounded)
    return with_tile(x, op.subtract, excess), excess


def _rounding(recipe: _Recipe) -> _Recipe:
    """Integers need no rounding, but still pass through float32: one instruction reports that."""
    return lambda x, dtype: activated(x, op.copy, dtype) if x.dtype.is_integer else recipe(x, dtype)


@_rounding
def floor(x: Tensor, dtype: Any) -> Tile:
    nearest, excess = _nearest(x)
    return with_tile(nearest, op.subtract, with_scalar(excess, op.less, 0.0), dtype)


@_rounding
def ceil(x: Tensor, dtype: Any) -> Tile:
    nearest, excess = _nearest(x)
    return with_tile(nearest, op.add, with_scalar(excess, op.greater, 0.0), dtype)


@_rounding
def trunc(x: Tensor, dtype: Any) -> Tile:
    size = floor(activated(x, op.abs), dtypes.float32)
    return with_tile(size, op.multiply, activated(x, op.sign), dtype)


def _within_half_turn(x: Tensor) -> Tile:
    """The same angle in [-pi, pi], where the sine activation is valid."""
    turns = with_scalar(x, op.multiply, 1 / (2 * math.pi), op.add, _ROUNDER)
    nisa.tensor_scalar(turns, turns, op.subtract, _ROUNDER)
    angle = converted(x, dtypes.float32)
    for part in _TURN:
        nisa.scalar_tensor_tensor(angle, turns, op.multiply, -part, op.add, angle)
    return with_scalar(angle, op.minimum, _BELOW_PI, op.maximum, -_BELOW_PI)


def _cosine(angle: Tensor, dtype: Any) -> Tile:
    shifted = with_scalar(activated(angle, op.abs), op.multiply, -1.0, op.add, math.pi / 2)
    return activated(shifted, op.sin, dtype)


def sin(x: Tensor, dtype: Any) -> Tile:
    return activated(_within_half_turn(x), op.sin, dtype)


def cos(x: Tensor, dtype: Any) -> Tile:
    return _cosine(_within_half_turn(x), dtype)


def tan(x: Tensor, dtype: Any) -> Tile:
    angle = _within_half_turn(x)
    secant = reciprocal(_cosine(angle, dtypes.float32), dtypes.float32)
    return with_tile(activated(angle, op.sin), op.multiply, secant, dtype)
