"""The simulator and hardware runners, through the real worker in a second environment."""

import re
import signal
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import workbench as wb
from tests.standins.kernels import X, apply, increment_in_place, scale, write_and_return_another
from tests.standins.machine import HERE, make_environment
from workbench.runners.sdk.process import Failure
from workbench.runners.sdk.runner import differences

import nki
import nki.isa as nisa
import nki.language as nl

BOTH = pytest.mark.parametrize("runner", ["simulator", "hardware"])


@pytest.fixture(autouse=True)
def unmeasured(plain_environment, monkeypatch):
    monkeypatch.setenv("WORKBENCH_MEASURE", "0")


def failure_of(kernel, *args, **options):
    with pytest.raises(wb.KernelError) as caught:
        wb.run(kernel, *args, **options)
    return caught.value.findings[0]


def test_the_second_environment_has_no_workbench(machine):
    attempt = [machine.python, "-c", "import workbench"]
    assert subprocess.run(attempt, cwd=machine.folder, capture_output=True).returncode == 1


@BOTH
def test_settings_are_in_place_before_nki_is_imported(machine, monkeypatch, runner):
    monkeypatch.setenv("NEURON_CC_FLAGS", "--verbose=info --logical-nc-config 1")
    monkeypatch.setenv("NKI_SIMULATOR", "1")
    run = wb.run(scale[2], X, runner=runner, target="trn2", factor=3.0)

    np.testing.assert_array_equal(run.output, X * 3)
    assert (run.runner, run.target, run.lnc, run.nki_version) == (runner, "trn2", 2, "0.6")
    launch = machine.records("launches")[0]
    assert (launch["mode"], launch["lnc"], launch["python"]) == (runner, 2, machine.python)
    environment = launch["environment"]
    assert environment["NEURON_PLATFORM_TARGET_OVERRIDE"] == "trn2"
    assert environment["NEURON_LOGICAL_NC_CONFIG"] == "2"
    assert environment["NEURON_CC_FLAGS"] == "--verbose=info --lnc=2"
    assert "NKI_SIMULATOR" not in environment
    assert machine.leftovers() == []


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, np.uint16])
def test_dtypes_survive_the_trip(machine, dtype):
    x = np.array([[1, 2, 3], [4, 6, 8]]).astype(dtype).T
    output = wb.run(scale, x, runner="simulator").output
    assert output.dtype == dtype
    assert output.astype(int).tolist() == [[2, 8], [4, 12], [6, 16]]


def test_untyped_output_takes_the_dtype_that_the_kernel_declared(machine):
    machine.fault("untyped")
    output = wb.run(scale, X.astype(ml_dtypes.bfloat16), runner="hardware").output
    assert output.dtype == ml_dtypes.bfloat16
    np.testing.assert_array_equal(output.astype(np.float32), X * 2)


@BOTH
def test_an_input_is_written_back_once(machine, runner):
    x = X.copy()
    wb.run(increment_in_place, x, runner=runner)
    np.testing.assert_array_equal(x, X + 1)


def test_torch_tensors_go_and_come_back(machine):
    torch = pytest.importorskip("torch")
    x = torch.tensor(X, dtype=torch.bfloat16)
    assert torch.equal(wb.run(scale, x, runner="simulator").output, x * 2)
    wb.run(increment_in_place, x, runner="hardware")
    assert wb.compare(increment_in_place, x, runners=["emulator", "simulator"]).agree
    assert x.tolist() == (X + 1).tolist()


def test_what_a_simulated_kernel_prints_is_shown_once(machine, capsys):
    def chatty(x):
        print("shape", x.shape)
        return apply(x, nl.add, 0.0)

    wb.run(chatty, X, runner="simulator")
    assert capsys.readouterr().out == "shape (3, 4)\n"


@nki.jit
def too_many_partitions(x):
    return apply(x, nl.add, 1.0)


def test_the_emulators_errors_come_before_the_compile_unless_turned_off(machine, monkeypatch):
    tall = np.ones((200, 2), np.float32)
    assert failure_of(too_many_partitions, tall, runner="hardware").code == "invalid-operand"
    assert failure_of(scale, X, runner="hardware", lnc=2).code == "NCC_EARG001"
    assert machine.records("launches") == []

    monkeypatch.setenv("WORKBENCH_PRECHECK", "0")
    run = wb.run(too_many_partitions, tall, runner="hardware")
    assert run.trace is None and "not checked" in repr(run)
    np.testing.assert_array_equal(run.output, tall + 1)


