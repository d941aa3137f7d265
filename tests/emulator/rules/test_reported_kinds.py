"""A report stands for a kind: its fault is found in other forms too, and in every kind of loop."""

import linecache

import numpy as np
import pytest

import workbench as wb
from tests.emulator.rules.reported_kernels import (
    BF16,
    F32,
    I32,
    drained,
    first_column,
    ones,
    psum,
    row_at,
    sbuf,
    stored,
)
from workbench.core.platform.capabilities import CHIPS, NKI_VERSIONS
from workbench.core.rules import MENDED, REPORTED, RULES, WORKS

import nki.isa as nisa
import nki.language as nl

ROWS = np.arange(32 * 2 * 32, dtype=np.float32).reshape(32, 2, 32)
TILE = (32, 32)


def hold(kernel, rule, target, version, aside=""):
    """`kernel(x, bad)` breaks just that rule, at its marked line. Without `bad` it is clean."""
    runs = (wb.run(kernel, ROWS, bad, target=target, nki_version=version) for bad in (True, False))
    bad, good = ([finding for finding in run.findings if finding.rule != aside] for run in runs)
    assert [finding.rule for finding in bad] == [rule]
    assert "# <-" in linecache.getline(bad[0].file, bad[0].line)
    assert good == []


# Each way to repeat a body, which takes an index of 0 or 1.


def scalar(value):
    return nisa.scalar_load(first_column(value))


def counted(body):
    nl.fori_loop(0, 2, body)


def once(body):
    nl.fori_loop(1, 2, body)


def counted_on_the_device(body):
    nl.fori_loop(0, scalar(2), body)


def conditional(body):
    def step(left):
        body(left - 1)
        return left - 1

    nl.while_loop(scalar(2), step)


def nested(body):
    nl.fori_loop(0, 2, lambda i: nl.fori_loop(0, 2, body))


def around_an_unrolled_loop(body):
    nl.fori_loop(0, 2, lambda i: nl.fori_loop(0, 2, body, unroll=True))


def within_an_unrolled_loop(body):
    nl.fori_loop(0, 2, lambda i: nl.fori_loop(0, 2, body), unroll=True)


def around_a_branch(body):
    nl.fori_loop(0, 2, lambda i: nl.if_else(i > 0, lambda: body(i)))


def within_a_branch(body):
    nl.if_else(scalar(1), lambda: nl.fori_loop(0, 2, body))


def unrolled(body):
    nl.fori_loop(0, 2, body, unroll=True)


def branch(body):
    index = scalar(1)
    nl.if_else(index, lambda: body(index))


LOOPS = [
    counted, once, counted_on_the_device, conditional, nested, around_an_unrolled_loop,
    within_an_unrolled_loop, around_a_branch, within_a_branch,
]  # fmt: skip


def some_partitions(x, bad, repeat):
    total = ones(TILE)

    def body(i):
        tile = nl.ndarray((64 if bad else 32, 32), F32)  # <-
        nisa.dma_copy(tile[:32], row_at(x, i))
        nisa.tensor_tensor(total, total, tile[:32], nl.add)

    repeat(body)
    return stored(total)


def every_other_column(x, bad, repeat):
    total = ones(TILE)

    def body(i):
        tile = nl.ndarray((32, 64), F32)  # <-
        for start in range(1 if bad else 2):
            nisa.tensor_copy(tile[:, start::2], total)
        nisa.tensor_tensor(total, total, tile[:, ::2], nl.add)

    repeat(body)
    return stored(total)


def loading_to_an_offset(x, bad, repeat):
    rows = nl.zeros(x.shape, F32)

    def body(i):
        (nisa.dma_copy if bad else nisa.tensor_copy)(row_at(rows, i), nl.load(x[:, 0]))  # <-

    repeat(body)
    return stored(rows)


def transposing_into_outer_psum(x, bad, repeat):
    total, outer = ones(TILE), psum(TILE)

    def body(i):
        turned = outer if bad else psum(TILE)
        nisa.nc_transpose(turned, total)  # <-
        nisa.tensor_copy(total, turned)

    repeat(body)
    return stored(total)


def skipping(x, bad, repeat):
    total = ones(TILE)

    def body(i):
        tile, mode = nl.zeros(TILE, F32), nisa.oob_mode["skip" if bad else "error"]
        nisa.dma_copy(tile, row_at(x, i), oob_mode=mode)  # <-
        nisa.tensor_tensor(total, total, tile, nl.add)

    repeat(body)
    return stored(total)


def reading_scratch(x, bad, repeat):
    total, scratch = ones(TILE), nl.ndarray(x.shape, F32, nl.private_hbm)
    nisa.dma_copy(scratch, x)

    def body(i):
        tile = nl.load(row_at(scratch if bad else x, i))  # <-
        nisa.tensor_tensor(total, total, tile, nl.add)

    repeat(body)
    return stored(total)


