"""What NKI 0.8 adds, changes and deprecates, and what becomes of a release after it."""

import inspect
import warnings

import numpy as np
import pytest

import workbench as wb
from tests.emulator.frontends.nki.launching import clean, counting, fatal, on_hbm, on_tiles, output
from workbench.core.rules import RULES

import nki
import nki.collectives as ncc
import nki.isa as nisa
import nki.language as nl
from nki.compiler import (
    AddressRotation,
    Allocation,
    AllocationMode,
    CompileConfig,
    OptLevel,
    SchedulingHeuristic,
    SpecializationConfig,
)

X = counting(16, 12)
WORDS = np.random.default_rng(0).integers(0, 2**32, (2, 16, 4), np.uint32)
TWO_CORES = {"target": "trn3", "lnc": 2}
GPSIMD = nisa.engine.gpsimd


def rules(run):
    return [finding.rule for finding in run.findings]


def into(instruction, shape=None):
    def body(*tiles):
        dst = nl.ndarray(shape or tiles[0].shape, tiles[0].dtype)
        instruction(dst, *tiles)
        return dst

    return body


def doubled(x):
    return output(nl.multiply(nl.load(x), 2.0))


def test_a_kernel_sees_the_version_that_it_runs_under():
    seen = []
    for version in (None, "0.5", "0.10"):
        wb.run(lambda: seen.append(nki.__version__), nki_version=version)
    assert seen == ["0.8.0+emulator", "0.5.0+emulator", "0.10.0+emulator"]


def test_execute_takes_a_kernel_or_a_plain_function():
    assert (nki.execute(doubled, X) == 2 * X).all()
    assert (nki.execute(nki.jit(doubled), x=X) == 2 * X).all()


def test_the_standalone_launchers_need_0_8(monkeypatch):
    monkeypatch.setenv("WORKBENCH_NKI_VERSION", "0.7")
    with pytest.warns(wb.FindingWarning, match=r"nki.execute needs NKI 0\.8") as caught:
        assert (nki.execute(doubled, X) == 2 * X).all()
    assert caught[0].filename == __file__
    with pytest.warns(wb.FindingWarning, match=r"several ranks needs NKI 0\.8"):
        nki.multi_rank_simulate(doubled, world_size=1, per_rank_inputs=[((X,), {})])


def test_the_error_of_several_ranks_holds_each_failure():
    failures = {1: ValueError()}
    assert nki.MultiRankExecutionError(failures).rank_failures == failures


def summed(x, group):
    mine = nl.ndarray(x.shape, x.dtype, nl.private_hbm)
    total = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
    nisa.dma_copy(mine, x)
    ncc.all_reduce([mine], [total], group, nl.add)
    return total


@pytest.mark.parametrize("launch", [nki.multi_rank_simulate, nki.multi_rank_execute])
def test_several_ranks(launch, monkeypatch):
    monkeypatch.setenv("NEURON_PLATFORM_TARGET_OVERRIDE", "trn2")
    group = {"group": ncc.ReplicaGroup([[0, 1]])}
    inputs = [((X,), group), ((X + 1,), {"group": ncc.ReplicaGroup([[0, 1]])})]
    for given in (inputs, dict(enumerate(inputs))):
        results = launch(summed, world_size=2, per_rank_inputs=given)
        assert type(results) is list and np.array_equal(results, [2 * X + 1] * 2)
    for second in [((X[:4],), group), ((X.astype("f2"),), group), ((X,), {"group": None})]:
        with pytest.raises(ValueError, match="ranks 0 and 1 must agree"):
            launch(summed, world_size=2, per_rank_inputs=[inputs[0], second])
    with pytest.raises(ValueError, match="each of 3 ranks"):
        launch(summed, world_size=3, per_rank_inputs=inputs)


def test_0_8_ends_the_rules_that_its_examples_break():
    ranks = wb.PerRank([X, X]), ncc.ReplicaGroup([[0, 1]])
    assert len(wb.run(summed, *ranks, target="trn2", nki_version="0.7").findings) == 3
    clean(wb.run(summed, *ranks, target="trn2"))
    assert (clean(on_tiles(nl.matmul, X, X.T.copy())) == X @ X.T).all()
    assert rules(on_tiles(nl.matmul, X, X.T.copy(), nki_version="0.7"))


