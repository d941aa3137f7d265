"""One launch in the SDK's own Python: its folder, its worker process, and AWS's profiler."""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from workbench.analysis.profiles import Profile, read_profile
from workbench.core.findings import WARNING, Finding, KernelError
from workbench.core.platform.capabilities import LEGACY
from workbench.core.platform.environment import (
    FLAGS_VARIABLE,
    LNC_VARIABLE,
    TARGET_VARIABLE,
    variable,
    with_lnc,
)
from workbench.core.platform.installed_sdk import Sdk, search_paths
from workbench.core.process.files import if_killed
from workbench.core.process.user_code import kernel_name, place_of
from workbench.emulator.frontends.legacy.grid import split_grid
from workbench.runners.emulate import Settings
from workbench.runners.run import Measurement
from workbench.runners.sdk import worker
from workbench.runners.sdk.bundle import Bundle, naming
from workbench.runners.sdk.failures import MISSING_TOOL, PROFILER_FAILED, Failure
from workbench.runners.sdk.process import Supervisor

KEEP_VARIABLE = "WORKBENCH_ARTIFACTS"

Mode = Literal["simulator", "hardware", "compiler"]


def worker_environment(sdk: Sdk, settings: Settings) -> dict[str, str]:
    """The SDK reads these as it is imported. Kernel, compiler and runtime get one degree."""
    environment = {
        "NEURON_RT_NUM_CORES": "1",  # by default a process takes them all
        "NKI_PRECISE_FP": "1",  # by default NKI 0.3 simulates bfloat16 as float32
        **os.environ,
    }
    environment.pop("NKI_SIMULATOR", None)  # it would pass a simulation off as the device
    environment.pop("NEURON_RT_VIRTUAL_CORE_SIZE", None)
    # The simulator's documented targets leave out inf2, whose core is trn1's.
    simulated_inf2 = (settings.runner, settings.target.name) == ("simulator", "inf2")
    # Compilers from before trn2 know no such flag.
    flagless = settings.nki_version == LEGACY and settings.target.max_lnc == 1
    flags = environment.get(FLAGS_VARIABLE, "")
    return environment | {
        **search_paths(sdk.python),
        "PYTHONUNBUFFERED": "1",
        "PYTHONFAULTHANDLER": "1",
        TARGET_VARIABLE: "trn1" if simulated_inf2 else settings.target.name,
        LNC_VARIABLE: str(settings.lnc),
        FLAGS_VARIABLE: with_lnc(flags, None if flagless else settings.lnc),
    }


