"""The collectives whose sizes are data."""

import itertools

import numpy as np
import pytest

import workbench as wb
from tests.emulator.frontends.nki.launching import clean, fatal

import nki.collectives as ncc
import nki.isa as nisa
import nki.language as nl

SLOT, EMPTY = 5, -1.0
CHIP = [0, 1, 2, 3]  # of a trn2 or a trn3, at LNC 2


def rules(run):
    """Less those of the parser of earlier versions, for which these kernels are not written."""
    return {finding.rule for finding in run.findings if not finding.rule.startswith("parser-")}


def whole(kind):
    return lambda *given, **options: getattr(ncc, f"{kind}_v")(*given, **options)


def split(kind):
    prepare, trigger = (getattr(ncc, f"{kind}_v_{phase}") for phase in ("prepare", "trigger"))
    return lambda *given, **options: trigger(prepare(*given, **options))


def exchanging(collective, lists, fills=True, in_sbuf=False, **options):
    def kernel(x, table):
        src, dst, metadata = (
            nl.ndarray(like.shape, like.dtype, nl.shared_hbm, name)
            for name, like in (("src", x), ("dst", x), ("metadata", table))
        )
        out, counts = (nl.ndarray(like.shape, like.dtype, nl.shared_hbm) for like in (x, table))
        is_first = nl.program_id(0) == 0
        if in_sbuf:
            metadata = nl.ndarray((1, *table.shape), table.dtype)
        if is_first or in_sbuf:
            nisa.dma_copy(metadata, table)
        if is_first:
            nisa.dma_copy(src, x)
            if fills:
                nisa.dma_copy(dst, nl.full((1, x.size), EMPTY, x.dtype))
        if nl.num_programs(0) > 1 and not in_sbuf:
            nisa.core_barrier(metadata, (0, 1))
        collective([src], [dst], ncc.ReplicaGroup(lists), metadata, **options)
        if is_first:
            nisa.dma_copy(out, dst)
            nisa.dma_copy(counts, metadata)
        return out, counts

    return kernel


def problem(ranks, size, rows=3):
    """Each rank's values and metadata. Some counts are 0, and the places run backwards."""
    random = np.random.default_rng(size)
    values = random.integers(0, 999, (ranks, size, SLOT)).astype(np.float32)
    tables = np.full((ranks, 4, size), 77, np.uint32)
    tables[:, 0] = random.integers(0, SLOT + 1, (ranks, size))
    tables[:, 1] = random.integers(0, (size - 1) * SLOT + 1, (ranks, size))
    tables[:, 3] = np.arange(size)[::-1] * SLOT
    return values, tables[:, :rows].copy()


def launch(kernel, values, tables, target="trn2", lnc=2, **options):
    return wb.run(kernel, wb.PerRank(values), wb.PerRank(tables), target=target, lnc=lnc, **options)


def by_messages(values, tables, lists, gathers):
    """One message at a time, as MPI defines Alltoallv and Allgatherv."""
    outputs, after = np.full(values.shape, EMPTY, np.float32), tables.copy()
    for ranks in lists:
        for (s, sender), (r, receiver) in itertools.product(enumerate(ranks), repeat=2):
            count, start = tables[sender, :2, 0 if gathers else r]
            place = tables[receiver, 3, s] if len(tables[0]) == 4 else s * SLOT
            outputs[receiver].flat[place : place + count] = values[sender].flat[start:][:count]
            after[receiver, 2, s] = count
    return outputs, after


@pytest.mark.parametrize("in_sbuf", [False, True])
@pytest.mark.parametrize("form", [whole, split])
@pytest.mark.parametrize("kind", ["all_gather", "all_to_all"])
def test_each_chunk_reaches_its_slot_and_its_count_is_written(kind, form, in_sbuf):
    lists = [[2, 0, 3, 1]]
    values, tables = problem(4, 4)
    run = launch(exchanging(form(kind), lists, in_sbuf=in_sbuf), values, tables)
    outputs, counts = zip(*clean(run), strict=True)
    want = by_messages(values, tables, lists, kind == "all_gather")
    assert np.array_equal(outputs, want[0]) and np.array_equal(counts, want[1])
    assert run.timeline.total_ns > 0


