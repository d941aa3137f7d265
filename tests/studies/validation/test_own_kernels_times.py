"""Guards the latency model. Our kernels were written after their times were seen, so they are no
measure of its accuracy.
"""

import json

import pytest

from tests.studies.validation.cases import INSTRUCTIONS, KERNELS, STAMP, modelled_ns
from workbench.core.platform.targets import TARGETS
from workbench.validation import Report, Row


def row_of(case):
    ns = modelled_ns(case)
    return Row(case.name, case.family, case.target, case.measured_ns, ns, case.role, case.source)


def test_whole_kernels_take_about_their_published_times():
    report = Report(tuple(map(row_of, KERNELS)))
    assert report.median_error <= 0.06
    assert report.worst_factor <= 1.4
    assert report.misordered == []
    assert max(row.factor for row in report.kernels if row.role == "calibration") <= 1.1


@pytest.mark.parametrize("case", INSTRUCTIONS, ids=lambda case: case.name)
def test_an_instruction_takes_about_its_published_time(case):
    assert row_of(case).factor < (1.03 if case.role == "calibration" else 1.25)


def test_extrapolation_agrees_with_a_whole_run():
    (case,) = (case for case in KERNELS if case.name == "Mamba v3, 4096 channels, length 512")
    assert row_of(case).modelled_ns == pytest.approx(case.model(case.target, *case.turns), rel=0.01)


def test_the_stored_validation_is_of_this_model():
    cure = "the model has changed: run python -m tools.latency_docs --outside FOLDER"
    stamp = json.loads(STAMP.read_text())
    figures = {name: [getattr(t, name) for t in TARGETS.values()] for name in stamp["figures"]}
    assert figures == stamp["figures"], cure
    times = {case.name: modelled_ns(case) for case in (*KERNELS, *INSTRUCTIONS)}
    assert times == pytest.approx(stamp["times"], rel=0.002, abs=1), cure
