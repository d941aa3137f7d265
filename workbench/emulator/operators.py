"""The operators that instructions take as `op`, known by the name of their `nl` function."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.emulator.call import Call


@dataclass(frozen=True)
class Operator:
    name: str
    apply: Callable[..., Any]  # keeps its operands' dtype; a unary one ignores the second
    bitvec: bool = False
    unary: bool = False
    reduces: bool = False
    integral: bool = True  # whether integers in give an integer out


def _test(predicate: Callable[..., Any]) -> Callable[..., Any]:
    return lambda a, b: predicate(a, b).astype(np.result_type(a, b))


_TESTS = ("equal", "not_equal", "greater", "greater_equal", "less", "less_equal")
_LOGICAL = ("logical_and", "logical_or", "logical_xor")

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
        Operator("multiply", np.multiply, reduces=True),
        Operator("maximum", np.maximum, reduces=True),
        Operator("minimum", np.minimum, reduces=True),
        *(Operator(name, _test(getattr(np, name))) for name in _TESTS),
        *(Operator(name, _test(getattr(np, name)), reduces=True) for name in _LOGICAL),
        Operator("divide", np.divide, integral=False),
        Operator("power", np.power, integral=False),
        Operator("abs", lambda a, _: np.abs(a), unary=True),
        Operator("square", lambda a, _: a * a, unary=True),
        Operator("relu", lambda a, _: np.maximum(a, 0), unary=True),
        Operator("rsqrt", lambda a, _: 1 / np.sqrt(a), unary=True, integral=False),
        Operator("reciprocal", lambda a, _: 1 / a, unary=True, integral=False),
    )
}


def find_operator(call: Call, op: Any) -> Operator:
    operator = OPERATORS.get(getattr(op, "__name__", ""))
    if operator is None:
        shown = getattr(op, "__name__", None) or repr(op)
        call.fail("invalid-operand", f"{shown} is not an operator. Pass one such as nl.add")
    return operator
