"""Arithmetic as the engines do it: in float32, which loses bits, or exactly on integers.

It is kept from shapes alone, so a run that skips the arithmetic gets the same trace.
"""

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from workbench.core.trace import Region
from workbench.core.values import dtypes
from workbench.emulator.machine.call import Call
from workbench.emulator.machine.cores import OPERAND, Core
from workbench.emulator.machine.layout import broadcast_shape
from workbench.emulator.machine.memory import Tensor
from workbench.emulator.numerics import casts
from workbench.emulator.numerics.casts import EXACT_LIMIT, integer_bounds, to_float32
from workbench.emulator.numerics.operators import ChainLink, Operator, apply_step, run_steps

_UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4)}
_WORD_BITS = 32


def bit_math(call: Call, dst: Tensor, data: np.ndarray, steps: list[ChainLink]) -> None:
    """Bitvec operators: exact, on the raw bits, with a logical right shift."""
    for step in steps:
        if step.operator.name.endswith("_shift"):
            _check_shift(call, data if step.reverse else step.operand)
    first = steps[0]
    if first.operator.name == "right_shift" and call.core.machine.front_end.follows_numpy:
        shifted = np.asarray(first.operand if first.reverse else data)
        if shifted.dtype.kind == "i" and (shifted < 0).any():
            problem = (
                "a negative integer is shifted right. NumPy keeps its sign, and the engine not"
            )
            call.broke("undocumented-result", problem, "Shift an unsigned view of it")
    width = max(data.itemsize, dst.dtype.itemsize)
    value = bits(data, width)
    if width == dst.dtype.itemsize:
        run_steps(call, dst, value, steps, lambda operand: bits(operand, width))
        return
    for step in steps:
        value = apply_step(step, value, bits(step.operand, width))
    store_bits(call, dst, value)


def bits(values: Any, itemsize: int) -> Any:
    """The raw bits as unsigned integers of `itemsize` bytes, zero-extended or cut short."""
    unsigned = _UNSIGNED[itemsize]
    if isinstance(values, np.ndarray):
        return values.view(_UNSIGNED[values.itemsize]).astype(unsigned, copy=False)
    return unsigned.type(int(values) % (1 << 8 * itemsize))


def store_bits(call: Call, dst: Tensor, values: np.ndarray) -> None:
    call.write(dst, bits(values, dst.dtype.itemsize).view(dst.dtype.storage))


def _check_shift(call: Call, amounts: Any) -> None:
    if isinstance(amounts, np.ndarray):
        low, high = integer_bounds(amounts if amounts.dtype.kind in "iu" else bits(amounts, 4))
    else:
        low = high = amounts
    if low < 0 or high >= _WORD_BITS:
        call.broke(
            "undocumented-result",
            f"a shift by {low if low < 0 else high} is outside 0 to 31. The docs do not say what "
            "that gives; the emulator gives 0. Keep the amount in range",
        )


def integer_math(
    call: Call, dst: Tensor, left: np.ndarray, operator: Operator, right: np.ndarray
) -> None:
    """GpSimd's native arithmetic on int32 and uint32 tiles. Sums wrap, as measured on trn2."""
    if operator.name == "multiply":
        _check_product(call, dst, left, right)
    if operator.name in ("add", "subtract", "multiply"):
        run_steps(
            call, dst, bits(left, 4), [ChainLink(operator, right)], lambda words: bits(words, 4)
        )
        return
    result = operator.apply(left.astype(np.int64), right.astype(np.int64))
    if left.dtype != right.dtype:
        unsigned = operator.apply(bits(left, 4), bits(right, 4))
        if (result.astype(np.uint32) != unsigned).any():
            call.broke(
                "undocumented-result",
                f"nl.{operator.name} of int32 and uint32 depends here on how the top bit is read, "
                "which the docs do not say; the emulator goes by value. Give both one dtype",
            )
    call.write(dst, result.astype(dst.dtype.storage))


