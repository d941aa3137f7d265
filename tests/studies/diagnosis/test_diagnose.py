import re

import numpy as np
import pytest

import workbench as wb
from tests.small_kernels import double, ramp
from tests.studies.diagnosis.planted import (
    BF16,
    CASES,
    X,
    Y,
    normal,
    product,
    row_max,
    row_sum,
    stored,
)
from workbench.studies.diagnosis import diagnose as module

import nki.isa as nisa
import nki.language as nl


def diagnosed(name, fault=True, **options):
    case = CASES[name]
    options = {"reference": case.expected, "target": "trn2", **options}
    return wb.diagnose(case.kernel, *case.args, fault, **options)


@pytest.mark.parametrize("name", CASES)
def test_a_planted_fault_is_found_and_its_twin_is_right(name):
    case, found = CASES[name], diagnosed(name)
    assert found.cause == case.cause, found
    named = {(found.file, found.line)}
    if name == "sum_over_the_wrong_axis":  # in a helper, which only the faulty line calls
        named = {line for step in found.chain if step.line == found.line for line in step.stack}
    assert (case.kernel.__code__.co_filename, case.line) in named, found
    assert found.suspects[0][:2] == (found.file, found.line)
    assert case.cause != "logic" or found.message.startswith("The whole output is right if")
    assert found.message in repr(found) and case.cause in found._repr_html_()
    twin = diagnosed(name, fault=False)
    assert twin.cause is None and not twin.run.findings, twin


@pytest.mark.parametrize("name", [name for name in CASES if CASES[name].cause == "rounding"])
def test_a_long_kernels_few_runs_find_the_same_line(name, monkeypatch):
    monkeypatch.setattr(module, "_SECONDS", 0)
    assert diagnosed(name).line == CASES[name].line


def test_the_ranking_gives_the_error_that_each_line_adds():
    def kernel(x):
        tile = nl.load(x)
        fine = nl.multiply(tile, 3.0, dtype=nl.float16)
        coarse = nl.multiply(tile, 5.0, dtype=BF16)
        return stored(nl.add(fine, coarse, dtype=nl.float32))

    found = wb.diagnose(kernel, X, reference=8 * X, rtol=0, atol=1e-4)
    assert [suspect.dtype for suspect in found.ranking] == ["bfloat16", "float16", "float32"]
    for suspect, factor in zip(found.ranking, (5, 3), strict=False):
        rounding = np.abs((factor * X).astype(suspect.dtype).astype(np.float32) - factor * X)
        assert suspect.error == pytest.approx(rounding.max() / 1e-4, rel=0.01)


def test_the_chain_ends_at_the_elements_that_were_read():
    found = diagnosed("sum_over_the_wrong_axis")
    row = int(
        np.argmax(np.abs(X.sum(0) - X.sum(1)) / (np.abs(X.sum(1)) + np.median(np.abs(X.sum(1)))))
    )
    assert found.inputs == {"x": f"0:32, {row}:{row + 1}"}
    assert [step.op for step in found.chain][::4] == ["dma_copy", "dma_copy"]
    assert f"{X.sum(0)[row]:.4g}"[:-1] in repr(found)


def test_the_inputs_show_how_far_a_mask_reaches():
    assert diagnosed("mask_off_by_one").inputs == {"x": "0:1, 0:2"}


def test_an_unwritten_element_and_a_wrong_shape_are_logic():
    found = wb.diagnose(double, ramp(10), reference=lambda x: 2 * x)
    assert (found.cause, found.chain) == ("logic", [])
    assert "No instruction wrote it" in found.message and "unwritten-output" in repr(found)
    assert wb.diagnose(double, ramp(), reference=ramp(4)).cause == "logic"


def test_a_kernel_that_works_in_place_is_diagnosed_on_copies_and_prints_once(capsys):
    def kernel(x):
        print("running")
        nl.store(x, nl.multiply(nl.load(x), 3.0, dtype=BF16))

    x = X.copy()
    assert wb.diagnose(kernel, x, reference=3 * X).cause == "rounding"
    np.testing.assert_array_equal(x, X)
    assert capsys.readouterr().out == "running\n"


def test_shadow_values_pass_through_indices_and_between_cores():
    def kernel(x, rows):
        other, tile = 1 - nl.program_id(0), nl.ndarray((2, 32), x.dtype)
        table = nl.ndarray(x.shape, BF16, nl.private_hbm)
        nl.store(table, nl.multiply(nl.load(x), 3.0, dtype=BF16))
        picked, received = nl.ndarray((2, 32), BF16), nl.ndarray((2, 32), BF16)
        nisa.dma_copy(picked, table.vector_select(0, nl.load(rows)))
        nisa.sendrecv(picked, received, other, other, 0)
        nisa.tensor_copy(tile, received)
        return stored(tile)

    rows = np.array([[5], [2]], np.int32)
    found = wb.diagnose(kernel, X, rows, reference=3 * X[[5, 2]], target="trn2", lnc=2)
    assert (found.cause, found.line) == ("rounding", kernel.__code__.co_firstlineno + 3)


