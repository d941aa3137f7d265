import math

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb

BF16 = ml_dtypes.bfloat16
OPS = ("bias", "relu", "gelu", "sigmoid", "scale", "clamp", "add", "dequant")
SCOPES = ("k_tile", "output_tile", "kernel")
CHIPS = [("trn1", 1), ("inf2", 1), ("trn2", 1), ("trn2", 2), ("trn3", 1), ("trn3", 2)]

erf = np.frompyfunc(math.erf, 1, 1)
FORMULAS = {
    "bias": lambda x, e, k: x + e["bias"],
    "relu": lambda x, e, k: np.where(x > 0, x, 0),
    "gelu": lambda x, e, k: x / 2 * (1 + erf(x / math.sqrt(2)).astype(float)),
    "sigmoid": lambda x, e, k: (1 + np.tanh(x / 2)) / 2,
    "scale": lambda x, e, k: x * e["factor"],
    "clamp": lambda x, e, k: np.minimum(np.maximum(x, e["lo"]), e["hi"]),
    "add": lambda x, e, k: x + e["other"].astype(float),
    "dequant": lambda x, e, k: x * e["scale"][k],
}


def expected(a, b, epilogue):
    total = np.zeros((len(a), b.shape[1]))
    for k in range(0, len(b), 128):
        part = a[:, k : k + 128].astype(float) @ b[k : k + 128].astype(float)
        for entry in epilogue:
            if entry["scope"] == "k_tile":
                part = FORMULAS[entry["op"]](part, entry, k // 128)
        total += part
    for entry in epilogue:
        if entry["scope"] != "k_tile":
            total = FORMULAS[entry["op"]](total, entry, 0)
    return total


def problem(m, n, k, steps, dtype=np.float32):
    rng = np.random.default_rng(m + n + k)
    a = (rng.normal(size=(m, k)) / math.sqrt(k or 1)).astype(dtype)
    b = rng.normal(size=(k, n)).astype(dtype)
    fields = {
        "bias": lambda: {"bias": rng.normal(size=n)},
        "scale": lambda: {"factor": rng.uniform(-2, 2)},
        "clamp": lambda: {"lo": -0.5, "hi": 0.75},
        "add": lambda: {"other": rng.normal(size=(m, n)).astype(dtype)},
        "dequant": lambda: {"scale": rng.uniform(0.5, 2, -(-k // 128))},
    }
    return a, b, [{"op": op, "scope": scope, **fields.get(op, dict)()} for op, scope in steps]


def check(m, n, k, steps=(), dtype=np.float32, **options):
    a, b, epilogue = problem(m, n, k, steps, dtype)
    run = wb.gemm(a, b, epilogue, **options)
    assert run.findings == []
    assert (run.output.dtype, run.output.shape) == (dtype, (m, n))
    rtol = 2**-8 if dtype is BF16 else 1e-5
    np.testing.assert_allclose(run.output.astype(float), expected(a, b, epilogue), rtol, atol=5e-5)
    return run


@pytest.mark.parametrize("runner", ["emulator", "reference"])
@pytest.mark.parametrize("dtype", [np.float32, BF16])
@pytest.mark.parametrize("scope", SCOPES)
@pytest.mark.parametrize("op", OPS)
def test_every_op_in_every_scope(op, scope, dtype, runner):
    k = 100 if op == "dequant" and scope != "k_tile" else 300
    target, lnc = ("trn2", 2) if dtype is BF16 else ("trn1", 1)
    run = check(130, 40, k, [(op, scope)], dtype, runner=runner, target=target, lnc=lnc)
    if runner == "emulator":
        assert f"{op}@{scope}" in {row.label for row in run.timeline.by_stage}


MIXED = [
    ("add", "k_tile"), ("dequant", "k_tile"), ("bias", "output_tile"), ("relu", "output_tile"),
    ("add", "output_tile"), ("scale", "kernel"), ("bias", "kernel"),
]  # fmt: skip


@pytest.mark.parametrize("nki_version", ["0.3", "0.4", "0.5", "0.6", "0.7"])
@pytest.mark.parametrize(("target", "lnc"), CHIPS)
def test_every_chip_and_version(target, lnc, nki_version):
    steps = [*MIXED, ("sigmoid", "kernel"), ("clamp", "kernel")]
    check(129, 33, 130, steps, BF16, target=target, lnc=lnc, nki_version=nki_version)


@pytest.mark.parametrize(("target", "lnc"), [("trn1", 1), ("trn2", 2)])
@pytest.mark.parametrize(
    "shape",
    [(1, 1, 1), (1, 1025, 5), (300, 1, 129), (1030, 515, 641), (0, 4, 3), (4, 0, 3), (4, 3, 0)],
    ids=str,
)
def test_ragged_tiny_and_empty_sizes(shape, target, lnc):
    check(*shape, target=target, lnc=lnc)
    check(*shape, MIXED, target=target, lnc=lnc)


@given(
    shape=st.tuples(st.integers(1, 300), st.integers(1, 600), st.integers(1, 700)),
    steps=st.lists(st.tuples(st.sampled_from(OPS[:-1]), st.sampled_from(SCOPES)), max_size=4),
    dequants=st.integers(0, 2),
    chip=st.sampled_from(CHIPS),
    dtype=st.sampled_from([np.float32, BF16]),
)
def test_any_shape_and_epilogue(shape, steps, dequants, chip, dtype):
    steps = sorted(steps + [("dequant", "k_tile")] * dequants, key=lambda s: SCOPES.index(s[1]))
    check(*shape, steps, dtype, target=chip[0], lnc=chip[1])


@pytest.mark.parametrize("k", [4000, 11000], ids=["only-a-stays", "nothing-stays"])
def test_a_k_too_deep_to_stay_in_sbuf(k):
    check(516, 514, k, target="trn1")


def test_many_operands_shrink_the_block_until_they_cannot_fit():
    check(512, 512, 10, [("add", "output_tile")] * 12)
    with pytest.raises(ValueError, match="bytes of each SBUF partition"):
        check(4, 4, 4, [("bias", "output_tile")] * 40)


def test_default_scopes_and_a_float32_result_of_bfloat16_inputs():
    steps = [("dequant", "k_tile"), ("bias", "output_tile"), ("relu", "output_tile")]
    a, b, epilogue = problem(20, 30, 256, steps, BF16)
    unscoped = [{key: e[key] for key in e if key != "scope"} for e in epilogue]
    result = np.asarray(wb.gemm(a, b, unscoped, dtype=np.float32))
    np.testing.assert_allclose(result, expected(a, b, epilogue), atol=2e-5)


@pytest.mark.parametrize("target", ["trn1", "trn2"])
@pytest.mark.parametrize(
    ("types", "on_chip", "result"),
    [
        ("float64 float64", "float32", "float32"),
        ("float16 float16", "float16", "float16"),
        ("bfloat16 float32", "float32", "float32"),
        ("float16 bfloat16", "float32", "float32"),
        ("int8 uint8", "bfloat16", "float32"),
        ("bfloat16 int8", "bfloat16", "float32"),
        ("float8_e4m3fn bool", "bfloat16", "float32"),
    ],
)
def test_other_types_meet_in_one_that_holds_both(types, on_chip, result, target):
    rng, (left, right) = np.random.default_rng(0), types.split()
    a = rng.uniform(-127, 127, (5, 130)).astype(left)
    b = rng.uniform(0, 127, (130, 3)).astype(right)
    epilogue = [
        {"op": "dequant", "scale": [2**-9, 2**-8], "scope": "k_tile"},
        {"op": "add", "other": np.ones((5, 3), np.float16), "scope": "kernel"},
    ]
    run = wb.gemm(a, b, epilogue, target=target)
    assert (run.findings, run.output.dtype.name) == ([], result)
    assert {x.dtype for x in run.trace.buffers if x.name in ("a", "b")} == {on_chip}
    rtol = 2**-11 if result == "float16" else 1e-5
    np.testing.assert_allclose(run.output, expected(a, b, epilogue), rtol, atol=1e-4)


def test_lists_of_integers_are_matrices():
    assert wb.gemm([[1, 2]], [[3], [4]]).output.tolist() == [[11]]


@pytest.mark.parametrize("runner", ["emulator", "reference"])
def test_gelu_has_its_limits_at_infinity(runner):
    run = wb.gemm([[-np.inf], [np.inf], [np.nan]], [[1.0]], [{"op": "gelu"}], runner=runner)
    np.testing.assert_array_equal(run.output[:, 0], [0, np.inf, np.nan])


def test_inputs_may_be_views_and_one_array():
    a = np.arange(36, dtype=np.float32).reshape(6, 6)[::-1].T
    run = wb.gemm(a, a, [{"op": "add", "other": a}, {"op": "clamp", "lo": 2000, "hi": np.inf}])
    np.testing.assert_array_equal(run.output, np.maximum(a @ a + a, 2000))


@pytest.mark.parametrize("target", ["trn1", "trn2"])
def test_an_infinity_affects_only_its_own_row(target):
    a, b = np.ones((8, 4), np.float32), np.ones((4, 3), np.float32)
    a[2, 1] = np.inf
    run = wb.gemm(a, b, target=target)
    assert run.findings == []
    np.testing.assert_array_equal(run.output[:, 0], [4, 4, np.inf, 4, 4, 4, 4, 4])


def estimate(size, scope="output_tile", **options):
    square = wb.Spec((size, size), "bfloat16")
    bias = {"op": "bias", "bias": wb.Spec(size, "float32"), "scope": scope}
    epilogue = [bias, {"op": "relu", "scope": scope}]
    return wb.estimate(wb.gemm, square, square, epilogue, target="trn2", **options)


def test_a_large_product_is_modelled_near_the_tensor_peak():
    peak_flops_per_ns = 79e3
    one_core = estimate(2048).total_ns
    assert 0.85 <= 2 * 2048**3 / one_core / peak_flops_per_ns < 1
    assert estimate(2048, lnc=2).total_ns < 0.6 * one_core


def test_the_kernel_scope_takes_the_whole_result_through_hbm_again():
    fused, separate = estimate(1024), estimate(1024, "kernel")
    assert fused.hbm_write_bytes == 1024**2 * 2
    assert separate.hbm_write_bytes - fused.hbm_write_bytes == 1024**2 * 4
    assert separate.hbm_read_bytes - fused.hbm_read_bytes >= 1024**2 * 4
    assert separate.total_ns > fused.total_ns
    stages = np.array([instruction.stage for instruction in separate.trace])
    second_pass = np.isin(stages, ["relu@kernel", "load@kernel"])
    assert separate.start_ns[second_pass].min() >= separate.end_ns[stages == "store"].max()


def test_instruction_names_are_unique_on_each_core():
    trace = check(600, 600, 600, MIXED, target="trn2", lnc=2).trace
    assert len({(i.core, i.name) for i in trace}) == len(trace)
    assert {i.core for i in trace if i.op == "nc_matmul"} == {0, 1}


A, B = np.ones((4, 200), np.float32), np.ones((200, 3), np.float32)


@pytest.mark.parametrize(
    ("entry", "error", "message"),
    [
        ("relu", TypeError, "must be a dict"),
        ({"opp": "relu"}, ValueError, "'op' is missing"),
        ({"op": "rleu"}, ValueError, "did you mean 'relu'"),
        ({"op": "relu", "scope": "tile"}, ValueError, "scope must be one of"),
        ({"op": "relu", "scope": None}, TypeError, "scope must be one of"),
        ({"op": "scale"}, ValueError, "'factor' is missing"),
        ({"op": "scale", "facter": 2}, ValueError, "did you mean 'factor'"),
        ({"op": "scale", "factor": "2"}, TypeError, "one real number"),
        ({"op": "scale", "factor": [1, 2]}, TypeError, "one real number"),
        ({"op": "scale", "factor": 1e39}, ValueError, "finite float32"),
        ({"op": "clamp", "lo": 1, "hi": 0}, ValueError, "lo must not be above hi"),
        ({"op": "clamp", "lo": np.nan, "hi": 0}, ValueError, "lo must be a finite"),
        ({"op": "bias", "bias": np.ones(4)}, ValueError, r"shape \(3,\)"),
        ({"op": "bias", "bias": np.ones(3, complex)}, TypeError, "real numbers"),
        ({"op": "bias", "bias": [1, 2, 1e300]}, ValueError, "past float32"),
        ({"op": "add", "other": np.ones((3, 4))}, ValueError, r"shape \(4, 3\)"),
        ({"op": "dequant", "scale": [1]}, ValueError, r"shape \(2,\)"),
        ({"op": "dequant", "scale": [1, 2]}, ValueError, r"cannot follow epilogue\[0\] \(relu\)"),
        ({"op": "dequant", "scale": [1, 2], "scope": "kernel"}, ValueError, "too late"),
    ],
)
def test_a_bad_entry_is_refused_by_name(entry, error, message):
    with pytest.raises(error, match=rf"epilogue\[1\].*{message}"):
        wb.gemm(A, B, [{"op": "relu"}, entry])


HUGE = wb.Spec((2**20, 2**20), "float32")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: wb.gemm(A, A), ValueError, r"\(M, K\) and \(K, N\)"),
        (lambda: wb.gemm(A[0], B), ValueError, r"\(M, K\) and \(K, N\)"),
        (lambda: wb.gemm(A.astype(float) * 1e300, B), ValueError, "a holds .* past float32"),
        (lambda: wb.gemm(A, B.astype(np.int32)), TypeError, r"b is int32.*b\.astype"),
        (lambda: wb.gemm(A * 1j, B), TypeError, "a must hold real numbers"),
        (lambda: wb.gemm(A, B, dtype=np.int32), TypeError, "dtype must be float32, bfloat16 or"),
        (lambda: wb.gemm(A, B, {"op": "relu"}), TypeError, "a list of entries"),
        (lambda: wb.gemm(HUGE, HUGE), TypeError, "wb.estimate"),
        (lambda: wb.estimate(wb.gemm, HUGE, HUGE), wb.KernelError, "past the limit"),
    ],
)
def test_bad_arguments_are_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("target", ["trn1", "trn2"])
def test_one_more_element_of_k_costs_no_more_than_a_whole_tile(target):
    def modelled_ns(k):
        a, b = wb.Spec((1024, k), BF16), wb.Spec((k, 1024), BF16)
        return wb.estimate(wb.gemm, a, b, target=target).total_ns

    assert modelled_ns(513) <= 1.02 * modelled_ns(640) < modelled_ns(1024)


@pytest.mark.parametrize(("target", "lnc"), CHIPS)
@pytest.mark.parametrize("dtype", [np.float32, BF16])
def test_the_simple_method_transposes_on_the_tensor_engine(target, lnc, dtype):
    run = check(131, 70, 300, MIXED, dtype, method="simple", target=target, lnc=lnc)
    assert "dma_transpose" not in {instruction.op for instruction in run.trace}
