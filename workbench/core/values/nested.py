"""A call's arguments and results at any depth, and what a launch does to the caller's arrays."""

import copy
import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.lib.array_utils import byte_bounds

from workbench.core.values.arrays import Spec, as_array, as_torch, is_array, is_tensor, is_torch

T = TypeVar("T")


class Written(NamedTuple):
    name: str
    given: Any  # the caller's array or tensor
    values: np.ndarray  # all of it, as the kernel left it


def overlapping(arrays: Iterable[tuple[np.ndarray, T]]) -> list[list[tuple[np.ndarray, T]]]:
    """The groups of two arrays or more whose spans of memory run into each other."""
    groups: list[list[tuple[np.ndarray, T]]] = []
    end = 0
    for array, label in sorted(arrays, key=lambda pair: byte_bounds(pair[0])):
        low, high = byte_bounds(array)
        if low >= end:
            groups.append([])
        groups[-1].append((array, label))
        end = max(end, high)
    return [group for group in groups if len(group) > 1]


def write_back(arguments: Sequence[Written]) -> None:
    """All of them, or none with a `ValueError`."""
    pairs = [(_writable(argument), argument) for argument in arguments]
    shared = [pair for group in overlapping(pairs) for pair in group]
    shared += [pair for pair in pairs if _repeats_elements(pair[0])]
    _write_shared(shared)
    for array, argument in pairs:
        array[...] = argument.values.reshape(array.shape)
        if is_torch(argument.given):
            # So that autograd refuses a backward pass that saved the old values.
            sys.modules["torch"].autograd.graph.increment_version(argument.given)


def _writable(argument: Written) -> np.ndarray:
    name, given, _ = argument
    array = np.asarray(as_array(given))
    if not array.flags.writeable:
        raise ValueError(f"the kernel writes to argument {name}, which is read-only: pass a copy")
    history = given.grad_fn if is_torch(given) else None
    # A backward pass through an earlier kernel's result is refused anyway.
    if history and not hasattr(history, "nki_kernel") and sys.modules["torch"].is_grad_enabled():
        raise ValueError(
            f"the kernel writes to argument {name}, which autograd computed, so its gradient "
            "would be wrong. Pass a detached copy, or call the kernel in a torch.autograd.Function"
        )
    return array


def _repeats_elements(array: np.ndarray) -> bool:
    low, high = byte_bounds(array)
    return high - low < array.nbytes


def _write_shared(pairs: list[tuple[np.ndarray, Written]]) -> None:
    """Arrays over one memory must agree on it, or one's values would undo another's stores."""
    before = [array.copy() for array, _ in pairs]
    wanted = [argument.values.reshape(array.shape).astype(array.dtype) for array, argument in pairs]
    for (array, _), values in zip(pairs, wanted, strict=True):
        array[...] = values
    undone = [
        argument.name
        for (array, argument), values in zip(pairs, wanted, strict=True)
        if array.tobytes() != values.tobytes()
    ]
    if undone:
        for (array, _), values in zip(pairs, before, strict=True):
            array[...] = values
        raise ValueError(
            f"the kernel writes to argument {undone[0]}, whose memory is also that of another "
            "argument, rank or element that it writes, so stores would be lost. Pass a copy"
        )


Convert = Callable[[Any, str], Any]  # takes a part, and the expression that reaches it


def _parts(value: Any, name: str) -> list[tuple[str, Any]] | None:
    if isinstance(value, tuple | list | dict):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return [(f"{name}[{key!r}]", part) for key, part in items]
    # By name, because the base class may be ours or AWS's.
    if any(kind.__name__ == "NKIObject" for kind in type(value).__mro__) and not is_array(value):
        return [(f"{name}.{key}", part) for key, part in vars(value).items()]
    return None


def leaves(value: Any, name: str = "", within: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Each value that has no parts, with the expression that reaches it."""
    parts = _parts(value, name)
    if parts is None:
        yield name, value
    elif id(value) not in within:
        for inner, part in parts:
            yield from leaves(part, inner, (*within, id(value)))


def arrays_in(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    return ((inner, leaf) for inner, leaf in leaves(value, name) if is_tensor(leaf))


def map_parts(convert: Convert, value: Any, name: str = "") -> Any:
    """A container with each of its own parts converted. Anything else as it is.

    An instance of the user's class stays itself too, unless it holds a tensor.
    """
    parts = _parts(value, name)
    if parts is None or not (
        type(value) in (tuple, list, dict)
        or hasattr(value, "_make")
        or any(is_array(leaf) or isinstance(leaf, Spec) for _, leaf in leaves(value))
    ):
        return value
    converted = [convert(part, inner) for inner, part in parts]
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))(converted)
    twin = copy.copy(value)
    fields = twin if isinstance(twin, dict) else vars(twin)
    fields.update(zip(list(fields), converted, strict=True))
    return twin


def map_leaves(convert: Convert, value: Any, name: str = "") -> Any:
    if _parts(value, name) is None:
        return convert(value, name)
    return map_parts(lambda part, inner: map_leaves(convert, part, inner), value, name)


def copy_arrays(value: Any) -> Any:
    """Arguments that a kernel may write to freely. Those that share memory still do."""
    arrays = {id(tensor): as_array(tensor) for _, tensor in arrays_in(value)}
    copies = {}
    for group in overlapping((a, key) for key, a in arrays.items() if not a.dtype.hasobject):
        lows, highs = zip(*(byte_bounds(array) for array, _ in group), strict=True)
        memory = np.empty(max(highs) - min(lows), np.uint8)
        for array, key in group:
            start = array.ctypes.data - min(lows)
            copies[key] = np.ndarray(array.shape, array.dtype, memory, start, array.strides)
            copies[key][...] = array
    copies |= {key: array.copy() for key, array in arrays.items() if key not in copies}
    copies |= {id(t): as_torch(copies[id(t)]) for _, t in arrays_in(value) if is_torch(t)}
    return map_leaves(lambda leaf, _: copies.get(id(leaf), leaf), value)


def refuse_gradients(kernel: str, arguments: Any, results: Any) -> None:
    """Make a backward pass through any tensor in `results` raise, if an argument needs one."""
    if "torch" not in sys.modules or not sys.modules["torch"].is_grad_enabled():
        return
    sources = [leaf for _, leaf in leaves(arguments) if is_torch(leaf) and leaf.requires_grad]
    for _, result in leaves(results) if sources else ():
        # A parameter that an optimizer's kernel updates in place stays a leaf.
        if is_torch(result) and result.is_floating_point() and not result.requires_grad:
            _without_backward().apply(result, kernel, *sources)


@functools.cache
def _without_backward() -> Any:
    function: Any = sys.modules["torch"].autograd.Function

    class NkiKernel(function):
        @staticmethod
        def forward(context: Any, result: Any, kernel: str, *sources: Any) -> Any:
            context.nki_kernel = kernel
            context.mark_dirty(result)
            return result

        @staticmethod
        def backward(context: Any, gradient: Any) -> None:
            raise RuntimeError(
                f"the NKI kernel {context.nki_kernel} has no backward pass. Call it in the forward "
                "of a torch.autograd.Function whose backward computes its gradient, or detach its "
                "arguments if none is meant to pass through it"
            )

    return NkiKernel
