"""The automatic forms, held against the latency model. The whole grid is a benchmark."""

import contextlib

import numpy as np
import pytest

import workbench as wb
from workbench.reduce import (
    AutoBatched,
    Batched,
    Blocked,
    OneHot,
    Sorted,
    explain,
    segment_sum,
)


def shapes(points, bins, rows=1):
    return wb.Spec((rows, points), "float32"), wb.Spec(points, "int32"), bins


def modelled_ns(*arguments, **options):
    return wb.estimate(segment_sum, *arguments, **options).total_ns


def test_a_million_points_into_64_bins_take_under_half_a_millisecond():
    arguments = shapes(2**20, 64)
    assert explain(*arguments).read_floor_ns < modelled_ns(*arguments, target="trn1") < 500_000


@pytest.mark.parametrize(
    ("points", "bins", "rows", "target", "lnc"),
    [
        (2**10, 2, 1, "trn1", 1),
        (2**10, 4096, 16, "trn1", 1),
        (2**12, 512, 4, "trn2", 2),
        (2**13, 64, 16, "trn3", 1),
        (2**15, 16, 1, "trn1", 1),
    ],
)
def test_auto_is_within_15_percent_of_the_best_config(points, bins, rows, target, lnc):
    arguments, chip = shapes(points, bins, rows), {"target": target, "lnc": lnc}
    rivals = [OneHot("matmul"), OneHot("multiply"), Batched(256, contiguous=True)]
    radixes = [2**k for k in range(9) if 2**k <= bins <= 2**k * 256]
    rivals += [Blocked(points // split, radix=radix) for split in (1, 4) for radix in radixes]
    times = []
    for rival in rivals:
        with contextlib.suppress(ValueError):
            times.append(modelled_ns(*arguments, rival, **chip))
    assert len(times) > 4
    assert modelled_ns(*arguments, **chip) <= 1.15 * min(times)


@pytest.mark.parametrize(
    ("name", "kind"), [("batched", Batched), ("onehot", OneHot), ("blocked", Blocked)]
)
def test_an_automatic_form_runs_the_config_that_it_explains(name, kind):
    arguments = shapes(5000, 40, 2)
    choice = explain(*arguments, name)
    assert isinstance(choice.config, kind)
    assert modelled_ns(*arguments, name) == modelled_ns(*arguments, choice.config)
    assert choice.rough_ns == pytest.approx(modelled_ns(*arguments, name), rel=0.25)


@pytest.mark.parametrize("points", [1, 99, 100, 1000, 2**20])
def test_a_batch_count_is_a_power_of_two_that_keeps_the_minimum_size(points):
    batches = explain(*shapes(points, 8), AutoBatched(min_batch_size=50)).config.num_batches
    if points < 100:
        assert batches is None
    else:
        assert batches.bit_count() == 1
        assert 1 < batches <= points / 50


def test_one_batch_is_unbatched():
    assert modelled_ns(*shapes(50, 8), Batched(1)) == modelled_ns(*shapes(50, 8), Batched(None))


def test_the_reason_names_the_problem_and_the_rivals():
    reason = repr(explain(*shapes(2**20, 64), target="trn2"))
    for fact in (
        "1,048,576 points",
        "64 bins",
        "trn2",
        "two digits",
        "OneHot(",
        "Batched(",
        "modelled",
    ):
        assert fact in reason


def test_an_estimate_takes_a_spec_as_finite_and_an_array_as_it_is():
    values, indices = np.ones((1, 4096), np.float32), np.zeros(4096, np.int32)
    finite = segment_sum(values, indices, 64, runner="emulator").timeline.total_ns
    assert modelled_ns(*shapes(4096, 64)) == modelled_ns(values, indices, 64) == finite
    values[0, 0] = np.inf
    guarded = segment_sum(values, indices, 64, runner="emulator").timeline.total_ns
    assert modelled_ns(values, indices, 64) == guarded > finite
    assert "inf or NaN" in explain(values, indices, 64).reason


def test_an_estimate_of_shards_equals_their_run():
    indices = np.zeros(4096, np.int32)
    run = segment_sum(1, indices, 64, shards=4, runner="emulator")
    assert modelled_ns(1, indices, 64, shards=4) == pytest.approx(run.timeline.total_ns)


def test_auto_counts_the_sorting_of_later_groups():
    arguments = wb.Spec((8192, 128), "float32"), wb.Spec(8192, "int32"), 2**17
    chip = {"axis": 0, "target": "trn1"}
    best = min(modelled_ns(*arguments, Sorted(size), **chip) for size in (1024, 4096, 8192))
    assert modelled_ns(*arguments, **chip) <= 1.15 * best
