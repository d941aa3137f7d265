"""The result of a launch."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from workbench.showable import Showable
from workbench.trace import Finding, Trace

if TYPE_CHECKING:
    from workbench.timing import Timeline


@dataclass(eq=False, repr=False)
class Run(Showable):
    """A kernel's output, and what is known of how it came about."""

    kernel: str
    output: Any
    runner: str  # what really ran
    target: str
    lnc: int
    nki_version: str
    trace: Trace | None = None
    findings: list[Finding] = field(default_factory=list)

    @cached_property
    def timeline(self) -> Timeline | None:
        """The modelled schedule, or None without a trace."""
        from workbench.timing import schedule

        return None if self.trace is None else schedule(self.trace)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.output, dtype=dtype, copy=copy)

    def __repr__(self) -> str:
        lines = [
            f"{self.kernel} on {self.runner} ({self.target}, LNC {self.lnc})",
            f"output: {describe(self.output)}",
        ]
        if self.trace is not None:
            engines = Counter(instruction.engine for instruction in self.trace)
            counts = ", ".join(f"{count:,} {engine}" for engine, count in engines.most_common())
            lines.append(f"instructions: {counts or 'none'}")
        return "\n".join(
            [*lines, *(map(repr, self.findings) if self.findings else ["no findings"])]
        )


def describe(output: Any) -> str:
    if isinstance(output, tuple | list):
        return ", ".join(map(describe, output))
    if hasattr(output, "shape"):
        return f"{output.dtype}{list(output.shape)}"
    return repr(output)
