import pytest

from workbench.analysis.timing.fabric import collective_ns
from workbench.core.trace import Buffer, Instruction, Region

HOP_NS = 1500
DMA = {"trn1": 16 * 17, "trn2": 16 * 23}
TRN1_LINK = 384 / 4


def modelled(op, group, nbytes, target="trn1", lnc=1, space="shared_hbm", **attrs):
    buffer = Buffer(0, "", space, (nbytes,), "uint8", 1, nbytes)
    regions = (Region(buffer, "uint8", 1, (nbytes,), (1,), 0),)
    attrs = {"group": list(group), "sync": 0, **attrs}
    return collective_ns(Instruction(op, "collective", regions, regions, attrs, ()), target, lnc)


def hop_ns(nbytes, link, slots=DMA["trn1"]):
    return nbytes / link + HOP_NS + 2 * nbytes / slots


def test_a_group_of_one_takes_no_time():
    for op in ("all_reduce", "all_gather", "reduce_scatter", "all_to_all"):
        assert modelled(op, [3], 4096) == 0


def test_two_ranks_of_one_chip_take_two_hops_of_half_the_payload():
    credit = 16 / DMA["trn1"]
    assert modelled("all_reduce", [0, 1], 8192) == pytest.approx(
        2 * hop_ns(4096, DMA["trn1"]) + credit
    )


@pytest.mark.parametrize(("target_rank", "hops"), [(2, 1), (4, 2), (6, 1), (20, 4)])
def test_a_permute_crosses_the_torus_by_the_shortest_way(target_rank, hops):
    pairs = [[0, target_rank]]
    time = modelled("collective_permute", [0, target_rank], 9600, pairs=pairs)
    assert time == pytest.approx(hops * (9600 / TRN1_LINK + HOP_NS) + 2 * 9600 / DMA["trn1"])


def test_two_ranks_that_send_over_one_link_take_turns():
    time = modelled("collective_permute", range(4), 9600, pairs=[[0, 2], [1, 3]])
    assert time == pytest.approx(hop_ns(9600, TRN1_LINK) + 9600 / TRN1_LINK)


def test_all_reduce_takes_the_better_algorithm_for_its_size():
    one_a_chip = range(0, 32, 2)
    assert modelled("all_reduce", one_a_chip, 64) == pytest.approx(6 * hop_ns(64, TRN1_LINK))
    assert modelled("all_reduce", one_a_chip, 2**24) == pytest.approx(30 * hop_ns(2**20, TRN1_LINK))


def test_a_gather_sends_each_ranks_share_of_the_result():
    assert modelled("all_gather", [0, 2], 8192) == pytest.approx(hop_ns(4096, TRN1_LINK))


def test_at_lnc_2_both_cores_send_their_own_tiles():
    tiles = modelled("all_reduce", range(8), 4096, "trn2", 2, "sbuf")
    assert tiles == modelled("all_reduce", range(8), 8192, "trn2", 2)


@pytest.mark.parametrize("target", ["trn1", "inf2", "trn2", "trn3"])
def test_time_grows_with_the_ranks_even_past_one_instance(target):
    times = [modelled("all_reduce", range(ranks), 256, target) for ranks in (2, 24, 300)]
    assert 0 < times[0] < times[1] < times[2]


@pytest.mark.parametrize(("op", "ranks"), [("all_to_all", 257), ("all_reduce", 1025)])
def test_a_group_too_large_to_simulate_is_refused(op, ranks):
    with pytest.raises(ValueError, match=f"groups of up to {ranks - 1:,}"):
        modelled(op, range(ranks), 4096)
