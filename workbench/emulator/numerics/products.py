"""The Tensor engine's products, and how they add up in PSUM.

It is kept from shapes alone, so a run that skips the arithmetic gets the same trace.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from workbench.core.trace import Region
from workbench.core.values import dtypes
from workbench.emulator.machine.call import Call
from workbench.emulator.machine.cores import OPERAND, Core
from workbench.emulator.machine.memory import Tensor
from workbench.emulator.numerics import casts
from workbench.emulator.numerics.arithmetic import read_rows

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


def plan_accumulation(call: Call, dst: Tensor, accumulate: Any) -> bool | np.ndarray:
    """Whether the product is added to `dst`: for all of it, or for each element."""
    if accumulate is not None and not isinstance(accumulate, int | np.integer | np.bool_):
        call.stop(OPERAND, f"accumulate must be True, False or None, not {accumulate!r}")
    earlier = record_matmul(call.core, dst)
    return earlier if accumulate is None else bool(accumulate)


def accumulation_attrs(accumulate: Any, adds: bool | np.ndarray) -> dict[str, Any]:
    attrs = {"accumulate": None if accumulate is None else bool(accumulate), "adds": adds is True}
    return attrs if isinstance(adds, bool) else {**attrs, "adds_partly": True}


class Factor:
    """An operand's values, and facts of them that are found once, however often it is used."""

    def __init__(self, values: np.ndarray) -> None:
        self.values = values

    @functools.cached_property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.values).all())

    @functools.cached_property
    def scales(self) -> Any:
        """If it is diagonal: the diagonal as a column, or its one value. Else None."""
        values, diagonal = self.values, self.values.diagonal()
        may_be = 0 < len(values) == values.shape[1] and not values[0, 1:].any()
        if not (may_be and np.count_nonzero(values != 0) == np.count_nonzero(diagonal)):
            return None
        return diagonal[0] if (diagonal == diagonal[0]).all() else diagonal[:, None]


def widen(call: Call, tile: Tensor, dst: Tensor) -> Factor:
    """An operand in float32. Tiled products reuse theirs, so it is kept until its next write."""
    storage, region = tile._storage, tile._region
    may_change_unseen = storage.buffer.address is not None or storage is dst._storage
    shadowed = storage.shadow is not None
    if region.itemsize == 4 or region.indirect or may_change_unseen or shadowed:
        return Factor(casts.to_float32(call.read(tile)))
    view = (region.dtype, region.shape, region.strides, region.offset)
    if view not in storage.widened:
        if len(storage.widened) * region.nbytes > storage.buffer.nbytes:
            storage.widened.clear()  # overlapping views would otherwise pile up
        storage.widened[view] = Factor(casts.to_float32(call.read(tile)))
    return storage.widened[view]


def multiply(left: Factor, right: Factor) -> np.ndarray:
    """`left.T @ right`. A diagonal, with which kernels add tiles in PSUM, only scales the rows."""
    wide = right.values.shape[1] > len(right.values)
    if not (wide and left.scales is not None and right.is_finite):  # 0 times inf spreads NaN
        return left.values.T @ right.values
    product = right.values * left.scales
    product += 0  # a sum of products is never -0
    return product


def store_product(call: Call, dst: Tensor, product: np.ndarray, adds: bool | np.ndarray) -> None:
    in_place = dst.dtype is dtypes.float32 and dst._indirection is None and product.itemsize == 4
    if adds is True and in_place:
        elements = dst._elements()
        elements += product.reshape(dst.shape)
        return
    if adds is not False:
        np.add(product, casts.to_float32(read_rows(call, dst)), out=product, where=adds)
    casts.store(call, dst, product)
