"""One launch in the SDK's own Python: its folder, its binary, and AWS's profiler."""

import hashlib
import itertools
import os
import pickle
import secrets
import shutil
import tempfile
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from workbench.analysis.profiles import read_profile
from workbench.core.findings import WARNING, Finding, KernelError
from workbench.core.platform.capabilities import LEGACY
from workbench.core.platform.environment import (
    FLAGS_VARIABLE,
    LNC_VARIABLE,
    TARGET_VARIABLE,
    find_devices,
    variable,
    with_lnc,
)
from workbench.core.platform.installed_sdk import Sdk, search_paths
from workbench.core.process.frames import warn_the_caller
from workbench.core.process.user_code import kernel_name, place_of
from workbench.emulator.frontends.legacy.grid import split_grid
from workbench.runners.emulate import Settings
from workbench.runners.run import Measurement
from workbench.runners.sdk import worker
from workbench.runners.sdk.bundle import Bundle
from workbench.runners.sdk.process import Failure, Supervisor, claims_folder, session
from workbench.runners.sdk.worker import NO_RUNTIME, find_neff

KEEP_VARIABLE = "WORKBENCH_ARTIFACTS"

# What the compiler is told that the machine is, where it has no chip.
_INSTANCES = {
    "trn1": "trn1.2xlarge",
    "inf2": "inf2.xlarge",
    "trn2": "trn2.3xlarge",
    "trn3": "trn3.48xlarge",
}


def worker_environment(sdk: Sdk, settings: Settings) -> dict[str, str]:
    """The SDK reads these as it is imported. Kernel, compiler and runtime get one degree."""
    environment = {
        "NEURON_RT_NUM_CORES": "1",  # by default a process takes them all
        "NKI_PRECISE_FP": "1",  # by default NKI 0.3 simulates bfloat16 as float32
        "NKI_DEBUG_INFO": "True",  # without these two, a profile has no source lines
        "NEURON_FRAMEWORK_DEBUG": "1",
        **os.environ,
    }
    if settings.runner == "compiler" and not find_devices().chips:
        environment.setdefault("NEURON_RT_FAKE_INSTANCE_TYPE", _INSTANCES[settings.target.name])
    if settings.runner == "compiler" and sdk.needs_nrtpy:
        environment[NO_RUNTIME] = "1"
    environment.pop("PYTEST_CURRENT_TEST", None)  # each test would need a worker of its own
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


