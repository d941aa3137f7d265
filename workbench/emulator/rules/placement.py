"""Where a compute engine can reach a tile: its partitions, its pattern and its indirection."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from workbench.core.platform.ops import OPS
from workbench.core.platform.targets import PARTITIONS, QUADRANT
from workbench.core.trace import ON_CHIP
from workbench.emulator.machine.call import Call
from workbench.emulator.machine.cores import OPERAND
from workbench.emulator.machine.memory import Tensor

GPSIMD_GROUP = 16  # the partitions of one GpSimd processor

FREE_DIMENSIONS = 4  # the most that any instruction steps through


def first_partition(tile: Tensor) -> int:
    """The compiler starts a tile on a quadrant, so for the rules here it may as well be at 0."""
    address = tile._region.buffer.address
    return tile._region.first_partition + (address[0] if address else 0)


def gathers(*tiles: Tensor) -> bool:
    """Whether any of the tiles is an `.indirect()` view."""
    return any(tile._region.indirect == "free" for tile in tiles)


def is_plain(tile: Tensor, depth: int) -> bool:
    """Whether it is the usual kind of tile, which no rule here can refuse."""
    buffer, _, itemsize, shape, strides, offset, indirect, _ = tile._region
    return (
        offset * itemsize < buffer.row_bytes == strides[0] * itemsize
        and shape[0] <= PARTITIONS
        and len(shape) <= 1 + depth
        and not (indirect or buffer.address or 0 in strides)
    )


def check_placement(call: Call, label: str, operands: Mapping[str, Any], depth: int) -> None:
    """The rules that every operand of a compute instruction obeys."""
    tile = operands[label]
    if tile._space not in ON_CHIP:
        return
    region, op = tile._region, OPS[call.op]
    count = region.shape[0]
    if count > PARTITIONS:
        call.broke(
            "partition-count", f"{label} has {count} partitions and the limit is {PARTITIONS}"
        )
    else:
        check_start(call, label, tile, count)
    if count > 1 and region.strides[0] == 0:
        report_partition_broadcast(call, label, count)
    elif count > 1 and region.strides[0] * region.itemsize != region.buffer.row_bytes:
        problem = f"{label} skips partitions, but an engine takes adjacent ones (NCC_IBIR158)"
        call.broke("partition-step", problem)
    if len(region.shape) > 1 + depth and (deep := _strided_dimensions(tile)) > depth:
        rule = "too-many-free-dimensions" if deep > FREE_DIMENSIONS else "deep-operand"
        call.broke(rule, f"{label} steps through {deep} free dimensions, and may take {depth}")
    if region.indirect == "scalar":
        in_matmul = op.kind == "matmul" and tile._space == "sbuf"
        rule = "matmul-at-run-time-offset" if in_matmul else "compute-at-run-time-offset"
        call.broke(rule, f"{label} lies at a run-time offset, which this compiler refuses here")
        if label != "dst" and tile._space == "sbuf":
            call.broke("read-at-run-time-offset", f"{label} lies at a run-time offset in SBUF")
            by_register = not isinstance(getattr(tile._indirection, "index", None), Tensor)
            if by_register and region.offset * region.itemsize % region.buffer.row_bytes:
                call.broke("offset-beside-register", f"{label} has both kinds of offset")
    if region.indirect == "free":
        _check_indirect(call, label, operands)
    elif label == "dst" and not op.may_discard_dst:
        _check_overwrites(call, tile)


def _check_overwrites(call: Call, dst: Tensor) -> None:
    if any(n > 1 and not stride for n, stride in zip(dst.shape[1:], dst.strides[1:], strict=True)):
        call.broke(
            "undocumented-result",
            f"dst has strides {dst.strides}, so it writes an element several times. The docs do "
            "not say what stays there. Give each result a place of its own",
        )


def check_start(call: Call, label: str, tile: Tensor, count: int) -> None:
    start = first_partition(tile)
    step = QUADRANT if count <= QUADRANT else 2 * QUADRANT if count <= 2 * QUADRANT else PARTITIONS
    if start % step:
        starts = " or ".join(map(str, range(0, PARTITIONS, step)))
        call.broke(
            "partition-start",
            f"{label} starts at partition {start}, but an access to {count} of them must start at "
            f"{starts}",
        )


def expect_one_base(call: Call, rule: str, **inputs: Any) -> None:
    """The engine has one partition base for all that it reads from SBUF."""
    starts = {
        label: first_partition(tile) if tile._region.offset or tile._region.buffer.address else 0
        for label, tile in inputs.items()
        if isinstance(tile, Tensor) and tile._space == "sbuf"
    }
    if len(set(starts.values())) > 1 and not any(start % QUADRANT for start in starts.values()):
        listed = " and ".join(f"{label} at partition {start}" for label, start in starts.items())
        call.broke(rule, f"inputs in SBUF must start at one partition, but there is {listed}")


def report_partition_broadcast(call: Call, label: str, partitions: int) -> None:
    call.broke(
        "partition-broadcast",
        f"{label} has one partition against {partitions}. That simulates, but no engine "
        "broadcasts across partitions",
    )


def _strided_dimensions(tile: Tensor) -> int:
    """The free dimensions that are left once contiguous neighbours are merged."""
    dimensions, reach = 0, None
    for count, stride in zip(tile.shape[:0:-1], tile._region.strides[:0:-1], strict=True):
        if count > 1:
            dimensions += stride != reach
            reach = stride * count
    return dimensions


def _check_indirect(call: Call, label: str, tiles: Mapping[str, Any]) -> None:
    inputs = OPS[call.op].indirect_operands
    if not inputs or label not in ("dst", *inputs):
        others = f"Only dst and {' and '.join(inputs)} can" if inputs else "No operand here can"
        call.broke(
            "misplaced-indirect-view",
            f"{label} cannot be an .indirect() view. {others}: gather it with tensor_copy first",
        )
        return
    index = index_tile(tiles[label])
    if first_partition(index) % QUADRANT:
        call.broke(
            "misplaced-indirect-view",
            f"the index of {label} starts at partition {first_partition(index)}, but must start "
            f"at a multiple of {QUADRANT}",
        )
    beside = inputs[0] if label == "dst" else label
    anchor = tiles[beside] if isinstance(tiles[beside], Tensor) else None
    if label == "dst" and anchor is not None and anchor._space == "psum":
        anchor, beside = (index_tile(anchor) if gathers(anchor) else None), f"the index of {beside}"
    placed = anchor is not None and anchor._region.buffer.address and index._region.buffer.address
    if anchor is not None and placed and first_partition(anchor) != first_partition(index):
        call.broke(
            "misplaced-indirect-view",
            f"the index of {label} starts at partition {first_partition(index)}, but must start "
            f"with {beside}, at {first_partition(anchor)}",
        )


def index_tile(tile: Tensor) -> Tensor:
    assert tile._indirection is not None and isinstance(tile._indirection.index, Tensor)
    return tile._indirection.index


def check_scalar_scatter(call: Call, dst: Tensor) -> None:
    if dst._space == "psum" and gathers(dst):
        call.broke(
            "misplaced-indirect-view", "the Scalar engine cannot scatter into PSUM. Put dst in SBUF"
        )


def partition_runs(tile: Tensor, partitions: list[int]) -> tuple[Tensor, ...]:
    """A view for each run of adjacent `partitions`, so that the trace lists only those."""
    if tile._indirection is not None:
        return (tile,)
    wanted = set(partitions)
    starts = sorted(p for p in wanted if p - 1 not in wanted)
    stops = sorted(p + 1 for p in wanted if p + 1 not in wanted)
    return tuple(tile[start:stop] for start, stop in zip(starts, stops, strict=True))


def expect_whole_groups(call: Call, label: str, tile: Tensor) -> None:
    if tile.shape[0] % GPSIMD_GROUP:
        call.stop(
            OPERAND,
            f"{label} has {tile.shape[0]} partitions, but needs a multiple of {GPSIMD_GROUP}, "
            "the partitions of one GpSimd processor. Pad it",
        )


def unwind_groups(rows: np.ndarray) -> np.ndarray:
    """One list for each GpSimd processor, read down its 16 partitions a column at a time."""
    groups = len(rows) // GPSIMD_GROUP
    return rows.reshape(groups, GPSIMD_GROUP, -1).transpose(0, 2, 1).reshape(groups, -1)
