"""What the compiler refuses that shows in no single instruction, only in the whole trace."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterable, Iterator

from workbench.analysis.checks.checked_run import Breaches, CheckedRun, describe, line_of
from workbench.core.findings import ERROR, Finding
from workbench.core.platform.environment import variable
from workbench.core.rules import Rule
from workbench.core.trace import ON_CHIP, Buffer, DeviceLoop, Instruction

_COLLECTIVE_CURE = "Allocate each with buffer=nl.shared_hbm and a name= of its own"

ON_AN_OUTPUT = Rule(
    "collective-on-output",
    "invalid-operand",
    "A collective reads or writes a tensor that the kernel returns (NCC_INLA001)",
    "Copy through a named shared_hbm tensor",
)
UNNAMED = Rule(
    "unnamed-collective-tensor",
    "NCC_IBIR440",
    "A collective's HBM tensor has no `name=`",
    _COLLECTIVE_CURE,
)
MIXED_HBM = Rule(
    "collective-in-mixed-hbm",
    "wont-compile",
    "One collective has tensors in both `shared_hbm` and `private_hbm`",
    _COLLECTIVE_CURE,
)
ON_ONE_CORE = Rule(
    "collective-on-one-core",
    "NCC_ILLC059",
    "At LNC 2, only one of the two cores issues collectives",
    "Issue each collective on both cores, whatever nl.program_id(0) is",
)
PRIVATE_AT_LNC_2 = Rule(
    "private-collective-at-lnc-2",
    "unverified-semantics",
    "A collective at LNC 2 uses `private_hbm`",
    _COLLECTIVE_CURE,
    runs=True,
)


def check_collectives(run: CheckedRun) -> Breaches:
    found = Breaches(run)
    calls = [instruction for instruction in run.trace if instruction.engine == "collective"]
    cores = {(call.rank, call.core) for call in calls}
    for call in calls:
        alone = run.finished and run.trace.lnc > 1 and (call.rank, 1 - call.core) not in cores
        if alone and found.is_new(ON_ONE_CORE, call):
            found.explain(f"only core {call.core} issues this {call.op}")
        tensors = [r.buffer for r in call.regions if r.buffer.space not in ON_CHIP]
        for tensor in tensors:
            if tensor.role != "local":
                continue  # an argument has a finding at the call
            if tensor in run.returned:
                if found.is_new(ON_AN_OUTPUT, call):
                    returns = f"{call.op}: the kernel returns {describe(tensor, call.file)}"
                    found.explain(f"{returns}, and a collective cannot use an output (NCC_INLA001)")
            elif not tensor.name and found.is_new(UNNAMED, call):
                unnamed = f"{describe(tensor, call.file)} has no name"
                found.explain(f"{call.op}: {unnamed}, so the compiler cannot allocate it")
        spaces = {tensor.space for tensor in tensors}
        if len(spaces) > 1 and found.is_new(MIXED_HBM, call):
            found.explain(f"{call.op}: its tensors are in both shared_hbm and private_hbm")
        if "private_hbm" in spaces and run.trace.lnc > 1 and found.is_new(PRIVATE_AT_LNC_2, call):
            found.explain(f"{call.op}: at LNC 2, private_hbm has given wrong values on a device")
    return found


NO_OUTPUT = Rule(
    "no-output",
    "NCC_INKI003",
    "The kernel stores to HBM, but returns no tensor",
    "Return each result, and each argument that the kernel updates in place",
)
SHARED_SCRATCH = Rule(
    "shared-hbm-scratch",
    "wont-compile",
    "A `shared_hbm` tensor is read back, but is neither returned nor used by a collective",
    "Allocate it with buffer=nl.private_hbm, or return it too",
)
NEVER_MUTATED = Rule(
    "mutable-never-written",
    "NCC_IGCA090",
    "A parameter is annotated as a `mutable_tensor`, but nothing stores to it",
    "Drop the annotation, or store to it on every path",
)
SCALAR_AT_THE_BORDER = Rule(
    "scalar-in-argument-or-output",
    "wont-compile",
    "scalar_load or scalar_store works on an argument of the kernel, or a tensor that it returns",
    "Go through a tile, with nisa.dma_copy",
)


def check_scalar_memory(run: CheckedRun) -> Breaches:
    found = Breaches(run)
    for move in (i for i in run.trace if i.op in ("scalar_load", "scalar_store")):
        tensor = move.regions[0].buffer
        is_outside = tensor.role == "input" or tensor in run.returned
        if is_outside and found.is_new(SCALAR_AT_THE_BORDER, move):
            found.explain(f"{move.op} cannot reach {describe(tensor, move.file)}")
    return found


def check_outputs(run: CheckedRun) -> Iterator[Finding]:
    trace = run.trace
    if not run.finished:
        return
    if not run.returned and not run.is_sketch:
        yield from NO_OUTPUT.broken(trace, f"{trace.kernel} returns no tensor", run.definition)
    elif SHARED_SCRATCH.holds(trace) and run.returned:
        yield from _shared_scratch(run)
    if NEVER_MUTATED.holds(trace):
        stored = {buffer.name for buffer in run.written if buffer.role == "input"}
        unstored = {buffer.name for buffer in trace.buffers if buffer.role == "input"} - stored
        for name, parameter in inspect.signature(run.function).parameters.items():
            if name in unstored and re.search(r"\bmutable_tensor\b", str(parameter.annotation)):
                problem = f"argument {name} is a mutable_tensor, but nothing stores to it"
                yield from NEVER_MUTATED.broken(trace, problem, run.definition)


def _shared_scratch(run: CheckedRun) -> Breaches:
    found = Breaches(run)
    exchanged = {r.buffer for i in run.trace if i.engine == "collective" for r in i.regions}
    seen = run.returned | exchanged
    for reader in run.trace:
        for tensor in (region.buffer for region in reader.reads if region.buffer not in seen):
            seen.add(tensor)
            # A transposing load is refused for itself; else the compiler refuses the tensor.
            place = reader if reader.traits.transposes else tensor
            is_scratch = tensor.space == "shared_hbm" and tensor.role == "local"
            if is_scratch and found.is_new(SHARED_SCRATCH, place):
                scratch = f"{describe(tensor, place.file)} is in shared_hbm, and is not returned"
                found.explain(f"{scratch}, but {reader.op} reads it back")
    return found


NESTED = Rule(
    "nested-device-loop",
    "NCC_ICFG018",
    "A device loop lies inside another",
    "Unroll one of them with range. From trn2 on, NKI 0.6 or later takes it",
)
PSUM_FROM_OUTSIDE = Rule(
    "psum-from-outside-loop",
    "NCC_IBIR092",
    "In a device loop, the Tensor engine writes a PSUM tile that was allocated outside the loop",
    "Allocate the PSUM tile in the loop's body, and add it to a running sum in SBUF",
)
PSUM_HELD_ACROSS = Rule(
    "psum-held-across-loop",
    "NCC_IBIR092",
    "A matmul's result waits in PSUM while a device loop starts",
    "Copy it to SBUF before the loop",
)
INDEXED_SCRATCH = Rule(
    "indexed-scratch-in-loop",
    "NCC_IBIR853",
    "In a device loop, a DMA reads the kernel's own HBM scratch tensor at a run-time offset",
    "Read the data from an argument of the kernel, or unroll the loop with range",
)
COLLECTIVE_IN_A_LOOP = Rule(
    "collective-in-loop",
    "invalid-operand",
    "A collective lies inside a device loop",
    "Unroll the loop with range, or launch the kernel once for each step",
)


def check_device_loops(run: CheckedRun) -> Breaches:
    found, loops = Breaches(run), run.trace.loops
    if not loops:
        return found
    starts: dict[int, list[DeviceLoop]] = {}
    for loop in loops:
        starts.setdefault(loop.start, []).append(loop)
        if loop.outer and found.is_new(NESTED, loop):
            outer = _name(loops[loop.outer[-1][0]], loop.stack[0][0])
            found.explain(f"this {loop.kind} is inside {outer}, and device loops cannot nest")

    # For each core: the PSUM tiles that matmuls wrote since its last loop began. Then, for each
    # tile that was so written earlier, the loop that began after it.
    fresh: dict[tuple[int, int], set[Buffer]] = {}
    held: dict[Buffer, DeviceLoop] = {}
    for position, instruction in enumerate(run.trace):
        for loop in starts.get(position, ()):
            held.update(dict.fromkeys(fresh.pop((loop.rank, loop.core), ()), loop))
        for tile in [r.buffer for r in instruction.reads if r.buffer in held]:
            if found.is_new(PSUM_HELD_ACROSS, instruction):
                here = instruction.file
                wrote = f"which a matmul wrote before {_name(held[tile], here)}"
                found.explain(f"{instruction.op} reads {describe(tile, here)}, {wrote}")
        for tile in [r.buffer for r in instruction.writes if r.buffer.space == "psum"]:
            held.pop(tile, None)
            if instruction.engine == "tensor" and not _from_outside(run, instruction, tile, found):
                fresh.setdefault((tile.rank, tile.core), set()).add(tile)
        if instruction.loops and instruction.engine == "dma":
            _check_run_time_offset(run, instruction, found)
        in_a_loop = instruction.loops and instruction.engine == "collective"
        if in_a_loop and found.is_new(COLLECTIVE_IN_A_LOOP, instruction):
            where = _name(loops[instruction.loops[-1][0]], instruction.file)
            found.explain(f"{instruction.op} is inside {where}, where collectives do not work")
    return found


def _name(loop: DeviceLoop, here: str) -> str:
    return f"the {loop.kind} at {line_of(loop, here)}"


def _from_outside(run: CheckedRun, matmul: Instruction, tile: Buffer, found: Breaches) -> bool:
    outside = bool(matmul.loops) and tile.loops[: len(matmul.loops)] != matmul.loops
    if outside and found.is_new(PSUM_FROM_OUTSIDE, matmul):
        loop = _name(run.trace.loops[matmul.loops[-1][0]], matmul.file)
        found.explain(
            f"{matmul.op} is inside {loop}, but writes {describe(tile, matmul.file)}, which is "
            "outside it. PSUM cannot hold a sum across a device loop"
        )
    return outside


def _check_run_time_offset(run: CheckedRun, dma: Instruction, found: Breaches) -> None:
    for tensor in [region.buffer for region in dma.reads if region.indirect == "scalar"]:
        is_scratch = tensor.role == "local" and tensor.space != "sbuf" and run.finished
        if is_scratch and tensor not in run.returned and found.is_new(INDEXED_SCRATCH, dma):
            reads = f"{dma.op} reads {describe(tensor, dma.file)}"
            found.explain(f"{reads} at a run-time offset, inside a device loop")


_CAST_FLAG = "--experimental-unsafe-fp8e4m3fn-as-fp8e4m3"

BOTH_FORMATS = Rule(
    "both-float8-formats",
    "NCC_EOCP001",
    "One kernel has tensors of both float8_e4m3 and float8_e4m3fn",
    "Use one of the two throughout; before trn3, float8_e4m3",
)
OCP_TOO_EARLY = Rule(
    "float8-e4m3fn-too-early",
    "NCC_EOCP002",
    "A tensor is float8_e4m3fn, which came with trn3. An argument passes if UNSAFE_FP8FNCAST is 1",
    "Use float8_e4m3, whose values end at 240, or choose trn3",
)


def check_float8(run: CheckedRun) -> Iterator[Finding]:
    trace = run.trace
    ocp = [buffer for buffer in trace.buffers if buffer.dtype.startswith("float8_e4m3fn")]
    cast = variable("UNSAFE_FP8FNCAST") == "1" or _CAST_FLAG in " ".join(trace.compiler_flags)
    # Cast arguments become float8_e4m3, and so do the tensors that take their dtype.
    if not ocp or (cast and any(buffer.role == "input" for buffer in ocp)):
        return
    first = ocp[0]
    if OCP_TOO_EARLY.holds(trace):
        if any(_is_refused_for(instruction, ocp) for instruction in trace):
            return
        problem = f"{describe(first, first.file)} has a format that {trace.target} lacks"
        yield from OCP_TOO_EARLY.broken(trace, problem, first.stack or run.definition)
    elif older := next((b for b in trace.buffers if b.dtype == "float8_e4m3"), None):
        first, second = sorted((older, first), key=lambda buffer: buffer.id)
        both = f"{describe(second, second.file)} and {describe(first, second.file)}"
        problem = f"{both} are in different 8-bit formats, which one kernel cannot mix"
        yield from BOTH_FORMATS.broken(trace, problem, second.stack or run.definition)


def _is_refused_for(instruction: Instruction, tensors: list[Buffer]) -> bool:
    """An instruction of trn3 has an error of its own, which says more."""
    refused = any(note.severity == ERROR for note in instruction.notes)
    return refused and any(r.buffer in tensors for r in instruction.regions)


_NAME_CURE = (
    "Put the loop's index or the caller's prefix in it, as in name=f\"load_{i}\", or drop it"
)

INSTRUCTION_NAME = Rule(
    "repeated-instruction-name",
    "wont-compile",
    "Two instructions have one `name=`, as they do in an unrolled loop or a helper called twice",
    _NAME_CURE,
)
TENSOR_NAME = Rule(
    "repeated-tensor-name", "wont-compile", "Two tensors have one `name=`", _NAME_CURE
)


def check_names(run: CheckedRun) -> Iterator[Finding]:
    allocated = (buffer for buffer in run.trace.buffers if buffer.role == "local")
    yield from _repeats(run, INSTRUCTION_NAME, "instruction", run.trace)
    yield from _repeats(run, TENSOR_NAME, "tensor", allocated)


def _repeats(
    run: CheckedRun, rule: Rule, kind: str, things: Iterable[Instruction | Buffer]
) -> Breaches:
    found = Breaches(run)
    holders: dict[tuple[int, int, str], Instruction | Buffer] = {}
    for thing in things if rule.holds(run.trace) else ():
        # The compiler sees the body of a device loop only once.
        if thing.name and not any(iteration for _, iteration in thing.loops):
            first = holders.setdefault((thing.rank, thing.core, thing.name), thing)
            if first is not thing and found.is_new(rule, thing):
                other = f"an earlier {kind} from {line_of(first, thing.file)}"
                found.explain(f"the name {thing.name!r} must be unique, but {other} has it")
    return found
