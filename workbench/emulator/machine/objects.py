"""The plain objects that a kernel may use."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


class NKIObject:
    """The base of every class whose instances a kernel may use.

    As in NKI's compiler, a subclass is a data class with or without the decorator: a field that is
    not given is None, and any class attribute can be set by keyword.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kinds = reversed(type(self).__mro__)
        names = list({name: None for kind in kinds for name in inspect.get_annotations(kind)})
        if len(args) > len(names):
            raise TypeError(f"{type(self).__name__} has {len(names)} fields, not {len(args)}")
        vars(self).update({name: getattr(self, name, None) for name in names})
        vars(self).update(zip(names, args, strict=False), **kwargs)
        if hasattr(self, "__post_init__"):
            self.__post_init__()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # The emulator's own classes are made too often to pay for this.
        if not cls.__module__.startswith("workbench.emulator.") and cls.__new__ is object.__new__:
            cls.__new__ = staticmethod(_new_object)  # type: ignore[method-assign]


def _new_object(cls: Any, *args: Any, **kwargs: Any) -> Any:
    """`@dataclass` writes `__init__` after the class is made, so it is relaxed at first use."""
    code = getattr(cls.__init__, "__code__", None)
    if hasattr(cls, "__dataclass_fields__") and code is not None and code.co_filename == "<string>":
        cls.__init__ = _relaxed(cls.__init__)
    return object.__new__(cls)


def _relaxed(init: Callable[..., None]) -> Callable[..., None]:
    parameters = list(inspect.signature(init).parameters.values())[1:]
    names = [parameter.name for parameter in parameters]
    required = [parameter.name for parameter in parameters if parameter.default is parameter.empty]

    @functools.wraps(init)
    def relaxed(self: Any, *args: Any, **kwargs: Any) -> None:
        for name in [name for name in kwargs if name not in names and hasattr(self, name)]:
            vars(self)[name] = kwargs.pop(name)
        missing = {name: None for name in required if name not in names[: len(args)]}
        init(self, *args, **(missing | kwargs))

    return relaxed


@dataclass(frozen=True)
class DynamicSlice(NKIObject):
    """`size` elements from `start`, which may be known only at run time."""

    start: Any
    size: int
