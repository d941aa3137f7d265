"""Whether a run's output is what a reference gives, and if not, where it differs."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from workbench.analysis.dependence import last_write
from workbench.analysis.timing import Timeline
from workbench.core.findings import FindingList, grouped, short_place
from workbench.core.rules import why_unknown
from workbench.core.showable import as_text
from workbench.core.text import counted
from workbench.core.trace import Region, Trace, whole
from workbench.core.values import comparing
from workbench.core.values.arrays import as_array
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

_MOST_SORTED = 2**20  # elements: the medians of a larger tensor come from a sample
_SAMPLE = 2**16
_LEAST_SAMPLE = 128  # of each line
_PIECE = 2**15  # elements that are compared at once, which stay in the cache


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
    sizes = np.abs(expected.astype(np.float64 if expected.itemsize > 4 else np.float32, copy=False))
    if not np.isfinite(largest := float(sizes.max())) or largest >= _SMALLEST_MASK:
        sizes[~np.isfinite(sizes)] = 0
        sizes[sizes >= _least_mask(sizes)] = 0
        largest = float(sizes.max())
    medians = _medians(sizes, largest)
    noise = _NOISE * max(float(median.min()) for median in medians)
    share = min(rtol, _WIDEST_SHARE) if dtype.itemsize == 1 else rtol
    # The greatest: of the tensor, the element's row and its column.
    allowed = reduce(np.maximum, (share * median for median in medians))
    allowed = allowed if allowed.shape == sizes.shape else np.full(sizes.shape, allowed)
    most = share * max(median.max() for median in medians)
    for axis in range(sizes.ndim):
        in_line = sizes.max(axis, keepdims=True)
        if _PLAINLY_WRONG * in_line.min() < most:
            np.minimum(allowed, _most_in_line(sizes, in_line, axis, noise), out=allowed)
    if (dropped := _dropped_stretches(actual, sizes, noise)) is not None:
        allowed[dropped] = 0.0
    if dtype.kind in "iub":
        return allowed
    underflow = max(float(ml_dtypes.finfo(dtype).smallest_subnormal), _FLUSHED)
    # A dtype in which every value underflows does not hold the result.
    return allowed if 0 < largest < underflow else np.maximum(allowed, underflow, out=allowed)


def _least_mask(sizes: np.ndarray) -> float:
    """Masks such as -1e9 lie far above the other values, and say nothing of their errors."""
    kind = np.finfo(sizes.dtype)
    counts = np.zeros(2**kind.nexp, np.int64)  # by the exponent's bits
    for bits in _pieces(sizes.view(f"i{sizes.itemsize}")):
        counts += np.bincount(bits >> kind.nmant, minlength=counts.size)
    counts[0] = 0
    present = np.flatnonzero(counts)
    gaps, below = np.diff(present) - 1, np.cumsum(counts[present])[:-1]
    floors = np.ldexp(0.5, present[1:] + kind.minexp)
    is_mask = (gaps >= _GAP_BELOW_MASKS) & (gaps * below >= _BEYOND_CHANCE)
    return float(floors[is_mask & (floors >= _SMALLEST_MASK)].min(initial=np.inf))


def _medians(sizes: np.ndarray, largest: float) -> list[np.ndarray]:
    """The median magnitudes of the tensor, and of its lines along each axis.

    The first rows of a causal attention are many times as large as the rest, and so are their
    errors. Zeros do not count, nor does the largest magnitude, which may be a clamp's.
    """
    has_lesser = any(((part > 0) & (part < 0.99 * largest)).any() for part in _pieces(sizes))
    top = 0.99 * largest if has_lesser else np.inf
    axes = (axis for axis in range(sizes.ndim) if 1 < sizes.shape[axis] < sizes.size)
    return [_median(sizes.reshape(-1), 0, top), *(_median(sizes, axis, top) for axis in axes)]


def _median(sizes: np.ndarray, axis: int, top: float) -> np.ndarray:
    """The lower median of those that are not zero, and below `top`."""
    length = sizes.shape[axis]
    count = max(_SAMPLE * length // max(sizes.size, 1), _LEAST_SAMPLE)
    if sizes.size > _MOST_SORTED and count < length:
        sizes = sizes.take(np.sort(np.random.default_rng(0).integers(length, size=count)), axis)
    sizes = (sizes * (sizes < top)).clip(max=3e38).astype(np.float32)
    middle = sizes.shape[axis] - 1 - np.count_nonzero(sizes, axis, keepdims=True) // 2
    return np.take_along_axis(np.sort(sizes, axis), middle, axis)


def _most_in_line(sizes: np.ndarray, largest: np.ndarray, axis: int, noise: float) -> np.ndarray:
    """A row of small values does not get the room of its larger neighbours."""
    judged = np.count_nonzero(sizes, axis, keepdims=True) >= _FEWEST_IN_A_LINE
    # A rare row is zero in theory, as the first of a causal attention's gradient is.
    cancelled = judged & (largest < noise)
    if cancelled.mean() < 1 / _STRETCH:
        judged &= ~cancelled
    return np.where(judged, _PLAINLY_WRONG * largest, np.inf)


def _dropped_stretches(actual: np.ndarray, expected: np.ndarray, noise: float) -> np.ndarray | None:
    """Runs of exact zeros where the reference has values, which no rounding explains."""
    missing = (actual == 0).reshape(-1)
    if np.count_nonzero(missing) < _STRETCH:
        return None
    missing &= (np.abs(expected) > noise).reshape(-1)
    runs = missing[: missing.size // _STRETCH * _STRETCH].reshape(-1, _STRETCH)
    runs &= runs.all(1, keepdims=True)
    missing[runs.size :] = False
    return missing.reshape(actual.shape) if missing.any() else None


def _pieces(*arrays: np.ndarray) -> Any:
    """Of arrays that broadcast together, flat and in order."""
    return np.nditer(
        arrays, ("external_loop", "buffered", "zerosize_ok"), None, None, "C", buffersize=_PIECE
    )


@dataclass(eq=False)
class Output:
    """One tensor beside its reference. `atol` broadcasts, and `region` is where a trace has it."""

    name: str
    actual: np.ndarray
    expected: np.ndarray
    rtol: float
    atol: np.ndarray
    region: Region | None = None

    def __post_init__(self) -> None:
        actual, expected, rtol, atol = self.actual, self.expected, self.rtol, self.atol
        self.wrong = np.zeros(actual.shape, bool)
        self.max_error = 0.0
        self.unfit = 0  # how many expected values are not finite
        worst, squares, start = (-1.0, 0), np.zeros(2), 0
        with np.errstate(all="ignore"):
            for got, want, allowed in _pieces(actual, expected, atol):
                exact = want.astype(np.float64)
                apart = comparing.distances(exact if want.dtype.kind == "f" else want, got)
                largest, size = apart.max(), exact @ exact
                if not largest <= allowed.min():
                    wrong = comparing.beyond(apart, exact, rtol, allowed)
                    self.wrong.reshape(-1)[start : start + wrong.size] = wrong
                    if wrong.any():
                        errors = np.where(wrong, _in_tolerances(apart, exact, rtol, allowed), -1.0)
                        worst = max(worst, (errors.max(), -start - int(errors.argmax())))
                if not np.isfinite(size):
                    finite = exact[np.isfinite(exact)]
                    size, self.unfit = finite @ finite, self.unfit + exact.size - finite.size
                self.max_error = float(np.maximum(self.max_error, largest))
                squares += apart @ apart, size
                start += apart.size
            # The differences' root mean square, over the reference's.
            self.overall_error = float(np.sqrt(squares[0] / squares[1])) if squares[0] else 0.0
        self.worst_error, self.worst_at = worst[0], -worst[1]  # in tolerances, and its flat index

    @property
    def worst(self) -> tuple[int, ...]:
        return tuple(map(int, np.unravel_index(self.worst_at, self.actual.shape)))

    def at(self, index: Any, actual: np.ndarray | None = None) -> Output:
        """Some elements alone, with the same tolerances, and perhaps with other values."""
        atol = np.broadcast_to(self.atol, self.actual.shape)[index]
        actual = self.actual[index] if actual is None else actual
        return Output(self.name, actual, self.expected[index], self.rtol, atol, self.region)

    def errors(self, base: np.ndarray | None = None) -> np.ndarray:
        """How far each value is from the reference or from `base`, in tolerances."""
        apart = comparing.distances(self.expected if base is None else base, self.actual)
        return _in_tolerances(apart, self.expected.astype(np.float64), self.rtol, self.atol)


def _in_tolerances(apart: np.ndarray, expected: np.ndarray, rtol: float, atol: Any) -> np.ndarray:
    """Distances over what is allowed at each element, or as they are where nothing is."""
    with np.errstate(all="ignore"):
        allowed = atol + rtol * np.abs(expected)
        if np.isfinite((errors := apart / allowed).max(initial=0.0)):
            return errors
        allowed = np.where((allowed > 0) & np.isfinite(allowed), allowed, 1.0)
        return np.where(np.isnan(apart), np.inf, apart / allowed)


@dataclass(frozen=True, repr=False)
class Verdict:
    correct: bool
    message: str
    max_error: float = math.nan  # the largest absolute difference
    stored_by: int | None = None  # the position of the instruction that wrote the first wrong value
    outputs: tuple[Output, ...] = ()  # none if their number or their shapes are wrong

    def __repr__(self) -> str:
        return f"{'right' if self.correct else 'wrong'}: {self.message}"


def judge(
    run: Run, expected: Any, rtol: comparing.Tolerance = None, atol: comparing.Tolerance = None
) -> Verdict:
    """A value is right within `atol + rtol * |expected|`, and a NaN only where one is expected."""
    expected = expected if isinstance(expected, Expected) else Expected(expected, None, {})
    outputs = comparing.tensors_in(run.output)
    regions = [] if run.trace is None else run.trace.outputs
    origins = dict(zip(outputs, regions, strict=True)) if len(regions) == len(outputs) else {}
    return _judge(outputs, expected, rtol, atol, run.trace, origins)


def _judge(
    found: Mapping[str, np.ndarray],
    expected: Expected,
    rtol: comparing.Tolerance,
    atol: comparing.Tolerance,
    trace: Trace | None,
    origins: Mapping[str, Region],
) -> Verdict:
    """Outputs pair with the reference's by name, and those that are left over by position."""
    wanted = comparing.tensors_in(_without_runs(expected.output))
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
    rtols, atols = comparing.for_each(found, rtol), comparing.for_each(found, atol)
    outputs = [
        paired(name, got, wanted[name], rtols[name], atols[name], origins.get(name), expected.atols)
        for name, got in found.items()
    ]
    return _verdict(outputs, trace)


