"""Every strategy and option against `np.add.at`."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.operations.segment_sum.oracle import KERNELS, ONE_HOTS, assert_sums, emulated
from workbench.core.platform.capabilities import NKI_VERSIONS
from workbench.reduce import Batched, Blocked, segment_sum

CHIPS = [("trn1", 1), ("inf2", 1), ("trn2", 1), ("trn2", 2), ("trn3", 1), ("trn3", 2)]
FLOATS = [np.float32, np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2]
INTEGERS = [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64]
FLAGS = (True, False)

CONFIGS = [
    *ONE_HOTS,
    *(Batched(count, *flags) for count in (7, 300) for flags in itertools.product(FLAGS, FLAGS)),
    Batched(),
    Blocked(128),
    Blocked(384, 3, 4),
    Blocked(1024, radix=1),
    Blocked(16384, 2),
    "batched",
    "onehot",
    "blocked",
    "auto",
]


def random_values(generator, kind, shape):
    if kind == "count":
        return 1
    if kind == "not finite":
        values = random_values(generator, np.float32, shape)
        values.flat[generator.integers(0, values.size, 4)] = np.inf, -np.inf, np.nan, np.inf
        return values
    if kind in FLOATS:
        return generator.standard_normal(shape).astype(kind)
    if kind is bool:
        return generator.random(shape) < 0.5
    limits = np.iinfo(kind)
    return generator.integers(max(limits.min, -(2**45)), min(limits.max, 2**45), shape, kind, True)


def check(method, kind, shape, size, seed=0, index_type=np.int32, subset=None, **options):
    generator = np.random.default_rng(seed)
    values = random_values(generator, kind, shape)
    indices = generator.integers(0, min(size + 3, np.iinfo(index_type).max), shape[-1], index_type)
    dtype = np.int64 if kind in INTEGERS else None
    output = emulated(values, indices, size, method, subset, dtype, **options)
    assert_sums(output, values, indices, size, subset)


@pytest.mark.parametrize("method", CONFIGS, ids=str)
@settings(max_examples=8)
@given(seed=st.integers(0, 2**32))
def test_any_problem_matches_add_at(method, seed):
    # Drawn from the seed, so that a few examples spread over every axis at once.
    generator = np.random.default_rng([seed, CONFIGS.index(method)])

    def pick(choices):
        return choices[generator.integers(len(choices))]

    target, lnc = pick(CHIPS)
    points = int(generator.integers(1, 60 if method == Batched() else 700))
    size = int(generator.integers(1, pick([4, 40, 300])))
    check(
        method,
        pick([*FLOATS, *INTEGERS, bool, *["count", "not finite", np.float32] * 2]),
        (*pick([(), (), (3,), (2, 2)]), points),
        size,
        seed,
        pick(INTEGERS),
        pick([None, tuple(generator.integers(0, size + 5, 2) + np.array([0, 1]))]),
        shards=pick([1, 1, 2, 3]),
        target=target,
        lnc=lnc,
        nki_version=pick(NKI_VERSIONS),
    )


@pytest.mark.parametrize("method", KERNELS, ids=str)
@pytest.mark.parametrize(("target", "lnc"), CHIPS)
def test_every_kernel_is_clean_on_every_chip_in_the_oldest_nki(method, target, lnc):
    for kind in ("not finite", np.int16):
        check(method, kind, (2, 300), 21, subset=(2, 30), target=target, lnc=lnc, nki_version="0.3")


@pytest.mark.parametrize("kind", [np.float32, ml_dtypes.bfloat16, np.int16, "count", "not finite"])
@pytest.mark.parametrize(
    ("target", "index_type"), [("trn1", np.uint8), ("trn1", np.int64), ("trn3", np.int32)]
)
def test_wide_blocks_share_the_work_between_engines(kind, target, index_type):
    check(Blocked(32768), kind, (2, 70_001), 100, index_type=index_type, target=target)


@pytest.mark.parametrize("method", ["batched", "onehot", "blocked"])
@pytest.mark.parametrize("size", [1, 2, 127, 129, 513, 4097, 65_536])
def test_bins_from_one_to_65536(method, size):
    check(method, np.float32, (257,), size)


@pytest.mark.parametrize("method", KERNELS, ids=str)
@pytest.mark.parametrize("points", [1, 127, 128, 129, 1025])
def test_all_points_in_one_bin(method, points):
    values, indices = np.arange(points, dtype=np.float32), np.full(points, 5)
    assert emulated(values, indices, 7, method).tolist() == [0] * 5 + [values.sum(), 0]


@pytest.mark.parametrize("method", KERNELS, ids=str)
def test_more_rows_than_one_pass_holds(method):
    check(method, np.float32, (601, 130), 5)


def test_more_parts_than_one_tile_of_the_final_sum_holds():
    check(Blocked(128, 70), np.int16, (70_000,), 3)


def test_two_cores_each_read_half_of_the_points():
    values = np.ones(2**15, np.float32)
    run = segment_sum(values, np.zeros(2**15, np.int32), 4, runner="emulator", target="trn2", lnc=2)
    read = [0, 0]
    for instruction in run.trace:
        read[instruction.core] += sum(
            r.nbytes for r in instruction.reads if r.buffer.name == "values"
        )
    assert read == [values.nbytes // 2] * 2


def test_shards_meet_in_one_all_reduce_each():
    run = segment_sum(1, np.arange(1000) % 3, 3, shards=4, runner="emulator")
    assert sorted(i.rank for i in run.trace if i.op == "all_reduce") == [0, 1, 2, 3]
    assert run.output.tolist() == [334, 333, 333]


def test_the_blocked_one_hot_never_reaches_hbm():
    values = np.ones(2**17, np.float32)
    run = segment_sum(values, np.zeros(2**17, np.int32), 64, "blocked", runner="emulator")
    assert run.timeline.hbm_write_bytes < values.nbytes / 4


def test_the_start_of_a_subset_is_not_compiled_in():
    def program(start):
        run = segment_sum(1, np.arange(300), 200, subset=(start, 8), runner="emulator")
        return [(i.op, dict(i.attrs), [r[1:6] for r in i.reads + i.writes]) for i in run.trace]

    assert program(0) == program(17) == program(196) == program(10**12)
