"""What the exported packages ask of an array, whether NumPy's, PyTorch's or JAX's, and of `nki`."""

from __future__ import annotations

import importlib
import os
import threading
from typing import Any

from workbench.core.platform.environment import TARGET_VARIABLE
from workbench.core.platform.targets import Target

FLOAT_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
_LIBRARIES = {"numpy": "numpy", "torch": "torch", "jax": "jax.numpy", "jaxlib": "jax.numpy"}
_LAUNCHING = threading.RLock()


def library_of(array: Any) -> Any:
    """The module whose functions, such as `stack`, take this array and leave it where it is."""
    for kind in type(array).__mro__:
        if name := _LIBRARIES.get(kind.__module__.partition(".")[0]):
            return importlib.import_module(name)
    raise TypeError(f"an array of NumPy, PyTorch or JAX is needed, not {type(array).__name__}")


def dtype_name(array: Any) -> str:
    library_of(array)
    return str(array.dtype).removeprefix("torch.")


def cast(array: Any, dtype: Any) -> Any:
    return array.to(dtype) if hasattr(array, "to") else array.astype(dtype)


def launch_for(target: Target, kernel: Any, *arguments: Any) -> Any:
    """`nki` takes the chip from a variable, which is set for this one call."""
    with _LAUNCHING:
        before = os.environ.get(TARGET_VARIABLE)
        os.environ[TARGET_VARIABLE] = target.name
        try:
            return kernel(*arguments)
        finally:
            os.environ.pop(TARGET_VARIABLE)
            os.environ.update({} if before is None else {TARGET_VARIABLE: before})
