"""Measures a compiled kernel with AWS's profiler. No failure here costs the run its output."""

from __future__ import annotations

import itertools
import json
import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from workbench.analysis.profiles import Profile, read_profile
from workbench.core.findings import WARNING, Finding
from workbench.core.platform.environment import variable
from workbench.runners.run import Measurement
from workbench.runners.sdk.failures import MISSING_TOOL, PROFILER_FAILED
from workbench.runners.sdk.job import SdkJob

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
