import numpy as np
import pytest

import workbench as wb
from workbench.display.plots.multiply import multiply_in_limbs, word


def from_the_kernel(a, b, bits):
    high, low = wb.random.mulhilo32(a, b, f"limbs{bits}", runner="emulator").output
    return [int(h) << 32 | int(lo) for h, lo in zip(high.ravel(), low.ravel(), strict=True)]


@pytest.mark.parametrize("bits", range(4, 17))
def test_the_verdict_is_the_kernel_s_on_2000_random_pairs(bits):
    a, b = np.random.default_rng(bits).integers(0, 2**32, (2, 2000), np.uint32)
    given = from_the_kernel(a, b, bits)
    right = np.array([int(x) * int(y) == p for x, y, p in zip(a, b, given, strict=True)])
    drawn = multiply_in_limbs(a, b, bits)
    assert drawn.product.tolist() == given
    np.testing.assert_array_equal(drawn.is_right, right)
    assert drawn.inexact_steps[~right].all()  # a wrong product always has a step to blame
    assert drawn.inexact_steps.any() == (bits > 11)
    for step in drawn.steps:
        for operand, limb, whole in zip(step.operands, step.factors or (), (a, b), strict=False):
            np.testing.assert_array_equal(operand, whole >> limb * bits & 2**bits - 1)


@pytest.mark.parametrize(
    ("a", "b", "bits", "verdict"),
    [
        (0x3700032A, 0x263748F7, 13, "WRONG"),
        (0x4FD42FA0, 0x76B367ED, 12, "WRONG"),
        (0xFFFFFFFF, 0xFFFFFFFF, 12, "right"),
        (0, 0, 16, "right, and every step fits"),
    ],
)
def test_the_picture_gives_the_kernel_s_product_beside_the_exact_one(a, b, bits, verdict):
    said = repr(wb.plot.long_multiplication(a, b, bits))
    assert f"limbs: {verdict}" in said
    assert f"kernel {from_the_kernel(a, b, bits)[0]:#018x}" in said
    assert f"{a * b:#018x} = {a * b:,}>" in said


@pytest.mark.parametrize(
    ("typed", "value"),
    [(" 0XFFFF_FFFF ", 2**32 - 1), ("1000", 1000), ("0b101", 5), ("0x0b1", 0xB1)],
)
def test_text_is_read_as_python_reads_it(typed, value):
    assert word("a", typed) == value


@pytest.mark.parametrize("typed", ["", "-1", "1.5", "1e10", "00000010", "BEEF", "4294967296"])
def test_a_base_is_never_guessed(typed):
    with pytest.raises(ValueError, match=r"^a must be (a number such as|an integer from 0)"):
        word("a", typed)
