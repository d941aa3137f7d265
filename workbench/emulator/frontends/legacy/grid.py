"""Launch grids: `kernel[4, 2]`, with `nl.nc` for the factor that is spread over two cores."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from workbench.core.arguments import integer
from workbench.emulator.frontends.legacy import rules
from workbench.emulator.machine.cores import report

Factor = tuple[int, bool]  # a size, and whether it is spread over cores
Grid = tuple[tuple[Factor, ...], ...]  # each axis's factors, the major one first

_MOST_CORES = 2


@dataclass(frozen=True)
class GridAxis:
    factors: tuple[Factor, ...]

    def __mul__(self, other: Any) -> GridAxis:
        return spmd_dim(self, other)

    def __rmul__(self, other: Any) -> GridAxis:
        return spmd_dim(other, self)


def nc(cores: int) -> GridAxis:
    """A factor of a launch grid whose points run on different cores."""
    return GridAxis(((integer("the size of nl.nc", cores, 1, _MOST_CORES), True),))


def spmd_dim(*sizes: int | GridAxis) -> GridAxis:
    """An axis of a launch grid that is a product of factors, the major one first."""
    factors: list[Factor] = []
    for size in sizes:
        if isinstance(size, GridAxis):
            factors += size.factors
        else:
            factors.append((integer("a size of a launch grid", size, 1), False))
    return GridAxis(tuple(factors))


def parse_grid(key: Any) -> Grid:
    axes = key if isinstance(key, tuple | list) else (key,)
    grid = tuple(spmd_dim(axis).factors for axis in axes)
    integer("the product of a grid's nl.nc factors", cores_of(grid), 1, _MOST_CORES)
    return grid


def cores_of(grid: Grid) -> int:
    return math.prod(size for axis in grid for size, spread in axis if spread)


def sizes_of(grid: Grid) -> tuple[int, ...]:
    return tuple(math.prod(size for size, _ in axis) for axis in grid)


def points_on(grid: Grid, core: int, cores: int) -> Iterator[tuple[int, ...]]:
    """A core's points, in order. Without `nl.nc`, or without a second core, the first has all."""
    shared_out = cores_of(grid) == cores
    if core and not shared_out:
        return
    axes = []
    for factors in grid:
        values = [0]
        for size, spread in factors:
            digits = [core] if spread and size > 1 and shared_out else range(size)
            values = [value * size + digit for value in values for digit in digits]
        axes.append(values)
    yield from itertools.product(*axes)


def with_grid(function: Callable[..., Any], grid: Grid) -> Callable[..., Any]:
    """`function`, carrying its grid to wherever it is launched."""

    @functools.wraps(function)
    def gridded(*args: Any, **kwargs: Any) -> Any:
        # A launch calls `function` itself, so this call is another kernel's.
        report(rules.NESTED_GRID, f"this call has the grid {list(sizes_of(grid))}")
        return function(*args, **kwargs)

    gridded.launch_grid = function, grid  # type: ignore[attr-defined]
    return gridded


def split_grid(function: Callable[..., Any]) -> tuple[Callable[..., Any], Grid]:
    """The function that `with_grid` was given, and the grid, which is empty if there is none."""
    launch: tuple[Callable[..., Any], Grid] | None = getattr(function, "launch_grid", None)
    # A decorator around the wrapper has copied its attributes.
    if launch is None or getattr(function, "__wrapped__", None) is not launch[0]:
        return function, ()
    return launch
