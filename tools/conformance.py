"""Runs other projects' NKI simulator tests, unmodified, through `workbench exec`.

It fetches their source distributions with pip into a temporary folder. The tests need torch, so
they run in a temporary environment unless --python names one that has torch, pytest and the
workbench already. With --library, it runs a sample of the cases of AWS's nki-library instead.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tarfile
import tempfile
import venv
from collections import Counter
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parent.parent
PYTHON_VARIABLE = "WORKBENCH_CONFORMANCE_PYTHON"
LIBRARY_VERSION = "0.3"  # the NKI of nki-library's commit ddbca35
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


def judge_library(checkout: Path, python: str, per_file: int, folder: Path) -> tuple[bool, str]:
    """Of the runs that match their reference, none may get an error, and few any finding."""
    log = folder / "cases.jsonl"
    log.touch()
    paths = (ROOT / "tools", checkout / "src", checkout, os.environ.get("PYTHONPATH", ROOT))
    variables = {
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "WORKBENCH_NKI_VERSION": LIBRARY_VERSION,
        "LIBRARY_CASES_LOG": str(log),
        "LIBRARY_CASES_PER_FILE": str(per_file),
    }
    options = ["-p", "library_cases", "-m", "fast", "-q", "--tb=line", "--disable-warnings"]
    command = [python, "-m", "pytest", *options, "--continue-on-collection-errors"]
    subprocess.run([*command, "test/integration"], cwd=checkout, env=os.environ | variables)
    cases = [json.loads(line) for line in log.read_text().splitlines()]
    right = [case["findings"] for case in cases if case["matches"]]
    for (severity, rule), count in Counter(
        kind for findings in right for kind in {tuple(finding[:2]) for finding in findings}
    ).most_common():
        print(f"{count:4} {severity} {rule}")
    errors = sum(any(finding[0] == "error" for finding in findings) for findings in right)
    flagged = sum(map(bool, right))
    verdict = f"{len(right)} of {len(cases)} match; {errors} get an error, {flagged} any finding"
    passed = bool(right) and not errors and flagged <= MOST_FLAGGED * len(right)
    return passed, f"nki-library: {verdict}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--python",
        default=os.environ.get(PYTHON_VARIABLE),
        help=f"a Python with torch, pytest and the workbench (default: ${PYTHON_VARIABLE})",
    )
    parser.add_argument("--library", type=Path, help="a checkout of aws-neuron/nki-library")
    parser.add_argument("--per-file", type=int, default=2, help="its cases from each test file")
    arguments = parser.parse_args()
    chosen = arguments.python
    with tempfile.TemporaryDirectory(prefix="workbench-conformance-") as name:
        folder = Path(name)
        # The tests run in another folder, where a relative path would mean something else.
        python = os.path.abspath(chosen) if chosen and os.sep in chosen else chosen
        python = python or make_environment(folder / "environment")
        if arguments.library:
            pip(python, "install", "allpairspy", "boto3", "filelock", "pytest-xdist")
            checkout = arguments.library.resolve()
            results = [judge_library(checkout, python, arguments.per_file, folder)]
        else:
            results = [judge(each, python, fetch(each, python, folder)) for each in PROJECTS]
    for passed, verdict in results:
        print("ok    " if passed else "FAILED", verdict)
    return int(not all(passed for passed, _ in results))


if __name__ == "__main__":
    sys.exit(main())
