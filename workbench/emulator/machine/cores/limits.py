"""Keeps count of a launch's memory, and shows that a long launch is still at work."""

from __future__ import annotations

import time
import weakref
from typing import Any

import numpy as np

_QUIET_SECONDS = 5.0  # of CPU time


class MemoryInUse:
    """Freed arrays are found only when room is short: a finaliser would swallow Ctrl-C."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._taken = 0
        self._arrays: list[weakref.ref[np.ndarray]] = []

    def take(self, size: int) -> np.ndarray | None:
        """So many new bytes, or None if they would pass the limit."""
        if self._taken + size > self.limit:
            live = [array for held in self._arrays if (array := held()) is not None]
            self._arrays = list(map(weakref.ref, live))
            self._taken = sum(map(len, live))
            if self._taken + size > self.limit:
                return None
        array = np.empty(size, np.uint8)
        self._arrays.append(weakref.ref(array))
        self._taken += size
        return array


class Progress:
    """A count of instructions in a terminal or a notebook, once a launch has taken a while."""

    def __init__(self, kernel: str) -> None:
        self._kernel = kernel
        self._quiet_until = time.thread_time() + _QUIET_SECONDS
        self._bar: Any = None

    def show(self, instructions: int) -> None:
        if self._bar is not None:
            self._bar.update(instructions - self._bar.n)
        elif time.thread_time() > self._quiet_until:
            from tqdm.auto import tqdm

            title, unit = f"emulating {self._kernel}", " instructions"
            self._bar = tqdm(
                desc=title,
                unit=unit,
                initial=instructions,
                mininterval=1,
                leave=False,
                disable=None,
            )

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