def _without_runs(value: Any) -> Any:
    return map_leaves(lambda part, _: part.output if isinstance(part, Run) else part, value)


def paired(
    name: str,
    actual: np.ndarray,
    expected: np.ndarray,
    rtol: float | None,
    atol: Any,
    region: Region | None = None,
    atols: dict[Any, np.ndarray] | None = None,
) -> Output:
    """`atols` keeps a default for the next output that is compared with the same reference."""
    rtol = default_rtol(actual.dtype) if rtol is None else rtol
    actual, expected = np.atleast_1d(actual, expected)
    if atol is None:
        key = name, actual.dtype, rtol
        if atols is None or _dropped_stretches(actual, expected, 0.0) is not None:
            atols = {}  # it then depends on this output too
        if key not in atols:
            with np.errstate(invalid="ignore"):
                atols[key] = default_atol(actual, expected, actual.dtype, rtol)
        atol = atols[key]
    region = region if region and region.shape == actual.shape else None
    return Output(name, actual, expected, rtol, np.asarray(atol), region)


def _verdict(outputs: list[Output], trace: Trace | None) -> Verdict:
    largest = float(np.max([output.max_error for output in outputs]))
    for output in outputs:
        if output.wrong.any():
            first = comparing.index_of_largest(output.wrong)
            link = last_write(trace, output.region, first) if trace and output.region else None
            stored_by = link and link.position
            return Verdict(False, _in_words(output), largest, stored_by, tuple(outputs))
    named = "; ".join(f"{output.name}: {_in_words(output)}" for output in outputs)
    message = named if outputs[1:] else _in_words(outputs[0])
    return Verdict(True, message, largest, None, tuple(outputs))


