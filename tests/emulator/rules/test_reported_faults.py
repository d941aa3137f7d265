"""Each reported fault is found at its line, only where its evidence holds. Its twin is clean."""

import linecache

import ml_dtypes
import numpy as np
import pytest

import workbench as wb
from tests.emulator.rules import reported_kernels as kernels

import nki.collectives as ncc
import nki.isa as nisa
import nki.language as nl

ROWS = np.arange(32 * 2 * 32, dtype=np.float32).reshape(32, 2, 32)
TABLE = np.ones((16, 128), ml_dtypes.bfloat16)
ARGUMENTS = {
    "x": ROWS,
    "table": TABLE,
    "huge": wb.Spec((128, 2**24 + 64), np.float32),
    "group": ncc.ReplicaGroup([[0, 1, 2, 3]]),
}
NEED_VALUES = ("tiny_rsqrt", "huge_sqrt", "skipping_additions")
TWO_CORES = ("swapping_on_gpsimd", "barrier_on_a_tile", "skipping_additions")

# The kernel, where it is at fault, the finding's code and severity, and where it is no fault.
CASES = """
matmul_at_offset                  trn2 0.6  NCC_IBIR040       error    trn2 0.7
matmul_at_offset                  trn1 0.6  NCC_IBIR040       error    trn3 0.6
arithmetic_at_offset              trn1 0.6  NCC_IBIR829       warning  trn2 0.6
load_to_offset                    trn2 0.6  invalid-operand   warning  trn2 0.7
skipping_in_a_loop                trn1 0.6  NCC_IGCA103       warning  trn2 0.6
register_from_offset              trn1 0.6  NCC_IBIR829       warning  trn2 0.6
copying_from_offset               trn2 0.5  wont-compile      warning  trn1 0.5
arithmetic_at_offset              trn2 0.3  NCC_INLA001       warning  trn3 0.3
integers_across_partitions        trn2 0.3  NCC_IXCG864       warning  trn2 0.8
short_column_of_topk              trn2 0.6  uninitialized-read warning
crowded_psum_bank                 trn2 0.6  NCC_IBIR110       error
half_a_tile_in_a_loop             trn3 0.7  NCC_IGCA108       warning  trn3 0.8
sum_without_keepdims              trn2 0.6  invalid-operand   warning  trn2 0.5
negative_offset                   trn2 0.7  wont-compile      warning  trn2 0.6
transposing_at_offset             trn2 0.3  wont-compile      warning  trn2 0.4
storing_a_register                trn1 0.6  NCC_IXCG832       warning  trn2 0.6
index_arithmetic                  trn2 0.6  wont-compile      error
loop_index_as_offset              trn2 0.3  wont-compile      error    trn2 0.4
tile_outlives_loop                trn2 0.7  wont-compile      error
copy_with_bias                    trn1 0.6  NCC_IBVF043       error    trn2 0.7
copy_with_bias                    inf2 0.3  NCC_IBVF043       warning  trn2 0.3
floats_on_gpsimd                  trn1 0.6  NCC_IXCG965       error    trn2 0.7
comparing_on_gpsimd               trn2 0.6  NCC_IBIR766       warning  trn2 0.5
scaling_on_gpsimd                 trn2 0.6  invalid-operand   error    trn2 0.7
narrow_matmul                     trn2 0.7  wont-compile      error    trn3 0.7
double_row                        trn2 0.7  invalid-operand   warning  trn3 0.7
reducing_integers                 trn2 0.7  NCC_IBVF012       warning  trn1 0.7
reducing_to_integers              trn2 0.7  NCC_IBVF013       warning  trn1 0.7
integer_column                    trn2 0.5  wont-compile      error
integer_column                    trn2 0.3  wont-compile      warning
filling_psum                      trn2 0.3  NCC_IBIR441       warning  trn2 0.4
whole_float_into_integers         trn2 0.6  wont-compile      error    trn2 0.7
engine_as_a_number                trn2 0.7  wont-compile      warning
tiny_rsqrt                        trn2 0.7  activation-range  warning  trn3 0.7
huge_sqrt                         trn2 0.7  activation-range  warning  trn1 0.7
unequal_bases                     trn2 0.3  NCC_IBIR297       error    trn1 0.3
unequal_bases                     trn2 0.6  NCC_IBIR297       error    trn3 0.6
unequal_bases_of_three            trn2 0.7  NCC_IBIR297       warning  trn2 0.5
deep_selection                    trn2 0.3  NCC_INLA001       warning  trn2 0.4
constant_bias                     trn1 0.5  invalid-operand   error    trn2 0.5
constant_bias                     trn1 0.6  invalid-operand   warning  trn2 0.6
long_reduction                    trn2 0.3  invalid-operand   warning  trn2 0.4
choosing_a_number                 trn2 0.7  wont-compile      warning  trn2 0.6
transposing_to_bfloat16           trn1 0.6  invalid-operand   error    trn1 0.5
replacing_with_places             trn1 0.6  NCC_INLA001       warning  trn2 0.6
top_of_odd_columns                trn3 0.7  NCC_IXCG164       warning
quantizing_with_a_stride          trn3 0.7  NCC_IBIR164       warning  trn3 0.6
stride_of_a_part                  trn2 0.3  invalid-operand   warning
transposing_narrow_rows           trn3 0.6  NCC_IBIR155       error    trn2 0.5
transposing_to_an_odd_start       trn2 0.7  invalid-operand   warning  trn1 0.5
transposing_with_a_stride         trn3 0.7  invalid-operand   warning  trn2 0.7
transposing_narrow_gathered_rows  trn2 0.3  invalid-operand   error    trn2 0.4
skipping_transpose                trn3 0.4  wont-compile      error    trn3 0.5
transposing_a_tile                trn1 0.6  wont-compile      warning  trn2 0.6
skipping_additions                trn2 0.6  deadlock          warning  trn2 0.7
gathering_past_a_row              trn1 0.6  unverified-semantics warning trn2 0.6
gathering_within_hbm              trn2 0.7  NCC_IBIR829       error    trn2 0.6
far_rows                          trn2 0.6  out-of-bounds     warning  trn2 0.7
long_rows                         trn2 0.7  out-of-bounds     warning  trn1 0.7
zeros_in_hbm                      trn2 0.7  wont-compile      error    trn2 0.6
swapping_on_gpsimd                trn2 0.3  invalid-operand   error    trn2 0.4
barrier_on_a_tile                 trn2 0.3  invalid-operand   warning
lone_barrier                      trn2 0.3  invalid-operand   warning
reducing_on_chip                  trn1 0.6  NCC_IBIR428       warning  trn2 0.6
reducing_narrow_tiles             trn2 0.6  invalid-operand   warning  trn2 0.7
gathering_large_tiles             trn2 0.6  invalid-operand   warning  trn2 0.7
named_collective                  trn2 0.4  wont-compile      error    trn2 0.5
size_in_bytes                     trn2 0.3  wont-compile      error    trn2 0.4
printing_a_vector                 trn2 0.3  wont-compile      error    trn2 0.4
"""


