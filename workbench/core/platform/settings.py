"""Everything that decides how one launch is run."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from workbench.core.platform.environment import max_bytes, max_instructions, max_python_seconds
from workbench.core.platform.targets import Target


@dataclass(frozen=True)
class Settings:
    runner: str  # never "auto"
    target: Target
    lnc: int
    nki_version: str
    automatic: bool = False  # whether the runner was chosen for the user
    computes: bool = True  # False has the emulator record the trace from shapes alone
    on_launch: Callable[..., None] | None = None  # sees the function and arguments of each kernel
    on_trace: Callable[..., None] | None = None  # sees the emulator's trace, and its arguments
    precheck: bool = True  # whether the emulator runs before the SDK does
    measure: bool = True  # whether a run on a device is timed
    max_instructions: int = field(default_factory=max_instructions)
    max_bytes: int = field(default_factory=max_bytes)
    max_python_seconds: int = field(default_factory=max_python_seconds)
