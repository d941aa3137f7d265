"""What a sweep does at each point of its grid, and the digest that tells when that has changed.

A pickle's is not: it holds the names of notebook cells, and depends on which objects are shared.
"""

import contextlib
import copyreg
import hashlib
import inspect
import itertools
import linecache
import math
import os
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from workbench.core.arguments import suggest
from workbench.core.findings import ERROR, Finding, KernelError
from workbench.core.platform.environment import CALIBRATION_VARIABLE, compiler_flags, variable
from workbench.core.process.files import users_path
from workbench.core.process.user_code import (
    closure_of,
    codes_in,
    fields_of,
    globals_used,
    home_of,
    imports_of,
    package_of,
    plain,
)
from workbench.core.values.arrays import Spec, as_array, is_tensor
from workbench.core.values.comparing import Tolerance, check_tolerances
from workbench.core.values.nested import arrays_in, leaves
from workbench.runners.dispatch import (
    LAUNCH_OPTIONS,
    is_operation,
    run_emulated,
    settings_for,
    unwrap,
)
from workbench.runners.emulate import steps_digest
from workbench.runners.rebind import Origins, jit_parts
from workbench.runners.run import Run, describe
from workbench.studies.correctness import (
    Expected,
    Verdict,
    call_with,
    expect,
    names_of,
    run_against,
)

_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, slice, np.generic, np.dtype)
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_DEEPEST = 150
_NOT_BEHAVIOUR = ("__annotate__", "__annotate_func__", "__loader__")


class Fingerprints:
    """They follow the user's helpers and constants. A library's code counts by name alone."""

    def __init__(self) -> None:
        self._origins = Origins()

    def of_study(self, value: Any) -> str:
        """Random generators count by type alone, as an interrupted sweep has moved them on."""
        return self._digest(value, _GENERATORS)

    def of_values(self, values: dict[str, Any]) -> str | None:
        """None if it holds a value that cannot be told from another, such as an open file."""
        digest = self._digest(sorted(values.items()), ())
        return digest if self._complete else None

    def _digest(self, value: Any, unread: tuple[type, ...]) -> str:
        self._unread, self._complete = unread, True
        self._within: list[int] = []  # the data that is being described, outermost first
        self._numbers: dict[int, int] = {}
        self._pending: list[Any] = []
        parts = [self._describe(value)]
        # Code is described once and in turn, so that no chain of helpers is too long.
        parts += [self._code(code) for code in self._pending]
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]

    def _describe(self, value: Any) -> Any:
        value = as_array(value)
        if isinstance(value, _PLAIN) and self._origins.is_library(home_of(value)):
            return repr(value)
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).hexdigest()
        if name := self._origins.nki_name(value):
            return name
        if isinstance(value, FunctionType | ModuleType | type):
            if id(value) not in self._numbers:
                self._numbers[id(value)] = len(self._pending)
                self._pending.append(value)
            return "code", self._numbers[id(value)]
        if id(value) in self._within:
            return "itself", self._within.index(id(value))
        if len(self._within) > _DEEPEST:
            self._complete = False
            return None
        self._within.append(id(value))
        description = self._data(value)
        self._within.pop()
        return description

    def _data(self, value: Any) -> Any:
        if type(value) in (tuple, list, dict):
            parts = value.items() if isinstance(value, dict) else value
            return [self._describe(part) for part in parts]
        if isinstance(value, set | frozenset):  # whose order differs between processes
            parts = sorted(value, key=lambda part: getattr(part, "__qualname__", repr(part)))
            return [self._describe(part) for part in parts]
        if isinstance(value, self._unread):
            return type(value).__name__
        if parts := jit_parts(value):
            options = (getattr(value, name, None) for name in ("options", "compile_config"))
            return self._describe((*parts, *filter(None, options)))
        return self._describe((type(value), self._state(value)))

    def _state(self, value: Any) -> Any:
        if isinstance(value, Enum):
            return value.name, value.value
        try:
            reducer = copyreg.dispatch_table.get(type(value))  # as NumPy's ufuncs have
            reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception:  # such as a property, or an open file
            self._complete &= plain(value) is not value
            reduced = ""
        if isinstance(reduced, str):
            return reduced, plain(value) if plain(value) is not value else None
        state = [list(part) if isinstance(part, Iterator) else part for part in reduced]
        # A class of the user's may leave fields out of its pickle.
        return state, None if self._origins.is_library(home_of(value)) else fields_of(value)

    def _code(self, value: FunctionType | ModuleType | type) -> Any:
        home = home_of(value)
        library = self._origins.is_library(home)
        if library and not getattr(value, "__closure__", None):
            release = getattr(sys.modules.get(package_of(home)), "__version__", "")
            return home, getattr(value, "__qualname__", ""), str(release)
        if not isinstance(value, FunctionType):
            members = {
                name: member
                for name, member in vars(value).items()
                if name[:2] != "__" or (callable(plain(member)) and name not in _NOT_BEHAVIOUR)
            }
            return value.__name__, self._describe((members, getattr(value, "__bases__", ())))
        program = list(map(_without_places, codes_in(value.__code__))), _allowances(value)
        reached = () if library else (globals_used(value), list(_imported(value)), vars(value))
        defaults = value.__defaults__, value.__kwdefaults__
        return self._describe((program, defaults, reached, closure_of(value)))