@pytest.mark.parametrize("space", [nl.sbuf, nl.private_hbm])
def test_the_cores_exchange_through_nki_lnc(space):
    def kernel(x):
        me, out = nl.program_id(0), nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
        theirs = nl.ndarray(x.shape[1:], x.dtype)
        nki.lnc.sendrecv(nl.load(x[me]), theirs, 1 - me, 1 - me, priority=0)
        own, most = (nl.ndarray(x.shape[1:], x.dtype, space) for _ in range(2))
        nisa.dma_copy(own, theirs)
        nki.lnc.sendrecv_compute(own, most, 1 - me, 1 - me, nl.maximum)
        nisa.dma_copy(out[me], most if me else theirs)
        nki.lnc.core_barrier(out, (0, 1))
        return out

    pair = np.stack([X, X[::-1]])
    assert np.array_equal(clean(wb.run(kernel, pair, **TWO_CORES)), [pair[1], pair.max(0)])
    assert "later-nki" in rules(wb.run(kernel, pair, nki_version="0.7", **TWO_CORES))
    assert rules(wb.run(kernel, pair, target="trn2", lnc=2)) == ["later-chip"]


def test_what_nki_lnc_refuses():
    def swap(tile, **options):
        other = (nl.program_id(0) + 1) % nl.num_programs()
        nki.lnc.sendrecv(tile, tile, other, other, **options)

    def run(use, **options):
        return rules(wb.run(lambda x: use(nl.load(x)), X, **options))

    gpsimd = {"dma_engine": nisa.dma_engine.gpsimd_dma, "priority": 1}
    assert run(lambda tile: swap(tile, **gpsimd), **TWO_CORES) == ["unsuitable-operand"]
    assert run(swap) == ["two-core-instruction-at-lnc-1"]
    clean(wb.run(lambda x: nki.lnc.core_barrier(x, (0, 1)) and None, X, target="trn2"))


def swapping(use):
    return lambda tile: use(tile, tile, 1 - nl.program_id(0), 1 - nl.program_id(0))


DEPRECATED = {
    "nisa.sendrecv": swapping(lambda *given: nisa.sendrecv(*given, pipe_id=0)),
    "nisa.sendrecv_compute": swapping(lambda *given: nisa.sendrecv_compute(*given, nl.maximum)),
    "nisa.core_barrier": lambda t: nisa.core_barrier(
        nl.ndarray((1,), t.dtype, nl.shared_hbm), (0, 1)
    ),
    "nisa.register_alloc": lambda t: nisa.register_alloc(1),
    "nisa.register_move": lambda t: nisa.register_move(nisa.VirtualRegister(), 1),
    "nisa.register_load": lambda t: nisa.register_load(nisa.VirtualRegister(), t[:1, :1]),
    "nisa.register_store": lambda t: nisa.register_store(t[:1, :1], nisa.VirtualRegister(1)),
    "tensor_tensor on gpsimd": lambda t: nisa.tensor_tensor(t, t, t, nl.bitwise_or, GPSIMD),
    "tensor_scalar on gpsimd": lambda t: nisa.tensor_scalar(t, t, nl.bitwise_or, 1, engine=GPSIMD),
}


@pytest.mark.parametrize("what", DEPRECATED)
def test_what_is_deprecated_warns_once_and_is_no_finding(what):
    def kernel():
        DEPRECATED[what](nl.zeros((16, 4), nl.int32))

    with pytest.warns(DeprecationWarning, match=f"{what} is deprecated from NKI 0.8") as caught:
        run = wb.run(kernel, **TWO_CORES)
    assert len(caught) == 1 and caught[0].filename == __file__
    assert set(rules(run)) <= {"redundant-cores"}
    assert "gpsimd" not in [i.engine for i in run.trace if i.op.startswith("tensor_")]
    with warnings.catch_warnings(action="error"):
        wb.run(kernel, nki_version="0.7", **TWO_CORES)


def counted_loop(x):
    tile = nl.load(x)
    for _ in nl.dynamic_range(2):
        nisa.tensor_scalar(tile, tile, nl.add, 1.0)
    return output(tile)


