import sys
from types import SimpleNamespace

import numpy as np
import pytest

import workbench as wb

import nki.collectives as ncc
import nki.isa as nisa
import nki.language as nl

EVERYONE = ncc.ReplicaGroup([[0, 1, 2, 3]])
HALVES = ncc.ReplicaGroup([[3, 0], [1, 2]])
DATA = np.random.default_rng(0).integers(-99, 99, (4, 8, 3)).astype(np.float32)


def staged(x, collective, shape, space):
    """Each core stages its share of the rows, as AWS's own kernels do at LNC 2."""
    src = nl.ndarray(x.shape, x.dtype, buffer=space, name="src")
    dst = nl.ndarray(shape, x.dtype, buffer=space, name="dst")
    out = nl.ndarray(shape, x.dtype, buffer=nl.shared_hbm)
    core, cores = nl.program_id(0), nl.num_programs(0)
    nisa.dma_copy(dst=src[core::cores], src=x[core::cores])
    collective(src, dst)
    nisa.dma_copy(dst=out[core::cores], src=dst[core::cores])
    return out


def launch(collective, shape=(8, 3), space=nl.shared_hbm, data=DATA, lnc=1, target="trn2"):
    return wb.run(staged, wb.PerRank(data), collective, shape, space, target=target, lnc=lnc)


def outputs(*args, **kwargs):
    run = launch(*args, **kwargs)
    assert {finding.rule for finding in run.findings} <= {"narrow-collective-tile"}
    return np.array(run.output)


PLACES = pytest.mark.parametrize(
    "place",
    [{"space": nl.shared_hbm}, {"space": nl.shared_hbm, "lnc": 2}, {"space": nl.sbuf}],
    ids=["hbm", "hbm-lnc2", "sbuf"],
)


@PLACES
@pytest.mark.parametrize(
    ("op", "oracle"), [("add", np.sum), ("minimum", np.min), ("maximum", np.max)]
)
def test_all_reduce_within_each_list_of_ranks(op, oracle, place):
    got = outputs(lambda s, d: ncc.all_reduce([s], [d], HALVES, getattr(nl, op)), **place)
    outer, inner = oracle(DATA[[0, 3]], axis=0), oracle(DATA[1:3], axis=0)
    np.testing.assert_array_equal(got, [outer, inner, inner, outer])


@PLACES
def test_all_gather_joins_in_the_groups_order(place):
    got = outputs(lambda s, d: ncc.all_gather([s], [d], HALVES, 0), (16, 3), **place)
    np.testing.assert_array_equal(got[0], np.vstack([DATA[3], DATA[0]]))
    np.testing.assert_array_equal(got[2], np.vstack([DATA[1], DATA[2]]))


def test_all_gather_along_the_free_axis_of_sbuf():
    got = outputs(lambda s, d: ncc.all_gather([s], [d], EVERYONE, 1), (8, 12), nl.sbuf)
    np.testing.assert_array_equal(got, [np.hstack(DATA)] * 4)


@PLACES
def test_reduce_scatter(place):
    got = outputs(lambda s, d: ncc.reduce_scatter([s], [d], EVERYONE, 0, nl.add), (2, 3), **place)
    np.testing.assert_array_equal(got, DATA.sum(0).reshape(4, 2, 3))


def test_all_to_all_transposes_ranks_and_blocks():
    got = outputs(lambda s, d: ncc.all_to_all([s], [d], EVERYONE, 0))
    np.testing.assert_array_equal(got, DATA.reshape(4, 4, 6).swapaxes(0, 1).reshape(4, 8, 3))


def test_coalesced_tensors_may_be_reduced_in_place():
    def collective(src, dst):
        ncc.all_reduce([src[:3], src[3:]], [src[:3], src[3:]], EVERYONE, nl.add)
        ncc.all_reduce([src], [dst], EVERYONE, nl.add)

    np.testing.assert_array_equal(outputs(collective, lnc=2), [4 * DATA.sum(0)] * 4)


