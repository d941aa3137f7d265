import math

import numpy as np
import pytest

from tests.emulator.isa.tiles import clean, filled, into, normal, only, run, tile

import nki.isa as nisa
import nki.language as nl

COMMAND = nisa.reduce_cmd
erf = np.vectorize(math.erf)


def slope_of(function):
    return lambda x: (function(x + 1e-6) - function(x - 1e-6)) / 2e-6


def gelu(x):
    return x * (1 + erf(x / 2**0.5)) / 2


def silu(x):
    return x * (1 + np.tanh(x / 2)) / 2


def gelu_by_sigmoid(x):
    return silu(1.702 * x) / 1.702


ANY_INPUT = {
    "copy": lambda x: x,
    "square": lambda x: x * x,
    "abs": abs,
    "sign": lambda x: x / abs(x),
    "relu": lambda x: x * (x > 0),
    "prelu": lambda x: x * (x > 0),
    "exp": lambda x: math.e**x,
    "sigmoid": lambda x: silu(x) / x,
    "tanh": lambda x: np.sinh(x) / np.cosh(x),
    "softplus": lambda x: np.logaddexp(0, x),
    "mish": lambda x: x * np.tanh(np.logaddexp(0, x)),
    "erf": erf,
    "erf_dx": slope_of(erf),
    "silu": silu,
    "silu_dx": slope_of(silu),
    "gelu": gelu,
    "gelu_dx": slope_of(gelu),
    "gelu_apprx_tanh": lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
    "gelu_apprx_sigmoid": gelu_by_sigmoid,
    "gelu_apprx_sigmoid_dx": slope_of(gelu_by_sigmoid),
}
LIMITED = {
    "log": (math.log, 2.0**-64, 2.0**64),
    "sqrt": (math.sqrt, 2.0**-116, 2.0**118),
    "rsqrt": (lambda x: x**-0.5, 2.0**-87, 2.0**97),
    "reciprocal": (lambda x: 1 / x, -(2.0**-42), 2.0**42),
    "arctan": (math.atan, -np.pi / 2, np.pi / 2),
    "sin": (math.sin, -np.pi, np.pi),
}


def activation_of(name, **options):
    return into(lambda dst, x: nisa.activation(dst, getattr(nl, name), x, **options))


@pytest.mark.parametrize("name", ANY_INPUT)
def test_functions_of_any_input(name):
    x = 4 * normal(8, 32)
    expected = ANY_INPUT[name](x.astype(float))
    np.testing.assert_allclose(clean(activation_of(name), x), expected, rtol=1e-5, atol=1e-6)
    extremes = np.array([[-np.inf, -3e38, 3e38, np.inf]], np.float32)
    assert not np.isnan(clean(activation_of(name), extremes)).any()


@pytest.mark.parametrize("name", LIMITED)
def test_functions_with_a_valid_range(name):
    exact, *ends = LIMITED[name]
    x = np.array([[*ends, 0.75]], np.float32)
    got = clean(activation_of(name), x)
    np.testing.assert_allclose(got[0], [exact(float(value)) for value in x[0]], rtol=1e-6)
    for end, outward in zip(x[0], (0.99 if abs(ends[0]) < 1 else 1.01, 1.01), strict=False):
        outside = np.full((1, 1), end * outward, np.float32)
        only(run(activation_of(name), outside).findings, "activation-range", name)


def test_log1p_keeps_small_inputs():
    x = np.float32([[1e-10, 0.5]])
    got = clean(activation_of("log1p", engine=nisa.gpsimd_engine), x)
    np.testing.assert_allclose(got, [[1e-10, math.log(1.5)]], rtol=1e-6)


def test_scale_and_bias_round_once():
    x, scale, bias = normal(8, 64), normal(8, 1), normal(8, 1, seed=1)
    for constant in (None, 0.125, 1.1):

        def fused(dst, x, scale, bias, constant=constant):
            nisa.activation(dst, nl.copy, x, bias=bias, scale=constant or scale)

        exact = x.astype(float) * (np.float32(constant) if constant else scale) + bias
        got = clean(into(fused), x, scale, bias, target="trn2")
        np.testing.assert_array_equal(got, exact.astype(np.float32))


def test_subnormal_products_become_zero():
    x = np.array([[1e-30, 1e-20, 0]], np.float32)
    assert (clean(activation_of("copy", scale=1e-10), x) != 0).tolist() == [[False, True, False]]


