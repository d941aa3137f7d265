"""Small kernels with the mechanisms behind times that others measured on devices."""

import pytest

import workbench as wb
from tests.analysis.timing.small import tile

import nki.isa as nisa
import nki.language as nl


def copy(x):
    out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
    for i in range(nl.program_id(0), x.shape[0], nl.num_programs()):
        nl.store(out[i], nl.load(x[i]))
    return out


@pytest.mark.parametrize(("lnc", "least", "most"), [(1, 380, 400), (2, 620, 680)])
def test_two_cores_share_the_rate_of_one_hbm_stack(lnc, least, most):
    """Tilebench's streaming kernels take 14 us, and then move 620 to 680 GB/s."""
    timeline = wb.estimate(copy, wb.Spec((100, 128, 4096), "float32"), target="trn2", lnc=lnc)
    assert timeline.launch_ns < 14e3
    assert least < timeline.hbm_bytes / (timeline.total_ns - timeline.launch_ns) < most


def test_a_scatter_add_that_waits_for_the_last_takes_what_tilebench_measured():
    def count(index):
        table = nl.ndarray((8192, 1), nl.int32, buffer=nl.shared_hbm)
        nl.store(table.reshape((128, 64)), nl.zeros((128, 64), nl.int32))
        ones, places = nl.full((128, 1), 1, nl.int32), nl.load(index)
        for j in range(index.shape[1]):
            rows = table.ap([[1, 128], [1, 1]], vector_offset=places[:, j : j + 1], indirect_dim=0)
            nisa.dma_compute(dst=rows, srcs=[rows, ones], reduce_op=nl.add)
        return table

    timeline = wb.estimate(count, wb.Spec((128, 512), "int32"), target="trn2", lnc=1)
    assert (timeline.total_ns - timeline.launch_ns) / 512 == pytest.approx(3950, rel=0.05)


def test_a_copy_that_transposes_is_dearer_than_a_transpose_and_cheaper_than_lone_elements():
    def running_ns(load):
        def kernel(x):
            load(tile(128, "bfloat16"), x)

        timeline = wb.estimate(kernel, wb.Spec((128, 256), "bfloat16"), target="trn2", lnc=1)
        return timeline.total_ns - timeline.launch_ns

    transposed = running_ns(lambda dst, x: nisa.dma_transpose(dst, x[:, :128]))
    turned = running_ns(lambda dst, x: nisa.dma_copy(dst, x.ap([[1, 128], [256, 128]])))
    scattered = running_ns(lambda dst, x: nisa.dma_copy(dst, x[:, ::2]))
    assert 2 * transposed < turned < scattered / 4
