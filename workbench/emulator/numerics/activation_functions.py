"""The Scalar engine's functions and their valid ranges."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.core.rules import Rule
from workbench.emulator.machine.calls.call import Call
from workbench.emulator.machine.cores.faults import OPERAND
from workbench.emulator.numerics.casts import bounds
from workbench.emulator.numerics.operators import name_of

Curve = Callable[[np.ndarray], np.ndarray]

_PI = float(np.float32(np.pi))
_FLAT = 200  # beyond this, every gate is exactly 0 or 1 in float32
_GELU_SLOPE = 1.702


OUT_OF_RANGE = Rule(
    "activation-out-of-range",
    "activation-range",
    "An input is outside the function's valid range",
    "Reduce or clamp it first, as nl.sin does",
    runs=True,
)
INACCURATE = Rule(
    "inaccurate-activation",
    "activation-range",
    "An input is valid, but lies where the function was measured to be off by more than 0.4%: "
    "below 2^-64 for rsqrt, and above 2^92 for sqrt",
    "Use nl.rsqrt, which runs on GpSimd to within 1 ULP, and multiply by the input for a root",
    runs=True,
)


@dataclass(frozen=True)
class Function:
    apply: Curve
    valid: tuple[float, float] | None = None
    valid_text: str = ""
    either_sign: bool = False  # whether `valid` bounds the magnitude
    beyond: Curve | None = None  # replaces `apply` when an input is out of range
    advice: str = "Bring the input into range first"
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
    "log": Function(np.log, (2.0**-64, 2.0**64), "[2^-64, 2^64]"),
    "sqrt": Function(
        np.sqrt,
        (2.0**-116, 2.0**118),
        "[2^-116, 2^118]",
        accurate=(0, 2.0**92),
        inaccuracy="above 2^92 it is up to 0.62% off",
    ),
    "rsqrt": Function(
        lambda x: 1 / np.sqrt(x),
        (2.0**-87, 2.0**97),
        "[2^-87, 2^97]",
        accurate=(2.0**-64, math.inf),
        inaccuracy="below 2^-64 it is up to 2.9% off",
    ),
    "arctan": Function(np.arctan, (-_PI / 2, _PI / 2), "[-pi/2, pi/2]"),
    "reciprocal": Function(
        np.reciprocal,
        (2.0**-42, 2.0**42),
        "[2^-42, 2^42] in magnitude",
        either_sign=True,
        advice="Use nisa.reciprocal, which takes any input",
    ),
    "sin": Function(
        np.sin,
        (-_PI, _PI),
        "[-pi, pi]",
        beyond=_sin_beyond_pi,
        advice="Use nl.sin, which reduces the range first",
    ),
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
            call.broke(INACCURATE, f"{problem} {function.inaccuracy}; the emulator is exact")
        return function.apply(inputs)
    outside = inputs[(judged < low) | (judged > high)]
    if outside.size:
        call.broke(
            OUT_OF_RANGE,
            f"{name} got {outside[0]!s}, outside its valid range {function.valid_text}, "
            f"in {outside.size:,} of {inputs.size:,} elements",
            function.advice,
        )
    return (function.beyond or function.apply)(inputs)
