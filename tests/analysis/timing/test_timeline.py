import gc
import itertools
import json
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

import workbench as wb
from tests.analysis.timing.small import streamed, tile
from workbench.analysis.timing.views.waits import Idle, Idleness
from workbench.core.platform.targets import find_target

import nki.isa as nisa
import nki.language as nl

FIXTURES = Path(__file__).parents[2] / "fixtures"


def repeat(times, body):
    for _ in range(times):
        body()


def test_summary():
    timeline = streamed(4096, 1024)
    assert timeline.bottleneck == "dma"
    assert timeline.busy_ns["vector"] == pytest.approx(4 * (100 + 1024) / 0.96)
    assert timeline.utilisation["vector"] == timeline.busy_ns["vector"] / timeline.total_ns
    assert (timeline.hbm_read_bytes, timeline.hbm_write_bytes) == (2**21, 2**21)
    assert repr(timeline).splitlines()[0].endswith("us modelled")


def test_an_empty_kernel_takes_no_time_and_still_reports():
    timeline = wb.estimate(lambda: None)
    assert (timeline.total_ns, timeline.bottleneck, timeline.advice) == (0, "none", [])
    parts = timeline.critical_path, timeline.by_line, timeline.occupancy, timeline.roofline
    assert (timeline.floor_ns, list(timeline.idle), list(timeline.by_caller)) == (0, [], [])
    for part in (timeline, *parts, timeline.compare(timeline)):
        assert repr(part) and part._repr_html_()
    assert "modelled" in timeline.chart()


@pytest.mark.parametrize("options", [{}, {"reuse": True}, {"lnc": 2, "split": True}])
def test_the_critical_path_adds_up_to_the_total(options):
    timeline = streamed(2**17, 4096, **options)
    path = timeline.critical_path
    assert all(link.wait_ns >= 0 and link.reason for link in path)
    steps = sum(link.wait_ns + link.end_ns - link.start_ns for link in path)
    assert steps == pytest.approx(path[-1].end_ns)
    target = find_target(timeline.trace.target)  # the last store lands a little later
    assert 0 < timeline.total_ns - steps <= target.dma_latency_ns


def test_the_critical_path_names_each_wait():
    assert [link.reason for link in streamed(1024, 512, reuse=True).critical_path[:6]] == [
        "waits for the launch",
        "waits for its descriptors",
        "needs data from DMA",
        "needs data from Vector",
        "waits for its descriptors",
        "writes where DMA was reading or writing",
    ]


def test_costs_by_line_and_by_stage():
    timeline = streamed(4096, 1024)
    square = timeline.by_stage["square"]
    assert (square.instructions, list(square.by_lane)) == (4, ["vector"])
    assert square.busy_ns == pytest.approx(timeline.busy_ns["vector"])
    assert timeline.by_line[-1].source.startswith("nisa.tensor_tensor(")
    assert timeline.by_line[0].busy_ns >= timeline.by_line[1].busy_ns


def test_occupancy_counts_live_tiles():
    def kernel():
        sums = tile(100, space="psum")
        nisa.nc_matmul(sums, tile(128), tile(100))

    occupancy = wb.estimate(kernel).occupancy
    assert (occupancy.peak_bytes("sbuf"), occupancy.peak_bytes("psum")) == (228 * 4, 2048)


@pytest.mark.parametrize(("dtype", "tflops"), [("bfloat16", 79), ("float32", 20)])
def test_the_roofline_has_the_documented_peak(dtype, tflops):
    def kernel():
        nisa.nc_matmul(tile(space="psum"), tile(128, dtype), tile(512, dtype))

    (work,) = wb.estimate(kernel, target="trn2").roofline.works
    assert work.amount == 2 * 128 * 128 * 512
    assert work.peak_rate / 1000 == pytest.approx(tflops, abs=0.5)


def test_comparison():
    narrow, wide = streamed(4096, 32), streamed(4096, 1024)
    assert narrow.compare(wide).speedup == narrow.total_ns / wide.total_ns > 5
    assert "times as long (modelled)" in repr(wide.compare(narrow))
    with pytest.raises(TypeError, match="a run or a timeline, not int"):
        wide.compare(3)
    with pytest.raises(ValueError, match="no trace"):
        wide.compare(wb.random.bits(4, seed=0, runner="reference"))


