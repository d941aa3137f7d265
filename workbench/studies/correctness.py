"""Whether a run's output is what a reference gives, and if not, where it differs."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from workbench.analysis.dependence import last_write
from workbench.analysis.timing import Timeline
from workbench.core.findings import grouped, short_place
from workbench.core.rules import why_unknown
from workbench.core.text import counted
from workbench.core.trace import Region, Trace, whole
from workbench.core.values.arrays import as_array
from workbench.core.values.comparing import (
    check_tolerances,
    distances,
    first_difference,
    index_of_largest,
    mismatches,
    tensors_in,
)
from workbench.core.values.nested import arrays_in, copy_arrays, map_leaves
from workbench.runners.dispatch import run, unwrap
from workbench.runners.run import Run

_TIGHTEST = 1e-4
_ROUNDINGS_ALLOWED = 2.5
_WIDEST_SHARE = 0.02  # bfloat16's. A result in fp8 is computed in a wider type, and rounded once
_FLUSHED = float(np.finfo(np.float32).smallest_normal)

_SMALLEST_MASK = 32.0
_GAP_BELOW_MASKS = 3  # powers of two
_BEYOND_CHANCE = 20  # bits: a gap of g powers of two above n values has a chance of 2^-(g * n)

_PLAINLY_WRONG = 0.25  # of the largest value in a row or column
_FEWEST_IN_A_LINE = 3  # fewer may all be small by chance
_NOISE = 1e-6  # of the usual size: what a reference leaves of a sum that cancels exactly
_STRETCH = 16


def default_rtol(dtype: np.dtype[Any]) -> float:
    if dtype.kind in "iub":
        return 0.0
    step = float(ml_dtypes.finfo(dtype).eps)
    return step if dtype.itemsize == 1 else max(_TIGHTEST, _ROUNDINGS_ALLOWED * step)


def default_atol(
    actual: np.ndarray, expected: np.ndarray, dtype: np.dtype[Any], rtol: float
) -> np.ndarray:
    """A sum that cancels is off by a share of its terms, not of itself.

    A fixed figure would not do: it passes zeros where all values are small, as a softmax's are.
    """
    if not (rtol and expected.size):
        return np.zeros(())
    sizes = np.abs(expected)
    sizes[~np.isfinite(sizes)] = 0
    sizes[sizes >= _least_mask(sizes)] = 0
    usual = _usual_size(sizes)
    allowed = (min(rtol, _WIDEST_SHARE) if dtype.itemsize == 1 else rtol) * usual
    noise = _NOISE * float(usual.min())
    for axis in range(sizes.ndim):
        allowed = np.minimum(allowed, _most_in_line(sizes, axis, noise))
    if (dropped := _dropped_stretches(actual, sizes > noise)).any():
        allowed = np.where(dropped, 0.0, allowed)
    if dtype.kind in "iub":
        return allowed
    underflow = max(float(ml_dtypes.finfo(dtype).smallest_subnormal), _FLUSHED)
    # A dtype in which every value underflows does not hold the result.
    return allowed if 0 < sizes.max() < underflow else np.maximum(allowed, underflow)


def _least_mask(sizes: np.ndarray) -> float:
    """Masks such as -1e9 lie far above the other values, and say nothing of their errors."""
    if sizes.max() < _SMALLEST_MASK:
        return np.inf
    exponents = np.frexp(sizes[sizes > 0])[1]
    counts = np.bincount(exponents - exponents.min())
    present = np.flatnonzero(counts)
    gaps, below = np.diff(present) - 1, np.cumsum(counts[present])[:-1]
    floors = np.ldexp(0.5, present[1:] + exponents.min())
    is_mask = (gaps >= _GAP_BELOW_MASKS) & (gaps * below >= _BEYOND_CHANCE)
    return float(floors[is_mask & (floors >= _SMALLEST_MASK)].min(initial=np.inf))


def _usual_size(sizes: np.ndarray) -> np.ndarray:
    """For each element, the greatest median magnitude: of the tensor, its row, its column.

    The first rows of a causal attention are many times as large as the rest, and so are their
    errors. Zeros do not count, nor does the largest magnitude, which may be a clamp's.
    """
    lesser = sizes < 0.99 * sizes.max()
    sizes = (sizes * lesser if sizes[lesser].any() else sizes).clip(max=3e38).astype(np.float32)
    usual = _median(sizes.reshape(-1), 0)
    for axis in range(sizes.ndim):
        if 1 < sizes.shape[axis] < sizes.size:
            usual = np.maximum(usual, _median(sizes, axis))
    return usual


def _median(sizes: np.ndarray, axis: int) -> np.ndarray:
    """The lower median of those that are not zero."""
    middle = sizes.shape[axis] - 1 - np.count_nonzero(sizes, axis, keepdims=True) // 2
    return np.take_along_axis(np.sort(sizes, axis), middle, axis)


def _most_in_line(sizes: np.ndarray, axis: int, noise: float) -> np.ndarray:
    """A row of small values does not get the room of its larger neighbours."""
    largest = sizes.max(axis, keepdims=True)
    judged = np.count_nonzero(sizes, axis, keepdims=True) >= _FEWEST_IN_A_LINE
    # A rare row is zero in theory, as the first of a causal attention's gradient is.
    cancelled = judged & (largest < noise)
    if cancelled.mean() < 1 / _STRETCH:
        judged &= ~cancelled
    return np.where(judged, _PLAINLY_WRONG * largest, np.inf)


def _dropped_stretches(actual: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Runs of exact zeros where the reference has values, which no rounding explains."""
    missing = ((actual == 0) & counts).reshape(-1)
    runs = missing[: missing.size // _STRETCH * _STRETCH].reshape(-1, _STRETCH)
    runs &= runs.all(1, keepdims=True)
    missing[runs.size :] = False
    return missing.reshape(actual.shape)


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


def assert_close(
    run_or_array: Any, expected: Any, rtol: float | None = None, atol: float | None = None
) -> None:
    """Fail unless every value is within `atol + rtol * |expected|`, in the same shape.

    The default tolerances follow the dtype and the size of the values, as those of `%%kernel` do.
    """
    __tracebackhide__ = True  # pytest then shows the caller's line
    check_tolerances(rtol=rtol, atol=atol)
    run = run_or_array
    if not isinstance(run, Run):
        run = Run("", run_or_array, "", "", 1, "")
    if run.output is None:
        raise TypeError("the kernel returned nothing: pass the argument that it wrote to")
    verdict = judge(run, expected, rtol, atol)
    if verdict.correct:
        return
    lines = [verdict.message]
    if run.trace and verdict.stored_by is not None:
        store = run.trace[verdict.stored_by]
        source = run.trace.source_line(store.file, store.line)
        lines.append(f"{short_place(store.file, store.line)} stored the first: {source}")
    raise AssertionError("\n".join([*lines, *map(repr, grouped(run.findings))]))


def assert_clean(run_or_timeline: Run | Timeline, allow: str | Iterable[str] = ()) -> None:
    """Fail on any finding, unless its rule or code is in `allow` or a comment accepts it."""
    __tracebackhide__ = True
    if not isinstance(run_or_timeline, Run | Timeline):
        kind = type(run_or_timeline).__name__
        raise TypeError(f"assert_clean takes the result of wb.run or wb.estimate, not a {kind}")
    allowed = {allow} if isinstance(allow, str) else set(allow)
    for name in sorted(allowed):
        if problem := why_unknown(name):
            raise ValueError(f"assert_clean cannot allow {name!r}: {problem}")
    findings = grouped(f for f in run_or_timeline.findings if not (f.accepted or f.is_in(allowed)))
    if findings:
        count = counted(len(findings), "finding")
        raise AssertionError("\n".join([f"{count}:", *map(repr, findings)]))
    if run_or_timeline.trace is None:
        raise AssertionError("the run has no trace, so it was not checked: use runner='emulator'")


def named_parameters(function: Callable[..., Any], after: int = 0) -> list[str]:
    """Those that can be given by name, once `after` arguments have been given by position."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:  # NumPy's ufuncs have no signature
        return []
    return [
        p.name
        for position, p in enumerate(parameters)
        if p.kind is p.KEYWORD_ONLY or (p.kind is p.POSITIONAL_OR_KEYWORD and position >= after)
    ]


def call_with(function: Callable[..., Any], args: Sequence[Any], offered: Mapping[str, Any]) -> Any:
    """Call `function` with `args`, and with those of `offered` that it names."""
    names = named_parameters(function, len(args))
    return function(*args, **{name: value for name, value in offered.items() if name in names})


class Expected(NamedTuple):
    output: Any
    arguments: tuple[Sequence[Any], Mapping[str, Any]] | None  # as a reference in place left them


def expect(
    reference: Any, args: Sequence[Any], kwargs: Mapping[str, Any], context: Mapping[str, Any]
) -> Expected | None:
    """`reference` is the expected output, or a function that may name `kwargs` and `context`."""
    if not callable(reference):
        return None if reference is None else Expected(reference, None)
    copies = copy_arrays((tuple(args), {**context, **kwargs}))
    output = call_with(reference, *copies)
    output = map_leaves(lambda part, _: part.output if isinstance(part, Run) else part, output)
    return Expected(output, copies if output is None else None)


def try_kernel(
    kernel: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    reference: Any,
    rtol: float | None,
    atol: float | None,
) -> tuple[Run, Verdict | None]:
    check_tolerances(rtol=rtol, atol=atol)
    return run_against(kernel, args, kwargs, expect(reference, args, kwargs, {}), rtol, atol)


def run_against(
    kernel: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    expected: Expected | None,
    rtol: float | None,
    atol: float | None,
) -> tuple[Run, Verdict | None]:
    """The kernel gets copies of the arguments, as it may write to them."""
    own_args, own_kwargs = copy_arrays((tuple(args), dict(kwargs)))
    result = run(kernel, *own_args, **own_kwargs)
    if expected is None:
        return result, None
    if result.output is not None:
        return result, judge(result, expected.output, rtol, atol)

    before, after = _by_name(kernel, args, kwargs), _by_name(kernel, own_args, own_kwargs)
    written, wanted = _written(result, before, after), expected.output
    if expected.arguments is not None:
        wanted = tuple(map(_by_name(kernel, *expected.arguments).get, written))
    return result, judge_in_place(result, written, wanted, rtol, atol)


def _by_name(kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The tensors among a call's arguments."""
    given = inspect.signature(unwrap(kernel)[0]).bind_partial(*args).arguments | dict(kwargs)
    return dict(found for name, value in given.items() for found in arrays_in(value, name))


def _written(result: Run, before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, Any]:
    """The trace also knows of a store that changed no value, but not every run has one."""
    buffers = (region.buffer for step in result.trace or () for region in step.writes)
    stored_to = {buffer.name for buffer in buffers if buffer.role == "input"}
    return {
        name: tensor
        for name, tensor in after.items()
        if name in stored_to or first_difference(before[name], tensor)
    }
