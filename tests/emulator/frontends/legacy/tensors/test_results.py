"""A result's values do not depend on how the kernel's Python names or keeps it."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import workbench as wb
from tests.emulator.frontends.legacy.running import (
    X,
    Y,
    assert_near,
    clean_output,
    computed,
    ops_of,
    run_on_tiles,
    stored,
)

import neuronxcc.nki.isa as nisa
import neuronxcc.nki.language as nl

# Each leaves `a + b` in `wide`, and some keep the result as `y`.
ASSIGNMENTS = [
    "wide[...] = a + b",
    "y = a + b\nwide[...] = y",
    "y = a + b\nassert y.shape == a.shape\nwide[...] = y",
    "y = a + b\nalias = y\nwide[...] = alias",
    "y = a + b; wide[...] = y",
    "wide[...] = y = a + b",
    "wide[...] = (y := a + b)",
    "wide[...] = (\n    a + b\n)",
    "kept = [a + b]\nwide[...] = kept[0]\ny = kept[0]",
    "y = a + b\nwide.__setitem__(..., y)",
]


@pytest.mark.parametrize("lines", ASSIGNMENTS)
@pytest.mark.parametrize("wide", [nl.float32, nl.float16])
def test_any_spelling_of_an_assignment_rounds_once(lines, wide):
    def assign(a, b):
        names = {"a": a, "b": b, "wide": nl.ndarray(a.shape, wide), "y": a}
        exec(lines, names)  # so it has no source either
        return names["wide"], names["y"]

    operands = np.full((4, 4), 256, nl.bfloat16), np.ones((4, 4), nl.bfloat16)
    try:
        total, named = run_on_tiles(assign, *operands).output
    except wb.KernelError as error:
        assert wide is nl.float16 and "\n" not in lines and "y" in lines
        assert error.findings[0].code == "not-emulated"
    else:
        assert (total == 257).all()
        assert named.dtype == nl.bfloat16 and (named == 256).all()


def test_a_result_under_two_names_is_computed():
    def assign(x):
        tile = nl.empty_like(x)
        first = x + 1.0
        second = first
        tile[...] = second
        return tile + first

    assert_near(computed(assign, X), 2 * X + 2)


def test_a_result_that_is_gone_is_refused():
    def assign(x):
        x[...] = doubled = x * 2
        x[...] = 0
        return doubled

    with pytest.raises(wb.KernelError, match="cannot be had again"):
        run_on_tiles(assign, X)


@pytest.mark.parametrize("overwrites", [False, True])
def test_a_product_that_was_added_to_psum_is_made_again_if_it_is_read(overwrites):
    def kernel(x, y):
        total, product = nl.zeros((16, 16), nl.float32, buffer=nl.psum), nisa.nc_matmul(x, y)
        total += product
        total += nisa.nc_matmul(y, y)
        if overwrites:
            x[...] = 0
        return product

    if overwrites:
        with pytest.raises(wb.KernelError, match="cannot be had again"):
            run_on_tiles(kernel, X, Y)
    else:
        assert_near(computed(kernel, X, Y), X.T @ Y)


def test_a_named_load_that_skips_rows_leaves_them_as_they_were():
    def kernel(x, rows):
        tile, index = nl.ones((2, 16), x.dtype), nl.load(rows)
        loaded = nl.load(x[index, nl.arange(16)[None]], mode=nisa.oob_mode.skip)
        tile[...] = loaded
        return stored(tile)

    output = clean_output(wb.run(kernel, X, np.int32([[3], [99]])))
    assert_near(output, np.stack([X[3], np.ones(16)]))


@pytest.mark.parametrize("dtype", [nl.float32, nl.bfloat16])
@pytest.mark.parametrize("mask", [lambda p, f: None, lambda p, f: f < 9, lambda p, f: f <= p])
def test_naming_a_result_changes_neither_values_nor_the_modelled_time(mask, dtype):
    def direct(x):
        total = nl.ones(x.shape, nl.float32)
        for _ in nl.affine_range(3):
            total[...] = nl.add(total, x, mask=mask(*nl.mgrid[0:32, 0:16]))
        total[...] = nl.exp(x, mask=mask(*nl.mgrid[0:32, 0:16]))
        return total

    def named(x):
        total = nl.ones(x.shape, nl.float32)
        for _ in nl.affine_range(3):
            more = nl.add(total, x, mask=mask(*nl.mgrid[0:32, 0:16]))
            total[...] = more
        last = nl.exp(x, mask=mask(*nl.mgrid[0:32, 0:16]))
        total[...] = last
        return total

    first, second = (run_on_tiles(function, X.astype(dtype)) for function in (direct, named))
    np.testing.assert_array_equal(clean_output(first), clean_output(second))
    assert len(second.trace) > len(first.trace)
    assert second.timeline.total_ns == pytest.approx(first.timeline.total_ns)


Z = np.random.default_rng(0).uniform(1, 2, (2, 4, 8, 8)).astype(np.float32)


@pytest.mark.parametrize("outer", [range, nl.affine_range])
@pytest.mark.parametrize("inner", [range, nl.affine_range, nl.sequential_range])
@pytest.mark.parametrize("bounds", [(4,), (1, 4), (3, -1, -1), (2, 3)])
def test_loop_reduce_starts_afresh_with_each_run_of_its_loop(outer, inner, bounds):
    def kernel(z):
        out, kept = nl.ndarray((2, 8, 8), z.dtype, buffer=nl.shared_hbm), nl.ones((8, 8), z.dtype)
        total = nl.load(z[1, 0])
        for b in outer(2):
            for i in inner(*bounds):
                total = nl.loop_reduce(nl.load(z[b, i]), np.add, [i])
            kept[...] = total
            nl.store(out[b], kept)
        return out

    assert_near(wb.run(kernel, Z).output, Z[:, range(*bounds)].sum(1))


def continues(z):
    for b in range(2):
        for i in range(2 * b, 2 * b + 2):
            total = nl.loop_reduce(nl.load(z[0, i]), np.add, [i])
        nl.exp(total)


def continues_unread(z):
    totals = []
    for b in range(2):
        for i in range(2 * b, 2 * b + 2):
            total = nl.loop_reduce(nl.load(z[0, i]), np.add, [i])
        totals.append(total)
    return stored(totals[0])


def leaves_out_a_loop(z):
    for b in range(2):
        for i in range(4):
            total = nl.loop_reduce(nl.load(z[b, i]), np.add, [i])
    return stored(total)


@pytest.mark.parametrize("kernel", [continues, continues_unread, leaves_out_a_loop])
def test_a_loop_reduce_whose_terms_are_not_clear_is_refused(kernel):
    with pytest.raises(wb.KernelError, match="not clear which terms"):
        wb.run(kernel, Z)


def test_lazy_zeros_are_there_where_no_matmul_wrote():
    def multiply(x, y):
        total = nl.zeros((16, 32), nl.float32, buffer=nl.psum, lazy_initialization=True)
        total[:, :16] += nisa.nc_matmul(x, y)
        return total

    run = run_on_tiles(multiply, X, Y)
    assert_near(run.output, np.hstack([X.T @ Y, np.zeros((16, 16))]))
    assert "memset" not in ops_of(run)


def test_additions_to_one_row_are_rounded_in_turn_and_wait_for_each_other():
    def kernel(terms, rows):
        out = nl.ndarray((4, 8), terms.dtype, buffer=nl.shared_hbm)
        nl.store(out, 256)
        nl.atomic_rmw(out[nl.load(rows), nl.arange(8)[None]], nl.load(terms), np.add)
        return out

    terms = np.repeat([[1], [1], [2], [4]], 8, 1).astype(nl.bfloat16)
    repeated, apart = (wb.run(kernel, terms, np.int32([r]).T) for r in ([1, 1, 1, 1], range(4)))
    assert clean_output(repeated)[:, 0].tolist() == [256, 262, 256, 256]
    assert ops_of(repeated) == ops_of(apart)
    assert repeated.timeline.total_ns > apart.timeline.total_ns + 3000


def test_reading_values_is_a_finding_and_printing_is_not():
    assert not run_on_tiles(lambda x: print(x) or x, X).findings
    findings = run_on_tiles(lambda x: x * float(np.asarray(x).max()), X).findings
    assert [finding.rule for finding in findings] == ["values-in-python"]


def test_masks_joined_by_and_are_refused_without_source():
    with pytest.raises(wb.KernelError, match="compares index tensors"):
        run_on_tiles(lambda x: eval("i < 4 and i > 1", {"i": nl.arange(8)}), X)


def test_memory_follows_the_live_blocks_and_the_python_runs_once(monkeypatch, capsys):
    def kernel(x, count):
        print("traced")
        blocks = nl.zeros((count, nl.par_dim(32), 16), x.dtype)
        blocks[0] = nl.load(x)
        for i in nl.sequential_range(1, count):
            blocks[i] += blocks[i - 1] + blocks[0]
        return stored(blocks[count - 1])

    monkeypatch.setenv("WORKBENCH_MAX_BYTES", str(64 * X.nbytes))
    stdout = sys.stdout
    with ThreadPoolExecutor(2) as pool:
        runs = list(pool.map(lambda count: wb.run(kernel, X, count), (200, 400)))
    assert_near(clean_output(runs[0]), 200 * X)
    assert_near(clean_output(runs[1]), 400 * X)
    assert sys.stdout is stdout and capsys.readouterr().out.count("traced") == 2
