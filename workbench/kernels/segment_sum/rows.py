"""Segment sums of wide rows into many bins, such as the gradient of an embedding.

A group is a (128, tiles) tile of float32 bins. Each core ends with its own share of the sorted
order: core 0 from the lowest bin up, and core 1 from the highest down, so that they meet.

The points are sorted by bin, so a bin's rows arrive one after another. One matmul sums those among
128, another adds what the previous 128 left open, and only a bin's last row is written. So the
input is read once, and a bin is written once for each group of points.
"""

from __future__ import annotations

from typing import Any

import nki
import nki.isa as nisa
import nki.language as nl

from .onehot import mask_type, one_hot, ramp, weigh
from .shared import (
    BANK,
    PARTITIONS,
    NKIObject,
    before_lnc_module,
    float_type,
    meet_other_core,
    spread,
    tile,
    unsigned,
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


def compared(data: Any, op: Any, operand: Any, dtype: Any = nl.float32) -> Any:
    result = tile(data.shape, dtype)
    nisa.tensor_scalar(result, data, op, operand, engine=nisa.engine.vector)
    return result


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
    counts, signs = (
        tile((PARTITIONS, share, 3), nl.float32),
        tile((PARTITIONS, share, 2), nl.float32),
    )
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


def in_order(bins: Any, own_ranks: Any, squares: Squares) -> tuple[Any, Any, Any]:
    """This core's share of the sorted points: their numbers, their bins, and the next one's bin.

    Column t, partition p has the point at place `128 * t + p`. The point that was in partition p
    and column t of `bins` has the number `p * tiles + t`.
    """
    tiles, share = bins.shape[1], own_ranks.shape[1]
    places = _places(own_ranks, tiles)
    lanes = compared(places, nl.bitwise_and, PARTITIONS - 1, nl.int32)
    columns = compared(places, nl.right_shift, 7, nl.int32)
    facts = tile((PARTITIONS, 2, tiles), nl.float32)
    nisa.iota(facts[:, 0, :], [[1, tiles]], offset=0, channel_multiplier=tiles)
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
    return compared(moved[:, 0, 0:share], nl.add, 0.0), ordered[:, 0:share], shifted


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
    """The sums in HBM. They start as zeros or as `initial`, a share at a time."""

    def __init__(self, size: int, width: int, dtype: str, initial: Any) -> None:
        self.sums = nl.ndarray((size, width), dtype=float_type(dtype), buffer=nl.shared_hbm)
        self.initial = initial
        each = (size * width + nl.num_programs(0) - 1) // nl.num_programs(0)
        self.first = nl.program_id(0) * each
        self.stretches = spread(min(each, size * width - self.first), FILL_WIDTH)
        self.done = 0
        if initial is None:
            self.zeros = tile((PARTITIONS, FILL_WIDTH), self.sums.dtype)
            nisa.memset(self.zeros, 0.0)

    def start(self, percent: int) -> None:
        """DMAs run in order, so these go between the sort's own, which would hold them up."""
        until = len(self.stretches) * percent // 100
        for position in range(self.done, until):
            first, partitions, width = self.stretches[position]
            pattern, offset = [[width, partitions], [1, width]], self.first + first
            if self.initial is None:
                source = self.zeros[0:partitions, 0:width]
            else:
                source = self.initial.ap(pattern, offset)
            nisa.dma_copy(
                dst=self.sums.ap(pattern, offset), src=source, dge_mode=nisa.dge_mode.none
            )
        self.done = max(self.done, until)


class Order(NKIObject):
    """This core's points of one group, sorted, in columns of 128."""

    def __init__(self, bins: Any, ranks: Any, first: int, limits: Any, squares: Squares) -> None:
        last_point, size = limits
        numbers, self.bins, following = in_order(bins, ranks, squares)
        self.tiles = numbers.shape[1]
        # Padding reads the last point again. Its bin is past the end, so its sum is not written.
        self.points = tile(numbers.shape, nl.int32)
        nisa.tensor_scalar(
            self.points, numbers, nl.add, float(first), op1=nl.minimum, operand1=float(last_point)
        )
        self.goes_on = tile(numbers.shape, nl.float32)
        nisa.tensor_tensor(self.goes_on, self.bins, following, nl.equal)
        last_lane = squares.identity[:, PARTITIONS - 1 : PARTITIONS]
        skipped = compared(self.goes_on, nl.multiply, float(size))
        if nl.program_id(0) == 0:  # it writes the bin in which the cores meet
            ending = skipped[:, self.tiles - 1 : self.tiles]
            nisa.scalar_tensor_tensor(ending, last_lane, nl.equal, 0.0, nl.multiply, ending)
        self.rows = tile(numbers.shape, nl.int32)
        nisa.tensor_tensor(self.rows, self.bins, skipped, nl.maximum)
        # The bin that a column leaves open is in its last partition. The others get -1.
        self.open = compared(self.bins, nl.add, 1.0)
        nisa.tensor_scalar(self.open, self.open, nl.multiply, last_lane, op1=nl.add, operand1=-1.0)


@nki.jit
def sorted_kernel(
    indices: Any, values: Any, initial: Any, size: int, group_size: int, dtype: str
) -> Any:
    """(size, width) from values (n, width), and unsigned indices padded to 128 for each core."""
    points, width = values.shape
    result = Result(size, width, dtype, initial)
    squares = Squares()
    for first in range(0, indices.shape[0], group_size):
        tiles = min(group_size, indices.shape[0] - first) // PARTITIONS
        loaded = tile((PARTITIONS, tiles), indices.dtype)
        nisa.dma_copy(dst=loaded, src=indices.ap([[tiles, PARTITIONS], [1, tiles]], first))
        bins = compared(unsigned(loaded), nl.minimum, float(size))
        result.start(70)
        order = Order(bins, count_ranks(bins, squares), first, (points - 1, size), squares)
        result.start(95)
        for left in range(0, width, WIDEST):
            columns = (left, min(WIDEST, width - left))
            _sum_columns(result, values, order, columns, first > 0 or initial is not None, squares)
    return result.sums


def _sum_columns(
    result: Result, values: Any, order: Order, columns: Any, adds: bool, squares: Squares
) -> None:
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
        rows = totals.view(values.dtype)[:, 0 : columns[1]]
        nisa.dma_copy(dst=rows, src=_addressed(values, order.points, column, columns))
        _add_up(totals, rows, before, order, column, squares)
        if column == 0 and columns[0] == 0:
            result.start(100)
            if nl.num_programs(0) > 1:
                meet_other_core(result.sums)
        is_last = column == order.tiles - 1
        ready.append(_joined(totals, order) if is_last and nl.num_programs(0) > 1 else totals)
        if is_last or len(ready) == len(slots) - 1:
            count = len(ready) if is_last else batch
            _write(result.sums, order, column + 1 - len(ready), columns, ready[0:count], adds)
            ready = ready[count:]


def _joined(totals: Any, order: Order) -> Any:
    """The last totals, with the other core's part of the bin in which the two meet."""
    theirs, meets = from_other_core(totals), order.goes_on[:, order.tiles - 1 : order.tiles]
    nisa.scalar_tensor_tensor(theirs, theirs, nl.multiply, meets, nl.add, totals)
    return theirs


def _add_up(
    totals: Any, rows: Any, before: Any, order: Order, column: int, squares: Squares
) -> None:
    """For each point of a column: the sum of its bin's rows, in this column and earlier ones."""
    bins = order.bins[:, column : column + 1]
    row = as_row(bins, squares)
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
    # Before trn2, the Scalar engine's copy would turn subnormal sums into zeros.
    exact = nisa.get_nc_version() >= nisa.nc_version.gen3
    engine = nisa.engine.scalar if exact else nisa.engine.vector
    for bank in range(len(banks)):  # only now, as the totals overwrite the rows
        left = bank * BANK
        nisa.tensor_copy(totals[:, left : left + banks[bank].shape[1]], banks[bank], engine)


def _write(sums: Any, order: Order, first: int, columns: Any, ready: list[Any], adds: bool) -> None:
    """The sort gives each bin to one core, which an estimate has no indices to check."""
    skip = nisa.oob_mode.skip
    if adds:
        for number in range(len(ready)):
            held = tile(ready[number].shape, nl.float32)
            nisa.memset(held, 0.0)
            bins = _addressed(sums, order.rows, first + number, columns)
            nisa.dma_copy(dst=held, src=bins, oob_mode=skip)  # workbench: allow[not-checked]
            nisa.tensor_tensor(ready[number], ready[number], held, nl.add)
    for number in range(len(ready)):
        bins = _addressed(sums, order.rows, first + number, columns)
        nisa.dma_copy(dst=bins, src=ready[number], oob_mode=skip)  # workbench: allow[not-checked]


def _addressed(matrix: Any, rows: Any, column: int, columns: Any) -> Any:
    """The `columns`, a (first, count), of the rows that one column of `rows` names."""
    pattern = [[matrix.shape[1], PARTITIONS], [1, columns[1]]]
    return matrix.ap(
        pattern, columns[0], vector_offset=rows[:, column : column + 1], indirect_dim=0
    )
