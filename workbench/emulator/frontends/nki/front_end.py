"""`nki` as the machine sees it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from workbench.core.findings import Finding
from workbench.core.rules import RULES
from workbench.core.trace import Buffer
from workbench.emulator.frontends.nki.compiler import check_version
from workbench.emulator.frontends.nki.namespaces import mend_arguments
from workbench.emulator.frontends.nki.tensor import NkiTensor
from workbench.emulator.machine.call import on_device
from workbench.emulator.machine.cores import Bindings, FrontEnd, current_core, report


class NkiFrontEnd(FrontEnd):
    tensor_type = NkiTensor

    def call(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        check_version(current_core().settings.kernel_options)
        return function(*args, **kwargs)

    def check_argument(self, value: Any, name: str) -> None:
        if type(value) is list and name.isidentifier():
            report("list-argument", f"argument {name} is a list, which needs NKI 0.7")

    def check_output(self, buffer: Buffer) -> list[Finding]:
        if buffer.space == "shared_hbm":
            return []
        problem = f"the kernel returns this tensor, which is in {buffer.space}"
        return [RULES["private-output"].finding(problem, buffer.stack)]

    def as_written(self, op: str) -> str:
        calling = current_core().calling  # the `nl` function on the user's line
        return f"{calling}, as {op}" if calling else op

    def mend_arguments(
        self, op: str, signature: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> dict[str, Any] | None:
        return mend_arguments(f"nisa.{op}", signature, args, kwargs)


Edges = Iterable[tuple[str, str | Iterable[str]]]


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
            trace.notes.append(
                RULES["unknown-schedule-name"].finding(message, core.machine.kernel_place)
            )
        else:
            trace[positions[consumer]].after += (positions[producer],)
