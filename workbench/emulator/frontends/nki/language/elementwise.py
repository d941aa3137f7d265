"""Elementwise functions. Each also names an operator or an activation for `nki.isa`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from workbench.core.platform import capabilities
from workbench.core.values import dtypes
from workbench.emulator.frontends.nki import lowering
from workbench.emulator.frontends.nki.language.creation import full
from workbench.emulator.frontends.nki.lowering import (
    activated,
    broadcast_together,
    converted,
    expect_tile,
    is_number,
    like,
    nisa,
    op,
    with_scalar,
    with_tile,
)
from workbench.emulator.frontends.nki.namespaces import public
from workbench.emulator.frontends.nki.tensor import NkiTensor
from workbench.emulator.machine.cores import has, report

_BINARY = (
    *("bitwise_and", "bitwise_or", "bitwise_xor", "left_shift", "right_shift"),
    *("add", "subtract", "multiply", "divide", "power", "mod", "fmod"),
    *("maximum", "minimum", "abs_max", "abs_min"),
    *("equal", "not_equal", "less", "less_equal", "greater", "greater_equal"),
    *("logical_and", "logical_or", "logical_xor"),
)
_ACTIVATIONS = (
    *("abs", "square", "sign", "sqrt", "exp", "log", "arctan", "tanh", "erf", "erf_dx"),
    *("relu", "sigmoid", "silu", "silu_dx", "softplus", "mish"),
    *("gelu", "gelu_dx", "gelu_apprx_tanh", "gelu_apprx_sigmoid", "gelu_apprx_sigmoid_dx"),
)
average, bypass, prelu = op.average, op.bypass, op.prelu

__all__ = ["average", "bypass", "prelu"]


def _is_column(value: Any) -> bool:
    return isinstance(value, NkiTensor) and value.size == value.shape[0]


def _in_psum(x: NkiTensor) -> bool:
    return x._space == "psum" or x._storage.follows_psum


def _rsqrt(x: NkiTensor, dtype: Any) -> NkiTensor:
    if not has(capabilities.GPSIMD_RSQRT):
        return activated(x, op.rsqrt, dtype)
    result = like(x, dtype)
    nisa.tensor_scalar(result, x, op.rsqrt, 0.0, engine=nisa.engine.gpsimd)
    return result


_UNARY: dict[str, Callable[[NkiTensor, Any], NkiTensor]] = {
    "log1p": lambda x, dtype: activated(x, op.log1p, dtype, engine=nisa.engine.gpsimd),
    "rsqrt": _rsqrt,
    "invert": lambda x, dtype: with_scalar(x, op.invert, 0, dtype=dtype),
    "negative": lambda x, dtype: with_scalar(x, op.multiply, -1.0, dtype=dtype),
    "logical_not": lowering.logical_not,
    "reciprocal": lowering.reciprocal,
    "floor": lowering.floor,
    "ceil": lowering.ceil,
    "trunc": lowering.trunc,
    "sin": lowering.sin,
    "cos": lowering.cos,
    "tan": lowering.tan,
}


def _binary(name: str) -> Callable[..., NkiTensor]:
    """A constant or a (P, 1) tile makes a `tensor_scalar`; two whole tiles a `tensor_tensor`."""

    def function(x: Any, y: Any, dtype: Any = None) -> NkiTensor:
        """Elementwise, as in NumPy. One operand may be a constant or a (P, 1) tile."""
        reverse = is_number(x) or (_is_column(x) and not _is_column(y) and not is_number(y))
        data, other = (y, x) if reverse else (x, y)
        expect_tile(name, **{"y" if reverse else "x": data})
        if not is_number(other):
            expect_tile(name, y=other)
        dtype = data.dtype if dtype is None else dtype
        if is_number(other) or (name != "power" and other.size == other.shape[0] == data.shape[0]):
            result = like(data, dtype)
            nisa.tensor_scalar(result, data, getattr(op, name), other, reverse)
        else:
            if _in_psum(x) and _in_psum(y):
                report("nl-inputs-in-psum", f"nl.{name}: x and y are both in PSUM (NCC_IBVF027)")
            x, y = broadcast_together(name, x=x, y=y)
            result = with_tile(x, getattr(op, name), y, dtype)
        result._storage.follows_psum = _in_psum(data)
        return result

    return function


def _unary(name: str) -> Callable[..., NkiTensor]:
    def function(x: NkiTensor, dtype: Any = None) -> NkiTensor:
        """Elementwise. The result is a new tile in SBUF, of `dtype` or else that of `x`."""
        expect_tile(name, x=x)
        dtype = x.dtype if dtype is None else dtype
        result = (
            _UNARY[name](x, dtype) if name in _UNARY else activated(x, getattr(op, name), dtype)
        )
        result._storage.follows_psum = _in_psum(x)
        return result

    return function


def _define(make: Callable[[str], Callable[..., Any]], names: tuple[str, ...]) -> None:
    for name in names:
        function = make(name)
        function.__name__ = function.__qualname__ = name
        globals()[name] = public(function)


@public
def where(condition: NkiTensor, x: Any, y: Any, dtype: Any = None) -> NkiTensor:
    """`x` where `condition` is not 0, and `y` elsewhere."""
    tiles = {label: v for label, v in (("x", x), ("y", y)) if not is_number(v)}
    expect_tile("where", condition=condition, **tiles)
    condition, *whole = broadcast_together("where", condition=condition, **tiles)
    tiles = dict(zip(tiles, whole, strict=True))
    x, y = tiles.get("x", x), tiles.get("y", y)
    if dtype is None:
        if is_number(x):
            report(
                "where-without-dtype", f"nl.where takes its dtype from x, which is the number {x}"
            )
        dtype = next((tile.dtype for tile in tiles.values()), dtypes.float32)
    result = full(condition.shape, y, dtype) if is_number(y) else converted(y, dtype)
    x = full(result.shape, x, dtype) if is_number(x) else lowering.in_dtype(x, dtype)
    chosen = with_scalar(condition, op.not_equal, 0.0, dtype=dtypes.uint8)
    nisa.tensor_copy_predicated(dst=result, src=x, predicate=chosen)
    return result


@public
def dropout(x: NkiTensor, rate: float | NkiTensor, dtype: Any = None) -> NkiTensor:
    """`x` with each element zeroed with probability `rate`. The rest are not scaled."""
    expect_tile("dropout", x=x)
    result = like(x)
    nisa.dropout(result, x, rate)
    return lowering.in_dtype(result, dtype)


_define(_binary, _BINARY)
_define(_unary, (*_ACTIVATIONS, *_UNARY))
