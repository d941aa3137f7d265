"""The Scalar engine's functions and their valid ranges."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.emulator.call import Call
from workbench.emulator.casts import bounds

_PI = float(np.float32(np.pi))


@dataclass(frozen=True)
class Function:
    apply: Callable[[np.ndarray], np.ndarray]
    valid: tuple[float, float] | None = None
    valid_text: str = ""


def _sin(x: np.ndarray) -> np.ndarray:
    """Beyond pi the engine carries on along its last cubic."""
    beyond = np.abs(x) - np.float32(_PI)
    if not (beyond > 0).any():
        return np.sin(x)
    return np.where(beyond > 0, np.sign(x) * (beyond**3 / 6 - beyond), np.sin(x))


def _erf(x: np.ndarray) -> np.ndarray:
    from scipy.special import erf  # imported late, to keep `import workbench` quick

    return erf(x)


FUNCTIONS = {
    "copy": Function(lambda x: x),
    "square": Function(np.square),
    "abs": Function(np.abs),
    "relu": Function(lambda x: np.maximum(x, 0)),
    "exp": Function(np.exp),
    "sigmoid": Function(lambda x: 1 / (1 + np.exp(-x))),
    "gelu": Function(lambda x: x * (1 + _erf(x * 0.5**0.5)) / 2),
    "log": Function(np.log, (2.0**-64, 2.0**64), "[2^-64, 2^64]"),
    "sqrt": Function(np.sqrt, (2.0**-116, 2.0**118), "[2^-116, 2^118]"),
    "sin": Function(_sin, (-_PI, _PI), "[-pi, pi]"),
}


def find_function(call: Call, op: Any) -> str:
    name = getattr(op, "__name__", repr(op))
    if name not in FUNCTIONS:
        call.fail("invalid-operand", f"{name} is not an activation. Use {', '.join(FUNCTIONS)}")
    return name


def activate(call: Call, name: str, inputs: np.ndarray) -> np.ndarray:
    function = FUNCTIONS[name]
    if function.valid is not None:
        low, high = function.valid
        least, greatest = bounds(inputs)
        if not (low <= least and greatest <= high):
            outside = inputs[(inputs < low) | (inputs > high)]
            if outside.size:
                call.warn(
                    "activation-range",
                    f"{name} got {outside[0]:g}, outside its valid range {function.valid_text}. "
                    "Bring the input into range first",
                )
    return function.apply(inputs)
