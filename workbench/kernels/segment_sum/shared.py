"""What every reduction starts and ends with: loading its points, and joining its parts.

The engines add in float32 and a one-hot product multiplies by zero, so a row of values is summed
as one or more *planes* that survive both. The encoding says which:

count         no values; every point weighs 1
plain         the values themselves
guarded       the finite values, a flag for +inf or NaN, and a flag for -inf or NaN
bytes         each byte of an unsigned integer, lowest first
signed_bytes  the same, with the top byte signed
"""

from __future__ import annotations

from typing import Any

import nki
import nki.collectives as ncc
import nki.isa as nisa
import nki.language as nl

NKIObject: Any = getattr(nl, "NKIObject", object)  # the parser needs it; NKI 0.8 does not list it
PARTITIONS = 128
BANK = 512  # float32 elements in a PSUM bank, and so in a matmul's moving operand
LONG_ROW = 64  # columns
FLOAT32_MAX = 3.4028234663852886e38
IDENTITIES = {"sum": 0.0, "max": float("-inf"), "min": float("inf")}


class Reduction(NKIObject):
    """A launch's operands, and the float32 partial sums into which its parts are reduced.

    indices: (n,), one group's after another's. Each group has bins of its own.
    values: (rows, n), or (rows, n * planes) bytes, or None to count.
        With `points_first` they are (n, rows), or (n, rows * planes) bytes.
    take: None, or (n,) with `points_first`: the place in `values` of each point.
    """

    def __init__(self, indices: Any, values: Any, take: Any, layout: Any) -> None:
        self.indices = indices
        self.values = values
        self.take = take
        shape, split, op, encoding, dtype, points_first = layout
        self.groups = shape[0]
        self.rows = shape[1]
        self.planes = shape[2]
        self.bins = shape[3]
        self.parts = split[0]  # on each core
        self.shards = split[1]
        self.halves = split[2]  # 2 where a total can outgrow float32's integers
        self.op = op
        self.encoding = encoding
        self.dtype = dtype
        self.points_first = points_first
        self.cores = nl.num_programs(0)
        self.core = nl.program_id(0)
        self.slots = self.cores * self.parts
        # With one slot the partial sums may be the output. Two cores both read them.
        self.is_final = self.slots == 1 and self.shards == 1 and self.dtype == "float32"
        self.partials = nl.ndarray(
            (self.slots, self.groups * self.rows * self.planes * self.bins),
            dtype=nl.float32,
            buffer=nl.shared_hbm if self.is_final or self.cores > 1 else nl.private_hbm,
            name="partials",
        )


class Piece(NKIObject):
    """Some rows of one part: a stretch of points, and where in the partials its sums go."""

    def __init__(
        self, reduction: Reduction, group: int, part: int, first_row: int, rows: int
    ) -> None:
        slot = reduction.core * reduction.parts + part
        self.points = reduction.indices.shape[0] // (reduction.groups * reduction.slots)
        self.first_point = (group * reduction.slots + slot) * self.points
        self.first_row = first_row
        self.rows = rows
        self.planes = rows * reduction.planes
        row = (slot * reduction.groups + group) * reduction.rows + first_row
        self.offset = row * reduction.planes * reduction.bins


class Grid(NKIObject):
    """The points of one tile: lane p, column t holds point first + p * lane_step + t * step."""

    def __init__(self, first: int, lanes: int, lane_step: int, columns: int, step: int) -> None:
        self.first = first
        self.lanes = lanes
        self.lane_step = lane_step
        self.columns = columns
        self.step = step


def before_lnc_module() -> bool:
    """Whether NKI is older than 0.8. Its parser compares strings, and "0.10" comes before "0.3"."""
    return nki.__version__ >= "0.3" and nki.__version__ < "0.8"


def meet_other_core(shared: Any) -> None:
    if before_lnc_module():
        nisa.core_barrier(shared, (0, 1))
    else:
        nki.lnc.core_barrier(shared, (0, 1))


