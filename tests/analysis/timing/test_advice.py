"""Each kernel takes `followed`, with which it does as its advice says."""

import pytest

import workbench as wb
from tests.analysis.timing.small import stream, streamed, tile
from workbench.kernels import rng

import nki.isa as nisa
import nki.language as nl


def spec(*shape, dtype="float32"):
    return wb.Spec(shape, dtype)


def narrow(x, followed):
    out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
    width = 1024 if followed else 64
    for left in range(0, x.shape[1], width):
        part = nl.load(x[:, left : left + width])
        for _ in range(20):
            nisa.tensor_scalar(part, part, nl.maximum, 0.0)
        nl.store(out[:, left : left + width], part)
    return out


def low(x, followed):
    rows = 128 if followed else 64
    for top in range(0, x.shape[0], rows):
        part = nl.load(x[top : top + rows, :])
        nisa.reciprocal(part, part)


def thin(followed):
    part = tile(512) if followed else tile(8192, rows=8)
    for _ in range(10):
        nisa.tensor_tensor(part, part, part, nl.add)


def softmax(x, followed):
    """Its rows are 64 wide, and no tile can be wider."""
    out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
    for step, top in enumerate(range(0, x.shape[0], 128)):
        if followed and step % 16 == 0:
            many = nl.load(x.ap([[64, 128], [128 * 64, 16], [1, 64]], offset=top * 64))
        rows = many[:, step % 16, :] if followed else nl.load(x[top : top + 128, :])
        powers, total = tile(64), tile(1)
        nisa.activation_reduce(powers, nl.exp, rows, nl.add, total)
        nisa.reciprocal(total, total)
        nisa.tensor_scalar(powers, powers, nl.multiply, total)
    return out


def small_dmas(x, followed):
    return stream(x, 1024 if followed else 32)


def by_columns(x, followed):
    return stream(x, 256 if followed else 1)


def biases(x, followed):
    together = nl.load(x) if followed else None
    for at in range(64):
        bias = together[:, at : at + 1] if followed else nl.load(x[:, at : at + 1])
        nisa.activation(tile(512, "bfloat16"), nl.copy, tile(512, space="psum"), scale=bias)


def rereading(x, followed):
    kept = nl.load(x) if followed else None
    for _ in range(20):
        nisa.tensor_copy(tile(64), (kept if followed else nl.load(x))[:, :64])


def hoarding(followed):
    source = tile(4096)
    for _ in range(4 if followed else 1):
        tiles = [tile(4096) for _ in range(8 if followed else 32)]
        for each in tiles:
            nisa.tensor_copy(each, source)
        for each in tiles:
            nisa.activation(each, nl.copy, each)


def refilling(x, followed):
    return stream(x, 1024, reuse=not followed)


def lopsided(followed):
    for _ in range(20 if followed else 40 * nl.program_id(0)):
        nisa.memset(tile(1024), 1.0)


def all_on_vector(followed):
    engine = nisa.engine.scalar if followed else nisa.engine.vector
    for _ in range(20):
        nisa.tensor_tensor(tile(1024), tile(1024), tile(1024), nl.add)
        nisa.tensor_scalar(tile(1024), tile(1024), nl.multiply, 2.0, engine=engine)


def beside_gpsimd(followed):
    engine = nisa.engine.scalar if followed else nisa.engine.vector
    for _ in range(20):
        nisa.iota(tile(1024, "int32"), [[1, 1024]])
        nisa.tensor_scalar(tile(1024), tile(1024), nl.multiply, 2.0, engine=engine)


def alternating(followed):
    functions = [nl.sin, nl.gelu] * 10
    part = tile(1024)
    for function in sorted(functions, key=id) if followed else functions:
        nisa.activation(part, function, part)


@pytest.mark.parametrize(
    ("code", "kernel", "args", "line"),
    [
        ("narrow-tiles", narrow, (spec(128, 16_384),), "tensor_scalar"),
        ("few-partitions", low, (spec(2048, 1024),), "reciprocal"),
        ("few-partitions", thin, (), "tensor_tensor"),
        ("small-dmas", softmax, (spec(32_768, 64),), "nl.load"),
        ("small-dmas", small_dmas, (spec(128, 8192),), "dma_copy"),
        ("small-dmas", by_columns, (spec(128, 256),), "dma_copy"),
        ("small-dmas", biases, (spec(128, 64),), "nl.load"),
        ("reloads", rereading, (spec(128, 2048),), "nl.load"),
        ("spills", hoarding, (), "each"),
        ("little-overlap", refilling, (spec(128, 32_768),), "dma_copy(part"),
        ("idle-core", lopsided, (), "memset"),
        ("busy-engine", all_on_vector, (), "tensor_scalar"),
        ("shared-port", beside_gpsimd, (), "tensor_scalar"),
        ("activation-tables", alternating, (), "activation"),
    ],
)
@pytest.mark.parametrize("target", ["trn1", "trn2", "trn3"])
def test_following_advice_gains_what_it_said(code, kernel, args, line, target):
    if (target, code) == ("trn1", "idle-core"):
        pytest.skip("trn1 has no LNC 2")
    options = {"target": target, "lnc": 2 if code == "idle-core" else 1}
    before, after = (wb.estimate(kernel, *args, followed, **options) for followed in (False, True))
    advice = before.advice[0]
    assert advice.code == code
    assert line in before.trace.source_line(advice.file, advice.line)
    assert before.total_ns - after.total_ns == pytest.approx(advice.gain_ns, rel=0.25)


