"""Run a Python program unmodified, with the emulator as `nki`.

The program's exit status is passed on, and a summary of the findings follows its output. Python
processes that it starts get the emulator too. Where torch_xla or torch_neuronx is not installed,
the few names that drivers use are supplied, with the CPU as the device.
"""

import argparse
import importlib.util
import os
import signal
import subprocess
import sys
from pathlib import Path

from workbench.cli.exec.formats import add_report_options, report_writer
from workbench.cli.exec.frameworks import PACKAGES
from workbench.core.findings import Finding, count_findings, fold, grouped, urgency
from workbench.core.platform.capabilities import ALL_VERSIONS
from workbench.core.platform.environment import EXEC_VARIABLE, TARGET_VARIABLE, variable
from workbench.core.platform.targets import find_target
from workbench.core.process.files import ending_with_us, scratch_folder
from workbench.core.process.user_code import package_of
from workbench.core.text import counted
from workbench.runners.emulate import Log
from workbench.runners.nki_module import emulated_modules

_MOST_SHOWN = 100
_SUPPLY = "from workbench.cli.exec.frameworks import supply\nsupply(__name__)\n"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "workbench exec [options] (script.py | -m module) [arguments ...]"
    parser.add_argument("--target", help="trn1, inf2, trn2, trn3, or an instance type")
    parser.add_argument("--nki-version", choices=ALL_VERSIONS, help="whose rules apply")
    parser.add_argument(
        "--strict", action="store_true", help="exit with 1 at a finding, or without any launch"
    )
    add_report_options(parser)
    parser.add_argument(
        "-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does"
    )
    parser.add_argument("script", nargs=argparse.REMAINDER, help="the script and its arguments")


def run(arguments: argparse.Namespace) -> int:
    as_module = arguments.module is not None
    # argparse ends -m at a "--", and hands the rest to the script.
    command = [*(arguments.module or ()), *arguments.script]
    command = command[1:] if command[:1] == ["--"] else command
    if not command:
        raise ValueError("exec needs a script, or -m and a module")
    if not as_module and not os.path.exists(command[0]):
        raise FileNotFoundError(f"there is no script {command[0]}")
    with report_writer(arguments) as write, scratch_folder() as folder:
        log = Log(folder)
        variables = _emulated_nki(folder, arguments.target, arguments.nki_version)
        status = _run_program(command, as_module, {**os.environ, **variables, **log.environment})
        launches = log.new_launches()
        findings = fold(finding for launch in launches for finding in launch.findings)
        findings.sort(key=lambda finding: (finding.accepted, urgency(finding)))
        supplied = sorted(log.supplied)
        print(_summary(len(launches), supplied, findings, _MOST_SHOWN), file=sys.stderr)
        facts = {"launches": len(launches), "program_status": status, "supplied": supplied}
        write(_summary(len(launches), supplied, findings, len(findings)), findings, facts)
    is_clean = launches and all(finding.accepted for finding in findings)
    return status or int(arguments.strict and not is_clean)


def _emulated_nki(folder: Path, target: str | None, nki_version: str | None) -> dict[str, str]:
    """The variables under which `import nki` finds a file here, which gives it the emulator."""
    for package in {package_of(name) for name in emulated_modules()}:
        (folder / f"{package}.py").write_text("import workbench\n")
    for package in PACKAGES:
        if importlib.util.find_spec(package) is None:
            (folder / f"{package}.py").write_text(_SUPPLY)
    variables = {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(folder), variable("PYTHONPATH")])),
        EXEC_VARIABLE: "1",
        "WORKBENCH_RUNNER": "emulator",
    }
    if target is not None:
        variables[TARGET_VARIABLE] = find_target(target).name
    if nki_version is not None:
        variables["WORKBENCH_NKI_VERSION"] = nki_version
    return variables


def _run_program(command: list[str], as_module: bool, environment: dict[str, str]) -> int:
    """In a process of its own, so that its late threads count, and a crash loses no finding."""
    arguments = [sys.executable, "-m" if as_module else "--", *command]
    # The terminal sends Ctrl-C to the program too, which decides what it means.
    with (
        subprocess.Popen(arguments, env=environment, close_fds=False) as program,
        ending_with_us(program.pid),
    ):
        on_sigint = signal.signal(signal.SIGINT, signal.SIG_IGN)
        on_sigterm = signal.signal(signal.SIGTERM, lambda *_: program.terminate())
        status = program.wait()
        signal.signal(signal.SIGINT, on_sigint)
        signal.signal(signal.SIGTERM, on_sigterm)
    return status if status >= 0 else 128 - status  # as a shell reports a signal


def _summary(launches: int, supplied: list[str], findings: list[Finding], most: int) -> str:
    ran = counted(launches, "kernel launch", "kernel launches")
    lines = [
        f"workbench: {package} is not installed, so a stand-in ran its tensors on the CPU"
        for package in supplied
    ]
    verdict = count_findings(findings) if launches else "so nothing was checked"
    lines += [f"workbench: {ran} on the emulator, {verdict}"]
    shown = grouped(findings)
    lines += [f"  {finding!r}" for finding in shown[:most]]
    if len(shown) > most:
        lines.append(f"  and {len(shown) - most:,} more")
    return "\n".join(lines)
