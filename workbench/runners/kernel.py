"""`nki.jit` and `nki.simulate`, as the emulator provides them."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any

from workbench.arguments import integer
from workbench.emulator.machine import inside_kernel
from workbench.runners.emulate import emulate
from workbench.runners.settings import settle


class Kernel:
    """A function decorated with `nki.jit`. `kernel[2]` launches it on two cores."""

    def __init__(self, func: Callable[..., Any], lnc: int | None = None) -> None:
        functools.update_wrapper(self, func)
        self.func = func
        self.lnc = lnc

    def __getitem__(self, lnc: int) -> Kernel:
        return Kernel(self.func, integer("the degree in brackets", lnc, 1, 2))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if inside_kernel():
            return self.func(*args, **kwargs)
        run = emulate(self.func, args, kwargs, settle("emulator", lnc=self.lnc))
        for finding in run.findings:
            warnings.warn_explicit(repr(finding), UserWarning, finding.file, finding.line)
        return run.output


def jit(fn: Callable[..., Any] | None = None, **kwargs: Any) -> Any:
    return jit if fn is None else Kernel(fn)


def simulate(kernel: Callable[..., Any]) -> Callable[..., Any]:
    return kernel if isinstance(kernel, Kernel) else Kernel(kernel)