def launch(how, name, bad, target, version):
    kernel = getattr(kernels, name)
    parameters = kernel.__code__.co_varnames[: kernel.__code__.co_argcount - 1]
    arguments = [ARGUMENTS[parameter] for parameter in parameters]
    if "group" in parameters:
        arguments[0] = wb.PerRank([ROWS] * 4)
    if "huge" in parameters:
        how = wb.estimate
    lnc = 1 + (name in TWO_CORES)
    return how(kernel, *arguments, bad, target=target, nki_version=version, lnc=lnc)


@pytest.mark.parametrize(
    "row", CASES.strip().splitlines(), ids=lambda row: " ".join(row.split()[:3])
)
def test_a_fault_and_its_twin(row):
    name, target, version, code, severity, *elsewhere = row.split()
    (finding,) = launch(wb.run, name, True, target, version).findings
    assert (finding.code, finding.severity) == (code, severity)
    assert "# <-" in linecache.getline(finding.file, finding.line)
    assert finding.evidence
    if name not in NEED_VALUES:
        (foreseen,) = launch(wb.estimate, name, True, target, version).findings
        assert (foreseen.message, foreseen.line) == (finding.message, finding.line)
    assert launch(wb.run, name, False, target, version).findings == []
    if elsewhere:
        found = launch(wb.run, name, True, *elsewhere).findings
        is_later = elsewhere[0] == target and elsewhere[1] > version
        assert len(found) == (is_later and "Documented" not in finding.evidence)
        for carried in found:
            assert carried.severity == "warning" and f"for NKI {version}" in carried.message


