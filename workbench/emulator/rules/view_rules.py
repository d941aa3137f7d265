"""The bounds and rules that a view must keep, and the findings for one that does not."""

import operator
from typing import Any, NoReturn

from workbench.core.findings import Finding
from workbench.core.platform import capabilities
from workbench.core.rules import RULES
from workbench.core.trace import ON_CHIP
from workbench.core.values.dtypes import INTEGERS, DType
from workbench.emulator.machine.control_flow import Register
from workbench.emulator.machine.cores import report, require, stop, user_stack
from workbench.emulator.machine.layout import Layout, LayoutError, rescale
from workbench.emulator.machine.memory import Tensor
from workbench.emulator.machine.objects import DynamicSlice

PARTITIONS_STAY = (
    "dimension 0 runs across partitions, and no view can change it. Move data between partitions "
    "with nisa.dma_copy or nisa.nc_transpose"
)
ONE_INDEX = "a view takes one run-time index, and this one has one already"

_ALL = slice(None)


def full_keys(tensor: Tensor, keys: tuple[Any, ...]) -> tuple[Any, ...]:
    """`keys` with any ellipsis spelt out."""
    dots = [at for at, part in enumerate(keys) if part is Ellipsis]
    spare = tensor.ndim - len(keys) + len(dots)
    if any(part is None for part in keys):
        _refuse_index(tensor, None)
    if spare < 0 or len(dots) > 1:
        tensor._refuse(f"{len(keys)} indices for {tensor.ndim} dimensions")
    if dots:
        keys = keys[: dots[0]] + (_ALL,) * spare + keys[dots[0] + 1 :]
    fixed = {"vector": 1, "free": 2}.get(tensor._region.indirect, 0)
    for part, extent in zip(keys[:fixed], tensor.shape, strict=False):
        if type(part) is not slice or part.indices(extent) != (0, extent, 1):
            tensor._refuse("an indirect dimension cannot be sliced. Slice the index tile instead")
    return keys


