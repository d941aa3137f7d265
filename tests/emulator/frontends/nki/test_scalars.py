"""Device scalars, and the control flow that they steer."""

import operator

import numpy as np
import pytest

import workbench as wb
from tests.emulator.frontends.nki.launching import clean, counting, fatal, on_tiles, output

import nki.collectives as ncc
import nki.isa as nisa
import nki.language as nl

ROWS = counting(4, 8)
SYNC = nisa.engine.sync


def number(value, dtype=np.int32):
    return np.array([[value]], dtype)


def stored(scalar):
    tile = nl.ndarray((1, 1), scalar.dtype)
    nisa.scalar_store(tile, scalar, scalar.engine)
    return tile


def on_scalars(compute, *numbers, **options):
    return on_tiles(lambda *ts: stored(compute(*map(nisa.scalar_load, ts))), *numbers, **options)


def rules(run):
    return [finding.rule for finding in run.findings]


@pytest.mark.parametrize("dtype", [np.int32, np.uint32])
@pytest.mark.parametrize(
    "name",
    [
        *("add", "subtract", "multiply", "divide", "fmod", "maximum", "minimum"),
        *("less", "less_equal", "greater", "greater_equal", "equal", "not_equal"),
    ],
)
def test_scalar_alu_equals_numpy_at_the_same_width(name, dtype):
    for pair in [(-17, 4), (17, -4), (100_000, 100_000), (2**31 - 1, 1)]:
        a, b = (number(value % 2**32, np.uint32).view(dtype) for value in pair)
        want = (a - np.fmod(a, b)) // b if name == "divide" else getattr(np, name)(a, b)
        got = clean(on_scalars(lambda x, y: nisa.scalar_alu(x, y, getattr(nl, name)), a, b))
        assert got == want and got.dtype == (np.int32 if want.dtype == bool else dtype)


def test_two_python_integers_issue_nothing():
    def kernel():
        assert nisa.scalar_alu(-17, 4, nl.divide) == -4 and nisa.scalar_alu(-17, 4, nl.fmod) == -1
        assert nisa.scalar_alu(1, 2, nl.less) is True

    assert len(wb.run(kernel).trace) == 0


def test_a_zero_divisor_stops_the_kernel():
    found = fatal(on_scalars, lambda x: nisa.scalar_alu(1, x, nl.divide), number(0))
    assert "divided by 0" in found.message


@pytest.mark.parametrize("version", ["0.7", "0.8"])
def test_int64_keeps_all_its_bits(version):
    run = on_scalars(lambda v: -(v + 2**33) * 3, number(2**40, np.int64), nki_version=version)
    assert clean(run) == -3 * (2**40 + 2**33)


def test_int64_is_only_for_scalars():
    wide = number(1, np.int64)
    assert "only feeds device scalars" in fatal(on_tiles, nl.exp, wide).message
    with pytest.raises(TypeError, match=r"needs NKI 0\.7"):
        on_tiles(lambda tile: tile, wide, nki_version="0.6")


def test_int64_is_an_offset_in_hbm_but_not_on_chip():
    def kernel(x, at, on_chip):
        source = nl.load(x) if on_chip else x
        return output(source[:, nl.ds(nisa.scalar_load(nl.load(at)), 2)])

    assert (clean(wb.run(kernel, ROWS, number(3, np.int64), False)) == ROWS[:, 3:5]).all()
    assert rules(wb.run(kernel, ROWS, number(3, np.int64), True)) == ["misused-scalar"]


