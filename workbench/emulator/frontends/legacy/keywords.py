"""The keywords that a legacy function takes beyond its parameters, as AWS's signatures all do."""

from __future__ import annotations

import functools
import inspect
from typing import Any

from workbench.core.arguments import suggest
from workbench.core.rules import Rule
from workbench.emulator.machine.cores import report

# Public kernels pass these to steer the compiler. They change no value.
HINTS = {
    "asynchronous",
    "dge_mode",
    "directives",
    "engine",
    "lazy_initialization",
    "name",
    "parallel_reduce",
    "precise_schedule",
}

IGNORED_KEYWORD = Rule(
    "legacy-ignored-keyword",
    "unverified-semantics",
    "A function of neuronxcc.nki is given a keyword that is neither a parameter nor a known hint",
    inherent="The emulator ignores it, and AWS does not say what its compiler does",
    runs=True,
)


def with_keywords_checked(value: Any) -> Any:
    """A function that takes `**hints` then reports any other keyword. All else stays as it is."""
    parameters = inspect.signature(value).parameters if inspect.isfunction(value) else ()
    if "hints" not in parameters:
        return value
    own = [name for name in parameters if name != "hints"]
    known = HINTS.union(own)

    @functools.wraps(value)
    def call(*args: Any, **kwargs: Any) -> Any:
        for keyword in () if known.issuperset(kwargs) else sorted(kwargs.keys() - known):
            problem = f"{value.__name__} has no parameter {keyword!r}, so the emulator ignores it"
            cure = "Assign the result instead, as in dst[...] = op(...)" * (keyword == "dst")
            report(IGNORED_KEYWORD, problem + suggest(keyword, own), cure)
        return value(*args, **kwargs)

    return call
