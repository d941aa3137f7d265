from dataclasses import replace

import pytest

import workbench as wb
from tests.analysis.timing.small import streamed, tile
from workbench.analysis.timing.schedule import make_schedule
from workbench.analysis.timing.uncertainty import latency_range
from workbench.core.platform.targets import find_target

import nki.isa as nisa
import nki.language as nl


def range_of(timeline):
    return latency_range(make_schedule(timeline.trace))


def on_gpsimd():
    for _ in range(100):
        nisa.iota(tile(4096), [[1, 4096]])


def strided_copies():
    for _ in range(100):
        nisa.tensor_copy(tile(4096), tile(8192)[:, ::2], nisa.engine.vector)


def hoarding():
    tiles = [tile(8192) for _ in range(12)]
    for part in tiles * 3:
        nisa.tensor_scalar(part, part, nl.add, 1.0)


@pytest.mark.parametrize(
    ("timeline", "largest"),
    [
        (lambda: streamed(64, 64), "the launch"),
        (lambda: streamed(1 << 18, 4096), "the DMA engines' rate"),
        (lambda: streamed(4096, 8), "how DMA descriptors are built"),
        (lambda: wb.estimate(on_gpsimd), "GpSimd's rates"),
        (
            lambda: wb.estimate(strided_copies, target="trn2"),
            "the engines' rates on strided and mixed types",
        ),
        (lambda: wb.estimate(hoarding), "what the compiler spills"),
    ],
)
def test_the_range_names_what_the_trace_is_sensitive_to(timeline, largest):
    timeline = timeline()
    low, high = found = range_of(timeline)
    assert 0 < low < timeline.total_ns < high
    assert found.largest == largest
    assert largest in str(found)


def test_an_assumptions_effect_is_what_a_new_schedule_gives():
    timeline = wb.estimate(strided_copies, target="trn2")
    slow = make_schedule(timeline.trace, replace(find_target("trn2"), trusts_fast_paths=False))
    more_ns = range_of(timeline).assumptions[0].more_ns
    assert more_ns == pytest.approx(slow.total_ns - timeline.total_ns, rel=0.01)


def test_a_kernel_without_instructions_has_an_empty_range():
    assert range_of(wb.estimate(lambda: None)) == (0, 0)
