"""Long multiplication in limbs, drawn bit by bit from a run of the real kernel."""

import math
from collections.abc import Iterator
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.patches import Patch

from workbench.core.arguments import integer
from workbench.display.plots.style import BLUE, GREEN, GREY, ORANGE, RED, Picture, figure
from workbench.operations.random.blocks import mulhilo32
from workbench.studies.recording import Recording

_RECORDED_BYTES = 2**28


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
    recording = Recording(mulhilo32, (a, b, f"limbs{limb_bits}"), {"lnc": 1}, _RECORDED_BYTES)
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
    """A 32-bit word, from an integer or from text that names its base as Python does."""
    try:
        number = int(given, 0) if isinstance(given, str) else given
    except ValueError:
        raise ValueError(f"{name} must be a number such as 1000 or 0xBEEF, not {given!r}") from None
    return integer(name, number, 0, 2**32 - 1)


_KINDS = {"limb": GREY, "product": BLUE, "digit of the result": GREEN, "carry": ORANGE}
_CELL = np.array([(-0.42, -0.36), (0.42, -0.36), (0.42, 0.36), (-0.42, 0.36)])


class _Row(NamedTuple):
    label: str
    value: int
    exact: int  # what the value should be, given the row's own operands
    position: int  # of its lowest bit in the whole product
    width: int
    kind: str
    digit_bits: int = 64  # the bits above these are the carry


def long_multiplication(a: int | str, b: int | str, limb_bits: int = 11) -> Picture:
    """The limbs, products and sums that the kernel computes for `a * b`, with wrong bits marked.

    An operand may be text, as Python writes an integer: "1000" or "0xDEADBEEF".
    """
    a, b, limb_bits = word("a", a), word("b", b), integer("limb_bits", limb_bits, 4, 16)
    ran = multiply_in_limbs(np.array([a], np.uint32), np.array([b], np.uint32), limb_bits)
    product, exact = int(ran.product[0]), int(ran.exact[0])
    rows = [
        *_limb_rows(ran, limb_bits),
        *_column_rows(ran, limb_bits),
        _Row("the kernel's product", product, exact, 0, 64, "digit of the result"),
        _Row("the exact product", exact, exact, 0, 64, "limb"),
    ]
    title = f"{a:#010x} x {b:#010x} in {limb_bits}-bit limbs: {_verdict(ran)}"
    products = [f"kernel {product:#018x} = {product:,}", f"exact  {exact:#018x} = {exact:,}"]
    picture, axes = figure(", ".join([title, *products]), size=(7.2, 1.9 + 0.19 * len(rows)))
    picture.suptitle(title, size=10)
    axes.set_title("\n".join(products), loc="left", family="monospace", size=10)
    _draw_bits(axes, rows)
    axes.set_yticks(range(len(rows)), [row.label for row in rows], fontsize=9)
    axes.set_xticks([0, 16, 32, 48, 63])
    axes.set(xlim=(64.5, -1), ylim=(len(rows) - 0.4, -0.6))
    axes.set_xlabel("bit of the 64-bit product (filled: 1, empty: 0)")
    axes.grid(False)
    axes.axvline(31.5, color=GREY, linewidth=0.6, linestyle=":")
    axes.axhline(len(rows) - 2.5, color="black", linewidth=0.6)
    legend = [Patch(color=colour, label=kind) for kind, colour in _KINDS.items()]
    legend.append(Patch(facecolor=RED, hatch="xxxx", label="wrong bit"))
    picture.legend(handles=legend, loc="outside lower center", ncols=3, frameon=False)
    return picture


def _verdict(ran: Multiplication) -> str:
    count = int(ran.inexact_steps[0])
    if ran.is_right[0] and not count:
        return "right, and every step fits in float32"
    rounded = f"float32 rounds {count} of the steps"
    return f"right by luck, although {rounded}" if ran.is_right[0] else f"WRONG, as {rounded}"


def _limb_rows(ran: Multiplication, bits: int) -> Iterator[_Row]:
    for side, name in enumerate("ab"):
        limbs = {s.factors[side]: int(s.operands[side][0]) for s in ran.steps if s.factors}
        for i, limb in limbs.items():
            yield _Row(f"{name}{i}", limb, limb, i * bits, min(bits, 32 - i * bits), "limb")


def _column_rows(ran: Multiplication, bits: int) -> Iterator[_Row]:
    """Each product, each column's sum, and any sum on the way there that was rounded."""
    for column, group in groupby(ran.steps, lambda step: step.column):
        steps, position = list(group), column * bits
        digit = bits if column < ran.steps[-1].column else 64 - position
        for step in steps:
            value, exact = int(step.result[0]), int(step.exact[0])
            if step.factors:
                label = "a{} b{}".format(*step.factors)
                yield _Row(label, value, exact, position, min(2 * bits, 64 - position), "product")
                exact = value
            if step is steps[-1] or value != exact:
                label = f"column {column} {'sum' if step is steps[-1] else 'so far'}"
                width = max(value.bit_length(), exact.bit_length(), digit)
                yield _Row(label, value, exact, position, width, "digit of the result", digit)


def _draw_bits(axes: Axes, rows: list[_Row]) -> None:
    right, wrong, faces, edges = [], [], [], []
    for height, row in enumerate(rows):
        for bit in range(row.width):
            cell = _CELL + np.array([row.position + bit, height])
            if (row.value ^ row.exact) >> bit & 1:
                wrong.append(cell)
            else:
                right.append(cell)
                edges.append(_KINDS[row.kind if bit < row.digit_bits else "carry"])
                faces.append(edges[-1] if row.value >> bit & 1 else "white")
    axes.add_collection(PolyCollection(right, facecolors=faces, edgecolors=edges, linewidths=0.6))
    axes.add_collection(PolyCollection(wrong, facecolors=RED, hatch="xxxx"))
