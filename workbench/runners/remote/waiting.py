"""Polling, and the messages that say what is being waited for."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from typing import TypeVar

from botocore.exceptions import ClientError

T = TypeVar("T")

FIRST_PAUSE_SECONDS = 0.5
LONGEST_PAUSE_SECONDS = 5.0


def say(message: str) -> None:
    print(f"workbench: {message}", file=sys.stderr, flush=True)


def wait_for(look: Callable[[], T | None], seconds: float, failure: str, despite: str = "") -> T:
    """What `look` returns, once that is anything, for the waits that boto3 has no waiter for.

    `despite` is the code of an error of AWS's that only means "not yet".
    """
    deadline, pause = time.monotonic() + seconds, FIRST_PAUSE_SECONDS
    while time.monotonic() < deadline:
        try:
            if found := look():
                return found
        except ClientError as error:
            if error.response["Error"]["Code"] != despite:
                raise
        time.sleep(pause)
        pause = min(pause * 1.5, LONGEST_PAUSE_SECONDS)
    raise TimeoutError(f"after {seconds:g} s, {failure}")
