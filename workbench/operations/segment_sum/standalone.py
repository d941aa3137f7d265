"""Launches a reduction on arrays of NumPy, PyTorch or JAX, wherever they are."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from workbench.core.arguments import integer, one_of
from workbench.core.platform.targets import Target, find_target
from workbench.kernels.segment_sum.graphs import gather_kernel
from workbench.kernels.segment_sum.shared import HALF
from workbench.operations.frameworks import (
    FLOAT_BYTES,
    beside,
    cast,
    dtype_name,
    launch_for,
    library_of,
    padded,
    with_gradient,
)
from workbench.operations.segment_sum.arrays import (
    finish,
    float_totals,
    kernel_call,
    operands,
    planes_of,
)
from workbench.operations.segment_sum.configs import Auto, Method, find_method
from workbench.operations.segment_sum.gradients import gradients
from workbench.operations.segment_sum.planning import choose
from workbench.operations.segment_sum.request import (
    Arguments,
    Request,
    check_indices,
    describe_problem,
    read_request,
)


@dataclass(frozen=True)
class _Launcher:
    method: Method
    target: Target
    cores: int
    largest: float

    def reduce(self, request: Request) -> Any:
        """Counts are int32, without `initial`."""
        if request.is_empty:
            empty = np.zeros((len(request.indices), request.rows, 0), np.float32)
            planes = beside(request.indices, empty)[None, :, :, None]
        else:
            problem = describe_problem(request, self.target, self.cores, self.largest)
            plan = choose(self.method, problem)
            kernel, arguments = kernel_call(plan, operands(request, plan))
            planes = planes_of(self.launch(kernel, *arguments), plan)
        if request.values is not None:
            return finish(float_totals(planes), request)
        halves = cast(planes[:, :, :, 0], library_of(planes).int32)
        counts = halves[0] if len(halves) == 1 else halves[0] + halves[1] * int(HALF)
        return padded(counts, 2, request.length, 0)

    def launch(self, kernel: Any, *arguments: Any) -> Any:
        """The emulator answers JAX's arrays with NumPy's."""
        output = launch_for(self.target, kernel[self.cores], *arguments)
        output = output[0] if isinstance(output, tuple) else output
        return beside(arguments[0], output) if isinstance(output, np.ndarray) else output

    def differentiable(self, request: Request) -> Any:
        request = request.with_own_indices()

        def forward(values: Any, initial: Any) -> Any:
            return self.reduce(replace(request, values=values, initial=initial))

        def backward(gradient: Any, result: Any, values: Any, initial: Any) -> tuple[Any, Any]:
            # `assume_finite` says nothing of a gradient, which loss scaling lets overflow.
            careful = replace(self, method=Auto(), largest=math.inf)
            saved = replace(request, values=values, initial=initial)
            of_values, of_initial = gradients(
                saved, result, gradient, careful.reduce, partial(self.launch, gather_kernel)
            )
            return cast(of_values, values.dtype), None if initial is None else of_initial

        return with_gradient(forward, backward, request.values, request.initial)


def _reduction(op: str) -> Callable[..., Any]:
    def reduction(
        values: Any,
        indices: Any,
        size: int,
        method: str | Method = "auto",
        subset: tuple[int, int] | None = None,
        *,
        target: str,
        lnc: int = 1,
        axis: int = -1,
        ignore_index: int | None = None,
        initial: Any = None,
        take: Any = None,
        indices_are_sorted: bool = False,
        assume_finite: bool = False,
    ) -> Any:
        """Reduce each point of `values` into bin `indices[i]`, in float32, with a gradient.

        `values` are float32, bfloat16 or float16, or a number: `segment_sum(1, ...)` counts, in
        int32. `host.request.Arguments` describes the rest. On a device, wrong indices cannot be
        refused, and make the whole result NaN, or -1 for counts.

        assume_finite: a sum or a mean is faster, if no value or sum is an inf or NaN.
        """
        cores, largest = integer("lnc", lnc, 1, 2), 0 if assume_finite else math.inf
        launcher = _Launcher(find_method(method), find_target(target), cores, largest)
        if not isinstance(values, Real):
            one_of("the values' dtype", dtype_name(values), FLOAT_BYTES)
        elif op == "sum" and values == 1 and not isinstance(values, float) and initial is None:
            values = None
        else:
            weight = beside(indices, np.array([values], np.float32))
            values = library_of(indices).broadcast_to(weight, indices.shape)
        if initial is not None:
            one_of("initial's dtype", dtype_name(initial), ["float32"])
        given = Arguments(values, indices, size, subset=subset, axis=axis, initial=initial)
        given = replace(given, ignore_index=ignore_index, indices_are_sorted=indices_are_sorted)
        request = read_request(op, replace(given, take=take))
        spoilt = check_indices(request, tuple(indices.shape))
        result = launcher.reduce(request) if values is None else launcher.differentiable(request)
        if spoilt is not None:
            result = library_of(result).where(spoilt, -1 if values is None else math.nan, result)
        return request.axes.restore(result)

    reduction.__name__ = reduction.__qualname__ = f"segment_{op}"
    return reduction


segment_sum, segment_mean, segment_max, segment_min = map(_reduction, ("sum", "mean", "max", "min"))
