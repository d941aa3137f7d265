"""Costs against the published formulas, worked by hand."""

import pytest

import workbench as wb
from tests.analysis.timing.small import durations, tile
from workbench.analysis.timing import schedule
from workbench.core.platform.targets import find_target

import nki.isa as nisa
import nki.language as nl


def busy(kernel, *args, target="trn2"):
    return durations(wb.estimate(kernel, *args, target=target))


def copy(dtype="float32", space="sbuf", step=1, width=512):
    nisa.tensor_copy(tile(width, dtype), tile(width * step, dtype, space=space)[:, ::step])


def add(dtype="float32", space="sbuf"):
    nisa.tensor_tensor(tile(512, dtype), tile(512, dtype), tile(512, dtype, space=space), nl.add)


def test_reading_a_running_reduction_out_takes_64_cycles():
    def summing():
        nisa.tensor_scalar_reduce(tile(), tile(), nl.add, 1.0, nl.add, tile(1))

    (plain,) = busy(lambda: nisa.tensor_scalar(tile(), tile(), nl.add, 1.0), target="trn1")
    extra_ns = 64 / find_target("trn1").vector_ghz
    assert busy(summing, target="trn1") == [pytest.approx(plain + extra_ns)]


@pytest.mark.parametrize(
    ("kernel", "args", "v2_cycles", "v3_cycles"),
    [
        (copy, (), 512, 256),
        (copy, ("float32", "psum"), 512, 512),
        (copy, ("bfloat16",), 512, 128),
        (copy, ("bfloat16", "sbuf", 2), 512, 256),
        (copy, ("float32", "sbuf", 8), 1024, 512),
        (copy, ("float32", "sbuf", 1, 1), 64, 64),
        (add, (), 1024, 512),
        (add, ("float32", "psum"), 512, 512),
        (add, ("bfloat16",), 512, 256),
        (add, ("float16",), 1024, 256),
        (lambda: nisa.reciprocal(tile(), tile()), (), 2.6 * 512, 6.4 * 512),
        (lambda: nisa.tensor_reduce(tile(1), nl.add, tile(), 1), (), 512, 512),
        (lambda: nisa.memset(tile(512, "bfloat16"), 0.0), (), 256, 256),
        (
            lambda: nisa.tensor_tensor_scan(tile(), tile(), tile(), 0.0, nl.add, nl.add),
            (),
            1024,
            1024,
        ),
    ],
)
def test_vector_cycles(kernel, args, v2_cycles, v3_cycles):
    v2_start, v3_start = (120, 145) if "psum" in args else (60, 100)
    assert busy(kernel, *args, target="trn1") == pytest.approx([(v2_start + v2_cycles) / 1.12])
    assert busy(kernel, *args, target="trn2") == pytest.approx([(v3_start + v3_cycles) / 0.96])


def test_fewer_partitions_cost_as_much():
    assert busy(lambda: nisa.tensor_copy(tile(rows=1), tile(rows=1))) == busy(copy)


@pytest.mark.parametrize(
    ("dtype", "width", "hint", "cycles"),
    [
        ("bfloat16", 512, False, 512),
        ("bfloat16", 1, False, 64),
        ("float32", 512, False, 2048),
        ("float32", 512, True, 1024),
    ],
)
def test_matmul_cycles(dtype, width, hint, cycles):
    def kernel():
        nisa.nc_matmul(tile(width, space="psum"), tile(128, dtype), tile(width, dtype), hint)

    assert busy(kernel, target="trn1") == pytest.approx([cycles / 2.8])
    assert busy(kernel, target="inf2") == pytest.approx([cycles / 2.8 / 0.72])


def test_a_widely_strided_moving_tile_halves_tensors_rate():
    def kernel(step):
        moving = tile(512 * step, "bfloat16")[:, ::step]
        nisa.nc_matmul(tile(space="psum"), tile(128, "bfloat16"), moving)

    near, far = (busy(kernel, step, target="trn1")[0] for step in (8, 9))
    assert (near, far) == pytest.approx((512 / 2.8, 1024 / 2.8))


def test_matmuls_in_different_rows_of_the_array_share_its_time():
    def kernel():
        stationary, moving = tile(128, "bfloat16"), tile(512, "bfloat16")
        for top in (0, 64):
            operands = tile(space="psum"), stationary[top : top + 64], moving[top : top + 64]
            nisa.nc_matmul(*operands, tile_position=(top, 0), tile_size=(64, 128))

    assert sum(busy(kernel, target="trn1")) == pytest.approx(512 / 2.8)


