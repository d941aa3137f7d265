"""What a picture of time is about: a timeline, and what was measured of the same kernel."""

from __future__ import annotations

from typing import Any, NamedTuple

from workbench.analysis.profiles import Profile
from workbench.analysis.timing import Timeline
from workbench.analysis.timing.timeline import timeline_of
from workbench.core.text import duration


class Timings(NamedTuple):
    timeline: Timeline
    profile: Profile | None
    measured_ns: float | None

    @property
    def heading(self) -> str:
        measured = "" if self.measured_ns is None else f", {duration(self.measured_ns)} measured"
        return f"{self.timeline._title()}: {duration(self.timeline.total_ns)} modelled{measured}"

    @property
    def heading_with_range(self) -> str:
        low, high = map(duration, self.timeline.range_ns)
        return f"{self.heading}\nlikely range {low} to {high}"

    @property
    def lead_in_ns(self) -> float:
        """A profile's times count from its first instruction. This makes them end at its total."""
        return max((self.measured_ns or 0.0) - self._profiled_ns, 0.0)

    @property
    def extent_ns(self) -> float:
        """The length of a time axis that shows it all."""
        return 1.02 * max(self.timeline.range_ns[1], self.measured_ns or 0.0, self._profiled_ns, 1)

    @property
    def _profiled_ns(self) -> float:
        return max((i.end_ns for i in self.profile.instructions), default=0) if self.profile else 0


def timings_of(run: Any, profile: Profile | None = None) -> Timings:
    """`run` may be a timeline. `profile` takes the place of the run's own measurement."""
    if profile is not None:
        if not isinstance(profile, Profile):
            raise TypeError(f"profile must come from wb.load_profile, not be {profile!r:.60}")
        return Timings(timeline_of(run), profile, profile.total_ns)
    measured = getattr(run, "measured", None)
    return Timings(timeline_of(run), measured and measured.profile, measured and measured.device_ns)
