"""Compares two outputs: which elements differ, and by how much."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from workbench.core.arguments import finite_amount
from workbench.core.values.arrays import as_array
from workbench.core.values.nested import leaves

_FLOAT64_WHOLE = 2.0**53  # float64 holds every whole number below this

# One for all outputs, or one for each, in order or by key. None is the default.
Tolerance = float | Sequence[float | None] | Mapping[str, float | None] | None


@dataclass(frozen=True, repr=False)
class Difference:
    """The first element that differs. `index` is None if the shapes do: then they are the values.

    `ulp` counts the representable values between the two, in the narrower dtype. For integers it
    is the plain difference. It is None where one side is NaN, and so then is `max_ulp`.
    """

    name: str
    index: tuple[int, ...] | None
    expected: Any
    actual: Any
    ulp: int | None = None
    max_ulp: int | None = None
    count: int = 0
    size: int = 0

    def __repr__(self) -> str:
        if self.index is None:
            return f"{self.name} has shape {self.actual}, not {self.expected}"
        first = f"{self.name}{list(self.index)} is {self.actual!s}, not {self.expected!s}"
        distance = "" if self.ulp is None else f" ({self.ulp:,} ULP)"
        worst = "some by NaN" if self.max_ulp is None else f"by at most {self.max_ulp:,} ULP"
        return f"{first}{distance}; {self.count:,} of {self.size:,} differ, {worst}"


def check_tolerances(**tolerances: Tolerance) -> None:
    for name, value in (leaf for pair in tolerances.items() for leaf in leaves(*pair[::-1])):
        if value is not None:
            finite_amount(name, value)


def for_each(outputs: Collection[str], tolerance: Tolerance) -> dict[str, Any]:
    """Each output's own tolerance, by the names that `tensors_in` gives."""
    given = dict(leaves(tolerance, "output"))
    if "output" in given:
        return dict.fromkeys(outputs, tolerance)
    if isinstance(tolerance, Mapping):  # the arguments that a kernel wrote to go by name
        given = {key: value for key, value in tolerance.items() if key in outputs} or given
        if given.keys() <= set(outputs):
            return dict.fromkeys(outputs) | given
    elif len(given) == len(outputs):
        return dict(zip(outputs, given.values(), strict=True))
    raise ValueError(f"the tolerances {tolerance} do not fit the outputs: {', '.join(outputs)}")


def tensors_in(value: Any, name: str = "output") -> dict[str, np.ndarray]:
    """Each tensor in `value`, under the expression that reaches it. A list of numbers is one."""
    found = dict(leaves(value, name))
    numbers = found and all(isinstance(leaf, int | float | np.generic) for leaf in found.values())
    if isinstance(value, list) and numbers:
        found = {name: value}
    elif isinstance(value, tuple | list | dict):
        parts = value.items() if isinstance(value, dict) else enumerate(value)
        return {
            n: t for key, part in parts for n, t in tensors_in(part, f"{name}[{key!r}]").items()
        }
    tensors = {n: np.asarray(as_array(leaf)) for n, leaf in found.items() if leaf is not None}
    if any(tensor.dtype.kind in "OSU" for tensor in tensors.values()):
        raise TypeError(f"only numbers can be compared, not a {type(value).__name__}")
    if any(tensor.dtype.kind == "c" for tensor in tensors.values()):
        raise TypeError("NKI has no complex type: compare the real and the imaginary parts")
    return tensors


def distances(expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """As float64: 0 between equal values and between NaNs, and NaN between a NaN and a number."""
    with np.errstate(invalid="ignore", over="ignore"):
        want, got = np.asarray(expected, np.float64), np.asarray(actual, np.float64)
        apart = np.asarray(got - want)
        np.abs(apart, out=apart)
        if np.isnan(apart.max(initial=0.0)):
            apart[(got == want) | (np.isnan(got) & np.isnan(want))] = 0.0
    if any(side.dtype.kind in "iu" and side.itemsize == 8 for side in (expected, actual)):
        rounded = (np.abs(want) >= _FLOAT64_WHOLE) & np.isfinite(apart) & np.isfinite(want)
        pairs = zip(expected[rounded].tolist(), actual[rounded].tolist(), strict=True)
        apart[rounded] = [abs(int(one) - int(other)) for one, other in pairs]
    return apart


def beyond(apart: np.ndarray, expected: np.ndarray, rtol: float, atol: Any) -> np.ndarray:
    """Which `distances` are over `atol + rtol * |expected|`, or not finite."""
    with np.errstate(invalid="ignore", over="ignore"):
        allowed = atol + rtol * np.abs(np.asarray(expected, np.float64))
    return np.asarray((apart != 0) & ~((apart <= allowed) & np.isfinite(apart)))


def index_of_largest(values: np.ndarray) -> tuple[int, ...]:
    """The first such element. NaN counts as the largest."""
    return tuple(int(at) for at in np.unravel_index(np.argmax(values), values.shape))


def first_difference(
    expected: Any, actual: Any, rtol: Tolerance = 0.0, atol: Tolerance = 0.0, name: str = "output"
) -> Difference | None:
    """Compare arrays, or containers of them."""
    wanted, found = tensors_in(expected, name), tensors_in(actual, name)
    if wanted.keys() != found.keys():
        shapes = ({n: tensor.shape for n, tensor in side.items()} for side in (wanted, found))
        return Difference(name, None, next(shapes), next(shapes))
    rtols, atols = for_each(wanted, rtol), for_each(wanted, atol)
    for inner, want in wanted.items():
        got = found[inner]
        if want.shape != got.shape:
            return Difference(inner, None, want.shape, got.shape)
        differs = beyond(distances(want, got), want, rtols[inner] or 0.0, atols[inner] or 0.0)
        if differs.any():
            index, steps = index_of_largest(differs), ulp_distance(want[differs], got[differs])
            first, worst = (None if np.isnan(d) else int(d) for d in (steps[0], steps.max()))
            values = want[index], got[index]
            return Difference(inner, index, *values, first, worst, len(steps), differs.size)
    return None


def ulp_distance(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Steps between the values in the narrower float dtype, as float64; NaN beside a NaN."""
    floats = [side.dtype for side in (one, other) if side.dtype.kind not in "biu"]
    if not floats:
        return distances(one, other)
    dtype = min(floats, key=lambda kind: ml_dtypes.finfo(kind).nmant)
    with np.errstate(all="ignore"):
        one, other = one.astype(dtype), other.astype(dtype)
        low, high = np.sort([_ordinal(one), _ordinal(other)], axis=0)
        steps = (high - low).view(np.uint64).astype(np.float64)
        return np.where(np.isnan(one) | np.isnan(other), np.nan, steps)


def _ordinal(values: np.ndarray) -> np.ndarray:
    """Each float's place in order: its bits without the sign, negated below zero."""
    magnitude = np.abs(values).view(f"u{values.itemsize}").astype(np.int64)
    return np.where(np.signbit(values), -magnitude, magnitude)