def _integer(tensor: Tensor, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        _refuse_index(tensor, value)


def _refuse_index(tensor: Tensor, value: Any) -> NoReturn:
    tensor._refuse(
        f"{value!r} is not an index. Use integers, slices, ... and nl.ds; for a new dimension "
        ".expand_dim(), to gather rows .vector_select(), and for other patterns .ap()"
    )


def slice_bounds(tensor: Tensor, dim: int, part: slice) -> tuple[int, int, int]:
    """A slice's start, count and step. One that passes the end is cut short there, as in NumPy."""
    extent = tensor.shape[dim]
    start, end, step = (
        None if bound is None else _integer(tensor, bound)
        for bound in (part.start, part.stop, part.step)
    )
    if step == 0:
        tensor._refuse("the step of a slice cannot be 0")
    chosen = range(extent)[start:end:step]
    if not chosen:
        return 0, 0, 1
    if any(bound is not None and abs(bound) > extent for bound in (start, end)):
        problem = f"the slice {_shown(part)} passes the end of dimension {dim}"
        report(
            "access-out-of-bounds",
            f"{problem} of {tensor._describe()}",
            f"Clamp it, as in min(end, {extent})",
        )
    if dim == 0 and tensor._space in ON_CHIP and len(chosen) > 1:
        check_partition_step(chosen.step)
    return chosen.start, len(chosen), chosen.step if len(chosen) > 1 else 1


def _shown(part: slice | DynamicSlice) -> str:
    if isinstance(part, DynamicSlice):
        part = slice(part.start, part.start + part.size)
    return ":".join("" if bound is None else str(bound) for bound in (part.start, part.stop))


def emptiness(tensor: Tensor, dim: int, part: slice | DynamicSlice) -> Finding:
    """The fault of using a view that `part` left empty."""
    problem = f"the slice {_shown(part)} takes nothing from dimension {dim} of {tensor._describe()}"
    return RULES["access-out-of-bounds"].finding(problem, user_stack())


def index_bounds(tensor: Tensor, dim: int, part: Any) -> tuple[int, int]:
    """The start and count of an integer index or of an `nl.ds` with a constant start."""
    extent = tensor.shape[dim]
    if type(part) is DynamicSlice:
        start, size = _integer(tensor, part.start), _integer(tensor, part.size)
        if start < 0:
            stop(
                "access-out-of-bounds", f"nl.ds({start}, {size}) starts before dimension {dim} does"
            )
        return slice_bounds(tensor, dim, slice(start, start + max(size, 0)))[:2]
    index = _integer(tensor, part)
    if not -extent <= index < extent:
        stop(
            "access-out-of-bounds",
            f"index {index} is outside dimension {dim} of {tensor._describe()}",
        )
    return index % extent, 1


def check_partition_step(step: int) -> None:
    problem = f"the view steps by {step} across partitions, but must take consecutive ones"
    if step < 0:
        stop("partition-step", problem)
    if step != 1:
        report("partition-step", f"{problem} (NCC_IBIR158)")


def partition_pattern(tensor: Tensor, pattern: Layout, dtype: DType) -> Layout:
    """An on-chip pattern's first pair must step from one partition to the next."""
    buffer = tensor._region.buffer
    row = rescale(buffer.row_bytes, 1, dtype.itemsize, "a partition of the tile")
    if pattern.shape[0] == 1:
        return pattern.splice(0, 1, (1,), (row,))
    if (stride := pattern.strides[0]) % row:
        problem = (
            f"the first stride is {stride}, but must be {row}: the number of {dtype} elements in "
            "one partition of the whole tile"
        )
        own_bytes = tensor._region.free_size * tensor.dtype.itemsize
        if stride * dtype.itemsize != own_bytes or not tensor.is_contiguous():
            raise LayoutError(problem)
        report("stride-of-a-part", f".ap() of {tensor._describe()}: {problem}")
        start = tensor.offset * tensor.dtype.itemsize // dtype.itemsize
        partition, column = divmod(pattern.offset - start, stride)
        return Layout(pattern.shape, (row, *pattern.strides[1:]), start + partition * row + column)
    check_partition_step(pattern.strides[0] // row)
    return pattern


def overrun(view: Tensor, pattern: Any) -> Finding | None:
    """How a pattern leaves its buffer. What an index moves is checked when the index is read."""
    region = view._region
    buffer = region.buffer
    row = buffer.row_bytes // region.itemsize
    on_chip = buffer.space in ON_CHIP
    first = region.offset // row if on_chip else 0
    last = first + (region.shape[0] - 1) * (region.strides[0] // row) if on_chip else 0
    low, high = region.span()
    if first < 0 or last >= buffer.partitions:
        problem = f"partitions {first} to {last}, but the tile has {buffer.partitions}"
    elif not region.indirect and (low < 0 or high > row):
        holder = "each partition of the tile" if on_chip else f"the {buffer.shape} tensor"
        problem = f"elements {low} to {high - 1}, but {holder} has {row}"
    else:
        return None
    message = f"pattern {pattern} at offset {region.offset} takes {problem}"
    return RULES["access-out-of-bounds"].finding(
        message, user_stack(), "Shorten it or move its offset"
    )


def check_index(tensor: Tensor, kind: str, index: Any, dim: int = 0) -> None:
    """`index` can serve as a run-time index of this kind into `tensor`."""
    if tensor._indirection is not None:
        tensor._refuse(ONE_INDEX)
    if kind == "scalar" and isinstance(index, Register):
        if index.frozen:
            report("loop-index-as-offset", "in NKI 0.3 a loop's index cannot be a scalar_offset")
        index.expect_number("an offset on chip" if tensor._space in ON_CHIP else "")
        return
    label = {"scalar": "scalar_offset", "vector": "vector_offset", "free": "index"}[kind]
    if not isinstance(index, Tensor):
        advice = "Add a constant to offset instead" if isinstance(index, int) else "Pass a tile"
        tensor._refuse(f"{label} must be a tile of integers, not {index!r}. {advice}")
    if index.dtype not in INTEGERS or index._indirection is not None:
        wanted = "a direct view of integers of up to 32 bits"
        tensor._refuse(f"{label} must be {wanted}, not {index._describe()}")
    if index._space != "sbuf":
        report("operand-memory", f"{label} is in {index._space}", "Copy it to SBUF first")
    on_chip = tensor._space in ON_CHIP
    if kind == "scalar" and index.size != 1:
        tensor._refuse(f"{label} must have shape (1, 1), not {index.shape}")
    if kind == "scalar" and on_chip and dim == 0 and tensor.shape[0] > 1:
        tensor._refuse("a run-time index cannot choose partitions. Pass a free indirect_dim")
    if kind == "vector" and (on_chip or dim != 0):
        tensor._refuse(f"{label} chooses along dimension 0 of a tensor in HBM, and nothing else")
    if kind == "free":
        _check_free_index(tensor, index)


def _check_free_index(tensor: Tensor, index: Tensor) -> None:
    if tensor._space not in ON_CHIP:
        tensor._refuse(".indirect() is for tiles on chip. In HBM use .vector_select()")
    if index.ndim != 2 or index.shape[0] != tensor.shape[0]:
        tensor._refuse(f"index must have shape ({tensor.shape[0]}, K), not {index.shape}")
    require(capabilities.INDIRECT_VIEWS, ".indirect()", "nisa.nc_n_gather or nisa.local_gather")
