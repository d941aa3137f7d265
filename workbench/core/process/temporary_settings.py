"""Process-wide settings that last for one call, even if Ctrl-C ends it."""

import functools
import gc
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

# Young objects are still collected, so cycles that hold a kernel's tiles do not pile up.
_YOUNG_ONLY = (2000, 2**30, 2**30)


def call_between(
    change: Callable[[], object], work: Callable[[], R], undo: Callable[[], object]
) -> R:
    """`undo` must bear being called twice, and after only a part of `change`.

    A context manager would not do: an interrupt can land as its `__exit__` begins.
    """
    try:
        change()
        return work()
    finally:
        try:
            undo()
        except BaseException:
            undo()
            raise


def old_objects_unscanned(function: Callable[P, R]) -> Callable[P, R]:
    """Keeps Python's cycle collector from scanning a growing trace again and again."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        before = gc.get_threshold()
        # Only the outermost use restores, also when threads overlap. Zero means that it is off.
        if before[0] == 0 or before[1] == _YOUNG_ONLY[1]:
            return function(*args, **kwargs)
        return call_between(
            lambda: gc.set_threshold(*_YOUNG_ONLY),
            lambda: function(*args, **kwargs),
            lambda: gc.set_threshold(*before),
        )

    return call
