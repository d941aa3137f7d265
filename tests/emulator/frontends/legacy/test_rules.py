"""Each legacy rule, on a kernel that breaks it if `bad`, and is otherwise its clean twin."""

import numpy as np
import pytest

import workbench as wb
from tests.emulator.frontends.legacy.running import X
from workbench.core.rules import RULES

import neuronxcc.nki.compiler as ncc
import neuronxcc.nki.isa as nisa
import neuronxcc.nki.language as nl
import neuronxcc.nki.typing as nt
from neuronxcc import nki

CASES = []


def breaks(rule, severity="error"):
    """The function gets a tile of `X`, `X` in HBM, an output of that shape, and `bad`."""

    def register(body):
        @nki.jit
        def kernel(x, bad):
            out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
            tile = nl.load(x)
            nl.store(out, tile)
            body(tile, x, out, bad)
            return out

        CASES.append(pytest.param(kernel, rule, severity, id=body.__name__))

    return register


def whole_kernel(rule, severity="error", grid=None):
    def register(kernel):
        launched = nki.jit(kernel)[grid] if grid else kernel
        CASES.append(pytest.param(launched, rule, severity, id=kernel.__name__))

    return register


def indices():
    return nl.arange(32)[:, None], nl.arange(16)[None, :]


def output(x):
    return nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)


def at(byte):
    return ncc.sbuf.mod_alloc(base_addr=byte)


@breaks(RULES["legacy-one-dimensional-index"])
def flat_index(tile, x, out, bad):
    nl.exp(tile[nl.arange(32) if bad else indices()[0], 0])


@breaks(RULES["legacy-mixed-indexing"])
def mixed_indexing(tile, x, out, bad):
    i_p, i_f = indices()
    nl.exp(tile[i_p, slice(None) if bad else i_f])


@breaks(RULES["legacy-assigned-index"])
def assigned_index(tile, x, out, bad):
    index = indices()[1]
    (index if bad else nisa.iota(index, nl.int32))[0, 5] = 9


@breaks(RULES["legacy-out-of-bounds"])
def overhang(tile, x, out, bad):
    i_p, i_f = indices()
    nl.load(x[i_p, i_f + 4], mask=i_f < 12 + bad)


@breaks(RULES["legacy-not-a-tile"])
def blocks_as_an_operand(tile, x, out, bad):
    blocks = nl.zeros((4, nl.par_dim(8), 8), nl.float32)
    nl.add(blocks if bad else blocks[1], 32)


@breaks(RULES["legacy-not-a-tile"])
def partitions_along_a_free_axis(tile, x, out, bad):
    i_p, i_f = nl.mgrid[0:16, 0:16]
    nl.exp(tile[i_f, i_p] if bad else tile[i_p, i_f])


@breaks(RULES["legacy-indirect-free-dimension"])
def gather_along_columns(tile, x, out, bad):
    i_p, i_f = nl.arange(4)[:, None], nl.arange(4)[None, :]
    nl.load(x[i_p, nisa.iota(i_f, nl.int32)] if bad else x[nisa.iota(i_p, nl.int32), i_f])


@breaks(RULES["legacy-indirect-operand"])
def assigned_gather(tile, x, out, bad):
    view = tile[indices()[0], nisa.iota(3, nl.int32)]
    nl.ndarray((32, 1), x.dtype)[...] = view if bad else nisa.tensor_copy_dynamic_src(view)


@breaks(RULES["legacy-not-affine"])
def either_mask(tile, x, out, bad):
    i_p, i_f = indices()
    nl.exp(tile, mask=(i_p < 4) | (i_f < 4) if bad else (i_p < 4) & (i_f < 4))


@breaks(RULES["legacy-not-affine"])
def index_modulo(tile, x, out, bad):
    nl.exp(tile, mask=indices()[1] % (4 if bad else 16) < 2)


@breaks(RULES["legacy-run-time-mask"])
def mask_of_values(tile, x, out, bad):
    nl.exp(tile, mask=(tile if bad else indices()[1]) > 0)


@breaks(RULES["legacy-masked-statistics"], "warning")
def masked_statistics(tile, x, out, bad):
    nisa.bn_stats(tile, mask=indices()[bad] < 8)


@breaks(RULES["legacy-masks-joined-by-and"], "warning")
def masks_and(tile, x, out, bad):
    i_p, i_f = indices()
    nl.exp(tile, mask=(i_p < 4 and i_f < 4) if bad else (i_p < 4) & (i_f < 4))


