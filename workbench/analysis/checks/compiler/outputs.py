"""What a kernel must return, and what it must store to."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator

from workbench.analysis.checks.checked_run import Breaches, CheckedRun
from workbench.analysis.checks.compiler.collectives import collective_calls
from workbench.analysis.checks.wording import describe
from workbench.core.findings import Finding
from workbench.core.rules import Rule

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
    exchanged = {r.buffer for call in run.once(collective_calls) for r in call.regions}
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
