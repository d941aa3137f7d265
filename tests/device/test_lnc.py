"""NCC_EVRF066 as a framework's graph meets it, and the cure that `check_lnc` gives."""

import os
import subprocess

import pytest

import workbench as wb
from tests.standins.machine import HERE
from workbench.core.platform.environment import find_devices
from workbench.core.platform.installed_sdk import search_paths, survey

MODEL = """
import torch
import torch_neuronx

import nki
import nki.isa as nisa
import nki.language as nl

@nki.jit
def copy(x):
    tile = nl.ndarray(x.shape, x.dtype, buffer=nl.sbuf)
    nisa.dma_copy(tile, x)
    out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
    nisa.dma_copy(out, tile)
    return out

model = torch.compile(lambda x: copy(x) + 1, backend="neuron")
print("sum", float(model(torch.ones(128, 64).to("neuron")).cpu().sum()))
"""


def check_the_fault_and_its_cure(python, target, version, folder):
    (folder / "model.py").write_text(MODEL)

    def run(variables):
        environment = {k: v for k, v in os.environ.items() if not k.startswith("NEURON_")}
        environment |= search_paths(python) | variables
        how = {"env": environment, "cwd": folder, "capture_output": True, "text": True}
        done = subprocess.run([python, "model.py"], timeout=1800, **how)
        return done.stdout + done.stderr

    faulty = {"NEURON_LOGICAL_NC_CONFIG": "2", "NEURON_CC_FLAGS": "-O1 --lnc=1"}
    report = wb.check_lnc(target, env=faulty, nki_version=version)
    assert [finding.code for finding in report.findings] == ["NCC_EVRF066"]
    assert "NCC_EVRF066" in run(faulty)
    cure = dict(change.removeprefix("export ").split("=", 1) for change in report.fix)
    assert "sum 16384.0" in run(faulty | cure)


@pytest.mark.neuron
def test_mismatched_degrees_fail_and_the_fix_cures_them(tmp_path):
    if (target := find_devices().target) not in ("trn2", "trn3"):
        pytest.skip("NCC_EVRF066 needs a trn2 or a trn3")
    for sdk in survey():
        attempt = [sdk.python, "-c", "from torch_neuronx import nki_op"]
        if not subprocess.run(attempt, env=os.environ | search_paths(sdk.python)).returncode:
            return check_the_fault_and_its_cure(sdk.python, target, sdk.nki_version, tmp_path)
    pytest.skip("no environment of the SDK has native PyTorch")


def test_that_check_reaches_a_stand_in_of_native_pytorch(machine, monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONPATH", str(HERE / "native_torch"))
    check_the_fault_and_its_cure(machine.python, "trn2", "0.8", tmp_path)
