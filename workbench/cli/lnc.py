"""Check that kernels and the compiler agree on the LNC degree.

Reads NEURON_LOGICAL_NC_CONFIG and NEURON_CC_FLAGS. Scripts and notebooks are scanned, never run,
and each counts as one graph. Exits with 1 on a mismatch, and with 2 if a file cannot be read.
"""

import argparse
import os
from dataclasses import replace
from pathlib import Path

from workbench.analysis.checks import mark_accepted, misspelt_allowances
from workbench.analysis.lnc import Launch, LncReport, Scan
from workbench.cli.exec.formats import add_report_options, report_writer
from workbench.core.findings import Finding
from workbench.core.platform.capabilities import ALL_VERSIONS
from workbench.core.process.progress import say
from workbench.runners.emulate import Settings, emulator_settings

_SUFFIXES = (".py", ".ipynb")
_NOT_THE_USERS = ("site-packages", "node_modules")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="*", type=Path, metavar="PATH", help="a script, notebook or folder to scan"
    )
    parser.add_argument(
        "--target", help="a chip or an instance type (default: the override, this chip or trn1)"
    )
    parser.add_argument(
        "--grid",
        action="append",
        default=[],
        type=_launch,
        metavar="[NAME=]N",
        help="the degree in a launch's brackets, or 'none'; repeat it for each kernel of a graph",
    )
    parser.add_argument("--nki-version", choices=ALL_VERSIONS, help="default: the SDK's or newest")
    add_report_options(parser)


def run(arguments: argparse.Namespace) -> int:
    settings = emulator_settings(arguments.target, 1, arguments.nki_version)
    files = [file for path in arguments.paths for file in _files(path)]
    texts, findings, unreadable = [], [], []
    with report_writer(arguments) as write:
        for file in list[Path | None](files) or [None]:
            try:
                text, found, is_whole = _check(file, arguments.grid, settings)
            except (ValueError, OSError) as error:
                say(error)
                unreadable.append(str(file))
                continue
            if not is_whole:
                unreadable.append(str(file))
            print(text)
            texts.append(text)
            findings += found
        facts = {"target": settings.target.name, "nki_version": settings.nki_version}
        write("\n".join(texts), findings, {**facts, "unreadable": unreadable})
    return 2 if unreadable else int(not all(finding.accepted for finding in findings))


def _launch(text: str) -> Launch:
    name, _, degree = (part.strip() for part in text.rpartition("="))
    if degree.lower() == "none":
        return Launch(name or "kernel", None)
    if not (degree.isascii() and degree.isdigit()):
        raise argparse.ArgumentTypeError(f"{degree!r} is not a degree: give 1, 2 or none")
    return Launch(name or "kernel", int(degree))


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    files = []
    for folder, subfolders, names in os.walk(path):
        subfolders[:] = [
            name for name in subfolders if name[0] != "." and name not in _NOT_THE_USERS
        ]
        files += [Path(folder, name) for name in names if name.lower().endswith(_SUFFIXES)]
    if not files:
        raise ValueError(f"{path} holds no script or notebook")
    return sorted(files)


def _check(
    file: Path | None, others: list[Launch], settings: Settings
) -> tuple[str, list[Finding], bool]:
    """The report on a file or on the given launches alone, its findings, and if all was read."""
    target, version = settings.target, settings.nki_version
    if file is None:
        report = LncReport(target, others or [Launch("kernel", None)], None, version)
        return repr(report), report.findings, True
    found = Scan(file, os.environ)
    report = LncReport(target, found.launches + others, found.env, version, found.notes)
    misspelt = misspelt_allowances(found.sources, (at for f in report.findings for at in f.stack))
    report.findings = mark_accepted([*report.findings, *misspelt], found.sources)
    # Code scanning drops a finding without a place, as one about a setting is.
    findings = [f if f.file else replace(f, stack=((str(file), 0),)) for f in report.findings]
    if report.kernels or findings:
        return f"{file}: {report}", findings, found.is_whole
    notes = [f"note: {note}" for note in found.notes]
    return "\n".join([f"{file}: no kernel launch found", *notes]), [], found.is_whole
