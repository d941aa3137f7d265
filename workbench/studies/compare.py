"""Runs one call on several runners, and finds where their results differ."""

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from workbench.core import text
from workbench.core.findings import Finding, KernelError
from workbench.core.showable import Card, Showable, Table, badge
from workbench.core.values import comparing
from workbench.core.values.nested import arrays_in, copy_arrays
from workbench.runners.dispatch import is_operation, run, runner_named, settings_for, usable_runners
from workbench.runners.run import Run

_TONES = {"equal": "good", "close": "good", "differs": "warning", "failed": "error"}


@dataclass(eq=False, repr=False)
class Comparison(Showable):
    """Each runner's result against that of the first which succeeded. All keys are runners."""

    kernel: str
    target: str
    has_tolerance: bool = False
    runs: dict[str, Run] = field(default_factory=dict)
    differences: dict[str, comparing.Difference] = field(default_factory=dict)
    failures: dict[str, list[Finding]] = field(default_factory=dict)
    wall_ns: dict[str, int] = field(default_factory=dict)  # the whole call, by the host's clock

    @property
    def agree(self) -> bool:
        """Whether every runner succeeded, with values that are equal or within tolerance."""
        return not self.differences and not self.failures

    def _card(self) -> Card:
        rows = []
        for runner, ns in self.wall_ns.items():
            outcome = self._outcome(runner)
            times = self._latency(runner), f"{text.duration(ns)} measured"
            rows.append((runner, badge(outcome, _TONES.get(outcome, "")), *times))
        table = Table(("runner", "result", "kernel time", "whole call"), rows)
        tone = "good" if self.agree else "warning"
        return Card(self.kernel, table, *self._remarks(), note=f"on {self.target}", tone=tone)

    def _remarks(self) -> list[str]:
        remarks = [f"{runner}: {difference}" for runner, difference in self.differences.items()]
        remarks += [f"{runner}: {findings[0]}" for runner, findings in self.failures.items()]
        # Each runner's run has the emulator's findings, so one list serves for all.
        found = (finding for done in self.runs.values() for finding in done.findings)
        if codes := ", ".join(dict.fromkeys(finding.code for finding in found)):
            remarks.append(f"Findings: {codes}. Each run in `.runs` has them in full.")
        if len(self.wall_ns) == 1:
            remarks.append("Nothing to compare with: `workbench doctor` lists the usable runners.")
        return remarks

    def _outcome(self, runner: str) -> str:
        if runner in self.failures:
            return "failed"
        if runner == next(iter(self.runs)):
            return "baseline"
        if runner in self.differences:
            return "differs"
        return "close" if self.has_tolerance else "equal"

    def _latency(self, runner: str) -> str:
        done = self.runs.get(runner)
        if done and done.measured:
            return f"{text.duration(done.measured.device_ns)} measured"
        if done and runner == "emulator" and done.timeline is not None:
            return f"{text.duration(done.timeline.total_ns)} modelled"
        return "-"


def compare(
    kernel: Any,
    /,
    *args: Any,
    runners: Sequence[str] | None = None,
    rtol: comparing.Tolerance = 0.0,
    atol: comparing.Tolerance = 0.0,
    target: str | None = None,
    lnc: int | None = None,
    nki_version: str | None = None,
    **kernel_kwargs: Any,
) -> Comparison:
    """Run a kernel or a built-in operation on `runners`: by default, all that are usable.

    Each runner gets its own copy of the arrays, and what it writes to them is compared too.
    Values differ if they are more than `atol + rtol * |baseline|` apart.
    """
    if "runner" in kernel_kwargs:
        raise TypeError("compare takes runners=[...], not runner=")
    comparing.check_tolerances(rtol=rtol, atol=atol)
    settings = settings_for(kernel, "emulator", target, lnc, nki_version)
    if runners is None:
        runners = ["reference"] if is_operation(kernel) else []
        runners += usable_runners(settings)
    options: dict[str, Any] = {"target": target, "lnc": lnc, "nki_version": nki_version}
    comparison = Comparison(
        getattr(kernel, "__name__", "kernel"), settings.target.name, bool(rtol or atol)
    )

    baseline: dict[str, Any] = {}
    for runner in _named(kernel, runners, options):
        own_args, own_kwargs = copy_arrays((args, kernel_kwargs))
        start = time.perf_counter_ns()
        try:
            done = run(kernel, *own_args, runner=runner, **options, **own_kwargs)
        except KernelError as error:
            comparison.failures[runner] = error.findings
            continue
        finally:
            comparison.wall_ns[runner] = time.perf_counter_ns() - start
        comparison.runs[runner] = done
        results = {"output": done.output}
        results.update([*arrays_in(own_args, "args"), *arrays_in(own_kwargs, "kwargs")])
        baseline = baseline or results
        found = (
            comparing.first_difference(baseline[name], results[name], rtol, atol, name)
            if name == "output" or not any(isinstance(t, Collection) for t in (rtol, atol))
            else comparing.first_difference(baseline[name], results[name], name=name)
            for name in results
        )
        if difference := next(filter(None, found), None):
            comparison.differences[runner] = difference
    return comparison


def _named(kernel: Any, runners: Sequence[str], options: dict[str, Any]) -> list[str]:
    """The runners without repeats. One that cannot run here is refused before any has run."""
    if isinstance(runners, str) or not isinstance(runners, Sequence):
        raise TypeError(f"runners must be a list such as ['emulator', 'hardware'], not {runners!r}")
    if not runners:
        raise ValueError("runners is empty: name at least one")
    chosen = (
        settings_for(kernel, runner_named("each runner", name), **options).runner
        for name in runners
    )
    return list(dict.fromkeys(chosen))
