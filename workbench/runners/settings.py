"""Settles a launch's runner, target, LNC degree and NKI version."""

from __future__ import annotations

import os
from dataclasses import dataclass

from workbench.arguments import integer, one_of
from workbench.targets import NKI_VERSIONS, Target, find_target

RUNNERS = ("auto", "reference", "emulator", "simulator", "hardware")


class _ShapesOnly(str):
    __slots__ = ()


# The runner behind `estimate`. It has its own type so that no user's string can select it.
SHAPES_ONLY = _ShapesOnly("shapes")


@dataclass(frozen=True)
class Settings:
    runner: str  # never "auto"
    target: Target
    lnc: int
    nki_version: str
    automatic: bool = False  # whether the runner was chosen for the user


def _variable(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None


def settle(
    runner: str = "auto",
    target: str | None = None,
    lnc: int | None = None,
    nki_version: str | None = None,
) -> Settings:
    automatic = runner is not SHAPES_ONLY and one_of("runner", runner, RUNNERS) == "auto"
    if automatic:
        runner = one_of("WORKBENCH_RUNNER", _variable("WORKBENCH_RUNNER") or "auto", RUNNERS)
    if target is None:
        target = _variable("NEURON_PLATFORM_TARGET_OVERRIDE") or "trn1"
    if lnc is None:
        degree = _variable("NEURON_LOGICAL_NC_CONFIG") or "1"
        lnc = int(one_of("NEURON_LOGICAL_NC_CONFIG", degree, ("1", "2")))
    version = NKI_VERSIONS[-1] if nki_version is None else nki_version
    return Settings(
        "emulator" if runner == "auto" else runner,
        find_target(target),
        integer("lnc", lnc, 1, 2),
        one_of("nki_version", version, NKI_VERSIONS),
        automatic,
    )
