"""Reads of elements that nothing wrote, and outputs that are left unwritten."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from workbench.analysis.checks.checked_run import Breaches, CheckedRun
from workbench.analysis.checks.cores.races import find_races
from workbench.analysis.checks.memory.harmful_reads import BadRead, that_matter
from workbench.analysis.checks.memory.written import Written
from workbench.analysis.checks.wording import describe, locate
from workbench.core.findings import Finding
from workbench.core.rules import Rule
from workbench.core.trace import Buffer, Instruction, Region

UNWRITTEN_READ = Rule(
    "unwritten-read",
    "uninitialized-read",
    "An instruction reads elements that nothing wrote, and they can reach an output, an index or "
    "a branch",
    "Write or memset them first, or read only the part that was written",
    inherent="A device does not clear its memory, so fresh tensors hold leftovers",
    runs=True,
)
STALE_READ = Rule(
    "stale-read-at-address",
    "uninitialized-read",
    "A tile at a reused `address=` is read where only an earlier tile, now finished, has written",
    "Write or memset them first. To see that tile's data, use its .view() or .reshape()",
    inherent="A device does not clear its memory, so fresh tensors hold leftovers",
    runs=True,
)
UNWRITTEN_OUTPUT = Rule(
    "unwritten-output",
    "unwritten-output",
    "A returned tensor has elements that nothing stored to. The line is its allocation's",
    "Check that the loops cover it, the last partial tile too",
    inherent="A device does not clear its memory, so fresh tensors hold leftovers",
    runs=True,
)


class _Survey(NamedTuple):
    written: Written  # at the end
    reads: list[BadRead]
    stale: set[tuple[int, int]]  # the position and operand of those that an earlier tile explains
    unknown: list[tuple[Instruction, Buffer]]  # writes at unknown indices, taken to fill all gaps


def _survey(run: CheckedRun) -> _Survey:
    written = Written(run)
    survey, whole = _Survey(written, [], set(), []), written.whole
    endings = sorted(run.lives, key=operator.attrgetter("last"), reverse=True)
    for position, instruction in enumerate(run.trace.instructions):
        for operand, region in enumerate(instruction.reads):
            if region.buffer not in whole and (fault := _unwritten(instruction, region, written)):
                survey.reads.append(BadRead(position, operand, fault[0], run.kept(fault[1])))
                if written.are_stale(*fault):
                    survey.stale.add((position, operand))
        for region in instruction.writes:
            if region.buffer in whole and not region.buffer.address:
                continue
            if region.indirect and region.is_unresolved and written.has_gaps(region.buffer):
                survey.unknown.append((instruction, region.buffer))
            if instruction.traits.predicated and written.leaves_gaps(region):
                continue
            for part in _moved(instruction, region) if instruction.skipped_rows else (region,):
                written.add(part)
        while endings and endings[-1].last <= position:
            if (buffer := endings.pop().buffer) not in run.returned:
                written.release(buffer)
    return survey


def check_initialization(run: CheckedRun) -> Breaches:
    trace, found = run.trace, Breaches(run)
    written, reads, stale, unknown = run.once(_survey)
    for instruction, buffer in unknown:
        found.lacks_indices("gaps in", instruction, buffer)
    if reads:  # a read whose outcome is a matter of timing has the race as its real fault
        racing = {(r.access.instruction, r.access.region.buffer) for r in run.once(find_races)}
        reads = [read for read in reads if (trace[read.position], read.part.buffer) not in racing]
    for position, operand, part, cells in that_matter(run, reads):
        rule = STALE_READ if (position, operand) in stale else UNWRITTEN_READ
        if found.is_new(rule, trace[position]):
            masked = part.buffer in written.predicated
            found.explain(*_explain_read(trace[position], part, cells, rule, masked))

    for region in trace.outputs if run.finished else ():
        missing = None if region.buffer in written.whole else written.missing(region)
        if missing is not None and found.is_new(UNWRITTEN_OUTPUT, region.buffer):
            found.explain(*_explain_output(region, missing))
    return found


def collect_notes(run: CheckedRun) -> Iterator[Finding]:
    """What showed as the kernel ran, less the notes about the NaNs that fill fresh tiles."""
    yield from run.trace.notes
    if not any(map(operator.attrgetter("notes"), run.trace)):
        return
    bad_positions = {read.position for read in run.once(_survey).reads}
    tainted: set[Buffer] = set()
    for position, instruction in enumerate(run.trace):
        bad = position in bad_positions or any(r.buffer in tainted for r in instruction.reads)
        if bad:
            tainted.update(region.buffer for region in instruction.writes)
        yield from (note for note in instruction.notes if not (bad and "NaN" in note.message))


def _unwritten(
    instruction: Instruction, region: Region, written: Written
) -> tuple[Region, np.ndarray] | None:
    """A part of an operand that reaches the result, and its cells that hold no data."""
    gathered = instruction.traits.gathers and region is instruction.reads[0]
    # Beside skipped rows, an operand of another size than dst is the tile of indices.
    is_moved = instruction.skipped_rows and region.size == instruction.writes[0].size
    for part in _moved(instruction, region) if is_moved else (region,):
        missing = written.missing(part)
        if missing is not None and (not gathered or missing.all()):
            return part, missing
    return None


def _moved(instruction: Instruction, region: Region) -> Sequence[Region]:
    """What is left of the direct side of a transfer once `oob_mode.skip` has dropped rows."""
    skipped = instruction.skipped_rows
    if region.indirect:
        return (region,)
    indirect = next(other for other in instruction.regions if other.indirect)
    if indirect.shifts is None or not indirect.shifts.size:
        return ()
    rows = region.shape[0]
    if rows != len(indirect.shifts) + len(skipped):
        return (region,)
    return [
        region._replace(
            shape=(end - gap - 1, *region.shape[1:]),
            offset=region.offset + (gap + 1) * region.strides[0],
        )
        for gap, end in itertools.pairwise([-1, *skipped, rows])
        if end > gap + 1
    ]


def _explain_read(
    instruction: Instruction, region: Region, missing: np.ndarray, rule: Rule, masked: bool
) -> tuple[str, str | None]:
    reads = f"{instruction.op} reads {describe(region.buffer, instruction.file)} where"
    where = locate(region, missing)
    if masked:
        problem = f"{reads} at most a predicated copy has written ({where})"
        left_out = "Those that its predicate left out hold leftovers"
        return f"{problem}. {left_out}", "Fill the tile before that copy"
    if rule is STALE_READ:
        return f"{reads} only an earlier tile at its address has written ({where})", None
    return f"{reads} nothing has written ({where}). On the device they hold leftovers", None


def _explain_output(region: Region, missing: np.ndarray) -> tuple[str, str | None]:
    returns = f"the kernel returns {describe(region.buffer, region.buffer.file)}"
    if missing.all():
        return f"{returns}, but nothing stores to it", "Copy the result into it with nisa.dma_copy"
    return f"{returns} with a part that nothing stores to ({locate(region, missing)})", None