def _without_places(code: CodeType) -> tuple[Any, ...]:
    """All that its source says, apart from comments and where it stands."""
    constants = [constant for constant in code.co_consts if type(constant) is not CodeType]
    names = code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
    return code.co_code, code.co_exceptiontable, constants, names, counts


def _allowances(function: FunctionType) -> list[str]:
    """The comments that accept findings, which decide whether a point can be best."""
    code = function.__code__
    last = max(end or 0 for part in codes_in(code) for _, end, _, _ in part.co_positions())
    lines = linecache.getlines(code.co_filename)[code.co_firstlineno - 1 : last]
    return [line for line in lines if "workbench:" in line]


def _imported(function: FunctionType) -> Iterator[ModuleType]:
    """The modules of the import statements in its body."""
    for module, names, level in imports_of(function):
        with contextlib.suppress(Exception):  # a point that gets that far reports it
            yield __import__(module, function.__globals__, {}, names, level)


def _trace_digest(run: Run) -> str | None:
    return None if run.trace is None else steps_digest(run.trace, apart_from={"stack"})


Point = dict[str, Any]
Result = dict[str, Any]  # plain JSON values, as they cross processes and go into the file

MAX_POINTS = 1_000_000
_SDKS_OWN = ("NKI_", "UNSAFE_")  # variables that change what compiles, or what it computes
NOTHING_KNOWN: Result = {
    "correct": None,
    "modelled_us": None,
    "measured_us": None,
    "bottleneck": "",
    "max_error": None,
    "errors": 0,
    "findings": "",
    "mismatch": "",
    "ran_on": "",
    "error": "",
    "modelled_low_us": None,
    "modelled_high_us": None,
}
COLUMNS = (*NOTHING_KNOWN, "ties_best")  # the last depends on the other points
# In a stored result, and no columns: of its arguments and reference, and of the kernel's steps.
DIGESTS = _OF_DATA, _OF_TRACE = "data digest", "trace digest"


def points_of(grid: Mapping[str, Iterable[Any]]) -> list[Point]:
    if not isinstance(grid, Mapping) or not grid or not all(isinstance(n, str) for n in grid):
        raise TypeError(f"grid must map names to values, as {{'tile': [128, 512]}}, not {grid!r}")
    axes = []
    for name, values in grid.items():
        if isinstance(values, str | bytes) or not isinstance(values, Iterable):
            raise TypeError(f"grid[{name!r}] must be a list of values, such as [{values!r}]")
        listed = itertools.islice(values, MAX_POINTS + 1)
        axes.append([v.item() if isinstance(v, np.generic) else v for v in listed])
        if not axes[-1]:
            raise ValueError(f"grid[{name!r}] has no values")
        if math.prod(map(len, axes)) > MAX_POINTS:
            raise ValueError(f"the grid has more than the limit of {MAX_POINTS:,} points")
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*axes)]


def failure(error: BaseException) -> Result:
    result = {**NOTHING_KNOWN, "correct": False, "error": f"{type(error).__name__}: {error}"}
    if isinstance(error, KernelError):
        result |= _findings(error.findings)
    return result