def test_permute_leaves_a_rank_that_is_no_target_alone():
    def collective(src, dst):
        nisa.dma_copy(dst=dst, src=src)
        ncc.collective_permute([src], [dst], [(0, 2), (2, 1)])

    np.testing.assert_array_equal(outputs(collective), DATA[[0, 2, 0, 3]])


def test_implicit_permutes_step_round_the_ring_on_each_channel():
    def permute(s, d):
        ncc.collective_permute_implicit([[s[:4]], [s[4:]]], [[d[:4]], [d[4:]]], EVERYONE, [0, 1])

    def reduce(s, d):
        lefts, rights = [[s[0:2]], [s[2:4]]], [[s[4:6]], [s[6:8]]]
        dsts = [[d[:2]], [d[2:]]]
        ncc.collective_permute_implicit_reduce(lefts, rights, dsts, EVERYONE, nl.add, [0, 1])

    before = np.roll(DATA, 1, axis=0)
    np.testing.assert_array_equal(outputs(permute), before)
    np.testing.assert_array_equal(outputs(reduce, (4, 3)), before[:, :4] + before[:, 4:])


@pytest.mark.parametrize(
    ("register", "rows"),
    [
        (ncc.rank_id, [0, 1, 2, 3]),
        (
            lambda: ncc.collective_permute_implicit_current_processing_rank_id(1, EVERYONE),
            [3, 0, 1, 2],
        ),
    ],
)
def test_rank_registers_select_rows(register, rows):
    def select(src, dst):
        nisa.dma_copy(dst=dst, src=src.ap([[3, 1], [1, 3]], scalar_offset=register()))

    np.testing.assert_array_equal(outputs(select, (1, 3))[:, 0], DATA[range(4), rows])


def test_at_lnc_2_each_core_exchanges_its_own_tile():
    def kernel(x):
        out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
        rows = nl.ds(4 * nl.program_id(0), 4)
        tile, total = nl.ndarray((4, 3), x.dtype), nl.ndarray((4, 3), x.dtype)
        nisa.dma_copy(dst=tile, src=x[rows])
        ncc.all_reduce([tile], [total], EVERYONE, nl.add)
        nisa.dma_copy(dst=out[rows], src=total)
        return out

    run = wb.run(kernel, wb.PerRank(DATA), target="trn2", lnc=2)
    assert {finding.rule for finding in run.findings} == {"narrow-collective-tile"}
    np.testing.assert_array_equal(run.output, [DATA.sum(0)] * 4)


def add(src, dst):
    ncc.all_reduce([src], [dst], EVERYONE, nl.add)


def test_integers_are_summed_in_float32():
    run = launch(add, data=np.full((4, 8, 3), 2**24 + 1, np.int32))
    assert [finding.code for finding in run.findings] == ["inexact-integer"]
    assert run.output[0][0, 0] == 2**26


def test_one_rank_of_an_estimate_stands_for_its_group():
    spec = wb.Spec((8, 3), "float32")
    alone, together = (
        wb.estimate(staged, x, add, (8, 3), nl.shared_hbm) for x in (spec, wb.PerRank([spec] * 4))
    )
    assert alone.total_ns == together.total_ns > 3000  # at least two hops


def sbuf(shape=(8, 3), dtype=nl.float32):
    return nl.zeros(shape, dtype, buffer=nl.sbuf)


