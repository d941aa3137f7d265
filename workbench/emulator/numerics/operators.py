"""The operators that instructions take as `op`, known by the name of their `nl` function."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.core.rules import Rule
from workbench.emulator.machine.calls.call import Call
from workbench.emulator.machine.cores.faults import OPERAND


@dataclass(frozen=True)
class Operator:
    name: str
    apply: Callable[..., Any]  # keeps its operands' dtype; a unary one ignores the second
    bitvec: bool = False
    unary: bool = False
    reduces: bool = False
    integral: bool = True  # whether integers in give an integer out
    identity: float = 0.0  # what a reduction register is reset to
    since_trn3: bool = False  # as the operator of an elementwise instruction
    instead: str = ""  # the way round, for an operator that no engine has


def _test(predicate: Callable[..., Any]) -> Callable[..., Any]:
    return lambda a, b: predicate(a, b).astype(np.result_type(a, b))


def _by_magnitude(wins: Callable[..., Any]) -> Callable[..., Any]:
    return lambda a, b: np.where(wins(np.abs(a), np.abs(b)), a, b)


COMPARISONS = ("equal", "not_equal", "greater", "greater_equal", "less", "less_equal")
LOGICAL = ("logical_and", "logical_or", "logical_xor")

NO_SUCH_OPERATOR = Rule(
    "no-such-operator",
    "wont-compile",
    "The operator is divide, mod or fmod, which simulate and which no engine has",
    "Multiply by nisa.reciprocal of the divisor",
)
_BY_QUOTIENT = "Subtract the rounded quotient times the divisor, or mask with nl.bitwise_and"

OPERATORS = {
    operator.name: operator
    for operator in (
        Operator("invert", lambda a, _: np.invert(a), bitvec=True, unary=True),
        Operator("bitwise_and", np.bitwise_and, bitvec=True, reduces=True),
        Operator("bitwise_or", np.bitwise_or, bitvec=True, reduces=True),
        Operator("bitwise_xor", np.bitwise_xor, bitvec=True, reduces=True),
        Operator("left_shift", np.left_shift, bitvec=True),
        Operator("right_shift", np.right_shift, bitvec=True),
        Operator("add", np.add, reduces=True),
        Operator("subtract", np.subtract, reduces=True),
        Operator("multiply", np.multiply, reduces=True, identity=1.0),
        Operator("maximum", np.maximum, reduces=True, identity=-math.inf),
        Operator("minimum", np.minimum, reduces=True, identity=math.inf),
        Operator("abs_max", _by_magnitude(np.greater), since_trn3=True),
        Operator("abs_min", _by_magnitude(np.less), identity=math.inf, since_trn3=True),
        *(Operator(name, _test(getattr(np, name))) for name in COMPARISONS),
        *(Operator(name, _test(getattr(np, name)), reduces=True) for name in LOGICAL),
        Operator("power", np.power, integral=False),
        Operator("average", lambda a, b: (a + b) / 2, integral=False),
        Operator("divide", np.divide, integral=False, instead=NO_SUCH_OPERATOR.cure),
        Operator("floor_divide", np.floor_divide, instead=NO_SUCH_OPERATOR.cure),
        Operator("mod", np.mod, instead=_BY_QUOTIENT),
        Operator("fmod", np.fmod, instead=_BY_QUOTIENT),
        Operator("bypass", lambda a, _: a, unary=True),
        Operator("logical_not", _test(lambda a, _: a == 0), unary=True),
        Operator("abs", lambda a, _: np.abs(a), unary=True),
        Operator("square", lambda a, _: a * a, unary=True, since_trn3=True),
        Operator("relu", lambda a, _: np.maximum(a, 0), unary=True, since_trn3=True),
        Operator("rsqrt", lambda a, _: 1 / np.sqrt(a), unary=True, integral=False),
        Operator("reciprocal", lambda a, _: 1 / a, unary=True, integral=False),
    )
}

REDUCTIONS = tuple(name for name, operator in OPERATORS.items() if operator.reduces)

# The docs pass nl.max and nl.min as operators, and older kernels pass NumPy's functions.
_ALIASES = {"max": "maximum", "min": "minimum", "sum": "add", "absolute": "abs"}


def name_of(op: Any) -> str:
    name = getattr(op, "__name__", None) or repr(op)
    return _ALIASES.get(name, name)


def find_operator(
    call: Call, op: Any, label: str = "op", among: Collection[str] | None = None
) -> Operator:
    """The operator that `op` names, which must be one of `among` if that is given."""
    operator = OPERATORS.get(name_of(op))
    if operator is None:
        call.stop(OPERAND, f"{label}={name_of(op)} is not an operator. Pass one such as nl.add")
    if among is not None and operator.name not in among:
        choices = ", ".join(f"nl.{name}" for name in among)
        call.broke(OPERAND, f"{label} cannot be nl.{operator.name}. It takes {choices}")
    elif operator.instead:
        problem = f"nl.{operator.name} simulates, but no engine has it"
        call.broke(NO_SUCH_OPERATOR, problem, operator.instead)
    return operator


def find_arithmetic(
    call: Call, op: Any, label: str, among: Collection[str] | None = None
) -> Operator:
    operator = find_operator(call, op, label, among)
    if operator.bitvec:
        call.stop(
            OPERAND,
            f"{label} must be arithmetic, and nl.{operator.name} is a bitvec operator. "
            "Use tensor_scalar or tensor_tensor for it",
        )
    return operator


def expect_operand_for(call: Call, operator: Operator, label: str, operand: Any) -> None:
    if operand is None and not operator.unary:
        call.stop(OPERAND, f"nl.{operator.name} needs {label}, which is None")


def reduce_along(operator: Operator, values: np.ndarray, axis: int) -> np.ndarray:
    """Reduce one axis away, in the dtype of `values`."""
    if type(operator.apply) is np.ufunc:
        return operator.apply.reduce(values, axis, dtype=values.dtype)
    if operator.name in LOGICAL:
        return getattr(np, operator.name).reduce(values != 0, axis).astype(values.dtype)
    if operator.name == "average":
        return values.mean(axis)
    result, *rest = np.moveaxis(values, axis, 0)
    for part in rest:
        result = operator.apply(result, part)
    return result
