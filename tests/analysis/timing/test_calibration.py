from dataclasses import replace

import numpy as np
import pytest

import workbench as wb
from tests.analysis.timing.small import stream, streamed, tile
from workbench.analysis.timing import schedule
from workbench.core.platform.targets import find_target
from workbench.runners.run import Measurement
from workbench.studies.probes import catalogue

import nki.isa as nisa
import nki.language as nl

OTHER_CHIP = replace(
    find_target("trn2"),
    launch_ns=4000.0,
    vector_ghz=0.7,
    scalar_ghz=1.6,
    gpsimd_ghz=0.8,
    tensor_sustained_share=0.6,
    float32_matmul_passes=3,
    reciprocal_cycles=9.0,
    swdge_ns=800.0,
    swdge_index_ns=9.0,
    dma_latency_ns=2000.0,
    dma_bytes_per_ns=15.0,
)


@pytest.fixture
def report(machine, monkeypatch, tmp_path):
    """The saved probes of a stand-in device whose costs are those of `OTHER_CHIP`."""
    emulate = catalogue.launch

    def device(kernel, args, kwargs, settings):
        run = emulate(kernel, args, kwargs, replace(settings, runner="emulator", computes=False))
        if settings.runner == "hardware":
            run.measured = Measurement(schedule(run.trace, OTHER_CHIP).total_ns, 0, 0)
        return run

    monkeypatch.setattr(catalogue, "launch", device)
    wb.probe("hardware", "trn2", only="costs").save(path := tmp_path / "my-trn2.json")
    return path


def repeated(call):
    def kernel():
        for _ in range(200):
            call()

    return lambda: wb.estimate(kernel, target="trn2")


def product(dtype):
    return lambda: nisa.nc_matmul(tile(space="psum"), tile(128, dtype), tile(512, dtype))


KERNELS = [
    lambda: streamed(64, 64),
    lambda: streamed(4096, 16),
    lambda: streamed(65_536, 4096),
    repeated(lambda: nisa.tensor_copy(tile(2048), tile(2048))),
    repeated(lambda: nisa.reciprocal(tile(2048), tile(2048))),
    repeated(lambda: nisa.activation(tile(2048), nl.exp, tile(2048))),
    repeated(lambda: nisa.iota(tile(2048), [[1, 2048]])),
    repeated(product("bfloat16")),
    repeated(product("float32")),
]


def test_a_saved_report_gives_the_times_of_its_device(report, monkeypatch):
    published = [estimate() for estimate in KERNELS]
    monkeypatch.setenv("WORKBENCH_CALIBRATION", str(report))
    for estimate, before in zip(KERNELS, published, strict=True):
        true_ns = schedule(before.trace, OTHER_CHIP).total_ns
        assert before.total_ns != pytest.approx(true_ns, rel=0.15)
        assert estimate().total_ns == pytest.approx(true_ns, rel=0.08)


def test_the_timeline_and_the_cards_say_so_for_that_chip_alone(report, monkeypatch):
    before = streamed(64, 64)
    monkeypatch.setenv("WORKBENCH_CALIBRATION", str(report))
    run = wb.run(stream, np.ones((128, 64), "float32"), 64, target="trn2", runner="emulator")
    assert before.calibration == streamed(64, 64, target="trn1").calibration == ""
    for shown in (run, run.timeline, before.compare(run)):
        assert "my-trn2.json" in repr(shown) and "my-trn2.json" in shown._repr_html_()


def test_probing_again_is_not_swayed_by_the_calibration(report, monkeypatch):
    monkeypatch.setenv("WORKBENCH_CALIBRATION", str(report))
    assert wb.probe("hardware", "trn2", only="costs") == wb.probe.load(report)


@pytest.mark.parametrize(
    ("write", "words"),
    [
        (lambda path: None, "is not a file"),
        (lambda path: path.write_text("{}"), "damaged"),
        (lambda path: wb.probe("emulator", only="launch").save(path), "no measured cost"),
    ],
)
def test_a_report_that_cannot_calibrate_is_refused(tmp_path, monkeypatch, write, words):
    write(path := tmp_path / "report.json")
    monkeypatch.setenv("WORKBENCH_CALIBRATION", str(path))
    with pytest.raises(ValueError, match=words):
        streamed(64, 64)
