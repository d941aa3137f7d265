"""How messages name a buffer, a line and the elements at fault."""

from __future__ import annotations

import math

import numpy as np

from workbench.core.findings import short_name
from workbench.core.trace import ON_CHIP, Buffer, DeviceLoop, Instruction, Region


def line_of(place: Buffer | Instruction | DeviceLoop, here: str) -> str:
    """A line, with its file unless that is `here`, the file of the finding."""
    file, line = place.stack[0]
    if file == here:
        return f"line {line}"
    file = short_name(file)
    return f"line {line} of {'another cell' if file == 'cell' else file}"


def describe(buffer: Buffer, here: str) -> str:
    shape = f"{buffer.dtype}{list(buffer.shape)}"
    if buffer.role == "input":
        return f"argument {buffer.name} ({shape})"
    kind = f"{buffer.space.upper()} tile" if buffer.space in ON_CHIP else "HBM tensor"
    name = f" {buffer.name!r}" if buffer.name else ""
    return f"the {shape} {kind}{name} from {line_of(buffer, here)}"


def locate(region: Region, marked: np.ndarray) -> str:
    """How many of a region's elements are marked, and the first one's index in its buffer.

    `marked` has the shape of what `ElementMap.get` gave for the region.
    """
    elements = marked.any(axis=-1)
    rows = elements.shape[0 if region.shifts is None else 1]
    alike = region.shape[0] // rows if region.indirect != "vector" else 1
    count, total = np.count_nonzero(elements) * alike, elements.size * alike

    *position, cell = map(int, np.unravel_index(np.argmax(marked), marked.shape))
    element = region.offset
    if region.shifts is not None:
        element += int(region.shifts[position.pop(0)])
    element += sum(index * stride for index, stride in zip(position, region.strides, strict=True))
    byte = element * region.itemsize + cell * region.itemsize // marked.shape[-1]
    buffer = region.buffer
    flat = byte * math.prod(buffer.shape) // buffer.nbytes
    index = [int(i) for i in np.unravel_index(flat, buffer.shape)]
    return f"{count:,} of {total:,} elements, first at {index}"
