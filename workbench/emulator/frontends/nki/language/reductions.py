"""Reductions over a tile's last dimensions, and the functions built on them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from workbench.core.platform import capabilities
from workbench.core.values import dtypes
from workbench.emulator.frontends.nki import lowering
from workbench.emulator.frontends.nki.language import elementwise
from workbench.emulator.frontends.nki.lowering import (
    activated,
    broadcast,
    converted,
    expect_tile,
    is_number,
    new_tile,
    nisa,
    op,
    with_scalar,
    with_tile,
)
from workbench.emulator.frontends.nki.namespaces import public
from workbench.emulator.frontends.nki.tensor import NkiTensor
from workbench.emulator.machine.cores import OPERAND, current_core, report, require, stop

Axis = int | tuple[int, ...] | list[int]

_FLOAT32 = dtypes.float32
_multiply = vars(elementwise)["multiply"]


def _axes(x: NkiTensor, axis: Any) -> list[int]:
    """The axes in order and counted from the front, or none if one is not an integer."""
    given = axis if isinstance(axis, tuple | list) else [axis]
    whole = [int(a + x.ndim * (a < 0)) for a in given if isinstance(a, int | np.integer)]
    return sorted(whole) if len(whole) == len(given) else []


def _axis_rule(function: str, x: NkiTensor, axis: Any) -> str:
    return (
        f"nl.{function}: axis must be the last free dimensions of {x.shape}, such as "
        f"{x.ndim - 1}, not {axis!r}. Across partitions use nisa.tensor_partition_reduce"
    )


def _first_reduced(function: str, x: NkiTensor, axis: Any) -> int:
    """The first of the axes, which must run on to the last dimension."""
    expect_tile(function, x=x)
    axes = _axes(x, axis)
    first = x.ndim - len(axes)
    if not 0 < first < x.ndim or axes != list(range(first, x.ndim)):
        stop(OPERAND, _axis_rule(function, x, axis))
    return first


def _reduce(x: NkiTensor, operator: Any, first: int, dtype: Any, keepdims: bool) -> NkiTensor:
    if first == 1 and not keepdims and current_core().calling != "nl.all":  # which has no keepdims
        report(
            "reduction-to-one-dimension",
            f"the result has shape {x.shape[:1]}, but a tile needs two sizes",
        )
    ones = x.ndim - first if keepdims else int(first == 1)
    result = new_tile(x.shape[:first] + (1,) * ones, x.dtype if dtype is None else dtype)
    nisa.tensor_reduce(result, operator, x, list(range(first, x.ndim)), keepdims=keepdims)
    return result


def _across_partitions(x: NkiTensor, operator: Any, dtype: Any = _FLOAT32) -> NkiTensor:
    result = new_tile((1, *x.shape[1:]), dtype)
    nisa.tensor_partition_reduce(result, operator, converted(x, _FLOAT32))
    return result


def _average(x: NkiTensor, first: int, dtype: Any, keepdims: bool) -> NkiTensor:
    total = _reduce(x, op.add, first, _FLOAT32, keepdims)
    return with_scalar(total, op.multiply, 1 / math.prod(x.shape[first:]), dtype=dtype or x.dtype)


def _apply(x: NkiTensor, operator: Any, reduced: NkiTensor, dtype: Any = _FLOAT32) -> NkiTensor:
    """`x <operator> reduced`, with `reduced` repeated along the dimensions that it lost."""
    if reduced.size == x.shape[0]:
        return with_scalar(x, operator, reduced, dtype=dtype)
    return with_tile(x, operator, broadcast(reduced, x.shape), dtype)


def _reduction(name: str, operator: Any, crosses: bool = False) -> Callable[..., NkiTensor]:
    """The docs exclude axis 0. One that `crosses` has run on it in AWS's simulator, so goes on."""

    def function(x: NkiTensor, axis: Axis, dtype: Any = None, keepdims: bool = False) -> NkiTensor:
        """Reduce the last dimensions, in float32."""
        expect_tile(name, x=x)
        axes = _axes(x, axis)
        if not crosses or axes not in ([0], list(range(x.ndim))):
            return _reduce(x, operator, _first_reduced(name, x, axis), dtype, keepdims)
        report(OPERAND, _axis_rule(name, x, axis))
        rows = x if axes == [0] else _reduce(x, operator, 1, _FLOAT32, True)
        return _across_partitions(rows, operator, dtype or x.dtype)

    function.__name__ = function.__qualname__ = name
    return public(function)


sum = _reduction("sum", op.add, crosses=True)
prod = _reduction("prod", op.multiply)
max = _reduction("max", op.maximum, crosses=True)
min = _reduction("min", op.minimum)


@public
def all(x: NkiTensor, axis: Axis, dtype: Any = None) -> NkiTensor:
    """1 where no value over the last dimensions is 0, and 0 elsewhere."""
    first = _first_reduced("all", x, axis)
    return _reduce(with_scalar(x, op.not_equal, 0.0), op.minimum, first, dtype or x.dtype, False)


@public
def mean(x: NkiTensor, axis: Axis, dtype: Any = None, keepdims: bool = False) -> NkiTensor:
    """The mean over the last dimensions or, from NKI 0.7, across partitions."""
    if axis not in (0, (0,), [0]):
        return _average(x, _first_reduced("mean", x, axis), dtype, keepdims)
    expect_tile("mean", x=x)
    require(
        capabilities.PARTITION_MEAN, "nl.mean across partitions", "nisa.tensor_partition_reduce"
    )
    total = _across_partitions(x, op.add)
    return with_scalar(total, op.multiply, 1 / x.shape[0], dtype=dtype or x.dtype)


@public
def var(x: NkiTensor, axis: Axis, dtype: Any = None, keepdims: bool = False) -> NkiTensor:
    """The variance over the last dimensions, which are kept whatever `keepdims` says."""
    first = _first_reduced("var", x, axis)
    deviations = _apply(x, op.subtract, _average(x, first, _FLOAT32, True))
    return _average(activated(deviations, op.square), first, dtype or x.dtype, True)


@public
def softmax(x: NkiTensor, axis: Axis = -1, dtype: Any = None) -> NkiTensor:
    """`exp(x) / sum(exp(x))` over the last dimensions, with the maximum taken out first."""
    first = _first_reduced("softmax", x, axis)
    shifted = _apply(x, op.subtract, _reduce(x, op.maximum, first, _FLOAT32, True))
    weights = activated(shifted, op.exp)
    scale = lowering.reciprocal(_reduce(weights, op.add, first, _FLOAT32, True), _FLOAT32)
    return _apply(weights, op.multiply, scale, dtype or x.dtype)


@public
def rms_norm(
    x: NkiTensor,
    w: NkiTensor,
    axis: Axis,
    n: int,
    epsilon: float = 1e-06,
    dtype: Any = None,
    compute_dtype: Any = None,
) -> NkiTensor:
    """`x / sqrt(sum(x^2) / n + epsilon) * w`."""
    if not is_number(n) or n <= 0:
        stop(OPERAND, f"nl.rms_norm: n counts the values in each mean, and is {n!r}")
    first, inner = _first_reduced("rms_norm", x, axis), compute_dtype or _FLOAT32
    total = _reduce(activated(x, op.square, inner), op.add, first, _FLOAT32, True)
    scale = activated(with_scalar(total, op.multiply, 1 / n, op.add, float(epsilon)), op.rsqrt)
    return _multiply(_apply(x, op.multiply, scale, inner), w, dtype or x.dtype)
