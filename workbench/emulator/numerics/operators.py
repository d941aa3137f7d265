"""The operators and activation functions that instructions take, by their names in `nl`."""

import functools
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from workbench.core.rules import RULES
from workbench.emulator.machine.call import Call
from workbench.emulator.machine.cores import OPERAND
from workbench.emulator.machine.memory import Tensor
from workbench.emulator.numerics.casts import bounds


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
        Operator("divide", np.divide, integral=False, instead=RULES["no-such-operator"].cure),
        Operator("floor_divide", np.floor_divide, instead=RULES["no-such-operator"].cure),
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
_ALIASES = {"max": "maximum", "min": "minimum", "sum": "add", "mean": "average", "absolute": "abs"}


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
        call.broke("no-such-operator", problem, operator.instead)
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
    return functools.reduce(operator.apply, np.moveaxis(values, axis, 0))


class ChainLink(NamedTuple):
    """`value = value <op> operand`, or the other way round."""

    operator: Operator
    operand: Any  # a constant, or values that broadcast against the data
    reverse: bool = False


def apply_step(step: ChainLink, value: Any, operand: Any, out: np.ndarray | None = None) -> Any:
    """The step's result, which is `out` itself if the operator can write there."""
    apply = step.operator.apply
    if step.reverse and not step.operator.unary:
        value, operand = operand, value
    if out is not None and type(apply) is np.ufunc:
        return apply(value, operand, out=out)
    return apply(value, operand)


def run_steps(
    call: Call,
    dst: Tensor,
    value: np.ndarray,
    steps: list[ChainLink],
    prepare: Callable[[Any], Any],
) -> None:
    """Apply the steps in the dtype of `value`, as wide as `dst`'s, and leave the bits in `dst`.

    `prepare` brings an operand to that dtype. The last step writes in place, which saves a pass.
    """
    same_width = value.itemsize == dst.dtype.itemsize  # shadow values are wider
    out = dst._elements().view(value.dtype) if same_width and not dst._indirection else None
    for step in steps[:-1]:
        value = apply_step(step, value, prepare(step.operand))
    result = apply_step(steps[-1], value, prepare(steps[-1].operand), out)
    if result is not out:
        call.write(dst, result.view(dst.dtype.storage) if same_width else result)


Curve = Callable[[np.ndarray], np.ndarray]

_PI = float(np.float32(np.pi))
_FLAT = 200  # beyond this, every gate is exactly 0 or 1 in float32
_GELU_SLOPE = 1.702


@dataclass(frozen=True)
class Function:
    apply: Curve
    valid: tuple[float, float] | None = None
    either_sign: bool = False  # whether `valid` bounds the magnitude
    beyond: Curve | None = None  # replaces `apply` when an input is out of range
    advice: str | None = None  # if it is closer than the rule's
    accurate: tuple[float, float] | None = None  # beyond it, the measured error is over 2^-8
    inaccuracy: str = ""


def _sin_beyond_pi(x: np.ndarray) -> np.ndarray:
    """Beyond pi the engine carries on along its last cubic."""
    beyond = np.abs(x) - np.float32(_PI)
    return np.where(beyond > 0, np.sign(x) * (beyond**3 / 6 - beyond), np.sin(x))


def _special(name: str) -> Curve:
    def curve(x: np.ndarray) -> np.ndarray:
        from scipy import special  # imported late, to keep `import workbench` quick

        return getattr(special, name)(x)

    return curve


_erf, _normal_cdf = _special("erf"), _special("ndtr")


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


def _softplus(x: np.ndarray) -> np.ndarray:
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


def _gated(gate: Curve) -> Curve:
    """`x * gate(x)`, which goes to 0 at minus infinity instead of NaN."""
    return lambda x: np.maximum(x, -_FLAT) * gate(x)


def _tanh_gate(x: np.ndarray) -> np.ndarray:
    return _sigmoid(math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x))


def _silu_dx(x: np.ndarray) -> np.ndarray:
    return _sigmoid(x) * (1 + np.clip(x, -_FLAT, _FLAT) * _sigmoid(-x))


