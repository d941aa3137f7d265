"""Numbers the values that instructions compute, so that two cores' equal work can be recognised."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from workbench.core.elements import ElementMaps
from workbench.core.platform.targets import Target
from workbench.core.trace import ON_CHIP, Buffer, Instruction, Region

_COMMUTATIVE = {"add", "multiply", "maximum", "minimum", "bitwise_and", "bitwise_or", "bitwise_xor"}


def number_values(instructions: Iterable[Instruction], target: Target) -> dict[Instruction, int]:
    """Equal numbers mean the same operations on the same inputs, and so the same result.

    The instructions are those of one rank, in the order of the trace.
    """
    memory = _Memory(target)
    numbers: dict[Instruction, int] = {}
    states: dict[tuple[int, str, bool], int] = {}
    waiting: dict[int, tuple[Instruction, np.ndarray]] = {}
    for instruction in instructions:
        op, reads, meeting = instruction.traits, instruction.reads, instruction.meeting
        if op.kind == "dma" and meeting is not None:  # a sendrecv, which ends when both have sent
            sent = instruction, memory.labels(reads[0])
            if other := waiting.pop(meeting, None):
                _exchange(memory, sent, other)
                _exchange(memory, other, sent)
            else:
                waiting[meeting] = sent
            continue
        inputs = [memory.read(region) for region in reads]
        if op.pairwise and _COMMUTATIVE.issuperset(instruction.operators):
            inputs.sort()
        if instruction.adds or op.predicated:
            inputs.append(memory.read(instruction.writes[0]))
        # An engine keeps a random generator and a running reduction between instructions.
        command, state = instruction.reduce_cmd, (instruction.core, instruction.engine, op.draws)
        stateful = op.draws or (command and (command != "idle" or instruction.writes[1:]))
        if stateful and command in (None, "idle", "reduce"):
            inputs.append(states.get(state, 0))
        number = numbers[instruction] = hash((instruction.computation, *inputs))
        if stateful:
            states[state] = number
        if op.copies and _moves_labels(reads[0], instruction.writes[0]):
            memory.put(instruction.writes[0], memory.labels(reads[0]))
            continue
        for position, region in enumerate(instruction.writes):
            memory.write(region, hash((number, position)))
    return numbers


def _moves_labels(src: Region, dst: Region) -> bool:
    """Whether a copy keeps each element as it is, in its partition."""
    on_chip = src.buffer.space in ON_CHIP and dst.buffer.space in ON_CHIP
    if not on_chip or src.indirect or dst.indirect:
        return False
    ours, theirs = ((r.dtype, r.first_partition, r.shape[0], r.size) for r in (src, dst))
    return ours == theirs


def _exchange(
    memory: _Memory, own: tuple[Instruction, np.ndarray], other: tuple[Instruction, np.ndarray]
) -> None:
    receiver = own[0]
    sender, labels = own if receiver.sending_core == receiver.core else other
    src, dst = sender.reads[0], receiver.writes[0]
    if not receiver.traits.swaps_cores:  # it reduces the two, in either order
        both = sorted((_number(receiver.reads[0], own[1]), _number(src, labels)))
        memory.write(dst, hash((receiver.operators, *both)))
    elif _moves_labels(src, dst):
        memory.put(dst, labels)
    else:
        memory.write(dst, _number(src, labels))


def _number(region: Region, labels: np.ndarray) -> int:
    place = region.layout if region.indirect else (region.first_partition, region.shape[0])
    return hash((str(region.dtype), place, labels.tobytes()))


class _Memory:
    """A label for each element of private memory: its value's number, plus its place in that value.

    So the labels do not depend on the order of the writes, nor on where a copy has put them.
    """

    def __init__(self, target: Target) -> None:
        self._maps = ElementMaps(target, np.int64)

    def labels(self, region: Region) -> np.ndarray:
        """With a first axis of 1 if all partitions are alike."""
        labels = self._maps[region.buffer].get(region)[..., 0]
        return (labels[:1] if (labels == labels[:1]).all() else labels).copy()

    def read(self, region: Region) -> int:
        buffer = region.buffer
        if _is_shared(buffer):  # the cores share a constant only if its values are the same
            return hash((buffer.id, region.layout))
        return _number(region, self.labels(region))

    def write(self, region: Region, number: int) -> None:
        if _is_shared(region.buffer):
            return
        if region.indirect or region.buffer.space not in ON_CHIP:
            self._maps[region.buffer].set(region, hash((number, region.layout)))
        else:
            base = hash((number, region.first_partition)) >> 1
            self.put(region, base + np.arange(math.prod(region.shape[1:]))[None])

    def put(self, region: Region, labels: np.ndarray) -> None:
        self._maps[region.buffer].assign(region, labels.reshape(len(labels), *region.shape[1:]))


def _is_shared(buffer: Buffer) -> bool:
    """Then its contents are not followed: a race on it is reported for itself."""
    return buffer.space == "shared_hbm"
