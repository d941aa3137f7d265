"""Launches the matmul on arrays of NumPy, PyTorch or JAX, wherever they are."""

from collections.abc import Sequence
from typing import Any

from workbench.core.arguments import integer, one_of
from workbench.core.platform.targets import find_target
from workbench.kernels.gemm.tiled import gemm_kernel
from workbench.operations.frameworks import FLOAT_BYTES, cast, dtype_name, launch_for, library_of
from workbench.operations.gemm.planning import METHODS, Entry, kernel_arguments, parse, sizes_of


def gemm(
    a: Any,
    b: Any,
    epilogue: Sequence[Entry] = (),
    *,
    target: str,
    lnc: int = 1,
    dtype: str | None = None,
    method: str = "auto",
    assume_finite: bool = False,
) -> Any:
    """`a @ b` for `a` of (M, K) and `b` of (K, N), then each entry of `epilogue` in order.

    `a` and `b` are both float32, bfloat16 or float16, and `dtype` names the result's type. An entry
    is a dict such as `{"op": "bias", "bias": v}`. A bias or a scale is float32.

    `assume_finite=True` is faster on trn1, where an inf or NaN in `a` then spreads to other rows.
    """
    m, n, k = sizes_of(a, b)
    if 0 in (m, n, k):
        raise ValueError(f"a and b must not be empty, but have shapes {a.shape} and {b.shape}")
    given = one_of("a's dtype", dtype_name(a), FLOAT_BYTES)
    one_of("b's dtype", dtype_name(b), (given,))
    result = one_of("dtype", dtype or given, FLOAT_BYTES)
    chip = find_target(target)
    entries = parse(epilogue, m, n, k, _checked_operand)
    one_of("method", method, METHODS)
    arguments = kernel_arguments(a, b, entries, result, chip, method, lambda: assume_finite, _stack)
    return launch_for(chip, gemm_kernel[integer("lnc", lnc, 1, 2)], *arguments)


def _stack(tensors: list[Any]) -> Any:
    library = library_of(tensors[0])
    alike = len(set(map(dtype_name, tensors))) == 1
    return library.stack([x if alike else cast(x, library.float32) for x in tensors])


def _checked_operand(field: str, tensor: Any) -> Any:
    one_of(f"{field}'s dtype", dtype_name(tensor), FLOAT_BYTES if field == "other" else ["float32"])
    return tensor
