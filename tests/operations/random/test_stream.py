import functools
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import workbench as wb
from tests.operations.random.oracle import ORACLES, normals, oracle
from workbench.kernels.rng.distributions import write_uniforms
from workbench.operations.random import reference
from workbench.operations.random.planning import GENERATOR_METHODS

import nki.language as nl

VARIANTS = [
    (generator, method) for generator, methods in GENERATOR_METHODS.items() for method in methods
]
WORD64 = st.integers(0, 2**64 - 1)


@pytest.mark.parametrize(("generator", "method"), VARIANTS)
@pytest.mark.parametrize(
    ("target", "lnc", "version"), [("trn1", 1, "0.3"), ("trn2", 2, "0.4"), ("trn3", 2, "0.7")]
)
def test_words_match_randomgen_across_block_2_to_the_32(generator, method, target, lnc, version):
    where = (2049, 0xFEDCBA9876543210, 0x89ABCDEF01234567, 4 * (0x7FFFFFFF << 32 | 2**32 - 200) + 1)
    run = wb.random.bits(
        where[0],
        **dict(zip(("seed", "stream", "offset"), where[1:], strict=True)),
        generator=generator,
        method=method,
        tile_width=3,
        target=target,
        lnc=lnc,
        nki_version=version,
    )
    np.testing.assert_array_equal(run.output, oracle(*where, generator))
    assert (run.runner, run.findings) == ("emulator", [])


@settings(max_examples=12)
@given(
    st.integers(1, 1500),
    WORD64,
    WORD64,
    st.integers(0, 2**66 - 1500),
    st.sampled_from(sorted(ORACLES)),
)
def test_any_stretch_matches_randomgen(n, seed, stream, offset, generator):
    for runner in ("emulator", "reference"):
        run = wb.random.bits(
            n, seed=seed, stream=stream, offset=offset, generator=generator, runner=runner
        )
        np.testing.assert_array_equal(run.output, oracle(n, seed, stream, offset, generator))


@pytest.mark.parametrize("runner", ["emulator", "reference"])
@pytest.mark.parametrize("n", [0, 1, 2**20 + 1])
def test_any_length(n, runner):
    words = oracle(n + n % 2, 7)
    bits, uniform, normal = (
        draw(n, seed=7, runner=runner)
        for draw in (wb.random.bits, wb.random.uniform, wb.random.normal)
    )
    assert [np.asarray(run).dtype for run in (bits, uniform, normal)] == [
        np.uint32,
        np.float32,
        np.float32,
    ]
    np.testing.assert_array_equal(bits.output, words[:n])
    np.testing.assert_array_equal(uniform.output, (words[:n] >> 8) / 2**24)
    np.testing.assert_allclose(normal.output, normals(words)[:n], rtol=0, atol=4e-6)
    assert bits.findings == uniform.findings == normal.findings == []


@pytest.mark.parametrize("runner", ["emulator", "reference"])
def test_the_last_values_of_a_stream(runner):
    run = wb.random.bits(5, seed=0, stream=2**64 - 1, offset=2**66 - 5, runner=runner)
    np.testing.assert_array_equal(run.output, oracle(5, 0, 2**64 - 1, 2**66 - 5))


@pytest.mark.parametrize("draw", [wb.random.bits, wb.random.uniform, wb.random.normal])
@pytest.mark.parametrize("cut", [1, 2, 3, 4, 515])
def test_a_split_draw_equals_the_whole(draw, cut):
    draw = functools.partial(draw, seed=5, stream=6, offset=7)
    parts = [draw(cut).output, draw(700 - cut, offset=7 + cut, target="trn2", lnc=2).output]
    np.testing.assert_array_equal(np.concatenate(parts), draw(700).output)


def test_the_largest_words_give_uniforms_below_one():
    def kernel(words):
        out = nl.ndarray(words.shape, nl.float32, nl.shared_hbm)
        tile = nl.ndarray(words.shape, nl.float32, nl.sbuf)
        write_uniforms(tile, [nl.load(words)])
        nl.store(out, tile)
        return out

    words = np.tile(np.uint32([0xFFFFFF80, 0xFFFFFFFF]), (128, 1))
    assert (wb.run(kernel, words).output == 1 - 2**-24).all()
    assert (reference.uniform(words) == 1 - 2**-24).all()


def test_normals_pass_a_ks_test():
    assert stats.kstest(wb.random.normal(50_000, seed=11).output, "norm").pvalue > 0.01


