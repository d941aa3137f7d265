"""From a request's arrays to a kernel's arguments, and from its output to the result.

All of it is done by the arrays' own library, and reads no values on the host.
"""

import math
from typing import Any

import numpy as np

from workbench.core.platform.targets import PARTITIONS
from workbench.kernels.segment_sum.graphs import presorted_kernel
from workbench.kernels.segment_sum.rows import sorted_kernel
from workbench.kernels.segment_sum.strategies import piecewise_kernel
from workbench.operations.frameworks import beside, cast, library_of, padded
from workbench.operations.segment_sum.configs import Presorted
from workbench.operations.segment_sum.plan import Plan, ceil_div
from workbench.operations.segment_sum.request import Request, is_ignored, widened

INDEX_TYPES = {1: "uint8", 2: "int16", 4: "int32"}  # those that every framework computes with


def operands(request: Request, plan: Plan) -> tuple[Any, Any, Any]:
    """One rank's indices, values and `take`, padded to the plan's tile grid."""
    values, take = _values(request, plan), request.take
    if take is not None:  # wrong places spoil the result, but must not stop the device
        take = library_of(take).clip(widened(take), 0, plan.sources - 1)
    if isinstance(plan.config, Presorted):
        steps, places = _steps(request, plan, plan.config)
        length = max(request.points, plan.config.block_size)
        return steps, values, None if take is None else padded(take[0], 0, length, 0)[places]
    indices = padded(bins_of(request, plan.problem.index_bytes), 1, plan.points, request.bins)
    return indices.reshape(-1), values, None if take is None else padded(take, 1, plan.points, 0)[0]


def kernel_call(plan: Plan, operands: Any) -> tuple[Any, tuple[Any, ...]]:
    """The kernel, and all of its arguments."""
    if plan.writes_rows:
        kernel = presorted_kernel if isinstance(plan.config, Presorted) else sorted_kernel
        return kernel, (*operands, *plan.options)
    problem = plan.problem
    shape = problem.groups, problem.rows, problem.planes, plan.bins
    split = plan.parts, problem.shards, plan.halves
    layout = shape, split, problem.op, problem.encoding, problem.accumulator, plan.by_point
    return piecewise_kernel, (*operands, layout, plan.options)


def bins_of(request: Request, width: int = 4) -> Any:
    """Each point's bin in the result, in `width` bytes. A dropped point's is `request.bins`."""
    indices, library = request.indices, library_of(request.indices)
    # An array, since a framework would compile again for each new number.
    start, stop = beside(indices, np.array([[request.start], [request.stop]], np.int32))
    bins = widened(indices) - start
    dropped = (bins < 0) | (bins >= stop - start)
    if request.ignore_index is not None:
        dropped = dropped | is_ignored(indices, request.ignore_index)
    return cast(library.where(dropped, request.bins, bins), getattr(library, INDEX_TYPES[width]))


def _values(request: Request, plan: Plan) -> Any:
    if (values := request.values) is None:
        return None
    if plan.by_point:
        return padded(padded(values[0].T, 1, request.rows, 1), 0, plan.sources, 0)
    by_row = padded(padded(values, 1, request.rows, 1), 2, plan.sources, 0)
    return library_of(values).moveaxis(by_row, 0, 1).reshape(request.rows, -1)


def _steps(request: Request, plan: Plan, config: Presorted) -> tuple[Any, Any]:
    """The steps of `presorted_kernel`, and their points. No shape depends on the indices."""
    library, size, block = library_of(request.indices), request.bins, config.block_size
    windows, length = ceil_div(size, config.window), max(request.points, block)

    def numbers(values: Any) -> Any:
        return beside(request.indices, np.asarray(values, np.int32))

    edges = numbers(
        np.minimum(np.arange(windows + 1) * config.window + request.start, request.stop)
    )
    bounds = library.searchsorted(widened(request.indices[0]), edges)
    needed = library.clip((bounds[1:] - bounds[:-1] + block - 1) // block, 1, None)
    ends, order = library.cumsum(needed, 0), np.arange(plan.points // block).reshape(-1, plan.parts)
    order[1:] = order[1:, ::-1]
    step = numbers(order)
    window = library.clip(library.searchsorted(ends, step, side="right"), None, windows - 1)
    # After a core's last step comes the other's last. Core 0 writes the window where they meet.
    following = library.concatenate([window[:, 1:], library.flip(window[:, -1:], (0,))], 1)
    goes_on = window == following
    written = library.where(goes_on & (step != plan.parts - 1), windows, window)
    first = (bounds[window] + (step - (ends - needed)[window]) * block).reshape(1, -1, 1)
    start = library.clip(first, None, length - block)
    places = start + numbers(np.arange(block).reshape(PARTITIONS, 1, -1))
    bins = padded(bins_of(request)[0], 0, length, size)[places]
    fields = [
        library.where(places >= first, bins - window.reshape(1, -1, 1) * config.window, -1),
        written.reshape(1, -1, 1),
        goes_on.reshape(1, -1, 1),
        start,
    ]
    spread = [library.broadcast_to(x, (PARTITIONS, *x.shape[1:])) for x in fields]
    return library.concatenate([cast(x, library.int32) for x in spread], 2), places


def planes_of(output: Any, plan: Plan) -> Any:
    """(halves, groups, rows, planes, bins), from one rank's output."""
    problem = plan.problem
    if plan.writes_rows:
        by_bin = output.reshape(1, 1, plan.bins, problem.planes, problem.rows)
        planes = library_of(output).swapaxes(by_bin, 2, 4)
    else:
        planes = output.reshape(-1, problem.groups, problem.rows, problem.planes, plan.bins)
    return planes[..., : problem.bins]


def float_totals(planes: Any) -> Any:
    """(groups, rows, bins), with the infinities that were set apart."""
    library, totals = library_of(planes), planes[0, :, :, 0]
    if planes.shape[3] == 1:
        return totals
    rising, falling = planes[0, :, :, 1] > 0, planes[0, :, :, 2] > 0
    totals = library.where(rising, math.inf, library.where(falling, -math.inf, totals))
    return library.where(rising & falling, math.nan, totals)


def finish(totals: Any, request: Request) -> Any:
    """From float totals of up to `length` bins to the result. `initial` is a term of each."""
    library, initial = library_of(totals), request.initial
    totals = padded(totals, 2, request.length, request.identity)
    if request.op == "mean":
        totals, counts = totals[:, :-1], totals[:, -1:]
    with np.errstate(over="ignore", invalid="ignore"):
        if initial is not None:
            combine = {"sum": library.add, "max": library.maximum, "min": library.minimum}
            totals = combine[request.kernel_op](totals, cast(initial, totals.dtype))
        if request.op == "mean":
            totals = totals / library.clip(counts + int(initial is not None), 1, None)
    return totals
