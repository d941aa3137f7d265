"""Each instruction of the legacy `nisa` against NumPy."""

import numpy as np
import pytest

import workbench as wb
from tests.emulator.frontends.legacy.running import (
    COLUMN,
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

TOP = np.sort(X)[:, :-9:-1]
ROWS, COLUMNS = np.indices(X.shape)
RETURNING = {
    "activation": (
        lambda x, y, c: nisa.activation(np.exp, x, bias=c, scale=0.5),
        np.exp(X * 0.5 + COLUMN),
    ),
    "tensor_tensor": (lambda x, y, c: nisa.tensor_tensor(x, y, np.subtract), X - Y),
    "tensor_scalar": (
        lambda x, y, c: nisa.tensor_scalar(x, np.subtract, c, True, nl.multiply, 3.0),
        (COLUMN - X) * 3,
    ),
    "scalar_tensor_tensor": (
        lambda x, y, c: nisa.scalar_tensor_tensor(
            data=x, op0=np.multiply, operand0=c, op1=np.subtract, operand1=y, reverse1=True
        ),
        Y - X * COLUMN,
    ),
    "tensor_tensor_scan": (
        lambda x, y, c: nisa.tensor_tensor_scan(x, y, c, np.add, np.add),
        np.cumsum(X + Y, 1) + COLUMN,
    ),
    "reciprocal": (lambda x, y, c: nisa.reciprocal(x), 1 / X),
    "dropout": (lambda x, y, c: nisa.dropout(x, 0.0), X),
    "tensor_copy": (lambda x, y, c: nisa.tensor_copy(x, engine=nisa.gpsimd_engine), X),
    "memset": (lambda x, y, c: nisa.memset(x.shape, 2, nl.float32), np.full(X.shape, 2)),
    "iota": (
        lambda x, y, c: nisa.iota(5 * nl.arange(32)[:, None] - nl.arange(2, 18)[None], nl.int32),
        5 * ROWS - COLUMNS - 2,
    ),
    "affine_select": (
        lambda x, y, c: nisa.affine_select(nl.arange(16)[None] < nl.arange(32)[:, None], x, -9.0),
        np.where(COLUMNS < ROWS, X, -9),
    ),
    "tensor_reduce": (
        lambda x, y, c: nisa.tensor_reduce(np.amax, x, 1, negate=True),
        -X.max(1, keepdims=True),
    ),
    "tensor_partition_reduce": (
        lambda x, y, c: nisa.tensor_partition_reduce(np.add, x),
        X.sum(0, keepdims=True),
    ),
    "max8": (lambda x, y, c: nisa.max8(src=x), TOP),
    "nc_transpose": (lambda x, y, c: nisa.nc_transpose(x, engine=nisa.engine.vector), X.T),
    "dma_transpose": (lambda x, y, c: nisa.dma_transpose(x), X.T),
}
ELEMENTWISE = list(RETURNING)[:11]


@pytest.mark.parametrize("name", RETURNING)
def test_an_instruction_returns_its_result(name):
    call, expected = RETURNING[name]
    run = run_on_tiles(call, X, Y, COLUMN)
    assert_near(clean_output(run), expected)
    assert ops_of(run) == [name]


@pytest.mark.parametrize("name", RETURNING)
def test_an_assigned_result_is_still_one_instruction(name):
    call, expected = RETURNING[name]
    rows, columns = expected.shape

    def assign(*tiles):
        wide = nl.full((rows, 8 + columns), -1.0, nl.float32)
        wide[:, 8:] = call(*tiles)
        return wide

    run = run_on_tiles(assign, X, Y, COLUMN)
    assert_near(clean_output(run), np.hstack([np.full((rows, 8), -1), expected]))
    assert ops_of(run) == ["memset", name]


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_a_mask_shrinks_an_instruction(name, monkeypatch):
    call, expected = RETURNING[name]
    unmasked = getattr(nisa, name)

    def masked(*args, **kwargs):
        i_p, i_f = nl.mgrid[0:32, 0:16]
        return unmasked(*args, **kwargs, mask=(i_p < 20) & (i_f <= 9))

    def assign(*tiles):
        result = nl.full(X.shape, -1.0, nl.float32)
        result[...] = call(*tiles)
        return result

    monkeypatch.setattr(nisa, name, masked)
    run = run_on_tiles(assign, X, Y, COLUMN)
    assert_near(clean_output(run), np.where((ROWS < 20) & (COLUMNS <= 9), expected, -1))
    assert run.trace[-2].writes[0].shape == (20, 10)


def test_instructions_that_also_reduce():
    def reduce(x):
        sums, more, peaks = (nl.ndarray((32, 1), nl.float32) for _ in range(3))
        nisa.activation_reduce(nl.square, x, reduce_op=np.sum, reduce_res=sums)
        nisa.activation(
            nl.copy, x, reduce_op=np.add, reduce_cmd=nisa.reduce_cmd.reduce, reduce_res=more
        )
        doubled = nisa.tensor_scalar_reduce(
            data=x, op0=np.multiply, operand0=2.0, reduce_op=np.max, reduce_res=peaks
        )
        return sums, more, peaks, doubled

    expected = (X**2).sum(1), (X**2 + X).sum(1), 2 * X.max(1), 2 * X
    for actual, wanted in zip(computed(reduce, X), expected, strict=True):
        assert_near(actual, wanted.reshape(32, -1))


def test_batch_norm_statistics():
    statistics = computed(lambda x: nisa.bn_aggr(nisa.bn_stats(x)), X)
    assert_near(statistics, np.stack([X.mean(1), X.var(1)], 1))


def test_searching():
    def search(x, top):
        places = nl.ndarray((32, 8), nl.uint32)
        rest = nisa.nc_match_replace8(data=x, vals=top, imm=-5.0, dst_idx=places)
        return nisa.nc_find_index8(data=x, vals=top), places, rest

    found, places, rest = computed(search, X, TOP)
    np.testing.assert_array_equal(found, np.argsort(-X)[:, :8])
    np.testing.assert_array_equal(places, found)
    np.testing.assert_array_equal(rest, np.where(TOP[:, -1:] <= X, -5, X))


def test_selections():
    def select(x, y, flags, low, high):
        chosen, peak = nl.empty_like(x), nl.ndarray((32, 1), nl.float32)
        nisa.select_reduce(
            dst=chosen, predicate=flags, on_true=x, on_false=-1.0, reduce_res=peak,
            reduce_cmd=nisa.reduce_cmd.reset_reduce,
        )  # fmt: skip
        ones = nl.ones(x.shape, x.dtype)
        nisa.tensor_copy_predicated(src=y, dst=ones, predicate=flags, reverse_pred=True)
        window = nisa.range_select(
            on_true_tile=x, comp_op0=np.greater_equal, comp_op1=np.less, bound0=low, bound1=high
        )
        return chosen, peak, ones, window

    flags, low = Y > 0, ROWS[:, :1].astype(np.float32) % 8
    chosen, peak, ones, window = computed(
        select, X, Y, flags.view(np.uint8), low, low + 4, target="trn2"
    )
    assert_near(chosen, np.where(flags, X, -1))
    assert_near(peak, chosen.max(1, keepdims=True))
    assert_near(ones, np.where(flags, 1, Y))
    assert_near(window, np.where((low <= COLUMNS) & (low + 4 > COLUMNS), X, nisa.fp32.min))


def test_gathers_and_shuffles():
    def move(x, index, ids):
        shuffled = nl.empty_like(x)
        nisa.nc_stream_shuffle(x, shuffled, [31 - i for i in range(32)])
        return shuffled, nisa.local_gather(x, index), nisa.sequence_bounds(segment_ids=ids)

    index = np.tile(15 - np.arange(16, dtype=np.uint16), 2)[:, None]
    shuffled, gathered, bounds = computed(move, X, index, np.array([[1, 1, 2, 0]], np.int32))
    np.testing.assert_array_equal(shuffled, X[::-1])
    np.testing.assert_array_equal(gathered, X[:, None, ::-1])
    np.testing.assert_array_equal(bounds, [[[0, 0, 2, 4], [2, 2, 3, -1]]])


def test_copies_at_a_run_time_offset():
    def copy(x, at):
        i_p, i_f = nl.mgrid[0:32, 0:4]
        target = nl.zeros_like(x)
        window = nisa.tensor_copy_dynamic_src(x[i_p, at[0, 0] + i_f])
        nisa.tensor_copy_dynamic_dst(dst=target[i_p, at[0, 1] + i_f], src=window)
        return target

    expected = np.zeros_like(X)
    expected[:, 9:13] = X[:, 2:6]
    assert_near(computed(copy, X, np.array([[2, 9]], np.int32)), expected)


def test_dma_copy_adds_and_skips():
    def kernel(x, rows):
        out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
        nisa.dma_copy(dst=out, src=x, dge_mode=nisa.dge_mode.swdge)
        tile = nl.zeros((4, 16), x.dtype)
        nisa.dma_copy(
            dst=tile, src=x[nl.load(rows), nl.arange(16)[None]], oob_mode=nisa.oob_mode.skip
        )
        nisa.dma_copy(dst=out[:4], src=tile, dst_rmw_op=np.add)
        return out

    expected = X.copy()
    expected[[0, 1, 3]] += X[[7, 30, 2]]
    assert_near(clean_output(wb.run(kernel, X, np.array([7, 30, 99, 2], np.int32))), expected)


def test_load_and_store_skip_rows_by_their_mode():
    def kernel(x, rows):
        out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
        nl.store(out, 0.0)
        at, i_f = nl.load(rows), nl.arange(16)[None]
        tile = nl.full((4, 16), 5.0, x.dtype)
        tile[...] = nl.load(x[at, i_f], mode=nisa.oob_mode.skip)
        nl.store(out[at, i_f], tile, mode=nisa.oob_mode.skip)
        return out, stored(tile)

    scattered, gathered = clean_output(wb.run(kernel, X, np.array([7, 30, 99, 2], np.int32)))
    assert_near(gathered, np.stack([X[7], X[30], np.full(16, 5.0), X[2]]))
    assert_near(scattered, X * np.isin(np.arange(32), [7, 30, 2])[:, None])


@pytest.mark.parametrize(
    ("keyword", "said"), [("maks", "did you mean 'mask'"), ("dst", "Assign the result")]
)
def test_a_keyword_that_is_ignored_is_reported_unless_it_is_a_hint(keyword, said):
    (finding,) = run_on_tiles(lambda x: nisa.tensor_copy(x, **{keyword: None}), X).findings
    assert (finding.code, finding.severity) == ("unverified-semantics", "warning")
    assert f"tensor_copy has no parameter {keyword!r}" in finding.message
    assert said in finding.message
    assert_near(computed(lambda x: nisa.tensor_copy(x, name="copy"), X), X)


def test_matmul_modes():
    def multiply(x, y):
        return nisa.nc_matmul(x, y, tile_position=(0, 0), tile_size=(64, 64))

    assert_near(computed(multiply, X, Y), X.T @ Y)
    assert_near(computed(nisa.nc_matmul, X, Y.reshape(32, 4, 4)), (X.T @ Y).reshape(16, 4, 4))
    x, y = (np.round(v).reshape(16, 2, 16).astype(nl.float8_e4m3) for v in (X, Y))
    doubled = computed(
        lambda a, b: nisa.nc_matmul(a, b, perf_mode="double_row_gen3"), x, y, target="trn2"
    )
    assert_near(doubled, np.round(X).T @ np.round(Y))


@pytest.mark.parametrize("on_operands", [True, False])
def test_a_matmuls_masks(on_operands):
    def multiply(x, y):
        i_k, i_m, i_n = nl.arange(32)[:, None], nl.arange(16)[None], nl.arange(12)[None]
        total = nl.zeros((16, 12), nl.float32, buffer=nl.psum)
        if on_operands:
            total += nl.matmul(x[i_m < 5][i_k < 20], y[i_n >= 4], transpose_x=True)
        else:
            total += nisa.nc_matmul(x, y, mask=(i_k < 20) & (i_m < 5) & (i_n >= 4))
        return total

    expected = np.zeros((16, 12))
    expected[:5, 4:] = X[:20, :5].T @ Y[:20, 4:12]
    assert_near(computed(multiply, X, Y[:, :12]), expected)


def test_the_compiler_moves_operands_to_where_an_instruction_needs_them():
    def chain(x, y):
        product = nisa.nc_matmul(nisa.nc_transpose(x), nisa.nc_transpose(y, dtype=nl.float16))
        return nisa.affine_select(
            nl.arange(32)[None] != 3, product + nl.matmul(x, nl.transpose(x)), 0
        )

    expected = X @ Y.astype(np.float16).T + X @ X.T
    assert_near(computed(chain, X, Y), np.where(np.arange(32) != 3, expected, 0))


def test_the_target_and_what_only_a_device_can_run():
    def kernel(x):
        assert nisa.get_nc_version() == nisa.nc_version.gen3
        nisa.builtin_custom_op("topk", "lib.so", 1, 1, [x], [x])
        return stored(nl.load(x))

    with pytest.raises(wb.KernelError, match=r"not-emulated.*'topk'"):
        wb.run(kernel, X, target="trn2")