def test_sharing_a_launch_gains_what_it_said():
    def vector_work():
        nisa.memset(tile(), 1.0)

    def both():
        vector_work()
        vector_work()

    alone = wb.estimate(vector_work)
    (advice,) = alone.advice
    assert (advice.code, advice.line) == ("launch-bound", vector_work.__code__.co_firstlineno)
    gain_ns = 2 * alone.total_ns - wb.estimate(both).total_ns
    assert gain_ns == pytest.approx(advice.gain_ns, rel=0.25)


def test_advice_is_ranked_and_none_is_given_for_a_small_gain():
    timeline = streamed(4096, 16)
    gains = [advice.gain_ns for advice in timeline.advice]
    assert len(gains) > 1 and gains == sorted(gains, reverse=True)
    assert gains[-1] >= 0.03 * timeline.total_ns
    assert streamed(65_536, 2048).advice == []


def test_a_tile_that_a_skipping_gather_may_keep_is_not_to_be_reallocated():
    def kernel(x):
        kept, rows = tile(1024), tile(1, "int32")
        for _ in range(20):
            gathered = x.ap([[1024, 128], [1, 1024]], vector_offset=rows)
            nisa.dma_copy(kept, gathered, oob_mode=nisa.oob_mode.skip)
            nisa.reciprocal(tile(1024), kept)

    advice = wb.estimate(kernel, spec(512, 1024), target="trn2").advice
    assert "little-overlap" not in [one.code for one in advice]


def matmul(a, b, merged=False):
    (depth, rows), columns = a.shape, b.shape[1]
    out = nl.ndarray((rows, columns), a.dtype, buffer=nl.shared_hbm)
    for i in range(0, rows, 128):
        for j in range(0, columns, 512):
            total = tile(space="psum")
            for step, k in enumerate(range(0, depth, 128)):
                left = nl.load(a[k : k + 128, i : i + 128])
                if merged and step % 4 == 0:
                    pattern = [[columns, 128], [128 * columns, 4], [1, 512]]
                    four = nl.load(b.ap(pattern, offset=k * columns + j))
                right = four[:, step % 4, :] if merged else nl.load(b[k : k + 128, j : j + 512])
                nisa.nc_matmul(total, left, right)
            nl.store(out[i : i + 128, j : j + 512], nl.copy(total, dtype=a.dtype))
    return out


def test_dmas_are_not_to_be_joined_where_that_loses_time():
    x = spec(1024, 1024, dtype="bfloat16")
    before, after = (wb.estimate(matmul, x, x, merged, target="trn1") for merged in (False, True))
    assert after.total_ns > before.total_ns
    assert before.advice and not any("(128, 4, 512)" in one.message for one in before.advice)


def test_advice_from_stretches_of_a_long_kernel_gains_what_it_said():
    a, b = spec(4096, 1536, dtype="bfloat16"), spec(4096, 4096, dtype="bfloat16")
    before, after = (wb.estimate(matmul, a, b, merged, target="trn2") for merged in (False, True))
    (advice,) = (one for one in before.advice if "(128, 4, 512)" in one.message)
    assert len(before.trace) > 9000
    assert before.total_ns - after.total_ns == pytest.approx(advice.gain_ns, rel=0.1)


def test_a_row_that_is_reduced_is_not_to_be_wider_than_its_tensor():
    timeline = wb.estimate(softmax, spec(8192, 64), False, target="trn2")
    assert timeline.advice and not any("wide" in one.message for one in timeline.advice)


def test_a_language_function_is_not_told_to_take_an_engine():
    def kernel():
        for _ in range(20):
            nl.multiply(nl.add(tile(1024), tile(1024)), 2.0)

    (advice,) = wb.estimate(kernel, target="trn2").advice
    assert "write it as nisa.tensor_scalar(..., engine=nisa.engine.scalar)" in advice.message


def test_work_on_few_partitions_is_told_so_and_not_of_an_idle_engine():
    def noise(state):
        u = tile(8192, rows=8)
        rng.uniform(u, rng.load(state))
        nisa.tensor_tensor(u, u, u, nl.multiply)

    advice = wb.estimate(noise, wb.random.state(0), target="trn2").advice
    assert "8 of 128 partitions" in advice[0].message
    assert not any("GpSimd" in one.message for one in advice)