def _in_words(output: Output) -> str:
    most, size = float(output.atol.max()), output.actual.size
    atol = f"{most:.2g}" if output.atol.min() == most else f"up to {most:.2g}"
    within = f"within rtol {output.rtol:.2g} and atol {atol}" if output.rtol or most else "exactly"
    if count := np.count_nonzero(output.wrong):
        first = value_in_words(output, comparing.index_of_largest(output.wrong))
        said = f"{count:,} of {size:,} values do not match {within}, "
        said += f"all in {output.name}[{box_around(output.wrong)}]. The first is {first}"
    else:
        said = f"all {size:,} values match {within}"
        said += f", but {output.unfit:,} are NaN or infinite in both" if output.unfit else ""
    if 0 < output.max_error < math.inf:
        said += f". The largest error is {output.max_error:.2g}"
        if output.overall_error < 1:
            said += f", and the overall error {100 * output.overall_error:.2g}%"
    return said


def box_around(mask: np.ndarray) -> str:
    """The slices that hold every marked element, as they are written between brackets."""
    others = (tuple(a for a in range(mask.ndim) if a != axis) for axis in range(mask.ndim))
    return ", ".join(
        f"{at[0]}:{at[-1] + 1}" for at in (np.flatnonzero(mask.any(o)) for o in others)
    )


