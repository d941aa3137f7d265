"""The hardware runner's times and profile, against the stand-in profiler."""

import gc
import linecache
import pickle
import re

import numpy as np
import pytest

import workbench as wb
from tests.standins.kernels import X, increment_in_place, scale
from tests.standins.machine import DEVICE_NS
from workbench.core.platform import installed_sdk
from workbench.runners.sdk import job


def test_one_launch_gives_the_times_and_a_profile_at_the_users_lines(machine, monkeypatch):
    monkeypatch.setenv("WORKBENCH_ARTIFACTS", str(machine.folder / "kept here"))
    machine.fault("zeros-fail")
    run = wb.run(scale, X, runner="hardware")
    measured = run.measured
    assert len(machine.records("launches")) == 1 and not run.findings
    assert measured.device_ns == measured.profile.total_ns == pytest.approx(DEVICE_NS)
    assert 40e6 <= measured.compile_ns <= measured.cold_ns  # the stand-in compiles for 50 ms
    assert 0 <= measured.host_ns < measured.cold_ns
    assert re.search(r"modelled.*\ndevice 12.5 us measured, host", repr(run))
    (row,) = measured.profile.by_line
    assert row.by_engine == {"gpsimd": 50, "dma": 800, "vector": 400}
    assert "nl.multiply" in linecache.getline(row.file, row.line)

    kept = {path.name for path in (machine.folder / "kept here").rglob("*")}
    assert {"kernel.neff", "profile_exec_2.ntff", "Summary.parquet", "full.log"} <= kept
    assert not [name for name in kept if name.endswith((".bin", ".npy"))]


def test_the_cores_are_timed_only_once_they_have_recovered_from_the_reset(machine, monkeypatch):
    monkeypatch.setenv("STANDIN_RAMP_NS", "600000000")
    monkeypatch.setattr(job, "RAMP_SECONDS", 0.6)
    assert wb.run(scale, X, runner="hardware").measured.device_ns == pytest.approx(DEVICE_NS)


def warned_run(words):
    run = wb.run(scale, X, runner="hardware")
    with pytest.warns(RuntimeWarning, match=words) as caught:
        _ = run.measured
    np.testing.assert_array_equal(run.output, X * 2)
    assert caught[0].filename == __file__
    assert [finding.severity for finding in run.findings] == ["warning"]
    return run


@pytest.mark.parametrize(
    ("fault", "words", "is_timed"),
    [
        ("malformed", "Summary.parquet cannot be read", False),
        ("capture-fails", "capture` ended with status 3", False),
        ("no-neff", "no NEFF", False),
        ("no-tables", "view` ended with status 1", False),
        ("no-dge", "DMA times are absent", True),
        ("inputs-refused", "timed it on zeros", True),
        ("needs-reset", "had to reset the cores", True),
    ],
)
def test_a_failing_profiler_warns_and_the_output_is_kept(machine, fault, words, is_timed):
    machine.fault(fault)
    run = warned_run(words)
    assert run.findings[0].code == "profiler-failed" and (run.measured is not None) == is_timed


def test_a_missing_profiler(machine, monkeypatch):
    monkeypatch.setattr(installed_sdk, "TOOLS_FOLDER", str(machine.folder))
    assert warned_run("aws-neuronx-tools").findings[0].code == "missing-tool"


def test_a_profiler_that_hangs(machine):
    machine.fault("profiler-hangs")
    with machine.time_running_out():
        assert warned_run("after 30 s, while profiling").measured is None
    assert machine.survivors() == []


def test_nothing_is_profiled_until_a_time_is_asked_for(machine):
    x = X.copy()
    run = wb.run(increment_in_place, x, runner="hardware")
    assert "run.measured profiles it" in run._repr_html_() and not machine.records("captures")
    assert run.measured is run.measured and len(machine.records("captures")) == 1
    assert not run.findings  # so it was timed on its input, which has the name of an alias


def test_a_copy_of_a_run_has_its_times(machine):
    run = pickle.loads(pickle.dumps(wb.run(scale, X, runner="hardware")))
    assert run.measured.device_ns == pytest.approx(DEVICE_NS)


def test_a_run_that_is_dropped_leaves_no_arrays(machine):
    run = wb.run(scale, X, runner="hardware")
    assert list((machine.folder / "jobs").rglob("*.bin"))
    del run
    gc.collect()
    assert not list((machine.folder / "jobs").rglob("*.bin"))
