"""Keeps autograd from taking a kernel's results for constants."""

from __future__ import annotations

import functools
import sys
from typing import Any

from workbench.core.values.arrays import is_torch
from workbench.core.values.nested import leaves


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