@breaks(RULES["legacy-branch-on-index"])
def branch_on_index(tile, x, out, bad):
    if (indices()[1] if bad else 3) > 2:
        nl.exp(tile)


@breaks(RULES["legacy-branch-on-tensor"])
def branch_on_tensor(tile, x, out, bad):
    if tile if bad else tile is not None:
        nl.exp(tile)


@breaks(RULES["legacy-wrong-memory"])
def load_of_a_tile(tile, x, out, bad):
    nl.load(tile if bad else x)


@breaks(RULES["legacy-partition-broadcast"])
def operator_across_partitions(tile, x, out, bad):
    _ = tile + tile[0] if bad else nl.add(tile, tile[0])


@breaks(RULES["legacy-partition-broadcast"])
def instruction_across_partitions(tile, x, out, bad):
    nisa.tensor_tensor(tile, tile[0] if bad else tile[0].broadcast_to(tile.shape), np.add)


@breaks(RULES["legacy-smaller-destination"])
def narrow_destination(tile, x, out, bad):
    nl.ndarray((32, 1 if bad else 16), x.dtype)[...] = tile


@breaks(RULES["legacy-too-many-dimensions"])
def deep_transpose(tile, x, out, bad):
    nl.transpose(tile.reshape((32, 4, 4)) if bad else tile)


@breaks(RULES["legacy-activation-operand"])
def narrow_scale(tile, x, out, bad):
    nisa.activation(nl.exp, tile, scale=nl.ones((32, 1), nl.float16 if bad else nl.float32))


@breaks(RULES["legacy-filled-hbm"])
def filled_hbm(tile, x, out, bad):
    (nl.zeros if bad else nl.ndarray)(x.shape, x.dtype, buffer=nl.hbm)


@breaks(RULES["legacy-same-destination"])
def same_destination(tile, x, out, bad):
    for i in (nl.affine_range if bad else nl.sequential_range)(4):
        tile[:, 0] = i


@breaks(RULES["legacy-carried-dependency"], "warning")
def carried_dependency(tile, x, out, bad):
    for i in nl.affine_range(1, 4):
        tile[:, i] = tile[:, i - 1 if bad else 0] + 1


@breaks(RULES["legacy-same-destination"])
def only_a_reduction_may_share_its_destination(tile, x, out, bad):
    peak, total = nl.zeros((32, 1), x.dtype), nl.zeros((32, 1), x.dtype)
    for i in nl.affine_range(4):
        total -= tile[:, i]
        peak[...] = (nl.greater if bad else nl.maximum)(peak, tile[:, i])


@breaks(RULES["legacy-nested-grid"])
def nested_grid(tile, x, out, bad):
    inner = nki.trace(lambda: nl.exp(tile))
    (inner[2, 2] if bad else inner)()


@breaks(RULES["legacy-immutable-argument"])
def plain_argument_written(tile, x, out, bad):
    nl.store(x if bad else out, tile)


@breaks(RULES["legacy-tensor-out-of-scope"])
def rebound_in_a_loop(tile, x, out, bad):
    for _ in nl.sequential_range(2):
        if bad:
            tile = tile + 1
        else:
            tile[...] = tile + 1
    nl.store(out, tile)


@breaks(RULES["legacy-tensor-out-of-scope"])
def made_in_a_branch_on_a_counter(tile, x, out, bad):
    for i in range(2):
        early = i < 1
        if bad:
            if early:  # noqa: SIM108
                result = nl.exp(tile)
            else:
                result = nl.tanh(tile)
        else:
            result = nl.exp(tile)
        nl.store(out, result)


@breaks(RULES["legacy-tensor-out-of-scope"])
def only_static_range_unrolls(tile, x, out, bad):
    tiles = []
    for _ in nl.static_range(2):
        tiles.append(nl.exp(tile))
    for _ in range(bad):
        tiles.append(nl.exp(tile))
    nl.store(out, tiles[-1])


@breaks(RULES["legacy-mask-on-curved-counter"])
def counter_modulo(tile, x, out, bad):
    for i in nl.affine_range(4):
        if bad:
            nl.exp(tile, mask=i % 2 < 1)
        nl.exp(tile, mask=2 * i + 1 < 5)


