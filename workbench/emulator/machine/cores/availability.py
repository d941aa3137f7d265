"""Whether the running kernel's chip and NKI version have what it uses. The emulator runs it all."""

from __future__ import annotations

from collections.abc import Callable

from workbench.core.platform.capabilities import Scope
from workbench.core.rules import Rule
from workbench.emulator.machine.cores.running import current_core, report

LATER_CHIP = Rule(
    "later-chip",
    "invalid-operand",
    "The kernel uses an instruction or a mode that came with a later chip",
    "Choose that target, or do without it",
)
LATER_NKI = Rule(
    "later-nki",
    "wont-compile",
    "The kernel uses a name or an argument that came with a later NKI version",
    "Use a newer NKI",
)


def has(capability: Scope) -> bool:
    trace = current_core().machine.trace
    return capability.covers(trace.target, trace.nki_version)


def require(
    capability: Scope,
    what: str,
    instead: str = "",
    broke: Callable[[Rule, str, str | None], None] = report,
) -> None:
    """Within an instruction, pass `call.broke`."""
    trace = current_core().machine.trace
    cure = f"Use {instead}" if instead else None
    if not capability.on(trace.target):
        problem = f"{what} exists on {capability.chips_in_words}, not on {trace.target}"
        broke(LATER_CHIP, problem, cure)
    if not capability.in_nki(trace.nki_version):
        needed = capability.versions[0]
        problem = f"{what} needs NKI {needed} or later, and this is {trace.nki_version}"
        broke(LATER_NKI, problem, cure and f"{cure}, or a newer NKI")
