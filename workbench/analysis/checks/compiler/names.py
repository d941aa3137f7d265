"""A `name=` that is given twice."""

from __future__ import annotations

from collections.abc import Iterable

from workbench.analysis.checks.checked_run import Breaches, CheckedRun
from workbench.analysis.checks.wording import line_of
from workbench.core.rules import Rule
from workbench.core.trace import Buffer, Instruction

_CURE = "Put the loop's index or the caller's prefix in it, as in name=f\"load_{i}\", or drop it"

INSTRUCTION_NAME = Rule(
    "repeated-instruction-name",
    "wont-compile",
    "Two instructions have one `name=`, as they do in an unrolled loop or a helper called twice",
    _CURE,
)
TENSOR_NAME = Rule("repeated-tensor-name", "wont-compile", "Two tensors have one `name=`", _CURE)


def check_names(run: CheckedRun) -> Breaches:
    found = Breaches(run)
    if INSTRUCTION_NAME.holds(run.trace):
        _find_repeats(INSTRUCTION_NAME, "instruction", run.trace, found)
    if TENSOR_NAME.holds(run.trace):
        allocated = (buffer for buffer in run.trace.buffers if buffer.role == "local")
        _find_repeats(TENSOR_NAME, "tensor", allocated, found)
    return found


def _find_repeats(
    rule: Rule, kind: str, things: Iterable[Instruction | Buffer], found: Breaches
) -> None:
    holders: dict[tuple[int, int, str], Instruction | Buffer] = {}
    for thing in things:
        # The compiler sees the body of a device loop only once.
        if thing.name and not any(iteration for _, iteration in thing.loops):
            first = holders.setdefault((thing.rank, thing.core, thing.name), thing)
            if first is not thing and found.is_new(rule, thing):
                other = f"an earlier {kind} from {line_of(first, thing.file)}"
                found.explain(f"the name {thing.name!r} must be unique, but {other} has it")
