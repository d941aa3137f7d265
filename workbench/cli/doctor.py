"""Report the SDK, devices, target, LNC and usable runners, and how to fix each gap.

It makes no network request. The exit status is 1 if a setting would stop `wb.run`, else 0.
"""

import argparse
import platform
import sys
import warnings
from collections.abc import Iterator
from dataclasses import replace

from workbench.analysis.lnc import check_lnc
from workbench.core.platform import installed_sdk
from workbench.core.platform.capabilities import LEGACY
from workbench.core.platform.environment import (
    Devices,
    default_target_with_origin,
    find_devices,
    variable,
)
from workbench.core.platform.installed_sdk import (
    COMPILER,
    INSTALL_COMMAND,
    SDK_PYTHON_VARIABLE,
    Sdk,
)
from workbench.core.release import __version__
from workbench.runners.dispatch import RUNNERS, choose_settings, obstacle, usable_runners
from workbench.runners.emulate import Settings, emulator_settings
from workbench.runners.sdk.job import PROFILERS
from workbench.runners.sdk.runner import check_variables

Row = tuple[str, str]


def configure(parser: argparse.ArgumentParser) -> None:
    """The command has no options."""


def run(arguments: argparse.Namespace) -> int:
    sdk, legacy, devices = installed_sdk.find_sdk(), installed_sdk.find_sdk(LEGACY), find_devices()
    rows = [("workbench", f"{__version__} on Python {platform.python_version()}")]
    rows += _sdk_rows(sdk, legacy)
    if found := sdk or legacy:
        rows += _tool_rows(found)
    rows += _device_rows(devices)
    status = 0
    try:
        settings = emulator_settings()
        rows += [*_target_rows(devices), *_lnc_rows(settings)]
        rows += _runner_rows(settings)
        if sdk or legacy:
            usable = usable_runners(replace(settings, nki_version=LEGACY))
            rows.append(("legacy", f"kernels of neuronxcc.nki run on: {', '.join(usable)}"))
            check_variables()
        with warnings.catch_warnings(action="ignore"):  # the rows have given the reason
            rows.append(("auto", choose_settings().runner))
            if legacy:
                runner = choose_settings(nki_version=LEGACY).runner
                rows.append(("", f"{runner} for legacy kernels"))
    except ValueError as error:
        rows += [("settings", str(error)), _fix("correct or unset the variable behind this")]
        status = 1
    for label, value in rows:
        print(f"{label:<10} {value}")
    return status


def _fix(advice: str) -> Row:
    return "", f"fix: {advice}"


def _sdk_rows(usable: Sdk | None, legacy: Sdk | None) -> Iterator[Row]:
    if usable:
        yield "SDK", f"NKI {usable.version} in {usable.python}"
        if usable.is_newer:
            yield "", usable.newer_notice
            yield _fix("pip install --upgrade nki-workbench, once a release knows that version")
    if legacy:
        yield "SDK", f"neuronxcc.nki of {COMPILER} {legacy.compiler_version} in {legacy.python}"
    imported = installed_sdk.imported_aws_nki()
    own = [] if imported else [installed_sdk.try_imports(sys.executable, "")]
    for sdk in dict.fromkeys([*([] if usable else installed_sdk.survey()), *own]):
        if sdk.is_placeholder or (sdk.problem and not usable):
            yield "SDK", f"in {sdk.python}, {sdk.problem}"
        if sdk.is_placeholder:
            yield _fix(f"{sdk.python} -m pip uninstall nki (the emulator works either way)")
    if usable is None and legacy:
        yield _fix(
            "for kernels that import `nki`, use an image of Neuron SDK 2.29 or later: a newer "
            "compiler alone would not match this machine's driver and runtime"
        )
    elif usable is None:
        if variable(SDK_PYTHON_VARIABLE):
            yield _fix(f"correct or unset {SDK_PYTHON_VARIABLE}")
        yield _fix(f"on x86-64 Linux, {INSTALL_COMMAND}")
        yield _fix(f"or set {SDK_PYTHON_VARIABLE} to a Python that has the SDK")
    yield "import nki", "AWS's package" if imported else "the emulator"


def _tool_rows(sdk: Sdk) -> Iterator[Row]:
    tools = {
        "compiler": ((COMPILER,), f"{sdk.python} -m {INSTALL_COMMAND}"),
        "profiler": (PROFILERS, "install aws-neuronx-tools, for measured times"),
    }
    for label, (names, advice) in tools.items():
        tool = sdk.find_tool(*names)
        yield label, tool or f"{names[0]} is not on PATH"
        if tool is None:
            yield _fix(advice)
    if sdk.needs_nrtpy and sdk.nrtpy_error:
        yield "runtime", f"`import nrtpy` fails, so no kernel reaches a device ({sdk.nrtpy_error})"
        yield _fix(sdk.nrtpy_cure)
    elif sdk.needs_nrtpy:
        yield "runtime", "nrtpy imports"


def _device_rows(devices: Devices) -> Iterator[Row]:
    if not devices.chips:
        yield "devices", "none"
        yield _fix(
            "use a Trainium instance with the aws-neuronx-dkms driver (in a container, add "
            "--device=/dev/neuron0), or reach one with `workbench remote`"
        )
        return
    yield "devices", f"{devices.chips} x {devices.target or 'unknown chip'}"
    if devices.target is None:
        yield _fix("set NEURON_PLATFORM_TARGET_OVERRIDE to this machine's chip")


def _target_rows(devices: Devices) -> Iterator[Row]:
    target, origin = default_target_with_origin()
    yield "target", f"{target.name}, from {origin}"
    if devices.target not in (None, target.name):
        yield _fix(f"unset {origin}: this machine has {devices.target}")


def _lnc_rows(settings: Settings) -> Iterator[Row]:
    report = check_lnc(settings.target, nki_version=settings.nki_version)
    yield "LNC", f"{settings.lnc} under wb.run, for both kernel and compiler"
    if not report.ok:
        codes = ", ".join(dict.fromkeys(finding.code for finding in report.findings))
        yield "", f"a kernel called directly would fail with {codes}; `workbench lnc` explains"
        yield from map(_fix, report.fix)


def _runner_rows(settings: Settings) -> Iterator[Row]:
    usable = usable_runners(settings)
    yield "runners", ", ".join(["reference", *usable]) + " are usable"
    for runner in RUNNERS:
        if runner not in usable:
            yield "", f"{runner} is not, since {obstacle(runner, settings).partition(' (')[0]}"
