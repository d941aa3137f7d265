"""`workbench export`, and its packages run with nothing of ours but the emulator as `nki`."""

import ast
import importlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from workbench.cli import main
from workbench.core.platform.capabilities import NKI_VERSIONS

import nki.language as nl

NAMES = ("rng", "segment_sum", "gemm")

PROGRAM = """
import sys

import numpy as np

import nki
import nki.isa as nisa
import nki.language as nl
from mine import gemm, rng, segment_sum


@nki.jit
def words(state):
    out = nl.ndarray((2, 4), nl.uint32, buffer=nl.shared_hbm)
    tile = nl.ndarray(out.shape, out.dtype, buffer=nl.sbuf)
    rng.bits(tile, rng.load(state))
    nisa.dma_copy(out, tile)
    return out


assert words(rng.state(0))[0].tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]

array, lnc = np.asarray, int(sys.argv[2])
if sys.argv[1] == "torch":
    from torch import asarray as array
chip = {"target": "trn2", "lnc": lnc}
state = array(rng.state(0).view(np.int32))
noise, bits = rng.randn((3, 5), state, dtype="float16", **chip), rng.randbits(2, state, **chip)
assert type(noise) is type(state) and noise.shape == (3, 5) and "float16" in str(noise.dtype)
assert bits.tolist() == [0x6627E8D5, 0xE169C58D - 2**32]
assert rng.rand(1, state, **chip).tolist() == [0x6627E8 / 2**24]
draw = np.random.default_rng(0)
values = np.float32(draw.integers(-9, 9, (2, 150, 20)))
tokens = np.int32(draw.integers(0, 42, (2, 150)))
kept = (tokens < 40) & (tokens != 7)
expected = np.ones((40, 20), np.float32)
np.add.at(expected, tokens[kept], values[kept])
for method in ("sorted", "blocked"):
    sums = segment_sum.segment_sum(
        array(values), array(tokens), 40, method, axis=0, ignore_index=7,
        initial=array(np.ones_like(expected)), **chip,
    )
    assert type(sums) is type(array(values)) and np.array_equal(sums, expected), method
by_row = array(values.reshape(300, 20).T.copy())
sums = segment_sum.segment_sum(by_row, array(tokens.ravel()), 40, ignore_index=7, **chip)
assert np.array_equal(sums.T, expected - 1)

a, b, bias = values[0], values[1].T.copy(), np.float32(np.arange(150))
epilogue = [{"op": "bias", "bias": array(bias)}, {"op": "relu"}]
product = gemm.gemm(array(a), array(b), epilogue, **chip)
assert np.array_equal(product, np.maximum(a @ b + bias, 0))

assert "workbench.kernels" not in sys.modules
print("right")
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    for name in NAMES:
        assert main(["export", name, str(folder / "mine")]) == 0
    (folder / "program.py").write_text(PROGRAM)
    return folder


@pytest.mark.parametrize(("library", "lnc"), [("numpy", 2), ("torch", 1)])
def test_the_packages_run_on_the_emulator_as_nki(project, library, lnc):
    pytest.importorskip(library)
    command = [
        sys.executable,
        "-m",
        "workbench",
        "exec",
        str(project / "program.py"),
        library,
        str(lnc),
    ]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout.split()[:1]) == (0, ["right"]), done.stderr


AROUND_THE_EXAMPLE = """
import torch, torch_neuronx
import nki, nki.isa as nisa, nki.language as nl

{kernel}

step, x = 3, torch.rand(256, 8192).add(1).requires_grad_()
sources = torch.tensor([5, 200, 7], dtype=torch.int32, device="neuron")
destinations = torch.tensor([0, 0, 9], dtype=torch.int32, device="neuron")

{example}