def test_the_simulator_runs_despite_the_emulators_errors_and_reports_them(machine):
    run = wb.run(too_many_partitions, np.ones((200, 2), np.float32), runner="simulator")
    assert run.output.sum() == 800
    assert run.findings[0].code == "invalid-operand"


@pytest.mark.parametrize(
    ("runner", "fault", "code", "words"),
    [
        ("hardware", "compile-error", "NCC_IBIR229", "cannot fit in SBUF.*narrower tiles"),
        ("hardware", "crash", "sdk-crash", "'Killed.*' while compiling"),
        ("simulator", "crash", "sdk-crash", "while simulating"),
        ("hardware", "busy", "device-busy", "Another process holds"),
        ("hardware", "no-device", "no-device", "no Neuron device"),
    ],
)
def test_a_failure_is_clear_and_leaves_nothing_behind(machine, runner, fault, code, words):
    machine.fault(fault)
    finding = failure_of(scale, X, runner=runner)
    assert finding.code == code and re.search(words, finding.message)
    assert finding.file == str(HERE / "kernels.py")
    log = Path(finding.message.rpartition("Full log: ")[2])
    assert log.exists() and not list(log.parent.glob("*.bin"))
    machine.end_session()
    assert log.exists() and machine.survivors() == []


def assert_recovers(machine, runner):
    assert machine.survivors() == []
    machine.fault(None)
    np.testing.assert_array_equal(wb.run(scale, X, runner=runner).output, X * 2)


def test_a_compile_error_has_the_users_line_and_the_compilers_own_log(machine):
    machine.fault("compile-error")
    with pytest.raises(wb.KernelError) as caught:
        wb.run(scale, X, runner="hardware")
    (finding,) = caught.value.findings
    assert "nl.multiply" in Path(finding.file).read_text().splitlines()[finding.line - 1]
    assert "the long story" in Path(finding.message.rpartition("Full log: ")[2]).read_text()


def test_an_exception_in_the_sdk_points_at_the_users_line(machine):
    def unknown_to_the_stand_in(x):
        nisa.memset(nl.ndarray((1, 1), nl.float32), 0.0)

    finding = failure_of(unknown_to_the_stand_in, X, runner="simulator")
    assert finding.code == "sdk-error" and "has no memset" in finding.message
    assert finding.line == unknown_to_the_stand_in.__code__.co_firstlineno + 1


@pytest.mark.parametrize(
    ("runner", "fault", "stage"),
    [
        ("simulator", "hang", "simulating"),
        ("hardware", "hang", "compiling"),
    ],
)
def test_a_hang_shows_progress_and_ends_at_the_timeout(machine, capsys, runner, fault, stage):
    machine.monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    machine.monkeypatch.setattr("workbench.runners.sdk.process.QUIET_SECONDS", 0)
    machine.fault(fault)
    with machine.time_running_out():
        finding = failure_of(scale, X, runner=runner)
    assert finding.code == "timeout" and f"after 30 s, while {stage}" in finding.message
    assert re.search(f"scale on {runner}: {stage}.*, 20 s so far", capsys.readouterr().err)
    assert_recovers(machine, runner)


def test_an_interrupt_ends_the_worker(machine):
    def interrupt():
        machine.wait_for_child()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    machine.fault("hang")
    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    threading.Thread(target=interrupt).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            wb.run(scale, X, runner="hardware")
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert_recovers(machine, "hardware")


def test_the_worker_ends_when_the_notebook_is_killed(machine, monkeypatch):
    machine.fault("hang")
    monkeypatch.setenv("TMPDIR", str(machine.folder / "jobs"))
    script = "from tests.standins.kernels import *; workbench.run(scale, X, runner='simulator')"
    with subprocess.Popen([sys.executable, "-c", script], cwd=HERE.parents[1]) as notebook:
        machine.wait_for_child()
        notebook.kill()
    assert machine.records("children") and machine.survivors() == []


def test_several_ranks_are_refused_by_name_and_emulated_under_auto(machine):
    machine.add_chip()
    with pytest.raises(ValueError, match="runs one rank"):
        wb.run(scale, wb.PerRank([X, X]), runner="hardware")
    assert wb.run(scale, wb.PerRank([X, X])).runner == "emulator"


@pytest.mark.parametrize("text", ["0", "-1", "nan", "soon"])
def test_a_bad_timeout_is_refused(machine, monkeypatch, text):
    monkeypatch.setenv("WORKBENCH_TIMEOUT", text)
    with pytest.raises(ValueError, match="WORKBENCH_TIMEOUT"):
        wb.run(scale, X, runner="simulator")


