"""Runs other projects' NKI simulator tests, unmodified, through `workbench exec`.

It fetches their source distributions with pip into a temporary folder. The tests need torch, so
they run in a temporary environment unless --python names one that has torch, pytest and the
workbench already.
"""

from __future__ import annotations

import argparse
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


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--python",
        default=os.environ.get(PYTHON_VARIABLE),
        help=f"a Python with torch, pytest and the workbench (default: ${PYTHON_VARIABLE})",
    )
    chosen = parser.parse_args().python
    with tempfile.TemporaryDirectory(prefix="workbench-conformance-") as name:
        folder = Path(name)
        # The tests run in another folder, where a relative path would mean something else.
        python = os.path.abspath(chosen) if chosen and os.sep in chosen else chosen
        python = python or make_environment(folder / "environment")
        results = [judge(project, python, fetch(project, python, folder)) for project in PROJECTS]
    for passed, verdict in results:
        print("ok    " if passed else "FAILED", verdict)
    return int(not all(passed for passed, _ in results))


if __name__ == "__main__":
    sys.exit(main())
