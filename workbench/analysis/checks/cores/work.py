"""How a launch shares its work between two cores."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from workbench.analysis.checks.checked_run import Breaches, CheckedRun
from workbench.analysis.lnc.degrees import UNSUPPORTED_DEGREE, unsupported_degree
from workbench.core.findings import Finding
from workbench.core.rules import Rule
from workbench.core.trace import Buffer, DeviceLoop, Instruction

REDUNDANT = Rule(
    "redundant-cores",
    "redundant-cores",
    "Both cores run the same instructions on the same data",
    "Split the work by nl.program_id(0) and nl.num_programs(), or launch at LNC 1",
    inherent="At LNC 2, each of the two cores runs the whole kernel",
    runs=True,
)
UNEQUAL_LOOPS = Rule(
    "unequal-device-loops",
    "NCC_IXGM002",
    "One core has a device loop that the other has not",
    "Give both cores the same device loops, and split the work inside each",
)
UNEQUAL_ITERATIONS = Rule(
    "unequal-iterations",
    "deadlock",
    "The two cores run a device loop for different numbers of iterations",
    "Run the larger number on both, and let the core with less to do repeat its last piece",
)


def check_degree(run: CheckedRun) -> tuple[Finding, ...]:
    trace = run.trace
    if trace.lnc <= run.target.max_lnc:
        return ()
    problem = unsupported_degree(f"this launch of {trace.kernel}", trace.lnc, run.target)
    cure = "Launch it with lnc=1, or choose trn2 or later"
    return UNSUPPORTED_DEGREE.broken(trace, problem, run.definition, cure)


def check_loops_agree(run: CheckedRun) -> Breaches:
    found = Breaches(run)
    by_rank: dict[int, tuple[list[DeviceLoop], list[DeviceLoop]]] = defaultdict(lambda: ([], []))
    for loop in run.trace.loops if run.trace.lnc > 1 else ():
        by_rank[loop.rank][loop.core].append(loop)
    for first, second in by_rank.values():
        outermost = [sum(not loop.outer for loop in loops) for loops in (first, second)]
        if run.finished and outermost[0] != outermost[1]:
            more, fewer = (first, second) if outermost[0] > outermost[1] else (second, first)
            shared = {loop.stack for loop in fewer}
            extra = next((loop for loop in more if loop.stack not in shared), more[-1])
            if found.is_new(UNEQUAL_LOOPS, extra):
                counts = f"core 0 has {outermost[0]:,} and core 1 has {outermost[1]:,}"
                found.explain(f"both cores must have the same device loops, but {counts}")
            continue
        pairs = zip(first, second, strict=False)
        pair = next((p for p in pairs if p[0].iterations != p[1].iterations), None)
        if pair and _shorter_ended(run, pair) and found.is_new(UNEQUAL_ITERATIONS, pair[0]):
            found.explain(
                f"this {pair[0].kind} runs {pair[0].iterations:,} times on core 0 and "
                f"{pair[1].iterations:,} times on core 1, which hangs the device"
            )
    return found


def _shorter_ended(run: CheckedRun, pair: Sequence[DeviceLoop]) -> bool:
    """In a run that stopped, the core with fewer iterations may only have been behind."""
    loop = min(pair, key=lambda loop: loop.iterations)
    return run.finished or loop.end < len(run.trace)


def redundant_ranks(run: CheckedRun) -> list[int]:
    """The ranks whose two cores do the same work."""
    programs = run.by_core
    return [
        rank
        for rank in (range(run.trace.ranks) if run.trace.lnc > 1 and run.finished else ())
        if _same_work(programs.get((rank, 0), ()), programs.get((rank, 1), ()))
    ]


def check_work_is_split(run: CheckedRun) -> Iterator[Finding]:
    for rank in run.once(redundant_ranks)[:1]:
        program = run.by_core[rank, 0]
        read: set[Buffer] = set()
        updated = []
        for instruction in program:
            read.update(region.buffer for region in instruction.reads)
            targets = (region.buffer for region in instruction.writes)
            updated += [b.name for b in targets if b.role == "input" and b in read]
        harm = f", and may apply its update of {updated[0]} twice" if updated else ""
        problem = (
            f"both cores run the same {len(program):,} instructions on the same data, so the "
            f"second core gains nothing{harm}"
        )
        yield from REDUNDANT.broken(run.trace, problem, run.definition)


def _same_work(first: Sequence[Instruction], second: Sequence[Instruction]) -> bool:
    if len(first) != len(second) or all(i.engine == "collective" for i in first):
        return False
    twins: dict[Buffer, Buffer] = {}
    for ours, theirs in zip(first, second, strict=True):
        if ours.op != theirs.op or ours.attrs != theirs.attrs:
            return False
        if len(ours.regions) != len(theirs.regions):
            return False
        for mine, yours in zip(ours.regions, theirs.regions, strict=True):
            if mine.buffer.space == "shared_hbm":
                twins[mine.buffer] = mine.buffer
            if twins.setdefault(mine.buffer, yours.buffer) is not yours.buffer:
                return False
            # From shapes alone, an offset from a register may differ unseen.
            if mine.layout != yours.layout or (mine.indirect == "scalar" and mine.is_unresolved):
                return False
    return True
