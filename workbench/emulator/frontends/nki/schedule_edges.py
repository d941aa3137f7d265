"""`kernel.with_schedule`: dependencies between instructions, given by their names."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

from workbench.core.rules import Rule
from workbench.emulator.machine.calls.call import on_device
from workbench.emulator.machine.cores.steps import Bindings

Edges = Iterable[tuple[str, str | Iterable[str]]]

UNKNOWN_NAME = Rule(
    "unknown-schedule-name",
    "wont-compile",
    "with_schedule names an instruction that the kernel does not have",
    inherent="No instruction has that name",
)


def with_edges(function: Callable[..., Any], edges: Edges) -> Callable[..., Any]:
    """`function`, after which each edge's first instruction waits for its others."""
    pairs = [
        (consumer, producer)
        for consumer, producers in edges
        for producer in ([producers] if isinstance(producers, str) else producers)
    ]

    @functools.wraps(function)
    def scheduled(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        on_device(_connect, pairs)
        return result

    return scheduled


def _connect(bindings: Bindings, pairs: list[tuple[str, str]]) -> None:
    core = bindings.core
    trace, own = core.machine.trace, (core.rank, core.index)
    positions = {i.name: at for at, i in enumerate(trace) if (i.rank, i.core) == own}
    for consumer, producer in pairs:
        if missing := [name for name in (consumer, producer) if name not in positions]:
            message = f"with_schedule names {missing[0]!r}, but no instruction has that name"
            trace.notes.append(UNKNOWN_NAME.finding(message, core.machine.kernel_place))
        else:
            trace[positions[consumer]].after += (positions[producer],)
