"""Which elements each instruction writes, in each NKI version, as AWS's reference states it.

The masks here come from that reference, and not from the emulator. Each is held against the bytes
that a run changes, and against what the check for unwritten reads believes.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest

import workbench as wb
from workbench.core.platform.capabilities import NKI_VERSIONS

import nki.isa as nisa
import nki.language as nl
import nki.lnc

pytestmark = pytest.mark.usefixtures("any_python")

F32, BF16, I32, U32, U16, U8 = nl.float32, nl.bfloat16, nl.int32, nl.uint32, nl.uint16, nl.uint8
P, MARGIN = 64, 32  # each destination has MARGIN columns of its tile on either side
WHOLE = (P, 32)
RESETS, SKIP = nisa.reduce_cmd.reset_reduce, nisa.oob_mode.skip


class Dst(NamedTuple):
    shape: tuple = WHOLE
    dtype: object = F32
    written: Callable = lambda p, f: p >= 0  # of a partition and a column
    junk: Callable = lambda p, f: p < 0  # overwritten, but with no result
    buffer: object = nl.sbuf


class Row(NamedTuple):
    call: Callable  # takes the destinations
    dsts: tuple = (Dst(),)
    since: str = "0.3"
    sized_by_dst: bool = False  # or else a larger destination is a fault
    needs_filling: bool = False  # it adds to its destination, or the data say where it writes
    lnc: int = 1


def ones(shape=WHOLE, dtype=F32):
    return nl.ones(shape, dtype)


def ramp(shape=WHOLE, dtype=F32, step=1, by_partition=0, offset=0):
    tile = nl.ndarray(shape, dtype)
    nisa.iota(tile, [[step, shape[1]]], offset, by_partition)
    return tile


def in_hbm(tile):
    tensor = nl.ndarray(tile.shape, tile.dtype, nl.private_hbm)
    nisa.dma_copy(tensor, tile)
    return tensor


def every_other_row():
    """A gather whose indices leave the table after half of the partitions."""
    index = ramp((P, 1), I32, by_partition=2)
    return in_hbm(ones()).ap([[32, P], [1, 32]], vector_offset=index, indirect_dim=0)


def mx_product(dst):
    packed, scales = nl.ndarray((P, 32), nl.float8_e5m2_x4), nl.full((P, 32), 127, U8)
    nisa.memset(packed, 0)
    nisa.nc_matmul_mx(dst, packed, packed, scales, scales, accumulate=False)


def quantized(dst, scales):
    nisa.quantize_mx(dst.view(nl.float8_e5m2_x4), ones((P, 128), BF16), scales)


def stored_register(dst):
    nisa.register_store(dst, nisa.register_alloc(3))


def other():
    return 1 - nl.program_id(0)


def top(k):
    """K results run down each 16 partitions, and the rest of their last column is spoilt."""

    def place(p, f):
        return 16 * f + p % 16

    masks = (
        lambda p, f: place(p, f) < k,
        lambda p, f: (k <= place(p, f)) & (16 * f < k),
    )
    return Row(
        lambda values, places: nisa.topk(values, places, ramp(dtype=BF16), 512),
        (Dst((P, k), BF16, *masks), Dst((P, k), U32, *masks)),
        since="0.6",
        sized_by_dst=True,
    )


COLUMN, EIGHT, PLACES = Dst((P, 1)), Dst((P, 8)), Dst((P, 8), U32)
WITH_SUM, PRODUCT = (Dst(), COLUMN), (Dst((32, 32), buffer=nl.psum),)
FIRST_HALF = (Dst(written=lambda p, f: p < P // 2),)

ROWS = {
    "activate2": Row(
        lambda d, r: nisa.activate2(
            d, nl.exp, ones(), 1.0, 0.0, nl.multiply, nl.add, reduce_op=nl.add, reduce_res=r,
            reduce_cmd=RESETS,
        ),
        WITH_SUM, "0.4",
    ),
    "activation": Row(lambda d: nisa.activation(d, nl.exp, ones())),
    "activation with a sum": Row(
        lambda d, r: nisa.activation(d, nl.exp, ones(), None, 1.0, nl.add, r, RESETS), WITH_SUM
    ),
    "activation_reduce": Row(
        lambda d, r: nisa.activation_reduce(d, nl.exp, ones(), nl.add, r), WITH_SUM
    ),
    "affine_select": Row(lambda d: nisa.affine_select(d, [[1, 32]], -1, ones(), 0.0)),
    "bn_aggr": Row(lambda d: nisa.bn_aggr(d, ones((P, 6))), (Dst((P, 2)),)),
    "bn_stats": Row(lambda d: nisa.bn_stats(d, ones()), (Dst((P, 6)),)),
    "bn_stats of one column": Row(lambda d: nisa.bn_stats(d, ones((P, 1))), (Dst((P, 6)),)),
    "dma_compute": Row(lambda d: nisa.dma_compute(d, [ones(), ones()], nl.add)),
    "dma_compute that skips": Row(
        lambda d: nisa.dma_compute(d, [d, every_other_row()], nl.add, oob_mode=SKIP),
        FIRST_HALF, "0.4", needs_filling=True,
    ),
    "dma_copy": Row(lambda d: nisa.dma_copy(d, in_hbm(ones()))),
    "dma_copy that skips": Row(
        lambda d: nisa.dma_copy(d, every_other_row(), oob_mode=SKIP), FIRST_HALF
    ),
    "dma_transpose": Row(
        lambda d: nisa.dma_transpose(d, in_hbm(ones((32, P), BF16))), (Dst(dtype=BF16),)
    ),
    "dropout": Row(lambda d: nisa.dropout(d, ones(), 0.5)),
    "exponential": Row(lambda d, r: nisa.exponential(d, ones(), 0.0, r, RESETS), WITH_SUM),
    "iota": Row(lambda d: nisa.iota(d, [[1, 32]])),
    "local_gather": Row(
        lambda d: nisa.local_gather(d, ones(), ones((P, 2), U16), 1, 20), (Dst((P, 20)),)
    ),
    "max8": Row(lambda d: nisa.max8(d, ramp()), (EIGHT,)),
    "memset": Row(lambda d: nisa.memset(d, 1.0), sized_by_dst=True),
    "nc_find_index8": Row(lambda d: nisa.nc_find_index8(d, ramp(), ramp((P, 8))), (PLACES,)),
    "nc_find_index8 of absent values": Row(
        lambda d: nisa.nc_find_index8(d, ramp(), ramp((P, 8), offset=28)), (PLACES,)
    ),
    "nc_match_replace8": Row(
        lambda d, i: nisa.nc_match_replace8(d, ramp(), ramp((P, 8)), 0.0, i), (Dst(), PLACES)
    ),
    "nc_matmul": Row(lambda d: nisa.nc_matmul(d, ones(), ones(), accumulate=False), PRODUCT),
    "nc_matmul_mx": Row(mx_product, PRODUCT),
    "nc_n_gather": Row(lambda d: nisa.nc_n_gather(d, ones(), ones((P, 8), U32)), (EIGHT,)),
    "nc_stream_shuffle": Row(
        lambda d: nisa.nc_stream_shuffle(d, ones(), [0] * 8 + [255] * 20 + [1] * 4),
        (Dst(written=lambda p, f: (p % 32 < 8) | (p % 32 >= 28)),),
    ),
    "nc_transpose": Row(lambda d: nisa.nc_transpose(d, ones((32, P))), (Dst(buffer=nl.psum),)),
    "nc_transpose on Vector": Row(lambda d: nisa.nc_transpose(d, ones((5, 9))), (Dst((9, 5)),)),
    "nonzero_with_count": Row(
        lambda d: nisa.nonzero_with_count(d, ramp()), (Dst((P, 33), I32, lambda p, f: p % 16 == 0),)
    ),
    "quantize_mx": Row(quantized, (Dst(dtype=U32), Dst(WHOLE, U8, lambda p, f: p % 32 < 4))),
    "rand2": Row(lambda d: nisa.rand2(d, 0.0, 1.0), sized_by_dst=True),
    "rand_get_state": Row(nisa.rand_get_state, (Dst((P, 6), U32),)),
    "rand_get_state on Vector": Row(
        lambda d: nisa.rand_get_state(d, nisa.engine.vector), (Dst((P, 24), U32),)
    ),
    "range_select": Row(
        lambda d, r: nisa.range_select(
            d, ones(), nl.greater, nl.less, ramp((P, 1)), ones((P, 1)), RESETS, r
        ),
        WITH_SUM,
    ),
    "reciprocal": Row(lambda d: nisa.reciprocal(d, ones())),
    "register_store": Row(stored_register, (Dst((1, 1), I32),)),
    "rng": Row(nisa.rng, (Dst(dtype=U32),), sized_by_dst=True),
    "scalar_store": Row(
        lambda d: nisa.scalar_store(d, nisa.scalar_load(ones((1, 1), I32))),
        (Dst((1, 1), I32),), "0.7",
    ),
    "scalar_tensor_tensor": Row(
        lambda d: nisa.scalar_tensor_tensor(d, ones(), nl.add, 1.0, nl.add, ones())
    ),
    "scalar_tensor_tensor with a sum": Row(
        lambda d, r: nisa.scalar_tensor_tensor(
            d, ones(), nl.add, 1.0, nl.add, ones(), reduce_op=nl.add, reduce_res=r
        ),
        WITH_SUM, "0.7",
    ),
    "select_reduce": Row(
        lambda d, r: nisa.select_reduce(d, ramp(dtype=U8), ones(), 0.0, r, RESETS), WITH_SUM
    ),
    "sendrecv": Row(lambda d: nisa.sendrecv(ones(), d, other(), other(), 0), lnc=2),
    "sendrecv of nki.lnc": Row(
        lambda d: nki.lnc.sendrecv(ones(), d, other(), other()), since="0.8", lnc=2
    ),
    "sendrecv_compute": Row(
        lambda d: nisa.sendrecv_compute(ones(), d, other(), other(), nl.add), since="0.7", lnc=2
    ),
    "sequence_bounds": Row(lambda d: nisa.sequence_bounds(d, ramp((1, 8))), (Dst((1, 16)),)),
    "tensor_copy": Row(lambda d: nisa.tensor_copy(d, ones())),
    "tensor_copy_predicated": Row(
        lambda d: nisa.tensor_copy_predicated(d, ones(), ramp(dtype=U8)),
        (Dst(written=lambda p, f: f > 0),), needs_filling=True,
    ),
    "tensor_partition_reduce": Row(
        lambda d: nisa.tensor_partition_reduce(d, nl.add, ones()), (Dst((1, 32)),)
    ),
    "tensor_reduce": Row(lambda d: nisa.tensor_reduce(d, nl.add, ones(), 1), (COLUMN,)),
    "tensor_reduce of the last axis": Row(
        lambda d: nisa.tensor_reduce(d, nl.add, ones((P, 8, 4)), 2), (EIGHT,)
    ),
    "tensor_scalar": Row(lambda d: nisa.tensor_scalar(d, ones(), nl.add, 1.0)),
    "tensor_scalar_cumulative": Row(
        lambda d: nisa.tensor_scalar_cumulative(d, ones(), nl.add, nl.add, 0.0)
    ),
    "tensor_scalar_reduce": Row(
        lambda d, r: nisa.tensor_scalar_reduce(d, ones(), nl.add, 1.0, nl.add, r), WITH_SUM
    ),
    "tensor_tensor": Row(lambda d: nisa.tensor_tensor(d, ones(), ones(), nl.add)),
    "tensor_tensor_scan": Row(
        lambda d: nisa.tensor_tensor_scan(d, ones(), ones(), 0.0, nl.add, nl.add)
    ),
    "topk of part of a column": top(5),
    "topk of whole columns": top(32),
    "topk of a column and a part": top(20),
}  # fmt: skip

WRITE_NO_TILE = """
core_barrier get_nc_sub_version get_nc_version rand_set_state register_alloc register_load
register_move scalar_alu scalar_load set_rng_seed
"""


def test_every_instruction_has_a_row():
    public = {name: getattr(m, name) for m in (nisa, nki.lnc) for name in m.__all__}
    functions = {name for name, it in public.items() if callable(it) and not isinstance(it, type)}
    assert functions == {name.split()[0] for name in ROWS} | set(WRITE_NO_TILE.split())


def framed(dst, mask):
    """A mask over the whole tile that holds the destination."""
    partitions, columns = np.indices(dst.shape)
    inner = np.broadcast_to(mask(partitions, columns), dst.shape)
    return np.pad(inner, ((0, 128 - dst.shape[0]), (MARGIN, MARGIN)))


def issue(row, fill=None, wider=None):
    """Run the row's instruction in tiles that are larger than its destinations."""
    tiles = []
    for dst in row.dsts:
        tiles.append(nl.ndarray((128, dst.shape[1] + 2 * MARGIN), dst.dtype, dst.buffer))
        if fill is not None:
            nisa.memset(tiles[-1], fill if dst.dtype in (I32, U32, U8) else float(fill))
    ends = [MARGIN + dst.shape[1] + (at == wider) for at, dst in enumerate(row.dsts)]
    views = zip(tiles, row.dsts, ends, strict=True)
    row.call(*(tile[: dst.shape[0], MARGIN:end] for tile, dst, end in views))
    return tiles