def tile(shape: tuple[int, ...], dtype: Any) -> Any:
    return nl.ndarray(shape, dtype=dtype, buffer=nl.sbuf)


def operator(op: str) -> Any:
    if op == "sum":
        return nl.add
    return nl.maximum if op == "max" else nl.minimum


def compared(data: Any, op: Any, operand: Any, dtype: Any = nl.float32) -> Any:
    result = tile(data.shape, dtype)
    nisa.tensor_scalar(result, data, op, operand, engine=nisa.engine.vector)
    return result


def blocks(piece: Piece, columns: int) -> list[Grid]:
    """A piece's points in tiles of all partitions, each contiguous in HBM."""
    found = []
    total = piece.points // PARTITIONS
    for done in range(0, total, columns):
        width = min(columns, total - done)
        found.append(Grid(piece.first_point + done * PARTITIONS, PARTITIONS, width, width, 1))
    return found


def load(dst: Any, src: Any, contiguous: bool) -> None:
    """Prebuilt descriptors start soonest, but a strided load would need one for every point."""
    mode = nisa.dge_mode.none if contiguous else nisa.dge_mode.unknown
    nisa.dma_copy(dst=dst, src=src, dge_mode=mode)


def load_numbers(numbers: Any, grid: Grid) -> Any:
    """(lanes, columns), from a tensor with one number for each point."""
    loaded = tile((grid.lanes, grid.columns), numbers.dtype)
    pattern = [[grid.lane_step, grid.lanes], [grid.step, grid.columns]]
    load(loaded, numbers.ap(pattern, grid.first), grid.step == 1)
    return loaded


def addressed(matrix: Any, rows: Any, column: int, columns: Any) -> Any:
    """The `columns`, a (first, count), of the rows that one column of `rows` names."""
    pattern = [[matrix.shape[1], rows.shape[0]], [1, columns[1]]]
    return matrix.ap(
        pattern, columns[0], vector_offset=rows[:, column : column + 1], indirect_dim=0
    )


def load_bins(reduction: Reduction, grid: Grid) -> Any:
    """Each point's bin, unsigned. A dropped point's is past the last bin, or in the padding."""
    bins = load_numbers(reduction.indices, grid)
    if bins.dtype == nl.uint8:
        return bins
    return bins.view(nl.uint16 if bins.dtype == nl.int16 else nl.uint32)


def load_planes(reduction: Reduction, piece: Piece, grid: Grid) -> Any:
    """(lanes, planes, columns): the points' weights, in a type that the Tensor engine takes."""
    if reduction.encoding == "count":
        ones = tile((grid.lanes, 1, grid.columns), nl.float16)
        nisa.memset(ones, 1.0)
        return ones
    if reduction.encoding == "plain":
        return load_values(reduction, piece, grid)
    if reduction.encoding == "guarded":
        return set_infinities_apart(load_values(reduction, piece, grid))
    return load_bytes(reduction, piece, grid)


def load_values(reduction: Reduction, piece: Piece, grid: Grid) -> Any:
    """(lanes, rows, columns), in the values' own type."""
    raw, shape = load_raw(reduction, piece, grid, 1), (grid.lanes, piece.rows, grid.columns)
    if not reduction.points_first:
        return raw.reshape(shape)
    values = tile(shape, raw.dtype)
    nisa.tensor_copy(values, by_row(raw, True, 0, raw.dtype), nisa.engine.vector)
    return values


def load_bytes(reduction: Reduction, piece: Piece, grid: Grid) -> Any:
    raw, width = load_raw(reduction, piece, grid, reduction.planes), reduction.planes
    planes = tile((grid.lanes, piece.planes, grid.columns), nl.float16)
    for byte in range(width):
        signed = reduction.encoding == "signed_bytes" and byte == width - 1
        digits = by_row(raw, reduction.points_first, byte, nl.int8 if signed else nl.uint8)
        nisa.tensor_copy(plane(planes, width, byte), digits, nisa.engine.vector)
    return planes