def _findings(found: Iterable[Finding]) -> Result:
    findings = [finding for finding in found if not finding.accepted]
    return {
        "errors": sum(finding.severity == ERROR for finding in findings),
        "findings": ", ".join(dict.fromkeys(finding.code for finding in findings)),
    }


@dataclass
class Study:
    kernels: dict[str, Any]  # with several, a point's "kernel" is the name of one
    inputs: Any
    reference: Any
    measure: Callable[..., Mapping[str, Any]] | None
    rtol: Tolerance
    atol: Tolerance
    fixed: dict[str, Any]
    is_stored: bool  # then each result holds its digests

    def __post_init__(self) -> None:
        check_tolerances(rtol=self.rtol, atol=self.atol)
        if self.measure is not None and not callable(self.measure):
            raise TypeError(f"measure must be a function of a run, not {self.measure!r}")
        # Settled here, so that a worker's own environment cannot change what is swept.
        asked = {name: self.fixed[name] for name in LAUNCH_OPTIONS if name in self.fixed}
        settings = {name: settings_for(kernel, **asked) for name, kernel in self.kernels.items()}
        self._defaults = {n: {"target": s.target.name, "lnc": s.lnc} for n, s in settings.items()}
        self._environment = [(s.runner, s.nki_version) for s in settings.values()], compiler_flags()
        self._variables = sorted(v for v in os.environ.items() if v[0].startswith(_SDKS_OWN))
        if report := variable(CALIBRATION_VARIABLE):
            self._variables.append((CALIBRATION_VARIABLE, users_path(report).read_text("utf-8")))
        self.name = ", ".join(self.kernels)

    def check_names(self, swept: list[str]) -> None:
        known = [*LAUNCH_OPTIONS, *names_of(self.inputs), *names_of(self.reference)]
        known += [name for kernel in self.kernels.values() for name in names_of(unwrap(kernel))]
        known += names_of(self.measure, 1)
        for name in [*swept, *self.fixed]:
            if name not in known:
                raise ValueError(
                    f"{name!r} is no parameter of {self.name}, inputs, reference or measure, nor "
                    f"one of {', '.join(LAUNCH_OPTIONS)}{suggest(name, known)}"
                )
        for name in swept:
            if name in self.fixed:
                raise ValueError(f"{name!r} is both in the grid and fixed")
            if name in COLUMNS or (name == "kernel" and len(self.kernels) > 1):
                raise ValueError(f"{name!r} is a column of the results: rename that parameter")

    def problem_names(self, point: Point) -> list[str]:
        """The names that set what is computed and on which chip, as opposed to how."""
        names = ["target", *names_of(self.inputs)]
        for kernel in filter(is_operation, self.kernels.values()):  # whose ways all have defaults
            parameters = inspect.signature(kernel).parameters.values()
            names += [p.name for p in parameters if p.default is p.empty]
        return [name for name, value in point.items() if name in names or is_operand(value)]

    def data_key(self, point: Point) -> tuple[int, ...]:
        """Equal for points that have the same inputs and the same reference."""
        names = *names_of(self.inputs), *names_of(self.reference)
        return tuple(
            id(v) for n, v in self._chosen(point)[1].items() if n in names or is_operand(v)
        )

    def evaluate(
        self, point: Point, stored: Result | None, last: dict[Any, Any], call: Callable[..., Result]
    ) -> Result:
        """The point's result or its failure. It is empty if the `stored` one still holds.

        `last` keeps the data for the next point, and `call(function, *args)` runs the kernel.
        """
        try:
            kernel, values = self._chosen(point)
            if (key := self.data_key(point)) not in last:
                last.clear()
                last[key] = self._data(values)
            args, named, expected, digest = last[key]
            taken = (*LAUNCH_OPTIONS, *names_of(unwrap(kernel), len(args)))
            kwargs = {name: value for name, value in values.items() if name in taken} | named
            same = stored if stored and digest and stored.get(_OF_DATA) == digest else None
            if same and not same.get(_OF_TRACE):  # a built-in, or a run without the emulator
                return {}
            outcome = call(self._outcome, kernel, args, kwargs, expected, values, same)
            return outcome and outcome | {_OF_DATA: digest}
        except (Exception, SystemExit) as error:
            return failure(error)

    def _chosen(self, point: Point) -> tuple[Any, Point]:
        name = point["kernel"] if len(self.kernels) > 1 else self.name
        own = {n: v for n, v in point.items() if n != "kernel" or len(self.kernels) == 1}
        return self.kernels[name], {**self._defaults[name], **self.fixed, **own}

    def _data(self, values: Point) -> tuple[tuple[Any, ...], Point, Expected | None, str | None]:
        made = call_with(self.inputs, (), values) if callable(self.inputs) else self.inputs
        named, made = (made, ()) if type(made) is dict else ({}, made)
        args = tuple(made) if type(made) in (tuple, list) else (made,)
        if self.reference is not None and _has_specs(args, named, values):
            raise ValueError("a Spec has no values to compare with the reference: pass arrays")
        expected = expect(self.reference, args, named, values)
        outputs = expected and (expected.output, dict(arrays_in(expected.arguments)))
        data = {"arguments": (args, named), "expected": outputs}
        return args, named, expected, Fingerprints().of_values(data) if self.is_stored else None

    def _outcome(
        self, kernel: Any, args: Any, kwargs: Point, expected: Any, values: Point, stored: Any
    ) -> Result:
        estimate = partial(run_emulated, kernel, args, kwargs, computes=False)
        with contextlib.suppress(Exception):  # a fault is for the point's own run to report
            if stored and stored[_OF_TRACE] == _trace_digest(estimate()):
                return {}
        try:
            if _has_specs(args, kwargs):
                result, verdict = estimate(), None
            else:
                result, verdict = run_against(kernel, args, kwargs, expected, self.rtol, self.atol)
            digest = _trace_digest(result) if self.is_stored and not is_operation(kernel) else None
            return _summary(result, verdict) | self._measured(result, values) | {_OF_TRACE: digest}
        except (Exception, SystemExit) as error:  # perhaps in a process of its own
            return failure(error)

    def _measured(self, result: Run, values: Point) -> Result:
        columns = call_with(self.measure, (result,), values) if self.measure else {}
        if not isinstance(columns, Mapping):
            raise TypeError(f"measure must return a dict of columns, not {type(columns).__name__}")
        plain = {n: v.item() if isinstance(v, np.generic) else v for n, v in columns.items()}
        for name, value in plain.items():
            if not isinstance(name, str) or name in COLUMNS or name in values:
                raise ValueError(f"measure cannot name a column {name!r}: choose another name")
            if not isinstance(value, bool | int | float | str | None):
                raise TypeError(f"measure's {name!r} must be a number or a string, not {value!r}")
        return plain