def test_a_long_kernels_runs_skip_no_draw_and_no_loop_count():
    def kernel(x, count, dtype):
        times, tile = nisa.register_alloc(), nl.load(x)
        nisa.register_load(times, nl.add(nl.load(count), 1))
        nl.dropout(tile, 0.5)
        kept = nl.dropout(tile, 0.5)
        for _ in nl.dynamic_range(times):
            nisa.tensor_scalar(kept, kept, nl.multiply, 1.5)
        return stored(nl.multiply(kept, 3.0, dtype=dtype))

    args = X, np.array([[2]], np.int32)
    options = {"reference": wb.run(kernel, *args, nl.float32, target="trn2"), "target": "trn2"}
    assert offset(wb.diagnose(kernel, *args, BF16, **options), kernel) == 7


def test_a_legacy_kernel_is_diagnosed():
    import neuronxcc.nki.language as old

    def softmax(x, shift, dtype, axis_size):
        out = old.ndarray(x.shape, x.dtype, buffer=old.shared_hbm)
        for block in old.affine_range(2):
            row, column = old.mgrid[0:20, 0:32]
            inside = 20 * block + row < 32
            tile = old.load(x[20 * block + row, column], mask=inside)
            e = old.exp(tile * shift, dtype=dtype, mask=inside)
            old.store(out[20 * block + row, column], e / axis_size, mask=inside)
        return out

    def found(*args):
        d = wb.diagnose(softmax, X, *args, reference=np.exp(X) / 32, target="trn1")
        return d.cause, d.cause and d.line - softmax.__code__.co_firstlineno

    assert found(1.0, np.float32, 32) == (None, None)
    assert found(100.0, np.float32, 32) == ("non-finite", 6)
    assert found(1.0, old.bfloat16, 32) == ("rounding", 6)
    assert found(1.0, np.float32, 31) == ("logic", 7)


def test_a_nan_counts_even_if_the_reference_has_it_too():
    def naive(x, fault):
        with np.errstate(all="ignore"):
            return np.exp(x) / np.exp(x).sum(1, keepdims=True)

    found = diagnosed("softmax_without_maximum", reference=naive)
    assert found.cause == "non-finite" and "is wrong" not in repr(found)


def test_a_nan_from_a_mask_that_was_passed_in_is_traced():
    def kernel(x):
        tile = nl.load(x)
        return stored(nl.subtract(tile, nl.max(tile, axis=1, keepdims=True)))

    found = wb.diagnose(kernel, np.full((2, 4), -np.inf, np.float32), reference=np.zeros((2, 4)))
    assert [finding.code for finding in found.run.findings] == ["non-finite"]
    assert (found.cause, found.line) == ("non-finite", kernel.__code__.co_firstlineno + 2)


def test_a_card_diagnoses_only_a_small_wrong_run(monkeypatch):
    def for_card(expected):
        return module.Case(double, [ramp()], {}, expected, None, None).quick_diagnosis()

    assert for_card(2 * ramp()) is None
    assert for_card(3 * ramp()).cause == "logic"
    monkeypatch.setattr(module, "_QUICK_WORK", 1000)
    assert for_card(3 * ramp()) is None


def test_mistakes_are_named():
    with pytest.raises(TypeError, match="built-in"):
        wb.diagnose(wb.random.bits, 4, seed=0, reference=np.zeros(4))
    with pytest.raises(TypeError, match="reference must be"):
        wb.diagnose(double, ramp(), reference=None)
    with pytest.raises(ValueError, match="on the emulator"):
        wb.diagnose(double, ramp(), reference=ramp(), runner="hardware")


def test_a_chain_that_is_cut_says_how_much_is_left_out(monkeypatch):
    found = diagnosed(next(name for name in CASES if CASES[name].cause == "logic"))
    monkeypatch.setattr("workbench.studies.diagnosis.diagnose._MOST_ROWS", 1)
    rest = f"and {len(found.lines) - 1} more"
    assert rest in repr(found) and rest in found._repr_html_()


def offset(found, kernel):
    return found.line - kernel.__code__.co_firstlineno


def contraction(a, b, pieces=2, second=1, accumulate=None):
    total = nl.ndarray((16, 24), nl.float32, nl.psum)
    for k in range(pieces):
        left = nl.load(a[128 * k : 128 * k + 128])
        right = nl.load(b[128 * k * second : 128 * k * second + 128])
        nisa.nc_matmul(total, left, right, accumulate=accumulate)
    return stored(nl.copy(total))