def test_chunks_go_to_chosen_places_and_known_counts_stay():
    lists = [[4, 0], [1, 5], [2, 6], [7, 3]]
    values, tables = problem(8, 2, rows=4)
    kernel = exchanging(ncc.all_to_all_v, lists, has_rdispls=True, recv_counts_known=True)
    outputs, counts = zip(*clean(launch(kernel, values, tables)), strict=True)
    assert np.array_equal(outputs, by_messages(values, tables, lists, False)[0])
    assert np.array_equal(counts, tables)
    tables[:, 0], tables[:, 3] = 2, 1
    assert rules(launch(kernel, values, tables)) == {"undocumented-result"}


def test_the_rest_of_a_slot_is_not_written():
    kernel, (values, tables) = exchanging(ncc.all_to_all_v, [CHIP], fills=False), problem(4, 4)
    assert rules(launch(kernel, values, tables)) == {"unwritten-read"}
    tables[:, 0] = SLOT
    clean(launch(kernel, values, tables))


def test_a_prepare_reads_the_metadata_and_its_trigger_the_data():
    def late(srcs, dsts, group, metadata):
        later = nl.ndarray(srcs[0].shape, srcs[0].dtype, nl.shared_hbm, "later")
        prepared = ncc.all_to_all_v_prepare([later], dsts, group, metadata)
        nisa.memset(metadata, 0)
        nisa.dma_copy(later, srcs[0])
        ncc.all_to_all_v_trigger(prepared)

    values, tables = problem(4, 4)
    run = launch(exchanging(late, [CHIP], in_sbuf=True), values, tables, lnc=1)
    outputs = [output for output, _ in clean(run)]
    assert np.array_equal(outputs, by_messages(values, tables, [CHIP], False)[0])


@pytest.mark.parametrize(
    ("row", "value", "where"),
    [(0, SLOT + 1, "in dst, the chunk from rank 1"), (1, 4 * SLOT, "in src, the chunk for rank 2")],
)
def test_a_chunk_that_does_not_fit_stops_the_kernel(row, value, where):
    values, tables = problem(4, 4)
    tables[:, :2] = 1
    tables[1, row, 2] = value
    found = fatal(launch, exchanging(ncc.all_to_all_v, [CHIP]), values, tables)
    assert found.code == "out-of-bounds" and where in found.message


@pytest.mark.parametrize(
    ("form", "lists", "setting", "broken"),
    [
        (whole("all_gather"), [[0, 1], [2, 3]], {}, "variable-gather-form"),
        (whole("all_gather"), [range(8)], {"nki_version": "0.6"}, "variable-gather-beyond-a-chip"),
        (whole("all_gather"), [range(8)], {"lnc": 1}, None),
        (whole("all_gather"), [CHIP], {"nki_version": "0.6"}, None),
        (whole("all_gather"), [CHIP], {"nki_version": "0.5"}, "later-nki"),
        (split("all_gather"), [CHIP], {"nki_version": "0.6"}, "later-nki"),
        (split("all_gather"), [CHIP], {"target": "trn3"}, "split-collective-on-switches"),
        (whole("all_to_all"), [CHIP], {"target": "trn3"}, "variable-exchange-on-switches"),
        (whole("all_to_all"), [range(8)], {"target": "trn3"}, None),
        (whole("all_to_all"), [CHIP], {"nki_version": "0.6"}, "variable-exchange-in-an-instance"),
    ],
)
def test_the_groups_that_each_chip_and_version_takes(form, lists, setting, broken):
    given = problem(sum(map(len, lists)), len(lists[0]))
    assert rules(launch(exchanging(form, lists), *given, **setting)) == {broken} - {None}


