"""Elementwise functions. Each also names an operator or an activation for `nisa`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from workbench.core.values import dtypes
from workbench.core.values.dtypes import DType
from workbench.emulator.frontends.legacy.isa import arithmetic
from workbench.emulator.frontends.legacy.isa.movement import memset, tensor_copy
from workbench.emulator.frontends.legacy.isa.table import hold_row
from workbench.emulator.frontends.legacy.tensors.indices import Box
from workbench.emulator.frontends.legacy.tensors.operands import (
    alike,
    column_of,
    dtype_of,
    tile_of,
    tile_or_number,
)
from workbench.emulator.frontends.legacy.tensors.results import compute, defaulting_to
from workbench.emulator.frontends.legacy.tensors.view import View
from workbench.emulator.frontends.nki import lowering
from workbench.emulator.frontends.nki.lowering import in_dtype, is_number, nisa, op, with_scalar
from workbench.emulator.machine.cores import report, stop
from workbench.emulator.machine.memory import Tensor as Tile
from workbench.emulator.numerics.operators import COMPARISONS, LOGICAL

_ARITHMETIC = (
    *("bitwise_and", "bitwise_or", "bitwise_xor", "left_shift", "right_shift"),
    *("add", "subtract", "multiply", "divide", "power", "mod", "fmod", "maximum", "minimum"),
)
_TESTS = COMPARISONS + LOGICAL
_ACTIVATIONS = (
    *("abs", "square", "sign", "sqrt", "rsqrt", "exp", "log", "arctan", "tanh", "erf", "erf_dx"),
    *("relu", "sigmoid", "silu", "silu_dx", "softplus", "mish"),
    *("gelu", "gelu_dx", "gelu_apprx_tanh", "gelu_apprx_sigmoid"),
)
_ROUNDINGS = ("floor", "ceil", "trunc")
_COMPOSITES = (*_ROUNDINGS, "sin", "cos", "tan")


def combine(
    name: str, x: Any, y: Any, dtype: Any = None, mask: Any = None, across_partitions: bool = True
) -> View:
    """A number or a (P, 1) tile makes a `tensor_scalar`; two whole tiles a `tensor_tensor`."""
    x, y = tile_or_number(x, "x"), tile_or_number(y, "y")
    natural = dtypes.bool_ if name in _TESTS else dtype_of(x, y)
    if name == "divide":
        natural = dtypes.float32 if natural.is_integer else natural
        if not is_number(y):
            name, y = "multiply", reciprocal(y, dtype=dtypes.float32, mask=mask)
    operator = np.floor_divide if name == "floor_divide" else getattr(op, name)
    is_bitvec = arithmetic.is_bitvec(operator)
    if is_number(x) and is_number(y):
        x = memset((1, 1), x, dtype_of(x))
    elif name == "power" and (is_number(x) or is_number(y)):
        shape = (y if is_number(x) else x).shape
        x, y = (memset(shape, v, dtype_of(v)) if is_number(v) else v for v in (x, y))
    if is_bitvec and dtype is None and (is_number(x) or is_number(y)):
        own = (y if is_number(x) else x)._dtype
        dtype = natural if natural.is_integer else own
    for data, other, reverse in ((x, y, False), (y, x, True)):
        if name != "power" and _is_scalar_operand(other, data):
            operand = column_of(other, "x" if reverse else "y", data, across_partitions)
            result = arithmetic.tensor_scalar(
                data, operator, operand, reverse, dtype=dtype, mask=mask
            )
            break
    else:
        if across_partitions and x.shape[0] != y.shape[0]:
            x, y = alike(x, y, across_partitions=True)
        result = arithmetic.tensor_tensor(x, y, operator, dtype=dtype, mask=mask)
    return result if dtype is not None or is_bitvec else defaulting_to(natural, result)


def _is_scalar_operand(operand: Any, data: Any) -> bool:
    """A column of integers is not: `tensor_scalar` would take it through float32."""
    if is_number(operand) or is_number(data):
        return is_number(operand)
    is_column = operand.size == operand.shape[0] and operand.shape[0] in (1, data.shape[0])
    are_integers = operand._dtype.is_integer and data._dtype.is_integer
    return bool(is_column and operand.size < data.size and not are_integers)


def _binary(name: str) -> Callable[..., View]:
    def function(x: Any, y: Any, dtype: Any = None, mask: Any = None) -> View:
        """Elementwise, with NumPy's broadcasting. Either operand may be a number."""
        return combine(name, x, y, dtype, mask)

    return function


def _activation(name: str) -> Callable[..., View]:
    def function(x: Any, *, dtype: Any = None, mask: Any = None) -> View:
        """Elementwise, on the Scalar engine."""
        return arithmetic.activation(getattr(op, name), x, dtype=dtype, mask=mask)

    return function