def test_the_parser_and_its_loops_go_in_three_steps(monkeypatch):
    def run(version):
        return wb.run(counted_loop, X, target="trn2", nki_version=version)

    with warnings.catch_warnings(action="error"):
        assert (clean(run("0.5")) == X + 2).all()
    assert rules(run("0.7")) == ["parser-only-loop"]
    monkeypatch.setenv("NKI_COMPILER_FRONTEND", "custom")
    for version in ("0.6", "0.7"):
        with pytest.warns(DeprecationWarning, match=r"dynamic_range is deprecated from NKI 0\.6"):
            clean(run(version))
    assert rules(run("0.8")) == ["parser-only-loop"]


def test_the_parser_has_no_scalars(monkeypatch):
    def kernel(x):
        tile = nl.load(x)
        nisa.scalar_load(tile)
        return output(tile)

    monkeypatch.setenv("NKI_COMPILER_FRONTEND", "custom")
    assert rules(wb.run(kernel, np.int32([[1]]), nki_version="0.7")) == ["misused-scalar"]
    clean(wb.run(kernel, np.int32([[1]])))


def test_a_known_issue_of_gathers_carries_forward():
    def gathered(x, at):
        return nl.load(x.reinterpret_cast(nl.int32).vector_select(0, nl.load(at)))

    run = on_hbm(gathered, X, np.int32([[3], [1]]))
    assert (run.output == X.view(np.int32)[[3, 1]]).all()
    (finding,) = run.findings
    assert finding.severity == "warning" and "reported for NKI 0.7" in finding.message


def test_uint64_is_only_a_name():
    with pytest.raises(TypeError, match="use uint32"):
        wb.run(lambda: nl.ndarray((1, 1), nl.uint64))


def test_local_gather_wants_its_count():
    def gather(dst, tile):
        nisa.local_gather(dst, tile, nl.zeros((16, 1), nl.uint16))

    with pytest.warns(DeprecationWarning, match="num_valid_indices"):
        assert rules(on_tiles(into(gather, (16, 16)), X)) == ["undocumented-result"]
    clean(on_tiles(into(gather, (16, 16)), X, nki_version="0.7"))


def two_bit_operators(dst, a, b):
    nisa.scalar_tensor_tensor(dst, a, nl.right_shift, 7, nl.bitwise_xor, b)


def reduce_on_gpsimd(dst, tile):
    nisa.tensor_reduce(dst, nl.add, tile, 1, engine=GPSIMD)


def prefetched(x):
    return nisa.dma_copy(tile := nl.ndarray(x.shape, x.dtype, prefetch=True), x) and tile


NEW = {
    "bits": (into(two_bit_operators), WORDS, WORDS[0] >> 7 ^ WORDS[1]),
    "reduce": (into(reduce_on_gpsimd, (16, 1)), [X], X.sum(1, keepdims=True)),
    "engines": (into(lambda dst, x: nisa.dma_copy(dst, x, dma_engines=2)), [X], X),
    "prefetch": (prefetched, [X], X),
    "activation": (into(lambda dst, x: nisa.activation(dst, nl.copy, x, engine=GPSIMD)), [X], X),
}


@pytest.mark.parametrize("name", NEW)
def test_a_new_argument_needs_0_8(name):
    body, arrays, want = NEW[name]
    assert (clean(on_tiles(body, *arrays, target="trn2")) == want).all()
    earlier = rules(on_tiles(body, *arrays, target="trn2", nki_version="0.7"))
    assert earlier == ["later-chip" if name == "activation" else "later-nki"]


def test_what_the_new_arguments_refuse():
    def mixed(dst, a, b):
        nisa.scalar_tensor_tensor(dst, a, nl.right_shift, 7, nl.add, b)

    assert "both bitvec or both arithmetic" in fatal(on_tiles, into(mixed), *WORDS).message
    for place in ({"buffer": nl.psum}, {"address": (0, 0)}):
        run = wb.run(lambda p=place: nl.ndarray((1, 1), nl.float32, prefetch=True, **p) is None)
        assert rules(run) == ["unsuitable-operand"]
    engines = into(lambda dst, x: nisa.dma_copy(dst, x, dma_engines="all"))
    assert "dma_engines must be an integer" in fatal(on_tiles, engines, X).message
    in_psum = into(lambda dst, x: reduce_on_gpsimd(dst, nl.transpose(x)), (12, 1))
    assert rules(on_tiles(in_psum, X)) == ["unsuitable-engine"]


