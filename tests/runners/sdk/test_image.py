"""A first run on a stand-in of AWS's machine image, with NKI 0.7."""

import numpy as np
import pytest

import workbench as wb
from tests.standins.kernels import X, scale


def test_without_nrtpy_auto_emulates_and_says_why_once(machine, recwarn):
    machine.make_image(nrtpy=False)
    assert [wb.run(scale, X).runner for _ in range(2)] == ["emulator"] * 2
    (warning,) = recwarn
    assert "pip install nrtpy" in str(warning.message) and warning.filename == __file__
    with pytest.raises(wb.KernelError, match=r"no-runtime.*pip install nrtpy"):
        wb.run(scale, X, runner="hardware")
    assert wb.run(scale, X, runner="simulator").nki_version == "0.7"


def test_the_environment_that_has_nrtpy_is_chosen(machine):
    pythons = machine.make_image(nrtpy=True)
    run = wb.run(scale, X)
    assert run.runner == "hardware" and run.measured.profile.by_line
    np.testing.assert_array_equal(run.output, X * 2)
    assert [launch["python"] for launch in machine.records("launches")] == pythons[-1:]


def test_check_lnc_takes_the_version_that_a_run_does(machine):
    assert wb.check_lnc("trn2").nki_version == wb.run(scale, X).nki_version == "0.6"
