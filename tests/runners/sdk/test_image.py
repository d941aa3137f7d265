"""A first run on a stand-in of AWS's machine image."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import workbench as wb
from tests.standins.kernels import X, scale
from workbench.cli import main
from workbench.core.platform import installed_sdk

import nki


def test_without_nrtpy_auto_emulates_and_says_why_once(machine, recwarn):
    machine.make_image(nrtpy=False)
    assert [wb.run(scale, X).runner for _ in range(2)] == ["emulator"] * 2
    (warning,) = recwarn
    assert 'pip install "nrtpy==2.35.30.*"' in str(warning.message) and warning.filename == __file__
    with pytest.raises(wb.KernelError, match=r"no-runtime.*pip install .nrtpy"):
        wb.run(scale, X, runner="hardware")
    assert wb.run(scale, X, runner="simulator").nki_version == "0.8"


def test_the_environment_that_has_nrtpy_is_chosen(machine):
    pythons = machine.make_image(nrtpy=True)
    run = wb.run(scale, X)
    assert run.runner == "hardware" and run.measured.profile.by_line
    np.testing.assert_array_equal(run.output, X * 2)
    assert [launch["python"] for launch in machine.records("launches")] == pythons[-1:]


def test_execute_uses_the_device_as_awss_does_and_several_ranks_say_that_they_do_not(machine):
    machine.make_image(nrtpy=True)
    np.testing.assert_array_equal(nki.execute(scale, X), X * 2)
    assert len(machine.records("launches")) == 1
    with pytest.warns(RuntimeWarning, match="emulates, since the SDK's runners run one rank"):
        nki.multi_rank_execute(scale, world_size=1, per_rank_inputs=[((X,), {})])
    machine.monkeypatch.setenv("WORKBENCH_EXEC", "1")
    np.testing.assert_array_equal(nki.execute(scale, X), X * 2)
    assert len(machine.records("launches")) == 1


def test_check_lnc_takes_the_version_that_a_run_does(machine):
    assert wb.check_lnc("trn2").nki_version == wb.run(scale, X).nki_version == "0.6"


def test_pypis_unrelated_nrtpy_is_named(machine):
    pythons = machine.make_image(nrtpy=True)
    next(Path(pythons[-1]).parents[1].rglob("nrtpy.py")).write_text("")
    machine.monkeypatch.setenv("WORKBENCH_SDK_PYTHON", pythons[-1])
    with pytest.warns(RuntimeWarning, match=r"unrelated package.*nrtpy==2\.35\.30"):
        assert wb.run(scale, X).runner == "emulator"


def test_an_emulator_run_takes_the_images_version_without_importing_it(machine, monkeypatch):
    machine.make_image(nrtpy=False, release="2.32")
    monkeypatch.setattr(installed_sdk, "try_imports", None)
    assert wb.run(scale, X, runner="emulator").nki_version == "0.6"


def test_a_slow_first_import_is_not_taken_for_a_missing_sdk(machine, monkeypatch):
    machine.make_image(nrtpy=True)
    with monkeypatch.context() as patch:
        patch.setenv("WORKBENCH_TIMEOUT", "0.001")
        with pytest.raises(ValueError, match="cold disk"):
            wb.run(scale, X)
    assert wb.run(scale, X).runner == "hardware"


def test_four_workers_of_a_sweep_share_two_cores(machine):
    machine.make_image(nrtpy=True)
    grid = {"factor": [2.0, 3.0, 4.0, 5.0]}
    with ProcessPoolExecutor(4, multiprocessing.get_context("fork")) as pool:
        table = wb.sweep(scale, grid, (X,), runner="hardware", executor=pool).table
    assert not table["error"].any() and len(machine.records("launches")) == 4


def test_a_newer_sdk_is_named_and_runs_what_the_emulator_cannot(machine, capsys, tmp_path):
    machine.make_image(nrtpy=True, release="later")
    with pytest.warns(RuntimeWarning, match=r"NKI 0\.9 is newer than this workbench"):
        run = wb.run(scale, X)
    assert (run.runner, run.nki_version) == ("hardware", "0.9")
    wb.save(run, tmp_path / "run")
    emulated = wb.run(scale, X, runner="emulator")
    named = wb.run(scale, X, runner="hardware", nki_version="0.9")
    for each in (run, wb.load(tmp_path / "run"), emulated, named):
        assert each.nki_version == each.trace.nki_version == "0.9"
        assert "NKI 0.9, newer than the emulator's 0.8" in repr(each)
        assert "NKI 0.9, newer than" in each._repr_html_()
    assert "schema 40.0.0, newer" in run.measured.profile.notes[0]

    run = wb.run(scale, np.ones((200, 2), np.float32))  # a later chip may have more partitions
    assert run.output.sum() == 800 and {f.severity for f in run.findings} == {"warning"}
    assert main(["doctor"]) == 0 and "0.9 is newer than this workbench" in capsys.readouterr().out
