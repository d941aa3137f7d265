"""Matmuls that add onto PSUM which no matmul has started."""

from __future__ import annotations

import numpy as np

from workbench.analysis.checks.checked_run import Breaches, CheckedRun
from workbench.analysis.checks.wording import describe, line_of, locate
from workbench.core.elements import ElementMap, ElementMaps
from workbench.core.platform.capabilities import PSUM_PRELOAD
from workbench.core.platform.targets import Target
from workbench.core.rules import Rule
from workbench.core.trace import Buffer, Instruction, Region, whole

UNSTARTED_SUM = Rule(
    "unstarted-psum-sum",
    "psum-accumulate",
    "A matmul adds onto PSUM that no matmul wrote. On trn3, any earlier write will do",
    "Start the sum with accumulate=False, as in accumulate=(k > 0), and add any initial values "
    "afterwards",
    runs=True,
)
LOST_PRELOAD = Rule(
    "lost-psum-preload",
    "psum-accumulate",
    "A matmul with the default `accumulate` overwrites values that were put in PSUM for it",
    "Add them afterwards",
    runs=True,
)

# What last wrote an element. Adding is defined only onto the highest.
_NOTHING, _OTHER_ENGINE, _MATMUL = range(3)


class _LastWriters:
    """What last wrote each element of PSUM. A tile that is written only whole needs no map."""

    def __init__(self, target: Target) -> None:
        self._maps = ElementMaps(target, np.uint8)
        self._whole: dict[Buffer, tuple[Region, int]] = {}

    def record(self, region: Region, writer: int) -> None:
        if region.indirect and region.is_unresolved:
            region, writer = whole(region.buffer), _MATMUL
        if region.buffer.address is None and region.covers_buffer:
            self._whole[region.buffer] = region, writer
        else:
            self._map(region.buffer).set(region, writer)

    def unless_all_matmul(self, region: Region) -> np.ndarray | None:
        if self._whole.get(region.buffer, (region, _NOTHING))[1] == _MATMUL:
            return None
        cells = self._map(region.buffer).get(region)
        return cells if np.count_nonzero(cells != _MATMUL) else None

    def release(self, buffer: Buffer) -> None:
        self._maps.release(buffer)
        self._whole.pop(buffer, None)

    def _map(self, buffer: Buffer) -> ElementMap:
        if buffer in self._whole:
            self._maps[buffer].set(*self._whole.pop(buffer))
        return self._maps[buffer]


def check_accumulation(run: CheckedRun) -> Breaches:
    trace, target, found = run.trace, run.target, Breaches(run)
    last_use = {life.buffer: life.last for life in run.lives if life.buffer.space == "psum"}
    if not last_use:
        return found
    other_engine = _MATMUL if PSUM_PRELOAD.on(target) else _OTHER_ENGINE
    writers = _LastWriters(target)
    preloads: dict[Buffer, Instruction] = {}  # values from other engines that nothing has read
    for position, instruction in enumerate(trace.instructions):
        for region in instruction.reads if preloads else ():
            preloads.pop(region.buffer, None)
        for region in instruction.writes:
            if region.buffer.space != "psum":
                continue
            if instruction.engine != "tensor":
                preloads[region.buffer] = instruction
            elif preload := preloads.pop(region.buffer, None):
                lost = _discards(instruction, preload)
                if lost and found.is_new(LOST_PRELOAD, instruction):
                    found.explain(*_explain_discard(instruction, preload, target))
            if instruction.adds:
                cells = writers.unless_all_matmul(region)
                if cells is None:
                    continue
                # Left to itself, the compiler overwrites what has not been written.
                inferred = instruction.accumulate is None
                undefined = cells == _OTHER_ENGINE if inferred else cells != _MATMUL
                if undefined.any() and found.is_new(UNSTARTED_SUM, instruction):
                    found.explain(_explain(instruction, region, cells, undefined, target))
            writers.record(region, _MATMUL if instruction.engine == "tensor" else other_engine)
        for region in instruction.reads:
            if last_use.get(region.buffer) == position:
                writers.release(region.buffer)
    return found


def _discards(matmul: Instruction, preload: Instruction) -> bool:
    """Whether a matmul that was not told to overwrite does so, where values were put for it."""
    if matmul.accumulate is not None or matmul.adds or preload.fills_zero:
        return False
    ours, theirs = matmul.writes[0], preload.writes[0]
    same_rows = ours.first_partition == theirs.first_partition and ours.itemsize == theirs.itemsize
    return same_rows and ours.spans_meet(theirs)


def _explain_discard(matmul: Instruction, preload: Instruction, target: Target) -> tuple[str, str]:
    problem = (
        f"{matmul.op} starts a new sum, so the values that {preload.op} at "
        f"{line_of(preload, matmul.file)} put in PSUM are lost"
    )
    if PSUM_PRELOAD.on(target):
        return problem, "Pass accumulate=True to add onto them"
    return problem, f"On {target.name} a matmul cannot add onto them: add them afterwards"


def _explain(
    matmul: Instruction, region: Region, cells: np.ndarray, undefined: np.ndarray, target: Target
) -> str:
    start = f"{matmul.op} adds onto {describe(region.buffer, matmul.file)} where"
    where = locate(region, undefined)
    if (cells[undefined] == _NOTHING).any():
        return f"{start} nothing has written ({where}), which is undefined"
    return f"{start} the last write was not a matmul ({where}), which is undefined on {target.name}"