IN_LOOPS = [
    (some_partitions, "loop-tile-partly-written", "trn2"),
    (every_other_column, "loop-tile-partly-written", "trn3"),
    (loading_to_an_offset, "dma-to-run-time-offset", "trn2"),
    (transposing_into_outer_psum, "psum-from-outside-loop", "trn2"),
    (skipping, "skip-into-loop-tile", "trn1"),
    (reading_scratch, "indexed-scratch-in-loop", "trn3"),
]


@pytest.mark.parametrize("repeat", LOOPS)
@pytest.mark.parametrize(("kernel", "rule", "target"), IN_LOOPS)
def test_a_fault_of_loops_in_every_kind_of_loop(kernel, rule, target, repeat):
    hold(lambda x, bad: kernel(x, bad, repeat), rule, target, "0.8", aside="nested-device-loop")


@pytest.mark.parametrize("repeat", [unrolled, branch])
@pytest.mark.parametrize(("kernel", "rule", "target"), IN_LOOPS)
def test_it_is_no_fault_where_no_loop_is_left(kernel, rule, target, repeat):
    assert wb.run(lambda x: kernel(x, True, repeat), ROWS, target=target).findings == []


@pytest.mark.parametrize("repeat", [*LOOPS, unrolled, branch])
def test_a_name_in_a_body_is_given_once(repeat):
    def kernel(x, bad):
        total = nl.ndarray(TILE, F32, name="part" if bad else "total")
        nisa.memset(total, 0.0)

        def body(i):
            tile = nl.ndarray(TILE, F32, name="part")  # <-
            nisa.dma_copy(tile, row_at(x, i), name="load")
            nisa.tensor_tensor(total, total, tile, nl.add)

        repeat(body)
        return stored(total)

    hold(kernel, "repeated-tensor-name", "trn2", "0.8")


@pytest.mark.parametrize("repeat", LOOPS)
def test_a_tile_ends_with_any_loop(repeat):
    def kernel(x, bad):
        tiles = [ones(TILE)]
        repeat(lambda i: tiles.append(nl.load(row_at(x, i))))
        return stored(nl.copy(tiles[bad]))  # <-

    hold(kernel, "tensor-outlives-loop", "trn2", "0.8", aside="unwritten-read")


# Each way to read a tile at a run-time offset, with the version whose compiler refused it.


def by_pattern(tensor):
    return row_at(tensor, first_column(1))


def by_register(tensor):
    return row_at(tensor, nisa.register_alloc(1))


def by_selection(tensor):
    return tensor.select(1, first_column(1))


def activating(x, bad, at):
    data = at(nl.load(x)) if bad else nl.load(at(x))
    return stored(nl.tanh(data))  # <-


def reducing(x, bad, at):
    data = at(nl.load(x)) if bad else nl.load(at(x))
    return stored(nl.max(data, 1, keepdims=True))  # <-


def second_operand(x, bad, at):
    data = at(nl.load(x)) if bad else nl.load(at(x))
    return stored(nl.add(ones(TILE), data))  # <-


def moving_factor(x, bad, at):
    data, product = at(nl.load(x)) if bad else nl.load(at(x)), psum(TILE)
    nisa.nc_matmul(product, ones(TILE), data)  # <-
    return drained(product)


def storing(x, bad, at):
    data, out = at(nl.load(x)) if bad else nl.load(at(x)), nl.ndarray(TILE, F32, nl.shared_hbm)
    nl.store(out, data)  # <-
    return out


@pytest.mark.parametrize("at", [by_pattern, by_register, by_selection])
@pytest.mark.parametrize(
    ("kernel", "rule", "target", "version"),
    [
        (activating, "read-at-run-time-offset", "trn2", "0.5"),
        (reducing, "read-at-run-time-offset", "trn2", "0.5"),
        (second_operand, "read-at-run-time-offset", "trn2", "0.5"),
        (second_operand, "compute-at-run-time-offset", "trn1", "0.7"),
        (moving_factor, "matmul-at-run-time-offset", "trn2", "0.7"),
        (storing, "dma-from-run-time-offset", "trn2", "0.5"),
    ],
)
def test_every_run_time_offset_on_chip(kernel, rule, target, version, at, any_python):
    hold(lambda x, bad: kernel(x, bad, at), rule, target, version)


def beside_a_register(x, bad):
    rows, index = nl.load(x), nisa.register_alloc(0 if bad else 1)
    row = rows.ap([[64, 32], [1, 32]], 32 if bad else 0, scalar_offset=index, indirect_dim=1)
    return stored(nl.copy(row))  # <-


