"""Drops the copy in `y = op(...)` and then `t[...] = y`, where nothing else reads `y`."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from workbench.analysis.timing.passes.program import Program
from workbench.core.platform.targets import Target
from workbench.core.trace import ASSIGNED_RESULT, Buffer


def write_in_place(program: Program, target: Target) -> Program:
    """The operation writes `t` itself. A masked one has a copy for each part that it writes."""
    results = {buffer for buffer in program.trace.buffers if buffer.name == ASSIGNED_RESULT}
    if not results:
        return program
    instructions = list(program.trace.instructions)
    readers: dict[Buffer, list[int]] = defaultdict(list)
    writers: dict[Buffer, list[int]] = defaultdict(list)
    for position, instruction in enumerate(instructions):
        for users, regions in (readers, instruction.reads), (writers, instruction.writes):
            for buffer in results.intersection([region.buffer for region in regions]):
                users[buffer].append(position)
    dropped: set[int] = set()
    places = list(range(len(instructions)))
    for buffer, positions in readers.items():
        copies = [instructions[position] for position in positions]
        if not all(copy.traits.copies and copy.stack == copies[0].stack for copy in copies):
            continue
        instead = {copy.reads[0][:6]: copy.writes[0] for copy in copies}
        written = {r[:6] for p in writers[buffer] for r in instructions[p].writes if r[0] is buffer}
        if len(instead) < len(copies) or written != instead.keys():
            continue
        for position in writers[buffer]:
            writes = tuple([instead.get(r[:6], r) for r in instructions[position].writes])
            instructions[position] = replace(instructions[position], writes=writes)
            places[position] = positions[0]  # after the fill that gives `t` its initial value
        dropped.update(positions)
    dropped -= program.awaited()
    kept = [position for position in range(len(instructions)) if position not in dropped]
    return program.with_instructions(instructions).selection(sorted(kept, key=places.__getitem__))
