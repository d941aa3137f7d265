"""Runs the probes on the emulator and on a second runner, and judges the answers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from workbench.core.findings import ERROR, KernelError
from workbench.core.platform.installed_sdk import require_sdk
from workbench.core.release import __version__
from workbench.core.text import duration
from workbench.core.values.comparing import first_difference
from workbench.runners.dispatch import choose_settings, launch
from workbench.runners.emulate import Settings
from workbench.runners.run import Run
from workbench.studies.probes.catalogue import ACTIVATIONS, COMPILER, COSTS, Probe, all_probes
from workbench.studies.probes.report import (
    AGREES,
    DIFFERS,
    FAILED,
    ProbeReport,
    ProbeResult,
    select,
)

ACTIVATION_RTOL, ACTIVATION_ATOL = 1e-5, 1e-7
COST_TOLERANCE = 0.25
# A step's cost is the slope between these counts, so that the launch drops out.
FEW_STEPS, MANY_STEPS = 8, 40

# Faults of the machine, which every later probe would meet too.
_BROKEN_SET_UP = ("device-busy", "missing-tool", "no-device", "no-runtime")
_COMPILERS_CODES = ("NCC_", "sdk-error", "wont-compile")
_REFUSED, _COMPILES = "refused", "compiles"


def run_probes(
    runner: str, target: str | None, only: str | Sequence[str] | None, nki_version: str | None
) -> ProbeReport:
    settings = replace(choose_settings(runner, target, 1, nki_version), precheck=False)
    if settings.runner == "reference":
        settings = replace(settings, runner="emulator")
    results: list[ProbeResult] = []
    for chosen in _select(only):
        result = _emulators_side(chosen, settings)
        if _can_answer(settings.runner, chosen):
            result = _ask(chosen, result, settings, is_first=not results)
        results.append(result)
    sdk_version = require_sdk("probe").version if settings.runner != "emulator" else ""
    versions = settings.nki_version, sdk_version, __version__
    return ProbeReport(settings.runner, settings.target.name, *versions, tuple(results))


def _select(only: str | Sequence[str] | None) -> list[Probe]:
    if only is None:
        return all_probes()
    return select(all_probes(), only if isinstance(only, list | tuple | set) else [only])


def _can_answer(runner: str, chosen: Probe) -> bool:
    return runner == "hardware" or (runner == "simulator" and chosen.group not in (COMPILER, COSTS))


def _run(chosen: Probe, settings: Settings, *more: int) -> Run:
    timed = replace(settings, measure=chosen.group == COSTS)
    return launch(chosen.kernel, (*chosen.args, *more), {}, timed)


def _emulators_side(chosen: Probe, settings: Settings) -> ProbeResult:
    about = chosen.name, chosen.group, chosen.assumption
    if chosen.group == COSTS:
        ns = _cost_ns(chosen, replace(settings, runner="emulator", computes=False))
        return ProbeResult(*about, f"{duration(ns)} modelled", modelled_ns=ns)
    if chosen.group == COMPILER:
        return ProbeResult(*about, _compiles(chosen, replace(settings, runner="emulator")))
    output = _emulated(chosen, settings)
    if chosen.group == ACTIVATIONS:
        return ProbeResult(*about, f"{output[0, 0]:.4g} to {output[0, -1]:.4g}")
    return ProbeResult(*about, _spell(output))


def _emulated(chosen: Probe, settings: Settings) -> np.ndarray:
    return _run(chosen, replace(settings, runner="emulator")).output


def _ask(chosen: Probe, result: ProbeResult, settings: Settings, is_first: bool) -> ProbeResult:
    try:
        if chosen.group == COSTS:
            return _judge_cost(result, _cost_ns(chosen, settings))
        if chosen.group == COMPILER:
            observed = _compiles(chosen, settings)
            verdict = _agreement(observed == result.emulator)
            return replace(result, verdict=verdict, observed=observed)
        return _judge_values(result, _emulated(chosen, settings), _run(chosen, settings).output)
    except KernelError as error:
        code = error.findings[0].code
        if is_first and code in _BROKEN_SET_UP:
            raise
        # Only the code: a message holds paths, and the report is for sharing.
        return replace(result, verdict=FAILED, observed=code)


def _cost_ns(chosen: Probe, settings: Settings) -> float:
    def total_ns(*count: int) -> float:
        run = _run(chosen, settings, *count)
        if run.measured is not None:
            return run.measured.device_ns
        if run.timeline is None and run.findings:  # the profiler failed
            raise KernelError(run.findings)
        if run.timeline is None:
            raise ValueError("the probes of costs need the profiler: unset WORKBENCH_MEASURE")
        return float(run.timeline.total_ns)

    if not chosen.repeats:
        return total_ns()
    return (total_ns(MANY_STEPS) - total_ns(FEW_STEPS)) / (MANY_STEPS - FEW_STEPS)


def _compiles(chosen: Probe, settings: Settings) -> str:
    try:
        findings = _run(chosen, settings).findings
    except KernelError as error:
        code = error.findings[0].code
        if settings.runner == "hardware" and not code.startswith(_COMPILERS_CODES):
            raise
        return _REFUSED
    return _REFUSED if any(finding.severity == ERROR for finding in findings) else _COMPILES


def _judge_cost(result: ProbeResult, ns: float) -> ProbeResult:
    assert result.modelled_ns is not None
    verdict = _agreement(abs(result.modelled_ns - ns) <= COST_TOLERANCE * ns)
    return replace(result, verdict=verdict, observed=f"{duration(ns)} measured", measured_ns=ns)


def _judge_values(result: ProbeResult, expected: np.ndarray, actual: np.ndarray) -> ProbeResult:
    difference = first_difference(expected, actual)
    max_ulp = difference.max_ulp if difference else 0
    if result.group != ACTIVATIONS:
        verdict, observed = _agreement(difference is None), _spell(actual)
    else:
        beyond = first_difference(expected, actual, ACTIVATION_RTOL, ACTIVATION_ATOL)
        verdict = _agreement(beyond is None)
        observed = repr(difference) if max_ulp is None else f"at most {max_ulp:,} ULP off"
    return replace(result, verdict=verdict, observed=observed, max_ulp=max_ulp)


def _agreement(agrees: bool) -> str:
    return AGREES if agrees else DIFFERS


def _spell(values: np.ndarray) -> str:
    form = "#x" if values.dtype == np.uint32 else "d" if values.dtype.kind in "iu" else ".9g"
    return ", ".join(format(value, form) for value in values.ravel().tolist())
