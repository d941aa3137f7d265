"""Segment sums of wide rows into many bins, such as the gradient of an embedding.

The points are sorted by bin, so a bin's rows arrive one after another. One matmul sums those among
128, another adds what the previous 128 left open, and only a bin's last row is written. So the
input is read once, and a bin is written once for each group of points.
"""

from __future__ import annotations

from typing import Any

import nki
import nki.isa as nisa
import nki.language as nl

from .onehot import mask_type
from .points import BANK, PARTITIONS, tile, unsigned
from .sorting import Squares, as_row, compared, count_ranks, from_other_core, in_order
from .totals import float_type, spread

FILL_WIDTH = 512  # elements per partition in each transfer that starts the result
WIDEST = 2048  # columns of a row that move together
AHEAD = 4  # columns of points that are summed while an earlier one is written
WAITING = 6144  # columns of totals that may wait in SBUF for what their bins already hold


class Result(nl.NKIObject):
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


class Order(nl.NKIObject):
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
                nisa.core_barrier(result.sums, (0, 1))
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
