"""Launches a reduction on arrays of NumPy, PyTorch or JAX, wherever they are."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from workbench.core.arguments import integer, one_of
from workbench.core.platform.targets import PARTITIONS, Target, find_target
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
    bins_of,
    finish,
    float_totals,
    kernel_call,
    operands,
    planes_of,
)
from workbench.operations.segment_sum.configs import Auto, Method, find_method
from workbench.operations.segment_sum.planning import choose
from workbench.operations.segment_sum.request import (
    Arguments,
    Problem,
    Request,
    check_indices,
    read_request,
    widened,
)

Reduce = Callable[[Request], Any]  # to float32 (groups, rows, bins)
Gather = Callable[[Any, Any], Any]  # `gather_kernel`


def gradients(
    request: Request, result: Any, gradient: Any, reduce: Reduce, gather: Gather
) -> tuple[Any, Any]:
    """Of the values and of `initial`. Terms that tie for a maximum share it evenly, as in torch."""
    library, values, initial = library_of(gradient), request.values, request.initial
    gradient, take, bins = cast(gradient, library.float32), request.take, request.bins
    places = bins_of(request)
    summing = replace(request, op="sum", take=None, initial=None, accumulator="float32")

    def spread(by_bin: Any) -> Any:
        return _gathered(padded(by_bin[..., :bins], 2, bins + 1, 0), places, gather)

    share = own_share = gradient
    if request.op == "mean":
        counts = cast(reduce(replace(summing, values=None)), library.float32)
        share = own_share = gradient / library.clip(counts + int(initial is not None), 1, None)
    if request.kernel_op == "sum":
        if take is None:
            return spread(share), own_share
        summing, terms = replace(summing, take=places), padded(share[..., :bins], 2, bins + 1, 0)
    else:
        terms = cast(values, library.float32)
        terms = terms if take is None else _gathered(terms, widened(take), gather)
        wins = cast(terms == spread(result), library.float32)
        keeps = 0 if initial is None else cast(initial == result, library.float32)
        share = gradient / library.clip(reduce(replace(summing, values=wins)) + keeps, 1, None)
        terms, own_share = library.where(wins > 0, spread(share), 0.0), share * keeps
        if take is None:
            return terms, own_share
    # The same graph with its edges turned round.
    sources = values.shape[2]
    turned = replace(summing, values=terms, indices=take, size=sources, length=sources)
    return reduce(replace(turned, start=0, ignore_index=None, presorted=False)), own_share


def _gathered(table: Any, places: Any, gather: Gather) -> Any:
    """`table[g, :, places[g]]` for each group, as (groups, rows, points)."""
    library, (groups, rows, length), points = library_of(table), table.shape, places.shape[1]
    if 0 in (groups, rows, points):
        return beside(table, np.zeros((groups, rows, points), np.float32))
    starts = beside(places, np.arange(groups, dtype=np.int32)[:, None] * length)
    flat, count = (places + starts).reshape(-1), groups * points
    flat = padded(flat, 0, count + -count % (2 * PARTITIONS), 0)
    taken = gather(library.moveaxis(table, 1, 2).reshape(-1, rows), flat)
    return library.moveaxis(taken[:count].reshape(groups, points, rows), 1, 2)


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
            plan = choose(self.method, Problem(request, self.target, self.cores, self.largest))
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
