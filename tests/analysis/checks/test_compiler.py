"""Faults that people reported of real compilers, each with its mended twin."""

import ml_dtypes
import numpy as np
import pytest

import workbench as wb
from tests.analysis.checks.support import evict, filled, findings, load, only, store

import nki.collectives as ncc
import nki.isa as nisa
import nki.language as nl
import nki.typing as nt

SQUARE = np.ones((32, 32), np.float32)
VERSIONS = ("0.3", "0.4", "0.5", "0.6", "0.7")


def psum(columns=32):
    return nl.ndarray((32, columns), nl.float32, nl.psum)


def sum_across_a_loop(x, bad):
    tile, outer, total = load(x), psum(), filled(x.shape)

    def body(i):
        product = outer if bad else psum()
        nisa.nc_matmul(product, tile, tile, accumulate=False)  # fault
        nisa.tensor_tensor(total, total, product, nl.add)

    nl.fori_loop(0, 2, body)
    return store(total)


def product_held_across_a_loop(x, bad):
    tile, product = load(x), psum()
    nisa.nc_matmul(product, tile, tile)
    held = product if bad else nl.ndarray(x.shape, x.dtype, nl.sbuf)
    if not bad:
        nisa.tensor_copy(held, product)

    def body(i):
        nisa.tensor_scalar(tile, tile, nl.add, 1.0)

    nl.fori_loop(0, 2, body)
    nisa.tensor_tensor(tile, tile, held, nl.add)  # fault
    return store(tile)


def scalar_engine_writes_outer_psum(x, bad):
    tile, outer = load(x), psum()

    def body(i):
        nisa.activation(outer, nl.copy, tile)

    nl.fori_loop(0, 2, body)
    return evict(outer)


def nested_loops(x, bad):
    tile = load(x)
    for _ in nl.dynamic_range(2) if bad else range(2):
        for _ in nl.dynamic_range(2):  # fault
            nisa.tensor_scalar(tile, tile, nl.add, 1.0)
    return store(tile)


def scratch_read_in_a_loop(x, bad):
    scratch, row = nl.ndarray(x.shape, x.dtype, nl.private_hbm), filled((1, 32))
    nisa.dma_copy(scratch, x)

    def body(i):
        source = scratch if bad else x
        nisa.dma_copy(row, source.ap([[32, 1], [1, 32]], scalar_offset=i))  # fault

    nl.fori_loop(0, 2, body)
    return store(row)


def instruction_name(x, bad):
    tile = load(x)
    for layer in range(2):
        nisa.dma_copy(tile, x, name="load" if bad else f"load{layer}")  # fault
    return store(tile)


def tensor_name(x, bad):
    for layer in range(2):
        tile = nl.ndarray(x.shape, x.dtype, nl.sbuf, name="t" if bad else f"t{layer}")  # fault
        nisa.dma_copy(tile, x)
    return store(tile)


def names_in_a_device_loop(x, bad):
    out = store(load(x))
    for _ in nl.dynamic_range(2):
        tile = nl.ndarray(x.shape, x.dtype, nl.sbuf, name="tile")
        nisa.dma_copy(tile, x, name="load")
    return out


def no_output(x, bad):  # fault
    nisa.dma_copy(x, filled(x.shape))
    return None if bad else x


def shared_scratch(x, bad):
    scratch = nl.ndarray(x.shape, x.dtype, nl.shared_hbm if bad else nl.private_hbm)  # fault
    nisa.dma_copy(scratch, load(x))
    return store(load(scratch))


def never_mutated(x: nt.mutable_tensor, bad):  # fault
    if not bad:
        nisa.dma_copy(x, filled(x.shape))
    return store(load(x))


def reduced(x, name, space):
    mine = nl.ndarray(x.shape, x.dtype, space, name=name)
    total = nl.ndarray(x.shape, x.dtype, nl.shared_hbm, name="total")
    nisa.dma_copy(mine, x)
    ncc.all_reduce([mine], [total], ncc.ReplicaGroup([[0]]), nl.add)  # fault
    return total


def unnamed_collective(x, bad):
    return store(load(reduced(x, "" if bad else "mine", nl.shared_hbm)))


def mixed_collective(x, bad):
    return store(load(reduced(x, "mine", nl.private_hbm if bad else nl.shared_hbm)))


def collective_into_the_output(x, bad):
    total = reduced(x, "mine", nl.shared_hbm)
    return total if bad else store(load(total))


