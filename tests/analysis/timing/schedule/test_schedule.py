import dataclasses
import gc
import itertools

import numpy as np
import pytest

import workbench as wb
from tests.analysis.timing.small import stream, streamed, tile
from workbench.analysis.timing.schedule import make_schedule
from workbench.analysis.timing.schedule.hazards import find_places
from workbench.analysis.timing.tasks import Graph
from workbench.core.platform.targets import find_target

import nki.isa as nisa
import nki.language as nl


def overlap(timeline, a, b):
    starts, ends = timeline.start_ns, timeline.end_ns
    return starts[a] < ends[b] and starts[b] < ends[a]


def shuffled_copies(moves):
    tiles = [tile(2048) for _ in range(3)]
    for engine, (target, written), (source, read) in moves:
        chosen = getattr(nisa.engine, engine)
        nisa.tensor_copy(tiles[target][:, written], tiles[source][:, read], chosen)


@pytest.mark.parametrize("seed", range(10))
def test_no_instruction_passes_one_that_shares_its_data(seed):
    rng = np.random.default_rng(seed)

    def operand(length):
        start, step = int(rng.integers(8)) * 128 + int(rng.integers(2)), int(rng.integers(1, 3))
        return int(rng.integers(3)), slice(start, start + length * step, step)

    def elements(tile_number, columns):
        return {(tile_number, column) for column in range(2048)[columns]}

    lengths = rng.choice([64, 128, 400], 40).tolist()
    moves = [(rng.choice(["vector", "scalar", "gpsimd"]), operand(n), operand(n)) for n in lengths]
    timeline = wb.estimate(shuffled_copies, tuple(moves), target="trn2")
    writes, reads = ([elements(*move[side]) for move in moves] for side in (1, 2))
    for a, b in itertools.combinations(range(len(moves)), 2):
        if writes[a] & (writes[b] | reads[b]) or reads[a] & writes[b]:
            assert timeline.start_ns[b] >= timeline.end_ns[a]
        if moves[a][0] == moves[b][0] or {moves[a][0], moves[b][0]} == {"vector", "gpsimd"}:
            assert not overlap(timeline, a, b)


@pytest.mark.parametrize(
    ("first", "second", "together"),
    [
        (np.s_[:, :256], np.s_[:, 256:], True),
        (np.s_[:64, :256], np.s_[64:, :256], True),
        (np.s_[:, 0::2], np.s_[:, 1::2], True),
        (np.s_[:, :256], np.s_[:, 255:511], False),
    ],
)
def test_dependencies_are_by_region(first, second, together):
    def kernel():
        shared = tile()
        nisa.memset(shared[first], 1.0)
        nisa.activation(tile(256, rows=shared[second].shape[0]), nl.copy, shared[second])

    assert overlap(wb.estimate(kernel, target="trn2"), 0, 1) == together


@pytest.mark.parametrize(("byte", "together"), [(2044, False), (2048, True)])
def test_tiles_at_overlapping_addresses_are_ordered(byte, together):
    def kernel():
        nisa.memset(tile(address=(0, 0)), 1.0)
        nisa.activation(tile(address=(0, byte)), nl.copy, tile())

    assert overlap(wb.estimate(kernel, target="trn2"), 0, 1) == together


@pytest.mark.parametrize(("target", "together"), [("trn1", False), ("trn2", True)])
def test_vector_and_scalar_share_psum_only_from_trn2(target, together):
    def kernel():
        nisa.tensor_copy(tile(), tile(space="psum"))
        nisa.activation(tile(), nl.copy, tile(space="psum"))

    assert overlap(wb.estimate(kernel, target=target), 0, 1) == together


def test_an_explicit_dependency_orders_independent_instructions():
    def kernel():
        first = nisa.memset(tile(), 1.0)
        nisa.activation(tile(), nl.copy, tile()).depends_on(first)

    assert not overlap(wb.estimate(kernel, target="trn2"), 0, 1)


def test_fresh_tiles_are_prefetched_and_a_reused_one_is_not():
    fresh, reused = (streamed(65_536, 2048, reuse=reuse) for reuse in (False, True))
    transfers_ns = 2 * 128 * 65_536 * 4 / 400
    assert transfers_ns < fresh.total_ns < 1.1 * transfers_ns
    assert reused.total_ns > 1.5 * transfers_ns


