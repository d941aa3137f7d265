"""Code that a simulator would run gets its values, and an error at its line."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import workbench as wb
from tests.emulator.frontends.nki.launching import codes, counting, fatal, on_hbm, on_tiles, randoms

import nki.isa as nisa
import nki.language as nl

X = randoms(8, 8, low=0.5)
WORDS = counting(8, 8, dtype=np.int32)


def assert_carries_on(run, body, code, expected):
    assert {(f.code, f.line) for f in run.findings} == {(code, body.__code__.co_firstlineno)}
    assert_allclose(run.output, expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("body", "x"),
    [
        (lambda t: -t, X),
        (lambda t: abs(-t), X),
        (lambda t: t**2, X),
        (lambda t: 2 / t, X),
        (lambda t: t @ t, X),
        (lambda t: t % 3, WORDS),
        (lambda t: ~t, WORDS),
        (lambda t: 12 & t, WORDS),
    ],
)
def test_a_python_operator_computes_as_in_numpy(body, x):
    assert_carries_on(on_tiles(body, x), body, "wont-compile", body(x))


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (lambda t: nl.add(t, float(t[0, 5])), WORDS + 5),
        (lambda t: t[:, : int(t[0, 3])], WORDS[:, :3]),
        (lambda t: nl.where(t[:, :1], t, t[:1, 2:3]), np.where(WORDS[:, :1], WORDS, 2)),
    ],
)
def test_what_only_a_simulator_can_do(body, expected):
    assert_carries_on(on_tiles(body, WORDS), body, "wont-compile", expected)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (lambda t: nl.sum(t, 0), X.sum(0, keepdims=True)),
        (lambda t: nl.sum(t, (0, 1)), [[X.sum()]]),
        (lambda t: nl.max(t, axis=[0], keepdims=True), X.max(0, keepdims=True)),
        (lambda t: t.reshape((2, 32)), X.reshape(2, 32)),
    ],
)
def test_working_across_partitions(body, expected):
    assert_carries_on(on_tiles(body, X), body, "invalid-operand", expected)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (lambda x: nl.exp(x), np.exp(X)),
        (lambda x: nl.load_transpose2d(x.reshape((8, 8, 1))), X.T),
    ],
)
def test_an_operand_in_hbm(body, expected):
    run = on_hbm(body, X)
    assert_carries_on(run, body, "invalid-operand", expected)
    assert run.timeline.total_ns > 0


def test_a_host_scalar_as_an_operand():
    run = on_hbm(lambda x, limit: nl.subtract(nl.load(x), limit), X, np.array(1, np.float32))
    assert set(codes(run)) == {"invalid-operand", "wont-compile"}
    assert_allclose(run.output, X - 1)


def test_a_removed_keyword_is_dropped_only_if_it_changes_nothing():
    def convert(tile, dtype):
        result = nl.ndarray(tile.shape, nl.float16)
        nisa.tensor_copy(dst=result, src=tile, dtype=dtype)
        return result

    run = on_tiles(lambda t: convert(t, nl.float16), X)
    assert codes(run) == ["wont-compile"]
    assert_allclose(run.output, X.astype(np.float16))
    assert "takes the dtype of dst" in fatal(on_tiles, lambda t: convert(t, nl.int8), X).message
    assert codes(on_hbm(lambda x: nl.load(x, mask=None), X)) == ["wont-compile"]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (lambda t: t // 2, "right_shift"),
        (lambda t: range(t), "scalar_load"),
        (lambda t: nl.affine_range(8 / 2), "tuple of integers"),
        (lambda t: nl.broadcast_to(t, 8), "tuple of integers"),
        (lambda t: nl.rms_norm(t, t, 1, n=0), "n counts"),
        (lambda t: t[:, None], "expand_dim"),
        (lambda t: nl.where(t == 1, t, t), "nl.equal"),
        (lambda t: nl.exp(nisa.tensor_copy(t, t)), "return no tile"),
        (lambda t: nl.ndarray((8, 8), nl.int8).reshape((4, 16)), "across partitions"),
    ],
)
def test_what_cannot_go_on_says_what_to_write(body, words):
    assert words in fatal(on_tiles, body, WORDS).message


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (lambda t: t.T, "nl.transpose"),
        (lambda t: t.astype(nl.int8), "nl.copy"),
        (lambda t: nl.cast(t, nl.int8), "nl.copy"),
    ],
)
def test_a_habit_from_numpy_gets_the_nki_form(body, words):
    with pytest.raises(AttributeError, match=words):
        on_tiles(body, X)


def test_rounding_a_large_integer_is_inexact():
    assert codes(on_tiles(nl.floor, WORDS + 2**24)) == ["inexact-integer"]


@pytest.mark.parametrize("nki_version", ["0.3", "0.7"])
def test_a_saturating_copy_suggests_a_view(nki_version):
    x = np.uint32([[0xD2511F53]])
    (finding,) = on_tiles(lambda t: nl.copy(t, nl.int32), x, nki_version=nki_version).findings
    assert finding.code == "saturating-cast" and ".view(nl.int32)" in finding.message


def test_the_simulators_imprecise_mode_is_not_silently_ignored(monkeypatch):
    monkeypatch.setenv("NKI_PRECISE_FP", "0")
    with pytest.warns(RuntimeWarning, match="NKI_PRECISE_FP=0 is not emulated"):
        assert wb.run(lambda x: x, X, runner="emulator").findings == []
