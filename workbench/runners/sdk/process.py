"""Runs the SDK's programs, so that none of them outlives its run."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

from workbench.core.platform.environment import timeout_seconds
from workbench.core.process.progress import progress_bar
from workbench.runners.sdk.worker import STAGE

QUIET_SECONDS = 3.0  # progress is shown only after this long

_POLL_SECONDS = 0.25


class Supervisor:
    """The programs of one run. They share a folder, an environment, a log and a deadline."""

    def __init__(self, title: str, folder: Path, environment: Mapping[str, str]) -> None:
        self.folder = folder
        self.log = folder / "full.log"
        self.seconds = timeout_seconds()
        self._title = title
        self._environment = environment
        self._start = time.monotonic()

    @property
    def stage(self) -> str:
        return (self.folder / STAGE).read_text()

    def run(
        self,
        stage: str,
        command: Sequence[str],
        output: IO[bytes] | None = None,
        variables: Mapping[str, str] | None = None,
    ) -> int:
        """Return the exit status. Raises TimeoutError at the deadline."""
        (self.folder / STAGE).write_text(stage)
        with (
            self.log.open("ab") as log,
            subprocess.Popen(
                command,
                cwd=self.folder,
                env={**self._environment, **(variables or {})},
                stdin=subprocess.PIPE,
                stdout=output or log,
                stderr=log,
                start_new_session=True,
            ) as process,
        ):
            try:
                return self._wait(process)
            finally:
                # Also after a clean exit or a crash: the compiler's children may still be there.
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()

    def _wait(self, process: subprocess.Popen[bytes]) -> int:
        with progress_bar(bar_format="{desc}", delay=QUIET_SECONDS) as line:
            while True:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    return process.wait(_POLL_SECONDS)
                elapsed = time.monotonic() - self._start
                if elapsed > self.seconds:
                    raise TimeoutError
                status = f"{self._title}: {self.stage}, {elapsed:.0f} s so far"
                line.set_description_str(status, refresh=False)
                line.update()