@pytest.mark.parametrize(
    ("compute", "dtypes"),
    [
        (operator.add, "int32 int64"),
        (operator.add, "int32 uint32"),
        (operator.lt, "int64 int64"),
        (lambda x: x + 2**31, "int32"),
        (lambda x: x + -1, "uint32"),
        (lambda x: nl.fori_loop(0, x, id) or x, "int64"),
        (lambda x: nl.if_else(x, int) or x, "int64"),
        (lambda x: nl.while_loop(x, lambda r: 0) or x, "uint32"),
        (lambda x: nl.while_loop(True, lambda r: 0) or x, "int32"),
        (lambda x: nisa.scalar_store(nl.ndarray((1, 1), nl.int64), x) and x, "int32"),
    ],
)
def test_dtypes_that_do_not_suit(compute, dtypes):
    run = on_scalars(compute, *(number(1, dtype) for dtype in dtypes.split()))
    assert set(rules(run)) == {"misused-scalar"}


def test_a_scalar_that_is_bound_to_an_engine():
    def kernel(tile, use):
        use(tile, nisa.scalar_load(tile, engine=SYNC) + 1)
        return tile

    def run(use):
        return on_tiles(lambda tile: kernel(tile, use), number(4))

    assert clean(run(lambda tile, x: nisa.scalar_store(tile, x, engine=SYNC))) == 5
    assert rules(run(nisa.scalar_store)) == ["misused-scalar"]
    assert rules(run(lambda _, x: nl.if_else(x, int))) == ["misused-scalar"]


def test_scalars_reach_no_argument_output_or_psum():
    def kernel(x):
        out = nl.ndarray((1, 1), nl.int32, nl.shared_hbm)
        value = nisa.scalar_load(x)
        nisa.scalar_store(out, value)
        return out

    assert rules(wb.run(kernel, number(1))) == ["scalar-in-argument-or-output"] * 2
    assert rules(wb.run(kernel, number(1), nki_version="0.7", target="trn2")) == []
    in_psum = wb.run(lambda: nisa.scalar_load(nl.zeros((1, 1), nl.int32, nl.psum)) and None)
    assert "operand-memory" in rules(in_psum)


@pytest.mark.parametrize(
    ("compute", "dtype"),
    [
        (lambda x: (x > 0) + 1, np.int32),
        (lambda x: x, np.uint32),
        (lambda x: nisa.scalar_alu(x, 1, nl.add), np.int32),
        (lambda x: nl.if_else(x, int) or x, np.int32),
        (lambda x: nl.while_loop(x, lambda r: r - 1) or x, np.int32),
        (lambda x: nl.fori_loop(0, 1, id, unroll=True) or x, np.int32),
    ],
)
def test_what_0_8_adds(compute, dtype):
    clean(on_scalars(compute, number(1, dtype)))
    assert set(rules(on_scalars(compute, number(1, dtype), nki_version="0.7"))) == {"later-nki"}


@pytest.mark.parametrize("use", [bool, int, range])
def test_python_cannot_read_a_scalar(use):
    assert rules(on_scalars(lambda x: (use(x > 0), x)[1], number(1))) == ["register-in-python"]


def branching(flag, x, calls):
    tile = nl.load(x)

    def side(name, op):
        return lambda: calls.append(name) or nisa.tensor_scalar(tile, tile, op, 10.0)

    condition = flag if isinstance(flag, int) else nisa.scalar_load(nl.load(flag))
    nl.if_else(condition, side("then", nl.add), side("else", nl.multiply))
    return output(tile)


@pytest.mark.parametrize("flag", [1, -3, 0])
def test_if_else_traces_both_sides_and_says_which_it_did_not_check(flag):
    calls = []
    run = wb.run(lambda f, x: branching(f, x, calls), number(flag), ROWS)
    assert (run.output == (ROWS + 10 if flag else ROWS * 10)).all() and calls == ["then", "else"]
    (finding,) = run.findings
    assert finding.code == "not-checked" and ("else_fn" if flag else "then_fn") in finding.message
    estimated = wb.estimate(
        lambda f, x: branching(f, x, []), number(flag), wb.Spec((4, 8), "float32")
    )
    assert estimated.total_ns == run.timeline.total_ns


@pytest.mark.parametrize("flag", [True, 0])
def test_a_python_condition_calls_one_side(flag):
    calls = []
    clean(wb.run(lambda x: branching(flag, x, calls), ROWS))
    assert calls == ["then" if flag else "else"]


