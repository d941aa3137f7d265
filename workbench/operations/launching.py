"""Runs a built-in operation, which has a NumPy reference beside its kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from workbench.core.findings import KernelError
from workbench.core.platform.capabilities import LEGACY
from workbench.core.platform.environment import switch
from workbench.core.process.frames import brief_interrupts, warn_the_caller
from workbench.core.trace import Trace
from workbench.runners.dispatch import RUNNERS, launch
from workbench.runners.run import Run
from workbench.runners.sdk.failures import DEVICE_DIFFERS, FALLBACK
from workbench.runners.settings import Settings


class KernelCall(NamedTuple):
    kernel: Any
    args: Sequence[Any]
    finish: Callable[[Any], Any]  # from the kernel's output to the operation's


def run_operation(
    name: str,
    settings: Settings,
    plan: Callable[[], KernelCall],
    reference: Callable[[], Any],
    conservative: str = "",
) -> Run:
    """`conservative` is an argument to suggest if the device fails, such as `method="x"`."""
    if settings.nki_version == LEGACY:
        raise ValueError(f"{name} is written for `nki`, so nki_version cannot be 'legacy'")
    with brief_interrupts():
        if settings.runner == "reference":
            return _bare(name, reference(), "reference", settings)
        kernel, args, finish = plan()
        guarded = settings.automatic and RUNNERS[settings.runner].uses_sdk
        try:
            run = launch(kernel, args, {}, settings)
            if guarded and (wrong := [f for f in run.findings if f.code == DEVICE_DIFFERS.code]):
                raise KernelError(wrong)
        except KernelError as error:
            if not (guarded and _may_fall_back(settings)):
                raise
            return _fall_back(name, settings, reference, error, conservative)
    run.kernel = name
    if run.trace is not None:
        run.trace.kernel = name
    if settings.computes:
        run.output = finish(run.output)
    return run


def nothing_to_launch(name: str, output: Any, settings: Settings) -> Run:
    """The run of an operation on empty input."""
    run = _bare(name, output, settings.runner, settings)
    if settings.runner == "emulator":
        run.trace = Trace(name, run.target, run.lnc, run.nki_version)
    return run


def _may_fall_back(settings: Settings) -> bool:
    required = switch("WORKBENCH_REQUIRE_NKI") or switch("TRNRAND_REQUIRE_NKI")
    # A degree that the target lacks is the caller's mistake, and no failure of the SDK.
    mistaken = settings.lnc > settings.target.max_lnc
    return not (required or mistaken)


def _fall_back(
    name: str,
    settings: Settings,
    reference: Callable[[], Any],
    error: KernelError,
    conservative: str,
) -> Run:
    advice = f"Try {conservative}, which keeps to forms known to work. " if conservative else ""
    message = (
        f"{name} failed on the {settings.runner} runner, so this is its NumPy reference's "
        f"result. {advice}{FALLBACK.cure}. The failure: {error.findings[0]}"
    )
    warn_the_caller(message)
    run = _bare(name, reference(), "reference", settings)
    run.findings.append(FALLBACK.warning(message, cure=""))
    run.findings.extend(f for f in error.findings if f.code == DEVICE_DIFFERS.code)
    return run


def _bare(name: str, output: Any, runner: str, settings: Settings) -> Run:
    return Run(name, output, runner, settings.target.name, settings.lnc, settings.nki_version)
