"""Reductions of wide rows into many bins, such as the gradient of an embedding.

A group is a (128, tiles) tile of float32 bins. Each core ends with its own share of the sorted
order: core 0 from the lowest bin up, and core 1 from the highest down, so that they meet.

The points are sorted by bin, so a bin's rows arrive one after another. One matmul sums those among
128, another adds what the previous 128 left open, and only a bin's last row is written. So the
input is read once, and a bin is written once for each group of points. A matmul
neither compares nor keeps an inf to itself, so a maximum or such a sum is a scan across the lanes.
"""

from __future__ import annotations

from typing import Any

import nki
import nki.isa as nisa
import nki.language as nl

from .onehot import mask_type, one_hot, ramp, weigh
from .shared import (
    BANK,
    IDENTITIES,
    PARTITIONS,
    Grid,
    NKIObject,
    addressed,
    before_lnc_module,
    compared,
    load_numbers,
    meet_other_core,
    operator,
    spread,
    tile,
)

TILES_IN_A_BANK = BANK // PARTITIONS
SCALAR_SPEED = 1.25  # Scalar's clock over Vector's


class Squares(NKIObject):
    """Constant (128, 128) matrices, indexed [p, q]."""

    def __init__(self) -> None:
        ahead = tile((PARTITIONS, PARTITIONS), nl.float32)  # q - p
        nisa.iota(ahead, [[1, PARTITIONS]], offset=0, channel_multiplier=-1)
        self.identity = compared(ahead, nl.equal, 0.0)
        self.earlier = compared(ahead, nl.less, 0.0)
        self.next = compared(ahead, nl.equal, -1.0)
        self.first_to_last = compared(ahead, nl.equal, PARTITIONS - 1.0)
        self.ones = compared(ahead, nl.less, float(PARTITIONS))


def as_row(bins: Any, squares: Squares) -> Any:
    """Every partition gets all of `bins`, column after column."""
    tiles = bins.shape[1]
    row = tile((PARTITIONS, tiles * PARTITIONS), nl.float32)
    for first in range(0, tiles, TILES_IN_A_BANK):
        width = min(TILES_IN_A_BANK, tiles - first) * PARTITIONS
        diagonals = tile((PARTITIONS, width), nl.float32)
        for left in range(0, width, PARTITIONS):
            column = first + left // PARTITIONS
            diagonal = diagonals[:, left : left + PARTITIONS]
            nisa.tensor_scalar(
                diagonal, squares.identity, nl.multiply, bins[:, column : column + 1]
            )
        summed = nl.ndarray((PARTITIONS, width), dtype=nl.float32, buffer=nl.psum)
        nisa.nc_matmul(summed, squares.ones, diagonals, is_stationary_onezero=True)
        nisa.activation(row[:, first * PARTITIONS : first * PARTITIONS + width], nl.copy, summed)
    return row


def count_ranks(bins: Any, squares: Squares) -> Any:
    """For this core's share of the columns: how many points go before each.

    Among equal bins an earlier column goes first, and then an earlier partition.
    """
    points, share = PARTITIONS * bins.shape[1], bins.shape[1] // nl.num_programs(0)
    row = as_row(bins, squares)
    # Half a bin above, a bound counts ties too. Scalar counts as `sign` does: 1 or -1 for each.
    bounds = [compared(bins, nl.add, 0.5), compared(bins, nl.add, -0.5)]
    counts = tile((PARTITIONS, share, 3), nl.float32)
    signs = tile((PARTITIONS, share, 2), nl.float32)
    nisa.memset(counts, 0.0)
    nisa.memset(signs, 0.0)
    unused = [tile(row.shape, nl.bfloat16), tile(row.shape, nl.bfloat16)]
    vector_lead = 0.0  # in cycles of work
    for own in range(share):
        column = nl.program_id(0) * share + own
        left, right = column * PARTITIONS, (column + 1) * PARTITIONS
        ties = tile((PARTITIONS, PARTITIONS), nl.float32)
        nisa.tensor_tensor(ties, row[:, left:right], squares.earlier, nl.subtract)
        _count_below(counts[:, own, 2:3], ties, bounds[1][:, column : column + 1], unused[0])
        vector_lead += 4 * PARTITIONS
        for side in range(2):
            first, last = (0, left) if side == 0 else (right, points)
            bound, count = bounds[side][:, column : column + 1], counts[:, own, side : side + 1]
            if first < last and vector_lead < 0:
                _count_below(count, row[:, first:last], bound, unused[0])
                vector_lead += last - first
            elif first < last:
                nisa.memset(count, (last - first) / 2)
                nisa.activation_reduce(
                    unused[1][:, first:last], nl.sign, row[:, first:last], nl.add,
                    signs[:, own, side : side + 1], bias=bound, scale=-1.0,
                )  # fmt: skip
                vector_lead -= (last - first) / SCALAR_SPEED
    ranks, signed = tile((PARTITIONS, share), nl.float32), tile((PARTITIONS, share), nl.float32)
    nisa.tensor_reduce(ranks, nl.add, counts, axis=2)
    nisa.tensor_reduce(signed, nl.add, signs, axis=2)
    nisa.scalar_tensor_tensor(ranks, signed, nl.multiply, 0.5, nl.add, ranks)
    return ranks


