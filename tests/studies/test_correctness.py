import ml_dtypes
import numpy as np
import pytest

import workbench as wb
from tests.small_kernels import double, ramp
from workbench.studies.correctness import judge


def verdict(output, expected, **tolerances):
    return judge(wb.Run("kernel", output, "emulator", "trn1", 1, "0.7"), expected, **tolerances)


def test_it_names_the_wrong_values_and_the_instruction_that_stored_the_first():
    expected = 2 * ramp()
    expected[1:3, 5] += 1
    run = wb.run(double, ramp())
    result = judge(run, expected)
    assert not result.correct
    assert result.max_error == 1
    assert "2 of 32" in result.message
    assert "output[1:3, 5:6]. The first is output[1, 5]: 26, expected 27" in result.message
    assert result.stored_by == 5


def test_a_value_that_nothing_stored_blames_no_line():
    result = judge(wb.run(double, ramp(10)), 2 * ramp(10))
    assert "output[0:4, 8:10]" in result.message
    assert result.stored_by is None


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_rounding_passes_but_zeros_do_not_however_small_the_values(dtype):
    expected = np.random.default_rng(0).uniform(1e-4, 1e-3, 100)
    assert verdict(expected.astype(dtype), expected).correct
    assert not verdict(np.zeros(100, dtype), expected).correct
    assert not verdict((1.1 * expected).astype(dtype), expected).correct


@pytest.mark.parametrize(
    ("output", "expected", "correct"),
    [
        (np.array([2**31 + 1], np.uint32), np.array([2**31]), False),
        (np.array([np.nan, np.inf], np.float32), np.array([np.nan, np.inf]), True),
        (np.array([np.nan], np.float32), np.array([1.0]), False),
        (np.array([1.0], np.float32), np.array([np.inf]), False),
        (np.zeros((0, 2), np.float32), np.zeros((0, 2)), True),
        (np.zeros((4, 1), np.float32), np.zeros(4), False),
        ((ramp(), ramp()), (ramp(), ramp()), True),
        ((ramp(), ramp()), (ramp(), -ramp()), False),
        ((ramp(), ramp()), ramp(), False),
        (None, ramp(), False),
        (ramp(), ramp().tolist(), True),
        ([ramp(), -ramp()], (ramp(), -ramp()), True),
        ({"a": ramp(), "b": -ramp()}, {"b": -ramp(), "a": ramp()}, True),
        ({"a": ramp(), "b": -ramp()}, {"b": ramp(), "a": -ramp()}, False),
        ({"a": ramp(), "b": -ramp()}, {"b": -ramp(), "c": ramp()}, True),
        ({"a": ramp(), "b": -ramp()}, {"b": ramp(), "c": -ramp()}, False),
    ],
)
def test_edge_cases(output, expected, correct):
    assert verdict(output, expected).correct is correct


def test_tolerances_can_be_given():
    assert verdict(ramp(), ramp() + 0.5, atol=0.5).correct
    assert not verdict(ramp(), ramp() * (1 + 1e-6), rtol=0).correct


def test_a_reference_without_a_result_is_an_error():
    with pytest.raises(ValueError, match="`return` missing"):
        verdict(ramp(), None)


def test_a_reference_that_is_no_number_is_an_error():
    with pytest.raises(TypeError, match="not a str"):
        verdict(ramp(), "softmax_numpy")


def test_nan_on_both_sides_is_right_but_is_mentioned():
    both = ramp(), np.float32([1, np.nan, np.inf])
    assert verdict(both, both).message.endswith("but 2 are NaN or infinite in both")
    assert "; output[1]: all 3 values" in verdict(both, both).message


def test_the_largest_and_the_overall_error_are_given():
    result = verdict(np.float32([3, 4.5]), np.float32([3, 4]))
    assert result.max_error == 0.5
    assert result.message.endswith("The largest error is 0.5, and the overall error 10%")


def bfloat16(values):
    return values.astype(ml_dtypes.bfloat16)


def attention(visible, scale=1.0, narrow=False):
    """The weights and the output. `narrow` rounds the weights as a flash attention does."""
    random = np.random.default_rng(0)
    q, k, v = bfloat16(random.standard_normal((3, len(visible), 64))).astype(np.float32)
    scores = np.where(visible, q @ k.T * np.float32(scale / 8), -np.inf)
    weights = np.exp(scores - scores.max(1, keepdims=True))
    total = weights.sum(1, keepdims=True)
    rounded = bfloat16(weights).astype(np.float32) if narrow else weights
    return weights / total, rounded @ v / total, (q, k, v)


CAUSAL = np.tri(1024, dtype=bool)


@pytest.mark.parametrize("scale", [0.1, 1, 4])
def test_a_bfloat16_attention_is_right_in_either_layout(scale):
    expected, output = attention(CAUSAL, scale)[1], attention(CAUSAL, scale, narrow=True)[1]
    assert verdict(bfloat16(output), expected).correct
    assert verdict(bfloat16(output.T), expected.T).correct


def test_torchs_bfloat16_attention_is_right():
    torch = pytest.importorskip("torch")
    _, expected, inputs = attention(CAUSAL)
    tensors = (torch.from_numpy(x).bfloat16()[None, None] for x in inputs)
    output = torch.nn.functional.scaled_dot_product_attention(*tensors, is_causal=True)
    assert verdict(output[0, 0], expected).correct


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        (CAUSAL, np.tri(1024, k=1, dtype=bool)),
        (CAUSAL, CAUSAL & ~(np.eye(1024, dtype=bool) & (np.arange(1024) >= 896))),
        (
            np.ones_like(CAUSAL) & (np.arange(1024) < 1000),
            np.ones_like(CAUSAL) & (np.arange(1024) <= 1000),
        ),
    ],
    ids=["causal", "only in the last tile", "padding"],
)
def test_a_mask_that_is_off_by_one_is_wrong_and_so_are_zeros(right, wrong):
    for expected, output in zip(attention(right)[:2], attention(wrong), strict=False):
        assert not verdict(bfloat16(output), expected).correct
        assert not verdict(bfloat16(0 * expected), expected).correct


