"""`workbench.kernels.rng` inside kernels as users write them."""

import itertools
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from scipy import stats

import workbench as wb
from tests.operations.random.oracle import normals, oracle, uniforms
from workbench.core.platform.capabilities import NKI_VERSIONS, STRUCTURED_LOOPS
from workbench.kernels import rng
from workbench.kernels.rng.tiles import PHILOX_METHODS

import nki
import nki.isa as nisa
import nki.language as nl

CHIPS = [("trn1", 1), ("inf2", 1), ("trn2", 2), ("trn3", 2)]
KINDS = ["bits", "uniform", "normal", "gumbel", "dropout", "dropout16", "dropout8"]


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
                elif kind == "gumbel":
                    rng.gumbel(tile, gen, start, columns)
                else:
                    nisa.dma_copy(tile, x[top:bottom, left:right])
                    rng.dropout(tile, tile, gen, rate, start, columns, int(kind[7:] or 24))
                nisa.dma_copy(out[top:bottom, left:right], tile)
    return out


def drawn(kind, shape, tile, place=(5, 6, 8), dtype=np.float32, method="auto", **launch):
    x = np.full(shape, 3, np.uint32 if kind == "bits" else dtype)
    run = wb.run(tiled, x, wb.random.state(*place), kind, *tile, method, **launch)
    assert (run.runner, run.findings) == ("emulator", [])
    return run


def assert_stream(kind, output, place=(5, 6, 8)):
    words = oracle(output.size + output.size % 2, *place)
    if kind in ("normal", "gumbel"):
        expected = normals(words) if kind == "normal" else stats.gumbel_r.ppf((words + 0.5) / 2**32)
        np.testing.assert_allclose(output.ravel(), expected[: output.size], rtol=0, atol=4e-6)
    elif kind[7:]:
        narrow = words.view(f"uint{kind[7:]}")[: output.size]
        np.testing.assert_array_equal(output.ravel(), 4.0 * (narrow >= 2 ** int(kind[7:]) / 4))
    else:
        kept = 4.0 * (uniforms(words) >= 0.25)
        expected = {"bits": words, "uniform": uniforms(words), "dropout": kept}[kind]
        np.testing.assert_array_equal(output.ravel(), expected[: output.size])


@pytest.mark.parametrize(("chip", "version"), list(itertools.product(CHIPS, NKI_VERSIONS)), ids=str)
def test_any_tiling_gives_the_stream_on_every_target_and_version(chip, version):
    draw = np.random.default_rng([CHIPS.index(chip), NKI_VERSIONS.index(version)])
    for kind in draw.permutation(KINDS)[:3].tolist():
        height, width = int(draw.integers(1, 129)), int(draw.integers(4, 120))
        rest = draw.uniform(0, 1)  # of a second tile, below the first or beside it
        shape = [(height + int(rest * height), width), (height, width + int(rest * width))]
        shape = shape[draw.integers(2)]
        # Block 2^32, where the counter's second word changes, lies within the matrix.
        offset = 2**34 * int(draw.integers(1, 2**31)) - 4 * int(draw.integers(np.prod(shape)) // 4)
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


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("rows", "columns", "width"), [(3, 50_257, 30_001), (8, 4096, 4096)])
def test_few_rows_of_any_length(kind, rows, columns, width):
    assert_stream(kind, drawn(kind, (rows, columns), (rows, width), method="bytes").output)


@pytest.mark.parametrize("columns", [9000, 8193])
def test_rows_wider_than_one_pass(columns):
    assert_stream("bits", drawn("bits", (65, columns), (65, columns), method="bytes").output)


def steps(state, count, placed=False, step=1):
    """Each turn of a device loop stores a draw of 4 by 6 words. Two plain draws follow."""
    out = nl.ndarray((nl.num_programs(0), 16, 4, 6), nl.uint32, buffer=nl.shared_hbm)
    gen, kept = rng.load(state, "bytes"), nl.zeros((4, 16 * 6), nl.uint32)

    def turn(index):
        tile, moved = nl.ndarray((4, 6), nl.uint32), nl.ndarray((4, 15 * 6), nl.uint32)
        rng.bits(tile, gen, index if placed else None)
        nisa.tensor_copy(moved, kept[:, 6:], engine=nisa.engine.vector)
        nisa.tensor_copy(kept[:, :90], moved, engine=nisa.engine.vector)
        nisa.tensor_copy(kept[:, 90:], tile, engine=nisa.engine.vector)

    nl.fori_loop(0, count * step, turn, step)
    rng.bits(kept[:, 0:6], gen)
    rng.bits(kept[:, 6:12], gen)
    for index in range(16):
        nisa.dma_copy(out[nl.program_id(0), index], kept[:, 6 * index : 6 * index + 6])
    return out


@pytest.mark.parametrize("version", STRUCTURED_LOOPS.versions)
def test_draws_without_a_start_go_on_in_a_device_loop_and_differ_between_cores(version):
    run = wb.run(steps, wb.random.state(1, 2, 8), 14, target="trn2", lnc=2, nki_version=version)
    assert run.findings == []
    for words, stream in zip(np.roll(run.output, -2, 1), (2, 2 + 2**62), strict=True):
        np.testing.assert_array_equal(words.ravel(), oracle(16 * 24, 1, stream, 8))


