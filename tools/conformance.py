"""Runs other projects' NKI simulator tests, unmodified, through `workbench exec`.

It fetches their source distributions with pip into a temporary folder. The tests need torch, so
they run in a temporary environment unless --python names one that has torch, pytest and the
workbench already. With --library, it runs the cases of AWS's nki-library instead.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import subprocess
import sys
import tarfile
import tempfile
import venv
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

from workbench.core.platform.capabilities import NKI_VERSIONS

ROOT = Path(__file__).resolve().parent.parent
PYTHON_VARIABLE = "WORKBENCH_CONFORMANCE_PYTHON"
VERSIONS = ("0.3", NKI_VERSIONS[-1])  # that of nki-library's commit ddbca35, and the latest
REMOVED = ("error", "parser-only-loop")  # a true error on later versions, so it is counted apart
MOST_FLAGGED = 0.15


class Project(NamedTuple):
    name: str
    version: str
    passes: int  # the tests in tests/test_nki_sim.py that are not marked xfail
    causes: tuple[str, ...] = ()  # codes that must explain the tests that are


PROJECTS = (
    Project("trnrand", "0.5.0", 6, ("inexact-integer", "saturating-cast")),
    Project("trnblas", "0.5.4", 12),
)


def pip(python: str, *arguments: str) -> None:
    subprocess.run([python, "-m", "pip", *arguments, "--quiet"], check=True)


def make_environment(folder: Path) -> str:
    print("Installing torch, pytest and the workbench in a temporary environment", flush=True)
    venv.create(folder, with_pip=True)
    python = str(folder / "bin" / "python")
    pip(python, "install", "torch", "pytest", str(ROOT))
    return python


def fetch(project: Project, python: str, folder: Path) -> Path:
    wanted = f"{project.name}=={project.version}"
    pip(python, "download", "--no-deps", "--no-binary", project.name, "--dest", str(folder), wanted)
    source = folder / f"{project.name}-{project.version}"
    with tarfile.open(f"{source}.tar.gz") as archive:
        archive.extractall(folder, filter="data")
    return source


def run_tests(project: Project, python: str, source: Path, *selection: str) -> tuple[int, str]:
    """pytest's exit status, and the summary of findings."""
    prefix = project.name.upper()
    variables = {f"{prefix}_USE_SIMULATOR": "1", f"{prefix}_REQUIRE_NKI": "1"}
    command = [python, "-m", "workbench", "exec", "-m", "pytest", "-q", "--disable-warnings"]
    done = subprocess.run(
        [*command, *selection],
        cwd=source,
        env=os.environ | variables,
        stderr=subprocess.PIPE,
        text=True,
    )
    print(done.stderr, flush=True)
    return done.returncode, done.stderr


def outcomes(report: Path) -> Counter[str]:
    """How the tests of test_nki_sim.py ended."""
    cases = ElementTree.parse(report).iter("testcase") if report.exists() else ()
    return Counter(
        case[0].get("type", case[0].tag) if len(case) else "passed"
        for case in cases
        if "test_nki_sim" in case.get("classname", "")
    )


def judge(project: Project, python: str, source: Path) -> tuple[bool, str]:
    report = source / "report.xml"
    status, _ = run_tests(project, python, source, "-m", "nki_simulator", f"--junitxml={report}")
    ended = outcomes(report)
    passed = status == 0 and ended["passed"] == project.passes
    verdict = f"{ended['passed']} of {project.passes} pass, {ended['pytest.xfail']} xfail"
    if project.causes:
        _, summary = run_tests(project, python, source, "tests/test_nki_sim.py", "-m", "xfail")
        named = [code for code in project.causes if f"[{code}]" in summary]
        passed &= len(named) == len(project.causes)
        verdict += f", for which the findings name {' and '.join(named) or 'no cause'}"
    return passed, f"{project.name} {project.version}: {verdict}"