def value_in_words(output: Output, index: tuple[int, ...]) -> str:
    form = ".0f" if output.actual.dtype.kind in "iub" else ".5g"
    actual, expected = (
        str(int(side[index])) if side.dtype.kind in "iub" else f"{float(side[index]):{form}}"
        for side in (output.actual, output.expected)
    )
    return f"{output.name}{list(index)}: {actual}, expected {expected}"


def assert_close(
    run_or_array: Any,
    expected: Any,
    rtol: comparing.Tolerance = None,
    atol: comparing.Tolerance = None,
) -> None:
    """Fail unless every value is within `atol + rtol * |expected|`, in the same shape.

    The default tolerances follow the dtype and the size of the values, as those of `%%kernel` do.
    """
    __tracebackhide__ = True  # pytest then shows the caller's line
    comparing.check_tolerances(rtol=rtol, atol=atol)
    run = run_or_array if isinstance(run_or_array, Run) else Run("", run_or_array, "", "", 1, "")
    if run.output is None:
        raise TypeError("the kernel returned nothing: pass the argument that it wrote to")
    verdict = judge(run, expected, rtol, atol)
    if not verdict.correct:
        lines = [verdict.message, first_store(run, verdict), FindingList(run.findings)]
        raise AssertionError(as_text(lines))


def first_store(run: Run, verdict: Verdict) -> str:
    """The line that stored the first wrong value, if one did."""
    if run.trace is None or verdict.stored_by is None:
        return ""
    place = run.trace[verdict.stored_by].stack[0]
    return f"{short_place(*place)} stored the first: {run.trace.source_line(*place)}"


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


def names_of(function: Any, after: int = 0) -> list[str]:
    """The parameters that can be given by name, once `after` have been given by position."""
    try:
        parameters = inspect.signature(function).parameters.values() if callable(function) else ()
    except ValueError:  # NumPy's ufuncs have no signature
        return []
    return [
        p.name
        for position, p in enumerate(parameters)
        if p.kind is p.KEYWORD_ONLY or (p.kind is p.POSITIONAL_OR_KEYWORD and position >= after)
    ]


def call_with(function: Callable[..., Any], args: Sequence[Any], offered: Mapping[str, Any]) -> Any:
    """Call `function` with `args`, and with those of `offered` that it names."""
    names = names_of(function, len(args))
    return function(*args, **{name: value for name, value in offered.items() if name in names})


class Expected(NamedTuple):
    output: Any
    arguments: tuple[Sequence[Any], Mapping[str, Any]] | None  # as a reference in place left them
    atols: dict[Any, np.ndarray]  # the defaults that have been worked out for it


def expect(
    reference: Any, args: Sequence[Any], kwargs: Mapping[str, Any], context: Mapping[str, Any]
) -> Expected | None:
    """`reference` is the expected output, or a function that may name `kwargs` and `context`."""
    if not callable(reference):
        return None if reference is None else Expected(reference, None, {})
    copies = copy_arrays((tuple(args), {**context, **kwargs}))
    output = _without_runs(call_with(reference, *copies))
    return Expected(output, copies if output is None else None, {})


def run_against(
    kernel: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    expected: Expected | None,
    rtol: comparing.Tolerance,
    atol: comparing.Tolerance,
) -> tuple[Run, Verdict | None]:
    """The kernel gets copies of the arguments, as it may write to them."""
    own_args, own_kwargs = copy_arrays((tuple(args), dict(kwargs)))
    result = run(kernel, *own_args, **own_kwargs)
    if expected is None:
        return result, None
    if result.output is not None:
        return result, judge(result, expected, rtol, atol)

    before = tensors_by_name(kernel, args, kwargs)
    after = tensors_by_name(kernel, own_args, own_kwargs)
    # The trace also knows of a store that changed no value, but not every run has one.
    names = stored_to(result.trace)
    written = {
        n: as_array(t)
        for n, t in after.items()
        if n in names or comparing.first_difference(before[n], t)
    }
    if expected.arguments is not None:
        wanted = tuple(map(tensors_by_name(kernel, *expected.arguments).get, written))
        expected = Expected(wanted, None, {})
    buffers = result.trace.buffers if result.trace else ()
    origins = {buffer.name: whole(buffer) for buffer in buffers if buffer.role == "input"}
    return result, _judge(written, expected, rtol, atol, result.trace, origins)


def tensors_by_name(kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The tensors among a call's arguments."""
    given = inspect.signature(unwrap(kernel)).bind_partial(*args).arguments | dict(kwargs)
    return dict(found for name, value in given.items() for found in arrays_in(value, name))


def stored_to(trace: Trace | None) -> set[str]:
    """The names of the arguments that it writes to."""
    return {r.buffer.name for step in trace or () for r in step.writes if r.buffer.role == "input"}