def test_an_activation_pays_for_a_table_only_when_the_function_changes():
    def kernel():
        for op in (nl.exp, nl.copy, nl.exp, nl.log):
            nisa.activation(tile(), op, tile())

    plain = (190 + 512) / 1.2
    assert busy(kernel) == pytest.approx([plain + 1300, plain, plain, plain + 1300])


def load(x, step=1, **options):
    nisa.dma_copy(tile(x.shape[1] // step, rows=x.shape[0]), x[:, ::step], **options)


@pytest.mark.parametrize(
    ("shape", "step", "issue_ns", "move_ns"),
    [
        ((128, 1024), 1, 485 + 0.9 * 128, 8 * 4096 / 25),
        ((8, 1024), 1, 485 + 0.9 * 8, 8 * 4096 / 25),  # one engine
        ((128, 1), 1, 485 + 0.9 * 128, 8 * 12),
        ((128, 64), 2, 485 + 0.9 * 4096, 8 * 32 * 12),  # a descriptor for each element
    ],
)
def test_dma_issue_and_transfer(shape, step, issue_ns, move_ns):
    path = wb.estimate(load, wb.Spec(shape, "float32"), step, target="trn2").critical_path
    assert [link.end_ns - link.start_ns for link in path] == pytest.approx([issue_ns, move_ns])


def test_a_gather_pays_for_each_index():
    def gather(table, rows):
        source = table.ap([[64, rows], [1, 64]], vector_offset=tile(1, "int32", rows))
        nisa.dma_copy(tile(64, rows=rows), source)

    table = wb.Spec((1000, 64), "float32")
    few, many = (wb.estimate(gather, table, n, target="trn2").critical_path[0] for n in (8, 128))
    assert many.end_ns - few.end_ns == pytest.approx(120 * (4 + 0.9))


def test_hardware_descriptors_come_from_two_units():
    def kernel(x, engines):
        for engine in engines:
            load(x, dge_mode=nisa.dge_mode.hwdge, engine=engine)

    x, sync, scalar = wb.Spec((128, 8), "float32"), nisa.engine.sync, nisa.engine.scalar
    one, two = (wb.estimate(kernel, x, e, target="trn2") for e in ((sync, sync), (sync, scalar)))
    assert one.start_ns[1] - one.start_ns[0] == pytest.approx(600)
    assert two.start_ns[1] == two.start_ns[0]


@pytest.mark.parametrize("engine", ["tensor", "vector", "scalar", "gpsimd", "dma", "sync"])
def test_an_unknown_instruction_is_an_error(engine):
    trace = wb.estimate(copy).trace
    trace[0].op, trace[0].engine = "teleport", engine
    with pytest.raises(ValueError, match=f"no cost for teleport on the {engine}"):
        schedule(trace)


def test_disabling_descriptor_generation_makes_default_dmas_static(monkeypatch):
    def issue_ns(**options):
        first = wb.estimate(load, wb.Spec((128, 8), "float32"), **options).critical_path[0]
        return first.end_ns - first.start_ns

    assert issue_ns() == pytest.approx(485 + 0.9 * 128)
    monkeypatch.setenv("NEURON_CC_FLAGS", "-O1 --disable-dge")
    assert issue_ns() == pytest.approx(find_target("trn2").static_dma_ns)
    assert issue_ns(dge_mode=nisa.dge_mode.hwdge) == pytest.approx(600)


def matmuls(count, depth=128, pause=0):
    """512 cycles each, in two bursts. Between them Vector takes `pause` cycles."""
    stationary, moving = tile(128, "bfloat16", depth), tile(512, "bfloat16", depth)
    last = None
    for _ in range(2):
        sums = tile(space="psum")
        for _ in range(count):
            product = nisa.nc_matmul(sums, stationary, moving)
            if last:
                product.depends_on(last)
        last = nisa.memset(tile(pause), 1.0).depends_on(product) if pause else None


@pytest.mark.parametrize(
    ("target", "depth", "pause", "lost_ns"),
    [
        ("trn2", 128, 0, 1500),  # half of the first 3 us
        ("trn2", 128, 64, 1500),
        ("trn2", 128, 3000, 3000),
        ("trn2", 64, 0, 80 * 512 / 2.4),
        ("trn1", 128, 3000, 0),
    ],
)
def test_tensor_is_throttled_at_first_and_after_a_long_pause(target, depth, pause, lost_ns):
    timeline = wb.estimate(matmuls, 40, depth, pause, target=target)
    full_rate_ns = 80 * 512 / find_target(target).tensor_ghz
    assert timeline.busy_ns["tensor"] == pytest.approx(full_rate_ns + lost_ns)
