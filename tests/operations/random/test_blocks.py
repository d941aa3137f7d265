import itertools
import math

import numpy as np
import pytest

import workbench as wb
from workbench.kernels.rng.philox import BYTE_DIGITS

ONES = 0xFFFFFFFF
PHILOX_METHODS = ["tensor", "bytes", "limbs11", "limbs8", "gpsimd"]
TARGETS = [("trn1", 1, "0.3"), ("trn2", 2, "0.6"), ("trn3", 1, "0.7")]


def hexed(run):
    return [" ".join(f"{word:08x}" for word in block) for block in run.output]


def philox_in_python(counter, key, rounds):
    (x0, x1, x2, x3), (k0, k1) = counter, key
    for _ in range(rounds):
        p, q = 0xD2511F53 * x0, 0xCD9E8D57 * x2
        x0, x1, x2, x3 = q >> 32 ^ x1 ^ k0, q & ONES, p >> 32 ^ x3 ^ k1, p & ONES
        k0, k1 = k0 + 0x9E3779B9 & ONES, k1 + 0xBB67AE85 & ONES
    return [x0, x1, x2, x3]


@pytest.mark.parametrize("method", PHILOX_METHODS)
@pytest.mark.parametrize(("target", "lnc", "version"), TARGETS)
def test_philox_gives_random123s_known_answers(method, target, lnc, version):
    counters = [[0] * 4, [ONES] * 4, [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344]]
    keys = [[0, 0], [ONES, ONES], [0xA4093822, 0x299F31D0]]
    run = wb.random.philox4x32(
        counters, keys, method=method, target=target, lnc=lnc, nki_version=version
    )
    assert hexed(run) == [
        "6627e8d5 e169c58d bc57ac4c 9b00dbd8",
        "408f276d 41c83b0e a20bc7c6 6d5451fd",
        "d16cfe09 94fdcceb 5001e420 24126ea1",
    ]
    assert run.findings == []


@pytest.mark.parametrize("runner", ["emulator", "reference"])
def test_philox_with_seven_rounds(runner):
    run = wb.random.philox4x32([[0] * 4], [0, 0], rounds=7, runner=runner)
    assert hexed(run) == ["5f6fb709 0d893f64 4f121f81 4f730a48"]


@pytest.mark.parametrize("method", PHILOX_METHODS)
def test_one_round_on_words_of_extreme_bytes(method):
    """These drive the column sums of the byte methods to their limits."""
    words = [
        int.from_bytes(four) for four in itertools.product((0, 1, 127, 128, 254, 255), repeat=4)
    ]
    counters = [[word, 3, word, 5] for word in words]
    run = wb.random.philox4x32(counters, [7, 9], rounds=1, method=method)
    assert run.output.tolist() == [philox_in_python(counter, (7, 9), 1) for counter in counters]
    assert run.findings == []


@pytest.mark.parametrize("method", ["tensor", "bytes"])
def test_byte_methods_multiply_a_million_words_exactly(method):
    counters = np.random.default_rng(2).integers(0, 2**32, (500_000, 4), np.uint32)
    counters[:, 1::2] = 0
    out = wb.random.philox4x32(counters, [0, 0], rounds=1, method=method).output.astype(np.uint64)
    for source, result, multiplier in ((0, 2, 0xD2511F53), (2, 0, 0xCD9E8D57)):
        got = out[:, result] << 32 | out[:, result + 1]
        assert got.tolist() == [word * multiplier for word in counters[:, source].tolist()]


@pytest.mark.parametrize(
    ("digits", "multiplier"), [(BYTE_DIGITS[0], 0xD2511F53), (BYTE_DIGITS[1], 0xCD9E8D57)]
)
def test_byte_digits_spell_the_multiplier_and_keep_every_partial_sum_exact(digits, multiplier):
    for byte in range(4):
        assert sum(digits[k][byte] << 16 * k for k in range(4)) == multiplier << 8 * byte
    for column in digits:
        terms = [term for digit in column for term in (digit % 256, digit - digit % 256)]
        for sign in (1, -1):
            assert 255 * sum(max(sign * term, 0) for term in terms) + 256 < 2**24


