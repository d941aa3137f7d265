"""`neuronxcc.nki` as the machine sees it."""

from __future__ import annotations

import inspect
import math
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from workbench.core.findings import Finding, Stack
from workbench.core.rules import RULES
from workbench.core.trace import ON_CHIP, Buffer, Trace
from workbench.core.values.dtypes import DType
from workbench.core.values.nested import leaves, map_leaves
from workbench.emulator.frontends.legacy.grid import (
    CoreLaunch,
    flushed_program,
    points_on,
    run_points,
    sizes_of,
    split_grid,
)
from workbench.emulator.frontends.legacy.tensor import Tensor
from workbench.emulator.frontends.legacy.tensors.view import Memory, View, numpy_dtype
from workbench.emulator.frontends.nki.tensor import NkiTensor
from workbench.emulator.machine.cores import FrontEnd, current_core
from workbench.emulator.machine.memory import Tensor as Tile


class LegacyFrontEnd(FrontEnd):
    tensor_type = NkiTensor  # of the tiles behind a kernel's own tensors
    follows_numpy = True

    def call(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        core, (plain, grid) = current_core(), split_grid(function)
        if (points := math.prod(sizes_of(grid))) > core.machine.max_steps:
            core.machine.stop_at_limit(f"the launch grid has {points:,} points")
        launch = CoreLaunch(core, grid, Tensor)
        own_args, own_kwargs = map_leaves(partial(_to_kernel, launch), (list(args), dict(kwargs)))

        def body() -> Any:
            result = plain(*own_args, **own_kwargs)
            flushed_program()
            return map_leaves(_to_machine, result)

        try:
            result = run_points(launch, points_on(grid, core.index, core.settings.lnc), body)
        finally:
            launch.shared_hbm.clear()  # those tensors refer to the launch, and would outlive it
        trace = core.machine.trace
        if launch.placements:
            for (rule, stack), problem in launch.if_placing.items():
                trace.notes += RULES[rule].broken(trace, problem, stack)
        if core.index == 0:
            arguments = inspect.signature(function).bind(*args, **kwargs).arguments
            trace.notes += _check_results(trace, function, arguments, result)
        return result


def _to_kernel(launch: CoreLaunch, value: Any, name: str) -> Any:
    if isinstance(value, Tile):
        return Tensor._over(Memory.holding(launch, value))
    return numpy_dtype(value) if isinstance(value, DType) else value


def _to_machine(value: Any, name: str) -> Any:
    if not isinstance(value, View):
        return value
    return (value._as_tile() if value._on_chip else value)._read()


def _check_results(
    trace: Trace, function: Callable[..., Any], arguments: Mapping[str, Any], result: Any
) -> list[Finding]:
    """A kernel either returns its outputs, or, in the oldest style, only writes to arguments."""
    returned = [leaf._region.buffer for _, leaf in leaves(result) if isinstance(leaf, Tile)]
    written = [
        (name, leaf._region.buffer)
        for name, value in arguments.items()
        for _, leaf in leaves(value)
        if isinstance(leaf, Tile) and leaf._storage.written
    ]
    found: list[Finding] = []
    if not returned and not written:
        found += RULES["legacy-no-output"].broken(
            trace, "it has no output", [(trace.file, trace.line)]
        )
    for buffer in returned:
        if buffer.space in ON_CHIP:
            problem = f"the kernel returns this tensor, which is in {buffer.space}"
            found += RULES["legacy-output-on-chip"].broken(trace, problem, buffer.stack)
    parameters = inspect.signature(function).parameters
    for name, buffer in written:
        # An annotation may be a class, or the text of one.
        if re.search(r"\bmutable(_tensor)?\b", str(parameters[name].annotation)):
            rule, is_broken = "legacy-mutable-not-returned", buffer not in returned
        else:
            rule, is_broken = "legacy-immutable-argument", bool(returned)
        if is_broken:
            problem = f"this writes to argument {name}"
            found += RULES[rule].broken(trace, problem, _first_write(trace, buffer))
    return found


def _first_write(trace: Trace, buffer: Buffer) -> Stack:
    return next(i.stack for i in trace if any(region.buffer is buffer for region in i.writes))
