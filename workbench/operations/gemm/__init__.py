"""`gemm`: a matrix product with a list of operations fused onto it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from workbench.core.arguments import one_of
from workbench.core.values.arrays import Spec
from workbench.kernels.gemm.tiled import COLUMNS, TILE, gemm_kernel
from workbench.operations import launching
from workbench.operations.gemm.planning import METHODS, Entry, kernel_arguments, parse, sizes_of
from workbench.operations.launching import (
    BFLOAT16,
    DEVICE_FLOATS,
    FLOAT32,
    KernelCall,
    Operand,
    convert,
    dtype_of,
    run_operation,
)
from workbench.runners.dispatch import operation
from workbench.runners.emulate import Settings
from workbench.runners.run import Run


def gemm_in_float64(a: np.ndarray, b: np.ndarray, epilogue: Sequence[Entry]) -> np.ndarray:
    a, b = a.astype(np.float64), b.astype(np.float64)
    per_k_tile = [entry for entry in epilogue if entry["scope"] == "k_tile"]
    total = np.zeros((a.shape[0], b.shape[1]))
    depth = TILE if per_k_tile else max(len(b), 1)
    for tile, start in enumerate(range(0, len(b), depth)):
        product = a[:, start : start + depth] @ b[start : start + depth]
        total += _apply(per_k_tile, product, tile)
    return _apply(epilogue[len(per_k_tile) :], total, 0)


def _apply(entries: Sequence[Entry], x: np.ndarray, k_tile: int) -> np.ndarray:
    from scipy.special import expit, ndtr  # slow to import, and only this runner needs it

    for entry in entries:
        match entry["op"]:
            case "bias":
                x = x + entry["bias"]
            case "relu":
                x = np.maximum(x, 0)
            case "gelu":
                x = np.where(x == -np.inf, 0, x) * ndtr(x)
            case "sigmoid":
                x = expit(x)
            case "scale":
                x = x * entry["factor"]
            case "clamp":
                x = np.clip(x, entry["lo"], entry["hi"])
            case "add":
                x = x + entry["other"]
            case "dequant":
                x = x * entry["scale"][k_tile]
    return x


@operation
def gemm(
    a: Any,
    b: Any,
    epilogue: Sequence[Entry] = (),
    *,
    dtype: Any = None,
    method: str = "auto",
    settings: Settings,
) -> Run:
    """`a @ b` for `a` of (M, K) and `b` of (K, N), then each entry of `epilogue` in order.

    An entry is a dict such as `{"op": "bias", "bias": v}`. The ops are bias, relu, gelu, sigmoid,
    scale (factor), clamp (lo, hi), add (other) and dequant (scale); `"scope"` may be "k_tile",
    "output_tile" or "kernel". Sums and ops are in float32. The result is rounded once, to `dtype`:
    float32, bfloat16 or float16. By default it is the inputs' if both have one of those, else
    float32. float64 inputs are rounded to float32. `method="simple"` is slower on trn2 and
    later, and keeps to forms that are known to work on a device.
    """
    one_of("method", method, METHODS)
    a, b, result_dtype = _read_matrices(a, b, dtype)
    m, n, k = sizes_of(a, b)
    entries = parse(epilogue, m, n, k, _read_operand)
    launching.expect_data(settings, a, b, *(x for entry in entries for x in entry.values()))

    def by_numpy() -> np.ndarray:
        with np.errstate(all="ignore"):
            return gemm_in_float64(a, b, entries).astype(result_dtype)

    def is_finite() -> bool:
        return isinstance(a, Spec) or bool(np.isfinite(a).all())

    def plan() -> KernelCall:
        if settings.runner == "emulator":
            per_k_tile = 1 + sum(entry["scope"] == "k_tile" for entry in entries)
            per_tile = math.ceil(k / TILE) * per_k_tile + 2
            least = math.ceil(m / TILE) * math.ceil(n / COLUMNS) * per_tile
            launching.expect_within_limit(f"a {m} x {k} by {k} x {n} matmul", least)
        terms = a, b, entries
        if k == 0:  # the chip has no empty tensors, but one term of zero gives the same sum
            later = [entry for entry in entries if entry["scope"] != "k_tile"]
            terms = np.zeros((m, 1), dtype_of(a)), np.zeros((1, n), dtype_of(a)), later
        name, target = result_dtype.name, settings.target
        arguments = kernel_arguments(*terms, name, target, method, is_finite, _stack)
        return KernelCall(gemm_kernel, arguments, lambda output: output)

    advice = "" if method == "simple" else 'method="simple"'
    return run_operation("gemm", settings, plan, by_numpy, advice, is_empty=m * n == 0)


def _stack(tensors: list[Any]) -> Any:
    alike = len({str(tensor.dtype) for tensor in tensors}) == 1
    dtype = tensors[0].dtype if alike else np.float32
    if any(isinstance(tensor, Spec) for tensor in tensors):
        return Spec((len(tensors), *tensors[0].shape), dtype)
    return np.stack([tensor.astype(dtype, copy=False) for tensor in tensors])


def _read_operand(field: str, given: Any) -> Operand:
    tensor = launching.read_reals(field, given)
    # Narrow floats are worth keeping only in `other`, which is as large as the result.
    as_given = field == "other" and dtype_of(tensor) in DEVICE_FLOATS
    return tensor if as_given else convert(field, tensor, FLOAT32)


def _read_matrices(a: Any, b: Any, dtype: Any) -> tuple[Operand, Operand, np.dtype[Any]]:
    """`a` and `b` in the narrowest float type of the device that suits both, and the result's."""
    a, b = _read_matrix("a", a), _read_matrix("b", b)
    # bfloat16 holds every 8-bit number, and float32 both of the 16-bit floats.
    given = {dtype_of(a), dtype_of(b)}
    widened = {BFLOAT16 if each.itemsize == 1 else each for each in given}
    shared = _only_device_float(widened)
    result = _only_device_float(given) if dtype is None else launching.read_device_float(dtype)
    return convert("a", a, shared), convert("b", b, shared), result


def _read_matrix(name: str, given: Any) -> Operand:
    matrix = launching.read_reals(name, given)
    dtype = dtype_of(matrix)
    # Python's integers have no width of their own, so a list of them reads as floats.
    if launching.is_whole(dtype) and dtype.itemsize > 1 and not isinstance(given, list | tuple):
        raise TypeError(
            f"{name} is {dtype}, but the Tensor engine multiplies floats, so the product could be "
            f"inexact. Pass {name}.astype(np.float32), or 8-bit integers"
        )
    return matrix


def _only_device_float(dtypes: set[np.dtype[Any]]) -> np.dtype[Any]:
    return next((dtype for dtype in DEVICE_FLOATS if dtypes == {dtype}), FLOAT32)
