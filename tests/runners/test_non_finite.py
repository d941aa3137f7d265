import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import workbench as wb
from tests.studies.diagnosis.planted import CASES, X, stored, tile_softmax

import nki.isa as nisa
import nki.language as nl

HUNDREDS = np.full((4, 8), 100, np.float32)


def found(kernel, *args, **options):
    """Each finding's line within the kernel, and its message."""
    findings = wb.run(kernel, *args, target="trn2", **options).findings
    first = kernel.__code__.co_firstlineno
    return [(f.line - first, f.message) for f in findings if f.code == "non-finite"]


def naive_softmax(x):
    e = nl.exp(nl.load(x))
    return stored(nl.multiply(e, nl.reciprocal(nl.sum(e, axis=1, keepdims=True))))


def test_the_finding_is_at_the_first_cause_with_its_operands():
    ((line, message),) = found(naive_softmax, HUNDREDS)
    assert line == 1
    assert message.startswith("activation(exp) made inf in float32 from 100,")


@pytest.mark.parametrize("name", [name for name in CASES if CASES[name].cause == "non-finite"])
def test_a_plain_run_finds_each_planted_fault(name):
    case = CASES[name]
    lines = [line for line, _ in found(case.kernel, *case.args, True)]
    assert lines == [case.line - case.kernel.__code__.co_firstlineno]


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    "dtype", [nl.float8_e4m3, nl.float8_e5m2, nl.float16, nl.bfloat16, nl.float32]
)
def test_an_overflow_of_either_sign_is_found_in_any_dtype(dtype, sign):
    def kernel(x, factor):
        return stored(nl.multiply(nl.load(x), factor, dtype=dtype), dtype)

    largest = np.float32([[0, sign * float(ml_dtypes.finfo(dtype.storage).max)]])
    assert (len(found(kernel, largest, 1.0)), len(found(kernel, largest, 2.0))) == (0, 1)


def masked(x):
    tile = nl.load(x)
    nisa.affine_select(tile, [[-1, 32]], 1, tile, -np.inf, cmp_op=nl.greater_equal)
    return stored(nl.multiply(tile, 2.0)), stored(tile_softmax(tile))


def sigmoid(x):
    return stored(nl.reciprocal(nl.add(nl.exp(nl.load(x)), 1.0)))


def overflow_in_a_column_that_is_dropped(x):
    tile = nl.exp(nl.load(x))
    nisa.memset(tile[:, :1], -np.inf)
    return stored(tile[:, :2])


def partly_written(x):
    tile = nl.ndarray(x.shape, x.dtype)
    nisa.dma_copy(tile[:, :2], x[:, :2])
    return stored(nl.exp(tile))


@pytest.mark.parametrize(
    ("kernel", "x"),
    [
        (masked, X),
        (lambda x: stored(nl.add(nl.load(x), -np.inf)), X),
        (lambda x: stored(nl.multiply(nl.full(x.shape, -1e30, nl.float16), 2.0)), X),
        (sigmoid, HUNDREDS),
        (overflow_in_a_column_that_is_dropped, np.float32([[100, 1, 100]])),
        (naive_softmax, np.float32([[np.nan, 1], [np.inf, 1]])),
        (partly_written, X),
    ],
)
def test_masks_arguments_and_infinities_that_reach_no_output_are_no_finding(kernel, x):
    assert found(kernel, x) == []


def test_an_overflow_is_found_beside_a_mask():
    def kernel(x):
        tile = nl.load(x)
        nisa.memset(tile[:, :1], -np.inf)
        return stored(nl.multiply(tile, 1e37))

    ((line, message),) = found(kernel, HUNDREDS)
    assert line == 3 and "from 100 and operand0=1e+37" in message


def test_an_overflow_is_followed_through_the_reduction_registers():
    def kernel(x):
        tile, total, sums = nl.load(x), nl.ndarray((1, 1), x.dtype), {"reduce_op": nl.add}
        start, go_on = nisa.reduce_cmd.reset_reduce, nisa.reduce_cmd.reduce
        nisa.activation(tile[:, :2], nl.exp, tile[:, :2], reduce_cmd=start, **sums)
        nisa.activation(
            tile[:, 2:], nl.exp, tile[:, 2:], reduce_cmd=go_on, reduce_res=total, **sums
        )
        return stored(total)

    assert [line for line, _ in found(kernel, np.float32([[1, 100, 1, 1]]))] == [3]
    assert [line for line, _ in found(kernel, np.float32([[1, 1, 88.5, 88.5]]))] == [4]


def test_a_kernel_in_place_is_traced_on_its_old_values_and_writes_once(capsys):
    def kernel(x):
        print("running")
        nl.store(x, nl.exp(nl.load(x)))
        return x

    x = np.float32([[0, 100]])
    ((_, message),) = found(kernel, x)
    assert "from 100," in message
    assert x.tolist() == [[1, np.inf]]
    assert capsys.readouterr().out == "running\n"


def test_threads_leave_standard_output_as_it_was():
    before = sys.stdout
    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(lambda _: found(naive_softmax, HUNDREDS), range(6)))
    assert sys.stdout is before


def test_a_row_that_a_mask_among_the_arguments_hides_whole_is_found():
    def kernel(x, mask):
        return stored(tile_softmax(nl.add(nl.load(x), nl.load(mask))))

    mask = np.zeros_like(X)
    mask[3, 1:] = -np.inf
    assert found(kernel, X, mask) == []
    mask[3] = -np.inf
    ((_, message),) = found(kernel, X, mask)
    assert "Leave an element of each row unmasked" in message


def test_only_an_exponential_that_is_summed_is_told_to_subtract_the_maximum():
    def softplus(x):
        return stored(nl.log(nl.add(nl.exp(nl.load(x)), 1.0)))

    assert "softplus" in found(softplus, HUNDREDS)[0][1]
    assert found(naive_softmax, HUNDREDS)[0][1].endswith("Subtract each row's maximum first")
