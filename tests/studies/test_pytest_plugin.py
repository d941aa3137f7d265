import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from workbench.studies.pytest_plugin import Baseline

STORED = Path(__file__).parents[1] / "fixtures" / "baseline-1.json"
TESTS = """\
import nki.language as nl  # before the workbench, as sorted imports have it
import os
import numpy as np
import pytest
import workbench as wb

X = np.ones((128, 2048), np.float32)

def copies(x, times, columns=2048):
    out = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
    for _ in range(times):
        nl.store(out[:, :columns], nl.load(x[:, :columns]))
    return out

def allowed(x):
    return copies(x, 1, 8)  # workbench: allow[unwritten-output]

def test_copies():
    wb.estimate(copies, X, int(os.environ["TIMES"]))

def test_faulty():
    wb.run(copies, X, 1, 8)

def test_accepted():
    wb.run(allowed, X)

def test_a_failure_that_is_expected():
    with pytest.raises(wb.KernelError):
        wb.run(lambda x: nl.load(x[200]), X)
"""


@pytest.fixture
def run_pytest(tmp_path):
    (tmp_path / "test_kernels.py").write_text(TESTS)

    def run(*arguments, times=2):
        env = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "TIMES": str(times)}
        command = [sys.executable, "-m", "pytest", "-q", "-p", "workbench.testing", *arguments]
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        return done.returncode, done.stdout + done.stderr

    return run


def test_each_finding_names_its_test_and_strict_fails_those_not_accepted(run_pytest):
    status, output = run_pytest("--workbench-strict")
    assert status == 1 and "1 failed, 3 passed" in output
    assert "FAILED test_kernels.py::test_faulty" in output
    faulty, accepted = (
        line for line in output.splitlines() if line.startswith("test_kernels.py::")
    )
    assert faulty.startswith("test_kernels.py::test_faulty: test_kernels.py:10: warning [unwritten")
    assert accepted.startswith("test_kernels.py::test_accepted") and accepted.endswith("accepted)")


def test_modelled_times_are_held_against_a_stored_baseline(run_pytest, tmp_path):
    path, option = shutil.copy(STORED, tmp_path / "times.json"), "--workbench-baseline=times.json"
    status, output = run_pytest(option)
    assert status == 1 and "1 failed, 3 passed" in output and "not in the baseline yet" in output
    assert "but 100 ns in the baseline, which dates from the model of workbench 0.0.1" in output

    assert run_pytest(option, "--workbench-update-baseline", "-p", "xdist.plugin", "-n1")[0] == 0
    assert Baseline.read(path).workbench == "0.0.1"  # whose time for one test is still there
    tests = json.loads(path.read_text())["tests"]
    assert tests["test_other.py::test_not_run"] == {"other on trn2, LNC 2": 25000}
    assert len(tests) == 4 and tests["test_kernels.py::test_copies"]["copies on trn1, LNC 1"] > 1e4

    status, output = run_pytest(option, times=1)
    assert status == 0 and output.count("in the baseline") == 1
    assert run_pytest(option, times=3)[0] == 1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_baseline_opens_as_editors_save_it(encoding, tmp_path):
    (tmp_path / "saved").write_text(STORED.read_text(), encoding, newline="\r\n")
    assert Baseline.read(tmp_path / "saved") == Baseline.read(STORED)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [('"version": 1', '"version": 2', "newer"), ("100", "[]", "damaged"), ("{", "<<<<", "damaged")],
)
def test_a_bad_baseline_is_named(old, new, words, tmp_path):
    (tmp_path / "bad").write_text(STORED.read_text().replace(old, new))
    with pytest.raises(ValueError, match=words):
        Baseline.read(tmp_path / "bad")


ESCAPES = """\
import subprocess, sys, threading, unittest
import numpy as np, pytest, workbench as wb, nki.language as nl

def bad(x):
    out = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
    nl.store(out, nl.load(x) / 2)
    return out

X = np.ones((128, 8), np.float32)

def test_estimate(): wb.estimate(bad, X)
def test_sweep(): wb.sweep(bad, {"lnc": [1]}, wb.Spec(X.shape, X.dtype), progress=False)
def test_thread(): threading.Timer(0.2, wb.run, [bad, X]).start()
def test_failure_in_a_thread(): threading.Thread(target=wb.run, args=(lambda x: x[999], X)).start()
def test_child():
    subprocess.run([sys.executable, "-c", "from test_kernels import *; wb.run(bad, X)"])

class TestUnit(unittest.TestCase):
    def test_subtest(self):
        with self.subTest(): wb.run(bad, X)

@pytest.fixture
def after():
    yield
    wb.run(bad, X)
def test_teardown(after): pass

@pytest.fixture(scope="module")
def shared(): return wb.run(bad, X)
def test_skipped(shared): pytest.skip("no device")
def test_shared_fixture_after_a_skip(shared): pass
def test_innocent(): pass
"""


def test_nothing_escapes_a_strict_run(run_pytest, tmp_path):
    (tmp_path / "test_kernels.py").write_text(ESCAPES)
    status, output = run_pytest("--workbench-strict", "-rA")
    passed = [line for line in output.splitlines() if line.startswith("PASSED")]
    assert (status, passed) == (1, ["PASSED test_kernels.py::test_innocent"])


def test_a_renamed_kernel_is_held_to_the_time_of_the_old_one(run_pytest, tmp_path):
    options = "--workbench-baseline=times.json", "-k", "copies"
    assert run_pytest(*options, "--workbench-update-baseline")[0] == 0
    tests = tmp_path / "test_kernels.py"
    tests.write_text(TESTS.replace(" copies(", " renamed(").replace("(copies,", "(renamed,"))
    assert run_pytest(*options, "--workbench-strict")[0] == 0
    status, output = run_pytest(*options, times=9)
    assert status == 1 and "renamed on trn1, LNC 1, in place of copies on trn1" in output
    tests.write_text(TESTS.replace("test_copies", "test_copies_again"))
    assert run_pytest(*options, "--workbench-strict")[0] == 1