@pytest.mark.parametrize(
    ("name", "target", "version", "expected"),
    [
        ("index_arithmetic", "trn2", "0.6", ROWS.sum(1)),
        ("stride_of_a_part", "trn2", "0.3", ROWS[16:, 1]),
        ("whole_float_into_integers", "trn2", "0.7", 2),
        ("copy_with_bias", "trn1", "0.6", 3),
    ],
)
def test_the_run_carries_on_to_the_values_that_were_meant(name, target, version, expected):
    for bad in (True, False):
        np.testing.assert_array_equal(launch(wb.run, name, bad, target, version).output, expected)


@pytest.mark.parametrize("name", ["copying_from_offset", "arithmetic_at_offset"])
def test_evidence_ends_a_report(name):
    assert launch(wb.run, name, True, "trn2", "0.5").findings
    assert launch(wb.run, name, True, "trn2", "0.6").findings == []


def test_a_warning_from_thin_evidence_says_so():
    (alone,) = launch(wb.run, "load_to_offset", True, "trn2", "0.6").findings
    (contested,) = launch(wb.run, "barrier_on_a_tile", True, "trn2", "0.7").findings
    assert "rests on one report" in alone.message and "EngineSmith" in alone.evidence
    assert "Sources differ: it works in aws-neuron/nki-library" in contested.message


def bare_modes(x):
    tile, product = kernels.sbuf(x.shape, nl.float8_e5m2), kernels.psum((32, 32))
    nisa.dma_copy(tile, x, dge_mode=3)
    nisa.nc_matmul(product, tile, tile, perf_mode="double_row")
    return kernels.drained(product)


def unused_empty_share(x):
    share = x[nl.ds(0, nl.program_id(0))][:, 0]
    out = nl.ndarray((2, 32), nl.float32, buffer=nl.shared_hbm)
    for row in range(nl.program_id(0)):
        nisa.dma_copy(out[row : row + 1], share[row : row + 1])
    if nl.program_id(0) == 0:
        nisa.dma_copy(out[1:2], x[1:2, 0])
    return out


def lists_in_a_tuple(x, groups):
    return kernels.stored(nl.load(x[groups[0][0]]))


def quadrants(x):
    tile = kernels.ones((128, 32))
    for bounds in ((32, 64), (64, 96), (96, 128), (0, 100)):
        part = tile[bounds[0] : bounds[1]]
        nisa.tensor_tensor(part, part, part, nl.add)
    nisa.dma_copy(tile[37:40], x[0:3, 0])
    return kernels.stored(tile)


@pytest.mark.parametrize("version", ["0.3", "0.6", "0.7"])
@pytest.mark.parametrize(
    ("kernel", "more", "lnc"),
    [
        (bare_modes, (), 1),
        (unused_empty_share, (), 2),
        (lists_in_a_tuple, (([0],),), 1),
        (quadrants, (), 1),
    ],
)
def test_forms_that_work_on_a_device_are_clean(kernel, more, lnc, version):
    run = wb.run(kernel, ROWS % 4, *more, target="trn2", nki_version=version, lnc=lnc)
    assert run.findings == []


def skipping_gather_in_a_loop(table):
    index, total = kernels.first_column(1, nl.int32, 16), nl.zeros((16, 128), nl.float32)

    def body(i):
        tile = kernels.sbuf((16, 128), table.dtype)
        rows = table.ap([[128, 16], [1, 128]], vector_offset=index)
        nisa.dma_copy(tile, rows, oob_mode=nisa.oob_mode.skip)
        nisa.tensor_tensor(total, total, tile, nl.add)

    nl.fori_loop(0, 2, body)
    return kernels.stored(total)


def test_a_gather_may_skip_into_a_tile_of_a_loop():
    run = wb.run(skipping_gather_in_a_loop, ARGUMENTS["table"], target="trn1", nki_version="0.6")
    assert run.findings == []


def test_an_empty_view_is_the_fault_once_it_is_used():
    with pytest.raises(wb.KernelError) as caught:
        wb.run(lambda x: kernels.stored(nl.load(x[:, 2:2])), ROWS)
    (finding,) = caught.value.findings
    assert finding.code == "out-of-bounds" and "2:2 takes nothing" in finding.message
