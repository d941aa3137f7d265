"""`nki.jit` and the other launchers, as the emulator provides them."""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from workbench.core.arguments import integer
from workbench.core.findings import Finding, grouped
from workbench.core.platform.capabilities import STANDALONE_LAUNCHERS
from workbench.core.process.frames import brief_interrupts
from workbench.core.process.user_code import kernel_name
from workbench.core.values.arrays import PerRank, is_array
from workbench.core.values.nested import map_leaves
from workbench.emulator.frontends.nki.compiler import check_nested, configurations
from workbench.emulator.frontends.nki.front_end import Edges, with_edges
from workbench.emulator.frontends.table import version_of
from workbench.emulator.machine.cores import inside_kernel, require
from workbench.runners.emulate import emulate, emulator_settings

LAUNCHERS = [
    "MultiRankExecutionError",
    "execute",
    "jit",
    "multi_rank_execute",
    "multi_rank_simulate",
    "simulate",
]

# Options that `nki.jit` once took, and what replaces each. The rest are left to the SDK.
_REFUSED_OPTIONS = {
    "platform_target": "set NEURON_PLATFORM_TARGET_OVERRIDE, or pass target to wb.run",
    "lnc": "launch with kernel[2](...), or set NEURON_LOGICAL_NC_CONFIG",
}


class FindingWarning(UserWarning):
    """A finding from a kernel that was called directly or through `nki.simulate`."""

    finding: Finding


class MultiRankExecutionError(Exception):
    """AWS's class for ranks that fail on devices. The emulator raises a rank's own error."""

    def __init__(self, rank_failures: dict[int, Exception]) -> None:
        super().__init__(rank_failures)
        self.rank_failures = rank_failures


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


def execute(kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """AWS's runs the kernel on a device. This one runs it on the emulator."""
    return _launcher("nki.execute", kernel)(*args, **kwargs)


def _launcher(name: str, kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Like `simulate`, for a launcher that earlier versions lack."""
    plain: Any = simulate(kernel)

    @functools.wraps(plain.func)
    def launched(*args: Any, **kwargs: Any) -> Any:
        require(STANDALONE_LAUNCHERS, name, "a call of the kernel, or nki.simulate")
        return plain.func(*args, **kwargs)

    return Kernel(launched, plain.lnc, **plain.options)


def multi_rank_simulate(
    kernel: Callable[..., Any],
    *,
    world_size: int,
    per_rank_inputs: Mapping[int, Any] | Sequence[Any],
) -> list[Any]:
    """Each rank's result, from an `(args, kwargs)` for each. Only arrays' values may differ."""
    ranks = range(integer("world_size", world_size, 1))
    keys = per_rank_inputs if isinstance(per_rank_inputs, Mapping) else range(len(per_rank_inputs))
    if set(keys) != set(ranks):
        raise ValueError(f"per_rank_inputs needs one (args, kwargs) for each of {world_size} ranks")
    signature = inspect.signature(kernel)
    calls = [signature.bind(*per_rank_inputs[r][0], **per_rank_inputs[r][1]) for r in ranks]
    for rank, call in enumerate(calls):
        if _specialization(call) != _specialization(calls[0]):
            problem = "in their parameters, in arrays' shapes and dtypes, and in all other values"
            raise ValueError(f"ranks 0 and {rank} must agree {problem}")
    launch = _launcher("a launcher for several ranks", kernel)
    args = map(PerRank, zip(*(call.args for call in calls), strict=True))
    kwargs = {name: PerRank([call.kwargs[name] for call in calls]) for name in calls[0].kwargs}
    return list(launch(*args, **kwargs)) if calls[0].arguments else [launch() for _ in ranks]


def _specialization(call: inspect.BoundArguments) -> Any:
    return map_leaves(lambda x, _: (x.shape, x.dtype) if is_array(x) else x, call.arguments)


def multi_rank_execute(
    kernel: Callable[..., Any], *, world_size: int, per_rank_inputs: Any
) -> list[Any]:
    """AWS's runs the ranks on devices. This one is `multi_rank_simulate`."""
    return multi_rank_simulate(kernel, world_size=world_size, per_rank_inputs=per_rank_inputs)
