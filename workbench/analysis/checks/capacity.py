"""Tiles that do not fit in their memory: alone, in one instruction, or while live together."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from workbench.analysis.checks.checked_run import Breaches, CheckedRun, describe, line_of
from workbench.analysis.dependence import keeps_dst
from workbench.analysis.lifetimes import Lifetime, capacity, footprint, lifetimes, occupancy, width
from workbench.core import text
from workbench.core.findings import Finding
from workbench.core.platform.targets import PARTITIONS, Target
from workbench.core.rules import RULES
from workbench.core.trace import ON_CHIP, Buffer, Instruction

_LINES_NAMED = 3
_SPILL_FORBIDDEN = "would spill, but address= forbids that (NCC_EGCA111)"
_COMPILERS_CODE = {"sbuf": " (NCC_IBIR229)", "psum": ""}


def check_hbm_capacity(run: CheckedRun) -> Iterator[Finding]:
    """Arguments and outputs are there throughout, and scratch from its first use to its last."""
    limit = run.target.hbm_bytes_per_chip
    tensors = [buffer for buffer in run.trace.buffers if buffer.space not in ON_CHIP]
    if sum(buffer.nbytes for buffer in tensors) <= limit:
        return
    scratch = {b for b in tensors if b.role == "local" and b not in run.returned}
    for rank in range(run.trace.ranks):
        held = {buffer for buffer in tensors if buffer.rank == rank} - scratch
        lives = [t for t in run.lives if t.buffer in scratch and t.buffer.rank == rank]
        peak = np.argmax(_live_totals(lives, [life.buffer.nbytes for life in lives]))
        held.update(life.buffer for life in lives if life.first <= peak <= life.last)
        if (need := sum(buffer.nbytes for buffer in held)) > limit:
            largest = max(held, key=lambda buffer: (buffer.nbytes, -buffer.id))
            problem = (
                f"the tensors in HBM take {text.size(need)}, but a {run.target.name} chip has "
                f"{text.size(limit)}. The largest is {describe(largest, largest.file)}"
            )
            yield from RULES["hbm-capacity"].broken(run.trace, problem, largest.stack)


def check_capacity(run: CheckedRun) -> Breaches:
    target, found = run.target, Breaches(run)
    limits = {space: capacity(space, target) for space in ON_CHIP}
    tiles = (life.buffer for life in run.lives if life.buffer.space in ON_CHIP)
    wide = {tile for tile in tiles if tile.row_bytes > limits[tile.space]}
    placed = {buffer for buffer in run.trace.buffers if buffer.address and buffer.space in ON_CHIP}
    misfits = {b for b in sorted(placed | wide, key=lambda b: b.id) if _misfit(b, target, found)}

    for program in run.by_core.values():
        lives = run.lives if len(run.by_core) == 1 else lifetimes(program)
        for space in ON_CHIP:
            group = [t for t in lives if t.buffer.space == space and t.buffer not in misfits]
            crowded = _crowded_positions(group, limits[space], target)
            if crowded.size and not _instruction_overflows(program, crowded, group, target, found):
                _check_live_set(run, program, _split_at_overwrites(program, group), found)
    return found


def _misfit(buffer: Buffer, target: Target, found: Breaches) -> bool:
    """Report a tile that cannot fit even by itself."""
    limit = capacity(buffer.space, target)
    partition, byte = buffer.address or (0, 0)
    if buffer.address and not 0 <= partition <= PARTITIONS - min(buffer.partitions, PARTITIONS):
        problem = (
            f"takes partitions {partition} to {partition + buffer.partitions - 1}, "
            f"but there are only 0 to {PARTITIONS - 1}"
        )
        cure = "Place it at a lower partition"
    elif buffer.row_bytes > limit:
        problem = f"needs {_shortfall(width(buffer, target), buffer.space, target)}"
        cure = "Split it along its free axis"
    elif not 0 <= byte <= limit - buffer.row_bytes:
        problem = (
            f"takes {buffer.row_bytes:,} bytes per partition at address {byte:,}, so it ends at "
            f"{byte + buffer.row_bytes:,}, but {target.name} has {limit:,} usable bytes"
        )
        cure = f"Give it an address from 0 to {limit - buffer.row_bytes:,}"
    else:
        return False
    if found.is_new(f"{buffer.space}-cannot-fit", buffer):
        found.explain(
            f"{describe(buffer, buffer.file)} {problem}{_COMPILERS_CODE[buffer.space]}", cure
        )
    return True


def _crowded_positions(lives: Sequence[Lifetime], limit: int, target: Target) -> np.ndarray:
    """Where the live tiles would overflow if none shared a column: a quick bound on trouble."""
    widths = [width(life.buffer, target) for life in lives]
    if sum(widths) <= limit or all(life.buffer.address for life in lives):
        return np.empty(0, int)
    return np.flatnonzero(_live_totals(lives, widths) > limit)


def _live_totals(lives: Sequence[Lifetime], sizes: Sequence[int]) -> np.ndarray:
    """At each position up to the last use, the sum of the sizes of those that are live."""
    edges = np.array([[t.first for t in lives], [t.last + 1 for t in lives]], int).ravel()
    return np.cumsum(np.bincount(edges, [*sizes, *(-size for size in sizes)], minlength=1))


def _instruction_overflows(
    program: Sequence[Instruction],
    positions: np.ndarray,
    lives: Sequence[Lifetime],
    target: Target,
    found: Breaches,
) -> bool:
    space = lives[0].buffer.space
    limit, overflows = capacity(space, target), False
    widths = {t.buffer: width(t.buffer, target) for t in lives if t.buffer.address is None}
    for position in positions.tolist():
        instruction = program[position]
        tiles = {r.buffer for r in instruction.regions if r.buffer in widths}
        if sum(widths[tile] for tile in tiles) <= limit:
            continue
        need = _least_width(tiles, target)
        overflows |= need > limit
        if need > limit and found.is_new(f"{space}-cannot-fit", instruction):
            amount = _shortfall(need, space, target, " at once")
            operands = f"the {len(tiles)} tiles of this {instruction.op}"
            found.explain(f"{operands} need {amount}{_COMPILERS_CODE[space]}")
    return overflows


def _least_width(tiles: Iterable[Buffer], target: Target) -> float:
    """No layout is narrower: short tiles can stack, but not under one that takes all partitions."""
    sizes = [(width(tile, target), footprint(tile, target)) for tile in tiles]
    short = [(columns, share) for columns, share in sizes if share < columns]
    stacked = max([sum(share for _, share in short), *(columns for columns, _ in short)])
    return stacked + sum(columns for columns, share in sizes if share == columns)


def _split_at_overwrites(
    program: Sequence[Instruction], lives: Sequence[Lifetime]
) -> list[Lifetime]:
    """A tile holds nothing of use between one value's last read and the write of the next."""
    current = {life.buffer: life._replace(last=life.first) for life in lives}
    ended = []
    for position in range(lives[0].first, max(life.last for life in lives) + 1):
        instruction = program[position]
        for region in instruction.reads:
            if life := current.get(region.buffer):
                current[life.buffer] = Lifetime(life.buffer, life.first, position)
        for region in instruction.writes:
            if life := current.get(region.buffer):
                if life.last < position and not keeps_dst(instruction) and region.covers_buffer:
                    ended.append(life)
                    life = life._replace(first=position)
                current[life.buffer] = Lifetime(life.buffer, life.first, position)
    return [*ended, *current.values()]


