"""Gives an engine to each copy and scaling for which the kernel names none."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from workbench.analysis.timing.passes.program import Program
from workbench.core.platform.ops import OPS
from workbench.core.platform.targets import Target
from workbench.core.trace import Instruction

# Scalar computes `data * scale + bias` in float32, so it takes only what comes to that.
_AFFINE = ((), ("multiply",), ("add",), ("subtract",), ("multiply", "add"))
_EITHER_ENGINE = {name for name, op in OPS.items() if op.ported_inputs == 1}


def pick_engines(program: Program, target: Target) -> Program:
    """Scalar gets one whenever Vector has lately had more to do, and on trn1 always."""
    trace = program.trace
    always = target.copies_on_scalar
    memory = target.engine_balance_cycles
    leads: dict[tuple[int, int], float] = defaultdict(float)  # of Vector's work over Scalar's
    instructions = list(trace.instructions)
    for position, instruction in enumerate(instructions):
        engine = instruction.engine
        if engine != "vector" and engine != "scalar":
            continue
        core = instruction.rank, instruction.core
        cycles = _rough_cycles(instruction, target)
        wanted = always or leads[core] > cycles / 2
        if wanted and may_move(instruction):
            engine = "scalar"
            instructions[position] = replace(instruction, engine=engine)
        lead = leads[core] + (cycles if engine == "vector" else -cycles)
        leads[core] = max(-memory, min(lead, memory))
    return program.with_instructions(instructions)


def may_move(instruction: Instruction) -> bool:
    """Whether the kernel left the engine open, and Scalar could do it as well as Vector."""
    if instruction.op not in _EITHER_ENGINE:
        return False
    if instruction.engine != "vector" or instruction.asked_engine != "unknown":
        return False
    regions = instruction.reads + instruction.writes
    floats = all("float" in region.dtype and not region.indirect for region in regions)
    return floats and instruction.operators in _AFFINE


def _rough_cycles(instruction: Instruction, target: Target) -> float:
    op = OPS[instruction.op]
    if op.rate is None:
        return 0.0
    elements = max([region.free_size for region in instruction.reads[:1] + instruction.writes])
    rate = op.rate.cycles / (target.vector_sbuf_ports if op.ported_inputs == 2 else 1)
    return target.min_cycles + elements * rate
