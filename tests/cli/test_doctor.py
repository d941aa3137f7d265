import os
import socket

import pytest

from workbench.cli import main


@pytest.fixture
def doctor(machine, monkeypatch, capsys):
    monkeypatch.setattr(socket, "socket", None)  # any request would now raise

    def report(status=0):
        assert main(["doctor"]) == status
        return " ".join(capsys.readouterr().out.split())

    return report


def test_on_a_device(machine, doctor):
    machine.add_chip("Trn2")
    report = doctor()
    for part in (
        f"NKI 0.6.0+standin in {machine.python}",
        "bin/neuronx-cc",
        "tools/neuron-explorer",
        "1 x trn2",
        "trn2, from the chip present",
        "NCC_EVRF066",
        "fix: export NEURON_LOGICAL_NC_CONFIG=2",
        "reference, emulator, simulator, hardware are usable",
        "auto hardware",
    ):
        assert part in report


def test_on_a_laptop(doctor, monkeypatch):
    monkeypatch.delenv("WORKBENCH_SDK_PYTHON")
    report = doctor()
    for part in (
        "is not installed",
        "devices none fix:",
        "simulator is not, since no usable SDK",
        "auto emulator",
    ):
        assert part in report


@pytest.mark.parametrize(
    "name",
    ["NEURON_LOGICAL_NC_CONFIG", "WORKBENCH_TIMEOUT", "WORKBENCH_MEASURE", "WORKBENCH_MAX_BYTES"],
)
def test_a_setting_that_stops_runs_is_reported_with_the_rest(doctor, monkeypatch, name):
    monkeypatch.setenv(name, "-3")
    report = doctor(status=1)
    assert "NKI 0.6.0" in report and f"{name} must be" in report


def test_on_todays_image_without_nrtpy(machine, doctor):
    python = machine.make_image(nrtpy=False)[0]
    report = doctor()
    assert f'fix: {python} -m pip install "nrtpy==2.35.30.*"' in report
    assert "simulator are usable hardware is not, since `import nrtpy` fails" in report
    assert report.endswith("auto emulator")


def test_on_todays_image_with_nrtpy(machine, doctor):
    python = machine.make_image(nrtpy=True)[-1]
    report = doctor()
    assert f"in {python}" in report and report.endswith("auto hardware")


def test_without_the_compiler_the_device_is_not_usable(machine, doctor):
    for python in machine.make_image(nrtpy=True):
        os.remove(python.removesuffix("python") + "neuronx-cc")
    report = doctor()
    assert "hardware is not, since neuronx-cc is not on PATH" in report
    assert report.endswith("auto emulator")
