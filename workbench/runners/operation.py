"""Runs a built-in operation, which has a NumPy reference beside its kernel."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from workbench.runners.dispatch import launch
from workbench.runners.run import Run
from workbench.runners.settings import SHAPES_ONLY, Settings
from workbench.trace import Trace


class Launch(NamedTuple):
    kernel: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    finish: Callable[[Any], Any]  # from the kernel's output to the operation's


def run_operation(
    name: str, settings: Settings, plan: Callable[[], Launch], reference: Callable[[], Any]
) -> Run:
    if settings.runner == "reference":
        return _bare(name, reference(), "reference", settings)
    kernel, args, kwargs, finish = plan()
    run = launch(kernel, args, kwargs, settings)
    run.kernel = name
    if settings.runner is not SHAPES_ONLY:
        run.output = finish(run.output)
    return run


def nothing_to_launch(name: str, output: Any, settings: Settings) -> Run:
    """The run of an operation on empty input."""
    run = _bare(name, output, settings.runner, settings)
    if settings.runner in ("emulator", SHAPES_ONLY):
        run.trace = Trace(name, run.target, run.lnc, run.nki_version)
    return run


def _bare(name: str, output: Any, runner: str, settings: Settings) -> Run:
    return Run(name, output, runner, settings.target.name, settings.lnc, settings.nki_version)