def test_scalar_tensor_tensor_sums_its_result():
    def fused(sums, x):
        for command in (nisa.reduce_cmd.reset_reduce, nisa.reduce_cmd.reduce):
            nisa.scalar_tensor_tensor(
                nl.empty_like(x), x, nl.multiply, 2.0, nl.add, x,
                reduce_cmd=command, reduce_op=nl.add, reduce_res=sums,
            )  # fmt: skip

    body = into(fused, (16, 1))
    assert (clean(on_tiles(body, X, nki_version="0.7")) == 6 * X.sum(1, keepdims=True)).all()
    assert set(rules(on_tiles(body, X, nki_version="0.6"))) == {"later-nki"}


def test_a_predicated_constant_keeps_its_low_bits():
    def fill(dst, mask):
        nisa.memset(dst, 0)
        nisa.tensor_copy_predicated(dst, 0x1FE, mask)

    assert (clean(on_tiles(into(fill), np.ones((2, 2), np.uint8))) == 0xFE).all()


def test_parameters_come_in_the_documented_order():
    for function, before in [
        (nisa.activation, "engine"),
        (nisa.activate2, "engine"),
        (nisa.topk, "sorted"),
    ]:
        assert list(inspect.signature(function).parameters)[-2:] == [before, "name"]


def test_a_range_is_a_subscript():
    rows, columns = nl.affine_range(2, 9), nl.affine_range(0, 12, 3)
    assert (clean(on_hbm(lambda x: x[rows, columns], X, nki_version="0.4")) == X[2:9, ::3]).all()


@pytest.mark.parametrize(("extent", "shards"), [(10, 3), (4, 4), (7, 1)])
def test_shards(extent, shards):
    whole = np.arange(extent)
    for shard, want in enumerate(np.array_split(whole, shards)):
        ids = {"shard_id": shard, "num_shards": shards}
        assert np.array_equal(whole[nl.contiguous_indices(extent, **ids)], want)
        assert nl.interleaved_indices(extent, **ids) == slice(shard, extent, shards)


@pytest.mark.parametrize("function", [nl.contiguous_indices, nl.interleaved_indices])
def test_shards_want_exact_integers(function):
    with pytest.raises(TypeError):
        function(4, shard_id=True, num_shards=2)
    with pytest.raises(ValueError, match="num_shards <= extent"):
        function(1, shard_id=0, num_shards=2)


def copied(grid):
    """The selection through SBUF, into the same place of a zeroed tensor."""

    def kernel(x, out, at):
        index = nl.load(at)
        source, target = (grid(t, index) for t in (x, out))
        held = nl.empty_like(source, buffer=nl.sbuf)
        nisa.dma_copy(held.data, source.data)
        nisa.dma_copy(target.data, held.data)
        return out

    return kernel


def by_tiles(tensor):
    return nl.tiles(tensor, tile_shape=(4, 2))


@pytest.mark.parametrize(
    ("grid", "index", "rows", "columns"),
    [
        (lambda t, _: by_tiles(t)[::2, 1::2], [0], np.r_[0:4, 8:12], np.r_[2:4, 6:8, 10:12]),
        (lambda t, _: by_tiles(t)[1::2][1, ::2][1:], [0], np.r_[12:16], np.r_[4:6, 8:10]),
        (
            lambda t, _: nl.blocks(by_tiles(t), block_shape=(1, 2))[0, ::2],
            [0],
            np.r_[:4],
            np.r_[:4, 8:12],
        ),
        (lambda t, i: by_tiles(t)[i, 1], [2], np.r_[8:12], np.r_[2:4]),
        (lambda t, i: by_tiles(t)[:, 1::2][:, nisa.scalar_load(i)], [1], np.r_[:16], np.r_[6:8]),
        (lambda t, i: by_tiles(t)[i, 1:3], [9, 0, 5], [9, 0, 5], np.r_[2:6]),
    ],
)
def test_a_grid_takes_steps_and_run_time_indices(grid, index, rows, columns):
    want, where = np.zeros_like(X), np.ix_(rows, columns)
    want[where] = X[where]
    at = np.array(index, np.int32)[:, None]
    assert (clean(wb.run(copied(grid), X, np.zeros_like(X), at, target="trn2")) == want).all()


def test_a_run_time_index_stays_within_its_grid():
    kernel = copied(lambda t, i: by_tiles(t)[0, i])
    assert fatal(wb.run, kernel, X, X.copy(), np.int32([[6]])).code == "out-of-bounds"


