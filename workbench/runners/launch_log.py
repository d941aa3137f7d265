"""Reports each launch: to listeners in this process, and to the logs of the processes above it."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import astuple
from pathlib import Path
from typing import Any, NamedTuple

from workbench.core.findings import Finding
from workbench.core.platform.environment import variable
from workbench.core.trace import Trace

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
        entries = list(map(json.loads, lines))
        self.supplied.update(entry for entry in entries if isinstance(entry, str))
        return [
            Launched(entry[0], entry[1], [_finding(*fields) for fields in entry[2]])
            for entry in entries
            if isinstance(entry, list)
        ]


def _finding(code: str, severity: str, message: str, stack: list[Any], *rest: Any) -> Finding:
    return Finding(code, severity, message, tuple(map(tuple, stack)), *rest)


def is_heard() -> bool:
    return bool(listeners or variable(LOG_VARIABLE))


def log_launch(trace: Trace | None, findings: Sequence[Finding], finished: bool = True) -> None:
    """`trace` is None for further findings of a launch that is logged already."""
    if variable(LOG_VARIABLE):
        _append([os.getpid(), finished, [astuple(finding) for finding in findings]])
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
