"""Loops, ordering, annotations, and a core's place in the launch."""

from __future__ import annotations

import builtins
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from workbench.core.platform import capabilities
from workbench.core.rules import RULES
from workbench.emulator.frontends.nki.lowering import expect_tensor, integers
from workbench.emulator.frontends.nki.namespaces import public
from workbench.emulator.frontends.nki.tensor import NkiTensor
from workbench.emulator.isa.registers import NkiScalar, VirtualRegister, require_parser
from workbench.emulator.machine.call import on_device
from workbench.emulator.machine.control_flow import Branch, CountedLoop, OpenBody, WhileLoop
from workbench.emulator.machine.cores import (
    OPERAND,
    Bindings,
    current_core,
    has,
    inside_kernel,
    report,
    require,
    stop,
    user_stack,
)
from workbench.emulator.machine.objects import DynamicSlice

__all__ = [
    "affine_range", "contiguous_indices", "ds", "dynamic_range", "interleaved_indices",
    "no_reorder", "profiler_region_close", "program_ndim",
]  # fmt: skip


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
    current_core().machine.trace.program.counts_cores = True
    return current_core().settings.lnc


def program_ndim() -> int:
    """1 at LNC 2, and 0 at LNC 1, which has no launch grid."""
    return int(current_core().settings.lnc > 1)


def _check_shards(extent: int, shard_id: int, num_shards: int) -> None:
    if inside_kernel():
        require(capabilities.SHARDS_AND_STREAMS, "a shard's slice")
    if any(type(value) is not int for value in (extent, shard_id, num_shards)):
        raise TypeError("extent, shard_id and num_shards must be Python integers")
    if not 0 <= shard_id < num_shards <= extent:
        given = f"{shard_id}, {num_shards} and {extent}"
        raise ValueError(f"a shard needs 0 <= shard_id < num_shards <= extent, not {given}")


def contiguous_indices(extent: int, *, shard_id: int, num_shards: int) -> slice:
    """One of `num_shards` adjacent parts of `range(extent)`. The first take what is left over."""
    _check_shards(extent, shard_id, num_shards)
    size, left = divmod(extent, num_shards)
    start = shard_id * size + min(shard_id, left)
    return slice(start, start + size + (shard_id < left))


def interleaved_indices(extent: int, *, shard_id: int, num_shards: int) -> slice:
    """Every `num_shards`th index of `range(extent)`, from `shard_id`."""
    _check_shards(extent, shard_id, num_shards)
    return slice(shard_id, extent, num_shards)


@public
def static_range(start: int, stop: int | None = None, step: int = 1) -> builtins.range:
    """Python's `range`: the compiler unrolls the loop."""
    bounds = (0, start) if stop is None else (start, stop)
    indices = builtins.range(*integers("range", "(start, stop, step)", (*bounds, step)))
    return current_core().machine.within_limit(indices) if inside_kernel() else indices


affine_range = sequential_range = range = static_range


def _enter_device_loop(name: str) -> None:
    if current_core().in_order is not None:
        report("loop-in-ordered-block", f"nl.{name} cannot be inside nl.no_reorder()")


def _device_indices(
    name: str, start: Any, end: Any, step: Any, unroll: bool | None = None
) -> Iterator[VirtualRegister]:
    if not unroll:
        _enter_device_loop(name)
    if not isinstance(step, int | np.integer) or step < 1:
        stop(OPERAND, f"nl.{name}: step must be a positive constant, not {step!r}")
    for bound in (start, end):
        if isinstance(bound, VirtualRegister):
            bound.expect_number("a loop's bound")
            if unroll:
                report(OPERAND, f"nl.{name}: unroll=True needs bounds that are Python integers")
        elif not isinstance(bound, int | np.integer):
            problem = f"nl.{name}: a bound must be an integer or a scalar, not {bound!r}"
            stop(OPERAND, f"{problem}. Load a tile with nisa.scalar_load first")
    is_scalar = name == "fori_loop" and VirtualRegister not in (type(start), type(end))
    is_scalar &= has(capabilities.DEVICE_SCALARS)
    index = NkiScalar() if is_scalar else VirtualRegister(frozen=True)
    body = OpenBody(CountedLoop(name, start, end, int(step), index, is_marked=not unroll))
    yield index
    body.close()


def dynamic_range(start: Any, stop: Any = None, step: int = 1) -> Iterator[VirtualRegister]:
    """A loop on the device, whose bounds may be registers. Each index is a read-only register."""
    require_parser("nl.dynamic_range", "nl.fori_loop")
    lower, upper = (0, start) if stop is None else (start, stop)
    return _device_indices("dynamic_range", lower, upper, step)


