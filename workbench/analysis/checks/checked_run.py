"""What every check is given, and how it collects and words its findings."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from workbench.analysis.lifetimes import Lifetime, lifetimes
from workbench.core.findings import Finding, Stack, short_name
from workbench.core.platform.targets import Target, find_target
from workbench.core.rules import RULES
from workbench.core.trace import ON_CHIP, Buffer, DeviceLoop, Instruction, Region, Trace


def line_of(place: Buffer | Instruction | DeviceLoop, here: str) -> str:
    """A line, with its file unless that is `here`, the file of the finding."""
    file, line = place.stack[0]
    if file == here:
        return f"line {line}"
    file = short_name(file)
    return f"line {line} of {'another cell' if file == 'cell' else file}"


def describe(buffer: Buffer, here: str) -> str:
    shape = f"{buffer.dtype}{list(buffer.shape)}"
    if buffer.role == "input":
        return f"argument {buffer.name} ({shape})"
    kind = f"{buffer.space.upper()} tile" if buffer.space in ON_CHIP else "HBM tensor"
    name = f" {buffer.name!r}" if buffer.name else ""
    return f"the {shape} {kind}{name} from {line_of(buffer, here)}"


def locate(region: Region, marked: np.ndarray) -> str:
    """How many of a region's elements are marked, and the first one's index in its buffer.

    `marked` has the shape of what `ElementMap.get` gave for the region.
    """
    elements = marked.any(axis=-1)
    rows = elements.shape[0 if region.shifts is None else 1]
    alike = region.shape[0] // rows if region.indirect != "vector" else 1
    count, total = np.count_nonzero(elements) * alike, elements.size * alike

    *position, cell = map(int, np.unravel_index(np.argmax(marked), marked.shape))
    element = region.offset
    if region.shifts is not None:
        element += int(region.shifts[position.pop(0)])
    element += sum(index * stride for index, stride in zip(position, region.strides, strict=True))
    byte = element * region.itemsize + cell * region.itemsize // marked.shape[-1]
    buffer = region.buffer
    flat = byte * math.prod(buffer.shape) // buffer.nbytes
    index = [int(i) for i in np.unravel_index(flat, buffer.shape)]
    return f"{count:,} of {total:,} elements, first at {index}"


T = TypeVar("T")


@dataclass
class CheckedRun:
    trace: Trace
    function: Callable[..., Any]
    given: Mapping[str, Any]  # the functions, objects and switches among the arguments
    finished: bool  # False if the run stopped part-way
    _results: dict[Any, Any] = field(default_factory=dict)
    _masks: dict[bytes, bytes] = field(default_factory=dict)

    def kept(self, mask: np.ndarray) -> np.ndarray:
        """One copy of each mask, since a loop makes the same one again and again."""
        data = mask.tobytes()
        return np.frombuffer(self._masks.setdefault(data, data), bool).reshape(mask.shape)

    def once(self, analysis: Callable[[CheckedRun], T]) -> T:
        """The result of an analysis that several checks share."""
        if analysis not in self._results:
            self._results[analysis] = analysis(self)
        return self._results[analysis]

    @cached_property
    def target(self) -> Target:
        return find_target(self.trace.target)

    @property
    def definition(self) -> Stack:
        """The place of a finding about the whole kernel."""
        return ((self.trace.file, self.trace.line),)

    @cached_property
    def lives(self) -> list[Lifetime]:
        return lifetimes(self.trace.instructions, hbm=True)

    @cached_property
    def by_core(self) -> dict[tuple[int, int], list[Instruction]]:
        """Each (rank, core)'s instructions."""
        if self.trace.ranks == self.trace.lnc == 1:
            return {(0, 0): self.trace.instructions}
        programs = defaultdict(list)
        for instruction in self.trace.instructions:
            programs[instruction.rank, instruction.core].append(instruction)
        return dict(programs)

    @cached_property
    def written(self) -> set[Buffer]:
        return {region.buffer for i in self.trace.instructions for region in i.writes}

    @cached_property
    def returned(self) -> set[Buffer]:
        return {region.buffer for region in self.trace.outputs}

    @cached_property
    def unknown_accesses(self) -> list[tuple[Instruction, Region]]:
        """Those at a run-time index, which shapes alone do not tell."""
        indirect = ((i, r) for i in self.trace for r in i.reads + i.writes if r.indirect)
        return [(instruction, region) for instruction, region in indirect if region.is_unresolved]

    @cached_property
    def is_sketch(self) -> bool:
        """It neither returns nor stores anything, so it is there to be tried or timed."""
        return not self.returned and not any(b.space == "shared_hbm" for b in self.written)


class Breaches:
    """Findings that are worded once for each line and caller, however often a loop repeats them."""

    def __init__(self, run: CheckedRun) -> None:
        self._trace = run.trace
        self._counts: Counter[tuple[str, Stack]] = Counter()
        self._words: list[tuple[str, str | None]] = []

    def is_new(self, rule: str, place: Instruction | Buffer | DeviceLoop) -> bool:
        """Count a breach. True for the first at its place, which the caller must then `explain`."""
        key = rule, place.stack
        self._counts[key] += 1
        return self._counts[key] == 1

    def explain(self, problem: str, cure: str | None = None) -> None:
        self._words.append((problem, cure))

    def lacks_indices(self, faults: str, instruction: Instruction, buffer: Buffer) -> None:
        """Say that `faults`, such as "gaps in", were not looked for in the buffer."""
        if self.is_new("check-left-out", instruction):
            tensor = describe(buffer, instruction.file)
            self.explain(f"{faults} {tensor} were not checked, as an estimate has no indices")

    def __iter__(self) -> Iterator[Finding]:
        for ((rule, stack), count), words in zip(self._counts.items(), self._words, strict=True):
            for finding in RULES[rule].broken(self._trace, words[0], stack, words[1]):
                yield replace(finding, count=count)
