"""The state of a legacy kernel at one point of its launch grid."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

from workbench.core.findings import Stack
from workbench.core.rules import Rule
from workbench.emulator.frontends.legacy import rules
from workbench.emulator.frontends.legacy.grid import Grid
from workbench.emulator.machine.cores import Core, current_core, user_stack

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
    if_placing: dict[tuple[Rule, Stack], str] = field(default_factory=dict)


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

    def if_placing(self, rule: Rule, problem: str) -> None:
        self.launch.if_placing[rule, user_stack()] = problem


def current_program() -> Program:
    launch: CoreLaunch | None = current_core().state.get(STATE_KEY)
    if launch is None:
        problem = "this call is of neuronxcc.nki, the legacy API, in a kernel written for nki"
        rules.invalid(f"{problem}. Use one API in a kernel: see `workbench port`")
    return launch.program


def flushed_program() -> Program:
    program = current_program()
    program.flush()
    return program
