"""`nki.jit` and `nki.simulate`, as the emulator provides them."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from workbench.core.arguments import integer
from workbench.core.findings import Finding, grouped
from workbench.core.process.frames import brief_interrupts
from workbench.core.process.user_code import kernel_name
from workbench.emulator.frontends.nki.compiler import check_nested, configurations
from workbench.emulator.frontends.nki.front_end import Edges, with_edges
from workbench.emulator.frontends.table import version_of
from workbench.emulator.machine.cores import inside_kernel
from workbench.runners.emulate import emulate, emulator_settings

# Options that `nki.jit` once took, and what replaces each. The rest are left to the SDK.
_REFUSED_OPTIONS = {
    "platform_target": "set NEURON_PLATFORM_TARGET_OVERRIDE, or pass target to wb.run",
    "lnc": "launch with kernel[2](...), or set NEURON_LOGICAL_NC_CONFIG",
}


class FindingWarning(UserWarning):
    """A finding from a kernel that was called directly or through `nki.simulate`."""

    finding: Finding


class Kernel:
    """A function decorated with `nki.jit`. `kernel[2]` launches it on two cores."""

    def __init__(self, func: Callable[..., Any], lnc: int | None = None, /, **options: Any) -> None:
        functools.update_wrapper(self, func)
        self.func = func
        self.lnc = lnc
        self.options = options  # those that were given to `nki.jit`

    def __repr__(self) -> str:
        brackets = "" if self.lnc is None else f"[{self.lnc}]"
        return f"<NKI kernel {getattr(self, '__name__', self.func)}{brackets}>"

    def __getitem__(self, lnc: int | tuple[int]) -> Kernel:
        degree = lnc[0] if isinstance(lnc, tuple) and len(lnc) == 1 else lnc
        return Kernel(
            self.func, integer("the LNC degree in brackets", degree, 1, 2), **self.options
        )

    __iter__ = None

    def with_schedule(self, edges: Edges) -> Kernel:
        """With dependencies: each pair is an instruction's name, and those that it waits for."""
        return Kernel(with_edges(self.func, edges), self.lnc, **self.options)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if inside_kernel():
            check_nested(kernel_name(self.func), self.options)
            return self.func(*args, **kwargs)
        settings = emulator_settings(lnc=self.lnc, nki_version=version_of(self.func))
        with brief_interrupts():
            run = emulate(self.func, args, kwargs, replace(settings, kernel_options=self.options))
        warn_of(run.findings)
        return run.output


def warn_of(findings: Iterable[Finding]) -> None:
    for finding in grouped(findings):
        if not finding.accepted:
            warning = FindingWarning(finding.summary)
            warning.finding = finding
            warnings.warn_explicit(warning, FindingWarning, finding.file, finding.line)


def jit(
    fn: Callable[..., Any] | None = None,
    *,
    compile_config: Any = None,
    specialization_config: Any = None,
    **kwargs: Any,
) -> Any:
    """Mark a function as a kernel. Calling it then runs it on the emulator."""
    for option, advice in _REFUSED_OPTIONS.items():
        if option in kwargs:
            raise TypeError(f"nki.jit takes no {option} from NKI 0.3 on: {advice}")
    options = configurations(compile_config, specialization_config) | kwargs
    if fn is None:
        return functools.partial(jit, **options)
    kernel: Any = simulate(fn)
    return Kernel(kernel.func, kernel.lnc, **kernel.options | options) if options else kernel


def simulate(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """A callable that runs the kernel on the emulator, and gives its findings as warnings."""
    if not callable(kernel):
        raise TypeError(f"a kernel must be a function, not {type(kernel).__name__}")
    return kernel if isinstance(kernel, Kernel) else Kernel(kernel)
