import pytest

from tests.analysis.checks.support import X, evict, findings, load, only

import nki.isa as nisa
import nki.language as nl


def product(x, flags, zeroed=False):
    tile, sums = load(x), nl.ndarray((8, 8), nl.float32, nl.psum)
    if zeroed:
        nisa.memset(sums, 0)
    for accumulate in flags:
        nisa.nc_matmul(sums, tile, tile, accumulate=accumulate)  # fault
    return evict(sums)


@pytest.mark.parametrize("target", ["trn1", "trn2", "trn3"])
def test_adding_onto_unwritten_psum_is_undefined_everywhere(target):
    finding = only(findings(product, X, (True, True), target=target), "psum-accumulate", "warning")
    assert finding.count == 1
    assert "nothing has written" in finding.message


@pytest.mark.parametrize("flags", [(False, True, True), (None, None), (None, True)])
@pytest.mark.parametrize("zeroed", [False, True])
def test_a_sum_that_a_matmul_starts_is_fine(flags, zeroed):
    assert findings(product, X, flags, zeroed) == []


def test_another_engine_ends_the_sum_for_the_elements_that_it_writes():
    def kernel(x):
        tile, sums = load(x), nl.ndarray((8, 8), nl.float32, nl.psum)
        nisa.nc_matmul(sums, tile, tile, accumulate=False)
        nisa.memset(sums[:, 6:], 0)
        nisa.nc_matmul(sums[:, :6], tile, tile[:, :6], accumulate=True)
        nisa.nc_matmul(sums, tile, tile, accumulate=True)  # fault
        return evict(sums)

    finding = only(findings(kernel, X, target="trn2"), "psum-accumulate")
    assert "16 of 64 elements, first at [0, 6]" in finding.message
    assert findings(kernel, X, target="trn3") == []


@pytest.mark.parametrize("target", ["trn1", "trn3"])
def test_a_preloaded_bias_that_the_first_matmul_overwrites(target):
    def kernel(x, accumulate):
        tile, sums = load(x), nl.ndarray((8, 8), nl.float32, nl.psum)
        nisa.tensor_copy(sums, tile[:8])
        nisa.nc_matmul(sums, tile, tile, accumulate=accumulate)  # fault
        return evict(sums)

    assert "are lost" in only(findings(kernel, X, None, target=target), "psum-accumulate").message
    assert findings(kernel, X, False, target=target) == []


@pytest.mark.parametrize("start", [None, False])
def test_sums_may_take_turns_in_a_bank_if_the_compiler_starts_them(start):
    def kernel(x):
        tile, sums = load(x), nl.ndarray((8, 16), nl.float32, nl.psum)
        for accumulate in (start, None):
            for first in (0, 8):
                nisa.nc_matmul(sums[:, first : first + 8], tile, tile, accumulate=accumulate)
        return evict(sums)

    rules = [finding.rule for finding in findings(kernel, X, target="trn2")]
    assert rules == ([] if start is None else ["interleaved-psum-sums"])
