import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

from workbench.cli import main

KERNEL = """
import numpy as np
import nki
import nki.isa as nisa
import nki.language as nl

@nki.jit
def kernel(x):
    out = nl.ndarray(x.shape, nl.uint8, nl.shared_hbm)
    nl.store(out, nl.copy(nl.load(x), nl.uint8))
    print(nisa.get_nc_version().name)
    return out

def launch(value):
    return kernel(np.full((1, 1), value, np.float32)).item()
"""


@pytest.fixture
def workbench_exec(tmp_path):
    (tmp_path / "kernels.py").write_text(KERNEL)

    def run(script, *arguments):
        (tmp_path / "program.py").write_text(script)
        command = [sys.executable, "-m", "workbench", "exec", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    return run


def test_a_script_and_its_children_run_unmodified(workbench_exec):
    script = """
import multiprocessing, subprocess, sys
from kernels import launch
if __name__ == "__main__":
    print(__name__, sys.argv[1:], launch(300), flush=True)
    subprocess.run([sys.executable, "-c", "from kernels import launch; launch(400)"], check=True)
    child = multiprocessing.get_context("spawn").Process(target=launch, args=(1,))
    child.start()
    child.join()
    sys.exit(7)
"""
    done = workbench_exec(script, "--target", "TRN2", "program.py", "-m", "--target", "x")
    assert done.returncode == 7
    arguments = ["-m", "--target", "x"]
    assert done.stdout.splitlines() == ["gen3", f"__main__ {arguments} 255", "gen3", "gen3"]
    summary, finding = done.stderr.splitlines()[-2:]
    assert summary == "workbench: 3 kernel launches on the emulator, 1 warning"
    assert finding.startswith("  kernels.py:10: warning [saturating-cast]")
    assert finding.endswith("(2 times)")


def test_a_module_runs_and_strict_fails_on_findings(workbench_exec):
    script = "import sys, kernels; kernels.launch(300); print(sys.argv[1:])"
    done = workbench_exec(script, "--strict", "-m", "program", "-q", "--", "x")
    assert (done.returncode, done.stdout) == (1, "gen2\n['-q', '--', 'x']\n")


def test_an_exception_shows_only_the_programs_frames(workbench_exec):
    done = workbench_exec("import nki.language as nl\nnl.mgrid", "program.py")
    lines = done.stderr.splitlines()
    assert done.returncode == 1
    assert "program.py" in lines[1] and "legacy NKI API" in done.stderr
    assert lines[-1] == "workbench: 0 kernel launches on the emulator, so nothing was checked"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [([], "needs a script"), (["lost.py"], "no script"), (["--target", "gpu", __file__], "'gpu'")],
)
def test_bad_arguments_are_named(arguments, words, capsys):
    assert main(["exec", *arguments]) == 2
    assert words in capsys.readouterr().err


DRIVER = """
import torch, torch_xla, torch_neuronx
from torch_xla.core import xla_model as xm
from kernels import kernel

for device in (torch_xla.device(), xm.xla_device(), "xla", "neuron:0"):
    x = torch.full((1, 1), 7.0, device=device).to(device)
    print(kernel(x).cpu().item())
    torch_xla.sync(), xm.mark_step(), torch.neuron.synchronize()
print(torch_neuronx.trace(torch_neuronx.wrap_nki(kernel), (x,))(x + 1).item())
for line in ("xm.all_reduce", "from torch_neuronx import lazy_load", "import torch_xla.runtime"):
    try:
        exec(line)
    except (AttributeError, ImportError) as error:
        print(error)
"""


@pytest.mark.skipif(not find_spec("torch") or find_spec("torch_xla"), reason="needs plain torch")
def test_a_torch_driver_runs_on_the_cpu_and_the_summary_says_so(workbench_exec):
    done = workbench_exec(DRIVER, "program.py")
    *values, first, second, third = (line for line in done.stdout.splitlines() if line != "gen2")
    assert (done.returncode, values) == (0, ["7", "7", "7", "7", "8"])
    assert first.startswith("torch_xla.core.xla_model.all_reduce needs the real torch_xla")
    assert second.startswith("torch_neuronx.lazy_load needs") and "torch_neuronx.trace" in second
    assert third.startswith("torch_xla.runtime needs")
    assert "torch_xla is not installed, so a stand-in" in done.stderr
    assert done.stderr.endswith("6 kernel launches on the emulator, no findings\n")


def test_an_installed_torch_xla_is_left_alone(workbench_exec, tmp_path, monkeypatch):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "torch_xla.py").write_text("real = True")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    done = workbench_exec("import torch_xla; print(torch_xla.real)", "program.py")
    assert done.stdout == "True\n" and "stand-in" not in done.stderr


@pytest.mark.parametrize(
    "script",
    [
        "import workbench as wb; wb.estimate(lambda x: nl.load(x) + 1, wb.Spec((2, 2), 'float32'))",
        "threading.Timer(0.3, launch, [300]).start()",
        "atexit.register(launch, 300)",
        "launch(300); os._exit(0)",
        "pass",
    ],
    ids=["estimate", "late thread", "at exit", "abrupt exit", "no launch"],
)
def test_nothing_escapes_a_strict_run(workbench_exec, script):
    imports = "import atexit, os, threading, nki.language as nl\nfrom kernels import launch\n"
    done = workbench_exec(imports + script, "--strict", "program.py")
    assert done.returncode == 1 and "Traceback" not in done.stderr


MOVES = """
import torch, torch_xla, nki, nki.language as nl

@nki.jit
def increment(x):
    nl.store(x, nl.add(nl.load(x), 1.0))
    return x

for device in (torch_xla.device(), "xla"):
    host = torch.zeros(1, 1)
    there = host.to(device)
    before = there.cpu()
    increment(there.to(device))
    print(host.item(), before.item(), there.item(), host.cpu() is host)
"""


@pytest.mark.skipif(not find_spec("torch") or find_spec("torch_xla"), reason="needs plain torch")
def test_a_move_to_the_device_or_back_copies(workbench_exec):
    assert workbench_exec(MOVES, "program.py").stdout == "0.0 0.0 1.0 True\n" * 2


OTHER_NAMES = """
import importlib.util
from torch_neuronx.utils import get_platform_target
from libtorch_neuronx_lite.nki.nki_hop import wrap_nki
print(get_platform_target(), wrap_nki(lambda: 7)[1](), importlib.util.find_spec("nkilib"))
import nkilib
"""


@pytest.mark.skipif(not find_spec("torch") or find_spec("nkilib"), reason="needs plain torch")
def test_the_other_names_that_drivers_import(workbench_exec):
    done = workbench_exec(OTHER_NAMES, "--target", "trn3", "program.py")
    assert done.stdout.split() == ["trn3", "7", "None"]
    assert "github.com/aws-neuron/nki-library" in done.stderr
