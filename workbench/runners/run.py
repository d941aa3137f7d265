"""The result of a launch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, cast

import numpy as np

from workbench.analysis.profiles import Profile
from workbench.analysis.timing import Timeline, schedule
from workbench.core.findings import Finding, FindingList, Findings, count_findings, tone_of
from workbench.core.platform.capabilities import LEGACY, NKI_VERSIONS, is_newer
from workbench.core.showable import Card, Facts, Showable, Unprinted, badge, code, quiet
from workbench.core.text import duration
from workbench.core.trace import Trace
from workbench.core.values.arrays import as_array
from workbench.core.values.nested import map_leaves

_UNASKED = "not timed yet: reading run.measured profiles it"


@dataclass(frozen=True, repr=False)
class Measurement:
    """The times of a run on a device. Only `device_ns` is comparable with a modelled time."""

    device_ns: float  # the kernel on the device, by the profiler
    cold_ns: float  # the whole call, by the host's clock, with any compile
    compile_ns: float | None = None  # from the call until the compiler had written its NEFF
    profile: Profile | None = None

    @property
    def host_ns(self) -> float | None:
        """What the call spent on neither compiling nor the kernel: set-up, loading, transfers."""
        if self.compile_ns is not None:
            return max(self.cold_ns - self.compile_ns - self.device_ns, 0.0)
        return None

    def __repr__(self) -> str:
        parts = {
            "device": self.device_ns,
            "host": self.host_ns,
            "compile": self.compile_ns,
            "cold call": self.cold_ns,
        }
        known = ((name, ns) for name, ns in parts.items() if ns is not None)
        return ", ".join(f"{name} {duration(ns)} measured" for name, ns in known)


class _OnDemand:
    """A field that may hold a function, which the first read replaces by its result."""

    def __get__(self, run: Run | None, _: object) -> Measurement | None:
        if run is not None and callable(vars(run)["measured"]):
            run.measured = vars(run)["measured"]()
        return None if run is None else vars(run)["measured"]

    def __set__(self, run: Run, value: Measurement | Callable[[], Any] | None) -> None:
        vars(run)["measured"] = value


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
    findings: list[Finding] = field(default_factory=Findings)
    measured: _OnDemand = _OnDemand()  # only from a device, which the first read profiles
    _of_estimate = cast(Any, None)  # its chip's figures, and the function that gives its findings

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"measured": self.measured}

    @cached_property
    def timeline(self) -> Timeline | None:
        """The modelled schedule, or None without a trace."""
        target, find = self._of_estimate or (None, self.findings.copy)
        return None if self.trace is None else schedule(self.trace, target, find)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(
            map_leaves(lambda leaf, _: as_array(leaf), self.output), dtype=dtype, copy=copy
        )

    def _card(self) -> Card:
        trace, checked = self.trace, self.trace is not None or bool(self.findings)
        tone = tone_of(self.findings) if checked else ""
        checks = badge(count_findings(self.findings) if checked else "not checked", tone)
        measured = vars(self)["measured"]
        summary = {
            "output": code(describe(self.output)),
            "instructions": None if trace is None else trace._by_engine(),
            "latency": _latency(self.timeline) if trace and self.timeline is not None else None,
            Unprinted("on the device"): _UNASKED if callable(measured) else measured,
            Unprinted("checks"): Unprinted(checks) if self.findings else checks,
        }
        version = Unprinted(f", NKI {self.nki_version}", ", legacy" * (self.nki_version == LEGACY))
        if is_newer(self.nki_version):
            newer = f", NKI {self.nki_version}, newer than the emulator's {NKI_VERSIONS[-1]}"
            version = Unprinted(newer, newer)
        return Card(
            self.kernel,
            Facts(summary),
            FindingList(self.findings, None if trace is None else trace.sources),
            note=(f"on {self.runner} ({self.target}, LNC {self.lnc}", version, ")"),
            tone=tone,
        )


def _latency(timeline: Timeline) -> object:
    likely = Unprinted(lambda: quiet(f" (likely {' to '.join(map(duration, timeline.range_ns))})"))
    own = f", calibrated by {timeline.calibration}" if timeline.calibration else ""
    rest = f", bottleneck {timeline.bottleneck}{own}"
    return f"{duration(timeline.total_ns)} modelled", likely, rest


def describe(output: Any) -> str:
    if isinstance(output, tuple | list):
        return ", ".join(map(describe, output))
    if isinstance(output, dict):
        return ", ".join(f"{key}: {describe(part)}" for key, part in output.items())
    if hasattr(output, "shape"):
        return f"{output.dtype}{list(output.shape)}"
    return repr(output)
