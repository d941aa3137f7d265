"""Says plainly what is wrong with the arguments of an NKI call."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, TypeVar, cast

from workbench.core.arguments import suggest
from workbench.core.rules import Rule
from workbench.emulator.frontends.nki.removed_names import KEYWORDS
from workbench.emulator.machine.cores.running import current_core, inside_kernel, report, stop
from workbench.emulator.rules.operands import NO_RESULT

F = TypeVar("F", bound=Callable[..., Any])

REMOVED_FORM = Rule(
    "removed-form",
    "wont-compile",
    "The kernel uses a form that NKI 0.3 removed, such as mask= or a buffer's name as a string",
)


def _misfit(signature: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        return str(error)
    return ""


def mend_arguments(
    name: str, signature: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any] | None:
    """After a call's TypeError: the keywords to try again with, or None if the arguments fit.

    A removed keyword that would change nothing is reported and dropped. Any other misfit raises.
    """
    if not (problem := _misfit(signature, args, kwargs)):
        return None
    for keyword in (keyword for keyword in kwargs if keyword not in signature.parameters):
        if keyword in KEYWORDS:
            message = f"{name} no longer takes {keyword}=. {KEYWORDS[keyword]}"
            rest = {key: value for key, value in kwargs.items() if key != keyword}
            dst = rest.get("dst", args[0] if args and name.startswith("nisa.") else None)
            repeats_dst = keyword == "dtype" and getattr(dst, "dtype", None) == kwargs[keyword]
            if not (repeats_dst or kwargs[keyword] is None) or _misfit(signature, args, rest):
                stop(REMOVED_FORM, message)
            report(REMOVED_FORM, message)
            return rest
        problem = f"unknown keyword {keyword!r}{suggest(keyword, signature.parameters)}"
    lacks_dst = "missing" in problem and "dst" in signature.parameters and "dst" not in kwargs
    if lacks_dst and name.startswith("nisa."):
        problem += f". {NO_RESULT}"
    raise TypeError(f"{name}({', '.join(signature.parameters)}): {problem}") from None


def public(function: F) -> F:
    """Mark a function of `nki.language`, so that a wrong call of it is explained."""

    name = f"nl.{function.__name__}"

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        core = current_core() if inside_kernel() else SimpleNamespace(calling="")
        outer, core.calling = core.calling, core.calling or name
        try:
            return function(*args, **kwargs)
        except TypeError:
            if (mended := mend_arguments(name, inspect.signature(function), args, kwargs)) is None:
                raise
            return function(*args, **mended)
        finally:
            core.calling = outer

    return cast(F, call)


def as_written(op: str) -> str:
    """An instruction's name for a message, with the `nl` function that the user's line calls."""
    calling = current_core().calling
    return f"{calling}, as {op}" if calling else op
