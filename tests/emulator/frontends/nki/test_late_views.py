"""Patterns whose strides and counts are scalars, and patterns of several rows of partitions."""

import linecache

import ml_dtypes
import numpy as np
import pytest

import workbench as wb
from tests.emulator.frontends.nki.launching import clean, counting, fatal, on_tiles, output

import nki.isa as nisa
import nki.language as nl

ROWS = counting(4, 8)
TILE = np.random.default_rng(0).normal(size=(128, 64)).astype(ml_dtypes.bfloat16)
HWDGE = nisa.dge_mode.hwdge


def number(value, dtype=np.int32):
    return np.array([[value]], dtype)


def rules(run):
    return [finding.rule for finding in run.findings]


def windowed(use):
    """`use` gets the first n columns of a zeroed tile, and of the input's."""

    def kernel(x, n):
        window = [[8, 4], [1, nisa.scalar_load(nl.load(n))]]
        result = nl.zeros(x.shape, x.dtype)
        use(result.ap(window), nl.load(x).ap(window))
        return output(result)

    return kernel


def doubled(dst, src):
    nisa.tensor_tensor(dst, src, src, nl.add)


def first_columns(values, n):
    return np.where(np.arange(8) < n, values, 0)


@pytest.mark.parametrize("n", [1, 3, 8])
def test_a_count_comes_from_the_data(n):
    run = wb.run(windowed(doubled), ROWS, number(n))
    assert (clean(run) == first_columns(2 * ROWS, n)).all()
    estimate = wb.estimate(windowed(doubled), wb.Spec((4, 8), "float32"), number(n))
    assert estimate.findings == [] and estimate.total_ns == run.timeline.total_ns


def test_an_estimate_needs_the_count():
    specs = wb.Spec((4, 8), "float32"), wb.Spec((1, 1), "int32")
    assert "depends on a tensor's data" in fatal(wb.estimate, windowed(doubled), *specs).message


def test_a_stride_and_a_count_change_with_each_iteration():
    def kernel(x):
        total = nl.zeros((4, 8), x.dtype)

        def body(i):
            part = nl.zeros((4, 8), x.dtype)
            nisa.dma_copy(
                part.ap([[8, 4], [1, i + 1]]), x.ap([[8, 4], [3 - i, i + 1]], offset=1), name="part"
            )
            nisa.tensor_tensor(total, total, part, nl.add)

        nl.fori_loop(0, 4, body)
        return output(total)

    want = np.zeros_like(ROWS)
    for i in range(4):
        want[:, : i + 1] += ROWS[:, 1 + (3 - i) * np.arange(i + 1)]
    run = wb.run(kernel, ROWS)
    assert (clean(run) == want).all()
    assert wb.estimate(kernel, wb.Spec((4, 8), "float32")).total_ns == run.timeline.total_ns


def test_a_register_is_read_when_the_instruction_runs():
    def kernel(x):
        n, result = nisa.register_alloc(1), nl.zeros(x.shape, x.dtype)
        ends = result.ap([[8, 4], [1, n]]), x.ap([[8, 4], [1, n]])
        nisa.register_move(n, 5)
        nisa.dma_copy(*ends)
        return output(result)

    for version in ("0.7", "0.8"):
        assert (clean(wb.run(kernel, ROWS, nki_version=version)) == first_columns(ROWS, 5)).all()
    assert "later-nki" in rules(wb.run(kernel, ROWS, nki_version="0.6"))


def test_such_a_view_has_a_shape_but_no_size_and_takes_no_index():
    def kernel(x, n):
        count, result = nisa.scalar_load(nl.load(n)), nl.zeros((1, 8), x.dtype)
        row = x.ap([[8, 1], [1, count]], scalar_offset=count)
        assert row.shape[1] is count and (row.size, row.strides) == (None, (8, 1))
        assert nl.is_hbm(row.buffer)
        nisa.dma_copy(result.ap([[8, 1], [1, count]]), row)
        return output(result)

    run = wb.run(kernel, ROWS, number(2))
    assert rules(run) == ["indexed-run-time-pattern"]
    assert (run.output == first_columns(ROWS[2], 2)).all()


def test_a_function_of_the_language_takes_a_run_time_stride():
    def kernel(x, step):
        return output(nl.load(x.ap([[8, 4], [nisa.scalar_load(nl.load(step)), 3]])))

    assert (clean(wb.run(kernel, ROWS, number(2))) == ROWS[:, 0:6:2]).all()


def test_each_iteration_is_checked():
    def copying(count):
        def kernel(x):
            tile = nl.zeros((4, 8), x.dtype)

            def body(i):
                nisa.dma_copy(tile.ap([[8, 4], [1, i]]), x.ap([[8, 4], [1, count(i)]]))

            nl.fori_loop(7, 10, body)
            return output(tile)

        return kernel

    assert "elements 0 to 8" in fatal(wb.run, copying(lambda i: i), ROWS).message
    assert "src has shape (4, 7)" in fatal(wb.run, copying(lambda i: 7), ROWS).message


def test_only_the_elements_that_were_counted_are_written():
    def kernel(x, n):
        window, tile = [[8, 4], [1, nisa.scalar_load(nl.load(n))]], nl.ndarray(x.shape, x.dtype)
        nisa.dma_copy(tile.ap(window), x.ap(window))
        return output(tile)

    assert rules(wb.run(kernel, ROWS, number(7))) == ["unwritten-read"]
    clean(wb.run(kernel, ROWS, number(8)))


