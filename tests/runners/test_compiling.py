"""`wb.compile`, against the stand-in SDK."""

import linecache

import numpy as np
import pytest

import workbench as wb
from tests.standins.kernels import X, increment_in_place, scale


@pytest.fixture
def laptop(machine):
    """The SDK without a device or the runtime's library."""
    (machine.folder / "lib/libnrt.so.1").unlink()
    return machine


def test_a_kernel_that_compiles_gives_the_estimate_and_the_opcodes(laptop):
    report = wb.compile(scale[2], wb.Spec((128, 64), "bfloat16"), target="trn2", factor=3.0)
    assert report.ok and report.findings == [] and report.estimate_ns == 27_590
    assert list(report.opcodes.items()) == [("DMA_DIRECT2D", 2), ("TENSOR_SCALAR", 1)]
    assert "compiles for trn2, LNC 2\ncompiler's estimate: 27.59 us" in repr(report)
    assert "2 DMA_DIRECT2D" in report._repr_html_()
    environment = laptop.records("launches")[0]["environment"]
    assert environment["NEURON_RT_FAKE_INSTANCE_TYPE"] == "trn2.3xlarge"
    assert laptop.leftovers() == []


def test_a_spec_may_name_a_type_that_numpy_lacks(laptop):
    assert wb.compile(scale, wb.Spec((128, 64), "tfloat32")).ok


def test_beside_a_device_nothing_is_executed_or_written(machine):
    machine.make_image(nrtpy=True)
    x = X.copy()
    assert wb.compile(increment_in_place, x).ok
    assert np.array_equal(x, X) and not (machine.folder / "reset").exists()


@pytest.mark.parametrize(
    ("fault", "code"), [("compile-error", "NCC_IBIR229"), ("unverified", "wont-compile")]
)
def test_a_refusal_is_a_finding_at_the_users_line(laptop, fault, code):
    laptop.fault(fault)
    report = wb.compile(scale, X)
    (finding,) = report.findings
    assert (report.ok, report.estimate_ns, report.opcodes, finding.code) == (False, None, {}, code)
    assert "nl.multiply" in linecache.getline(finding.file, finding.line)
    assert code in report._repr_html_()


def test_the_emulator_supplies_the_line_that_the_compiler_leaves_out(laptop):
    laptop.fault("no-line")
    finding = wb.compile(scale, wb.Spec((1, 60_000), "float32")).findings[0]
    assert finding.code == "NCC_IBIR229" and "Please open" not in finding.message
    assert "tile" in linecache.getline(finding.file, finding.line)


def test_a_fault_of_the_set_up_is_no_verdict(laptop, monkeypatch):
    laptop.fault("no-libarchive")
    with pytest.raises(wb.KernelError, match="libarchive13"):
        wb.compile(scale, X)
    with pytest.raises(ValueError, match="WORKBENCH_MAX_BYTES"):
        wb.compile(scale, wb.Spec((2**20, 2**20), "float32"))
    monkeypatch.delenv("WORKBENCH_SDK_PYTHON")
    with pytest.raises(ValueError, match="compile needs AWS's Neuron SDK"):
        wb.compile(scale, X)


def test_a_built_in_operation_compiles_the_kernel_that_it_plans(laptop):
    a = wb.Spec((256, 256), "bfloat16")
    laptop.use_whole_api()
    report = wb.compile(wb.gemm, a, a, target="trn2")
    assert (report.ok, report.kernel, len(laptop.records("launches"))) == (True, "gemm", 1)
    with pytest.raises(ValueError, match="launches no kernel"):
        wb.compile(wb.random.bits, 0)
