"""Rewrites a loop to make fewer, larger calls, as far as the tensors' own shapes allow."""

from collections import Counter, defaultdict
from dataclasses import replace
from itertools import pairwise

from workbench.analysis.timing.passes import with_regions
from workbench.analysis.timing.trials import Rewrite
from workbench.core.platform.targets import Target
from workbench.core.trace import ON_CHIP, Buffer, Instruction, Region, Trace

Users = dict[Buffer, list[int]]


def users_of(trace: Trace) -> Users:
    users: Users = defaultdict(list)
    for position, instruction in enumerate(trace):
        for buffer in {region.buffer for region in instruction.regions}:
            users[buffer].append(position)
    return users


def ends(dma: Instruction) -> tuple[Region, Region] | None:
    """The tile and the part of HBM of a plain load or store."""
    if not (dma.traits.kind == "dma" and dma.traits.copies and len(dma.regions) == 2):
        return None
    tile, far = sorted(dma.regions, key=lambda region: region.buffer.space not in ON_CHIP)
    is_plain = not (tile.indirect or far.indirect or tile.buffer.address or dma.meeting)
    crosses = tile.buffer.space in ON_CHIP and far.buffer.space not in ON_CHIP
    return (tile, far) if is_plain and crosses and tile.shape[0] == far.shape[0] else None


def _batches(trace: Trace, dmas: list[int], most: int) -> list[list[int]]:
    """Up to `most` of a core's DMAs in a row, which go through one tensor by their usual step."""
    far = [pair[1] for position in dmas if (pair := ends(trace[position]))]
    if len(far) < len(dmas):
        return []
    steps = [b.offset - a.offset if a.buffer is b.buffer else 0 for a, b in pairwise(far)]
    usual = Counter(steps).most_common(1)[0][0]
    cores = [(trace[position].rank, trace[position].core) for position in dmas]
    batches = [dmas[:1]]
    for position, step, (last_core, core) in zip(dmas[1:], steps, pairwise(cores), strict=True):
        if step == usual > 0 and core == last_core and len(batches[-1]) < most:
            batches[-1].append(position)
        else:
            batches.append([position])
    return [batch for batch in batches if len(batch) > 1]


