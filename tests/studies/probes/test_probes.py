import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import workbench as wb
from tests.standins.machine import DEVICE_NS
from workbench.runners.run import Measurement
from workbench.studies.probes import catalogue
from workbench.studies.probes.catalogue import COMPILER, all_probes

FIXTURE = Path(__file__).with_name("report-v1.json")


@pytest.mark.parametrize("target", ["trn1", "trn2", "trn3"])
def test_without_a_device_the_report_has_the_emulators_side_and_says_so(target):
    report = wb.probe("emulator", target)
    assert "No device was used" in repr(report) and "No device" in report._repr_html_()
    assert {(r.verdict, r.observed, r.measured_ns) for r in report} == {("not run", "", None)}
    assert len({result.name for result in report}) == len(report)
    assert report["multiply-overflow"].emulator == f"0x1, {0xD2511F53**2 % 2**32:#x}, 0x0"
    stated = {
        "mixed-comparison": "0x1, 0x1, 0x1",
        "exact-comparison": "1, 0",
        "memset-overflow": "44, 44, 44, 44",
        "subtract-reduction": "9",
        "transpose-nan": "nan, 2, 1, inf",
        "zero-stride": "3",
    }
    assert {name: report[name].emulator for name in stated} == stated
    assert report["log-bias"].emulator == ("refused" if target == "trn1" else "compiles")
    assert all(r.modelled_ns > 0 for r in report if r.group == "costs")


@pytest.mark.parametrize(("target", "version"), [("trn1", "0.3"), ("trn1", "0.6"), ("trn3", "0.7")])
def test_probes_should_compile(target, version):
    for probe in all_probes():
        arguments = (*probe.args, *[2] * probe.repeats)
        run = wb.run(
            probe.kernel, *arguments, runner="emulator", target=target, nki_version=version
        )
        assert probe.group == COMPILER or all(f.severity != "error" for f in run.findings), run


def test_through_the_worker(machine, tmp_path):
    machine.use_whole_api()
    report = wb.probe("hardware", only=["multiply-overflow", "divide", "launch"])
    assert report.sdk_version == "0.6.0+standin"
    assert report["multiply-overflow"].verdict == "agrees"
    assert (report["divide"].verdict, report["divide"].observed) == ("differs", "compiles")
    assert report["launch"].measured_ns == pytest.approx(DEVICE_NS)
    report.save(tmp_path / "report.json")
    assert wb.probe.load(tmp_path / "report.json") == report


def test_a_device_that_disagrees(machine, monkeypatch):
    emulate = catalogue.launch

    def device(kernel, args, kwargs, settings):
        if settings.runner != "hardware":
            return emulate(kernel, args, kwargs, settings)
        run = emulate(kernel, args, kwargs, replace(settings, runner="emulator"))
        if isinstance(args[-1], int):
            run.measured = Measurement(9000 + 50 * args[-1], 0, 0)
        elif run.output.dtype == np.uint32:
            run.output[:] = 2**32 - 1
        else:
            run.output.view(np.uint32)[0, 0] += {"exp": 5, "log": 400}[args[1]]
        return run

    monkeypatch.setattr(catalogue, "launch", device)
    report = wb.probe("hardware", only=["multiply-overflow", "exp", "log", "vector-float32"])
    assert [r.name for r in report.disagreements] == ["multiply-overflow", "log", "vector-float32"]
    assert (report["exp"].max_ulp, report["log"].max_ulp) == (5, 400)
    assert report["vector-float32"].measured_ns == 50


def test_a_failed_probe_is_recorded_without_paths_and_a_busy_device_stops_all(machine):
    machine.fault("compile-error")
    (result,) = wb.probe("hardware", only="exp")
    assert (result.verdict, result.observed) == ("failed", "NCC_IBIR229")
    machine.fault("busy")
    with pytest.raises(wb.KernelError, match="device-busy"):
        wb.probe("hardware")


def test_an_unknown_probe_is_refused():
    with pytest.raises(ValueError, match="did you mean 'costs'"):
        wb.probe("emulator", only="cost")


def test_a_report_of_version_1_opens():
    report = wb.probe.load(FIXTURE)
    assert (report.runner, report.sdk_version) == ("hardware", "0.6.0+standin")
    assert [result.name for result in report.disagreements] == ["divide"]
    assert report["launch"].measured_ns == pytest.approx(12_500)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"version": 2}, "newer workbench"),
        ({"format": "other"}, "damaged, or is not"),
        ({"results": [{"name": "x"}]}, "damaged"),
        ({"results": 3}, "damaged"),
        ({"target": 1}, "damaged"),
    ],
)
def test_a_newer_or_damaged_report_is_refused(tmp_path, change, words):
    file = tmp_path / "report.json"
    file.write_text(json.dumps(json.loads(FIXTURE.read_text()) | change))
    with pytest.raises(ValueError, match=words):
        wb.probe.load(file)


def test_text_in_a_shared_report_stays_text():
    report = replace(wb.probe.load(FIXTURE), target="<script>")
    assert "<script>" not in report._repr_html_()


def test_a_cost_that_the_profiler_fails_on_is_a_failed_probe(machine):
    machine.fault("capture-fails")
    with pytest.warns(RuntimeWarning, match="capture"):
        (result,) = wb.probe("hardware", only="launch")
    assert (result.verdict, result.observed) == ("failed", "profiler-failed")