kept = (y != 0).cpu()
assert abs(kept.float().mean() - 0.9) < 0.002
torch.testing.assert_close(y.cpu(), x * kept / 0.9)
torch.testing.assert_close(messages[[0, 9]], torch.stack([(y[5] + y[200]) / 2, y[7]]))
messages.sum().backward()
shares = torch.zeros(256, 1).index_put((sources.cpu(),), torch.tensor([[0.5], [0.5], [1]]))
torch.testing.assert_close(x.grad, shares * kept / 0.9)
"""


def test_the_manuals_example_for_native_pytorch_runs_as_written(project, monkeypatch):
    pytest.importorskip("torch")
    root = Path(__file__).parents[2]
    example = re.search(r"(?s)```py\n(.*?)```", (root / "docs/export.md").read_text())[1]
    notebook = json.loads((root / "notebooks/12-random-in-your-kernel.ipynb").read_text())
    cells = "\n".join("".join(cell["source"]) for cell in notebook["cells"])
    kernel = re.search(r"(?s)@nki.jit\ndef dropout.*?return out", cells)[0]
    (project / "my_model").mkdir()
    (project / "my_model/kernels").symlink_to(project / "mine")
    (project / "model.py").write_text(AROUND_THE_EXAMPLE.format(kernel=kernel, example=example))
    monkeypatch.setenv("NEURON_LOGICAL_NC_CONFIG", "2")
    assert main(["exec", "--strict", "--target", "trn2", str(project / "model.py")]) == 0


@pytest.mark.parametrize("name", NAMES)
def test_a_package_has_its_licence_and_imports_only_nki_and_numpy(project, name):
    package, imported = project / "mine" / name, set()
    assert "Apache License" in (package / "LICENSE").read_text()
    for file in package.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.level == 0:
                imported.add(node.module.partition(".")[0])
    assert imported - sys.stdlib_module_names == {"nki", "numpy"}


# The parser of NKI 0.3 to 0.6 needs `nl.NKIObject`, so only a later release could drop it.
RELEASES = [*((version, True) for version in NKI_VERSIONS), ("0.7", False), ("0.8", False)]


@pytest.mark.filterwarnings("error::DeprecationWarning")  # a finding would warn too
@pytest.mark.parametrize("lnc", [1, 2])
@pytest.mark.parametrize(("version", "has_base_class"), RELEASES)
def test_the_packages_run_on_every_release(version, has_base_class, lnc, tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_NKI_VERSION", version)
    monkeypatch.syspath_prepend(tmp_path)
    if not has_base_class:
        monkeypatch.delattr(nl, "NKIObject")
    folder, chip = tmp_path / tmp_path.name, {"target": "trn2", "lnc": lnc}
    assert [main(["export", name, str(folder)]) for name in NAMES] == [0, 0, 0]
    rng, sums, gemm = (importlib.import_module(f"{folder.name}.{name}") for name in NAMES)

    assert rng.randbits(1, rng.state(0), **chip).tolist() == [0x6627E8D5]
    x, bins = np.float32([[1, 2], [3, 4]]), np.int32([1, 1])
    assert np.array_equal(gemm.gemm(x, x, **chip), x @ x)
    for method in ("blocked", sums.Sorted(), sums.Presorted()):
        found = sums.segment_sum(x, bins, 2, method, axis=0, indices_are_sorted=True, **chip)
        assert found.tolist() == [[0, 0], [4, 6]]


def test_an_edited_package_is_never_replaced(tmp_path, capsys):
    command, edited = ["export", "rng", str(tmp_path)], tmp_path / "rng/device/tiles.py"
    assert main(command) == main(command) == 0
    edited.write_text("# mine")
    assert main(command) == 2
    assert "exists and differs" in capsys.readouterr().err
    assert edited.read_text() == "# mine"
    assert [path.name for path in tmp_path.iterdir()] == ["rng"]


@pytest.fixture
def exported(project, monkeypatch):
    monkeypatch.syspath_prepend(project)
    return lambda name: getattr(importlib.import_module(f"mine.{name}"), name)


@pytest.mark.filterwarnings("ignore:.*non-finite.*3e\\+38")  # it does overflow
@pytest.mark.parametrize("library", ["numpy", "torch"])
@pytest.mark.parametrize("method", ["auto", "onehot", "batched", "sorted"])
def test_an_inf_or_a_huge_value_stays_in_its_own_bin(exported, method, library):
    array = pytest.importorskip(library).asarray
    values, indices = np.ones((256, 2), np.float32), np.arange(256, dtype=np.int32) % 8
    values[[0, 1, 2, 3, 11, 4, 12, 5], 0] = (
        np.inf,
        -np.inf,
        np.nan,
        np.inf,
        -np.inf,
        3e38,
        3e38,
        1e35,
    )
    expected = np.zeros((8, 2), np.float32)
    with np.errstate(all="ignore"):
        np.add.at(expected, indices, values)
    sums = exported("segment_sum")(array(values), array(indices), 8, method, axis=0, target="trn1")
    np.testing.assert_array_equal(sums, expected)


@pytest.mark.parametrize(("target", "lnc"), [("trn1", 1), ("trn2", 2)])
def test_gemm_gives_what_the_built_in_gives(exported, target, lnc):
    a, b = np.ones((2, 4, 4), np.float32)
    a[0, 0] = np.inf
    adds = [{"op": "add", "other": b.astype(dtype)} for dtype in (np.float16, ml_dtypes.bfloat16)]
    product = exported("gemm")(a, b, adds, target=target, lnc=lnc)  # a finding would warn
    assert product[:, 0].tolist() == [np.inf, 6, 6, 6]
    assert "NEURON_PLATFORM_TARGET_OVERRIDE" not in os.environ
