"""New tensors, and the functions that load, store and rearrange them."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from workbench.core.trace import ON_CHIP
from workbench.core.values import dtypes
from workbench.emulator.frontends.legacy.compiler import Placement
from workbench.emulator.frontends.legacy.grid import current_program, flushed_program
from workbench.emulator.frontends.legacy.isa import movement
from workbench.emulator.frontends.legacy.isa.arithmetic import nc_matmul, nc_transpose
from workbench.emulator.frontends.legacy.isa.movement import memset
from workbench.emulator.frontends.legacy.language.types import static_cast
from workbench.emulator.frontends.legacy.tensors import results
from workbench.emulator.frontends.legacy.tensors.indices import Box, Index, Mask, Shape, boxes_of
from workbench.emulator.frontends.legacy.tensors.operands import tile_of, whole_rows
from workbench.emulator.frontends.legacy.tensors.results import compute
from workbench.emulator.frontends.legacy.tensors.view import Memory, View, machine_dtype
from workbench.emulator.frontends.nki.language import creation as current
from workbench.emulator.frontends.nki.lowering import in_dtype, in_sbuf, is_number, nisa
from workbench.emulator.machine.cores import OPERAND, report, stop, user_stack
from workbench.emulator.machine.memory import Tensor as Tile
from workbench.emulator.machine.objects import MemoryRegion, dge_mode, oob_mode

__all__ = [
    "atomic_rmw", "broadcast_to", "copy", "empty_like", "expand_dims", "full", "gather_flattened",
    "load", "load_transpose2d", "matmul", "ndarray", "ones", "par_dim", "rand", "random_seed",
    "shared_constant", "shared_identity_matrix", "store", "transpose", "zeros", "zeros_like",
]  # fmt: skip


class par_dim(int):
    """Marks the size of the partition dimension. The dimensions before it count blocks."""

    __slots__ = ()


def parse_shape(shape: Any) -> tuple[Shape, int]:
    """A shape as plain integers, and the position of its `par_dim`, which is 0 without one."""
    given = tuple(shape) if isinstance(shape, tuple | list) else (shape,)
    try:
        sizes = tuple([operator.index(size) + 0 for size in given])
    except TypeError:
        stop(OPERAND, f"a shape must hold integers, not {shape!r}")
    return sizes or (1,), next((at for at, n in enumerate(given) if type(n) is par_dim), 0)


def _tensor(memory: Memory) -> View:
    view: View = current_program().launch.tensor_type._over(memory)
    return view


def _holding(tile: Tile) -> Memory:
    return Memory.holding(current_program().launch, tile)


def _shared(make: Callable[[], Tile], shape: Shape) -> Memory:
    """Every point of a launch grid gets the same tensor from its nth call."""
    program = current_program()
    made = program.launch.shared_hbm
    if program.shared_hbm_count == len(made):
        made.append(_holding(make()))
    memory: Memory = made[program.shared_hbm_count]
    program.shared_hbm_count += 1
    if memory.tile_shape != shape:
        problem = f"this tensor has shape {shape}, but {memory.tile_shape} at another point"
        stop(OPERAND, f"{problem} of the launch grid. All must create the same shared tensors")
    return memory


def _declare(shape: Any, dtype: Any, buffer: Any, name: str, initial: Any = None) -> Memory:
    sizes, axis = parse_shape(shape)
    if min(sizes) < 1:
        stop(OPERAND, f"every size must be at least 1, not {sizes}")
    if not isinstance(buffer, MemoryRegion | Placement | None):
        stop(OPERAND, f"buffer must be a memory such as nl.sbuf, or an allocator, not {buffer!r}")
    space = buffer.space if isinstance(buffer, Placement) else (buffer or MemoryRegion.sbuf).value
    dtype = machine_dtype(dtype)
    if space not in ON_CHIP:
        return _in_hbm(sizes, dtype, space, name or "", initial)
    tile_shape = sizes[axis:] if len(sizes) > axis + 1 else (sizes[axis], 1)
    program = current_program()
    if (blocks := math.prod(sizes[:axis])) > program.launch.core.machine.max_steps:
        program.launch.core.machine.stop_at_limit(f"this tensor has {blocks:,} blocks")
    memory = Memory(program.launch, tile_shape, dtype, space, user_stack())
    memory.block_shape, memory.name, memory.initial = sizes[:axis], name or "", initial
    if not isinstance(buffer, Placement):
        program.if_placing("legacy-mixed-allocation", "this tensor has no place")
    elif not program.ignores_placement:
        # The compiler traces a loop's body once, so an address that the body advances stays put.
        buffer = program.launch.placements.setdefault((program.placed, memory.stack), buffer)
        program.placed += 1
        row_bytes = math.prod(tile_shape[1:]) * dtype.itemsize
        memory.place = lambda index: buffer.address(index, tile_shape[0], row_bytes)
        if initial is not None:
            report("legacy-filled-allocation", f"this tensor starts as {initial}")
    return memory


def _in_hbm(shape: Shape, dtype: Any, space: str, name: str, initial: Any) -> Memory:
    make = functools.partial(current.ndarray, shape, dtype, MemoryRegion[space], name)
    if space == "private_hbm":
        current_program().if_placing("legacy-allocated-scratch", "this tensor is in private HBM")
    memory = _shared(make, shape) if space == "shared_hbm" else _holding(make())
    if initial is not None:
        report("legacy-filled-hbm", f"this tensor starts as {initial}")
        if not memory.blocks[0].tile._storage.written:
            flushed_program()
            results.fill(View._over(memory), initial)
    return memory


def ndarray(shape: Any, dtype: Any, buffer: Any = None, name: str = "") -> View:
    """A tensor that holds nothing yet, in SBUF unless `buffer` says otherwise."""
    return _tensor(_declare(shape, dtype, buffer, name))


def full(
    shape: Any,
    fill_value: float,
    dtype: Any,
    buffer: Any = None,
    name: str = "",
    lazy_initialization: bool = False,
) -> View:
    """A tensor with `fill_value` in every element. Each block is filled at its first use."""
    if not is_number(fill_value):
        stop(OPERAND, f"fill_value must be a number, not {type(fill_value).__name__}")
    memory = _declare(shape, dtype, buffer, name, fill_value)
    memory.lazy = lazy_initialization
    return _tensor(memory)


def zeros(
    shape: Any, dtype: Any, buffer: Any = None, name: str = "", lazy_initialization: bool = False
) -> View:
    """A tensor of zeros. In PSUM, a matmul that is added to all of it simply starts the sum."""
    return full(shape, 0, dtype, buffer, name, lazy_initialization)


def ones(shape: Any, dtype: Any, buffer: Any = None, name: str = "") -> View:
    """A tensor of ones."""
    return full(shape, 1, dtype, buffer, name)


def _like(a: Any, dtype: Any) -> tuple[list[int], Any]:
    if not isinstance(a, View):
        stop(OPERAND, f"a must be a tensor, not {type(a).__name__}")
    shape = [par_dim(n) if dim == a._partition_axis else n for dim, n in enumerate(a.shape)]
    return shape, a._dtype if dtype is None else dtype


def empty_like(a: Any, dtype: Any = None, *, buffer: Any = None, name: str = "") -> View:
    """A tensor with the shape of `a`, in SBUF unless `buffer` says otherwise."""
    return ndarray(*_like(a, dtype), buffer=buffer, name=name)


def zeros_like(
    a: Any,
    dtype: Any = None,
    *,
    buffer: Any = None,
    name: str = "",
    lazy_initialization: bool = False,
) -> View:
    """Zeros with the shape of `a`, in SBUF unless `buffer` says otherwise."""
    return zeros(*_like(a, dtype), buffer, name, lazy_initialization)


def shared_constant(constant: Any, dtype: Any = None) -> View:
    """A tensor in shared HBM that holds an array."""
    values = np.atleast_1d(constant if dtype is None else static_cast(constant, dtype))
    memory = _shared(lambda: current.shared_constant(values), values.shape)
    if current_program().launch.constants.setdefault(memory, values.tobytes()) != values.tobytes():
        stop(OPERAND, "this constant differs between points of the launch grid, which share it")
    return _tensor(memory)


def shared_identity_matrix(n: int, dtype: Any = np.uint8) -> View:
    """An identity matrix in shared HBM."""
    return shared_constant(np.identity(n, np.float32), dtype)


def rand(shape: Any, dtype: Any = np.float32) -> View:
    """Uniform values in [0, 1). They have the device's distribution, but not its stream."""
    flushed_program()
    return _tensor(_holding(current.rand(parse_shape(shape)[0], machine_dtype(dtype))))