@pytest.mark.parametrize(
    ("collective", "broken"),
    [
        (ncc.all_gather_v, "variable-gather-form"),
        (ncc.all_to_all_v, "placed-exchange-in-an-instance"),
    ],
)
def test_chosen_places_are_not_for_one_chip(collective, broken):
    kernel = exchanging(collective, [CHIP], has_rdispls=True)
    assert rules(launch(kernel, *problem(4, 4, rows=4))) == {broken}
    assert "shape (4, 4), not (3, 4)" in fatal(launch, kernel, *problem(4, 4)).message


def test_two_rows_of_metadata_are_enough_only_at_first():
    kernel, given = exchanging(ncc.all_to_all_v, [CHIP]), problem(4, 4, rows=2)
    assert rules(launch(kernel, *given)) == {"metadata-without-counts"}
    assert not rules(launch(kernel, *given, nki_version="0.3"))


def twice(*given):
    ncc.all_to_all_v_trigger(prepared := ncc.all_to_all_v_prepare(*given))
    ncc.all_to_all_v_trigger(prepared)


@pytest.mark.parametrize(
    "misuse",
    [
        twice,
        lambda *given: (ncc.all_to_all_v_prepare(*given), ncc.all_gather_v_prepare(*given)),
        lambda *given: ncc.all_gather_v_trigger(ncc.all_to_all_v_prepare(*given)),
        lambda *given: ncc.all_to_all_v_trigger(ncc.all_to_all_v(*given)),
    ],
)
def test_each_prepare_has_one_trigger_of_its_own(misuse):
    assert fatal(launch, exchanging(misuse, [CHIP]), *problem(4, 4)).rule == "unpaired-collective"


def test_a_prepare_without_a_trigger():
    run = launch(exchanging(ncc.all_to_all_v_prepare, [CHIP]), *problem(4, 4))
    assert "unpaired-collective" in rules(run)


@pytest.mark.parametrize("form", [whole, split])
def test_an_estimate_takes_full_slots_and_says_so(form):
    kernel, (values, tables) = exchanging(form("all_to_all"), [CHIP]), problem(4, 4)
    specs = wb.Spec(values.shape[1:], "float32"), wb.Spec((3, 4), "uint32")
    estimate = wb.estimate(kernel, *specs, target="trn2", lnc=2)
    assert rules(estimate) == {"check-left-out"}
    tables[:, 0] = SLOT
    assert estimate.total_ns == pytest.approx(launch(kernel, values, tables).timeline.total_ns)


def test_a_list_of_tensors_keeps_to_one_kind_of_hbm():
    def kernel(x, spaces):
        srcs = [nl.ndarray(x.shape, x.dtype, space) for space in spaces]
        dsts = [nl.ndarray(x.shape, x.dtype, nl.shared_hbm) for _ in spaces]
        for src in srcs:
            nisa.dma_copy(src, x)
        ncc.all_reduce(srcs, dsts, ncc.ReplicaGroup([[0, 1]]), nl.add)
        return dsts

    ranks = wb.PerRank(np.ones((2, 4), np.float32))
    clean(wb.run(kernel, ranks, (nl.private_hbm,) * 2, target="trn2"))
    mixed = wb.run(kernel, ranks, (nl.private_hbm, nl.shared_hbm), target="trn2")
    assert rules(mixed) == {"collective-list-in-mixed-hbm"}


def test_a_run_with_chunks_is_saved_whole(tmp_path):
    run = launch(exchanging(split("all_to_all"), [CHIP]), *problem(4, 4))
    wb.save(run, tmp_path / "run")
    loaded = wb.load(tmp_path / "run")
    assert list(map(repr, loaded.trace)) == list(map(repr, run.trace))
    assert loaded.timeline.total_ns == run.timeline.total_ns
