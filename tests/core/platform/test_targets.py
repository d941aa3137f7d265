import runpy
from dataclasses import fields
from pathlib import Path

import pytest

from workbench.core.platform.targets import TARGETS, Target

ROOT = Path(__file__).parents[3]


def test_every_figure_says_how_it_is_known():
    for figure in fields(Target)[2:-1]:
        assert figure.metadata["basis"] in ("documented", "calibrated", "assumed")
        assert figure.metadata["source"]


@pytest.mark.parametrize(("name", "tflops"), [("trn1", 92), ("trn2", 79), ("trn3", 79)])
def test_the_tensor_clock_gives_the_peak_that_aws_states(name, tflops):
    assert round(2 * 128 * 128 * TARGETS[name].tensor_ghz / 1000) == tflops


@pytest.mark.parametrize(("name", "gb_per_s"), [("trn1", 272), ("trn3", 528)])
def test_the_dma_engines_give_the_rate_that_aws_states(name, gb_per_s):
    assert TARGETS[name].dma_gb_per_s == gb_per_s


def test_the_dma_rate_of_trn2_is_our_own_calibration():
    """AWS gives 368 GB/s, but others' streaming kernels were measured at about 400."""
    assert TARGETS["trn2"].dma_gb_per_s == 400


def test_the_table_of_figures_is_current():
    figures = runpy.run_path(str(ROOT / "tools" / "latency_docs.py"))["figures"]()
    assert figures in (ROOT / "docs" / "latency.md").read_text()
