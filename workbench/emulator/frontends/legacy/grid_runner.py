"""Runs a core's points of the launch grid in turn. They wait for each other only to reduce."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from greenlet import getcurrent, greenlet

from workbench.core.findings import Stack
from workbench.emulator.frontends.legacy import rules
from workbench.emulator.frontends.legacy.grid import cores_of, sizes_of
from workbench.emulator.frontends.legacy.kernel_state import (
    STATE_KEY,
    CoreLaunch,
    ParallelLoop,
    Program,
)
from workbench.emulator.frontends.nki.lowering import converted, like, nisa
from workbench.emulator.machine.cores import user_stack
from workbench.emulator.machine.memory import Tensor as Tile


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
        rules.invalid(f"the launch grid {sizes_of(program.launch.grid)} has no axes {axes}")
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
        cores = cores_of(reduced) if core.options.lnc > 1 else 1
        if len(points) * cores != math.prod(sizes_of(reduced)):
            rules.invalid("some points of the launch grid do not reach this nl.all_reduce")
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