def test_the_text_chart_marks_when_an_engine_is_busy():
    timeline = wb.estimate(lambda: nisa.memset(tile(11_000), 0.0), target="trn1")
    assert timeline.chart(10).splitlines()[0] == "Vector |     #####|"


def two_dmas_at_once(x):
    part = tile(4096)
    for top in (0, 64):
        nisa.dma_copy(part[top : top + 64], x[top : top + 64])


def test_perfetto_slices_never_overlap_on_a_thread(tmp_path):
    for timeline, lanes in (
        (wb.estimate(two_dmas_at_once, wb.Spec((128, 4096), "float32")), 3),
        (streamed(4096, 64, lnc=2), 6),
    ):
        events = json.loads(timeline.to_perfetto(tmp_path / "t.json").read_text())["traceEvents"]
        threads = defaultdict(list)
        for event in events:
            if event["ph"] == "X":
                threads[event["pid"], event["tid"]].append(event)
        assert len(threads) == lanes
        for slices in threads.values():
            assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in itertools.pairwise(slices))
        everything = list(itertools.chain(*threads.values()))
        assert {e["args"]["position"] for e in everything} == set(range(len(timeline.trace)))
        last_us = max(event["ts"] + event["dur"] for event in everything)
        assert last_us == pytest.approx(np.max(timeline.end_ns) / 1000, abs=0.002)


def form(path):
    export = json.loads(path.read_text())
    events = {(e["ph"], *sorted(e), *e.get("args", ())) for e in export["traceEvents"]}
    return events, export["otherData"]["version"], list(export["otherData"])


def test_the_perfetto_export_keeps_its_form_and_all_that_version_1_had(tmp_path):
    events, _, about = today = form(streamed(512, 512).to_perfetto(tmp_path / "t.json"))
    assert today == form(FIXTURES / "perfetto-2.json")
    first_events, _, first_about = form(FIXTURES / "perfetto-1.json")
    assert all(any(set(old) <= set(new) for new in events) for old in first_events)
    assert about == first_about


def test_perfetto_has_arrows_between_dependent_slices_and_counts_memory(tmp_path):
    path = streamed(512, 512).to_perfetto(tmp_path / "t.json")
    events = json.loads(path.read_text())["traceEvents"]
    ends = defaultdict(list)
    for flow in (event for event in events if event["ph"] in "sf"):
        slices = (e for e in events if e["ph"] == "X" and e["tid"] == flow["tid"])
        (inside,) = (e for e in slices if e["ts"] < flow["ts"] < e["ts"] + e["dur"])
        ends[flow["id"]].append(inside["name"])
    assert ["load#0", "square#0"] in ends.values() and ["square#0", "store#0"] in ends.values()
    sbuf = [e["args"]["bytes a partition"] for e in events if e["name"] == "SBUF"]
    assert (max(sbuf), sbuf[-1]) == (512 * 4, 0)


def test_cost_by_function_and_by_caller():
    def fill(times):
        for _ in range(times):
            nisa.memset(tile(), 0.0)

    def kernel():
        fill(1)
        fill(3)
        nisa.memset(tile(), 0.0)

    timeline = wb.estimate(kernel)
    assert {row.label: row.instructions for row in timeline.by_function} == {"fill": 4, "kernel": 1}
    assert [(row.source, row.instructions) for row in timeline.by_caller][:2] == [
        ("fill(3)", 3),
        ("fill(1)", 1),
    ]


def two_engines(scalar_width):
    for _ in range(8):
        nisa.reciprocal(tile(512), tile(512))
        nisa.activation(tile(scalar_width), nl.copy, tile(scalar_width))


