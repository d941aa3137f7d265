"""Sums in PSUM: a matmul must start each, and nothing may disturb one that is open."""

from collections.abc import Hashable

import numpy as np

from workbench.analysis.checks.checked_run import Breaches, CheckedRun, describe, line_of, locate
from workbench.core.elements import ElementMaps
from workbench.core.platform.capabilities import PSUM_PRELOAD
from workbench.core.platform.targets import Target
from workbench.core.rules import RULES
from workbench.core.trace import Buffer, Instruction, Region, whole

# What last wrote an element. Adding is defined only onto the highest.
_NOTHING, _OTHER_ENGINE, _MATMUL = range(3)


def check_accumulation(run: CheckedRun) -> Breaches:
    trace, target, found = run.trace, run.target, Breaches(run)
    last_use = {life.buffer: life.last for life in run.lives if life.buffer.space == "psum"}
    if not last_use:
        return found
    other_engine = _MATMUL if PSUM_PRELOAD.on(target) else _OTHER_ENGINE
    writers = ElementMaps(target, np.uint8)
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
                if lost and found.is_new("lost-psum-preload", instruction):
                    found.explain(*_explain_discard(instruction, preload, target))
            if instruction.adds:
                cells = writers[region.buffer].get(region)
                if not np.count_nonzero(cells != _MATMUL):
                    continue
                # Left to itself, the compiler overwrites what has not been written.
                inferred = instruction.accumulate is None
                undefined = cells == _OTHER_ENGINE if inferred else cells != _MATMUL
                if undefined.any() and found.is_new("unstarted-psum-sum", instruction):
                    found.explain(_explain(instruction, region, cells, undefined, target))
            writer = _MATMUL if instruction.engine == "tensor" else other_engine
            if region.is_unresolved:
                region, writer = whole(region.buffer), _MATMUL
            writers[region.buffer].set(region, writer)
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


_RULES = (
    "psum-read-too-soon",
    "interleaved-psum-sums",
    "psum-sums-side-by-side",
    "psum-reused-without-restart",
)


def check_open_sums(run: CheckedRun) -> Breaches:
    found, bank_bytes = Breaches(run), run.target.psum_bank_bytes
    if not any(RULES[rule].holds(run.trace) for rule in _RULES):
        return found
    # By (tile, first partition, bank): the matmul that last started a sum there.
    starters: dict[tuple[Buffer, int, int], Instruction] = {}
    started: set[tuple[Buffer, Hashable]] = set()
    readers: dict[tuple[Buffer, Hashable], Instruction] = {}
    # By tile, then by bank: the last matmul that added onto a sum since the tile was read.
    unread: dict[Buffer, dict[Hashable, Instruction]] = {}
    for instruction in run.trace:
        for region in instruction.reads:
            if region.buffer.space == "psum":
                readers[region.buffer, region.layout] = instruction
                unread.pop(region.buffer, None)
        if instruction.engine != "tensor" or not instruction.writes:
            continue
        dst = instruction.writes[0]
        place = dst.buffer, dst.layout
        bank = dst.buffer, dst.first_partition, dst.span()[0] * dst.itemsize // bank_bytes
        reader = readers.pop(place, None)
        if not instruction.adds:
            starters[bank] = instruction
            started.add(place)
            earlier = unread.get(dst.buffer, {}).get(bank)
            beside = earlier and not dst.spans_meet(earlier.writes[0])
            if earlier and beside and found.is_new("psum-sums-side-by-side", instruction):
                here = instruction.file
                found.explain(
                    f"{instruction.op} starts a sum in {describe(dst.buffer, here)}, beside the "
                    f"unread one from {line_of(earlier, here)}. On a device, that one has lost "
                    "its first term"
                )
        elif place in started:
            unread.setdefault(dst.buffer, {})[bank] = instruction
            inferred = instruction.accumulate is None
            if reader and inferred and found.is_new("psum-reused-without-restart", instruction):
                read = f"{reader.op} at {line_of(reader, instruction.file)} has read"
                found.explain(f"{instruction.op} adds onto the result that {read}")
            if reader and found.is_new("psum-read-too-soon", reader):
                reads = f"{reader.op} reads {describe(dst.buffer, reader.file)}"
                later = f"{instruction.op} at {line_of(instruction, reader.file)}"
                found.explain(f"{reads}, but {later} adds onto it later")
            other = starters[bank]
            # Sums that the compiler starts come out right, and AWS's library relies on it.
            disturbs = other.accumulate is not None and not dst.spans_meet(other.writes[0])
            if disturbs and found.is_new("interleaved-psum-sums", instruction):
                here = instruction.file
                found.explain(
                    f"{instruction.op} goes on with a sum in {describe(dst.buffer, here)} after "
                    f"{line_of(other, here)} started another in the same bank. "
                    "On a device, all but the last such sum have come out wrong"
                )
    return found
