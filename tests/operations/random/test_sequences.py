import numpy as np
import pytest
from scipy.stats import qmc

import workbench as wb
from workbench.core.platform.capabilities import NKI_VERSIONS

SEQUENCES = {"sobol": qmc.Sobol, "halton": qmc.Halton}
NAMES = pytest.mark.parametrize("name", SEQUENCES)
CHIPS = [("trn1", 1), ("trn2", 2), ("trn3", 2)]


def points(name, *arguments, **options):
    run = getattr(wb.random, name)(*arguments, **options)
    assert (run.findings, run.output.dtype) == ([], np.float32)
    return run.output


@NAMES
@pytest.mark.parametrize("runner", ["emulator", "reference"])
@pytest.mark.parametrize(("n", "d", "offset"), [(1, 1, 0), (128, 1030, 0), (700, 3, 123_457)])
@pytest.mark.filterwarnings("ignore:The balance")
def test_unscrambled_points_are_scipys(name, runner, n, d, offset):
    expected = SEQUENCES[name](d, scramble=False).random(offset + n)[offset:]
    got = points(name, n, d, offset=offset, runner=runner)
    np.testing.assert_allclose(got, expected, rtol=0 if name == "sobol" else 3e-7)


@NAMES
@pytest.mark.parametrize("at", range(len(NKI_VERSIONS)), ids=NKI_VERSIONS)
def test_scrambled_points_depend_only_on_their_place(name, at):
    (target, lnc), last = CHIPS[at % 3], 2**30 if name == "sobol" else 2**23
    launch = {"target": target, "lnc": lnc, "nki_version": NKI_VERSIONS[at]}
    got = points(name, 300, 5, seed=9, offset=last - 300, **launch)
    whole = points(name, 400, 7, seed=9, offset=last - 400, runner="reference")
    np.testing.assert_allclose(got, whole[100:, :5], rtol=0 if name == "sobol" else 5e-7)


def test_scrambling_keeps_one_point_in_each_box():
    x, y = points("sobol", 1024, 2, seed=1).T.astype(float)
    for across in 2 ** np.arange(11):
        assert len({*zip(x * across // 1, y * (1024 // across) // 1, strict=True)}) == 1024
    x, y = points("halton", 8 * 27, 2, seed=1).T.astype(float)
    assert len({*zip(x * 8 // 1, y * 27 // 1, strict=True)}) == 8 * 27


def test_owens_scrambling_gains_half_an_order_on_a_smooth_integrand():
    def error(n):
        means = [
            points("sobol", n, 2, seed=seed, runner="reference").prod(1, dtype=float).mean()
            for seed in range(40)
        ]
        return np.sqrt(np.mean((np.array(means) - 1 / 4) ** 2))

    assert error(4096) < error(64) / 64**1.25


@NAMES
def test_a_point_is_uniform_over_seeds_and_dimensions(name):
    first = points(name, 1, 4000, seed=5, offset=3, runner="reference")
    assert wb.random.assess(first, "uniform").ok


@pytest.mark.parametrize(
    ("change", "named"),
    [({"d": 0}, "d"), ({"d": 30_000}, "d"), ({"offset": 2**23}, "n"), ({"seed": -1}, "seed")],
)
def test_a_bad_argument_is_named(change, named):
    with pytest.raises(ValueError, match=f"^{named} must"):
        wb.random.halton(**{"n": 4, "d": 2, **change})
