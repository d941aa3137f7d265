"""Loops, ordering, annotations, and a core's place in the launch."""

from __future__ import annotations

import builtins
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from workbench.core.platform import capabilities
from workbench.core.rules import Rule
from workbench.emulator.frontends.nki.lowering import expect_tensor, integers
from workbench.emulator.frontends.nki.signatures import public
from workbench.emulator.frontends.nki.tensor import NkiTensor
from workbench.emulator.isa.registers import VirtualRegister, require_parser
from workbench.emulator.machine.call import on_device
from workbench.emulator.machine.control_flow import CountedLoop, OpenBody, WhileLoop
from workbench.emulator.machine.cores import (
    Bindings,
    current_core,
    inside_kernel,
    report,
    require,
    stop,
    user_stack,
)
from workbench.emulator.machine.faults import OPERAND
from workbench.emulator.machine.objects import DynamicSlice

__all__ = [
    "affine_range",
    "device_print",
    "ds",
    "dynamic_range",
    "fori_loop",
    "no_reorder",
    "num_programs",
    "profiler_region_close",
    "profiler_region_open",
    "program_id",
    "program_ndim",
    "range",
    "sequential_range",
    "static_range",
    "while_loop",
]


LOOP_IN_ORDERED_BLOCK = Rule(
    "loop-in-ordered-block",
    "wont-compile",
    "A device loop is inside nl.no_reorder()",
    "Put the no_reorder block inside the loop's body",
)
PROFILER_REGION = Rule(
    "malformed-profiler-region",
    "wont-compile",
    "A profiler region is not opened and closed, or its label holds one of , @ # |",
)
PRINTING_A_VECTOR = Rule(
    "device-print-of-vector",
    "wont-compile",
    "nl.device_print is given a tensor in HBM with one dimension",
    "Reshape it to two",
)


def ds(start: Any, size: int) -> DynamicSlice:
    """The slice `start : start + size`. From NKI 0.7, `start` may be a register or a tile."""
    return DynamicSlice(start, size)


def _check_axis(axis: Any) -> None:
    if axis not in (0, None, (0,), [0]):
        stop(OPERAND, f"a launch has one axis, 0, so there is no axis {axis!r}")


@public
def program_id(axis: int = 0) -> int:
    """Which of the launch's cores this is: 0 or 1."""
    _check_axis(axis)
    return current_core().index


@public
def num_programs(axes: int = 0) -> int:
    """How many cores the launch has: its LNC degree."""
    _check_axis(axes)
    return current_core().settings.lnc


def program_ndim() -> int:
    """1 at LNC 2, and 0 at LNC 1, which has no launch grid."""
    return int(current_core().settings.lnc > 1)


@public
def static_range(start: int, stop: int | None = None, step: int = 1) -> builtins.range:
    """Python's `range`: the compiler unrolls the loop."""
    bounds = (0, start) if stop is None else (start, stop)
    indices = builtins.range(*integers("range", "(start, stop, step)", (*bounds, step)))
    return current_core().machine.within_limit(indices) if inside_kernel() else indices


affine_range = sequential_range = range = static_range


def _enter_device_loop(name: str) -> None:
    if current_core().in_order is not None:
        report(LOOP_IN_ORDERED_BLOCK, f"nl.{name} cannot be inside nl.no_reorder()")


def _device_indices(name: str, start: Any, end: Any, step: Any) -> Iterator[VirtualRegister]:
    _enter_device_loop(name)
    if not isinstance(step, int | np.integer) or step < 1:
        stop(OPERAND, f"nl.{name}: step must be a positive constant, not {step!r}")
    for bound in (start, end):
        if not isinstance(bound, VirtualRegister | int | np.integer):
            problem = f"nl.{name}: a bound must be an integer or a register, not {bound!r}"
            stop(OPERAND, f"{problem}. Load a tile with nisa.register_load first")
    index = VirtualRegister(frozen=True)
    body = OpenBody(CountedLoop(name, start, end, int(step), index))
    yield index
    body.close()


@public
def dynamic_range(start: Any, stop: Any = None, step: int = 1) -> Iterator[VirtualRegister]:
    """A loop on the device, whose bounds may be registers. Each index is a read-only register."""
    require_parser("nl.dynamic_range", "nl.fori_loop")
    lower, upper = (0, start) if stop is None else (start, stop)
    return _device_indices("dynamic_range", lower, upper, step)


@public
def fori_loop(
    lower: Any, upper: Any, body_fun: Callable[[VirtualRegister], Any], step: int = 1
) -> None:
    """Run the instructions of `body_fun` for each index. It is called once, with a register."""
    require(capabilities.STRUCTURED_LOOPS, "nl.fori_loop", "nl.dynamic_range")
    for index in _device_indices("fori_loop", lower, upper, step):
        body_fun(index)


@public
def while_loop(
    init: VirtualRegister, body_fun: Callable[[VirtualRegister], VirtualRegister]
) -> None:
    """Run the instructions of `body_fun` while the register, or the one it returns, is not 0."""
    require(capabilities.STRUCTURED_LOOPS, "nl.while_loop", "`while register:`")
    _enter_device_loop("while_loop")
    if not isinstance(init, VirtualRegister):
        stop(OPERAND, f"nl.while_loop: init must be a register, not {init!r}")
    given = VirtualRegister()
    body = OpenBody(loop := WhileLoop("while_loop", init, given, given))
    loop.later = body_fun(given)
    if not isinstance(loop.later, VirtualRegister):
        stop(OPERAND, f"nl.while_loop: body_fun must return a register, not {loop.later!r}")
    body.close()


@contextlib.contextmanager
def no_reorder() -> Iterator[None]:
    """Within the block, each instruction waits for the one before."""
    if current_core().in_order is not None:
        yield
        return
    on_device(_keep_in_order, ())
    try:
        yield
    finally:
        on_device(_keep_in_order, None)


def _keep_in_order(bindings: Bindings, last: tuple[int, ...] | None) -> None:
    bindings.core.in_order = last


@public
def profiler_region_open(label: str, color: str = "") -> None:
    """Start a named region. Its instructions get `label` as their stage in the timeline."""
    require(capabilities.PROFILER_REGIONS, "nl.profiler_region_open")
    if not isinstance(label, str) or set(label) & set(",@#|"):
        report(PROFILER_REGION, f"a region's label is text without , @ # or |, not {label!r}")
    core = current_core()
    unclosed = f"the profiler region {label!r} is never closed. Call nl.profiler_region_close()"
    core.regions.append((core.stage, PROFILER_REGION.finding(unclosed, user_stack())))
    core.stage = str(label)


def profiler_region_close() -> None:
    """End the region that was opened last."""
    core = current_core()
    if core.regions:
        core.stage = core.regions.pop()[0]
    else:
        report(PROFILER_REGION, "nl.profiler_region_close: no region is open")


@public
def device_print(print_prefix: str, tensor: NkiTensor) -> None:
    """Print a tensor's values at once, after the prefix. An estimate prints nothing."""
    expect_tensor("device_print", tensor=tensor)
    if tensor.ndim == 1:
        report(PRINTING_A_VECTOR, f"NKI 0.3 cannot print {tensor._describe()}")
    if tensor.is_indirect():
        stop(OPERAND, "nl.device_print cannot show an indirect view. Copy it to a tile first")
    on_device(_print, print_prefix, tensor)


def _print(bindings: Bindings, prefix: str, tensor: NkiTensor) -> None:
    if tensor._has_values() and bindings.core.machine.watcher is None:
        print(prefix, tensor._elements(), sep="\n")
