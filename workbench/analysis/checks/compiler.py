"""What the compiler refuses that shows in no single instruction, only in the whole trace."""

import inspect
import re
from collections.abc import Iterator

from workbench.analysis.checks.checked_run import Breaches, CheckedRun, describe, line_of
from workbench.core.findings import ERROR, Finding
from workbench.core.platform.environment import variable
from workbench.core.rules import RULES
from workbench.core.trace import ON_CHIP, Buffer, DeviceLoop, Instruction


def check_collectives(run: CheckedRun) -> Breaches:
    found = Breaches(run)
    calls = [instruction for instruction in run.trace if instruction.engine == "collective"]
    cores = {(call.rank, call.core) for call in calls}
    for call in calls:
        alone = run.finished and run.trace.lnc > 1 and (call.rank, 1 - call.core) not in cores
        if alone and found.is_new("collective-on-one-core", call):
            found.explain(f"only core {call.core} issues this {call.op}")
        tensors = [r.buffer for r in call.regions if r.buffer.space not in ON_CHIP]
        for tensor in tensors:
            if tensor.role != "local":
                continue  # an argument has a finding at the call
            if tensor in run.returned:
                if found.is_new("collective-on-output", call):
                    returns = f"{call.op}: the kernel returns {describe(tensor, call.file)}"
                    found.explain(f"{returns}, and a collective cannot use an output (NCC_INLA001)")
            elif not tensor.name and found.is_new("unnamed-collective-tensor", call):
                unnamed = f"{describe(tensor, call.file)} has no name"
                found.explain(f"{call.op}: {unnamed}, so the compiler cannot allocate it")
        spaces = {tensor.space for tensor in tensors}
        if len(spaces) > 1 and found.is_new("collective-in-mixed-hbm", call):
            found.explain(f"{call.op}: its tensors are in both shared_hbm and private_hbm")
        if (
            "private_hbm" in spaces
            and run.trace.lnc > 1
            and found.is_new("private-collective-at-lnc-2", call)
        ):
            found.explain(f"{call.op}: at LNC 2, private_hbm has given wrong values on a device")
    return found


def check_scalar_memory(run: CheckedRun) -> Breaches:
    found = Breaches(run)
    for move in (i for i in run.trace if i.op in ("scalar_load", "scalar_store")):
        tensor = move.regions[0].buffer
        is_outside = tensor.role == "input" or tensor in run.returned
        if is_outside and found.is_new("scalar-in-argument-or-output", move):
            found.explain(f"{move.op} cannot reach {describe(tensor, move.file)}")
    return found


def check_outputs(run: CheckedRun) -> Iterator[Finding]:
    trace = run.trace
    if not run.finished:
        return
    if not run.returned and not run.is_sketch:
        yield from RULES["no-output"].broken(
            trace, f"{trace.kernel} returns no tensor", run.definition
        )
    elif RULES["shared-hbm-scratch"].holds(trace) and run.returned:
        yield from _shared_scratch(run)
    if RULES["mutable-never-written"].holds(trace):
        stored = {buffer.name for buffer in run.written if buffer.role == "input"}
        unstored = {buffer.name for buffer in trace.buffers if buffer.role == "input"} - stored
        for name, parameter in inspect.signature(run.function).parameters.items():
            if name in unstored and re.search(r"\bmutable_tensor\b", str(parameter.annotation)):
                problem = f"argument {name} is a mutable_tensor, but nothing stores to it"
                yield from RULES["mutable-never-written"].broken(trace, problem, run.definition)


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
            if is_scratch and found.is_new("shared-hbm-scratch", place):
                scratch = f"{describe(tensor, place.file)} is in shared_hbm, and is not returned"
                found.explain(f"{scratch}, but {reader.op} reads it back")
    return found


def check_device_loops(run: CheckedRun) -> Breaches:
    found, loops = Breaches(run), run.trace.loops
    if not loops:
        return found
    starts: dict[int, list[DeviceLoop]] = {}
    for loop in loops:
        starts.setdefault(loop.start, []).append(loop)
        if loop.outer and found.is_new("nested-device-loop", loop):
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
            if found.is_new("psum-held-across-loop", instruction):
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
        if in_a_loop and found.is_new("collective-in-loop", instruction):
            where = _name(loops[instruction.loops[-1][0]], instruction.file)
            found.explain(f"{instruction.op} is inside {where}, where collectives do not work")
    return found


def _name(loop: DeviceLoop, here: str) -> str:
    return f"the {loop.kind} at {line_of(loop, here)}"


def _from_outside(run: CheckedRun, matmul: Instruction, tile: Buffer, found: Breaches) -> bool:
    outside = bool(matmul.loops) and tile.loops[: len(matmul.loops)] != matmul.loops
    if outside and found.is_new("psum-from-outside-loop", matmul):
        loop = _name(run.trace.loops[matmul.loops[-1][0]], matmul.file)
        found.explain(
            f"{matmul.op} is inside {loop}, but writes {describe(tile, matmul.file)}, which is "
            "outside it. PSUM cannot hold a sum across a device loop"
        )
    return outside


def _check_run_time_offset(run: CheckedRun, dma: Instruction, found: Breaches) -> None:
    for tensor in [region.buffer for region in dma.reads if region.indirect == "scalar"]:
        is_scratch = tensor.role == "local" and tensor.space != "sbuf" and run.finished
        if (
            is_scratch
            and tensor not in run.returned
            and found.is_new("indexed-scratch-in-loop", dma)
        ):
            reads = f"{dma.op} reads {describe(tensor, dma.file)}"
            found.explain(f"{reads} at a run-time offset, inside a device loop")


_CAST_FLAG = "--experimental-unsafe-fp8e4m3fn-as-fp8e4m3"


def check_float8(run: CheckedRun) -> Iterator[Finding]:
    trace = run.trace
    ocp = [buffer for buffer in trace.buffers if buffer.dtype.startswith("float8_e4m3fn")]
    cast = variable("UNSAFE_FP8FNCAST") == "1" or _CAST_FLAG in " ".join(trace.compiler_flags)
    # Cast arguments become float8_e4m3, and so do the tensors that take their dtype.
    if not ocp or (cast and any(buffer.role == "input" for buffer in ocp)):
        return
    first = ocp[0]
    if RULES["float8-e4m3fn-too-early"].holds(trace):
        if any(_is_refused_for(instruction, ocp) for instruction in trace):
            return
        problem = f"{describe(first, first.file)} has a format that {trace.target} lacks"
        yield from RULES["float8-e4m3fn-too-early"].broken(
            trace, problem, first.stack or run.definition
        )
    elif older := next((b for b in trace.buffers if b.dtype == "float8_e4m3"), None):
        first, second = sorted((older, first), key=lambda buffer: buffer.id)
        both = f"{describe(second, second.file)} and {describe(first, second.file)}"
        problem = f"{both} are in different 8-bit formats, which one kernel cannot mix"
        yield from RULES["both-float8-formats"].broken(
            trace, problem, second.stack or run.definition
        )


def _is_refused_for(instruction: Instruction, tensors: list[Buffer]) -> bool:
    """An instruction of trn3 has an error of its own, which says more."""
    refused = any(note.severity == ERROR for note in instruction.notes)
    return refused and any(r.buffer in tensors for r in instruction.regions)
