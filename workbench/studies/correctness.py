"""Whether a run's output is what a reference gives, and if not, where it differs."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from workbench.analysis.dependence import last_write
from workbench.core.text import counted
from workbench.core.trace import Region, Trace, whole
from workbench.core.values.arrays import as_array
from workbench.core.values.comparing import distances, index_of_largest, mismatches, tensors_in
from workbench.core.values.nested import map_leaves
from workbench.runners.run import Run
from workbench.studies.tolerances import default_atol, default_rtol


@dataclass(frozen=True, eq=False)
class Output:
    """One tensor beside its reference, both in float64."""

    name: str
    actual: np.ndarray
    expected: np.ndarray
    given: tuple[np.ndarray, np.ndarray]  # the two in their own dtypes, which keep 64-bit integers
    rtol: float
    atol: np.ndarray  # which broadcasts against the values
    region: Region | None  # where the trace has it

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.given[0].dtype

    @cached_property
    def wrong(self) -> np.ndarray:
        return mismatches(self.given[1], self.given[0], self.rtol, self.atol)

    def errors(self, values: np.ndarray, base: np.ndarray | None = None) -> np.ndarray:
        """How far `values` are from the reference or from `base`: NaN beside a NaN."""
        return distances(self.given[1] if base is None else base, values)

    def in_tolerances(self, errors: np.ndarray) -> np.ndarray:
        """The errors over what is allowed at each element, or as they are where none is."""
        allowed = self.atol + self.rtol * np.abs(np.nan_to_num(self.expected, posinf=0, neginf=0))
        with np.errstate(over="ignore"):
            return np.where(np.isnan(errors), np.inf, errors / np.where(allowed > 0, allowed, 1.0))


@dataclass(frozen=True, repr=False)
class Verdict:
    correct: bool
    message: str
    max_error: float = math.nan  # the largest absolute difference
    stored_by: int | None = None  # the position of the instruction that wrote the first wrong value
    outputs: tuple[Output, ...] = ()  # none if their number or their shapes are wrong

    def __repr__(self) -> str:
        return f"{'right' if self.correct else 'wrong'}: {self.message}"


def judge(run: Run, expected: Any, rtol: float | None = None, atol: float | None = None) -> Verdict:
    """A value is right within `atol + rtol * |expected|`, and a NaN only where one is expected."""
    outputs = tensors_in(run.output)
    regions = run.trace.outputs if run.trace else []
    origins = dict(zip(outputs, regions, strict=True)) if len(regions) == len(outputs) else {}
    return _judge(outputs, expected, rtol, atol, run.trace, origins)


def judge_in_place(
    run: Run, written: Mapping[str, Any], expected: Any, rtol: float | None, atol: float | None
) -> Verdict:
    """For a kernel that returns nothing: `written` is the arguments that it wrote to, by name."""
    buffers = run.trace.buffers if run.trace else ()
    origins = {buffer.name: whole(buffer) for buffer in buffers if buffer.role == "input"}
    outputs = {name: as_array(value) for name, value in written.items()}
    return _judge(outputs, expected, rtol, atol, run.trace, origins)


def _judge(
    found: Mapping[str, np.ndarray],
    expected: Any,
    rtol: float | None,
    atol: float | None,
    trace: Trace | None,
    origins: Mapping[str, Region],
) -> Verdict:
    """Outputs pair with the reference's by name, and those that are left over by position."""
    wanted = tensors_in(map_leaves(lambda v, _: v.output if isinstance(v, Run) else v, expected))
    if not wanted:
        raise ValueError("the reference returned nothing to compare with: is its `return` missing?")
    if not found:
        return Verdict(False, "the kernel returned nothing, and wrote to no argument")
    if len(found) != len(wanted):
        counts = counted(len(found), "output")
        return Verdict(False, f"the kernel has {counts}, and the reference {len(wanted)}")
    others = (tensor for name, tensor in wanted.items() if name not in found)
    wanted = {name: wanted[name] if name in wanted else next(others) for name in found}
    for name, got in found.items():
        if got.shape != wanted[name].shape:
            shapes = f"{name} has shape {got.shape}, but the reference gives {wanted[name].shape}"
            return Verdict(False, shapes)
    outputs = [paired(n, got, wanted[n], rtol, atol, origins.get(n)) for n, got in found.items()]
    return _verdict(outputs, trace)


