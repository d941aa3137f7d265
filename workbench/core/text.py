"""Times, sizes and tables as text."""

from collections.abc import Sequence

TIME_UNITS = (("s", 1e9), ("ms", 1e6), ("us", 1e3), ("ns", 1.0))
_SIZE_UNITS = (("GiB", 2.0**30), ("MiB", 2.0**20), ("KiB", 2.0**10), ("B", 1.0))


def unit_for(value: float, units: Sequence[tuple[str, float]] = TIME_UNITS) -> tuple[str, float]:
    return next((unit for unit in units if abs(value) >= unit[1]), units[-1])


def duration(ns: float) -> str:
    name, scale = unit_for(ns)
    return f"{ns / scale:.4g} {name}"


def size(nbytes: float) -> str:
    name, scale = unit_for(nbytes, _SIZE_UNITS)
    return f"{nbytes / scale:.4g} {name}"


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def first_rows(rows: Sequence[Sequence[str]], most: int) -> list[list[str]]:
    """At most `most` rows of a table, and then one that counts the rest."""
    shown = [list(row) for row in rows[:most]]
    if len(rows) > most:
        shown.append([f"and {len(rows) - most:,} more", *[""] * (len(rows[0]) - 1)])
    return shown
