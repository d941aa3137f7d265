"""`jit`, `simulate_kernel`, `baremetal` and the other launchers of `neuronxcc.nki`."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from workbench.core.arguments import integer, one_of
from workbench.core.platform.capabilities import LEGACY
from workbench.core.platform.environment import default_target_with_origin
from workbench.core.process.frames import brief_interrupts
from workbench.core.process.progress import say
from workbench.core.values.arrays import Spec
from workbench.core.values.nested import leaves
from workbench.emulator.frontends.legacy.grid import cores_of, parse_grid, split_grid, with_grid
from workbench.emulator.frontends.table import version_of
from workbench.emulator.machine.cores import inside_kernel
from workbench.runners.emulate import emulate, emulator_settings
from workbench.runners.jit import Kernel, warn_of

__all__ = ["baremetal", "benchmark", "jit", "profile", "simulate_kernel", "trace"]

_MODES = ("auto", "simulation", "baremetal", "benchmark", "profile", "trace", "torchxla", "jax")
_FILE_OPTIONS = ("save_neff_name", "save_trace_name", "artifacts_dir", "working_directory")


@dataclass(frozen=True)
class ModelledLatency:
    """Stands for the latencies of a benchmark. It is the model's, so all percentiles are equal."""

    total_ns: float

    def get_latency_percentile(self, percentile: int) -> float:
        """In microseconds."""
        integer("percentile", percentile, 0, 100)
        return self.total_ns / 1000


@dataclass(frozen=True)
class BenchmarkResult:
    nc_latency: ModelledLatency


class LegacyKernel(Kernel):
    """A function under a launcher of `neuronxcc.nki`. `kernel[4, 2]` has a launch grid."""

    decorated_by = "neuronxcc.nki"

    def __init__(self, kernel: Callable[..., Any], mode: str, options: dict[str, Any]) -> None:
        if not callable(kernel):
            raise TypeError(f"a kernel must be a function, not {type(kernel).__name__}")
        function = kernel.func if isinstance(kernel, Kernel) else kernel
        super().__init__(function, cores_of(split_grid(function)[1]))
        self.mode = mode
        self.options: dict[str, Any] = {**getattr(kernel, "options", {}), **options}
        self._results: list[BenchmarkResult] = []  # shared with each `kernel[grid]`

    def __repr__(self) -> str:
        return f"<legacy NKI kernel {getattr(self, '__name__', self.func)}>"

    def __getitem__(self, key: Any) -> LegacyKernel:
        grid, kernel = parse_grid(key), copy.copy(self)
        kernel.func, kernel.lnc = with_grid(split_grid(self.func)[0], grid), cores_of(grid)
        return kernel

    @property
    def named_target(self) -> str | None:
        """The chip that the kernel itself names. One that is spread over two cores needs trn2."""
        named = self.options.get("platform_target")
        if named is None and self.lnc == 2 and default_target_with_origin()[1] == "the default":
            return "trn2"
        return named

    @property
    def benchmark_result(self) -> BenchmarkResult:
        if not self._results:
            raise AttributeError("benchmark_result comes from calling a kernel under nki.benchmark")
        return self._results[-1]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if inside_kernel():
            return self.func(*args, **kwargs)
        version = version_of(self.func, LEGACY, self.decorated_by)
        settings = emulator_settings(self.named_target, self.lnc, version)
        has_values = not any(isinstance(leaf, Spec) for _, leaf in leaves((args, kwargs)))
        with brief_interrupts():
            run = emulate(self.func, args, kwargs, replace(settings, computes=has_values))
        warn_of(run.findings if has_values or run.timeline is None else run.timeline.findings)
        # Said where AWS's launchers print their reports. A warning could be shown once, or raised.
        if self.mode == "benchmark":
            assert run.timeline is not None
            self._results[:] = [BenchmarkResult(ModelledLatency(run.timeline.total_ns))]
            microseconds = f"{run.timeline.total_ns / 1000:,.1f} us on {run.target}"
            say(f"the latency of {run.kernel} is modelled, not measured: {microseconds}")
        if self.mode == "profile" or any(map(self.options.get, _FILE_OPTIONS)):
            say(f"{run.kernel} was emulated, so no NEFF or profile is saved")
        return run.output


def _launcher(kernel: Any, mode: str, options: dict[str, Any]) -> Any:
    if kernel is None:
        return functools.partial(LegacyKernel, mode=mode, options=options)
    return LegacyKernel(kernel, mode, options)


def jit(func: Callable[..., Any] | None = None, mode: str = "auto", **kwargs: Any) -> Any:
    """Mark a function as a kernel. In any mode, calling it then runs it on the emulator."""
    return _launcher(func, one_of("mode", mode, _MODES), kwargs)


def baremetal(kernel: Callable[..., Any] | None = None, **kwargs: Any) -> Any:
    """A kernel that is called with NumPy arrays."""
    return _launcher(kernel, "baremetal", kwargs)


def benchmark(kernel: Callable[..., Any] | None = None, **kwargs: Any) -> Any:
    """A kernel that, once called, has a modelled latency in `benchmark_result.nc_latency`."""
    return _launcher(kernel, "benchmark", kwargs)


def profile(func: Callable[..., Any] | None = None, **kwargs: Any) -> Any:
    """A kernel that runs, and says that only a device could write its profile."""
    return _launcher(func, "profile", kwargs)


def trace(func: Callable[..., Any] | None = None, **kwargs: Any) -> Any:
    """A kernel that is meant to be called by another, or passed to a launcher."""
    return _launcher(func, "trace", kwargs)


def simulate_kernel(kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run a kernel on the emulator at once, and give its findings as warnings."""
    return LegacyKernel(kernel, "simulation", {})(*args, **kwargs)