# Limits on operands


def upper_indices(x, bad):
    index = nl.zeros((64, 1), I32)[32:] if bad else nl.zeros((32, 1), I32)
    return x.ap([[64, 32], [1, 32]], vector_offset=index)


def gathering_by_upper_indices(x, bad):
    return stored(nl.load(upper_indices(x, bad)))  # <-


def adding_by_upper_indices(x, bad):
    total = ones(TILE)
    nisa.dma_compute(total, [total, upper_indices(x, bad)], nl.add)  # <-
    return stored(total)


def deep_scan(x, bad):
    data = ones((32, 4, 4, 4))[:, :2, :2, : 2 if bad else 4]
    nisa.tensor_tensor_scan(scan := sbuf(data.shape), data, data, 0.0, nl.add, nl.add)  # <-
    return stored(scan)


def deep_sum(x, bad):
    data = ones((32, 4, 4, 4, 4))[:, :2, :2, :2, : 2 if bad else 4]
    return stored(nl.add(data, ones(data.shape)))  # <-


def transposing_into_blocks(x, bad):
    turned = nl.zeros((32, 2, 32 if bad else 16), F32)
    nisa.nc_transpose(turned[:, :, :16], ones(TILE))  # <-
    return stored(turned)


def reversed_copy(x, bad):
    tile = ones(TILE)
    nisa.tensor_copy_predicated(tile, ones(TILE) if bad else 0.0, ones(TILE, nl.uint8), True)  # <-
    return stored(tile)


def copying_an_int(x, bad):
    tile = ones(TILE)
    nisa.tensor_copy_predicated(tile, 0 if bad else 0.0, ones(TILE, nl.uint8))  # <-
    return stored(tile)


def off_the_row_tile(x, bad):
    factor, product = ones((128, 32))[:64] if bad else ones((128, 32))[64:], psum(TILE)
    nisa.nc_matmul(product, factor, factor, tile_position=(64, 0), tile_size=(64, 128))  # <-
    return drained(product)


def narrow_mx_rows(x, bad):
    shape = (64, 64 if bad else 128)
    packed, scales = nl.zeros(shape, nl.float8_e5m2_x4), nl.full(shape, 127, nl.uint8)
    product = psum((shape[1], shape[1]))
    nisa.nc_matmul_mx(product, packed, packed, scales, scales, (0, 0), (64, 128))  # <-
    return drained(product)


def summing_on_gpsimd(x, bad):
    tile, total, engine = ones(TILE), sbuf((32, 1)), nisa.engine["gpsimd" if bad else "scalar"]
    resets = nisa.reduce_cmd.reset_reduce
    nisa.activation(tile, nl.exp, tile, None, 1.0, nl.add, total, resets, engine)  # <-
    return stored(total)


def greatest_of_integers(x, bad):
    top = sbuf((1, 32), nl.int16)
    nisa.tensor_partition_reduce(top, nl.max, ones(TILE, nl.uint8 if bad else F32))  # <-
    return stored(top)


# What the chip leaves behind


def past_the_top(x, bad):
    values, places = nl.zeros((16, 10), BF16), nl.zeros((16, 10), nl.uint32)
    nisa.topk(values, places, ones((16, 4), BF16), 64)
    return stored(nl.copy(places[: 16 if bad else 10, :1]))  # <-


def top_of_nan(x, bad):
    values, places = nl.zeros((16, 16), BF16), nl.zeros((16, 16), nl.uint32)
    nisa.topk(values, places, nl.full((16, 4), np.nan if bad else 1, BF16), 64)  # <-
    return stored(places)


def two_copies_with_a_gap(x, bad):
    tile, columns = sbuf(TILE), sbuf(TILE)
    nisa.iota(columns, [[1, 32]])
    nisa.tensor_copy_predicated(tile, 1.0, nl.less(columns, 8, nl.uint8))
    nisa.tensor_copy_predicated(tile, 2.0, nl.greater(columns, 8 if bad else 7, nl.uint8))
    return stored(nl.copy(tile))  # <-


def storing_a_scaled_product(x, bad):
    product = nl.matmul(ones(TILE), ones(TILE), True)
    out, scaled = nl.ndarray(TILE, F32, nl.shared_hbm), nl.multiply(product, 2.0)
    nl.store(out, scaled if bad else nl.copy(scaled))  # <-
    return out


def multiplying_an_activated_product(x, bad):
    product = nl.matmul(ones(TILE), ones(TILE), True)
    hidden = nl.relu(product if bad else nl.copy(product))
    return drained(nl.matmul(hidden, ones(TILE), True))  # <-