@pytest.mark.parametrize("version", STRUCTURED_LOOPS.versions)
@pytest.mark.parametrize("step", [25, 2**27 + 3])
def test_start_may_be_a_device_scalar_and_fresh_draws_then_keep_clear(version, step):
    run = wb.run(steps, wb.random.state(1), 14, True, step, target="trn1", nki_version=version)
    assert run.findings == []
    placed = [oracle(24, 1, 0, turn * step) for turn in range(14)]
    np.testing.assert_array_equal(run.output.ravel(), np.append(oracle(48, 1, 2**61), placed))


def test_fresh_draws_do_not_come_round_again():
    def far_apart(state):
        out = nl.ndarray((5, 2, 4), nl.uint32, buffer=nl.shared_hbm)
        gen = rng.load(state, "bytes")
        for turn in range(5):
            tile = nl.ndarray((2, 4), nl.uint32)
            rng.bits(tile, gen, row_stride=2**32 - 4)
            nisa.dma_copy(out[turn], tile)
        return out

    firsts = wb.run(far_apart, wb.random.state(1)).output[:, 0]
    expected = [oracle(4, 1, turn // 2 << 52, turn % 2 << 32) for turn in range(5)]
    np.testing.assert_array_equal(firsts, expected)


def test_narrow_masks_keep_the_mean_at_the_rate_that_they_can_tell():
    kept = drawn("dropout8", (128, 64), (128, 64), rate=0.1).output
    assert set(kept.ravel()) == {0, np.float32(3) * np.float32(256 / 230)}


@pytest.mark.parametrize(
    ("dtype", "chip", "version"),
    list(
        zip(
            ["bfloat16", "float16", "float8_e5m2", "float8_e4m3", "int8"],
            2 * CHIPS,
            NKI_VERSIONS,
            strict=False,
        )
    ),
)
def test_stochastic_rounding_takes_a_neighbour_and_keeps_the_mean(dtype, chip, version):
    def kernel(x, state):
        out = nl.ndarray(x.shape, getattr(nl, dtype), buffer=nl.shared_hbm)
        tile = nl.ndarray(x.shape, out.dtype, buffer=nl.sbuf)
        rng.round(tile, nl.load(x), rng.load(state, "bytes"))
        nisa.dma_copy(out, tile)
        return out

    draw = np.random.default_rng(0)
    x = draw.uniform(-1, 1, 128) * 2.0 ** draw.integers(-26, 7, 128)
    x[:6] = 0, 1, 1 + 2**-12, 1 - 2**-13, -2 - 2**-11, 100
    x = np.float32(x)
    launch = {"target": chip[0], "nki_version": version}
    run = wb.run(kernel, np.repeat(x[:, None], 4096, 1), wb.random.state(3), **launch)
    assert [f for f in run.findings if not f.rule.startswith("parser")] == []
    every = np.arange(256**run.output.itemsize).astype(f"u{run.output.itemsize}")
    with np.errstate(invalid="ignore"):
        grid = np.unique(every.view(run.output.dtype).astype(float))
    below, above = grid[np.searchsorted(grid, x, "right") - 1], grid[np.searchsorted(grid, x)]
    got = run.output.astype(float)
    assert ((got == below[:, None]) | (got == above[:, None])).all()
    assert (
        np.abs(got.mean(1) - x)
        <= 4.5 * np.sqrt((x - below) * (above - x) / 4096) + (above - below) / 2048
    ).all()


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
    place, start, stride = np.s_[32:35, 2:9], np.int64(2**33 - 4000), 1000
    run = wb.run(fill, wb.random.state(1), (64, 12), place, start=start, row_stride=stride)
    expected = np.zeros((64, 12), np.uint32)
    expected[place] = [oracle(7, 1, 0, int(start) + row * stride) for row in range(3)]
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
        rng.dropout(ones, product, gen, 0.5, 0)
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
        ({"start": -4}, "not negative"),
        ({"row_stride": -8}, "not negative"),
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


def test_masks_of_8_bits_and_tiles_of_few_rows_are_modelled_cheap():
    def modelled_ns(shape, kind, height):
        x, state = wb.Spec(shape, "float32"), wb.random.state(0)
        return wb.estimate(tiled, x, state, kind, height, 8192, target="trn2", lnc=2).total_ns

    masks = [modelled_ns((512, 8192), f"dropout{bits}", 128) / 1000 for bits in (24, 16, 8)]
    noise = modelled_ns((8, 128_256), "gumbel", 8) / 1000
    assert masks[0] >= 2.5 * masks[2] and noise <= 500
    manual = (Path(__file__).parents[3] / "docs/random.md").read_text()
    assert "takes {:.0f}, {:.0f} or {:.0f} us".format(*masks) in manual
    assert f"takes {noise:.0f} us" in manual