def random_seed(seed: Any, *, mask: Any = None) -> None:
    """Seed `rand` and `dropout`, from a number or from a tile of one element."""
    tile = full((1, 1), seed, dtypes.int32) if is_number(seed) else tile_of(seed, "seed")
    flushed_program()
    if boxes_of(mask, tile.shape):
        nisa.set_rng_seed(tile._read())


def _expect_hbm(value: Any, label: str) -> View:
    view = tile_of(value, label)
    if view._on_chip:
        report("legacy-wrong-memory", f"{label} is in {view._memory.space}, but must be in HBM")
    return view


def _matrix(view: View, label: str) -> View:
    if len(view.shape) > 2:
        stop("legacy-too-many-dimensions", f"{label} has shape {view.shape}")
    return view


def load(
    src: Any,
    *,
    mask: Any = None,
    dtype: Any = None,
    mode: oob_mode = oob_mode.error,
    dge_mode: dge_mode = dge_mode.unknown,
) -> View:
    """Copy from HBM to a tile in SBUF. `mode=oob_mode.skip` leaves out rows past the tensor."""
    instruction = functools.partial(nisa.dma_copy, oob_mode=mode, dge_mode=dge_mode)
    skips = mode is oob_mode.skip
    return movement.copying(instruction, _expect_hbm(src, "src"), dtype, mask, ("sbuf",), skips)


