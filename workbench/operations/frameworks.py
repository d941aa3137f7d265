"""What the exported packages ask of an array, whether NumPy's, PyTorch's or JAX's, and of `nki`."""

import functools
import importlib
import os
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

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


def is_on_host(array: Any) -> bool:
    """Whether its values can be read without waiting for a device or leaving a trace."""
    return "cpu" in str(getattr(array, "device", "")).lower()


def beside(array: Any, other: Any) -> Any:
    """The NumPy array `other` in the library of `array`, and on its device."""
    place = {"device": array.device} if hasattr(array, "to") else {}
    return library_of(array).asarray(other, **place)


def broadcast(*shapes: tuple[int, ...]) -> tuple[int, ...] | None:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        return None


def padded(array: Any, axis: int, length: int, value: float) -> Any:
    shape = (*array.shape[:axis], length - array.shape[axis], *array.shape[axis + 1 :])
    if shape[axis] == 0:
        return array
    library, filler = library_of(array), cast(beside(array, value), array.dtype)
    return library.concatenate([array, library.broadcast_to(filler, shape)], axis)


def with_gradient(forward: Callable[..., Any], backward: Callable[..., Any], *inputs: Any) -> Any:
    """`forward(*inputs)`, whose gradients are `backward(gradient, result, *inputs)`.

    The inputs are arrays of one library, or None.
    """
    given = [each for each in inputs if each is not None]
    library = library_of(given[0]).__name__ if given else "numpy"
    if library == "torch":
        return _torch_function().apply(forward, backward, *inputs)
    if library == "numpy":
        return forward(*inputs)
    function = importlib.import_module("jax").custom_vjp(forward)
    function.defvjp(
        lambda *inputs: (result := function(*inputs), (result, *inputs)),
        lambda saved, gradient: backward(gradient, *saved),
    )
    return function(*inputs)


@functools.cache
def _torch_function() -> Any:
    autograd: Any = importlib.import_module("torch").autograd

    class Kernels(autograd.Function):
        @staticmethod
        def forward(context: Any, forward: Any, backward: Any, *inputs: Any) -> Any:
            context.gradients, result = backward, forward(*inputs)
            context.save_for_backward(result, *inputs)
            return result.clone()  # which the caller may change in place

        @staticmethod
        @autograd.function.once_differentiable
        def backward(context: Any, gradient: Any) -> Any:
            return None, None, *context.gradients(gradient, *context.saved_tensors)

    return Kernels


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