@public
def fori_loop(
    lower: Any,
    upper: Any,
    body_fun: Callable[[Any], Any],
    step: int = 1,
    unroll: bool | None = None,
) -> None:
    """Run the instructions of `body_fun` for each index. It is called once, even with `unroll`."""
    require(capabilities.STRUCTURED_LOOPS, "nl.fori_loop", "nl.dynamic_range")
    if unroll is not None:
        require(capabilities.UNROLLED_LOOPS, "unroll=")
    for index in _device_indices("fori_loop", lower, upper, step, unroll):
        body_fun(index)


def _condition(what: str, value: Any, allowed: tuple[str, ...]) -> Any:
    if type(value) is VirtualRegister:
        return value
    if not isinstance(value, NkiScalar | int | np.integer):
        stop(OPERAND, f"{what} must be a scalar or an integer, not {value!r}")
    dtype = type(value).__name__ if isinstance(value, int) else value.dtype
    if dtype not in allowed:
        report(
            "misused-scalar", f"{what} cannot be {dtype}", "Pass an int32, as a comparison gives"
        )
    if engine := getattr(value, "engine", None):
        report("misused-scalar", f"{what} is held only by {engine}", "Load it without engine=")
    return value


def _loop_condition(label: str, value: Any) -> Any:
    if type(value) is not VirtualRegister:
        require(capabilities.SCALAR_CONDITIONS, f"a scalar or an integer as {label}", "a register")
    return _condition(f"nl.while_loop: {label}", value, ("int", "int32"))


@public
def while_loop(init: Any, body_fun: Callable[[Any], Any]) -> None:
    """Run the instructions of `body_fun` while `init`, or what that returns, is not 0."""
    require(capabilities.STRUCTURED_LOOPS, "nl.while_loop", "`while register:`")
    _enter_device_loop("while_loop")
    _loop_condition("init", init)
    given = VirtualRegister() if type(init) is VirtualRegister else NkiScalar()
    body = OpenBody(loop := WhileLoop("while_loop", init, given, given))
    loop.later = _loop_condition("the result of body_fun", body_fun(given))
    body.close()


@public
def if_else(
    cond: Any, then_fn: Callable[[], Any], else_fn: Callable[[], Any] | None = None
) -> None:
    """Run the instructions of `then_fn` if `cond` is not 0, and else those of `else_fn`.

    With a scalar, Python calls both, once. With a Python value, it calls only the chosen one.
    """
    require(capabilities.SCALAR_CONDITIONS, "nl.if_else", "a device loop of 0 or 1 iterations")
    for label, side, wanted in (("then_fn", then_fn, True), ("else_fn", else_fn, False)):
        if isinstance(cond, int | np.integer | np.bool_):
            if side is not None and bool(cond) == wanted:
                side()
        elif side is not None:
            _condition("nl.if_else: cond", cond, ("int32", "uint32"))
            body = OpenBody(Branch(label, cond, wanted, is_marked=False))
            side()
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
        report(
            "malformed-profiler-region",
            f"a region's label is text without , @ # or |, not {label!r}",
        )
    core = current_core()
    unclosed = f"the profiler region {label!r} is never closed. Call nl.profiler_region_close()"
    rule = RULES["malformed-profiler-region"]
    core.owed["region", len(core.regions)] = rule.finding(unclosed, user_stack())
    core.regions.append(core.stage)
    core.stage = str(label)


def profiler_region_close() -> None:
    """End the region that was opened last."""
    core = current_core()
    if core.regions:
        core.stage = core.regions.pop()
        del core.owed["region", len(core.regions)]
    else:
        report("malformed-profiler-region", "nl.profiler_region_close: no region is open")


@public
def device_print(print_prefix: str, tensor: NkiTensor) -> None:
    """Print a tensor's values at once, after the prefix. An estimate prints nothing."""
    expect_tensor("device_print", tensor=tensor)
    if tensor.ndim == 1:
        report("device-print-of-vector", f"NKI 0.3 cannot print {tensor._describe()}")
    if tensor.is_indirect():
        stop(OPERAND, "nl.device_print cannot show an indirect view. Copy it to a tile first")
    on_device(_print, print_prefix, tensor)


def _print(bindings: Bindings, prefix: str, tensor: NkiTensor) -> None:
    if tensor._has_values() and bindings.core.machine.watcher is None:
        print(prefix, tensor._elements(), sep="\n")
