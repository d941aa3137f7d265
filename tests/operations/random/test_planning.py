"""The generators under the latency model, which is deterministic."""

from pathlib import Path

import pytest

import workbench as wb
from workbench.operations.random.planning import GENERATOR_METHODS

N = 4_194_304


def modelled_ns(n=N, **options):
    return wb.estimate(wb.random.normal, n, **options).total_ns


@pytest.mark.parametrize("generator", GENERATOR_METHODS)
@pytest.mark.parametrize(("target", "lnc"), [("trn1", 1), ("trn2", 2), ("trn3", 2)])
def test_the_defaults_are_the_models_best(generator, target, lnc):
    launch = {"n": lnc * N // 4, "generator": generator, "target": target, "lnc": lnc}
    rivals = [modelled_ns(method=method, **launch) for method in GENERATOR_METHODS[generator]]
    rivals.append(modelled_ns(tile_width=1024, **launch))
    assert modelled_ns(**launch) <= 1.02 * min(rivals)


def test_philox_is_within_its_goals_and_ahead_of_threefry():
    timeline = wb.estimate(wb.random.normal, N, target="trn2", lnc=2)
    assert timeline.total_ns <= 0.55e6
    assert modelled_ns(rounds=7, target="trn2", lnc=2) <= 0.42e6
    assert timeline.range_ns[1] <= 1.1e6
    assert timeline.total_ns < modelled_ns(generator="threefry", target="trn2", lnc=2)
    assert modelled_ns(target="trn1") <= 1.3e6


ROWS = [
    {"rounds": 7},
    *({"generator": g, "method": m} for g, methods in GENERATOR_METHODS.items() for m in methods),
]


@pytest.mark.parametrize("options", ROWS, ids=lambda row: "-".join(map(str, row.values())))
def test_the_manual_gives_each_methods_times(options):
    chips = [("trn1", 1), ("trn2", 2), ("trn3", 2)]
    times = [modelled_ns(target=target, lnc=lnc, **options) / 1e6 for target, lnc in chips]
    manual = (Path(__file__).parents[3] / "docs/random.md").read_text()
    assert " | ".join(f"{ms:.2f}" for ms in times) in manual
