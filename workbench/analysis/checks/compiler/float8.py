"""Where float8_e4m3fn, the OCP format, cannot stand in for Trainium's older float8_e4m3."""

from __future__ import annotations

from collections.abc import Iterator

from workbench.analysis.checks.checked_run import CheckedRun
from workbench.analysis.checks.wording import describe
from workbench.core.findings import ERROR, Finding
from workbench.core.platform.environment import variable
from workbench.core.rules import Rule
from workbench.core.trace import Buffer, Instruction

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
