"""One launch in the SDK's own Python: its folder, its environment and its worker process."""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from workbench.core.findings import KernelError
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
from workbench.runners.sdk import worker
from workbench.runners.sdk.bundle import Bundle, naming
from workbench.runners.sdk.failures import Failure
from workbench.runners.sdk.process import Supervisor
from workbench.runners.settings import Settings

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
