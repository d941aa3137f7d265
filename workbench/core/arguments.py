"""Checks of plain arguments, so that every public call words its refusals alike."""

import difflib
import math
from collections.abc import Collection
from numbers import Real
from typing import Any


def integer(name: str, value: Any, low: int = 0, high: int | None = None) -> int:
    """`value` as a Python int in [low, high]. NumPy and torch integers pass; bools do not."""
    allowed = f"of at least {low}" if high is None else f"from {low} to {_spell(high)}"
    number = value.item() if getattr(value, "ndim", None) == 0 else value
    if isinstance(number, bool) or not isinstance(number, int):
        raise TypeError(f"{name} must be an integer {allowed}, not {value!r}")
    if number < low or (high is not None and number > high):
        raise ValueError(f"{name} must be an integer {allowed}, not {number}")
    return int(number)


def real(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    return float(value)


def finite_amount(name: str, value: object) -> float:
    if not 0 <= (amount := real(name, value)) < math.inf:
        raise ValueError(f"{name} must be finite and at least 0, not {value}")
    return amount


def one_of(name: str, value: object, choices: Collection[str]) -> str:
    if isinstance(value, str) and value in choices:
        return value
    listed = ", ".join(repr(choice) for choice in choices)
    if not isinstance(value, str):
        raise TypeError(f"{name} must be one of {listed}, not {value!r}")
    raise ValueError(f"{name} must be one of {listed}, not {value!r}{suggest(value, choices)}")


def suggest(misspelt: str, choices: Collection[str]) -> str:
    """A clause that offers the nearest choice, or nothing."""
    nearest = difflib.get_close_matches(misspelt, list(choices), n=1)
    return f"; did you mean {nearest[0]!r}?" if nearest else ""


def _spell(limit: int) -> str:
    if limit > 2**16 and limit & (limit + 1) == 0:
        return f"2^{limit.bit_length()} - 1"
    return str(limit)
