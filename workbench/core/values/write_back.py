"""Brings what a kernel stored in its arguments back to the caller's own arrays."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.lib.array_utils import byte_bounds

from workbench.core.values.arrays import as_array, is_torch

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
