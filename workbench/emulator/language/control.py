"""Loops, slices and a core's place in the launch."""

from __future__ import annotations

from typing import Any

from workbench.emulator.machine import current_core
from workbench.emulator.tensor import DynamicSlice

__all__ = ["ds", "num_programs", "program_id"]


def ds(start: Any, size: int) -> DynamicSlice:
    """The slice `start : start + size`."""
    return DynamicSlice(start, size)


def program_id(axis: int = 0) -> int:
    return current_core().index


def num_programs(axes: int = 0) -> int:
    return current_core().options.lnc