def run_library(arguments: argparse.Namespace, python: str, log: Path) -> list[dict[str, Any]]:
    """Every case of the log, after adding those for which there is time."""
    checkout = arguments.library.resolve()
    pip(python, "install", "allpairspy", "boto3", "filelock", "pytest-xdist")
    paths = (ROOT / "tools", checkout / "src", checkout, ROOT)
    options = [
        f"--cases-log={log}",
        f"--cases-minutes={arguments.minutes}",
        f"--case-seconds={arguments.case_seconds}",
        *(f"--cases-nki-version={version}" for version in arguments.nki_version),
    ]
    command = [python, "-m", "pytest", "-p", "library_cases", "-q", "--tb=short", *options]
    subprocess.run(
        [*command, "--disable-warnings", "-k", arguments.k, "test/integration"],
        cwd=checkout,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))},
    )
    cases = [json.loads(line) for line in log.read_text().splitlines()]
    reasons = Counter(re.split("Skipped: |\n", case["left_out"])[-1][:80] for case in cases)
    for reason, count in reasons.most_common():
        print(f"{count:5} left out: {reason}" if reason else f"{count:5} ran to the end")
    return cases


def judge_library(cases: list[dict[str, Any]], version: str) -> tuple[bool, str]:
    """Of the runs that match their reference, none may get an error, and few any finding."""
    runs = [run for case in cases for run in case["launches"] if run["nki_version"] == version]
    kinds = [(run["outcome"], {tuple(found[:2]) for found in run["findings"]}) for run in runs]
    print(f"NKI {version}:")
    tally = Counter((outcome, *kind) for outcome, found in kinds for kind in found or [("clean",)])
    for (outcome, *kind), count in sorted(tally.items()):
        print(f"{count:5} {outcome}:", *kind)
    matching = [found for outcome, found in kinds if outcome == "matches"]
    right = [found for found in matching if REMOVED not in found]
    errors = sum(any(severity == "error" for severity, _ in found) for found in right)
    flagged = sum(map(bool, right))
    verdict = (
        f"{len(matching)} of {len(runs)} match; {len(matching) - len(right)} use what AWS has "
        f"removed; of the rest, {errors} get an error, {flagged} any finding"
    )
    passed = bool(right) and not errors and flagged <= MOST_FLAGGED * len(right)
    return passed, f"nki-library on NKI {version}: {verdict}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--python",
        default=os.environ.get(PYTHON_VARIABLE),
        help=f"a Python with torch, pytest and the workbench (default: ${PYTHON_VARIABLE})",
    )
    library = parser.add_argument_group("nki-library")
    library.add_argument("--library", type=Path, help="a checkout of aws-neuron/nki-library")
    library.add_argument("--nki-version", nargs="+", choices=NKI_VERSIONS, default=VERSIONS)
    library.add_argument("--minutes", type=float, default=10, help="of CPU time, for all cases")
    library.add_argument("--case-seconds", type=float, default=8, help="for each stage of a case")
    library.add_argument("--log", type=Path, help="keeps each case, so that a later run goes on")
    library.add_argument("-k", default="", help="chooses cases, as pytest's -k does")
    arguments = parser.parse_args()
    chosen = arguments.python
    with tempfile.TemporaryDirectory(prefix="workbench-conformance-") as name:
        folder = Path(name)
        # The tests run in another folder, where a relative path would mean something else.
        python = os.path.abspath(chosen) if chosen and os.sep in chosen else chosen
        python = python or make_environment(folder / "environment")
        if arguments.library:
            log = (arguments.log or folder / "cases.jsonl").resolve()
            log.touch()
            cases = run_library(arguments, python, log)
            results = [judge_library(cases, version) for version in arguments.nki_version]
        else:
            results = [judge(each, python, fetch(each, python, folder)) for each in PROJECTS]
    for passed, verdict in results:
        print("ok    " if passed else "FAILED", verdict)
    return int(not all(passed for passed, _ in results))


if __name__ == "__main__":
    sys.exit(main())
