"""One instruction as it executes: what every `nki.isa` function is written against."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any, Concatenate, NoReturn, ParamSpec

import numpy as np

from workbench.core.findings import Finding, KernelError, Stack
from workbench.core.rules import Rule
from workbench.core.trace import Instruction, Region
from workbench.emulator.machine.calls.recorded_operands import recorded, recorded_defaults
from workbench.emulator.machine.cores.faults import OPERAND
from workbench.emulator.machine.cores.objects import NKIObject
from workbench.emulator.machine.cores.registers import VirtualRegister
from workbench.emulator.machine.cores.running import Core, current_core, stop, user_stack
from workbench.emulator.machine.memory.indirect import Resolved, index_in_use
from workbench.emulator.machine.memory.tensor import Tensor

P = ParamSpec("P")

_REGION_OF = operator.attrgetter("_region")


class NkiInstruction(NKIObject):
    """What an instruction returns, so that a kernel can order it after others."""

    def __init__(self, handle: int) -> None:
        self._position = handle

    def depends_on(self, *producers: NkiInstruction) -> NkiInstruction:
        """Run this instruction after each of `producers`."""
        # A call that issued nothing, such as a permute on a rank in no pair, has no position.
        if self._position >= 0:
            consumer = current_core().machine.trace[self._position]
            consumer.after += tuple(p._position for p in producers if p._position >= 0)
        return self


class Call:
    """An instruction checks its operands, calls `issue`, and computes if that returns True."""

    __slots__ = ("_after", "_attrs", "_notes", "_position", "_resolved", "core", "op", "stack")

    def __init__(self, op: str, core: Core, attrs: dict[str, Any]) -> None:
        self.op = op
        self.core = core
        self.stack: Stack = ()
        self._attrs = attrs
        self._notes: tuple[Finding, ...] = ()
        self._resolved: dict[int, Resolved] = {}
        self._position = -1
        self._after: tuple[int, ...] = ()

    def broke(self, rule: Rule, problem: str, cure: str | None = None) -> None:
        """Record that a rule is broken, if it holds here, and carry on."""
        self._notes += rule.broken(self.core.machine.trace, self._about(problem), self.stack, cure)

    def stop(self, rule: Rule, problem: str, cure: str | None = None) -> NoReturn:
        stop(rule, self._about(problem), cure)

    def _about(self, message: str) -> str:
        return f"{self.core.machine.front_end.as_written(self.op)}: {message}"

    def use(self, register: VirtualRegister) -> int | None:
        """Read a register, before `issue`. Its value is None if the run skips the arithmetic."""
        self._after += register.after
        value = register.read()
        self._attrs["registers"] = (*self._attrs.get("registers", ()), value)
        return value

    def issue(
        self,
        engine: str,
        reads: tuple[Tensor, ...],
        writes: tuple[Tensor, ...],
        name: str | None,
        skip_out_of_bounds: bool = False,
        **attrs: Any,
    ) -> bool:
        """Record the instruction. False means that the run skips the arithmetic."""
        core = self.core
        machine = core.machine
        machine.step()
        for tensor in reads + writes:
            if tensor._fault is not None:
                raise KernelError([tensor._fault])
            if tensor._storage.machine is not machine:
                self.stop(OPERAND, "a tensor from an earlier launch no longer exists")
            if tensor._indirection is not None:
                reads = self._resolve(tensor, reads, skip_out_of_bounds, engine)
        for tensor in writes:
            storage = tensor._storage
            storage.written = True
            if storage.widened:
                storage.widened.clear()
        # A name such as "bias#3" labels its stage; the suffix keeps names unique for the compiler.
        stage = name.partition("#")[0] if name and "#" in name else core.stage
        instructions = machine.trace.instructions
        self._position = len(instructions)
        if core.in_order is not None:
            self._after += core.in_order
            core.in_order = (self._position,)
        self._attrs.update(attrs)
        region_of = self._resolved_region if self._resolved else _REGION_OF
        instructions.append(
            Instruction(
                self.op, engine, (*map(region_of, reads),), (*map(region_of, writes),),
                self._attrs, self.stack, core.index, core.rank, name or "", stage, self._after, (),
                core.loops,
            )
        )  # fmt: skip
        return core.computes

    def _resolve(
        self, tensor: Tensor, reads: tuple[Tensor, ...], skip: bool, engine: str
    ) -> tuple[Tensor, ...]:
        if tensor._region.indirect == ("free" if engine == "dma" else "vector"):
            self.stop(
                OPERAND,
                "a vector_offset is for DMA instructions, and .indirect() for compute instructions",
            )
        index = index_in_use(tensor)
        is_known = isinstance(index, VirtualRegister) and self.use(index) is not None
        if self.core.computes or is_known:
            self._resolved[id(tensor)] = Resolved(tensor, skip, engine)
        return (*reads, index) if isinstance(index, Tensor) else reads

    def _resolved_region(self, tensor: Tensor) -> Region:
        resolved = self._resolved.get(id(tensor))
        return resolved.region if resolved else tensor._region

    def annotate(self, **attrs: Any) -> None:
        """Add to the instruction's attrs what showed only after `issue`."""
        self._attrs.update(attrs)

    def resolved(self, tensor: Tensor) -> Resolved:
        return self._resolved[id(tensor)]

    def read(self, tensor: Tensor) -> np.ndarray:
        """The tensor's values in its own dtype and shape. They may be a view: do not alter them."""
        if tensor._indirection is None:
            return tensor._elements()
        return self.resolved(tensor).read()

    def write(self, tensor: Tensor, values: Any) -> None:
        """Store a scalar, or as many values as the tensor has, already fit for its dtype."""
        if isinstance(values, np.ndarray) and values.ndim and values.shape != tensor.shape:
            values = values.reshape(tensor.shape)
        if tensor._indirection is None:
            tensor._elements()[...] = values
        else:
            self.resolved(tensor).write(values)

    def _finish(self) -> None:
        if self._notes and self._position < 0:
            self.core.machine.trace.notes.extend(self._notes)
        elif self._notes:
            self.core.machine.trace[self._position].notes = self._notes


def instruction(
    body: Callable[Concatenate[Call, P], None],
    op: str = "",
    check: Callable[[Call, dict[str, Any]], None] | None = None,
) -> Callable[P, NkiInstruction]:
    """Make a public instruction of `body`, whose first parameter receives the `Call`.

    `check` sees the arguments first, by name.
    """
    op = op or body.__name__

    signature = inspect.signature(body)
    public = signature.replace(parameters=list(signature.parameters.values())[1:])
    names, defaults = tuple(public.parameters), recorded_defaults(public)

    @functools.wraps(body)
    def run(*args: P.args, **kwargs: P.kwargs) -> NkiInstruction:
        core = current_core()
        given = dict(zip(names, args), **kwargs)  # noqa: B905 (`strict=` is slow to parse)
        call = (core.new_call or Call)(op, core, recorded(defaults, given))
        call.stack = user_stack()
        try:
            if check is not None:
                check(call, given)
            body(call, *args, **kwargs)
        except TypeError:
            mended = core.machine.front_end.mend_arguments(op, public, args, kwargs)
            if mended is None:
                raise
            return run(*args, **mended)  # type: ignore[arg-type]
        finally:
            call._finish()
        return NkiInstruction(call._position)

    run.__signature__ = public  # type: ignore[attr-defined]
    return run