def paired(
    name: str,
    actual: np.ndarray,
    expected: np.ndarray,
    rtol: float | None,
    atol: float | None,
    region: Region | None = None,
) -> Output:
    rtol = default_rtol(actual.dtype) if rtol is None else rtol
    given = np.atleast_1d(actual, expected)
    with np.errstate(invalid="ignore"):
        got, want = (values.astype(np.float64) for values in given)
    allowed = default_atol(got, want, actual.dtype, rtol) if atol is None else np.asarray(atol)
    region = region if region and region.shape == got.shape else None
    return Output(name, got, want, (given[0], given[1]), rtol, allowed, region)


def _verdict(outputs: list[Output], trace: Trace | None) -> Verdict:
    errors = [_errors(output) for output in outputs]
    largest = float(np.max(errors, axis=0)[0])
    for output, error in zip(outputs, errors, strict=True):
        if output.wrong.any():
            first = index_of_largest(output.wrong)
            link = last_write(trace, output.region, first) if trace and output.region else None
            message = _mismatch(output, first) + _error_in_words(*error)
            return Verdict(False, message, largest, link and link.position, tuple(outputs))
    said = [_match(o) + _error_in_words(*error) for o, error in zip(outputs, errors, strict=True)]
    named = "; ".join(f"{output.name}: {text}" for output, text in zip(outputs, said, strict=True))
    return Verdict(True, named if said[1:] else said[0], largest, None, tuple(outputs))


def _errors(output: Output) -> tuple[float, float]:
    """The largest, and the differences' root mean square over the reference's."""
    errors = output.errors(output.given[0])
    with np.errstate(all="ignore"):
        size = np.linalg.norm(output.expected[np.isfinite(output.expected)])
        overall = np.linalg.norm(errors) / size if errors.any() else 0.0
    return errors.max(initial=0.0), float(overall)


def _error_in_words(largest: float, overall: float) -> str:
    if not 0 < largest < math.inf:
        return ""
    share = f", and the overall error {100 * overall:.2g}%" if overall < 1 else ""
    return f". The largest error is {largest:.2g}{share}"


def _within(output: Output) -> str:
    most = float(output.atol.max())
    atol = f"{most:.2g}" if output.atol.min() == most else f"up to {most:.2g}"
    return f"within rtol {output.rtol:.2g} and atol {atol}" if output.rtol or most else "exactly"


def _match(output: Output) -> str:
    unfit = np.count_nonzero(~np.isfinite(output.actual))
    note = f", but {unfit:,} are NaN or infinite in both" if unfit else ""
    return f"all {output.actual.size:,} values match {_within(output)}{note}"


def box_around(mask: np.ndarray) -> str:
    """The slices that hold every marked element, as they are written between brackets."""
    others = (tuple(a for a in range(mask.ndim) if a != axis) for axis in range(mask.ndim))
    return ", ".join(
        f"{at[0]}:{at[-1] + 1}" for at in (np.flatnonzero(mask.any(o)) for o in others)
    )


def value_in_words(output: Output, index: tuple[int, ...]) -> str:
    form = ".0f" if output.dtype.kind in "iub" else ".5g"
    actual, expected = (
        str(int(side[index])) if side.dtype.kind in "iub" else f"{float(side[index]):{form}}"
        for side in output.given
    )
    return f"{output.name}{list(index)}: {actual}, expected {expected}"


def _mismatch(output: Output, first: tuple[int, ...]) -> str:
    return (
        f"{np.count_nonzero(output.wrong):,} of {output.actual.size:,} values do not match "
        f"{_within(output)}, all in {output.name}[{box_around(output.wrong)}]. "
        f"The first is {value_in_words(output, first)}"
    )