def test_a_copy_on_scalar_loses_large_integers():
    done = run(activation_of("copy"), np.full((1, 1), 2**24 + 1, np.int32))
    only(done.findings, "inexact-integer", "16777217", "16777216")


def test_the_fused_sum_is_taken_before_the_cast_and_chains():
    x = normal(8, 4, 16)

    def body(x):
        narrow, first, both = tile(x.shape, nl.bfloat16), tile((8, 1)), tile((8, 1))
        nisa.activation_reduce(narrow, nl.exp, x, nl.add, first)
        nisa.activation(narrow, nl.tanh, x)
        nisa.activation(x, nl.square, x, None, 2.0, nl.add, both, COMMAND.reduce)
        return first, both

    first, both = clean(body, x)
    np.testing.assert_allclose(first[:, 0], np.exp(x).sum((1, 2)), rtol=1e-5)
    np.testing.assert_allclose(both[:, 0], (np.exp(x) + 4 * x * x).sum((1, 2)), rtol=1e-5)


def test_reduce_res_may_overlap_dst():
    def body(x):
        nisa.activation_reduce(x, nl.copy, x, nl.add, x[:, :1])
        return x

    assert clean(body, np.array([[1, 2, 3]], np.float32)).tolist() == [[6, 2, 3]]


def test_registers_that_nothing_reset():
    def body(x):
        nisa.activation(x, nl.exp, x, reduce_op=nl.add, reduce_res=tile((2, 1)))

    only(run(body, normal(2, 4)).findings, "uninitialized-read", "reset_reduce")


def test_an_idle_vector_instruction_disturbs_the_registers():
    def body(x):
        for command in (COMMAND.reset_reduce, COMMAND.idle, COMMAND.reduce):
            nisa.exponential(tile(x.shape), x, reduce_cmd=command)

    only(run(body, normal(2, 4)).findings, "unverified-semantics", "idle")


def test_exponential():
    x, peak = normal(8, 16), normal(8, 1)

    def body(x, peak):
        total = tile((8, 1))
        nisa.exponential(x, x, peak, total, COMMAND.load_reduce, reduce_init=5.0)
        return x, total

    powers, total = clean(body, x, peak)
    np.testing.assert_allclose(powers, np.exp(x) / np.exp(peak), rtol=1e-5)
    np.testing.assert_allclose(total[:, 0], 5 + powers.sum(1), rtol=1e-5)


@pytest.mark.parametrize(
    ("op0", "op1", "options", "inner"),
    [
        (nl.multiply, nl.add, {}, lambda x: 2 * x + 3),
        (nl.multiply, nl.subtract, {}, lambda x: 2 * x - 3),
        (nl.multiply, nl.subtract, {"reverse1": True}, lambda x: 3 - 2 * x),
        (nl.multiply, nl.bypass, {}, lambda x: 2 * x),
        (nl.add, nl.bypass, {}, lambda x: x + 2),
        (nl.subtract, nl.bypass, {"reverse0": True}, lambda x: 2 - x),
        (nl.bypass, nl.bypass, {}, lambda x: x),
    ],
)
def test_activate2(op0, op1, options, inner):
    x = 3 * normal(8, 16)

    def body(x):
        peak = tile((8, 1))
        reduction = {
            "reduce_op": nl.abs_max,
            "reduce_res": peak,
            "reduce_cmd": COMMAND.reset_reduce,
        }
        nisa.activate2(x, nl.prelu, x, 2.0, 3.0, op0, op1, 0.5, **options, **reduction)
        return x, peak

    got, peak = clean(body, x)
    np.testing.assert_allclose(got, np.maximum(inner(x), inner(x) / 2), rtol=1e-6)
    np.testing.assert_array_equal(peak[:, 0], [max(row, key=abs) for row in got])


def test_the_bias_of_log_on_trn1():
    x = np.ones((4, 4), np.float32)
    for bias, severity in ((0.0, "error"), (None, "warning")):
        found = run(activation_of("log", bias=bias), x, target="trn1").findings
        assert [(f.code, f.severity) for f in found] == [("NCC_IBIR605", severity)]
        assert not clean(activation_of("log", bias=bias), x, target="trn2").any()
    with_tile = into(lambda dst, x: nisa.activation(dst, nl.log, x, bias=filled((4, 1), 0.0)))
    assert not clean(with_tile, x, target="trn1").any()
