"""The SDK's processes: a worker that lasts as long as the notebook, and programs that do not."""

from __future__ import annotations

import atexit
import contextlib
import functools
import json
import os
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from workbench.core.platform.environment import timeout_seconds
from workbench.core.process.files import scratch_folder
from workbench.core.process.progress import progress_bar
from workbench.runners.sdk import worker

QUIET_SECONDS = 3.0  # progress is shown only after this long
IDLE_SECONDS = 30.0  # after so long without a launch, a worker frees its core

_POLL_SECONDS = 0.01

Process = subprocess.Popen[bytes]


def claims_folder() -> str:
    """Where this user's processes claim the cores."""
    return os.path.join(tempfile.gettempdir(), f"workbench-cores-{os.getuid()}")


def _end(process: Process) -> None:
    """Also after a clean exit or a crash: the compiler's children may still be there."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.communicate()


class Supervisor:
    """The programs of one launch, or of one measurement. They share a folder and a deadline."""

    def __init__(self, title: str, folder: Path, environment: Mapping[str, str]) -> None:
        self.folder, self.environment = folder, environment
        self.log = folder / worker.LOG
        self.seconds = timeout_seconds()
        self._title = title
        self._start = time.monotonic()

    @property
    def stage(self) -> str:
        return (self.folder / worker.STAGE).read_text()

    @functools.cached_property
    def lasting_log(self) -> Path:
        """A name for the log that outlasts the session."""
        self.log.touch()
        if not self.log.is_relative_to(session().scratch):
            return self.log
        (link := Path(tempfile.mkdtemp(prefix="workbench-"), worker.LOG)).hardlink_to(self.log)
        return link

    def begin(self, stage: str) -> None:
        (self.folder / worker.STAGE).write_text(stage)

    def start(self, command: Sequence[str], **variables: str) -> Process:
        with self.log.open("ab") as log:
            return subprocess.Popen(
                command,
                cwd=self.folder,
                env={**self.environment, **variables},
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def run(self, command: Sequence[str], **variables: str) -> int:
        process = self.start(command, **variables)
        try:
            self.wait(lambda: process.poll() is not None)
        finally:
            _end(process)
        return process.returncode

    def wait(self, is_done: Callable[[], object]) -> None:
        """Raises TimeoutError at the deadline."""
        with progress_bar(bar_format="{desc}", delay=QUIET_SECONDS) as line:
            while not is_done():
                elapsed = time.monotonic() - self._start
                if elapsed > self.seconds:
                    raise TimeoutError
                status = f"{self._title}: {self.stage}, {elapsed:.0f} s so far"
                line.set_description_str(status, refresh=False)
                line.update()
                time.sleep(_POLL_SECONDS)


class Session:
    """What one Python process keeps between launches. Its threads take turns."""

    def __init__(self) -> None:
        self._exits = contextlib.ExitStack()
        self.scratch = self._exits.enter_context(scratch_folder())
        self.binaries: dict[str, dict[str, Any]] = {}  # by all that went into their compile
        self.last_reset = 0.0  # of the cores, by the monotonic clock
        self.turn = threading.Lock()
        self._imported: dict[str, int] = {}  # each file that a worker has read, as it was then
        self._worker: Process | None = None
        self._setting: object = None
        atexit.register(self.close)

    def close(self) -> None:
        self._dismiss()
        self._exits.close()

    def _dismiss(self) -> None:
        if self._worker:
            _end(self._worker)
        self._worker = None

    def forget_if_edited(self) -> None:
        """A library, or a module that a kernel's body imports, stays loaded in a worker."""
        files = self._imported.items()
        if any(os.path.exists(f) and os.stat(f).st_ctime_ns != then for f, then in files):
            self._dismiss()
            self.binaries, self._imported = {}, {}

    def serve(self, python: str, supervisor: Supervisor, hidden: list[str]) -> dict[str, Any]:
        """The result of the job in the supervisor's folder. After a crash, only a "status"."""
        setting = python, supervisor.environment, hidden
        if setting != self._setting:  # the SDK reads its settings as it is imported
            self._dismiss()
        supervisor.begin(starting := "starting the SDK")
        artifacts, file = self.scratch / "artifacts", supervisor.folder / worker.RESULT
        artifacts.mkdir()
        is_new, self._setting = self._worker is None, setting
        command = [python, worker.__file__, claims_folder(), str(IDLE_SECONDS), *hidden]
        try:
            process = self._worker or supervisor.start(command, NKI_ARTIFACTS_DIR=str(artifacts))
            self._worker = process
            assert process.stdin
            with contextlib.suppress(BrokenPipeError):
                os.write(process.stdin.fileno(), f"{json.dumps(str(file.parent))}\n".encode())
            supervisor.wait(lambda: file.exists() or process.poll() is not None)
        finally:
            if not file.exists():
                self._dismiss()
            if artifacts.exists():  # the compiler refuses a folder that has been used
                shutil.move(artifacts, tempfile.mkdtemp(dir=supervisor.folder))
        if not file.exists():
            has_retired = not is_new and supervisor.stage == starting  # to free its core
            status = {"status": process.returncode}
            return self.serve(python, supervisor, hidden) if has_retired else status
        result: dict[str, Any] = json.loads(file.read_text())
        self._imported = result["imported"] | self._imported
        if result["has_core"] and not result["had_core"]:
            self.last_reset = time.monotonic()
        if "error" in result and result["has_core"] and find_neff(supervisor.folder):
            self._dismiss()  # after a fault on the device, only a new runtime is known to be sound
        return result


def find_neff(folder: Path) -> Path | None:
    """The compiled kernel, once the compiler has written it."""
    found = [*folder.rglob(worker.NEFF), *sorted(folder.rglob("*.neff"))]
    return next((file for file in found if file.stat().st_size), None)


session = functools.cache(Session)
os.register_at_fork(after_in_child=session.cache_clear)