def _count_below(count: Any, data: Any, bound: Any, unused: Any) -> None:
    nisa.tensor_scalar_reduce(unused[:, 0 : data.shape[1]], data, nl.less, bound, nl.add, count)


def from_other_core(own: Any) -> Any:
    theirs, other = tile(own.shape, own.dtype), 1 - nl.program_id(0)
    if before_lnc_module():
        nisa.sendrecv(own, theirs, send_to_rank=other, recv_from_rank=other, pipe_id=0)
    else:
        nki.lnc.sendrecv(own, theirs, send_to_rank=other, recv_from_rank=other)
    return theirs


def in_order(bins: Any, sources: Any, own_ranks: Any, squares: Squares) -> tuple[Any, Any, Any]:
    """This core's share of the sorted points: their sources, their bins, and the next one's bin.

    Column t, partition p has the point at place `128 * t + p`.
    """
    tiles, share = bins.shape[1], own_ranks.shape[1]
    places = _places(own_ranks, tiles)
    lanes = compared(places, nl.bitwise_and, PARTITIONS - 1, nl.int32)
    columns = compared(places, nl.right_shift, 7, nl.int32)
    facts = tile((PARTITIONS, 2, tiles), nl.float32)
    nisa.tensor_copy(facts[:, 0, :], sources, nisa.engine.vector)
    # Bins count from 1 here, so that the place after the last holds none of them.
    nisa.tensor_scalar(facts[:, 1, :], bins, nl.add, 1.0)
    reach = share + 1
    placed = weigh(one_hot(columns, ramp(0, reach, 1), nl.float32, False), facts, reach, False)
    labels = ramp(0, PARTITIONS, 1)
    lanes = compared(lanes, nl.add, 0.0)
    moved = nl.ndarray((PARTITIONS, 2, reach), dtype=nl.float32, buffer=nl.psum)
    for column in range(tiles):
        hot = compared(labels, nl.equal, lanes[:, column : column + 1])
        moving = placed[:, :, column * reach : (column + 1) * reach]
        nisa.nc_matmul(moved, hot, moving, is_stationary_onezero=True, accumulate=column > 0)
    ordered = compared(moved[:, 1, :], nl.subtract, 1.0)
    shifted = nl.ndarray((PARTITIONS, share), dtype=nl.float32, buffer=nl.psum)
    nisa.nc_matmul(shifted, squares.next, ordered[:, 0:share], accumulate=False)
    nisa.nc_matmul(shifted, squares.first_to_last, ordered[:, 1:reach], accumulate=True)
    return compared(moved[:, 0, 0:share], nl.add, 0.0, nl.int32), ordered[:, 0:share], shifted


def _places(own_ranks: Any, tiles: int) -> Any:
    """Every point's place in this core's direction."""
    core, share = nl.program_id(0), own_ranks.shape[1]
    step, start = (1.0, 0.0) if core == 0 else (-1.0, PARTITIONS * tiles - 1.0)
    places = tile((PARTITIONS, tiles), nl.int32)
    for counter in range(nl.num_programs(0)):
        ranks = own_ranks if counter == core else from_other_core(own_ranks)
        columns = places[:, counter * share : (counter + 1) * share]
        nisa.tensor_scalar(columns, ranks, nl.multiply, step, op1=nl.add, operand1=start)
    return places


FILL_WIDTH = 512  # elements per partition in each transfer that starts the result
WIDEST = 2048  # columns of a row that move together
AHEAD = 4  # columns of points that are summed while an earlier one is written
WAITING = 6144  # columns of totals that may wait in SBUF for what their bins already hold


