import linecache
import re

import numpy as np
import pytest

import workbench as wb
from tests.analysis.checks.support import X, filled, findings, load, only, store

import nki.collectives as ncc
import nki.isa as nisa
import nki.language as nl


def on_two_cores(kernel, *args):
    return findings(kernel, *args, target="trn2", lnc=2)


def half(tensor, core):
    return tensor[core * 64 : (core + 1) * 64]


def swap_halves(x, barrier):
    core = nl.program_id(0)
    staged = nl.ndarray(x.shape, x.dtype, nl.shared_hbm, name="staged")
    out = nl.ndarray(x.shape, x.dtype, nl.shared_hbm, name="out")
    nisa.dma_copy(half(staged, core), half(x, core))  # the other access
    if barrier:
        nisa.core_barrier(staged, (0, 1))
    nisa.dma_copy(half(out, core), half(staged, 1 - core))  # fault
    return out


def test_a_missing_barrier_is_one_race_that_names_both_accesses():
    finding = only(on_two_cores(swap_halves, X, False), "core-race", "warning")
    other = int(re.search(r"at line (\d+) writes", finding.message)[1])
    assert "the other access" in linecache.getline(__file__, other)
    assert on_two_cores(swap_halves, X, True) == []


def test_parts_that_overlap_by_one_row_race():
    def kernel(x, rows):
        start = nl.program_id(0) * (128 - rows)
        out = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
        nisa.dma_copy(out[start : start + rows], load(x[:rows]))  # fault
        return out

    assert "16 of 520 elements" in only(on_two_cores(kernel, X, 65), "core-race").message
    assert on_two_cores(kernel, X, 64) == []


def test_interleaved_columns_do_not_race():
    def kernel(x):
        out = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
        nisa.dma_copy(out[:, nl.program_id(0) :: 2], load(x[:, :4]))
        return out

    assert on_two_cores(kernel, X) == []


def test_cores_that_differ_only_in_a_constant_race():
    def kernel():
        out = nl.ndarray((128, 8), nl.float32, nl.shared_hbm)
        nisa.dma_copy(out, filled((128, 8), nl.program_id(0)))  # fault
        return out

    only(on_two_cores(kernel), "core-race")


def test_shared_set_up_is_neither_a_race_nor_redundant():
    def kernel(x):
        core = nl.program_id(0)
        table = nl.ndarray((64, 8), x.dtype, nl.shared_hbm, name="table")
        out = nl.ndarray(x.shape, x.dtype, nl.shared_hbm, name="out")
        nisa.dma_copy(table, filled((64, 8), 3))
        mine = load(half(x, core))
        nisa.tensor_tensor(mine, mine, load(table), nl.add)
        nisa.dma_copy(half(out, core), mine)
        return table, out

    assert on_two_cores(kernel, X) == []


def test_zeroing_on_both_cores_can_wipe_the_other_core_s_result():
    def kernel(x):
        out = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
        nisa.dma_copy(out, filled(x.shape))
        nisa.dma_copy(half(out, nl.program_id(0)), load(x[:64]))
        return out

    assert {finding.code for finding in on_two_cores(kernel, X)} == {"core-race"}


def test_both_cores_may_store_the_sum_that_they_exchanged():
    def kernel(x):
        core = nl.program_id(0)
        mine, theirs = load(half(x, core)), nl.ndarray((64, 8), x.dtype, nl.sbuf)
        nisa.sendrecv(mine, theirs, 1 - core, 1 - core, 0)
        nisa.tensor_tensor(mine, mine, theirs, nl.add)
        out = nl.ndarray((64, 8), x.dtype, nl.shared_hbm)
        nisa.dma_copy(out, mine)
        return out

    assert on_two_cores(kernel, X) == []


def test_an_unsplit_update_in_place_is_a_race_too():
    def twin(x):  # fault
        nisa.dma_copy(x[64:], load(x[:64]))
        return x

    def kernel(x):
        tile = nl.load(x)  # fault
        nisa.tensor_scalar(tile, tile, nl.add, 1.0)
        nisa.dma_copy(x, tile)
        return x

    redundant, *rest = on_two_cores(kernel, X.copy())
    assert redundant.code == "redundant-cores" and "update of x twice" in redundant.message
    only(rest, "core-race", "warning")
    only(on_two_cores(twin, X.copy()), "redundant-cores")


@pytest.mark.parametrize("target", ["trn1", "inf2"])
def test_the_first_generation_has_no_lnc_2(target):
    def kernel(x):  # fault
        out = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
        nisa.dma_copy(half(out, nl.program_id(0)), x[:64])
        return out

    only(findings(kernel, X, target=target, lnc=2), "NCC_EARG001", "error")


def test_x_minus_1_and_1_minus_x_race():
    def kernel(x):
        core, tile = nl.program_id(0), load(x)
        out = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
        nisa.tensor_scalar(tile, tile, nl.subtract, 1.0, reverse0=core == 1)
        nisa.dma_copy(out, tile)  # fault
        return out

    only(on_two_cores(kernel, X), "core-race")


def test_a_barrier_on_the_wrong_tensor_orders_nothing():
    def kernel(x, right):
        core = nl.program_id(0)
        staged, out = (nl.ndarray(x.shape, x.dtype, nl.shared_hbm, name=name) for name in "so")
        nisa.dma_copy(half(staged, core), half(x, core))
        nisa.core_barrier(out, (0, 1))
        if right:
            nisa.core_barrier(staged[:, :], (0, 1))
        nisa.dma_copy(half(out, core), half(staged, 1 - core))  # fault
        return out

    finding = only(on_two_cores(kernel, X, False), "core-race", "warning")
    assert "orders only the float32[128, 8] HBM tensor 'o'" in finding.message
    assert on_two_cores(kernel, X, True) == []


