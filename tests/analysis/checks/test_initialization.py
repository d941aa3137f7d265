import numpy as np
import pytest

from tests.analysis.checks.support import X, filled, findings, load, only, store

import nki.isa as nisa
import nki.language as nl


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int32", "uint16", "int8", "float8_e4m3"])
def test_one_missing_element_is_found_in_any_dtype(dtype):
    def kernel():
        tile = nl.ndarray((64, 6), getattr(nl, dtype), nl.sbuf)
        nisa.memset(tile[:, :5], 0)
        nisa.memset(tile[:63, 5:], 0)
        out = nl.ndarray(tile.shape, tile.dtype, nl.shared_hbm)
        nisa.dma_copy(out, tile)  # fault
        return out

    finding = only(findings(kernel), "uninitialized-read", "warning")
    assert "1 of 384 elements, first at [63, 5]" in finding.message


def test_interleaved_writes_fill_a_tile():
    def kernel():
        tile = nl.ndarray((128, 8), nl.float32, nl.sbuf)
        nisa.memset(tile[:, 0::2], 0)
        nisa.memset(tile[:, 1::2], 1)
        return store(tile)

    assert findings(kernel) == []


def test_a_narrow_view_writes_only_part_of_each_word():
    def kernel(step):
        words = nl.ndarray((128, 4), nl.uint32, nl.sbuf)
        nisa.memset(words.view(nl.uint16)[:, ::step], 0)
        nisa.tensor_copy(filled((128, 4), 0, nl.uint32), words)  # fault

    assert "512 of 512 elements" in only(findings(kernel, 2), "uninitialized-read").message
    assert findings(kernel, 1) == []


def test_a_tile_sees_what_another_wrote_at_its_address():
    def kernel(address):
        filled((128, 8), 1, address=(0, 64))
        alias = nl.ndarray((32, 8), nl.bfloat16, nl.sbuf, address=(32, address))
        nisa.tensor_copy(filled((32, 8)), alias)  # fault

    assert findings(kernel, 80) == []
    assert "first at [0, 4]" in only(findings(kernel, 88), "uninitialized-read").message


def test_a_loop_gives_one_finding_with_a_count_and_no_cascade():
    def kernel():
        total = filled((128, 8))
        for _ in range(5):
            fresh = nl.ndarray((128, 8), nl.float32, nl.sbuf)
            nisa.tensor_tensor(total, total, fresh, nl.add)  # fault
        return store(total)

    assert only(findings(kernel), "uninitialized-read").count == 5


def test_a_forgotten_last_tile_is_located():
    def kernel(x):
        out = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)  # fault
        for row in range(0, x.shape[0] // 128 * 128, 128):
            nisa.dma_copy(out[row : row + 128], load(x[row : row + 128]))
        return out

    finding = only(findings(kernel, np.ones((300, 4), np.float32)), "unwritten-output")
    assert "176 of 1,200 elements, first at [256, 0]" in finding.message
    assert findings(kernel, np.ones((256, 4), np.float32)) == []


def test_only_the_returned_part_of_a_tensor_must_be_written():
    def kernel(x):
        out = nl.ndarray((256, 8), x.dtype, nl.shared_hbm)
        nisa.dma_copy(out[:128], load(x))
        return out[:128]

    assert "unwritten-output" not in [finding.code for finding in findings(kernel, X)]


def scatter(x, rows):
    out = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)  # fault
    nisa.dma_copy(out.vector_select(0, load(rows)), load(x[: rows.shape[0]]))
    return out


def test_a_scatter_writes_only_the_rows_that_it_names():
    rows = np.arange(128, dtype=np.int32)[::-1].reshape(-1, 1).copy()
    assert findings(scatter, X, rows) == []
    assert "first at [0, 0]" in only(findings(scatter, X, rows[:127]), "unwritten-output").message


def test_a_gather_reads_only_the_rows_that_it_names():
    def kernel(x, rows):
        table = nl.ndarray((256, 8), x.dtype, nl.private_hbm)
        nisa.dma_copy(table[:128], load(x))
        tile = nl.ndarray((2, 8), x.dtype, nl.sbuf)
        nisa.dma_copy(tile, table.vector_select(0, load(rows)))  # fault
        return store(tile)

    assert findings(kernel, X, np.array([[5], [127]], np.int32)) == []
    finding = only(findings(kernel, X, np.array([[5], [130]], np.int32)), "uninitialized-read")
    assert "8 of 16 elements, first at [130, 0]" in finding.message


def test_a_run_that_stops_is_not_blamed_for_its_output():
    def kernel(x):
        out = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
        nisa.dma_copy(out, x[500])  # fault
        return out

    only(findings(kernel, X), "out-of-bounds")


def test_rows_that_a_transfer_skips_are_neither_written_nor_read():
    def kernel(x, rows, scatters):
        skip, index = nisa.oob_mode.skip, load(rows)
        tile, out = nl.ndarray((3, 8), x.dtype, nl.sbuf), store(filled(x.shape))
        nisa.dma_copy(tile, x.vector_select(0, index), oob_mode=skip)
        if scatters:
            nisa.dma_copy(out.vector_select(0, index), tile, oob_mode=skip)
        else:
            nisa.dma_copy(out[:3], tile)  # fault
        return out

    rows = np.array([[5], [999], [6]], np.int32)
    finding = only(findings(kernel, X, rows, False), "uninitialized-read")
    assert "8 of 24 elements, first at [1, 0]" in finding.message
    assert findings(kernel, X, rows, True) == []


def test_an_on_chip_gather_may_leave_part_of_its_table_unwritten():
    def kernel(columns):
        table = nl.ndarray((128, 8), nl.float32, nl.sbuf)
        if columns:
            nisa.memset(table[:, :columns], 1)
        nisa.nc_n_gather(filled((128, 2)), table, filled((128, 2), 3, nl.uint32))  # fault

    assert findings(kernel, 4) == []
    only(findings(kernel, 0), "uninitialized-read")


def test_a_predicated_copy_needs_something_under_it():
    def kernel(x, sides):
        tile, chosen = nl.ndarray(x.shape, x.dtype, nl.sbuf), filled(x.shape, 0, nl.uint8)
        nisa.memset(chosen[:, :1], 1)
        for reverse in sides:
            nisa.tensor_copy_predicated(tile, 1.0, chosen, reverse_pred=reverse)
        nisa.tensor_copy(load(x), tile)  # fault

    for sides in ((False,), (True,), (True, True)):
        assert "predicate" in only(findings(kernel, X, sides), "uninitialized-read").message
    assert findings(kernel, X, (False, True)) == []


def test_an_indirect_operand_reads_only_the_columns_that_it_names():
    def kernel(column):
        table, index = nl.ndarray((16, 64), nl.float32, nl.sbuf), filled((16, 1), column, nl.uint16)
        nisa.memset(table[:, :8], 1)
        nisa.tensor_copy(filled((16, 16)), table.indirect(index))  # fault

    assert findings(kernel, 7, target="trn3") == []
    assert (
        "first at [0, 9]" in only(findings(kernel, 9, target="trn3"), "uninitialized-read").message
    )
