"""Follows elements of a tensor back through the instructions that made them.

It needs no values. Where it cannot be exact it names too many elements, never too few.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from workbench.analysis.lifetimes import lifetimes
from workbench.core.elements import ElementMaps
from workbench.core.platform.targets import PARTITIONS, QUADRANT, SHUFFLE_KEEPS, find_target
from workbench.core.trace import Instruction, Region, Trace, whole

Mask = np.ndarray  # of bool, in the shape of a region

KEPT = -1  # in place of an operand's number: what dst held before


class Source(NamedTuple):
    """Elements of `trace[position].reads[operand]`."""

    position: int
    operand: int
    region: Region
    mask: Mask


class Link(NamedTuple):
    """An instruction that made wanted elements, and those that it made them from."""

    position: int
    written: list[Mask]
    sources: list[Source]
    summed: Mask | None  # the partitions whose sum, in the reduction registers, is wanted
    continues: bool  # whether it also took what earlier ones left in its reduction registers


def element(region: Region, index: tuple[int, ...]) -> Mask:
    mask = np.zeros(region.shape, bool)
    mask[index] = True
    return mask


def _rows(mask: Mask) -> Mask:
    return mask.reshape(len(mask), math.prod(mask.shape[1:]))


def _in_rows(mask: Mask) -> Mask:
    """A column that says which partitions have a marked element."""
    return np.logical_or.reduce(_rows(mask), 1, keepdims=True)


def _passing(dst: Mask, select: Instruction) -> Mask:
    """Those of the elements that pass an affine test, which the trace holds whole."""
    test = getattr(np, select.operators[0], None)
    if not isinstance(test, np.ufunc) or not isinstance(select.pattern_offset, int):
        return dst
    steps = ((select.channel_multiplier, len(dst)), *select.pattern)
    offset = np.array(select.pattern_offset)
    tested = sum(np.ix_(*(step * np.arange(n) for step, n in steps)), offset)
    return dst & (test(tested.astype(np.int32), 0) != 0).reshape(dst.shape)


def _onto(mask: Mask, shape: tuple[int, ...]) -> Mask:
    """The elements of an operand of `shape` that are broadcast to those of `mask`."""
    if mask.size == math.prod(shape):
        return mask.reshape(shape).copy()
    goal = shape
    if len(shape) != mask.ndim or math.prod(shape[1:]) == math.prod(mask.shape[1:]):
        mask, goal = _rows(mask), (shape[0], math.prod(shape[1:]))
    unequal = tuple(axis for axis, size in enumerate(goal) if size != mask.shape[axis])
    return np.broadcast_to(mask.any(unequal, keepdims=True), goal).reshape(shape).copy()


def _through_shuffle(instruction: Instruction, wanted: Sequence[Mask]) -> list[Mask]:
    """Its operands are runs of partitions, and each partition comes from one of its own 32."""
    reads, writes, moves = instruction.reads, instruction.writes, instruction.shuffle_mask
    rows = np.zeros((2 * PARTITIONS, reads[0].free_size), bool)
    base = reads[0].first_partition // QUADRANT - writes[0].first_partition // QUADRANT
    for run, mask in zip(writes, wanted, strict=True):
        for at, row in enumerate(_rows(mask), run.first_partition):
            if moves[at % QUADRANT] != SHUFFLE_KEEPS:
                rows[(at // QUADRANT + base) * QUADRANT + moves[at % QUADRANT]] |= row
    return [rows[r.first_partition :][: r.shape[0]].reshape(r.shape) for r in reads]


def sources(instruction: Instruction, wanted: Sequence[Mask]) -> list[Mask]:
    """From a mask for each of its writes, one for each of its reads."""
    op, reads = instruction.traits, instruction.reads
    if op.flow == "paired" and len(reads) == len(wanted):
        return [np.full(r.shape, mask.any()) for r, mask in zip(reads, wanted, strict=True)]
    direct = (not r.indirect and r.buffer.partitions <= PARTITIONS for r in instruction.regions)
    if op.shuffles and all(direct):
        return _through_shuffle(instruction, wanted)
    dst = wanted[0]
    flow = op.flow
    if len(wanted) > 1 and instruction.reduce_cmd:
        dst = dst | _onto(_in_rows(wanted[1]), dst.shape)
    elif any(mask.any() for mask in wanted[1:]):
        flow = ""
    # The tiles of run-time indices come last, and any element may hang on any index.
    masks = [np.ones(region.shape, bool) for region in reads]
    operands = instruction.data_count

    if op.kind == "matmul":
        left, right = _rows(dst).any(1), _rows(dst).any(0)
        scales = (operands - 2) // 2 if operands == len(reads) else 0  # tiles, for each MX factor
        for at, used in enumerate([left, right] + [left] * scales + [right] * scales):
            if masks[at].size % used.size == 0:
                masks[at].reshape(-1, used.size)[:] = used
    elif op.values_per_element > 1 and operands == len(reads):  # it packs neighbouring columns
        used = np.concatenate([_rows(mask) for mask in wanted]).any(0)
        _rows(masks[0])[:] = used.repeat(op.values_per_element)
    if (op.transposes or instruction.is_transpose) and dst.size == reads[0].size:
        shape = reads[0].shape if op.kind == "dma" else _rows(masks[0]).shape
        swapped = (shape[-1], *shape[1:-1], shape[0])
        masks[0] = dst.reshape(swapped).swapaxes(0, -1).reshape(reads[0].shape).copy()
    elif flow == "axes":
        shape = tuple(1 if axis in instruction.axes else n for axis, n in enumerate(reads[0].shape))
        masks[0] &= _onto(dst, shape)
    elif flow:
        if flow == "prefix":
            dst = np.logical_or.accumulate(_rows(dst)[:, ::-1], 1)[:, ::-1]
        elif flow == "partition":
            dst = _in_rows(dst)
        elif flow == "column":
            dst = _in_rows(_rows(dst).T).T
        elif op.tests_pattern:
            dst = _passing(dst, instruction)
        masks[:operands] = [_onto(dst, region.shape) for region in reads[:operands]]
    return masks


def keeps_dst(instruction: Instruction) -> bool:
    """Whether some of what dst held before stays in it, or is added to."""
    op = instruction.traits
    if op.shuffles:  # its writes leave out the partitions that stay, unless all do
        first = instruction.writes[0].first_partition % QUADRANT
        return instruction.shuffle_mask[first] == SHUFFLE_KEEPS
    adds = instruction.adds or instruction.adds_partly
    return adds or op.predicated or bool(instruction.skipped_rows)


class Wanted:
    """The elements whose makers are still to be found."""

    def __init__(self, trace: Trace, seeds: Iterable[tuple[Region, Mask | bool]] = ()) -> None:
        self._trace = trace
        self._flags = ElementMaps(find_target(trace.target))
        self._registers: dict[Hashable, Mask] = {}
        for region, mask in seeds:
            self.add(region, mask)

    def add(self, region: Region, mask: Mask | bool = True) -> None:
        if not region.size or not np.any(mask):
            return
        flags = self._flags[region.buffer]
        if region.is_unresolved:
            flags.set(whole(region.buffer), True)
        elif np.all(mask):
            flags.set(region, True)
        else:
            flags.mark(region, np.broadcast_to(mask, region.shape))

    def mask(self, region: Region, remove: bool = False) -> Mask:
        if region.buffer not in self._flags:
            return np.zeros(region.shape, bool)
        flags = self._flags[region.buffer]
        if region.is_unresolved:
            return np.full(region.shape, flags.get(whole(region.buffer)).any())
        mask = flags.marked(region)
        # Other indirect regions stand for more elements than the instruction wrote.
        if remove and (region.indirect in ("", "scalar") or region.shifts_each_row):
            flags.set(region, False)
        return mask

    def walk(self, before: int | None = None) -> Iterator[Link]:
        """Each maker, latest first. Clear a source's mask to leave those elements unfollowed."""
        for position, partners in self.backwards(before):
            if link := self.step(position, partners):
                yield link
                for source in link.sources:
                    self.add(source.region, source.mask)

    def backwards(self, before: int | None = None) -> Iterator[tuple[int, list[int]]]:
        """Positions from last to first, each with those of its exchange between cores, if any.

        An exchange takes effect when its last member comes to it. A tensor of the kernel's own is
        forgotten once its first use is passed, so only live ones take memory.
        """
        instructions = self._trace.instructions
        meetings: defaultdict[int | None, list[int]] = defaultdict(list)
        for position, instruction in enumerate(instructions):
            if instruction.meeting is not None:
                meetings[instruction.meeting].append(position)
        lives = [t for t in lifetimes(instructions[:before], hbm=True) if t.buffer.role == "local"]
        for position in reversed(range(len(instructions) if before is None else before)):
            members = meetings.get(instructions[position].meeting, [])
            if not members:
                yield position, []
            elif position == members[-1]:
                yield from ((member, members) for member in members)
            while lives and lives[-1].first == position:
                self._flags.release(lives.pop().buffer)

    def step(self, position: int, partners: Sequence[int] = ()) -> Link | None:
        """Take what the instruction wrote off the wanted elements, without adding its sources."""
        instruction = self._trace[position]
        writes = instruction.writes
        engine = instruction.rank, instruction.core, instruction.engine
        reduces = instruction.reduce_cmd and engine in self._registers
        if not reduces and not any(w.buffer in self._flags for w in writes):
            return None
        written = [self.mask(region, remove=True) for region in reversed(writes)][::-1]
        if not reduces and not any(mask.any() for mask in written):
            return None
        wanted, continues = written, False
        if instruction.reduce_cmd:
            wanted, continues = self._through_registers(instruction, engine, written)
            if not continues and not any(mask.any() for mask in (*wanted, *written)):
                return None
        found = []
        for at in partners or (position,):
            if at != position or not instruction.traits.swaps_cores or len(partners) < 2:
                giver = self._trace[at]
                masks = zip(giver.reads, sources(giver, wanted), strict=True)
                found += [Source(at, number, *pair) for number, pair in enumerate(masks)]
        if keeps_dst(instruction):
            found.append(Source(position, KEPT, writes[0], written[0].copy()))
        summed = wanted[1] if instruction.reduce_cmd else None
        return Link(position, written, found, summed, continues)

    def _through_registers(
        self, instruction: Instruction, engine: Hashable, written: list[Mask]
    ) -> tuple[list[Mask], bool]:
        """What is wanted of dst and of its sum, and whether the sum began earlier."""
        command, partitions = instruction.reduce_cmd, len(written[0])
        held = self._registers.pop(engine, np.zeros(max(PARTITIONS, partitions), bool))
        # A scan's dst shows the running value. Else only a second result reads the registers.
        read_out = written if instruction.traits.flow == "prefix" else written[1:]
        for mask in read_out:
            held[:partitions] |= _in_rows(mask)[:, 0]
        summed = held[:partitions, None] & (command not in ("idle", "reset"))
        continues = command in ("idle", "reduce") and bool(held.any())
        if continues:
            self._registers[engine] = held
        takes_part = summed.any() or any(mask.any() for mask in read_out)
        return [written[0], summed], continues and takes_part


def last_write(
    trace: Trace, region: Region, index: tuple[int, ...], before: int | None = None
) -> Link | None:
    """The instruction that left the value at `index` of `region`, if any did."""
    return next(Wanted(trace, [(region, element(region, index))]).walk(before), None)
