"""`workbench.kernels.rng` inside kernels as users write them."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import workbench as wb
from tests.operations.random.oracle import normals, oracle, uniforms
from workbench.core.platform.capabilities import NKI_VERSIONS
from workbench.kernels import rng
from workbench.kernels.rng.tiles import PHILOX_METHODS

import nki
import nki.isa as nisa
import nki.language as nl

CHIPS = [("trn1", 1), ("inf2", 1), ("trn2", 2), ("trn3", 2)]
KINDS = ["bits", "uniform", "normal", "dropout"]


@nki.jit
def tiled(x, state, kind, height, width, method="auto", rate=0.25):
    """A matrix like `x` from the stream, in tiles of `height` by `width`."""
    rows, columns = x.shape
    out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
    gen = rng.load(state, method)
    turn = 0
    for top in range(0, rows, height):
        for left in range(0, columns, width):
            turn += 1
            if turn % nl.num_programs(0) == nl.program_id(0):
                bottom, right = min(top + height, rows), min(left + width, columns)
                tile = nl.ndarray((bottom - top, right - left), x.dtype, buffer=nl.sbuf)
                start = top * columns + left
                if kind == "bits":
                    rng.bits(tile, gen, start, columns)
                elif kind == "uniform":
                    rng.uniform(tile, gen, start, columns)
                elif kind == "normal":
                    rng.normal(tile, gen, start, columns)
                else:
                    nisa.dma_copy(tile, x[top:bottom, left:right])
                    rng.dropout(tile, tile, gen, rate, start, columns)
                nisa.dma_copy(out[top:bottom, left:right], tile)
    return out


def drawn(kind, shape, tile, place=(5, 6, 8), dtype=np.float32, method="auto", **launch):
    x = np.full(shape, 3, np.uint32 if kind == "bits" else dtype)
    run = wb.run(tiled, x, wb.random.state(*place), kind, *tile, method, **launch)
    assert (run.runner, run.findings) == ("emulator", [])
    return run


def assert_stream(kind, output, place=(5, 6, 8)):
    words = oracle(output.size, *place)
    if kind == "normal":
        np.testing.assert_allclose(output.ravel(), normals(words), rtol=0, atol=4e-6)
    else:
        kept = 4.0 * (uniforms(words) >= 0.25)
        expected = {"bits": words, "uniform": uniforms(words), "dropout": kept}[kind]
        np.testing.assert_array_equal(output.ravel(), expected)


@pytest.mark.parametrize(("chip", "version"), list(itertools.product(CHIPS, NKI_VERSIONS)), ids=str)
def test_any_tiling_gives_the_stream_on_every_target_and_version(chip, version):
    draw = np.random.default_rng([CHIPS.index(chip), NKI_VERSIONS.index(version)])
    for kind in KINDS:
        height, width = int(draw.integers(1, 129)), 4 * int(draw.integers(1, 30))
        rest = draw.uniform(0, 1)  # of a second tile, below the first or beside it
        shape = [(height + int(rest * height), width), (height, width + 4 * int(rest * width / 4))]
        shape = shape[draw.integers(2)]
        # Block 2^32, where the counter's second word changes, lies within the matrix.
        offset = 2**34 * int(draw.integers(1, 2**31)) - 4 * int(draw.integers(np.prod(shape) // 4))
        place = *map(int, draw.integers(2**64, size=2, dtype=np.uint64)), offset
        launch = {"target": chip[0], "lnc": chip[1], "nki_version": version}
        method = str(draw.choice(["tensor", "bytes", "bytes"]))
        run = drawn(kind, shape, (height, width), place, method=method, **launch)
        assert_stream(kind, run.output, place)


@pytest.mark.parametrize("method", PHILOX_METHODS)
def test_only_the_tensor_method_takes_the_tensor_engine_or_psum(method):
    run = drawn("dropout", (128, 8), (128, 8), method=method)
    assert_stream("dropout", run.output)
    spaces = {region.buffer.space for i in run.trace for region in i.writes}
    assert ("psum" in spaces) == ("tensor" in {i.engine for i in run.trace}) == (method == "tensor")


@pytest.mark.parametrize("kind", ["bits", "dropout"])
def test_a_row_wider_than_one_pass(kind):
    assert_stream(kind, drawn(kind, (2, 9000), (2, 9000), method="bytes").output)


@pytest.mark.parametrize("kind", ["uniform", "normal"])
@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_narrow_floats_are_the_rounded_values_and_uniforms_stay_below_one(kind, dtype):
    wide, narrow = (
        drawn(kind, (128, 256), (128, 256), dtype=d).output for d in (np.float32, dtype)
    )
    rounded = wide.astype(dtype)
    if kind == "uniform":
        assert rounded.max() == 1
        rounded[rounded == 1] = np.nextafter(dtype(1), dtype(0))
    np.testing.assert_array_equal(narrow, rounded)


def fill(state, shape, place, dtype=nl.uint32, start=0, row_stride=None):
    """Draws into a part of a zeroed tile."""
    tile = nl.ndarray(shape, dtype, buffer=nl.sbuf)
    nisa.memset(tile, 0)
    rng.bits(tile[place], rng.load(state, "bytes"), start, row_stride)
    out = nl.ndarray(shape, dtype, buffer=nl.shared_hbm)
    nisa.dma_copy(out, tile)
    return out


def test_a_view_of_any_width_at_any_partition_leaves_its_surroundings_alone():
    place, start, stride = np.s_[32:35, 2:9], 2**33 - 4000, 1000
    run = wb.run(fill, wb.random.state(1), (64, 12), place, start=start, row_stride=stride)
    expected = np.zeros((64, 12), np.uint32)
    expected[place] = [oracle(7, 1, 0, start + row * stride) for row in range(3)]
    np.testing.assert_array_equal(run.output, expected)
    assert run.findings == []


def test_int32_serves_for_the_state_and_the_words_and_free_axes_are_flattened():
    run = wb.run(fill, wb.random.state(1).view(np.int32), (128, 2, 6), np.s_[:], nl.int32)
    np.testing.assert_array_equal(run.output.view(np.uint32).ravel(), oracle(128 * 12, 1))
    assert run.findings == []


def test_dropout_of_psum_and_of_partitions_that_start_late():
    def kernel(x, state):
        gen, ones = rng.load(state), nl.load(x)
        product = nl.ndarray((128, 128), nl.float32, buffer=nl.psum)
        nisa.nc_matmul(product, ones, ones)
        rng.dropout(ones[64:128, :], ones[64:128, :], gen, 0.5, 64 * 128)
        results = nl.ndarray((2, 128, 128), nl.float32, buffer=nl.shared_hbm)
        nisa.dma_copy(results[0], ones)
        rng.dropout(ones, product, gen, 0.5)
        nisa.dma_copy(results[1], ones)
        return results

    run = wb.run(kernel, np.ones((128, 128), np.float32), wb.random.state(2), target="trn2")
    factors = 2 * (uniforms(oracle(128 * 128, 2)) >= 0.5).reshape(128, 128)
    np.testing.assert_array_equal(run.output[0], np.vstack([np.ones((64, 128)), factors[64:]]))
    np.testing.assert_array_equal(run.output[1], 128 * factors)
    assert run.findings == []


@pytest.mark.parametrize(("rate", "value"), [(0, 3), (1, 0)])
def test_dropout_at_the_ends_of_its_range(rate, value):
    assert (drawn("dropout", (4, 64), (4, 64), rate=rate).output == value).all()


def test_another_state_runs_the_same_program():
    def program(place):
        trace = drawn("normal", (4, 8), (4, 8), place).trace
        return [(i.op, dict(i.attrs), [r.shape for r in i.reads + i.writes]) for i in trace]

    assert program((0, 0, 0)) == program((2**64 - 1, 9, 2**65))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"start": 2}, "start = 0, 4, 8"),
        ({"row_stride": 6}, "row_stride"),
        ({"start": 2**33}, "offset"),
        ({"dtype": nl.float32}, "uint32 or int32"),
        ({"state": np.uint32([1, 2])}, r"state\(seed\)"),
    ],
)
def test_misuse_is_named(change, message):
    arguments = {"state": wb.random.state(0), "shape": (8, 8), "place": np.s_[:], **change}
    with pytest.raises(AssertionError, match=message):
        wb.run(fill, **arguments)


def test_a_state_needs_a_whole_block():
    with pytest.raises(ValueError, match="multiple of 4"):
        wb.random.state(0, offset=2)


@pytest.mark.parametrize(("target", "lnc"), [("trn1", 1), ("trn2", 2)])
def test_fused_dropout_is_modelled_faster_than_a_mask_through_hbm(target, lnc):
    def apply_mask(x, drawn):
        out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
        for left in range(2048 * nl.program_id(0), x.shape[1], 2048 * nl.num_programs(0)):
            tile, mask = nl.load(x[:, left : left + 2048]), nl.load(drawn[:, left : left + 2048])
            nisa.tensor_scalar(mask, mask, nl.greater_equal, 0.25, op1=nl.multiply, operand1=4 / 3)
            nisa.tensor_tensor(tile, tile, mask, nl.multiply)
            nisa.dma_copy(out[:, left : left + 2048], tile)
        return out

    def modelled_ns(kernel, *arguments):
        return wb.estimate(kernel, *arguments, target=target, lnc=lnc).total_ns

    x = wb.Spec((128, 16384), "float32")
    apart = modelled_ns(wb.random.uniform, 128 * 16384) + modelled_ns(apply_mask, x, x)
    assert modelled_ns(tiled, x, wb.random.state(0), "dropout", 128, 8192) < apart
