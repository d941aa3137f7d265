import ml_dtypes
import numpy as np
import pytest

from tests.emulator.isa.tiles import clean, filled, integers, into, normal, only, run, tile

import nki.isa as nisa
import nki.language as nl


def test_max8_and_its_places():
    x = integers(0, 12, (4, 5, 4), np.float32)

    def body(x):
        largest, places = tile((4, 8)), tile((4, 8), nl.uint32)
        nisa.max8(largest, x)
        nisa.nc_find_index8(places, x, largest)
        return largest, places

    largest, places = clean(body, x)
    for row, values, found in zip(x.reshape(4, 20), largest, places, strict=True):
        expected = sorted(range(20), key=lambda at, row=row: -row[at])[:8]
        assert (found.tolist(), values.tolist()) == (expected, row[expected].tolist())


@pytest.mark.parametrize(("dtype", "absent"), [(nl.uint16, 0xFFFF), (nl.uint32, 0xFFFFFFFF)])
def test_a_value_that_is_absent(dtype, absent):
    x = np.arange(8, dtype=np.float32)[None]
    got = clean(into(nisa.nc_find_index8, dtype=dtype), x, 2 * x)
    assert got.tolist() == [[0, 2, 4, 6, *[absent] * 4]]


def test_nc_match_replace8_pairs_repeats_in_reverse():
    def body(data, vals):
        places = tile((1, 8), nl.uint32)
        nisa.nc_match_replace8(data, data, vals, -1.0, places)
        return data, places

    data, vals = np.float32([[1, 2, 3, 4, *[8] * 8]]), np.float32([[3, *[8] * 7]])
    replaced, places = clean(body, data, vals)
    assert replaced.tolist() == [[1, 2, -1, 4, *[-1] * 7, 8]]
    assert places.tolist() == [[2, 10, 9, 8, 7, 6, 5, 4]]


@pytest.mark.parametrize("descending", [False, True])
def test_topk_works_down_each_16_partitions(descending):
    lists = np.random.default_rng(0).permutation(128).reshape(2, 64).astype(ml_dtypes.bfloat16)

    def body(src):
        values, places = tile((32, 20), nl.bfloat16), tile((32, 20), nl.uint32)
        nisa.topk(values, places, src, n=42, sorted=descending)
        return values, places

    values, places = run(body, np.vstack([row.reshape(4, 16).T for row in lists])).output
    for group, row in enumerate(lists):
        at = (16 * group + np.arange(20) % 16, np.arange(20) // 16)
        assert values[at].tolist() == sorted(sorted(row[:42].tolist())[-20:], reverse=descending)
        np.testing.assert_array_equal(row[places[at]], values[at])


def test_nonzero_with_count_touches_every_16th_partition():
    def body(x):
        dst = filled((32, 9), 99, nl.int32)
        nisa.nonzero_with_count(dst, x, index_offset=16)
        return dst

    x = integers(0, 2, (32, 8))
    expected = np.full((32, 9), 99)
    for p in (0, 16):
        places = [16 + at for at in range(8) if x[p, at]]
        expected[p] = places + [-1] * (8 - len(places)) + [len(places)]
    np.testing.assert_array_equal(clean(body, x), expected)


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_sequence_bounds(dtype):
    got = clean(into(nisa.sequence_bounds, (1, 2, 8)), np.array([[4, 4, 0, 1, 2, 2, 4, 4]], dtype))
    assert got.tolist() == [[[0, 0, 8, 3, 4, 4, 6, 6], [2, 2, -1, 4, 6, 6, 8, 8]]]


def test_nc_n_gather():
    x, indices = integers(0, 2**31, (4, 3, 5)), integers(0, 15, (4, 7), np.uint32)
    gather = into(nisa.nc_n_gather, (4, 7))
    expected = [row.reshape(-1)[at] for row, at in zip(x, indices, strict=True)]
    np.testing.assert_array_equal(clean(gather, x, indices), expected)
    indices[2, 1] = 15
    only(run(gather, x, indices).findings, "out-of-bounds", "partition 2", "15")


def test_local_gather():
    x, index = normal(32, 40), integers(0, 39, (32, 2), np.uint16)
    got = clean(into(lambda d, x, i: nisa.local_gather(d, x, i, 2, 20), (32, 20, 2)), x, index)
    for p, n in np.ndindex(32, 20):
        start = index[p // 16 * 16 + n % 16, n // 16]
        assert got[p, n].tolist() == x[p, start : start + 2].tolist()


def test_nc_stream_shuffle_acts_within_each_quadrant():
    def body(x):
        nisa.nc_stream_shuffle(x, x, [255, *range(31)])
        return x

    x = normal(64, 3)
    np.testing.assert_array_equal(clean(body, x), x[[0, *range(31), 32, *range(32, 63)]])


def test_a_shuffle_reads_and_writes_only_the_partitions_that_it_names():
    def body(row, mask):
        src, dst = tile((32, 3)), tile((32, 3))
        nisa.tensor_copy(src[:1], row)
        nisa.nc_stream_shuffle(dst, src, mask)
        return dst

    row = normal(1, 3)
    assert (clean(lambda row: body(row, [0] * 32), row) == row).all()
    assert "uninitialized-read" in str(run(lambda row: body(row, [0] * 31 + [255]), row).findings)


def test_a_shuffle_does_not_reach_another_quadrant():
    body = into(lambda dst, row: nisa.nc_stream_shuffle(dst, row, [0] * 32), (64, 3))
    assert "out-of-bounds" in [finding.code for finding in run(body, normal(1, 3)).findings]