def _has_specs(*arguments: Any) -> bool:
    return any(isinstance(leaf, Spec) for _, leaf in leaves(arguments))


def is_operand(value: Any) -> bool:
    return is_tensor(value) or isinstance(value, Spec)


def label(value: Any) -> Any:
    """A grid value as a table shows it: itself if it is a plain one, else its name or text."""
    is_finite = isinstance(value, float) and math.isfinite(value)
    if is_finite or isinstance(value, bool | int | str | None):
        return value
    if is_operand(value):
        return describe(value)
    return getattr(value, "__name__", None) or str(value)


def _summary(result: Run, verdict: Verdict | None) -> Result:
    summary = {**NOTHING_KNOWN, **_findings(result.findings), "ran_on": str(result.runner)}
    if (timeline := result.timeline) is not None:
        summary |= _findings(result.findings or timeline.findings)  # those of Specs too
        total, low, high = (float(ns) / 1e3 for ns in (timeline.total_ns, *timeline.range_ns))
        summary |= {"modelled_us": total, "modelled_low_us": low, "modelled_high_us": high}
        summary["bottleneck"] = str(timeline.bottleneck)
    if result.measured is not None:
        summary["measured_us"] = result.measured.device_ns / 1e3
    if verdict is not None:
        summary |= {"correct": verdict.correct, "max_error": verdict.max_error}
        summary["mismatch"] = "" if verdict.correct else verdict.message
    return summary
