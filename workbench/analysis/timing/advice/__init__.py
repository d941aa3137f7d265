"""What to change, ranked by what it would save. Each remedy is tried on a new schedule."""

from __future__ import annotations

from typing import NamedTuple

from workbench.analysis.timing.advice import engines, memory, tiles
from workbench.analysis.timing.advice.trials import Remedy, Trials
from workbench.core import text
from workbench.core.findings import short_place
from workbench.core.process.frames import brief_interrupts

_ADVISERS = (
    tiles.larger_tiles,
    tiles.merged_dmas,
    tiles.contiguous_dmas,
    memory.fewer_reloads,
    memory.no_spills,
    memory.fresh_tiles,
    engines.even_cores,
    engines.other_engine,
    engines.fewer_tables,
    engines.shared_launch,
)


class Advice(NamedTuple):
    code: str
    message: str
    file: str = ""
    line: int = 0
    gain_ns: float = 0.0  # modelled

    def __repr__(self) -> str:
        place = f"{short_place(self.file, self.line)}: " if self.file else ""
        return (
            f"{place}[{self.code}] {self.message} Saves {text.duration(self.gain_ns)} (modelled)."
        )


@brief_interrupts()
def advise(trials: Trials) -> list[Advice]:
    if not trials.schedule.total_ns:
        return []
    remedies = [remedy for adviser in _ADVISERS for remedy in adviser(trials)]
    return _ranked(remedies, trials) or _ranked(list(engines.cheaper_line(trials)), trials)


def _ranked(remedies: list[Remedy], trials: Trials) -> list[Advice]:
    """The best remedy at each line, if it saves enough."""
    best: dict[tuple[str, int], Advice] = {}
    for code, message, place, total_ns in sorted(remedies, key=lambda remedy: remedy.total_ns):
        gain_ns = trials.schedule.total_ns - total_ns
        if gain_ns >= trials.least_gain_ns:
            best.setdefault(place, Advice(code, message, *place, gain_ns))
    return list(best.values())
