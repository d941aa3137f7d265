"""`neuronxcc.nki.compiler`: direct allocation, and hints about scheduling and placement."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from workbench.emulator.frontends.legacy.grid import (
    current_program,
    flushed_program,
    split_grid,
    with_grid,
)
from workbench.emulator.frontends.nki.language import control
from workbench.emulator.machine.cores import OPERAND, current_core, stop
from workbench.emulator.machine.objects import MemoryRegion

__all__ = [
    "allocation_scope",
    "enable_stack_allocator",
    "force_auto_alloc",
    "multi_buffer",
    "no_reorder",
    "skip_middle_end_transformations",
]

Counts = Sequence[int]


@dataclass(frozen=True)
class Placement:
    """A `buffer=` that says where each block goes."""

    space: str
    locate: Callable[..., Sequence[int]]  # takes a block's index, its partitions and its bytes

    def address(self, index: tuple[int, ...], partitions: int, row_bytes: int) -> tuple[int, int]:
        place = self.locate(index, partitions, row_bytes)
        wanted = "(partition, byte)" if self.space == "sbuf" else "(bank, partition, byte)"
        if not isinstance(place, tuple | list) or len(place) != wanted.count(",") + 1:
            stop(OPERAND, f"an allocator of {self.space} must return {wanted}, not {place!r}")
        *bank, partition, byte = map(int, place)
        return partition, byte + sum(bank) * current_core().target.psum_bank_bytes


def _slot(index: tuple[int, ...], counts: Counts) -> int:
    """A block's position among `counts` tiles, in row-major order, each index wrapping round."""
    pairs = enumerate(zip(index, counts, strict=False))
    return sum(at % count * math.prod(counts[dim + 1 :]) for dim, (at, count) in pairs)


def _sbuf_modulo(
    *,
    base_addr: int,
    base_partition: int = 0,
    num_par_tiles: Counts = (),
    num_free_tiles: Counts = (),
) -> Placement:
    """Blocks take turns in a fixed number of tiles, side by side from `base_addr`."""

    def locate(index: tuple[int, ...], partitions: int, row_bytes: int) -> tuple[int, int]:
        partition = base_partition + _slot(index, num_par_tiles) * partitions
        return partition, base_addr + _slot(index, num_free_tiles) * row_bytes

    return Placement("sbuf", locate)


def _psum_modulo(
    *,
    base_bank: int,
    base_addr: int = 0,
    base_partition: int = 0,
    num_bank_tiles: Counts = (),
    num_par_tiles: Counts = (),
    num_free_tiles: Counts = (),
) -> Placement:
    """Blocks take turns in a fixed number of banks, from `base_bank`."""
    in_bank = _sbuf_modulo(
        base_addr=base_addr,
        base_partition=base_partition,
        num_par_tiles=num_par_tiles,
        num_free_tiles=num_free_tiles,
    )

    def locate(index: tuple[int, ...], *sizes: int) -> tuple[int, ...]:
        return base_bank + _slot(index, num_bank_tiles), *in_bank.locate(index, *sizes)

    return Placement("psum", locate)


def allocators(space: str) -> dict[str, Any]:
    """The names of `compiler.sbuf` or `compiler.psum`."""

    def alloc(func: Callable[..., Sequence[int]]) -> Placement:
        """`func(idx, pdim_size, fdim_size)` gives each block's place."""
        if not {"idx", "pdim_size", "fdim_size"} <= inspect.signature(func).parameters.keys():
            return Placement(space, func)
        # AWS's own kernels bind an earlier parameter by name, so these must go by name too.
        return Placement(space, lambda at, p, f: func(idx=at, pdim_size=p, fdim_size=f))

    def auto_alloc() -> MemoryRegion:
        """Leave the place to the compiler."""
        return MemoryRegion[space]

    modulo = _sbuf_modulo if space == "sbuf" else _psum_modulo
    return {"alloc": alloc, "auto_alloc": auto_alloc, "mod_alloc": modulo}


def force_auto_alloc(func: Any = None) -> Any:
    """Have the compiler place every tensor of a kernel, whatever its `buffer=` says."""
    if func is None:
        return force_auto_alloc
    if hasattr(func, "func"):  # it stands above a launcher's decorator
        kernel = copy.copy(func)
        plain, grid = split_grid(func.func)
        kernel.func = with_grid(force_auto_alloc(plain), grid) if grid else force_auto_alloc(plain)
        return kernel

    @functools.wraps(func)
    def unplaced(*args: Any, **kwargs: Any) -> Any:
        current_program().ignores_placement = True
        return func(*args, **kwargs)

    return unplaced


def enable_stack_allocator(func: Any = None, log_level: int = 50) -> Any:
    """How the compiler transforms a kernel, and where it places tiles, changes no value."""
    return enable_stack_allocator if func is None else func


def multi_buffer(factor: int = 2) -> contextlib.AbstractContextManager[int]:
    """A hint about how long tiles live. The emulator sees that from their uses."""
    return contextlib.nullcontext(factor)


skip_middle_end_transformations, allocation_scope = enable_stack_allocator, multi_buffer


@contextlib.contextmanager
def no_reorder() -> Iterator[None]:
    """Within the block, each instruction waits for the one before."""
    program = flushed_program()
    with control.no_reorder():
        yield
        program.flush()
