"""Reductions over a tile's free dimensions, and over the points of a launch grid."""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from workbench.core.values import dtypes
from workbench.emulator.frontends.legacy.grid import flushed_program, reduce_over_points
from workbench.emulator.frontends.legacy.isa.arithmetic import free_axes, tensor_reduce
from workbench.emulator.frontends.legacy.isa.movement import tensor_copy
from workbench.emulator.frontends.legacy.language.elementwise import by_recipe, combine
from workbench.emulator.frontends.legacy.tensors.indices import Mask, boxes_of, spelt_out
from workbench.emulator.frontends.legacy.tensors.operands import alike, operator_of, tile_of
from workbench.emulator.frontends.legacy.tensors.results import defaulting_to
from workbench.emulator.frontends.legacy.tensors.view import Memory, View
from workbench.emulator.frontends.nki.language import reductions as current
from workbench.emulator.machine.cores import stop

__all__ = ["all", "all_reduce", "max", "mean", "min", "prod", "rms_norm", "softmax", "sum", "var"]

_FLOAT32 = dtypes.float32


def _reduction(name: str, operator: Any) -> Callable[..., View]:
    def function(
        x: Any, axis: Any, *, dtype: Any = None, mask: Any = None, keepdims: bool = False
    ) -> View:
        """Reduce free dimensions of a tile."""
        return tensor_reduce(operator, x, axis, dtype=dtype, mask=mask, keepdims=keepdims)

    function.__name__ = function.__qualname__ = name
    return function


sum = _reduction("sum", np.add)
prod = _reduction("prod", np.multiply)
max = _reduction("max", np.maximum)
min = _reduction("min", np.minimum)


def all(x: Any, axis: Any, *, dtype: Any = bool, mask: Any = None) -> View:
    """Whether no value along the axes is 0."""
    return min(combine("not_equal", x, 0, mask=mask), axis, dtype=dtype, mask=mask)


def mean(x: Any, axis: Any, *, dtype: Any = None, mask: Any = None, keepdims: bool = False) -> View:
    """The mean over free dimensions, of the elements that a mask leaves."""
    x = tile_of(x, "x")
    axes = free_axes(x, axis)
    boxes = boxes_of(mask, x.shape, axes)
    counts = {math.prod(len(spelt_out(box, x.shape)[a]) for a in axes) for box in boxes}
    if len(counts) > 1:
        stop("not-emulated", "this mask leaves rows of different lengths to average")
    total = sum(x, axis, dtype=_FLOAT32, mask=mask, keepdims=keepdims)
    scaled = combine(
        "multiply", total, 1 / builtins.max(counts, default=1), dtype, _kept(mask, axes)
    )
    natural = _FLOAT32 if x._dtype.is_integer else x._dtype
    return scaled if dtype is not None else defaulting_to(natural, scaled)


def _kept(mask: Any, axes: list[int]) -> Any:
    """What a mask says of a reduction's result: here, only of the axes before the reduced ones."""
    if not isinstance(mask, Mask):
        return mask
    return Mask(tuple(test for test in mask.tests if not any(test[0].steps[axes[0] :])))


def var(x: Any, axis: Any, *, dtype: Any = None, mask: Any = None, keepdims: bool = False) -> View:
    """The variance over free dimensions."""
    x = tile_of(x, "x")
    center = mean(x, axis, dtype=_FLOAT32, mask=mask, keepdims=True)
    deviations = combine("subtract", x, center, _FLOAT32, mask)
    squares = combine("multiply", deviations, deviations, mask=mask)
    result = mean(squares, axis, dtype=dtype, mask=mask, keepdims=keepdims)
    return result if dtype is not None or x._dtype.is_integer else defaulting_to(x._dtype, result)


def softmax(
    x: Any, axis: Any, *, dtype: Any = None, compute_dtype: Any = None, mask: Any = None
) -> View:
    """`exp(x) / sum(exp(x))` over the last dimensions."""
    x = tile_of(x, "x")
    axes = free_axes(x, axis)
    asked = compute_dtype if dtype is None else dtype
    return by_recipe(lambda tile: current.softmax(tile, axes, _FLOAT32), x, asked, mask, axes)


def rms_norm(
    x: Any,
    w: Any,
    axis: Any,
    n: int,
    epsilon: float = 1e-06,
    *,
    dtype: Any = None,
    compute_dtype: Any = None,
    mask: Any = None,
) -> View:
    """`x / sqrt(sum(x^2) / n + epsilon) * w`."""
    x, w = alike(tile_of(x, "x"), tile_of(w, "w"), across_partitions=True)
    axes = free_axes(x, axis)

    def recipe(tile: Any, weights: Any) -> Any:
        return current.rms_norm(tile, weights, axes, n, epsilon, _FLOAT32)

    return by_recipe(recipe, x, compute_dtype if dtype is None else dtype, mask, axes, w)


def all_reduce(x: Any, op: Any, program_axes: Any, *, dtype: Any = None, mask: Any = None) -> View:
    """Reduce a tile over the points of the launch grid that differ only along `program_axes`."""
    x = tile_of(x, "x")
    program = flushed_program()
    total = reduce_over_points(program, x._read(), operator_of(op), program_axes)
    return tensor_copy(View._over(Memory.holding(program.launch, total)), dtype=dtype, mask=mask)