def _gelu_dx(x: np.ndarray) -> np.ndarray:
    density = np.exp(-x * x / 2) / math.sqrt(2 * math.pi)
    return _normal_cdf(x) + np.clip(x, -_FLAT, _FLAT) * density


FUNCTIONS = {
    "copy": Function(lambda x: x),
    "square": Function(np.square),
    "abs": Function(np.abs),
    "sign": Function(np.sign),
    "relu": Function(lambda x: np.maximum(x, 0)),
    "prelu": Function(lambda x: np.maximum(x, 0)),  # `activate` adds the slope below zero
    "exp": Function(np.exp),
    "sigmoid": Function(_sigmoid),
    "tanh": Function(np.tanh),
    "softplus": Function(_softplus),
    "mish": Function(_gated(lambda x: np.tanh(_softplus(x)))),
    "erf": Function(_erf),
    "erf_dx": Function(lambda x: 2 / math.sqrt(math.pi) * np.exp(-x * x)),
    "silu": Function(_gated(_sigmoid)),
    "silu_dx": Function(_silu_dx),
    "gelu": Function(_gated(_normal_cdf)),
    "gelu_dx": Function(_gelu_dx),
    "gelu_apprx_tanh": Function(_gated(_tanh_gate)),
    "gelu_apprx_sigmoid": Function(_gated(lambda x: _sigmoid(_GELU_SLOPE * x))),
    "gelu_apprx_sigmoid_dx": Function(lambda x: _silu_dx(_GELU_SLOPE * x)),
    "log1p": Function(np.log1p),
    "log": Function(np.log, (2.0**-64, 2.0**64)),
    "sqrt": Function(
        np.sqrt,
        (2.0**-116, 2.0**118),
        accurate=(0, 2.0**92),
        inaccuracy="above 2^92 it is up to 0.62% off",
    ),
    "rsqrt": Function(
        lambda x: 1 / np.sqrt(x),
        (2.0**-87, 2.0**97),
        accurate=(2.0**-64, math.inf),
        inaccuracy="below 2^-64 it is up to 2.9% off",
    ),
    "arctan": Function(np.arctan, (-_PI / 2, _PI / 2)),
    "reciprocal": Function(
        np.reciprocal,
        (2.0**-42, 2.0**42),
        either_sign=True,
        advice="Use nisa.reciprocal, which takes any input",
    ),
    "sin": Function(np.sin, (-_PI, _PI), beyond=_sin_beyond_pi),
}


def find_function(call: Call, op: Any) -> str:
    name = name_of(op)
    if name not in FUNCTIONS:
        call.stop(OPERAND, f"{name} is not an activation. Use {', '.join(FUNCTIONS)}")
    return name


def activate(call: Call, name: str, inputs: np.ndarray, slope: Any = 0.0) -> np.ndarray:
    """The function of float32 inputs. `slope` is that of prelu below zero."""
    function = FUNCTIONS[name]
    if name == "prelu" and np.any(slope):
        return np.where(inputs < 0, inputs * slope, inputs)
    if function.valid is None:
        return function.apply(inputs)
    low, high = function.valid
    judged = np.abs(inputs) if function.either_sign else inputs
    least, greatest = bounds(judged)
    if low <= least and greatest <= high:
        floor, ceiling = function.accurate or function.valid
        if least < floor or greatest > ceiling:
            problem = f"{name} got {least if least < floor else greatest:.3g}, and on the device"
            call.broke(
                "inaccurate-activation", f"{problem} {function.inaccuracy}; the emulator is exact"
            )
        return function.apply(inputs)
    outside = inputs[(judged < low) | (judged > high)]
    if outside.size:
        call.broke(
            "activation-out-of-range",
            f"{name} got {outside[0]!s}, outside its valid range of {low:.4g} to {high:.4g}"
            f"{' in magnitude' * function.either_sign}, in {outside.size:,} of "
            f"{inputs.size:,} elements",
            function.advice,
        )
    return (function.beyond or function.apply)(inputs)
