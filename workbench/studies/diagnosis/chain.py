"""The instructions that made one element of an output, and the error that each line adds.

Each figure comes from a run in which that line alone rounds.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import ml_dtypes
import numpy as np

from workbench.analysis.dependence import Link, Wanted, element
from workbench.core.findings import Line
from workbench.core.trace import Instruction, Region, Trace, whole
from workbench.core.values.comparing import index_of_largest
from workbench.core.values.dtypes import FLOATS, as_dtype
from workbench.emulator.machine.watchers import Operand
from workbench.runners.non_finite import (
    NonFinite,
    in_words,
    only_moves,
    operand_of,
    operands_in_words,
)
from workbench.studies.correctness import box_around

Values = Mapping[Operand, np.ndarray]

_SAMPLE = 32  # elements of each operand, so that memory grows only with the trace


class ChainLine(NamedTuple):
    """A line's last arithmetic in the chain, or else its last copy, at an element that counts."""

    instruction: Instruction
    repeats: int  # how many of the chain's instructions are on this line
    element: tuple[int, ...]
    value: str
    operands: str


def precision(instruction: Instruction) -> float:
    """The relative spacing of the values that it writes, which are computed in float32."""
    dtypes = (as_dtype(region.dtype) for region in instruction.writes)
    floats = [dtype.storage for dtype in dtypes if dtype in FLOATS]
    return max(float(ml_dtypes.finfo(kind).eps) for kind in (np.float32, *floats))


class Chain:
    """`chosen` says which elements a run must sample, for `lines` and `magnifier`.

    With `unfit`, it keeps to the path of a NaN or an infinity, back to where that was made.
    """

    def __init__(
        self, trace: Trace, region: Region, index: tuple[int, ...], unfit: NonFinite | None = None
    ) -> None:
        self._trace = trace
        self._operands: dict[int, list[Operand]] = {}  # by position: one written, then its sources
        self._repeats: Counter[Line] = Counter()
        self._shown: dict[Line, int] = {}  # the position that stands for each line
        self._followed = {region.shape: index}  # lines stay with one element, where they can
        self.chosen: dict[Operand, np.ndarray] = {}
        self.instructions: list[Instruction] = []
        wanted = Wanted(trace, [(region, element(region, index))])
        for link in wanted.walk():
            self.instructions.append(trace[link.position])
            self._choose(link)
            if unfit:
                unfit.follow(link)
        given = (buffer for buffer in trace.buffers if buffer.role == "input")
        self.read = {buffer.name: wanted.mask(whole(buffer)) for buffer in given}
        self.inputs = {name: box_around(mask) for name, mask in self.read.items() if mask.any()}

    def _choose(self, link: Link) -> None:
        instruction = self._trace[link.position]
        number = next((n for n, mask in enumerate(link.written) if mask.any()), 0)
        region, mask = instruction.writes[number], link.written[number]
        line, sources = (instruction.file, instruction.line), link.sources
        self._repeats[line] += 1
        shown = line not in self._shown or (
            only_moves(self._trace[self._shown[line]]) and not only_moves(instruction)
        )
        if shown and region.size:
            self._shown[line] = link.position
            index = self._followed.get(region.shape)
            if index is None or not mask[index]:
                index = self._followed[region.shape] = index_of_largest(mask)
            mask = element(region, index)
            if all(source.position == link.position for source in sources):
                alone = Wanted(self._trace, [(region, mask)]).step(link.position)
                sources = alone.sources if alone else []
        masks = {Operand(link.position, "written", number): mask}
        masks |= {operand_of(source): source.mask for source in sources}
        self._operands[link.position] = list(masks)
        for operand, marked in masks.items():
            places = np.flatnonzero(marked)
            self.chosen[operand] = places if shown else places[:: places.size // _SAMPLE + 1].copy()

    def lines(self, values: Values) -> list[ChainLine]:
        found = []
        for line, position in self._shown.items():
            instruction, (written, *sources) = self._trace[position], self._operands[position]
            if values[written].size:
                shape = instruction.writes[written.number].shape
                index = tuple(map(int, np.unravel_index(self.chosen[written][0], shape)))
                operands = operands_in_words(instruction, (values[source] for source in sources))
                value = in_words(values[written])
                found.append(ChainLine(instruction, self._repeats[line], index, value, operands))
        return found

    def magnifier(self, values: Values, exact: Values) -> tuple[float, Instruction | None]:
        """The instruction whose relative error most exceeds its operands', and by what factor."""

        def error(operand: Operand) -> float:
            finite = np.isfinite(values[operand]) & np.isfinite(exact[operand])
            got, want = values[operand][finite], exact[operand][finite]
            size = np.abs(want).max(initial=0.0)
            return float(np.abs(got - want).max() / size) if size else 0.0

        best: tuple[float, Instruction | None] = 1.0, None
        for position, (written, *sources) in self._operands.items():
            instruction = self._trace[position]
            if all(np.isfinite(values[source]).all() for source in sources):
                factor = error(written) / max(precision(instruction), 0.0, *map(error, sources))
                best = max(best, (factor, instruction), key=lambda pair: pair[0])
        return best


class Suspect(NamedTuple):
    file: str
    line: int
    reason: str
    dtype: str = ""  # if it rounds: the narrowest that it writes,
    error: float = 0.0  # and the largest that it adds to an output, in tolerances


def rank_lines(
    chain: Iterable[Instruction], error_of: Callable[[Line], float], runs: int
) -> list[Suspect]:
    """Of the `runs` lines that round most often and most coarsely."""
    by_line: defaultdict[Line, list[Instruction]] = defaultdict(list)
    for instruction in chain:
        if not (only_moves(instruction) if instruction.reads else instruction.fills_zero):
            by_line[instruction.file, instruction.line].append(instruction)
    weights = {line: math.hypot(*map(precision, steps)) for line, steps in by_line.items()}
    order = {line: -place for place, line in enumerate(by_line)}  # the chain runs backwards
    lines = sorted(weights, key=lambda line: (-weights[line], order[line]))
    errors = {line: float(error_of(line)) for line in lines[:runs]}
    # Tried alone, a line that only passes a narrow value on adds as much as the one that made it.
    ranked = sorted(errors, key=lambda line: (-float(f"{errors[line]:.2g}"), order[line]))
    suspects = []
    for line in ranked:
        dtype, error = str(max(by_line[line], key=precision).writes[0].dtype), errors[line]
        amount = f"{error:.2g}" if error < 10 else f"{error:,.0f}"
        suspects.append(Suspect(*line, f"Its {dtype} adds {amount} tolerances", dtype, error))
    return suspects