def sum_read_too_soon(x, bad):
    tile, total, copy = load(x), psum(), filled(x.shape)
    for k in range(2):
        nisa.nc_matmul(total, tile, tile, accumulate=k > 0)
        if bad or k == 1:
            nisa.tensor_copy(copy, total)  # fault
    return store(copy)


def interleaved_sums(x, bad):
    tile, sums = load(x), psum(64)
    for outer in range(2):
        for inner in range(2):
            k, column = (outer, inner) if bad else (inner, outer)
            nisa.nc_matmul(sums[:, nl.ds(32 * column, 32)], tile, tile, accumulate=k > 0)  # fault
    return evict(sums)


# The outcomes are for NKI 0.3 to 0.7: error, warning, none, or a space where it cannot be written.
def collective_in_a_loop(x, bad):
    out = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
    mine = nl.ndarray(x.shape, x.dtype, nl.shared_hbm, name="mine")
    total = nl.ndarray(x.shape, x.dtype, nl.shared_hbm, name="total")
    nisa.dma_copy(mine, x)

    def body(i):
        ncc.all_reduce([mine], [total], ncc.ReplicaGroup([[0]]), nl.add)  # fault

    if bad:
        nl.fori_loop(0, 2, body)
    else:
        ncc.all_reduce([mine], [total], ncc.ReplicaGroup([[0]]), nl.add)
    nisa.dma_copy(out, total)
    return out


def sums_side_by_side(x, bad):
    tile, shared, out = load(x), psum(64), filled((32, 64))
    halves = [shared[:, :32], shared[:, 32:]] if bad else [psum(), psum()]
    for half in halves:
        nisa.nc_matmul(half, tile, tile, accumulate=False)  # fault
        nisa.nc_matmul(half, tile, tile, accumulate=True)
    nisa.tensor_copy(out[:, :32], halves[0])
    nisa.tensor_copy(out[:, 32:], halves[1])
    return store(out)


def products_side_by_side(x, bad):
    tile, shared = load(x), psum(64)
    nisa.nc_matmul(shared[:, :32], tile, tile, accumulate=False)
    nisa.nc_matmul(shared[:, 32:], tile, tile, accumulate=False)
    return evict(shared)


def psum_reused_by_default(x, bad):
    tile, product, total = load(x), psum(), filled(x.shape)
    for _ in range(2):
        nisa.nc_matmul(product, tile, tile, accumulate=None if bad else False)  # fault
        nisa.tensor_tensor(total, total, product, nl.add)
    return store(total)


def both_float8_formats(x, bad):
    tile, first = load(x), nl.ndarray(x.shape, nl.float8_e4m3)
    second = nl.ndarray(x.shape, nl.float8_e4m3fn if bad else nl.float8_e4m3)  # fault
    nisa.tensor_copy(first, tile)
    nisa.tensor_copy(second, first)
    return store(second)


CASES = [
    (collective_in_a_loop, "invalid-operand", {"trn2": "   --", "trn3": "   -w"}),
    (sums_side_by_side, "psum-accumulate", {"trn1": "---ww", "trn2": "-----"}),
    (products_side_by_side, "", {"trn1": "   - "}),
    (psum_reused_by_default, "psum-accumulate", {"trn1": "---ww"}),
    (both_float8_formats, "NCC_EOCP001", {"trn1": "  -e ", "trn3": "   -e"}),
    (sum_across_a_loop, "NCC_IBIR092", {"trn1": "   ee", "trn2": "   ee"}),
    (product_held_across_a_loop, "NCC_IBIR092", {"trn1": "   ww"}),
    (scalar_engine_writes_outer_psum, "", {"trn1": "   --"}),
    (nested_loops, "NCC_ICFG018", {"trn1": "-eew ", "trn2": "-ee- "}),
    (scratch_read_in_a_loop, "NCC_IBIR853", {"trn2": "   --", "trn3": "   -w"}),
    (instruction_name, "wont-compile", {"trn2": "eeeew"}),
    (tensor_name, "wont-compile", {"trn2": "eeeew"}),
    (names_in_a_device_loop, "", {"trn2": "---- "}),
    (no_output, "NCC_INKI003", {"trn2": "----e"}),
    (shared_scratch, "wont-compile", {"trn1": "wwwww", "trn2": "-----"}),
    (never_mutated, "NCC_IGCA090", {"trn2": "ewwww"}),
    (unnamed_collective, "NCC_IBIR440", {"trn1": "ewwww", "trn2": "ewwee"}),
    (mixed_collective, "wont-compile", {"trn1": "---ew", "trn2": "---ew"}),
    (collective_into_the_output, "invalid-operand", {"trn1": "eeeee"}),
    (sum_read_too_soon, "NCC_ISCH714", {"trn1": "-----", "trn2": "wwwww"}),
    (interleaved_sums, "psum-accumulate", {"trn1": "---  ", "trn2": "---ww"}),
]


