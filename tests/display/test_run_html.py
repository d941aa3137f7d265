import dataclasses
import html
import re
import subprocess
import sys

import numpy as np
import pytest

import workbench as wb
from tests.analysis.timing.small import streamed
from tests.small_kernels import count_up, double, ramp
from workbench.core.findings import Findings
from workbench.core.rules import RULES
from workbench.core.showable import Card, Facts, Listing, Table, Unprinted, badge, to_html
from workbench.core.text import duration
from workbench.display.cards import tint
from workbench.runners.run import Measurement


def words(markup):
    return " ".join(html.unescape(re.sub("<[^>]+>", " ", markup)).split())


def test_a_run_shows_its_finding_at_the_source_line():
    run = wb.run(double, ramp(10))
    for shown in (run, run.findings, run.findings[0]):
        text = words(shown._repr_html_())
        assert "1 warning" in text
        assert re.search(r"> \d+ out = nl.ndarray\(x.shape", text)


def test_a_finding_shows_its_callers_and_its_evidence(tmp_path):
    file = tmp_path / "mine.py"
    file.write_text("def helper():\n    fault()\n\ndef kernel():\n    helper()\n")
    stack = (str(file), 2), *[(str(file), 5)] * 6
    text = words(wb.Finding("code", "error", "Bad", stack, evidence="A <manual>")._repr_html_())
    assert text.count("called from mine.py:5 > 5 helper()") == 4
    assert text.endswith("and from 2 more, which are in .stack Evidence: A <manual>")


def test_a_finding_unfolds_to_its_rule():
    (finding,) = wb.run(double, ramp(10)).findings
    rule = RULES[finding.rule]
    folded = words(finding._repr_html_().partition("<details")[2])
    assert f"The rule {rule.name}, and its evidence fault {rule.fault} warning everywhere" in folded
    assert "Evidence: " in folded


def test_an_accepted_finding_is_listed_last_and_leaves_the_card_green():
    accepted = wb.Finding("meant", "error", "On purpose", accepted=True)
    both = Findings([accepted, wb.Finding("other", "warning", "Not so")])
    assert words(both._repr_html_()) == (
        "1 warning, 1 accepted warning [other] Not so accepted [meant] On purpose"
    )
    assert f"solid {tint('good', 0.9)}" in accepted._repr_html_()


def test_a_timeline_s_card_has_its_range_floor_gains_and_idle_engines():
    timeline = streamed(64, 1)
    text = words(timeline._repr_html_())
    assert f"likely range {timeline.range_ns}" in text
    assert f"floor {duration(timeline.floor_ns)}" in text
    assert f"Saves {duration(timeline.advice[0].gain_ns)}" in text
    assert words(timeline.idle._repr_html_()) in text
    assert "needs data from DMA" in words(timeline.idle._repr_html_())


def test_every_time_says_whether_it_is_modelled_or_measured():
    run = dataclasses.replace(wb.run(double, ramp()), measured=Measurement(1500.0, 4e9, 2e6))
    said, ranges = re.subn(r"modelled \(likely .*? to .*?\)", "modelled", words(run._repr_html_()))
    kinds = re.findall(r"\d (?:ns|us|ms|s)\b ?(\w*)", said)
    assert ranges == 1
    assert set(kinds) == {"modelled", "measured"}


def test_a_run_that_was_not_checked_does_not_claim_to_be_clean():
    text = words(wb.random.bits(4, seed=0, runner="reference")._repr_html_())
    assert "not checked" in text
    assert "modelled" not in text


def test_long_lists_are_cut_with_errors_first():
    findings = Findings(wb.Finding("code", "warning", f"number {n}") for n in range(1000))
    findings.append(wb.Finding("code", "error", "the fatal one"))
    text = words(findings._repr_html_())
    assert text.startswith("1 error, 1,000 warnings error [code] the fatal one")
    assert "801 more are in .findings" in text
    assert "first 40 of 102" in words(wb.run(count_up, ramp(), 100).trace._repr_html_())


@pytest.mark.parametrize(
    ("line", "expected"),
    [(1, "> 1 a 2 b 3 c"), (3, "2 b > 3 c 4 d"), (4, "2 b 3 c > 4 d"), (0, ""), (5, "")],
)
def test_a_listing_stays_within_the_file(line, expected):
    assert words(to_html(Card("", Listing("a\nb\f\nc\nd\n", line, "info", around=1)))) == expected


def test_cards_and_help_load_no_heavy_library():
    script = (
        "import sys, workbench as wb, workbench.cli\n"
        "wb.random.bits(4, seed=0)._repr_html_()\n"
        "workbench.cli._parser()\n"
        "print(*{'matplotlib', 'scipy', 'pandas', 'IPython', 'ipywidgets'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""


def test_a_dict_of_outputs_shows_by_shape():
    run = wb.Run("kernel", {"sums": np.ones((2, 3), np.float32)}, "emulator", "trn1", 1, "0.7")
    assert "output: sums: float32[2, 3]" in repr(run)


def test_a_torch_output_of_any_dtype_converts_to_an_array():
    ones = pytest.importorskip("torch").ones(2).bfloat16()
    run = wb.Run("kernel", (ones, ones), "emulator", "trn1", 1, "0.7")
    assert np.asarray(run).dtype.name == "bfloat16"


def test_one_description_gives_the_text_and_the_html():
    card = Card(
        "<title>",
        Facts({"a": (badge("one", "good"), Unprinted(" more")), "b": None}),
        Table(["name", "n"], [["x", 10], ["y", 2]], right=[1]),
        Listing("first\nsecond\n", 2),
        Card("folded", "inside"),
        note="note",
    )
    assert str(card) == "<title> note\na: one\nname   n\nx     10\ny      2"
    assert (
        words(to_html(card)) == "<title> note a one more name n x 10 y 2 > 2 second folded inside"
    )


def test_printing_a_timeline_works_out_none_of_its_folded_views():
    timeline = wb.run(double, ramp()).timeline
    assert "modelled" in repr(timeline) and "idle" not in vars(timeline)
    assert "idle" in timeline._repr_html_() and "idle" in vars(timeline)
