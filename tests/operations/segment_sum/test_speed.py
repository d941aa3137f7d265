"""The modelled times of docs/reductions.md, and what they are meant to show."""

import functools
import re
from pathlib import Path

import pytest

import workbench as wb
from tests.operations.segment_sum.oracle import REDUCTIONS
from workbench.kernels.segment_sum.graphs import gather_kernel
from workbench.reduce import explain

PAGE = Path(__file__).parents[3] / "docs" / "reductions.md"
TRN2 = {"target": "trn2", "lnc": 2}
POINTS = wb.Spec(2**20, "float32"), wb.Spec(2**20, "int32"), 64
NODES, EDGES = wb.Spec((169_343, 128), "float32"), wb.Spec(1_166_243, "int32")
GRAPH = {"axis": 0, "indices_are_sorted": True}
# By the start of each row of the page's table.
CASES = {
    "The sum of 2^20": ("sum", POINTS, {}),
    "Their mean": ("mean", POINTS, {}),
    "Their maximum": ("max", POINTS, {}),
    "Counts for 200 trees": ("sum", (1, wb.Spec((200, 100_000), "int32"), 64), {}),
    "An embedding's gradient": (
        "sum",
        (wb.Spec((8192, 768), "bfloat16"), wb.Spec(8192, "int32"), 50_000),
        {"axis": 0},
    ),
    "1,166,243 sorted edges": (
        "sum",
        (wb.Spec((1_166_243, 128), "float32"), EDGES, 169_343),
        GRAPH,
    ),
    "The same with `take`": ("sum", (NODES, EDGES, 169_343), {"take": EDGES, **GRAPH}),
}


@functools.cache
def modelled(case):
    """Microseconds, and their ratio to the floor."""
    op, arguments, options = CASES[case]
    ns = wb.estimate(REDUCTIONS[op], *arguments, **options, **TRN2).total_ns
    return ns / 1000, ns / explain(*arguments, op=op, **options, **TRN2).read_floor_ns


def gather_us():
    return wb.estimate(gather_kernel, NODES, wb.Spec(1_166_336, "int32"), **TRN2).total_ns / 1000


def test_the_manuals_times_are_todays():
    for case in CASES:
        row = re.search(rf"\| {re.escape(case)}.* \| ([\d,]+) \| ([\d.]+) \|", PAGE.read_text())
        stated = [float(figure.replace(",", "")) for figure in row.groups()]
        assert stated == pytest.approx(modelled(case), rel=0.01), case
    stated = re.search(r"first takes ([\d,]+) us", PAGE.read_text())[1]
    assert float(stated.replace(",", "")) == pytest.approx(gathering := gather_us(), rel=0.01)

    times = {case.split()[1]: modelled(case)[0] for case in CASES}
    assert times["maximum"] <= 7 * times["sum"]
    assert modelled("Counts for 200 trees")[0] <= 1600
    assert modelled("1,166,243 sorted edges")[1] <= 5
    assert times["same"] < gathering + times["sorted"]