def _check_product(call: Call, dst: Tensor, left: np.ndarray, right: np.ndarray) -> None:
    corners = [a * b for a in integer_bounds(left) for b in integer_bounds(right)]
    if dst.dtype.low <= min(corners) and max(corners) <= dst.dtype.high:
        return
    estimate = np.multiply(left, right, dtype=np.float64)
    overflows = (estimate < dst.dtype.low) | (estimate > dst.dtype.high)
    if overflows.any():
        a, b = int(left[overflows][0]), int(right[overflows][0])
        call.broke(
            "undocumented-result",
            f"{a} * {b} = {a * b} overflows {dst.dtype}. The docs do not say whether GpSimd "
            "wraps or saturates; the emulator keeps the low 32 bits. Multiply 16-bit limbs",
        )


_USE_GPSIMD = (
    "Split the value into narrower limbs, or use tensor_tensor with every tile int32 or uint32 "
    "in SBUF, which runs exactly on GpSimd"
)
_SMALLEST_NORMAL = np.finfo(np.float32).smallest_normal


def float_math(call: Call, dst: Tensor, data: np.ndarray, steps: list[ChainLink]) -> None:
    """Vector's arithmetic: every step rounds to float32."""
    if dst.dtype is dtypes.float32 and _was_promoted(call, data, steps):
        result = float_stages(data, steps)[-1]
        _check_steps(call, [data, *(step.operand for step in steps)], steps, result)
        casts.store(call, dst, result)
    elif dst.dtype is dtypes.float32:
        run_steps(call, dst, to_float32(data), steps, to_float32)
    else:
        store_checked(call, dst, data, steps, float_stages(data, steps))


def _was_promoted(call: Call, data: np.ndarray, steps: list[ChainLink]) -> bool:
    """Whether an API gave uint32 and a signed integer a float32 result that nobody asked for."""
    if not call.core.machine.front_end.follows_numpy or len(steps) > 1:
        return False
    types = {data.dtype, np.asarray(steps[0].operand).dtype}
    mixed = np.dtype(np.uint32) in types and any(dtype.kind == "i" for dtype in types)
    return mixed and _gives_integers(steps)


def _gives_integers(steps: list[ChainLink]) -> bool:
    return all(step.operator.integral or step.operator.name == "power" for step in steps)


def float_stages(data: np.ndarray, steps: list[ChainLink]) -> list[np.ndarray]:
    """The float32 value after each step."""
    value, stages = to_float32(data), []
    for step in steps:
        value = apply_step(step, value, to_float32(step.operand))
        stages.append(value)
    return stages


def fused_multiply_add(data: np.ndarray, scale: Any, bias: Any) -> np.ndarray:
    """Scalar's `data * scale + bias`: rounded once, with subnormal products taken as zero."""
    scale, bias = to_float32(scale), to_float32(bias)
    adds = bias.any() if bias.ndim else bias != 0
    constant = not scale.ndim
    if constant and scale == 1:
        product = to_float32(data)
    elif not adds or (constant and abs(math.frexp(scale)[0]) == 0.5 and abs(scale) < 1):
        product = to_float32(data) * scale  # only one of the two steps rounds
    else:
        product = to_float32(data).astype(np.float64)
        product *= scale
    if not (data.dtype.kind in "iu" and constant and abs(scale) >= _SMALLEST_NORMAL):
        product = _flush_subnormals(product)
    if adds:
        product = np.add(product, bias, out=None if product is data else product)
    return to_float32(product)


def _flush_subnormals(values: np.ndarray) -> np.ndarray:
    magnitude = np.abs(values)
    if not values.size or magnitude.min() >= _SMALLEST_NORMAL:
        return values
    subnormal = (magnitude < _SMALLEST_NORMAL) & (magnitude > 0)
    return np.where(subnormal, values * 0, values) if subnormal.any() else values


def store_checked(
    call: Call, dst: Tensor, data: np.ndarray, steps: list[ChainLink], stages: list[np.ndarray]
) -> None:
    """Store the last of `stages`, the float32 values that `steps` went through from `data`."""
    result = stages[-1]
    known = casts.bounds(result) if dst.dtype.is_integer else None
    if known is not None and _gives_integers(steps):
        operands = [data, *(step.operand for step in steps)]
        if (
            not _small(known)
            or any(map(_may_round_on_entry, operands))
            or not all(_small(casts.bounds(stage)) for stage in stages[:-1])
        ):
            _check_steps(call, operands, steps, result)
    casts.store(call, dst, result, known)