def _launches_at_once(settings: Settings) -> int:
    """Whoever chose a process's cores may have given it all of them."""
    if variable("NEURON_RT_VISIBLE_CORES") or variable("NEURON_RT_NUM_CORES") not in (None, "1"):
        return 1
    return max(find_devices().chips * settings.target.cores_per_chip // settings.target.max_lnc, 1)


class SdkJob:
    """`settings.runner` may also be "compiler". The folder lasts until `close`, or as the job."""

    def __init__(self, function: Callable[..., Any], sdk: Sdk, settings: Settings) -> None:
        if keep_in := variable(KEEP_VARIABLE):
            os.makedirs(keep_in := os.path.expanduser(keep_in), exist_ok=True)
        folder = tempfile.mkdtemp(prefix="workbench-", dir=keep_in or session().scratch)
        self.folder = Path(folder).absolute()
        self.close = weakref.finalize(self, _clear, self.folder, bool(keep_in))
        self.function, self.sdk, self.settings = function, sdk, settings
        # The SDK's cache does not see globals, so new names keep it from a stale NEFF.
        self._suffix = f"_{secrets.token_hex(4)}"
        self.bundle = Bundle(self.folder, self._suffix)
        self.files = self.bundle.files  # the user's, by the names that the NEFF has for them
        self.environment = worker_environment(sdk, settings)

    @property
    def compiler_logs(self) -> list[Path]:
        return sorted(self.folder.rglob("log-neuron-cc.txt"))

    def supervise(self) -> tuple[Supervisor, Failure]:
        title = f"{kernel_name(self.function)} on {self.settings.runner}"
        supervisor = Supervisor(title, self.folder, self.environment)
        return supervisor, Failure(supervisor, self.files, place_of(self.function))

    def pack(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        settings, (function, grid) = self.settings, split_grid(self.function)
        mode, may_run = settings.runner, find_devices().chips and NO_RUNTIME not in self.environment
        executes = mode == "hardware" or (mode == "compiler" and may_run)
        self._job: dict[str, Any] = {
            "bundle": self.bundle.of_launch(function, args, kwargs, settings.kernel_options),
            "grid": grid,
            "modules": self.bundle.nki_modules,
            "import_path": [self.sdk.import_path] if self.sdk.import_path else [],
            "mode": mode,
            "legacy": settings.nki_version == LEGACY,
            "lnc": settings.lnc,
            "cores": _launches_at_once(settings) if executes else 0,
        }

    def run(self, traced: str = "") -> Any:
        """The worker's result, after `pack`. Raises KernelError without one.

        With `traced`, which stands for what the kernel's Python did, its NEFF serves again.
        """
        kept, key = session(), traced and self._key(traced)
        with kept.turn:
            kept.forget_if_edited()
            if binary := kept.binaries.get(key):
                shutil.copy(kept.scratch / key, self.folder / worker.NEFF)
                self.files = binary["files"]
            result = self._serve(self._job | {"binary": binary, "reusable": bool(key)})
            if not binary and "names" in result["binary"] and (neff := find_neff(self.folder)):
                shutil.copy(neff, kept.scratch / key)
                kept.binaries[key] = result["binary"] | {"files": self.files}
        return result | {"compiled": not binary}

    def _serve(self, job: dict[str, Any]) -> dict[str, Any]:
        supervisor, failure = self.supervise()
        (self.folder / worker.JOB).write_bytes(pickle.dumps(job, worker.PROTOCOL))
        try:
            result = session().serve(self.sdk.python, supervisor)
        except OSError as error:  # a timeout too
            raise KernelError([failure.of_program(error)]) from None
        if "binary" in result:
            return result
        if job["mode"] == "compiler" and find_neff(self.folder):
            return {"binary": {}}  # the public call goes on to execute, which needs a device
        with supervisor.log.open("ab") as log:
            log.writelines(compiler_log.read_bytes() for compiler_log in self.compiler_logs)
        if "status" in result:
            raise KernelError(failure.of_crash(result["status"]))
        raise KernelError(failure.of_error(result["error"], self.sdk))

    def _key(self, traced: str) -> str:
        """A digest of all that the compiler may see: everything but tensor arguments' values."""
        files = [*(f"{name}.py" for name in self.files), *self.bundle.constants]
        setting = self.files, traced, self.sdk.python, self.environment
        contents = [(self.folder / file).read_bytes() for file in files]
        whole = b"".join([repr(setting).encode(), self._job["bundle"], *contents])
        return hashlib.sha256(whole.replace(self._suffix.encode(), b"")).hexdigest()


def _clear(folder: Path, is_kept: bool) -> None:
    for array in folder.glob("*put_*.bin"):  # the encoders' input_N and output_N
        array.unlink()
    if not is_kept:
        shutil.rmtree(folder, ignore_errors=True)


MEASURE_VARIABLE = "WORKBENCH_MEASURE"
# The second is the same tool under its name before Neuron SDK 2.30.
PROFILERS = ("neuron-explorer", "neuron-profile")

# After the runtime has reset them, these chips' cores are reported to run slowly for so long.
SLOW_AFTER_RESET = ("trn1", "inf2")
RAMP_SECONDS = 4.0
_RESET_VARIABLE = "NEURON_RT_RESET_CORES"

_NO_DMA = "the profiler failed with DGE notifications, so DMA times are absent or too low"
_ON_ZEROS = "the profiler failed on the kernel's inputs, so it timed it on zeros"
_RESET = "the profiler had to reset the cores, which can make them 2.2 times slower"
_RAN = "The kernel itself ran, and its output stands"


def measure(job: SdkJob, result: Mapping[str, Any], findings: list[Finding]) -> Measurement | None:
    """The times of a run that has ended. Each step that fails adds a warning to `findings`."""
    supervisor, failure = job.supervise()
    tool, neff = job.sdk.find_tool(*PROFILERS), find_neff(job.folder)
    remarks: list[Finding] = []
    measured = None

    def call(stage: str, action: str, *options: str, **variables: str) -> None:
        supervisor.begin(stage)
        if status := supervisor.run([str(tool), action, "-n", str(neff), *options], **variables):
            raise ValueError(f"`{Path(str(tool)).name} {action}` ended with status {status}")

    core = worker.Core(claims_folder())
    try:
        if tool is None:
            raise FileNotFoundError(f"{PROFILERS[0]}, of aws-neuronx-tools, is not on PATH")
        if neff is None:
            raise ValueError("the SDK left no NEFF file to profile")
        supervisor.begin(worker.WAITING)
        supervisor.wait(lambda: core.take(_launches_at_once(job.settings)))
        for caveat in _capture(call, job.settings, result["binary"]["inputs"]):
            remarks.append(failure.finding("profiler-failed", caveat, "The time may be off"))
        tables = job.folder / "profile"
        options = ["--output-format=parquet", f"--output-file={tables}", "--ingest-only"]
        call("reading the profile", "view", "-s", "profile_exec_2.ntff", *options)
        profile = read_profile(tables, job.files)
        if not profile.total_ns:
            raise ValueError(" ".join(["The profile has no total time.", *profile.notes]))
        compile_ns = neff.stat().st_mtime_ns - result["start_ns"] if result["compiled"] else 0
        known_ns = compile_ns if 0 <= compile_ns <= result["call_ns"] else None
        measured = Measurement(profile.total_ns, result["call_ns"], known_ns, profile)
    except OSError as error:
        remarks.append(failure.of_program(error))
    except ValueError as error:
        remarks += [failure.finding("profiler-failed", str(error), _RAN), *failure.recognised()]
    finally:
        core.release()
    job.close()
    for remark in remarks:
        findings.append(replace(remark, severity=WARNING))
        warn_the_caller(remark.message)
    return measured


def _capture(call: Callable[..., None], settings: Settings, inputs: Mapping[str, str]) -> list[str]:
    """Try the truest way first, and say what had to be given up."""
    ideals = {_NO_DMA: ["--enable-dge-notifs"], _ON_ZEROS: [*itertools.chain(*inputs.items())]}
    if settings.target.name in SLOW_AFTER_RESET and not variable(_RESET_VARIABLE):
        # The worker has reset the cores. Once they have recovered, they are not reset again.
        time.sleep(max(session().last_reset + RAMP_SECONDS - time.monotonic(), 0))
        ideals[_RESET] = []
    # The second execution, as the first includes a warm-up.
    options = ["-s", "profile.ntff", "--num-exec=2", "--profile-nth-exec=2"]
    for count in range(len(ideals) + 1):
        for given_up in itertools.combinations(ideals, count):
            kept = {caveat: words for caveat, words in ideals.items() if caveat not in given_up}
            reset = {_RESET_VARIABLE: "0"} if _RESET in kept else {}
            try:
                call("profiling", "capture", *options, *itertools.chain(*kept.values()), **reset)
                return list(given_up)
            except ValueError as error:
                failure = error
    raise failure
