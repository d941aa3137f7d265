"""The plain objects that a kernel may use, and the enumerations of the NKI API."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from workbench.emulator.machine.sdk_values import NkiEnum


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


class MemoryRegion(NkiEnum):
    sbuf = "sbuf"
    psum = "psum"
    private_hbm = "private_hbm"
    shared_hbm = "shared_hbm"

    def __eq__(self, other: object) -> bool:
        if self is INPUT_HBM or other is INPUT_HBM:
            return all(isinstance(x, MemoryRegion) and "hbm" in x._value_ for x in (self, other))
        return self is other

    __hash__ = NkiEnum.__hash__


# Where an argument lives at LNC 1. AWS's guides say hbm in one place and shared_hbm in another, and
# kernels assert either, so this is shared HBM that compares equal to both.
INPUT_HBM = object.__new__(MemoryRegion)
INPUT_HBM.__dict__.update(MemoryRegion.shared_hbm.__dict__)


class engine(NkiEnum):
    unknown = 0
    tensor = 1
    scalar = 2
    gpsimd = 3
    dma = 4
    vector = 5
    sync = 6


class reduce_cmd(NkiEnum):
    idle = 0
    reset = 1
    reduce = 2
    reset_reduce = 3
    load_reduce = 4


class dge_mode(NkiEnum):
    unknown = 0
    swdge = 1
    hwdge = 2
    none = 3


class oob_mode(NkiEnum):
    error = 0
    skip = 1


class matmul_perf_mode(NkiEnum):
    none = "none"
    double_row = "double_row"


class nc_version(int, NkiEnum):
    gen2 = 2
    gen3 = 3
    gen4 = 4


class dma_engine(NkiEnum):
    dma = 1
    gpsimd_dma = 2
