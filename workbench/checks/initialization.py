"""Reads of elements that nothing wrote, and outputs that are left unwritten."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

import numpy as np

from workbench.checks.elements import ElementMaps, covers_buffer, describe, locate
from workbench.checks.tally import Tally
from workbench.lifetimes import Lifetime
from workbench.targets import Target
from workbench.trace import WARNING, Buffer, Finding, Instruction, Region, Trace


class _Written:
    """Which elements hold data. A buffer that is written whole needs no map."""

    def __init__(self, trace: Trace, target: Target) -> None:
        self.whole = {buffer for buffer in trace.buffers if buffer.role != "local"}
        self.maps = ElementMaps(target)

    def add(self, region: Region) -> None:
        buffer = region.buffer
        if covers_buffer(region):
            self.whole.add(buffer)
            if buffer.address is None:
                return
        self.maps[buffer].set(region, True)

    def missing(self, region: Region) -> np.ndarray | None:
        cells = self.maps[region.buffer].get(region)
        if not cells.all():
            return ~cells
        if covers_buffer(region):
            self.whole.add(region.buffer)
        return None


def check_initialization(
    trace: Trace,
    target: Target,
    lives: Sequence[Lifetime],
    finished: bool,
    racing: Collection[tuple[Instruction, Buffer]] = (),
) -> list[Finding]:
    """`racing` lists reads whose outcome is a matter of timing: a race is their real fault."""
    written, found = _Written(trace, target), Tally()
    whole, returned = written.whole, {region.buffer for region in trace.outputs}
    endings = sorted((life for life in lives if life.buffer not in returned), key=lambda t: -t.last)

    for position, instruction in enumerate(trace.instructions):
        if instruction.op == "core_barrier":
            continue
        for region in instruction.reads:
            if region.buffer in whole or (instruction, region.buffer) in racing:
                continue
            for part in _needed(instruction, region):
                missing = written.missing(part)
                if missing is not None:
                    if found.is_new("uninitialized-read", WARNING, instruction):
                        found.explain(_unwritten_read(instruction, part, missing))
                    break
        for region in instruction.writes:
            if region.buffer not in whole:
                written.add(region)
        while endings and endings[-1].last <= position:
            written.maps.release(endings.pop().buffer)

    for region in trace.outputs if finished else ():
        missing = None if region.buffer in whole else written.missing(region)
        if missing is not None and found.is_new("unwritten-output", WARNING, region.buffer):
            found.explain(_unwritten_output(region, missing))
    return found.findings()


def _needed(instruction: Instruction, region: Region) -> Iterator[Region]:
    """The parts of an operand whose values reach the result."""
    if instruction.engine == "tensor" and region.buffer.space == "psum":
        return  # accumulation has its own check
    if instruction.op == "tensor_copy_predicated" and region is instruction.writes[0]:
        return
    skipped = instruction.attrs.get("skipped")
    if not skipped or region.indirect or region is not instruction.reads[0]:
        yield region
    elif any(destination.indirect == "vector" for destination in instruction.writes):
        for row in sorted(set(range(region.shape[0])).difference(skipped)):
            offset = region.offset + row * region.strides[0]
            yield region._replace(shape=(1, *region.shape[1:]), offset=offset)


def _unwritten_read(instruction: Instruction, region: Region, missing: np.ndarray) -> str:
    return (
        f"{instruction.op} reads {describe(region.buffer)} where nothing has written "
        f"({locate(region, missing)}). On the device they hold leftovers. "
        "Write or memset them first, or read only the part that was written"
    )


def _unwritten_output(region: Region, missing: np.ndarray) -> str:
    if missing.all():
        return (
            f"the kernel returns {describe(region.buffer)}, but nothing stores to it. "
            "Copy the result into it with nisa.dma_copy"
        )
    return (
        f"the kernel returns {describe(region.buffer)} with a part that nothing stores to "
        f"({locate(region, missing)}). Check that the loops cover it, the last partial tile too"
    )
