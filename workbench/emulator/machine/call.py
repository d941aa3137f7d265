"""One instruction as it executes: what every `nki.isa` function is written against."""

from __future__ import annotations

import functools
import inspect
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from enum import Enum
from inspect import Parameter
from types import FunctionType
from typing import Any, Concatenate, NamedTuple, NoReturn, ParamSpec

import numpy as np

from workbench.core.findings import Finding, KernelError, Stack
from workbench.core.rules import RULES
from workbench.core.trace import REGISTER, TENSOR, Instruction, Region, new_region
from workbench.emulator.machine.control_flow import Register
from workbench.emulator.machine.cores import (
    OPERAND,
    Bindings,
    Core,
    OnlyRecorded,
    Step,
    current_core,
    stop,
    user_stack,
)
from workbench.emulator.machine.memory import Indirection, Tensor
from workbench.emulator.machine.objects import NKIObject
from workbench.emulator.machine.run_time_views import LateView, Resolved, index_in_use

_PLAIN = frozenset((type(None), int, bool, str))


def recorded_defaults(signature: inspect.Signature) -> dict[str, Any]:
    """`name` is left out: it labels the instruction, and changes nothing that it does."""
    return {
        name: None if parameter.default is parameter.empty else as_json(parameter.default)
        for name, parameter in signature.parameters.items()
        if name != "name"
    }


def recorded(
    defaults: dict[str, Any], given: dict[str, Any], core: Core
) -> tuple[dict[str, Any], dict[str, Any]]:
    """As JSON, and as `kept` gives them. One pass makes both, as each instruction pays for it."""
    attrs, operands = defaults | given, given.copy()
    for name, value in given.items():
        if isinstance(value, Tensor):
            attrs[name] = TENSOR
            is_plain = value._indirection is None and core.open_body is None
            operands[name] = value._region if is_plain else kept(value, core)
        elif type(value) is FunctionType:
            attrs[name] = value.__name__
        elif type(value) not in _PLAIN:
            attrs[name], operands[name] = as_json(value), kept(value, core)
    return attrs, operands


class _IndirectView(NamedTuple):
    region: Region
    indirection: Indirection  # whose index is kept in the same way


def kept(value: Any, core: Core) -> Any:
    """The value as it is now, without any tensor's memory, which must be free to go."""
    if type(value) is LateView:
        return replace(value, base=kept(value.base, core), parts=kept(value.parts, core))
    if isinstance(value, Tensor):
        if core.open_body is not None:
            core.open_body.hold(value._storage)
        if (indirection := value._indirection) is None:
            return value._region
        index = kept(indirection.index, core)
        return _IndirectView(value._region, replace(indirection, index=index))
    if type(value) in (tuple, list):
        return type(value)([kept(part, core) for part in value])
    return value.copy() if isinstance(value, np.ndarray) else value


def bound(value: Any, bindings: Bindings) -> Any:
    """What a kept value stands for in this run."""
    kind, indirection = type(value), None
    if kind is _IndirectView:
        value, recorded = value
        indirection = replace(recorded, index=bound(recorded.index, bindings))
    elif kind in (tuple, list):
        return kind([bound(part, bindings) for part in value])
    elif kind is LateView:
        return replace(value, base=bound(value.base, bindings), parts=bound(value.parts, bindings))
    elif kind is not Region:
        return bindings.register(value) if isinstance(value, Register) else value
    storage = bindings.storages[value.buffer]
    region = new_region((storage.buffer, *value[1:]))
    return storage.machine.front_end.tensor_type(storage, region, value.dtype, indirection)


def named_by(values: Iterable[Any]) -> Iterator[Any]:
    """The buffers and registers among kept values."""
    for value in values:
        if type(value) is Region:
            yield value.buffer
        elif type(value) is _IndirectView:
            yield from named_by((value.region, value.indirection.index))
        elif type(value) is LateView:
            yield from named_by((value.base, value.parts))
        elif type(value) in (tuple, list):
            yield from named_by(value)
        elif isinstance(value, Register):
            yield value


def _late_views(operands: dict[str, Any]) -> list[LateView]:
    values = (value if type(value) in (tuple, list) else (value,) for value in operands.values())
    return [part for value in values for part in value if type(part) is LateView]


