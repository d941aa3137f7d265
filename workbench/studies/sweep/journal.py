"""The file from which a sweep resumes: JSON Lines, as docs/formats.md describes."""

from __future__ import annotations

import json
import os
import platform
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from workbench.core.process.files import (
    UnreadableFile,
    check_header,
    naming_damage,
    replacing,
    users_path,
)
from workbench.core.release import __version__
from workbench.studies.sweep.result import Sweep
from workbench.studies.sweep.study import NOTHING_KNOWN, Point, Result, label

FORMAT = "nki-workbench sweep"
_VERSION = 3
_LONGEST_LINE = 2**24
_COLUMNS_OF_VERSION_1 = NOTHING_KNOWN.keys() - {"modelled_low_us", "modelled_high_us"}


def _releases() -> dict[str, str]:
    return {"workbench": __version__, "python": ".".join(platform.python_version_tuple()[:2])}


class _Contents(NamedTuple):
    header: dict[str, Any]
    studies: list[str]  # the header's digest, then those that the sweep itself changed it to
    rows: dict[str, tuple[Point, Result]]  # by key
    end: int  # of the last whole record
    ends_its_line: bool


def _read(path: Path) -> _Contents:
    with path.open("rb") as file:
        line = file.readline(_LONGEST_LINE)
        header = _parse(line)
        check_header(header, FORMAT, _VERSION, path)
        studies, rows, end, last = [header.get("study")], {}, len(line), line
        for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE), b""), 2):
            match _parse(line):
                case {"study": study} if study != studies[0]:
                    pass  # from a sweep that began on this name at the same moment
                case {"key": _} as record if row := _row(record):
                    rows[row.key] = row.point, NOTHING_KNOWN | row.result
                case {"also": str(study)}:
                    studies.append(study)
                case None if not line.endswith(b"\n") and not file.peek(1):
                    break  # the process ended in the middle of a write
                case _ if line.strip():
                    raise UnreadableFile(f"{path} is damaged at line {number}: remove that line")
            end, last = end + len(line), line
    return _Contents(header, studies, rows, end, last.endswith(b"\n"))


class _Row(msgspec.Struct):
    key: str
    point: dict[str, bool | int | float | str | None]
    result: dict[str, bool | int | float | str | None]


def _row(record: object) -> _Row | None:
    try:
        row = msgspec.convert(record, _Row)
    except msgspec.ValidationError:
        return None
    return row if row.result.keys() >= _COLUMNS_OF_VERSION_1 else None


def load_sweep(path: str | os.PathLike[str]) -> Sweep:
    header, _, rows, *_ = _read(users_path(path))
    points, results = ([row[side] for row in rows.values()] for side in (0, 1))
    with naming_damage(path, "a sweep's file"):
        return Sweep(header["kernel"], points, results, header.get("problem", ["target"]))


class Journal:
    """Opens the file of the study with this fingerprint, or starts it."""

    def __init__(
        self, path: str | os.PathLike[str], kernel: str, study: str, problem: list[str]
    ) -> None:
        self._path = users_path(path)
        if not (self._path.is_file() and self._path.stat().st_size):
            about = {"kernel": kernel, "study": study, "problem": problem, **_releases()}
            with replacing(path) as file:
                file.write(_line(format=FORMAT, version=_VERSION, **about))
        self._contents = _read(self._path)
        if study not in self._contents.studies:
            raise ValueError(
                f"{self._path} holds another sweep: {'; '.join(self._differences())}. wb.load "
                "still opens it. To start again, name another file or remove this one"
            )
        self.finished = {
            key: result for key, (_, result) in self._contents.rows.items() if not result["error"]
        }
        # Held until `close`, so that a later file of the same name gets none of these points.
        self._file = self._path.open("ab", buffering=0)
        if self._path.stat().st_size > self._contents.end:
            self._contents = _read(self._path)  # another process may have added to it since
            self._file.truncate(self._contents.end)
        if not self._contents.ends_its_line:
            self._file.write(b"\n")

    def _differences(self) -> Iterator[str]:
        header = self._contents.header
        changed = {name: now for name, now in _releases().items() if header.get(name) != now}
        if header["version"] < _VERSION:
            yield "an earlier release of the workbench wrote it, and its times would differ"
        elif changed:
            yield from (f"it is from {n} {header.get(n)}, not {now}" for n, now in changed.items())
        else:
            yield "the kernel, inputs, reference, measure or settings have changed since"

    def add(self, key: str, point: Point, result: Result) -> None:
        readable = {name: label(value) for name, value in point.items()}
        self._append(key=key, point=readable, result=result)

    def close(self, study: str) -> None:
        """`study` is its fingerprint now, which a memo that `inputs` fills will have changed."""
        with self._file:
            if study not in self._contents.studies:
                self._append(also=study)
            mine = os.fstat(self._file.fileno())
        if not (self._path.exists() and os.path.samestat(mine, self._path.stat())):
            message = f"{self._path} was removed or replaced, so this sweep's points are not in it"
            warnings.warn(message, stacklevel=2)

    def _append(self, **record: Any) -> None:
        line = _line(study=self._contents.studies[0], **record)
        if self._file.write(line) < len(line):
            raise OSError(f"cannot add to {self._path}: its disk is full")


def _line(**record: Any) -> bytes:
    return json.dumps(record).encode() + b"\n"


def _parse(line: bytes) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None