def stored(tile):
    out = nl.ndarray(tile.shape, tile.dtype, nl.shared_hbm)
    if tile.buffer == nl.psum:
        tile, in_psum = nl.ndarray(tile.shape, tile.dtype), tile
        nisa.tensor_copy(tile, in_psum)
    if nl.program_id(0) == 0:
        nisa.dma_copy(out, tile)
    return out


def launch(row, version, kernel):
    try:
        return wb.run(lambda: kernel(), target="trn3", nki_version=version, lnc=row.lnc)
    except wb.KernelError as error:
        return error


CASES = [(n, v) for n, row in ROWS.items() for v in NKI_VERSIONS if v >= row.since]
ENDS = [(n, v) for n, v in CASES if v in (ROWS[n].since, NKI_VERSIONS[-1])]


@pytest.mark.parametrize(("name", "version"), CASES)
def test_the_bytes_that_change(name, version):
    row = ROWS[name]
    runs = [
        launch(row, version, lambda fill=fill: tuple(map(stored, issue(row, fill))))
        for fill in (101, 102)
    ]
    for dst, first, second in zip(row.dsts, *(run.output for run in runs), strict=True):
        changed = (first != 101) | (second != 102)
        np.testing.assert_array_equal(changed, framed(dst, dst.written) | framed(dst, dst.junk))
    has_junk = any(framed(dst, dst.junk).any() for dst in row.dsts)
    assert {found.rule for found in runs[0].findings} == ({"unwritten-read"} if has_junk else set())


