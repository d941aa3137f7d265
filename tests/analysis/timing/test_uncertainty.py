import pytest

import workbench as wb
from tests.analysis.timing.small import streamed, tile
from workbench.analysis.timing.uncertainty import ERROR, SPREADS

import nki.isa as nisa
import nki.language as nl


def on_gpsimd():
    for _ in range(100):
        nisa.iota(tile(4096), [[1, 4096]])


def turning(x):
    for _ in range(100):
        nisa.dma_copy(tile(128), x.ap([[1, 128], [128, 128]]))


def hoarding():
    tiles = [tile(8192) for _ in range(12)]
    for part in tiles * 3:
        nisa.tensor_scalar(part, part, nl.add, 1.0)


@pytest.mark.parametrize(
    ("timeline", "largest"),
    [
        (lambda: streamed(64, 64), "the launch"),
        (lambda: streamed(1 << 18, 4096), ERROR),
        (lambda: wb.estimate(on_gpsimd), "GpSimd's rates"),
        (lambda: wb.estimate(turning, wb.Spec((128, 128), "f4")), "indirect and transposing DMAs"),
        (lambda: wb.estimate(hoarding), "what the compiler spills"),
    ],
)
def test_the_range_names_what_the_trace_is_sensitive_to(timeline, largest):
    timeline = timeline()
    low, high = found = timeline.range_ns
    assert 0 < low < timeline.total_ns < high
    assert found.largest == largest
    assert largest in str(found)


def test_a_long_plain_kernel_has_the_validated_spread_and_trn3_a_wider_one():
    known, unknown = (streamed(1 << 21, 4096, target=target) for target in ("trn2", "trn3"))
    assert [ns / known.total_ns for ns in known.range_ns] == pytest.approx(SPREADS[False], rel=0.01)
    assert unknown.range_ns[1] / unknown.total_ns > 1.1 * SPREADS[False][1]


def test_a_kernel_without_instructions_has_an_empty_range():
    assert wb.estimate(lambda: None).range_ns == (0, 0)


def test_many_small_dmas_may_be_faster_unless_they_name_hardware_descriptors():
    def loads(x, mode):
        for _ in range(500):
            nisa.dma_copy(tile(8), x, dge_mode=mode)

    x, modes = wb.Spec((128, 8), "float32"), (nisa.dge_mode.unknown, nisa.dge_mode.hwdge)
    open_, named = (wb.estimate(loads, x, mode, target="trn2") for mode in modes)
    assert open_.range_ns[0] < 0.6 * open_.total_ns and named.range_ns[0] > 0.9 * named.total_ns