def by_recipe(
    recipe: Callable[..., Tile],
    x: View,
    dtype: Any,
    mask: Any,
    along: Sequence[int] = (),
    *others: View,
) -> View:
    """Hold a function of the current `nl` that takes several instructions, in float32."""

    def emit(dst: Tile, box: Box) -> None:
        nisa.tensor_copy(dst, recipe(*(view._read(box) for view in (x, *others))))

    return compute(emit, x.shape, x._dtype, dtype, mask, along=along)


def _composite(name: str) -> Callable[..., View]:
    def function(x: Any, *, dtype: Any = None, mask: Any = None) -> View:
        """Elementwise, in several instructions."""
        recipe, x = getattr(lowering, name), tile_of(x, "x")
        if name in _ROUNDINGS and x._dtype.is_integer:
            return tensor_copy(x, dtype=dtype, mask=mask)
        return by_recipe(lambda tile: recipe(tile, dtypes.float32), x, dtype, mask)

    return function


def negative(x: Any, *, dtype: Any = None, mask: Any = None) -> View:
    return arithmetic.tensor_scalar(x, op.multiply, -1.0, dtype=dtype, mask=mask)


def reciprocal(x: Any, *, dtype: Any = None, mask: Any = None) -> View:
    return hold_row("reciprocal", mask, dtype, data=x)


def logical_not(x: Any, *, dtype: Any = None, mask: Any = None) -> View:
    return combine("equal", x, 0, dtype, mask)


def invert(x: Any, *, dtype: Any = None, mask: Any = None) -> View:
    """Flip every bit of an integer, or negate a bool."""
    x = tile_of(x, "x")
    if x._dtype is dtypes.bool_:
        report("legacy-inverted-bool", "nl.invert is given a tile of bool")
        return logical_not(x, dtype=dtype, mask=mask)
    return arithmetic.tensor_scalar(x, op.invert, 0, dtype=dtype, mask=mask)


def dropout(x: Any, rate: Any, *, dtype: Any = None, mask: Any = None) -> View:
    """`x` with each element zeroed with probability `rate`. The rest are not scaled."""
    return arithmetic.dropout(x, rate, dtype=dtype, mask=mask)


def where(condition: Any, x: Any, y: Any, *, dtype: Any = None, mask: Any = None) -> View:
    """`x` where `condition` is not 0, and `y` elsewhere."""
    x, y = tile_or_number(x, "x"), tile_or_number(y, "y")
    tiles = [value for value in (x, y) if isinstance(value, View)]
    chosen, *whole = alike(tile_of(condition, "condition"), *tiles, across_partitions=True)
    x, y = (whole.pop(0) if isinstance(value, View) else value for value in (x, y))

    def emit(dst: Tile, box: Box) -> None:
        flags = chosen._read(box)
        if flags.dtype not in dtypes.PREDICATES or flags._space == "psum":
            flags = with_scalar(flags, op.not_equal, 0.0, dtype=dtypes.uint8)
        value = in_dtype(x._read(box), dst.dtype) if isinstance(x, View) else x
        # Writing `y` first must not destroy what is read next.
        in_use = any(getattr(tile, "_storage", None) is dst._storage for tile in (flags, value))
        result = lowering.like(dst) if in_use else dst
        lowering.assign(result, y._read(box) if isinstance(y, View) else y)
        nisa.tensor_copy_predicated(result, value, flags)
        if in_use:
            nisa.tensor_copy(dst, result)

    natural = dtype_of(*(tiles or (x, y)))
    if natural.is_integer and not all(_holds(natural, v) for v in (x, y) if is_number(v)):
        natural = dtype_of(x, y)
    if dtype is None and not natural.is_integer and all(dtype_of(v).is_integer for v in (x, y)):
        stop("not-emulated", "no integer type holds both sides of this nl.where: pass dtype")
    return compute(emit, chosen.shape, natural, dtype, mask)


def _holds(dtype: DType, number: Any) -> bool:
    return bool(float(number).is_integer() and dtype.low <= number <= dtype.high)


def _define(make: Callable[[str], Callable[..., View]], names: tuple[str, ...]) -> None:
    for name in names:
        function = globals()[name] = make(name)
        function.__name__ = function.__qualname__ = name


_define(_binary, _ARITHMETIC + _TESTS)
_define(_activation, _ACTIVATIONS)
_define(_composite, _COMPOSITES)

__all__ = ["dropout", "invert", "logical_not", "negative", "reciprocal", "where"]
__all__ += [*_ARITHMETIC, *_TESTS, *_ACTIVATIONS, *_COMPOSITES]
