import numpy as np
import pytest

import workbench as wb
from tests.small_kernels import double, ramp
from tests.studies.diagnosis.planted import BF16, CASES, X, stored
from workbench.studies.correctness import try_kernel
from workbench.studies.diagnosis import diagnose as module

import nki.isa as nisa
import nki.language as nl


def diagnosed(name, fault=True, **options):
    case = CASES[name]
    options = {"reference": case.expected, "target": "trn2", **options}
    return wb.diagnose(case.kernel, *case.args, fault, **options)


def lines_of(instruction):
    return [line for _, line in instruction.stack]


@pytest.mark.parametrize("name", CASES)
def test_a_planted_fault_is_found_and_its_twin_is_right(name):
    case, found = CASES[name], diagnosed(name)
    assert found.cause == case.cause, found
    if case.cause == "logic":
        assert any(case.line in lines_of(instruction) for instruction in found.chain), found
    else:
        assert (found.file, found.line) == (case.kernel.__code__.co_filename, case.line), found
    assert found.message in repr(found) and case.cause in found._repr_html_()
    twin = diagnosed(name, fault=False)
    assert twin.cause is None and not twin.run.findings, twin


@pytest.mark.parametrize("name", [name for name in CASES if CASES[name].cause == "rounding"])
def test_a_long_kernels_few_runs_find_the_same_line(name, monkeypatch):
    monkeypatch.setattr(module, "_WORK_OF_RANKING", 0)
    monkeypatch.setattr(module, "_QUICK_WORK", 0)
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


@pytest.mark.parametrize("quick_work", [0, 2**30])
def test_shadow_values_pass_through_indices_and_between_cores(quick_work, monkeypatch):
    monkeypatch.setattr(module, "_QUICK_WORK", quick_work)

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


def test_a_long_kernels_runs_skip_no_draw_and_no_loop_count(monkeypatch):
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
    whole = wb.diagnose(kernel, *args, BF16, **options)
    monkeypatch.setattr(module, "_QUICK_WORK", 0)
    assert wb.diagnose(kernel, *args, BF16, **options).ranking == whole.ranking != []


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

    assert diagnosed("softmax_without_maximum", reference=naive).cause == "non-finite"


def test_a_nan_from_a_mask_that_was_passed_in_is_traced():
    def kernel(x):
        tile = nl.load(x)
        return stored(nl.subtract(tile, nl.max(tile, axis=1, keepdims=True)))

    found = wb.diagnose(kernel, np.full((2, 4), -np.inf, np.float32), reference=np.zeros((2, 4)))
    assert not found.run.findings
    assert (found.cause, found.line) == ("non-finite", kernel.__code__.co_firstlineno + 2)


def test_a_card_diagnoses_only_a_small_wrong_run(monkeypatch):
    def for_card(expected):
        run, verdict = try_kernel(double, [ramp()], {}, expected, None, None)
        return module.diagnose_if_quick(double, [ramp()], {}, run, verdict)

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
