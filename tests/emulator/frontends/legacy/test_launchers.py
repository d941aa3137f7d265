"""Launchers, grids, imports, and how a legacy kernel is told from a current one."""

import functools
import os
import subprocess
import sys

import numpy as np
import pytest

import workbench as wb
from tests.emulator.frontends.legacy.running import X, assert_near, clean_output, stored

import neuronxcc.nki.language as nl
import neuronxcc.nki.typing as nt
import nki.language as current
from neuronxcc import nki
from neuronxcc.nki.language import load


def double(x):
    return stored(nl.load(x) * 2)


@nki.jit
def numbered(x):
    """Each point of a (4, 2) grid adds its own number to its own part of `x`."""
    assert (nl.program_ndim(), nl.num_programs(), nl.num_programs(1)) == (2, 8, 2)
    out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
    i, j = nl.program_id(0), nl.program_id(axis=1)
    part = nl.ds(8 * i, 8), nl.ds(8 * j, 8)
    nl.store(out[part], nl.load(x[part]) + (2 * i + j))
    return out


NUMBERED = X + np.arange(8).reshape(4, 2).repeat(8, 0).repeat(8, 1)


@pytest.mark.parametrize("mode", ["auto", "simulation", "baremetal", "torchxla", "jax"])
def test_jit_runs_in_every_mode(mode):
    assert_near(nki.jit(mode=mode)(double)(X), 2 * X)


def test_the_other_launchers_run_and_stack(capsys):
    for launcher in (nki.baremetal, nki.trace, nki.baremetal(additional_compile_opt="-O2")):
        assert_near(launcher(nki.jit(double))(X), 2 * X)
    assert_near(nki.simulate_kernel(numbered[4, 2], x=X), NUMBERED)
    assert not capsys.readouterr().err
    assert_near(nki.profile(working_directory="/nowhere")(double)(X), 2 * X)
    assert "no NEFF or profile is saved" in capsys.readouterr().err
    with pytest.raises(ValueError, match="did you mean 'simulation'"):
        nki.jit(double, mode="simulate")


def test_a_benchmark_gives_the_modelled_latency_and_says_so(capsys):
    timed = nki.benchmark(warmup=5, iters=10)(numbered)
    with pytest.raises(AttributeError, match="comes from calling"):
        _ = timed.benchmark_result
    timed[4, 2](X)
    latency = timed.benchmark_result.nc_latency
    modelled = wb.estimate(numbered[4, 2], wb.Spec(X.shape, X.dtype)).total_ns
    assert latency.get_latency_percentile(99) == modelled / 1000
    assert "modelled, not measured" in capsys.readouterr().err


def test_a_benchmark_needs_only_shapes():
    timed = nki.benchmark(double)
    assert timed(nt.tensor[[32, 16], nl.bfloat16]).shape == (32, 16)
    assert timed.benchmark_result.nc_latency.get_latency_percentile(50) > 0


def test_sweeps_saved_runs_and_diagnoses_take_a_legacy_kernel(tmp_path):
    @nki.jit
    def scale(x, factor):
        out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
        rows = nl.ds(16 * nl.program_id(0), 16)
        nl.store(out[rows], nl.log(nl.load(x[rows]) * factor))
        return out

    x = np.abs(X) + 1
    table = wb.sweep(scale[2], {"factor": [1.0, 2.0]}, x, file=tmp_path / "sweep.jsonl").table
    with pytest.raises(ValueError, match="kernel"):  # another grid is another kernel
        wb.sweep(scale[1], {"factor": [1.0, 2.0]}, x, file=tmp_path / "sweep.jsonl")
    assert len(table) == 2 and not table["errors"].any()
    wb.save(wb.run(scale[2], x, 2.0), tmp_path / "run.zip")
    assert wb.load(tmp_path / "run.zip").nki_version == "legacy"
    diagnosis = wb.diagnose(scale[2], x, -1.0, reference=lambda x, factor: x)
    assert (diagnosis.cause, diagnosis.line) == (
        "non-finite",
        scale.func.__code__.co_firstlineno + 4,
    )


def test_a_direct_call_gives_findings_as_warnings():
    with pytest.warns(wb.FindingWarning, match="mixes a slice"):
        nki.jit(lambda x: stored(nl.load(x[nl.arange(4)[:, None], :])))(X)


