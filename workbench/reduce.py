"""Sums values into bins, with any number of duplicate indices."""

from workbench.operations.segment_sum import Choice, explain, segment_sum
from workbench.operations.segment_sum.configs import (
    Auto,
    AutoBatched,
    AutoBlocked,
    AutoOneHot,
    AutoSorted,
    Batched,
    Blocked,
    OneHot,
    Sorted,
)

__all__ = [
    "Auto",
    "AutoBatched",
    "AutoBlocked",
    "AutoOneHot",
    "AutoSorted",
    "Batched",
    "Blocked",
    "Choice",
    "OneHot",
    "Sorted",
    "explain",
    "segment_sum",
]
