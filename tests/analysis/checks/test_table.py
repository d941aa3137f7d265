"""What holds for all checks: callers, order, shapes alone, versions and allow comments."""

import linecache
from dataclasses import replace

import numpy as np
import pytest

import workbench as wb
from tests.analysis.checks.support import X, emulate, filled, findings, load, store
from workbench.analysis.checks import check

import nki
import nki.isa as nisa
import nki.language as nl


def unwritten():
    return nl.ndarray((128, 8), nl.float32, nl.sbuf)


def text(place):
    return linecache.getline(*place)


def test_two_faults_through_one_helper_are_two_findings_in_the_kernel_s_order():
    def late(tile):
        return store(tile)

    def kernel(x):
        good = store(load(x))
        first = late(unwritten())
        return good, first, store(unwritten())

    one, two = findings(kernel, X)
    assert (one.file, one.line, one.count) == (two.file, two.line, 1)
    assert "first = late" in text(one.stack[-1]) and "return good" in text(two.stack[-1])
    assert f"called from test_table.py:{two.stack[-1][1]}" in repr(two)


def scatter(x, rows, columns):
    out, tile = nl.ndarray(x.shape, x.dtype, nl.shared_hbm), unwritten()
    nisa.dma_copy(tile[:, :columns], x[:, :columns])
    nisa.dma_copy(out.ap([[8, 128], [1, 8]], vector_offset=load(rows)), tile)
    return out


@pytest.mark.parametrize("columns", [4, 8])
def test_shapes_alone_give_the_findings_that_need_no_values(columns):
    rows = np.arange(128, dtype=np.int32)[:, None]
    specs = (wb.Spec(array.shape, array.dtype) for array in (X, rows))
    *from_shapes, gaps = wb.estimate(scatter, *specs, columns).findings
    assert gaps.code == "not-checked" and "gaps in" in gaps.message
    assert from_shapes == findings(scatter, X, rows, columns)
    assert len(from_shapes) == (columns < 8)


def test_an_estimate_is_checked_only_when_asked(monkeypatch):
    calls = []
    monkeypatch.setattr("workbench.runners.emulate.check", lambda *given: calls.append(1) or [])
    timeline = wb.estimate(lambda x: store(load(x)), X)
    assert calls == []
    assert timeline.findings == timeline.findings == [] and calls == [1]


def test_later_versions_rules_leave_a_legacy_trace_alone():
    def kernel(x):
        sums, tile = nl.ndarray((8, 8), nl.float32, nl.psum), load(x)
        nisa.nc_matmul(sums, tile, tile, accumulate=True)
        nisa.dma_copy(x, unwritten())

    run = emulate(kernel, X.copy())
    assert [f.code for f in run.findings] == [
        "psum-accumulate",
        "uninitialized-read",
        "NCC_INKI003",
    ]
    legacy = check(replace(run.trace, nki_version="legacy"), kernel)
    assert [f.code for f in legacy] == ["psum-accumulate", "uninitialized-read"]


def accepted(kernel, **options):
    return [(finding.code, finding.accepted) for finding in findings(kernel, **options)]


def test_an_allow_comment_accepts_one_caller_s_finding():
    def kernel():
        first = store(unwritten())  # workbench: allow[uninitialized-read]
        second = store(unwritten())  # workbench: allow[core-race]
        third = store(unwritten()), "# workbench: allow[uninitialized-read]"
        return first, second, third[0]

    assert [was for _, was in accepted(kernel)] == [True, False, False]


def test_an_allow_comment_holds_for_its_whole_statement_and_for_several_codes():
    def kernel():
        out = nl.ndarray((128, 8), nl.uint8, nl.shared_hbm)
        nisa.dma_copy(
            out,
            unwritten().view(nl.uint8)[:, :8],
        )  # workbench: allow[core-race, uninitialized-read] padding
        return out

    assert accepted(kernel) == [("uninitialized-read", True)]


def test_an_allow_comment_on_a_def_covers_its_decorator():
    @nki.jit
    def kernel():  # workbench: allow[redundant-cores]
        return store(filled((1, 1)))

    assert accepted(kernel, target="trn2", lnc=2) == [("redundant-cores", True)]