def test_seed_and_offset_leave_the_program_unchanged():
    def program(run):
        return [(i.op, dict(i.attrs), [r.shape for r in i.reads + i.writes]) for i in run.trace]

    assert program(wb.random.normal(512, seed=0)) == program(
        wb.random.normal(512, seed=2**63, stream=9, offset=2**34 - 1)
    )


def test_both_cores_take_half():
    cores = [i.core for i in wb.random.bits(4096, seed=0, target="trn2", lnc=2).trace]
    assert cores.count(0) == cores.count(1) > 0


@pytest.mark.parametrize(("generator", "method"), VARIANTS)
def test_the_widest_tiles_fit_the_smallest_chip(generator, method):
    run = wb.random.normal(
        4 * 128 * 2560 - 3, seed=0, generator=generator, method=method, tile_width=2560
    )
    assert run.findings == []


@pytest.mark.parametrize("name", ["seed", "stream"])
@pytest.mark.parametrize(
    ("value", "error"),
    [
        (-1000, ValueError),
        (2**64, ValueError),
        (1.5, TypeError),
        (True, TypeError),
        ("7", TypeError),
    ],
)
def test_a_bad_seed_is_refused_with_the_range(name, value, error):
    with pytest.raises(error, match=rf"{name} must be an integer from 0 to 2\^64 - 1"):
        wb.random.bits(4, **{"seed": 0, name: value})


def test_numpy_integers_equal_pythons():
    run = wb.random.bits(
        np.int8(9), seed=np.uint64(2**64 - 1), stream=np.int32(3), offset=np.uint64(2**64 - 2)
    )
    np.testing.assert_array_equal(run.output, oracle(9, 2**64 - 1, 3, 2**64 - 2))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"n": -1}, "n must be"),
        ({"n": 10**12}, "n must be"),
        ({"n": 2, "offset": 2**66 - 1}, "stream ends"),
        ({"n": 1, "tile_width": 0}, "tile_width"),
        ({"n": 1, "generator": "xorwow"}, "'philox', 'threefry'"),
        ({"n": 1, "method": "direct"}, "philox's method"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        wb.random.normal(seed=0, **arguments)


@pytest.mark.parametrize(
    "call",
    [
        lambda **how: wb.random.normal(10**7, seed=0, **how),
        lambda **how: wb.random.bits(10**6, seed=0, tile_width=8, target="trn2", lnc=2, **how),
        lambda **how: wb.random.philox4x32(
            np.broadcast_to(np.uint32(0), (10**7, 4)), [1, 2], **how
        ),
    ],
)
def test_a_draw_past_the_limit_is_refused_before_anything_is_computed(call, monkeypatch):
    def compute(*_):
        raise AssertionError("computed")

    monkeypatch.setenv("WORKBENCH_MAX_INSTRUCTIONS", "10000")
    monkeypatch.setattr("workbench.emulator.machine.call.Call.write", compute)
    with pytest.raises(
        wb.KernelError, match=r"past the limit of 10,000.*WORKBENCH_MAX_INSTRUCTIONS"
    ):
        call(runner="emulator")


def test_a_draw_at_the_limit_runs(monkeypatch):
    monkeypatch.setenv("WORKBENCH_MAX_INSTRUCTIONS", "1500")
    with pytest.raises(wb.KernelError, match="at least") as refusal:
        wb.random.bits(1500, seed=0, tile_width=1)
    needed = re.search(r"at least ([\d,]+)", str(refusal.value))[1].replace(",", "")
    monkeypatch.setenv("WORKBENCH_MAX_INSTRUCTIONS", needed)
    np.testing.assert_array_equal(wb.random.bits(1500, seed=0, tile_width=1).output, oracle(1500))


@pytest.mark.parametrize("draw", [wb.random.bits, wb.random.normal])
def test_a_broken_multiply_is_not_hidden_by_the_reference(draw, monkeypatch):
    monkeypatch.setattr("workbench.kernels.rng.philox._multiply", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        draw(8, seed=0)


@pytest.mark.parametrize("runner", ["emulator", "reference"])
def test_seven_rounds_give_random123s_known_answer(runner):
    words = wb.random.bits(4, seed=0, rounds=7, runner=runner).output
    assert words.tolist() == [0x5F6FB709, 0x0D893F64, 0x4F121F81, 0x4F730A48]
    for refused in ({"rounds": 6}, {"rounds": 7, "generator": "threefry"}):
        with pytest.raises(ValueError, match="rounds"):
            wb.random.bits(4, seed=0, **refused)
