"""One SDK process for many launches: what it keeps, and what it must not."""

import fcntl
import functools
import subprocess
import sys
import time

import numpy as np
import pytest

import workbench as wb
from tests.runners.sdk.test_shipping import Notebook
from tests.standins.kernels import X, apply, increment_in_place, scale
from tests.standins.machine import HERE, survivors_among
from workbench.runners.sdk import process

import nki
import nki.isa as nisa
import nki.language as nl
from nki.compiler import Allocation, CompileConfig

GAIN = 2.0


@pytest.fixture
def image(machine):
    machine.make_image(nrtpy=True)
    return machine


def compiles(machine):
    return len(machine.records("launches"))


def processes(machine):
    return {launch["pid"] for launch in machine.records("launches")}


def on_device(kernel, *args):
    run = wb.run(kernel, *args, runner="hardware")
    assert not run.findings
    return run.output


def test_new_values_are_not_compiled_for_but_new_shapes_and_scalars_are(image):
    calls = [(X, 2.0), (X + 1, 2.0), (X[:2], 2.0), (X, 3.0), (X - 1, 2.0)]
    for (x, factor), count in zip(calls, [1, 1, 2, 3, 3], strict=True):
        np.testing.assert_array_equal(on_device(scale, x, factor), x * factor)
        assert compiles(image) == count
    wb.run(scale, X, runner="simulator")
    assert len(processes(image)) == 1

    measured = wb.run(scale, X * 5, 2.0).measured
    assert measured.compile_ns == 0 and measured.profile.by_line[0].file == str(HERE / "kernels.py")


def two_outputs(x, y):
    return apply(x, nl.add, 1.0), apply(y, nl.add, 1.0)


def test_a_kept_binarys_outputs_go_to_their_places_once_they_can_be_told_apart(image):
    for x, y in [(X, X.copy()), (X, -X), (X + 7, X)]:
        np.testing.assert_array_equal(on_device(two_outputs, x, y), [x + 1, y + 1])
    assert compiles(image) == 2


def test_a_kept_binary_writes_its_inputs(image):
    x = X.copy()
    for _ in range(3):
        output = on_device(increment_in_place, x)
    np.testing.assert_array_equal([x, output], [X + 3, X + 3])
    assert compiles(image) == 1


def test_no_edit_meets_a_stale_binary(image, monkeypatch, tmp_path):
    gains, file = np.float32([1.0]), str(tmp_path / "gain.txt")

    def kernel(x):
        with open(file) as text:
            return apply(x, nl.multiply, GAIN * float(gains[0]) * float(text.read()))

    (tmp_path / "gain.txt").write_text("1")
    assert on_device(kernel, X)[0, 1] == 2
    monkeypatch.setitem(globals(), "GAIN", 3.0)
    assert on_device(kernel, X)[0, 1] == 3
    gains[0] = 2
    assert on_device(kernel, X)[0, 1] == 6
    (tmp_path / "gain.txt").write_text("5")
    assert on_device(kernel, X)[0, 1] == 30
    monkeypatch.setenv("NEURON_CC_FLAGS", "-O1")
    on_device(kernel, X)
    assert compiles(image) == 5


CELL = """
import dataclasses, os, types
import nki, nki.language as nl
from tests.standins.kernels import apply

GAIN, TABLE, SPACE = 1.0, {"gain": [1.0]}, types.SimpleNamespace(gain=1.0)
module = types.ModuleType("settings")
module.gain = 1.0

class Settings:
    gain = 1.0

    def more(self):
        return 1.0

@dataclasses.dataclass
class Config:
    gain: float = 1.0

def helper(gain=1.0, *, more=1.0):
    return gain * more * helper.gain

def enclosing(gain):
    return lambda: gain

helper.gain, closure, config = 1.0, enclosing(1.0), Config()

@nki.jit
def kernel(x, config):
    gain = GAIN * TABLE["gain"][0] * SPACE.gain * module.gain * Settings.gain * Settings().more()
    gain *= config.gain * helper() * closure() * float(os.environ.get("MY_GAIN", 1))
    return apply(x, nl.multiply, gain)
"""
DOUBLINGS = [
    "GAIN = 2.0",
    "TABLE['gain'][0] = 2.0",
    "SPACE.gain = 2.0",
    "module.gain = 2.0",
    "Settings.gain = 2.0",
    "Settings.more = lambda self: 2.0",
    "class Settings:\n    gain = 8.0\n    def more(self): return 1.0",
    "config.gain = 2.0",
    "helper.gain = 2.0",
    "helper.__defaults__ = (2.0,)",
    "helper.__kwdefaults__['more'] = 2.0",
    "def helper(): return 16.0",
    "closure.__closure__[0].cell_contents = 2.0",
    "os.environ['MY_GAIN'] = '2'",
]


def test_each_edit_in_a_notebook_compiles_once(image, monkeypatch):
    monkeypatch.setenv("MY_GAIN", "1")
    notebook = Notebook(monkeypatch)
    for count, cell in enumerate([CELL, *DOUBLINGS]):
        notebook.run(cell)
        for x in (X, X + 1):
            output = on_device(notebook.names["kernel"], x, notebook.names["config"])
            np.testing.assert_array_equal(output, x * 2**count, cell)
        assert compiles(image) == count + 1, cell


def test_the_sdk_sees_what_the_kernel_changes_as_it_was_before(image):
    gains = [2.0, 3.0]

    def kernel(x):
        return apply(x, nl.multiply, gains.pop())

    assert on_device(kernel, X)[0, 1] == 3


