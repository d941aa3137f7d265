"""The table of runners. Chooses one for a launch, and sends the launch to it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from workbench.core.arguments import one_of
from workbench.core.platform.environment import find_devices, switch, variable
from workbench.core.platform.installed_sdk import default_nki_version, require_sdk
from workbench.core.platform.targets import Target
from workbench.core.process.frames import brief_interrupts, warn_the_caller
from workbench.core.process.temporary_settings import old_objects_unscanned
from workbench.core.values.arrays import PerRank
from workbench.emulator.frontends.table import version_of
from workbench.runners.emulate import Settings, emulate, emulator_settings
from workbench.runners.jit import Kernel
from workbench.runners.rebind import for_emulator, jit_parts, kernel_options, without_partial
from workbench.runners.run import Run
from workbench.runners.sdk import runner as sdk_runner

if TYPE_CHECKING:
    from workbench.analysis.timing import Timeline

Function = Callable[..., Any]

_OPERATIONS: dict[Function, Callable[..., Run]] = {}  # the body of each built-in
LAUNCH_OPTIONS = ("runner", "target", "lnc", "nki_version")


class Runner(NamedTuple):
    launch: Callable[[Function, Sequence[Any], Mapping[str, Any], Settings], Run]
    obstacle: Callable[[Settings], str] = lambda settings: ""  # why it cannot run these here
    uses_sdk: bool = False  # then it runs one rank, and a built-in that fails on it may fall back


def _on_emulator(
    function: Function, args: Sequence[Any], kwargs: Mapping[str, Any], settings: Settings
) -> Run:
    function, args, kwargs = for_emulator((function, args, kwargs))
    return emulate(function, args, kwargs, settings)


RUNNERS = {
    "emulator": Runner(_on_emulator),
    "simulator": Runner(sdk_runner.run_on_sdk, sdk_runner.obstacle, uses_sdk=True),
    "hardware": Runner(sdk_runner.run_on_sdk, sdk_runner.obstacle, uses_sdk=True),
}


def runner_named(what: str, name: object) -> str:
    """The runner "reference" runs no kernel: each built-in operation serves it with NumPy."""
    return one_of(what, name, ("auto", "reference", *RUNNERS))


def choose_settings(
    runner: str = "auto",
    target: str | Target | None = None,
    lnc: int | None = None,
    nki_version: str | None = None,
) -> Settings:
    """Fill in a launch's defaults."""
    name = runner_named("runner", runner)
    if name == "auto":
        name = runner_named("WORKBENCH_RUNNER", variable("WORKBENCH_RUNNER") or "auto")
    best = "simulator" if switch("TRNRAND_USE_SIMULATOR") else "hardware"
    has_chance = best == "simulator" or find_devices().chips
    may_use_sdk = has_chance if name == "auto" else name in RUNNERS and RUNNERS[name].uses_sdk
    if may_use_sdk and nki_version is None:
        nki_version = default_nki_version(tried=True)
    settings = emulator_settings(target, lnc, nki_version)
    if name == "auto":
        if reason := obstacle(best, settings):
            sdk_runner.warn_of_idle_device(settings, reason)
        return replace(settings, runner="emulator" if reason else best, automatic=True)
    settings = replace(settings, runner=name)
    if name in RUNNERS:
        if RUNNERS[name].uses_sdk:
            require_sdk(f"the {name} runner", settings.nki_version)
        if reason := RUNNERS[name].obstacle(settings):
            raise ValueError(f"the {name} runner cannot run this: {reason}")
    return settings


def obstacle(runner: str, settings: Settings) -> str:
    """Why `runner` would not be chosen for these settings here. Empty if it is usable."""
    return RUNNERS[runner].obstacle(replace(settings, runner=runner, automatic=True))


def usable_runners(settings: Settings) -> list[str]:
    return [runner for runner in RUNNERS if not obstacle(runner, settings)]


def operation(body: Callable[..., Run]) -> Callable[..., Run]:
    """Make a built-in operation, which `run` and `estimate` take in place of a kernel.

    `body` takes `settings` by keyword. The operation takes the launch's options in its place.
    """

    def public(
        *args: Any,
        runner: str = "auto",
        target: str | None = None,
        lnc: int | None = None,
        nki_version: str | None = None,
        **kwargs: Any,
    ) -> Run:
        return body(*args, settings=choose_settings(runner, target, lnc, nki_version), **kwargs)

    signature = inspect.signature(body)
    own = [each for each in signature.parameters.values() if each.name != "settings"]
    _, *options, _ = inspect.signature(public).parameters.values()
    functools.update_wrapper(public, body)
    vars(public)["__signature__"] = signature.replace(parameters=[*own, *options])
    _OPERATIONS[public] = body
    return public


def is_operation(kernel: Any) -> bool:
    return inspect.isfunction(kernel) and kernel in _OPERATIONS