class Result(NKIObject):
    """The totals in HBM. They start as those of empty bins, a share at a time."""

    def __init__(self, size: int, width: int, dtype: str, op: str, scans: bool) -> None:
        self.sums = nl.ndarray((size, width), dtype=dtype, buffer=nl.shared_hbm)
        self.op = op
        self.scans = scans
        each = (size * width + nl.num_programs(0) - 1) // nl.num_programs(0)
        self.first = nl.program_id(0) * each
        self.stretches = spread(min(each, size * width - self.first), FILL_WIDTH)
        self.done = 0
        self.empty = tile((PARTITIONS, FILL_WIDTH), self.sums.dtype)
        nisa.memset(self.empty, IDENTITIES[op])

    def start(self, percent: int) -> None:
        """DMAs run in order, so these go between the sort's own, which would hold them up."""
        until = len(self.stretches) * percent // 100
        for position in range(self.done, until):
            first, partitions, width = self.stretches[position]
            stretch = self.sums.ap([[width, partitions], [1, width]], self.first + first)
            source = self.empty[0:partitions, 0:width]
            nisa.dma_copy(dst=stretch, src=source, dge_mode=nisa.dge_mode.none)
        self.done = max(self.done, until)


class Order(NKIObject):
    """This core's points of one group, sorted, in columns of 128."""

    def __init__(self, bins: Any, sources: Any, ranks: Any, size: int, squares: Squares) -> None:
        self.points, self.bins, following = in_order(bins, sources, ranks, squares)
        self.squares = squares
        self.tiles = self.points.shape[1]
        self.goes_on = tile(self.points.shape, nl.float32)
        nisa.tensor_tensor(self.goes_on, self.bins, following, nl.equal)
        last_lane = squares.identity[:, PARTITIONS - 1 : PARTITIONS]
        skipped = compared(self.goes_on, nl.multiply, float(size))
        if nl.program_id(0) == 0:  # it writes the bin in which the cores meet
            ending = skipped[:, self.tiles - 1 : self.tiles]
            nisa.scalar_tensor_tensor(ending, last_lane, nl.equal, 0.0, nl.multiply, ending)
        self.rows = tile(self.points.shape, nl.int32)
        nisa.tensor_tensor(self.rows, self.bins, skipped, nl.maximum)
        # The bin that a column leaves open is in its last partition. The others get -1.
        self.open = compared(self.bins, nl.add, 1.0)
        nisa.tensor_scalar(self.open, self.open, nl.multiply, last_lane, op1=nl.add, operand1=-1.0)


@nki.jit
def sorted_kernel(
    indices: Any,
    values: Any,
    take: Any,
    size: int,
    group_size: int,
    dtype: str,
    op: str,
    scans: bool,
    presorted: bool,
) -> Any:
    """(size, width) from values (n, width), and indices and `take` padded to 128 for each core."""
    width = values.shape[1]
    result = Result(size, width, dtype, op, scans)
    squares = Squares()
    for first in range(0, indices.shape[0], group_size):
        tiles = min(group_size, indices.shape[0] - first) // PARTITIONS
        grid = Grid(first, PARTITIONS, tiles, tiles, 1)
        bins = compared(load_numbers(indices, grid), nl.minimum, float(size))
        sources = ramp(first, tiles, 1, tiles) if take is None else load_numbers(take, grid)
        # Padding reads the last point again. Its bin is past the end, so its sum is not written.
        sources = compared(sources, nl.minimum, values.shape[0] - 1.0)
        result.start(70)
        share = tiles // nl.num_programs(0)
        if presorted:
            ranks = ramp(nl.program_id(0) * share, share, 1, tiles)
        else:
            ranks = count_ranks(bins, squares)
        order = Order(bins, sources, ranks, size, squares)
        result.start(95)
        for left in range(0, width, WIDEST):
            columns = (left, min(WIDEST, width - left))
            _reduce_columns(result, values, order, columns, first > 0)
    return result.sums


