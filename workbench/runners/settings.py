"""A launch's settings, with the environment's defaults."""

from __future__ import annotations

from workbench.core.arguments import integer, one_of
from workbench.core.platform.capabilities import ALL_VERSIONS
from workbench.core.platform.environment import Settings, default_lnc, default_target
from workbench.core.platform.installed_sdk import default_nki_version
from workbench.core.platform.targets import Target, find_target


def emulator_settings(
    target: str | Target | None = None, lnc: int | None = None, nki_version: str | None = None
) -> Settings:
    """Settings for the emulator, with the environment's defaults for whatever is None."""
    return Settings(
        "emulator",
        default_target() if target is None else find_target(target),
        default_lnc() if lnc is None else integer("lnc", lnc, 1, 2),
        default_nki_version()
        if nki_version is None
        else one_of("nki_version", nki_version, ALL_VERSIONS),
    )