def unwrap(kernel: Any) -> Function:
    """A kernel's plain function, ready for the emulator."""
    return for_emulator(_parts(kernel)[0])


def _parts(kernel: Any) -> tuple[Function, int | None]:
    if not callable(kernel):
        raise TypeError(f"kernel must be a function, not {type(kernel).__name__}")
    if isinstance(kernel, functools.partial):
        function, degree = _parts(kernel.func)
        return functools.partial(function, *kernel.args, **kernel.keywords), degree
    return jit_parts(kernel) or (kernel, None)


def plain_call(
    kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Function, Sequence[Any], Mapping[str, Any]]:
    """The call without `nki.jit` and `functools.partial` around its function."""
    function = _parts(kernel)[0]
    if isinstance(function, functools.partial):
        return function.func, (*function.args, *args), {**function.keywords, **kwargs}
    return function, args, kwargs


def launch(kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any], settings: Settings) -> Run:
    """Run a kernel or a built-in operation. All of `kwargs` are its own."""
    if is_operation(kernel):
        return _OPERATIONS[kernel](*args, settings=settings, **kwargs)
    function, args, kwargs = plain_call(kernel, args, kwargs)
    if settings.runner == "reference":
        raise ValueError(
            "the reference runner is only for built-in operations: a kernel has no NumPy "
            "definition. Use runner='emulator'"
        )
    if settings.on_launch:
        settings.on_launch(function, args, kwargs)
    has_ranks = any(isinstance(value, PerRank) for value in (*args, *kwargs.values()))
    if has_ranks and RUNNERS[settings.runner].uses_sdk:
        if not settings.automatic:
            raise ValueError(
                f"the {settings.runner} runner runs one rank, so it takes no PerRank argument. "
                "Use runner='emulator' for several ranks"
            )
        settings = replace(settings, runner="emulator")
    if RUNNERS[settings.runner].uses_sdk or isinstance(without_partial(kernel), Kernel):
        settings = replace(settings, kernel_options=kernel_options(kernel))
    with brief_interrupts():
        return RUNNERS[settings.runner].launch(function, args, kwargs, settings)


def settings_for(
    kernel: Any,
    runner: str = "auto",
    target: str | Target | None = None,
    lnc: int | None = None,
    nki_version: str | None = None,
) -> Settings:
    """As `choose_settings`, but what the kernel itself says comes before the environment."""
    function, degree = _parts(kernel)
    inner = inner if isinstance(inner := without_partial(kernel), Kernel) else None
    if not is_operation(kernel):
        nki_version = version_of(function, nki_version, getattr(inner, "decorated_by", ""))
    target = getattr(inner, "named_target", None) if target is None else target
    return choose_settings(runner, target, degree if lnc is None else lnc, nki_version)


def report_clashes(kernel: Any, args: Sequence[Any], **options: Any) -> None:
    """An option such as `lnc=2` goes to the launch, even if the kernel has such a parameter."""
    given = [name for name, value in options.items() if value is not None]
    if not given or is_operation(kernel):
        return
    function, args, kwargs = plain_call(kernel, args, {})
    try:
        signature = inspect.signature(function)
        bound = signature.bind_partial(*args, **kwargs).arguments
    except (TypeError, ValueError):  # the launch itself says what is wrong with the call
        return
    for name in given:
        parameter = signature.parameters.get(name)
        if parameter is None or name in bound or str(parameter.default) == str(options[name]):
            continue
        message = (
            f"{name}= sets up the launch, and does not reach the kernel's own parameter {name!r}. "
            f"Give the kernel's by position, or launch functools.partial(kernel, {name}=...)"
        )
        if parameter.default is parameter.empty:
            raise TypeError(message)
        warn_the_caller(f"{message}. It keeps its default")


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
    named = None if isinstance(runner, str) and runner == "auto" else runner
    report_clashes(kernel, args, runner=named, target=target, lnc=lnc, nki_version=nki_version)
    settings = settings_for(kernel, runner, target, lnc, nki_version)
    return launch(kernel, args, kernel_kwargs, settings)


def run_emulated(
    kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any], **changes: Any
) -> Run:
    """`run(kernel, *args, **kwargs)` on the emulator, with `changes` made to its Settings."""
    kwargs = {name: value for name, value in kwargs.items() if name != "runner"}
    options = {name: kwargs.pop(name, None) for name in ("target", "lnc", "nki_version")}
    report_clashes(kernel, args, **options)
    settings = replace(settings_for(kernel, "emulator", **options), **changes)
    return launch(kernel, args, kwargs, settings)


@old_objects_unscanned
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
    kwargs = {"target": target, "lnc": lnc, "nki_version": nki_version, **kernel_kwargs}
    with brief_interrupts():
        timeline = run_emulated(kernel, args, kwargs, computes=False).timeline
    assert timeline is not None
    return timeline