def _reduce_columns(result: Result, values: Any, order: Order, columns: Any, adds: bool) -> None:
    # An indirect write waits for every earlier access to its tensor, so reads go in batches.
    batch = min(8, WAITING // columns[1]) if adds else 1
    # Rows arrive where totals have just left. That paces the reads, which share GpSimd with the
    # writes, to one for each write.
    slots = []
    for _ in range(batch + AHEAD):
        slots.append(tile((PARTITIONS, columns[1]), nl.float32))
    totals: Any = None
    ready = []
    for column in range(order.tiles):
        before, totals = totals, slots[column % len(slots)]
        rows = totals if result.scans else totals.view(values.dtype)[:, 0 : columns[1]]
        nisa.dma_copy(dst=rows, src=addressed(values, order.points, column, columns))
        if result.scans:
            _scan(totals, before, order, column, result.op)
        else:
            _add_up(totals, rows, before, order, column)
        if column == 0 and columns[0] == 0:
            result.start(100)
            if nl.num_programs(0) > 1:
                meet_other_core(result.sums)
        is_last = column == order.tiles - 1
        if is_last and nl.num_programs(0) > 1:  # with the other core's part of the last bin
            merge(totals, from_other_core(totals), order.goes_on[:, column : column + 1], result.op)
        ready.append(totals)
        if is_last or len(ready) == len(slots) - 1:
            count = len(ready) if is_last else batch
            _write(result, order, column + 1 - len(ready), columns, ready[0:count], adds)
            ready = ready[count:]


def merge(totals: Any, other: Any, lanes: Any, op: str) -> None:
    """Take in `other` where the column `lanes` is 1. Times zero, an inf would become a NaN."""
    kept = tile(other.shape, nl.float32)
    if op == "sum":
        ones = compared(lanes, nl.multiply, -1.0, nl.int32)
        nisa.tensor_scalar(kept.view(nl.int32), other.view(nl.int32), nl.bitwise_and, ones)
    else:
        flags = compared(lanes, nl.add, 0.0, nl.uint8).ap([[1, PARTITIONS], [0, other.shape[1]]])
        nisa.select_reduce(kept, flags, other, IDENTITIES[op])
    nisa.tensor_tensor(totals, totals, kept, operator(op))


def _scan(totals: Any, before: Any, order: Order, column: int, op: str) -> None:
    """Turn each point's row into the total of its bin's rows so far, in doubling steps."""
    bins, width, squares = order.bins[:, column : column + 1], totals.shape[1], order.squares
    alike, earlier = as_row(bins, squares), tile((PARTITIONS, 1), nl.float32)
    nisa.scalar_tensor_tensor(alike, alike, nl.equal, bins, nl.multiply, squares.earlier)
    nisa.tensor_reduce(earlier, nl.add, alike, axis=1)
    moved = compared(totals, nl.add, 0.0)
    for step in (1, 2, 4, 8, 16, 32, 64):
        source = totals[0 : PARTITIONS - step, :]
        nisa.dma_copy(dst=moved[step:PARTITIONS, :], src=source, dge_mode=nisa.dge_mode.none)
        merge(totals, moved, compared(earlier, nl.greater_equal, float(step)), op)
    if before is not None:  # only from HBM can a DMA send one row to all partitions
        last = nl.ndarray((1, width), dtype=nl.float32, buffer=nl.private_hbm)
        nisa.dma_copy(dst=last, src=before[PARTITIONS - 1 : PARTITIONS, :])
        nisa.dma_copy(dst=moved, src=last.ap([[0, PARTITIONS], [1, width]]))
        previous = as_row(order.bins[:, column - 1 : column], squares)
        merge(totals, moved, compared(previous[:, PARTITIONS - 1 : PARTITIONS], nl.equal, bins), op)


def _add_up(totals: Any, rows: Any, before: Any, order: Order, column: int) -> None:
    """For each point of a column: the sum of its bin's rows, in this column and earlier ones."""
    bins = order.bins[:, column : column + 1]
    row = as_row(bins, order.squares)
    terms = [(compared(row, nl.equal, bins, mask_type(rows.dtype)), rows)]
    if before is not None:
        terms.append((compared(row, nl.equal, order.open[:, column - 1 : column]), before))
    banks = []
    for left in range(0, rows.shape[1], BANK):
        right = min(left + BANK, rows.shape[1])
        sums = nl.ndarray((PARTITIONS, right - left), dtype=nl.float32, buffer=nl.psum)
        for term in range(len(terms)):
            mask, moving = terms[term][0], terms[term][1][:, left:right]
            nisa.nc_matmul(sums, mask, moving, is_stationary_onezero=True, accumulate=term > 0)
        banks.append(sums)
    for bank in range(len(banks)):  # only now, as the totals overwrite the rows
        leave_psum(totals[:, bank * BANK : bank * BANK + banks[bank].shape[1]], banks[bank])


def leave_psum(dst: Any, sums: Any) -> None:
    """Before trn2, the Scalar engine's copy would turn subnormal sums into zeros."""
    exact = nisa.get_nc_version() >= nisa.nc_version.gen3
    nisa.tensor_copy(dst, sums, nisa.engine.scalar if exact else nisa.engine.vector)


def _write(
    result: Result, order: Order, first: int, columns: Any, ready: list[Any], adds: bool
) -> None:
    """The sort gives each bin to one core, which an estimate has no indices to check."""
    skip = nisa.oob_mode.skip
    if adds:
        for number in range(len(ready)):
            held = tile(ready[number].shape, nl.float32)
            nisa.memset(held, 0.0)
            bins = addressed(result.sums, order.rows, first + number, columns)
            nisa.dma_copy(dst=held, src=bins, oob_mode=skip)  # workbench: allow[not-checked]
            nisa.tensor_tensor(ready[number], ready[number], held, operator(result.op))
    for number in range(len(ready)):
        bins = addressed(result.sums, order.rows, first + number, columns)
        nisa.dma_copy(dst=bins, src=ready[number], oob_mode=skip)  # workbench: allow[not-checked]
