"""Which elements of PSUM a matmul has written, which decides what `accumulate=None` does.

It is kept from shapes alone, so a run that skips the arithmetic gets the same trace.
"""

from __future__ import annotations

import functools

import numpy as np

from workbench.core.trace import Region
from workbench.emulator.machine.cores.running import Core
from workbench.emulator.machine.memory.tensor import Tensor

# For each band of partitions that a matmul wrote, the bytes written in each, as a set of bits.
Bands = dict[tuple[int, int], int]


def record_matmul(core: Core, dst: Tensor) -> bool | np.ndarray:
    """Note a write. Returns whether an earlier matmul wrote there: per element, if they differ."""
    region = dst._region
    if not region.size or core.only_records:
        return False
    bands: Bands = dst._storage.products or {}
    dst._storage.products = bands
    first, last = region.first_partition, region.first_partition + region.shape[0]
    columns = _columns(region)
    if bands.get((first, last), 0) & columns == columns:
        return True
    met = {
        (start, stop): written
        for (start, stop), written in bands.items()
        if start < last and first < stop and written & columns
    }
    bands[first, last] = bands.get((first, last), 0) | columns
    if not met:
        return False
    earlier = _per_element(region, met)
    return True if earlier.all() else earlier


def record_zeroing(core: Core, dst: Tensor) -> None:
    """Zeroed elements start afresh: the next matmul may as well overwrite them."""
    region = dst._region
    bands: Bands = dst._storage.products or {}
    if region.size and not region.indirect and not core.only_records:
        for start, stop in bands:
            if region.first_partition <= start and stop <= region.first_partition + dst.shape[0]:
                bands[start, stop] &= ~_columns(region)


def _columns(region: Region) -> int:
    footprint = _footprint(region.shape[1:], region.strides[1:], region.itemsize)
    return footprint << max(region.span()[0], 0) * region.itemsize


def _offsets(shape: tuple[int, ...], strides: tuple[int, ...]) -> np.ndarray:
    """Each element's distance from the lowest, in the order of the pattern."""
    offsets = np.zeros((), np.int64)
    for count, stride in zip(shape, strides, strict=True):
        offsets = offsets[..., None] + stride * np.arange(count)
    return (offsets - offsets.min()).reshape(-1)


@functools.lru_cache(maxsize=256)
def _footprint(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> int:
    offsets = _offsets(shape, strides)
    touched = np.zeros((offsets.max() + 1, itemsize), bool)
    touched[offsets] = True
    return int.from_bytes(np.packbits(touched, bitorder="little").tobytes(), "little")


def _per_element(region: Region, bands: Bands) -> np.ndarray:
    places = (_offsets(region.shape[1:], region.strides[1:]) + region.span()[0]) * region.itemsize
    length = int(places.max()) // 8 + 1
    first = region.first_partition
    earlier = np.zeros((region.shape[0], places.size), bool)
    for (start, stop), written in bands.items():
        packed = (written % (1 << 8 * length)).to_bytes(length, "little")
        flags = np.unpackbits(np.frombuffer(packed, np.uint8), bitorder="little").view(bool)
        earlier[max(start - first, 0) : stop - first] |= flags[places]
    return earlier
