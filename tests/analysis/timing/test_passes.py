"""What the compiler is taken to do before the schedule."""

import pytest

import workbench as wb
from tests.analysis.timing.small import tile
from workbench.analysis.timing import schedule
from workbench.analysis.timing.schedule import make_schedule

import neuronxcc.nki.language as legacy_nl
import nki.isa as nisa
import nki.language as nl


def test_zeros_that_wait_for_their_first_use_are_not_spilled():
    def kernel():
        sums = [tile(8192) for _ in range(12)]
        for part in sums:
            nisa.memset(part, 0.0)
        for part in sums:
            nisa.tensor_scalar(part, part, nl.add, 1.0)

    timeline = wb.estimate(kernel, target="trn1")
    assert timeline.hbm_bytes == 0
    assert (timeline.end_ns[:12] <= timeline.start_ns[12:]).all()


@pytest.mark.parametrize(("value", "dropped"), [(0.0, True), (1.0, False)])
def test_zeroing_psum_for_a_matmul_is_free(value, dropped):
    def kernel():
        sums = tile(space="psum")
        nisa.memset(sums, value)
        nisa.nc_matmul(sums, tile(128), tile())

    timeline = wb.estimate(kernel, target="trn2")
    assert (timeline.busy_ns["vector"] == 0) == dropped
    assert len(timeline.start_ns) == 2


def copies(target, nki_version, dtype="float32", **engine):
    def kernel():
        for _ in range(40):
            nisa.tensor_copy(tile(dtype=dtype), tile(dtype=dtype, space="psum"), **engine)

    trace = wb.estimate(kernel, target=target).trace
    trace.nki_version = nki_version
    busy_ns = schedule(trace).busy_ns
    assert {instruction.engine for instruction in trace} == {"vector"}
    return busy_ns["scalar"] / (busy_ns["scalar"] + busy_ns["vector"])


def test_the_legacy_compiler_gives_copies_to_scalar():
    assert copies("trn1", "legacy") == 1
    assert copies("trn2", "legacy") == pytest.approx(0.5, abs=0.06)
    assert copies("trn2", "0.6") == 0


def test_a_copy_stays_where_the_kernel_put_it_or_where_it_is_exact():
    assert copies("trn2", "legacy", engine=nisa.engine.vector) == 0
    assert copies("trn1", "legacy", dtype="int32") == 0


def as_legacy(kernel, *args):
    trace = wb.estimate(kernel, *args, target="trn1").trace
    trace.nki_version = "legacy"
    return make_schedule(trace)


@pytest.mark.parametrize(("columns", "reads"), [(4, 1), (64, 3)])
def test_the_legacy_compiler_reuses_a_recent_load(columns, reads):
    def kernel(x):
        for _ in range(3):
            for start in range(0, x.shape[1], 512):
                nisa.dma_copy(part := tile(), x[:, start : start + 512])
                nisa.tensor_reduce(tile(3)[:, :1], nl.add, part, 1)

    x = wb.Spec((128, 512 * columns), "float32")
    assert as_legacy(kernel, x).hbm_traffic == (reads * 128 * 512 * columns * 4, 0)


@pytest.mark.parametrize(("changes", "products"), [(False, 1), (True, 5)])
def test_the_legacy_compiler_hoists_a_product_of_unchanged_tiles(changes, products):
    def kernel():
        factor, total = tile(), tile()
        for _ in range(5):
            nisa.tensor_tensor(square := tile(), factor, factor, nl.multiply)
            nisa.tensor_tensor(factor if changes else total, total, square, nl.add)

    assert as_legacy(kernel).in_lane("vector").sum() == 5 + products


def test_the_legacy_compiler_broadcasts_partitions_on_tensor():
    def kernel():
        row = legacy_nl.zeros((1, 512), "float32")
        legacy_nl.multiply(legacy_nl.ones((128, 512), "float32"), row.broadcast_to((128, 512)))

    timeline = wb.estimate(kernel, target="trn1", nki_version="legacy")
    assert timeline.busy_ns["tensor"] == pytest.approx(2 * 512 / 2.8)
    assert timeline.busy_ns["dma"] == 0
    assert timeline.end_ns[-1] - timeline.start_ns[-1] == pytest.approx((120 + 512) / 1.12)
