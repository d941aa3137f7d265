"""Asks a device about each thing that the emulator and the latency model assume."""

from __future__ import annotations

from collections.abc import Sequence

from workbench.studies.probes.report import ProbeReport, ProbeResult, load_report

__all__ = ["ProbeReport", "ProbeResult", "probe"]


def probe(
    runner: str = "auto",
    target: str | None = None,
    only: str | Sequence[str] | None = None,
    *,
    nki_version: str | None = None,
) -> ProbeReport:
    """Run small kernels on the emulator and on `runner`, and report where they disagree.

    `only` names probes or groups: "values", "activations", "compiler" or "costs". Without a
    device the report has the emulator's side alone. `probe.load(path)` opens a saved report.
    """
    # Imported late: the report's card brings this package into every `import workbench`.
    from workbench.studies.probes.catalogue import run_probes

    return run_probes(runner, target, only, nki_version)


probe.load = load_report  # type: ignore[attr-defined]
