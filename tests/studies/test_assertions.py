import numpy as np
import pytest

import workbench as wb
from tests.small_kernels import double, ramp
from workbench.testing import assert_clean, assert_close

import nki.language as nl


def test_a_run_or_an_array_is_compared_with_the_cards_message():
    run = wb.run(double, ramp())
    assert_close(run, 2 * ramp())
    assert_close((run.output, run.output), [2 * ramp(), 2 * ramp() + 1], atol=1)
    with pytest.raises(AssertionError, match=r"32 of 32 values do not match.*\n.*dma_copy"):
        assert_close(run, 2 * ramp() + 1)
    with pytest.raises(AssertionError, match=r"has shape \(4, 8\)"):
        assert_close(run.output, np.zeros(8))
    with pytest.raises(ValueError, match="rtol must be"):
        assert_close(run, ramp(), rtol=-1)


def test_findings_fail_unless_they_are_allowed():
    assert_clean(wb.run(double, ramp()))
    for faulty in (wb.run(double, ramp(10)), wb.estimate(double, ramp(10))):
        with pytest.raises(AssertionError, match=r"1 finding:\n.*unwritten-output"):
            assert_clean(faulty, allow=["non-finite"])
        assert_clean(faulty, allow="unwritten-output")


def test_a_comment_accepts_a_finding():
    def kernel(x):
        out = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
        nl.store(out, nl.exp(nl.load(x)))  # workbench: allow[non-finite]
        return out

    run = wb.run(kernel, 10 * ramp())
    assert [finding.code for finding in run.findings] == ["non-finite"]
    assert_clean(run)


def test_what_was_never_checked_is_not_clean():
    with pytest.raises(AssertionError, match="not checked"):
        assert_clean(wb.random.bits(4, seed=0, runner="reference"))
    with pytest.raises(TypeError, match="not a ndarray"):
        assert_clean(ramp())
