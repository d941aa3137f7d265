"""Gets a kernel's time on the device from AWS's profiler."""

from __future__ import annotations

import json
import math
from pathlib import Path

from workbench.runners.sdk.process import Supervisor

# The second is the same tool under its name before Neuron SDK 2.30.
PROFILERS = ("neuron-explorer", "neuron-profile")


class ProfilerError(Exception):
    pass


def measure_device_ns(profiler: str, artifacts: Path, supervisor: Supervisor) -> float:
    """Profile the second of two executions, as the first includes a warm-up."""
    name = Path(profiler).name
    neff = _find_neff(artifacts)
    capture = ["capture", "-n", str(neff), "-s", "profile.ntff", "--profile-nth-exec=2"]
    if status := supervisor.run("profiling", [profiler, *capture]):
        raise ProfilerError(f"`{name} capture` ended with status {status}")

    view = ["view", "-n", str(neff), "-s", "profile_exec_2.ntff", "--output-format=summary-json"]
    summary = supervisor.folder / "summary.json"
    with summary.open("wb") as output:
        if status := supervisor.run("reading the profile", [profiler, *view], output):
            raise ProfilerError(f"`{name} view` ended with status {status}")
    return parse_summary(summary.read_text(errors="replace"))


def _find_neff(artifacts: Path) -> Path:
    found = [*artifacts.glob("kernel.neff"), *sorted(artifacts.rglob("*.neff"))]
    if not found:
        raise ProfilerError(f"the SDK left no NEFF file in {artifacts}")
    return found[0]


def parse_summary(text: str) -> float:
    """Nanoseconds, from an object whose first value holds `total_time` in seconds."""
    lines = text.splitlines()
    first = next((n for n, line in enumerate(lines) if line.lstrip().startswith("{")), 0)
    try:
        summary = json.JSONDecoder().raw_decode("\n".join(lines[first:]).lstrip())[0]
        seconds = next(iter(summary.values()))["total_time"]
    except (ValueError, AttributeError, StopIteration, TypeError, KeyError):
        raise ProfilerError(
            f"the profiler's summary is not JSON with a total_time: it begins {text[:80]!r}"
        ) from None
    if type(seconds) not in (int, float) or not 0 < seconds < math.inf:
        raise ProfilerError(f"the profiler gave a total_time of {seconds!r}, which is no duration")
    return seconds * 1e9
