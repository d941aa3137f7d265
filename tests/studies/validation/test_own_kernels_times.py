"""Guards the latency model. Our kernels were written after their times were seen, so they are no
measure of its accuracy.
"""

from functools import partial

import pytest

from tests.studies.validation.cases import INSTRUCTIONS, KERNELS
from workbench.validation import Report, Row


def extrapolated(model, turns, sample):
    """Each long loop from two lengths, so that the launch and the pipeline's filling count once."""
    if not turns:
        return model()

    def with_outer(count):
        return extrapolated(partial(model, count), turns[1:], sample)

    if turns[0] <= 3 * sample:
        return with_outer(turns[0])
    first_ns = with_outer(sample)
    return first_ns + (with_outer(2 * sample) - first_ns) * (turns[0] - sample) / sample


def row_of(case):
    ns = extrapolated(partial(case.model, case.target), case.turns, case.sample_turns)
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
