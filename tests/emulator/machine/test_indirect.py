import numpy as np
import pytest

import workbench as wb

import nki.isa as nisa
import nki.language as nl


def pick(values, index):
    tile = nl.ndarray((1, 1), values.dtype)
    nisa.dma_copy(tile, values.ap([[1, 1], [1, 1]], scalar_offset=nl.load(index), indirect_dim=0))
    out = nl.ndarray((1, 1), values.dtype, buffer=nl.shared_hbm)
    nl.store(out, tile)
    return out


def test_an_index_may_reach_the_last_element_and_not_one_more():
    values = np.arange(8, dtype=np.float32)[:, None]
    assert wb.run(pick, values, np.int32([[7]])).output == 7
    with pytest.raises(wb.KernelError, match="is 8, outside 0 to 7"):
        wb.run(pick, values, np.int32([[8]]))
