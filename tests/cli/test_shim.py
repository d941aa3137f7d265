"""`workbench shim`, in a fresh environment that sees this one's packages."""

import os
import subprocess
import sys
import venv
from pathlib import Path

import jedi
import pytest

import workbench

KERNEL = """\
import nki
import nki.isa as nisa
import nki.language as nl
import numpy as np


@nki.jit
def double(x: nl.NkiTensor) -> nl.NkiTensor:
    tile = nl.ndarray(x.shape, dtype=x.dtype, buffer=nl.sbuf)
    out = nl.ndarray(x.shape, dtype=nl.float32, buffer=nl.shared_hbm)
    load = nisa.dma_copy(tile, x[0 : nl.tile_size.pmax // 128], dge_mode=nisa.dge_mode.none)
    nisa.tensor_scalar(dst=tile, data=tile, op0=nl.multiply, operand0=2).depends_on(load)
    nisa.dma_copy(out, tile.reshape((1, 2)))
    return out


print(double(np.ones((1, 2), np.float32)))
"""
LEGACY = "import neuronxcc.nki.language as nl\nprint(nl.mgrid is not None)"


class Environment:
    def __init__(self, folder):
        venv.create(folder / "env")
        self.folder, self.python = folder, folder / "env" / "bin" / "python"
        (self.site,) = (folder / "env").glob("lib/*/site-packages")
        ours = [at for at in sys.path if at.endswith("site-packages")]
        (self.site / "ours.pth").write_text(
            "\n".join([str(Path(workbench.__path__[0]).parent), *ours])
        )

    def run(self, *arguments):
        env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        command = [self.python, *arguments]
        return subprocess.run(command, cwd=self.folder, env=env, capture_output=True, text=True)

    def shim(self, *arguments):
        return self.run("-m", "workbench", "shim", *arguments)


@pytest.fixture(scope="module")
def shimmed(tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp("shim"))
    done = environment.shim()
    if "already installed" in done.stderr:
        pytest.skip("this environment has an nki of its own")
    assert done.returncode == 0, done.stderr
    return environment


@pytest.mark.parametrize(
    ("program", "printed"),
    [(KERNEL, "[[2. 2.]]"), (f"import workbench\n{KERNEL}", "[[2. 2.]]"), (LEGACY, "True")],
    ids=["nki alone", "workbench first", "legacy"],
)
def test_a_file_that_imports_only_nki_runs(shimmed, program, printed):
    done = shimmed.run("-c", program)
    assert (done.stdout.strip(), done.stderr) == (printed, "")


def test_jedi_completes_instructions_with_their_parameters(shimmed):
    def script(code):
        folders = [str(folder) for folder in shimmed.site.iterdir() if folder.is_dir()]
        project = jedi.Project(shimmed.folder, sys_path=folders)
        return jedi.Script(code, project=project, environment=jedi.InterpreterEnvironment())

    found = {c.name: c for c in script("import nki.isa as nisa\nnisa.").complete()}
    assert {"nc_matmul", "dma_copy", "engine"} <= found.keys()
    assert found["nc_matmul"].docstring().startswith("nc_matmul(dst: NkiTensor, stationary:")
    (call,) = script("import nki.language as nl\nnl.ndarray(").get_signatures()
    assert [parameter.name for parameter in call.params][:3] == ["shape", "dtype", "buffer"]
    assert script("import neuronxcc.nki.language as nl\nnl.mgr").complete()[0].name == "mgrid"


def test_mypy_takes_a_kernel_and_refuses_a_misspelt_instruction(shimmed):
    source = KERNEL.replace("import numpy as np\n", "").partition("\n\nprint")[0]
    source += "\ndef row(x: nl.ndarray) -> nl.ndarray:\n    return nl.load(x[0:1])\n"
    source += "row(nl.ndarray((2, 2), nl.int32, buffer=nl.shared_hbm))\n"
    (shimmed.folder / "good.py").write_text(source)
    typos = "nisa.tensor_tenser()\nnisa.memset(nl.zeros((1, 1), nl.int32), 0, engin=None)\n"
    typos += "nl.ndarray((1, 1), nl.int32, bufer=nl.sbuf)\n"
    (shimmed.folder / "bad.py").write_text(f"{source}\n{typos}")
    *errors, _ = shimmed.run(
        "-m", "mypy", "--hide-error-codes", "good.py", "bad.py"
    ).stdout.splitlines()
    errors = [line for line in errors if ": note:" not in line]
    assert [line.partition(":")[0] for line in errors] == ["bad.py"] * 3, errors
    assert 'no attribute "tensor_tenser"' in errors[0] and '"engin"' in errors[1]
    assert '"bufer"' in errors[2]


def test_a_full_disk_leaves_the_working_shim(shimmed):
    full = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))"
    done = shimmed.run("-B", "-c", f"from workbench.cli import main; {full}; exit(main(['shim']))")
    assert done.returncode == 2 and "too large" in done.stderr
    assert shimmed.run("-c", KERNEL).stdout.strip() == "[[2. 2.]]"


def test_it_gives_way_to_aws_s_package_and_leaves_nothing_behind(shimmed):
    package = shimmed.site / "nki"
    package.mkdir()
    (package / "__init__.py").write_text("real = True")
    assert shimmed.run("-c", "import nki; print(nki.real)").stdout == "True\n"
    refused = shimmed.shim()
    assert refused.returncode == 2 and "nki is already installed" in refused.stderr
    assert shimmed.shim("--remove").stdout.startswith("Removed")
    assert sorted(path.name for path in shimmed.site.iterdir()) == ["nki", "ours.pth"]