@pytest.mark.parametrize(
    ("collective", "message"),
    [
        (lambda s, d: ncc.all_reduce(s, d, EVERYONE, nl.add), "srcs must be a list"),
        (lambda s, d: ncc.all_reduce([s, s], [d], EVERYONE, nl.add), "equally long"),
        (lambda s, d: ncc.all_reduce([s], [d], [[0, 1, 2, 3]], nl.add), "must be a ReplicaGroup"),
        (lambda s, d: ncc.all_reduce([s], [d], EVERYONE, nl.multiply), "op must be nl.add"),
        (lambda s, d: ncc.all_reduce([s], [d], ncc.ReplicaGroup([[0]]), nl.add), "in no list"),
        (lambda s, d: ncc.all_reduce([s], [d], ncc.ReplicaGroup([range(5)]), nl.add), "PerRank"),
        (lambda s, d: ncc.all_reduce([s], [d], EVERYONE, nl.add, priority=1), "exists on trn3"),
        (lambda s, d: add(s, d[:4]), r"result of shape \(8, 3\)"),
        (lambda s, d: add(sbuf(), d), "mix SBUF and HBM"),
        (lambda s, d: add(sbuf(dtype=nl.int32), sbuf()), "one dtype"),
        (lambda s, d: ncc.all_reduce([sbuf()] * 2, [sbuf()] * 2, EVERYONE, nl.add), "in HBM"),
        (lambda s, d: ncc.all_gather([s[:2]], [d], EVERYONE, 1), "collective_dim must be 0"),
        (lambda s, d: ncc.all_to_all([sbuf()], [sbuf()], EVERYONE, 0), "is in sbuf"),
        (lambda s, d: ncc.all_to_all([s[:6]], [d[:6]], EVERYONE, 0), "cannot share equally"),
        (lambda s, d: ncc.collective_permute([s], [d], [(0, 1), (2, 1)]), "a target only once"),
        (lambda s, d: ncc.collective_permute([s], [d], [0, 1]), "pairs of ranks"),
        (lambda s, d: ncc.collective_permute_implicit([[s]], [[d]], EVERYONE, [1]), "count up"),
        (lambda s, d: ncc.collective_permute_implicit([s], [d], EVERYONE), "a list of one tensor"),
    ],
)
def test_operand_rules(collective, message):
    with pytest.raises(wb.KernelError, match=rf"invalid-operand \[.*{message}") as raised:
        raise wb.KernelError(launch(collective).findings)
    assert raised.value.findings[0].file == __file__


def test_a_kernels_input_must_be_staged():
    def kernel(x):
        return staged(x, lambda s, d: add(x, d), x.shape, nl.shared_hbm)

    [finding] = wb.run(kernel, wb.PerRank(DATA)).findings
    assert "cannot use the kernel's input x" in finding.message


@pytest.mark.parametrize(
    ("collectives", "message"),
    [
        (
            [add] * 3 + [lambda s, d: ncc.all_to_all([s], [d], EVERYONE, 0)],
            "rank 3 calls all_to_all",
        ),
        ([add] * 3 + [lambda s, d: nisa.dma_copy(dst=d, src=s)], "deadlock"),
    ],
)
def test_ranks_that_disagree_stop_the_kernel(collectives, message):
    with pytest.raises(wb.KernelError, match=message):
        launch(wb.PerRank(collectives) if isinstance(collectives, list) else collectives)


@pytest.mark.parametrize("lists", [[[0, 1], [1, 2]], [], [[]], [[-1]], [0, 1], [[0.5]]])
def test_a_bad_replica_group_is_refused(lists):
    with pytest.raises((TypeError, ValueError), match="rank"):
        ncc.ReplicaGroup(lists)


def test_ranks_from_torch_are_refused_and_not_taken_for_rank_0(monkeypatch):
    world = SimpleNamespace(is_available=lambda: True, is_initialized=lambda: True)
    world.get_world_size = lambda: 4
    monkeypatch.setitem(sys.modules, "torch.distributed", world)
    with pytest.raises(wb.KernelError, match=r"not-emulated.*torch\.distributed"):
        wb.run(lambda: ncc.rank_id() is None)
    got = outputs(lambda s, d: ncc.all_reduce([s], [d], EVERYONE, nl.add))
    np.testing.assert_array_equal(got[3], DATA.sum(0))