@pytest.mark.parametrize("rounds", [1, 2, 16])
@pytest.mark.parametrize("runner", ["emulator", "reference"])
def test_philox_with_a_key_for_each_counter(rounds, runner):
    words = np.random.default_rng(rounds).integers(0, 2**32, (300, 6), np.uint32)
    run = wb.random.philox4x32(words[:, :4], words[:, 4:], rounds, runner=runner)
    assert run.output.tolist() == [philox_in_python(w[:4], w[4:], rounds) for w in words.tolist()]


@pytest.mark.parametrize(
    "how", [{"method": "halves"}, {"method": "gpsimd"}, {"runner": "reference"}]
)
@pytest.mark.parametrize(("target", "lnc", "version"), TARGETS)
def test_threefry_gives_random123s_known_answers(how, target, lnc, version):
    words = [[0] * 4, [ONES] * 4]
    run = wb.random.threefry4x32(words, words, target=target, lnc=lnc, nki_version=version, **how)
    assert hexed(run) == [
        "9c6ca96a e17eae66 fc10ecd4 5256a7d8",
        "2a881696 57012287 f6c7446e a16a6732",
    ]
    assert run.findings == []


@pytest.mark.parametrize(
    "how",
    [
        {"target": "trn1", "nki_version": "0.3"},
        {"target": "trn2", "lnc": 2},
        {"runner": "reference"},
    ],
)
def test_box_muller_follows_its_definition_at_the_extremes_too(how):
    edges = [0, 1, 255, 256, 2**30, 2**31 - 1, 2**31, 3 * 2**30, 0xFFFFFF00, 0xFFFFFF80, ONES]
    pairs = [
        *itertools.product(edges, edges),
        *np.random.default_rng(3).integers(0, 2**32, (2000, 2)).tolist(),
    ]
    expected = []
    for first, second in pairs:
        u = np.float32(first) * np.float32(2**-32) + np.float32(2**-33)
        radius, angle = math.sqrt(-2 * math.log(u)), 2 * math.pi * (second >> 8) / 2**24
        expected += [radius * math.cos(angle), radius * math.sin(angle)]
    run = wb.random.box_muller(np.ravel(pairs), **how)
    assert run.output.dtype == np.float32
    np.testing.assert_allclose(run.output, expected, rtol=0, atol=4e-6)
    assert run.findings == []


@pytest.mark.parametrize("runner", ["emulator", "reference"])
def test_counters_and_keys_broadcast(runner):
    counter, keys = [1, 2, 3, 4], [[5, 6], [7, 8]]
    expected = [philox_in_python(counter, key, 10) for key in keys]
    assert wb.random.philox4x32(counter, keys, runner=runner).output.tolist() == expected
    assert wb.random.philox4x32(counter, keys[0], runner=runner).output.tolist() == expected[0]


def test_an_estimate_from_a_spec_equals_the_runs_timeline():
    run = wb.random.box_muller(wb.random.bits(2000, seed=0))
    assert (
        wb.estimate(wb.random.box_muller, wb.Spec(2000, "uint32")).total_ns == run.timeline.total_ns
    )


def test_empty_inputs():
    assert wb.random.philox4x32(np.zeros((0, 4), int), [1, 2]).output.shape == (0, 4)
    assert wb.random.box_muller([]).output.shape == (0,)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: wb.random.philox4x32([0] * 3, [0, 0]), r"shape \(n, 4\)"),
        (lambda: wb.random.philox4x32([[0] * 4] * 3, [[0, 0]] * 2), r"keys has \(2,\) entries"),
        (lambda: wb.random.philox4x32([[0] * 4], [0, 0], rounds=17), "from 1 to 16"),
        (lambda: wb.random.threefry4x32([[0] * 4], [0] * 4, method="tensor"), "'halves'"),
        (lambda: wb.random.box_muller([1, 2, 3]), "even length"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
