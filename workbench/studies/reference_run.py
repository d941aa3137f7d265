"""Runs a kernel beside its reference."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from workbench.core.values.comparing import check_tolerances, first_difference
from workbench.core.values.nested import arrays_in, copy_arrays, map_leaves
from workbench.runners.dispatch import run, unwrap
from workbench.runners.run import Run
from workbench.studies.correctness import Verdict, judge, judge_in_place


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