@pytest.mark.parametrize(("kernel", "code", "outcomes"), CASES, ids=[c[0].__name__ for c in CASES])
def test_each_fault_holds_where_its_evidence_does(kernel, code, outcomes):
    for target, by_version in outcomes.items():
        for version, outcome in zip(VERSIONS, by_version, strict=True):
            if outcome == " ":
                continue
            options = {"target": target, "nki_version": version}
            found = findings(kernel, SQUARE.copy(), True, **options)
            if outcome == "-":
                assert found == [], options
            else:
                assert only(found, code, {"e": "error", "w": "warning"}[outcome]).evidence
            assert (
                wb.estimate(kernel, wb.Spec((32, 32), "float32"), True, **options).findings == found
            )
            assert findings(kernel, SQUARE.copy(), False, **options) == [], options


def test_a_collective_on_two_cores_needs_shared_hbm():
    def kernel(x, space):
        out = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
        mine, total = (nl.ndarray(x.shape, x.dtype, space, name=name) for name in "ab")
        nisa.dma_copy(mine, x)
        ncc.all_reduce([mine], [total], ncc.ReplicaGroup([[0]]), nl.add)  # fault
        nisa.dma_copy(out[nl.program_id(0) :: 2], total[nl.program_id(0) :: 2])
        return out

    options = {"target": "trn2", "lnc": 2}
    only(findings(kernel, SQUARE, nl.private_hbm, **options), "unverified-semantics", "warning")
    assert findings(kernel, SQUARE, nl.shared_hbm, **options) == []


def test_both_cores_must_issue_a_collective():
    def kernel(x, cores):
        out = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
        total = nl.ndarray(x.shape, x.dtype, nl.sbuf)
        mine = load(x)
        if nl.program_id(0) in cores:
            ncc.all_reduce([mine], [total], ncc.ReplicaGroup([[0]]), nl.add)  # fault
        if nl.program_id(0) == 0:
            nisa.dma_copy(out, total)
        return out

    options = {"target": "trn2", "lnc": 2, "nki_version": "0.6"}
    only(findings(kernel, SQUARE, (0,), **options), "NCC_ILLC059", "warning")
    assert findings(kernel, SQUARE, (0, 1), **options) == []


def test_an_ocp_float8_argument_needs_trn3_or_the_cast(monkeypatch):
    def kernel(x):  # fault
        return store(load(x))

    ocp = SQUARE.astype(ml_dtypes.float8_e4m3fn)
    monkeypatch.delenv("UNSAFE_FP8FNCAST", raising=False)
    only(findings(kernel, ocp, target="trn2"), "NCC_EOCP002", "error")
    assert findings(kernel, ocp, target="trn2", nki_version="0.6") == []
    assert findings(kernel, ocp, target="trn3") == []
    assert findings(kernel, SQUARE.astype(ml_dtypes.float8_e5m2), target="trn2") == []
    monkeypatch.setenv("UNSAFE_FP8FNCAST", "1")
    assert findings(kernel, ocp, target="trn2") == []


def test_an_ocp_float8_tile_needs_trn3():
    def kernel(x, dtype):
        narrow = nl.ndarray(x.shape, dtype)  # fault
        nisa.tensor_copy(narrow, load(x))
        return store(narrow)

    only(findings(kernel, SQUARE, nl.float8_e4m3fn, target="trn1"), "NCC_EOCP002", "error")
    assert findings(kernel, SQUARE, nl.float8_e4m3, target="trn1") == []
    assert findings(kernel, SQUARE, nl.float8_e4m3fn, target="trn3") == []


def test_an_address_turns_a_spill_into_an_error():
    def kernel(address):
        tiles = [filled((128, 8), address=address)]
        for _ in range(3):
            tiles.append(filled((128, 20_000)))
        for tile in tiles[::-1]:
            nisa.tensor_copy(tiles[0], tile[:, :8])

    def outcome(address, version):
        (finding,) = wb.estimate(kernel, address, target="trn2", nki_version=version).findings
        return finding.code, finding.severity, "NCC_EGCA111" in finding.message

    assert outcome((0, 0), "0.6") == ("sbuf-capacity", "error", True)
    assert outcome(None, "0.6") == ("sbuf-capacity", "warning", False)
    assert outcome((0, 0), "0.7") == ("sbuf-capacity", "warning", True)
