"""What must not happen to a PSUM tile between two matmuls of one sum."""

from __future__ import annotations

from collections.abc import Hashable

from workbench.analysis.checks.checked_run import Breaches, CheckedRun
from workbench.analysis.checks.wording import describe, line_of
from workbench.core.rules import Rule
from workbench.core.trace import Buffer, Instruction

READ_TOO_SOON = Rule(
    "psum-read-too-soon",
    "NCC_ISCH714",
    "A sum in PSUM is read, and a later matmul adds onto it",
    "Read it only after its last matmul, or keep the partial sums in SBUF",
)
INTERLEAVED_SUMS = Rule(
    "interleaved-psum-sums",
    "psum-accumulate",
    "A sum is started in a PSUM bank while another sum in that bank is still open",
    "Give each sum a PSUM tile of its own, or finish one before starting the next",
    runs=True,
)
SUMS_SIDE_BY_SIDE = Rule(
    "psum-sums-side-by-side",
    "psum-accumulate",
    "A sum is started in a PSUM bank that holds an unread sum of several matmuls",
    "Give each sum a PSUM tile of its own",
    runs=True,
)
REUSED_WITHOUT_RESTART = Rule(
    "psum-reused-without-restart",
    "psum-accumulate",
    "A matmul with the default `accumulate` adds onto a result that was already read",
    "Pass accumulate=False to start a new sum, or accumulate=True to go on with it",
    runs=True,
)
_RULES = (READ_TOO_SOON, INTERLEAVED_SUMS, SUMS_SIDE_BY_SIDE, REUSED_WITHOUT_RESTART)


def check_open_sums(run: CheckedRun) -> Breaches:
    found, bank_bytes = Breaches(run), run.target.psum_bank_bytes
    if not any(rule.holds(run.trace) for rule in _RULES):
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
            if earlier and beside and found.is_new(SUMS_SIDE_BY_SIDE, instruction):
                here = instruction.file
                found.explain(
                    f"{instruction.op} starts a sum in {describe(dst.buffer, here)}, beside the "
                    f"unread one from {line_of(earlier, here)}. On a device, that one has lost "
                    "its first term"
                )
        elif place in started:
            unread.setdefault(dst.buffer, {})[bank] = instruction
            inferred = instruction.accumulate is None
            if reader and inferred and found.is_new(REUSED_WITHOUT_RESTART, instruction):
                read = f"{reader.op} at {line_of(reader, instruction.file)} has read"
                found.explain(f"{instruction.op} adds onto the result that {read}")
            if reader and found.is_new(READ_TOO_SOON, reader):
                later = (
                    f"{instruction.op} at {line_of(instruction, reader.file)} adds onto it later"
                )
                found.explain(f"{reader.op} reads {describe(dst.buffer, reader.file)}, but {later}")
            other = starters[bank]
            if not dst.spans_meet(other.writes[0]) and found.is_new(INTERLEAVED_SUMS, instruction):
                here = instruction.file
                found.explain(
                    f"{instruction.op} goes on with a sum in {describe(dst.buffer, here)} after "
                    f"{line_of(other, here)} started another in the same bank. "
                    "On a device, all but the last such sum have come out wrong"
                )
    return found
