"""What cannot lie in, or cross the edge of, a loop that the device runs."""

from __future__ import annotations

from workbench.analysis.checks.checked_run import Breaches, CheckedRun
from workbench.analysis.checks.wording import describe, line_of
from workbench.core.rules import Rule
from workbench.core.trace import Buffer, DeviceLoop, Instruction

NESTED = Rule(
    "nested-device-loop",
    "NCC_ICFG018",
    "A device loop lies inside another",
    "Unroll one of them with range, or move to NKI 0.6",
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
    for loop in loops:
        if loop.outer and found.is_new(NESTED, loop):
            outer = _name(loops[loop.outer[-1][0]], loop.stack[0][0])
            found.explain(f"this {loop.kind} is inside {outer}, and device loops cannot nest")

    starts: dict[int, list[DeviceLoop]] = {}
    for loop in loops:
        starts.setdefault(loop.start, []).append(loop)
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
