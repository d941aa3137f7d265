"""The backward pass of a reduction, on arrays of any library. Kernels do its gathers and sums."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from workbench.core.platform.targets import PARTITIONS
from workbench.operations.frameworks import beside, cast, library_of, padded
from workbench.operations.segment_sum.arrays import bins_of
from workbench.operations.segment_sum.request import Request, widened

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
