"""What a sweep returns: its table, and the ranking of its points."""

from __future__ import annotations

from collections.abc import Sequence
from functools import singledispatch
from typing import TYPE_CHECKING, Any

from workbench.analysis.checks.checked_run import NOT_CHECKED
from workbench.core.arguments import one_of
from workbench.core.showable import Card, Showable, Table, Unprinted, badge
from workbench.core.text import counted, duration, first_rows
from workbench.studies.sweep.study import COLUMNS, DATA_DIGEST, Point, Result, label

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
    is_clean = table["findings"].isin(["", NOT_CHECKED.code])
    return table["correct"].fillna(is_clean).astype(bool) & (table["errors"] == 0)


def _spell(result: Sweep, row: int) -> str:
    return ", ".join(f"{name}={label(value)}" for name, value in result._points[row].items())


def _time(table: pd.DataFrame, row: int, column: str) -> str:
    us, low, high = (table[name][row] for name in (column, "modelled_low_us", "modelled_high_us"))
    said = f"{duration(us * 1e3)} {column.removesuffix('_us')}"
    has_range = column == "modelled_us" and low < high  # an older file has none
    return f"{said} ({duration(low * 1e3)} to {duration(high * 1e3)})" if has_range else said


def _winners(result: Sweep) -> list[tuple[str, str, str]]:
    """Each best point, its time and its bottleneck, as text."""
    table, time = result.table, time_column(result.table)
    rows = result.best_by().index
    return [
        (_spell(result, row), _time(table, row, time), table["bottleneck"][row]) for row in rows
    ]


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
