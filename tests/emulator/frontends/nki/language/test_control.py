import numpy as np
import pytest
from numpy.testing import assert_array_equal

import workbench as wb
from tests.emulator.frontends.nki.launching import clean, codes, counting, fatal, on_hbm, randoms

import nki
import nki.isa as nisa
import nki.language as nl

ROWS = counting(6, 4)


def number(value):
    return np.array([[value]], np.int32)


def register_of(tensor):
    register = nisa.register_alloc()
    nisa.register_load(register, tensor)
    return register


def sum_rows(x, stop, loop):
    total = nl.zeros((1, 4), nl.float32)

    def body(i):
        row = nl.load(x.ap([[4, 1], [1, 4]], scalar_offset=i))
        nisa.tensor_tensor(total, total, row, nl.add)

    if loop == "fori":
        nl.fori_loop(1, register_of(stop), body, step=2)
    else:
        for i in nl.dynamic_range(1, register_of(stop), 2):
            body(i)
    return total


def count_down(n, loop):
    left, total = nl.load(n), nl.zeros((1, 1), nl.int32)

    def body(register):
        nisa.tensor_tensor(total, total, left, nl.add)
        nisa.tensor_scalar(left, left, nl.subtract, 1)
        nisa.register_load(register, left)
        return register

    register = register_of(left)
    if loop == "while_loop":
        nl.while_loop(register, body)
    else:
        while register:
            body(register)
    return total


@pytest.mark.parametrize("loop", ["fori", "dynamic_range"])
@pytest.mark.parametrize("stop", [0, 4, 6])
def test_a_counted_loop(loop, stop):
    result = on_hbm(sum_rows, ROWS, number(stop), loop, nki_version="0.6").output
    assert_array_equal(result[0], ROWS[1:stop:2].sum(0))


@pytest.mark.parametrize("loop", ["while_loop", "while"])
@pytest.mark.parametrize("n", [0, 4])
def test_a_loop_on_a_condition(loop, n):
    assert on_hbm(count_down, number(n), loop, nki_version="0.6").output == n * (n + 1) // 2


def empty_loop():
    for _ in nl.dynamic_range(2):
        pass


def test_each_nki_version_has_its_own_loops(monkeypatch):
    (finding,) = wb.run(lambda: nl.fori_loop(0, 1, id), nki_version="0.5").findings
    assert "needs NKI 0.6" in finding.message
    assert codes(on_hbm(sum_rows, ROWS, number(4), "dynamic_range")) == ["wont-compile"]
    assert codes(on_hbm(count_down, number(2), "while")) == ["wont-compile"]
    monkeypatch.setenv("NKI_COMPILER_FRONTEND", "custom")
    assert codes(wb.run(empty_loop, nki_version="0.7")) == []
    assert codes(wb.run(empty_loop)) == ["wont-compile"]


def test_an_estimate_takes_a_trip_count_from_a_real_array():
    shapes, unknown = wb.Spec(ROWS.shape, ROWS.dtype), wb.Spec((1, 1), "int32")
    for kernel, given, real in [
        (sum_rows, (shapes, number(6), "fori"), (ROWS, number(6), "fori")),
        (count_down, (number(5), "while_loop"), (number(5), "while_loop")),
    ]:
        estimate, run = wb.estimate(kernel, *given), wb.run(kernel, *real)
        assert (len(estimate.trace), estimate.total_ns) == (len(run.trace), run.timeline.total_ns)
        assert estimate.findings == run.findings
    assert "run.timeline" in fatal(wb.estimate, sum_rows, ROWS, unknown, "fori").message

    def constant_bound(x):
        nl.fori_loop(0, nisa.register_alloc(3), lambda i: nl.load(x[nl.ds(i, 1)]))

    assert (
        wb.estimate(constant_bound, ROWS).total_ns == wb.run(constant_bound, ROWS).timeline.total_ns
    )


def test_registers_move_and_store():
    def body():
        first, second, tile = (
            nisa.register_alloc(-7),
            nisa.register_alloc(),
            nl.ndarray([1], nl.int32),
        )
        assert isinstance(first, nisa.VirtualRegister)
        nisa.register_move(second, first)
        nisa.register_move(first, 3)
        nisa.register_store(tile, second)
        return tile

    assert clean(on_hbm(body)) == -7


def test_misused_registers():
    def empty():
        nl.fori_loop(0, nisa.register_alloc(), print)

    assert fatal(wb.run, empty).code == "uninitialized-read"
    assert "one element" in fatal(wb.run, register_of, ROWS).message
    assert "positive" in fatal(wb.run, lambda: nl.fori_loop(0, 2, print, 0)).message
    assert "must be a scalar" in fatal(wb.run, lambda: nl.while_loop(1, lambda r: None)).message
    for body in (lambda i: i * 2, lambda i: i == 0, lambda i: nisa.register_move(i, 0)):
        run = wb.run(lambda body=body: nl.fori_loop(0, nisa.register_alloc(2), body))
        assert codes(run) == ["wont-compile"]


def test_device_scalars_take_arithmetic():
    def body(x, n):
        index = (nisa.scalar_load(n) + 3) * 2 // 4
        assert isinstance(index, nisa.NkiScalar)
        nisa.scalar_store(n, 10 - index % 3 + (index > 2))
        return x[index]

    n = number(5)
    run = on_hbm(body, ROWS, n, nki_version="0.7")
    assert_array_equal(run.output, ROWS[4])
    assert {finding.rule for finding in run.findings} == {"undocumented-result", "later-nki"}
    assert n == 10


@pytest.mark.parametrize("loop", [nl.affine_range, nl.sequential_range, nl.static_range])
def test_ranges(loop):
    assert (list(loop(3)), list(loop(8, 2, -3))) == ([0, 1, 2], [8, 5])
    assert fatal(wb.run, lambda: loop(10**30)).code == "emulator-limit"