def test_a_loops_count_from_a_file_meets_no_stale_binary(image):
    image.use_whole_api()
    file = str(image.folder / "count")

    def kernel(x):
        tile, out = nl.load(x), nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
        with open(file) as text:
            nl.fori_loop(
                0, int(text.read()), lambda _: nisa.tensor_tensor(tile, tile, tile, nl.add)
            )
        nisa.dma_copy(out, tile)
        return out

    for count, total in [(2, 1), (3, 2), (2, 2)]:
        (image.folder / "count").write_text(str(count))
        assert on_device(kernel, X)[0, 1] == 2**count and compiles(image) == total


def test_a_module_that_the_worker_imported_is_read_again_after_an_edit(image, monkeypatch):
    def kernel(x):
        import tuned_gain

        return apply(x, nl.multiply, tuned_gain.GAIN)

    monkeypatch.setenv("PYTHONPATH", str(image.folder))
    monkeypatch.setenv("WORKBENCH_PRECHECK", "0")
    for gain in (2.0, 30.0):
        (image.folder / "tuned_gain.py").write_text(f"GAIN = {gain}")
        assert on_device(kernel, X)[0, 1] == gain


def test_a_crash_costs_one_launch_and_no_binary(image):
    on_device(scale, X)
    (image.folder / "next-fault").write_text("crash")
    with pytest.raises(wb.KernelError, match="sdk-crash"):
        on_device(scale, X, 3.0)
    np.testing.assert_array_equal(on_device(scale, -X), -2 * X)
    assert compiles(image) == 2


def core_is_free(machine):
    with (machine.folder / "core0").open() as core:
        deadline = time.monotonic() + 20
        while time.monotonic() < deadline:
            try:
                return fcntl.flock(core, fcntl.LOCK_EX | fcntl.LOCK_NB) is None
            except BlockingIOError:
                time.sleep(0.05)
    return False


@pytest.mark.parametrize(("release", "started"), [("2.34", 1), ("2.32", 2)])
def test_an_idle_process_frees_its_core(machine, monkeypatch, release, started):
    machine.make_image(nrtpy=release != "2.32", release=release)
    monkeypatch.setattr(process, "IDLE_SECONDS", 0.0)
    for factor in (2.0, 3.0):
        np.testing.assert_array_equal(on_device(scale, X, factor), X * factor)
        assert core_is_free(machine)
    assert len(processes(machine)) == started


def test_three_notebooks_queue_for_two_cores(image, monkeypatch):
    image.extend_to_child_processes()
    monkeypatch.setenv("TMPDIR", str(image.folder / "jobs"))
    script = (
        "from tests.standins.kernels import *;"
        "print(workbench.run(scale, X, runner='hardware').output.sum(), flush=True); input()"
    )
    how = {"cwd": HERE.parents[1], "stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    notebooks = [subprocess.Popen([sys.executable, "-c", script], **how) for _ in range(3)]
    printed = [notebook.stdout.readline() for notebook in notebooks]  # all three stay open
    for notebook in notebooks:
        notebook.communicate(b"\n")
    assert printed == [b"132.0\n"] * 3
    assert len(processes(image)) == 3 and not survivors_among(processes(image))
    assert image.leftovers() == []


def test_a_compile_config_reaches_the_compiler_and_a_schedule_is_refused(image):
    config = CompileConfig(allocation=Allocation.LINEAR, scheduling=True)
    configured = nki.jit(scale.func, compile_config=config)
    on_device(scale, X)
    on_device(functools.partial(configured[1], factor=2.0), X)
    assert wb.compile(configured, X).ok
    wanted = "CompileConfig(allocation=<Allocation.LINEAR: 2>, scheduling=True"
    configs = [launch["config"][: len(wanted)] for launch in image.records("launches")]
    assert configs == ["None", wanted, wanted]
    with pytest.raises(TypeError, match="with_schedule"):
        on_device(scale.with_schedule([]), X)


def test_a_sweep_does_not_resume_with_another_configurations_times(image):
    where = {"runner": "hardware", "file": image.folder / "sweep"}
    wb.sweep(scale, {"factor": [2.0]}, (X,), **where)
    configured = nki.jit(scale.func, compile_config=CompileConfig(allocation=Allocation.LINEAR))
    with pytest.raises(ValueError, match="holds another sweep"):
        wb.sweep(configured, {"factor": [2.0]}, (X,), **where)


def doubled_if(x, flag):
    tile, condition = nl.load(x), nl.load(flag)
    nl.if_else(nisa.scalar_load(condition), lambda: nisa.tensor_tensor(tile, tile, tile, nl.add))
    out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
    nisa.dma_copy(out, tile)
    return out


def row_of(x, index):
    out = nl.ndarray((1, 4), x.dtype, buffer=nl.shared_hbm)
    nisa.dma_copy(out, x[nl.ds(nisa.scalar_load(nl.load(index)), 1)])
    return out


def test_a_kept_binary_takes_new_indices_and_seeds(image):
    image.use_whole_api()
    for n in (0, 2):
        np.testing.assert_array_equal(on_device(row_of, X, np.int32([[n]])), X[n : n + 1])
        assert wb.random.uniform(300, seed=n).runner == "hardware"
        assert wb.reduce.segment_sum(X[n], [n, 1, 1, 0], 3).runner == "hardware"
    assert compiles(image) == 3


def test_a_kept_binary_branches_on_new_values(image):
    image.use_whole_api()
    for flag in (1, 0, 5, 0):
        run = wb.run(doubled_if, X, np.int32([[flag]]), runner="hardware")
        np.testing.assert_array_equal(run.output, X * 2 if flag else X)
    assert compiles(image) == 1
