"""What a sweep returns, and the file from which it resumes, as docs/formats.md describes."""

from __future__ import annotations

import json
import os
import platform
import warnings
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from workbench.core.arguments import one_of
from workbench.core.process import files
from workbench.core.release import __version__
from workbench.core.rules import RULES
from workbench.core.showable import Card, Showable, badge, code, draw, quiet
from workbench.core.text import counted, duration, first_rows
from workbench.studies.sweep.study import (
    COLUMNS,
    DIGESTS,
    NOTHING_KNOWN,
    Fingerprints,
    Point,
    Result,
    Study,
    label,
)

if TYPE_CHECKING:
    import pandas as pd

_MOST_ROWS = 20
_MOST_OTHERS = 5
_NUMBERS = ("modelled_us", "modelled_low_us", "modelled_high_us", "measured_us", "max_error")
_TYPES = {"correct": "boolean", "errors": int, **dict.fromkeys(_NUMBERS, float)}

Row = tuple[Point, Result]


class Sweep(Showable):
    """`table` is a DataFrame with a row for each point, in the grid's order."""

    def __init__(self, kernel: str, done: Collection[Row], problem: list[str]) -> None:
        import pandas as pd  # late, to keep `import workbench` quick

        self.kernel = kernel
        self._points = [point for point, _ in done]
        self.swept = list(dict.fromkeys(name for point in self._points for name in point))
        self._problem = [name for name in problem if name in self.swept]
        rows = [{n: label(v) for n, v in point.items()} | result for point, result in done]
        measured = (name for _, result in done for name in result if name not in DIGESTS)
        columns = list(dict.fromkeys([*self.swept, *COLUMNS, *measured]))
        table = self.table = pd.DataFrame(rows, columns=columns).astype(_TYPES)
        # Measured times decide if every point that ran has one. The two kinds are never mixed.
        measured_us = table["measured_us"][table["error"] == ""]
        is_measured = len(measured_us) > 0 and measured_us.notna().all()
        self._time = "measured_us" if is_measured else "modelled_us"
        # Without a reference, a point that was not checked stands only where no other is sound.
        correct, found = table["correct"], table["findings"]
        sound = correct.fillna(found == "").astype(bool) & (table["errors"] == 0)
        unchecked = correct.isna() & (found == RULES["check-left-out"].code)
        self._sound = sound | (unchecked & ~self._most_of_problem(sound))
        limits = table["modelled_high_us"].where(table.index.isin(self.best_by().index))
        close = table["modelled_low_us"] <= self._most_of_problem(limits)
        table["ties_best"] = close & self._sound & limits.isna() & (not is_measured)

    @property
    def best(self) -> Point | None:
        """The grid values of the fastest correct point, or None if there is none."""
        return next((dict(self._points[row]) for row in self._fastest([]).index), None)

    def best_by(self, *names: str) -> pd.DataFrame:
        """The fastest correct row for each value of `names`: by default, each shape and target."""
        return self._fastest([one_of("each name", n, self.swept) for n in names] or self._problem)

    def plot(self, x: str | None = None, y: str | None = None) -> Any:
        """Column `y` (the time) against `x` (the longest axis), a line for each other setting."""
        if self.table.empty:
            raise ValueError("this sweep has no finished point to draw")
        return draw(self, x, y)

    def _fastest(self, by: Sequence[str]) -> pd.DataFrame:
        ranked = self.table[self._sound].dropna(subset=self._time)
        ranked = ranked.sort_values(self._time, kind="stable")
        return (ranked.drop_duplicates(list(by)) if by else ranked.head(1)).sort_index()

    def _most_of_problem(self, column: pd.Series) -> pd.Series:
        """For each point, the greatest value among those of its shape and target."""
        groups = [self.table[name] for name in self._problem] or np.zeros(len(column))
        return column.groupby(groups, dropna=False).transform("max")

    def _card(self) -> Card:
        table, best = self.table, self.best_by()
        solved = {self._spell(row, self._problem) for row in best.index}
        problems = dict.fromkeys(self._spell(row, self._problem) for row in table.index)
        lost = [(problem, "no point is right") for problem in problems if problem not in solved]
        tied = table[table["ties_best"]].sort_values("modelled_us", kind="stable")
        reasons = table.loc[~self._sound, ["error", "mismatch", "findings"]].itertuples()
        ruled_out = [(self._spell(row), next(filter(None, why), "")) for row, *why in reasons]
        is_clean = len(best) and not ruled_out and not any(best["findings"])
        return Card(
            f"sweep of {self.kernel},",
            _lines("best", self._timed(best) + lost, _MOST_ROWS) if len(best) else None,
            None if len(best) else badge("no point is both correct and timed", "warning", ""),
            _lines("too close for the model to tell", self._timed(tied), _MOST_OTHERS),
            _lines("ruled out", ruled_out, _MOST_OTHERS),
            note=_counts(table),
            tone="good" if is_clean else "warning",
        )

    def _spell(self, row: int, names: Sequence[str] | None = None) -> str:
        point = self._points[row]
        return ", ".join(f"{n}={label(point.get(n))}" for n in (point if names is None else names))

    def _timed(self, rows: pd.DataFrame) -> list[tuple[str, str]]:
        lines = []
        for number, row in rows.iterrows():
            said = f"{duration(row[self._time] * 1e3)} {self._time.removesuffix('_us')}"
            low, high = row["modelled_low_us"] * 1e3, row["modelled_high_us"] * 1e3
            if self._time == "modelled_us" and low < high:  # an older file has no range
                said += f" ({duration(low)} to {duration(high)}), bottleneck {row['bottleneck']}"
            if row["findings"]:
                said += f", but it has findings: {row['findings']}"
            lines.append((self._spell(number), said))
        return lines


