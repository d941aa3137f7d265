"""The emulator as a runner: execute, then check."""

import functools
import hashlib
import json
import os
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from workbench.analysis.checks import check
from workbench.analysis.timing.calibration import calibrated
from workbench.core.arguments import integer
from workbench.core.findings import Finding, Findings, KernelError, fold
from workbench.core.platform.capabilities import checked_version
from workbench.core.platform.environment import Settings, default_lnc, default_target, variable
from workbench.core.platform.installed_sdk import default_nki_version
from workbench.core.platform.targets import Target, find_target
from workbench.core.trace import Buffer, Region, Trace
from workbench.emulator.frontends.table import front_end_for
from workbench.emulator.machine.control_flow import Register
from workbench.emulator.machine.execution import execute, new_trace, positional_names
from workbench.emulator.machine.memory import Tensor
from workbench.emulator.machine.objects import NKIObject
from workbench.runners.non_finite import non_finite_findings
from workbench.runners.run import Run

LOG_VARIABLE = "WORKBENCH_LAUNCH_LOG"  # the logs' paths, joined as in PATH

# Each hears of every launch and estimate that ran to its end.
listeners: list[Callable[[Trace | None, Sequence[Finding]], None]] = []


class Launched(NamedTuple):
    process: int
    finished: bool
    findings: list[Finding]


class Log:
    """A file to which this process and those that it starts add their launches."""

    def __init__(self, folder: Path) -> None:
        self._path, self._read_to = folder / "launches", 0
        self._path.touch()
        self.supplied: set[str] = set()  # the absent packages whose stand-ins were imported
        paths = filter(None, (variable(LOG_VARIABLE), str(self._path)))
        self.environment = {LOG_VARIABLE: os.pathsep.join(paths)}

    def new_launches(self) -> list[Launched]:
        with self._path.open("rb") as file:
            file.seek(self._read_to)
            lines = [line for line in file if line.endswith(b"\n")]
        self._read_to += sum(map(len, lines))
        entries = msgspec.convert(list(map(json.loads, lines)), list[Launched | str])
        self.supplied.update(entry for entry in entries if isinstance(entry, str))
        return [entry for entry in entries if isinstance(entry, Launched)]


def log_launch(trace: Trace | None, findings: Sequence[Finding], finished: bool = True) -> None:
    """`trace` is None for further findings of a launch that is logged already."""
    if variable(LOG_VARIABLE):
        _append([os.getpid(), finished, list(map(asdict, findings))])
    for listener in listeners if finished else ():
        listener(trace, findings)


def log_supplied(package: str) -> None:
    _append(package)


def _append(entry: Any) -> None:
    # A process that outlives the command finds the file gone.
    for path in filter(os.path.exists, (variable(LOG_VARIABLE) or "").split(os.pathsep)):
        # One unbuffered append for each entry, so that processes do not interleave.
        with open(path, "ab", buffering=0) as log:
            log.write(json.dumps(entry).encode() + b"\n")


def emulator_settings(
    target: str | Target | None = None, lnc: int | None = None, nki_version: str | None = None
) -> Settings:
    """Settings for the emulator, with the environment's defaults for whatever is None."""
    return Settings(
        "emulator",
        default_target() if target is None else find_target(target),
        default_lnc() if lnc is None else integer("lnc", lnc, 1, 2),
        default_nki_version()
        if nki_version is None
        else checked_version("nki_version", nki_version),
    )


def emulate(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], settings: Settings
) -> Run:
    """Without `settings.computes`, the checks wait until the timeline is asked for its findings."""
    trace = new_trace(function, settings)
    if settings.computes:
        _warn_of_imprecise_mode(trace)
    if settings.on_trace is not None:
        settings.on_trace(trace, (args, kwargs))
    named = dict(zip(positional_names(function, args, kwargs), args, strict=True), **kwargs)
    given = {k: v for k, v in named.items() if callable(v) or isinstance(v, NKIObject | bool)}
    find = functools.partial(check, trace, function, given)

    def on_results(results: list[Tensor]) -> None:
        if settings.computes:
            trace.notes += non_finite_findings(trace, results, (args, kwargs))

    try:
        front_end = front_end_for(settings.nki_version)
        output = execute(function, args, kwargs, settings, trace, front_end, on_results)
    except KernelError as error:
        # A trace that ran into a limit is huge, and checking it would only delay the message.
        if error.findings[0].code != "emulator-limit":
            error.findings[:] = _with_earlier(error.findings, find(finished=False))
        log_launch(trace, error.findings, finished=False)
        raise
    run = Run(trace.kernel, output, "emulator", trace.target, trace.lnc, trace.nki_version, trace)
    if settings.computes:
        run.findings = find()
        log_launch(trace, run.findings)
    else:
        run._of_estimate = calibrated(settings.target), find
        if (listeners or variable(LOG_VARIABLE)) and run.timeline is not None:
            log_launch(trace, run.timeline.findings)
    return run


def _with_earlier(fatal: Findings, earlier: Findings) -> Findings:
    """The fatal findings come first, unless the cores wait because their loops fell out of step."""
    causes = [f for f in earlier if f.code == fatal[0].code == "deadlock"]
    return fold([*causes, *fatal, *(f for f in earlier if f not in causes)])


def _warn_of_imprecise_mode(trace: Trace) -> None:
    """It is the environment's doing and no fault of the kernel, so it is not a finding."""
    if variable("NKI_PRECISE_FP") == "0":
        message = (
            "NKI_PRECISE_FP=0 is not emulated: bfloat16, float16 and fp8 keep their own precision. "
            "To rule out rounding, give the inputs and tiles dtype float32"
        )
        warnings.warn_explicit(message, RuntimeWarning, trace.file, trace.line)


# Fields of steps and buffers that follow from the others, or from the values of one run.
_OF_ONE_RUN = {"defaults", "has_run", "id", "kept", "loops", "notes", "position", "written"}


def steps_digest(trace: Trace, apart_from: Collection[str] = ()) -> str:
    """Of what the kernel's Python recorded, whatever it read to do so. No value changes it."""
    digest, left_out, numbers = hashlib.sha256(), {*_OF_ONE_RUN, *apart_from}, dict[int, int]()

    def said(value: Any) -> Any:
        if type(value) in (str, int, bool, type(None)):
            return value
        if type(value) is Region:
            return said(value.buffer), value[1:7]
        if isinstance(value, tuple | list | dict):
            return list(map(said, value.items() if isinstance(value, dict) else value))
        if isinstance(value, Register) or id(value) in numbers:
            return numbers.setdefault(id(value), len(numbers)), getattr(value, "dtype", None)
        if isinstance(value, Buffer):
            numbers[id(value)] = len(numbers)
        if names := getattr(type(value), "__dataclass_fields__", None):
            return [said(getattr(value, name, None)) for name in names if name not in left_out]
        if isinstance(value, np.ndarray):
            return hashlib.sha256(value.tobytes()).digest()
        return getattr(value, "__qualname__", value)

    for step in chain(*trace.program.steps.values(), trace.program.results.values()):
        digest.update(repr(said(step)).encode())
    return digest.hexdigest()[:32]
