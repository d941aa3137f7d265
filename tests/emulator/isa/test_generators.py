import numpy as np
import pytest
from scipy import stats

from tests.emulator.isa.tiles import clean, integers, into, normal, tile

import nki.isa as nisa
import nki.language as nl


@pytest.mark.parametrize("engine", [nisa.vector_engine, nisa.gpsimd_engine])
def test_rng_gives_the_same_uniform_bits_on_every_run(engine):
    draw = into(lambda dst: nisa.rng(dst, engine), (128, 256), nl.uint32)
    words = clean(draw)
    assert stats.chisquare(np.bincount(words.view(np.uint8).reshape(-1))).pvalue > 0.001
    assert np.abs(np.corrcoef(words) - np.eye(128)).max() < 0.35
    np.testing.assert_array_equal(clean(draw), words)


def test_a_seed_decides_the_stream_and_narrow_dtypes_take_the_low_bits():
    def body(seed):
        wide, later, narrow = (tile((4, 8), dtype) for dtype in (nl.uint32, nl.uint32, nl.uint8))
        nisa.set_rng_seed(seed)
        nisa.rng(wide)
        nisa.rng(later)
        nisa.set_rng_seed(seed)
        nisa.rng(narrow)
        return wide, later, narrow

    wide, later, narrow = clean(body, np.int32([[1]]), target="trn1")
    np.testing.assert_array_equal(narrow, wide % 256)
    assert (wide != later).all()
    assert (wide != clean(body, np.int32([[2]]))[0]).all()


@pytest.mark.parametrize(("engine", "words"), [(nisa.gpsimd_engine, 6), (nisa.vector_engine, 24)])
def test_a_saved_state_resumes_each_lane(engine, words):
    def body(seeds):
        first, second, again = (tile((4, 8), nl.uint32) for _ in range(3))
        nisa.rand_set_state(seeds, engine)
        nisa.rng(first, engine)
        nisa.rand_get_state(seeds, engine)
        nisa.rng(second, engine)
        nisa.rand_set_state(seeds, engine)
        nisa.rng(again, engine)
        return first, second, again

    first, second, again = clean(body, integers(0, 2**32, (3, words), np.uint32)[[0, 1, 2, 0]])
    np.testing.assert_array_equal(second, again)
    np.testing.assert_array_equal(first[0], first[3])
    assert (first != second).all() and (first[0] != first[1]).all()


def test_rand2_is_uniform_between_its_bounds():
    high = np.float32([[1], [7]])
    values = clean(into(lambda dst, high: nisa.rand2(dst, -1.0, high), (2, 4000)), high)
    assert stats.kstest(((values + 1) / (high + 1)).reshape(-1), "uniform").pvalue > 0.001


def test_dropout_zeroes_at_each_partitions_rate_and_does_not_rescale():
    x = normal(3, 4000)
    got = clean(into(nisa.dropout), x, np.float32([[0], [0.25], [1]]))
    assert ((got == 0) | (got == x)).all()
    dropped = (got == 0).sum(axis=1)
    assert (dropped[0], dropped[2]) == (0, 4000)
    assert stats.binomtest(dropped[1], 4000, 0.25).pvalue > 0.001
