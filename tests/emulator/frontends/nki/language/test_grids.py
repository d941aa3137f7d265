import pytest
from numpy.testing import assert_array_equal

import workbench as wb
from tests.emulator.frontends.nki.launching import clean, codes, counting, fatal, on_hbm

import nki.isa as nisa
import nki.language as nl

X = counting(10, 14)


def test_tiles_cover_a_tensor_with_remainders():
    def kernel(x):
        result = nl.empty_like(x)
        sources, targets = nl.tiles(x, tile_shape=(4, 6)), nl.tiles(result, tile_shape=(4, 6))
        assert isinstance(sources, nl.NkiTileGrid) and isinstance(sources, nl.NkiGrid)
        assert (sources.shape, sources.index_step_elements) == ((3, 3), (4, 6))
        assert sources[-1, -1].element_shape == (2, 2)
        assert sources[:, -1].is_remainder and not sources[0, 1].is_remainder
        for i in range(3):
            for j in range(3):
                nl.store(targets[i][j].data, nl.negative(nl.load(sources[i, j].data)))
        return result

    assert_array_equal(clean(wb.run(kernel, X)), -X)
    assert "wont-compile" in codes(wb.run(kernel, X, nki_version="0.6"))


def test_a_leading_dimension_is_indexed_by_slab():
    x = counting(3, 4, 6)
    assert_array_equal(
        clean(on_hbm(lambda t: nl.tiles(t, tile_shape=(2, 3))[2, 1, 0].data, x)), x[2, 2:, :3]
    )


def test_a_block_moves_at_once_and_is_used_by_tile():
    def body(x):
        block = nl.blocks(x, tile_shape=(2, 3), block_shape=(2, 2))[1, 1]
        assert isinstance(block, nl.NkiBlockGrid) and block.block_shape == (2, 2)
        staged = nl.empty_like(block, buffer=nl.sbuf)
        nisa.dma_copy(staged.data, block.data)
        return nl.tiles(staged)[1, 0].data

    assert_array_equal(clean(on_hbm(body, X)), X[6:8, 6:9])


def test_allocated_grids():
    def body(x):
        tiles = nl.alloc_tiles(
            tile_shape=(5, 7), element_shape=(10, 14), buffer=nl.sbuf, dtype=nl.float32
        )
        blocks = nl.alloc_blocks((5, 7), (2, 1), (10, 14), nl.hbm, nl.float32)
        nisa.dma_copy(tiles.data, nl.tiles(x, tile_shape=(5, 7)).data)
        nisa.dma_copy(blocks.data, tiles.data)
        return nl.tiles(blocks[0, 1])[1].data

    assert_array_equal(clean(on_hbm(body, X)), X[5:, 7:])


def test_misused_grids():
    with pytest.raises(TypeError, match="tile_shape"):
        wb.run(nl.tiles, X)
    with pytest.raises(ValueError, match="positive"):
        wb.run(nl.tiles, X, tile_shape=(4, 0))
    assert fatal(wb.run, lambda x: nl.tiles(x, tile_shape=(4, 6))[3], X).code == "out-of-bounds"
    assert (
        fatal(wb.run, lambda x: nl.tiles(x, tile_shape=(4, 6))[::-1], X).code == "invalid-operand"
    )
    assert "last row" in fatal(wb.run, lambda x: nl.tiles(x, tile_shape=(4, 6)).data, X).message


def test_whole_tiles_are_dimensions_of_their_own():
    def kernel(x):
        grid = nl.tiles(x, tile_shape=(5, 7))
        shapes = [view.data.shape for view in (grid, grid[0], grid[:, 1], grid[1, 1])]
        assert shapes == [(5, 2, 2, 7), (5, 2, 7), (5, 2, 7), (5, 7)]
        assert nl.tiles(x, tile_shape=(5, 4))[0].data.shape == (5, 14)
        assert nl.tiles(x, tile_shape=(5, 2))[:, 1::3].index_step_elements == (5, 6)

    wb.run(kernel, X)


def test_a_row_of_tiles_is_transposed_in_one_transfer():
    def kernel(x):
        result = nl.ndarray(x.shape[::-1], x.dtype, nl.shared_hbm)
        for i in range(2):
            row = nl.tiles(x, tile_shape=(16, 32))[i]
            turned = nl.empty_like(row, buffer=nl.sbuf, transpose_axes=(1, 0))
            nisa.dma_transpose(turned.data, row.data)
            nisa.dma_copy(nl.tiles(result, tile_shape=(32, 16))[:, i].data, turned.data)
        return result

    x = counting(32, 96)
    assert_array_equal(clean(wb.run(kernel, x, target="trn2")), x.T)


def test_a_grid_over_too_many_partitions_computes_and_has_that_one_fault():
    def body(x):
        staged = nl.ndarray(x.shape, x.dtype)
        ends = [nl.tiles(tensor, tile_shape=(128, 2)).data for tensor in (staged, x)]
        nisa.dma_copy(*ends)
        return staged

    run = on_hbm(body, x := counting(256, 4))
    assert_array_equal(run.output, x)
    assert [finding.rule for finding in run.findings] == ["partition-count"]
