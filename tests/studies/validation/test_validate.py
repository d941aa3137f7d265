import runpy
import sys
from dataclasses import fields
from pathlib import Path

import pytest

import workbench as wb
from workbench.analysis.timing.uncertainty import SPREADS
from workbench.cli import main
from workbench.core.platform.targets import Target
from workbench.studies import validation
from workbench.studies.validation import Source, digest, fitted_spread, published, stored_rows

ROOT = Path(__file__).parents[3]
KERNEL = """
import nki.isa as nisa
import nki.language as nl

from .sizes import WIDTH


def copy(x, times=1):
    print("tracing")
    for _ in range(times):
        nisa.dma_copy(nl.ndarray((128, WIDTH), x.dtype, buffer=nl.sbuf), x)
"""
HEADER = "problem,role,source,file,digest,call,target,lnc,measured_us,tensor,vector,scalar,dma\n"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A checkout of our own, and a table in which 1 MiB moves at 400 GB/s after 11.4 us."""
    package = tmp_path / "kernels" / "src" / "their_package"
    package.mkdir(parents=True)
    (package / "sizes.py").write_text("WIDTH = 2048\n")
    (package / "copies.py").write_text(KERNEL)
    where = f"own,src/their_package/copies.py,{digest(package / 'copies.py')}"
    (tmp_path / "table.csv").write_text(
        HEADER
        + f'copy,open,{where},"copy(float32[128,2048], times=10)",trn2,1,37.6,0,,,0.7\n'
        + f'copy,set aside,{where},"copy(float32[128,2048], 100)",trn2,1,547.1,0.9,,,0.5\n'
        + 'other,open,absent,k.py,0,"k()",trn2,1,1,,,,\n'
    )
    sources = {
        "own": Source("Ours", "someone/kernels", "abc1234", "0.7", package_root="src"),
        "absent": Source("Theirs", "someone/absent", "def5678", "0.7"),
    }
    monkeypatch.setattr(validation, "TABLE", tmp_path / "table.csv")
    monkeypatch.setattr(validation, "SOURCES", sources)
    return tmp_path


def test_kernels_run_from_a_checkout(folder, capsys):
    path = list(sys.path)
    report = wb.validation.validate(outside=folder)
    assert [row.error for row in report.kernels] == pytest.approx([0, -0.5], abs=0.01)
    figures = report.figures()
    assert figures["inside range_ns"] == "1 of 2"
    assert figures["variants in the right order"] == "1 of 1"
    assert report.summary() == ["2 timings, today's API: median error 25.0%, worst 2.00 times off"]
    assert "is not a checkout of someone/absent at def5678" in repr(report)
    assert (sys.path, capsys.readouterr().out) == (path, "")
    assert "their_package" not in sys.modules


def test_the_command(folder, capsys):
    assert main(["validate", "--outside", str(folder), "--plot", str(folder / "v.png")]) == 1
    assert "copies: copy(128x2048, times=10)" in capsys.readouterr().out
    assert (folder / "v.png").read_bytes().startswith(b"\x89PNG")


def test_an_edited_kernel_is_not_run_and_other_line_endings_are(folder):
    file = folder / "kernels" / "src" / "their_package" / "copies.py"
    file.write_bytes(KERNEL.replace("\n", "\r\n").encode())
    assert len(wb.validation.validate(outside=folder).kernels) == 2
    file.write_text(KERNEL + "raise SystemExit\n")
    with pytest.raises(ValueError, match="differs from the file in someone/kernels at abc1234"):
        wb.validation.validate(outside=folder)


def test_a_projects_own_figures_are_undone_for_its_kernels_alone():
    undone = {point.source.project: point.unfitted_target for point in published()}
    assert undone["Tilebench"].scatter_ns == 0 < undone["nki-library"].scatter_ns
    for figure in fields(Target):
        for project in ("Tilebench", "NKIBench", "nki-autotune"):
            if (
                figure.metadata.get("basis") == "calibrated"
                and project in figure.metadata["source"]
            ):
                assert figure.name in validation.UNLEARNT[project]


@pytest.mark.parametrize("is_legacy", [False, True])
def test_the_range_is_the_fitted_one_and_holds_four_in_five_of_each_left_out_project(is_legacy):
    assert SPREADS[is_legacy] == fitted_spread(
        [r for r in stored_rows() if r.is_legacy == is_legacy]
    )
    rows = [row for row in wb.validation.validate().kernels if row.is_legacy == is_legacy]
    assert sum(r.range_ns[0] <= r.measured_ns <= r.range_ns[1] for r in rows) >= 0.8 * len(rows)


def test_without_checkouts_the_stored_table_is_printed_as_the_manual_has_it(capsys):
    assert main(["validate"]) == 0
    printed = capsys.readouterr().out
    assert "stored" in printed and all(point.row.name in printed for point in published())
    page = (ROOT / "docs" / "latency.md").read_text()
    tool = runpy.run_path(str(ROOT / "tools" / "latency_docs.py"))
    assert tool["by_project"](wb.validation.validate()) in page
    assert tool["headline"](wb.validation.validate()) in (ROOT / "README.md").read_text()
    for cells in wb.validation.validate().summary_cells()[1]:
        assert f"| {' | '.join(cells)} |" in page


@pytest.mark.parametrize(("slower_ns", "misordered"), [(115, 0), (130, 1)])
def test_only_variants_that_are_far_apart_on_the_device_have_an_order(slower_ns, misordered):
    times = (100, 115), (slower_ns, 112)
    rows = tuple(wb.validation.Row("k", "f", "trn1", *ns, "open", "") for ns in times)
    assert len(wb.validation.Report(rows).misordered) == misordered
