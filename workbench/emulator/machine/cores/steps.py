"""What a kernel's Python leaves behind on each core: steps that can be performed without it."""

from __future__ import annotations

import copy
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any

from workbench.core.trace import Buffer


class Step:
    """An instruction, an allocation, a device loop, or something that steers those."""

    __slots__ = ()

    def perform(self, bindings: Bindings) -> None:
        raise NotImplementedError

    def uses(self) -> Iterable[Any]:
        """The buffers and registers that it names."""
        return ()

    def changes(self) -> Iterable[Any]:
        """Those of them that it writes."""
        return ()


class Allocation(Step):
    __slots__ = ()
    buffer: Buffer


class Block(Step):
    """A step that holds others. `kept` are its buffers that the kernel may use after it."""

    body: list[Step]
    kept: Container[Buffer] = ()

    def deciders(self) -> Iterable[Any]:
        """The registers that say how often the body runs."""
        raise NotImplementedError

    def uses(self) -> Iterator[Any]:
        return (thing for step in self.body for thing in step.uses())


def flattened(steps: Iterable[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        if isinstance(step, Block):
            yield from flattened(step.body)


class Bindings:
    """What the buffers, registers and instructions that steps name are in this run of them."""

    def __init__(self, core: Any, is_live: bool = False) -> None:
        self.core = core
        self.storages: dict[Buffer, Any] = {}
        self.positions: dict[Step, int] = {}
        self.computed: Container[Step] | None = None  # in an estimate, those that get values
        # While the kernel's Python is still running, it must see what becomes of its registers.
        self._registers: dict[Any, Any] | None = None if is_live else {}
        self._endings: dict[int, dict[Step, list[Buffer]]] = {}

    def register(self, recorded: Any) -> Any:
        if self._registers is None:
            return recorded
        if recorded not in self._registers:
            self._registers[recorded] = copy.copy(recorded)
        return self._registers[recorded]

    def perform(self, steps: Sequence[Step], kept: Container[Buffer]) -> None:
        """Each buffer that they allocate is freed after its last use, unless it is `kept`."""
        if id(steps) not in self._endings:
            self._endings[id(steps)] = _last_uses(steps, kept)
        endings = self._endings[id(steps)]
        for step in steps:
            if self.computed is not None:
                self.core.computes = step in self.computed
            step.perform(self)
            for buffer in endings.get(step, ()):
                del self.storages[buffer]


def _last_uses(steps: Sequence[Step], kept: Container[Buffer]) -> dict[Step, list[Buffer]]:
    last = {thing: step for step in steps for thing in step.uses()}
    endings: dict[Step, list[Buffer]] = {}
    for step in steps:
        if isinstance(step, Allocation) and step.buffer not in kept:
            endings.setdefault(last[step.buffer], []).append(step.buffer)
    return endings
