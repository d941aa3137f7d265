"""What the compiler does with fills of whole tiles."""

from __future__ import annotations

from itertools import pairwise

from workbench.analysis.timing.passes.program import Program
from workbench.core.platform.ops import OPS
from workbench.core.platform.targets import Target
from workbench.core.trace import Buffer

_FILLS = {name for name, op in OPS.items() if op.fills}


def sink_fills(program: Program, target: Target) -> Program:
    """A tile is filled just before it is next used, so that a constant is never spilled."""
    fills = _free_fills(program)
    if not fills:
        return program
    waiting: dict[Buffer, int] = {}
    places = list(range(len(program.trace)))
    for position, instruction in enumerate(program.trace):
        if waiting:
            for region in instruction.reads + instruction.writes:
                if region.buffer in waiting:
                    places[waiting.pop(region.buffer)] = position
        if position in fills and not instruction.loops:
            filled = instruction.writes[0]
            if filled.nbytes == filled.buffer.nbytes and not filled.buffer.address:
                waiting[filled.buffer] = position
    return program.selection(sorted(range(len(places)), key=places.__getitem__))


def fold_zeroing(program: Program, target: Target) -> Program:
    """Where a matmul adds to PSUM that was just zeroed, it overwrites instead."""
    fills = _free_fills(program)
    if not fills:
        return program
    folded = {
        position
        for position, (fill, following) in enumerate(pairwise(program.trace))
        if position in fills
        and fill.fills_zero
        and OPS[following.op].kind == "matmul"
        and following.writes[0].buffer is fill.writes[0].buffer
    }
    return program.selection([p for p in range(len(program.trace)) if p not in folded])


def _free_fills(program: Program) -> set[int]:
    """The positions of the fills whose order only their tile decides."""
    trace = program.trace
    fills = [
        position
        for position, instruction in enumerate(trace.instructions)
        if instruction.op in _FILLS
    ]
    return {p for p in fills if not trace[p].after} - program.awaited() if fills else set()
