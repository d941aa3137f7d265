"""Assignment, indices, masks, blocks and loops: their values, and what they become in the trace."""

import functools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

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

import neuronxcc.nki.compiler as ncc
import neuronxcc.nki.isa as nisa
import neuronxcc.nki.language as nl
import neuronxcc.nki.typing as nt


@pytest.mark.parametrize("dtype", [nl.float32, nl.float16])
def test_adding_a_matmul_onto_psum_is_one_instruction(dtype):
    def multiply(x, y):
        total = nl.zeros((16, 16), dtype, buffer=nl.psum)
        for _ in nl.affine_range(3):
            total[...] += nisa.nc_matmul(x, y)
        named = nisa.nc_matmul(x, y)
        total += named
        return nl.copy(total, dtype=nl.float32)

    run = run_on_tiles(multiply, X, Y)
    assert_near(clean_output(run), 4 * X.T @ Y)
    assert ops_of(run) == ["nc_matmul"] * 4 + ["tensor_copy"]
    assert sum(buffer.space == "psum" for buffer in run.trace.buffers) == 1


def test_assigning_a_matmul_overwrites_and_adding_one_to_sbuf_adds():
    def multiply(x, y):
        last, total = (
            nl.ndarray((16, 16), nl.float32, buffer=nl.psum),
            nl.ones((16, 16), nl.float32),
        )
        for other in (x, y):
            last[...] = nisa.nc_matmul(x, other)
            total += nisa.nc_matmul(x, other)
        return last, total

    last, total = computed(multiply, X, Y)
    assert_near(last, X.T @ Y)
    assert_near(total, 1 + X.T @ (X + Y))


def test_a_named_result_outlives_its_destination():
    def assign(x):
        doubled = x * 2
        x[...] = doubled
        x[...] = 0
        return x, doubled

    zeros, doubled = computed(assign, X)
    assert not zeros.any()
    assert_near(doubled, 2 * X)


def test_a_result_in_a_list_or_assigned_twice_is_kept():
    def assign(x):
        results, first, second = [x + 1], nl.empty_like(x), nl.empty_like(x)
        first[...] = results[0]
        first[...] = second[...] = first * 2
        return results[0], first, second

    for actual, factor in zip(computed(assign, X), (1, 2, 2), strict=True):
        assert_near(actual, factor * (X + 1))


def test_a_narrow_result_is_rounded_before_it_is_assigned():
    def assign(x):
        x[...] = nl.copy(x, dtype=nl.int32)
        return x

    assert_near(computed(assign, X), np.rint(X))


def test_an_initial_value_is_there_for_an_instruction_that_also_overwrites_it():
    def assign(x):
        total = nl.ones(x.shape, x.dtype)
        total[...] = total + x
        return total

    assert_near(computed(assign, X), X + 1)


def test_assignment_broadcasts():
    def assign(x):
        columns, rows = nl.empty_like(x), nl.empty_like(x)
        columns[...] = nl.max(x, 1)
        rows[...] = x[0]
        return columns, rows

    columns, rows = computed(assign, X)
    assert_near(columns, np.broadcast_to(X.max(1)[:, None], X.shape))
    assert_near(rows, np.broadcast_to(X[0], X.shape))


def test_a_held_instruction_has_the_line_and_the_stack_of_its_call():
    def helper(x):
        return nl.exp(x)

    def kernel(x):
        tile = nl.ndarray(x.shape, x.dtype)
        tile[...] = helper(nl.load(x))
        return stored(tile)

    exp = wb.run(kernel, X).trace[1]
    lines = helper.__code__.co_firstlineno + 1, kernel.__code__.co_firstlineno + 2
    assert exp.stack == tuple((__file__, line) for line in lines)
    assert exp.writes[0].buffer.line == lines[1] - 1


