"""Clears away scratch files and child processes, also after this process has been killed."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

# The pipe closes without a line only if its writer died.
_WAIT_THEN_RUN = 'read -r _ || exec "$@"'


@contextlib.contextmanager
def if_killed(*command: str) -> Iterator[None]:
    """Run `command` if this process dies within the block, where no `finally` would."""
    if os.name != "posix":
        yield
        return
    arguments = ["/bin/sh", "-c", _WAIT_THEN_RUN, "sh", *command]
    watcher = subprocess.Popen(
        arguments, stdin=subprocess.PIPE, env={"PATH": os.defpath}, start_new_session=True
    )
    try:
        yield
    finally:
        watcher.communicate(b"\n")


def ending_with_us(process: int) -> contextlib.AbstractContextManager[None]:
    return if_killed("sh", "-c", f"kill -s KILL {process} 2>/dev/null")


@contextlib.contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """A private folder, by default among the temporary files, that does not outlast the block."""
    folder = Path(parent or tempfile.gettempdir(), f".workbench-{secrets.token_hex(6)}").absolute()
    with if_killed("rm", "-rf", str(folder)):
        folder.mkdir(0o700)
        try:
            yield folder
        finally:
            shutil.rmtree(folder)
