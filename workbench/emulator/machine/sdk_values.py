"""What the installed SDK's `nki` has and the emulator lacks, so that a kernel can still name it."""

import operator
from collections.abc import Callable
from enum import Enum, EnumType
from typing import Any, NoReturn

from workbench.core.platform.environment import EXEC_VARIABLE, variable
from workbench.core.platform.installed_sdk import find_sdk
from workbench.core.process.frames import warn_the_caller
from workbench.emulator.machine.cores import inside_kernel, stop


class SdkValue:
    """Stands for `function(*args, **kwargs)`, which only the SDK's process can evaluate.

    What the host derives from it is another such value. A kernel on the emulator stops at its use.
    """

    def __init__(
        self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> None:
        self.sdk_name, self.sdk_call = name, (function, args, kwargs)

    def __repr__(self) -> str:
        return f"<{self.sdk_name}, which is the installed SDK's and is not emulated>"

    def refuse_use(self) -> NoReturn:
        problem = f"{self.sdk_name} is the installed SDK's, and is not emulated"
        if inside_kernel():
            stop("not-emulated", problem, "The runners 'simulator' and 'hardware' have it")
        raise TypeError(f"{problem}, so it has a value only within a kernel on the SDK")

    def _then(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if inside_kernel():
            self.refuse_use()
        return SdkValue(self.sdk_name, function, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._then(getattr, self, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        result = self._then(self, *args, **kwargs)
        warn_the_caller(f"{self!r} is called only on the SDK, if a kernel there uses the result")
        return result

    def __bool__(self) -> bool:
        return not inside_kernel() or self.refuse_use()

    def __mro_entries__(self, bases: Any) -> tuple[()]:
        return ()  # a class travels as its source, which names its bases again

    __index__ = __float__ = __iter__ = __array__ = lambda self, *_, **__: self.refuse_use()


for _name in ("add", "sub", "mul", "floordiv", "truediv", "mod", "getitem"):
    _op = getattr(operator, _name)
    setattr(SdkValue, f"__{_name}__", lambda self, other, op=_op: self._then(op, self, other))
    setattr(SdkValue, f"__r{_name}__", lambda self, other, op=_op: self._then(op, other, self))


def sdk_member(owner: Any, owners_name: str, name: str, problem: str = "") -> SdkValue:
    """For a name that `owner` lacks. A kernel that asks for it may have another way, so is told."""
    path = f"{owners_name}.{name}"
    may_ask = not (name.startswith("_") or inside_kernel() or variable(EXEC_VARIABLE))
    if may_ask and (sdk := find_sdk()) and ".".join(path.split(".")[-2:]) in sdk.names:
        return SdkValue(path, getattr, owner, name)
    raise AttributeError(problem or f"{owners_name} has no attribute {name!r}")


class _OpenEnumType(EnumType):
    def __getattr__(cls, name: str) -> Any:
        return sdk_member(cls, cls.__name__, name)


class NkiEnum(Enum, metaclass=_OpenEnumType):
    """An enumeration of NKI's, to which a release may add members."""
