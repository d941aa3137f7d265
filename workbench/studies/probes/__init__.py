"""Asks a device about each thing that the emulator and the latency model assume."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, TypeVar

from workbench.analysis.timing.calibration import PROBES_FORMAT, PROBES_VERSION
from workbench.core.arguments import one_of, suggest
from workbench.core.process.files import from_record, reading_json, write_json
from workbench.core.showable import Card, Showable, Table, badge

AGREES, DIFFERS, FAILED, NOT_RUN = "agrees", "differs", "failed", "not run"
_TONES = {AGREES: "good", DIFFERS: "warning", FAILED: "error"}

Named = TypeVar("Named", bound=Any)


@dataclass(frozen=True)
class ProbeResult:
    name: str
    group: str
    assumption: str
    emulator: str  # its answer, in words
    verdict: str = NOT_RUN
    observed: str = ""  # the other runner's answer, or why it has none
    max_ulp: int | None = None
    modelled_ns: float | None = None
    measured_ns: float | None = None


@dataclass(frozen=True, repr=False)
class ProbeReport(Showable):
    """It holds no path, host name or user data. `report[name]` is one probe's result."""

    runner: str
    target: str
    nki_version: str
    sdk_version: str
    workbench_version: str
    results: tuple[ProbeResult, ...]

    def __iter__(self) -> Iterator[ProbeResult]:
        return iter(self.results)

    def __len__(self) -> int:
        return len(self.results)

    def __getitem__(self, name: str) -> ProbeResult:
        results = {result.name: result for result in self}
        if name not in results:
            raise KeyError(f"this report has no probe {name!r}{suggest(str(name), results)}")
        return results[name]

    def only(self, *names: str) -> ProbeReport:
        """The part of the report for these probes or groups."""
        return replace(self, results=tuple(select(self.results, names)))

    @property
    def disagreements(self) -> list[ProbeResult]:
        return [result for result in self if result.verdict == DIFFERS]

    @property
    def summary(self) -> str:
        if self.runner == "emulator":
            return "No device was used: this is the emulator's side only."
        counts = Counter(result.verdict for result in self)
        where = "the device" if self.runner == "hardware" else "AWS's simulator, not a device"
        return f"On {where}: " + ", ".join(f"{v} {count}" for v, count in counts.items()) + "."

    def _card(self) -> Card:
        header = ["probe", "assumption", "emulator", "verdict", self.runner]
        rows = []
        for result in self:
            verdict = badge(result.verdict, _TONES.get(result.verdict, ""))
            rows.append([result.name, result.assumption, result.emulator, verdict, result.observed])
        columns = 3 if self.runner == "emulator" else 5
        return Card(
            f"Probes on {self.target} with NKI {self.sdk_version or self.nki_version}",
            self.summary,
            Table(header[:columns], [row[:columns] for row in rows], code=(0, 2, 4)),
            tone="warning" if self.disagreements else "",
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report as JSON, atomically."""
        write_json(path, PROBES_FORMAT, PROBES_VERSION, **asdict(self))


def select(probes: Sequence[Named], names: Iterable[object]) -> list[Named]:
    """The probes, or results, that have one of `names` as their name or group."""
    known = [*dict.fromkeys(each.group for each in probes), *(each.name for each in probes)]
    wanted = {one_of("a probe or group", name, known) for name in names}
    return [each for each in probes if wanted & {each.name, each.group}]


def load_report(path: str | os.PathLike[str]) -> ProbeReport:
    """Open a report that `save` wrote."""
    with reading_json(path, "a report of probes", PROBES_FORMAT, PROBES_VERSION) as record:
        results = tuple(from_record(ProbeResult, result) for result in record["results"])
        return from_record(ProbeReport, record, results=results)