@pytest.mark.parametrize(("width", "ahead"), [(8192, 3), (16_384, 176 // 64)])
def test_prefetch_stops_after_a_few_tiles_or_when_sbuf_is_full(width, ahead):
    def kernel(x):
        for start in range(0, x.shape[1], width):
            part = tile(width)
            nisa.dma_copy(part, x[:, start : start + width])
            nisa.reciprocal(part, part)

    timeline = wb.estimate(kernel, wb.Spec((128, 20 * 8192), "float32"), target="trn1")
    early_loads = timeline.start_ns[0::2] < timeline.end_ns[1]
    assert early_loads.sum() == ahead
    assert timeline.hbm_bytes == 128 * 20 * 8192 * 4


def hoard(x, count, changed):
    tiles = [tile(8192) for _ in range(count)]
    for part in tiles:
        nisa.dma_copy(part, x)
        if changed:
            nisa.tensor_scalar(part, part, nl.add, 1.0)
    for part in tiles:
        nisa.tensor_reduce(tile(1), nl.add, part, 1)


@pytest.mark.parametrize("changed", [False, True])
def test_tiles_that_do_not_fit_are_spilled(changed):
    x = wb.Spec((128, 8192), "float32")
    fits, spills = (wb.estimate(hoard, x, n, changed, target="trn1") for n in (5, 8))
    assert (fits.hbm_read_bytes, fits.hbm_write_bytes) == (5 * 2**22, 0)
    assert spills.hbm_read_bytes >= (8 + 3) * 2**22
    assert spills.hbm_write_bytes == (spills.hbm_read_bytes - 8 * 2**22 if changed else 0)
    assert spills.occupancy.peak_bytes("sbuf") <= 176 * 1024


def test_psum_that_overflows_costs_vector_and_tensor_time():
    def kernel(count):
        sums = [tile(space="psum") for _ in range(count)]
        for _ in range(2):
            for one in sums:
                nisa.nc_matmul(one, tile(128), tile())

    assert wb.estimate(kernel, 8).busy_ns["vector"] == 0
    overflowing = wb.estimate(kernel, 9, target="trn1").busy_ns
    assert overflowing["vector"] > 0
    assert overflowing["tensor"] >= (18 + 1) * 2048 / 2.8 - 1


def test_a_tile_larger_than_sbuf_still_gets_a_time():
    timeline = wb.estimate(lambda: nisa.memset(tile(60_000), 0.0), target="trn1")
    assert timeline.busy_ns["vector"] == pytest.approx(60_060 / 1.12)


def test_two_cores_halve_split_work_and_not_repeated_work():
    one = streamed(65_536, 2048)
    split, repeated = (streamed(65_536, 2048, lnc=2, split=split) for split in (True, False))
    running = [timeline.total_ns - timeline.launch_ns for timeline in (split, repeated, one)]
    assert running[0] / running[1] == pytest.approx(0.5, abs=0.03)
    assert running[1] / running[2] == pytest.approx(2 * 400 / 675, rel=0.02)  # they share HBM


def test_a_barrier_makes_one_core_wait_for_the_other():
    def kernel():
        shared, part = tile(space="shared_hbm"), tile()
        if nl.program_id(0) == 1:
            nisa.reciprocal(part, tile())
            nisa.dma_copy(shared, part)
        nisa.core_barrier(shared, (0, 1))
        if nl.program_id(0) == 0:
            nisa.dma_copy(part, shared)

    timeline = wb.estimate(kernel, target="trn2", lnc=2)
    dmas = {i.core: p for p, i in enumerate(timeline.trace) if i.op == "dma_copy"}
    assert timeline.start_ns[dmas[0]] > timeline.end_ns[dmas[1]]
    assert "waits for the other cores" in [link.reason for link in timeline.critical_path]


def test_a_run_and_an_estimate_agree():
    x = np.ones((128, 2048), np.float32)
    assert wb.run(stream, x, 256, target="trn2").timeline == streamed(2048, 256)
    assert streamed(2048, 512) != streamed(2048, 256)


def test_scheduling_restores_the_collector():
    streamed(512, 512)
    assert max(gc.get_threshold()) < 10**6


def test_a_tile_allocated_again_at_its_address_waits_for_its_last_use():
    def kernel():
        for _ in range(3000):
            nisa.activation(tile(), nl.copy, part := tile(address=(0, 0)))
            nisa.memset(part, 0.0)

    timeline = wb.estimate(kernel, target="trn2")
    assert (timeline.start_ns[1:] >= timeline.end_ns[:-1]).all()


def test_every_read_of_a_tile_waits_for_all_of_its_many_parts():
    def kernel():
        whole = tile(40)
        for column in range(40):
            nisa.memset(whole[:, column : column + 1], 0.0)
        for engine in (nisa.engine.scalar, nisa.engine.gpsimd):
            nisa.tensor_copy(tile(40), whole, engine)

    timeline = wb.estimate(kernel, target="trn2")
    assert timeline.start_ns[40:].min() > timeline.end_ns[:40].max()


def test_a_changed_target_changes_the_time():
    trace = streamed(1 << 16, 4096).trace
    usual = find_target("trn2")
    slow = dataclasses.replace(usual, dma_bytes_per_ns=usual.dma_bytes_per_ns / 2)
    ratio = make_schedule(trace, slow).total_ns / make_schedule(trace, usual).total_ns
    assert 1.8 < ratio < 2


def test_scaling_some_work_schedules_it_again():
    schedule = make_schedule(streamed(1 << 16, 4096).trace)
    assert schedule.scaled(np.ones(len(schedule.lanes))).total_ns == schedule.total_ns
    without_transfers = schedule.scaled(np.where(schedule.in_lane("dma"), 0.0, 1.0))
    vector_ns = schedule.busy_by_core(schedule.in_lane("vector"))[0]
    assert without_transfers.total_ns - schedule.target.launch_ns == pytest.approx(vector_ns, 0.05)


def test_a_spilled_tile_comes_back_only_where_it_is_touched():
    def kernel(rounds):
        tiles = [tile(8192) for _ in range(12)]
        for part in tiles:
            nisa.iota(part, [[1, 8192]])
        for column in range(rounds):
            for part in tiles:
                nisa.tensor_reduce(tile(1), nl.add, part[:, 64 * column : 64 * (column + 1)], 1)

    timeline = wb.estimate(kernel, 10, target="trn1")
    assert 0 < timeline.hbm_read_bytes <= 12 * 10 * 128 * 64 * 4
    assert timeline.hbm_write_bytes <= 12 * 128 * 8192 * 4


@pytest.mark.parametrize("seed", range(3))
def test_order_is_kept_among_hundreds_of_overlapping_views(seed):
    rng = np.random.default_rng(seed)
    count = 400
    starts, widths = rng.integers(0, 1024, count), rng.choice([2, 700], count)
    writes, engines = rng.random(count) < 0.3, rng.choice(["vector", "scalar"], count)

    def kernel():
        shared = tile(2048)
        for start, width, write, engine in zip(starts, widths, writes, engines, strict=True):
            operands = tile(int(width)), shared[:, int(start) : int(start + width)]
            nisa.tensor_copy(*operands[:: -1 if write else 1], getattr(nisa.engine, engine))

    timeline = wb.estimate(kernel, target="trn2")
    meet = (starts[:, None] < starts + widths) & (starts < (starts + widths)[:, None])
    ordered = np.triu(meet & (writes[:, None] | writes), 1)
    assert (timeline.end_ns[:, None] <= timeline.start_ns)[ordered].all()


def decode(n):
    cache, sums = tile(n), tile(n)
    for i in range(n):
        nisa.dma_copy(cache[:, i : i + 1], tile(1, space="private_hbm"))
        nisa.tensor_reduce(sums[:, i : i + 1], nl.add, cache[:, : i + 1], axis=1)


def scatter(n):
    out, rows = tile(n, space="shared_hbm"), tile(1, "int32")
    for i in range(n):
        nisa.dma_copy(out.ap([[n, 128], [1, 1]], i, vector_offset=rows, indirect_dim=0), tile(1))


def rows_then_columns(n):
    x, scratch, out = (tile(n, rows=n, space="private_hbm") for _ in range(3))
    for i in range(n):
        nisa.dma_copy(scratch[i : i + 1], x[i : i + 1])
    for i in range(n):
        nisa.dma_copy(out[:, i : i + 1], scratch[:, i : i + 1])


def barriers(n):
    out = tile(n, space="shared_hbm")
    for i in range(nl.program_id(0), n, 2):
        nisa.dma_copy(out[:, i : i + 1], tile(1))
        nisa.core_barrier(out, (0, 1))


@pytest.mark.parametrize("kernel", [decode, scatter, rows_then_columns, barriers])
def test_dependencies_grow_with_the_instructions_when_views_overlap(kernel):
    def looks(n):
        """The waits in the graph, and the other views that accesses are compared with."""
        trace = wb.estimate(kernel, n, target="trn2", lnc=1 + (kernel is barriers)).trace
        read, written = find_places(trace, find_target("trn2"), Graph())
        compared = sum(len(place.others) for places in read + written for place in places)
        return compared + sum(map(len, make_schedule(trace).graph.waits))

    assert looks(1500) < 7 * looks(300)


def test_a_token_is_appended_while_earlier_ones_are_still_read():
    timeline = wb.estimate(decode, 1500, target="trn2")
    assert timeline.start_ns[-2] < timeline.end_ns[-3]
    assert (timeline.start_ns[1::2] >= timeline.end_ns[0::2]).all()
