"""The HBM tensors that collectives may use, and the cores that must issue them."""

from __future__ import annotations

from workbench.analysis.checks.checked_run import Breaches, CheckedRun
from workbench.analysis.checks.wording import describe
from workbench.core.rules import Rule
from workbench.core.trace import ON_CHIP, Instruction

_CURE = "Allocate each with buffer=nl.shared_hbm and a name= of its own"

ON_AN_OUTPUT = Rule(
    "collective-on-output",
    "invalid-operand",
    "A collective reads or writes a tensor that the kernel returns (NCC_INLA001)",
    "Copy through a named shared_hbm tensor",
)
UNNAMED = Rule(
    "unnamed-collective-tensor", "NCC_IBIR440", "A collective's HBM tensor has no `name=`", _CURE
)
MIXED_HBM = Rule(
    "collective-in-mixed-hbm",
    "wont-compile",
    "One collective has tensors in both `shared_hbm` and `private_hbm`",
    _CURE,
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
    _CURE,
    runs=True,
)


def collective_calls(run: CheckedRun) -> list[Instruction]:
    return [instruction for instruction in run.trace if instruction.engine == "collective"]


def check_collectives(run: CheckedRun) -> Breaches:
    found = Breaches(run)
    calls = run.once(collective_calls)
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