@pytest.mark.parametrize(
    ("fault", "line", "words"),
    [
        (
            {"second": 0},
            4,
            "right if, in its dma_copy, src's index on axis 0 goes 0, 128, not 0, 0",
        ),
        ({"accumulate": False}, 5, "right if, in its nc_matmul, it accumulates"),
        ({"pieces": 1}, 2, "Only a guess: nothing reads the end of"),
    ],
)
def test_a_contraction_that_misses_a_piece(fault, line, words):
    factors = normal(256, 16), normal(256, 24, seed=1)
    found = wb.diagnose(contraction, *factors, reference=lambda a, b: a.T @ b, **fault)
    assert (found.cause, offset(found, contraction)) == ("logic", line), found
    assert words in found.suspects[0].reason
    assert re.search(r"in the reference it depends on .*b\[0:256, \d+:\d+\]", found.message)


def test_a_card_says_once_that_it_guesses():
    factors = normal(256, 16), normal(256, 24, seed=1)
    found = wb.diagnose(contraction, *factors, reference=lambda a, b: a.T @ b, pieces=1)
    assert sum("Only a guess" in suspect.reason for suspect in found.suspects) > 2
    assert found._repr_html_().count("Only a guess") == 1
    assert all(f":{suspect.line}" in repr(found) for suspect in found.suspects)


def test_a_legacy_matmul_over_the_wrong_axis_of_a_square_tile():
    import neuronxcc.nki.language as old

    def kernel(k, v):
        out = old.ndarray((32, 32), old.float32, buffer=old.shared_hbm)
        keys, values = old.load(k), old.load(v)
        state = old.matmul(keys, values)
        old.store(out, old.multiply(state, 0.5))
        return out

    assert offset(wb.diagnose(kernel, X, Y, reference=0.5 * X.T @ Y), kernel) == 3


def test_a_fault_in_a_device_loop_and_in_place_is_tried_without_the_kernels_python():
    calls = []

    def kernel(x):
        calls.append(1)
        tile = nl.load(x)
        nl.fori_loop(0, 3, lambda _: nisa.tensor_scalar(tile, tile, nl.add, 2.0))
        nl.store(x, tile)

    found = wb.diagnose(kernel, X, reference=X - 6, target="trn2")
    assert (offset(found, kernel), calls) == (3, [1])
    assert "right if, in its tensor_scalar, op0 is subtract, not add" in found.message


def test_a_nan_that_a_wrong_operator_leads_to_is_logic():
    def kernel(x):
        tile = nl.load(x)
        square = nl.add(tile, tile)
        return stored(nl.sqrt(square))

    found = wb.diagnose(kernel, X, reference=np.abs(X), rtol=1e-3)
    assert (found.cause, offset(found, kernel)) == ("logic", 2)


@pytest.mark.parametrize(
    ("expected", "words"),
    [
        (X / 4, "4 times the reference's"),
        (X + 5, "the reference's plus -5"),
        (X.T, "the reference's transpose"),
        (np.where(np.arange(32) < 29, X, Y), "Only the last 3 along axis 1"),
    ],
)
def test_the_pattern_of_the_wrong_values_is_read(expected, words):
    assert words in wb.diagnose(lambda x: stored(nl.load(x)), X, reference=expected).message


def test_a_search_that_mends_nothing_says_so_and_keeps_to_its_budget(monkeypatch):
    found = diagnosed("operands_swapped", reference=np.sin(Y))
    assert found.message.startswith("Only a guess") and found.message.endswith("none mends it all")
    monkeypatch.setattr(module, "_SECONDS", 0)
    hurried = diagnosed("operands_swapped", reference=np.sin(Y))
    assert hurried.message.endswith("time for more ran out")


@pytest.mark.parametrize(
    "reduce", [row_sum, row_max, lambda t: product(t, nl.ones((32, 4), "float32"))]
)
def test_the_chain_follows_the_nan_and_not_a_healthy_element(reduce):
    def kernel(x):
        tile = nl.load(x)
        return stored(reduce(nl.multiply(tile, nl.log(tile))))

    x = np.abs(X)
    expected = wb.run(kernel, x).output
    x[20, 17] = 0
    found = wb.diagnose(kernel, x, reference=expected)
    rows = {line.instruction.op: line for line in found.lines}
    assert found.inputs == {"x": "20:21, 17:18"}
    assert rows["dma_copy"].element == (20, 17) and rows["dma_copy"].value == "0"


def test_a_nan_in_an_argument_is_no_fault_of_the_kernel():
    x = ramp()
    x[2, 3] = np.nan
    assert wb.diagnose(double, x, reference=2 * x).cause is None
    found = wb.diagnose(double, x, reference=2 * ramp())
    assert found.cause == "non-finite" and "The argument x[2, 3] is nan" in found.message