def _made(call: Call, label: str, value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(_made(call, label, part) for part in value)
    return value.make(call, label, value.base, *value.parts) if type(value) is LateView else value


def as_json(value: Any) -> Any:
    """Sequences become tuples, and what JSON cannot hold, such as an infinity, becomes text."""
    if type(value) in _PLAIN:
        return value
    if callable(value):
        return getattr(value, "__name__", None) or type(value).__name__
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(float(value))
    if isinstance(value, Enum):
        return value._name_
    if isinstance(value, Tensor | Register):
        return TENSOR if isinstance(value, Tensor) else REGISTER
    if isinstance(value, tuple | list | range):
        return tuple(map(as_json, value))
    if isinstance(value, np.generic | np.ndarray):
        plain = value.tolist()
        return as_json(plain if type(plain) is not type(value) else float(value))
    return str(value) if isinstance(value, int | str) else type(value).__name__


P = ParamSpec("P")

_NAME = Parameter("name", Parameter.POSITIONAL_OR_KEYWORD, default=None, annotation="str | None")
_REGION_OF = operator.attrgetter("_region")


@dataclass(slots=True, eq=False)
class Issue(Step):
    """One call of an instruction, with its operands as `kept` gives them."""

    op: str
    body: Callable[..., None]
    defaults: dict[str, Any]
    operands: dict[str, Any]
    stack: Stack
    stage: str
    calling: str
    name: str | None
    notes: tuple[Finding, ...]  # from its table of operands, which is checked only once
    written: tuple[Region, ...] = ()
    position: int = -1  # in the first pass

    def uses(self) -> Iterable[Any]:
        return named_by(self.operands.values())

    def changes(self) -> Iterable[Any]:
        dst = self.operands.get("dst")
        return named_by(self.written or (dst.base if type(dst) is LateView else dst,))

    def deciders(self) -> Iterable[Any]:
        named = named_by(view.parts for view in _late_views(self.operands))
        return (thing for thing in named if isinstance(thing, Register))

    def perform(self, bindings: Bindings) -> None:
        core = bindings.core
        stage, core.stage, core.calling = core.stage, self.stage, self.calling
        given = {name: bound(value, bindings) for name, value in self.operands.items()}
        call = (core.new_call or Call)(self.op, core, recorded(self.defaults, given, core)[0])
        call.stack = core.pinned_stack = self.stack
        call.name, call._notes = self.name, self.notes
        try:
            self.body(call, **given)
        except OnlyRecorded:
            pass
        finally:
            call._finish()
        bindings.positions[self], core.stage = call._position, stage


@dataclass(eq=False)
class _Effect(Step):
    function: Callable[..., None]
    operands: tuple[Any, ...]

    def uses(self) -> Iterable[Any]:
        return named_by(self.operands)

    def perform(self, bindings: Bindings) -> None:
        self.function(bindings, *bound(self.operands, bindings))


def on_device(function: Callable[..., None], *operands: Any) -> None:
    """Call `function(bindings, *operands)` wherever the device passes here, in replays too."""
    core = current_core()
    core.record(_Effect(function, kept(operands, core)))
    if not core.only_records:
        function(Bindings(core, is_live=True), *operands)


class NkiInstruction(NKIObject):
    """What an instruction returns, so that a kernel can order it after others."""

    def __init__(self, handle: Issue) -> None:
        self._step = handle

    def depends_on(self, *producers: NkiInstruction) -> NkiInstruction:
        """Run this instruction after each of `producers`."""
        on_device(_order, self._step, *(producer._step for producer in producers))
        return self


def _order(bindings: Bindings, *steps: Issue) -> None:
    consumer, *producers = (bindings.positions.get(step, step.position) for step in steps)
    # A call that issued nothing, such as a permute on a rank in no pair, has no position.
    if 0 <= consumer < len(trace := bindings.core.machine.trace):
        trace[consumer].after += tuple(position for position in producers if position >= 0)


class Call:
    """An instruction checks its operands, calls `issue`, and computes if that returns True."""

    __slots__ = (
        "_after", "_attrs", "_notes", "_position", "_resolved", "_written", "core", "name", "op",
        "stack",
    )  # fmt: skip

    def __init__(self, op: str, core: Core, attrs: dict[str, Any]) -> None:
        self.op = op
        self.name: str | None = None
        self.core = core
        self.stack: Stack = ()
        self._attrs = attrs
        self._notes: tuple[Finding, ...] = ()
        self._resolved: dict[int, Resolved] = {}
        self._position = -1
        self._written: tuple[Region, ...] = ()
        self._after: tuple[int, ...] = ()

    def broke(self, rule: str, problem: str, cure: str | None = None) -> None:
        """Record that a rule is broken, if it holds here, and carry on."""
        self._notes += RULES[rule].broken(
            self.core.machine.trace, self._about(problem), self.stack, cure
        )

    def stop(self, rule: str, problem: str, cure: str | None = None) -> NoReturn:
        stop(rule, self._about(problem), cure)

    def _about(self, message: str) -> str:
        return f"{self.core.machine.front_end.as_written(self.op)}: {message}"

    def use(self, register: Register) -> int | None:
        """Read a register, before `issue`. Its value is None if the run skips the arithmetic."""
        self._after += register.after
        value = register.read()
        self._attrs["registers"] = (*self._attrs.get("registers", ()), value)
        return value

    def know(self, register: Register) -> int:
        """Read a register without whose value the instruction has no shape."""
        if (value := self.use(register)) is None:
            if not self.core.only_records:
                self.core.machine.leave_to_replay(self.stack)
            raise OnlyRecorded
        return value

    @property
    def has_registers(self) -> bool:
        """Before `issue`: whether an operand's strides or counts came from any."""
        return "registers" in self._attrs

    def issue(
        self,
        engine: str,
        reads: tuple[Tensor, ...],
        writes: tuple[Tensor, ...],
        skip_out_of_bounds: bool = False,
        **attrs: Any,
    ) -> bool:
        """Record the instruction. False means that the run skips the arithmetic."""
        core, name = self.core, self.name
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
        region_of = self._resolved_region if self._resolved else _REGION_OF
        self._written = (*map(region_of, writes),)
        if core.only_records:
            raise OnlyRecorded
        # A name such as "bias#3" labels its stage; the suffix keeps names unique for the compiler.
        stage = name.partition("#")[0] if name and "#" in name else core.stage
        instructions = machine.trace.instructions
        self._position = len(instructions)
        if core.in_order is not None:
            self._after += core.in_order
            core.in_order = (self._position,)
        self._attrs.update(attrs)
        instructions.append(
            Instruction(
                self.op, engine, (*map(region_of, reads),), self._written,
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
        is_known = isinstance(index, Register) and self.use(index) is not None
        if is_known or (self.core.computes and not self.core.only_records):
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
    op: str,
    check: Callable[[Call, dict[str, Any]], None],
    named: bool,
) -> Callable[P, NkiInstruction]:
    """Make a public instruction of `body`, whose first parameter receives the `Call`.

    `check` sees the arguments first, by name. One that is `named` takes `name` as its last
    positional parameter, unless `body` lists it elsewhere. The value goes only to the `Call`.
    """
    op = op or body.__name__

    signature = inspect.signature(body)
    _, *parameters = signature.parameters.values()
    if named and "name" not in signature.parameters:
        parameters = sorted([*parameters, _NAME], key=lambda parameter: parameter.kind)
    public = signature.replace(parameters=parameters)
    names, defaults = tuple(public.parameters), recorded_defaults(public)

    def late_body(call: Call, /, **given: Any) -> None:
        """With a `LateView`, the operands may differ each time, so their checks are repeated."""
        given = {label: _made(call, label, value) for label, value in given.items()}
        check(call, given)
        body(call, **given)  # type: ignore[call-arg]

    @functools.wraps(body)
    def run(*args: P.args, **kwargs: P.kwargs) -> NkiInstruction:
        core = current_core()
        given = dict(zip(names, args), **kwargs)  # noqa: B905 (`strict=` is slow to parse)
        has_extra = len(given) != len(args) + len(kwargs)
        name: Any = given.pop("name", None) if named else None
        attrs, operands = recorded(defaults, given, core)
        call = Call(op, core, attrs)
        call.name, call.stack = name, user_stack()
        step = None
        try:
            if has_extra:
                public.bind(*args, **kwargs)  # which raises, and says what is wrong
            if not (is_late := core.has_late_views and _late_views(given)):
                check(call, given)
            step = Issue(
                op,
                late_body if is_late else body,
                defaults,
                operands,
                call.stack,
                core.stage,
                core.calling,
                name,
                call._notes,
            )
            step.body(call, **given)
        except OnlyRecorded:
            pass
        except TypeError:
            step = None
            mended = core.machine.front_end.mend_arguments(op, public, args, kwargs)
            if mended is None:
                raise
            return run(*args, **mended)  # type: ignore[arg-type]
        finally:
            call._finish()
            if step is not None:
                step.written, step.position = call._written, call._position
                core.record(step)
        assert step is not None
        return NkiInstruction(step)

    vars(run).update(__signature__=public, is_public=True)
    return run
