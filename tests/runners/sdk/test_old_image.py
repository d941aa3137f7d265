"""Kernels of `neuronxcc.nki` on the SDK runners, against a stand-in of an older image."""

import numpy as np
import pytest

import workbench as wb
from tests.standins.kernels import X, scale
from tests.standins.machine import DEVICE_NS
from workbench.cli import main

import neuronxcc.nki as legacy
import neuronxcc.nki.language as nl


@legacy.jit
def doubled(tile):
    return tile * 2.0


@legacy.jit
def double_rows(x):
    out = nl.ndarray(x.shape, dtype=x.dtype, buffer=nl.shared_hbm)
    row = nl.program_id(0)
    nl.store(out[row : row + 1, :], doubled(nl.load(x[row : row + 1, :])))
    return out


def doctors_report(capsys):
    assert main(["doctor"]) == 0
    return " ".join(capsys.readouterr().out.split())


def test_an_image_with_only_the_legacy_package_is_usable(machine, capsys):
    machine.make_old_image()
    runs = [wb.run(double_rows[3], X, runner=runner) for runner in ("simulator", "auto")]
    for run, launch in zip(runs, machine.records("launches"), strict=True):
        np.testing.assert_array_equal(run.output, X * 2)
        assert (run.runner, run.nki_version, run.findings) == (launch["mode"], "legacy", [])
        assert launch["grid"] == [3] and "--lnc" not in launch["environment"]["NEURON_CC_FLAGS"]
    assert runs[1].measured.device_ns == pytest.approx(DEVICE_NS)

    with pytest.warns(RuntimeWarning, match="no usable SDK has `nki`"):
        assert wb.run(scale, X).runner == "emulator"
    report = doctors_report(capsys)
    assert "neuronxcc.nki run on: emulator, simulator, hardware" in report
    assert "hardware for legacy kernels" in report and "pip install" not in report


def test_the_decorators_options_reach_the_compiler(machine):
    machine.make_old_image()
    kernel = legacy.benchmark(double_rows, iters=3, additional_compile_opt="--disable-dge")
    wb.run(kernel[3], X, runner="hardware")
    assert machine.records("launches")[0]["environment"]["STANDIN_COMPILE_OPT"] == "--disable-dge"


def test_a_later_compilers_legacy_package_is_not_trusted(machine):
    machine.make_old_image("2.27.5334.0")
    with pytest.raises(ValueError, match=r"2\.27\.5334\.0 is newer than 2\.24.*zeros"):
        wb.run(double_rows[3], X, runner="hardware")
    with pytest.warns(RuntimeWarning, match="emulates"):
        assert wb.run(double_rows[3], X).runner == "emulator"
    assert machine.records("launches") == []


def test_an_sdk_without_the_package_refuses(machine, capsys):
    with pytest.raises(ValueError, match=r"holds `neuronxcc\.nki`, is not installed"):
        wb.run(double_rows[3], X, runner="simulator")
    with pytest.raises(ValueError, match="no public way to compile"):
        wb.compile(double_rows[3], X)
    assert "neuronxcc.nki run on: emulator auto" in doctors_report(capsys)
