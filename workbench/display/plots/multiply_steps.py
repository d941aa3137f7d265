"""The steps of a long multiplication, read from a run of the real kernel."""

from __future__ import annotations

import math
import re
from typing import Any, NamedTuple

import numpy as np

from workbench.core.arguments import integer
from workbench.operations.random.blocks import mulhilo32
from workbench.studies.recording import Recording

_RECORDED_BYTES = 2**28
_SEPARATORS = re.compile(r"[\s_']")
_DECIMAL = re.compile(r"\d+|\d{1,3}(,\d{3})+", re.ASCII)
_HEX = re.compile(r"(?!\d{1,3}e\d$)(0x)?[\da-f]+", re.ASCII)  # 1e6 may be hex, or a million


class Arithmetic(NamedTuple):
    """One multiplication or addition of the kernel. Each array has a value for each pair."""

    column: int
    factors: tuple[int, int] | None  # which limbs of a and b; None for an addition
    operands: list[np.ndarray]
    result: np.ndarray

    @property
    def exact(self) -> np.ndarray:
        left, right = self.operands
        return left * right if self.factors else left + right


class Multiplication(NamedTuple):
    steps: list[Arithmetic]
    product: np.ndarray  # as the kernel returned it
    exact: np.ndarray

    @property
    def is_right(self) -> np.ndarray:
        return self.product == self.exact

    @property
    def inexact_steps(self) -> np.ndarray:
        return np.sum([step.result != step.exact for step in self.steps], axis=0)


def multiply_in_limbs(a: np.ndarray, b: np.ndarray, limb_bits: int) -> Multiplication:
    """Run the kernel on the emulator, for as many pairs of words as fit in one tile."""
    recording = Recording(mulhilo32, (a, b, f"limbs{limb_bits}"), {"lnc": 1}, 0, _RECORDED_BYTES)
    if recording.run is None:
        raise RuntimeError(f"the multiply kernel stopped: {recording.failure}")
    limbs = range(math.ceil(32 / limb_bits))
    factors = iter(sorted(((i, j) for i in limbs for j in limbs), key=sum))
    steps, column = [], 0
    for position, instruction in enumerate(recording.trace):
        operators = instruction.operators
        if operators in (("multiply",), ("add",)):
            pair = next(factors) if operators == ("multiply",) else None
            column = sum(pair) if pair else column
            read, written = recording.values(position)
            *operands, result = (t.ravel()[: a.size].astype(np.uint64) for t in read + written)
            steps.append(Arithmetic(column, pair, operands, result))
    high, low = (word.astype(np.uint64) for word in recording.run.output)
    return Multiplication(steps, high << 32 | low, a.astype(np.uint64) * b)


def word(name: str, given: Any) -> int:
    """A 32-bit word, from an integer or from text as people type it."""
    if not isinstance(given, str):
        return integer(name, given, 0, 2**32 - 1)
    text = _SEPARATORS.sub("", given.lower())
    if _DECIMAL.fullmatch(text):
        value = int(text.replace(",", ""))
    elif re.fullmatch(r"0b[01]+", text):
        value = int(text, 2)
    elif _HEX.fullmatch(text):
        value = int(text, 16)
    else:
        raise ValueError(
            f"{name} should be a whole number from 0 up, such as 1,000 or DEADBEEF or 0x7FFF, "
            f"not {given!r}"
        )
    if value >= 2**32:
        raise ValueError(f"{name} does not fit in 32 bits: the most is 4,294,967,295, or FFFFFFFF")
    return value
