"""`gemm`: a matrix product with a list of operations fused onto it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from workbench.emulator.host_values import Spec
from workbench.emulator.options import MAX_INSTRUCTIONS_VARIABLE, max_instructions
from workbench.kernels.gemm import COLUMNS, gemm_kernel
from workbench.kernels.gemm_epilogue import TILE
from workbench.matmul.blocking import choose_blocking
from workbench.matmul.epilogue import WITH_TENSOR, operands, pack, parse
from workbench.reference import gemm as reference
from workbench.reference.gemm import Entry
from workbench.runners.dispatch import operation
from workbench.runners.operation import Launch, nothing_to_launch, run_operation
from workbench.runners.run import Run
from workbench.runners.settings import SHAPES_ONLY, Settings, settle

__all__ = ["gemm"]

_DTYPES = {"float32": np.dtype(np.float32), "bfloat16": np.dtype(ml_dtypes.bfloat16)}


@operation
def gemm(
    a: Any,
    b: Any,
    epilogue: Sequence[Entry] = (),
    *,
    dtype: Any = None,
    runner: str = "auto",
    target: str | None = None,
    lnc: int | None = None,
    nki_version: str | None = None,
) -> Run:
    """`a @ b` for `a` of (M, K) and `b` of (K, N), then each entry of `epilogue` in order.

    An entry is a dict such as `{"op": "bias", "bias": v}`. The ops are bias, relu, gelu, sigmoid,
    scale (factor), clamp (lo, hi), add (other) and dequant (scale); `"scope"` may be "k_tile",
    "output_tile" or "kernel". Sums and ops are in float32. The result is rounded once, to `dtype`:
    float32 or bfloat16, by default that of the inputs.
    """
    settings = settle(runner, target, lnc, nki_version)
    a, b = _matrices(a, b)
    (m, k), n = a.shape, b.shape[1]
    result_dtype = _float_type("dtype", a.dtype if dtype is None else dtype)
    entries = parse(epilogue, m, n, k)
    tensors = [a, b, *(tensor for op in WITH_TENSOR for tensor in operands(entries, op))]
    if settings.runner is not SHAPES_ONLY and any(isinstance(t, Spec) for t in tensors):
        raise TypeError("a Spec has no data: pass arrays, or use wb.estimate(wb.gemm, ...)")
    if m * n == 0:
        return nothing_to_launch("gemm", np.empty((m, n), result_dtype), settings)

    def by_numpy() -> np.ndarray:
        with np.errstate(all="ignore"):
            return reference.gemm(a, b, entries).astype(result_dtype)

    return run_operation(
        "gemm", settings, lambda: _plan(a, b, entries, result_dtype, settings), by_numpy
    )


def _matrices(a: Any, b: Any) -> tuple[Any, Any]:
    a, b = (x if isinstance(x, Spec) else np.asarray(x) for x in (a, b))
    if len(a.shape) != 2 or len(b.shape) != 2 or a.shape[1] != b.shape[0]:
        raise ValueError(f"a and b must have shapes (M, K) and (K, N), not {a.shape} and {b.shape}")
    if _float_type("a", a.dtype) != _float_type("b", b.dtype):
        raise TypeError(f"a and b must have one dtype, not {a.dtype} and {b.dtype}")
    return a, b


def _float_type(name: str, dtype: Any) -> np.dtype[Any]:
    try:
        spelt = np.dtype(dtype).name
    except TypeError:
        spelt = str(dtype)
    if spelt not in _DTYPES:
        advice = "" if name == "dtype" else f": pass {name}.astype(np.float32)"
        raise TypeError(f"{name} must be float32 or bfloat16, not {spelt}{advice}")
    return _DTYPES[spelt]


def _plan(a: Any, b: Any, entries: list[Entry], dtype: np.dtype[Any], settings: Settings) -> Launch:
    (m, k), n = a.shape, b.shape[1]
    own_type = _float_type("a", a.dtype)
    if settings.runner in ("emulator", SHAPES_ONLY):
        _refuse_too_many_instructions(m, n, k, entries)
    if k == 0:  # the chip has no empty tensors, but one term of zero gives the same sum
        a, b = np.zeros((m, 1), own_type), np.zeros((1, n), own_type)
        entries = [entry for entry in entries if entry["scope"] != "k_tile"]
    blocking = choose_blocking(m, n, max(k, 1), own_type.itemsize, entries, settings.target)
    options = {
        "dtype": dtype.name,
        "transpose_by_dma": _transposes_by_dma(a, settings),
        **blocking._asdict(),
    }
    return Launch(gemm_kernel, (a, b, *pack(entries)), options, lambda output: output)


def _transposes_by_dma(a: Any, settings: Settings) -> bool:
    """Trn1 transposes faster on the Tensor engine, but that spreads an inf or NaN to other rows."""
    if settings.target.generation >= 3:
        return True
    return not isinstance(a, Spec) and not np.isfinite(a).all()


def _refuse_too_many_instructions(m: int, n: int, k: int, entries: list[Entry]) -> None:
    per_k_tile = 1 + sum(entry["scope"] == "k_tile" for entry in entries)
    per_tile = math.ceil(k / TILE) * per_k_tile + 2
    least = math.ceil(m / TILE) * math.ceil(n / COLUMNS) * per_tile
    if least > max_instructions():
        raise ValueError(
            f"a {m} x {k} by {k} x {n} matmul takes at least {least:,} instructions, past the "
            f"limit of {max_instructions():,}. If that is meant, raise {MAX_INSTRUCTIONS_VARIABLE}"
        )
