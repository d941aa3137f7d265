"""An instruction's arguments as they are recorded: for a replay, and as JSON for the trace."""

from __future__ import annotations

import inspect
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from enum import Enum
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from workbench.core.trace import REGISTER, TENSOR, Region, new_region
from workbench.emulator.machine.cores.registers import Register
from workbench.emulator.machine.cores.running import Core
from workbench.emulator.machine.cores.steps import Bindings
from workbench.emulator.machine.memory.tensor import Indirection, Tensor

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
    attrs.pop("name", None)
    return attrs, operands


class _IndirectView(NamedTuple):
    region: Region
    indirection: Indirection  # whose index is kept in the same way


def kept(value: Any, core: Core) -> Any:
    """The value as it is now, without any tensor's memory, which must be free to go."""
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
        elif type(value) in (tuple, list):
            yield from named_by(value)
        elif isinstance(value, Register):
            yield value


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