def _lines(kind: str, points: Sequence[tuple[str, str]], most: int) -> list[object]:
    shown = first_rows(points, most)
    return [(quiet(kind, ": "), code(point), said and f": {said}") for point, said in shown]


def _counts(table: pd.DataFrame) -> str:
    correct, failed = table["correct"], table["error"] != ""
    found = {
        "right": correct.sum(),
        "wrong": (~correct & ~failed).sum(),
        "not compared": correct.isna().sum(),
        "with findings": ((table["findings"] != "") & ~failed).sum(),
        "failed": failed.sum(),
    }
    kinds = ", ".join(f"{count:,} {kind}" for kind, count in found.items() if count)
    return f"{counted(len(correct), 'point')}: {kinds}" if kinds else "no points"


FORMAT = "nki-workbench sweep"
_VERSION = 3
_LONGEST_LINE = 2**24
_COLUMNS_OF_VERSION_1 = NOTHING_KNOWN.keys() - {"modelled_low_us", "modelled_high_us"}
_RELEASES = {"workbench": __version__, "python": ".".join(platform.python_version_tuple()[:2])}


class _Contents(NamedTuple):
    header: dict[str, Any]
    studies: list[str]  # the header's digest, then those that the sweep itself changed it to
    rows: dict[str, Row]  # by key
    end: int  # of the last whole record
    ends_its_line: bool


def _read(path: Path) -> _Contents:
    with path.open("rb") as file:
        line = file.readline(_LONGEST_LINE)
        header = _parse(line)
        files.check_header(header, FORMAT, _VERSION, path)
        studies, rows, end, last = [header.get("study")], {}, len(line), line
        for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE), b""), 2):
            match _parse(line):
                case {"study": study} if study != studies[0]:
                    pass  # from a sweep that began on this name at the same moment
                case {"key": str(key), "point": dict(point), "result": dict(result)} if _is_row(
                    point, result
                ):
                    rows[key] = point, NOTHING_KNOWN | result
                case {"also": str(study)}:
                    studies.append(study)
                case None if not line.endswith(b"\n") and not file.peek(1):
                    break  # the process ended in the middle of a write
                case _ if line.strip():
                    raise files.UnreadableFile(
                        f"{path} is damaged at line {number}: remove that line"
                    )
            end, last = end + len(line), line
    return _Contents(header, studies, rows, end, last.endswith(b"\n"))


def _is_row(point: Point, result: Result) -> bool:
    is_plain = not any(isinstance(v, list | dict) for v in (*point.values(), *result.values()))
    return is_plain and result.keys() >= _COLUMNS_OF_VERSION_1


def load_sweep(path: str | os.PathLike[str]) -> Sweep:
    header, _, rows, *_ = _read(files.users_path(path))
    with files.naming_damage(path, "a sweep's file"):
        return Sweep(header["kernel"], rows.values(), header.get("problem", ["target"]))


class Journal:
    """Opens the study's file, or starts it. `stored` has results by their points' positions."""

    def __init__(self, path: str | os.PathLike[str], study: Study, points: list[Point]) -> None:
        self._path, self._points, digests = files.users_path(path), points, Fingerprints()
        self._digest = lambda: digests.of_study((__version__, vars(study)))
        digest = self._digest()
        if not (self._path.is_file() and self._path.stat().st_size):
            problem = study.problem_names(points[0])
            about = {"kernel": study.name, "study": digest, "problem": problem, **_RELEASES}
            with files.replacing(path) as file:
                file.write(_line(format=FORMAT, version=_VERSION, **about))
        self._contents = _read(self._path)
        if digest not in self._contents.studies:
            raise ValueError(
                f"{self._path} holds another sweep: {_why_another(self._contents.header)}. wb.load "
                "still opens it. To start again, name another file or remove this one"
            )
        self._keys = list(map(digests.of_values, points))  # now, as a run may change their values
        rows = (self._contents.rows.get(key or "") for key in self._keys)
        self.stored = {n: row[1] for n, row in enumerate(rows) if row and not row[1]["error"]}
        # Held until `close`, so that a later file of the same name gets none of these points.
        self._file = self._path.open("ab", buffering=0)
        if self._path.stat().st_size > self._contents.end:
            self._contents = _read(self._path)  # another process may have added to it since
            self._file.truncate(self._contents.end)
        if not self._contents.ends_its_line:
            self._file.write(b"\n")

    def add(self, number: int, result: Result) -> None:
        point = {name: label(value) for name, value in self._points[number].items()}
        self._append(key=self._keys[number] or f"point {number}", point=point, result=result)

    def close(self) -> None:
        with self._file:
            # A memo that `inputs` fills will have changed it.
            if (digest := self._digest()) not in self._contents.studies:
                self._append(also=digest)
            mine = os.fstat(self._file.fileno())
        if not (self._path.exists() and os.path.samestat(mine, self._path.stat())):
            message = f"{self._path} was removed or replaced, so this sweep's points are not in it"
            warnings.warn(message, stacklevel=2)

    def _append(self, **record: Any) -> None:
        line = _line(study=self._contents.studies[0], **record)
        if self._file.write(line) < len(line):
            raise OSError(f"cannot add to {self._path}: its disk is full")


def _why_another(header: dict[str, Any]) -> str:
    if header["version"] < _VERSION:
        return "an earlier release of the workbench wrote it, and its times would differ"
    for name, now in _RELEASES.items():
        if header.get(name) != now:
            return f"it is from {name} {header.get(name)}, not {now}"
    return "the kernel, inputs, reference, measure or settings have changed since"


def _line(**record: Any) -> bytes:
    return json.dumps(record).encode() + b"\n"


def _parse(line: bytes) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None
