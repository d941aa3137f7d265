"""The selective scan of AWS's Mamba tutorial, for one batch.

`delta` and `u` are (channels, length), `a` is (channels, states), `b` and `c` are (states, length).
For each state, h[t] = exp(delta[t] a) h[t - 1] + delta[t] u[t] b[t]; the result sums c[t] h[t].

It is written as the tutorial's profiles show it after the legacy compiler: Tensor broadcasts into
PSUM, and `delta * u` is hoisted out of the loop over states. That reading was chosen because it
fits the published times.
"""

from __future__ import annotations

from typing import Any

from tests.studies.validation.kernels.additions import load

import nki.isa as nisa
import nki.language as nl

CHANNELS = 128  # in a tile
BANK = 512  # float32 elements in a PSUM bank


def mamba_scan(delta: Any, u: Any, a: Any, b: Any, c: Any, reloads: bool, width: int) -> Any:
    """The tutorial's v1 `reloads` its inputs for every state; v3 has a `width` of 512."""
    result = nl.ndarray(delta.shape, delta.dtype, buffer=nl.shared_hbm)
    ones = nl.ndarray((1, CHANNELS), nl.float32)
    nisa.memset(ones, 1.0)
    for top in range(0, delta.shape[0], CHANNELS):
        rows = slice(top, top + CHANNELS)
        total = nl.ndarray((CHANNELS, delta.shape[1]), delta.dtype)
        nisa.memset(total, 0.0)
        for state in range(a.shape[1]):
            if reloads or state == 0:
                steps, inputs = load(delta[rows, :]), load(u[rows, :])
                # The tutorial's source repeats this product for every state. Its profile of v2 has
                # four Vector instructions a state, not five, so its compiler hoisted it like this.
                scaled = _times(steps, inputs)
            one = slice(state, state + 1)
            rate, carried = load(a[rows, one]), 0.0
            for start in range(0, delta.shape[1], width):
                span = slice(start, start + width)
                decay = nl.ndarray((CHANNELS, width), delta.dtype)
                nisa.activation(decay, nl.exp, steps[:, span], scale=rate)
                drive = _times(scaled[:, span], _spread(b[one, span], ones))
                hidden = nl.ndarray(decay.shape, delta.dtype)
                nisa.tensor_tensor_scan(hidden, decay, drive, carried, nl.multiply, nl.add)
                carried = hidden[:, width - 1 :]
                part = total[:, span]
                nisa.tensor_tensor(part, part, _times(hidden, _spread(c[one, span], ones)), nl.add)
        nisa.dma_copy(result[rows, :], total)
    return result


def _times(x: Any, y: Any) -> Any:
    product = nl.ndarray(x.shape, x.dtype)
    nisa.tensor_tensor(product, x, y, nl.multiply)
    return product


def _spread(source: Any, ones: Any) -> Any:
    """One row in every partition, as the tutorial's profiles show it done.

    Tensor multiplies it by ones. If it is wider than a PSUM bank, Scalar collects it in SBUF.
    """
    row, width = load(source), source.shape[1]
    collected = nl.ndarray((CHANNELS, width), nl.float32) if width > BANK else None
    for start in range(0, width, BANK):
        spread = nl.ndarray((CHANNELS, BANK), nl.float32, buffer=nl.psum)
        nisa.nc_matmul(spread, ones, row[:, start : start + BANK], is_stationary_onezero=True)
        if collected is not None:
            nisa.activation(collected[:, start : start + BANK], nl.copy, spread)
    return spread if collected is None else collected
