"""The functions that name operators and activations."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from workbench.emulator.activation_functions import FUNCTIONS
from workbench.emulator.machine import fail
from workbench.emulator.operators import OPERATORS


def _operator_only(name: str) -> Callable[..., Any]:
    def function(*args: Any, **kwargs: Any) -> NoReturn:
        fail("not-emulated", f"nl.{name} is emulated only as the op of an nki.isa instruction")

    function.__name__ = name
    return function


__all__ = sorted({*OPERATORS, *FUNCTIONS})
globals().update({name: _operator_only(name) for name in __all__})
