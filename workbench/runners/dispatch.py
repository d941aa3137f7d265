"""Sends a launch to its runner."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from workbench.runners.emulate import emulate, trace_shapes
from workbench.runners.kernel import Kernel
from workbench.runners.run import Run
from workbench.runners.settings import SHAPES_ONLY, Settings, settle

if TYPE_CHECKING:
    from workbench.timing import Timeline

F = TypeVar("F", bound=Callable[..., Run])


def unwrap(kernel: Any) -> tuple[Callable[..., Any], int | None]:
    """A kernel's plain function, ready for the emulator, and the degree in its brackets."""
    if isinstance(kernel, Kernel):
        return kernel.func, kernel.lnc
    if not callable(kernel):
        raise TypeError(f"kernel must be a function, not {type(kernel).__name__}")
    return kernel, None


def operation(function: F) -> F:
    """Mark a built-in operation, so that `run` and `estimate` take it in place of a kernel."""
    function.is_operation = True  # type: ignore[attr-defined]
    return function


def launch(kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any], settings: Settings) -> Run:
    if settings.runner is SHAPES_ONLY:
        return trace_shapes(unwrap(kernel)[0], args, kwargs, settings)
    if settings.runner != "emulator":
        raise ValueError(f"the {settings.runner} runner cannot run this kernel")
    return emulate(unwrap(kernel)[0], args, kwargs, settings)


def run(
    kernel: Any,
    /,
    *args: Any,
    runner: str = "auto",
    target: str | None = None,
    lnc: int | None = None,
    nki_version: str | None = None,
    **kernel_kwargs: Any,
) -> Run:
    """Run an NKI kernel, and return its output with its trace, findings and timeline."""
    if getattr(kernel, "is_operation", False):
        return kernel(
            *args, runner=runner, target=target, lnc=lnc, nki_version=nki_version, **kernel_kwargs
        )
    degree = unwrap(kernel)[1] if lnc is None else lnc
    return launch(kernel, args, kernel_kwargs, settle(runner, target, degree, nki_version))


def estimate(
    kernel: Any,
    /,
    *args: Any,
    target: str | None = None,
    lnc: int | None = None,
    nki_version: str | None = None,
    **kernel_kwargs: Any,
) -> Timeline:
    """Model a kernel's latency from shapes alone. An argument may be a `Spec`."""
    traced = run(
        kernel,
        *args,
        runner=SHAPES_ONLY,
        target=target,
        lnc=lnc,
        nki_version=nki_version,
        **kernel_kwargs,
    )
    assert traced.timeline is not None
    return traced.timeline
