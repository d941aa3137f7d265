import pytest

from tests.analysis.checks.support import filled, findings, only, store

import nki.isa as nisa
import nki.language as nl


def two_tiles(address, width=8, refills=False):
    first = filled((128, 8), 1, address=(0, 0))
    second = filled((128, width), 2, address=(0, address))
    if refills:
        nisa.tensor_copy(filled((128, 8)), second)
        nisa.memset(first, 1)
    nisa.tensor_copy(filled((128, 8)), first)  # fault


def test_an_address_counted_in_elements_collides():
    finding = only(findings(two_tiles, 8), "address-overlap", "warning")
    assert "768 of 1,024 elements, first at [0, 2]" in finding.message


@pytest.mark.parametrize("arguments", [(32,), (0,), (8, 2), (8, 8, True)])
def test_neighbours_aliases_and_reuse_are_fine(arguments):
    assert findings(two_tiles, *arguments) == []


def test_a_window_across_two_tiles_is_fine():
    def kernel():
        tiles = [filled((128, 8), 1, address=(0, byte)) for byte in (0, 32)]
        window = nl.ndarray((128, 8), nl.float32, nl.sbuf, address=(0, 16))
        return [store(tile) for tile in (window, *tiles)]

    assert findings(kernel) == []


def test_a_tile_in_use_is_lost_to_another_at_its_own_address():
    def kernel(address):
        first = filled((128, 8), 1, address=(0, 0))
        second = filled((128, 8), 2, address=(0, address))
        nisa.tensor_tensor(second, first, second, nl.add)  # fault
        return store(second)

    only(findings(kernel, 0), "address-overlap", "warning")
    assert findings(kernel, 32) == []


@pytest.mark.parametrize("columns", [0, 4])
def test_stale_data_at_a_reused_address(columns):
    def kernel(columns):
        earlier = store(filled((128, 8), 1, address=(0, 0)))
        tile = nl.ndarray((128, 8), nl.float32, nl.sbuf, address=(0, 0))
        if columns:
            nisa.memset(tile[:, :columns], 2)
        nisa.tensor_scalar(tile, tile, nl.add, 1.0)  # fault
        return earlier, store(tile)

    message = only(findings(kernel, columns), "uninitialized-read", "warning").message
    assert "earlier tile at its address" in message and f"first at [0, {columns}]" in message
    assert findings(kernel, 8) == []


def test_data_that_is_written_for_an_alias_is_not_stale():
    def kernel():
        filled((128, 8), 1, address=(0, 0))
        return store(nl.ndarray((128, 8), nl.uint32, nl.sbuf, address=(0, 0)))

    assert findings(kernel) == []