@breaks(RULES["legacy-annotated-shape"])
def wrong_annotation(tile, x, out, bad):
    annotated: nt.tensor[32, 16] = nl.zeros((32, 8 if bad else 16), x.dtype)
    nl.exp(annotated)


@whole_kernel(RULES["legacy-nested-shared-hbm"])
def shared_hbm_in_a_helper(x, bad):
    out = output(x) if bad else nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
    nisa.dma_copy(dst=out, src=x)
    return out


@whole_kernel(RULES["legacy-nested-shared-hbm"])
def shared_hbm_in_a_loop(x, bad):
    for _ in range(2):
        nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm if bad else nl.private_hbm)
    nl.store(x, 0)


@whole_kernel(RULES["legacy-same-destination"], grid=2)
def points_write_one_place(x, bad):
    nl.store(x[0 if bad else nl.program_id(0)], 0)


@whole_kernel(RULES["legacy-mutable-not-returned"])
def mutable_kept_back(x: nt.mutable_tensor, bad):
    nl.store(x, 0)
    return None if bad else x


@whole_kernel(RULES["legacy-no-output"])
def loop_never_entered(x, bad):
    for _ in nl.affine_range(32 // (32 + bad)):
        nl.store(x, 0)


@whole_kernel(RULES["legacy-output-on-chip"], "warning")
def tile_returned(x, bad):
    return nl.load(x) if bad else x


def placing(rule):
    """The function gets a placed tile of `X`, a placed column of zeros, and `bad`."""

    def register(body):
        def kernel(x, bad):
            tile = nl.ndarray(x.shape, x.dtype, buffer=at(0))
            zeros = nl.ndarray((32, 1), x.dtype, buffer=at(64))
            tile[...], zeros[...] = nl.load(x), 0
            body(tile, zeros, bad)
            nl.store(x, tile)

        CASES.append(pytest.param(kernel, rule, "error", id=body.__name__))

    return register


@placing(RULES["legacy-mixed-allocation"])
def one_tensor_unplaced(tile, zeros, bad):
    nl.ndarray((32, 1), tile.dtype, buffer=nl.sbuf if bad else at(128))


@placing(RULES["legacy-filled-allocation"])
def placed_zeros(tile, zeros, bad):
    (nl.zeros if bad else nl.ndarray)((32, 1), tile.dtype, buffer=at(128))


@placing(RULES["legacy-allocated-scratch"])
def placed_with_scratch(tile, zeros, bad):
    nl.ndarray((32, 1), tile.dtype, buffer=nl.hbm if bad else at(128))


@placing(RULES["legacy-allocated-without-bias"])
def placed_without_bias(tile, zeros, bad):
    tile[...] = nl.exp(tile) if bad else nisa.activation(nl.exp, tile, bias=zeros)


@placing(RULES["legacy-allocated-transpose"])
def placed_transpose(tile, zeros, bad):
    engine = nisa.tensor_engine if bad else nisa.vector_engine
    tile[:16] = nisa.nc_transpose(tile[:16], engine=engine)


def findings_of(kernel, bad):
    try:
        return wb.run(kernel, X.copy(), bad).findings
    except wb.KernelError as error:
        return error.findings


@pytest.mark.parametrize(("kernel", "rule", "severity"), CASES)
def test_a_rule_fires_and_its_twin_is_clean(kernel, rule, severity):
    (finding,) = findings_of(kernel, True)
    assert (finding.code, finding.severity, finding.file) == (rule.code, severity, __file__)
    assert finding.message.endswith(rule.cure)
    assert not findings_of(kernel, False)


TESTED_ELSEWHERE = {
    "legacy-copy-follows-source", "legacy-min-of-counter", "legacy-ignored-keyword",
    "legacy-inverted-bool", "legacy-list-at-counter", "legacy-size-from-counter",
}  # fmt: skip


def test_every_rule_has_a_case():
    legacy = {name for name in RULES if name.startswith("legacy-")}
    assert legacy - TESTED_ELSEWHERE == {case.values[1].name for case in CASES}


def test_rules_of_later_versions_do_not_fire():
    def kernel(x):
        out = nl.ndarray(x.shape, x.dtype, buffer=nl.hbm)
        tile, column = nl.load(x), nl.ones((32, 1), nl.bfloat16)
        for row in [row for row in (1, 2)]:  # noqa: C416
            tile[row, 0] = 0
        nl.store(out, nisa.tensor_scalar(tile, np.divide, column) % 3.0)
        return out

    assert not wb.run(kernel, X).findings
