"""What the compiler makes of a kernel before it is scheduled: passes from trace to trace."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from workbench.core.platform.capabilities import LEGACY
from workbench.core.platform.ops import OPS
from workbench.core.platform.targets import Target
from workbench.core.trace import ASSIGNED_RESULT, ON_CHIP, Buffer, Instruction, Region, Trace


class Program(NamedTuple):
    trace: Trace
    # Each instruction's position in the user's trace, to which `Instruction.after` still refers.
    origins: Sequence[int]

    def awaited(self) -> set[int]:
        """The positions of the instructions that others wait for by name, and not by their data."""
        named = {earlier for i in self.trace.instructions if i.after for earlier in i.after}
        return {p for p, origin in enumerate(self.origins) if origin in named} if named else named

    def with_instructions(self, instructions: list[Instruction]) -> Program:
        return Program(replace(self.trace, instructions=instructions), self.origins)

    def selection(self, order: Sequence[int]) -> Program:
        """Only the instructions at those positions, in that order."""
        instructions = self.trace.instructions
        trace = replace(self.trace, instructions=[instructions[position] for position in order])
        return Program(trace, [self.origins[position] for position in order])


def with_regions(instruction: Instruction, regions: Sequence[Region]) -> Instruction:
    """The same instruction with other `regions`: its reads, then its writes."""
    count = len(instruction.reads)
    return replace(instruction, reads=tuple(regions[:count]), writes=tuple(regions[count:]))


def with_buffers(instruction: Instruction, instead: Mapping[Buffer, Buffer]) -> Instruction:
    """The same instruction on other buffers."""
    if not instead or not any(r.buffer in instead for r in instruction.reads + instruction.writes):
        return instruction
    moved = [Region(instead.get(r.buffer, r.buffer), *r[1:]) for r in instruction.regions]
    return with_regions(instruction, moved)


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


def broadcast_on_tensor(program: Program, target: Target) -> Program:
    """A result that fits a bank stays in PSUM, where Vector reads it through a port of its own."""
    if not target.broadcasts_on_tensor:
        return program
    in_psum: dict[Buffer, Buffer] = {}
    instructions = []
    for instruction in program.trace.instructions:
        if _is_broadcast(instruction):
            (source,), (result,) = instruction.reads, instruction.writes
            if result.buffer.row_bytes <= target.psum_bank_bytes:
                in_psum[result.buffer] = replace(result.buffer, space="psum")
            row = source._replace(shape=(1, *source.shape[2:]), strides=source.strides[1:])
            instruction = replace(
                instruction,
                op="nc_matmul",
                engine="tensor",
                reads=(row, row),
                attrs={"onezero": (True, False)},
            )
        instructions.append(with_buffers(instruction, in_psum))
    return program.with_instructions(instructions)


def _is_broadcast(instruction: Instruction) -> bool:
    if instruction.engine != "dma" or not OPS[instruction.op].copies or len(instruction.reads) > 1:
        return False
    (source,), (result,) = instruction.reads, instruction.writes
    in_sbuf = source.buffer.space == result.buffer.space == "sbuf" and not result.buffer.address
    whole = result.nbytes == result.buffer.nbytes
    return in_sbuf and whole and source.shape[0] == 1 < result.shape[0] and source.strides[1] == 0


# Scalar computes `data * scale + bias` in float32, so it takes only what comes to that.
_AFFINE = ((), ("multiply",), ("add",), ("subtract",), ("multiply", "add"))


def pick_engines(program: Program, target: Target) -> Program:
    """Scalar gets one whenever Vector has lately had more to do, and on trn1 always."""
    always = target.copies_on_scalar
    memory = target.engine_balance_cycles
    leads: dict[tuple[int, int], float] = defaultdict(float)  # of Vector's work over Scalar's
    instructions = list(program.trace.instructions)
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
    if instruction.traits.ported_inputs != 1:
        return False
    if instruction.engine != "vector" or instruction.asked_engine != "unknown":
        return False
    floats = all("float" in region.dtype and not region.indirect for region in instruction.regions)
    return floats and instruction.operators in _AFFINE


def _rough_cycles(instruction: Instruction, target: Target) -> float:
    op = OPS[instruction.op]
    if op.rate is None:
        return 0.0
    elements = max([region.free_size for region in instruction.reads[:1] + instruction.writes])
    rate = op.rate.cycles / (target.vector_sbuf_ports if op.ported_inputs == 2 else 1)
    return target.min_cycles + elements * rate


_FILLS = {name for name, op in OPS.items() if op.fills}


def sink_fills(program: Program, target: Target) -> Program:
    """A tile is filled just before it is next used, so that a constant is never spilled."""
    fills = _free_fills(program)
    if not (fills and target.sinks_fills):
        return program
    waiting: dict[Buffer, int] = {}
    places = list(range(len(program.trace)))
    for position, instruction in enumerate(program.trace):
        for region in instruction.regions if waiting else ():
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
    if not (fills and target.folds_zeroing):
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
    fills = {p for p, i in enumerate(program.trace) if i.op in _FILLS and not i.after}
    return fills - program.awaited() if fills else fills


_REPEATABLE = {
    name
    for name, op in OPS.items()
    if op.copies or op.transposes or (op.kind in ("matmul", "compute") and not op.draws)
}


def reuse_results(program: Program, target: Target) -> Program:
    """A line's result is reused if its inputs are unchanged, and little was loaded since."""
    instructions = program.trace.instructions
    candidates = _tile_makers(instructions) - program.awaited()
    versions: dict[Buffer, int] = defaultdict(int)
    loaded: dict[tuple[int, int], int] = defaultdict(int)  # bytes in each partition, by core
    results: dict[Hashable, tuple[Buffer, int]] = {}  # and `loaded` when each was last wanted
    instead: dict[Buffer, Buffer] = {}
    kept, rewritten = [], []
    for position, instruction in enumerate(instructions):
        instruction = with_buffers(instruction, instead)
        rewritten.append(instruction)
        core = instruction.rank, instruction.core
        if position in candidates:
            tile = instruction.writes[0].buffer
            key = _what_it_makes(instruction, versions)
            earlier, then = results.get(key, (tile, 0))
            if earlier is not tile and loaded[core] - then <= target.reuse_distance_bytes:
                instead[tile], results[key] = earlier, (earlier, loaded[core])
                continue
            results[key] = tile, loaded[core]
        kept.append(position)
        for region in instruction.writes:
            versions[region.buffer] += 1
            if instruction.engine == "dma" and region.buffer.space in ON_CHIP:
                loaded[core] += region.free_size * region.itemsize
    return program.with_instructions(rewritten).selection(kept) if instead else program


