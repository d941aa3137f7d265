"""The latency model against times that others measured on devices and published."""

from __future__ import annotations

from workbench.validation.cases import INSTRUCTIONS, KERNELS, Case
from workbench.validation.report import Report, Row

__all__ = ["Report", "Row", "validate"]


def validate(quick: bool = False) -> Report:
    """Model every published case.

    With `quick`, a long kernel is extrapolated from the first turns of its outer loop, which takes
    a tenth of the time.
    """
    kernels = tuple(_row(case, quick) for case in KERNELS)
    return Report(kernels, tuple(_row(case, quick) for case in INSTRUCTIONS), quick)


def _row(case: Case, quick: bool) -> Row:
    is_long = case.turns > 3 * case.sample_turns
    modelled_ns = _extrapolated(case) if quick and is_long else case.model(case.target, case.turns)
    return Row(
        case.name, case.family, case.target, case.measured_ns, modelled_ns, case.role, case.source
    )


def _extrapolated(case: Case) -> float:
    """From two sizes, so that the launch and the filling of the pipeline count only once."""
    sample = case.sample_turns
    first_ns = case.model(case.target, sample)
    each_ns = case.model(case.target, 2 * sample) - first_ns
    return first_ns + each_ns * (case.turns - sample) / sample