def test_a_masks_huge_values_do_not_widen_the_tolerance():
    expected = np.where(np.tri(32, k=-8), ramp(32, rows=32), -1e30)
    assert not verdict(np.where(expected > 0, 0, expected).astype(np.float32), expected).correct


def test_values_that_underflow_in_the_outputs_dtype_are_right():
    expected = np.exp(-np.arange(60.0))
    assert verdict(expected.astype(np.float16), expected).correct


SCORES = np.random.default_rng(0).standard_normal((128, 128)).astype(np.float32)
AT = np.arange(128)


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize("masks", [(-1e9, -1e9), (-1e4, -3e38), (-100, -1e4), (1e30, -1e9)])
def test_several_masks_do_not_widen_the_tolerance(masks, dtype):
    mask = np.float32((AT[None] > AT[:, None]) * masks[0] + (AT >= 32) * masks[1])
    assert verdict((SCORES + mask).astype(dtype), SCORES + mask).correct
    for factor in (0, 1.1, 1000):
        assert not verdict((factor * SCORES + mask).astype(dtype), SCORES + mask).correct


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize("size", [1e-3, 1e-5, 1e-9])
@pytest.mark.parametrize("part", [np.s_[:32], np.s_[:, 96:]], ids=["rows", "columns"])
def test_small_lines_are_judged_by_their_own_size(part, size, dtype):
    expected = SCORES.copy()
    expected[part] *= size
    assert verdict(expected.astype(dtype), expected).correct
    for factor in (0, 0.5, -1):
        output = expected.copy()
        output[part] *= factor
        assert not verdict(output.astype(dtype), expected).correct


@pytest.mark.parametrize("shape", [(128, 128), (-1,), (-1, 1)])
def test_a_stretch_of_small_values_may_not_be_zeros(shape):
    expected, output = SCORES.copy(), SCORES.copy()
    expected[:32, :32] *= 1e-3
    output[:32, :32] = 0
    assert not verdict(bfloat16(output).reshape(shape), expected.reshape(shape)).correct


def test_a_row_that_is_zero_in_theory_may_hold_rounding_errors():
    expected, output = SCORES.astype(np.float64), SCORES.copy()
    expected[0] *= 1e-16
    output[0] *= 1e-3
    assert verdict(bfloat16(output), expected).correct


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3, ml_dtypes.float8_e5m2])
def test_float8_may_be_one_step_off_and_no_more(dtype):
    expected = 1 / (1 + np.exp(-0.2 * SCORES))
    assert verdict(bfloat16(expected).astype(dtype), expected).correct
    assert verdict(bfloat16(expected).astype(dtype), expected.astype(dtype)).correct
    for factor in (0, 0.5, 0.7, 1.5):
        assert not verdict((factor * expected).astype(dtype), expected).correct


def test_a_result_that_underflows_altogether_is_wrong():
    assert not verdict(np.zeros(8, np.float16), np.full(8, 1e-9)).correct


def test_64_bit_integers_are_compared_exactly():
    result = verdict(np.int64([2**60]), np.int64([2**60 + 100]))
    assert (result.correct, result.max_error) == (False, 100)
    assert f"{2**60}, expected {2**60 + 100}" in result.message
    assert not verdict(np.uint64([2**63 + 1]), np.float64([2**63])).correct
    assert verdict(np.int64([2**60]), np.uint64([2**60 + 100]), atol=100).correct


def test_a_complex_reference_is_refused():
    with pytest.raises(TypeError, match="complex"):
        verdict(np.float32([1]), np.complex64([1 + 1j]))


@pytest.mark.parametrize(
    ("dtype", "within", "beyond"),
    [(np.float32, 1.9e-4, 2.1e-4), (np.float16, 0.004, 0.006), (ml_dtypes.bfloat16, 0.035, 0.045)],
)
def test_the_default_tolerance_is_the_manuals(dtype, within, beyond):
    assert verdict(np.ones(4, dtype), np.full(4, 1 + within)).correct
    assert not verdict(np.ones(4, dtype), np.full(4, 1 + beyond)).correct


def test_each_output_may_have_its_own_tolerance():
    exact, rough = np.ones(4, np.float32), np.full(4, 1.01, np.float32)
    wb.testing.assert_close((exact, rough), (exact, exact), rtol=(None, 0.02))
    wb.testing.assert_close({"a": rough, "b": exact}, {"a": exact, "b": exact}, atol={"a": 0.1})
    with pytest.raises(AssertionError, match=r"output\[1\]"):
        wb.testing.assert_close((exact, rough), (exact, exact), rtol=(0.02, None))
    for unfit in ((0.1,), {"c": 0.1}):
        with pytest.raises(ValueError, match="do not fit the outputs"):
            wb.testing.assert_close((exact, rough), (exact, exact), rtol=unfit)


def test_one_wrong_value_in_a_small_row_of_a_large_tensor_is_found():
    expected = np.random.default_rng(0).standard_normal((1500, 1024), np.float32)
    expected[1400] *= 1e-5
    actual = expected * np.float32(1 + 2e-5)
    wb.testing.assert_close(actual, expected)
    actual[1400, 7] += 5e-5
    with pytest.raises(AssertionError, match=r"^1 of .* output\[1400:1401, 7:8\]"):
        wb.testing.assert_close(actual, expected)