def test_a_runaway_loop_stops_at_the_limit(monkeypatch):
    def plain():
        while True:
            nl.zeros((1, 1), nl.float32)

    monkeypatch.setenv("WORKBENCH_MAX_INSTRUCTIONS", "200")
    for kernel in (
        plain,
        lambda: nl.fori_loop(0, 2**31 - 1, id),
        lambda: nl.while_loop(nisa.register_alloc(1), lambda register: register),
    ):
        finding = fatal(wb.run, kernel)
        assert finding.code == "emulator-limit"
        assert "200" in finding.message and "WORKBENCH_MAX_INSTRUCTIONS" in finding.message


def test_ways_to_order_instructions():
    @nki.jit
    def kernel():
        tiles = [nl.ndarray((1, 1), nl.float32) for _ in range(5)]
        first = nisa.memset(tiles[0], 0.0, name="first")
        assert isinstance(first, nisa.NkiInstruction)
        with nl.no_reorder():
            nisa.memset(tiles[1], 0.0)
            nisa.memset(tiles[2], 0.0)
        nisa.memset(tiles[3], 0.0).depends_on(first)
        nisa.memset(tiles[4], 0.0, name="last")

    run = wb.run(kernel.with_schedule([("last", ["first"])]))
    assert [instruction.after for instruction in run.trace] == [(), (), (1,), (0,), (0,)]
    assert wb.run(kernel.with_schedule([("first", "last")])).timeline.total_ns > 0
    assert codes(wb.run(kernel.with_schedule([("last", "lost")]))) == ["wont-compile"]


def test_a_device_loop_cannot_be_in_no_reorder():
    def kernel():
        with nl.no_reorder():
            nl.fori_loop(0, 1, id)

    assert codes(wb.run(kernel)) == ["wont-compile"]


def test_profiler_regions_name_stages():
    def kernel(x):
        nl.profiler_region_open("outer")
        nl.profiler_region_open("inner", color="#4CAF50")
        nl.load(x)
        nl.profiler_region_close()
        nl.load(x)

    run = wb.run(kernel, ROWS)
    assert [instruction.stage for instruction in run.trace] == ["inner", "outer"]
    assert "'outer' is never closed" in run.findings[0].message


def test_printing(capsys):
    def kernel(x):
        print(nl.load(x)[1])
        nl.device_print("second", x[2])

    clean(wb.run(kernel, ROWS))
    printed = capsys.readouterr().out
    assert str(ROWS[1:2]) in printed and f"second\n{ROWS[2]}" in printed


def swap_through_hbm(x):
    me = nl.program_id(0)
    assert (nl.num_programs(), nl.program_ndim()) == (2, 1)
    shared = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
    result = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
    nl.store(shared[me], nl.load(x[me]))
    nisa.core_barrier(shared, (0, 1))
    nl.store(result[me], nl.load(shared[1 - me]))
    return result


def exchange(x, add=False, **options):
    me = nl.program_id(0)
    result = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
    sent, received = nl.load(x[me]), nl.ndarray(x.shape[1:], x.dtype)
    if add:
        nisa.sendrecv_compute(sent, received, 1 - me, 1 - me, nl.add)
    else:
        nisa.sendrecv(sent, received, 1 - me, 1 - me, 0, **options)
    nisa.memset(sent, 0.0)
    nl.store(result[me], received)
    return result


PAIR = randoms(2, 4, 300)
TWO_CORES = {"target": "trn2", "lnc": 2}


@pytest.mark.parametrize("kernel", [swap_through_hbm, exchange])
def test_two_cores_swap(kernel):
    run = wb.run(kernel, PAIR, **TWO_CORES)
    assert_array_equal(clean(run), PAIR[::-1])
    meetings = [(i.core, i.attrs["sync"]) for i in run.trace if "sync" in i.attrs]
    assert meetings == [(0, 0), (1, 0)]
    assert wb.estimate(kernel, PAIR, **TWO_CORES).total_ns == run.timeline.total_ns


def test_two_cores_add():
    assert_array_equal(clean(wb.run(exchange, PAIR, True, **TWO_CORES)), PAIR + PAIR[::-1])


def test_gpsimd_dma_takes_short_rows_only():
    engine = nisa.dma_engine.gpsimd_dma
    clean(wb.run(exchange, PAIR[..., :256], dma_engine=engine, **TWO_CORES))
    assert codes(wb.run(exchange, PAIR, dma_engine=engine, **TWO_CORES)) == ["invalid-operand"]


def test_a_deadlock_is_an_error():
    def lone_barrier(x):
        if nl.program_id(0) == 1:
            nisa.core_barrier(x, (0, 1))

    def crossed_pipes(x):
        me, tile = nl.program_id(0), nl.load(x[0])
        nisa.sendrecv(tile, tile, 1 - me, 1 - me, pipe_id=me)

    for kernel in (lone_barrier, crossed_pipes):
        assert fatal(wb.run, kernel, PAIR, **TWO_CORES, nki_version="0.7").code == "deadlock"
    clean(wb.run(crossed_pipes, PAIR, **TWO_CORES))  # NKI 0.8 ignores pipe_id


def test_one_core_has_nobody_to_meet():
    def kernel(x):
        nisa.core_barrier(x, (0, 1))
        return nl.program_ndim()

    clean(wb.run(kernel, PAIR, target="trn2", nki_version="0.7"))
    run = wb.run(kernel, PAIR, target="trn2", nki_version="0.6")
    assert (codes(run), run.output) == (["invalid-operand"], 0)
    assert "LNC 1" in fatal(wb.run, exchange, PAIR, target="trn2").message