def _check_live_set(
    run: CheckedRun, program: Sequence[Instruction], lives: Sequence[Lifetime], found: Breaches
) -> None:
    space, target = lives[0].buffer.space, run.target
    firsts, ends = [life.first for life in lives], [life.last + 1 for life in lives]
    positions, used = occupancy(lives, firsts, ends, target)
    over = used > capacity(space, target)
    if not over.any():
        return
    peak = positions[np.argmax(used)]
    live = [life.buffer for life in lives if life.first <= peak <= life.last]
    onset = program[int(positions[np.argmax(over)])]
    pinned = space == "sbuf" and any(life.buffer.address for life in lives)
    rule = (
        "sbuf-cannot-spill"
        if pinned and RULES["sbuf-cannot-spill"].holds(run.trace)
        else f"{space}-must-spill"
    )
    if found.is_new(rule, onset):
        outcome = "must spill or reorder" if RULES[rule].runs else _SPILL_FORBIDDEN
        found.explain(
            f"the live tiles outgrow {space.upper()} here. At the peak {len(live):,} of them need "
            f"{_shortfall(used.max(), space, target)}, so the compiler "
            f"{outcome}. The largest: {_largest(live, target, onset.file)}"
        )


def _largest(tiles: Sequence[Buffer], target: Target, here: str) -> str:
    sizes: Counter[str] = Counter()
    for tile in tiles:
        sizes[line_of(tile, here)] += math.ceil(footprint(tile, target))
    counts = Counter(line_of(tile, here) for tile in tiles)
    return ", ".join(
        f"{counts[line]:,} from {line} ({size:,} bytes)"
        for line, size in sizes.most_common(_LINES_NAMED)
    )


def _shortfall(size: float, space: str, target: Target, when: str = "") -> str:
    """What is needed, beside what the memory has."""
    if space == "psum":
        limit = f"PSUM has {target.psum_banks} banks of {target.psum_bank_bytes:,} bytes"
        return f"{math.ceil(size / target.psum_bank_bytes):,} banks{when}, but {limit}"
    limit = f"{target.name} has {target.sbuf_usable_bytes:,} usable"
    return f"{math.ceil(size):,} bytes per partition{when}, but {limit}"