def _what_it_makes(instruction: Instruction, versions: Mapping[Buffer, int]) -> Hashable:
    result = instruction.writes[0]
    tile = result.buffer
    layout = tile.rank, tile.core, tile.space, tile.row_bytes, *result[1:6]
    inputs = [(*region[:6], versions[region.buffer]) for region in instruction.reads]
    return instruction.stack, instruction.op, layout, *instruction.attrs.values(), *inputs


def _tile_makers(instructions: list[Instruction]) -> set[int]:
    writes = Counter(region.buffer for i in instructions for region in i.writes)
    makers = {p for p, instruction in enumerate(instructions) if _makes_a_tile(instruction, writes)}
    # PSUM is too small to keep a result for a reader that may run again.
    kept_in_psum = {
        region.buffer
        for position, instruction in enumerate(instructions)
        if position not in makers or len(instruction.reads) > 1
        for region in instruction.reads
        if region.buffer.space == "psum"
    }
    return {p for p in makers if instructions[p].writes[0].buffer not in kept_in_psum}


def _makes_a_tile(instruction: Instruction, writes: Counter[Buffer]) -> bool:
    """Whether it alone writes a tile, from other tensors and nothing else."""
    if instruction.op not in _REPEATABLE or len(instruction.writes) != 1 or not instruction.reads:
        return False
    tile = instruction.writes[0].buffer
    alone = tile.space in ON_CHIP and writes[tile] == 1 and not tile.address
    plain = not instruction.after and not instruction.loops
    return alone and plain and not any(region.indirect for region in instruction.reads)


# Today's compiler is built to keep the author's choices. The legacy one rewrote more.
_PASSES = (sink_fills, fold_zeroing)
_LEGACY_PASSES = (write_in_place, broadcast_on_tensor, reuse_results, *_PASSES, pick_engines)


def compiled(trace: Trace, target: Target) -> Program:
    program = Program(trace, range(len(trace)))
    for rewrite in _LEGACY_PASSES if trace.nki_version == LEGACY else _PASSES:
        program = rewrite(program, target)
    return program
