"""Launch grids, as in `kernel[4, 2]`: their points, and the state of a kernel at each."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from greenlet import getcurrent, greenlet

from workbench.core.arguments import integer
from workbench.core.findings import Stack
from workbench.emulator.frontends.nki.lowering import converted, like, nisa
from workbench.emulator.machine.cores import OPERAND, Core, current_core, report, stop, user_stack
from workbench.emulator.machine.memory import Tensor as Tile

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
        report("legacy-nested-grid", f"this call has the grid {list(sizes_of(grid))}")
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


STATE_KEY = "legacy_launch"


class Held(Protocol):
    def take(self, dst: Any, value: Any, adds: bool = False, is_ours: bool = False) -> bool: ...

    def issue(self, program: Program) -> None: ...


@dataclass(slots=True, eq=False)
class ParallelLoop:
    """An `affine_range` or a launch grid. Times are ticks of `CoreLaunch.clock`."""

    what: str
    started: int
    iteration_started: int


@dataclass(eq=False)
class CoreLaunch:
    """What the points that run on one core share."""

    core: Core
    grid: Grid
    tensor_type: Any
    program: Program = field(init=False)  # the point that is running
    clock: Iterator[int] = field(default_factory=itertools.count)
    shared_hbm: list[Any] = field(default_factory=list)  # in the order of their creation
    constants: dict[Any, bytes] = field(default_factory=dict)  # of those that are constants
    subscripts: dict[Any, Any] = field(default_factory=dict)  # their shapes, by their forms
    placements: dict[tuple[int, Stack], Any] = field(default_factory=dict)
    # Faults only in a kernel that places its tensors, which may show later.
    if_placing: dict[tuple[str, Stack], str] = field(default_factory=dict)


@dataclass(eq=False, slots=True)
class Program:
    launch: CoreLaunch
    point: tuple[int, ...]
    loops: list[ParallelLoop]
    now: int
    held: Held | None = None  # the last call, which waits to learn where its result goes
    reducing: Any = None  # the memory that the running instruction accumulates into
    writing: Any = None  # the view that an operation of several instructions is writing
    before_writing: dict[Any, Any] = field(default_factory=dict)  # copies of its blocks
    loop_totals: dict[Stack, Any] = field(default_factory=dict)  # by the call of `nl.loop_reduce`
    shared_hbm_count: int = 0
    placed: int = 0  # the tensors placed so far, counting those in a loop only once
    ignores_placement: bool = False

    def flush(self) -> None:
        """Issue the held call. Whatever touches a tile does this first."""
        held, self.held = self.held, None
        if held is not None:
            core = self.launch.core
            try:
                held.issue(self)
            finally:
                core.pinned_stack = self.reducing = None

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """For an operation that is issued in the middle of another."""
        outer = self.reducing, self.writing, self.before_writing
        self.reducing, self.writing, self.before_writing = None, None, {}
        yield
        self.reducing, self.writing, self.before_writing = outer

    def tick(self) -> int:
        self.flush()
        self.now = next(self.launch.clock)
        return self.now

    def earlier_iteration(self, then: int) -> ParallelLoop | None:
        """The open loop in an earlier iteration of which that time fell."""
        for loop in self.loops:
            if loop.started <= then < loop.iteration_started:
                return loop
        return None

    def if_placing(self, rule: str, problem: str) -> None:
        self.launch.if_placing[rule, user_stack()] = problem


def current_program() -> Program:
    launch: CoreLaunch | None = current_core().state.get(STATE_KEY)
    if launch is None:
        problem = "this call is of neuronxcc.nki, the legacy API, in a kernel written for nki"
        stop(OPERAND, f"{problem}. Use one API in a kernel: see `workbench port`")
    return launch.program


def flushed_program() -> Program:
    program = current_program()
    program.flush()
    return program


class ProgramId(int):
    """It remembers its axis, since AWS's kernels pass it to `nl.all_reduce` to name that axis."""

    axis: int


class _Share(NamedTuple):
    """What one point brings to `nl.all_reduce`."""

    tile: Tile
    operator: Any
    axes: list[int]
    stack: Stack


def run_points(
    launch: CoreLaunch, points: Iterable[tuple[int, ...]], body: Callable[[], Any]
) -> Any:
    """Returns the first point's result."""
    core, results = launch.core, {}
    waiting: dict[Program, tuple[greenlet, _Share]] = {}
    core.state[STATE_KEY] = launch
    started = next(launch.clock)

    def resume(program: Program, task: greenlet, *sent: Any) -> None:
        launch.program = program
        share = task.switch(*sent)
        if not task.dead:
            waiting[program] = task, share
        elif not any(program.point):
            results[0] = share

    try:
        for point in points:
            core.machine.step()
            now = next(launch.clock)
            loops = [ParallelLoop("point of the launch grid", started, now)] if launch.grid else []
            task = greenlet(body)
            task.gr_context = getcurrent().gr_context
            resume(Program(launch, point, loops, now), task)
        while waiting:
            shares = {program.point: share for program, (_, share) in waiting.items()}
            totals = _reduce(launch, shares)
            for program in list(waiting):
                resume(program, waiting.pop(program)[0], totals[program.point])
    finally:
        for task, _ in waiting.values():
            task.throw()
    return results.get(0)


def reduce_over_points(program: Program, tile: Tile, operator: Any, named: Any) -> Tile:
    """`named` is an axis, or a program's id along one, or several of those."""
    listed = named if isinstance(named, Iterable) else [named]
    axes = [one.axis if isinstance(one, ProgramId) else int(one) for one in listed]
    rank = len(program.launch.grid)
    if not all(0 <= axis < max(rank, 1) for axis in axes):
        stop(OPERAND, f"the launch grid {sizes_of(program.launch.grid)} has no axes {axes}")
    parent: Any = getcurrent().parent
    total: Tile = parent.switch(_Share(tile, operator, axes if rank else [], user_stack()))
    return total


def _reduce(
    launch: CoreLaunch, shares: dict[tuple[int, ...], _Share]
) -> dict[tuple[int, ...], Tile]:
    """Each point's total: summed on this core, then exchanged if `nl.nc` lies along the axes."""
    core = launch.core
    groups: dict[Any, list[tuple[int, ...]]] = defaultdict(list)
    for point, share in shares.items():
        kept = tuple(at for axis, at in enumerate(point) if axis not in share.axes)
        groups[share.stack, kept].append(point)
    totals: dict[Any, Tile] = {}
    for points in groups.values():
        first = shares[points[0]]
        core.pinned_stack = first.stack
        reduced = tuple(launch.grid[axis] for axis in first.axes)
        cores = cores_of(reduced) if core.settings.lnc > 1 else 1
        if len(points) * cores != math.prod(sizes_of(reduced)):
            stop(OPERAND, "some points of the launch grid do not reach this nl.all_reduce")
        total = converted(first.tile, None)
        for point in points[1:]:
            nisa.tensor_tensor(total, total, shares[point].tile, first.operator)
        if cores > 1:
            theirs, other = like(total), 1 - core.index
            nisa.sendrecv(total, theirs, other, other, 0)
            nisa.tensor_tensor(total, total, theirs, first.operator)
        totals.update((point, total) for point in points)
    core.pinned_stack = None
    return totals
