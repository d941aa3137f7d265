from dataclasses import dataclass

import ml_dtypes
import numpy as np
import pytest

import workbench as wb
from tests.standins.kernels import X, increment_in_place, scale, write_and_return_another
from workbench.core.values.comparing import first_difference

import nki.language as nl


def test_the_first_difference_and_the_times_are_shown(machine):
    machine.add_chip()
    machine.fault("inexact")
    comparison = wb.compare(scale, X, factor=3.0)
    assert list(comparison.runs) == ["emulator", "simulator", "hardware"]
    difference = comparison.differences["hardware"]
    assert (difference.index, difference.ulp, difference.count) == ((1, 2), 3, 1)
    assert difference.expected == 18 and not comparison.agree
    for shown in (repr(comparison), comparison._repr_html_()):
        assert "3 ULP" in shown and "12.5 us measured" in shown and "modelled" in shown


def test_written_inputs_are_compared_on_copies(machine):
    machine.fault("inexact")
    x = X.copy()
    comparison = wb.compare(write_and_return_another, x, runners=["emulator", "simulator"])
    assert comparison.differences["simulator"].name == "args[0]"
    np.testing.assert_array_equal(x, X)


def test_arrays_inside_an_nki_object_are_copied_too():
    @dataclass
    class Buffers(nl.NKIObject):
        x: np.ndarray

    buffers = Buffers(X.copy())
    wb.compare(lambda held: increment_in_place(held.x), buffers, runners=["emulator"])
    np.testing.assert_array_equal(buffers.x, X)


def test_a_failed_runner_does_not_lose_the_others(machine):
    machine.fault("busy")
    comparison = wb.compare(scale, X, runners=("hardware", "emulator"))
    assert comparison.failures["hardware"][0].code == "device-busy"
    assert list(comparison.runs) == ["emulator"] and not comparison.agree


def test_an_operation_is_compared_with_its_reference():
    comparison = wb.compare(wb.random.bits, 100, seed=3, runners=None)
    assert comparison.agree and list(comparison.runs)[:2] == ["reference", "emulator"]


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"runners": "emulator"}, TypeError),
        ({"runners": []}, ValueError),
        ({"runners": ["emulater"]}, ValueError),
        ({"runner": "emulator"}, TypeError),
    ],
)
def test_bad_runners_are_refused(options, error):
    with pytest.raises(error, match="runner"):
        wb.compare(scale, X, **options)


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("start", [1.0, -2.0, 0.0])
def test_ulp_distance_counts_steps_also_across_zero(dtype, start):
    low = high = np.array([start], dtype)
    for _ in range(4):
        low, high = np.nextafter(low, dtype(-9)), np.nextafter(high, dtype(9))
    assert first_difference(low, high).ulp == 8


def test_special_values_integers_and_shapes():
    assert first_difference([np.nan, 0.0, np.inf], [np.nan, -0.0, np.inf]) is None
    assert "some by NaN" in repr(first_difference(np.float32([1, 2]), np.float32([1, np.nan])))
    assert first_difference(np.uint32([0]), np.uint32([2**32 - 1])).ulp == 2**32 - 1
    assert first_difference(np.ones(2), np.ones(2) + 1e-6, rtol=1e-5) is None
    assert repr(first_difference((X, X), (X, X.T))) == "output[1] has shape (4, 3), not (3, 4)"
    assert first_difference({"y": X}, {"y": X + 1}).name == "output['y']"
    assert first_difference(X, None) and first_difference(X, (X,))


def test_a_tolerance_lets_rounding_pass_but_no_more():
    call = {"n": 64, "seed": 0, "runners": ["reference", "emulator"]}
    assert not wb.compare(wb.random.normal, **call, rtol=1e-9).agree
    close = wb.compare(wb.random.normal, **call, atol=1e-4)
    assert close.agree and "close" in repr(close)
    with pytest.raises(ValueError, match="rtol"):
        wb.compare(scale, X, rtol=-1)


def test_findings_are_not_hidden_by_agreement():
    assert "NCC_EARG001" in repr(wb.compare(scale, X, runners=["emulator"], target="trn1", lnc=2))