def _in_joint_tile(region: Region, joint: Buffer, slot: int) -> Region:
    """Its place once its buffer is one of several that lie side by side in `joint`."""
    row, joint_row = (b.row_bytes // region.itemsize for b in (region.buffer, joint))
    partition, column = divmod(region.offset, row)
    strides = (region.strides[0] // row * joint_row, *region.strides[1:])
    offset = partition * joint_row + slot * row + column
    return region._replace(buffer=joint, strides=strides, offset=offset)


def joined_dmas(trace: Trace, users: Users, dmas: list[int], most: int) -> tuple[Rewrite, int]:
    """Each batch of DMAs becomes one, whose tile the rest slices. Also gives the largest batch."""
    changed: dict[int, Instruction] = {}
    dropped: list[int] = []
    largest = 0
    for batch in _batches(trace, dmas, most):
        is_load = trace[batch[0]].writes[0].buffer.space in ON_CHIP
        near, far = (-1, 0) if is_load else (0, -1)
        tiles = [trace[position].regions[near].buffer for position in batch]
        tensor = trace[batch[0]].regions[far].buffer
        if tensor.role == "local" and any(  # moving a DMA past these would change what it moves
            trace[p].regions[near].buffer is tensor
            for p in users[tensor]
            if batch[0] < p < batch[-1]
        ):
            continue
        if len(set(tiles)) == len(tiles) and len({tile.row_bytes for tile in tiles}) == 1:
            joint = replace(tiles[0], row_bytes=tiles[0].row_bytes * len(batch))
            for slot, tile in enumerate(tiles):
                for position in users[tile]:
                    user = changed.get(position, trace[position])
                    moved = [
                        _in_joint_tile(r, joint, slot) if r.buffer is tile else r
                        for r in user.regions
                    ]
                    changed[position] = with_regions(user, moved)
        first, second = (changed.get(position, trace[position]) for position in batch[:2])
        one, other = first.regions[near], second.regions[near]
        apart = (other.offset - one.offset) * one.itemsize
        if one.buffer is other.buffer and 0 < apart * (len(batch) - 1) < one.buffer.row_bytes:
            stacked = [
                a._replace(
                    shape=(a.shape[0], len(batch), *a.shape[1:]),
                    strides=(a.strides[0], b.offset - a.offset, *a.strides[1:]),
                )
                for a, b in zip(first.regions, second.regions, strict=True)
            ]
            kept = batch[0] if is_load else batch[-1]
            changed[kept] = with_regions(first, stacked)
            dropped += (position for position in batch if position != kept)
            largest = max(largest, len(batch))
    return {**changed, **dict.fromkeys(dropped)}, largest


def _iteration(trace: Trace, users: Users, dma: int, taller: bool) -> tuple[list[int], set[Buffer]]:
    """The instructions that a DMA's tile leads to, and their tiles, which would grow with it."""
    width = trace[dma].writes[0].free_size
    positions, tiles = [dma], set()
    for position in positions:
        first_streamed = trace[position].traits.kind == "matmul"  # not the stationary operand
        for region in trace[position].regions[first_streamed:]:
            tile, size = region.buffer, region.free_size
            is_as_wide = size == width or 1 < width < size
            fills = is_as_wide and 2 * size * region.itemsize >= tile.row_bytes
            if tile.space in ON_CHIP and tile not in tiles and (taller or fills):
                tiles.add(tile)
                positions += set(users[tile]).difference(positions)
    return sorted(positions), tiles


def _taller(region: Region, following: Region, times: int, tile: Buffer | None) -> Region | None:
    rows = region.shape[0]
    goes_on = region.buffer.space not in ON_CHIP and following.buffer is region.buffer
    if tile or (goes_on and following.offset - region.offset == rows * region.strides[0]):
        return region._replace(
            buffer=tile or region.buffer, shape=(rows * times, *region.shape[1:])
        )
    return None


def _wider(
    region: Region, following: Region, times: int, tile: Buffer | None, is_flat: bool
) -> Region | None:
    """With `is_flat`, rows mean nothing, so a contiguous piece of HBM may be cut anew."""
    (*outer, last), (*steps, step) = region.shape, region.strides
    apart = following.offset - region.offset if following.buffer is region.buffer else None
    wide = region._replace(shape=(*outer, last * times))
    if tile or (is_flat and apart == region.size and steps == [last]):
        strides = (*(stride * times for stride in steps), step)
        return wide._replace(buffer=tile or region.buffer, strides=strides)
    return wide if apart == last * step else None


def _grown(
    pairs: list[tuple[Instruction, Instruction]], tiles: set[Buffer], times: int, taller: bool
) -> list[Instruction] | None:
    """One iteration on larger tiles, from its instructions, each beside the next iteration's."""
    growth = "partitions" if taller else "row_bytes"
    larger = {tile: replace(tile, **{growth: getattr(tile, growth) * times}) for tile in tiles}
    columns = [r.free_size == 1 for i, _ in pairs for r in i.regions]
    is_flat = all(i.engine != "tensor" for i, _ in pairs) and (all(columns) or not any(columns))
    if all(columns) and not taller and any(len(i.reads) > 1 + i.traits.pairwise for i, _ in pairs):
        return None  # such an operand is a value for each partition, and cannot be wider
    result = []
    for first, second in pairs:
        op = first.traits
        if first.stack != second.stack or op.transposes or (taller and first.engine == "tensor"):
            return None
        regions = []
        for at, (one, other) in enumerate(zip(first.regions, second.regions, strict=True)):
            # A value for each partition serves a wider tile if it is the same for both halves.
            same = one.offset == other.offset or at >= len(first.reads)
            serves = one.free_size == 1 and one.buffer is other.buffer and same and not all(columns)
            if one.indirect or one.buffer.address:
                grown = None
            elif taller:
                grown = _taller(one, other, times, larger.get(one.buffer))
            elif serves or (op.kind, at) == ("matmul", 0):
                grown = one
            else:
                grown = _wider(one, other, times, larger.get(one.buffer), is_flat)
            if grown is None:
                return None
            regions.append(grown)
        result.append(with_regions(first, regions))
    return result


def larger_iterations(
    trace: Trace, users: Users, dmas: list[int], most: int, taller: bool, target: Target
) -> tuple[Rewrite, int]:
    """The iterations of each batch of DMAs become one. Also gives the largest batch."""
    positions, tiles = _iteration(trace, users, dmas[len(dmas) // 2], taller)
    if len(set(dmas).intersection(positions)) > 1:  # the iterations share a tile
        return {}, 0
    for tile in tiles:
        if tile.space == "psum" and not taller:
            most = min(most, target.psum_bank_bytes // tile.row_bytes)
    rewrite: Rewrite = {}
    largest = 0
    for batch in _batches(trace, dmas, most):
        (own, tiles), *rest = (_iteration(trace, users, dma, taller) for dma in batch)
        if any(len(other) != len(own) or own[0] in other for other, _ in rest):
            continue
        pairs = [(trace[a], trace[b]) for a, b in zip(own, rest[0][0], strict=True)]
        if grown := _grown(pairs, tiles, len(batch), taller):
            rewrite.update(zip(own, grown, strict=True))
            rewrite.update(dict.fromkeys(position for other, _ in rest for position in other))
            largest = max(largest, len(batch))
    return rewrite, largest
