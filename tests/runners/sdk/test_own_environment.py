"""With AWS's `nki`, or PyPI's placeholder, in the notebook's own environment."""

import json
import os
import subprocess
import sys

from tests.runners.sdk.test_shipping import FIRST_CELL, SECOND_CELL
from tests.standins.machine import HERE

WITH_AWS_NKI = """
import numpy as np
import nki
before = dict(vars(nki.language)), dict(vars(nki.isa)), dict(globals())
import workbench as wb
from tests.standins.kernels import X, scale

def imports_inside(x):
    import nki.language as inner
    return kernels.apply(x, inner.add, 1.0)

class Adder:
    def add_one(self, x):
        return kernels.apply(x, nl.add, 1.0)

add_one = Adder().add_one

def calls_a_bound_method(x):
    return add_one(x)

for runner in ("emulator", "simulator"):
    run = wb.run(kernel, X, Config(gain=4.0), runner=runner)
    assert np.array_equal(run.output, (X + 4) * 1.5 + 4), run
    assert len(run.trace) == 12 and run.nki_version == "0.6", run
    assert {finding.rule for finding in run.findings} <= {"shared-hbm-scratch"}, run
assert np.array_equal(wb.run(kernels.apply, X, nl.multiply, 5.0).output, X * 5)
assert np.array_equal(wb.run(imports_inside, X).output, X + 1)
assert np.array_equal(wb.run(calls_a_bound_method, X).output, X + 1)
assert wb.run(scale[2], X, target="trn2").lnc == 2
assert wb.estimate(scale, wb.Spec((128, 512), "float32")).total_ns > 0

configured = nki.jit(kernels.scale.func, compile_config=("any", "object"))
assert np.array_equal(wb.run(configured, X, runner="simulator").output, X * 2)
try:
    wb.run(scale.with_schedule([("a", "b")]), X, runner="simulator")
except ValueError as error:
    assert "schedule cannot be sent" in str(error)
else:
    raise SystemExit("the schedule was dropped")

try:
    wb.run(nki.jit(scale.func, later_flag=True), X, runner="simulator")
except ValueError as error:
    assert "cannot be sent" in str(error)
else:
    raise SystemExit("the option was dropped")

def copied(x):  # by a function that AWS's package also has under a name that the emulator lacks
    out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
    dma_copy(out, x)
    return out

assert np.array_equal(wb.run(copied, X, runner="emulator").output, X)

from nki.language import later_scaled
from nki import later_module

for later in (lambda x: later_scaled(x, 3), lambda x: later_module.tripled(x)):
    run = wb.run(later, X, runner="simulator")
    assert np.array_equal(run.output, X * 3) and run.findings[-1].code == "not-checked", run
    try:
        wb.run(later, X, runner="emulator")
    except wb.KernelError as error:
        assert error.findings[0].code == "not-emulated", error
    else:
        raise SystemExit("the emulator ran AWS's function")

zeros = np.zeros((1, 4), np.uint32)
built_in = wb.random.philox4x32(zeros, zeros[:, :2], runner="emulator")
assert built_in.output[0, 0] == 0x6627E8D5 and built_in.trace

import nki as again
assert again is nki and nki.__version__ == "0.6.0+standin"
for old, module in zip(before, (nki.language, nki.isa, sys.modules[__name__])):
    assert all(vars(module)[name] is value for name, value in old.items())
"""


def run_python(*arguments, path):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, (path, HERE.parents[1])))}
    done = subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_aws_nki_is_left_alone_and_its_kernels_still_run_on_the_emulator(tmp_path, monkeypatch):
    monkeypatch.setenv("STANDIN_FOLDER", str(tmp_path))
    script = tmp_path / "script.py"
    script.write_text(f"import sys\n{FIRST_CELL}{SECOND_CELL}{WITH_AWS_NKI}")
    run_python(script, path=HERE / "sdk")
    launches = map(json.loads, (tmp_path / "launches").read_text().splitlines())
    assert [launch["config"] for launch in launches][:2] == ["None", "('any', 'object')"]


def test_with_the_placeholder_the_emulator_works_and_doctor_explains(tmp_path):
    (tmp_path / "nki").mkdir()
    (tmp_path / "nki/__init__.py").write_text("raise ImportError('WRONG PACKAGE. Install AWS\\'s')")
    script = (
        "from tests.standins.kernels import *; from workbench.cli import main;"
        "print(workbench.run(scale, X).output.sum()); raise SystemExit(main(['doctor']))"
    )
    printed = run_python("-c", script, path=tmp_path)
    assert printed.startswith("132.0\n")
    assert "PyPI's placeholder" in printed and "pip uninstall nki" in printed
    assert "--extra-index-url" in printed
