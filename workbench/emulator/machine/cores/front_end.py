"""What the machine asks of the API that a kernel is written in."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from workbench.core.findings import Finding
from workbench.core.trace import Buffer


class FrontEnd:
    """A subclass names its tensor class, and overrides what its API does differently."""

    tensor_type: type  # a subclass of the machine's `Tensor`
    # Whether its functions promise NumPy's results, and choose a result's dtype by themselves.
    follows_numpy = False

    def call(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        """Run the kernel on the current core. Arrays among the arguments are tensors by now."""
        return function(*args, **kwargs)

    def check_argument(self, value: Any, name: str) -> None:
        """Note what this API's compiler refuses of an argument, or a part, that is no array."""

    def check_output(self, buffer: Buffer) -> list[Finding]:
        """What is wrong with returning a view of this buffer."""
        return []

    def as_written(self, op: str) -> str:
        """The running instruction's name for a message."""
        return op

    def mend_arguments(
        self, op: str, signature: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> dict[str, Any] | None:
        """After an instruction's TypeError: the keywords to try again with, or None to raise it."""
        return None