INDEXINGS = [
    lambda xp, t: t[xp.arange(32)[:, None], 15 - xp.arange(16)[None, :]],
    lambda xp, t: t[xp.arange(8)[:, None], 1 + 3 * xp.arange(5)[None]],
    lambda xp, t: t[xp.arange(32)[:, None, None], xp.arange(4)[:, None] + 4 * xp.arange(4)],
    lambda xp, t: t[tuple(xp.mgrid[0:32, 2:14:3])],
    lambda xp, t: t[xp.arange(32)[:, None], (8 * xp.arange(4)[None] + 3) // 4],
    lambda xp, t: t[xp.arange(32)[:, None], (xp.arange(4)[None] + 18) % 8],
    lambda xp, t: t[xp.arange(32)[..., None], xp.arange(16)[None][:, 3:9]],
    lambda xp, t: t[:20, ::-2][..., 1:-1][:, np.int64(1) :],
    lambda xp, t: t[:, -4:][xp.arange(32)[:, None], -1],
]


@pytest.mark.parametrize("index", INDEXINGS)
def test_subscripts_mean_what_they_do_in_numpy(index):
    assert_near(computed(lambda tile: nl.copy(index(nl, tile)), X), index(np, X))
    assert_near(clean_output(wb.run(lambda t: stored(nl.load(index(nl, t))), X)), index(np, X))


def test_index_tensors_transpose_in_hbm_and_pool_on_chip():
    def kernel(x):
        grid = nl.mgrid[0:16, 0:32]
        tile = nl.load(x[grid.x, grid.p])
        i_p, i_w, i_k = nl.mgrid[0:16, 0:15, 0:3]
        return stored(nl.max(tile[i_p, 2 * i_w + i_k], axis=2)), stored(tile[:, nl.ds(4, 3)])

    pooled, window = clean_output(wb.run(kernel, X))
    assert_near(pooled, np.lib.stride_tricks.sliding_window_view(X.T, 3, 1)[:, ::2].max(2))
    assert_near(window, X.T[:, 4:7])


STEPS = st.integers(-3, 3)
COMPARISONS = st.tuples(
    STEPS, STEPS, st.integers(-20, 20), st.sampled_from(["lt", "le", "gt", "ge", "eq", "ne"])
)


@given(st.lists(COMPARISONS, min_size=1, max_size=3))
def test_any_affine_mask_writes_the_elements_that_numpy_would(comparisons):
    def mask(xp):
        i_p, i_f = xp.mgrid[0:8, 0:12]
        result = True
        for down, across, limit, test in comparisons:
            result = result & getattr(down * i_p + across * i_f, f"__{test}__")(limit)
        return result

    def kernel(x):
        tile = nl.zeros((8, 12), x.dtype)
        tile[...] = nl.load(x, mask=mask(nl))
        return stored(tile)

    x = X[:8, :12]
    assert_near(clean_output(wb.run(kernel, x)), np.where(mask(np), x, 0))


@pytest.mark.parametrize("by_slices", [False, True])
def test_a_subscript_may_overhang_where_it_is_masked_off(by_slices):
    def kernel(x):
        out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
        for i in nl.affine_range(-1, 4):
            i_p, i_f = 12 * i + nl.arange(12)[:, None], nl.arange(16)[None]
            key = nl.ds(12 * i, 12) if by_slices else (i_p, i_f)
            inside = (i_p < 32) & (i >= 0)
            nl.store(out[key], nl.exp(nl.load(x[key], mask=inside), mask=inside), mask=inside)
        return out

    run = wb.run(kernel, X)
    assert_near(clean_output(run), np.exp(X))
    assert [i.writes[0].shape[0] for i in run.trace] == [12] * 6 + [8] * 3


def test_a_mask_follows_the_side_of_a_copy_that_has_its_rank():
    def kernel(x):
        out = nl.ndarray((32, 4, 4), x.dtype, buffer=nl.shared_hbm)
        nl.store(out, 0)
        nl.store(out, nl.load(x), mask=nl.mgrid[0:32, 0:4, 0:4].x < 3)
        return out

    assert_near(clean_output(wb.run(kernel, X)), (X * (np.arange(16) < 12)).reshape(32, 4, 4))


def test_a_tile_as_an_index_gathers_and_scatters():
    def kernel(x, rows):
        out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
        nl.store(out, 0)
        index, i_f = nl.load(rows), nl.arange(16)[None]
        i_p, i_k, i_c = nl.arange(4)[:, None, None], nl.arange(2)[:, None], nl.arange(16)
        nl.store(out[index[:, 0], i_f], nl.load(x[index[:, 1], i_f]))
        nl.atomic_rmw(out[index[:, 1], i_f], 1.0, np.add)
        pairs = nl.load(x[index[i_p, i_k], i_c])
        window = nl.load(x[nl.ds(index[0, 0], 3), :])
        return out, stored(pairs), stored(window)

    rows = np.array([[3, 9], [5, 9], [8, 0], [1, 9]], np.int32)
    out, pairs, window = clean_output(wb.run(kernel, X, rows))
    expected = np.zeros_like(X)
    expected[rows[:, 0]] = X[rows[:, 1]]
    np.add.at(expected, rows[:, 1], 1)
    assert_near(out, expected)
    assert_near(pairs, X[rows])
    assert_near(window, X[3:6])


def test_each_block_is_a_tile_of_its_own_made_at_first_use():
    def kernel(x):
        blocks = nl.zeros((1000, 2, nl.par_dim(16), 16), x.dtype, name="halves")
        for i in nl.affine_range(2):
            blocks[7, i] = nl.load(x[nl.ds(16 * i, 16)])
        blocks[8] = 1.0
        i_p, i_b, i_f = nl.mgrid[0:16, 0:2, 0:16]
        return stored(blocks[7, 0] + blocks[8, 1] + blocks[9, 0]), stored(blocks[7, i_b, i_p, i_f])

    run = wb.run(kernel, X)
    total, both = clean_output(run)
    assert_near(total, X[:16] + 1)
    assert_near(both, X.reshape(2, 16, 16).swapaxes(0, 1))
    names = [buffer.name for buffer in run.trace.buffers if buffer.name.startswith("halves")]
    assert names == [f"halves{at}" for at in ([7, 0], [7, 1], [8, 0], [8, 1], [9, 0])]


def test_an_index_may_run_backwards_through_blocks():
    def kernel(x):
        blocks = nl.ndarray((2, nl.par_dim(16), 16), x.dtype)
        for i in nl.affine_range(2):
            blocks[i] = nl.load(x[nl.ds(16 * i, 16)])
        i_p, i_b, i_f = nl.mgrid[0:16, 0:2, 0:16]
        return stored(blocks[1 - i_b, i_p, i_f])

    assert_near(clean_output(wb.run(kernel, X)), X.reshape(2, 16, 16)[::-1].swapaxes(0, 1))


@pytest.mark.parametrize("start", [None, 5.0])
def test_loop_reduce_combines_into_what_it_is_assigned_to(start):
    def reduce(x):
        peaks = nl.ndarray((32, 2), x.dtype)
        if start is not None:
            peaks[...] = start
        total = nl.zeros((32, 4), x.dtype)
        for half in nl.affine_range(2):
            for i in nl.affine_range(8):
                peaks[:, half] = nl.loop_reduce(x[:, 8 * half + i], np.min, [i], mask=i > 0)
        for i in nl.affine_range(4):
            total = nl.loop_reduce(x[:, nl.ds(4 * i, 4)], np.add, [i])
            product = nl.loop_reduce(x[:, i], np.multiply, [i])
        return peaks, total, product

    peaks, total, product = computed(reduce, X)
    assert_near(peaks, X.reshape(32, 2, 8)[..., 1:].min(2))
    assert_near(total, X.reshape(32, 4, 4).sum(1))
    assert_near(product, X[:, :4].prod(1, keepdims=True))


def placed(x):
    out = nl.ndarray((16, 16), x.dtype, buffer=nl.shared_hbm)
    modulo = ncc.sbuf.mod_alloc(base_addr=64, num_free_tiles=(2,))
    tiles = nl.ndarray((4, nl.par_dim(8), 16), x.dtype, buffer=modulo)
    total = nl.ndarray((16, 16), x.dtype, buffer=ncc.psum.mod_alloc(base_bank=3))
    result = nl.ndarray((16, 16), x.dtype, buffer=ncc.sbuf.alloc(lambda idx, p, f: (2 * p, 8 * f)))
    for i in nl.affine_range(4, directives=ncc.multi_buffer(2)):
        with ncc.allocation_scope():
            tiles[i] = nl.load(x[nl.ds(8 * i, 8)])
            total += nisa.nc_matmul(tiles[i], tiles[i])
    with ncc.no_reorder():
        result[...] = nl.copy(total)
        nl.store(out, result)
    return out


def addresses(run):
    return [(b.space, b.address) for b in run.trace.buffers if b.space in ("sbuf", "psum")]


def test_direct_allocation_places_each_block():
    run = wb.run(ncc.enable_stack_allocator(ncc.skip_middle_end_transformations(placed)), X)
    assert_near(clean_output(run), X.T @ X)
    first, second = ("sbuf", (0, 64)), ("sbuf", (0, 128))
    rest = [second, first, second, ("sbuf", (32, 512))]
    assert addresses(run) == [first, ("psum", (0, 3 * 2048)), *rest]
    assert run.trace[-1].after == (len(run.trace) - 2,)


def test_an_allocator_may_have_a_parameter_bound_by_name():
    def bank_of(banks, idx, pdim_size, fdim_size):
        return banks[idx], 0, 0

    def kernel(x):
        buffer = ncc.psum.alloc(functools.partial(bank_of, banks={(1,): 5}))
        blocks = nl.ndarray((2, nl.par_dim(32), 16), x.dtype, buffer=buffer)
        blocks[1] = 0
        nl.store(x, blocks[1])

    assert addresses(wb.run(kernel, X.copy()))[0] == ("psum", (0, 5 * 2048))


@pytest.mark.parametrize(
    ("loop", "starts"),
    [(nl.affine_range, [0, 0]), (nl.sequential_range, [0, 0]), (nl.static_range, [0, 64])],
)
def test_an_address_advances_only_in_a_loop_that_is_unrolled(loop, starts):
    def kernel(x):
        start = 0
        for i in loop(2):
            tile = nl.ndarray((16, 16), x.dtype, buffer=ncc.sbuf.mod_alloc(base_addr=start))
            start += 64
            tile[...] = 0
            nl.store(x[nl.ds(16 * i, 16)], tile)

    assert [byte for _, (_, byte) in addresses(wb.run(kernel, X.copy()))] == starts


def test_force_auto_alloc_discards_the_places():
    run = wb.run(ncc.force_auto_alloc(placed), X)
    assert_near(clean_output(run), X.T @ X)
    assert {address for _, address in addresses(run)} == {None}
    assert (ncc.sbuf.auto_alloc(), ncc.psum.auto_alloc()) == (nl.sbuf, nl.psum)


def test_a_loop_takes_its_count_from_a_tile():
    def doubled(x, count):
        for _ in range(nt.scalar(count + 1)):
            x[...] = x * 2
        return x

    assert_near(computed(doubled, X, np.array([[2]], np.int32)), 8 * X)


def test_tensor_of_mutable_lets_a_kernel_write_to_its_argument():
    def kernel(x: nt.tensor[nt.mutable]):
        nl.store(x, nl.load(x) + 1)
        return x

    assert_near(clean_output(wb.run(kernel, X.copy())), X + 1)