def rectangles(mask):
    """The mask's areas of True, as slices."""

    def spans(keys):
        start = 0
        for _, same in itertools.groupby(keys):
            yield slice(start, start := start + len(list(same)))

    for rows in spans(map(bytes, mask)):
        yield from ((rows, part) for part in spans(mask[rows.start]) if mask[rows, part].all())


@pytest.mark.parametrize(("name", "version"), [c for c in ENDS if not ROWS[c[0]].needs_filling])
def test_the_elements_that_may_be_read(name, version):
    row = ROWS[name]

    def reading(is_written):
        areas = [list(rectangles(framed(dst, dst.written) == is_written)) for dst in row.dsts]

        def kernel():
            tiles = zip(issue(row), areas, strict=True)
            return tuple(stored(tile[area]) for tile, of_tile in tiles for area in of_tile)

        found = launch(row, version, kernel).findings
        return sum(map(len, areas)), [f for f in found if f.rule == "unwritten-read"]

    assert reading(True)[1] == []
    count, found = reading(False)
    assert sum(finding.count for finding in found) == count


@pytest.mark.parametrize(("name", "version"), ENDS)
def test_a_destination_larger_than_the_result_is_an_error(name, version):
    row = ROWS[name]
    for wider in range(len(row.dsts)):
        found = launch(row, version, lambda wider=wider: stored(issue(row, 0, wider)[0])).findings
        is_refused = any(finding.severity == "error" for finding in found)
        assert is_refused == (not row.sized_by_dst or len(row.dsts) > 1), found


@pytest.mark.parametrize("name", [name for name, row in ROWS.items() if row.since > "0.3"])
def test_an_earlier_version_lacks_it(name):
    row = ROWS[name]
    before = NKI_VERSIONS[NKI_VERSIONS.index(row.since) - 1]
    found = launch(row, before, lambda: stored(issue(row, 0)[0])).findings
    assert "later-nki" in {finding.rule for finding in found}