def load_raw(reduction: Reduction, piece: Piece, grid: Grid, width: int) -> Any:
    """(lanes, rows, columns, width), or (lanes, columns, rows, width) if the points come first."""
    values, rows, columns = reduction.values, piece.rows, grid.columns
    if not reduction.points_first:
        raw, pitch = tile((grid.lanes, rows, columns, width), values.dtype), values.shape[1]
        # One row of a block is a single run in HBM, which moves faster if it is long enough.
        together = 1 if columns >= LONG_ROW else rows
        lanes, points = [grid.lane_step * width, grid.lanes], [grid.step * width, columns]
        for row in range(0, rows, together):
            offset = (piece.first_row + row) * pitch + grid.first * width
            source = values.ap([lanes, [pitch, together], points, [1, width]], offset)
            load(raw[:, row : row + together, :, :], source, grid.step == 1)
        return raw
    raw, pitch = tile((grid.lanes, columns, rows * width), values.dtype), values.shape[1]
    if reduction.take is not None:
        gather(raw, values, load_numbers(reduction.take, grid), piece.first_row * width)
    else:
        lanes, points = [grid.lane_step * pitch, grid.lanes], [grid.step * pitch, columns]
        offset = grid.first * pitch + piece.first_row * width
        source = values.ap([lanes, points, [1, rows * width]], offset)
        load(raw, source, grid.step == 1 and rows == reduction.rows)
    return raw.reshape((grid.lanes, columns, rows, width))


def by_row(raw: Any, points_first: bool, byte: int, dtype: Any) -> Any:
    """One element of each value that `load_raw` gave, as (lanes, rows, columns)."""
    lanes, outer, inner, width = raw.shape
    slow, fast = [inner * width, outer], [width, inner]
    axes = [fast, slow] if points_first else [slow, fast]
    return raw.ap([[outer * inner * width, lanes], axes[0], axes[1]], byte, dtype=dtype)


def gather(rows: Any, table: Any, places: Any, left: int) -> None:
    """Fill (lanes, columns, width) from the rows of `table` at `places`, from column `left` on."""
    for column in range(rows.shape[1]):
        source = addressed(table, places, column, (left, rows.shape[2]))
        nisa.dma_copy(dst=rows[:, column, :], src=source)


def set_infinities_apart(values: Any) -> Any:
    lanes, rows, columns = values.shape
    planes = tile((lanes, rows * 3, columns), values.dtype)
    # NaN fails every comparison, so it raises both flags, and they sum as inf - inf does.
    flag_unless(plane(planes, 3, 1), values, nl.less_equal, FLOAT32_MAX)
    flag_unless(plane(planes, 3, 2), values, nl.greater_equal, -FLOAT32_MAX)
    finite = tile(values.shape, nl.uint8)
    nisa.tensor_tensor(finite, plane(planes, 3, 1), plane(planes, 3, 2), nl.add)
    nisa.tensor_scalar(finite, finite, nl.equal, 0.0)
    nisa.memset(plane(planes, 3, 0), 0.0)
    nisa.tensor_copy_predicated(plane(planes, 3, 0), values, finite)
    return planes


def flag_unless(flags: Any, values: Any, comparison: Any, bound: float) -> None:
    nisa.tensor_scalar(flags, values, comparison, bound, op1=nl.equal, operand1=0.0)