def store_computed(
    call: Call, dst: Tensor, compute: Callable[..., Any], *operands: Any
) -> np.ndarray:
    """Store `compute(*operands)` in float32, and return it as it was before the cast.

    For an integer `dst` it is computed again in float64, to see whether float32 lost bits.
    """
    result = to_float32(np.asarray(compute(*map(to_float32, operands))))
    if dst.dtype.is_integer:
        wide = [np.asarray(operand).astype(np.float64) for operand in operands]
        if all((values == np.rint(values)).all() for values in wide):
            exact = compute(*wide)
            lost = (exact != result) & (exact == np.rint(exact)) & np.isfinite(result)
            if lost.any():
                first, got = f"{exact[lost][0]:.0f}", f"{result[lost][0]:.0f}"
                casts.report_lost_bits(call, first, got, int(lost.sum()), _USE_GPSIMD)
    casts.store(call, dst, result)
    return result


def _small(known: casts.Bounds) -> bool:
    return known[0] > -EXACT_LIMIT and known[1] < EXACT_LIMIT


def _may_round_on_entry(operand: Any) -> bool:
    if not isinstance(operand, np.ndarray):
        return abs(float(operand)) > EXACT_LIMIT
    words = operand.dtype.kind in "iu" and operand.itemsize == 4
    return words and not _small(casts.integer_bounds(operand))


def _check_steps(
    call: Call, operands: list[Any], steps: list[ChainLink], result: np.ndarray
) -> None:
    wide = [np.asarray(operand).astype(np.float64) for operand in operands]
    exact = _evaluate(wide, steps)
    lost = (np.rint(exact) != np.rint(result)) & np.isfinite(result)
    if not lost.any():
        return
    # Rounding a float is no fault. Only integer operands can lose bits.
    all_integers, rounded_on_entry = np.ones_like(lost), np.zeros_like(lost)
    for operand, values in zip(operands, wide, strict=True):
        all_integers &= values == np.rint(values)
        if np.asarray(operand).dtype.kind in "iu":
            rounded_on_entry |= values != to_float32(operand)
    lost &= all_integers | rounded_on_entry
    if lost.any():
        at = np.unravel_index(np.argmax(lost), lost.shape)
        first = [np.broadcast_to(values, lost.shape)[at] for values in wide]
        value = f"{exact[at]:.0f}"
        if np.isfinite(first).all() and not any(step.operator.instead for step in steps):
            # A product of two words is too long even for float64.
            fractions = [np.array([Fraction(operand)], object) for operand in first]
            value = str(round(_evaluate(fractions, steps)[0]))
        casts.report_lost_bits(call, value, f"{result[at]:.0f}", int(lost.sum()), _USE_GPSIMD)


def _evaluate(operands: Sequence[np.ndarray], steps: list[ChainLink]) -> np.ndarray:
    value = operands[0]
    for step, operand in zip(steps, operands[1:], strict=True):
        value = apply_step(step, value, operand)
    return value


def read_like(call: Call, tensor: Tensor, like: Tensor) -> np.ndarray:
    """The values of an operand that passed `expect_alike`, in the shape of `like`."""
    values = call.read(tensor)
    if values.shape == like.shape:
        return values
    if values.size == like.size:
        return values.reshape(like.shape)
    shape = broadcast_shape(values.shape, like.shape)
    assert shape is not None
    return np.broadcast_to(values.reshape(shape), like.shape)


def read_rows(call: Call, tile: Tensor) -> np.ndarray:
    """The tile's values with its free dimensions flattened."""
    return as_rows(call.read(tile))


def as_rows(values: np.ndarray) -> np.ndarray:
    return values.reshape(len(values), math.prod(values.shape[1:]))


def read_per_partition(call: Call, operand: Any, like: Tensor | None = None) -> Any:
    """A constant as it is, or a (P, 1) tile shaped to broadcast against `like` or against rows."""
    if isinstance(operand, Tensor):
        return call.read(operand).reshape((-1,) + (1,) * (1 if like is None else like.ndim - 1))
    return 0 if operand is None else operand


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
