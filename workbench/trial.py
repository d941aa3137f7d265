"""Runs a kernel beside its reference."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from workbench.runners.dispatch import run
from workbench.runners.outputs import copy_arrays
from workbench.runners.run import Run
from workbench.verdict import Verdict, check_tolerances, judge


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


def try_kernel(
    kernel: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    reference: Any,
    rtol: float | None,
    atol: float | None,
    context: Mapping[str, Any] | None = None,
) -> tuple[Run, Verdict | None]:
    """`reference` is the expected output, or a function that may name `kwargs` and `context`.

    Each gets copies of the arguments, as either may write to them.
    """
    check_tolerances(rtol=rtol, atol=atol)
    own_args, own_kwargs = copy_arrays((tuple(args), dict(kwargs)))
    result = run(kernel, *own_args, **own_kwargs)
    if reference is None:
        return result, None
    if callable(reference):
        reference = call_with(reference, *copy_arrays((tuple(args), {**(context or {}), **kwargs})))
    return result, judge(result, reference, rtol, atol)