class SdkJob:
    """`defaults` are variables for the SDK's programs, unless the user has set them."""

    def __init__(
        self,
        folder: Path,
        function: Callable[..., Any],
        sdk: Sdk,
        settings: Settings,
        defaults: Mapping[str, str],
    ) -> None:
        self.folder, self.sdk, self.settings = folder, sdk, settings
        self.keep = bool(variable(KEEP_VARIABLE))
        self._function = function
        # The SDK's cache does not see globals, so new names rule out a stale NEFF.
        self.bundle = Bundle(folder, f"_{secrets.token_hex(4)}")
        environment = {**defaults, **worker_environment(sdk, settings)}
        environment["NKI_ARTIFACTS_DIR"] = str(folder / "artifacts")  # good for one compile only
        title = f"{kernel_name(function)} on {settings.runner}"
        self.supervisor = Supervisor(title, folder, environment)
        self.failure = Failure(self.supervisor, self.bundle.files, place_of(function))

    @property
    def neff(self) -> Path | None:
        """The compiled kernel, once the compiler has written it."""
        found = [*self.folder.rglob("kernel.neff"), *sorted(self.folder.rglob("*.neff"))]
        return next((file for file in found if file.stat().st_size), None)

    @property
    def compiler_logs(self) -> list[Path]:
        return sorted(self.folder.rglob("log-neuron-cc.txt"))

    def run(self, mode: Mode, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """The worker's result. Raises KernelError without one."""
        self._write(mode, args, kwargs)
        command = [self.sdk.python, worker.__file__, str(self.folder)]
        try:
            status = self.supervisor.run("starting the SDK", command)
        except OSError as error:  # a timeout too
            raise KernelError([self.failure.of_program(error)]) from None
        file = self.folder / worker.RESULT
        result = json.loads(file.read_text()) if file.exists() else None
        if result is not None and "error" not in result:
            return result
        with self.supervisor.log.open("ab") as log:
            log.writelines(compiler_log.read_bytes() for compiler_log in self.compiler_logs)
        if result is None:
            raise KernelError(self.failure.of_crash(status))
        raise KernelError(self.failure.of_error(result["error"], self.sdk))

    def _write(self, mode: Mode, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        encode = self.bundle.encode
        function, grid = split_grid(self._function)
        job: dict[str, Any] = {"function": encode(function), "grid": grid}
        with naming("an argument"):
            job |= {"args": encode(tuple(args)), "kwargs": encode(dict(kwargs))}
        job |= {
            "definitions": self.bundle.finish(),
            "import_path": [self.sdk.import_path] if self.sdk.import_path else [],
            "mode": mode,
            "legacy": self.settings.nki_version == LEGACY,
            "lnc": self.settings.lnc,
            # Without its runtime, the SDK stops after compiling even beside a device.
            "hidden": ["nrtpy"] if mode == "compiler" and self.sdk.needs_nrtpy else [],
        }
        (self.folder / worker.JOB).write_text(json.dumps(job))


@contextlib.contextmanager
def sdk_job(
    function: Callable[..., Any], sdk: Sdk, settings: Settings, defaults: Mapping[str, str]
) -> Iterator[SdkJob]:
    """A job in a fresh folder. A failure, or `job.keep`, keeps that for its log, without arrays."""
    if keep_in := variable(KEEP_VARIABLE):
        os.makedirs(keep_in := os.path.expanduser(keep_in), exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="workbench-", dir=keep_in)).absolute()
    job = None
    try:
        with if_killed("rm", "-rf", str(folder)):
            job = SdkJob(folder, function, sdk, settings, defaults)
            yield job
    except KernelError:
        if job is not None:
            job.keep = True
        raise
    finally:
        for array in folder.glob("*put_*.*"):  # the encoders' input_N and output_N
            array.unlink()
        if job is None or not job.keep:
            shutil.rmtree(folder, ignore_errors=True)


MEASURE_VARIABLE = "WORKBENCH_MEASURE"
# The second is the same tool under its name before Neuron SDK 2.30.
PROFILERS = ("neuron-explorer", "neuron-profile")
# Without these at compile time, a profile has no source lines.
DEBUG_INFO = {"NKI_DEBUG_INFO": "True", "NEURON_FRAMEWORK_DEBUG": "1"}

# After the runtime has reset them, these chips' cores are reported to run slowly for so long.
SLOW_AFTER_RESET = ("trn1", "inf2")
RAMP_SECONDS = 4.0
_RESET_VARIABLE = "NEURON_RT_RESET_CORES"

_SESSION = ("-s", "profile_exec_2.ntff")  # the second execution, as the first includes a warm-up
_RAN = f"The kernel itself ran: set {MEASURE_VARIABLE}=0 to run without measuring"


class ProfilerError(Exception):
    pass


def measure(job: SdkJob, result: Mapping[str, Any]) -> tuple[Measurement | None, list[Finding]]:
    """The times of a run that has ended, and a warning for each step that failed."""
    remarks: list[Finding] = []
    measured = None
    try:
        profiler = _Profiler(job)
        for caveat in profiler.capture(result["inputs"]):
            remarks.append(job.failure.finding(PROFILER_FAILED, caveat, "The time may be off"))
        compile_ns = profiler.neff.stat().st_mtime_ns - result["start_ns"]
        measured = Measurement(
            profiler.device_ns(),
            result["call_ns"],
            compile_ns=compile_ns if 0 < compile_ns <= result["call_ns"] else None,
        )
        measured = replace(measured, profile=profiler.profile())
    except FileNotFoundError as error:
        remarks.append(job.failure.finding(MISSING_TOOL, str(error), _RAN))
    except OSError as error:
        remarks.append(job.failure.of_program(error))
    except ProfilerError as error:
        hint = _RAN if measured is None else "The device's time is known, but not by line"
        remarks += [job.failure.finding(PROFILER_FAILED, str(error), hint)]
        remarks += job.failure.recognised()
    job.keep |= bool(remarks)
    return measured, [replace(remark, severity=WARNING) for remark in remarks]


class _Profiler:
    def __init__(self, job: SdkJob) -> None:
        tool, neff = job.sdk.find_tool(*PROFILERS), job.neff
        if tool is None:
            raise FileNotFoundError(f"{PROFILERS[0]}, of aws-neuronx-tools, is not on PATH")
        if neff is None:
            raise ProfilerError("the SDK left no NEFF file to profile")
        self._job, self._tool, self.neff = job, tool, neff

    def capture(self, inputs: Mapping[str, str]) -> Iterator[str]:
        """Try the truest way first, and yield what had to be given up."""
        real: list[str] = []
        for name, file in inputs.items():
            np.save(self._job.folder / f"{file}.npy", self._job.bundle.arrays[file])
            real += [name, f"{file}.npy"]
        resets: list[dict[str, str]] = [{}]
        if self._job.settings.target.name in SLOW_AFTER_RESET and not variable(_RESET_VARIABLE):
            # The worker has reset the cores. Once they have recovered, they are not reset again.
            time.sleep(RAMP_SECONDS)
            resets.insert(0, {_RESET_VARIABLE: "0"})
        options = ["-s", "profile.ntff", "--num-exec=2", "--profile-nth-exec=2"]
        for reset, pairs in itertools.product(resets, [real, []] if real else [real]):
            try:
                self._call("profiling", "capture", *options, *pairs, variables=reset)
            except ProfilerError as error:
                failure = error
                continue
            if pairs != real:
                yield "the profiler failed on the kernel's inputs, so it timed it on zeros"
            if reset != resets[0]:
                yield "the profiler had to reset the cores, which can make them 2.2 times slower"
            return
        raise failure

    def device_ns(self) -> float:
        summary = self._job.folder / "summary.json"
        with summary.open("wb") as output:
            options = [*_SESSION, "--output-format=summary-json"]
            self._call("reading the profile", "view", *options, output=output)
        return parse_summary(summary.read_text(errors="replace"))

    def profile(self) -> Profile:
        folder = self._job.folder / "profile"
        options = [*_SESSION, "--output-format=parquet", f"--output-file={folder}", "--ingest-only"]
        self._call("reading the profile", "view", *options)
        try:
            return read_profile(folder, self._job.bundle.files)
        except (OSError, ValueError) as error:
            raise ProfilerError(str(error)) from None

    def _call(self, stage: str, action: str, *options: str, **how: Any) -> None:
        command = [self._tool, action, "-n", str(self.neff), *options]
        if status := self._job.supervisor.run(stage, command, **how):
            raise ProfilerError(f"`{Path(self._tool).name} {action}` ended with status {status}")


def parse_summary(text: str) -> float:
    """Nanoseconds, from an object whose first value holds `total_time` in seconds."""
    lines = text.splitlines()
    first = next((n for n, line in enumerate(lines) if line.lstrip().startswith("{")), 0)
    try:
        summary = json.JSONDecoder().raw_decode("\n".join(lines[first:]).lstrip())[0]
        seconds = next(iter(summary.values()))["total_time"]
    except (ValueError, AttributeError, StopIteration, TypeError, KeyError):
        raise ProfilerError(
            f"the profiler's summary is not JSON with a total_time: it begins {text[:80]!r}"
        ) from None
    if type(seconds) not in (int, float) or not 0 < seconds < math.inf:
        raise ProfilerError(f"the profiler gave a total_time of {seconds!r}, which is no duration")
    return seconds * 1e9
