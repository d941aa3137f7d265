"""A kernel's Python runs once, and without values. All else is a replay of what it recorded."""

import gc
import pickle
import tracemalloc
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from IPython.core.interactiveshell import InteractiveShell

import workbench as wb

import neuronxcc.nki.language as legacy
import nki.isa as nisa
import nki.language as nl

ONES = np.ones((128, 4), np.float32)


def stored(tile):
    out = nl.ndarray(tile.shape, tile.dtype, buffer=nl.shared_hbm)
    nisa.dma_copy(out, tile)
    return out


def register_of(tensor):
    register = nisa.register_alloc()
    nisa.register_load(register, tensor)
    return register


def overflowing(x, calls):
    calls(nl.program_id(0))
    return stored(nl.exp(nl.multiply(nl.load(x), 100.0)))


def legacy_overflowing(x, calls):
    calls(legacy.program_id(0))
    out = legacy.ndarray(x.shape, x.dtype, buffer=legacy.shared_hbm)
    legacy.store(out, legacy.exp(legacy.load(x) * 100.0))
    return out


def step_through(kernel, *args, **options):
    stepper = wb.step(kernel, *args, max_recorded_bytes=2**16, **options)
    assert all(stepper.values(at)[1] for at in reversed(range(len(stepper.trace))))


def in_a_cell(kernel, *args, **options):
    shell = InteractiveShell.instance()
    shell.run_line_magic("reload_ext", "workbench")
    shell.user_ns.update(chosen=kernel, args=args, options=options, ONES=ONES)
    line = "*args, kernel=chosen, reference=ONES, **options"
    assert shell.run_cell_magic("kernel", line, "pass").diagnosis.cause == "non-finite"
    InteractiveShell.clear_instance()


def diagnose(kernel, *args, **options):
    assert wb.diagnose(kernel, *args, reference=ONES, **options).cause == "non-finite"


@pytest.mark.parametrize("launch", [wb.run, diagnose, step_through, in_a_cell])
def test_the_python_is_called_once_for_each_core_or_grid_point(launch):
    from neuronxcc import nki

    for kernel, lnc in ((overflowing, 2), (nki.jit(legacy_overflowing)[2], 1)):
        calls = []
        launch(kernel, ONES, calls.append, target="trn2", lnc=lnc)
        assert calls == [0, 1]


@pytest.mark.parametrize("count", [0, 1, 4])
def test_a_device_loops_body_is_traced_once(count, capsys):
    def counts(x, n):
        total, steps = nl.load(x), []

        def body(i):
            steps.append(i)
            nisa.tensor_scalar(total, total, nl.add, float(len(steps)))
            nl.device_print("total", total[0:1, 0:1])
            nl.divide(total, 2.0)

        nl.fori_loop(0, register_of(n), body)
        assert len(steps) == 1
        return stored(total)

    run = wb.run(counts, ONES, np.int32([[count]]), target="trn2")
    assert (run.output == 1 + count).all()
    assert [finding.rule for finding in run.findings] == ["no-such-operator"] + ["body-not-run"] * (
        not count
    )
    assert capsys.readouterr().out.split()[1::2] == [f"[[{2 + n}.]]" for n in range(count)]


@given(st.lists(st.integers(0, 3), min_size=1, max_size=4), st.integers(0, 4))
def test_nested_loops_with_counts_from_data_equal_numpys(counts, rounds):
    def kernel(x, counts, rounds):
        total = nl.load(x[0:1])

        def outer(i):
            inner_count = nisa.scalar_load(nl.load(counts.ap([[1, 1], [1, 1]], scalar_offset=i)))

            def inner(j):
                row = nl.load(x.ap([[4, 1], [1, 4]], scalar_offset=j))
                nisa.scalar_tensor_tensor(total, total, nl.multiply, 0.5, nl.add, row)

            nl.fori_loop(0, inner_count + 1 - 1, inner)

        nl.fori_loop(0, register_of(rounds), outer)
        return stored(total)

    x, rounds = np.arange(16, dtype=np.float32).reshape(4, 4), min(rounds, len(counts))
    expected = x[0]
    for count in counts[:rounds]:
        for row in x[:count]:
            expected = 0.5 * expected + row
    numbers = np.int32(counts)[:, None], np.int32([[rounds]])
    run = wb.run(kernel, x, *numbers, target="trn2")
    assert (run.output == expected).all()
    assert [f.rule for f in run.findings] == ["body-not-run"] * (not any(counts[:rounds]))
    estimate = wb.estimate(kernel, wb.Spec(x.shape, x.dtype), *numbers, target="trn2")
    assert estimate.total_ns == run.timeline.total_ns