def test_both_cores_may_store_halves_that_they_swapped():
    def kernel(x, own_first):
        core, tile = nl.program_id(0), nl.ndarray(x.shape, x.dtype, nl.sbuf)
        mine, theirs = nl.ds(4 * core, 4), nl.ds(4 - 4 * core, 4)
        there, here = (nl.ds(4, 4), nl.ds(0, 4)) if own_first else (theirs, mine)
        nisa.dma_copy(tile[:, here][:, :2], x[:, mine][:, :2])
        nisa.dma_copy(tile[:, here][:, 2:], x[:, mine][:, 2:])
        nisa.sendrecv(tile[:, here], tile[:, there], 1 - core, 1 - core, 0)
        out = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
        nisa.dma_copy(out, nl.exp(tile))  # fault
        return out

    assert on_two_cores(kernel, X / X.size, False) == []
    only(on_two_cores(kernel, X / X.size, True), "core-race")


def test_both_cores_may_store_what_they_gathered():
    def kernel(x):
        both = nl.ndarray((128, 16), x.dtype, nl.sbuf)
        ncc.all_gather([load(x)], [both], ncc.ReplicaGroup([[0, 1]]), 1)
        return store(both)

    assert on_two_cores(kernel, wb.PerRank([X, -X])) == []


def test_both_cores_may_store_a_sum_that_one_instruction_exchanged():
    def kernel(x):
        core, total = nl.program_id(0), nl.ndarray((64, 8), x.dtype, nl.sbuf)
        nisa.sendrecv_compute(load(half(x, core)), total, 1 - core, 1 - core, nl.add)
        return store(total)

    assert on_two_cores(kernel, X) == []


def count_up(x, counts, synchronises=False):
    core, out = nl.program_id(0), nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
    tile, count = load(half(x, core)), nisa.register_alloc()
    nisa.register_load(count, load(counts[core : core + 1]))

    def body(i):
        nisa.tensor_scalar(tile, tile, nl.add, 1.0)
        if synchronises:
            nisa.core_barrier(out, (0, 1))

    nl.fori_loop(0, count, body)  # fault
    nisa.dma_copy(half(out, core), tile)
    return out


def test_the_cores_must_run_a_loop_equally_often():
    unequal = np.int32([[2], [3]])
    finding = only(on_two_cores(count_up, X, unequal), "deadlock", "error")
    assert "2 times on core 0 and 3 times on core 1" in finding.message
    assert on_two_cores(count_up, X, np.int32([[3], [3]])) == []
    cause, wait = on_two_cores(count_up, X, unequal, True)
    assert (cause.message, wait.code) == (finding.message, "deadlock")


def test_the_cores_must_have_the_same_loops():
    def kernel(x, cores):
        core, out = nl.program_id(0), nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
        tile = load(half(x, core))
        if core in cores:
            nl.fori_loop(0, 2, lambda i: nisa.memset(tile, 0))  # fault
        nisa.dma_copy(half(out, core), tile)
        return out

    only(on_two_cores(kernel, X, (1,)), "NCC_IXGM002", "error")
    assert on_two_cores(kernel, X, (0, 1)) == []


def test_cores_that_differ_only_in_an_engine_s_state_race():
    def kernel(seeds):
        tile, out = (nl.ndarray((128, 8), nl.uint32, at) for at in (nl.sbuf, nl.shared_hbm))
        filled((1, 1), nl.program_id(0))
        nisa.set_rng_seed(filled((1, 1), seeds[nl.program_id(0)], nl.uint32))
        nisa.rng(tile)
        nisa.dma_copy(out, tile)  # fault
        return out

    only(on_two_cores(kernel, (1, 2)), "core-race")
    assert on_two_cores(kernel, (1, 1)) == []


def by_constant(value):
    return nl.load(nl.shared_constant(np.full((1, 1), value, np.int32)))


def by_register(value):
    tile = nl.ndarray((1, 1), nl.int32)
    nisa.register_store(tile, nisa.register_alloc(value))
    return tile


@pytest.mark.parametrize("make", [by_constant, by_register])
@pytest.mark.parametrize(("step", "code"), [(1, "core-race"), (0, "redundant-cores")])
def test_cores_that_store_different_constants_race(make, step, code):
    def kernel():
        out = nl.ndarray((1, 1), nl.int32, buffer=nl.shared_hbm)
        nl.store(out, make(step * nl.program_id(0)))
        return out

    assert [f.code for f in wb.run(kernel, target="trn2", lnc=2).findings] == [code]


def test_an_estimate_says_which_races_it_could_not_check():
    def scatter(out, rows):
        own = nl.load(rows[:, nl.program_id(0) : nl.program_id(0) + 1])
        places = out.ap([[4, 8], [1, 4]], vector_offset=own, indirect_dim=0)
        nisa.dma_copy(places, nl.full((8, 4), nl.program_id(0), nl.float32))
        return out

    arguments = np.zeros((8, 4), np.float32), np.arange(8, dtype=np.int32).repeat(2).reshape(8, 2)
    chip = {"target": "trn2", "lnc": 2}
    assert [f.code for f in wb.run(scatter, *arguments, **chip).findings] == ["core-race"]
    with pytest.raises(AssertionError, match=r"not-checked.*races on"):
        wb.testing.assert_clean(wb.estimate(scatter, *arguments, **chip))
