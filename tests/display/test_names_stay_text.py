"""A kernel, tensor, stage or file whose name is HTML or TeX must show as that text."""

import re
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest

import workbench as wb
from workbench.display.widgets.magics import Outcome
from workbench.studies.correctness import judge

NAME = "<evil a=\"1\" b='2'>&amp; $\\evil{$"

SOURCE = f"""\
import nki.isa as nisa
import nki.language as nl

def kernel(x, label=""):
    tile = nl.ndarray(x.shape, x.dtype, buffer=nl.sbuf, name={NAME!r})  # <evil>
    for _ in range(40):
        nisa.tensor_scalar(tile, tile, nl.add, 1.0, name={NAME + "#1"!r})  # <evil> $\\evil{{$
    out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm, name={NAME + "2"!r})
    nisa.dma_copy(out[:2], tile[:2])  # <evil>
    assert label != "fail", {NAME!r}
    return out

kernel.__name__ = {NAME!r}
"""

X = np.ones((4, 8), np.float32)


class Parsed(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(str(markup))

    def handle_starttag(self, tag, attrs):
        self.tags |= {tag, *(name for name, _ in attrs)}

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    file = tmp_path_factory.mktemp("odd") / f"{NAME}.py"
    file.write_text(SOURCE)
    namespace = {"__name__": "odd"}
    exec(compile(SOURCE, str(file), "exec"), namespace)
    return namespace["kernel"]


@pytest.fixture(scope="module")
def run(kernel):
    return wb.run(kernel, X, runner="emulator")


def sweep(kernel):
    return wb.sweep(
        kernel, {"label": [NAME, "fail"], "target": ["trn1", "trn2"]}, X, progress=False
    )


CARDS = {
    "run": lambda run: run,
    "finding": lambda run: run.findings[0],
    "findings": lambda run: run.findings,
    "trace": lambda run: run.trace,
    "timeline": lambda run: run.timeline,
    "critical path": lambda run: run.timeline.critical_path,
    "cost by line": lambda run: run.timeline.by_line,
    "cost by stage": lambda run: run.timeline.by_stage,
    "occupancy": lambda run: run.timeline.occupancy,
    "roofline": lambda run: run.timeline.roofline,
    "two timelines": lambda run: run.timeline.compare(run.timeline),
    "%%kernel": lambda run: Outcome(run.kernel, run, run.findings, judge(run, X)),
    "%%kernel stopped": lambda run: Outcome(run.kernel, None, run.findings),
}


def check(markup, shows_a_name=True):
    evidence_link = r'<a href="https://(github\.com|awsdocs-neuron\.[\w.-]+)/[^>]*>'
    parsed = Parsed(re.sub(evidence_link, "", str(markup)))
    assert not parsed.tags & {"evil", "a"}
    assert "&lt;evil" not in parsed.text  # escaped twice
    assert "<evil" in parsed.text or not shows_a_name


@pytest.mark.parametrize("name", CARDS)
def test_cards_of_a_run(run, name):
    check(CARDS[name](run)._repr_html_(), name not in ("occupancy", "roofline"))


def test_a_run_that_was_saved(run, tmp_path):
    wb.save(run, tmp_path / NAME)
    check(wb.load(tmp_path / NAME)._repr_html_())


def test_a_comparison(kernel):
    check(wb.compare(kernel, X)._repr_html_())


def test_a_sweep(kernel):
    result = sweep(kernel)
    check(result._repr_html_())
    check(result.table._repr_html_())
    assert result.plot("label")._repr_png_()
    assert result.plot("target")._repr_png_()


def test_the_stepper(kernel):
    stepper = wb.step(kernel, X, "fail", at=0)
    check(stepper.card.value)
    stepper.position = -1
    check(stepper.card.value)
    assert stepper.text.value == ""  # where a picture that cannot be drawn says so


def test_an_lnc_report():
    check(wb.check_lnc("trn2", env={"NEURON_LOGICAL_NC_CONFIG": NAME})._repr_html_())


def test_a_probe_report_from_someone_else():
    report = wb.probe("emulator", only="add-overflow")
    texts = dict.fromkeys(("name", "assumption", "emulator", "verdict", "observed"), NAME)
    results = (replace(report["add-overflow"], **texts),)
    check(replace(report, runner=NAME, target=NAME, results=results)._repr_html_())


def test_an_all_reduce():
    ring = type(NAME, (wb.fabric.Ring,), {})(2)
    check(wb.fabric.all_reduce([X, X], ring)._repr_html_())


def test_an_explorer():
    check(wb.plot.explore(lambda choice: choice, choice=[NAME]).text.value)


@pytest.mark.parametrize(
    "name", ["timeline", "cost_by_line", "cost_by_stage", "occupancy", "roofline", "timelines"]
)
def test_pictures_do_not_read_names_as_tex(run, name):
    runs = [run, run] if name == "timelines" else [run]
    assert getattr(wb.plot, name)(*runs)._repr_png_()