def adding_two_products(x, bad):
    first, second = (nl.matmul(ones(TILE), ones(TILE), True) for _ in range(2))
    return drained(nl.add(first, second if bad else nl.copy(second)))  # <-


def seeding(x, bad):
    (nl.random_seed if bad else nisa.set_rng_seed)(first_column(7, I32))  # <-
    return stored(nl.rand(TILE, F32))


@pytest.mark.parametrize(
    ("kernel", "rule", "target", "version"),
    [
        (beside_a_register, "offset-beside-register", "trn2", "0.7"),
        (gathering_by_upper_indices, "index-off-first-partition", "trn2", "0.6"),
        (adding_by_upper_indices, "index-off-first-partition", "trn2", "0.8"),
        (deep_scan, "deep-operand", "trn2", "0.7"),
        (deep_sum, "deep-operand", "trn1", "0.8"),
        (transposing_into_blocks, "deep-operand", "trn2", "0.8"),
        (reversed_copy, "reversed-copy-of-tile", "trn2", "0.7"),
        (copying_an_int, "predicated-constant-kind", "trn2", "0.8"),
        (off_the_row_tile, "operand-off-its-matmul-tile", "trn2", "0.8"),
        (narrow_mx_rows, "narrow-mx-row-tile", "trn3", "0.8"),
        (summing_on_gpsimd, "unsuitable-engine", "trn3", "0.7"),
        (greatest_of_integers, "partition-reduce-of-integers", "trn2", "0.8"),
        (past_the_top, "unwritten-read", "trn2", "0.8"),
        (top_of_nan, "undocumented-result", "trn2", "0.8"),
        (two_copies_with_a_gap, "unwritten-read", "trn2", "0.8"),
        (storing_a_scaled_product, "result-stays-in-psum", "trn2", "0.7"),
        (multiplying_an_activated_product, "result-stays-in-psum", "trn2", "0.8"),
        (adding_two_products, "nl-inputs-in-psum", "trn2", "0.7"),
        (seeding, "seed-on-other-engine", "trn2", "0.4"),
    ],
)
def test_another_form_of_a_kind(kernel, rule, target, version, any_python):
    hold(kernel, rule, target, version)


# Forms that work


def named_stream(x):
    slots = nl.alloc_stream_buffers(x.reshape((2, 32, 32)), buffer=nl.sbuf, dim=0, name="rows")
    nisa.dma_copy(slots[1], x[:, 0])
    return stored(slots[1])


def four_sums_in_a_bank(x):
    sums, total = [], ones(TILE)
    for start in range(2048, 4096, 512):
        sums.append(nl.ndarray(TILE, F32, nl.psum, address=(0, start)))
        nisa.nc_matmul(sums[-1], total, total, accumulate=False)
    for part in sums:
        nisa.tensor_tensor(total, total, part, nl.add)
    return stored(total)


def ranges_as_subscripts(x):
    return stored(nl.load(x[nl.affine_range(0, 32, 2), 0, nl.sequential_range(4, 20)]))


def contiguous_dimensions(x):
    data = ones((32, 2, 2, 2, 2))
    nisa.tensor_tensor_scan(scan := sbuf(data.shape), data, data, 0.0, nl.add, nl.add)
    return stored(scan)


@pytest.mark.parametrize(
    "kernel", [named_stream, four_sums_in_a_bank, ranges_as_subscripts, contiguous_dimensions]
)
def test_a_form_that_works_is_clean(kernel):
    assert wb.run(kernel, ROWS, target="trn2").findings == []


# How far a rule reaches


@pytest.mark.parametrize("rule", RULES.values(), ids=RULES.keys())
def test_no_rule_ends_without_evidence(rule):
    for chip in CHIPS:
        held = False
        for version in (*NKI_VERSIONS, "0.9"):
            kinds = {item.kind for item in rule.evidence if item.scope.covers(chip, version)}
            holds = rule.severity(chip, version) is not None
            assert holds or not held or kinds & {MENDED, WORKS}, (chip, version)
            held = holds


@pytest.mark.parametrize("version", ["0.8", "0.9"])
def test_a_report_reaches_later_versions_as_a_warning_that_names_its_own(version):
    carried = set()
    for rule in RULES.values():
        for chip in CHIPS:
            kinds = {item.kind for item in rule.evidence if item.scope.covers(chip, version)}
            assert REPORTED not in kinds, f"{rule.name}: no report is of NKI {version}"
            if not kinds and rule.severity(chip, version):
                setting = type("Setting", (), {"target": chip, "nki_version": version})
                (finding,) = rule.broken(setting, "it is so")
                assert finding.severity == "warning" and "reported for NKI 0." in finding.message
                carried.add(rule.name)
    assert {"loop-tile-partly-written", "partition-reduce-of-integers"} <= carried
