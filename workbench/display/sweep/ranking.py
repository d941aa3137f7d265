"""Picks the best rows of a sweep's table."""

from __future__ import annotations

from collections.abc import Sequence

import pandas as pd


def time_column(table: pd.DataFrame) -> str:
    """Measured times if every point that ran has one. The two kinds are never mixed."""
    ran = table[table["error"] == ""]
    return "measured_us" if len(ran) and ran["measured_us"].notna().all() else "modelled_us"


def can_be_best(table: pd.DataFrame) -> pd.Series:
    """Right and with no error found or, where there was no reference, with no finding at all."""
    return table["correct"].fillna(table["findings"] == "").astype(bool) & (table["errors"] == 0)


def fastest(table: pd.DataFrame, by: Sequence[str]) -> pd.DataFrame:
    """The best row for each combination of the columns `by`."""
    time = time_column(table)
    ranked = table[can_be_best(table)].dropna(subset=time).sort_values(time, kind="stable")
    return (ranked.drop_duplicates(list(by)) if by else ranked.head(1)).sort_index()