def test_a_tile_that_outlives_its_loop_holds_the_last_iterations_values():
    def last_row(x):
        for i in nl.dynamic_range(3):
            row = nl.load(x.ap([[4, 1], [1, 4]], scalar_offset=i))
        return stored(row)

    x = np.arange(12, dtype=np.float32).reshape(3, 4)
    assert (wb.run(last_row, x, nki_version="0.6").output == x[2]).all()


def leaves_early(x):
    for _ in nl.dynamic_range(3):
        break


def branches_in_a_loop(x):
    for i in nl.dynamic_range(3):
        if i:
            nl.load(x)


@pytest.mark.parametrize("kernel", [leaves_early, branches_in_a_loop])
def test_control_flow_that_one_trace_cannot_hold_is_refused(kernel):
    with pytest.raises(wb.KernelError, match="not-emulated"):
        wb.run(kernel, ONES, nki_version="0.6")


@pytest.mark.parametrize(
    ("kernel", "rule"),
    [
        (lambda x: np.exp(np.asarray(x)), "values-in-python"),
        (lambda x: stored(nl.shared_constant(np.exp(np.array(x)))), "values-in-python"),
        (lambda x: stored(nl.multiply(nl.load(x), float(nl.load(x[:1, :1])))), "values-in-python"),
        (lambda x: stored(nl.multiply(nl.load(x), nl.load(x) == 1.0)), "values-in-python"),
        (lambda x: stored(x) if nl.load(x[:1, :1]) != 0 else None, "values-in-python"),
        (lambda x: stored(x) if nl.load(x[:1, :1]) else None, "tensor-as-condition"),
        (lambda x: stored(nl.multiply(nl.load(x), x[:1] == x[1:2])), "tensor-as-condition"),
    ],
)
def test_a_read_of_values_in_python_is_a_finding(kernel, rule):
    assert rule in [finding.rule for finding in wb.run(kernel, ONES, target="trn2").findings]


def test_a_test_for_an_optional_argument_is_no_finding():
    def kernel(x, bias=None):
        return stored(x) if x and x != None and bias == None else None  # noqa: E711

    assert not wb.run(kernel, ONES).findings


def test_dead_tiles_that_python_still_holds_take_no_memory(monkeypatch):
    def hoarding(x):
        tiles = [nl.load(x)]
        for _ in range(400):
            tiles.append(nl.add(tiles[-1], 1))
        return stored(tiles[-1])

    monkeypatch.setenv("WORKBENCH_MAX_BYTES", str(2**24))
    x = np.full((128, 512), 2**24 - 399, np.int32)
    tracemalloc.start()
    run = wb.run(hoarding, x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (run.output == 2**24).all() and peak < 100 * x.nbytes
    assert [(finding.code, finding.count) for finding in run.findings] == [("inexact-integer", 1)]


def test_a_run_can_be_pickled():
    run = wb.run(stored, ONES)
    assert len(pickle.loads(pickle.dumps(run)).trace) == len(run.trace) == 1


def test_a_run_that_is_dropped_frees_its_trace_at_once():
    def double(x):
        out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
        nl.store(out, nl.multiply(nl.load(x), 2.0))
        return out

    gc.disable()
    try:
        trace = weakref.ref(wb.run(double, np.ones((4, 4), np.float32)).trace)
        assert trace() is None
    finally:
        gc.enable()
