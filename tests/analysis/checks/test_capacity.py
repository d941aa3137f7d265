import pytest

import workbench as wb
from tests.analysis.checks.support import filled, findings, only
from workbench.core.platform.targets import TARGETS

import nki.isa as nisa
import nki.language as nl

KIB = 256  # float32 elements


def tile(kib, partitions=128, buffer=nl.sbuf):
    return nl.ndarray((partitions, kib * KIB), nl.float32, buffer)


def touch(*tiles):
    for each in tiles:
        nisa.memset(each[:, :1], 0)  # fault


@pytest.mark.parametrize("target", TARGETS)
def test_an_addressed_tile_may_end_at_the_limit_but_not_past_it(target):
    def kernel(address):
        touch(nl.ndarray((1, 4), nl.float32, nl.sbuf, address=(0, address)))  # fault

    limit = TARGETS[target].sbuf_usable_bytes
    assert findings(kernel, limit - 16, target=target) == []
    finding = only(findings(kernel, limit - 12, target=target), "sbuf-capacity", "error")
    assert f"{limit:,}" in finding.message


def test_a_tile_that_is_too_wide_for_one_chip_fits_a_later_one():
    def kernel():
        touch(nl.ndarray((1, 200 * KIB), nl.float32, nl.sbuf))  # fault

    assert "204,800" in only(findings(kernel, target="trn1"), "sbuf-capacity", "error").message
    assert findings(kernel, target="trn2") == []


@pytest.mark.parametrize(
    ("partitions", "fits"), [((128, 128), False), ((128, 32), False), ((64, 64), True)]
)
def test_the_tiles_of_one_instruction_must_fit_together(partitions, fits):
    def kernel():
        source, destination = tile(100, partitions[0]), tile(100, partitions[1])
        touch(source)
        nisa.tensor_copy(destination[:1, :1], source[:1, :1])  # fault

    if fits:
        assert findings(kernel) == []
    else:
        assert "204,800" in only(findings(kernel), "sbuf-capacity", "error").message


def test_only_tiles_that_are_live_together_count():
    def kernel(together):
        tiles = [tile(40) for _ in range(5)]
        touch(*tiles)
        if together:
            touch(*tiles)

    assert findings(kernel, False) == []
    assert "5 of them need 204,800" in only(findings(kernel, True), "sbuf-capacity").message
    assert findings(kernel, True)[0].severity == "warning"


def test_a_tile_is_free_between_its_last_read_and_its_next_overwrite():
    def kernel():
        banks = [tile(2, buffer=nl.psum) for _ in range(9)]
        result = tile(2)
        for bank in banks * 2:
            nisa.memset(bank, 0)
            nisa.tensor_copy(result, bank)

    assert findings(kernel) == []


@pytest.mark.parametrize(("count", "partitions", "fits"), [(8, 128, 1), (9, 128, 0), (9, 32, 1)])
def test_psum_is_counted_in_banks(count, partitions, fits):
    def kernel():
        touch(*[nl.ndarray((partitions, 2), nl.float32, nl.psum) for _ in range(count)] * 2)

    if fits:
        assert findings(kernel) == []
    else:
        assert "9 banks" in only(findings(kernel), "psum-capacity", "warning").message


def test_tiles_at_one_address_count_once():
    def kernel():
        placed = [filled((128, 2 * KIB), buffer=nl.psum, address=(0, 0)) for _ in range(10)]
        touch(*[*placed, tile(2, buffer=nl.psum)] * 2)

    assert findings(kernel) == []


def test_each_core_has_its_own_memory():
    def kernel():
        touch(*[tile(60 + nl.program_id(0)) for _ in range(3)] * 2)

    assert findings(kernel, target="trn2", lnc=2) == []


@pytest.mark.parametrize(("target", "codes"), [("trn1", ["hbm-capacity"]), ("trn2", [])])
def test_tensors_must_fit_in_the_chips_hbm_together(target, codes):
    def corner(*tensors):
        out = nl.ndarray((128, 4), nl.float32, buffer=nl.shared_hbm)
        nl.store(out, nl.load(tensors[0][:128, :4]))
        return out

    tensors = [wb.Spec((2**15, 2**15), "float32")] * 9  # 36 GiB, where trn1 has 32
    assert [f.code for f in wb.estimate(corner, *tensors, target=target).findings] == codes
