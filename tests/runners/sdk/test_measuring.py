"""The hardware runner's times and profile, against the stand-in profiler."""

import linecache
import re

import numpy as np
import pytest

import workbench as wb
from tests.standins.kernels import X, scale
from tests.standins.machine import DEVICE_NS
from workbench.core.platform import installed_sdk
from workbench.runners.sdk import job
from workbench.runners.sdk.job import ProfilerError, parse_summary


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
    assert row.busy_ns == 400 and "nl.multiply" in linecache.getline(row.file, row.line)

    kept = {path.name for path in (machine.folder / "kept here").rglob("*")}
    assert {"kernel.neff", "profile_exec_2.ntff", "Summary.parquet", "full.log"} <= kept
    assert not [name for name in kept if name.endswith((".bin", ".npy"))]


def test_the_cores_are_timed_only_once_they_have_recovered_from_the_reset(machine, monkeypatch):
    monkeypatch.setenv("STANDIN_RAMP_NS", "600000000")
    monkeypatch.setattr(job, "RAMP_SECONDS", 0.6)
    assert wb.run(scale, X, runner="hardware").measured.device_ns == pytest.approx(DEVICE_NS)


def warned_run(words):
    with pytest.warns(RuntimeWarning, match=words) as caught:
        run = wb.run(scale, X, runner="hardware")
    np.testing.assert_array_equal(run.output, X * 2)
    assert caught[0].filename == __file__
    assert [finding.severity for finding in run.findings] == ["warning"]
    return run


@pytest.mark.parametrize(
    ("fault", "words", "is_timed"),
    [
        ("malformed", "not JSON with a total_time", False),
        ("capture-fails", "capture` ended with status 3", False),
        ("no-neff", "no NEFF", False),
        ("no-tables", "not by line", True),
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


def test_a_summary_may_have_log_lines_around_it():
    assert parse_summary('level=info {x}\n{\n"n": {"total_time": 2e-6}}\ndone') == 2000


@pytest.mark.parametrize(
    "text",
    ["", "[]", "{}", '{"n": 1}', '{"n": {}}']
    + [f'{{"n": {{"total_time": {v}}}}}' for v in ('"1"', "null", "true", "0", "-1", "NaN")],
)
def test_a_malformed_summary_is_never_a_time(text):
    with pytest.raises(ProfilerError):
        parse_summary(text)