@pytest.mark.parametrize(
    ("axis", "cores"),
    [
        (4, "0000"),
        (nl.nc(2) * 2, "0011"),
        (2 * nl.nc(2), "0101"),
        (nl.spmd_dim(2, nl.nc(2)), "0101"),
    ],
)
def test_nc_says_which_core_runs_each_point(axis, cores):
    run = wb.run(numbered[axis, 2], X, target="trn2")
    assert_near(clean_output(run), NUMBERED)
    stores = [i for i in run.trace if i.writes[0].buffer.space == "shared_hbm"]
    by_row = {i.writes[0].offset // (8 * 16): i.core for i in stores}
    assert "".join(str(by_row[row]) for row in range(4)) == cores


@pytest.mark.parametrize("rows", [2, nl.nc(2)])
@pytest.mark.parametrize("axes", [(0,), (1,), (0, 1)])
@pytest.mark.parametrize("name_of", [int, nl.program_id])
def test_all_reduce_sums_over_points(rows, axes, name_of):
    @nki.jit
    def kernel(x):
        out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
        point = nl.program_id(0), nl.program_id(1)
        nl.store(out[point], nl.all_reduce(nl.load(x[point]), np.add, [*map(name_of, axes)]))
        return out

    x = X.reshape(2, 4, 4, 16)
    assert_near(kernel[rows, 4](x), np.broadcast_to(x.sum(axes, keepdims=True), x.shape))


def test_a_program_s_id_is_a_number_like_any_other():
    @nki.jit
    def kernel(x):
        out, row = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm), nl.program_id(0)
        tile = nl.load(x[row, :, row:], mask=row < 9) * row + nl.full((4, 16 - row), row, x.dtype)
        nl.store(out[row], 0)
        nl.store(out[row, :, nl.ds(row, 16 - row)], tile)
        return out

    x, rows = X.reshape(8, 4, 16), np.arange(8)[:, None, None]
    assert_near(kernel[8](x), (x * rows + rows) * (np.arange(16) >= rows))


@pytest.mark.parametrize("grid", [0, 2.0, (nl.nc(2), nl.nc(2))], ids=str)
def test_a_bad_grid_is_refused(grid):
    with pytest.raises((TypeError, ValueError), match="must be an integer"):
        numbered[grid]


def test_a_kernel_names_its_target_unless_the_launch_does():
    kernel = nki.jit(double, platform_target="trn2")
    assert (wb.run(kernel, X).target, wb.run(kernel, X, target="trn1").target) == ("trn2", "trn1")
    assert wb.run(functools.partial(kernel), X).target == "trn2"


def imports_for_itself(x):
    import neuronxcc.nki.isa as nisa

    nisa.dma_copy(dst=x[:4], src=x[4:8])


@pytest.mark.parametrize(
    "kernel",
    [
        double,
        lambda x: double(x),
        functools.partial(double),
        imports_for_itself,
        lambda x: stored(load(x)),
    ],
)
def test_a_legacy_kernel_is_known_by_itself(kernel, monkeypatch):
    monkeypatch.setenv("WORKBENCH_NKI_VERSION", "0.5")
    run = wb.run(kernel, X.copy())
    assert run.nki_version == "legacy" and not run.findings


def test_the_apis_do_not_mix():
    with pytest.raises(wb.KernelError, match=r"written for neuronxcc.nki.*workbench port"):
        wb.run(double, X, nki_version="0.7")
    with pytest.raises(wb.KernelError, match="Use one API"):
        wb.run(lambda x: nl.exp(current.load(x)), X)


def test_current_code_may_use_the_legacy_annotations():
    def kernel(x: nt.tensor[32, 16]):
        assert nt.mutable_tensor
        out = current.ndarray(x.shape, x.dtype, buffer=current.shared_hbm)
        current.store(out, current.load(x))
        return out

    assert wb.run(kernel, X).nki_version != "legacy"


def python(code, folder):
    path = os.pathsep.join([str(folder), *sys.path])
    command = [sys.executable, "-c", f"import workbench, pytest, importlib.util\n{code}"]
    subprocess.run(command, check=True, env={**os.environ, "PYTHONPATH": path})


def test_only_nki_is_provided_of_the_compilers_package(tmp_path):
    code = """
import neuronxcc
with pytest.raises(AttributeError, match="provides only neuronxcc.nki"):
    neuronxcc.__version__
assert importlib.import_module("neuronxcc.nki.isa").iota
from neuronxcc.nki import language, compiler
with pytest.raises(ImportError, match="part of AWS's compiler"):
    from neuronxcc.starfish.support.util import allclose
with pytest.raises(ImportError, match="nki-samples"):
    from neuronxcc.nki.kernels.attention import flash_fwd
"""
    python(code, tmp_path)


def test_a_real_package_is_not_hidden_and_its_kernels_run_on_the_emulator(tmp_path):
    (package := tmp_path / "neuronxcc" / "nki").mkdir(parents=True)
    (package.parent / "__init__.py").write_text("")
    (package / "language.py").write_text("def load(src): raise RuntimeError('on a device')")
    (package / "__init__.py").write_text(
        "class jit:\n"
        "    def __init__(self, func, grid=None): self.func, self.grid = func, grid\n"
        "    def __getitem__(self, grid): return jit(self.func, grid)\n"
        "    def __call__(self, *args): raise RuntimeError('on a device')\n"
    )
    code = """
import numpy as np, neuronxcc.nki as nki, neuronxcc.nki.language as nl
assert nl.__file__
def kernel(x):
    nl.store(x[nl.program_id(0)], nl.load(x[nl.program_id(0)]) + nl.num_programs())
workbench.run(nki.jit(kernel)[2, 1], x := np.zeros((2, 4, 4), np.float32), runner="emulator")
assert (x == 2).all()
"""
    python(code, tmp_path)


def test_a_placeholder_does_not_stop_the_emulator(tmp_path):
    (tmp_path / "neuronxcc.py").write_text("raise RuntimeError('WRONG PACKAGE')")
    python("import neuronxcc.nki.language as nl; nl.arange(4)", tmp_path)
