"""Modelled against measured."""

from __future__ import annotations

import itertools
import statistics
from dataclasses import dataclass
from typing import NamedTuple

from workbench.core import text

MEDIAN_ERROR_BOUND = 0.2
FACTOR_BOUND = 2.0
# Variants that differ by more than this on the device must come in the same order in the model.
DISTINCT = 1.2


class Row(NamedTuple):
    name: str
    family: str  # variants of one kernel at one size share it; empty for a single instruction
    target: str
    measured_ns: float
    modelled_ns: float
    role: str  # calibration, check or held out; for an outside kernel, open or set aside
    source: str

    @property
    def error(self) -> float:
        return self.modelled_ns / self.measured_ns - 1

    @property
    def factor(self) -> float:
        return max(self.modelled_ns / self.measured_ns, self.measured_ns / self.modelled_ns)


@dataclass(frozen=True, repr=False)
class Report:
    """The summary figures cover the whole kernels, not the single instructions."""

    kernels: tuple[Row, ...]
    instructions: tuple[Row, ...]
    extrapolated: bool

    @property
    def median_error(self) -> float:
        return statistics.median(abs(row.error) for row in self.kernels)

    @property
    def worst_factor(self) -> float:
        return max(row.factor for row in self.kernels)

    @property
    def misordered(self) -> list[tuple[Row, Row]]:
        """Variants, the faster on the device first, that the model does not put in that order."""
        return [(a, b) for a, b in self.distinct_pairs() if a.modelled_ns >= b.modelled_ns]

    @property
    def ok(self) -> bool:
        within = self.median_error <= MEDIAN_ERROR_BOUND and self.worst_factor <= FACTOR_BOUND
        return within and not self.misordered

    def distinct_pairs(self) -> list[tuple[Row, Row]]:
        return [
            (a, b)
            for a, b in itertools.permutations(self.kernels, 2)
            if a.family == b.family and b.measured_ns > DISTINCT * a.measured_ns
        ]

    def labels(self) -> list[str]:
        """The line of a picture on which each kernel stands."""
        return [row.name for row in self.kernels]

    def summary(self) -> list[str]:
        pairs = len(self.distinct_pairs())
        lines = [f"{len(self.kernels)} whole kernels: {errors_of(self.kernels)}"]
        for role in dict.fromkeys(sorted(row.role for row in self.kernels)):
            rows = tuple(row for row in self.kernels if row.role == role)
            lines.append(f"{len(rows)} of them {role}: {errors_of(rows)}")
        lines.append(
            f"{pairs - len(self.misordered)} of {pairs} pairs of variants in the right order"
        )
        if self.extrapolated:
            lines.append("long kernels are extrapolated from the first turns of their loops")
        return lines

    def __repr__(self) -> str:
        tables = (
            text.table(*cells(title, rows), right=(2, 3, 4))
            for title, rows in (("kernel", self.kernels), ("instruction", self.instructions))
        )
        return "\n\n".join([*tables, "\n".join(self.summary())])


def cells(title: str, rows: tuple[Row, ...]) -> tuple[list[str], list[list[str]]]:
    return [title, "target", "measured", "modelled", "error", "role"], [
        [
            row.name,
            row.target,
            text.duration(row.measured_ns),
            text.duration(row.modelled_ns),
            f"{row.error:+z.0%}",
            row.role,
        ]
        for row in rows
    ]


def errors_of(rows: tuple[Row, ...]) -> str:
    median = statistics.median(abs(row.error) for row in rows)
    return f"median error {median:.1%}, worst {max(row.factor for row in rows):.2f} times off"