def test_the_simulator_of_nki_0_3_keeps_bfloat16(machine, monkeypatch):
    make_environment(machine.folder / "old", HERE / "sdk")
    monkeypatch.setenv("WORKBENCH_SDK_PYTHON", str(machine.folder / "old"))
    monkeypatch.setenv("STANDIN_VERSION", "0.3.0")
    run = wb.run(scale, X.astype(ml_dtypes.bfloat16), 1.001, runner="simulator")
    assert run.output.dtype == ml_dtypes.bfloat16 and not run.findings


def test_a_torch_tensor_written_on_the_sdk_gets_a_new_version(machine):
    torch = pytest.importorskip("torch")
    x = torch.tensor(X)
    wb.run(increment_in_place, x, runner="simulator")
    assert x._version == 1


@BOTH
def test_an_output_that_differs_from_the_emulators_is_reported_and_kept(machine, runner):
    machine.fault("inexact")
    run = wb.run(scale, X, runner=runner)
    (finding,) = run.findings
    assert (finding.code, finding.severity) == ("device-differs", "warning")
    assert "output[1, 2] is 12.000003, not 12.0 (3 ULP); 1 of 12 differ" in finding.message
    assert run.output[1, 2] > 12


def test_an_argument_written_in_place_is_compared_too(machine):
    machine.fault("inexact")

    run = wb.run(write_and_return_another, X.copy(), runner="simulator")
    assert "args[0][1, 2]" in run.findings[-1].message


def unary(x, work):
    tile = nl.ndarray(x.shape, x.dtype, buffer=nl.sbuf)
    nisa.dma_copy(tile, x)
    work(tile)
    out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
    nisa.dma_copy(out, tile)
    return out


def tanh(tile):
    nisa.activation(tile, nl.tanh, tile)


def dropout(tile):
    nisa.dropout(tile, tile, 0.5)


@pytest.mark.parametrize(
    ("work", "dtype", "error", "differs"),
    [
        (tanh, np.float32, 1e-5, False),
        (tanh, np.float32, 9e-4, False),
        (tanh, np.float32, 1.1e-3, True),
        (tanh, np.float32, np.nan, True),
        (tanh, ml_dtypes.bfloat16, 1e-2, False),
        (tanh, ml_dtypes.bfloat16, 0.1, True),
        (dropout, np.float32, 5.0, False),
    ],
)
def test_approximations_get_a_tolerance_and_generators_are_exempt(work, dtype, error, differs):
    run = wb.run(unary, X.astype(dtype), work)
    theirs = (run.output + error).astype(dtype)
    found = list(differences(run, {"output": run.output}, {"output": theirs}))
    assert bool(found) == differs


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_what_nothing_wrote_is_not_compared(dtype):
    def half(x):
        out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
        nisa.dma_copy(out[:1], x[:1])
        return out

    x = X.astype(dtype)
    run = wb.run(half, x)
    assert not list(differences(run, {"output": run.output}, {"output": x}))


@pytest.mark.parametrize(
    ("code", "rule", "words"),
    [
        ("NCC_IBIR440", "unnamed-collective-tensor", "name="),
        ("NCC_EOOM002", "hbm-capacity", "several launches"),
        ("NCC_EVRF007", "sdk-error", "larger tiles"),
        ("NCC_IBIR605", "sdk-error", "constant as its bias.*has no bias"),
        ("NCC_EVRF067", "sdk-error", "nki_cache"),
        ("NCC_ENKI006", "sdk-error", "nki_cache"),
        ("NCC_EMNK001", "sdk-error", "clear the NKI cache"),
        ("NCC_EVRF059", "sdk-error", "clear the NKI cache"),
        ("NCC_EVRF065", "sdk-error", "one SDK release"),
        ("NCC_ENKI003", "sdk-error", "more cores than the graph"),
        ("NCC_EBIR009", "run-time-dma-sum", "tensor_tensor"),
        ("NCC_IXYZ001", "sdk-error", "Look the code up"),
    ],
)
def test_a_compiler_s_code_takes_its_cure_from_the_rules(tmp_path, code, rule, words):
    (log := tmp_path / "log").write_text(f"[{code}] it failed\n")
    (finding,) = Failure(SimpleNamespace(log=log, lasting_log=log), {}, ("k.py", 1)).recognised()
    assert (finding.code, finding.rule) == (code, rule)
    assert re.search(words, finding.message) and finding.evidence
