"""Keep a run in a file, and open it elsewhere. The format is in docs/formats.md."""

from __future__ import annotations

import json
import os
import zipfile
from collections.abc import Callable
from typing import Any

from workbench.core.platform.environment import MAX_BYTES_VARIABLE, max_bytes
from workbench.core.process.files import (
    UnreadableFile,
    check_header,
    naming_damage,
    replacing,
    users_path,
)
from workbench.runners.run import Run
from workbench.runners.saving.records import run_from_record, run_record

_FORMAT = "nki-workbench run"
_VERSION = 3
_HEADER, _RUN = "header.json", "run.json"


def save(run: Run, path: str | os.PathLike[str]) -> None:
    """Write a run's output, trace, findings, kernel's source and measured times, atomically."""
    if not isinstance(run, Run):
        raise TypeError(f"save takes a Run and then a path, not {type(run).__name__} first")
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:

        def add(name: str, content: Any, compression: int = zipfile.ZIP_DEFLATED) -> None:
            # A bare ZipInfo has a fixed date, so that one run always gives the same bytes.
            archive.writestr(zipfile.ZipInfo(name), content, compression)

        def add_array(content: memoryview) -> str:
            name = f"arrays/{len(archive.filelist)}"
            add(name, content, zipfile.ZIP_STORED)
            return name

        add(_HEADER, json.dumps({"format": _FORMAT, "version": _VERSION}))
        add(_RUN, json.dumps(run_record(run, add_array), separators=(",", ":"), allow_nan=False))


def load(path: str | os.PathLike[str]) -> Run:
    """Open a saved run. Nothing in the file is executed, and the kernel is not needed."""
    with (
        users_path(path).open("rb") as file,
        naming_damage(path, "a saved run or sweep"),
        zipfile.ZipFile(file) as archive,
    ):
        read = _bounded_reader(archive, path)
        check_header(json.loads(read(_HEADER)), _FORMAT, _VERSION, path)
        return run_from_record(json.loads(read(_RUN)), read)


def _bounded_reader(
    archive: zipfile.ZipFile, path: str | os.PathLike[str]
) -> Callable[[str], bytes]:
    limit, unpacked = max_bytes(), 0

    def read(name: str) -> bytes:
        nonlocal unpacked
        size = archive.getinfo(name).file_size
        unpacked += size
        if unpacked > limit:
            raise UnreadableFile(
                f"{path} unpacks to more than the limit of {limit:,} bytes. "
                f"If it is meant to be that large, raise {MAX_BYTES_VARIABLE}"
            )
        with archive.open(name) as member:
            return member.read(size + 1)  # one more reaches the end, where the checksum is tested

    return read
