"""Says plainly what is wrong with the arguments of an NKI call."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from types import FrameType
from typing import Any, TypeVar, cast

from workbench.arguments import suggest
from workbench.emulator.legacy import KEYWORDS
from workbench.emulator.machine import OWN_FOLDER, fail

F = TypeVar("F", bound=Callable[..., Any])


def explain_arguments(
    name: str, signature: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> None:
    """Raise a clear error if the arguments do not fit the signature. Otherwise do nothing."""
    try:
        signature.bind(*args, **kwargs)
        return
    except TypeError as error:
        problem = str(error)
    for keyword in kwargs:
        if keyword not in signature.parameters:
            if keyword in KEYWORDS:
                fail("wont-compile", f"{name} no longer takes {keyword}=. {KEYWORDS[keyword]}")
            problem = f"unknown keyword {keyword!r}{suggest(keyword, signature.parameters)}"
    if "'dst'" in problem and name.startswith("nisa."):
        problem += ". Instructions return no tile: allocate one with nl.ndarray and pass it as dst"
    raise TypeError(f"{name}({', '.join(signature.parameters)}): {problem}") from None


def public(function: F) -> F:
    """Mark a function of `nki.language`, so that a wrong call of it is explained."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except TypeError:
            explain_arguments(f"nl.{function.__name__}", inspect.signature(function), args, kwargs)
            raise

    return cast(F, call)


def as_written(op: str) -> str:
    """An instruction's name for a message, with the `nl` function that the user's line calls."""
    written = op
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename.startswith(OWN_FOLDER):
        if frame.f_code.co_qualname == "public.<locals>.call":
            written = f"nl.{frame.f_locals['function'].__name__}, as {op}"
        frame = frame.f_back
    return written