@pytest.mark.parametrize(
    ("view", "dim"),
    [(lambda t: nl.tiles(t, tile_shape=(8, 5)), 1), (lambda t: t.reshape((4, 4, 12)), 0)],
)
@pytest.mark.parametrize("address", [None, (0, 64)])
def test_a_stream_takes_its_slots_in_turn(view, dim, address):
    def kernel(x):
        out = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
        slots = nl.alloc_stream_buffers(view(x), buffer=nl.sbuf, dim=dim, address=address)
        steps = [(slice(None),) * dim + (k,) for k in range(view(x).shape[dim])]
        for k, step in enumerate([*steps, None]):  # each load comes before the last step's store
            if step:
                nisa.dma_copy(slots[k].data, view(x)[step].data)
            if k:
                nisa.dma_copy(view(out)[steps[k - 1]].data, slots[k - 1].data)
        for bad, error in [
            (-1, IndexError),
            (len(steps), IndexError),
            (nisa.NkiScalar(0), TypeError),
        ]:
            with pytest.raises(error):
                slots[bad]
        return out

    run = wb.run(kernel, X)
    assert (clean(run) == X).all() and [b.space for b in run.trace.buffers].count("sbuf") == 2


LINEAR = CompileConfig(allocation=Allocation.LINEAR, prefetch_auto=True)


def test_a_configuration_changes_no_value_and_needs_its_version():
    everything = CompileConfig(
        allocation=Allocation.LINEAR, scheduling=True, opt_level=OptLevel.O2,
        experimental_sbuf_allocation_mode=AllocationMode.RING,
        experimental_scheduling_heuristic=SchedulingHeuristic.CRITICAL_PATH,
    )  # fmt: skip
    assert len(vars(everything)) == 23 and everything.nki_alloc_fallback
    assert CompileConfig().opt_level is OptLevel.O1
    early = CompileConfig(address_rotation=AddressRotation.DISABLE)
    for config, first, before in [(everything, "0.8", "0.7"), (early, "0.7", "0.6")]:
        kernel = nki.jit(compile_config=config)(doubled)[1]
        assert (clean(wb.run(kernel, X, nki_version=first)) == 2 * X).all()
        assert rules(wb.run(kernel, X, nki_version=before)) == ["later-nki"]


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"scheduling": True}, ValueError),
        ({"scheduling": True, "allocation": Allocation.COLORING}, ValueError),
        ({"prefetch_auto": True, "allocation": Allocation.COLORING}, ValueError),
        ({"experimental_scheduling_heuristic": SchedulingHeuristic.TRIVIAL}, ValueError),
        ({"allocation": "linear"}, TypeError),
        ({"shceduling": True}, TypeError),
    ],
)
def test_a_configuration_that_cannot_be(options, error):
    with pytest.raises(error, match=next(iter(options))):
        CompileConfig(**options)


def test_a_nested_kernel_has_the_outer_configuration():
    inner = nki.jit(doubled, compile_config=LINEAR)
    assert (nki.jit(lambda x: inner(x), compile_config=LINEAR)(X) == 2 * X).all()
    with pytest.raises(nisa.NkiValidationError, match="another configuration"):
        wb.run(lambda x: inner(x), X)
    lenient = SpecializationConfig(allow_nested_config_override=True)
    with pytest.warns(UserWarning, match="is ignored"):
        wb.run(nki.jit(lambda x: inner(x), specialization_config=lenient), X)


def test_a_later_release_keeps_every_name_and_every_reported_fault():
    def kernel(x):
        nl.if_else(True, int)
        return nl.zeros(x.shape, x.dtype, nl.shared_hbm)

    outcomes = [
        wb.run(kernel, X, nki_version=version).findings for version in ("0.8", "0.9", "1.0")
    ]
    for (finding,) in outcomes:
        assert (finding.rule, finding.severity) == ("filled-in-hbm", "warning")
        assert "reported for NKI 0.7" in finding.message
    assert [
        f.severity for f in on_tiles(lambda x: nl.divide(x, 2.0), X, nki_version="0.9").findings
    ] == ["error"]
    with pytest.raises(ValueError, match="nki_version"):
        wb.run(kernel, X, nki_version="0.2")


def test_a_float_memset_that_the_library_itself_writes_is_only_a_warning_there():
    rule = RULES["memset-float-into-integers"]
    assert [rule.severity("trn2", version) for version in ("0.3", "0.4")] == ["warning", "error"]
