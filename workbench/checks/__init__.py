"""A trace or an environment in, findings out."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from workbench.trace import Finding, Trace, fold


def check(trace: Trace, function: Callable[..., Any], finished: bool = True) -> list[Finding]:
    """Every finding of a run of `function`. `finished` is False if it stopped part-way."""
    return fold([*trace.notes, *(note for instruction in trace for note in instruction.notes)])