def store(
    dst: Any,
    value: Any,
    *,
    mask: Any = None,
    mode: oob_mode = oob_mode.error,
    dge_mode: dge_mode = dge_mode.unknown,
) -> None:
    """Copy a tile or a number to HBM. A tile in PSUM goes by way of SBUF."""
    dst = _expect_hbm(dst, "dst")
    if is_number(value):
        flushed_program()
        results.fill(dst, value, boxes_of(mask, dst.shape))
        return
    dst, value = results.paired(dst, tile_of(value, "value"), mask)
    if not value._on_chip:
        report("legacy-wrong-memory", "value is in HBM, but must be a tile")
    if value._memory.space == "psum":
        value = movement.tensor_copy(value, dtype=dst._dtype, mask=mask)
    movement.dma_copy(dst=dst, src=value, mask=mask, oob_mode=mode, dge_mode=dge_mode)


def atomic_rmw(dst: Any, value: Any, op: Any, *, mask: Any = None) -> None:
    """Add a tile or a number to rows of HBM. Rows that are named twice get both additions."""
    dst = _expect_hbm(dst, "dst")
    tile = memset(dst.shape, value, dst._dtype) if is_number(value) else tile_of(value, "value")
    if tile._memory.space == "psum":
        tile = movement.tensor_copy(tile, mask=mask)
    movement.dma_copy(dst=dst, src=tile, mask=mask, dst_rmw_op=op)


def load_transpose2d(src: Any, *, mask: Any = None, dtype: Any = None) -> View:
    """Copy the transpose of a matrix in HBM to a tile in SBUF."""
    return movement.dma_transpose(_matrix(_expect_hbm(src, "src"), "src"), mask=mask, dtype=dtype)


def copy(src: Any, *, mask: Any = None, dtype: Any = None) -> View:
    """A copy of a tile, in SBUF unless it is assigned to PSUM."""
    return movement.tensor_copy(src, mask=mask, dtype=dtype)


def transpose(x: Any, *, dtype: Any = None, mask: Any = None) -> View:
    """A matrix's transpose, made by the Tensor engine."""
    return nc_transpose(_matrix(tile_of(x, "x"), "x"), dtype=dtype, mask=mask)


def matmul(x: Any, y: Any, *, transpose_x: bool = False, mask: Any = None) -> View:
    """`x @ y`, or `x.T @ y` with `transpose_x`, as float32 in PSUM."""
    if not transpose_x:
        own = getattr(x, "_mask", None)
        if own is None and not isinstance(mask, Mask):
            own = mask
        x = transpose(x, mask=own)
        x._mask = own
        if isinstance(own, Mask):
            swapped = (Index(i.shape[::-1], i.steps[::-1], i.start) for i, _ in own.tests)
            x._mask = Mask(tuple(zip(swapped, (test for _, test in own.tests), strict=True)))
    return nc_matmul(x, y, mask=mask)


def expand_dims(data: Any, axis: Any) -> View:
    """A view with a new dimension of size 1 at each of `axis`."""
    data = tile_of(data, "data")
    shape = np.expand_dims(np.broadcast_to(0, data.shape), axis).shape
    view = data._reshaped(shape)
    if view is None or (data._on_chip and shape[0] != data.shape[0]):
        stop(OPERAND, f"a new axis must come after the partitions of {data.shape}, not at {axis}")
    return view


def broadcast_to(src: Any, shape: Any) -> View:
    """A view of `shape`, with `src` repeated along its dimensions of size 1."""
    view, sizes = tile_of(src, "src"), parse_shape(shape)[0]
    if isinstance(src, View) and not src._on_chip and len(src.shape) < len(sizes):
        view = src._reshaped((1,) * (len(sizes) - len(src.shape)) + src.shape) or view
    result = view._fitted(sizes)
    if result is None:
        stop(OPERAND, f"shape {view.shape} does not broadcast to {sizes}")
    return result


def gather_flattened(data: Any, indices: Any, *, mask: Any = None, dtype: Any = None) -> View:
    """In each partition, the elements of `data` at `indices` into its flattened free dimensions."""
    data, indices = tile_of(data, "data"), tile_of(indices, "indices")

    def emit(dst: Tile, box: Box) -> None:
        rows = in_dtype(in_sbuf(data._read(whole_rows(data, box))), dst.dtype)
        nisa.nc_n_gather(dst, rows, in_sbuf(indices._read(box)))

    return compute(emit, indices.shape, data._dtype, dtype, mask, reaches=("sbuf",))