def test_what_if_agrees_with_a_kernel_that_does_less():
    timeline = wb.estimate(two_engines, 512, target="trn2")
    row = timeline.by_line[0]
    alone = wb.estimate(repeat, 8, lambda: nisa.activation(tile(), nl.copy, tile()), target="trn2")
    for choice in ({"line": row.line}, {"line": row.label}, {"engine": "vector"}):
        assert timeline.what_if(**choice).total_ns == pytest.approx(alone.total_ns, rel=0.01)
    assert timeline.what_if(engine="scalar").total_ns == timeline.total_ns
    assert timeline.what_if(row.line, factor=1) == timeline
    twice = timeline.what_if(row.line, factor=4).what_if(engine="vector", factor=0.5)
    assert twice.busy_ns["vector"] == pytest.approx(2 * timeline.busy_ns["vector"])
    assert f"if line {row.line} cost 4 times as much" in repr(twice)


@pytest.mark.parametrize(
    ("choice", "error", "message"),
    [
        ({}, ValueError, "a line, an engine, or both"),
        ({"line": 1}, ValueError, "issues no instruction. Try test_timeline.py:"),
        ({"line": 1.5}, TypeError, "a number or a label"),
        ({"engine": "vectr"}, ValueError, "did you mean 'vector'"),
        ({"engine": "dma", "factor": -1}, ValueError, "at least 0"),
        ({"engine": "dma", "factor": "2"}, TypeError, "must be a number"),
    ],
)
def test_what_if_refuses_what_names_no_work(choice, error, message):
    with pytest.raises(error, match=message):
        wb.estimate(two_engines, 512).what_if(**choice)


@pytest.mark.parametrize("options", [{}, {"reuse": True}, {"lnc": 2, "split": True}])
def test_idle_and_busy_add_up_and_the_floor_is_below_the_total(options):
    timeline = streamed(2**15, 1024, **options)
    for engine in ("vector", "dma"):
        idle_ns = sum(row.idle_ns for row in timeline.idle[engine])
        assert idle_ns + timeline.busy_ns[engine] == pytest.approx(timeline.total_ns)
    waited = next(row for row in timeline.idle["vector"] if row.reason == "needs data from DMA")
    assert waited.source.startswith("nisa.dma_copy(part")
    assert timeline.launch_ns + timeline.busy_ns["vector"] < timeline.floor_ns <= timeline.total_ns


def test_the_table_of_idle_times_sums_the_rows_that_it_leaves_out():
    rows = tuple(Idle("vector", 1000.0, "needs data", "k.py", line, "") for line in range(7))
    assert repr(Idleness(rows)).split()[-6:] == ["Vector", "3", "us", "and", "3", "more"]


def test_the_floor_is_of_the_work_and_not_of_its_order():
    tidy, reusing = streamed(2**15, 1024), streamed(2**15, 1024, reuse=True)
    assert tidy.floor_ns == pytest.approx(reusing.floor_ns)
    assert tidy.total_ns < 1.1 * tidy.floor_ns < reusing.total_ns


def test_a_wrong_name_gets_a_hint():
    timeline = streamed(512, 512)
    with pytest.raises(KeyError, match="did you mean 'square'"):
        timeline.by_stage["sqare"]
    with pytest.raises(ValueError, match="one of 'sbuf', 'psum'"):
        timeline.occupancy.peak_bytes("hbm")


def test_a_kernel_without_instructions_has_no_speedup_to_state():
    empty, full = wb.estimate(lambda: None), streamed(512, 512)
    assert empty.compare(full)._title() == "The first issues no instruction"
    assert full.compare(empty)._title() == "The second issues no instruction"


def test_a_failed_estimate_restores_the_collector():
    with pytest.raises(ZeroDivisionError):
        wb.estimate(lambda: 1 / 0)
    assert max(gc.get_threshold()) < 10**6


def test_a_comparison_shows_the_lines_that_changed():
    difference = streamed(8192, 32).compare(streamed(8192, 1024))
    line, (before, after) = next(iter(difference.by_line.items()))
    assert "dma_copy" in line and before > 5 * after and line[:60] in repr(difference)
    running_ns = difference.before.total_ns - difference.before.launch_ns
    assert sum(ns for ns, _ in difference.by_line.values()) == pytest.approx(running_ns, rel=0.01)