def test_the_side_that_is_not_taken_has_its_operands_checked():
    def kernel(flag):
        nl.if_else(nisa.scalar_load(flag), lambda: nisa.memset(flag, 1.5))
        return flag

    run = on_tiles(kernel, number(0))
    assert run.output == 0 and rules(run) == ["memset-float-into-integers", "body-not-run"]


@pytest.mark.parametrize("unroll", [None, False, True])
def test_a_branch_in_a_loop_goes_both_ways(unroll):
    def kernel(x):
        total = nl.zeros((1, 8), nl.float32)

        def body(i):
            row = nl.load(x[nl.ds(3 - i, 1), :])
            add, take = (
                lambda op=op: nisa.tensor_tensor(total, total, row, op)
                for op in (nl.add, nl.subtract)
            )
            nl.if_else(nisa.scalar_alu(i, 2, nl.fmod), add, take)

        nl.fori_loop(0, 4, body, unroll=unroll)
        return output(total)

    run = wb.run(kernel, ROWS)
    assert (clean(run) == ROWS[::2].sum(0) - ROWS[1::2].sum(0)).all()
    assert len(run.trace.loops) == (not unroll)


def test_unrolling_needs_constant_bounds():
    run = on_scalars(lambda n: nl.fori_loop(0, n, id, unroll=True) or n, number(1))
    assert "unroll=True needs" in run.findings[0].message


@pytest.mark.parametrize("start", [3, "loaded"])
def test_while_loop_counts_down_and_leaves_init_alone(start):
    def kernel(tile):
        init, total = (
            nisa.scalar_load(tile) if start == "loaded" else start,
            nl.zeros((1, 1), nl.int32),
        )

        def body(r):
            nisa.scalar_store(total, nisa.scalar_load(total) + r)
            return r - 1

        nl.while_loop(init, body)
        return stored(nisa.scalar_load(total) * 10 + init)

    assert clean(on_tiles(kernel, number(3))) == 63


def test_a_loop_without_iterations_says_that_it_was_not_checked():
    def kernel(count):
        made = []
        nl.fori_loop(0, nisa.scalar_load(nl.load(count)), lambda i: made.append(nl.load(count)))
        return output(nl.load(count))

    assert rules(wb.run(kernel, number(0))) == ["body-not-run"]
    clean(wb.run(kernel, number(1)))


def test_a_tile_from_a_side_that_was_not_taken_holds_nothing():
    def kernel(flag, x):
        made = []
        nl.if_else(nisa.scalar_load(nl.load(flag)), lambda: made.append(nl.load(x)))
        return output(made[0])

    for launch in (wb.run, wb.estimate):
        assert set(rules(launch(kernel, number(0), ROWS))) == {"unwritten-read", "body-not-run"}


def test_a_rank_knows_its_place_in_its_group():
    group = ncc.ReplicaGroup.from_partition_op(4, ncc.rg_partition_op.mod, 2)

    def kernel(_):
        return output(stored(ncc.self_index_in_replica_group(group) * 10 + ncc.rank_id()))

    assert np.ravel(clean(wb.run(kernel, wb.PerRank([0] * 4), target="trn2"))).tolist() == [
        0,
        1,
        12,
        13,
    ]
    assert "is in no list" in fatal(wb.run, kernel, wb.PerRank([0] * 5)).message


@pytest.mark.parametrize(
    ("op", "operand", "lists"),
    [
        ("div", 2, [[0, 1], [2, 3]]),
        ("mod", 2, [[0, 2], [1, 3]]),
        ("bitwise_and", 0, [[0, 1, 2, 3]]),
    ],
)
def test_groups_by_an_operator(op, operand, lists):
    made = ncc.ReplicaGroup.from_partition_op(4, ncc.rg_partition_op[op], operand)
    assert made == ncc.ReplicaGroup(lists)