def plane(planes: Any, per_row: int, which: int) -> Any:
    """One plane of every row."""
    lanes, count, columns = planes.shape
    rows = [per_row * columns, count // per_row]
    return planes.ap([[count * columns, lanes], rows, [1, columns]], which * columns)


HALF = 4096.0  # a whole number is high * HALF + low; 4,096 such halves add up exactly
ROUNDER = 12582912.0  # adding 1.5 * 2^23 rounds a float32 to a whole number
TILE_ELEMENTS = 4096
SLOTS_PER_TILE = 64


def total(reduction: Reduction) -> Any:
    """(halves, groups * rows * planes * bins): the sums, or their low and high halves.

    Two cores also return their partial sums, as some compilers refuse any other shared tensor.
    """
    if reduction.is_final:
        return reduction.partials
    if reduction.cores > 1:
        meet_other_core(reduction.partials)
    shape = (reduction.halves, reduction.partials.shape[1])
    sums = nl.ndarray(shape, dtype=reduction.dtype, buffer=nl.shared_hbm, name="sums")
    if reduction.shards == 1:
        add_slots(reduction, sums)
    else:
        add_ranks(reduction, sums)
    return (sums, reduction.partials) if reduction.cores > 1 else sums


def spread(count: int, widest: int) -> list[tuple[int, int, int]]:
    """Tiles (first, partitions, width) that cover `count` consecutive items."""
    found = []
    first = 0
    while first < count:
        left = count - first
        width = min(widest, (left + PARTITIONS - 1) // PARTITIONS)
        partitions = min(PARTITIONS, left // width)
        found.append((first, partitions, width))
        first += partitions * width
    return found


def add_slots(reduction: Reduction, sums: Any) -> None:
    size, halves = reduction.partials.shape[1], reduction.halves
    tiles = spread(size, TILE_ELEMENTS // min(reduction.slots, SLOTS_PER_TILE))
    for position in range(reduction.core, len(tiles), reduction.cores):
        first, partitions, width = tiles[position]
        running = tile((partitions, halves, width), nl.float32)
        for slot in range(0, reduction.slots, SLOTS_PER_TILE):
            slots = min(SLOTS_PER_TILE, reduction.slots - slot)
            terms = tile((partitions, halves, slots, width), nl.float32)
            pattern = [[width, partitions], [size, slots], [1, width]]
            source = reduction.partials.ap(pattern, slot * size + first)
            nisa.dma_copy(dst=terms[:, 0, :, :], src=source)
            if halves == 2:
                split(terms[:, 0, :, :], terms[:, 1, :, :])
            lanes = [halves * slots * width, partitions]
            by_slot = terms.ap([lanes, [slots * width, halves], [1, width], [width, slots]])
            reduce_last_axis(running, by_slot, slot > 0, reduction.op)
        result = sums.ap([[width, partitions], [size, halves], [1, width]], first)
        nisa.dma_copy(dst=result, src=running)


def add_ranks(reduction: Reduction, sums: Any) -> None:
    """A collective adds in float32, and may not touch an output. Two cores share its tensors."""
    space = nl.shared_hbm if reduction.cores > 1 else nl.private_hbm
    own = nl.ndarray(sums.shape, dtype=nl.float32, buffer=space, name="own_sums")
    everyone = nl.ndarray(sums.shape, dtype=nl.float32, buffer=space, name="all_sums")
    add_slots(reduction, own)
    if reduction.cores > 1:
        meet_other_core(own)
    ranks = []
    for rank in range(reduction.shards):
        ranks.append(rank)
    group = ncc.ReplicaGroup([ranks])
    ncc.all_reduce(srcs=[own], dsts=[everyone], replica_group=group, op=operator(reduction.op))
    if reduction.core == 0:
        nisa.dma_copy(dst=sums, src=everyone)


def split(low: Any, high: Any) -> None:
    """Leave in `low` what remains of it after the nearest multiple of HALF, `high` * HALF."""
    nisa.tensor_scalar(high, low, nl.multiply, 1 / HALF, op1=nl.add, operand1=ROUNDER)
    nisa.tensor_scalar(high, high, nl.subtract, ROUNDER)
    nisa.scalar_tensor_tensor(low, high, nl.multiply, -HALF, nl.add, low)


def reduce_last_axis(running: Any, terms: Any, accumulate: bool, op: str = "sum") -> None:
    """Reduce the last axis of `terms` into `running`, or on top of it."""
    sums = tile(running.shape, nl.float32) if accumulate else running
    nisa.tensor_reduce(sums, operator(op), terms, axis=len(terms.shape) - 1)
    if accumulate:
        nisa.tensor_tensor(running, running, sums, operator(op))
