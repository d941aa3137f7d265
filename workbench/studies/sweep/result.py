"""What a sweep returns, and the file from which it resumes, as docs/formats.md describes."""

from __future__ import annotations

import json
import os
import platform
import warnings
from collections.abc import Iterator, Sequence
from functools import singledispatch
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from workbench.core.arguments import one_of
from workbench.core.process import files
from workbench.core.release import __version__
from workbench.core.rules import RULES
from workbench.core.showable import Card, Showable, Table, Unprinted, badge
from workbench.core.text import counted, duration, first_rows
from workbench.studies.sweep.study import COLUMNS, DATA_DIGEST, NOTHING_KNOWN, Point, Result, label

if TYPE_CHECKING:
    import pandas as pd

_MOST_ROWS = 20
_TIES_IN_TEXT = 3
_NUMBERS = ("modelled_us", "modelled_low_us", "modelled_high_us", "measured_us", "max_error")
_TYPES = {"correct": "boolean", "errors": int, **dict.fromkeys(_NUMBERS, float)}


@singledispatch
def draw(result: object, x: str | None, y: str | None) -> Any:
    """`display` registers the picture, as it does the card."""
    raise NotImplementedError


class Sweep(Showable):
    """`table` is a DataFrame with a row for each point, in the grid's order."""

    def __init__(
        self, kernel: str, points: list[Point], results: list[Result], problem: list[str]
    ) -> None:
        import pandas as pd  # late, to keep `import workbench` quick

        self.kernel = kernel
        self.swept = list(dict.fromkeys(name for point in points for name in point))
        self._points = points
        self._problem = [name for name in problem if name in self.swept]
        rows = [
            {**{name: label(value) for name, value in point.items()}, **result}
            for point, result in zip(points, results, strict=True)
        ]
        measured = (name for result in results for name in result if name != DATA_DIGEST)
        columns = list(dict.fromkeys([*self.swept, *COLUMNS, *measured]))
        self.table = pd.DataFrame(rows, columns=columns).astype(_TYPES)
        self.table["ties_best"] = self._ties()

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
        time = time_column(self.table)
        ranked = self.table[can_be_best(self.table)].dropna(subset=time)
        ranked = ranked.sort_values(time, kind="stable")
        return (ranked.drop_duplicates(list(by)) if by else ranked.head(1)).sort_index()

    def _ties(self) -> pd.Series:
        """The points that could be best, and whose range of times meets that of their best."""
        table, best = self.table, self.best_by()
        limits = table["modelled_high_us"].where(table.index.isin(best.index))
        groups = [table[name] for name in self._problem] or [0] * len(table)
        close = table["modelled_low_us"] <= limits.groupby(groups, dropna=False).transform("max")
        modelled = time_column(table) == "modelled_us"
        return close & can_be_best(table) & limits.isna() & modelled

    def _card(self) -> Card:
        best, tied, reasons = _winners(self), _tied(self), _ruled_out(self)
        parts: list[object] = []
        if best:
            shown = first_rows(best, _MOST_ROWS)
            lines = (f"best: {point}: {time}" if time else point for point, time, _ in shown)
            parts.append(Unprinted(_points(best, "best", "time", "bottleneck"), "\n".join(lines)))
        else:
            parts.append(badge("no point is both correct and timed", "warning", printed=""))
        if tied:
            title = f"{len(tied):,} too close to the best for the model to tell"
            first = "; ".join(point for point, _ in first_rows(tied, _TIES_IN_TEXT))
            folded = Card(title, _points(tied, "point", "time"))
            parts.append(Unprinted(folded, f"too close for the model to tell: {first}"))
        if reasons:
            table = _points(reasons, "ruled out", "why")
            listed = Card(f"{len(reasons):,} ruled out", table) if best else table
            parts.append(Unprinted(listed, f"ruled out first: {': '.join(reasons[0])}"))
        counts = _counts(self.table)
        return Card(
            f"Sweep of {self.kernel}",
            *parts,
            note=counts,
            tone="good" if best and not reasons else "warning",
            headline=f"sweep of {self.kernel}, {counts}",
        )


def _points(rows: Sequence[Sequence[str]], *header: str) -> Table:
    return Table(header, first_rows(rows, _MOST_ROWS), code=[0])


def time_column(table: pd.DataFrame) -> str:
    """Measured times if every point that ran has one. The two kinds are never mixed."""
    ran = table[table["error"] == ""]
    return "measured_us" if len(ran) and ran["measured_us"].notna().all() else "modelled_us"


def can_be_best(table: pd.DataFrame) -> pd.Series:
    """Right and with no error found or, where there was no reference, with no fault at all."""
    is_clean = table["findings"].isin(["", RULES["check-left-out"].code])
    return table["correct"].fillna(is_clean).astype(bool) & (table["errors"] == 0)


def _spell(result: Sweep, row: int, names: Sequence[str] | None = None) -> str:
    point = result._points[row]
    return ", ".join(
        f"{name}={label(point.get(name))}" for name in (point if names is None else names)
    )


def _time(table: pd.DataFrame, row: int, column: str) -> str:
    us, low, high = (table[name][row] for name in (column, "modelled_low_us", "modelled_high_us"))
    said = f"{duration(us * 1e3)} {column.removesuffix('_us')}"
    has_range = column == "modelled_us" and low < high  # an older file has none
    return f"{said} ({duration(low * 1e3)} to {duration(high * 1e3)})" if has_range else said


def _winners(result: Sweep) -> list[tuple[str, str, str]]:
    """Each best point, its time and its bottleneck, as text."""
    table, time = result.table, time_column(result.table)
    rows = result.best_by().index
    won = [(_spell(result, row), _time(table, row, time), table["bottleneck"][row]) for row in rows]
    problems = [_spell(result, row, result._problem) for row in table.index]
    solved = {problems[row] for row in rows}
    lost = [problem for problem in dict.fromkeys(problems) if problem not in solved]
    return won and won + [(problem, "no point is right", "") for problem in lost]


def _tied(result: Sweep) -> list[tuple[str, str]]:
    rows = result.table[result.table["ties_best"]].sort_values("modelled_us", kind="stable").index
    return [(_spell(result, row), _time(result.table, row, "modelled_us")) for row in rows]


def _ruled_out(result: Sweep) -> list[tuple[str, str]]:
    reasons = result.table.loc[~can_be_best(result.table), ["error", "mismatch", "findings"]]
    return [
        (_spell(result, row), next(filter(None, why), "")) for row, *why in reasons.itertuples()
    ]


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
        files.check_header(header, FORMAT, _VERSION, path)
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
                    raise files.UnreadableFile(
                        f"{path} is damaged at line {number}: remove that line"
                    )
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
    header, _, rows, *_ = _read(files.users_path(path))
    points, results = ([row[side] for row in rows.values()] for side in (0, 1))
    with files.naming_damage(path, "a sweep's file"):
        return Sweep(header["kernel"], points, results, header.get("problem", ["target"]))


class Journal:
    """Opens the file of the study with this fingerprint, or starts it."""

    def __init__(
        self, path: str | os.PathLike[str], kernel: str, study: str, problem: list[str]
    ) -> None:
        self._path = files.users_path(path)
        if not (self._path.is_file() and self._path.stat().st_size):
            about = {"kernel": kernel, "study": study, "problem": problem, **_releases()}
            with files.replacing(path) as file:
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