def test_counts_that_are_no_sizes():
    run = wb.run(windowed(doubled), ROWS, number(0))
    assert rules(run) == ["undocumented-result"] and not run.output.any()
    assert "at least 1" in fatal(wb.run, windowed(doubled), ROWS, number(-1)).message
    assert set(rules(wb.run(windowed(doubled), ROWS, number(2, np.int64)))) == {"misused-scalar"}


def test_a_scalar_in_a_pattern_needs_0_8():
    assert set(rules(wb.run(windowed(doubled), ROWS, number(2), nki_version="0.7"))) == {
        "later-nki"
    }


def test_a_side_that_is_not_taken_needs_no_count():
    def kernel(x, n):
        count, result = nisa.scalar_load(nl.load(n)), nl.zeros(x.shape, x.dtype)
        window = [[8, 4], [1, count]]
        nl.if_else(count > 0, lambda: nisa.dma_copy(result.ap(window), x.ap(window)))
        return output(result)

    assert rules(wb.run(kernel, ROWS, number(0))) == ["body-not-run"]
    assert (clean(wb.run(kernel, ROWS, number(2))) == first_columns(ROWS, 2)).all()


@pytest.mark.parametrize("use", [lambda view: view[:, :1], lambda view: view.reshape((4, 2))])
def test_such_a_view_cannot_be_viewed_again(use):
    kernel = windowed(lambda dst, src: use(src))
    assert fatal(wb.run, kernel, ROWS, number(2)).code == "not-emulated"


@pytest.mark.parametrize(
    ("sources", "scales", "codes"),
    [(1, None, []), (2, None, ["NCC_EBIR009"]), (1, [0.5], ["NCC_EBIR029", "invalid-operand"])],
)
def test_a_dma_sum_with_a_run_time_pattern_has_one_plain_source(sources, scales, codes):
    kernel = windowed(lambda dst, src: nisa.dma_compute(dst, [src] * sources, nl.add, scales))
    run = wb.run(kernel, ROWS, number(3))
    assert sorted(finding.code for finding in run.findings) == codes
    assert (run.output == first_columns(ROWS * sources * (scales or [1])[0], 3)).all()


def test_a_diagnosis_replays_run_time_patterns():
    def kernel(x, n):
        window, result = [[8, 4], [1, nisa.scalar_load(nl.load(n))]], nl.zeros(x.shape, x.dtype)
        nisa.dma_copy(result.ap(window), x.ap(window))
        nisa.tensor_scalar(result, result, nl.multiply, 2.0)
        return output(result)

    found = wb.diagnose(kernel, ROWS, number(3), reference=lambda x, n: first_columns(3 * x, n))
    assert "tensor_scalar" in linecache.getline(__file__, found.line)


def in_blocks(rows, blocks, step, offset=0, axes=(0, 1), **options):
    def body(tile):
        dst = nl.ndarray((64, blocks, rows), tile.dtype)
        src = tile.ap([[64, rows], [64 * step, blocks], [1, 64]], offset, partition_axes=axes)
        nisa.dma_transpose(dst, src, **{"dge_mode": HWDGE} | options)
        return dst

    return body


@pytest.mark.parametrize(("blocks", "step", "first"), [(8, 16, 0), (3, 32, 16)])
def test_a_transpose_takes_blocks_of_partitions(blocks, step, first):
    taken = (first + step * np.arange(blocks)[:, None] + np.arange(16)).ravel()
    run = on_tiles(in_blocks(16, blocks, step, 64 * first), TILE, target="trn2")
    assert (clean(run).reshape(64, -1) == TILE[taken].T).all()
    assert [i.op for i in run.trace].count("dma_transpose") == 1 and run.timeline.total_ns > 0


def test_blocks_are_read_where_their_tile_lies_and_nowhere_else():
    def kernel(x, step):
        tile = nl.ndarray(x.shape, x.dtype, address=(0, 256))
        for start in (0, 64):
            nisa.dma_copy(tile[start : start + 16], x[start : start + 16])
        return output(in_blocks(16, 2, step)(tile))

    got = clean(wb.run(kernel, TILE, 64, target="trn2"))
    assert (got.reshape(64, -1) == TILE[np.r_[:16, 64:80]].T).all()
    assert rules(wb.run(kernel, TILE, 32, target="trn2")) == ["unwritten-read"]


def test_what_a_transpose_of_blocks_refuses():
    for body in (in_blocks(16, 8, 16, dge_mode=nisa.dge_mode.unknown), in_blocks(1, 16, 8)):
        assert "dma-transpose-form" in rules(on_tiles(body, TILE))
    assert rules(on_tiles(in_blocks(16, 8, 16), TILE, nki_version="0.7")) == ["later-nki"]
    assert fatal(on_tiles, in_blocks(16, 5, 32), TILE).code == "out-of-bounds"
    assert "1 to 128 partitions" in fatal(on_tiles, in_blocks(16, 10**9, 0), TILE).message
    assert fatal(on_tiles, in_blocks(16, 8, 16, axes=2), TILE).code == "not-emulated"


def test_blocks_are_whole_partitions_and_only_for_a_transpose():
    def viewed(stride):
        pattern = [[64, 16], [stride, 2], [1, 8]]
        return lambda tile: nl.copy(tile.ap(pattern, partition_axes=(0, 1)))

    assert "a multiple of 64" in fatal(on_tiles, viewed(8), TILE).message
    assert "only for dma_transpose" in fatal(on_tiles, viewed(1024), TILE).message
