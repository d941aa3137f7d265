import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.emulator.frontends.nki.launching import clean, codes, counting, fatal, on_hbm, randoms

import nki.isa as nisa
import nki.language as nl

TABLE = counting(300, 8)
SKIP = nisa.oob_mode.skip


def column(*indices, dtype=np.int32):
    return np.array(indices, dtype)[:, None]


def gather(table, indices, **options):
    tile = nl.full((indices.shape[0], indices.shape[1] * 8), -1.0, nl.float32)
    nisa.dma_copy(tile, table.vector_select(0, nl.load(indices)), **options)
    return tile


def scatter(table, indices, values, add=False, **options):
    rows = table.ap([[8, indices.shape[0]], [1, 8]], vector_offset=nl.load(indices))
    if add:
        nisa.dma_compute(rows, [rows, nl.load(values)], nl.add, **options)
    else:
        nisa.dma_copy(rows, nl.load(values), **options)
    return table


def test_a_copy_converts_and_reshapes():
    def body(x):
        tile = nl.ndarray((8, 3), nl.bfloat16)
        nisa.dma_copy(tile, x)
        return tile

    x = randoms(24)
    assert_array_equal(clean(on_hbm(body, x)), x.astype(ml_dtypes.bfloat16).reshape(8, 3))


def test_gather():
    assert_array_equal(clean(on_hbm(gather, TABLE, column(7, 299, 7))), TABLE[[7, 299, 7]])


def test_a_gather_reads_index_columns_in_turn_from_nki_0_7():
    indices = np.random.default_rng(0).integers(0, 300, (128, 2), np.uint32)
    assert_array_equal(clean(on_hbm(gather, TABLE, indices)), TABLE[indices.T].reshape(128, 16))
    assert "needs NKI 0.7" in on_hbm(gather, TABLE, indices, nki_version="0.6").findings[0].message


@pytest.mark.parametrize("bad", [2**31 - 1, 300, -1])
def test_an_index_out_of_bounds_is_named_or_skipped(bad):
    finding = fatal(on_hbm, gather, TABLE, column(3, bad))
    assert finding.code == "out-of-bounds"
    assert f"partition 1 is {bad}, outside 0 to 299" in finding.message
    run = on_hbm(lambda *xs: gather(*xs, oob_mode=SKIP), TABLE, column(3, bad))
    assert_array_equal(clean(run), [TABLE[3], [-1] * 8])


@pytest.mark.parametrize("add", [False, True])
def test_scatter_drops_what_it_skips(add):
    values, expected = randoms(3, 8), TABLE.copy()
    expected[[9, 2]] = values[[0, 2]] + add * TABLE[[9, 2]]
    run = on_hbm(
        lambda *xs: scatter(*xs, add, oob_mode=SKIP), TABLE.copy(), column(9, 300, 2), values
    )
    assert_array_equal(clean(run), expected)


@pytest.mark.parametrize("add", [False, True])
def test_a_repeated_index_is_reported(add):
    run = on_hbm(scatter, TABLE.copy(), column(0, 0, 1), randoms(3, 8), add)
    assert codes(run) == ["duplicate-index"]
    assert "index 0 is in partitions 0 and 1" in run.findings[0].message
    clean(on_hbm(scatter, TABLE.copy(), column(0, 2, 1), randoms(3, 8), add))


def test_equal_rows_may_share_an_index():
    clean(on_hbm(scatter, TABLE.copy(), column(0, 0, 1), np.ones((3, 8), np.float32)))


def test_gather_add():
    def body(table, indices):
        tile = nl.ones((2, 8), nl.float32)
        nisa.dma_compute(tile, [tile, table.vector_select(0, nl.load(indices))], nl.add)
        return tile

    assert_array_equal(clean(on_hbm(body, TABLE, column(5, 5))), TABLE[[5, 5]] + 1)


def total(*sources):
    tile = nl.ndarray(sources[0].shape, sources[0].dtype)
    nisa.dma_compute(tile, list(sources), nl.add)
    return tile


def test_dma_compute_sums_in_float32():
    a, b, c = (randoms(4, 8, seed=seed) for seed in range(3))
    assert_array_equal(clean(on_hbm(total, a, b, c)), a + b + c)
    run = on_hbm(total, column(2**24), column(1))
    assert (codes(run), run.output.item()) == (["inexact-integer"], 2**24)


def transposed(x, shape, **options):
    tile = nl.ndarray(shape, x.dtype)
    nisa.dma_transpose(tile, x, **options)
    return tile


@pytest.mark.parametrize("order", [(1, 0), (2, 1, 0), (3, 1, 2, 0)])
def test_dma_transpose(order):
    x = counting(*(8, 2, 3, 4)[: len(order)])
    expected = x.transpose(order)
    assert_array_equal(clean(on_hbm(transposed, x, expected.shape)), expected)


def test_a_gathering_transpose_keeps_what_it_skips():
    def body(table, indices):
        tile = nl.full((8, 16), -1.0, nl.float16)
        nisa.dma_transpose(tile, table.vector_select(0, nl.load(indices)), oob_mode=SKIP)
        return tile

    table, indices = TABLE.astype(np.float16), column(*range(30, 0, -2), 999, dtype=np.uint32)
    expected = np.vstack([table[30:0:-2], [-1] * 8]).T
    assert_array_equal(clean(on_hbm(body, table, indices)), expected)
    assert codes(on_hbm(body, table, indices, target="trn1")) == ["invalid-operand"]


def loaded(x, dtype=nl.float32, buffer=nl.sbuf, **options):
    nisa.dma_copy(nl.ndarray(x.shape, dtype, buffer), x, **options)
    return x


HWDGE = nisa.dge_mode.hwdge


@pytest.mark.parametrize(
    ("body", "target", "words"),
    [
        (lambda x: loaded(x, buffer=nl.psum), "trn2", "psum"),
        (lambda x: loaded(x, dge_mode=HWDGE), "trn1", "trn2 and later"),
        (lambda x: loaded(x, nl.float16, dge_mode=HWDGE), "trn2", "cannot convert"),
        (lambda x: loaded(x, engine=nisa.engine.scalar), "trn2", "only with dge_mode"),
        (lambda x: loaded(x, priority=1), "trn2", "exists on trn3"),
        (lambda x: loaded(x, priority=4), "trn3", "0, 1, 2 or 3"),
        (lambda x: gather(x, nl.shared_constant(column(0)), dge_mode=HWDGE), "trn2", "swdge"),
        (lambda x: transposed(x, (8, 4), dge_mode=HWDGE), "trn2", "2-byte"),
        (lambda x: transposed(x, (8, 1, 4)), "trn2", "transposes to (8, 4)"),
        (lambda x: transposed(x, (8, 4), oob_mode=SKIP), "trn2", "only for indirect"),
        (lambda x: total(*[x] * 17), "trn2", "at most 16"),
    ],
)
def test_a_broken_rule_is_an_error_that_the_run_survives(body, target, words):
    (finding,) = on_hbm(body, TABLE[:4], target=target).findings
    assert finding.severity == "error"
    assert words in finding.message


def test_options_that_suit_the_target_pass():
    clean(
        on_hbm(lambda x: loaded(x, dge_mode=HWDGE, engine=nisa.engine.sync, priority=0), TABLE[:4])
    )


def test_unequal_sizes_stop_the_kernel():
    assert "as many elements" in fatal(on_hbm, lambda x: nisa.dma_copy(x[0], x[:2]), TABLE).message
