"""Reduces values into bins, with any number of duplicate indices."""

from workbench.operations.segment_sum import (
    Choice,
    explain,
    segment_max,
    segment_mean,
    segment_min,
    segment_sum,
)
from workbench.operations.segment_sum.configs import (
    Auto,
    AutoBatched,
    AutoBlocked,
    AutoOneHot,
    AutoSorted,
    Batched,
    Blocked,
    OneHot,
    Presorted,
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
    "Presorted",
    "Sorted",
    "explain",
    "segment_max",
    "segment_mean",
    "segment_min",
    "segment_sum",
]
