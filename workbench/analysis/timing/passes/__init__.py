"""What the compiler makes of a kernel before it is scheduled: passes from trace to trace."""

from __future__ import annotations

from workbench.analysis.timing.passes.assignments import write_in_place
from workbench.analysis.timing.passes.broadcasts import broadcast_on_tensor
from workbench.analysis.timing.passes.engines import pick_engines
from workbench.analysis.timing.passes.fills import fold_zeroing, sink_fills
from workbench.analysis.timing.passes.program import Program
from workbench.analysis.timing.passes.repeats import reuse_results
from workbench.core.platform.capabilities import LEGACY
from workbench.core.platform.targets import Target
from workbench.core.trace import Trace

# Today's compiler is built to keep the author's choices. The legacy one rewrote more.
_PASSES = (sink_fills, fold_zeroing)
_LEGACY_PASSES = (write_in_place, broadcast_on_tensor, reuse_results, *_PASSES, pick_engines)


def compiled(trace: Trace, target: Target) -> Program:
    program = Program(trace, range(len(trace)))
    for rewrite in _LEGACY_PASSES if trace.nki_version == LEGACY else _PASSES:
        program = rewrite(program, target)
    return program
